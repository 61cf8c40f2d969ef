//! The back-off of a whole registrable domain, whose hosts often share one server and one limit.
//!
//! Each gate counts the answers for itself. A host takes its domain's back-off over at its next
//! request, and from then on that back-off is shared and stored like the host's own.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use ahash::HashMap;
use tokio::time::Instant;

use super::rules::{BackoffCause, MAX_PAUSE};
use crate::policy::public_suffix::registrable_domain;
use crate::sharded::{SHARDS, Sharded};
use crate::target::Host;

/// A domain backs off once so many of its hosts have said "too fast" within [`WINDOW`].
const QUORUM: usize = 3;
const WINDOW: Duration = Duration::from_secs(60);
/// The longest time over which a domain's hosts come back after its back-off. If all came back at
/// once, each would be refused before the first answers could stop it.
const MAX_SPREAD: Duration = Duration::from_secs(5);
/// Beyond so many domains, the answers of further ones are not counted until the next sweep.
const MAX_DOMAINS: usize = 16_384;

#[derive(Default)]
pub struct Domains {
    by_name: Sharded<HashMap<Box<str>, Domain>>,
    /// How many domains have a back-off. While none has, a request looks nothing up.
    backing_off: AtomicUsize,
}

#[derive(Default)]
struct Domain {
    /// The latest answers, at most one for each host and at most [`QUORUM`] in all.
    answers: Vec<HostBackoff>,
    backoff: Option<(Instant, Arc<BackoffCause>)>,
    /// The time after the back-off over which its hosts come back.
    spread: Duration,
}

struct HostBackoff {
    host: Host,
    at: Instant,
    wait: Duration,
}

impl Domains {
    /// Notes that `host` has said "too fast" and backs off for `wait`. If that makes a quorum, the
    /// domain backs off for the shortest of their waits, so that one host cannot close it for long.
    pub fn on_too_fast(
        &self,
        host: &Host,
        wait: Duration,
        cause: &Arc<BackoffCause>,
        now: Instant,
    ) {
        let Some(name) = domain_of(host) else { return };
        let mut shard = self.by_name.lock(&name);
        if shard.len() >= MAX_DOMAINS / SHARDS && !shard.contains_key(name) {
            return;
        }
        let Domain { answers, backoff, spread } = shard.entry(name.into()).or_default();
        answers.retain(|it| it.host != *host && now - it.at <= WINDOW);
        answers.insert(0, HostBackoff { host: host.clone(), at: now, wait });
        answers.truncate(QUORUM);
        let until = now + answers.iter().map(|it| it.wait).fold(MAX_PAUSE, Ord::min);
        if answers.len() == QUORUM && backoff.as_ref().is_none_or(|(end, _)| *end < until) {
            tracing::debug!("the whole domain {name} backs off for {:?}", until - now);
            *spread = MAX_SPREAD.min((until - now) / 2);
            let is_new = backoff.replace((until, cause.clone())).is_none();
            self.backing_off.fetch_add(is_new.into(), Relaxed);
        }
    }

    /// When the back-off of the host's domain ends for this host, if it is in one, and the answer that started it.
    pub fn backoff(&self, host: &Host) -> Option<(Instant, Arc<BackoffCause>)> {
        if self.backing_off.load(Relaxed) == 0 {
            return None;
        }
        let name = domain_of(host)?;
        let shard = self.by_name.lock(&name);
        let Domain { backoff: Some((until, cause)), spread, .. } = shard.get(name)? else {
            return None;
        };
        let share = BuildHasherDefault::<DefaultHasher>::new().hash_one(host) as u8;
        let until = *until + *spread * share.into() / 256;
        (until > Instant::now()).then(|| (until, cause.clone()))
    }

    /// Each domain that is in a back-off, with what is left of it and the answer that started it.
    pub fn backoffs(&self) -> Vec<(Box<str>, Duration, Arc<BackoffCause>)> {
        let mut all = Vec::new();
        let now = Instant::now();
        for shard in self.by_name.each() {
            all.extend(shard.iter().filter_map(|(name, domain)| {
                let (until, cause) = domain.backoff.as_ref().filter(|(until, _)| *until > now)?;
                Some((name.clone(), *until - now, cause.clone()))
            }));
        }
        all
    }

    pub fn sweep(&self, now: Instant) {
        for mut shard in self.by_name.each() {
            shard.retain(|_, Domain { answers, backoff, spread }| {
                let has_ended = backoff.take_if(|(until, _)| *until + *spread <= now).is_some();
                self.backing_off.fetch_sub(has_ended.into(), Relaxed);
                backoff.is_some() || answers.iter().any(|it| now - it.at <= WINDOW)
            });
        }
    }
}

fn domain_of(host: &Host) -> Option<&str> {
    match host {
        Host::Name(name) => registrable_domain(name),
        Host::Ip(_) => None,
    }
}
