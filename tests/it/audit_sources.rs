//! Which logs the audit commands read: all of a state directory, copies, and logs that were cut.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::process::Command;

use serde_json::{Value, json};

use crate::audit::{assert_verify, audit, json_lines};
use crate::run::{Run, audit_log};
use crate::support::*;

/// Serves `/gate`, and then makes a run for each of `/first` and `/second`. Gives the runs' summaries.
async fn gate_and_two_runs() -> (Gate, [String; 2]) {
    let (site, mut gate) = (Site::http("User-agent: *\nAllow: /\n").await, Gate::start(""));
    gate.get(&site.url("/gate")).await;
    gate.stop().await;
    let run = async |path| {
        let run = Run::start(&gate, &[]);
        run.get(&site.url(path)).await;
        run.finish()
    };
    let summaries = [run("/first").await, run("/second").await];
    (gate, summaries)
}

/// The path and the status of each request that `audit log` lists.
#[track_caller]
fn listed(gate: &Gate, args: &[&str]) -> Vec<String> {
    let rows = json_lines(&gate.stdout(&[&["audit", "log", "--json"], args].concat()));
    let row = |row: &Value| {
        format!("{} {}", row["url"].as_str().unwrap().rsplit('/').next().unwrap(), row["status"])
    };
    rows.iter().map(row).collect()
}

