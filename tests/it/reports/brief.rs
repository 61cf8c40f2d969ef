//! The report on one screen, on logs that are written here to have each kind of bad news.

use std::fs;

use aws_lc_rs::digest::{SHA256, digest};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::support::*;

/// The records of a gate's log, which come 100 ms apart.
#[derive(Default)]
struct Crawl(Vec<Value>);

impl Crawl {
    /// Adds a decision that has `fields` over those of an allow, and gives its id.
    fn decide(&mut self, url: &str, fields: Value) -> String {
        let id = self.0.len().to_string();
        let mut decision = json!({
            "event": "decision", "id": id, "method": "GET", "url": url,
            "verdict": "allow", "reason": "robots_allowed", "enforced": true,
        });
        decision.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        self.0.push(decision);
        id
    }

    fn fetch(&mut self, url: &str, fields: Value, status: u16) {
        let id = self.decide(url, fields);
        self.0.push(json!({ "event": "response", "id": id, "status": status }));
    }

    fn refuse(&mut self, url: &str, reason: &str) {
        self.decide(url, json!({ "verdict": "deny", "reason": reason }));
    }

    /// A request that gets 429, and then its page.
    fn fetch_on_retry(&mut self, url: &str) {
        let id = self.decide(url, json!({}));
        let mut retry = self.0.last().unwrap().clone();
        (retry["event"], retry["attempt"]) = ("retry".into(), 2.into());
        (retry["cause"], retry["status"]) = ("too fast".into(), 429.into());
        self.0.extend([retry, json!({ "event": "response", "id": id, "status": 200 })]);
    }

    fn into_gate(self) -> Gate {
        let (mut text, mut prev) = (String::new(), "0".repeat(64));
        for (seq, mut record) in (1..).zip(self.0) {
            let time = Timestamp::UNIX_EPOCH + SignedDuration::from_millis(100 * seq);
            (record["v"], record["seq"]) = (1.into(), seq.into());
            (record["time"], record["prev"]) = (json!(time), prev.into());
            prev = hex::encode(digest(&SHA256, record.to_string().as_bytes()));
            text += &format!("{record}\n");
        }
        let gate = Gate::prepare("");
        fs::create_dir(gate.path("state")).unwrap();
        fs::write(gate.path("state/audit.jsonl"), text).unwrap();
        gate
    }
}

/// A crawl with no purpose, in which much went wrong.
fn troubled_crawl() -> Crawl {
    let mut crawl = Crawl::default();
    for page in 0..28 {
        crawl.fetch_on_retry(&format!("http://busy.test/{page}"));
    }
    for page in 0..4 {
        crawl.fetch(&format!("http://busy.test/lost/{page}"), json!({}), 429);
    }
    crawl.refuse("http://down.test/", "robots_unreachable");
    crawl.refuse("http://closed.test/", "robots_disallowed");
    for page in 0..5 {
        crawl.fetch(&format!("http://firewall.test/{page}"), json!({}), 403);
        crawl.fetch(&format!("http://slow.test/{page}"), json!({ "crawl_delay_ms": 1000 }), 200);
    }
    let signals = json!([{ "signal": "noai", "source": "robots.txt", "reserves": ["ai-train"] }]);
    for host in 0..50 {
        crawl.fetch(&format!("http://h{host}.test/"), json!({ "signals": signals }), 200);
    }
    crawl
}

#[track_caller]
fn screen(gate: &Gate, args: &[&str]) -> Vec<String> {
    let text = gate.stdout(&[&["audit", "report"], args].concat());
    let fits = text.lines().count() < 24 && text.lines().all(|line| line.chars().count() <= 80);
    assert!(fits, "{text}");
    text.lines().map(String::from).collect()
}

/// Runs the command that ends `line`.
#[track_caller]
fn follow(gate: &Gate, line: &str) -> String {
    gate.stdout(&Vec::from_iter(line.split_once("crawlgate ").unwrap().1.split(' ')))
}

