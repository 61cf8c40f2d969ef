//! Clients, sites and report mode.

use std::fs;

use crate::support::{Gate, Site, assert_spaced, reply, together};

const RULES: &str =
    "User-agent: OtterBot\nDisallow: /otter\n\nUser-agent: Heron\nDisallow: /heron\n";
const SHUT: &str = "User-agent: *\nDisallow: /\n";
const CLIENTS: &str = r#"
[[client]]
name = "otter"
password = "hunter2"
agents = ["OtterBot"]
user_agent = "OtterBot/9 (+https://otter.test)"

[[client]]
name = "heron"
password = "swordfish"
agents = ["Heron"]
"#;

#[tokio::test]
async fn each_client_signs_in_and_gets_its_own_rules() {
    for site in [Site::http(RULES).await, Site::https(RULES).await] {
        let gate = Gate::start(CLIENTS);
        let get = |path, name, password| {
            gate.get(&site.url(path)).agent("curl/8").sign_in(name, password)
        };
        assert_eq!(get("/heron", "otter", "hunter2").await.status, 200);
        assert_eq!(get("/otter", "otter", "hunter2").await.status, 403);
        assert_eq!(get("/heron", "heron", "swordfish").await.status, 403);
        assert_eq!(gate.decided("client"), ["otter", "otter", "heron"]);

        for seen in site.seen() {
            assert_eq!(seen.header("user-agent"), "OtterBot/9 (+https://otter.test)");
            assert_eq!(seen.header("proxy-authorization"), "");
        }
        let log = fs::read_to_string(gate.path("state/audit.jsonl")).unwrap();
        assert!(!log.contains("hunter2") && !log.contains("b3R0ZXI6aHVudGVyMg"));
    }
}

#[tokio::test]
async fn missing_or_wrong_credentials_get_407_on_connect_too() {
    let (site, gate) = (Site::http(RULES).await, Gate::start(CLIENTS));
    let call = gate.get(&site.url("/"));
    for call in [call.clone(), call.clone().sign_in("otter", "swordfish"), call.sign_in("eel", "")]
    {
        assert!(call.connect().await.0.starts_with("HTTP/1.1 407"));
        let refused = call.await;
        assert_eq!(refused.outcome(), (407, "auth_required"));
        assert!(refused.header("proxy-authenticate").starts_with("Basic "));
    }
    assert_eq!((gate.decided("reason"), site.seen().len()), (vec!["auth_required".into(); 6], 0));
}

