//! `crawlgate site` beside one running gate.

mod durability;
mod fleet;
mod scrapy;

use std::time::SystemTime;

use http_body_util::BodyExt;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use crate::audit::{assert_verify, json_lines};
use crate::support::*;

const BLOCKED: (u16, &str) = (403, "site_blocked");
const HOUR: u64 = 3_600_000;

#[tokio::test]
async fn a_block_covers_subdomains_wins_over_the_settings_and_ends_with_a_lift() {
    let gate = Gate::start("mode = 'report'\nsite = [{ hosts = ['*'], exempt = 'ours' }]");
    let site = Site::http("").await;
    let said = gate.site("block HTTPS://Shop.Test./");
    assert!(said.starts_with("Blocked shop.test and its subdomains"), "{said}");

    for host in ["shop.test", "a.b.shop.test"] {
        let refused = gate.get(&site.url_at(host, "/")).await;
        assert_eq!(refused.outcome(), BLOCKED);
        assert!(refused.text().contains("the owner asked"));
    }
    assert_eq!(gate.get(&site.url_at("workshop.test", "/other")).await.status, 200);
    assert_eq!(site.seen().len(), 1);
    assert_eq!(gate.cli(&["check", &site.url_at("www.shop.test", "/")]).0, 1);

    gate.site("lift shop.test");
    assert_eq!(gate.get(&site.url_at("shop.test", "/")).await.status, 200);
    assert_eq!(gate.cli(&["site", "lift", "shop.test", "--reason", "again"]).0, 1);
    let records = gate.records("override");
    let logged = records.iter().map(|it| json!([it["action"], it["domain"], it["reason"]]));
    assert_eq!(
        logged.collect::<Value>(),
        json!([
            ["block", "shop.test", "the owner asked"],
            ["lift", "shop.test", "the owner asked"]
        ])
    );
    assert_ne!(records[0]["user"].as_str().unwrap(), "");
}

#[tokio::test]
async fn a_block_refuses_what_is_queued_and_cuts_what_awaits_its_answer() {
    let (mut gate, site) = (Gate::start(""), Site::https("User-agent: *\nCrawl-delay: 60").await);
    site.set("/sent", reply(200, "").after(HOUR));
    let sent = tokio::spawn(gate.get(&site.url("/sent")).into_future());
    site.await_request("/sent").await;
    let queued = tokio::spawn(together([0; 3].map(|_| gate.get(&site.url("/queued")))));
    gate.await_waiting(3).await;

    gate.site("block a.test");
    assert_eq!(sent.await.unwrap().outcome(), BLOCKED);
    assert!(queued.await.unwrap().iter().all(|it| it.outcome() == BLOCKED));
    assert_eq!(site.paths(), ["/sent"]);
    gate.stop().await;
    assert!(gate.records("response")[0]["error"].as_str().unwrap().starts_with("cut off"));
    assert_verify(&gate, &["--replay"], 0, "replay agrees");
}

#[tokio::test]
async fn a_block_cuts_a_download_at_both_ends() {
    let (closed, mut closes) = tokio::sync::mpsc::unbounded_channel();
    let port = raw_site(move |mut tcp| {
        let closed = closed.clone();
        async move {
            read_head(&mut tcp).await;
            tcp.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf").await.unwrap();
            closed.send(tcp.read(&mut [0]).await.unwrap_or(0))
        }
    });
    let gate = Gate::start("site = [{ hosts = ['a.test'], exempt = 'ours' }]");
    let response = gate.get(&format!("http://a.test:{}/", port.await)).stream().await.unwrap();
    gate.site("block a.test");
    assert!(timeout(PATIENCE, response.collect()).await.unwrap().is_err());
    assert_eq!(timeout(PATIENCE, closes.recv()).await.unwrap(), Some(0));
}

