//! The lists in `/status` stay true through floods, restarts and reloads.

use serde_json::{Value, json};

use super::{Admin, LISTEN, ROBOTS, start};
use crate::support::{Gate, Site, eventually, reply, together};

/// Has this many clients hang up in a queue.
pub async fn hang_up(gate: &Gate, clients: usize) {
    let site = Site::http("").await;
    let call = gate.get(&site.url_at("slow.test", "/"));
    gate.site("slow slow.test --delay 1m");
    call.clone().await;
    let waiting = Vec::from_iter((0..clients).map(|_| tokio::spawn(call.clone().attempt())));
    gate.await_waiting(clients).await;
    waiting.iter().for_each(|it| it.abort());
    gate.await_waiting(0).await;
}

/// The held hosts and their causes, by name.
async fn held(admin: &Admin) -> Value {
    let hosts = admin.status().await["hosts"].take();
    hosts
        .as_array()
        .unwrap()
        .iter()
        .map(|it| (it["host"].as_str().unwrap(), it["cause"].clone()))
        .collect()
}

#[tokio::test]
async fn a_flood_of_one_kind_pushes_out_no_other() {
    let ((gate, admin), site) = (start("pacing.max_wait = '2h'"), Site::http(ROBOTS).await);
    site.set("/error", reply(500, ""));
    site.set("/gateway", reply(502, ""));
    gate.site("block blocked.test");
    gate.get(&site.url_at("blocked.test", "/")).await;
    gate.get(&site.url_at("b.test", "/gateway")).await;
    together(vec![gate.get(&site.url("/private")); 60]).await;
    together((0..60).map(|n| gate.get(&site.url_at(&format!("h{n}.test"), "/error")))).await;
    hang_up(&gate, 59).await;

    let is_full = |it: &Value| it["hang_ups"][49].is_object() && it["failures"][49].is_object();
    let status = eventually("the lists", async || Some(admin.status().await).filter(is_full)).await;
    let refusals = status["refusals"].as_array().unwrap();
    assert!(refusals[..49].iter().all(|it| it["reason"] == "robots_disallowed"), "{status}");
    assert_eq!(json!([refusals.len(), refusals[49]["reason"]]), json!([50, "site_blocked"]));
    assert!(status["failures"].to_string().contains("http_502"), "{status}");
    assert_eq!(status["hang_ups"][0]["waited_for"], "delay");
}

#[tokio::test]
async fn pauses_are_listed_after_a_restart_and_follow_the_settings() {
    let settings = |max: u32| {
        format!(
            "pacing = {{ max_refusals = 1, budget_period = '365d', group_by = 'domain' }}
            site = [{{ hosts = ['www.spent.test', 'cdn.shop.test'], max_requests = {max} }},
                    {{ hosts = 'member.test', group = 'g', max_requests = {max} }}]"
        )
    };
    let ((mut gate, admin), site) = (start(&settings(1)), Site::http("").await);
    site.set("/closed", reply(403, ""));
    for host in ["www.spent.test", "cdn.shop.test", "member.test", "idle.test"] {
        gate.get(&site.url_at(host, "/")).await;
    }
    gate.get(&site.url_at("api.closed.test", "/closed")).agent("OtterBot/2.0").await;
    let all = json!({
        "spent.test": "budget_spent",
        "shop.test": "budget_spent",
        "group:g": "budget_spent",
        "closed.test": "site_refusing",
    });
    assert_eq!(held(&admin).await, all);

    gate.stop().await;
    gate.serve();
    let admin = Admin::of(&gate);
    assert_eq!(held(&admin).await, all);
    assert!(gate.stdout(&["status"]).contains("1 of 1"));

    for (max, expected) in [(2, json!({ "closed.test": "site_refusing" })), (1, all)] {
        gate.reload(&format!("{LISTEN}{}", settings(max))).await;
        eventually("the list", async || (held(&admin).await == expected).then_some(())).await;
    }
}

