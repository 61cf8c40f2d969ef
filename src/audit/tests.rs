//! Reading back what the writer wrote.

use std::fs;

use indicatif::ProgressBar;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::read::{Entry, Exchange, Filter, Item, Join, Log, Place, Reader, Record};
use super::report::Report;
use super::testing::*;
use crate::digest::Sha256;

/// What `verify` says of a log of five records after `edit`.
fn fault_after(edit: impl FnOnce(&mut Vec<String>)) -> String {
    let bench = Bench::new();
    bench.run(5);
    let mut lines = bench.text().lines().map(String::from).collect();
    edit(&mut lines);
    fs::write(&bench.path, lines.join("\n") + "\n").unwrap();
    let fault = bench.verify().err().expect("the edit must be found");
    fault.split_once("audit.jsonl:").unwrap().1.into()
}

#[test]
fn the_first_line_that_was_changed_removed_or_moved_is_named() {
    for (fault, expected) in [
        (
            fault_after(|lines| lines[2] = lines[2].replace("a.test", "b.test")),
            "3: record 3 was changed",
        ),
        (fault_after(|lines| lines[2].push(' ')), "3: record 3 was changed"),
        (
            fault_after(|lines| lines[2] = lines[2].replace(":3,", ":9,")),
            "3: this line was changed",
        ),
        (fault_after(|lines| drop(lines.remove(2))), "3: record 3 was removed or moved"),
        (fault_after(|lines| drop(lines.remove(0))), "1: the log begins with record 2"),
        (fault_after(|lines| lines.swap(1, 3)), "2: record 2 was removed or moved"),
        (
            fault_after(|lines| lines.insert(3, lines[1].clone())),
            "4: record 2 was moved or repeated",
        ),
        (fault_after(|lines| lines.push(lines[0].clone())), "6: a new chain begins"),
        (fault_after(|lines| lines[2].truncate(50)), "3: this line is not an audit record"),
        (fault_after(|lines| lines[4].truncate(50)), "5: this line is not an audit record"),
        (fault_after(|lines| lines.insert(2, "{\"v\":1,".into())), "3: this line is not an audit"),
    ] {
        assert!(fault.starts_with(expected), "{fault}");
    }
}

#[test]
fn a_torn_line_hides_no_edit() {
    let bench = Bench::new();
    bench.run(3);
    fs::write(&bench.path, bench.text() + "{\"v\":1,\"seq\":4,").unwrap();
    bench.run(1);
    assert!(bench.verify().is_ok());
    let lines: Vec<_> = bench.text().lines().map(|line| format!("{line}\n")).collect();
    for index in [2, 3] {
        for replacement in
            [lines[index].replacen("\"v\"", " \"v\"", 1), "{\"v\n".into(), String::new()]
        {
            let mut edited = lines.clone();
            edited[index] = replacement;
            fs::write(&bench.path, edited.concat()).unwrap();
            assert!(bench.verify().is_err(), "{}", edited.concat());
        }
    }
}

#[test]
fn a_log_verifies_however_an_editor_saved_it() {
    let bench = Bench::new();
    bench.run(3);
    fs::write(&bench.path, format!("\u{feff}{}\r\n", bench.text().replace('\n', "\r\n"))).unwrap();
    bench.run(1);
    assert_eq!(bench.verify().unwrap().records, 4);
}

#[test]
fn following_misses_and_repeats_nothing_across_rotations() {
    let bench = Bench::new();
    let log = bench.open();
    let live = Log::Live(bench.path.clone());
    let mut reader = Reader::open(live, true, ProgressBar::hidden()).unwrap();
    let mut seen = Vec::new();
    let mut catch_up = || {
        reader.refresh().unwrap();
        while let Some(Item::Entry(entry)) = reader.next().unwrap() {
            seen.push(entry.record.seq);
        }
    };
    for name in
        ["audit.jsonl.5", "audit.jsonl.4", "audit.jsonl.3", "audit.jsonl.2", "audit.jsonl.1"]
    {
        allow(&log, "http://a.test/").unwrap();
        // The reader sleeps through one whole file.
        if name != "audit.jsonl.3" {
            catch_up();
        }
        allow(&log, "http://a.test/").unwrap();
        if name == "audit.jsonl.2" {
            fs::copy(&bench.path, bench.beside(name)).unwrap();
            fs::File::create(&bench.path).unwrap();
        } else {
            fs::rename(&bench.path, bench.beside(name)).unwrap();
        }
        log.reopen().unwrap();
    }
    catch_up();
    assert_eq!(seen, (1..=15).collect::<Vec<_>>());
}

