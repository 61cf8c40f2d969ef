//! Opt-outs in robots.txt, tdmrep.json and ai.txt that are untidy, or hard to get.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use super::TDMREP;
use crate::support::{Gate, Site, raw_site, read_head, reply};

const TRAINING: &str = "purposes = ['ai-train']";
const RESERVED: (u16, &str) = (403, "usage_reserved");
const ALL_RESERVED: &str = r#"[{"location": "/", "tdm-reservation": 1}]"#;

#[tokio::test]
async fn what_a_site_plainly_meant_reserves_and_replays() {
    let mut gate = Gate::start(TRAINING);
    for (path, file) in [
        ("/robots.txt", "Content-Signal: ai-train=no\nUser-agent: OtterBot\nAllow: /"),
        (TDMREP, r#"[{"location": "/", "tdm-reservation": "1"}]"#),
        (TDMREP, r#"[{"location": "/", "tdm-reservation": 1.0}]"#),
        (TDMREP, r#"[{"location": "/", "tdm-reservation": true},]"#),
        (TDMREP, r#"{"location": "/", "tdm-reservation": 1}"#),
        ("/ai.txt", "User-Agent: *\nDisallow: *.jpg"),
    ] {
        let site = Site::http("").await;
        site.set(path, reply(200, file));
        for _ in 0..2 {
            assert_eq!(gate.get(&site.url("/a.jpg")).await.outcome(), RESERVED, "{file}");
        }
        assert_eq!((site.count(path), site.pages().len()), (1, 0));
    }
    gate.stop().await;
    assert!(gate.stdout(&["audit", "verify", "--replay"]).contains("agrees with 12 "));
    assert_eq!(gate.records("decision")[11]["signals"][0]["source"], "ai.txt");
}

#[tokio::test]
async fn ai_txt_is_fetched_only_for_training_and_is_cleared_with_its_origin() {
    let (site, gate) = (Site::http("").await, Gate::start("purposes = ['ai-input']"));
    site.set("/ai.txt", reply(200, "User-Agent: *\nDisallow: /"));
    assert_eq!((gate.get(&site.url("/")).await.status, site.count("/ai.txt")), (200, 0));
    gate.reload(TRAINING).await;
    assert_eq!(gate.get(&site.url("/")).await.outcome(), RESERVED);
    site.set("/ai.txt", reply(404, ""));
    gate.stdout(&["cache", "clear", &site.url("/")]);
    let is_open = async || (gate.get(&site.url("/")).await.status == 200).then_some(());
    crate::support::eventually("the clear", is_open).await;
}

#[tokio::test]
async fn a_file_that_fails_twice_is_asked_for_again_while_the_request_waits() {
    let gate = Gate::start(TRAINING);
    for (path, file) in [(TDMREP, ALL_RESERVED), ("/ai.txt", "Disallow: /")] {
        let (site, asked) = (Site::http("").await, AtomicUsize::new(0));
        site.on(path, move |_| match asked.fetch_add(1, SeqCst) {
            0 => reply(503, "").header("retry-after", "1"),
            1 => reply(500, ""),
            _ => reply(200, file),
        });
        assert_eq!(gate.get(&site.url("/")).await.outcome(), RESERVED);
        assert_eq!(site.count(path), 3);
    }
}

#[tokio::test]
async fn a_request_waits_out_a_files_short_retry_after() {
    let (site, gate, asked) = (Site::http("").await, Gate::start(TRAINING), AtomicUsize::new(0));
    site.on(TDMREP, move |_| match asked.fetch_add(1, SeqCst) {
        0 => reply(429, "").header("retry-after", "6"),
        _ => reply(200, ALL_RESERVED),
    });
    assert_eq!(gate.get(&site.url("/")).await.outcome(), RESERVED);
    let asked = Vec::from_iter(site.seen().into_iter().filter(|it| it.target == TDMREP));
    crate::support::assert_spaced(&asked, 6000);
}

#[tokio::test]
async fn a_file_that_keeps_failing_counts_as_absent_and_the_log_and_the_report_say_so() {
    let (mut gate, asked) = (Gate::start(TRAINING), Arc::new(AtomicUsize::new(0)));
    let counter = asked.clone();
    let port = raw_site(move |mut stream| {
        let counter = counter.clone();
        async move {
            if read_head(&mut stream).await.contains(TDMREP) {
                counter.fetch_add(1, SeqCst);
                return stream.set_zero_linger().unwrap();
            }
            let _ = stream.write_all(b"HTTP/1.1 404 No\r\nConnection: close\r\n\r\n").await;
        }
    });
    let url = format!("http://a.test:{}/", port.await);
    for _ in 0..2 {
        assert_eq!(gate.get(&url).await.outcome(), (404, ""));
    }
    gate.stop().await;
    assert_eq!((asked.load(SeqCst), gate.records("tdmrep").len()), (3, 3));
    assert_eq!(gate.decided("unreachable"), [r#"["tdmrep.json"]"#; 2]);
    let report: Value = gate.stdout(&["audit", "report", "--json"]).parse().unwrap();
    let row = json!([{ "host": "a.test", "file": "tdmrep.json", "requests": 2 }]);
    assert_eq!(report["unreachable_opt_outs"], row);
    assert!(report["highlights"].to_string().contains("2 requests went out while tdmrep.json"));
}

#[tokio::test]
async fn a_client_is_refused_where_the_site_allows_less_use_than_it_declares() {
    let mut gate = Gate::start(
        "client = [{ name = 'none', password = 'p' },
            { name = 'reference', password = 'p', content_use = 'reference' },
            { name = 'full', password = 'p', content_use = 'full' }]",
    );
    let site = Site::http("User-agent: *\nContent-Signal: search=yes,use=reference").await;
    site.set("/live", reply(200, "").header("content-signal", "use=immediate"));
    for (client, statuses) in
        [("none", [200, 200]), ("reference", [200, 403]), ("full", [403, 403])]
    {
        for (path, status) in ["/", "/live"].into_iter().zip(statuses) {
            assert_eq!(gate.get(&site.url(path)).sign_in(client, "p").await.status, status);
        }
    }
    gate.stop().await;
    assert_eq!(gate.records("decision")[0]["signals"][0]["use"], "reference");
    assert_eq!(gate.decided("content_use")[4], "full");
    gate.stdout(&["audit", "verify", "--replay"]);
}
