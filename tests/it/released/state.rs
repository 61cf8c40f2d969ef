//! This build on a copy of the state directory that a release left.

use std::fs;
use std::path::Path;

use aws_lc_rs::digest::{SHA256, digest};
use jiff::{SignedDuration, Timestamp};
use rusqlite::Connection;
use serde_json::{Value, json};

use super::crawl::{BUDGET_SITE, SHOP_ETAG, SHOP_ROBOTS, SHOP_TDMREP};
use super::{
    THIS_BUILD, files_in, into_current_period, records, releases, releases_with, run, shift_json,
};
use crate::support::{Gate, Site, eventually, reply};

/// The files that hold what the release printed for its own state, and the commands.
pub const OUTPUTS: [(&str, &str); 4] = [
    ("output/cache-list.jsonl", "cache list --json"),
    ("output/audit-log.jsonl", "audit log --json"),
    ("output/audit-log.csv", "audit log --csv"),
    ("output/audit-report.json", "audit report --json"),
];

#[test]
fn commands_give_the_results_that_the_release_gave() {
    for release in releases() {
        let gate = copy_of(&release, "");
        for (name, arguments) in OUTPUTS {
            let (then, now) =
                (fs::read_to_string(release.join(name)).unwrap(), stdout(&gate, arguments));
            if name.ends_with(".csv") {
                assert_eq!(then.lines().count(), now.lines().count());
                for (then, now) in then.lines().zip(now.lines()) {
                    assert!(format!("{now},").starts_with(&format!("{then},")), "{then}\n{now}");
                }
            } else {
                assert_extends(&json_values(&then), &json_values(&now), name);
            }
        }
    }
}

#[test]
fn a_released_store_is_shown_and_cleared() {
    for release in releases() {
        let gate = copy_of(&release, "");
        assert!(stdout(&gate, "cache show shop.test").contains("2  Disallow: /cart\n"));
        assert_eq!(stdout(&gate, "cache clear shop.test"), "cleared 1 origin\n");
        assert!(!stdout(&gate, "cache list").contains("shop.test"));
        for file in [SHOP_ROBOTS, SHOP_TDMREP] {
            assert_eq!(stdout(&gate, &format!("cache show {}", sha256(file))), file);
        }
    }
}

#[test]
fn a_released_log_verifies_and_replays() {
    for release in releases() {
        assert_replays(&release, &copy_of(&release, ""));
    }
}

#[tokio::test]
async fn fresh_entries_and_a_saved_pace_are_used_without_a_fetch() {
    for release in releases() {
        let site = Site::http("").await;
        let mut gate = resume(&release, SignedDuration::ZERO, &site);
        for (url, outcome) in [
            ("http://shop.test/cart", (403, "robots_disallowed")),
            ("http://shop.test/reserved/2", (403, "usage_reserved")),
            ("http://shop.test/cart/help", (200, "")),
            ("http://bare.test/", (200, "")),
            ("http://down.test/", (503, "robots_unreachable")),
            ("http://slow.test/", (429, "rate_limited")),
        ] {
            assert_eq!(gate.get(url).await.outcome(), outcome, "{url}");
        }
        // No pinned store has an ai.txt.
        let targets = site.seen().into_iter().map(|seen| seen.target);
        let targets = Vec::from_iter(targets.filter(|target| target != "/ai.txt"));
        assert_eq!(targets, ["/cart/help", "/"]);
        stop_and_replay(&release, &mut gate).await;
    }
}

#[tokio::test]
async fn saved_overrides_budgets_and_pauses_still_bind() {
    for release in releases_with("state/overrides.json") {
        let site = Site::http("").await;
        let mut gate = resume(&release, SignedDuration::ZERO, &site);
        for (url, outcome) in [
            ("ordered.test/", (403, "site_blocked")),
            ("partly.test/cart", (403, "site_blocked")),
            ("partly.test/", (200, "")),
            ("lifted.test/", (200, "")),
            ("slowed.test/", (200, "")),
            ("slowed.test/", (429, "rate_limited")),
            ("budget.test/", (429, "budget_spent")),
            ("busy.test/", (429, "rate_limited")),
            ("resumed.test/", (200, "")),
            ("closed-door.test/", (503, "site_refusing")),
        ] {
            assert_eq!(gate.get(&format!("http://{url}")).await.outcome(), outcome, "{url}");
        }
        stop_and_replay(&release, &mut gate).await;
    }
}

