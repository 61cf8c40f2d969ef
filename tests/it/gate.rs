//! The main job: what is allowed arrives, what is not is refused, and both are on record.

use serde_json::{Value, json};

use crate::support::{Gate, Site, closed_port, reply};

const RULES: &str = "User-agent: *\nDisallow: /\n\nUser-agent: OtterBot\nDisallow: /private\n";

#[tokio::test]
async fn allowed_pages_arrive_and_disallowed_ones_never_reach_the_site() {
    for site in [Site::http(RULES).await, Site::https(RULES).await] {
        let gate = Gate::start("");
        assert_eq!(gate.get(&site.url("/open?q=1")).await.text(), "page /open?q=1");

        let refused = gate.get(&site.url("/private/x")).await;
        assert_eq!(refused.outcome(), (403, "robots_disallowed"));
        assert_eq!(refused.header("crawlgate-rule"), "Disallow: /private");
        assert_eq!(refused.header("crawlgate-agent"), "OtterBot");
        assert_eq!(refused.header("proxy-status"), "crawlgate; error=http_request_denied");
        assert_eq!(refused.header("cache-control"), "no-store");
        assert!(refused.text().contains("Disallow: /private (line 5)"), "{}", refused.text());
        assert_eq!(site.paths(), ["/open?q=1"]);

        let decisions = gate.records("decision");
        let expected = json!({
            "v": 1, "id": refused.header("crawlgate-id"), "method": "GET",
            "url": site.url("/private/x"), "user_agent": "OtterBot/2.0", "agents": ["OtterBot"],
            "matched_agent": "OtterBot", "verdict": "deny", "reason": "robots_disallowed",
            "enforced": true, "rule": "Disallow: /private", "rule_line": 5, "cache": "hit",
            "robots_sha256": gate.await_records("robots", 1).await[0]["robots_sha256"],
        });
        for (field, value) in expected.as_object().unwrap() {
            assert_eq!(&decisions[1][field], value, "{field}");
        }
        let response = &gate.await_records("response", 1).await[0];
        assert_eq!((&response["id"], &response["bytes"]), (&decisions[0]["id"], &json!(14)));
        assert_eq!((&response["status"], &response["error"]), (&json!(200), &Value::Null));
    }
}

#[tokio::test]
async fn every_method_and_spelling_is_checked() {
    let (site, gate) = (Site::http(RULES).await, Gate::start(""));
    for method in ["GET", "HEAD", "POST", "PUT", "DELETE", "OPTIONS", "PROPFIND"] {
        assert_eq!(gate.get(&site.url("/private")).method(method).await.status, 403, "{method}");
    }
    for path in ["/%70rivate", "/a/../private", "//private", "/a/%2e%2E/private", "/a/..%2Fprivate"]
    {
        assert_eq!(gate.get(&site.url(path)).await.status, 403, "{path}");
    }
    assert_eq!(gate.get(&site.url_at("A.TEST.", "/private")).await.status, 403);
    assert_eq!(gate.get(&site.url("/a/../%7eok")).await.status, 200);
    assert_eq!((site.paths(), site.robots_fetches()), (vec!["/a/../%7eok".into()], 1));
}

