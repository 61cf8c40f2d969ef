//! The audit log of a real gate, under crashes, full disks and forgery.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use nix::sys::signal::Signal;
use serde_json::Value;

use crate::admin::{Admin, limit_file_size};
use crate::support::*;

const ROBOTS: &str = "User-agent: OtterBot\nDisallow: /private\n";

/// Runs `crawlgate audit …`, and gives its exit code, stdout and stderr.
pub fn audit(gate: &Gate, args: &[&str]) -> (i32, String, String) {
    gate.cli(&[&["audit"], args].concat())
}

pub fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| line.parse().unwrap()).collect()
}

#[track_caller]
pub fn assert_verify(gate: &Gate, args: &[&str], code: i32, words: &str) {
    let (found, out, err) = audit(gate, &[&["verify"], args].concat());
    assert!(found == code && out.contains(words), "exit {found}\n{out}{err}");
}

/// Oldest first.
fn log_files(gate: &Gate) -> Vec<PathBuf> {
    let paths = fs::read_dir(gate.path("state")).unwrap().map(|entry| entry.unwrap().path());
    let mut files: Vec<_> =
        paths.filter(|path| path.to_str().unwrap().contains("/audit.jsonl")).collect();
    files.sort();
    files.rotate_left(1);
    files
}

/// Replaces text all through the log, and gives the place of the first change.
pub fn edit(gate: &Gate, old: &str, new: &str) -> String {
    let mut first = None;
    for file in log_files(gate) {
        let text = fs::read_to_string(&file).unwrap();
        let line = text.lines().position(|line| line.contains(old));
        first =
            first.or(line.map(|at| format!("{}:{}:", file.file_name().unwrap().display(), at + 1)));
        fs::write(file, text.replace(old, new)).unwrap();
    }
    first.unwrap()
}

/// Recomputes every hash and the saved head, as a forger would.
pub fn rechain(gate: &Gate) {
    let mut prev = "0".repeat(64);
    let (mut whole, mut seq) = (prev.clone(), 0);
    for file in log_files(gate) {
        let mut text = String::new();
        for line in fs::read_to_string(&file).unwrap().split_inclusive('\n') {
            let record = line.parse::<Value>().unwrap_or_default();
            let mut line = line.to_owned();
            for (key, hash) in [("prev", &prev), ("after", &whole)] {
                line = record[key].as_str().map_or(line.clone(), |old| line.replace(old, hash));
            }
            prev = hex::encode(digest(&SHA256, line.trim_end_matches('\n').as_bytes()));
            if record.is_object() {
                whole.clone_from(&prev);
                seq = record["seq"].as_u64().unwrap();
            }
            text += &line;
        }
        fs::write(file, text).unwrap();
    }
    fs::write(gate.path("state/.audit.jsonl.head"), format!("{seq}:{whole}\n")).unwrap();
}

fn last_head(gate: &Gate) -> String {
    let service_log = gate.stderr();
    service_log.rsplit_once("head=").unwrap().1.split_whitespace().next().unwrap().into()
}

