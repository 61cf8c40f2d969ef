//! The pace and the limits that one request must keep.

use std::borrow::Cow;
use std::num::{NonZeroU32, NonZeroU64};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use crate::policy::client::ClientId;
use crate::policy::quota::{Quota, Share};
use crate::policy::site::ClientSet;

/// Longer gaps are clamped to this, so that no sum of times can overflow.
pub const MAX_GAP: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
/// How long a send is remembered once no gap needs it, in case a gap is about to grow.
pub const LINGER: Duration = Duration::from_secs(15);
/// Saving each send under a `delay` up to this would cost too much, so after a crash every host is
/// taken to have just had one.
pub const MAX_UNSAVED_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq)]
pub struct PacingParams {
    pub client: ClientId,
    /// The matched agent in lower case, or `*`.
    pub agent: Cow<'static, str>,
    /// The gap to the last request of the same agent. At most [`MAX_GAP`], like `delay`.
    pub crawl_delay: Duration,
    /// The gap to the last request of any agent. Zero for a subresource.
    pub delay: Duration,
    pub own_pace: Option<Box<OwnPace>>,
    pub burst: NonZeroU32,
    pub concurrency: NonZeroU32,
    pub latency_factor: f64,
    /// Whether a run of failures starts a back-off.
    pub heeds_failures: bool,
    /// A subresource neither keeps nor causes the gaps of `delay` and `latency_factor`.
    pub subresource: bool,
    /// Bytes per second.
    pub bandwidth: Option<NonZeroU64>,
    pub budget: Option<Budget>,
    /// The largest part of `budget` that the client may spend.
    pub budget_share: Option<Share>,
    pub refusal_limit: Option<RefusalLimit>,
}

/// What the `clients` of a `[[site]]` keep among themselves, where it differs from what the other
/// clients keep. It counts only their own requests, so that it slows nobody else.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OwnPace {
    pub clients: ClientSet,
    /// Zero if they have the other clients' `delay`.
    pub delay: Duration,
    /// Whether `delay` replaces the other clients', as a shorter one does. A longer one comes on top.
    pub stands_alone: bool,
    /// Present if it is lower than the other clients'.
    pub concurrency: Option<NonZeroU32>,
}

/// A budget has at least one of its two limits.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Budget {
    /// Whose count it is, if not that of all the host's clients. Budgets with different owners
    /// neither spend nor reset each other.
    pub owner: Option<Arc<str>>,
    pub max_requests: Option<NonZeroU64>,
    pub max_bytes: Option<NonZeroU64>,
    pub period: Duration,
}

/// How many times in a row a host may turn a crawler away.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RefusalLimit {
    pub max: NonZeroU32,
    pub host: String,
    /// The product token that the site sees, in lower case.
    pub crawler: String,
    /// When the operator last resumed the host. Refusals up to then do not count.
    pub resumed: Option<Timestamp>,
}

impl From<Quota> for Budget {
    fn from(Quota { max_requests, max_bytes, period }: Quota) -> Self {
        Self { owner: None, max_requests, max_bytes, period }
    }
}

impl PacingParams {
    /// Params that keep nothing but back-offs and `concurrency`.
    pub fn unpaced(client: ClientId, concurrency: NonZeroU32) -> Self {
        Self {
            client,
            agent: "*".into(),
            crawl_delay: Duration::ZERO,
            delay: Duration::ZERO,
            own_pace: None,
            burst: NonZeroU32::MIN,
            concurrency,
            latency_factor: 0.0,
            heeds_failures: false,
            subresource: true,
            bandwidth: None,
            budget: None,
            budget_share: None,
            refusal_limit: None,
        }
    }

    /// These params without the limits that count requests.
    pub fn uncounted(&self) -> Self {
        Self { budget: None, refusal_limit: None, ..self.clone() }
    }

    /// The longest of the fixed gaps.
    pub fn gap(&self) -> Duration {
        self.delay.max(self.crawl_delay).max(self.own_gap())
    }

    /// The gap of [`Self::own_pace`], or zero.
    pub fn own_gap(&self) -> Duration {
        self.own_pace.as_ref().map_or(Duration::ZERO, |own| own.delay)
    }

    /// The `concurrency` of [`Self::own_pace`], if it has one.
    pub fn own_concurrency(&self) -> Option<NonZeroU32> {
        self.own_pace.as_ref()?.concurrency
    }

    /// The clients with whom the request keeps [`Self::own_pace`].
    pub fn clients(&self) -> Option<&ClientSet> {
        self.own_pace.as_ref().map(|own| &own.clients)
    }

    /// Whether the request neither keeps a gap to other clients' requests, nor causes one.
    pub fn is_apart(&self) -> bool {
        self.own_pace.as_ref().is_some_and(|own| own.stands_alone)
            && self.crawl_delay.is_zero()
            && self.latency_factor == 0.0
    }

    /// Requests with the same name here are held back by the same gaps, and wait in one line.
    pub fn line(&self) -> Cow<'_, str> {
        match self.clients() {
            Some(clients) => format!("{} {}", self.agent, clients.as_str()).into(),
            None => Cow::Borrowed(&self.agent),
        }
    }

    /// Whether the request keeps no gap and causes none.
    pub fn is_unpaced(&self) -> bool {
        self.subresource && self.crawl_delay.is_zero()
    }

    /// The client's share of the host's budget, as a further budget with a count of its own.
    pub fn share_of_budget(&self) -> Option<Budget> {
        let (share, whole) = self.budget_share.zip(self.budget.as_ref())?;
        let ClientId::Name(name) = &self.client else { return None };
        Some(Budget {
            owner: Some(format!("share:{name}").into()),
            max_requests: whole.max_requests.map(|max| share.of(max)),
            max_bytes: whole.max_bytes.map(|max| share.of(max)),
            period: whole.period,
        })
    }

    pub fn budget_owner(&self) -> Option<&str> {
        self.budget.as_ref()?.owner.as_deref()
    }

    /// Every budget that the request spends.
    pub fn budgets(&self) -> impl Iterator<Item = Budget> {
        self.budget.clone().into_iter().chain(self.share_of_budget())
    }

    pub fn has_counters(&self) -> bool {
        self.budget.is_some() || self.refusal_limit.is_some()
    }

    pub fn counts_bytes(&self) -> bool {
        self.bandwidth.is_some()
            || self.budget.as_ref().is_some_and(|budget| budget.max_bytes.is_some())
    }
}
