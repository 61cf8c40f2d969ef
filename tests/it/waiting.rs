//! A request leaves under the rules and settings of that moment, whatever it has waited for.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tokio::io::copy_bidirectional;
use tokio::net::TcpStream;
use tokio::sync::Barrier;

use crate::support::{Gate, Site, eventually, raw_site, reply};

const CLOSED: &str = "User-agent: *\nDisallow: /\n";

/// Gives another origin for `site`. Its second connection, the first after robots.txt, meets the
/// test at the barrier twice before its handshake.
async fn with_held_handshake(site: &Site) -> (String, Arc<Barrier>) {
    site.set("/robots.txt", reply(200, "").header("connection", "close"));
    let (barrier, connections) = (Arc::new(Barrier::new(2)), AtomicUsize::new(0));
    let (held, port) = (barrier.clone(), site.port);
    let front = raw_site(move |mut tcp| {
        let held = (connections.fetch_add(1, SeqCst) == 1).then(|| held.clone());
        async move {
            if let Some(held) = held {
                held.wait().await;
                held.wait().await;
            }
            copy_bidirectional(&mut tcp, &mut TcpStream::connect(("127.0.0.1", port)).await?).await
        }
    });
    (format!("https://a.test:{}", front.await), barrier)
}

#[tokio::test]
async fn rules_that_expire_in_the_queue_are_fetched_again() {
    let site = Site::http("User-agent: *\nCrawl-delay: 3\n").await;
    let gate = Gate::start("robots.ttl = '2s'");
    assert_eq!(gate.get(&site.url("/first")).await.status, 200);
    site.set("/robots.txt", reply(200, CLOSED));
    assert_eq!(gate.get(&site.url("/second")).await.outcome(), (403, "robots_disallowed"));
}

#[tokio::test]
async fn a_block_that_comes_during_the_handshake_applies() {
    let (site, gate) = (Site::https("").await, Gate::start("upstream.connect_timeout = '60s'"));
    let (origin, handshake) = with_held_handshake(&site).await;
    let request = tokio::spawn(gate.get(&format!("{origin}/page")).into_future());
    handshake.wait().await;
    gate.reload("site = [{ hosts = ['a.test'], block = true }]").await;
    handshake.wait().await;
    assert_eq!(request.await.unwrap().outcome(), (403, "site_blocked"));
    assert!(site.pages().is_empty());
}

#[tokio::test]
async fn rules_that_change_during_the_handshake_apply() {
    let (site, gate) = (Site::https("").await, Gate::start("upstream.connect_timeout = '60s'"));
    let (origin, handshake) = with_held_handshake(&site).await;
    let request = tokio::spawn(gate.get(&format!("{origin}/page")).into_future());
    handshake.wait().await;
    site.set("/robots.txt", reply(200, CLOSED));
    assert!(gate.command().args(["cache", "clear", &origin]).output().unwrap().status.success());
    let shown = async || gate.get(&format!("{origin}/robots.txt")).await.text();
    eventually("the new rules", async || (shown().await == CLOSED).then_some(())).await;
    handshake.wait().await;
    assert_eq!(request.await.unwrap().outcome(), (403, "robots_disallowed"));
    assert!(site.pages().is_empty());
}
