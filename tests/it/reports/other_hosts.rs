//! A report for one site holds nothing about any other, whatever the log.

use std::fs;

use fastrand::Rng;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::support::Gate;

/// The hosts of the domain `owl.test`, and then others. All the others have `heron` in their name.
const HOSTS: [&str; 6] = [
    "owl.test",
    "www.owl.test",
    "heron.test",
    "heronowl.test",
    "owl.test.heron.com",
    "owl.heron.co.uk",
];

/// A log in which every record of a host is marked with that host's name.
struct RandomLog {
    rng: Rng,
    time: Timestamp,
    /// Each record, and the host that it is about.
    records: Vec<(Option<&'static str>, Value)>,
    /// The decisions that may yet get a retry or a response.
    open: Vec<(&'static str, Value)>,
}

impl RandomLog {
    fn new(seed: u64) -> Self {
        let (rng, time) = (Rng::with_seed(seed), Timestamp::UNIX_EPOCH);
        let mut log = Self { rng, time, records: Vec::new(), open: Vec::new() };
        for id in 0..400 {
            let host = log.pick(HOSTS);
            match log.rng.u8(..100) {
                // The chain is broken at the second record, with or without the other hosts.
                kind if id < 2 || kind == 0 => log.add(None, "start", json!({})),
                ..8 => {
                    let status = log.pick([200, 404, 503]);
                    let fields = json!({ "origin": format!("http://{host}"), "status": status });
                    log.add(Some(host), "robots", fields);
                }
                8..60 => log.add_request(id, host),
                _ => log.continue_request(),
            }
        }
        log
    }

    fn add_request(&mut self, id: u32, host: &'static str) {
        let other = self.pick(HOSTS);
        let mut fields = json!({
            "id": id.to_string(), "method": "GET", "url": format!("http://{host}/{}", id % 9),
            "client": format!("for-{host}"), "user_agent": format!("Bot ({host})"),
            "waited_ms": self.rng.u32(..2000),
        });
        if self.rng.bool() {
            self.add(Some(host), "held", fields.clone());
        }
        let (verdict, reason, detail) = self.pick([
            ("allow", "robots_allowed", String::new()),
            ("allow", "robots_allowed", String::new()),
            ("allow", "tunnel", format!("pinned, like {other}")),
            ("allow", "site_exempt", format!("ours ({host}, {other})")),
            ("deny", "robots_disallowed", String::new()),
            ("deny", "rate_limited", format!("since http://{other}/x?customer=acme got 429")),
            ("deny", "robots_unreachable", format!("https://{other}:8443 may not be reached")),
            ("none", "", String::new()),
        ]);
        let decided = json!({
            "verdict": verdict, "reason": reason, "detail": detail, "enforced": self.rng.u8(..9) > 0,
            "rule": format!("Allow: /{host}"), "crawl_delay_ms": self.pick([0, 20, 300]),
            "signals": [{ "signal": host, "source": "header", "reserves": ["search"] }],
        });
        fields.as_object_mut().unwrap().extend(decided.as_object().unwrap().clone());
        if verdict != "none" {
            self.add(Some(host), "decision", fields.clone());
            self.open.push((host, fields));
        }
    }

    fn continue_request(&mut self) {
        let Some(index) = self.rng.choice(0..self.open.len()) else { return };
        let (host, mut decision) = self.open[index].clone();
        if self.rng.u8(..4) == 0 {
            decision["attempt"] = 2.into();
            (decision["cause"], decision["status"]) = ("too fast".into(), 429.into());
            return self.add(Some(host), "retry", decision);
        }
        self.open.swap_remove(index);
        let mut fields = match self.pick([0, 200, 403, 403, 429]) {
            0 => json!({ "error": format!("not sent: moved to {}", self.pick(HOSTS)) }),
            status => json!({ "status": status, "bytes": self.rng.u32(..5000) }),
        };
        fields["id"] = decision["id"].take();
        self.add(Some(host), "response", fields);
    }

    fn add(&mut self, host: Option<&'static str>, event: &str, mut record: Value) {
        self.time += SignedDuration::from_millis(self.rng.i64(1..100));
        let envelope =
            json!({ "v": 1, "seq": 1, "time": self.time, "event": event, "prev": "0".repeat(64) });
        record.as_object_mut().unwrap().extend(envelope.as_object().unwrap().clone());
        self.records.push((host, record));
    }

    fn pick<T, const N: usize>(&mut self, choices: [T; N]) -> T {
        self.rng.choice(choices).unwrap()
    }

    /// The log's text, without the records of the hosts that are not in `hosts`.
    fn text(&self, hosts: &[&str]) -> String {
        let kept =
            self.records.iter().filter(|(host, _)| host.is_none_or(|it| hosts.contains(&it)));
        kept.map(|(_, record)| format!("{record}\n")).collect()
    }
}

#[test]
fn a_report_for_a_site_is_the_same_without_the_other_hosts_records_and_names_none() {
    let gate = Gate::prepare("");
    for seed in 0..6 {
        let log = RandomLog::new(seed);
        let (flag, own) = [("--host", &HOSTS[..1]), ("--domain", &HOSTS[..2])][seed as usize % 2];
        for form in [&[][..], &["--full"], &["--json"], &["--csv"], &["--html", "-"]] {
            let [whole, alone] = [&HOSTS[..], own].map(|hosts| {
                fs::write(gate.path("log"), log.text(hosts)).unwrap();
                gate.stdout(&[&["audit", "report", "log", flag, "owl.test"], form].concat())
            });
            assert!(whole.contains("owl.test"), "{whole}");
            for word in ["heron", "acme"].into_iter().chain(own.len().eq(&1).then_some("www.")) {
                assert!(!whole.contains(word), "seed {seed}: {word} is in {whole}");
            }
            assert_eq!(whole, alone, "seed {seed}");
        }
    }
}
