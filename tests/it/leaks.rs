//! What must not reach the log, another caller, or a service on the crawler's machine.

use crate::support::{Gate, Site, reply};

const DENIED: (u16, &str) = (403, "destination_denied");

#[tokio::test]
async fn at_debug_each_step_is_a_line_with_the_id_of_its_request_and_no_secret() {
    let (site, mut gate) = (Site::https("").await, Gate::prepare("purposes = ['ai-train']"));
    gate.serve_with(gate.command().arg("serve").env("CRAWLGATE_LOG", "debug"));
    site.set("/?token=s3cr3t", reply(200, "<p>open").header("content-type", "text/html"));
    for http2 in [false, true] {
        gate.get(&site.url("/?token=s3cr3t")).header("cookie", "a=s3cr3t").http2(http2).await;
    }
    let responses = gate.await_records("response", 2).await;
    gate.stop().await;

    let log = gate.stderr();
    assert!(!log.contains("s3cr3t"), "{log}");
    for response in responses {
        let id = format!("id={} ", response["id"].as_str().unwrap());
        let mut lines = log.lines().filter(|line| line.contains(&id));
        for step in [
            "/?token=REDACTED from",
            "looked up /robots.txt",
            "looked up /ai.txt",
            "verdict: allow",
            "sending",
            "the response is 200",
            "signals in the page",
            "ended after 7 bytes",
        ] {
            assert!(lines.any(|line| line.contains(step)), "{id}lacks {step:?}:\n{log}");
        }
    }
}

#[tokio::test]
async fn secrets_reach_the_site_and_neither_the_log_nor_the_store() {
    let (site, mut gate) = (Site::http("").await, Gate::start(""));
    let names = "key api-key accessToken private_token jwt pwd PHPSESSID user%5Bpassword%5D";
    let targets = names.split(' ').map(|name| format!("/?{name}=s3cr3t&page=2")).chain(
        [
            "/a;jsessionid=s3cr3t?page=2",
            "/?next=https%3A%2F%2Fb.test%2F%3Ftoken%3Ds3cr3t&page=2",
            "/?next=https://otter:s3cr3t@b.test/&page=2",
        ]
        .map(String::from),
    );
    let targets = Vec::from_iter(targets);
    site.set(targets.last().unwrap(), reply(429, "").header("retry-after", "3600"));
    for target in &targets {
        gate.get(&site.url(target)).await;
    }
    assert!(!gate.stdout(&["status"]).contains("s3cr3t"));
    gate.stop().await;
    assert_eq!(site.paths(), targets);
    assert!(
        gate.decided("url").iter().all(|url| url.contains("REDACTED") && url.ends_with("page=2"))
    );
    for file in ["state/audit.jsonl", "state/store.db", "stderr"] {
        let bytes = std::fs::read(gate.path(file)).unwrap();
        assert!(!String::from_utf8_lossy(&bytes).contains("s3cr3t"), "{file}");
    }
}

#[tokio::test]
async fn a_refusal_shows_no_url_of_another_caller() {
    let (site, gate) = (Site::http("").await, Gate::start(""));
    site.set("/reset/SECRET", reply(429, "").header("retry-after", "3600"));
    gate.get(&site.url("/reset/SECRET")).await;
    for accept in ["text/plain", "application/json"] {
        let refused = gate.get(&site.url("/")).header("accept", accept).await;
        assert_eq!(refused.outcome(), (429, "rate_limited"));
        assert!(!format!("{refused:?}").contains("SECRET"), "{refused:?}");
    }
    assert!(gate.stdout(&["status", "--json"]).contains("/reset/SECRET"));
}

#[tokio::test]
async fn only_a_site_on_loopback_may_redirect_to_loopback() {
    let (site, service, mut gate) = (Site::http("").await, Site::http("").await, Gate::start(""));
    let admin = service.url_at("localhost", "/admin");
    site.set("/", reply(302, "").header("location", &admin));
    let refused = gate.get(&site.url("/")).await;
    assert_eq!((refused.outcome(), refused.header("location")), (DENIED, ""));
    assert_eq!(gate.get(&site.url_at("127.0.0.1", "/")).await.header("location"), admin);

    site.set("/robots.txt", reply(302, "").header("location", &admin));
    assert_eq!(gate.get(&site.url_at("b.test", "/")).await.outcome(), (503, "robots_unreachable"));
    assert!(service.seen().is_empty());
    assert_eq!(gate.get(&admin).await.status, 200);

    gate.stop().await;
    let decision = &gate.records("decision")[1];
    assert_eq!([&decision["url"], &decision["id"]], [&*admin, refused.header("crawlgate-id")]);
    gate.stdout(&["audit", "verify", "--replay"]);
}

#[tokio::test]
async fn only_a_site_on_loopback_may_link_to_loopback() {
    let (service, gate) = (Site::https("").await, Gate::start(""));
    let get =
        |name, from: &str| gate.get(&service.url_at("localhost", "/admin")).header(name, from);
    for name in ["referer", "origin"] {
        assert_eq!(get(name, "https://a.test").await.outcome(), DENIED);
    }
    assert!(service.seen().is_empty());
    assert_eq!(get("referer", "http://127.0.0.1:8000/").await.status, 200);
}
