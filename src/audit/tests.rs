//! Reading back what the writer wrote.

use std::fs;

use indicatif::ProgressBar;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::AuditLog;
use super::read::{
    AtEnd, Disposition, Filter, Join, Location, Log, LogEntry, LogItem, LogReader, LogRecord,
    LoggedRequest, VerdictFilter,
};
use super::report::Report;
use super::testing::*;
use crate::digest::Sha256;

#[test]
fn the_first_line_that_was_changed_removed_or_moved_is_named() {
    type Edit = fn(&mut Vec<String>);
    let cases: [(Edit, &str); _] = [
        (|lines| lines[2] = lines[2].replace("a.test", "b.test"), "3: record 3 was changed"),
        (|lines| lines[2].push(' '), "3: record 3 was changed"),
        (|lines| lines[2] = lines[2].replace(":3,", ":9,"), "3: this line was changed"),
        (|lines| drop(lines.remove(2)), "3: record 3 was removed or moved"),
        (|lines| drop(lines.remove(0)), "1: the log begins with record 2"),
        (|lines| lines.swap(1, 3), "2: record 2 was removed or moved"),
        (|lines| lines.insert(3, lines[1].clone()), "4: record 2 was moved or repeated"),
        (|lines| lines.push(lines[0].clone()), "6: a new chain begins"),
        (|lines| lines[2].truncate(50), "3: this line is not an audit record"),
        (|lines| lines[4].truncate(50), "5: this line is not an audit record"),
        (|lines| lines.insert(2, "{\"v\":1,".into()), "3: this line is not an audit"),
    ];
    for (edit, expected) in cases {
        let fixture = TestLog::new();
        fixture.run(5);
        let mut lines = fixture.text().lines().map(String::from).collect();
        edit(&mut lines);
        fs::write(&fixture.path, lines.join("\n") + "\n").unwrap();
        let error = fixture.verify().err().expect("the edit must be found");
        assert!(error.split_once("audit.jsonl:").unwrap().1.starts_with(expected), "{error}");
    }
}

#[test]
fn a_torn_line_hides_no_edit() {
    let fixture = TestLog::new();
    fixture.run(3);
    fs::write(&fixture.path, fixture.text() + "{\"v\":1,\"seq\":4,").unwrap();
    fixture.run(1);
    assert!(fixture.verify().is_ok());
    let lines: Vec<_> = fixture.text().lines().map(|line| format!("{line}\n")).collect();
    for index in [2, 3] {
        for replacement in
            [lines[index].replacen("\"v\"", " \"v\"", 1), "{\"v\n".into(), String::new()]
        {
            let mut edited = lines.clone();
            edited[index] = replacement;
            fs::write(&fixture.path, edited.concat()).unwrap();
            assert!(fixture.verify().is_err(), "{}", edited.concat());
        }
    }
}

#[test]
fn a_log_verifies_however_an_editor_saved_it() {
    let fixture = TestLog::new();
    fixture.run(3);
    fs::write(&fixture.path, format!("\u{feff}{}\r\n", fixture.text().replace('\n', "\r\n")))
        .unwrap();
    fixture.run(1);
    assert_eq!(fixture.verify().unwrap().records(), 4);
}

#[test]
fn a_log_in_utf16_is_read_but_not_appended_to() {
    let fixture = TestLog::new();
    fixture.run(3);
    let text = format!("\u{feff}{}", fixture.text());
    let saved: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    fs::write(&fixture.path, &saved).unwrap();
    assert_eq!(fixture.verify().unwrap().records(), 3);
    assert!(AuditLog::open(&fixture.path, &fixture.settings).is_err());
    assert_eq!(fs::read(&fixture.path).unwrap(), saved);
}

#[test]
fn the_chain_continues_from_a_first_line_with_a_byte_order_mark() {
    let fixture = TestLog::new();
    fixture.run(1);
    fs::write(&fixture.path, format!("\u{feff}{}", fixture.text())).unwrap();
    fixture.run(1);
    assert_eq!(fixture.verify().unwrap().records(), 2);
}

