//! Sites that show robots.txt only to a caller with a cookie or a password.

use super::RULES;
use crate::support::{Answer, Call, Gate, Server, Site, pause, reply, together};

const DISALLOWED: (u16, &str) = (403, "robots_disallowed");

/// A site that gives `refusal` for robots.txt, unless the request has `ok=1` or the right token.
async fn members_only(refusal: Answer) -> Site {
    let site = Site::http("").await;
    site.set("/login", reply(200, "Please sign in"));
    site.set("/blank", reply(200, ""));
    site.set("/gone", reply(404, ""));
    site.on("/robots.txt", move |seen| {
        let is_member =
            seen.header("cookie").contains("ok=1") || seen.header("authorization") == "Bearer ok";
        if is_member { reply(200, RULES) } else { refusal.clone() }
    });
    site
}

fn with_cookie(gate: &Gate, site: &Site, path: &str, cookie: &str) -> Call {
    gate.get(&site.url(path)).header("cookie", cookie)
}

#[tokio::test]
async fn rules_that_only_credentials_are_shown_bind_after_one_try() {
    let mut gate = Gate::start("");
    let to = |location: &str| reply(302, "").header("location", location);
    let refusals = [
        reply(401, ""),
        reply(403, ""),
        reply(200, "").header("cf-mitigated", "challenge"),
        reply(503, "").header("cf-mitigated", "challenge"),
        reply(200, "<script src='/_Incapsula_Resource?a=1'></script>"),
        reply(307, "<script>var sucuri_cloudproxy_js=''</script>"),
        reply(200, "<html>Sign in"),
        reply(200, r#"{"error": "sign in"}"#),
        to("/login"),
        to("/blank"),
        to("/gone"),
        to(&format!("http://b.test:{}/sso", crate::support::closed_port())),
    ];
    for (index, refusal) in refusals.into_iter().enumerate() {
        for (name, value) in [("cookie", "a=b; ok=1"), ("authorization", "Bearer ok")] {
            let site = members_only(refusal.clone()).await;
            let get = |path| gate.get(&site.url(path)).header(name, value);
            for refused in together([get("/x"), get("/x"), get("/x")]).await {
                assert_eq!(refused.outcome(), DISALLOWED, "{index} {name}");
            }
            assert_eq!(get("/y").await.status, 200);
            assert_eq!(get("/robots.txt").await.text(), RULES);
            assert_eq!((site.robots_fetches(), site.count("/x")), (2, 0), "{index} {name}");
        }
    }
    gate.stop().await;
    assert_eq!(gate.records("robots")[1]["with_credentials"], true);
    gate.stdout(&["audit", "verify", "--replay"]);
    for file in ["state/audit.jsonl", "state/store.db"] {
        let stored = String::from_utf8_lossy(&std::fs::read(gate.path(file)).unwrap()).into_owned();
        assert!(!stored.contains("ok=1") && !stored.contains("Bearer ok"), "{file}");
    }
}

#[tokio::test]
async fn an_earlier_crawler_without_the_right_cookie_hides_no_rule_and_reads_no_private_file() {
    let basic = reply(401, "").header("www-authenticate", "Basic realm=\"a\"");
    let (site, gate) = (members_only(basic).await, Gate::start(""));
    assert_eq!(gate.get(&site.url("/x")).await.status, 200);
    assert_eq!(with_cookie(&gate, &site, "/x", "ok=0").await.status, 200);
    assert_eq!(with_cookie(&gate, &site, "/x", "ok=1").await.outcome(), DISALLOWED);
    assert_eq!(gate.get(&site.url("/x")).await.outcome(), DISALLOWED);

    for call in
        [gate.get(&site.url("/robots.txt")), with_cookie(&gate, &site, "/robots.txt", "ok=0")]
    {
        let own = call.await;
        assert_eq!((own.status, &*own.text()), (401, ""));
        assert_eq!(own.header("www-authenticate"), "Basic realm=\"a\"");
    }
    assert_eq!(site.robots_fetches(), 3);
}

#[tokio::test]
async fn tries_are_bounded_and_the_crawlers_own_request_still_sees_the_file() {
    let (site, gate) = (members_only(reply(403, "")).await, Gate::start(""));
    // A machine that is slow enough earns one more try after 20 s, and another after 40 s.
    together((0..30).map(|n| with_cookie(&gate, &site, "/y", &format!("session={n}")))).await;
    assert!((1 + 3..=1 + 5).contains(&site.robots_fetches()));
    together((0..30).map(|n| with_cookie(&gate, &site, "/y", &format!("c{n}=1")))).await;
    assert_eq!((site.robots_fetches(), site.count("/y")), (1 + 8, 60));
    assert_eq!(with_cookie(&gate, &site, "/robots.txt", "ok=1").await.text(), RULES);
}

#[tokio::test]
async fn a_later_run_has_tries_of_its_own() {
    let (site, mut gate) = (members_only(reply(200, "<html>Sign in")).await, Gate::start(""));
    together((2..9).map(|n| with_cookie(&gate, &site, "/y", &format!("ok={n}")))).await;
    gate.stop().await;
    gate.serve();
    assert_eq!(with_cookie(&gate, &site, "/x", "ok=1").await.outcome(), DISALLOWED);
}

#[tokio::test]
async fn credentials_go_to_no_other_origin_and_no_signed_in_page_is_kept() {
    let (site, other, gate) = (Site::http("").await, Site::http("").await, Gate::start(""));
    let away = other.url("/account");
    site.on("/robots.txt", move |seen| match seen.header("cookie") {
        "" => reply(403, ""),
        _ => reply(302, "").header("location", &away),
    });
    other.set("/account", reply(200, r#"{"greeting": "Hello, Otter"}"#));
    let call =
        with_cookie(&gate, &site, "/robots.txt", "ok=1").header("authorization", "Bearer ok");
    assert_eq!((call.await.status, other.count("/account")), (403, 1));
    assert_eq!(
        [other.seen()[0].header("cookie"), other.seen()[0].header("authorization")],
        [""; 2]
    );
    assert!(!gate.stdout(&["cache", "show", &site.url("/")]).contains("Hello"));
}

#[tokio::test]
async fn a_site_that_hides_nothing_is_sent_no_credentials_and_nor_is_a_single_use_one_repeated() {
    let gate = Gate::start("pacing.retries = 0");
    let moved = reply(301, "").header("location", &Site::http("").await.url("/robots.txt"));
    for (answer, authorization) in [
        (reply(200, ""), "Bearer b"),
        (reply(404, ""), "Bearer b"),
        (reply(500, ""), "Bearer b"),
        (moved, "Bearer b"),
        (reply(401, ""), "Digest uri=\"/y\""),
        (reply(401, ""), "Negotiate abc"),
    ] {
        let site = members_only(answer).await;
        gate.get(&site.url("/y")).header("authorization", authorization).await;
        assert_eq!(site.robots_fetches(), 1, "{authorization}");
    }
}

#[tokio::test]
async fn private_rules_are_fetched_anew_when_they_expire() {
    let (site, gate) = (members_only(reply(403, "")).await, Gate::start("robots.ttl = '20ms'"));
    assert_eq!(with_cookie(&gate, &site, "/y", "ok=1").await.status, 200);
    site.on("/robots.txt", |seen| match seen.header("cookie") {
        "" => reply(403, ""),
        _ => reply(200, "User-agent: *\nDisallow: /y"),
    });
    pause(30).await;
    assert_eq!(gate.get(&site.url("/x")).await.outcome(), DISALLOWED);
    assert_eq!(with_cookie(&gate, &site, "/y", "ok=1").await.outcome(), DISALLOWED);
}

#[tokio::test]
async fn a_try_that_fails_refuses_that_crawler_alone() {
    let (site, gate) = (Site::http("").await, Gate::start(""));
    site.on("/robots.txt", |seen| {
        reply(if seen.header("cookie").is_empty() { 403 } else { 502 }, "")
    });
    assert_eq!(
        with_cookie(&gate, &site, "/x", "ok=1").await.outcome(),
        (503, "robots_unreachable")
    );
    assert_eq!(gate.get(&site.url("/x")).await.status, 200);
}

#[tokio::test]
async fn a_site_that_hides_robots_txt_is_asked_for_its_opt_outs_with_credentials_too() {
    let (site, gate) = (members_only(reply(403, "")).await, Gate::start("purposes = 'ai-train'"));
    site.on("/ai.txt", |seen| match seen.header("cookie") {
        "" => reply(403, ""),
        _ => reply(200, "User-agent: *\nDisallow: /"),
    });
    assert_eq!(with_cookie(&gate, &site, "/y", "ok=1").await.outcome(), (403, "usage_reserved"));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn cache_clear_at_another_gate_gives_credentials_a_new_try() {
    let server = Server::start().await;
    let [mut gate, other] = server.gates("fleet.timeout = '30s'");
    let site = members_only(reply(401, "")).await;
    assert_eq!(with_cookie(&gate, &site, "/x", "ok=1").await.outcome(), DISALLOWED);
    assert_eq!(with_cookie(&other, &site, "/y", "ok=1").await.status, 200);
    assert_eq!(site.robots_fetches(), 2);

    gate.stop().await;
    site.on("/robots.txt", |seen| match seen.header("cookie").contains("ok=1") {
        true => reply(200, "User-agent: *\nDisallow: /y"),
        false => reply(401, ""),
    });
    other.stdout(&["cache", "clear"]);
    gate.serve();
    assert_eq!(with_cookie(&gate, &site, "/y", "ok=1").await.outcome(), DISALLOWED);
    assert_eq!(site.robots_fetches(), 4);
}