fn shell(gate: &Gate, script: &str) -> String {
    let mut command = Command::new("sh");
    command.args(["-ec", script, env!("CARGO_BIN_EXE_crawlgate")]).current_dir(gate.path(""));
    let output = command.env("CRAWLGATE_CONFIG", "crawlgate.toml").output().unwrap();
    assert!(output.status.success(), "{script}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn line<'a>(said: &'a str, label: &str) -> &'a str {
    said.lines().find_map(|line| line.strip_prefix(label)).unwrap()
}

const ALL: [&str; 3] = ["gate 200", "first 200", "second 200"];

#[tokio::test]
async fn with_no_log_named_the_gates_and_all_runs_are_read_and_named() {
    let (gate, summaries) = gate_and_two_runs().await;
    assert_eq!(listed(&gate, &[]), ALL);
    let (code, report, said) = audit(&gate, &["report", "--json", "--domain", "a.test"]);
    let report: Value = report.parse().unwrap();
    assert_eq!(
        json!([code, report["totals"]["requests"], report["chain_error"]]),
        json!([0, 3, null])
    );
    let state = gate.path("state").display().to_string();
    assert_eq!(said, format!("crawlgate: reading 3 logs: audit.jsonl and 2 runs in {state}\n"));
    assert_verify(&gate, &["--replay"], 0, "replay agrees with 3 decisions in all");
    assert!(report["gaps"][0]["smallest_gap_ms"].is_u64(), "the three logs share a clock");

    assert_eq!(listed(&gate, &["state"]), ALL);
    assert_eq!(listed(&gate, &["state/runs"]), ALL[1..]);
    let files = summaries.each_ref().map(|summary| audit_log(summary));
    assert_eq!(listed(&gate, &files), ALL[1..]);
    assert_verify(&gate, &files, 0, "each of the 2 logs verifies");
    let elsewhere = Gate::prepare("");
    let folder = files[0].strip_suffix("/audit.jsonl").unwrap();
    assert_verify(&elsewhere, &["--replay", folder], 0, "agrees with 1 decision");
}

#[tokio::test]
async fn a_second_gates_log_in_the_state_directory_is_read_but_no_other_file() {
    let (site, mut gate) = (Site::http("").await, Gate::start("audit.path = 'state/second.jsonl'"));
    gate.get(&site.url("/second")).await;
    gate.stop().await;
    gate.configure("");
    gate.serve();
    gate.get(&site.url("/first")).await;
    gate.stop().await;
    shell(
        &gate,
        r#"echo '{"item":1}' >state/items.jsonl; "$0" audit log --json >out; mv out state/out.jsonl"#,
    );
    assert_eq!(listed(&gate, &[]), ["second 200", "first 200"]);
    assert_verify(&gate, &[], 0, "each of the 2 logs verifies");
}

#[tokio::test]
async fn a_summary_names_the_command_that_reports_on_that_run_alone() {
    let (gate, summaries) = gate_and_two_runs().await;
    assert_eq!(line(&summaries[1], "Report: "), "crawlgate audit report --last-run");
    assert_eq!(listed(&gate, &["--last-run"]), ["second 200"]);

    let site = Site::http("").await;
    let overtaken = Run::start(&gate, &[]);
    let others = [&[][..], &["--audit", "my log"], &["--state-dir", "other state"]];
    let runs = [overtaken].into_iter().chain(others.map(|options| Run::start(&gate, options)));
    for (number, run) in runs.enumerate() {
        run.get(&site.url(&format!("/run{number}"))).await;
        let said = run.finish();
        let flags = line(&said, "Report: crawlgate audit report ");
        let rows = json_lines(&shell(&gate, &format!(r#""$0" audit log --json {flags}"#)));
        let urls = Vec::from_iter(rows.iter().map(|row| &row["url"]));
        assert_eq!(urls, [&site.url(&format!("/run{number}"))], "{said}");
    }
}

#[test]
fn a_state_directory_or_a_folder_with_no_log_is_an_error() {
    let gate = Gate::prepare("");
    fs::create_dir(gate.path("empty")).unwrap();
    for (args, words) in [
        (&["report"][..], "name the log's files"),
        (&["report", "--last-run"], "no run has left a log"),
        (&["verify", "empty"], "the folder has no log"),
        (&["log", "--last-run", "empty"], "cannot be used with"),
    ] {
        let (code, _, said) = audit(&gate, args);
        assert!(code == 2 && said.contains(words), "{said}");
    }
}

#[tokio::test]
async fn a_record_counts_once_however_its_copies_are_given() {
    let (gate, _) = gate_and_two_runs().await;
    let by_domain = gate.stdout(&["audit", "report", "--csv"]);
    // The early copy ends between a decision and its response.
    shell(
        &gate,
        "cp -r state backup; cp state/audit.jsonl copy; gzip -k copy
         sed '/\"decision\"/q' copy >early; sed 1d copy >late",
    );
    for names in [
        "state backup",
        "backup state state/runs",
        "state copy copy.gz",
        "early state",
        "late early backup",
        "state/audit.jsonl backup/audit.jsonl */runs/*/audit.jsonl",
        "state - <copy",
    ] {
        assert_eq!(
            shell(&gate, &format!(r#""$0" audit report --csv {names}"#)),
            by_domain,
            "{names}"
        );
    }
    assert_eq!(listed(&gate, &["early", "late", "state"]), ALL);
    let report: Value =
        gate.stdout(&["audit", "report", "--json", "state", "backup"]).parse().unwrap();
    assert_eq!(report["heads"].as_array().unwrap().len(), 3);

    shell(&gate, "cp early state/audit.jsonl.1; cp copy.gz state/audit.jsonl.1.gz");
    assert_eq!(listed(&gate, &[]), ALL);
    fs::remove_file(gate.path("state/audit.jsonl")).unwrap();
    assert_eq!(listed(&gate, &[]), ALL);

    shell(&gate, "sed -i s/Allow/allow/ backup/audit.jsonl");
    assert_verify(&gate, &["state", "backup"], 1, "1 of the 6 logs did not verify");
}

#[tokio::test]
async fn two_gates_that_began_as_copies_keep_their_own_requests() {
    let (site, mut gate) = (Site::http("").await, Gate::start(""));
    gate.get(&site.url("/shared")).await;
    gate.stop().await;
    let mut clone = Gate::prepare("");
    fs::create_dir(clone.path("state")).unwrap();
    fs::copy(gate.path("state/audit.jsonl"), clone.path("state/audit.jsonl")).unwrap();

    gate.serve();
    site.set("/slow", reply(200, "").after(1500));
    let slow = tokio::spawn(gate.get(&site.url("/slow")).into_future());
    site.await_request("/slow").await;
    clone.serve();
    slow.await.unwrap();
    gate.stop().await;
    let other = clone.path("state").display().to_string();
    for names in [["state", &other], [&other, "state"]] {
        assert_eq!(listed(&gate, &names), ["shared 200", "slow 200"]);
    }
}

#[tokio::test]
async fn an_archived_file_is_one_chain_with_the_rest_of_its_log() {
    let (site, mut gate) = (Site::http("").await, Gate::prepare(""));
    for archive in ["january", "february"] {
        gate.serve();
        gate.get(&site.url("/")).await;
        gate.stop().await;
        fs::rename(gate.path("state/audit.jsonl"), gate.path(archive)).unwrap();
    }
    gate.serve();
    assert_verify(&gate, &["state", "february", "january"], 0, "ok: the chain of");
    assert_verify(&gate, &["state", "january"], 1, "was removed or moved");
}

#[tokio::test]
async fn a_cut_log_does_not_verify_however_it_is_named() {
    let (gate, [summary, _]) = gate_and_two_runs().await;
    let (log, head) = (audit_log(&summary), line(&summary, "Log head: "));
    assert_verify(&gate, &[log, "--head", head], 0, "the last");
    let whole = fs::read_to_string(log).unwrap();
    fs::write(log, whole.replace(r#""event":"stop""#, r#""event":"reload""#)).unwrap();
    assert_verify(&gate, &[log], 1, "is not the one at which the gate last stopped");

    fs::write(log, String::from_iter(whole.split_inclusive('\n').take(2))).unwrap();
    symlink(log, gate.path("link")).unwrap();
    let folder = log.strip_suffix("/audit.jsonl").unwrap();
    for names in [&[][..], &[log], &[folder], &["link"], &["state"], &[log, "state/audit.jsonl"]] {
        assert_verify(&gate, names, 1, "its tail is missing");
        assert!(gate.stdout(&[&["audit", "report"], names].concat()).contains("does not verify"));
    }
    let mut from_stdin = gate.command();
    from_stdin.args(["audit", "verify", "-"]).stdin(File::open(log).unwrap());
    assert_eq!(from_stdin.output().unwrap().status.code(), Some(1));
    assert_verify(&gate, &[log, "--excerpt"], 0, "unbroken");

    let rotated = format!("{log}.1");
    fs::rename(log, &rotated).unwrap();
    assert_verify(&gate, &[&rotated], 1, "its tail is missing");
    fs::remove_file(rotated).unwrap();
    fs::write(log, "").unwrap();
    assert_verify(&gate, &[], 1, "the log has no records");
}

#[tokio::test]
async fn a_restart_does_not_hide_that_a_log_was_cut_or_changed() {
    for (edit, words) in [
        ("sed -i 3,9d", "record 3 was removed"),
        ("truncate -s -20", "was removed"),
        ("sed -i s/stop/reload/", "was changed"),
    ] {
        let (site, mut gate) = (Site::http("").await, Gate::start(""));
        gate.get(&site.url("/")).await;
        gate.stop().await;
        shell(&gate, &format!("{edit} state/audit.jsonl"));
        gate.serve();
        gate.stop().await;
        assert!(gate.stderr().contains("was cut or changed"), "{}", gate.stderr());
        assert_verify(&gate, &[], 1, words);
    }
}

#[tokio::test]
async fn a_deleted_log_is_known_by_its_head_file() {
    let (gate, [_, summary]) = gate_and_two_runs().await;
    fs::rename(gate.path("state/audit.jsonl"), gate.path("archive")).unwrap();
    for names in [&[][..], &["state"], &["state", audit_log(&summary)]] {
        assert_verify(&gate, names, 1, "it was emptied, deleted or moved away");
    }
    assert_verify(&gate, &["state", "archive"], 0, "each of the 3 logs verifies");
    shell(&gate, "mv state/.audit.jsonl.head state/.second.jsonl.head");
    assert_verify(&gate, &[], 1, "1 of the 3 logs did not verify");

    fs::remove_file(audit_log(&summary)).unwrap();
    assert_verify(&gate, &["--last-run"], 1, "the log has no records, but");
    assert!(gate.stdout(&["audit", "report", "--last-run"]).contains("does not verify"));
    let (_, rows, said) = audit(&gate, &["log", "--json", "--last-run"]);
    assert!(rows.is_empty() && said.contains("only its head file is left"), "{rows}{said}");
}

#[tokio::test]
async fn a_damaged_head_file_is_a_failure_and_a_stop_replaces_it_whole() {
    let mut gate = Gate::start("");
    gate.stop().await;
    for text in ["2:abc", ""] {
        fs::write(gate.path("state/.audit.jsonl.head"), text).unwrap();
        assert_verify(&gate, &[], 1, ".audit.jsonl.head is damaged");
    }
    fs::hard_link(gate.path("state/.audit.jsonl.head"), gate.path("old")).unwrap();
    gate.serve();
    gate.stop().await;
    assert!(gate.stderr().contains(".audit.jsonl.head is damaged"), "{}", gate.stderr());
    assert_verify(&gate, &[], 0, "ends at the head saved beside it");
    assert_eq!(fs::read(gate.path("old")).unwrap(), b"", "the file was written in place");
}

#[tokio::test]
async fn a_gzipped_log_is_read_with_its_head() {
    let (mut gate, [_, summary]) = gate_and_two_runs().await;
    shell(&gate, "gzip state/audit.jsonl; gzip -r state/runs");
    assert_eq!(listed(&gate, &[]), ALL);
    assert_eq!(listed(&gate, &["--last-run", "--follow"]), ALL[2..]);
    gate.serve();
    gate.stop().await;
    assert_verify(&gate, &[], 0, "each of the 3 logs verifies");

    let log = audit_log(&summary);
    shell(&gate, &format!("gunzip {log}; sed -i 3,9d {log}; gzip {log}"));
    assert_verify(&gate, &["--last-run"], 1, "its tail is missing");
}

#[tokio::test]
async fn a_backup_changes_no_report_in_whichever_order_it_is_named() {
    let site = Site::http("User-agent: *\nCrawl-delay: 0.1\n").await;
    site.set("/slow", reply(200, "").after(60_000));
    // The gate names no boot, so only the shared records tie the backup to its machine.
    let mut gate = Gate::prepare("");
    gate.serve_with(gate.command().arg("serve").env("CRAWLGATE_BOOT_ID", ""));
    gate.get(&site.url("/gate")).await;
    gate.await_records("response", 1).await;
    shell(&gate, "mkdir old new; cp state/audit.jsonl old");
    tokio::spawn(gate.get(&site.url("/slow")).attempt());
    site.await_request("/slow").await;
    shell(&gate, "cp state/audit.jsonl new");
    for names in [["new", "state"], ["state", "new"]] {
        assert_eq!(gate.stdout(&[&["audit", "log", "--lost"], &names[..]].concat()), "");
    }
    let report = |names: &[&str]| gate.stdout(&[&["audit", "report", "--json"], names].concat());
    assert_eq!(report(&["old", "state"]), report(&["state"]));

    let run = Run::start(&gate, &[]);
    run.get(&site.url("/run")).await;
    run.finish();
    let alone = report(&["state"]);
    assert!(alone.contains("as far apart"), "{alone}");
    for names in [["old", "state"], ["state", "old"]] {
        assert_eq!(report(&names), alone);
    }
}

#[tokio::test]
async fn a_part_of_a_rotated_log_is_reported_and_verified_as_a_part() {
    let (site, mut gate) = (Site::http("").await, Gate::start(""));
    site.set("/slow", reply(200, "").after(60_000));
    tokio::spawn(gate.get(&site.url("/slow")).attempt());
    site.await_request("/slow").await;
    let (live, rotated) = ("state/audit.jsonl", "state/audit.jsonl.1");
    fs::rename(gate.path(live), gate.path(rotated)).unwrap();
    eventually("a new file", async || gate.path(live).exists().then_some(())).await;
    gate.await_records("rotate", 1).await;
    gate.kill();

    let report = |names: &[&str]| gate.stdout(&[&["audit", "report"], names].concat());
    let first = report(&[rotated]);
    assert!(first.contains("goes on in a later file") && !first.contains("lost"), "{first}");
    assert!(report(&[live]).contains("Records from before these files"));
    shell(&gate, "cp -r state backup");
    let whole = report(&[rotated, "backup"]);
    assert!(whole.contains("1 URL was lost") && !whole.contains("not read"), "{whole}");

    assert_verify(&gate, &[rotated], 0, "unbroken");
    shell(&gate, &format!("sed -i '$d' {rotated}"));
    assert_verify(&gate, &[rotated], 1, "but the next file");
}

#[tokio::test]
async fn a_report_says_once_that_nothing_matched_and_keeps_the_pipe_in_its_commands() {
    let (gate, _) = gate_and_two_runs().await;
    for form in ["", "--full", "--table hosts"] {
        let said = shell(&gate, &format!(r#""$0" audit report --host b.test {form} 2>&1"#));
        assert_eq!(said.matches("Nothing matched").count(), 1, "{said}");
    }
    let said = shell(&gate, r#"cat state/audit.jsonl | "$0" audit report -"#);
    assert_eq!(line(&said, "The rest: "), "... | crawlgate audit report --full -");
}

#[tokio::test]
async fn a_thousand_runs_need_few_descriptors_and_few_lines() {
    let gate = Gate::prepare("");
    for run in 2..1002 {
        let folder = gate.path(&format!("state/runs/20260301T093000Z-{run}"));
        let record = json!({
            "v": 1, "seq": 1, "time": "2026-03-01T09:30:00Z", "prev": "0".repeat(64),
            "event": "decision", "id": run.to_string(), "url": format!("http://a.test/{run}"),
            "verdict": "deny", "reason": "site_blocked", "enforced": true,
        });
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("audit.jsonl"), format!("{record}\n")).unwrap();
    }
    // This run is just starting.
    shell(&gate, "mkdir state/runs/20260301T093001Z; : >state/runs/20260301T093001Z/audit.jsonl");
    let output = |command| shell(&gate, &format!(r#"ulimit -n 32; "$0" audit {command} 2>&1"#));
    let verified = output("verify");
    assert!(verified.starts_with("crawlgate: reading 1,000 logs: 1,000 runs in "), "{verified}");
    assert!(verified.lines().count() == 3 && verified.contains("each of the 1,000"), "{verified}");
    let report = output("report");
    assert!(report.contains("1,000 requests") && report.lines().count() < 24, "{report}");
    assert_eq!(listed(&gate, &["--last-run"]), ["1001 null"]);
}

#[tokio::test]
async fn a_page_leaves_no_requests_of_an_earlier_page_beside_it() {
    let gate = Gate::prepare("");
    let lines = (0..1002).map(|id| {
        let host = if id == 0 { "small.test" } else { "large.test" };
        let record = json!({
            "v": 1, "seq": 1, "time": "2026-03-01T09:30:00Z", "prev": "0".repeat(64),
            "event": "decision", "id": id.to_string(), "url": format!("http://{host}/"),
            "verdict": "deny", "reason": "site_blocked", "enforced": true,
        });
        format!("{record}\n")
    });
    fs::write(gate.path("log"), String::from_iter(lines)).unwrap();
    let beside = gate.path("owner.requests.csv");
    let page_for =
        |host| gate.stdout(&["audit", "report", "log", "--host", host, "--html", "owner.html"]);
    page_for("large.test");
    assert!(beside.exists());
    page_for("small.test");
    assert!(!beside.exists());

    fs::write(&beside, "the operator's own notes\n").unwrap();
    page_for("small.test");
    assert!(beside.exists());
}
