//! Overrides in a fleet.

use super::BLOCKED;
use crate::support::{Gate, Server, Site, eventually, reply};

async fn await_status(gate: &Gate, url: &str, status: u16) {
    let has_it = async || (gate.get(url).await.status == status).then_some(());
    eventually(&format!("{status} for {url}"), has_it).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_block_reaches_every_gate_and_outlasts_a_server_that_comes_back_empty() {
    let (server, site) = (Server::start().await, Site::http("").await);
    let [mut first, second] = server.gates("");
    first.kill();
    assert!(first.site("block a.test").contains("The fleet has it too"));
    assert_eq!(second.await_records("override", 1).await[0]["domain"], "a.test");

    let port = server.port;
    drop(server);
    let server = Server::start_at(port, &[]).await;
    let is_restored = async || (server.query::<Vec<String>>(&["KEYS", "*:overrides"])).pop();
    eventually("the overrides", is_restored).await;
    let [newcomer] = server.gates("");
    assert_eq!(newcomer.get(&site.url("/")).await.outcome(), BLOCKED);
    assert_eq!(site.seen().len(), 0);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_lift_outlasts_a_gate_that_was_away() {
    let (server, site) = (Server::start().await, Site::http("").await);
    let [staying, mut away] = server.gates("");
    away.site("block a.test");
    away.kill();
    staying.site("lift a.test");
    server.query::<()>(&["FLUSHALL"]);

    away.serve();
    for gate in [&away, &staying] {
        await_status(gate, &site.url("/"), 200).await;
        assert_eq!(gate.stdout(&["site", "list"]), "");
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_block_during_an_outage_says_so_and_is_passed_on_afterwards() {
    let server = Server::start().await;
    let ([first, second], port) = (server.gates(""), server.port);
    drop(server);
    let (code, _, said) = first.cli(&["site", "block", "a.test", "--reason", "asked"]);
    assert!(code == 2 && said.contains("the fleet does not have it yet"), "{said}");
    assert_eq!(first.records("override").len(), 1);

    let _server = Server::start_at(port, &[]).await;
    second.await_records("override", 1).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn resume_ends_the_back_off_and_the_pause_at_every_gate() {
    let (server, site) = (Server::start().await, Site::http("").await);
    site.set("/busy", reply(429, "").header("retry-after", "3600"));
    site.set("/closed", reply(403, ""));
    let gates: [_; 2] = server.gates("pacing.max_refusals = 1");
    for (path, status) in [("/busy", 429), ("/closed", 503)] {
        gates[0].get(&site.url(path)).await;
        await_status(&gates[1], &site.url("/"), status).await;
        gates[1].site("resume a.test");
        for gate in &gates {
            await_status(gate, &site.url("/"), 200).await;
        }
    }
}
