//! `audit log --lost`, and the filters that go with it.

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::{Gate, Site, closed_port, raw_site, reply};

#[tokio::test]
async fn lost_urls_are_those_that_may_still_be_got_each_listed_once() {
    let mut gate = Gate::start(
        "upstream.read_timeout = '2s'
        pacing.budget_period = '365d'
        site = [{ hosts = ['spent.test'], max_requests = 1 }]",
    );
    let site = Site::http("User-agent: *\nDisallow: /private").await;
    for path in ["/error", "/mended", "/posted", "/error?token=secret"] {
        site.set(path, reply(500, ""));
    }
    site.set("/gone", reply(404, ""));
    site.set("/hangs", reply(200, "").after(3_600_000));
    site.set("/busy", reply(429, "").header("retry-after", "3600"));
    let lost = [
        site.url("/error"),
        site.url_at("slow.test", "/hangs"),
        site.url_at("www.busy.test", "/busy"),
        site.url_at("www.busy.test", "/refused-meanwhile"),
        format!("http://down.test:{}/", closed_port()),
    ];
    let not_lost = ["/mended", "/gone", "/private", "/error?token=secret"].map(|it| site.url(it));
    let spent = ["/1", "/2"].map(|path| site.url_at("spent.test", path));
    for url in [&lost[..], &not_lost, &spent, &lost[..1]].concat() {
        gate.get(&url).await;
    }
    gate.get(&site.url("/posted")).method("POST").await;
    site.set("/mended", reply(200, ""));
    gate.get(&site.url("/mended")).await;
    gate.stop().await;

    let (code, out, said) = gate.cli(&["audit", "log", "--lost"]);
    assert_eq!((code, out), (0, lost.join("\n") + "\n"));
    assert!(said.contains("left out 1 lost request whose URL is redacted"), "{said}");
    for (filter, expected) in [
        (["--domain", "busy.test"], &lost[2..4]),
        (["--status", "429"], &lost[2..3]),
        (["--status", "5xx"], &lost[..1]),
        (["--domain", "sy.test"], &[]),
    ] {
        let out = gate.stdout(&[&["audit", "log", "--lost"], &filter[..]].concat());
        assert_eq!(Vec::from_iter(out.lines()), expected, "{filter:?}");
    }
}

#[tokio::test]
async fn a_request_is_lost_if_its_crawler_hung_up_or_the_gate_was_killed() {
    let (mut gate, site) = (Gate::start(""), Site::http("User-agent: *\nCrawl-delay: 200").await);
    site.set("/in-flight", reply(200, "").after(3_600_000));
    tokio::spawn(gate.get(&site.url("/in-flight")).attempt());
    site.await_request("/in-flight").await;
    let queued = tokio::spawn(gate.get(&site.url("/queued")).attempt());
    gate.await_waiting(1).await;
    queued.abort();
    gate.await_records("decision", 2).await;
    gate.kill();
    let out = gate.stdout(&["audit", "log", "--lost"]);
    assert_eq!(Vec::from_iter(out.lines()), ["/in-flight", "/queued"].map(|it| site.url(it)));
}

#[tokio::test]
async fn a_url_is_not_lost_while_a_running_gate_holds_another_request_for_it() {
    let (mut gate, site) = (Gate::start(""), Site::http("User-agent: *\nCrawl-delay: 200").await);
    site.set("/error", reply(500, ""));
    let url = site.url("/error");
    gate.get(&url).await;
    gate.await_records("response", 1).await;
    assert_eq!(gate.stdout(&["audit", "log", "--lost"]).trim(), url);

    let held_before = gate.records("held").len();
    tokio::spawn(gate.get(&url).attempt());
    gate.await_records("held", held_before + 1).await;
    assert_eq!(gate.stdout(&["audit", "log", "--lost"]), "");
    assert_eq!(gate.stdout(&["audit", "log", "--json"]).lines().count(), 1);

    gate.kill();
    assert_eq!(gate.stdout(&["audit", "log", "--lost"]).trim(), url);
    let row = gate.stdout(&["audit", "log", "--reason", "undecided", "--json"]);
    assert_eq!(row.parse::<serde_json::Value>().unwrap()["url"], url);
}

#[tokio::test]
async fn a_runs_summary_lists_the_urls_that_its_report_does() {
    let (site, gate) = (Site::http("").await, Gate::prepare("pacing.max_refusals = 1"));
    let broken = |answer: &'static [u8]| {
        raw_site(move |mut stream| async move {
            let mut request = [0; 1024];
            let length = stream.read(&mut request).await.unwrap();
            let is_robots = request[..length].starts_with(b"GET /robots.txt");
            let missing = b"HTTP/1.1 404 No\r\nContent-Length: 0\r\nConnection: close\r\n\r\n";
            stream.write_all(if is_robots { missing } else { answer }).await.unwrap();
        })
    };
    let cut = broken(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\npart").await;
    let malformed = broken(b"nonsense\r\n\r\n").await;
    site.set("/error", reply(500, ""));
    site.set("/no", reply(403, ""));
    let urls = [
        site.url("/error"),
        format!("http://b.test:{cut}/"),
        format!("http://c.test:{malformed}/"),
        site.url("/no"),
        site.url("/paused"),
    ];
    let run = crate::run::Run::start(&gate, &[]);
    for url in &urls {
        let _ = run.get(url).attempt().await;
    }
    let said = run.finish();
    let lost = gate.stdout(&["audit", "log", "--lost"]);
    assert!(lost.lines().count() == 4 && said.contains("afterwards: 4\n"), "{lost}{said}");
    assert!(lost.lines().all(|url| said.contains(&format!("\n  {url} ("))), "{lost}{said}");
    assert!(said.contains("away (see pacing.max_refusals):\n  a.test"), "{said}");
}
