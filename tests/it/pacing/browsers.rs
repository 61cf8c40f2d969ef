//! `run --browser`, and what is said without it.

use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::run::Run;
use crate::support::{Gate, Site, eventually, pause};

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