#[tokio::test]
async fn a_spent_budget_is_found_among_many_hosts_after_a_crash() {
    let (mut gate, _) = start("pacing = { max_requests = 1, budget_period = '365d' }");
    let site = Site::http("").await;
    gate.get(&site.url_at("z.test", "/")).await;
    gate.kill();
    let store = rusqlite::Connection::open(gate.path("state/store.db")).unwrap();
    let fill = "WITH RECURSIVE n(i) AS (VALUES (1) UNION ALL SELECT i + 1 FROM n WHERE i < 1000)
        INSERT INTO hosts (name, until, fields) SELECT 'h' || i || '.test', 1 << 62, '{}' FROM n";
    store.execute_batch(fill).unwrap();
    drop(store);

    gate.serve();
    let (admin, expected) = (Admin::of(&gate), json!({ "z.test": "budget_spent" }));
    eventually("the budget", async || (held(&admin).await == expected).then_some(())).await;
}

#[tokio::test]
async fn a_queue_behind_site_slow_names_the_override() {
    let (gate, admin) = start(
        "site = [{ hosts = 'own.test', delay = '3m' }, { hosts = 'member.test', group = 'g' }]",
    );
    let site = Site::http("").await;
    let hosts = ["api.shop.test", "member.test", "own.test"];
    for domain in ["shop.test", "member.test", "own.test"] {
        gate.stdout(&["site", "slow", domain, "--delay", "2m", "--reason", "the owner asked"]);
    }
    let calls = hosts.map(|host| gate.get(&site.url_at(host, "/")));
    together(calls.clone()).await;
    let answer = admin.explain(json!({ "url": site.url_at(hosts[0], "/") })).await.json();
    assert!(answer["notes"][0].as_str().unwrap().contains("`site slow`"), "{answer}");
    tokio::spawn(together(calls));
    gate.await_waiting(3).await;

    let status = admin.status().await;
    for index in 0..2 {
        let host = &status["hosts"][index];
        assert_eq!(host["slowed_by"], status["overrides"][index]["id"], "{status}");
        assert!(host["cause"] == "delay" && host["detail"].to_string().contains("the owner asked"));
    }
    assert_eq!(status["hosts"][2]["slowed_by"], Value::Null, "its own delay is longer");
    assert!(gate.stdout(&["status"]).contains("`site slow shop.test`: the owner asked"));
}

#[tokio::test]
async fn answers_of_too_fast_are_counted_and_leave_a_learned_gap() {
    let ((gate, admin), site) = (start("pacing.retries = 1"), Site::http("").await);
    site.set("/busy", reply(430, ""));
    gate.get(&site.url_at("www.shop.test", "/busy")).await;
    let has_ended = async || Some(admin.status().await).filter(|it| it["failures"][0].is_object());
    let status = eventually("the response", has_ended).await;
    assert_eq!(status["too_fast"], json!({ "retried": 1, "relayed": 1 }));
    assert_eq!(status["failure_counts"], json!({ "http_430": 1 }));

    let learned = json!({ "shop.test": "learned" });
    eventually("the gap alone", async || (held(&admin).await == learned).then_some(())).await;
    assert!(gate.stdout(&["status", "www.shop.test"]).contains("`site resume` clears it"));
    for series in [r#"too_fast_total{retried="true"}"#, "retries_total", "learned_hosts"] {
        assert_eq!(admin.metric(&format!("crawlgate_{series}")).await, Some(1.0), "{series}");
    }
    gate.site("resume www.shop.test");
    assert_eq!(held(&admin).await, json!({}));
}

#[tokio::test]
async fn a_domain_that_backs_off_is_listed_and_explains_its_other_hosts() {
    let ((gate, admin), site) = (start("pacing.max_wait = '10s'"), Site::http("").await);
    site.set("/busy", reply(429, "").header("retry-after", "300"));
    let other = site.url_at("d.farm.test", "/");
    gate.get(&other).await;
    for host in ["a.farm.test", "b.farm.test", "c.farm.test"] {
        gate.get(&site.url_at(host, "/busy")).await;
    }
    assert_eq!(admin.status().await["domains"][0]["domain"], "farm.test");
    assert_eq!(admin.metric("crawlgate_resting_domains").await, Some(1.0));
    assert!(gate.stdout(&["status", "d.farm.test"]).contains("all of farm.test: several"));
    assert!(!gate.stdout(&["status", "b.test"]).contains("farm.test"));
    assert_eq!(admin.explain(json!({ "url": other })).await.json()["reason"], "rate_limited");
    assert_eq!(gate.get(&other).await.outcome(), (429, "rate_limited"));
}
