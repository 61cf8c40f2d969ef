//! Parent proxies.

use std::process::Stdio;

use tokio::net::TcpStream;
use tokio::process::{Child, Command};

use crate::support::{Gate, Site, closed_port, eventually};

const RULES: &str = "User-agent: *\nDisallow: /private\n";

fn behind(parent: &str) -> Gate {
    Gate::start(&format!("upstream = {{ parent = \"{parent}\", allow = [] }}"))
}

async fn listening(command: &mut Command, port: u16) -> Child {
    let child =
        command.stdout(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true).spawn().unwrap();
    eventually("the parent", async || TcpStream::connect(("127.0.0.1", port)).await.ok()).await;
    child
}

/// With the right password, pages arrive and rules hold; with a wrong one, nothing arrives.
async fn assert_goes_through(scheme: &str, port: u16) {
    for site in [Site::http(RULES).await, Site::https(RULES).await] {
        let url = |path| site.url_at("127.0.0.1", path);
        let refused = behind(&format!("{scheme}://me:wrong@127.0.0.1:{port}")).get(&url("/")).await;
        assert_eq!((refused.outcome(), site.seen().len()), ((503, "robots_unreachable"), 0));
        assert!(refused.text().contains("parent proxy"), "{}", refused.text());

        let gate = behind(&format!("{scheme}://me:secret@127.0.0.1:{port}"));
        assert_eq!(gate.get(&url("/open")).await.text(), "page /open");
        assert_eq!(gate.get(&url("/private")).await.status, 403);
        assert_eq!(site.pages()[0].header("proxy-authorization"), "");
    }
}

#[tokio::test]
async fn pages_and_robots_txt_go_through_a_parent_on_loopback_which_resolves_names() {
    let parent = Gate::start(
        r#"
        client = [{ name = "me", password = "secret" }]
        site = [{ hosts = ["b.test"], tunnel = "a parent" }, { hosts = ["*"], exempt = "a parent" }]
        "#,
    );
    let gate = behind(&format!("http://me:secret@{}", parent.address));
    let (plain, secure) = (Site::http(RULES).await, Site::https(RULES).await);
    assert_eq!(gate.get(&plain.url("/open")).await.status, 200);
    assert_eq!(gate.get(&secure.url_at("b.test", "/open")).await.status, 200);
    assert_eq!(gate.get(&secure.url_at("b.test", "/private")).await.status, 403);
    let expected = [plain.url("/robots.txt"), plain.url("/open"), secure.url_at("b.test", "/")];
    assert_eq!(parent.decided("url"), expected);
}

#[tokio::test]
async fn a_parents_password_can_come_from_a_file() {
    let parent = Gate::start("client = [{ name = 'me', password = 'se/cret' }]");
    let settings = |user: &str| {
        let url = format!("http://{user}@{}", parent.address);
        format!("upstream = {{ parent = '{url}', parent_password_file = 'password' }}")
    };
    let (mut gate, site) = (Gate::prepare(&settings("me:other")), Site::http(RULES).await);
    std::fs::write(gate.path("password"), "se/cret\r\n").unwrap();
    assert!(gate.cli(&["config", "check"]).2.contains("a user and no password"));

    gate.configure(&settings("me"));
    gate.serve();
    assert_eq!(gate.get(&site.url("/open")).await.status, 200);
    assert_eq!(gate.cli(&["check", &site.url("/open")]).0, 0);
    assert_eq!(parent.decided("client"), ["me"; 3]);
}

#[tokio::test]
async fn a_parents_own_refusal_does_not_pass_for_a_missing_robots_txt() {
    for (status, mark, value, outcome) in [
        (407, "x-any", "", (503, "robots_unreachable")),
        (401, "server", "tinyproxy/1.11", (503, "robots_unreachable")),
        (403, "x-squid-error", "ERR_ACCESS_DENIED 0", (503, "robots_unreachable")),
        (403, "proxy-status", "edge; error=http_request_denied", (503, "robots_unreachable")),
        (404, "via", "1.1 tinyproxy", (200, "")),
    ] {
        let parent = Site::http("").await;
        parent.set("/robots.txt", crate::support::reply(status, "").header(mark, value));
        let gate = behind(&parent.url_at("127.0.0.1", ""));
        assert_eq!(gate.get("http://a.test/").await.outcome(), outcome, "{status} {mark}");
    }
}

#[tokio::test]
async fn literal_addresses_are_guarded_behind_a_parent_too() {
    let parent = format!("http://127.0.0.1:{}", closed_port());
    let gate = Gate::start(&format!(
        "upstream = {{ parent = \"{parent}\", allow = [], allow_loopback = false }}"
    ));
    for host in ["127.0.0.1", "localhost", "0x7f.1"] {
        assert_eq!(
            gate.get(&format!("http://{host}/")).await.outcome(),
            (403, "destination_denied")
        );
    }
}

#[tokio::test]
async fn a_loop_through_the_gate_itself_ends_in_a_refusal() {
    let (gate, other) = (Gate::start(""), Gate::start(""));
    let via = |next: &Gate| {
        format!("upstream.parent = \"http://{}\"\nrobots.fetch_timeout = \"1s\"", next.address)
    };
    gate.reload(&via(&gate)).await;
    let refused = gate.get("http://a.test/").await;
    assert_eq!(
        (refused.status, refused.header("proxy-status")),
        (502, "crawlgate; error=proxy_loop_detected")
    );

    gate.reload(&via(&other)).await;
    other.reload(&via(&gate)).await;
    assert_eq!(gate.get("http://b.test/").await.outcome(), (503, "robots_unreachable"));
}

#[tokio::test]
async fn proxy_variables_in_the_gates_own_environment_are_ignored() {
    let (site, mut gate) = (Site::http("").await, Gate::prepare(""));
    let dead = format!("http://127.0.0.1:{}", closed_port());
    let variables = ["http_proxy", "HTTP_PROXY", "all_proxy"].map(|name| (name, &dead));
    gate.serve_with(gate.command().arg("serve").envs(variables));
    assert_eq!(gate.get(&site.url("/")).await.status, 200);
}

#[tokio::test]
#[ignore = "needs tinyproxy"]
async fn tinyproxy_serves_as_a_parent() {
    let (port, folder) = (closed_port(), tempfile::tempdir().unwrap());
    let settings = folder.path().join("tinyproxy.conf");
    std::fs::write(&settings, format!("Listen 127.0.0.1\nPort {port}\nBasicAuth me secret\n"))
        .unwrap();
    let _parent = listening(Command::new("tinyproxy").arg("-dc").arg(settings), port).await;
    assert_goes_through("http", port).await;
}

#[tokio::test]
#[ignore = "needs microsocks"]
async fn microsocks_serves_as_a_parent() {
    let port = closed_port();
    let arguments = ["-i", "127.0.0.1", "-u", "me", "-P", "secret", "-p", &port.to_string()];
    let _parent = listening(Command::new("microsocks").args(arguments), port).await;
    assert_goes_through("socks5", port).await;
}
