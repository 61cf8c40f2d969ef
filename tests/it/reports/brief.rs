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
    assert_eq!(lines[0], "busy.test answered \"too fast\" once, but no URL was lost.");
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

/// What the JSON says needs attention, as one text.
fn attention(gate: &Gate, filter: &[&str]) -> String {
    let mut report = super::report(gate, filter);
    let warnings = report["attention"].take();
    warnings.as_array().unwrap().iter().map(|it| it["text"].as_str().unwrap()).collect()
}

#[test]
fn the_page_and_the_json_have_the_bad_news_too() {
    let gate = troubled_crawl().into_gate();
    let (page, json) = (gate.stdout(&["audit", "report", "--html", "-"]), attention(&gate, &[]));
    for news in ["5 URLs were lost", " 32 times", "reached for 1", "5 times in a row", "rules of"] {
        assert!(page.contains(news) && json.contains(news), "{news} in {json}");
    }
    assert_eq!(super::report(&gate, &[])["attention"][0]["topic"], "lost");
}

#[test]
fn a_filter_makes_up_no_finding() {
    let mut crawl = troubled_crawl();
    for page in 0..12 {
        crawl.fetch(&format!("http://m.test/{page}"), json!({}), [403, 200][page % 2]);
    }
    crawl.refuse("http://m.test/no", "robots_disallowed");
    let gate = crawl.into_gate();
    for (filter, only) in [
        (["--status", "403"], ("refusing_hosts", "firewall.test")),
        (["--url", "firewall.test/3"], ("refusing_hosts", "firewall.test")),
        (["--reason", "robots_disallowed"], ("closed_hosts", "closed.test")),
    ] {
        let report = super::report(&gate, &filter);
        for table in ["refusing_hosts", "closed_hosts"] {
            let hosts =
                Vec::from_iter(report[table].as_array().unwrap().iter().map(|it| &it["host"]));
            assert_eq!(hosts, Vec::from_iter((table == only.0).then_some(only.1)), "{filter:?}");
        }
    }
    assert!(attention(&gate, &["--status", "200"]).contains("28 times."));
}

#[test]
fn the_rules_are_not_blamed_for_what_the_operator_blocked() {
    let mut crawl = Crawl::default();
    crawl.refuse("http://a.test/1", "robots_disallowed");
    crawl.refuse("http://a.test/2", "site_blocked");
    let gate = crawl.into_gate();
    assert_eq!(attention(&gate, &[]), "");
    assert_eq!(super::report(&gate, &[])["closed_hosts"][0]["cause"], "mixed");
}

#[test]
fn a_spent_budget_a_pause_and_a_failed_post_need_attention() {
    let mut crawl = Crawl::default();
    crawl.fetch("http://form.test/", json!({ "method": "POST" }), 429);
    let gate = crawl.into_gate();
    let expected =
        "1 request other than GET failed or was put off.form.test answered \"too fast\" once.";
    assert_eq!(attention(&gate, &[]), expected);

    for (reason, news) in [
        ("budget_spent", "The budget for a.test was spent, so the gate refused 1 request."),
        ("site_refusing", "a.test kept turning a crawler away, so the gate refused 1 request."),
    ] {
        let mut crawl = Crawl::default();
        crawl.fetch("http://a.test/1", json!({}), 403);
        crawl.refuse("http://a.test/2", reason);
        let gate = crawl.into_gate();
        let lines = screen(&gate, &[]);
        let command = lines.iter().skip_while(|line| *line != news).nth(1).expect(news);
        assert!(follow(&gate, command).contains(reason), "{command}");
    }
}

#[test]
fn what_a_killed_gate_was_holding_is_no_refusal_and_keeps_its_answer() {
    let mut crawl = Crawl::default();
    let held = |id: &str, status: Option<u16>| {
        json!({
            "event": "held", "id": id, "method": "GET", "url": "http://a.test/",
            "waited_ms": 1000, "status": status,
        })
    };
    let id = crawl.decide("http://a.test/", json!({}));
    crawl.0.extend([held(&id, Some(429)), held("99", None)]);
    let gate = crawl.into_gate();
    let rows = gate.stdout(&["audit", "log", "--json"]);
    let rows = rows.lines().map(|line| line.parse::<Value>().unwrap());
    let rows =
        Value::from_iter(rows.map(|it| json!([it["verdict"], it["status"], it["too_fast"]])));
    assert_eq!(rows, json!([["allow", 429, true], ["none", null, null]]));
    assert_eq!(super::report(&gate, &[])["totals"]["refused"], 0);
    assert_eq!(super::report(&gate, &["--verdict", "deny"])["totals"]["requests"], 0);
}

#[test]
fn a_damaged_line_is_not_quoted_to_a_sites_owner() {
    let gate = troubled_crawl().into_gate();
    let log = gate.path("state/audit.jsonl");
    let damaged = fs::read_to_string(&log).unwrap().replace("robots_unreachable", "http://x.test/");
    fs::write(log, damaged).unwrap();
    assert!(gate.cli(&["audit", "report", "--json"]).1.contains("http://x.test/"));
    for form in [&["--json"][..], &["--full"], &["--html", "-"]] {
        let (_, text, _) = gate.cli(&[&["audit", "report", "--host", "busy.test"], form].concat());
        assert!(text.contains("does not verify"), "{text}");
        assert!(!text.contains("x.test") && !text.contains("audit.jsonl"), "{text}");
    }
}

#[test]
fn tables_and_totals_say_plainly_what_is_known() {
    let mut crawl = Crawl::default();
    let tunnel = json!({ "reason": "tunnel", "crawl_delay_ms": 1000, "waited_ms": 600 });
    crawl.decide("https://tunnel.test", tunnel);
    let id = crawl.decide("http://quick.test/", json!({ "waited_ms": 60 }));
    crawl.0.push(json!({ "event": "response", "id": id, "status": 200, "withheld": true }));
    let gate = crawl.into_gate();
    let tables = gate.stdout(&["audit", "report", "--table", "crawl_delays,waits"]);
    assert!(tables.contains("unknown\n") && tables.contains("0.600 s"), "{tables}");
    assert!(!tables.contains("quick.test"), "{tables}");
    assert_eq!(super::report(&gate, &[])["waits"][1]["host"], "quick.test");
    let totals = "2 sent (with 1 answer withheld), 0 refused; 0 B received";
    assert!(screen(&gate, &[]).iter().any(|line| line == totals));
}