#[test]
fn following_misses_and_repeats_nothing_across_rotations() {
    let fixture = TestLog::new();
    let log = fixture.open();
    let live = Log::Live(fixture.path.clone());
    let mut reader = LogReader::open(live, AtEnd::Follow, ProgressBar::hidden()).unwrap();
    let mut seen = Vec::new();
    let mut catch_up = || {
        reader.refresh().unwrap();
        while let Some(LogItem::LogEntry(entry)) = reader.next().unwrap() {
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
            fs::copy(&fixture.path, fixture.beside(name)).unwrap();
            fs::File::create(&fixture.path).unwrap();
        } else {
            fs::rename(&fixture.path, fixture.beside(name)).unwrap();
        }
        log.reopen().unwrap();
    }
    catch_up();
    assert_eq!(seen, (1..=15).collect::<Vec<_>>());
}

/// A record at `millis` with `fields` over those of an allow.
fn entry(millis: i64, fields: Value) -> LogEntry {
    let mut record = json!({
        "v": 1, "seq": 1, "time": Timestamp::UNIX_EPOCH + SignedDuration::from_millis(millis),
        "prev": Sha256::default(), "event": "decision", "id": millis.to_string(),
        "url": "http://a.test/", "verdict": "allow", "reason": "robots_allowed", "enforced": true,
    });
    record.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    let line = record.to_string().into_bytes();
    let location = Location { file: std::path::Path::new("log").into(), line: 1 };
    LogEntry { record: LogRecord::parse(&line).unwrap(), line, location }
}

fn joined(entries: impl IntoIterator<Item = LogEntry>) -> (Vec<LoggedRequest>, u64) {
    let (mut join, mut requests) = (Join::default(), Vec::new());
    for entry in entries {
        join.add(0, entry);
        requests.extend(std::iter::from_fn(|| join.pop()));
    }
    join.finish();
    requests.extend(std::iter::from_fn(|| join.pop()));
    (requests, join.abandoned())
}

fn report(entries: impl IntoIterator<Item = LogEntry>) -> Report {
    filtered_report(Filter::default(), entries)
}

fn filtered_report(filter: Filter, entries: impl IntoIterator<Item = LogEntry>) -> Report {
    let (mut join, mut report) = (Join::new(&filter.hosts_only()), Report::new(filter));
    for entry in entries {
        join.add(0, entry);
        report.take_from(&mut join);
    }
    join.finish();
    report.take_from(&mut join);
    report.finish();
    report
}

fn response(id: i64) -> LogEntry {
    entry(id, json!({ "event": "response", "status": 200 + id }))
}

fn bulky(millis: i64) -> LogEntry {
    LogEntry { line: vec![b' '; 1 << 20], ..entry(millis, json!({})) }
}

/// Enough finished requests that an open one before them is parked.
fn crowd() -> impl Iterator<Item = LogEntry> {
    (10..50).flat_map(|id| [bulky(id), response(id)])
}

#[test]
fn exchanges_keep_the_order_of_their_decisions() {
    let decisions = [1, 2, 3].map(|id| entry(id, json!({})));
    let (requests, _) = joined(decisions.into_iter().chain([response(3), response(1)]));
    let outcomes: Vec<_> = requests.iter().map(LoggedRequest::status_text).collect();
    assert_eq!(outcomes, ["201", "unknown", "203"]);
}

#[test]
fn a_slow_response_is_found_but_requests_that_never_end_are_let_go() {
    let quick = (2..50).flat_map(|id| [bulky(id), response(id)]);
    let (requests, abandoned) = joined([bulky(1)].into_iter().chain(quick).chain([response(1)]));
    assert_eq!((requests.len(), abandoned), (49, 0));
    assert!(requests.iter().all(|request| request.response.is_some()));

    let (requests, abandoned) = joined((1..50).map(bulky));
    assert_eq!(requests.len(), 49);
    assert!(abandoned > 20);
}

#[test]
fn gaps_are_between_sent_requests_that_share_host_and_agent() {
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
    let rows: Vec<_> = rows
        .map(|([host, agent, _], row)| (host, agent, row.gap.smallest_ms, row.is_kept()))
        .collect();
    assert_eq!(
        rows,
        [
            ("a.test", "*", Some(200), Some(false)),
            ("a.test", "OtterBot", Some(500), Some(false)),
            ("b.test", "*", None, None),
        ]
    );
    assert_eq!(["a.test", "b.test"].map(|host| report.gaps.overall_ms(host)), [Some(100), None]);
}

