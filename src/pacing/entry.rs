//! One request's hold on its group, from joining the queue until its response has ended.

use std::sync::Arc;

use tokio::time::Instant;

use super::group::{GroupState, HostGroup};
use super::pacer::Pacer;
use super::queue::QueuedRequest;
use super::waiters::Waiter;
use super::waits::Waits;

/// Its owner must call [`QueueEntry::leave`].
pub struct QueueEntry {
    pub group: Arc<HostGroup>,
    pub request: QueuedRequest,
    pub stage: Stage,
    /// Present while the request counts as queued.
    pub waiter: Option<Arc<Waiter>>,
}

pub enum Stage {
    /// With what its lane had waited for when it joined.
    Waiting(Box<Waits>),
    Connecting,
    Sent(Instant),
    /// Sent, and no longer counting towards `concurrency`.
    Streaming(Instant),
}

impl Stage {
    /// Joins the queue.
    pub fn waiting(request: &QueuedRequest, state: &mut GroupState, now: Instant) -> Self {
        state.schedule.queue.push(request.clone());
        Self::Waiting(state.schedule.queue.waits(request, now).into())
    }
}

impl QueueEntry {
    /// When the request left, if it has.
    pub fn sent(&self) -> Option<Instant> {
        match self.stage {
            Stage::Sent(at) | Stage::Streaming(at) => Some(at),
            Stage::Waiting(_) | Stage::Connecting => None,
        }
    }

    /// What it has waited for since it joined the queue.
    pub fn waits(&self, state: &GroupState, now: Instant) -> Waits {
        match &self.stage {
            Stage::Waiting(before) => state.schedule.queue.waits(&self.request, now).since(before),
            _ => Waits::default(),
        }
    }

    /// Frees the place in the queue, the turn or the share of `concurrency` that it holds.
    pub fn vacate(&self, state: &mut GroupState, waits: &mut Waits) {
        match self.stage {
            Stage::Waiting(_) => {
                waits.add(&self.waits(state, Instant::now()));
                state.schedule.queue.remove(&self.request);
            }
            Stage::Connecting => state.schedule.cancel(&self.request.params),
            Stage::Sent(_) => state.schedule.finish(),
            Stage::Streaming(_) => {}
        }
    }

    /// Takes the request off the group's and the gate's lists of those that sleep.
    pub fn unlist_waiter(&self, state: &mut GroupState, pacer: &Pacer) {
        if self.waiter.is_some() {
            let QueuedRequest { ticket, params, .. } = &self.request;
            state.waiters.remove(&params.client, *ticket);
            pacer.waiters.lock().remove(&params.client, *ticket);
        }
    }

    pub fn leave(self, pacer: &Pacer, waits: &mut Waits) {
        let state = &mut *self.group.state.lock();
        self.vacate(state, waits);
        self.unlist_waiter(state, pacer);
        state.requests -= 1;
        state.wake_next();
    }
}
