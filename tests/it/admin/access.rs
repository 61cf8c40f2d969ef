//! Who gets in, and how much they can take.

use nix::sys::signal::Signal;
use serde_json::json;
use tokio::net::TcpStream;

use super::{Admin, LISTEN, ROBOTS, start};
use crate::support::{Gate, Site, eventually, read_head};

#[tokio::test]
async fn there_is_no_listener_unless_one_is_set() {
    assert!(!Gate::start("").greeting.contains("Status page"));
}

#[tokio::test]
async fn an_address_that_is_taken_stops_the_start_and_names_the_setting() {
    let (_first, admin) = start("");
    let second = Gate::prepare(&format!("admin.listen = '{}'", admin.address));
    let output = second.command().arg("serve").output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&output.stderr).contains("another port in admin.listen"));
}

#[tokio::test]
async fn the_proxy_does_not_lead_to_the_listener() {
    let (gate, admin) = start("site = [{ hosts = ['exempt.test'], exempt = 'ours' }]");
    let assert_refused = async || {
        for host in ["127.0.0.1", "localhost", "0x7f.1", "a.test", "exempt.test"] {
            let url = format!("http://{host}:{}/status", admin.address.port());
            assert_eq!(gate.get(&url).await.outcome(), (403, "destination_denied"), "{url}");
        }
    };
    assert_refused().await;
    gate.reload(LISTEN).await;
    assert!(!gate.stderr().contains("restart"), "port 0 has not changed");
    assert_refused().await;
    gate.reload("").await;
    assert!(gate.stderr().contains("need a restart: admin.listen"));
    assert_refused().await;

    let url = format!("http://{}/status", admin.address);
    assert_eq!(admin.explain(json!({ "url": url })).await.json()["reason"], "destination_denied");
    assert_eq!(admin.get(&url).await.outcome(), (400, "this is the admin listener, not the proxy"));
}

#[tokio::test]
async fn the_token_guards_all_but_the_probes_and_the_empty_page() {
    let (_gate, admin) = start("admin.token = 'sésame'");
    let wrong = ["", "Bearer", "Bearer sésam", "Bearer sésamee", "Basic sésame", "sésame"];
    for caller in wrong.map(|it| admin.with("Authorization", it)).iter().chain([&admin]) {
        for path in ["/metrics", "/status", "/status?token=s%C3%A9same"] {
            let answer = caller.get(path).await;
            assert_eq!(answer.status, 401, "{path} {:?}", caller.headers);
            assert!(answer.head.contains("www-authenticate: Bearer"));
        }
        assert_eq!(caller.explain(json!({ "url": "http://a.test" })).await.status, 401);
    }
    for path in ["/", "/page.js", "/page.css", "/icon.svg", "/healthz", "/readyz"] {
        assert_eq!(admin.get(path).await.status, 200, "{path}");
    }
    for right in ["Bearer sésame", "bearer  sésame"] {
        assert_eq!(admin.with("Authorization", right).get("/metrics").await.status, 200);
    }
}

#[tokio::test]
async fn a_reload_sets_and_changes_the_token() {
    let (gate, admin) = start("");
    let with_token_file = format!("{LISTEN}admin.token_file = 'token'");
    for (token, former) in [("first", ""), ("second", "first")] {
        std::fs::write(gate.path("token"), format!("{token}\r\n")).unwrap();
        gate.reload(&with_token_file).await;
        assert_eq!(admin.bearing(former).get("/status").await.status, 401);
        assert_eq!(admin.bearing(token).get("/status").await.status, 200);
    }
}

#[tokio::test]
async fn no_reload_leaves_a_listener_beyond_loopback_without_a_token() {
    let settings = "admin = { listen = '0.0.0.0:0', token = 'first' }";
    let gate = Gate::start(settings);
    let admin = Admin::of(&gate);
    gate.reload(&settings.replace("first", "second")).await;
    gate.configure(LISTEN);
    gate.signal(Signal::SIGHUP);
    let refused = async || gate.stderr().contains("the old settings stay").then_some(());
    eventually("the refused reload", refused).await;
    assert_eq!(admin.get("/status").await.status, 401);
    assert_eq!(admin.bearing("second").get("/status").await.status, 200);
}

