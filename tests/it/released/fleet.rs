//! A fleet in the middle of an upgrade.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::{command, releases};
use crate::support::{Gate, Server, Site, assert_paced, assert_spaced, reply, together};

/// A gate of each release beside one of this build, on a server of their own.
async fn mixed_fleets(settings: &str) -> Vec<(Server, [Gate; 2])> {
    let built = std::env::var_os("CRAWLGATE_TEST_RELEASES").map_or_else(
        || Path::new(env!("CARGO_MANIFEST_DIR")).join("target/released"),
        PathBuf::from,
    );
    let mut fleets = Vec::new();
    for release in releases() {
        let (server, binary) = (Server::start().await, built.join(release.file_name().unwrap()));
        assert!(binary.exists(), "run tests/released/build.sh first");
        let settings =
            format!("fleet = {{ url = '{}', timeout = '30s' }}\n{settings}", server.url());
        let mut old = Gate::prepare(&settings);
        old.serve_with(command(&binary, &old).arg("serve"));
        fleets.push((server, [old, Gate::start(&settings)]));
    }
    fleets
}

#[tokio::test]
#[ignore = "needs redis-server, and the gates that tests/released/build.sh builds"]
async fn an_old_and_a_new_gate_keep_one_fetch_and_one_pace() {
    for (_server, gates) in mixed_fleets("pacing.delay = '300ms'").await {
        for (host, robots, millis) in
            [("a.test", "User-agent: *\nCrawl-delay: 0.6\n", 600), ("b.test", "#", 300)]
        {
            let site = Site::http("").await;
            site.set("/robots.txt", reply(200, robots).after(300));
            let start = SystemTime::now();
            let calls = gates.iter().cycle().take(8).map(|gate| gate.get(&site.url_at(host, "/")));
            assert!(together(calls).await.iter().all(|reply| reply.status == 200));
            assert_eq!(site.robots_fetches(), 1);
            assert_paced(start, &site.pages(), millis);
        }
    }
}

#[tokio::test]
#[ignore = "needs redis-server, and the gates that tests/released/build.sh builds"]
async fn an_old_and_a_new_gate_share_a_burst_and_double_one_backoff() {
    let settings = "pacing.burst = 3\nsite = [{ hosts = 'b.test', delay = '1h' }]";
    for (_server, gates) in mixed_fleets(settings).await {
        let (bursty, busy) = (Site::http("").await, Site::http("").await);
        for (gate, status) in gates.iter().cycle().zip([200, 200, 200, 429, 429]) {
            assert_eq!(gate.get(&bursty.url_at("b.test", "/")).await.status, status);
        }
        busy.set("/", reply(429, ""));
        for gate in gates.iter().cycle().take(4) {
            assert_eq!(gate.get(&busy.url("/")).await.outcome(), (429, ""));
        }
        for (pair, millis) in busy.pages().windows(2).zip([1000, 2000, 4000]) {
            assert_spaced(pair, millis);
        }
    }
}
