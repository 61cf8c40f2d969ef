//! What enforcing the pace and the budgets would have done to the observed requests.
//!
//! The requests of each group of hosts are sorted by time, whichever log has them, and played
//! through the fixed rules of pacing twice. The first clock is the log's, and shows which requests
//! came too soon. The second runs late by a [`Lag`], as a crawler would that the gate held, and shows
//! how much longer the crawl would take and which waits would be too long. Requests that the site's
//! rules refuse are left out, since enforcing would not have sent them.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::mem;
use std::num::NonZeroU64;
use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use super::exact_tally::ExactTally;
use super::gaps::TOLERANCE_MS;
use super::lag::Lag;
use crate::audit::read::LoggedRequest;
use crate::audit::record::{Reason, Response, Terms, Verdict, millis};
use crate::audit::scratch::ScratchError;
use crate::audit::sorter::{Sorter, fingerprint};
use crate::audit::tally::Ranked;
use crate::policy::named::named_enum;

/// A group remembers the last send of so many agents before it forgets those whose gap is over.
const MAX_AGENTS: usize = 4096;

#[derive(Default)]
pub struct Forecast {
    /// By the group's fingerprint, the time in microseconds, and the position in the logs.
    sends: Sorter<(u128, i64, u64), Departure>,
    hosts: ExactTally<PaceCost, 1>,
}

/// What keeping the pace would have cost the observed requests to one host.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct PaceCost {
    pub requests: u64,
    pub smallest_gap_ms: Option<u64>,
    gaps: u64,
    sum_of_gaps: Micros,
    longer: Micros,
    /// For each [`Limit`], how many requests came too soon for it, and the widest gap that it asked.
    by_limit: [(u64, Micros); Limit::ALL.len()],
}

named_enum! {
    /// What would have held a request. Of two that end together, the later in this list counts.
    pub enum Limit {
        Concurrency = "concurrency",
        Delay = "delay",
        SiteSlow = "site_slow",
        CrawlDelay = "crawl_delay",
        Bandwidth = "bandwidth",
    }
}

/// A request that enforcing would have refused.
pub(super) struct Refused<'a> {
    pub host: &'a str,
    pub client: &'a str,
    pub reason: Reason,
    /// The rule, signal or setting that would have refused it.
    pub ground: &'a str,
}

/// A host's group and its [`Terms`], in a form that can be sorted on disk.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Limits {
    group: u128,
    delay: Micros,
    is_slowed: bool,
    burst: u32,
    /// A fingerprint of the clients that keep a `delay` among themselves, and that delay.
    own_delay: Option<(u64, Micros)>,
    concurrency: u32,
    max_wait: Micros,
    crawl_delay_cap: Micros,
    bandwidth: Option<NonZeroU64>,
    budget_period: Option<Micros>,
    /// A fingerprint of the clients for whom the budget is counted, unless that is all of them.
    budget_owner: Option<u64>,
    budget: Spent,
    share: Spent,
}

/// A request that reached its site.
#[derive(Clone, Serialize, Deserialize)]
struct Departure {
    host: Box<str>,
    limits: Limits,
    load: Load,
    /// `None` for a request that the gate did pace.
    observed: Option<Observed>,
}

/// What a request takes of its host's pace and budget.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Load {
    /// A fingerprint of the matched agent, and the Crawl-delay that the site asks of it.
    pub crawl_delay: Option<(u64, Micros)>,
    pub is_subresource: bool,
    pub bytes: u64,
    /// How long the request counts towards `concurrency`.
    pub duration: Micros,
}

