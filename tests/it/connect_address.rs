//! A CONNECT to an IP address, with the site's name in SNI or Host.

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::support::{Gate, Site, reply};

const RULES: &str = "User-agent: *\nDisallow: /private\n";

async fn ask(mut stream: impl AsyncRead + AsyncWrite + Unpin, host: &str, path: &str) -> String {
    let request = format!("GET {path} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n");
    stream.write_all(request.as_bytes()).await.unwrap();
    let mut answer = String::new();
    stream.read_to_string(&mut answer).await.unwrap();
    answer
}

/// Connects to 127.0.0.1, and asks for `path` with these names in TLS and in Host.
async fn get(gate: &Gate, site: &Site, [server_name, host]: [&str; 2], path: &str) -> String {
    let tls = gate.get(&site.url_at("127.0.0.1", "/")).tls_as(server_name).await.unwrap();
    ask(tls, &format!("{host}:{}", site.port), path).await
}

#[tokio::test]
async fn the_request_is_judged_and_recorded_under_the_name() {
    let (site, gate) = (Site::https(RULES).await, Gate::start(""));
    // TLS gives no name if the client asks for an address.
    for names in [["a.test", "a.test"], ["127.0.0.1", "a.test"]] {
        assert!(get(&gate, &site, names, "/open").await.ends_with("page /open"));
        assert!(get(&gate, &site, names, "/private").await.contains("robots_disallowed"));
    }
    assert!(gate.decided("url").iter().all(|url| url.starts_with(&site.url("/"))));
    assert_eq!(site.robots_fetches(), 1);

    assert!(get(&gate, &site, ["a.test", "127.0.0.1"], "/open").await.ends_with("page /open"));
    assert_eq!(gate.decided("url")[4], site.url_at("127.0.0.1", "/open"));
}

#[tokio::test]
async fn a_name_that_does_not_lead_to_the_address_is_refused() {
    let site = Site::https("").await;
    let hosts = "upstream.hosts = { 'a.test' = '127.0.0.1', 'b.test' = '127.0.0.2' }";
    let gate = Gate::start(hosts);
    for names in [
        ["b.test", "b.test"],
        ["127.0.0.1", "b.test"],
        ["a.test", "b.test"],
        ["b.test", "a.test"],
        ["a.test", "127.0.0.2"],
        ["a.invalid", "a.invalid"],
    ] {
        assert!(get(&gate, &site, names, "/").await.starts_with("HTTP/1.1 421"), "{names:?}");
    }
    let (_, plain) = gate.get(&site.url_at("127.0.0.1", "/")).connect().await;
    let answer = ask(plain, &format!("b.test:{}", site.port), "/").await;
    assert!(answer.contains("is to 127.0.0.1 and the request is for b.test"), "{answer}");
    assert_eq!(gate.decided("reason"), ["host_mismatch"; 7]);
    assert_eq!(site.seen().len(), 0);
}

#[tokio::test]
async fn blocks_and_the_address_guard_hold_for_the_name_and_the_address() {
    let site = Site::https("").await;
    for (settings, reason) in [
        ("site = [{ hosts = 'a.test', block = true }]", "site_blocked"),
        ("site = [{ hosts = '127.0.0.1', block = true }]", "site_blocked"),
        ("upstream.allow = []", "destination_denied"),
        (
            "site = [{ hosts = 'a.test', sign = false }, { hosts = '*', block = true }]",
            "robots_missing",
        ),
    ] {
        assert_eq!(site.seen().len(), 0);
        let gate = Gate::start(settings);
        get(&gate, &site, ["a.test"; 2], "/").await;
        assert_eq!(gate.decided("reason"), [reason], "{settings}");
    }
    let gate = Gate::start("");
    gate.site("block 127.0.0.1");
    assert!(get(&gate, &site, ["a.test"; 2], "/").await.contains("site_blocked"));
}

#[tokio::test]
async fn a_tunnel_site_is_not_intercepted() {
    let site = Site::https("").await;
    let gate = Gate::start(
        "upstream.hosts = { 'a.test' = '127.0.0.1', 'b.test' = '127.0.0.2' }
        site = [{ hosts = '*.test', tunnel = 'it pins certificates' }]",
    );
    let call = gate.get(&site.url_at("127.0.0.1", "/")).trusting(gate.path("site-ca.pem"));
    assert!(ask(call.tls_as("a.test").await.unwrap(), "a.test", "/").await.ends_with("page /"));
    assert!(call.tls_as("b.test").await.is_err());
    assert_eq!(gate.decided("reason"), ["tunnel", "host_mismatch"]);
}

#[tokio::test]
async fn a_parent_is_given_the_name() {
    let parent = Gate::start("site = [{ hosts = 'a.test', tunnel = 'a parent' }]");
    let site = Site::https("").await;
    let gate = Gate::start(&format!("upstream.parent = 'http://{}'", parent.address));
    let answer = get(&gate, &site, ["a.test"; 2], "/").await;
    assert!(answer.ends_with("page /"), "{answer}");
    assert_eq!(parent.decided("url")[0], site.url("/"));
}

#[tokio::test]
async fn an_offline_gate_takes_the_name_as_given() {
    let (site, mut gate) = (Site::https("").await, Gate::start("page_cache.mode = 'on'"));
    site.set("/", reply(200, "stored").header("cache-control", "max-age=600"));
    assert!(get(&gate, &site, ["a.test"; 2], "/").await.ends_with("stored"));
    gate.stop().await;
    gate.configure("page_cache.mode = 'offline'");
    gate.serve();
    let tls = gate.get(&site.url_at("127.0.0.2", "/")).tls_as("a.test").await.unwrap();
    let answer = ask(tls, &format!("a.test:{}", site.port), "/").await;
    assert!(answer.ends_with("stored"), "{answer}");
    assert_eq!(site.paths(), ["/"]);
}