#[tokio::test]
async fn cases_that_other_matchers_got_wrong_come_out_right() {
    let gate = Gate::start("");
    for (robots, path, status) in [
        ("User-agent: *|Disallow: /|Allow: /open", "/open/x", 200),
        ("User-agent: *|Disallow: /|Allow: /open", "/shut", 403),
        ("User-agent: *|Disallow: /*/draft/|Disallow: /find/*", "/a/b/draft/c", 403),
        ("User-agent: *|Disallow: /*/draft/|Disallow: /find/*", "/find/all.jsp", 403),
        ("User-agent: *|Disallow: /", "/robots.txt", 200),
        ("User-agent: Otter|Disallow: /", "/", 200),
        ("User-agent: libfetch|Disallow: /", "/", 200),
        ("User-agent: OtterBot|Disallow:|User-agent: *|Disallow: /", "/", 200),
    ] {
        let site = Site::http(&robots.replace('|', "\n")).await;
        let reply = gate.get(&site.url(path)).agent("OtterBot (compatible; libfetch/2)").await;
        assert_eq!(reply.status, status, "{path} under {robots}");
    }
    assert_eq!(gate.decided("agents"), [r#"["OtterBot"]"#; 8]);
}

#[tokio::test]
async fn the_decision_is_in_the_log_before_the_site_sees_the_request() {
    let (site, gate) = (Site::http(RULES).await, Gate::start(""));
    let log = gate.path("state/audit.jsonl");
    site.on("/witness", move |_| reply(200, std::fs::read(&log).unwrap()));
    assert!(gate.get(&site.url("/witness")).await.text().contains(&site.url("/witness")));
}

#[tokio::test]
async fn configured_agents_cannot_be_changed_by_a_header() {
    let (site, gate) = (Site::http(RULES).await, Gate::start(r#"agents = ["HeronBot"]"#));
    let refused = gate.get(&site.url("/open")).agent("OtterBot/2.0").await;
    assert_eq!((refused.status, refused.header("crawlgate-agent")), (403, "*"));
    assert_eq!(gate.records("decision")[0].get("matched_agent"), Some(&Value::Null));
}

#[tokio::test]
async fn a_refusal_is_json_for_those_who_ask_and_has_no_body_for_head() {
    let (site, gate) = (Site::https(RULES).await, Gate::start(""));
    let refused = gate.get(&site.url("/private")).header("accept", "application/json").await;
    let body: Value = serde_json::from_slice(&refused.body).unwrap();
    assert_eq!((&body["reason"], &body["rule_line"]), (&json!("robots_disallowed"), &json!(5)));
    for http2 in [false, true] {
        let refused = gate.get(&site.url("/private")).method("HEAD").http2(http2).await;
        assert_eq!((refused.status, refused.body.len()), (403, 0));
    }
}

#[tokio::test]
async fn a_strangers_rule_stays_text() {
    let rule = format!("/é*\x1b[2J\u{9b}{}", "*".repeat(20_000));
    let site = Site::http(&format!("User-agent: *\nDisallow: {rule}\n")).await;
    let refused = Gate::start("").get(&site.url("/%C3%A9%1B[2J%C2%9B")).await;
    assert_eq!(refused.status, 403);
    assert!(refused.header("crawlgate-rule").starts_with("Disallow: /%C3%A9"));
    assert!(refused.header("crawlgate-rule").len() < 4096);
    assert!(!refused.text().contains(['\x1b', '\u{9b}']));
}

#[tokio::test]
async fn a_malformed_request_gets_400_and_a_record() {
    let (site, gate) = (Site::http(RULES).await, Gate::start(""));
    let requests = [
        "nonsense\r\n\r\n".to_owned(),
        format!("GET {} HTTP/1.1\r\n\r\n", site.url("/<x>")),
        format!("GET {} HTTP/1.1\r\nHost: a\r\nHost: b\r\n\r\n", site.url("/")),
        format!("GET {} HTTP/1.1\r\nBad Header\r\n\r\n", site.url("/")),
        format!(
            "POST {} HTTP/1.1\r\nTransfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
            site.url("/")
        ),
        "GET http://a.test:99999/ HTTP/1.1\r\n\r\n".into(),
        "GET ftp://a.test/ HTTP/1.1\r\n\r\n".into(),
        "GET /page HTTP/1.1\r\nHost: a.test\r\n\r\n".into(),
        "CONNECT a.test:abc HTTP/1.1\r\n\r\n".into(),
    ];
    for request in &requests {
        assert!(gate.raw(request).await.starts_with("HTTP/1.1 400"), "{request}");
    }
    gate.await_records("decision", requests.len()).await;
    assert_eq!(gate.decided("reason"), vec!["bad_request"; requests.len()]);
    assert!(site.seen().is_empty());
}

#[tokio::test]
async fn an_http2_upload_that_is_shorter_than_announced_has_one_decision() {
    let (site, mut gate) = (Site::https("").await, Gate::start(""));
    let tls = gate.get(&site.url("/")).http2(true).tls().await;
    let (mut sender, connection) = h2::client::handshake(tls).await.unwrap();
    tokio::spawn(connection);
    // The body ends with the head, or after the request has been allowed.
    for (index, late) in [false, true].into_iter().enumerate() {
        let request = http::Request::post(site.url("/upload")).header("content-length", "10");
        let (response, mut body) = sender.send_request(request.body(()).unwrap(), false).unwrap();
        if late {
            gate.await_records("decision", index + 1).await;
        }
        body.send_data("short".into(), true).unwrap();
        assert!(!response.await.is_ok_and(|response| response.status() == 200));
        gate.await_records("decision", index + 1).await;
    }
    gate.stop().await;
    assert_eq!(gate.decided("url"), [site.url("/upload"), site.url("/upload")]);
}

#[tokio::test]
async fn a_client_that_hangs_up_at_once_still_leaves_one_decision_and_no_open_allow() {
    let (site, mut gate) = (Site::http(RULES).await, Gate::start(""));
    gate.get(&site.url("/")).await;
    for _ in 0..50 {
        let mut client = std::net::TcpStream::connect(gate.address).unwrap();
        let request = format!("GET {} HTTP/1.1\r\nUser-Agent: OtterBot\r\n\r\n", site.url("/"));
        std::io::Write::write_all(&mut client, request.as_bytes()).unwrap();
    }
    gate.await_records("decision", 51).await;
    gate.stop().await;
    assert_eq!(gate.decided("url"), vec![site.url("/"); 51]);
    let allowed = gate.decided("verdict").into_iter().filter(|verdict| verdict == "allow");
    assert_eq!(gate.records("response").len(), allowed.count());
}

#[tokio::test]
async fn a_failed_dial_has_one_decision_and_its_error_in_the_response() {
    let gate = Gate::start(r#"robots.on_unreachable = "allow""#);
    let failed = gate.get(&format!("http://a.test:{}/", closed_port())).await;
    assert_eq!(failed.outcome(), (502, "upstream_failed"));
    assert_eq!(failed.header("proxy-status"), "crawlgate; error=connection_refused");
    let response = &gate.await_records("response", 1).await[0];
    assert!(response["error"].as_str().unwrap().contains("refused"), "{response}");
    assert_eq!(gate.decided("verdict"), ["allow"]);
}

#[tokio::test]
async fn nothing_is_forwarded_while_the_log_cannot_be_written() {
    let (site, mut gate) = (
        Site::http(RULES).await,
        Gate::prepare("audit.path = 'pipe'\nadmin.listen = '127.0.0.1:0'"),
    );
    let pipe = gate.path("pipe");
    nix::unistd::mkfifo(&pipe, nix::sys::stat::Mode::S_IRWXU).unwrap();
    let reader = tokio::net::unix::pipe::OpenOptions::new().open_receiver(&pipe).unwrap();
    gate.serve();
    assert_eq!(gate.get(&site.url("/1")).await.status, 200);
    drop(reader);
    let refused = gate.get(&site.url("/2")).await;
    assert_eq!(refused.outcome(), (503, "audit_unavailable"));
    assert!(refused.text().contains(pipe.to_str().unwrap()), "{}", refused.text());
    assert_eq!(site.paths(), ["/1"]);
    let status = crate::admin::Admin::of(&gate).status().await;
    assert_eq!(status["refusals"][0]["reason"], "audit_unavailable", "{status}");
}

#[tokio::test]
async fn loopback_is_reached_only_when_it_is_named_literally_or_allowed() {
    let site = Site::http("").await;
    let gate = Gate::start("upstream.allow = []");
    for host in ["localhost", "127.0.0.1"] {
        assert_eq!(gate.get(&site.url_at(host, "/literal")).await.status, 200, "{host}");
    }
    let refused = gate.get(&site.url("/by-name")).await;
    assert_eq!(refused.outcome(), (403, "destination_denied"));
    assert_eq!(refused.header("proxy-status"), "crawlgate; error=destination_ip_prohibited");

    gate.reload("upstream = { allow = [], allow_loopback = false }").await;
    for host in ["localhost", "LOCALHOST.", "127.0.0.1", "0x7f.1", "2130706433", "[::ffff:7f00:1]"]
    {
        let refused = gate.get(&site.url_at(host, "/off")).await;
        assert_eq!(refused.outcome(), (403, "destination_denied"), "{host}");
    }
    assert_eq!(site.paths(), ["/literal", "/literal"]);
}

#[tokio::test]
async fn a_name_is_guarded_before_any_answer_from_the_cache_but_not_before_a_refusal() {
    let (site, gate) = (Site::http(RULES).await, Gate::start(""));
    assert_eq!(gate.get(&site.url("/")).await.status, 200);
    gate.reload("upstream.allow = []").await;
    for path in ["/", "/robots.txt"] {
        assert_eq!(gate.get(&site.url(path)).await.outcome(), (403, "destination_denied"));
    }
    assert_eq!(gate.get(&site.url("/private")).await.outcome(), (403, "robots_disallowed"));
}

#[tokio::test]
async fn a_literal_address_is_guarded_before_its_cached_rules_are_shown() {
    let (site, gate) = (Site::http(RULES).await, Gate::start(""));
    let urls = ["127.0.0.1", "localhost"].map(|host| site.url_at(host, "/private"));
    for url in &urls {
        assert_eq!(gate.get(url).await.outcome(), (403, "robots_disallowed"));
    }
    gate.reload("upstream = { allow = [], allow_loopback = false }").await;
    for url in &urls {
        assert_eq!(gate.get(url).await.outcome(), (403, "destination_denied"));
    }
}

#[tokio::test]
async fn the_gates_own_listener_is_never_a_destination() {
    let gate = Gate::start("");
    for host in ["localhost", "127.0.0.1", "a.test"] {
        let refused = gate.get(&format!("http://{host}:{}/", gate.address.port())).await;
        assert_eq!(refused.outcome(), (403, "destination_denied"), "{host}");
        assert!(!refused.text().contains("upstream.allow"), "no setting lifts it");
    }
}
