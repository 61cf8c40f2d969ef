//! `/status` and `/explain`, which feed the page.

use serde_json::{Value, json};

use super::{LISTEN, ROBOTS, start};
use crate::support::{Site, eventually, reply, together};

#[tokio::test]
async fn refusals_are_shown_as_the_audit_log_has_them() {
    let ((gate, admin), site) = (start(""), Site::http(ROBOTS).await);
    let url = site.url("/private?token=hunter2&uid=42");
    gate.get(&url).await;
    gate.get(&site.url("/open")).await;
    gate.reload(&format!("{LISTEN}mode = 'report'\naudit.redact_query = ['uid']")).await;
    gate.get(&url).await;

    let status = admin.status().await;
    let shown = status["refusals"].as_array().unwrap();
    let urls: Vec<_> = shown.iter().map(|it| it["url"].as_str().unwrap()).collect();
    assert_eq!(urls, [url.replace("uid=42", "uid=REDACTED"), url.replace("hunter2", "REDACTED")]);
    let logged = gate.records("decision");
    for (shown, logged) in shown.iter().zip([&logged[2], &logged[0]]) {
        for (field, value) in shown.as_object().unwrap().iter().filter(|it| it.0 != "time") {
            assert_eq!(*value, logged[field], "{field}");
        }
    }
}

#[tokio::test]
async fn only_the_newest_refusals_are_kept_and_only_their_beginnings() {
    let ((gate, admin), site) = (start(""), Site::http(ROBOTS).await);
    let long = "x".repeat(10_000);
    for number in 0..60 {
        gate.get(&site.url(&format!("/private/{number}/{long}"))).agent(&long).await;
    }
    let answer = admin.get("/status").await;
    let refusals = answer.json()["refusals"].clone();
    assert_eq!(refusals.as_array().unwrap().len(), 50);
    assert!(refusals[0]["url"].as_str().unwrap().contains("/private/59/"));
    assert!(answer.body.len() < 100_000);
}

#[tokio::test]
async fn hosts_that_wait_or_back_off_are_listed_busiest_first() {
    let (gate, admin) = start("site = [{ hosts = ['b.test'], delay = '2m' }]");
    let site = Site::http("").await;
    site.set("/busy", reply(429, "").header("retry-after", "600"));
    gate.get(&site.url("/busy")).await;
    gate.get(&site.url_at("b.test", "/")).await;
    gate.get(&site.url_at("idle.test", "/")).await;
    let waiting = tokio::spawn(gate.get(&site.url_at("b.test", "/")).attempt());

    let queued = async || Some(admin.status().await).filter(|it| it["hosts"][0]["waiting"] == 1);
    let status = eventually("the queue", queued).await;
    let hosts = &status["hosts"];
    assert_eq!((&status["queued"], &status["busy_hosts"]), (&json!(1), &json!(2)));
    assert_eq!([&hosts[0]["host"], &hosts[1]["host"]], ["b.test", "a.test"]);
    assert!(hosts[1]["rest_s"].as_f64() > Some(300.0));
    for gauge in ["queued_requests", "waiting_hosts", "resting_hosts"] {
        assert_eq!(admin.metric(&format!("crawlgate_{gauge}")).await, Some(1.0), "{gauge}");
    }
    waiting.abort();
}

#[tokio::test]
async fn explain_judges_by_the_gates_cache_and_sends_nothing() {
    let (gate, admin) = start(
        "client = [{ name = 'otter', password = 'o', agents = ['OtterBot'] },
                   { name = 'any', password = 'a' }]",
    );
    let site = Site::https("User-agent: OtterBot\nCrawl-delay: 3\nDisallow: /private\n").await;
    let ask = async |client: &str, user_agent: Option<&str>| -> Value {
        let url = site.url("/private");
        admin
            .explain(json!({ "url": url, "client": client, "user_agent": user_agent }))
            .await
            .json()
    };
    let answer = ask("otter", Some("HeronBot/1")).await;
    assert_eq!([&answer["verdict"], &answer["rule"]], ["deny", "Disallow: /private"]);
    assert_eq!([&answer["rule_line"], &answer["crawl_delay_ms"]], [3, 3000]);
    assert_eq!(ask("any", None).await["verdict"], "allow");
    assert_eq!(ask("any", Some("OtterBot/2.0")).await["matched_agent"], "OtterBot");
    assert!(site.pages().is_empty() && gate.records("decision").is_empty());

    gate.get(&site.url("/")).sign_in("otter", "o").await;
    assert_eq!((site.robots_fetches(), gate.decided("cache")), (1, vec!["hit".into()]));
}

