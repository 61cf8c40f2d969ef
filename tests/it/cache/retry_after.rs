//! A 429 or 503 with a Retry-After, in answer to the gate's own fetch.

use super::RULES;
use crate::support::{Answer, Gate, Reply, Site, eventually, pause, reply};

fn wait_an_hour() -> Answer {
    reply(429, "").header("retry-after", "3600")
}

#[track_caller]
fn assert_told_to_wait(refused: &Reply, outcome: (u16, &str)) {
    assert_eq!(refused.outcome(), outcome);
    assert!((3000..=3601).contains(&refused.header("retry-after").parse::<u32>().unwrap()));
}

#[tokio::test]
async fn a_short_retry_after_ends_the_entry_early_after_a_pause_that_doubles() {
    let (site, gate) =
        (Site::http("").await, Gate::start("pacing.retries = 0\nrobots.miss_ttl = '1h'"));
    site.set("/robots.txt", reply(503, "").header("retry-after", "0"));
    let refused = async || {
        let status = gate.get(&site.url("/x")).await.status;
        if site.robots_fetches() == 2 {
            site.set("/robots.txt", reply(200, RULES));
        }
        pause(100).await;
        (status == 403).then_some(())
    };
    eventually("the rules", refused).await;
    let seen = site.seen();
    let gap = |at: usize| seen[at + 1].at.duration_since(seen[at].at).unwrap().as_millis();
    assert!(seen.len() == 3 && gap(0) >= 950 && gap(1) >= 1900, "{seen:?}");
}

#[tokio::test]
async fn a_long_retry_after_stops_fetches_and_pages_across_a_restart() {
    let site = Site::http(RULES).await;
    let mut gate = Gate::start(r#"robots = { ttl = "20ms", miss_ttl = "20ms" }"#);
    gate.get(&site.url("/x")).await;
    site.set("/robots.txt", wait_an_hour());
    for _ in 0..2 {
        pause(30).await;
        let refused = gate.get(&site.url("/y")).await;
        assert_told_to_wait(&refused, (429, "rate_limited"));
        assert!(refused.text().contains("answered 429"), "{}", refused.text());
        assert_eq!(gate.get(&site.url("/x")).await.status, 403);
        gate.kill();
        gate.serve();
    }
    assert_eq!((site.robots_fetches(), site.pages().len()), (2, 0));
}

#[tokio::test]
async fn the_back_off_covers_the_hosts_other_ports_though_no_rules_are_known() {
    for group_by in ["host", "domain", "ip"] {
        let (busy, other) = (Site::http("").await, Site::http("").await);
        let gate = Gate::start(&format!("pacing.group_by = '{group_by}'"));
        busy.set("/robots.txt", wait_an_hour());
        assert_told_to_wait(&gate.get(&busy.url("/")).await, (503, "robots_unreachable"));
        assert_told_to_wait(&gate.get(&other.url("/")).await, (429, "rate_limited"));
    }
}

#[tokio::test]
async fn lenient_settings_keep_the_lifetime_and_start_no_back_off() {
    for lenient in ["mode = 'report'", "robots.on_unreachable = 'allow'"] {
        let gate = Gate::start(&format!("robots.miss_ttl = '20ms'\n{lenient}"));
        let site = Site::http("").await;
        site.set("/robots.txt", wait_an_hour());
        for _ in 0..2 {
            assert_eq!(gate.get(&site.url("/")).await.status, 200, "{lenient}");
            pause(30).await;
        }
        assert_eq!(site.robots_fetches(), 1, "{lenient}");
    }
}

#[tokio::test]
async fn neither_another_host_nor_tdmrep_json_starts_a_back_off() {
    let (site, other) = (Site::http("").await, Site::http("").await);
    let gate = Gate::start("purposes = ['ai-train']");
    site.set("/robots.txt", reply(302, "").header("location", &site.url_at("b.test", "/busy")));
    site.set("/busy", wait_an_hour());
    other.set("/.well-known/tdmrep.json", wait_an_hour());
    assert_told_to_wait(&gate.get(&site.url("/")).await, (503, "robots_unreachable"));
    for host in ["a.test", "b.test"] {
        assert_eq!(gate.get(&other.url_at(host, "/")).await.status, 200, "{host}");
    }
}
