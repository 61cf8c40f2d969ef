//! Watches a run's audit log. The totals, for the status line, are kept here. Everything else goes
//! to a thread that keeps the [`Summary`], because its tables may have to be written to disk.

use std::collections::HashMap;
use std::sync::mpsc::{self, SyncSender};
use std::{io, thread};

use indicatif::HumanCount;
use parking_lot::{Mutex, MutexGuard};

use super::summary::{Decided, Ended, Summary};
use crate::audit::read::Reach;
use crate::audit::tally::RequestCounts;
use crate::audit::{Decision, HandshakeFailed, Id, Observer, Reason, Response, Retry, Savings};

/// How many records may wait for the summary's thread.
const BACKLOG: usize = 16_384;

pub struct Counter {
    counts: Mutex<Counts>,
    thread: SyncSender<Message>,
}

#[derive(Default)]
pub struct Counts {
    total: RequestCounts,
    savings: Savings,
    /// Requests that were refused as `not_cached`.
    not_cached: u64,
    /// Those of them that were neither GET nor HEAD, and so can never be answered from the cache.
    never_cached: u64,
    /// Allowed requests to which the site gave no complete response.
    failed: u64,
    /// Pages that passed without being read to the end of their head.
    unscanned: u64,
    /// Connections and requests to `passthrough` hosts.
    passed_through: u64,
    has_failed_handshakes: bool,
    /// For each open request that was retried, how many of its earlier attempts the site got.
    arrived_earlier: HashMap<Id, u64>,
}

enum Message {
    Decided(Box<Decided>),
    Ended(Ended),
    HandshakeFailed { host: String, error: String, hint: Option<&'static str> },
    Finish(mpsc::Sender<String>),
}

impl Counter {
    pub fn start() -> io::Result<Self> {
        let (thread, messages) = mpsc::sync_channel(BACKLOG);
        thread::Builder::new().name("summary".into()).spawn(move || {
            let mut summary = Summary::default();
            for message in messages {
                match message {
                    Message::Decided(request) => summary.add_decision(*request),
                    Message::Ended(response) => summary.add_response(&response),
                    Message::HandshakeFailed { host, error, hint } => {
                        summary.add_failed_handshake(&host, &error, hint);
                    }
                    Message::Finish(reply) => return drop(reply.send(summary.into_text())),
                }
            }
        })?;
        Ok(Self { counts: Mutex::default(), thread })
    }

    /// Locks the counts. Requests wait until the guard is dropped.
    pub fn counts(&self) -> MutexGuard<'_, Counts> {
        self.counts.lock()
    }

    /// Ends the counting, and gives the text that is printed when the command has ended.
    pub fn summary(&self) -> String {
        let (reply, text) = mpsc::channel();
        self.send(Message::Finish(reply));
        let text = text.recv().unwrap_or_default();
        let counts = self.counts();
        let savings = (!counts.savings.is_empty()).then(|| format!("{}\n", counts.savings));
        format!("{}\n{text}{}", counts.headline(), savings.unwrap_or_default())
    }

    /// A message that is sent after the summary has been made is dropped.
    fn send(&self, message: Message) {
        let _ = self.thread.send(message);
    }
}

impl Counts {
    pub fn has_failed_handshakes(&self) -> bool {
        self.has_failed_handshakes
    }

    pub fn has_observed(&self) -> bool {
        self.total.observed > 0
    }

    pub fn is_empty(&self) -> bool {
        self.total.requests == 0
    }

    /// The summary's lines on what an offline run went without.
    pub fn offline_advice(&self) -> Option<String> {
        let total = HumanCount(Some(self.not_cached).filter(|&count| count > 0)?);
        let mut text =
            format!("Requests that could not be answered offline (not_cached): {total}\n");
        if self.never_cached > 0 {
            text += &format!(
                "  Neither GET nor HEAD, so never stored, and answered only online: {}\n",
                HumanCount(self.never_cached)
            );
        }
        if self.not_cached > self.never_cached {
            let which = if self.never_cached > 0 { "for the others, " } else { "" };
            text += &format!(
                "  Hint: {which}crawl once online with --cache=1d, and with the same User-Agent and \
                 cookies\n"
            );
        }
        Some(text)
    }

    /// `12 allowed, 3 refused`, and whatever else has happened.
    pub fn headline(&self) -> String {
        let (allowed, reported) = match self.has_observed() {
            true => ("let through", "against the site's rules"),
            false => ("allowed", "only by report mode"),
        };
        let allowed = format!("{} {allowed}", HumanCount(self.total.allowed()));
        let refused = HumanCount(self.total.refused);
        let details = [
            (self.total.hits, "from the page cache"),
            (self.total.observed, "only observed"),
            (self.total.reported, reported),
            (self.total.unjudged, "unjudged"),
            (self.passed_through, "passed through"),
            (self.failed, "failed"),
            (self.total.withheld, "withheld"),
            (self.unscanned, "unscanned"),
            (self.total.retries, if self.total.retries == 1 { "retry" } else { "retries" }),
        ];
        let details: Vec<_> = (details.into_iter().filter(|(count, _)| *count > 0))
            .map(|(count, what)| format!("{} {what}", HumanCount(count)))
            .collect();
        match details.is_empty() {
            true => format!("{allowed}, {refused} refused"),
            false => format!("{allowed} ({}), {refused} refused", details.join(", ")),
        }
    }
}