#[derive(Clone, Serialize, Deserialize)]
struct Observed {
    client: Box<str>,
    /// How long before its departure the crawler made the request.
    waited: Micros,
    /// The report's filter takes the request.
    is_selected: bool,
    /// An opt-out in the response has the request counted as refused already.
    is_reserved: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Spent {
    requests: u64,
    bytes: u64,
}

/// Wide enough that no sum of the times in a log can overflow.
pub(super) type Micros = i128;

/// One group's requests so far.
#[derive(Default)]
struct Group {
    /// The pace as the site saw it, and the time of its last request.
    seen: Pace,
    last_seen: Option<Micros>,
    /// The pace as the gate would have kept it, on a clock that is late by `lag`.
    kept: Pace,
    lag: Lag,
    /// Whether the last request in `kept` is one that the report counts.
    is_last_selected: bool,
    /// The current window of each `budget_period` and owner.
    windows: HashMap<(Micros, Option<u64>), Window>,
}

#[derive(Default)]
struct Window {
    number: Micros,
    all: Spent,
    by_client: HashMap<Box<str>, Spent>,
}

#[derive(Default)]
struct Pace {
    /// When a whole burst may leave again.
    bucket_full: Option<Micros>,
    /// The last request of each agent with a Crawl-delay, and of each set of clients with a delay.
    last_of: HashMap<u64, Micros>,
    /// When the last bytes are within `bandwidth`, and the gap that they ask for.
    bandwidth: Option<(Micros, Micros)>,
    /// When the last requests end, at most `concurrency` of them.
    ends: BinaryHeap<Reverse<Micros>>,
}

/// When a request may leave, what holds it until then, and the gap which that asks for.
type Due = (Micros, Limit, Micros);

impl Forecast {
    /// Adds a request, if it was observed and would have been paced. Gives the limits that it shares
    /// with the other clients at its host.
    pub(super) fn add(&mut self, request: &LoggedRequest, is_selected: bool) -> Option<Limits> {
        let decision = &request.decision;
        let terms = decision.would_keep.as_deref().filter(|_| decision.verdict != Verdict::Deny)?;
        let (host, attempt) = (decision.host()?, request.arrivals().next()?);
        let limits = Limits::new(host, terms);
        let response = request.response.as_ref();
        let is_stream = |it: &&Response| {
            it.status == Some(101) || it.content_type.as_deref() == Some("text/event-stream")
        };
        let in_flight = response.filter(|it| !decision.is_tunnel() && !is_stream(it));
        let load = Load {
            crawl_delay: decision.crawl_delay.map(|it| crawl_delay(decision.agent(), millis(it))),
            is_subresource: decision.subresource || decision.unpaced,
            bytes: request.bytes(),
            duration: in_flight.map_or(0, |it| micros(millis(it.duration))),
        };
        let observed = Some(Observed {
            client: decision.client.as_deref().unwrap_or_default().into(),
            waited: micros(millis(decision.waited)),
            is_selected,
            is_reserved: request.is_reported(),
        });
        let departure = Departure { host: host.into(), limits, load, observed };
        self.push(attempt.time.as_microsecond(), attempt.position, departure);
        let budget_period = limits.budget_period.filter(|_| limits.budget_owner.is_none());
        Some(Limits { own_delay: None, budget_period, ..limits })
    }

    /// Adds an attempt that the gate did pace, at a host that also had observed requests. It has
    /// used the budget and the turns that those would have needed.
    pub(super) fn add_paced(
        &mut self,
        host: &str,
        limits: Limits,
        (time, position): (i64, u64),
        load: Load,
    ) {
        self.push(time, position, Departure { host: host.into(), limits, load, observed: None });
    }

    pub(super) fn finish(&mut self, mut refuse: impl FnMut(Refused)) -> Result<(), ScratchError> {
        let sends = mem::take(&mut self.sends).finish()?;
        let (mut current, mut group) = (None, Group::default());
        for ((key, time, _), departure) in sends.iter() {
            if current.replace(key) != Some(key) {
                group = Group::default();
            }
            let (cost, refusal) = group.play(&departure, time.into());
            let Departure { host, observed, .. } = &departure;
            if let Some(cost) = cost {
                self.hosts.add([host], cost);
            }
            if let Some((reason, ground)) = refusal
                && let Some(Observed { client, is_selected: true, is_reserved: false, .. }) =
                    observed
            {
                refuse(Refused { host, client, reason, ground });
            }
        }
        self.hosts.finish()
    }

    /// The hosts that were asked faster than the gate would allow, with the longest wait first.
    pub fn too_soon(&self) -> impl Iterator<Item = (String, PaceCost)> {
        self.hosts.rows().filter(|(_, cost)| cost.too_soon() > 0).map(|([host], cost)| (host, cost))
    }

