//! Pacing slots and back-offs, shared by all gates.

use std::num::NonZeroU32;
use std::ops::RangeInclusive;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use redis::{Script, ScriptInvocation};

use super::client::Fleet;
use super::error::Outage;
use super::script::{micros, optional_micros, script};
use crate::target::Host;

static SLOT: LazyLock<Script> = script!("slot.lua");
static SENT: LazyLock<Script> = script!("sent.lua");
static BACKOFF: LazyLock<Script> = script!("backoff.lua");

/// The time that a hold allows for logging and sending, on top of `fleet.timeout`.
const HOLD_MARGIN: Duration = Duration::from_secs(1);

pub struct SlotRequest<'a> {
    pub group: &'a Host,
    pub agent: &'a str,
    pub crawl_delay: Duration,
    pub delay: Duration,
    pub burst: NonZeroU32,
    pub unpaced: bool,
    pub waited: Duration,
    pub since_host_send: Option<Duration>,
    pub since_agent_send: Option<Duration>,
}

pub enum Slot {
    Granted(Grant),
    Wait(Duration),
}

/// Permission to send now. Other gates wait until it is confirmed, dropped or timed out.
pub struct Grant {
    fleet: Arc<Fleet>,
    key: String,
    /// The call that ends the hold; absent where there is no gap to keep, and once it is made.
    sent: Option<ScriptInvocation<'static>>,
    backing_off: bool,
}

impl Fleet {
    pub async fn slot(self: &Arc<Self>, request: SlotRequest<'_>) -> Result<Slot, Outage> {
        let (key, token) = (self.key(request.group, "pace"), self.token());
        let mut call = SLOT.key(&key);
        call.arg((&self.gate_id, &token, request.agent, request.unpaced))
            .arg((micros(request.delay), request.burst.get(), micros(request.crawl_delay)))
            .arg((micros(request.waited), self.emptied.load(Relaxed)))
            .arg(micros(self.timeout + HOLD_MARGIN))
            .arg((
                optional_micros(request.since_host_send),
                optional_micros(request.since_agent_send),
            ));
        let (wait, backing_off): (u64, bool) = self.run(&call).await?;
        if wait > 0 {
            return Ok(Slot::Wait(Duration::from_micros(wait)));
        }
        let sent = (!request.delay.max(request.crawl_delay).is_zero()).then(|| {
            let mut sent = SENT.key(&key);
            sent.arg((&token, request.agent));
            sent
        });
        Ok(Slot::Granted(Grant { fleet: self.clone(), key, sent, backing_off }))
    }

    /// Backs off from `group` for `retry_after`, or else for the next of the doubling `pauses`.
    pub async fn back_off(
        &self,
        group: &Host,
        retry_after: Option<Duration>,
        pauses: RangeInclusive<Duration>,
    ) -> Result<(), Outage> {
        let mut call = BACKOFF.key(self.key(group, "pace"));
        self.run(call.arg((
            optional_micros(retry_after),
            micros(*pauses.start()),
            micros(*pauses.end()),
        )))
        .await
    }
}

impl Grant {
    /// Reports that the request has left.
    pub fn confirm(&mut self) {
        if let Some(sent) = self.sent.take() {
            self.fleet.run_detached(sent);
        }
    }

    /// Reports a successful response, which ends a back-off's doubling.
    pub fn succeeded(self) {
        if self.backing_off {
            self.fleet.run_detached(BACKOFF.key(&self.key));
        }
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        self.confirm();
    }
}
