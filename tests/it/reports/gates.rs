//! The evidence of several gates at once.

use std::fs;

use serde_json::Value;

use super::{report, warnings};
use crate::audit::assert_verify;
use crate::support::*;

/// Two gates on two machines take turns at a host, and each has one of its own.
async fn crawl() -> ([Gate; 2], [String; 2]) {
    let mut gates = ["one", "other"].map(|boot| {
        let mut gate = Gate::prepare("");
        gate.serve_with(gate.command().arg("serve").env("CRAWLGATE_BOOT_ID", boot));
        gate
    });
    let shared = Site::http("User-agent: *\nCrawl-delay: 0.3\n").await;
    for (number, gate) in gates.iter().cycle().take(4).enumerate() {
        assert_eq!(gate.get(&shared.url(&format!("/{number}"))).await.status, 200);
    }
    for (gate, host) in gates.iter_mut().zip(["b.test", "c.test"]) {
        let own = Site::http(&format!("# {host}\nUser-agent: *\nDisallow: /\n")).await;
        assert_eq!(gate.get(&own.url_at(host, "/")).await.status, 403);
        gate.stop().await;
    }
    let folders = gates.each_ref().map(|gate| gate.path("state").display().to_string());
    (gates, folders)
}

#[tokio::test]
async fn each_folder_is_verified_and_replayed_against_its_own_store() {
    let (gates, [first, second]) = crawl().await;
    let reader = Gate::prepare("");
    assert_verify(&reader, &["--replay", &first, &second], 0, "each of the 2 logs verifies");

    let head = report(&reader, &[&first, &second])["heads"][1].as_str().unwrap().to_owned();
    assert_verify(&reader, &["--head", &head, &first, &second], 0, "the head given is record");
    let other = format!("1:{}", "0".repeat(64));
    assert_verify(&reader, &["--head", &other, &first, &second], 1, "no log passes through");

    fs::copy(gates[0].path("state/audit.jsonl"), gates[1].path("state/audit.jsonl.1")).unwrap();
    assert_verify(&reader, &[&first, &second], 1, "1 of the 2 logs did not verify");
    assert!(warnings(&report(&reader, &[&first, &second])).contains("does not verify"));
}

#[tokio::test]
async fn the_report_sums_all_gates_up_and_judges_no_gap_between_them() {
    let (gates, [first, second]) = crawl().await;
    let report = report(&gates[0], &[&first, &second, &first]);
    assert_eq!(
        (&report["totals"]["requests"], &report["totals"]["refused"]),
        (&6.into(), &2.into())
    );
    assert_eq!((&report["chain_error"], &report["head"]), (&Value::Null, &Value::Null));
    assert_eq!(report["gaps_between_gates"][0]["host"], "a.test");
    let delay = &report["crawl_delays"][0];
    assert!(delay["kept"].is_null() && delay["smallest_gap_ms"].as_u64() >= Some(290), "{delay}");
    let first_lines = report["highlights"].to_string();
    assert!(first_lines.contains("clocks may differ") && !first_lines.contains("as far apart"));
    assert_eq!(warnings(&report), "");

    let tables = gates[0].stdout(&["audit", "report", "--full", &first, &second]);
    assert!(tables.contains("Smallest gaps within each machine"), "{tables}");

    let rows = gates[0].stdout(&["audit", "log", "--json", "--host", "a.test", &second, &first]);
    for (number, row) in rows.lines().enumerate() {
        let row: Value = row.parse().unwrap();
        assert!(
            row["url"].as_str().unwrap().ends_with(&format!("/{number}")) && row["status"] == 200
        );
    }
    assert_eq!(rows.lines().count(), 4);
}

#[tokio::test]
async fn gates_of_one_machine_that_share_no_pace_are_seen_to_break_a_delay() {
    let site = Site::http("User-agent: *\nCrawl-delay: 50\n").await;
    // The service gets the boot id from systemd, and its `start` record has been pruned.
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap().replace('-', "");
    let (mut service, own) = (Gate::prepare(""), Gate::start(""));
    service.serve_with(service.command().arg("serve").env("CRAWLGATE_BOOT_ID", boot.trim()));
    fs::rename(service.path("state/audit.jsonl"), service.path("pruned")).unwrap();
    eventually("a new file", async || service.path("state/audit.jsonl").exists().then_some(()))
        .await;
    service.await_records("rotate", 1).await;
    for gate in [&service, &own] {
        assert_eq!(gate.get(&site.url("/")).await.status, 200);
    }
    let report = report(&own, &["state", service.path("state").to_str().unwrap()]);
    assert_eq!(report["crawl_delays"][0]["kept"], false, "{report}");
    assert!(warnings(&report).contains("1 request to a.test came sooner"), "{report}");
    assert!(!report.to_string().contains("clocks may differ"));
}

#[tokio::test]
async fn one_gates_start_does_not_end_anothers_requests() {
    let (mut first, site) = (Gate::start(""), Site::http("").await);
    site.set("/slow", reply(200, "").after(2000));
    let slow = tokio::spawn(first.get(&site.url("/slow")).into_future());
    site.await_request("/slow").await;
    let second = Gate::start("");
    slow.await.unwrap();
    first.stop().await;
    let folders = [&first, &second].map(|gate| gate.path("state").display().to_string());
    assert_eq!(report(&first, &[&folders[0], &folders[1]])["statuses"][0]["status"], "200");
}
