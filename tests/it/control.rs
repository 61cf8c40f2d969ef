//! `reload`, `status` and `check --live`, which ask a running gate.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::audit::json_lines;
use crate::run::Run;
use crate::support::*;

#[tokio::test]
async fn reload_prints_the_outcome_and_fails_if_the_settings_are_refused() {
    let (gate, site) = (Gate::start(""), Site::http("").await);
    gate.configure("listen = '127.0.0.1:1'\nsite = [{ hosts = ['a.test'], block = 'on holiday' }]");
    assert_eq!(gate.stdout(&["reload"]), "reloaded the settings; these need a restart: listen\n");
    assert!(gate.get(&site.url("/")).await.text().contains("on holiday"));

    gate.configure("pacing.dealy = 1");
    let (code, _, said) = gate.cli(&["reload"]);
    assert!(code == 2 && said.contains("old settings stay") && said.contains("dealy"), "{said}");
    assert_eq!(gate.get(&site.url("/")).await.status, 403);
}

#[test]
fn only_the_owner_can_ask_and_a_dead_gate_is_not_running() {
    let mut gate = Gate::start(&format!("state_dir = '{}'", "long".repeat(40)));
    let sockets = gate.path(&"long".repeat(40)).join("control");
    assert_eq!(sockets.metadata().unwrap().permissions().mode() & 0o777, 0o700);
    assert!(gate.stdout(&["status"]).starts_with("ready\n"));

    gate.kill();
    for command in [&["status"][..], &["reload"], &["check", "--live", "http://a.test/"]] {
        let (code, _, said) = gate.cli(command);
        assert!(code == 2 && said.contains("no gate is running"), "{said}");
    }
    gate.serve();
    assert_eq!(fs::read_dir(sockets).unwrap().count(), 1);
}

#[test]
fn a_run_can_be_asked_but_not_reloaded() {
    let gate = Gate::prepare("");
    let run = Run::start(&gate, &[]);
    assert_eq!(gate.status()["health"]["state"], "ready");
    assert_eq!(gate.cli(&["reload"]).0, 2);
    run.finish();
}

#[tokio::test]
async fn status_gives_the_cause_for_each_host_that_is_held_back() {
    let gate = Gate::start(
        "robots.fetch_timeout = '5m'
        pacing = { max_refusals = 1, budget_period = '365d' }
        site = [{ hosts = ['spent.test'], max_requests = 1 }]",
    );
    let (site, slow) = (Site::http("").await, Site::http("User-agent: *\nCrawl-delay: 90").await);
    let hanging = Site::http("").await;
    hanging.set("/robots.txt", reply(200, "").after(3_600_000));
    site.set("/busy", reply(429, "").header("retry-after", "3600"));
    site.set("/closed", reply(403, ""));
    for (host, path) in [("busy.test", "/busy"), ("closed.test", "/closed"), ("spent.test", "/")] {
        gate.get(&site.url_at(host, path)).await;
        gate.get(&site.url_at(host, "/")).await;
    }
    gate.get(&slow.url("/")).await;
    tokio::spawn(together(vec![gate.get(&slow.url("/")); 2]));
    tokio::spawn(together(vec![gate.get(&hanging.url_at("hanging.test", "/")); 6]));
    gate.await_waiting(8).await;

    let hosts = gate.status()["hosts"].take();
    let rows = hosts.as_array().unwrap().iter();
    assert_eq!(
        rows.map(|it| json!([it["host"], it["cause"], it["waiting"]])).collect::<Value>(),
        json!([
            ["hanging.test", "robots", 6],
            ["a.test", "crawl_delay", 2],
            ["busy.test", "backoff", 0],
            ["closed.test", "site_refusing", 0],
            ["spent.test", "budget_spent", 0],
        ])
    );
    assert!(hosts[1]["gap_ms"] == 90_000 && hosts[1]["latency_ms"].is_u64(), "{hosts}");
    assert!(gate.stdout(&["status"]).contains("since the site answered 429 for http://busy.test"));
    let one = gate.stdout(&["status", "http://Spent.test/"]);
    assert!(one.contains("1 of 1") && !one.contains("busy.test"), "{one}");
    assert!(gate.stdout(&["status", "idle.test"]).contains("no request is waiting"));
}

#[tokio::test]
async fn check_live_says_whether_and_when_and_fetches_nothing() {
    let mut gate = Gate::start("");
    let site = Site::http("User-agent: *\nDisallow: /private\nCrawl-delay: 200").await;
    gate.get(&site.url("/")).await;
    gate.get(&site.url_at("idle.test", "/robots.txt")).await;
    gate.site("block blocked.test");
    let urls = [
        site.url("/a"),
        site.url("/private"),
        site.url_at("idle.test", "/"),
        site.url_at("new.test", "/"),
        site.url_at("blocked.test", "/"),
    ];
    let mut args = vec!["check", "--live", "--json"];
    args.extend(urls.iter().map(String::as_str));

    let (code, out, _) = gate.cli(&args);
    let rows = json_lines(&out);
    assert_eq!(
        rows.iter().map(|it| json!([it["verdict"], it["waiting_for"]])).collect::<Value>(),
        json!([
            ["allow", "crawl_delay"],
            ["deny", null],
            ["allow", null],
            ["unknown", null],
            ["deny", null]
        ])
    );
    assert!((1..=200_000).contains(&rows[0]["wait_ms"].as_u64().unwrap()));
    assert_eq!((code, &rows[2]["wait_ms"]), (1, &json!(0)));

    gate.stop().await;
    gate.serve();
    assert_eq!(json_lines(&gate.cli(&args).1)[1]["rule"], "Disallow: /private", "from the store");
    assert_eq!((site.seen().len(), gate.records("decision").len()), (3, 2));
}

#[test]
fn check_live_answers_a_pipe_line_by_line_and_a_long_list_in_order() {
    let gate = Gate::start("");
    let mut command = gate.command();
    command.args(["check", "--live", "--json", "-"]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut check = command.spawn().unwrap();
    let mut input = check.stdin.take().unwrap();
    let answers = BufReader::new(check.stdout.take().unwrap()).lines();
    let mut answers = answers.map(|line| line.unwrap().parse::<Value>().unwrap()["url"].take());
    writeln!(input, "http://a.test/").unwrap();
    assert_eq!(answers.next().unwrap(), "http://a.test/");

    let urls: Vec<_> = (0..10_001).map(|n| format!("http://a.test/{n}")).collect();
    let list = urls.join("\r\n");
    std::thread::spawn(move || input.write_all(list.as_bytes()));
    assert!(answers.eq(urls));
    assert!(check.wait().unwrap().success());
}
