//! Schedules across restarts, so that restarting is no way round a gap or a back-off.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::{Instant, timeout};

use super::pacer::Pacer;
use super::schedule::{LINGER, PaceHistory, PacingParams};
use crate::config::GroupBy;
use crate::store::{self, PaceRow};
use crate::target::Host;

/// How long a request waits for its send to be saved.
const SAVE_TIMEOUT: Duration = Duration::from_millis(250);

impl Pacer {
    pub async fn restore(&self, by: GroupBy) -> Result<(), store::Error> {
        let Some(store) = &self.store else { return Ok(()) };
        let clocks = Clocks::now();
        for row in store.paces(clocks.wall).await? {
            let Ok(name) = row.group.parse() else { continue };
            self.group(&name, by, &name).state.lock().schedule.inherit(clocks.history(row));
        }
        Ok(())
    }

    pub async fn save(&self) -> Result<(), store::Error> {
        let Some(store) = &self.store else { return Ok(()) };
        let (mut rows, clocks) = (Vec::new(), Clocks::now());
        self.for_each_group(|name, state| rows.extend(clocks.row(name, state.schedule.history())));
        store.save_paces(rows).await
    }

    /// Saves a send that is about to happen, so that not even a crash straight after it loses the gap.
    pub(super) async fn save_send(&self, name: &Host, params: &PacingParams) {
        let clocks = Clocks::now();
        let now = clocks.monotonic;
        let history = PaceHistory {
            last_send: Some(now),
            agents: vec![(params.agent.to_string(), now)],
            backoff_until: None,
            expires: Some(now + params.delay.max(params.crawl_delay) + LINGER),
        };
        let (Some(store), Some(row)) = (&self.store, clocks.row(name, history)) else { return };
        // A store that is slow or failing does not stop the crawl, and reports that itself.
        match store.write_error() {
            Some(_) => store.note_pace(row),
            None => drop(timeout(SAVE_TIMEOUT, store.save_paces(vec![row])).await),
        }
    }

    /// Saves one schedule in the background, in case the process gets no chance to stop cleanly.
    pub(super) fn save_soon(&self, name: &Host, history: PaceHistory) {
        if let (Some(store), Some(row)) = (&self.store, Clocks::now().row(name, history)) {
            store.note_pace(row);
        }
    }
}

/// One moment on both clocks: the monotonic one means nothing to another process.
struct Clocks {
    monotonic: Instant,
    wall: Timestamp,
}

impl Clocks {
    fn now() -> Self {
        Self { monotonic: Instant::now(), wall: Timestamp::now() }
    }

    fn row(&self, name: &Host, history: PaceHistory) -> Option<PaceRow> {
        let wall = |at: Instant| {
            let moved = match at.checked_duration_since(self.monotonic) {
                Some(ahead) => self.wall.checked_add(ahead),
                None => self.wall.checked_sub(self.monotonic - at),
            };
            moved.unwrap_or(self.wall)
        };
        Some(PaceRow {
            group: name.to_string(),
            until: wall(history.expires?),
            last_send: history.last_send.map(wall),
            agents: history.agents.into_iter().map(|(agent, at)| (agent, wall(at))).collect(),
            backoff_until: history.backoff_until.map(wall),
        })
    }

    fn history(&self, row: PaceRow) -> PaceHistory {
        let monotonic = |at: Timestamp| {
            let offset = at.duration_since(self.wall).unsigned_abs();
            let moved = match at > self.wall {
                true => self.monotonic.checked_add(offset),
                false => self.monotonic.checked_sub(offset),
            };
            moved.unwrap_or(self.monotonic)
        };
        // A send in the future means that the wall clock has been set back.
        let sent = |at| monotonic(at).min(self.monotonic);
        PaceHistory {
            last_send: row.last_send.map(sent),
            agents: row.agents.into_iter().map(|(agent, at)| (agent, sent(at))).collect(),
            backoff_until: row.backoff_until.map(monotonic),
            expires: Some(monotonic(row.until)),
        }
    }
}
