//! `/healthz` and `/readyz`.

use std::fs::File;

use nix::sys::signal::Signal;
use nix::sys::stat::Mode;
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::{Admin, LISTEN, ROBOTS, limit_file_size, lock_store, start};
use crate::support::{Gate, PATIENCE, Site, eventually, pause, raw_site, read_head};

const LOCKED: &str = "degraded\nthe store cannot be written: another process holds its write lock; \
                      end the program that keeps it locked";

async fn await_readiness(admin: &Admin, expected: (u16, &str)) {
    let reached = async || (admin.get("/readyz").await.outcome() == expected).then_some(());
    eventually(expected.1, reached).await;
    assert_eq!(admin.get("/healthz").await.outcome(), (200, "ok"));
    assert_eq!(admin.metric("crawlgate_ready").await, Some(f64::from(expected.0 == 200)));
}

#[tokio::test]
async fn a_draining_gate_is_not_ready_and_still_answers() {
    let (mut gate, admin) = start("site = [{ hosts = ['a.test'], exempt = 'ours' }]");
    assert_eq!(admin.get("/readyz").await.outcome(), (200, "ready"));
    let (accepted, mut held) = mpsc::unbounded_channel();
    let port = raw_site(move |stream| std::future::ready(accepted.send(stream))).await;
    let call = tokio::spawn(gate.get(&format!("http://a.test:{port}/")).into_future());
    let mut site = held.recv().await.unwrap();
    read_head(&mut site).await;

    gate.signal(Signal::SIGTERM);
    await_readiness(&admin, (503, "not ready\nthe gate is draining")).await;
    assert_eq!(admin.metric("crawlgate_draining").await, Some(1.0));
    assert_eq!(admin.metric("crawlgate_connections").await, Some(1.0));

    site.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").await.unwrap();
    assert_eq!(call.await.unwrap().status, 204);
    assert!(gate.exit().await.success());
}

#[tokio::test]
async fn a_gate_is_not_ready_while_its_audit_log_cannot_be_written() {
    let mut gate = Gate::prepare(&format!("{LISTEN}audit.path = 'pipe'"));
    let pipe = gate.path("pipe");
    nix::unistd::mkfifo(&pipe, Mode::S_IRWXU).unwrap();
    let open_reader = || File::options().read(true).write(true).open(&pipe).unwrap();
    let reader = open_reader();
    gate.serve();
    let (admin, site) = (Admin::of(&gate), Site::http("").await);

    drop(reader);
    let refused = async || (gate.get(&site.url("/")).await.status == 503).then_some(());
    eventually("a refusal", refused).await;
    await_readiness(&admin, (503, "not ready\nthe audit log cannot be written")).await;
    assert_eq!(admin.metric("crawlgate_audit_up").await, Some(0.0));

    let _reader = open_reader();
    await_readiness(&admin, (200, "ready")).await;
}

#[tokio::test]
async fn a_fleet_outage_is_degraded_or_not_ready_as_on_outage_says() {
    let hangs_up = raw_site(async |_| ()).await;
    let fleet = format!("fleet.url = 'redis://127.0.0.1:{hangs_up}'\n");
    let ((gate, admin), site) = (start(&fleet), Site::http("").await);
    await_readiness(&admin, (503, "not ready\nthe fleet's server is unavailable")).await;

    gate.reload(&format!("{LISTEN}{fleet}fleet.on_outage = 'local'\npacing.delay = '1ms'")).await;
    let degraded = "degraded\nthe fleet's server is unavailable; this gate paces alone";
    await_readiness(&admin, (200, degraded)).await;
    assert_eq!(gate.get(&site.url("/")).await.status, 200);
    assert_eq!(admin.metric("crawlgate_fleet_up").await, Some(0.0));
    assert_eq!(admin.metric("crawlgate_fleet_outage_decisions_total").await, Some(1.0));
    assert_eq!(admin.status().await["health"]["state"], "degraded");
}

#[tokio::test]
async fn stored_origins_are_served_while_another_process_locks_the_store() {
    let ((mut gate, _), site) = (start(""), Site::http(ROBOTS).await);
    let urls: Vec<_> = (0..20).map(|n| site.url_at(&format!("{n}.test"), "/private")).collect();
    for url in &urls {
        gate.get(url).await;
    }
    gate.stop().await;
    let lock = lock_store(&gate);
    gate.serve();
    let admin = Admin::of(&gate);
    await_readiness(&admin, (200, LOCKED)).await;

    // Each lookup is followed by a note of its new agent, for which the next must not wait.
    let lookups = async {
        for url in &urls {
            assert_eq!(gate.get(url).agent("HeronBot").await.outcome(), (403, "robots_disallowed"));
        }
    };
    timeout(PATIENCE, lookups).await.unwrap();
    assert_eq!(site.robots_fetches(), urls.len());
    assert_eq!(admin.get("/readyz").await.outcome(), (200, LOCKED));
    assert!(admin.status().await["health"]["troubles"][0].as_str().unwrap().contains("write lock"));

    drop(lock);
    await_readiness(&admin, (200, "ready")).await;
    let manifest = gate.command().args(["cache", "list", "--json"]).output().unwrap().stdout;
    let noted = String::from_utf8(manifest).unwrap().matches("HeronBot").count();
    assert_eq!(noted, urls.len(), "the notes were stuck, and not given up");
}

#[tokio::test]
async fn a_clear_is_followed_while_the_store_is_locked_and_a_new_file_is_obeyed() {
    let ((gate, admin), site) = (start(""), Site::http(ROBOTS).await);
    gate.get(&site.url("/")).await;
    let lock = lock_store(&gate);
    await_readiness(&admin, (200, LOCKED)).await;
    let clear = "DELETE FROM entries; INSERT INTO clears VALUES (1, NULL); COMMIT; BEGIN IMMEDIATE";
    lock.execute_batch(clear).unwrap();
    let forgotten = async || admin.metric("crawlgate_cache_entries").await.filter(|&n| n == 0.0);
    eventually("the clear", forgotten).await;

    // The second finds the file in memory.
    for _ in 0..2 {
        assert_eq!(gate.get(&site.url("/private")).await.outcome(), (403, "robots_disallowed"));
    }
    drop(lock);
    await_readiness(&admin, (200, "ready")).await;
    assert_eq!(gate.get(&site.url("/free")).await.status, 200);
    assert_eq!((site.robots_fetches(), site.paths()), (2, vec!["/".into(), "/free".into()]));
}

#[tokio::test]
async fn a_gate_is_degraded_while_its_store_cannot_grow_and_recovers_without_traffic() {
    let ((gate, admin), site) = (start("audit.path = '/dev/null'"), Site::http(ROBOTS).await);
    limit_file_size(&gate, 0);
    assert_eq!(gate.get(&site.url("/")).await.outcome(), (503, "audit_unavailable"));
    let failing = "degraded\nthe store cannot be written: disk I/O error; check the disk";
    await_readiness(&admin, (200, failing)).await;
    pause(1500).await;
    assert_eq!(admin.get("/readyz").await.outcome(), (200, failing));

    limit_file_size(&gate, nix::libc::RLIM_INFINITY);
    await_readiness(&admin, (200, "ready")).await;
}
