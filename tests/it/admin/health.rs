//! `/healthz` and `/readyz`.

use std::fs::File;

use nix::sys::signal::Signal;
use nix::sys::stat::Mode;
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;

use super::{Admin, LISTEN, start};
use crate::support::{Gate, Site, eventually, raw_site, read_head};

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
