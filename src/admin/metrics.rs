//! `/metrics`, in Prometheus's text format.

use std::fmt;
use std::sync::Arc;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{
    DescriptorEncoder, EncodeCounterValue, EncodeGaugeValue, EncodeMetric, prometheus_text,
};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use super::activity::{Activity, CountMap, Counters};
use super::clients::{ClientCounts, ClientRow};
use super::gate_status::PageCacheStatus;
use super::health::Health;
use super::quotas::QuotaLeft;
use super::{Sources, VERSION};
use crate::audit::tally::Effect;
use crate::audit::{CacheUse, FetchOutcome, HandshakeCause, Reason, Savings, Verdict};
use crate::config::CacheMode;
use crate::fleet::FleetHealth;
use crate::policy::entry::Resource;
use crate::sys::usage;

pub const CONTENT_TYPE: &str = prometheus_text::CONTENT_TYPE;

#[derive(Clone)]
pub struct Metrics {
    sources: Arc<Sources>,
    activity: Arc<Activity>,
    /// `robots.cache_size` as it was at the start, since a reload does not apply it.
    cache_limit: u64,
}

impl Metrics {
    pub fn new(sources: Arc<Sources>, activity: Arc<Activity>) -> Self {
        let cache_limit = sources.gate.config.load().settings.robots.cache_size;
        Self { sources, activity, cache_limit }
    }

    pub fn render(&self) -> String {
        let mut registry = Registry::default();
        registry.register_collector(Box::new(self.clone()));
        let mut text = String::new();
        prometheus_text::encode(&mut text, &registry).expect("writing to a string succeeds");
        text
    }
}

impl Collector for Metrics {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let out = &mut MetricWriter(encoder);
        let counters = self.activity.counters();
        let config = self.sources.gate.config.load_full();
        let clients = counters.clients.defined_in(&config.settings);
        decisions(out, &counters, &clients)?;
        by_client(out, &clients)?;
        quotas(out, &QuotaLeft::all(&config.settings, &self.sources.gate.pacer))?;
        requests(out, &self.activity, &counters)?;
        cache(out, self, &counters)?;
        page_cache(out, &self.sources, counters.savings)?;
        load(out, &self.sources)?;
        health(out, &Health::of(&self.sources))?;
        if let Some(shared) = self.sources.fleet_in_use() {
            fleet(out, &shared.health(), &counters)?;
        }
        process(out, &self.sources)
    }
}

impl fmt::Debug for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Metrics")
    }
}

/// A client that a reload has removed keeps the decisions that it had, but gets no zeros.
fn decisions(out: &mut MetricWriter, counters: &Counters, clients: &[ClientRow]) -> fmt::Result {
    let mut series = CountMap::new();
    for &(client, _) in clients {
        let possible = possible_decisions(client);
        series.extend(possible.map(|(effect, reason)| ((client, effect, reason), 0)));
    }
    series.extend(
        counters
            .decisions()
            .map(|(client, effect, reason, count)| ((client, effect, reason), count)),
    );
    let series = series.into_iter().map(|((client, effect, reason), count)| {
        let (verdict, enforced) = match effect {
            Effect::Allowed => (Verdict::Allow, "true"),
            Effect::Refused => (Verdict::Deny, "true"),
            Effect::Reported => (Verdict::Deny, "false"),
            Effect::None => (Verdict::None, "false"),
        };
        ([client.unwrap_or_default(), verdict.as_str(), reason.as_str(), enforced], count)
    });
    let labels = ["client", "verdict", "reason", "enforced"];
    out.counters("crawlgate_decisions", "Requests decided.", labels, series)
}

/// Every decision that a client's requests can get, in any mode.
fn possible_decisions(client: Option<&str>) -> impl Iterator<Item = (Effect, Reason)> {
    use Effect::{Allowed, Refused, Reported};
    use Reason::*;
    Reason::ALL.into_iter().flat_map(move |reason| {
        let effects: &[Effect] = match reason {
            RobotsAllowed | RobotsMissing | RobotsTxt | SiteExempt | Tunnel | Passthrough => {
                &[Allowed]
            }
            RobotsUnreachable => &[Allowed, Refused, Reported],
            RobotsDisallowed | UsageReserved => &[Refused, Reported],
            AuthRequired | ClientDenied if client.is_some() => &[],
            Unjudged => &[Effect::None],
            Undecided => &[],
            _ => &[Refused],
        };
        effects.iter().map(move |&effect| (effect, reason))
    })
}

