//! A run beside other proxies: a running gate, an enclosing run, and the user's own proxy.

use std::fs;
use std::process::Command;

use tokio::io::AsyncWriteExt;

use super::internet::{Internet, lines};
use super::{ROBOTS, Run, audit_log, shell, stderr, stdout};
use crate::isolate::in_place_of;
use crate::support::{Gate, Site, closed_port, raw_site, read_head};

const REFUSED: &str = "403 robots_disallowed";
const CLIENT: &str = "[[client]]\nname = 'heron'\npassword = 'p/w d'\nagents = ['HeronBot']";

/// An HTTP proxy that answers every request itself, with its request line as a 404's body.
async fn own_proxy() -> String {
    let port = raw_site(async |mut stream| {
        let head = read_head(&mut stream).await;
        let line = head.lines().next().unwrap_or_default();
        let answer = format!("HTTP/1.1 404 Not Found\r\nConnection: close\r\n\r\n{line}");
        stream.write_all(answer.as_bytes()).await
    });
    format!("127.0.0.1:{}", port.await)
}

fn with<'a>(variables: &'a [(&str, &str)]) -> impl FnOnce(&mut Command) + 'a {
    move |command| _ = command.envs(variables.iter().copied())
}

#[tokio::test]
async fn the_users_own_proxy_becomes_the_parent_but_for_no_proxy_and_loopback() {
    let (site, gate, proxy) = (Site::http(ROBOTS).await, Gate::prepare(""), own_proxy().await);
    for name in ["http_proxy", "HTTPS_PROXY", "ALL_PROXY"] {
        let run = Run::start_with(&gate, &[], with(&[(name, &proxy), ("no_proxy", "b.test")]));
        let url = site.url("/a");
        assert_eq!(run.get(&url).await.text(), format!("GET {url} HTTP/1.1"), "{name}");
        for host in ["b.test", "localhost"] {
            assert_eq!(run.get(&site.url_at(host, "/direct")).await.text(), "page /direct");
        }
        run.finish();
    }
    assert!(site.seen().iter().all(|seen| !seen.header("host").starts_with("a.test")));
}

#[tokio::test]
async fn a_parent_in_the_settings_wins_over_the_variables() {
    let gate = Gate::prepare(&format!("upstream.parent = 'http://{}'", own_proxy().await));
    let run = Run::start_with(&gate, &[], with(&[("http_proxy", "socks4://127.0.0.1:1")]));
    assert_eq!(run.get("http://a.test/").await.text(), "GET http://a.test/ HTTP/1.1");
}

#[test]
fn a_proxy_that_cannot_be_used_stops_the_run() {
    let (gate, stranger) = (Gate::prepare(""), Gate::start(""));
    for (url, why) in [
        (format!("http://me:4711@127.0.0.1:{}", closed_port()), "cannot be reached"),
        ("socks4://me:4711@127.0.0.1".into(), "cannot use the proxy"),
        (format!("http://{}", stranger.address), "whose CA this shell does not trust"),
    ] {
        let output = shell(&gate, &[], "echo ran").env("https_proxy", url).output().unwrap();
        let said = stderr(&output);
        assert_eq!((output.status.code(), &*stdout(&output)), (Some(2), ""), "{said}");
        assert!(
            said.contains(why) && said.contains("unset https_proxy") && !said.contains("4711"),
            "{said}"
        );
    }
}

#[tokio::test]
async fn after_env_a_run_joins_the_gate_unless_its_flags_need_their_own() {
    let (site, gate) = (Site::https(ROBOTS).await, Gate::start(""));
    let proxy = format!("http://{}", gate.address);
    let variables = [("http_proxy", &*proxy), ("https_proxy", &*proxy)];
    let joined = Run::start_with(&gate, &[], with(&variables));
    assert_eq!(joined.address, gate.address);
    assert!(joined.finish().contains(&format!("used the gate at {}", gate.address)));

    let private = Run::start_with(&gate, &["--agent", "HeronBot"], with(&variables));
    assert_eq!(private.get(&site.url("/heron")).await.status, 403);
    assert_eq!(private.get(&site.url("/open")).await.status, 200);
    assert!(private.finish().contains("1 allowed, 1 refused"));
    assert!(gate.records("decision").is_empty(), "a gate never becomes the parent");
}