#[test]
fn bad_news_comes_first_and_each_command_shows_more_of_it() {
    let gate = troubled_crawl().into_gate();
    let lines = screen(&gate, &[]);
    let mut rest = lines.iter();
    for (news, more) in [
        ("5 URLs were lost", "http://busy.test/lost/3\nhttp://down.test/\n"),
        ("busy.test answered \"too fast\" 32 times.", "429"),
        ("4 requests to slow.test came sooner", "NO"),
        ("down.test could not be reached for 1 request.", "down.test"),
        ("firewall.test turned a crawler away 5 times in a row.", "firewall.test"),
        ("The rules of closed.test let nothing through", "unreachable"),
    ] {
        assert!(rest.next().unwrap().starts_with(news), "{news} in {lines:#?}");
        let shown = follow(&gate, rest.find(|line| line.starts_with("    crawlgate ")).unwrap());
        assert!(shown.contains(more), "{shown}");
    }
    assert!(rest.any(|line| line.starts_with("94 requests")), "{lines:#?}");
    let full = follow(&gate, lines.last().unwrap());
    assert!(full.contains("5 URLs were lost") && full.contains("\nResponses\n"), "{full}");
    assert!(!full.contains("refused everything"), "{full}");
}

#[test]
fn the_commands_keep_the_reports_logs_and_filters() {
    let gate = troubled_crawl().into_gate();
    fs::rename(gate.path("state"), gate.path("old")).unwrap();
    let lines = screen(&gate, &["old", "--host", "busy.test", "--url", "/3"]);
    assert_eq!(follow(&gate, &lines[1]), "http://busy.test/lost/3\n");
}

#[test]
fn warnings_that_do_not_fit_are_counted() {
    let mut crawl = troubled_crawl();
    for fields in [
        json!({ "verdict": "deny", "reason": "robots_disallowed", "enforced": false }),
        json!({ "reason": "site_exempt" }),
        json!({ "reason": "tunnel" }),
        json!({ "insecure": "ours", "fleet_outage": true }),
    ] {
        crawl.fetch("http://a.test/", fields, 200);
    }
    let lines = screen(&crawl.into_gate(), &[]);
    assert_eq!(
        lines.last().unwrap(),
        "4 more warnings, and the rest: crawlgate audit report --full"
    );
}

#[test]
fn answers_of_too_fast_that_cost_no_page_are_told_with_the_gap_learned_from_them() {
    let mut crawl = Crawl::default();
    crawl.fetch_on_retry("http://busy.test/");
    crawl.fetch("http://busy.test/next", json!({ "waited_ms": 900, "waited_for": "learned" }), 200);
    let gate = crawl.into_gate();
    let lines = screen(&gate, &[]);
    assert_eq!(lines[0], "busy.test answered \"too fast\" 1 time, but no URL was lost.");
    assert_eq!(lines[1], "The gate learned a slower pace for busy.test, which held 1 request.");
    assert!(follow(&gate, &lines[2]).contains("busy.test  learned"));
}

#[test]
fn a_quiet_crawl_of_many_hosts_fills_the_screen_with_the_busiest() {
    let mut crawl = Crawl::default();
    for host in (0..50).chain([7]) {
        crawl.fetch(&format!("http://{}{host}.test/", "h".repeat(host)), json!({}), 200);
    }
    let lines = screen(&crawl.into_gate(), &[]);
    assert!(lines[0].starts_with("51 requests") && lines[2] == "Nothing needs attention.");
    assert!(lines[6].starts_with("  hhhhhhh7.test") && lines.len() > 20, "{lines:#?}");
}

#[test]
fn the_line_that_names_the_logs_shares_the_screen() {
    let gate = troubled_crawl().into_gate();
    let folder = "long".repeat(40);
    fs::rename(gate.path("state"), gate.path(&folder)).unwrap();
    fs::copy(gate.path(&folder).join("audit.jsonl"), gate.path(&folder).join("b.jsonl")).unwrap();
    gate.configure(&format!("state_dir = '{folder}'"));
    let (_, report, said) = gate.cli(&["audit", "report"]);
    assert!(said.contains("reading 2 logs: 2 gates in "), "{said}");
    assert!(said.trim_end().len().div_ceil(80) + report.lines().count() < 24, "{said}{report}");
}

#[test]
fn opt_outs_are_mentioned_only_to_a_crawl_with_a_purpose() {
    let mentions = |gate: &Gate, form: &[&str]| {
        let text = gate.stdout(&[&["audit", "report"], form].concat()).to_lowercase();
        ["opt-out", "ai-train", "meta tag", "withheld"].iter().any(|it| text.contains(it))
    };
    let gate = troubled_crawl().into_gate();
    for form in [&[][..], &["--full"], &["--html", "-"]] {
        assert!(!mentions(&gate, form), "{form:?}");
    }
    assert_eq!(super::report(&gate, &[])["signals"].as_array().unwrap().len(), 50);

    let mut crawl = troubled_crawl();
    crawl.fetch("http://a.test/", json!({ "purposes": ["ai-train"] }), 200);
    assert!(mentions(&crawl.into_gate(), &["--full"]));
}