impl Observer for Counter {
    fn decision(&self, decision: &Decision) {
        {
            let mut counts = self.counts();
            counts.total += RequestCounts::of_decision(decision);
            counts.savings += Savings::of_decision(decision);
            if decision.reason == Reason::NotCached {
                let is_read = matches!(decision.method.as_deref(), Some("GET" | "HEAD"));
                counts.not_cached += 1;
                counts.never_cached += u64::from(!is_read);
            }
            counts.passed_through += u64::from(decision.reason == Reason::Passthrough);
        }
        self.send(Message::Decided(Decided::of(decision).into()));
    }

    fn response(&self, response: &Response) {
        {
            let mut counts = self.counts();
            counts.total += RequestCounts::of_response(response);
            counts.savings += Savings::of_response(response);
            counts.failed += u64::from(response.fault.is_some());
            counts.unscanned += u64::from(response.unscanned.is_some());
            if let Some(earlier) = counts.arrived_earlier.remove(&response.id) {
                let last = u64::from(Reach::of_response(response) == Reach::Arrived);
                counts.total.retries += (earlier + last).saturating_sub(1);
            }
        }
        self.send(Message::Ended(Ended::of(response)));
    }

    /// As in the reports, a retry counts only if the site got both it and an earlier attempt.
    fn retry(&self, retry: &Retry) {
        let has_arrived = Reach::of_failure(&retry.cause) == Reach::Arrived;
        *self.counts().arrived_earlier.entry(retry.decision.id).or_default() +=
            u64::from(has_arrived);
    }

    fn verdict(&self, verdict: &Decision) {
        let total = &mut self.counts().total;
        total.unjudged = total.unjudged.saturating_sub((!verdict.is_unjudged()).into());
        total.reported += u64::from(verdict.is_reported());
    }

    fn handshake_failed(&self, &HandshakeFailed { host, error, hint, .. }: &HandshakeFailed) {
        self.counts().has_failed_handshakes = true;
        self.send(Message::HandshakeFailed { host: host.into(), error: error.into(), hint });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::audit::Verdict;
    use crate::audit::testing::{decision, response};

    fn decide(counter: &Counter, id: u64, url: &str, verdict: Verdict, reason: Reason) {
        let target = url.parse().unwrap();
        let (url, _) = crate::audit::redact(&target, &Default::default());
        let decision = decision(Id(id), &url, verdict, reason);
        counter.decision(&Decision { target: Some(&target), ..decision });
    }

    fn fetch(counter: &Counter, url: &str, status: Option<u16>) {
        decide(counter, 7, url, Verdict::Allow, Reason::RobotsAllowed);
        counter.response(&Response { status, ..response(Id(7)) });
    }

    #[test]
    fn a_url_stays_lost_until_it_is_fetched_or_refused_for_good() {
        for (steps, lost) in [(0, 2), (1, 1), (2, 0)] {
            let counter = Counter::start().unwrap();
            let (one, two) = ("http://a.test/?key=1", "http://a.test/?key=2");
            for url in [one, one, two] {
                decide(&counter, 1, url, Verdict::Deny, Reason::RateLimited);
            }
            for status in [None, Some(429), Some(503)] {
                fetch(&counter, one, status);
            }
            decide(&counter, 1, two, Verdict::Deny, Reason::UpstreamFailed);
            if steps > 0 {
                fetch(&counter, one, Some(404));
            }
            if steps > 1 {
                decide(&counter, 1, two, Verdict::Deny, Reason::RobotsDisallowed);
            }
            assert_eq!(counter.summary().matches("?key=REDACTED (").count(), lost);
        }
    }

    #[test]
    fn a_retry_is_named_in_the_headline_if_the_site_got_it_and_an_earlier_attempt() {
        for (fault, error, headline) in [
            (None, None, "1 allowed (1 retry), 0 refused"),
            (None, Some("not sent: blocked"), "1 allowed, 0 refused"),
            (Some("connection_refused"), None, "1 allowed (1 failed), 0 refused"),
        ] {
            let counter = Counter::start().unwrap();
            let decision = decision(Id(1), "http://a.test/", Verdict::Allow, Reason::RobotsAllowed);
            counter.decision(&decision);
            for cause in ["closed", "the site did not process the request: refused"] {
                let (cause, decision) = (cause.into(), decision.clone());
                counter.retry(&Retry { attempt: 2, cause, status: None, decision });
            }
            let (fault, error) = (fault.map(Into::into), error.map(Into::into));
            counter.response(&Response { fault, error, ..Response::new(Id(1)) });
            assert_eq!(counter.counts().headline(), headline);
        }
    }

    #[test]
    fn the_summary_is_exact_when_its_tables_outgrow_their_memory() {
        let counter = Counter::start().unwrap();
        let url = |host| format!("http://h{host}.test/");
        for host in (0..3000).chain([7, 7, 2999]) {
            decide(&counter, 1, &url(host), Verdict::Deny, Reason::Overloaded);
        }
        (1000..2000).for_each(|host| fetch(&counter, &url(host), Some(200)));
        let summary = counter.summary();
        for expected in [
            "1,000 allowed, 3,003 refused\n",
            "host\n          0         3  h7.test\n                    3    overloaded\n",
            "  and 2,990 more\n",
            "never fetched afterwards: 2,000\n  http://h0.test/ (overloaded)\n",
        ] {
            assert!(summary.contains(expected), "{expected} is not in {summary}");
        }
    }
}
