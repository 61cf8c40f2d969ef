//! One answer to "would this go?": `/explain` for one URL and for an array, `check --live`, and the
//! proxy itself.

use serde_json::{Value, json};

use super::{Admin, LISTEN, ROBOTS, limit_file_size, start};
use crate::support::{Gate, Site, eventually, reply};

/// Asks in all three ways, which must agree, and gives the answer.
async fn ask(gate: &Gate, admin: &Admin, url: &str) -> Value {
    let one = admin.explain(json!({ "url": url })).await.json();
    let of_array = admin.explain(json!([url])).await.json()[0].take();
    let (code, out, _) = gate.cli(&["check", "--live", "--json", url]);
    for field in ["verdict", "reason", "status", "setting", "waiting_for", "notes"] {
        assert_eq!(one[field], of_array[field], "{field}: {one} {of_array}");
        assert_eq!(one[field], out.parse::<Value>().unwrap()[field], "{field}: {one} {out}");
    }
    assert_eq!(code == 1, one["verdict"] == "deny");
    one
}

/// Asserts that the proxy refuses `url` for `reason`, and that the gate says so beforehand.
async fn assert_foreseen(gate: &Gate, admin: &Admin, url: &str, reason: &str) -> Value {
    let answer = ask(gate, admin, url).await;
    let refusal = gate.get(url).await;
    assert_eq!(refusal.outcome().1, reason);
    assert_eq!(
        json!([answer["verdict"], answer["reason"], answer["status"]]),
        json!(["deny", reason, refusal.status])
    );
    answer
}

#[tokio::test]
async fn a_spent_budget_a_pause_and_a_long_back_off_are_foreseen() {
    let (gate, admin) = start(
        "pacing = { max_refusals = 1, budget_period = '365d' }
        site = [{ hosts = 'spent.test', max_requests = 1 }]",
    );
    let site = Site::http("").await;
    site.set("/closed", reply(403, ""));
    site.set("/busy", reply(429, "").header("retry-after", "7200"));
    for (host, path, reason, waiting_for, setting) in [
        ("spent.test", "/", "budget_spent", "budget_spent", "max_requests"),
        ("closed.test", "/closed", "site_refusing", "site_refusing", "max_refusals"),
        ("busy.test", "/busy", "rate_limited", "backoff", "pacing.max_wait"),
    ] {
        let url = site.url_at(host, "/next");
        assert_eq!(ask(&gate, &admin, &url).await["verdict"], "allow");
        assert_eq!(gate.get(&site.url_at(host, path)).await.header("crawlgate-reason"), "");
        let answer = assert_foreseen(&gate, &admin, &url, reason).await;
        assert_eq!([&answer["waiting_for"], &answer["setting"]], [waiting_for, setting]);
        assert!(answer["wait_ms"].as_u64() > Some(0));
    }
    assert_eq!(site.count("/next"), 0);
}

#[tokio::test]
async fn a_wait_is_given_until_a_queue_is_full() {
    for (limit, reason) in [("queued_per_host", "rate_limited"), ("queued", "overloaded")] {
        let (gate, admin) = start(&format!("limits.{limit} = 1\npacing.max_wait = '2h'"));
        let site = Site::http("User-agent: *\nCrawl-delay: 600").await;
        let url = site.url("/");
        gate.get(&url).await;
        let answer = ask(&gate, &admin, &url).await;
        assert_eq!([&answer["verdict"], &answer["waiting_for"]], ["allow", "crawl_delay"]);

        let waiting = tokio::spawn(gate.get(&url).attempt());
        gate.await_waiting(1).await;
        assert_foreseen(&gate, &admin, &url, reason).await;
        waiting.abort();
    }
}

