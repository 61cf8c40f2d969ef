//! What the listener learns from the audit log's records, on the requests' own threads.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::thread;

use jiff::Timestamp;
use parking_lot::{Mutex, MutexGuard};
use serde::Serialize;

use super::tally::Tally;
use crate::audit::{Decision, Fetch, Id, Observer, Reason, Response, Verdict};
use crate::config;
use crate::sharded::Sharded;
use crate::text::clipped;

const KEPT_REFUSALS: usize = 50;
/// The characters kept of each text that a stranger wrote.
const KEPT_TEXT: usize = 400;

pub struct Activity {
    /// Split by thread, so that cores do not wait for each other to count.
    tallies: Sharded<Tally>,
    /// The newest comes first.
    refusals: Mutex<VecDeque<Refusal>>,
}

/// Serializes with the field names of a decision in the audit log.
#[derive(Clone, Serialize)]
pub(super) struct Refusal {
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

impl Activity {
    pub fn new(_: &config::Audit) -> Self {
        Self { tallies: Sharded::default(), refusals: Mutex::default() }
    }

    pub(super) fn reconfigure(&self, _: &config::Audit) {}

    pub(super) fn tally(&self) -> Tally {
        let mut sum = Tally::default();
        self.tallies.each().for_each(|tally| sum.add(&tally));
        sum
    }

    pub(super) fn refusals(&self) -> VecDeque<Refusal> {
        self.refusals.lock().clone()
    }

    fn own_tally(&self) -> MutexGuard<'_, Tally> {
        self.tallies.lock(&thread::current().id())
    }

    fn remember(&self, decision: &Decision) {
        let keep = |text: &Option<Cow<str>>| Some(clipped(text.as_ref()?, KEPT_TEXT).into_owned());
        let refusal = Refusal {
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
        let mut refusals = self.refusals.lock();
        refusals.truncate(KEPT_REFUSALS - 1);
        refusals.push_front(refusal);
    }
}

impl Observer for Activity {
    fn decision(&self, decision: &Decision) {
        self.own_tally().decision(decision);
        if decision.verdict == Verdict::Deny {
            self.remember(decision);
        }
    }

    fn response(&self, response: &Response) {
        self.own_tally().response(response);
    }

    fn fetch(&self, fetch: &Fetch) {
        self.own_tally().fetch(fetch);
    }
}
