//! What a browser loads for a page.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::run::Run;
use crate::support::{Gate, Site, eventually, pause, raw_site, read_head, reply, together};

const BROWSER: &str = "Mozilla/5.0 (X11; Linux x86_64) Chrome/140.0";

#[tokio::test]
async fn with_browser_what_a_page_loads_over_plain_http_skips_the_delay() {
    let (site, gate) = (Site::http("").await, Gate::prepare("pacing.delay = '1h'"));
    let audit_log = gate.path("state/audit.jsonl");
    let run = Run::start(&gate, &["--browser", "--audit", audit_log.to_str().unwrap()]);
    let get = |accept| {
        run.get(&site.url("/")).agent(BROWSER).header("referer", "/").header("accept", accept)
    };
    for (accept, status) in [("text/html", 200), ("image/*", 200), ("*/*", 200), ("text/html", 429)]
    {
        assert_eq!(get(accept).await.status, status, "{accept}");
    }
    run.finish();
    assert_eq!(gate.decided("subresource"), ["null", "true", "true", "null"]);
    assert_eq!(gate.decided("unpaced"), ["null"; 4]);
}

#[tokio::test]
async fn the_summary_says_what_would_have_kept_clients_from_hanging_up() {
    for (headers, hint) in [
        ("Sec-Fetch-Dest: image\r\n", "`crawlgate run --browser`"),
        ("", "pacing.heartbeat = \"auto\""),
    ] {
        let site = Site::http("").await;
        let gate = Gate::prepare("pacing = { delay = '200s', heartbeat = false }");
        let audit_log = gate.path("state/audit.jsonl");
        let run = Run::start(&gate, &["--audit", audit_log.to_str().unwrap()]);
        run.get(&site.url("/")).await;
        let hang_up = async || {
            let mut client = TcpStream::connect(run.address).await.unwrap();
            let request = format!("GET {} HTTP/1.1\r\n{headers}\r\n", site.url("/"));
            client.write_all(request.as_bytes()).await.unwrap();
            pause(300).await;
            drop(client);
            (gate.decided("waited_for").iter().filter(|it| *it == "delay").count() >= 2)
                .then_some(())
        };
        eventually("two hang-ups in the queue", hang_up).await;
        let said = run.finish();
        let (warnings, summary) = said.split_once("crawlgate: 1 allowed").unwrap();
        let warning = warnings.lines().filter(|it| it.contains("for a.test, waiting for delay"));
        assert_eq!(warning.filter(|it| it.contains(hint)).count(), 1, "{said}");
        assert!(summary.contains("Hung up in the queue, waiting for delay"), "{said}");
        assert!(summary.contains(hint), "{said}");
    }
}

#[tokio::test]
async fn a_document_lets_its_own_caller_load_200_subresources_without_the_delay() {
    let clients = "client = [{ name = 'other', password = 'o' }, { name = 'browser' }]";
    let gate = Gate::start(&format!("pacing.delay = '1h'\n{clients}"));
    let site = Site::http("").await;
    let get = |host, kind| gate.get(&site.url_at(host, "/")).header("sec-fetch-dest", kind);
    // With no document before it, an image is paced like a page.
    assert_eq!(
        [get("b.test", "image").await.status, get("b.test", "image").await.status],
        [200, 429]
    );

    assert_eq!(get("a.test", "document").await.status, 200);
    assert_eq!(get("a.test", "image").sign_in("other", "o").await.status, 429);
    assert_eq!(get("a.test", "image").agent("HeronBot/1").await.status, 429);
    let replies = together((0..205).map(|it| get(["a.test", "b.test"][it % 2], "image"))).await;
    assert_eq!(replies.iter().filter(|it| it.status == 200).count(), 200);
}

#[tokio::test]
async fn the_crawl_delay_binds_what_a_page_loads_and_the_hint_names_what_lifts_it() {
    let site = Site::http("User-agent: *\nCrawl-delay: 200\n").await;
    let gate = Gate::start("");
    gate.get(&site.url("/")).header("sec-fetch-dest", "document").await;
    let mut client = TcpStream::connect(gate.address).await.unwrap();
    let request = format!("GET {} HTTP/1.1\r\nSec-Fetch-Dest: image\r\n\r\n", site.url("/"));
    client.write_all(request.as_bytes()).await.unwrap();
    gate.await_waiting(1).await;
    drop(client);
    let hint = &gate.await_records("decision", 2).await[1]["hint"];
    assert!(hint.as_str().unwrap().contains("pace_subresources = false"), "{hint}");
}

#[tokio::test]
async fn long_polls_hold_up_no_document_and_are_not_measured() {
    let gate = Gate::start("pacing = { concurrency = 2, latency_factor = 100, max_wait = '20s' }");
    let site = Site::http("").await;
    site.set("/endless", reply(200, "").after(600_000));
    site.set("/slow", reply(200, "").after(4000));
    let get = |path, kind| gate.get(&site.url(path)).header("sec-fetch-dest", kind);
    get("/", "document").await;
    let _polls = [(); 2].map(|()| tokio::spawn(get("/endless", "empty").into_future()));
    eventually("both polls", async || (site.count("/endless") == 2).then_some(())).await;
    let latency = || gate.stdout(&["status", "a.test", "--json"]).parse::<serde_json::Value>();
    let before = latency().unwrap()["hosts"][0]["latency_ms"].clone();
    assert_eq!(get("/slow", "empty").await.status, 200);
    assert!(before.is_u64() && latency().unwrap()["hosts"][0]["latency_ms"] == before);
    gate.reload("pacing = { concurrency = 2, max_wait = '20s' }").await;
    assert_eq!(get("/", "document").await.status, 200);
}

#[tokio::test]
async fn a_quiet_event_stream_outlasts_the_read_timeout() {
    let port = raw_site(|mut tcp| async move {
        read_head(&mut tcp).await;
        tcp.write_all(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n").await?;
        pause(3000).await;
        tcp.write_all(b"data: late\n\n").await?;
        tcp.shutdown().await?;
        tcp.read(&mut [0]).await
    });
    let gate =
        Gate::start("upstream.read_timeout = '2s'\nsite = [{ hosts = '*', exempt = 'ours' }]");
    assert_eq!(gate.get(&format!("http://a.test:{}/", port.await)).await.text(), "data: late\n\n");
}
