//! The hash in which a fleet keeps each host's pace. The server only stores it: what the fields mean
//! and when a request may leave is worked out in `pacing/`.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use jiff::Timestamp;

use super::client::Fleet;
use super::error::Outage;
use super::script::{Call, Script, micros, script};

static SWAP: LazyLock<Script> = script!("swap.lua");
static SENT: LazyLock<Script> = script!("sent.lua");

/// The time that a hold allows for logging and sending.
const HOLD_MARGIN: Duration = Duration::from_secs(1);

pub struct PaceSnapshot {
    /// On the server's clock.
    pub now: Timestamp,
    pub fields: BTreeMap<String, String>,
    /// The latest that a send may have been lost with the server's data. After a failover, that can
    /// be a moment ahead.
    pub emptied: Option<Timestamp>,
}

/// A change to one field. An empty value stands for none.
pub struct PaceWrite {
    pub field: String,
    /// The value that it must still have; `None` for any.
    pub expected: Option<String>,
    pub value: String,
}

/// Keeps other gates from a host until it is dropped, which records a send at that moment.
pub struct Hold {
    fleet: Arc<Fleet>,
    sent: Option<Call>,
}

impl Fleet {
    pub async fn read_pace(&self, group: impl Display) -> Result<PaceSnapshot, Outage> {
        Ok(self.swap(group, &[], Duration::ZERO).await?.1)
    }

    /// Makes all of the writes and keeps the key for at least `keep`. If another gate came first,
    /// it makes none and returns the hash as it is now.
    pub async fn write_pace(
        &self,
        group: impl Display,
        writes: &[PaceWrite],
        keep: Duration,
    ) -> Result<Option<PaceSnapshot>, Outage> {
        let (is_written, current) = self.swap(group, writes, keep).await?;
        Ok((!is_written).then_some(current))
    }

    /// How long after a read a hold must last: that reply, the write, and the send.
    pub fn hold_time(&self) -> Duration {
        self.servers.timeout * 2 + HOLD_MARGIN
    }

    /// The hold that has been written under `token`. Without one, it only records the send.
    pub fn hold(
        self: &Arc<Self>,
        group: impl Display,
        token: Option<&str>,
        agent: &str,
        keep: Duration,
    ) -> Hold {
        let args = (token.unwrap_or_default(), agent, micros(keep));
        let sent = SENT.call([self.key(group, "pace")], args);
        Hold { fleet: self.clone(), sent: Some(sent) }
    }

    async fn swap(
        &self,
        group: impl Display,
        writes: &[PaceWrite],
        keep: Duration,
    ) -> Result<(bool, PaceSnapshot), Outage> {
        let writes =
            writes.iter().map(|it| (&it.field, it.expected.as_deref().unwrap_or("*"), &it.value));
        let call = SWAP.call([self.key(group, "pace")], (micros(keep), Vec::from_iter(writes)));
        let (is_written, now, fields) = self.run(&call).await?;
        let now = Timestamp::from_microsecond(now).map_err(|error| Outage(error.to_string()))?;
        let map = self.map.load();
        let emptied = map.emptied(map.shard_of(call.key())?).try_into().ok().filter(|&it| it > 0);
        let emptied = emptied.and_then(|micros| Timestamp::from_microsecond(micros).ok());
        Ok((is_written, PaceSnapshot { now, fields, emptied }))
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if let Some(sent) = self.sent.take() {
            self.fleet.run_detached(sent);
        }
    }
}