#[tokio::test]
async fn a_caller_outside_every_network_is_denied() {
    let site = Site::http("").await;
    let from = |network| format!(r#"client = [{{ name = "lab", networks = ["{network}"] }}]"#);
    let gate = Gate::start(&from("127.0.0.1/32"));
    assert_eq!(gate.get(&site.url("/")).await.status, 200);
    gate.reload(&from("127.0.0.2/32")).await;
    assert_eq!(gate.get(&site.url("/")).await.outcome(), (403, "client_denied"));
}

#[tokio::test]
async fn credentials_in_a_url_reach_neither_site_nor_log() {
    let (site, gate) = (Site::http("").await, Gate::start(""));
    let url = site.url_at("me:hunter2@a.test", "/");
    gate.raw(format!("GET {url} HTTP/1.0\r\nHost: elsewhere.test\r\n\r\n")).await;
    assert_eq!(site.pages()[0].header("host"), format!("a.test:{}", site.port));
    assert_eq!(gate.decided("url"), [site.url("/")]);
}

#[tokio::test]
async fn subresources_may_skip_the_delay_but_not_the_rules_or_a_back_off() {
    let site = Site::http("User-agent: *\nCrawl-delay: 3600\nDisallow: /shut\n").await;
    site.set("/busy", reply(429, "").header("retry-after", "3600"));
    let gate = Gate::start(r#"client = [{ name = "browser", pace_subresources = false }]"#);
    for (path, destination, outcome) in [
        ("/", "document", (200, "")),
        ("/", "document", (429, "rate_limited")),
        ("/", "image", (200, "")),
        ("/", "font", (200, "")),
        ("/shut", "script", (403, "robots_disallowed")),
        ("/busy", "style", (429, "")),
        ("/", "image", (429, "rate_limited")),
    ] {
        let reply = gate.get(&site.url(path)).header("sec-fetch-dest", destination).await;
        assert_eq!(reply.outcome(), outcome, "{destination} {path}");
    }
}

#[tokio::test]
async fn a_blocked_site_is_never_contacted_however_its_name_is_spelled() {
    let site = Site::http("").await;
    let gate = Gate::start(r#"site = [{ hosts = ["*.A.test.", "bücher.test"], block = true }]"#);
    for host in ["www.a.test", "x.WWW.a.test.", "xn--bcher-kva.test"] {
        assert_eq!(
            gate.get(&site.url_at(host, "/")).await.outcome(),
            (403, "site_blocked"),
            "{host}"
        );
    }
    assert!(site.seen().is_empty());
}

#[tokio::test]
async fn an_exempt_site_is_not_asked_for_robots_txt_but_is_guarded_and_paced() {
    let site = Site::http(SHUT).await;
    let exempt = r#"site = [{ hosts = ["a.test"], exempt = "our own staging", delay = "400ms" }]"#;
    let gate = Gate::start(exempt);
    together((0..2).map(|_| gate.get(&site.url("/")))).await;
    assert_spaced(&site.pages(), 400);
    assert_eq!((site.robots_fetches(), &gate.decided("reason")[0]), (0, &"site_exempt".into()));
    assert_eq!(gate.decided("detail")[0], "our own staging");

    gate.reload(&format!("upstream.allow = []\n{exempt}")).await;
    assert_eq!(gate.get(&site.url("/")).await.outcome(), (403, "destination_denied"));
}

const TUNNEL: &str =
    r#"site = [{ hosts = ["a.test"], tunnel = "pins its certificate", delay = "1h" }]"#;

#[tokio::test]
async fn a_tunnel_shows_the_sites_own_certificate_and_takes_one_slot() {
    let (site, gate) = (Site::https(RULES).await, Gate::start(TUNNEL));
    let call = gate.get(&site.url("/page")).trusting(gate.path("site-ca.pem"));
    assert_eq!(call.clone().await.text(), "page /page");
    assert!(call.connect().await.0.starts_with("HTTP/1.1 429"));
    assert_eq!(gate.decided("reason"), ["tunnel", "rate_limited"]);
    assert_eq!(gate.decided("detail")[0], "pins its certificate");
    assert!(gate.await_records("response", 1).await[0]["bytes"].as_u64().unwrap() > 0);
}

#[tokio::test]
async fn a_tunnel_is_refused_if_the_root_is_disallowed_and_closed_on_another_sni() {
    let (shut, open, gate) = (Site::https(SHUT).await, Site::https("").await, Gate::start(TUNNEL));
    assert!(gate.get(&shut.url("/")).connect().await.0.starts_with("HTTP/1.1 403"));
    let fronted = gate.get(&open.url("/")).trusting(gate.path("site-ca.pem"));
    assert!(fronted.tls_as("b.test").await.is_err());
    let response = &gate.await_records("response", 1).await[0];
    assert!(response["error"].as_str().unwrap().contains("SNI"), "{response}");
}

#[tokio::test]
async fn report_mode_forwards_what_the_site_would_refuse_and_nothing_else() {
    let (shut, broken) = (Site::http(SHUT).await, Site::http("").await);
    broken.set("/robots.txt", reply(500, ""));
    let gate = Gate::start(
        r#"
        mode = "report"
        upstream.allow = ["127.0.0.1/32"]
        upstream.hosts = { "*.test" = "127.0.0.1", "inner.test" = "127.0.0.2" }
        site = [{ hosts = ["b.test"], block = true }, { hosts = ["slow.test"], delay = "1h" }]
        "#,
    );
    for (url, status, reason, enforced) in [
        (shut.url("/"), 200, "robots_disallowed", false),
        (broken.url("/"), 200, "robots_unreachable", false),
        (shut.url_at("b.test", "/"), 403, "site_blocked", true),
        (shut.url_at("inner.test", "/"), 403, "destination_denied", true),
        (shut.url_at("slow.test", "/"), 200, "robots_disallowed", false),
        (shut.url_at("slow.test", "/"), 429, "rate_limited", true),
    ] {
        assert_eq!(gate.get(&url).await.status, status, "{url}");
        let decision = gate.records("decision").pop().unwrap();
        assert_eq!((&decision["verdict"], &decision["reason"]), (&"deny".into(), &reason.into()));
        assert_eq!(decision["enforced"], enforced, "{url}");
    }
}