#[tokio::test]
async fn the_gates_own_refusals_are_foreseen() {
    let settings = "limits.url_size = '1KiB'\nsite = [{ hosts = 'ours.test', exempt = 'ours' }]";
    let ((gate, admin), site) = (start(settings), Site::http("").await);
    let long = site.url(&format!("/{}", "x".repeat(2000)));
    assert_foreseen(&gate, &admin, &long, "bad_request").await;

    let exempt = site.url_at("ours.test", "/");
    gate.reload(&format!("{LISTEN}upstream.allow = []\n{settings}")).await;
    assert_foreseen(&gate, &admin, &exempt, "destination_denied").await;

    gate.reload(&format!("{LISTEN}{settings}")).await;
    limit_file_size(&gate, 1);
    let fails = async || (gate.get(&exempt).await.status == 503).then_some(());
    eventually("a full disk", fails).await;
    assert_foreseen(&gate, &admin, &exempt, "audit_unavailable").await;
}

#[tokio::test]
async fn a_budget_that_an_address_shares_is_foreseen_for_a_new_host() {
    let (gate, admin) =
        start("pacing = { group_by = 'ip', max_requests = 1, budget_period = '365d' }");
    let site = Site::http("").await;
    gate.get(&site.url("/")).await;
    assert_foreseen(&gate, &admin, &site.url_at("b.test", "/"), "budget_spent").await;
}

#[tokio::test]
async fn a_question_that_names_no_crawler_gets_the_pause_of_any() {
    let ((gate, admin), site) = (start("pacing.max_refusals = 1"), Site::http(ROBOTS).await);
    site.set("/closed", reply(403, ""));
    gate.get(&site.url("/closed")).agent("OtterBot/2.0").await;
    for (mut question, reason, is_noted) in [
        (json!({}), "site_refusing", true),
        (json!({ "user_agent": "OtterBot/3.0" }), "site_refusing", false),
        (json!({ "user_agent": "HeronBot/1.0" }), "robots_allowed", false),
        (json!({ "agents": ["HeronBot"] }), "robots_allowed", true),
    ] {
        question["url"] = site.url("/").into();
        let answer = admin.explain(question).await.json();
        assert!(answer["reason"] == reason && answer["notes"].is_array() == is_noted, "{answer}");
    }
}

#[tokio::test]
async fn a_user_agent_that_does_not_choose_the_rules_is_told_why() {
    let (gate, admin) = start(
        "client = [{ name = 'agents', password = 'a', agents = 'OtterBot' },
                   { name = 'replaced', password = 'r', user_agent = 'OtterBot/2.0' },
                   { name = 'plain', password = 'p' }]",
    );
    let site = Site::http(ROBOTS).await;
    let url = site.url("/");
    for (client, why) in
        [("agents", "`agents` is set to OtterBot"), ("replaced", "replaces it with OtterBot/2.0")]
    {
        let question = json!({ "url": url, "client": client, "user_agent": "HeronBot/1" });
        let answer = admin.explain(question).await.json();
        assert!(answer["notes"][0].as_str().unwrap().contains(why), "{answer}");
        for check in [&["check"][..], &["check", "--live"]] {
            let args = [check, &["--client", client, "--user-agent", "HeronBot/1", &url]].concat();
            assert!(gate.cli(&args).1.contains(why), "{args:?}");
        }
    }
    let question = json!({ "url": url, "client": "plain", "user_agent": "HeronBot/1" });
    assert_eq!(admin.explain(question).await.json()["notes"], Value::Null);
}

#[tokio::test]
async fn a_fetch_that_a_back_off_holds_up_is_not_waited_for() {
    let ((gate, admin), site) = (start("pacing.group_by = 'domain'"), Site::http("").await);
    site.set("/busy", reply(429, "").header("retry-after", "280"));
    gate.get(&site.url("/busy")).await;
    let answer = admin.explain(json!({ "url": site.url_at("new.a.test", "/") })).await.json();
    assert!(answer["verdict"] == "unknown" && answer.to_string().contains("backing off until"));
    assert_eq!(site.robots_fetches(), 1);
}