#[tokio::test]
async fn a_block_stops_a_fetch_of_robots_txt_and_caches_nothing() {
    let (gate, site) = (Gate::start("robots.fetch_timeout = '5m'"), Site::http("").await);
    site.set("/robots.txt", reply(200, "").after(HOUR));
    let waiting = tokio::spawn(gate.get(&site.url("/")).into_future());
    site.await_request("/robots.txt").await;
    gate.site("block a.test");
    assert_eq!(waiting.await.unwrap().outcome(), BLOCKED);
    gate.await_records("robots", 1).await;

    let redirecting = Site::http("").await;
    redirecting.set("/robots.txt", reply(301, "").header("location", &site.url("/robots.txt")));
    gate.get(&redirecting.url_at("b.test", "/")).await;
    assert_eq!(gate.get(&site.url("/robots.txt")).await.outcome(), BLOCKED);
    assert_eq!(site.seen().len(), 1);

    site.set("/robots.txt", reply(404, ""));
    gate.site("lift a.test");
    assert_eq!(gate.get(&site.url("/")).await.status, 200);
}

#[tokio::test]
async fn a_path_is_matched_like_a_disallow_rule_and_refuses_a_tunnel_whole() {
    let gate = Gate::start("site = [{ hosts = ['b.test'], tunnel = 'pinned' }]");
    let site = Site::https("").await;
    let tunnelled = gate.get(&site.url_at("b.test", "/")).trusting(gate.path("site-ca.pem"));
    let mut open = tunnelled.tls().await;
    gate.site("block a.test --path /private");
    gate.site("block b.test --path /private");

    for (path, status) in [("/private/1", 403), ("/open/../%70rivate", 403), ("/open", 200)] {
        assert_eq!(gate.get(&site.url(path)).await.status, status, "{path}");
    }
    assert_eq!(timeout(PATIENCE, open.read(&mut [0])).await.unwrap().unwrap_or(0), 0);
    assert!(tunnelled.connect().await.0.starts_with("HTTP/1.1 403"));
}

#[tokio::test]
async fn a_refusal_names_the_slow_that_causes_it() {
    let (site, gate) =
        (Site::http("").await, Gate::start("site = [{ hosts = 'b.test', delay = '2h' }]"));
    for (host, is_named) in [("a.test", true), ("b.test", false)] {
        gate.site(&format!("slow {host} --delay 1h"));
        gate.get(&site.url_at(host, "/")).await;
        let refused = gate.get(&site.url_at(host, "/")).await;
        assert_eq!((refused.status, refused.text().contains("site slow")), (429, is_named));
    }
}

#[tokio::test]
async fn slow_lengthens_every_gap_and_shortens_none() {
    let gate = Gate::start("pace_subresources = false\npacing.burst = 5");
    let plain = Site::http("").await;
    let delaying = Site::http("User-agent: *\nCrawl-delay: 0.3").await;
    gate.site("slow a.test --delay 300ms");
    gate.site("slow b.test --delay 1ms");

    let start = SystemTime::now();
    let image = gate.get(&plain.url("/logo")).header("sec-fetch-dest", "image");
    let page = gate.get(&delaying.url_at("b.test", "/"));
    together(vec![[image, page]; 4].concat()).await;
    assert_paced(start, &plain.pages(), 300);
    assert_paced(start, &delaying.pages(), 300);
}

#[tokio::test]
async fn a_lift_frees_the_requests_that_a_slow_down_holds() {
    let (gate, site) = (Gate::start(""), Site::http("").await);
    gate.site("slow a.test --delay 4m");
    gate.get(&site.url("/1")).await;
    let held = tokio::spawn(gate.get(&site.url("/2")).into_future());
    gate.await_waiting(1).await;
    gate.site("lift a.test");
    assert_eq!(held.await.unwrap().status, 200);
}

#[tokio::test]
async fn an_override_ends_at_its_time() {
    let (gate, site) = (Gate::start(""), Site::http("").await);
    gate.site("block a.test --for 1h");
    gate.site("block b.test --for 1s");
    let is_served = async || gate.get(&site.url_at("b.test", "/")).await.status == 200;
    eventually("its end", async || is_served().await.then_some(())).await;
    assert_eq!(gate.get(&site.url("/")).await.outcome(), BLOCKED);
    let listed = json_lines(&gate.stdout(&["site", "list", "--json"]));
    assert_eq!(listed.iter().map(|it| &it["domain"]).collect::<Vec<_>>(), ["a.test"]);
}