#[test]
fn a_request_that_never_left_is_neither_sent_nor_part_of_a_gap() {
    let paced = |millis| entry(millis, json!({ "crawl_delay_ms": 1000, "rule": "Allow: /" }));
    let unsent = entry(5, json!({ "event": "response", "error": "not sent: the client hung up" }));
    let report = report([paced(0), paced(5), paced(1000), unsent]);
    let unsent = report.dispositions.get(Disposition::Unsent);
    assert_eq!((report.totals.requests, report.totals.forwarded, unsent), (3, 2, 1));
    assert_eq!(gap_of(&report), (2, Some(1000), 0));
    assert_eq!(report.statuses.rows().map(|(key, _)| key).collect::<Vec<_>>(), [["unknown"]]);
}

#[test]
fn a_request_that_comes_out_late_keeps_its_place_among_the_gaps() {
    let first = [paced(1), paced(4), response(4)];
    let report = report(first.into_iter().chain(crowd()).chain([response(1)]));
    assert_eq!(gap_of(&report), (2, Some(3), 1));
}

fn paced(millis: i64) -> LogEntry {
    entry(millis, json!({ "crawl_delay_ms": 1000, "purposes": ["search"] }))
}

/// The second attempt at the request that was decided at `id`.
fn retry(millis: i64, id: i64) -> LogEntry {
    let id = id.to_string();
    let fields =
        json!({ "event": "retry", "id": id, "attempt": 2, "cause": "c", "crawl_delay_ms": 1000 });
    entry(millis, fields)
}

fn retry_cancelled(id: i64) -> LogEntry {
    entry(id, json!({ "event": "retry_cancelled", "attempt": 2, "error": "not sent: e" }))
}

/// The attempts in the gaps, the smallest gap, and how many came too soon.
fn gap_of(report: &Report) -> (u64, Option<u64>, u64) {
    let (_, row) = report.gaps.table.rows().next().unwrap();
    (row.gap.attempts, row.gap.smallest_ms, row.early)
}

#[test]
fn a_gap_is_kept_down_to_ten_milliseconds_short() {
    assert_eq!(gap_of(&report([paced(0), paced(990)])), (2, Some(990), 0));
    assert_eq!(gap_of(&report([paced(0), paced(989)])), (2, Some(989), 1));
}

#[test]
fn spellings_of_one_agent_share_a_gap() {
    let by =
        |millis, agent| entry(millis, json!({ "crawl_delay_ms": 1000, "matched_agent": agent }));
    assert_eq!(gap_of(&report([by(0, "OtterBot"), by(5, "otterbot")])), (1, Some(5), 1));
}

#[test]
fn a_retry_counts_in_the_gaps_at_its_own_time_but_not_as_a_request() {
    let report = report([paced(0), paced(1000), retry(1300, 0), response(0), paced(2000)]);
    assert_eq!(gap_of(&report), (4, Some(300), 2));
    assert_eq!((report.totals.requests, report.totals.forwarded, report.totals.retries), (3, 3, 1));
}

#[test]
fn a_cancelled_retry_counts_nowhere_and_its_request_is_still_sent() {
    let unsent = entry(0, json!({ "event": "response", "error": "not sent: e" }));
    let cancelled = report([paced(0), retry(5, 0), retry_cancelled(0), response(0)]);
    assert_eq!((gap_of(&cancelled), cancelled.totals.retries), ((1, None, 0), 0));
    let retried = report([paced(0), retry(5, 0), unsent]);
    assert_eq!((retried.totals.sent, retried.dispositions.get(Disposition::Unsent)), (1, 0));
}

#[test]
fn a_retry_of_a_parked_request_keeps_its_place_and_can_be_cancelled() {
    for (is_cancelled, expected) in [(false, (3, Some(7), 1)), (true, (2, Some(5007), 0))] {
        let entries = [paced(0)].into_iter().chain(crowd()).chain([retry(5000, 0), paced(5007)]);
        let end = is_cancelled.then(|| retry_cancelled(0)).into_iter().chain([response(0)]);
        assert_eq!(gap_of(&report(entries.chain(end))), expected);
    }
}

#[test]
fn a_filter_hides_a_request_and_its_retries_from_the_counts_but_not_from_the_gaps() {
    let by_id = Filter { ids: vec!["9".into()], ..Filter::default() };
    let by_response = Filter { verdict: Some(VerdictFilter::Withheld), ..Filter::default() };
    let by_time = Filter { since: Some(paced(9).record.time), ..Filter::default() };
    for filter in [by_id, by_response, by_time] {
        let withheld = entry(9, json!({ "event": "response", "withheld": true }));
        let elsewhere = entry(1, json!({ "url": "http://b.test/", "crawl_delay_ms": 1000 }));
        let entries = [paced(0), elsewhere, retry(5, 0), paced(9), response(0), withheld];
        let report = filtered_report(filter, entries);
        assert_eq!((report.totals.requests, report.totals.retries), (1, 0));
        assert_eq!(gap_of(&report), (3, Some(4), 2));
        assert_eq!((report.gaps.table.len(), report.gaps.hosts.len()), (1, 1));
    }
}

