//! Which answers replace known rules, and which are challenges.

use super::RULES;
use crate::support::{Answer, Gate, Site, pause, reply};

const SHORT_TTL: &str = r#"robots.ttl = "20ms""#;
const ANUBIS: &str = r#"<!doctype html><script id="anubis_challenge" type="application/json">"#;

/// Each challenge, the words that name it, and whether it allows a site whose rules are not known.
fn challenges() -> [(Answer, &'static str, bool); 10] {
    [
        (reply(202, ""), "202 with a challenge", false),
        (reply(202, "Allow: /").header("x-amzn-waf-action", "challenge"), "x-amzn-waf", false),
        (reply(200, "").header("cf-mitigated", "Challenge"), "cf-mitigated", false),
        (reply(200, ANUBIS), "Anubis", false),
        (reply(200, "<script src='/_Incapsula_Resource?a=1'></script><body>"), "Imperva", false),
        (reply(200, "<script>var a,sucuri_cloudproxy_js='';</script>"), "Sucuri", false),
        (reply(429, "").header("x-vercel-mitigated", "challenge"), "x-vercel-mitigated", false),
        (reply(503, "").header("cf-mitigated", "challenge"), "cf-mitigated", false),
        (reply(403, "").header("cf-mitigated", "challenge"), "cf-mitigated", true),
        (reply(405, "").header("x-amzn-waf-action", "captcha"), "x-amzn-waf", true),
    ]
}

fn html(body: &str) -> Answer {
    reply(200, body).header("content-type", "Text/HTML; charset=utf-8")
}

/// A site whose rules the gate knows, and whose next fetch gets `answer`.
async fn after_rules(gate: &Gate, answer: Answer) -> Site {
    let site = Site::http(RULES).await;
    assert_eq!(gate.get(&site.url("/x")).await.status, 403);
    site.set("/robots.txt", answer);
    pause(30).await;
    site
}

#[tokio::test]
async fn what_is_not_the_sites_real_answer_leaves_known_rules_standing() {
    let gate = Gate::start(SHORT_TTL);
    let others = [
        reply(400, ""),
        reply(451, ""),
        reply(302, "").header("location", "/robots.txt"),
        reply(200, "\n<html>\n<button>Allow cookies</button>\n</html>"),
        html("Back soon"),
    ];
    let answers = others.into_iter().chain(challenges().map(|(answer, ..)| answer));
    for (index, answer) in answers.enumerate() {
        let site = after_rules(&gate, answer).await;
        assert_eq!(
            gate.get(&site.url("/x")).await.outcome(),
            (403, "robots_disallowed"),
            "{index}"
        );
        assert_eq!(gate.get(&site.url("/y")).await.status, 200, "{index}");
        assert_eq!(gate.decided("cache").last().unwrap(), "stale", "{index}");
        assert_eq!(gate.get(&site.url("/robots.txt")).await.text(), RULES, "{index}");
    }
}

#[tokio::test]
async fn rules_that_stood_outlast_a_restart_and_their_verdicts_replay() {
    let mut gate = Gate::start(SHORT_TTL);
    let site = after_rules(&gate, html("<p>Back soon")).await;
    for _ in 0..2 {
        assert_eq!(gate.get(&site.url("/x")).await.status, 403);
        gate.stop().await;
        gate.serve();
    }
    assert_eq!(site.robots_fetches(), 2);
    assert!(
        gate.command().args(["audit", "verify", "--replay"]).output().unwrap().status.success()
    );
}

#[tokio::test]
async fn a_file_a_404_or_a_410_replaces_known_rules() {
    let gate = Gate::start(SHORT_TTL);
    let answers = [
        reply(404, "<html>"),
        reply(410, ""),
        reply(204, ""),
        html(""),
        html(&format!("# We no longer send {ANUBIS}\n")),
        html("<html><pre>\nUser-agent: *\nDisallow: /y\n</pre>"),
    ];
    for (index, answer) in answers.into_iter().enumerate() {
        let site = after_rules(&gate, answer).await;
        assert_eq!(gate.get(&site.url("/x")).await.status, 200, "{index}");
        assert_eq!(gate.decided("cache").last().unwrap(), "fetched", "{index}");
    }
}

#[tokio::test]
async fn a_web_page_allows_while_no_rules_are_known() {
    let (site, gate) = (Site::http("").await, Gate::start(SHORT_TTL));
    for page in ["<html>1", "<html>2<script src=/_Incapsula_Resource></script>"] {
        site.set("/robots.txt", html(page));
        assert_eq!(gate.get(&site.url("/x")).await.status, 200);
        pause(30).await;
    }
    assert_eq!(gate.decided("reason"), ["robots_allowed"; 2]);
    assert!(!gate.decided("cache").contains(&"stale".into()));
}

#[tokio::test]
async fn a_challenge_is_named_and_leaves_other_crawlers_their_own_try() {
    let gate = Gate::start("");
    for (index, (challenge, name, allows)) in challenges().into_iter().enumerate() {
        let site = Site::http("").await;
        site.on("/robots.txt", move |seen| match seen.header("user-agent") {
            "Heron/1" => reply(200, RULES),
            _ => challenge.clone(),
        });
        for _ in 0..2 {
            let first = gate.get(&site.url("/x")).await;
            assert_eq!(first.status, if allows { 200 } else { 503 }, "{name}");
            assert!(allows || first.text().contains(name), "{}", first.text());
        }
        let fetch = gate.await_records("robots", 2 * index + 1).await.remove(2 * index);
        assert!(fetch["error"].as_str().unwrap().contains(name), "{fetch}");

        assert_eq!(gate.get(&site.url("/x")).agent("Heron/1").await.status, 403, "{name}");
        assert_eq!(gate.get(&site.url("/x")).await.status, 403, "{name}");
        assert_eq!(site.robots_fetches(), 2, "{name}");
    }
}

#[tokio::test]
async fn a_known_tdmrep_json_stands_against_a_web_page_and_gives_way_to_a_file() {
    let reserved = r#"[{"location": "/", "tdm-reservation": 1}]"#;
    let gate = Gate::start(&format!("purposes = ['ai-train']\n{SHORT_TTL}"));
    for (answer, status) in [(html("<p>Sorry"), 403), (reply(202, ""), 403), (html("[]"), 200)] {
        let site = Site::http("").await;
        site.set("/.well-known/tdmrep.json", reply(200, reserved));
        assert_eq!(gate.get(&site.url("/")).await.status, 403);
        site.set("/.well-known/tdmrep.json", answer);
        pause(30).await;
        assert_eq!(gate.get(&site.url("/")).await.status, status);
    }
}

#[tokio::test]
async fn a_crawlers_own_request_with_credentials_gets_past_a_cached_401() {
    let (site, gate) = (Site::http("").await, Gate::start(""));
    site.on("/robots.txt", |seen| match seen.header("authorization") {
        "" => reply(401, ""),
        _ => reply(200, RULES),
    });
    let own = gate.get(&site.url("/robots.txt"));
    assert_eq!(own.clone().header("authorization", "Bearer b").await.text(), RULES);
    assert_eq!((own.await.status, site.robots_fetches()), (401, 2));
    assert_eq!(gate.decided("reason"), ["robots_txt"; 2]);

    let open = Site::http(RULES).await;
    gate.get(&open.url("/robots.txt")).header("authorization", "Bearer b").await;
    assert_eq!(open.robots_fetches(), 1);
}
