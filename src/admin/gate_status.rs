//! What `crawlgate status` shows, and the status page too.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::health::Health;
use super::quotas::QuotaLeft;
use super::{Sources, VERSION};
use crate::config::CacheMode;
use crate::gate::{ConfigSnapshot, DomainStatus, HostStatus};
use crate::pacing::HostState;
use crate::policy::overrides::Override;
use crate::target::Host;

#[derive(Serialize, Deserialize)]
pub struct GateStatus {
    pub version: String,
    pub uptime_s: u64,
    pub health: Health,
    pub connections: usize,
    /// Requests that count towards `limits.queued`.
    pub queued: usize,
    /// The queued requests, and those that wait for a fetch of robots.txt.
    pub waiting: usize,
    /// How many of them wait for a client's `rate`, by the client's name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub waiting_for_rate: BTreeMap<Arc<str>, usize>,
    /// How many hosts are held back or have requests waiting. `hosts` may list only some of them.
    pub busy_hosts: usize,
    /// The hosts with the most requests waiting come first.
    pub hosts: Vec<HostStatus>,
    /// The domains that back off as a whole.
    pub domains: Vec<DomainStatus>,
    /// The blocks and slow-downs in force.
    pub overrides: Vec<Override>,
    /// Some requests are in observe mode, so that no back-off, pause or slow-down holds them.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub observes: bool,
    pub quotas: Vec<QuotaLeft>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub page_cache: Option<PageCacheStatus>,
    /// When the certificate that `listen_tls` presents expires.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub certificate_expires: Option<Timestamp>,
}

/// What a page cache that is not off holds.
#[derive(Serialize, Deserialize)]
pub struct PageCacheStatus {
    pub mode: CacheMode,
    pub pages: u64,
    pub bytes: u64,
    /// The setting `page_cache.size`.
    pub max_bytes: u64,
}

impl GateStatus {
    /// Lists up to `limit` hosts of each kind (paused, backing off, awaiting robots.txt, only queued,
    /// or only keeping a learned gap), so that many hosts of one kind do not hide the other kinds.
    /// The time that this takes grows with the number of hosts.
    pub fn of(sources: &Sources, limit: usize) -> Self {
        let mut busy = sources.gate.pacer.busy();
        let busy_hosts = busy.len();
        let waiting_for_rate = sources.gate.pacer.accounts().queued();
        let waiting =
            busy.iter().map(HostState::waiting).chain(waiting_for_rate.values().copied()).sum();
        // Ties go by name, so that rows keep their places from one refresh to the next.
        busy.sort_by_cached_key(|it| {
            let backoff = it.backoff.as_ref().map(|(left, _)| *left);
            (Reverse((it.waiting(), backoff)), it.host.to_string())
        });
        let mut shown = [0; 5];
        busy.retain(|it| {
            let kind = match it {
                HostState { pause: Some(_), .. } => 0,
                HostState { backoff: Some(_), .. } => 1,
                HostState { awaiting_robots: 1.., .. } => 2,
                HostState { queue: Some(_), .. } => 3,
                _ => 4,
            };
            shown[kind] += 1;
            shown[kind] <= limit
        });
        let config = sources.gate.config.load_full();
        let overrides = config.overrides().current();
        Self {
            version: VERSION.into(),
            uptime_s: Timestamp::now().duration_since(sources.started).unsigned_abs().as_secs(),
            health: Health::of(sources),
            connections: (sources.connections)(),
            queued: sources.gate.pacer.queued(),
            waiting,
            waiting_for_rate,
            busy_hosts,
            hosts: busy.into_iter().map(|it| HostStatus::new(it, &config, &overrides)).collect(),
            domains: DomainStatus::all(&sources.gate.pacer).into_iter().take(limit).collect(),
            overrides: overrides.set().restrictions().into_iter().cloned().collect(),
            observes: config.settings.observes(),
            quotas: QuotaLeft::all(&config.settings, &sources.gate.pacer),
            page_cache: PageCacheStatus::of(&config),
            certificate_expires: config.certificate().map(|it| it.expires),
        }
    }

    /// Keeps only this host, and the domain and the overrides that cover it.
    pub fn narrowed(mut self, host: &Host, status: HostStatus) -> Self {
        self.overrides.retain(|it| host.is_within(&it.domain));
        self.domains.retain(|it| it.domain.parse().is_ok_and(|domain| host.is_within(&domain)));
        Self { hosts: vec![status], quotas: Vec::new(), ..self }
    }
}

impl PageCacheStatus {
    pub fn of(config: &ConfigSnapshot) -> Option<Self> {
        let usage = config.page_cache_usage()?;
        let settings = &config.settings.page_cache;
        Some(Self {
            mode: settings.mode,
            pages: usage.pages,
            bytes: usage.bytes,
            max_bytes: settings.size,
        })
    }
}