#[tokio::test]
async fn what_was_saved_under_a_www_name_binds_both_names() {
    for release in releases_with("state/overrides.json") {
        let site = Site::http("").await;
        let mut gate = prepare(&release, SignedDuration::ZERO, &site);
        let rename =
            "UPDATE paces SET name = 'www.' || name; UPDATE counters SET name = 'www.' || name";
        Connection::open(gate.path("state/store.db")).unwrap().execute_batch(rename).unwrap();
        for _ in 0..2 {
            gate.serve();
            for (host, reason) in [
                ("budget.test", "budget_spent"),
                ("www.busy.test", "rate_limited"),
                ("busy.test", "rate_limited"),
                ("slow.test", "rate_limited"),
            ] {
                assert_eq!(gate.get(&format!("http://{host}/")).await.outcome(), (429, reason));
            }
            gate.stop().await;
        }
    }
}

#[tokio::test]
async fn an_expired_entry_is_revalidated_and_a_pruned_one_is_fetched_again() {
    for release in releases() {
        for days in [2, 4000] {
            let site = Site::http("").await;
            site.on("/robots.txt", |seen| match seen.header("if-none-match") {
                SHOP_ETAG => reply(304, ""),
                _ => reply(200, SHOP_ROBOTS),
            });
            let mut gate = resume(&release, SignedDuration::from_hours(24 * days), &site);
            if days > 30 {
                let pruned = async || (!stdout(&gate, "cache list").contains("shop")).then_some(());
                eventually("the pruning", pruned).await;
            }
            assert_eq!(
                gate.get("http://shop.test/cart").await.outcome(),
                (403, "robots_disallowed")
            );
            stop_and_replay(&release, &mut gate).await;
            let fetch = gate.records("robots").pop().unwrap();
            assert_eq!(fetch["outcome"], if days > 30 { "rules" } else { "unchanged" });
        }
    }
}

/// The robots.txt of `news.test` has two readings. A build follows one, so the other differs.
#[test]
fn a_difference_is_a_correction_from_another_version_and_a_failure_from_this_one() {
    let release = releases().into_iter().find(|release| release.ends_with("0.1.0")).unwrap();
    let (gate, records) = (copy_of(&release, ""), records(&release.join("state")));
    let granted = records.iter().find(|it| it["url"] == "http://news.test/news/today").unwrap();
    assert_eq!(granted["signals"][0]["signal"], "Content-Usage: /news/ train-ai=y");
    let mut reserved = granted.clone();
    (reserved["verdict"], reserved["reason"]) = ("deny".into(), "usage_reserved".into());
    reserved["signals"] = json!([
        { "signal": "Content-Usage: train-ai=n", "source": "robots.txt", "line": 2, "reserves": ["ai-train"] }
    ]);

    let replay_as = |version: &str| {
        let mut start = records[0].clone();
        start["version"] = version.into();
        fs::write(gate.path("both.jsonl"), chain([start, granted.clone(), reserved.clone()]))
            .unwrap();
        let output = run(THIS_BUILD.as_ref(), &gate, "audit verify --replay both.jsonl");
        (output.status.code(), String::from_utf8(output.stdout).unwrap())
    };
    let (code, text) = replay_as("0.0.1");
    assert_eq!((code, text.matches("another version, 0.0.1").count()), (Some(0), 1), "{text}");
    let (code, text) = replay_as(env!("CARGO_PKG_VERSION"));
    assert!(code == Some(1) && text.contains("with 1 decision and differs from 1"), "{text}");
}

/// A gate, not yet started, whose state is a writable copy of the release's.
fn copy_of(release: &Path, settings: &str) -> Gate {
    let gate = Gate::prepare(settings);
    fs::create_dir(gate.path("state")).unwrap();
    for file in files_in(&release.join("state")) {
        let copy = gate.path("state").join(file.file_name().unwrap());
        fs::write(copy, fs::read(file).unwrap()).unwrap();
    }
    gate
}

/// Serves on a copy whose store looks as if the release had stopped `ago`. Every host is `site`.
fn resume(release: &Path, ago: SignedDuration, site: &Site) -> Gate {
    let mut gate = prepare(release, ago, site);
    gate.serve();
    gate
}

/// Like [`resume`], with no process yet.
fn prepare(release: &Path, ago: SignedDuration, site: &Site) -> Gate {
    let hosts = format!("upstream.hosts = {{ '*.test' = '127.0.0.1:{}' }}", site.port);
    let sites =
        format!("site = [{BUDGET_SITE}, {{ hosts = 'closed-door.test', max_refusals = 1 }}]");
    let gate = copy_of(release, &format!("purposes = 'ai-train'\n{hosts}\n{sites}"));
    let stop = records(&release.join("state")).pop().unwrap();
    let stopped: Timestamp = stop["time"].as_str().unwrap().parse().unwrap();
    shift_times(&gate.path("state/store.db"), (Timestamp::now() - ago).duration_since(stopped));
    gate
}