fn by_client(out: &mut MetricWriter, clients: &[ClientRow]) -> fmt::Result {
    let each = || clients.iter().map(|(client, counts)| (client.unwrap_or_default(), counts));
    let mut counter = |name, help, value: fn(&ClientCounts) -> u64| {
        out.counters(name, help, ["client"], each().map(|(client, it)| ([client], value(it))))
    };
    counter("crawlgate_client_response_bytes", "Body bytes from sites.", |it| it.total.bytes)?;
    let help = "GET requests that lost their URL, even if a later request got it.";
    counter("crawlgate_client_lost_urls", help, |it| it.lost)?;
    let help = "Requests that a stored page answered.";
    counter("crawlgate_client_page_cache_hits", help, |it| it.total.hits)?;

    let waits = each().flat_map(|(client, counts)| {
        counts.waits.by_cause().map(move |(cause, ms)| ([client, cause], ms as f64 / 1000.0))
    });
    let help = "Time for which the gate held requests.";
    out.counters("crawlgate_client_wait_seconds", help, ["client", "cause"], waits)?;

    let would_refuse = each().flat_map(|(client, counts)| {
        let expected = possible_decisions(None).filter(|it| it.0 == Effect::Reported);
        let reasons = with_zeros(&counts.would_refuse, expected.map(|(_, reason)| reason));
        reasons.map(move |(reason, count)| ([client, reason.as_str()], count))
    });
    let help = "Requests that were denied, and let through by a dry run.";
    out.counters("crawlgate_client_would_refuse", help, ["client", "reason"], would_refuse)?;

    let too_fast = each().flat_map(|(client, it)| {
        [([client, "true"], it.too_fast_retried), ([client, "false"], it.too_fast_relayed)]
    });
    let help = "Sites' answers that a client's request came too fast.";
    out.counters("crawlgate_client_too_fast", help, ["client", "retried"], too_fast)
}

fn quotas(out: &mut MetricWriter, quotas: &[QuotaLeft]) -> fmt::Result {
    let mut gauges = |name, help, value: fn(&QuotaLeft) -> u64| {
        let mut metric = out.0.encode_descriptor(name, help, None, MetricType::Gauge)?;
        quotas.iter().try_for_each(|quota| {
            let labels = [("client", &*quota.client), ("unit", quota.unit.as_str())];
            metric.encode_family(&labels)?.encode_gauge(&value(quota))
        })
    };
    let help = "What is left of a quota in this period. Gates that share it each give all of it.";
    gauges("crawlgate_client_quota_left", help, |it| it.left)?;
    let help = "A client's setting max_requests or max_bytes.";
    gauges("crawlgate_client_quota_limit", help, |it| it.limit)
}

fn requests(out: &mut MetricWriter, activity: &Activity, counters: &Counters) -> fmt::Result {
    let all @ ClientCounts { total, .. } = &counters.of_all_clients();
    out.histogram("crawlgate_wait_seconds", "From arrival to forwarding.", activity.waits())?;
    out.counter("crawlgate_retries", "Further attempts at forwarded requests.", total.retries)?;
    let too_fast = [(["true"], all.too_fast_retried), (["false"], all.too_fast_relayed)];
    let help = "Sites' answers that a request came too fast.";
    out.counters("crawlgate_too_fast", help, ["retried"], too_fast.into_iter())?;

    let responses = with_zeros(&counters.responses, ["2xx", "3xx", "4xx", "5xx", "none"]);
    let responses = responses.map(|(class, count)| ([class], count));
    out.counters("crawlgate_responses", "Forwarded requests that ended.", ["status"], responses)?;
    let help = "From forwarding to the end of the response.";
    out.histogram("crawlgate_response_duration_seconds", help, activity.durations())?;
    out.counter("crawlgate_response_bytes", "Body bytes relayed from sites.", total.bytes)?;
    out.counter("crawlgate_responses_withheld", "Withheld for a usage signal.", total.withheld)?;

    let errors = counters.upstream_errors.iter().map(|(kind, &count)| ([kind.as_str()], count));
    let help = "Forwarded requests that failed on the site's side.";
    out.counters("crawlgate_upstream_faults", help, ["fault"], errors)?;

    let failed =
        with_zeros(&counters.handshakes_failed, HandshakeCause::ALL.map(HandshakeCause::as_str));
    let failed = failed.map(|(cause, count)| ([cause], count));
    let help = "Clients' TLS handshakes that failed.";
    out.counters("crawlgate_handshakes_failed", help, ["cause"], failed)
}