#[tokio::test]
async fn the_users_proxy_is_kept_through_env_and_through_an_outer_run() {
    let (gate, proxy) = (Gate::start(""), own_proxy().await);
    let env = r#"eval "$(crawlgate env)""#;
    for script in [
        format!("http_proxy={proxy} crawlgate run -- crawlgate run --browser"),
        format!("crawlgate run --set upstream.parent=http://{proxy} -- crawlgate run --browser"),
        format!("export ALL_PROXY={proxy}; {env}; {env}; crawlgate run --browser"),
        format!("{env}; ALL_PROXY={proxy} crawlgate run"),
    ] {
        let script = script.replace("crawlgate", r#""$0""#) + r#" "$@""#;
        let original = shell(&gate, &[], Run::SCRIPT);
        let mut command = in_place_of(&original, "sh");
        command
            .args(["-ec", &script])
            .arg(original.get_program())
            .args(original.get_args().skip(1));
        let run = Run::of(&mut command);
        let got = run.get("http://a.test:1/").await;
        assert_eq!(got.text(), "GET http://a.test:1/ HTTP/1.1", "{script}");
        run.finish();
    }
}

#[tokio::test]
#[ignore = "needs root, user namespaces, ip and curl"]
async fn a_running_gate_gets_captured_and_isolated_connections_as_the_named_client() {
    let settings = format!(
        "listen = '127.0.0.1:3128'\n{CLIENT}\n[[site]]\nhosts = 'db.test'\npassthrough = 'ours'"
    );
    let internet = Internet::new(&settings).await;
    let calls = "for url in http://a.test/heron https://a.test/heron https://a.test/open; do
        direct $url; proxied $url; done; direct http://db.test:8080/private";
    let (got, said) = internet.sh(&format!(
        "mkfifo ready; crawlgate serve > ready & trap \"kill $!; wait\" EXIT; cat ready > /dev/null &
        until crawlgate status > /dev/null 2>&1; do sleep 0.1; done
        run() {{ crawlgate run --proxy localhost:3128 \"$@\"; }}
        run --client heron -- sh fetch '{calls}'
        run --client heron --isolate --passthrough db.test:8080 -- sh fetch '{calls}'
        run -- sh fetch direct https://a.test/open"
    ));
    let each = [REFUSED, REFUSED, REFUSED, REFUSED, "200", "200", "200"];
    assert_eq!(lines(&got)[..14], each.repeat(2), "{said}");
    assert!(lines(&got)[14].starts_with("000 exit") && said.contains("407"), "{got}{said}");
    assert_eq!(internet.gate.decided("client")[..13], ["heron"; 13]);
}

#[tokio::test]
#[ignore = "needs user namespaces and curl"]
async fn a_running_gate_gives_an_isolated_command_no_way_to_loopback() {
    let site = Site::http("").await;
    let gate =
        Gate::start("upstream.allow = []\n[[client]]\nname = 'local'\nnetworks = '127.0.0.1'");
    let proxy = format!("--proxy={}", gate.address);
    let script = format!("curl -s {}", site.url_at("localhost", "/a"));
    let got = |options: &[&str]| stdout(&shell(&gate, options, &script).output().unwrap());
    assert_eq!(got(&[&proxy]), "page /a");
    assert!(got(&[&proxy, "--isolate"]).contains("destination_denied"));
    assert_eq!(site.count("/a"), 1);
}

#[tokio::test]
#[ignore = "needs root, user namespaces, ip and curl"]
async fn a_run_inside_a_run_is_captured_for_the_gate_that_its_flags_choose() {
    let internet = Internet::new("").await;
    let calls = "direct https://a.test/heron; direct https://a.test/open";
    for (outer, inner, heron, logs) in [
        ("", "", "200", [0, 2]),
        ("", "--isolate", "200", [0, 2]),
        ("--isolate", "", "200", [0, 2]),
        ("", "--agent HeronBot", REFUSED, [2, 0]),
        ("", "--agent HeronBot --no-capture", REFUSED, [2, 0]),
        ("", "--agent HeronBot --isolate", REFUSED, [2, 0]),
    ] {
        let (got, said) = internet
            .sh(&format!("crawlgate run {outer} -- crawlgate run {inner} -- sh fetch '{calls}'"));
        assert_eq!(lines(&got), [heron, "200"], "{outer} / {inner}: {said}");
        assert!(!said.contains("not captured") && !said.contains("not checked"), "{said}");
        let (of_inner, of_outer) = said.rsplit_once(" allowed, ").unwrap();
        let decisions = |said: &str| match said.contains("Audit log: ") {
            true => fs::read_to_string(audit_log(said)).unwrap().matches("\"decision\"").count(),
            false => 0,
        };
        assert_eq!([of_inner, of_outer].map(decisions), logs, "{outer} / {inner}: {said}");
    }
}