#[test]
fn an_attempt_that_got_no_connection_is_neither_sent_nor_part_of_a_gap() {
    let failed = |id| entry(id, json!({ "event": "response", "fault": "connection_refused" }));
    let report = report([paced(0), retry(3, 0), failed(0), paced(5), failed(5), paced(1000)]);
    assert_eq!(gap_of(&report), (2, Some(1000), 0));
    assert_eq!((report.totals.sent, report.totals.retries, report.totals.other()), (2, 0, 1));
}

#[test]
fn a_delay_is_not_called_kept_where_the_logs_of_two_gates_overlap() {
    let report = report([0, 2000, 100, 2100].map(paced));
    assert_eq!(report.gaps.table.rows().next().unwrap().1.is_kept(), None);
}

#[test]
fn a_request_that_the_gate_answered_or_refused_is_not_counted_as_sent() {
    let report = report([
        entry(0, json!({ "reason": "robots_txt" })),
        entry(1, json!({ "verdict": "deny", "reason": "robots_disallowed" })),
        entry(2, json!({ "verdict": "deny", "reason": "robots_disallowed", "enforced": false })),
    ]);
    let totals = report.totals;
    assert_eq!((totals.forwarded, totals.would_refuse, totals.refused), (1, 1, 1));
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

fn refused(url: &str, reason: &str) -> LogEntry {
    entry(0, json!({ "url": url, "verdict": "deny", "reason": reason }))
}

#[test]
fn a_host_is_closed_only_if_its_own_rules_let_nothing_through() {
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
fn a_host_that_was_visited_is_not_closed_after_its_row_was_dropped() {
    let mut report = report([entry(1, json!({})), response(1)]);
    report.hosts.retain(|_| false);
    report.hosts.mark_partial();
    let mut join = Join::default();
    join.add(0, refused("http://a.test/", "robots_disallowed"));
    report.take_from(&mut join);
    let (host, counts) = report.hosts.rows().next().unwrap();
    assert_eq!((host, counts.forwarded), (["a.test"], 0));
    assert_eq!(report.closed_hosts().count(), 0);
}

#[test]
fn report_mode_is_not_charged_with_a_request_that_never_left() {
    let denied = json!({ "verdict": "deny", "reason": "robots_disallowed", "enforced": false });
    let unsent = json!({ "event": "response", "error": "not sent: the client hung up" });
    let report = report([entry(0, denied), entry(0, unsent)]);
    assert_eq!((report.totals.would_refuse, report.would_refuse.len()), (0, 0));
}

#[test]
fn a_refusal_is_charged_only_to_the_signal_that_reserves_the_purpose() {
    let signals = ["ai-train", "search"]
        .map(|purpose| json!({ "signal": purpose, "source": "header", "reserves": [purpose] }));
    let fields = json!({
        "verdict": "deny", "reason": "usage_reserved", "purposes": ["search"], "signals": signals,
    });
    let report = report([entry(0, fields)]);
    let rows = report.signals.rows().map(|([_, signal, ..], counts)| (signal, counts.refused));
    assert_eq!(rows.collect::<Vec<_>>(), [("ai-train", 0), ("search", 1)]);
}

#[test]
fn a_full_table_keeps_its_largest_rows_and_says_that_it_is_partial() {
    let agent = |name: String| entry(0, json!({ "user_agent": name }));
    let rare = (0..3000).map(|n| agent(format!("{n:300}")));
    let report = report([agent("big".into()), agent("big".into())].into_iter().chain(rare));
    let (key, counts) = report.user_agents.rows().next().unwrap();
    assert_eq!((key, counts.requests), (["big"], 2));
    assert!(report.user_agents.is_partial() && report.user_agents.len() < 3000);
    assert_eq!(report.totals.requests, 3002);
}

#[test]
fn the_timeline_widens_its_steps_and_loses_no_request() {
    let report = report((0..500).map(|n| entry(n * n * n * 1000, json!({}))));
    assert!((60..=120).contains(&report.timeline.steps().count()));
    assert_eq!(report.timeline.steps().map(|step| step.total()).sum::<u64>(), 500);
}