    fn push(&mut self, time: i64, position: u64, departure: Departure) {
        let client = departure.observed.as_ref().map_or(0, |it| it.client.len());
        let length = departure.host.len() + client;
        self.sends.push((departure.limits.group, time, position), departure, length);
    }
}

impl Group {
    /// Takes the group's next request. Gives what it adds to its host's cost, and the reason and the
    /// setting for which enforcing would have refused it.
    fn play(
        &mut self,
        departure: &Departure,
        time: Micros,
    ) -> (Option<PaceCost>, Option<(Reason, &'static str)>) {
        let Departure { limits, load, observed, .. } = departure;
        let client = observed.as_ref().map(|it| &*it.client);
        if let Some(ground) = client.and_then(|client| self.spent_budget(limits, client, time)) {
            return (None, Some((Reason::BudgetSpent, ground)));
        }
        let is_selected = observed.as_ref().is_some_and(|it| it.is_selected);
        let mut cost = PaceCost::default();
        let gap = self.last_seen.replace(time).map(|last| time - last);
        if is_selected {
            cost.requests = 1;
            cost.smallest_gap_ms = gap.map(in_millis);
            (cost.gaps, cost.sum_of_gaps) = gap.map_or((0, 0), |gap| (1, gap));
            if let Some((_, limit, asked)) = self.seen.due_after(departure, time) {
                cost.by_limit[limit as usize] = (1, asked);
            }
        }
        self.seen.commit(departure, time);

        let now = time + self.lag.at(time - observed.as_ref().map_or(0, |it| it.waited));
        let wait = self.kept.due_after(departure, now).map_or(0, |(due, ..)| due - now);
        if observed.is_some() && wait > limits.max_wait {
            return (is_selected.then_some(cost), Some((Reason::RateLimited, "max_wait")));
        }
        let longer = self.lag.hold(time + load.duration, wait);
        self.kept.commit(departure, now + wait);
        if let Some(window) = self.window(limits, time) {
            window.spend(client, load.bytes);
        }
        // A request that was paced can have to wait only because an observed one has taken its turn.
        let follows_selected = mem::replace(&mut self.is_last_selected, is_selected);
        let is_counted = is_selected || (observed.is_none() && follows_selected);
        (is_counted.then_some(PaceCost { longer, ..cost }), None)
    }

    /// The setting whose budget has nothing left for the client, if there is one.
    fn spent_budget(
        &mut self,
        limits: &Limits,
        client: &str,
        time: Micros,
    ) -> Option<&'static str> {
        let Window { all, by_client, .. } = self.window(limits, time)?;
        let own = by_client.get(client).copied().unwrap_or_default();
        if all.requests >= limits.budget.requests {
            Some("max_requests")
        } else if all.bytes >= limits.budget.bytes {
            Some("max_bytes")
        } else if own.requests >= limits.share.requests || own.bytes >= limits.share.bytes {
            Some("budget_share")
        } else {
            None
        }
    }

    /// Windows count from the Unix epoch, as the gate's own do.
    fn window(&mut self, limits: &Limits, time: Micros) -> Option<&mut Window> {
        let period = limits.budget_period?;
        let window = self.windows.entry((period, limits.budget_owner)).or_default();
        let number = time.div_euclid(period);
        if window.number != number {
            *window = Window { number, ..Window::default() };
        }
        Some(window)
    }
}

impl Window {
    fn spend(&mut self, client: Option<&str>, bytes: u64) {
        let own = client.map(|client| self.by_client.entry(client.into()).or_default());
        for spent in own.into_iter().chain([&mut self.all]) {
            *spent =
                Spent { requests: spent.requests + 1, bytes: spent.bytes.saturating_add(bytes) };
        }
    }
}

impl Pace {
    /// `None` if the request may leave `now`.
    fn due_after(&self, Departure { limits, load, .. }: &Departure, now: Micros) -> Option<Due> {
        let delay = self.bucket_full.filter(|_| !load.is_subresource && limits.delay > 0);
        let delay = delay.map(|full| {
            let limit = if limits.is_slowed { Limit::SiteSlow } else { Limit::Delay };
            (full - limits.burst_time() + limits.delay, limit, limits.delay)
        });
        let after_last = |sender, gap: Micros, limit| {
            Some((self.last_of.get(&sender).filter(|_| gap > 0)? + gap, limit, gap))
        };
        let own =
            limits.own_delay.and_then(|(clients, gap)| after_last(clients, gap, Limit::Delay));
        let crawl_delay = load.crawl_delay.and_then(|(agent, asked)| {
            after_last(agent, asked.min(limits.crawl_delay_cap), Limit::CrawlDelay)
        });
        let bandwidth = limits.bandwidth.and(self.bandwidth);
        let bandwidth = bandwidth.map(|(until, gap)| (until, Limit::Bandwidth, gap));
        let is_full = self.ends.len() >= limits.concurrency as usize;
        let concurrency =
            self.ends.peek().filter(|_| is_full).map(|it| (it.0, Limit::Concurrency, 0));
        let due = [delay, own, crawl_delay, bandwidth, concurrency].into_iter().flatten().max();
        due.filter(|(due, ..)| *due > now + micros(TOLERANCE_MS))
    }

