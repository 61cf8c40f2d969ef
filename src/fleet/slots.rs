//! Pacing slots and rests, shared by all gates.

use std::num::NonZeroU32;
use std::ops::RangeInclusive;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use redis::{Script, ScriptInvocation};

use super::{Fleet, Outage, micros, script};
use crate::target::Host;

static SLOT: LazyLock<Script> = script!("slot.lua");
static SENT: LazyLock<Script> = script!("sent.lua");
static REST: LazyLock<Script> = script!("rest.lua");

/// What a hold allows, beyond the time for the answer, for logging and sending.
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

/// Leave to send now. Other gates wait until it is confirmed, dropped or overdue.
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
        call.arg((&self.gate, &token, request.agent, request.unpaced))
            .arg((micros(request.delay), request.burst.get(), micros(request.crawl_delay)))
            .arg((micros(request.waited), self.emptied.load(Relaxed)))
            .arg(micros(self.timeout + HOLD_MARGIN))
            .arg((optional(request.since_host_send), optional(request.since_agent_send)));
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

    /// Rests `group` for as long as it `asked`, or else for the next of the doubling `pauses`.
    pub async fn rest(
        &self,
        group: &Host,
        asked: Option<Duration>,
        pauses: RangeInclusive<Duration>,
    ) -> Result<(), Outage> {
        let mut call = REST.key(self.key(group, "pace"));
        self.run(call.arg((optional(asked), micros(*pauses.start()), micros(*pauses.end())))).await
    }

    /// Makes a call that no request waits for. If it is lost, the fleet errs on the slow side.
    pub(super) fn run_detached(self: &Arc<Self>, call: ScriptInvocation<'static>) {
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let fleet = self.clone();
            runtime.spawn(async move { fleet.run::<()>(&call).await });
        }
    }
}

impl Grant {
    /// Says that the request has left.
    pub fn confirm(&mut self) {
        if let Some(sent) = self.sent.take() {
            self.fleet.run_detached(sent);
        }
    }

    /// Says that the site answered well, which ends a back-off's doubling.
    pub fn succeeded(self) {
        if self.backing_off {
            self.fleet.run_detached(REST.key(&self.key));
        }
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        self.confirm();
    }
}

/// The scripts read an empty argument as none.
fn optional(span: Option<Duration>) -> String {
    span.map_or_else(String::new, |span| micros(span).to_string())
}