/// A record at `millis` with `fields` over those of an allow.
fn entry(millis: i64, fields: Value) -> Entry {
    let mut record = json!({
        "v": 1, "seq": 1, "time": Timestamp::UNIX_EPOCH + SignedDuration::from_millis(millis),
        "prev": Sha256::default(), "event": "decision", "id": millis.to_string(),
        "url": "http://a.test/", "verdict": "allow", "reason": "robots_allowed", "enforced": true,
    });
    record.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    let line = record.to_string().into_bytes();
    let place = Place { file: std::path::Path::new("log").into(), line: 1 };
    Entry { record: Record::parse(&line).unwrap(), line, place }
}

fn joined(entries: impl IntoIterator<Item = Entry>) -> (Vec<Exchange>, u64) {
    let filter = Filter::default();
    let (mut join, mut exchanges) = (Join::default(), Vec::new());
    for entry in entries {
        join.add(entry, &filter);
        exchanges.extend(std::iter::from_fn(|| join.pop()));
    }
    join.finish();
    exchanges.extend(std::iter::from_fn(|| join.pop()));
    (exchanges, join.abandoned)
}

fn report(entries: impl IntoIterator<Item = Entry>) -> Report {
    let filter = Filter::default();
    let (mut join, mut report) = (Join::default(), Report::default());
    for entry in entries {
        join.add(entry, &filter);
        report.take_from(&mut join, &filter);
    }
    join.finish();
    report.take_from(&mut join, &filter);
    report
}

fn response(id: i64) -> Entry {
    entry(id, json!({ "event": "response", "status": 200 + id }))
}

#[test]
fn exchanges_keep_the_order_of_their_decisions() {
    let decisions = [1, 2, 3].map(|id| entry(id, json!({})));
    let (exchanges, _) = joined(decisions.into_iter().chain([response(3), response(1)]));
    let outcomes: Vec<_> = exchanges.iter().map(Exchange::outcome).collect();
    assert_eq!(outcomes, ["201", "unknown", "203"]);
}

#[test]
fn a_slow_response_is_found_but_requests_that_never_end_are_let_go() {
    let bulky = |id| Entry { line: vec![b' '; 1 << 20], ..entry(id, json!({})) };
    let quick = (2..50).flat_map(|id| [bulky(id), response(id)]);
    let (exchanges, abandoned) = joined([bulky(1)].into_iter().chain(quick).chain([response(1)]));
    assert_eq!((exchanges.len(), abandoned), (49, 0));
    assert!(exchanges.iter().all(|exchange| exchange.response.is_some()));

    let (exchanges, abandoned) = joined((1..50).map(bulky));
    assert_eq!(exchanges.len(), 49);
    assert!(abandoned > 20);
}

#[test]
fn gaps_are_between_paced_requests_that_share_host_and_agent() {
    let paced = |millis, mut fields: Value| {
        fields["crawl_delay_ms"] = 1000.into();
        entry(millis, fields)
    };
    let report = report([
        paced(0, json!({})),
        paced(100, json!({ "matched_agent": "OtterBot" })),
        paced(200, json!({ "unpaced": true })),
        paced(300, json!({ "reason": "robots_txt" })),
        paced(400, json!({ "verdict": "deny", "reason": "robots_disallowed" })),
        paced(500, json!({ "url": "http://b.test/" })),
        paced(600, json!({ "matched_agent": "OtterBot", "verdict": "deny", "enforced": false })),
        paced(1200, json!({ "url": "https://a.test:8443/" })),
        paced(3000, json!({})),
    ]);
    let rows = report.gaps.table.rows();
    let rows: Vec<_> =
        rows.map(|([host, agent, _], gap)| (host, agent, gap.smallest_ms, gap.is_kept())).collect();
    assert_eq!(
        rows,
        [
            ("a.test", "OtterBot", Some(500), Some(false)),
            ("a.test", "*", Some(1200), Some(true)),
            ("b.test", "*", None, None),
        ]
    );
}

