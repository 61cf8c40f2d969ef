//! Files near the size limit, which are read a few at a time.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::RULES;
use crate::support::{Gate, Site, raw_site, read_head};

/// Its last rule is the one that refuses `/x`.
fn large_file(rules: usize) -> String {
    let rules: String = (0..rules).map(|n| format!("Disallow: /{n}\n")).collect();
    format!("User-agent: *\n{rules}{RULES}")
}

#[tokio::test]
async fn a_large_file_is_kept_in_a_small_cache() {
    let site = Site::http(&large_file(29_000)).await;
    let (gate, admin) = crate::admin::start("robots.cache_size = '16MiB'");
    assert_eq!(gate.get(&site.url("/x")).await.outcome(), (403, "robots_disallowed"));
    assert_eq!(admin.metric("crawlgate_cache_entries").await, Some(1.0));
}

#[tokio::test]
async fn a_large_file_comes_back_from_the_store() {
    let (site, mut gate) = (Site::http(&large_file(5_000)).await, Gate::start(""));
    assert_eq!(gate.get(&site.url("/x")).await.outcome(), (403, "robots_disallowed"));
    gate.stop().await;
    gate.serve();
    assert_eq!(gate.get(&site.url("/x")).await.outcome(), (403, "robots_disallowed"));
    assert_eq!(site.robots_fetches(), 1);
}

#[tokio::test]
async fn a_large_file_waits_behind_stalled_ones_and_its_site_is_not_blamed() {
    const STALLED: u32 = 2 * 24 + 8;
    let (gate, start) = (Gate::start("robots.fetch_timeout = '3s'"), Instant::now());
    let (answered, mut requests) = (Arc::new(Semaphore::new(0)), JoinSet::new());
    for _ in 0..STALLED {
        let answered = answered.clone();
        let port = raw_site(move |mut stream| {
            let answered = answered.clone();
            async move {
                read_head(&mut stream).await;
                let head = b"HTTP/1.1 200 OK\r\nContent-Length: 400000\r\n\r\n";
                stream.write_all(head).await.unwrap();
                answered.add_permits(1);
                pending::<()>().await;
            }
        });
        requests.spawn(gate.get(&format!("http://127.0.0.1:{}/", port.await)).into_future());
    }
    drop(answered.acquire_many(STALLED).await);

    let site = Site::http(&large_file(5_000)).await;
    assert_eq!(gate.get(&site.url("/x")).await.outcome(), (403, "robots_disallowed"));
    assert!(start.elapsed() > Duration::from_secs(5));
    for reply in requests.join_all().await {
        assert_eq!(reply.outcome(), (503, "robots_unreachable"));
    }
}
