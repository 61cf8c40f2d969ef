//! A decision or a retry, from its place in the chain until the kernel has it.

use std::future::poll_fn;
use std::io;
use std::task::Poll;
use std::thread::Thread;
use std::time::Duration;

use serde::Serialize;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::appender::Commit;
use super::encode::{encoded, with_encoded};
use super::shared::Shared;
use crate::audit::id::Id;
use crate::audit::record::{Decision, NOT_SENT, Response, Retry, RetryCancelled};

/// How long a line may wait for a pipe whose reader is slow, but has not stalled.
pub const PIPE_TIMEOUT: Duration = Duration::from_secs(1);

/// A line that awaits its commit. If it is dropped instead, its attempt cannot leave, and the log
/// says so.
pub struct Staged<'a> {
    shared: &'a Shared,
    attempt: StagedAttempt,
    /// None once the line is settled.
    seq: Option<u64>,
    /// For a pipe: closes when the line is written or the pipe fails.
    settled: Option<oneshot::Receiver<()>>,
}

#[derive(Clone, Copy)]
struct StagedAttempt {
    id: Id,
    /// The number of a retry; none for the decision itself.
    retry: Option<u32>,
    is_refused: bool,
    is_forwarded: bool,
}

impl<'a> Staged<'a> {
    pub fn decision(shared: &'a Shared, decision: &Decision) -> io::Result<Self> {
        Self::new(shared, "decision", decision, StagedAttempt::of(decision, None))
    }

    pub fn retry(shared: &'a Shared, retry: &Retry) -> io::Result<Self> {
        Self::new(shared, "retry", retry, StagedAttempt::of(&retry.decision, Some(retry.attempt)))
    }

    /// Succeeds once the kernel has the line. Lines that are staged meanwhile share its write.
    pub async fn written(mut self, flusher: &Thread) -> io::Result<()> {
        match self.settled.take() {
            Some(settled) => {
                flusher.unpark();
                let _ = timeout(PIPE_TIMEOUT, settled).await;
            }
            None => let_others_run().await,
        }
        self.commit()
    }

    /// Writes the line to a file now, or leaves it to the flusher of a pipe.
    pub fn write_without_waiting(mut self, flusher: &Thread) {
        if self.settled.is_some() {
            self.seq = None;
            flusher.unpark();
        }
        // The flusher reports a failure.
        let _ = self.commit();
    }

    fn new(
        shared: &'a Shared,
        event: &str,
        record: &impl Serialize,
        attempt: StagedAttempt,
    ) -> io::Result<Self> {
        with_encoded(event, record, |body| {
            let mut appender = shared.appender.lock();
            if attempt.is_refused && appender.take_decided(attempt.id) {
                return Ok(Self { shared, attempt, seq: None, settled: None });
            }
            let seq = appender.stage(body).inspect_err(|_| appender.count_lost())?;
            let settled = appender.is_pending(seq).then(|| appender.subscribe(seq));
            Ok(Self { shared, attempt, seq: Some(seq), settled })
        })
    }

    fn commit(mut self) -> io::Result<()> {
        let Some(seq) = self.seq.take() else { return Ok(()) };
        let mut appender = self.shared.appender.lock();
        match appender.commit(seq) {
            Commit::Written => Ok(()),
            Commit::Withdrawn(error) => {
                appender.count_lost();
                Err(error)
            }
            Commit::Deferred(error) => {
                // The refusal that follows must not become a second decision.
                if self.attempt.retry.is_none() && !self.attempt.is_refused {
                    appender.mark_decided(self.attempt.id);
                }
                if let Some(body) = self.attempt.not_sent("the audit log could not be written") {
                    appender.correct(&body);
                }
                Err(error)
            }
        }
    }
}

impl Drop for Staged<'_> {
    fn drop(&mut self) {
        if let Some(body) = self.seq.and_then(|_| self.attempt.not_sent("the client hung up")) {
            self.shared.appender.lock().correct(&body);
        }
    }
}

impl StagedAttempt {
    fn of(decision: &Decision, retry: Option<u32>) -> Self {
        let (is_refused, is_forwarded) = (decision.is_refused(), decision.is_forwarded());
        Self { id: decision.id, retry, is_refused, is_forwarded }
    }

    /// The record that says that the attempt did not leave, if its line says that it would.
    fn not_sent(self, why: &str) -> Option<Vec<u8>> {
        let (id, error) = (self.id, format!("{NOT_SENT} {why}").into());
        self.is_forwarded.then(|| match self.retry {
            None => encoded("response", &Response { error: Some(error), ..Response::new(id) }),
            Some(attempt) => encoded("retry_cancelled", &RetryCancelled { id, attempt, error }),
        })
    }
}

/// Goes to the back of the run queue. Unlike `yield_now`, it does not wait for the next I/O poll.
async fn let_others_run() {
    let mut yielded = false;
    poll_fn(|cx| {
        if std::mem::replace(&mut yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