/// Moves every time in a store of schema 1, and changes nothing else in it.
fn shift_times(store: &Path, by: SignedDuration) {
    let (db, micros) = (Connection::open(store).unwrap(), i64::try_from(by.as_micros()).unwrap());
    let exists = |table: &str| db.table_exists(None, table).unwrap();
    let times = [
        ("entries", "expires"),
        ("files", "used_until"),
        ("paces", "until"),
        ("counters", "until"),
    ];
    for (table, column) in times.into_iter().filter(|(table, _)| exists(table)) {
        db.execute(&format!("UPDATE {table} SET {column} = {column} + ?1"), [micros]).unwrap();
    }
    let documents = [("entries", "record"), ("paces", "pace"), ("counters", "counters")];
    for (table, column) in documents.into_iter().filter(|(table, _)| exists(table)) {
        let select = format!("SELECT id, {column} FROM {table} WHERE {column} IS NOT NULL");
        let mut select = db.prepare(&select).unwrap();
        let rows = select.query_map([], |row| Ok((row.get(0)?, row.get(1)?))).unwrap();
        for (id, json) in rows.map(Result::unwrap).collect::<Vec<(i64, String)>>() {
            let json = shift_json(&json, by);
            let json = if table == "counters" { into_current_period(&json) } else { json };
            let update = format!("UPDATE {table} SET {column} = ?1 WHERE id = ?2");
            db.execute(&update, (json, id)).unwrap();
        }
    }
}

async fn stop_and_replay(release: &Path, gate: &mut Gate) {
    assert!(gate.stop().await.success());
    assert!(!gate.stderr().contains("damaged"), "{}", gate.stderr());
    let (before, after) = (records(&release.join("state")), records(&gate.path("state")));
    assert_eq!(after[before.len()]["event"], "start");
    assert_replays(release, gate);
}

/// The log must be one chain from its first record, through the head that the release left.
fn assert_replays(release: &Path, gate: &Gate) {
    let head = fs::read_to_string(release.join("state/.audit.jsonl.head")).unwrap();
    let text = stdout(gate, &format!("audit verify --replay --head {head}"));
    let length = records(&gate.path("state")).len();
    assert!(text.contains(&format!("the chain of {length} records is unbroken")), "{text}");
    assert!(text.contains("replay agrees with") && !text.contains("with 0 "), "{text}");
    // Replay forgives another version every difference, and only one is expected.
    let mut corrections = text.lines().filter(|line| line.contains("another version"));
    assert!(corrections.all(|line| line.contains("http://news.test/news/")), "{text}");
}

/// `now` may have more fields than `then`, and other words in its caveats and highlights.
fn assert_extends(then: &Value, now: &Value, path: &str) {
    match (then, now) {
        (Value::Object(then), Value::Object(now)) => {
            for (name, value) in then {
                let path = format!("{path}.{name}");
                assert_extends(value, now.get(name).unwrap_or_else(|| panic!("no {path}")), &path);
            }
        }
        (Value::Array(then), Value::Array(now)) if path.ends_with(".caveats") => {
            assert!(now.len() >= then.len(), "{path}: {now:?}");
        }
        (Value::Array(then), Value::Array(now)) if then.len() == now.len() => {
            for (index, (then, now)) in then.iter().zip(now).enumerate() {
                assert_extends(then, now, &format!("{path}[{index}]"));
            }
        }
        (Value::String(_), Value::String(_)) if path.contains(".highlights[") => {}
        _ => assert_eq!(then, now, "{path}"),
    }
}

fn json_values(text: &str) -> Value {
    serde_json::Deserializer::from_str(text).into_iter::<Value>().map(Result::unwrap).collect()
}

/// A log of just these records.
fn chain(records: impl IntoIterator<Item = Value>) -> String {
    let (mut log, mut prev) = (String::new(), "0".repeat(64));
    for (seq, mut record) in (1..).zip(records) {
        (record["seq"], record["prev"]) = (seq.into(), prev.into());
        let line = record.to_string();
        prev = sha256(&line);
        log += &format!("{line}\n");
    }
    log
}

fn sha256(text: &str) -> String {
    hex::encode(digest(&SHA256, text.as_bytes()))
}

#[track_caller]
fn stdout(gate: &Gate, arguments: &str) -> String {
    super::stdout(THIS_BUILD.as_ref(), gate, arguments)
}