fn cache(out: &mut MetricWriter, metrics: &Metrics, counters: &Counters) -> fmt::Result {
    let lookups = with_zeros(&counters.cache, CacheUse::ALL.iter().map(|it| it.as_str()));
    let lookups = lookups.map(|(result, count)| ([result], count));
    let help = "How requests got their robots.txt.";
    out.counters("crawlgate_cache_lookups", help, ["result"], lookups)?;

    let expected = FetchOutcome::ALL.map(|it| (Resource::Robots.path(), it.as_str()));
    let fetches = with_zeros(&counters.fetches, expected);
    let fetches = fetches.map(|((file, outcome), count)| ([file, outcome], count));
    out.counters("crawlgate_fetches", "Fetches of policy files.", ["file", "outcome"], fetches)?;

    let gate = &metrics.sources.gate;
    out.gauge("crawlgate_cache_entries", "Entries in memory.", gate.cache.entry_count())?;
    out.gauge("crawlgate_cache_size_bytes", "The size of those entries.", gate.cache.size())?;
    out.gauge("crawlgate_cache_limit_bytes", "The setting robots.cache_size.", metrics.cache_limit)
}

/// The counters outlast a reload that turns the page cache off.
fn page_cache(out: &mut MetricWriter, sources: &Sources, savings: Savings) -> fmt::Result {
    let status = PageCacheStatus::of(&sources.gate.config.load());
    if status.is_none() && savings.is_empty() {
        return Ok(());
    }
    let help = "Hits, which no site got.";
    out.counter("crawlgate_page_cache_requests_spared", help, savings.hits)?;
    let help = "Body bytes served from stored pages, after a hit or a 304.";
    out.counter("crawlgate_page_cache_bytes_spared", help, savings.bytes_spared)?;
    let help = "Requests that asked whether a stored page still holds.";
    out.counter("crawlgate_page_cache_revalidations", help, savings.revalidations)?;
    let help = "Revalidations that were answered 304.";
    out.counter("crawlgate_page_cache_unchanged", help, savings.unchanged)?;
    let help = "Requests for which no stored page would do.";
    out.counter("crawlgate_page_cache_misses", help, savings.misses)?;

    let Some(PageCacheStatus { mode, pages, bytes, max_bytes }) = status else { return Ok(()) };
    out.gauge("crawlgate_page_cache_pages", "Stored pages.", pages)?;
    out.gauge("crawlgate_page_cache_size_bytes", "The size of those pages.", bytes)?;
    out.gauge("crawlgate_page_cache_limit_bytes", "The setting page_cache.size.", max_bytes)?;
    out.flag("crawlgate_offline", "Whether the gate contacts nobody.", mode == CacheMode::Offline)
}

fn load(out: &mut MetricWriter, sources: &Sources) -> fmt::Result {
    let gate = &sources.gate;
    let config = gate.config.load_full();
    let busy = gate.pacer.busy();
    let limits = &config.settings.limits;
    let waiting = busy.iter().filter(|host| host.queue.is_some()).count();
    let backing_off = busy.iter().filter(|host| host.backoff.is_some()).count();
    out.gauge("crawlgate_connections", "Open client connections.", (sources.connections)())?;
    let help = "The setting limits.connections.";
    out.gauge("crawlgate_connections_limit", help, limits.connections)?;
    out.gauge("crawlgate_queued_requests", "Requests queued for pacing.", gate.pacer.queued())?;
    out.gauge("crawlgate_queued_requests_limit", "The setting limits.queued.", limits.queued)?;
    out.gauge("crawlgate_waiting_hosts", "Hosts with requests waiting.", waiting)?;
    out.gauge("crawlgate_resting_hosts", "Hosts in a back-off.", backing_off)?;
    let domains = gate.pacer.domains().backoffs().len();
    out.gauge("crawlgate_resting_domains", "Domains that back off as a whole.", domains)?;
    let learned = busy.iter().filter(|host| host.learned.is_some()).count();
    out.gauge("crawlgate_learned_hosts", "Hosts in memory that keep a learned gap.", learned)
}