#[tokio::test]
async fn a_name_that_could_be_rebound_is_served_only_under_a_token() {
    let (gate, admin) = start("");
    for host in ["localhost", "LOCALHOST:9", "127.0.0.1:8080", "[::1]:3129"] {
        assert_eq!(admin.with("Host", host).get("/status").await.status, 200, "{host}");
    }
    for host in ["evil.test", "localhost.evil.test:3129", "127.0.0.1.evil.test", "", "é"] {
        for path in ["/", "/status", "/metrics", "/healthz"] {
            assert_eq!(admin.with("Host", host).get(path).await.status, 403, "{host}{path}");
        }
    }
    assert_eq!(admin.raw("GET /healthz HTTP/1.0\r\n\r\n").await.status, 200);

    gate.reload(&format!("{LISTEN}admin.token = 't'")).await;
    let named = admin.with("Host", "gate.test:3129");
    assert_eq!(named.get("/status").await.status, 401);
    assert_eq!(named.bearing("t").get("/status").await.status, 200);
}

#[tokio::test]
async fn another_sites_page_cannot_cause_a_fetch() {
    let ((_gate, admin), site) = (start(""), Site::http(ROBOTS).await);
    let question = json!({ "url": site.url("/") });
    let own = format!("http://{}", admin.address);
    for origin in ["http://evil.test", "null", "http://127.0.0.1:1", &format!("{own}.evil.test")] {
        let stranger = admin.with("Origin", origin);
        assert_eq!(stranger.explain(question.clone()).await.status, 403, "{origin}");
        assert_eq!(stranger.send("OPTIONS", "/explain", "").await.status, 403, "{origin}");
        assert_eq!(stranger.get("/status").await.status, 403, "{origin}");
    }
    let as_a_form = admin.with("Content-Type", "text/plain");
    assert_eq!(as_a_form.send("POST", "/explain", &question.to_string()).await.status, 415);
    let as_a_link = admin.get(&format!("/explain?url={}", site.url("/"))).await;
    assert!(as_a_link.status == 405 && as_a_link.head.contains("allow: POST"));
    assert_eq!(site.robots_fetches(), 0);

    assert_eq!(admin.with("Origin", &own).explain(question).await.status, 200);
    assert_eq!(site.robots_fetches(), 1);
}

#[tokio::test]
async fn every_answer_keeps_a_browser_strict() {
    let (_gate, admin) = start("");
    for path in ["/", "/icon.svg", "/status", "/metrics", "/nowhere"] {
        let head = admin.get(path).await.head;
        for part in ["default-src 'none'", "frame-ancestors 'none'", "nosniff", "no-store"] {
            assert!(head.contains(part), "{path} lacks {part}");
        }
        assert!(!head.contains("unsafe-") && !head.contains("access-control"), "{head}");
    }
}

#[tokio::test]
async fn requests_that_are_too_large_or_malformed_are_refused() {
    let (_gate, admin) = start("");
    assert_eq!(admin.with("Cookie", &"x".repeat(30 << 10)).get("/healthz").await.status, 200);
    assert_eq!(admin.with("Cookie", &"x".repeat(33 << 10)).get("/healthz").await.status, 431);
    assert_eq!(admin.explain(json!({ "url": "x".repeat(4 << 20) })).await.status, 413);
    assert_eq!(admin.raw("\x16\x03\x01 hello\r\n\r\n").await.status, 400);
    assert_eq!(admin.send("DELETE", "/metrics", "").await.status, 405);
    assert_eq!(admin.send("HEAD", "/healthz", "").await.outcome(), (200, ""));
}

#[tokio::test]
async fn callers_that_stall_are_cut_off() {
    let (_gate, admin) = start("");
    let (silent, in_the_head, in_the_body) = tokio::join!(
        admin.raw(""),
        admin.raw("GET /healthz HTTP/1.1\r\nHo"),
        admin.raw("POST /explain HTTP/1.1\r\nContent-Length: 9\r\n\r\n{"),
    );
    assert_eq!([silent.status, in_the_head.status, in_the_body.status], [0, 0, 408]);
}

#[tokio::test]
async fn idle_connections_neither_pile_up_nor_shut_out_a_probe() {
    let (_gate, admin) = start("");
    let before = admin.metric("process_open_fds").await.unwrap();
    let mut idle = Vec::new();
    for _ in 0..300 {
        idle.push(TcpStream::connect(admin.address).await.unwrap());
    }
    assert_eq!(admin.get("/healthz").await.outcome(), (200, "ok"));
    assert_eq!(read_head(&mut idle[0]).await, "");
    assert!(admin.metric("process_open_fds").await.unwrap() < before + 200.0);
}
