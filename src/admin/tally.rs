//! Counts of what the gate has done. No key comes from the network, so their number is bounded.

use std::collections::BTreeMap;

use crate::audit::{Decision, Fetch, HandshakeFailed, Reason, Response, Verdict};

#[derive(Debug, Default)]
pub struct AdminTally {
    /// By the client's name, which is empty where there is none.
    pub decisions: BTreeMap<String, CountMap<DecisionKind>>,
    pub cache: CountMap<&'static str>,
    /// By the file's path and the outcome.
    pub fetches: CountMap<(&'static str, &'static str)>,
    /// By the class of the status.
    pub responses: CountMap<&'static str>,
    /// By the RFC 9209 error type.
    pub upstream_errors: CountMap<String>,
    /// Allowed requests that brought their client no page, by [`failure`].
    pub failures: CountMap<String>,
    /// By the cause.
    pub handshakes_failed: CountMap<&'static str>,
    pub retries: u64,
    pub bytes: u64,
    pub withheld: u64,
    pub fleet_outage: u64,
}

pub type CountMap<K> = BTreeMap<K, u64>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DecisionKind {
    pub effect: DecisionEffect,
    pub reason: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum DecisionEffect {
    Allowed,
    Refused,
    /// Denied, and forwarded anyway in report mode.
    Reported,
}

impl AdminTally {
    pub fn decision(&mut self, decision: &Decision) {
        let client = decision.client.as_deref().unwrap_or_default();
        let kind =
            DecisionKind { effect: DecisionEffect::of(decision), reason: decision.reason.as_str() };
        // `entry` would copy the name for every request.
        match self.decisions.get_mut(client) {
            Some(counts) => count(counts, kind),
            None => drop(self.decisions.insert(client.into(), [(kind, 1)].into())),
        }
        if let Some(result) = decision.cache {
            count(&mut self.cache, result.as_str());
        }
        self.fleet_outage += u64::from(decision.fleet_outage);
    }

    pub fn response(&mut self, response: &Response) {
        count(&mut self.responses, status_class(response.status));
        if let Some(error_type) = &response.fault {
            count(&mut self.upstream_errors, error_type.to_string());
        }
        if let Some(failure) = failure(response) {
            count(&mut self.failures, failure);
        }
        self.bytes += response.bytes;
        self.withheld += u64::from(response.withheld);
    }

    pub fn fetch(&mut self, fetch: &Fetch) {
        count(&mut self.fetches, (fetch.resource.path(), fetch.outcome.as_str()));
    }

    pub fn handshake_failed(&mut self, failure: &HandshakeFailed) {
        count(&mut self.handshakes_failed, failure.cause.as_str());
    }

    pub fn add(&mut self, other: &Self) {
        for (client, counts) in &other.decisions {
            add(self.decisions.entry(client.clone()).or_default(), counts);
        }
        add(&mut self.cache, &other.cache);
        add(&mut self.fetches, &other.fetches);
        add(&mut self.responses, &other.responses);
        add(&mut self.upstream_errors, &other.upstream_errors);
        add(&mut self.failures, &other.failures);
        add(&mut self.handshakes_failed, &other.handshakes_failed);
        self.retries += other.retries;
        self.bytes += other.bytes;
        self.withheld += other.withheld;
        self.fleet_outage += other.fleet_outage;
    }

    /// Each client's count of each kind of decision.
    pub fn decision_counts(&self) -> impl Iterator<Item = (&str, DecisionKind, u64)> {
        self.decisions.iter().flat_map(|(client, counts)| {
            counts.iter().map(move |(&kind, &count)| (client.as_str(), kind, count))
        })
    }

    /// A client that hung up was refused nothing, and is left out.
    pub fn total(&self, effect: DecisionEffect) -> u64 {
        self.decision_counts()
            .filter(|(_, kind, _)| {
                kind.effect == effect && kind.reason != Reason::ClientGone.as_str()
            })
            .map(|(.., count)| count)
            .sum()
    }
}

impl DecisionEffect {
    fn of(decision: &Decision) -> Self {
        match (decision.verdict, decision.enforced) {
            (Verdict::Allow, _) => Self::Allowed,
            (Verdict::Deny, true) => Self::Refused,
            (Verdict::Deny, false) => Self::Reported,
        }
    }
}

/// How an allowed request came to bring its client no page, or not a whole one.
pub fn failure(response: &Response) -> Option<String> {
    Some(match (&response.fault, response.status, &response.error) {
        _ if response.withheld => "withheld".into(),
        (Some(error_type), ..) => error_type.to_string(),
        (_, Some(status @ (429 | 500..600)), _) => format!("http_{status}"),
        _ if response.is_cut_by_block() => "cut_by_block".into(),
        (.., Some(_)) => "interrupted".into(),
        (.., None) => return None,
    })
}

fn count<K: Ord>(counts: &mut CountMap<K>, key: K) {
    *counts.entry(key).or_default() += 1;
}

fn add<K: Ord + Clone>(counts: &mut CountMap<K>, more: &CountMap<K>) {
    more.iter().for_each(|(key, count)| *counts.entry(key.clone()).or_default() += count);
}

fn status_class(status: Option<u16>) -> &'static str {
    match status {
        None => "none",
        Some(100..200) => "1xx",
        Some(200..300) => "2xx",
        Some(300..400) => "3xx",
        Some(400..500) => "4xx",
        Some(500..600) => "5xx",
        Some(_) => "other",
    }
}
