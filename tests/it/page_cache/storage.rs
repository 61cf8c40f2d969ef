//! The cache's files: eviction, several gates, and what is left after a fault.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use nix::sys::signal::Signal;
use serde_json::Value;
use tokio::io::AsyncWriteExt;

use super::{ON, fresh, is_hit};
use crate::support::{Gate, Site, eventually, raw_site, read_head};

const SMALL: usize = 30_000;
const LARGE: usize = 600_000;

/// The cache's files whose names end in `suffix`.
pub fn files(gate: &Gate, suffix: &str) -> Vec<PathBuf> {
    let files = fs::read_dir(gate.path("state/pages/pages-v1")).unwrap();
    files.map(|it| it.unwrap().path()).filter(|it| it.to_str().unwrap().ends_with(suffix)).collect()
}

pub fn listed(gate: &Gate, args: &[&str]) -> Vec<Value> {
    let lines = gate.stdout(&[&["pages", "list", "--json"], args].concat());
    lines.lines().map(|line| line.parse().unwrap()).collect()
}

/// Waits until other processes see that many pages.
pub async fn await_pages(gate: &Gate, count: usize) {
    eventually("the stored pages", async || (listed(gate, &[]).len() == count).then_some(())).await;
}

/// Fetches page `n`, checks its bytes, and says whether it was a hit.
async fn hits(gate: &Gate, site: &Site, n: usize, length: usize) -> bool {
    let (path, body) = (format!("/{n}"), format!("{n:9}\n").repeat(length / 10));
    site.set(&path, fresh(&body));
    let reply = gate.get(&site.url(&path)).await;
    assert!(reply.status == 200 && reply.body == body, "page {n} is not whole");
    is_hit(&reply)
}

#[tokio::test]
async fn the_cache_keeps_to_its_size_and_evicts_what_was_used_longest_ago() {
    let mut gate = Gate::start("page_cache = { mode = 'on', size = '1MiB' }");
    let site = Site::http("").await;
    for n in (0..8).chain([0]).chain(8..13) {
        hits(&gate, &site, n, 100_000).await;
    }
    gate.stop().await;
    let blocks: u64 = files(&gate, "").iter().map(|it| it.metadata().unwrap().blocks()).sum();
    assert!(blocks * 512 <= 1 << 20, "{blocks} blocks");

    gate.serve();
    assert!(hits(&gate, &site, 0, 100_000).await && hits(&gate, &site, 12, 100_000).await);
    assert!(!hits(&gate, &site, 1, 100_000).await);
}

#[tokio::test]
async fn a_killed_gate_leaves_whole_pages_and_the_next_deletes_the_rest() {
    let (mut gate, site) = (Gate::start(ON), Site::http("").await);
    let endless = raw_site(async |mut stream| {
        if read_head(&mut stream).await.contains("robots.txt") {
            let _ = stream.write_all(b"HTTP/1.1 404 No\r\nconnection: close\r\n\r\n").await;
            return;
        }
        let head = "HTTP/1.1 200 OK\r\ncache-control: max-age=60\r\ncontent-type: image/png\r\n\
                    content-length: 9000000\r\n\r\n";
        let _ = stream.write_all(&[head.as_bytes(), &vec![0; LARGE]].concat()).await;
        std::future::pending::<()>().await;
    });
    let endless = format!("http://127.0.0.1:{}/", endless.await);
    hits(&gate, &site, 0, SMALL).await;
    await_pages(&gate, 1).await;
    let transfer = tokio::spawn(gate.get(&endless).attempt());
    eventually("half a body", async || files(&gate, ".body").pop()).await;
    gate.kill();
    assert!(transfer.await.unwrap().is_err());

    gate.serve();
    assert!(hits(&gate, &site, 0, SMALL).await);
    assert_eq!(listed(&gate, &[]).len(), 1);
    eventually("no leftover", async || files(&gate, ".body").is_empty().then_some(())).await;
}

#[tokio::test]
async fn damage_to_any_file_makes_misses_and_the_cache_recovers() {
    let (mut gate, site) = (Gate::start(ON), Site::http("").await);
    for (suffix, length) in [(".segment", SMALL), (".body", LARGE), ("index", LARGE + 10)] {
        hits(&gate, &site, length, length).await;
        gate.stop().await;
        for path in files(&gate, suffix) {
            let mut bytes = fs::read(&path).unwrap();
            bytes.iter_mut().step_by(4).for_each(|byte| *byte ^= 0x10);
            fs::write(path, bytes).unwrap();
        }
        gate.serve();
        assert!(!hits(&gate, &site, length, length).await, "{suffix}");
        assert!(hits(&gate, &site, length, length).await, "{suffix}");
    }
}

#[tokio::test]
async fn two_gates_share_pages_and_one_goes_on_while_the_other_is_suspended() {
    let (first, site) = (Gate::start(ON), Site::http("").await);
    let second = first.start_neighbour(ON);
    hits(&first, &site, 0, SMALL).await;
    hits(&second, &site, 1, LARGE).await;
    await_pages(&first, 2).await;
    assert!(hits(&first, &site, 1, LARGE).await);

    first.suspend();
    assert!(hits(&second, &site, 0, SMALL).await);
    assert!(!hits(&second, &site, 2, SMALL).await && hits(&second, &site, 2, SMALL).await);
    first.signal(Signal::SIGCONT);
    assert!(hits(&first, &site, 2, SMALL).await);
}

#[tokio::test]
#[ignore = "mounts a tmpfs in a namespace of its own, with unshare"]
async fn the_cache_leaves_room_on_a_full_disk_and_the_crawl_goes_on() {
    let site = Site::http("").await;
    let settings =
        "audit.path = 'disk/audit.jsonl'\npage_cache = { mode = 'on', dir = 'disk/pages' }";
    let mut gate = Gate::prepare(settings);
    let disk = gate.serve_with_small_disk("4m", 2 << 20);
    for n in 0..12 {
        let size = if n % 2 == 0 { LARGE } else { 200_000 };
        assert!(!hits(&gate, &site, n, size).await);
        // A small page that fits can be crowded out by a large one that is later given up, which
        // would leave room for the last page. So it gets a second try, and a lookup that waits for it.
        for _ in 0..2 * (n % 2) {
            hits(&gate, &site, n, size).await;
        }
    }
    assert!(hits(&gate, &site, 0, LARGE).await && !hits(&gate, &site, 11, 200_000).await);
    eventually("a warning", async || gate.stderr().find("the disk is nearly full")).await;

    fs::remove_file(disk.join("filler")).unwrap();
    assert!(!hits(&gate, &site, 20, LARGE).await && hits(&gate, &site, 20, LARGE).await);
}