fn health(out: &mut MetricWriter, health: &Health) -> fmt::Result {
    out.flag("crawlgate_ready", "Whether /readyz answers 200.", health.is_ready())?;
    out.flag("crawlgate_draining", "Whether the gate is stopping.", health.draining)?;
    out.flag("crawlgate_audit_up", "Whether the audit log can be written.", health.audit_up)
}

fn fleet(out: &mut MetricWriter, health: &FleetHealth, counters: &Counters) -> fmt::Result {
    out.flag("crawlgate_fleet_up", "Whether any of the fleet's shards is usable.", health.is_up())?;
    out.gauge("crawlgate_fleet_shards_down", "Shards that are not usable.", health.shards_down)?;
    let help = "Whether a shard was full in the last minute.";
    out.flag("crawlgate_fleet_full", help, health.is_full)?;
    let help = "Decisions made alone while the fleet's server was unavailable.";
    out.counter("crawlgate_fleet_outage_decisions", help, counters.fleet_outage)
}

fn process(out: &mut MetricWriter, sources: &Sources) -> fmt::Result {
    let build = out.0.encode_descriptor("crawlgate_build", "The release.", None, MetricType::Info);
    build?.encode_info(&[("version", VERSION)])?;
    let started = sources.started.as_duration().as_secs_f64();
    out.gauge("process_start_time_seconds", "When the gate started, in Unix time.", started)?;
    if let Some(seconds) = usage::cpu_seconds() {
        out.counter("process_cpu_seconds", "User and system CPU time.", seconds)?;
    }
    let gauges = [
        ("process_open_fds", "Open file descriptors.", usage::open_descriptors()),
        ("process_max_fds", "The limit on file descriptors.", usage::descriptor_limit()),
        ("process_resident_memory_bytes", "Resident memory.", usage::resident_bytes()),
        ("process_virtual_memory_bytes", "Virtual memory.", usage::virtual_bytes()),
    ];
    gauges.into_iter().try_for_each(|(name, help, value)| {
        value.map_or(Ok(()), |value| out.gauge(name, help, value))
    })
}

/// Adds a zero for each expected key, since Prometheus misses the first increase of a new series.
fn with_zeros<K: Ord + Copy>(
    counts: &CountMap<K>,
    expected: impl IntoIterator<Item = K>,
) -> impl Iterator<Item = (K, u64)> {
    let mut all: CountMap<K> = expected.into_iter().map(|key| (key, 0)).collect();
    all.extend(counts);
    all.into_iter()
}

/// Writes whole metrics. A counter's name gains `_total`.
struct MetricWriter<'a>(DescriptorEncoder<'a>);

impl MetricWriter<'_> {
    fn gauge(&mut self, name: &str, help: &str, value: impl EncodeGaugeValue) -> fmt::Result {
        self.0.encode_descriptor(name, help, None, MetricType::Gauge)?.encode_gauge(&value)
    }

    fn flag(&mut self, name: &str, help: &str, value: bool) -> fmt::Result {
        self.gauge(name, help, u32::from(value))
    }

    fn counter(&mut self, name: &str, help: &str, value: impl EncodeCounterValue) -> fmt::Result {
        let metric = self.0.encode_descriptor(name, help, None, MetricType::Counter)?;
        ConstCounter::new(value).encode(metric)
    }

    fn counters<'v, const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        labels: [&str; N],
        series: impl Iterator<Item = ([&'v str; N], impl EncodeCounterValue)>,
    ) -> fmt::Result {
        let mut metric = self.0.encode_descriptor(name, help, None, MetricType::Counter)?;
        for (values, count) in series {
            let labels: Vec<_> = labels.into_iter().zip(values).collect();
            ConstCounter::new(count).encode(metric.encode_family(&labels)?)?;
        }
        Ok(())
    }

    fn histogram(&mut self, name: &str, help: &str, times: &Histogram) -> fmt::Result {
        times.encode(self.0.encode_descriptor(name, help, None, MetricType::Histogram)?)
    }
}
