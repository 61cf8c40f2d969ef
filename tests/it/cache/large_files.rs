//! Large files, and sites that stall while they send one.

use std::sync::Arc;

use tokio::io::AsyncWriteExt;
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;

use super::RULES;
use crate::support::{Gate, Reply, Server, Site, pause, raw_site, read_head, reply, together};

const DISALLOWED: (u16, &str) = (403, "robots_disallowed");
/// No stalled fetch times out during a test, so a request that waited for one would fail the test.
const NO_TIMEOUT: &str = "robots.fetch_timeout = '10m'\nupstream.read_timeout = '10m'";

/// Requests to hosts that begin a robots.txt and then stall, until `hang_up` is dropped.
struct Stalled {
    requests: JoinSet<Reply>,
    hang_up: watch::Sender<()>,
}

impl Stalled {
    async fn start(gate: &Gate, hosts: u32, announced: usize, sent: usize) -> Self {
        let answered = Arc::new(Semaphore::new(0));
        let (hang_up, hung_up) = watch::channel(());
        let counter = answered.clone();
        let port = raw_site(move |mut stream| {
            let (counter, mut hung_up) = (counter.clone(), hung_up.clone());
            async move {
                read_head(&mut stream).await;
                let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {announced}\r\n\r\n");
                stream.write_all(head.as_bytes()).await.unwrap();
                counter.add_permits(1);
                let _ = stream.write_all(&vec![b'#'; sent]).await;
                let _ = hung_up.changed().await;
            }
        });
        let port = port.await;
        let get = |host| gate.get(&format!("http://h{host}.test:{port}/")).into_future();
        let requests = (0..hosts).map(get).collect();
        drop(answered.acquire_many(hosts).await);
        Self { requests, hang_up }
    }
}

/// A file whose last rule is the one that refuses `/x`.
fn large_file(rules: usize) -> String {
    let rules: String = (0..rules).map(|n| format!("Disallow: /{n}\n")).collect();
    format!("User-agent: *\n{rules}{RULES}")
}

#[tokio::test]
async fn a_large_file_is_kept_in_a_small_cache() {
    let site = Site::http(&large_file(29_000)).await;
    let (gate, admin) = crate::admin::start("robots.cache_size = '16MiB'");
    assert_eq!(gate.get(&site.url("/x")).await.outcome(), DISALLOWED);
    assert_eq!(admin.metric("crawlgate_cache_entries").await, Some(1.0));
}

#[tokio::test]
async fn a_large_file_comes_back_from_the_store() {
    let (site, mut gate) = (Site::http(&large_file(5_000)).await, Gate::start(""));
    assert_eq!(gate.get(&site.url("/x")).await.outcome(), DISALLOWED);
    gate.stop().await;
    gate.serve();
    assert_eq!(gate.get(&site.url("/x")).await.outcome(), DISALLOWED);
    assert_eq!(site.robots_fetches(), 1);
}

#[tokio::test]
async fn an_expired_large_file_still_binds_after_a_304_or_a_failure() {
    let (site, gate) =
        (Site::http("").await, Gate::start("pacing.retries = 0\nrobots.ttl = '20ms'"));
    let first = reply(200, large_file(5_000)).header("etag", "\"v1\"");
    for answer in [first, reply(304, ""), reply(500, "")] {
        site.set("/robots.txt", answer);
        assert_eq!(gate.get(&site.url("/x")).await.outcome(), DISALLOWED);
        pause(30).await;
    }
    assert_eq!(gate.decided("cache"), ["fetched", "fetched", "stale"]);
    assert_eq!(site.robots_fetches(), 3);
}

#[tokio::test]
async fn hosts_that_announce_a_large_file_and_stall_make_nobody_wait() {
    let (stored, new) =
        (Site::http(&large_file(5_000)).await, Site::http(&large_file(5_001)).await);
    let mut gate = Gate::start(NO_TIMEOUT);
    assert_eq!(gate.get(&stored.url("/x")).await.outcome(), DISALLOWED);
    gate.stop().await;
    gate.serve();

    let stalled = Stalled::start(&gate, 72, 40_000, 39_000).await;
    for site in [stored, new] {
        assert_eq!(gate.get(&site.url("/x")).await.outcome(), DISALLOWED);
        assert_eq!(site.robots_fetches(), 1);
    }
    drop(stalled.hang_up);
    for reply in stalled.requests.join_all().await {
        assert_eq!(reply.outcome(), (503, "robots_unreachable"));
    }
}

#[tokio::test]
async fn hosts_that_stall_after_much_data_yield_their_room_and_are_not_cached() {
    let gate = Gate::start(NO_TIMEOUT);
    let mut stalled = Stalled::start(&gate, 64, 1_000_000, 900_000).await;
    let yielded = stalled.requests.join_next().await.unwrap().unwrap();
    assert_eq!(yielded.outcome(), (503, "overloaded"));
    assert!(yielded.text().contains("too many large files"), "{}", yielded.text());

    let site = Site::http(&large_file(29_000)).await;
    assert_eq!(gate.get(&site.url("/x")).await.outcome(), DISALLOWED);
    assert_eq!(gate.await_records("robots", 1).await[0]["outcome"], "rules");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_fleet_fetches_a_large_file_once_beside_stalled_hosts() {
    let server = Server::start().await;
    let gates = server.gates::<3>(NO_TIMEOUT);
    let mut stalled = Vec::new();
    for gate in &gates {
        stalled.push(Stalled::start(gate, 30, 40_000, 0).await);
    }
    let site = Site::http(&large_file(5_000)).await;
    for reply in together(gates.iter().map(|gate| gate.get(&site.url("/x")))).await {
        assert_eq!(reply.outcome(), DISALLOWED);
    }
    assert_eq!(site.robots_fetches(), 1);
}
