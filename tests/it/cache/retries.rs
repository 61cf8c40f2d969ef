//! Further tries for a robots.txt that fails.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tokio::io::AsyncWriteExt;

use super::RULES;
use crate::support::{
    Answer, Gate, Server, Site, assert_spaced, closed_port, eventually, raw_site, read_head, reply,
    together,
};

/// A site whose robots.txt fails so many times before it gives [`RULES`].
pub(super) async fn failing(failures: usize, failure: Answer) -> Site {
    let (site, fetches) = (Site::http("").await, AtomicUsize::new(0));
    site.on("/robots.txt", move |_| match fetches.fetch_add(1, SeqCst) < failures {
        true => failure.clone(),
        false => reply(200, RULES),
    });
    site
}

fn busy(seconds: &str) -> Answer {
    reply(503, "").header("retry-after", seconds)
}

#[tokio::test]
async fn a_robots_txt_that_fails_once_loses_no_page() {
    for failure in [reply(502, ""), reply(429, ""), busy("1")] {
        let (site, gate) = (failing(1, failure).await, Gate::start(""));
        let replies = together((0..20).map(|page| gate.get(&site.url(&format!("/{page}"))))).await;
        assert!(replies.iter().all(|reply| reply.status == 200));
        assert_eq!(gate.get(&site.url("/x")).await.status, 403);
        assert_eq!(site.robots_fetches(), 2);
        assert_spaced(&site.seen()[..2], 1000);

        let tries = gate.await_records("robots", 2).await;
        assert!(tries[0]["retried"] == true && tries[0]["status"] != 200);
        assert!(tries[1]["retried"].is_null() && tries[1]["outcome"] == "rules");
    }
}

#[tokio::test]
async fn the_third_failure_is_cached() {
    let (site, gate) = (failing(3, reply(500, "")).await, Gate::start(""));
    for _ in 0..2 {
        assert_eq!(gate.get(&site.url("/")).await.outcome(), (503, "robots_unreachable"));
    }
    assert_eq!(site.robots_fetches(), 3);
    assert_spaced(&site.seen()[1..], 2000);
    let tries = gate.await_records("robots", 3).await;
    assert_eq!(Vec::from_iter(tries.iter().map(|it| it["retried"] == true)), [true, true, false]);
}

#[tokio::test]
async fn a_reset_before_or_within_the_answer_gets_the_same_tries() {
    let connections = Arc::new(AtomicUsize::new(0));
    let counted = connections.clone();
    let port = raw_site(move |mut stream| {
        let whole = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{RULES}", RULES.len());
        let length = [0, whole.len() - 5, whole.len()][counted.fetch_add(1, SeqCst).min(2)];
        async move {
            read_head(&mut stream).await;
            stream.write_all(&whole.as_bytes()[..length]).await
        }
    });
    let gate = Gate::start("");
    assert_eq!(gate.get(&format!("http://a.test:{}/x", port.await)).await.status, 403);
    assert_eq!((connections.load(SeqCst), gate.await_records("robots", 3).await.len()), (3, 3));
}

#[tokio::test]
async fn there_is_no_further_try_that_is_unwanted_hopeless_or_too_late() {
    for (settings, failure) in [
        ("pacing.retries = 0", reply(502, "")),
        ("robots.on_unreachable = 'allow'", reply(502, "")),
        ("site = [{ hosts = ['a.test'], on_unreachable = 'allow' }]", reply(502, "")),
        ("pacing.max_wait = '2s'", busy("3")),
        ("", busy("61")),
        ("robots.fetch_timeout = '300ms'", reply(200, "").after(600_000)),
    ] {
        let (site, gate) = (failing(1, failure).await, Gate::start(settings));
        gate.get(&site.url("/")).await;
        assert_eq!(gate.decided("reason"), ["robots_unreachable"], "{settings}");
        assert!(gate.await_records("robots", 1).await[0]["retried"].is_null(), "{settings}");
    }
    let gate = Gate::start("");
    gate.get(&format!("http://a.test:{}/", closed_port())).await;
    assert!(gate.await_records("robots", 1).await[0]["retried"].is_null());
}

#[tokio::test]
async fn a_pause_backs_the_host_off_and_holds_nobody_past_their_max_wait() {
    let (site, other_port) = (failing(1, busy("55")).await, Site::http("").await);
    let mut gate = Gate::prepare(
        "client = [{ name = 'hasty', password_file = 'password', max_wait = '1s' }, { name = 'patient' }]",
    );
    std::fs::write(gate.path("password"), "secret").unwrap();
    gate.serve();
    let _patient = tokio::spawn(gate.get(&site.url("/")).into_future());
    gate.await_records("robots", 1).await;

    let hasty = async |site: &Site| gate.get(&site.url("/")).sign_in("hasty", "secret").await;
    assert_eq!(hasty(&site).await.outcome(), (429, "rate_limited"));
    eventually("the back-off", async || (hasty(&other_port).await.status == 429).then_some(()))
        .await;
    assert_eq!(site.robots_fetches(), 1);
}

/// The pause is longer than a gate waits for a fetch that does not renew its claim.
async fn assert_one_gate_makes_all_tries([first, second]: [Gate; 2]) {
    let site = failing(1, busy("6")).await;
    let leading = tokio::spawn(first.get(&site.url("/x")).into_future());
    site.await_request("/robots.txt").await;
    assert_eq!(second.get(&site.url("/x")).await.status, 403);
    assert_eq!(leading.await.unwrap().status, 403);
    assert_eq!((site.robots_fetches(), second.records("robots").len()), (2, 0));
    assert_spaced(&site.seen(), 6000);
}

const SHORT_CLAIMS: &str = "robots.fetch_timeout = '2s'";

#[tokio::test]
async fn a_gate_on_the_same_state_directory_waits_through_the_pauses() {
    let first = Gate::start(SHORT_CLAIMS);
    let second = first.start_neighbour(&format!("{SHORT_CLAIMS}\npacing.retries = 0"));
    assert_one_gate_makes_all_tries([first, second]).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_gate_of_the_same_fleet_waits_through_the_pauses() {
    let server = Server::start().await;
    assert_one_gate_makes_all_tries(server.gates(SHORT_CLAIMS)).await;
}
