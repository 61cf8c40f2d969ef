//! What is kept of an idle host when there are too many to keep whole: about 50 bytes in place of a
//! kilobyte. Every time is rounded up, so the host's next request leaves no sooner for it.

use std::sync::Arc;
use std::time::Duration;

use ahash::HashSet;
use jiff::Timestamp;
use tokio::time::Instant;

use super::group::{GroupName, GroupState};
use super::rules::{Backoff, Health};
use crate::target::{Origin, Scheme};

const TICK: Duration = Duration::from_millis(100);
/// How long before this process began a restored time may lie. An older one is rounded up to that.
const MAX_AGE: Duration = Duration::from_hours(365 * 24);

/// It leaves out the order of clients' turns, and what is only shown. Counters are read from the
/// store again.
pub struct Summary {
    profile: Arc<Profile>,
    last_send: Ticks,
    backoff_until: Ticks,
    bandwidth_until: Ticks,
    expires: Ticks,
}

/// Makes summaries, and turns them back into state.
pub struct Summarizer {
    epoch: Instant,
    profiles: parking_lot::Mutex<HashSet<Arc<Profile>>>,
}

/// The part of a summary that many hosts have in common, and so share.
#[derive(PartialEq, Eq, Hash)]
struct Profile {
    /// Each counts as having made the last send.
    agents: Vec<Box<str>>,
    crawl_delays: Vec<(Scheme, u16, Box<str>, Duration)>,
    pause: Duration,
    resumed: Option<Timestamp>,
    latency: Option<Duration>,
    failures: usize,
}

/// Since the epoch. Zero stands for none.
#[derive(Clone, Copy)]
struct Ticks(u32);

impl Summarizer {
    /// None if a summary would lose a count or shorten a wait.
    pub fn summarize(&self, name: &GroupName, state: &GroupState, now: Instant) -> Option<Summary> {
        let (pace, health) = (&state.schedule.pace, &state.schedule.health);
        if state.has_unsaved_counts() || state.schedule.is_deferred(now) {
            return None;
        }
        let crawl_delays = state.crawl_delays.iter().map(|(origin, agent, delay)| {
            let is_own = matches!(name, GroupName::Host(host) if *host == origin.host);
            is_own.then(|| (origin.scheme, origin.port, agent.into(), delay))
        });
        let latency = health.latency().map(|it| TICK * whole_ticks(it).unwrap_or(u32::MAX));
        Some(Summary {
            last_send: self.ticks(pace.sends().map(|(_, at)| at).max().max(pace.last_send))?,
            backoff_until: self.ticks(pace.backoff.until)?,
            bandwidth_until: self.ticks(pace.bandwidth_until)?,
            expires: self.ticks(pace.expires())?,
            profile: self.share(Profile {
                agents: pace.sends().map(|(agent, _)| agent.into()).collect(),
                crawl_delays: crawl_delays.collect::<Option<_>>()?,
                pause: pace.backoff.pause,
                resumed: pace.backoff.resumed,
                latency,
                failures: health.failures(),
            }),
        })
    }

    /// Fills in the state of a new group.
    pub fn expand(
        &self,
        summary: &Summary,
        name: &GroupName,
        state: &mut GroupState,
        now: Instant,
    ) {
        let Profile { agents, crawl_delays, pause, resumed, latency, failures } = &*summary.profile;
        let (pace, last_send) = (&mut state.schedule.pace, self.instant(summary.last_send));
        let expires = self.instant(summary.expires).unwrap_or(now);
        pace.last_send = last_send.map(|sent| sent.min(now));
        pace.bandwidth_until = self.instant(summary.bandwidth_until);
        let until = self.instant(summary.backoff_until);
        pace.backoff = Backoff { until, pause: *pause, cause: None, resumed: *resumed };
        pace.expire_at(expires);
        if let Some(sent) = pace.last_send {
            agents.iter().for_each(|agent| pace.note_send(agent, sent, expires));
        }
        state.schedule.health = Health::from_summary(*latency, pace.last_send, *failures);
        if let GroupName::Host(host) = name {
            for (scheme, port, agent, delay) in crawl_delays {
                let origin = Origin::new(*scheme, host.clone(), *port);
                state.crawl_delays.slowest(&origin, agent, *delay, now);
            }
        }
    }

    pub fn has_expired(&self, summary: &Summary, now: Instant) -> bool {
        self.instant(summary.expires) <= Some(now)
    }

    /// Frees what only summaries that are gone had in common.
    pub fn sweep(&self) {
        self.profiles.lock().retain(|profile| Arc::strong_count(profile) > 1);
    }

    fn share(&self, profile: Profile) -> Arc<Profile> {
        let mut profiles = self.profiles.lock();
        profiles.get(&profile).cloned().unwrap_or_else(|| {
            let profile = Arc::new(profile);
            profiles.insert(profile.clone());
            profile
        })
    }

    /// None for a time that is too far ahead.
    fn ticks(&self, at: Option<Instant>) -> Option<Ticks> {
        at.map_or(Some(0), |at| Some(whole_ticks(at - self.epoch)?.max(1))).map(Ticks)
    }

    fn instant(&self, Ticks(ticks): Ticks) -> Option<Instant> {
        (ticks > 0).then(|| self.epoch + TICK * ticks)
    }
}

impl Default for Summarizer {
    fn default() -> Self {
        let now = Instant::now();
        Self { epoch: now.checked_sub(MAX_AGE).unwrap_or(now), profiles: Default::default() }
    }
}

fn whole_ticks(duration: Duration) -> Option<u32> {
    duration.as_nanos().div_ceil(TICK.as_nanos()).try_into().ok()
}
