//! What the admin listener collects from the audit log's records, on the requests' own threads.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::thread;

use jiff::Timestamp;
use parking_lot::{Mutex, MutexGuard};
use prometheus_client::metrics::histogram::Histogram;
use serde::Serialize;
use serde_json::{Value, json};

use super::tally::{AdminTally, failure};
use crate::audit::{
    Decision, Fetch, HandshakeFailed, Id, Observer, Reason, Response, Retry, Verdict,
};
use crate::sharded::Sharded;
use crate::text::clipped;

/// Of the refusals, and again of the failures.
const KEPT_RECORDS: usize = 50;
/// The characters kept of each text that comes from the network.
const KEPT_TEXT: usize = 400;
/// The upper bounds of a histogram's buckets, in seconds: from a cache hit to `pacing.max_wait`.
const BUCKETS: [f64; 15] =
    [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0];

pub struct Activity {
    /// Split by thread, so that cores do not wait for each other to count.
    tallies: Sharded<AdminTally>,
    /// From a request's arrival until it is forwarded.
    pub(super) waits: Histogram,
    /// From there to the end of its response.
    pub(super) durations: Histogram,
    /// The newest comes first.
    refusals: Mutex<VecDeque<RecentRefusal>>,
    failures: Mutex<VecDeque<RecentFailure>>,
    /// With the fields of its record in the audit log, and its time.
    last_handshake_failed: Mutex<Option<Value>>,
}

/// Serializes with the field names of a decision in the audit log.
#[derive(Clone, Serialize)]
pub(super) struct RecentRefusal {
    time: Timestamp,
    id: Id,
    client: Option<String>,
    peer: Option<String>,
    method: Option<String>,
    url: Option<String>,
    user_agent: Option<String>,
    matched_agent: Option<String>,
    reason: Reason,
    enforced: bool,
    rule: Option<String>,
    rule_line: Option<u32>,
    detail: Option<String>,
}

/// A request that was allowed, and brought its client no page.
#[derive(Clone, Serialize)]
pub(super) struct RecentFailure {
    time: Timestamp,
    id: Id,
    url: Option<String>,
    failure: String,
    /// The error, or the signals of a response that was withheld.
    detail: Option<String>,
}

impl Default for Activity {
    fn default() -> Self {
        Self {
            tallies: Sharded::default(),
            waits: Histogram::new(BUCKETS),
            durations: Histogram::new(BUCKETS),
            refusals: Mutex::default(),
            failures: Mutex::default(),
            last_handshake_failed: Mutex::default(),
        }
    }
}

impl Activity {
    pub(super) fn tally(&self) -> AdminTally {
        let mut sum = AdminTally::default();
        self.tallies.each().for_each(|tally| sum.add(&tally));
        sum
    }

    pub(super) fn refusals(&self) -> VecDeque<RecentRefusal> {
        self.refusals.lock().clone()
    }

    pub(super) fn failures(&self) -> VecDeque<RecentFailure> {
        self.failures.lock().clone()
    }

    pub(super) fn last_handshake_failed(&self) -> Option<Value> {
        self.last_handshake_failed.lock().clone()
    }

    fn thread_tally(&self) -> MutexGuard<'_, AdminTally> {
        self.tallies.lock(&thread::current().id())
    }

    fn keep_refusal(&self, decision: &Decision) {
        let refusal = RecentRefusal {
            time: Timestamp::now(),
            id: decision.id,
            client: keep(&decision.client),
            peer: keep(&decision.peer),
            method: keep(&decision.method),
            url: keep(&decision.url),
            user_agent: keep(&decision.user_agent),
            matched_agent: keep(&decision.matched_agent),
            reason: decision.reason,
            enforced: decision.enforced,
            rule: keep(&decision.rule),
            rule_line: decision.rule_line,
            detail: keep(&decision.detail),
        };
        push_newest(&self.refusals, refusal);
    }

    fn keep_failure(&self, response: &Response, failure: String) {
        let signals = response.signals.iter().map(|it| format!("{} ({})", it.signal, it.source));
        let signals = response.withheld.then(|| Vec::from_iter(signals).join(", ").into());
        let (url, detail) =
            (keep(&response.url().map(Into::into)), keep(&response.error).or(keep(&signals)));
        let recent =
            RecentFailure { time: Timestamp::now(), id: response.id, url, failure, detail };
        push_newest(&self.failures, recent);
    }
}

impl Observer for Activity {
    fn decision(&self, decision: &Decision) {
        self.thread_tally().decision(decision);
        if decision.is_forwarded() {
            self.waits.observe(decision.waited.as_secs_f64());
        }
        if decision.verdict == Verdict::Deny {
            self.keep_refusal(decision);
        }
    }

    fn response(&self, response: &Response) {
        self.thread_tally().response(response);
        self.durations.observe(response.duration.as_secs_f64());
        if let Some(failure) = failure(response) {
            self.keep_failure(response, failure);
        }
    }

    fn retry(&self, _: &Retry) {
        self.thread_tally().retries += 1;
    }

    fn fetch(&self, fetch: &Fetch) {
        self.thread_tally().fetch(fetch);
    }

    fn handshake_failed(&self, failure: &HandshakeFailed) {
        let mut record = json!(failure);
        record["time"] = json!(Timestamp::now());
        *self.last_handshake_failed.lock() = Some(record);
        self.thread_tally().handshake_failed(failure);
    }
}

fn keep(text: &Option<Cow<str>>) -> Option<String> {
    Some(clipped(text.as_ref()?, KEPT_TEXT).into_owned())
}

fn push_newest<T>(list: &Mutex<VecDeque<T>>, newest: T) {
    let mut list = list.lock();
    list.truncate(KEPT_RECORDS - 1);
    list.push_front(newest);
}