#[tokio::test]
async fn resume_ends_a_back_off_for_good_and_keeps_the_crawl_delay() {
    let (mut gate, site) = (Gate::start(""), Site::http("User-agent: *\nCrawl-delay: 1.5").await);
    site.set("/busy", reply(429, "").header("retry-after", "3600"));
    let start = SystemTime::now();
    gate.get(&site.url("/busy")).await;
    assert_eq!(gate.get(&site.url("/")).await.outcome(), (429, "rate_limited"));

    assert!(gate.site("resume a.test").contains("the site answered 429"));
    assert_eq!(gate.get(&site.url("/")).await.status, 200);
    assert_paced(start, &site.pages(), 1500);
    gate.stop().await;
    gate.serve();
    assert_eq!(gate.get(&site.url("/busy")).await.header("crawlgate-reason"), "");
    assert_eq!(gate.get(&site.url("/")).await.outcome(), (429, "rate_limited"));
}

#[tokio::test]
async fn resume_ends_a_site_refusing_pause_with_no_gate_running() {
    let (mut gate, site) = (Gate::start("pacing.max_refusals = 1"), Site::http("").await);
    site.set("/closed", reply(403, ""));
    gate.get(&site.url("/closed")).await;
    gate.stop().await;
    gate.serve();
    assert_eq!(gate.get(&site.url("/")).await.header("crawlgate-reason"), "site_refusing");
    gate.stop().await;
    gate.site(&format!("resume {}", site.url("/closed")));
    gate.serve();
    assert_eq!(gate.get(&site.url("/")).await.status, 200);
}

#[test]
fn bad_arguments_get_the_fix_and_change_nothing() {
    let gate = Gate::prepare("");
    for (words, reason, hint) in [
        ("block co.uk", "r", "public suffix"),
        ("block *.github.io", "r", "public suffix"),
        ("block https://shop.test/cart?a", "r", "--path '/cart?a'"),
        ("block shop..test", "r", "a name such as"),
        ("block shop.test --path cart", "r", "as in a Disallow rule"),
        ("block shop.test --for soon", "r", "as in 90m"),
        ("slow shop.test --delay 0s", "r", "from 1ms to 24h"),
        ("block shop.test", " ", "say why"),
    ] {
        let words = Vec::from_iter(words.split(' '));
        let (code, _, said) = gate.cli(&[&["site"], &*words, &["--reason", reason]].concat());
        assert!(code == 2 && said.contains(hint), "{words:?}: {said}");
    }
    assert_eq!(gate.stdout(&["site", "list"]), "");
}

#[tokio::test]
async fn a_reason_stays_text() {
    let (gate, site) = (Gate::start(""), Site::http("").await);
    let reason = "=1+1\r\nSet-Cookie: a\x1b[2J\u{202e}<script>";
    let said = gate.stdout(&["site", "block", "a.test", "--reason", reason]);
    let refused = gate.get(&site.url("/")).await;
    assert_eq!((refused.outcome(), refused.header("set-cookie")), (BLOCKED, ""));
    assert_eq!(json_lines(&gate.stdout(&["site", "list", "--json"]))[0]["reason"], reason);

    let commands = ["site list", "site list --json", "status", "audit log", "audit log --csv"];
    let outputs = commands.map(|words| gate.stdout(&Vec::from_iter(words.split(' '))));
    for text in outputs.into_iter().chain([said, refused.text()]) {
        assert!(text.contains("=1+1") && !text.contains(['\r', '\x1b', '\u{202e}']), "{text}");
    }
    let page = gate.stdout(&["audit", "report", "--html", "-"]);
    assert!(page.contains("=1+1") && !page.contains("<script"));
}