#[test]
fn a_request_that_never_left_is_neither_sent_nor_part_of_a_gap() {
    let paced = |millis| entry(millis, json!({ "crawl_delay_ms": 1000, "rule": "Allow: /" }));
    let unsent = entry(5, json!({ "event": "response", "error": "not sent: the client hung up" }));
    let report = report([paced(0), paced(5), paced(1000), unsent]);
    assert_eq!((report.totals.requests, report.totals.forwarded, report.unsent), (3, 2, 1));
    let (_, gap) = report.gaps.table.rows().next().unwrap();
    assert_eq!((gap.requests, gap.smallest_ms, gap.early), (2, Some(1000), 0));
    assert_eq!(report.statuses.rows().map(|(key, _)| key).collect::<Vec<_>>(), [["unknown"]]);
}

#[test]
fn a_request_that_comes_out_late_keeps_its_place_among_the_gaps() {
    let paced = |millis| entry(millis, json!({ "crawl_delay_ms": 1000 }));
    let bulky = |id| Entry { line: vec![b' '; 1 << 20], ..entry(id, json!({})) };
    let others = (10..50).flat_map(|id| [bulky(id), response(id)]);
    let report =
        report([paced(1), paced(4), response(4)].into_iter().chain(others).chain([response(1)]));
    let (_, gap) = report.gaps.table.rows().next().unwrap();
    assert_eq!((gap.smallest_ms, gap.early), (Some(3), 1));
}

#[test]
fn a_rule_is_not_charged_with_what_something_else_refused() {
    let refused =
        |rule, reason| entry(0, json!({ "rule": rule, "verdict": "deny", "reason": reason }));
    let report = report([
        entry(0, json!({ "rule": "Allow: /" })),
        refused("Allow: /", "rate_limited"),
        refused("Allow: /", "usage_reserved"),
        refused("Disallow: /a", "robots_disallowed"),
    ]);
    let rows = report.rules.rows().map(|([_, rule, _], it)| (rule, it.requests, it.refused));
    assert_eq!(rows.collect::<Vec<_>>(), [("Allow: /", 1, 0), ("Disallow: /a", 1, 1)]);
}

#[test]
fn a_host_is_closed_only_if_its_own_rules_let_nothing_through() {
    let refused =
        |url, reason| entry(0, json!({ "url": url, "verdict": "deny", "reason": reason }));
    let report = report([
        entry(0, json!({})),
        refused("http://a.test/", "robots_disallowed"),
        refused("http://blocked.test/", "site_blocked"),
        refused("http://closed.test/", "robots_disallowed"),
        entry(0, json!({ "url": "http://closed.test/robots.txt", "reason": "robots_txt" })),
    ]);
    assert_eq!(report.closed_hosts().map(|([host], _)| host).collect::<Vec<_>>(), ["closed.test"]);
}

#[test]
fn a_full_table_keeps_its_largest_rows_and_says_that_it_is_partial() {
    let agent = |name: String| entry(0, json!({ "user_agent": name }));
    let rare = (0..3000).map(|n| agent(format!("{n:300}")));
    let report = report([agent("big".into()), agent("big".into())].into_iter().chain(rare));
    let (key, counts) = report.user_agents.rows().next().unwrap();
    assert_eq!((key, counts.requests), (["big"], 2));
    assert!(report.user_agents.is_partial && report.user_agents.len() < 3000);
    assert_eq!(report.totals.requests, 3002);
}

#[test]
fn the_timeline_widens_its_steps_and_loses_no_request() {
    let report = report((0..500).map(|n| entry(n * n * n * 1000, json!({}))));
    assert!((60..=120).contains(&report.timeline.steps().count()));
    assert_eq!(report.timeline.steps().map(|step| step.total()).sum::<u64>(), 500);
}