#[tokio::test]
async fn a_crawl_with_a_kill_and_rotations_is_proved_and_forgeries_are_not() {
    let site = Site::http(ROBOTS).await;
    let mut gate = Gate::start("audit.rotate_size = '4KiB'");
    assert_eq!(gate.get(&site.url("/first")).await.status, 200);
    assert_eq!(gate.get(&site.url("/private")).await.status, 403);
    let mut pages = 0..;
    eventually("two rotations", async || {
        gate.get(&site.url(&format!("/page/{}", pages.next()?))).await;
        (log_files(&gate).len() > 2).then_some(())
    })
    .await;

    // The gate dies with requests in flight, and as if in the middle of a line.
    for path in (0..20).map(|n| format!("/slow/{n}")) {
        site.set(&path, reply(200, "").after(60_000));
        tokio::spawn(gate.get(&site.url(&path)).attempt());
    }
    site.await_request("/slow/19").await;
    gate.kill();
    let live = File::options().append(true).create(true).open(gate.path("state/audit.jsonl"));
    live.unwrap().write_all(br#"{"v":1,"seq":"#).unwrap();
    assert_verify(&gate, &["--replay"], 0, "torn");

    gate.serve();
    assert_eq!(gate.get(&site.url("/after")).await.status, 200);
    assert!(gate.stop().await.success());
    let head = last_head(&gate);
    let (code, out, _) = audit(&gate, &["log", "--json"]);
    let logged = json_lines(&out);
    assert_eq!(code, 0);
    for path in site.paths() {
        assert_eq!(logged.iter().filter(|row| row["url"] == site.url(&path)).count(), 1, "{path}");
    }
    let agreed = format!("replay agrees with {} decisions", logged.len());
    assert_verify(&gate, &["--replay", "--head", &head], 0, &agreed);

    let place = edit(&gate, "/first", "/other");
    assert_verify(&gate, &[], 1, &place);
    rechain(&gate);
    assert_verify(&gate, &["--replay"], 0, &agreed);
    assert_verify(&gate, &["--head", &head], 1, "is not the head given");
    edit(&gate, "/other", "/private/other");
    rechain(&gate);
    assert_verify(&gate, &[], 0, "unbroken");
    assert_verify(&gate, &["--replay"], 1, &format!("{place} {}", site.url("/private/other")));
}

#[tokio::test]
async fn a_cut_tail_shows_only_against_a_head() {
    let site = Site::http(ROBOTS).await;
    let mut gate = Gate::start("");
    gate.get(&site.url("/a")).await;
    gate.stop().await;
    let path = gate.path("state/audit.jsonl");
    let text = fs::read_to_string(&path).unwrap();
    fs::write(&path, text.split_inclusive('\n').take(2).collect::<String>()).unwrap();
    assert_verify(&gate, &[], 1, "the gate last stopped at record");
    fs::remove_file(gate.path("state/.audit.jsonl.head")).unwrap();
    assert_verify(&gate, &[], 0, "cannot be ruled out");
    assert_verify(&gate, &["--head", &last_head(&gate)], 1, "its tail is missing");
    fs::write(&path, text.split_once('\n').unwrap().1).unwrap();
    assert_verify(&gate, &[], 1, "lines before that record were removed");
    assert_verify(&gate, &["--excerpt"], 0, "starts at record 2");
}

#[tokio::test]
async fn replay_skips_redacted_urls_and_sets_other_versions_apart() {
    let site = Site::http(ROBOTS).await;
    let mut gate = Gate::start("");
    for path in ["/a?token=hunter2", "/private", "/robots.txt"] {
        gate.get(&site.url(path)).await;
    }
    gate.stop().await;
    assert_eq!(site.paths(), ["/a?token=hunter2"]);
    assert_eq!(gate.decided("url")[0], site.url("/a?token=REDACTED"));
    assert_verify(&gate, &["--replay"], 0, "skipped 1 decision: the URL is redacted");

    let original = fs::read(gate.path("state/audit.jsonl")).unwrap();
    for (old, new, words) in [
        (&*gate.decided("robots_sha256")[0], &*"1".repeat(64), "the store has no file"),
        (r#""agents":["OtterBot"]"#, r#""agents":["Other"]"#, "robots.txt allows it"),
        (r#""verdict":"deny""#, r#""verdict":"allow""#, "verdict is"),
        (r#""rule_line":2"#, r#""rule_line":3"#, "rule_line is 3, but replay gives 2"),
    ] {
        fs::write(gate.path("state/audit.jsonl"), &original).unwrap();
        edit(&gate, old, new);
        rechain(&gate);
        assert_verify(&gate, &["--replay"], 1, words);
    }
    edit(&gate, concat!("\"", env!("CARGO_PKG_VERSION"), "\""), "\"0.0.1\"");
    rechain(&gate);
    assert_verify(&gate, &["--replay"], 0, "written by another version, 0.0.1: ");
}

#[tokio::test]
async fn a_log_that_cannot_grow_stops_requests_until_it_can() {
    let site = Site::http(ROBOTS).await;
    let mut gate = Gate::start("");
    let path = gate.path("state/audit.jsonl");
    // No room, room for part of a line, and room that comes from emptying the log itself.
    for (round, (room, empty_it)) in [(0, false), (100, false), (100, true)].into_iter().enumerate()
    {
        assert_eq!(gate.get(&site.url("/before")).await.status, 200);
        let allowed = gate.decided("verdict").iter().filter(|verdict| *verdict == "allow").count();
        gate.await_records("response", allowed).await;
        limit_file_size(&gate, fs::metadata(&path).unwrap().len() + room);
        for _ in 0..3 {
            let refused = gate.get(&site.url("/full")).await;
            assert_eq!(refused.outcome(), (503, "audit_unavailable"));
        }
        assert_verify(&gate, &["--replay"], 0, "unbroken");
        if empty_it {
            fs::copy(&path, gate.path("state/audit.jsonl.1")).unwrap();
            File::create(&path).unwrap();
        } else {
            limit_file_size(&gate, nix::libc::RLIM_INFINITY);
        }
        gate.await_records("resume", if empty_it { 1 } else { round + 1 }).await;
        assert_eq!(gate.get(&site.url("/after")).await.status, 200);
        json_lines(&fs::read_to_string(&path).unwrap());
    }
    gate.stop().await;
    assert_eq!(site.count("/full"), 0);
    assert_verify(&gate, &["--replay", "--head", &last_head(&gate)], 0, "unbroken");
    assert_eq!(audit(&gate, &["log", "--json", "--url", "/full"]).1.matches("not sent").count(), 2);
    let table = audit(&gate, &["log", "--url", "/full"]).1;
    assert_eq!(table.matches("(not sent: the audit log could not be written)").count(), 2);
    let report = audit(&gate, &["report", "--full", "--url", "/full"]).1;
    assert!(report.contains("\n0 sent") && report.contains("nor refused: 2."), "{report}");
}

#[tokio::test]
async fn a_reload_on_a_full_disk_is_on_record_exactly_if_it_took_effect() {
    let site = Site::http(ROBOTS).await;
    // With no room its line is withdrawn. With room for a part, the line has to be finished.
    for (room, message, reloads, status) in
        [(0, "the old settings stay", 0, 200), (100, "reloaded the settings", 1, 403)]
    {
        let mut gate = Gate::start("");
        // The limit also holds for the file that takes stderr, so the log must be the longer one.
        gate.get(&site.url(&format!("/private/{}", "x".repeat(4000)))).await;
        limit_file_size(&gate, fs::metadata(gate.path("state/audit.jsonl")).unwrap().len() + room);
        gate.configure("site = [{ hosts = ['a.test'], block = true }]");
        gate.signal(Signal::SIGHUP);
        eventually(message, async || gate.stderr().contains(message).then_some(())).await;
        limit_file_size(&gate, nix::libc::RLIM_INFINITY);
        assert_eq!(gate.get(&site.url("/page")).await.status, status);
        gate.stop().await;
        assert_eq!(gate.records("reload").len(), reloads);
        assert_verify(&gate, &[], 0, "unbroken");
    }
}

#[tokio::test]
async fn a_stalled_pipe_refuses_requests_and_does_not_prevent_a_stop() {
    let site = Site::http(ROBOTS).await;
    let mut gate = Gate::prepare("audit.path = 'pipe'");
    nix::unistd::mkfifo(&gate.path("pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    let _reader = File::options().read(true).write(true).open(gate.path("pipe")).unwrap();
    gate.serve();
    let (url, mut sent) = (site.url(&format!("/{}", "x".repeat(4000))), 0);
    while gate.get(&url).await.status == 200 {
        sent += 1;
        assert!(sent < 1000, "no pipe holds this many lines");
    }
    assert_eq!(gate.get(&url).await.outcome(), (503, "audit_unavailable"));
    assert!(gate.stop().await.success());
    assert_eq!(site.paths().len(), sent);
}

#[tokio::test]
async fn the_summary_of_a_run_tells_apart_urls_that_differ_only_in_a_secret() {
    let site = Site::http("").await;
    site.set("/a?token=1", reply(429, "").header("retry-after", "0"));
    let gate = Gate::prepare("");
    let mut command = tokio::process::Command::from(gate.command());
    command.args(["run", "--", "curl", "--silent"]);
    let output = command.args([1, 2].map(|n| site.url(&format!("/a?token={n}")))).output().await;
    let summary = String::from_utf8(output.unwrap().stderr).unwrap();
    assert!(summary.contains("/a?token=REDACTED (the site answered 429)"), "{summary}");
}

#[tokio::test]
#[ignore = "mounts a tmpfs in a namespace of its own, with unshare"]
async fn a_full_disk_stops_requests_until_there_is_room() {
    let site = Site::http(ROBOTS).await;
    let mut gate = Gate::prepare("audit.path = 'disk/audit.jsonl'");
    let disk = gate.serve_with_small_disk("64k", 48 << 10);

    let outcome = async || gate.get(&site.url("/page")).await.status;
    eventually("a full disk", async || (outcome().await == 503).then_some(())).await;
    let seen = site.count("/page");
    assert_eq!((outcome().await, site.count("/page")), (503, seen));
    fs::remove_file(disk.join("filler")).unwrap();
    assert_eq!(outcome().await, 200);

    let log = fs::read_to_string(disk.join("audit.jsonl")).unwrap();
    assert!(log.matches(r#""verdict":"allow""#).count() > seen);
    fs::write(gate.path("copy"), log).unwrap();
    assert_verify(&gate, &["--replay", "copy"], 0, "unbroken");
}

/// Makes each `write` to the audit log hang for as long as a file named `stall` exists.
const STALLING_WRITE: &str = r#"
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>
ssize_t write(int fd, const void *bytes, size_t count) {
    char link[32], target[4096] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (readlink(link, target, sizeof target - 1) > 0 && strstr(target, "/audit.jsonl"))
        while (access("stall", F_OK) == 0) usleep(10000);
    return syscall(SYS_write, fd, bytes, count);
}
"#;

#[tokio::test]
#[ignore = "needs cc for an LD_PRELOAD shim, and taskset"]
async fn a_stalled_disk_refuses_requests_and_prevents_no_health_check_or_stop_on_one_core() {
    let site = Site::http(ROBOTS).await;
    let mut gate = Gate::prepare("admin.listen = '127.0.0.1:0'");
    fs::write(gate.path("shim.c"), STALLING_WRITE).unwrap();
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", "-o", "shim.so", "shim.c"]).current_dir(gate.path(""));
    assert!(cc.status().unwrap().success());
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let cores = status.split_once("Cpus_allowed_list:").unwrap().1.trim_start();
    let core = cores.split(['-', ',', '\n']).next().unwrap();
    let plain = gate.command();
    let mut command = Command::new("taskset");
    command.args(["--cpu-list", core]).arg(plain.get_program()).arg("serve");
    command.env_clear().envs(plain.get_envs().filter_map(|(key, value)| Some((key, value?))));
    gate.serve_with(command.env("LD_PRELOAD", gate.path("shim.so")).current_dir(gate.path("")));
    let admin = Admin::of(&gate);
    assert_eq!(gate.get(&site.url("/before")).await.status, 200);

    fs::write(gate.path("stall"), "").unwrap();
    let mut stalled = tokio::spawn(gate.get(&site.url("/stalled")).attempt());
    assert!(gate.raw("not HTTP\r\n\r\n").await.starts_with("HTTP/1.1 400"));
    while tokio::time::timeout(Duration::from_millis(50), &mut stalled).await.is_err() {
        assert_eq!(admin.get("/healthz").await.status, 200);
    }
    assert_eq!(gate.get(&site.url("/refused")).await.outcome(), (503, "audit_unavailable"));
    assert_eq!(admin.get("/readyz").await.status, 503);
    assert!(gate.stderr().contains("a write has stalled; check the disk"));

    fs::remove_file(gate.path("stall")).unwrap();
    eventually("recovery", async || (admin.get("/readyz").await.status == 200).then_some(())).await;
    assert_eq!(gate.get(&site.url("/after")).await.status, 200);

    fs::write(gate.path("stall"), "").unwrap();
    assert!(gate.stop().await.success());
    assert!(gate.stderr().contains("cannot record the stop"));
    assert_eq!(site.paths(), ["/before", "/after"]);
    assert_verify(&gate, &["--replay"], 0, "unbroken");
}
