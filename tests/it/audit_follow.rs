//! `audit log --follow --json`, as a log stack would run it.

use std::fs::{self, File};
use std::io::Write;
use std::process::Stdio;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};
use tokio::time::{sleep, timeout};

use crate::run::Run;
use crate::support::*;

struct Follower {
    process: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Follower {
    fn start(gate: &Gate, args: &[&str]) -> Self {
        let mut command = Command::from(gate.command());
        command.args(["audit", "log", "--follow", "--json"]).args(args);
        let mut process = command.stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
        let lines = BufReader::new(process.stdout.take().unwrap()).lines();
        Self { process, lines }
    }

    async fn next_row(&mut self) -> Value {
        timeout(PATIENCE, self.lines.next_line()).await.unwrap().unwrap().unwrap().parse().unwrap()
    }

    async fn expect(&mut self, url: &str, status: Option<u16>) {
        let row = self.next_row().await;
        assert_eq!(json!([row["url"], row["status"]]), json!([url, status]));
    }
}

#[tokio::test]
async fn each_request_is_printed_once_across_rotations_restarts_and_a_kill() {
    let (site, mut gate) = (Site::http("").await, Gate::prepare("audit.rotate_size = '4KiB'"));
    let mut follower = Follower::start(&gate, &[]);
    for start in 0..2 {
        gate.serve();
        for round in 0..3 {
            let url = site.url(&format!("/{start}/{round}/{}", "x".repeat(3000)));
            gate.get(&url).await;
            follower.expect(&url, Some(200)).await;
        }
        gate.stop().await;
    }
    assert!(gate.stderr().contains("audit log rotated"));

    gate.configure("");
    gate.serve();
    site.set("/slow", reply(200, "").after(60_000));
    tokio::spawn(gate.get(&site.url("/slow")).attempt());
    site.await_request("/slow").await;
    gate.kill();
    let live = File::options().append(true).open(gate.path("state/audit.jsonl"));
    live.unwrap().write_all(br#"{"v":1,"seq":"#).unwrap();
    gate.serve();
    follower.expect(&site.url("/slow"), None).await;
    gate.get(&site.url("/after")).await;
    follower.expect(&site.url("/after"), Some(200)).await;
}

#[tokio::test]
async fn new_runs_are_followed_and_let_go_when_they_end() {
    let (site, mut gate) = (Site::http("").await, Gate::prepare(""));
    let mut follower = Follower::start(&gate, &[]);
    for path in ["/first", "/second"] {
        let run = Run::start(&gate, &[]);
        run.get(&site.url(path)).await;
        follower.expect(&site.url(path), Some(200)).await;
        run.finish();
    }

    gate.run();
    site.set("/slow", reply(200, "").after(60_000));
    tokio::spawn(gate.get(&site.url("/slow")).attempt());
    site.await_request("/slow").await;
    gate.kill();
    follower.expect(&site.url("/slow"), None).await;

    let descriptors = format!("/proc/{}/fd", follower.process.id().unwrap());
    eventually("the logs to be closed", async || {
        let open = fs::read_dir(&descriptors).unwrap().flatten();
        let mut open = open.filter_map(|it| fs::read_link(it.path()).ok());
        open.all(|path| !path.ends_with("audit.jsonl")).then_some(())
    })
    .await;

    fs::remove_dir_all(gate.path("state/runs")).unwrap();
    gate.serve();
    gate.get(&site.url("/gate")).await;
    follower.expect(&site.url("/gate"), Some(200)).await;
}

#[tokio::test]
async fn following_the_last_run_ends_with_it() {
    let (site, gate) = (Site::http("").await, Gate::prepare(""));
    let run = Run::start(&gate, &[]);
    let mut follower = Follower::start(&gate, &["--last-run"]);
    run.get(&site.url("/page")).await;
    follower.expect(&site.url("/page"), Some(200)).await;
    run.finish();
    assert!(timeout(PATIENCE, follower.process.wait()).await.unwrap().unwrap().success());
}

/// Waits until the cursor has been saved at or after the last record of the gate's log.
async fn await_cursor(gate: &Gate) {
    let log = fs::read_to_string(gate.path("state/audit.jsonl")).unwrap();
    eventually("the cursor", async || {
        let cursor: Value = fs::read_to_string(gate.path("cursor")).ok()?.parse().ok()?;
        let (_, position) = cursor.as_object()?.iter().find(|(name, _)| !name.contains("runs"))?;
        (position["seq"].as_u64()? >= log.lines().count() as u64).then_some(())
    })
    .await;
}

#[tokio::test]
async fn with_a_cursor_a_new_follower_repeats_nothing_and_misses_nothing() {
    let (site, mut gate) = (Site::http("").await, Gate::prepare(""));
    site.set("/slow", reply(200, "").after(60_000));
    gate.run();
    tokio::spawn(gate.get(&site.url("/slow")).attempt());
    site.await_request("/slow").await;
    gate.kill();

    gate.serve();
    site.set("/open", reply(200, "").after(60_000));
    tokio::spawn(gate.get(&site.url("/open")).attempt());
    site.await_request("/open").await;
    gate.get(&site.url("/before")).await;
    gate.await_records("response", 1).await;
    let mut first = Follower::start(&gate, &["--cursor", "cursor"]);
    first.expect(&site.url("/slow"), None).await;
    first.expect(&site.url("/before"), Some(200)).await;
    await_cursor(&gate).await;
    first.process.kill().await.unwrap();

    gate.get(&site.url("/meanwhile")).await;
    gate.await_records("response", 2).await;
    let mut second = Follower::start(&gate, &["--cursor", "cursor"]);
    second.expect(&site.url("/meanwhile"), Some(200)).await;
    gate.kill();
    gate.serve();
    second.expect(&site.url("/open"), None).await;
    await_cursor(&gate).await;
    second.process.kill().await.unwrap();

    // A new chain counts its records from 1 again.
    gate.kill();
    fs::remove_file(gate.path("state/audit.jsonl")).unwrap();
    gate.serve();
    gate.get(&site.url("/anew")).await;
    Follower::start(&gate, &["--cursor", "cursor"]).expect(&site.url("/anew"), Some(200)).await;
}

#[tokio::test]
async fn a_follower_that_is_behind_saves_its_place_and_finds_new_runs() {
    const REQUESTS: u64 = 20_000;
    let (site, gate) = (Site::http("").await, Gate::prepare(""));
    let line = |seq: u64| {
        // The first request stays open, and must not hold the others back.
        let verdict = if seq == 1 { "allow" } else { "deny" };
        let record = json!({
            "v": 1, "seq": seq, "time": "2999-03-01T09:30:00Z", "prev": "0".repeat(64),
            "event": "decision", "id": seq.to_string(), "url": "http://a.test/",
            "verdict": verdict, "reason": "site_blocked", "enforced": true,
        });
        format!("{record}\n")
    };
    fs::create_dir(gate.path("state")).unwrap();
    fs::write(gate.path("state/audit.jsonl"), String::from_iter((1..=REQUESTS).map(line))).unwrap();
    let mut first = Follower::start(&gate, &["--cursor", "cursor"]);
    first.next_row().await;
    let run = Run::start(&gate, &[]);
    run.get(&site.url("/run")).await;
    run.finish();
    // The run's request is older than the backlog, so it comes as soon as its log is found.
    while first.next_row().await["url"] != site.url("/run") {
        sleep(Duration::from_millis(1)).await;
    }
    first.process.kill().await.unwrap();

    let mut second = Follower::start(&gate, &["--cursor", "cursor"]);
    let mut row = second.next_row().await;
    if row["url"] == site.url("/run") {
        row = second.next_row().await;
    }
    assert!((3..REQUESTS).contains(&row["seq"].as_u64().unwrap()), "{row}");
}

#[tokio::test]
async fn a_log_of_which_only_the_head_is_left_is_followed_once_it_goes_on() {
    let (site, mut gate) = (Site::http("").await, Gate::start(""));
    gate.stop().await;
    fs::remove_file(gate.path("state/audit.jsonl")).unwrap();
    let run = Run::start(&gate, &[]);
    run.get(&site.url("/run")).await;
    run.finish();
    let mut follower = Follower::start(&gate, &[]);
    follower.expect(&site.url("/run"), Some(200)).await;
    gate.serve();
    gate.get(&site.url("/gate")).await;
    follower.expect(&site.url("/gate"), Some(200)).await;
}

#[test]
fn a_file_that_is_no_cursor_is_left_alone() {
    let gate = Gate::prepare("");
    let settings = fs::read(gate.path("crawlgate.toml")).unwrap();
    for file in ["crawlgate.toml", "absent/cursor"] {
        let (code, _, said) = gate.cli(&["audit", "log", "--follow", "--cursor", file]);
        assert!(code == 2 && said.contains("as a cursor; name a new file"), "{said}");
    }
    assert_eq!(fs::read(gate.path("crawlgate.toml")).unwrap(), settings);
}