    /// A request that leaves too soon empties the bucket, and leaves no debt for later ones.
    fn commit(&mut self, Departure { limits, load, .. }: &Departure, now: Micros) {
        if !load.is_subresource && limits.delay > 0 {
            let full = self.bucket_full.unwrap_or(now).max(now) + limits.delay;
            self.bucket_full = Some(full.min(now + limits.burst_time()));
        }
        for (sender, gap) in load.crawl_delay.into_iter().chain(limits.own_delay) {
            if self.last_of.len() >= MAX_AGENTS {
                self.last_of.retain(|_, last| *last + gap > now);
            }
            self.last_of.insert(sender, now);
        }
        if let Some(bandwidth) = limits.bandwidth {
            let gap = Micros::from(load.bytes) * 1_000_000 / Micros::from(bandwidth.get());
            self.bandwidth = Some((now + gap, gap));
        }
        self.ends.push(Reverse(now + load.duration));
        let is_needless = |ends: &BinaryHeap<Reverse<Micros>>| {
            ends.len() > limits.concurrency as usize || ends.peek().is_some_and(|it| it.0 <= now)
        };
        while is_needless(&self.ends) {
            self.ends.pop();
        }
    }
}

impl Limits {
    fn new(host: &str, terms: &Terms) -> Self {
        let or_no_limit = |limit: Option<u64>| limit.unwrap_or(u64::MAX);
        let key = |clients: &Option<String>| clients.as_ref().map(|it| fingerprint(it) as u64);
        Self {
            group: fingerprint(terms.group.as_deref().unwrap_or(host)),
            delay: micros(terms.delay_ms),
            is_slowed: terms.slowed,
            burst: terms.burst.max(1),
            own_delay: key(&terms.own_delay_of).zip(terms.own_delay_ms.map(micros)),
            concurrency: terms.concurrency.max(1),
            max_wait: micros(terms.max_wait_ms),
            crawl_delay_cap: micros(or_no_limit(terms.crawl_delay_cap_ms)),
            bandwidth: terms.bandwidth,
            budget_period: terms.budget_period_ms.map(|period| micros(period.get())),
            budget_owner: key(&terms.budget_of),
            budget: Spent {
                requests: or_no_limit(terms.max_requests.map(u64::from)),
                bytes: or_no_limit(terms.max_bytes.map(u64::from)),
            },
            share: Spent {
                requests: or_no_limit(terms.share_requests),
                bytes: or_no_limit(terms.share_bytes),
            },
        }
    }

    /// How long an empty bucket takes to fill.
    fn burst_time(&self) -> Micros {
        self.delay * Micros::from(self.burst)
    }
}

impl PaceCost {
    pub fn too_soon(&self) -> u64 {
        self.by_limit.iter().map(|(requests, _)| requests).sum()
    }

    /// The limit for which most requests came too soon, and the gap that it asks for, if it is a gap.
    pub fn limit(&self) -> (Limit, Option<u64>) {
        let limits = Limit::ALL.into_iter().zip(self.by_limit);
        let (limit, (_, gap)) =
            limits.max_by_key(|(_, (requests, _))| *requests).expect("there are several limits");
        (limit, (limit != Limit::Concurrency).then(|| in_millis(gap)))
    }

    pub fn mean_gap_ms(&self) -> Option<u64> {
        self.sum_of_gaps.checked_div(self.gaps.into()).map(in_millis)
    }

    /// Roughly how much longer the host's requests would have taken.
    pub fn longer_ms(&self) -> u64 {
        in_millis(self.longer)
    }
}

impl AddAssign for PaceCost {
    fn add_assign(&mut self, other: Self) {
        self.requests += other.requests;
        self.smallest_gap_ms = self.smallest_gap_ms.into_iter().chain(other.smallest_gap_ms).min();
        self.gaps += other.gaps;
        self.sum_of_gaps += other.sum_of_gaps;
        self.longer += other.longer;
        for (own, (requests, gap)) in self.by_limit.iter_mut().zip(other.by_limit) {
            *own = (own.0 + requests, own.1.max(gap));
        }
    }
}

impl Ranked for PaceCost {
    fn rank(&self) -> u64 {
        self.longer_ms()
    }
}

/// The `crawl_delay` of a [`Load`].
pub(super) fn crawl_delay(agent: &str, delay_ms: u64) -> (u64, Micros) {
    (fingerprint(agent.to_ascii_lowercase()) as u64, micros(delay_ms))
}

fn micros(millis: u64) -> Micros {
    Micros::from(millis) * 1000
}

fn in_millis(micros: Micros) -> u64 {
    (micros / 1000).try_into().unwrap_or(u64::MAX)
}