#[tokio::test]
async fn a_question_that_makes_no_sense_is_told_why() {
    let (_gate, admin) =
        start("client = [{ name = 'a', password = 'a' }, { name = 'b', password = 'b' }]");
    let url = "http://a.test/";
    for (question, why) in [
        (json!({}), "missing field `url`"),
        (json!({ "url": url, "agent\n": "x" }), r"unknown field `agent\n`"),
        (json!({ "url": "ftp://a.test/", "client": "a" }), "must start with http://"),
        (json!({ "url": url, "client": "a", "user_agent": "x\r\ny" }), "must be one line"),
        (json!({ "url": url }), "client must be one of a, b"),
        (json!({ "url": url, "client": "c" }), "client must be one of a, b"),
    ] {
        let answer = admin.explain(question).await;
        assert!(answer.status == 400 && answer.body.contains(why), "{answer:?}");
    }
}

#[tokio::test]
async fn failures_after_an_allow_are_shown() {
    let ((gate, admin), site) = (start("purposes = ['ai-train']"), Site::http("").await);
    site.set("/art", reply(200, "").header("x-robots-tag", "noai"));
    site.set("/error?token=hunter2", reply(502, ""));
    for path in ["/", "/art", "/error?token=hunter2"] {
        gate.get(&site.url(path)).await;
    }
    let has_both = async || Some(admin.status().await).filter(|it| it["failures"][1].is_object());
    let status = eventually("the failures", has_both).await;
    assert_eq!(status["failure_counts"], json!({ "withheld": 1, "http_502": 1 }));
    assert!(status["failures"].to_string().contains("/error?token=REDACTED"), "{status}");
}

#[tokio::test]
async fn many_queues_hide_no_back_off() {
    let ((gate, admin), site) = (start(""), Site::http("User-agent: *\nCrawl-delay: 200").await);
    site.set("/busy", reply(429, "").header("retry-after", "3600"));
    gate.get(&site.url("/busy")).await;
    let calls = || (0..55).map(|number| gate.get(&site.url_at(&format!("h{number}.test"), "/")));
    together(calls()).await;
    tokio::spawn(together(Vec::from_iter(calls())));
    gate.await_waiting(55).await;
    let status = admin.status().await;
    assert_eq!(
        (&status["busy_hosts"], &status["hosts"][50]["cause"]),
        (&json!(56), &json!("backoff"))
    );
}

#[tokio::test]
async fn explain_takes_an_array_and_then_fetches_nothing() {
    let ((gate, admin), site) = (start(""), Site::http(ROBOTS).await);
    gate.get(&site.url("/")).await;
    let private = json!({ "url": site.url("/private"), "user_agent": "OtterBot/2.0 (Zürich)" });
    let urls = json!([site.url("/"), private, site.url_at("b.test", "/"), "ftp://a.test/"]);
    let rows = admin.explain(urls).await.json();
    assert_eq!(
        json!([rows[0]["wait_ms"], rows[1]["verdict"], rows[2]["verdict"], rows[3]["url"]]),
        json!([0, "deny", "unknown", "ftp://a.test/"])
    );
    assert_eq!(site.robots_fetches(), 1);
    for (count, status) in [(10_000, 200), (10_001, 400)] {
        assert_eq!(admin.explain(json!(vec![site.url("/"); count])).await.status, status);
    }
}
