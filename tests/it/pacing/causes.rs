//! What the log, the summary and the report say of waits, budgets and refusals.

use std::time::Duration;

use crate::audit::audit;
use crate::run::Run;
use crate::support::{Gate, Site, SiteBuilder, await_store, reply};

#[tokio::test]
async fn a_wait_outside_the_queue_has_its_cause() {
    let slow_accept = Duration::from_secs(2);
    let slow_handshake =
        SiteBuilder { tls: Some("http/1.1"), slow_accept, ip: None }.start("").await;
    let slow_robots = Site::http("").await;
    slow_robots.set("/robots.txt", reply(404, "").after(2000));
    let gate = Gate::start("site = [{ hosts = 'b.test', exempt = 'ours' }]");
    gate.get(&slow_robots.url("/")).await;
    gate.get(&slow_handshake.url_at("b.test", "/")).await;
    assert_eq!(gate.decided("waited_for"), ["robots", "connect"]);
}

#[tokio::test]
async fn a_429_names_the_cause() {
    for (settings, robots, cause) in [
        ("pacing.delay = '1h'", "", "(delay)"),
        ("", "User-agent: *\nCrawl-delay: 3600\n", "(crawl_delay)"),
        ("pacing = { concurrency = 1, max_wait = '300ms' }", "", "(concurrency)"),
    ] {
        let (site, gate) = (Site::http(robots).await, Gate::start(settings));
        site.set("/first", reply(200, "").after(60_000));
        let _first = tokio::spawn(gate.get(&site.url("/first")).attempt());
        site.await_request("/first").await;
        let refused = gate.get(&site.url("/")).await;
        assert!(refused.status == 429 && refused.text().contains(cause), "{}", refused.text());
    }
}

#[tokio::test]
async fn the_summary_and_the_report_name_hosts_that_turn_a_crawler_away() {
    let (site, gate) = (Site::http("").await, Gate::prepare(""));
    site.set("/403", reply(403, ""));
    site.set("/waf", reply(202, "").header("x-amzn-waf-action", "challenge"));
    let run = Run::start(&gate, &[]);
    for (closed, open) in
        ["/403", "/waf"].repeat(3).into_iter().zip(["/403", "/403", "/"].repeat(2))
    {
        run.get(&site.url(closed)).await;
        run.get(&site.url_at("b.test", open)).await;
        run.get(&site.url_at("b.test", open)).await;
    }
    let said = run.finish();
    let (_, named) = said.split_once("pacing.max_refusals").unwrap();
    assert!(named.contains("a.test answered OtterBot with 403 or a challenge 6 times"), "{said}");
    assert!(!named.contains("b.test"), "{said}");

    let report: serde_json::Value = audit(&gate, &["report", "--json"]).1.parse().unwrap();
    let row = serde_json::json!({ "host": "a.test", "token": "OtterBot", "in_a_row": 6 });
    assert!(report["refusing_hosts"].to_string().contains(&format!("[{row}]")), "{report}");
    assert!(audit(&gate, &["report", "--full"]).1.contains("max_refusals"));
}

#[tokio::test]
async fn runs_share_a_budget_through_the_store_and_the_summary_says_where_it_ended() {
    let gate = Gate::prepare("pacing = { max_requests = 3, budget_period = '365d' }");
    let (site, runs) = (Site::http("").await, [Run::start(&gate, &[]), Run::start(&gate, &[])]);
    for (run, status) in [(0, 200), (1, 200), (0, 200), (0, 429)] {
        assert_eq!(runs[run].get(&site.url("/")).await.status, status);
        await_store(&site, |url| runs[run].get(url)).await;
    }
    let [said, _] = runs.map(Run::finish);
    assert!(said.contains("a.test (1 refused): the site's budget of 3 requests in"), "{said}");
    assert!(!said.contains("only for the moment"), "{said}");
}
