//! Three gates under load, on a Cluster and behind sentinels, while the servers change.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::SystemTime;

use tokio::sync::Mutex;
use tokio::task::JoinSet;

use super::{RULES, await_recovery};
use crate::admin::Admin;
use crate::support::*;

const DELAY_MILLIS: u64 = 2000;
/// The slots that redis-cli gives the three shards, less a margin.
const SHARDS: [std::ops::Range<u16>; 3] = [0..5400, 5500..10_900, 11_000..16_384];

/// Every gate asks for every paced host without a pause, and all three for one new origin after
/// another.
struct Crawl {
    gates: Arc<[Gate; 3]>,
    paced: Arc<Site>,
    hosts: Vec<String>,
    broad: Arc<Site>,
    /// Holds the new origins back.
    turn: Arc<Mutex<()>>,
    tasks: JoinSet<()>,
}

impl Crawl {
    async fn start(settings: &str, hosts: Vec<String>) -> Self {
        let robots = format!("User-agent: *\nCrawl-delay: {}\n", DELAY_MILLIS / 1000);
        let mut crawl = Self {
            gates: Arc::new([(); 3].map(|()| Gate::start(settings))),
            paced: Site::http(&robots).await.into(),
            hosts,
            broad: Site::http(RULES).await.into(),
            turn: Arc::default(),
            tasks: JoinSet::new(),
        };
        for (host, gate) in crawl.hosts.iter().flat_map(|host| (0..3).map(move |it| (host, it))) {
            let (gates, url) = (crawl.gates.clone(), crawl.paced.url_at(host, "/"));
            crawl.tasks.spawn(async move {
                loop {
                    let reply = gates[gate].get(&url).await;
                    let outcome = reply.outcome();
                    assert!(
                        matches!(outcome, (200, _) | (503, "fleet_unavailable")),
                        "{outcome:?}"
                    );
                    pause(100).await;
                }
            });
        }
        let (gates, site, turn) = (crawl.gates.clone(), crawl.broad.clone(), crawl.turn.clone());
        crawl.tasks.spawn(async move {
            for number in 0.. {
                pause(100).await;
                let (_turn, url) =
                    (turn.lock().await, site.url_at(&format!("new{number}.test"), "/"));
                together(gates.iter().map(|gate| gate.get(&url))).await;
            }
        });
        crawl.await_rounds(2).await;
        crawl
    }

    /// Waits until every paced host has had `count` more requests.
    async fn await_rounds(&self, count: usize) {
        let start = SystemTime::now();
        eventually("requests to every host", async || {
            let recent = by_host(self.paced.pages().into_iter().filter(|it| it.at > start));
            let has_had_them = |host| recent.get(host).is_some_and(|it: &Vec<_>| it.len() >= count);
            self.hosts.iter().all(has_had_them).then_some(())
        })
        .await;
    }

    /// Kills the server while the first gate fetches the robots.txt of `host`. The others must
    /// get that file from the fleet.
    async fn kill_during_a_fetch(&self, server: Server, host: &str) {
        let slow = Site::http("").await;
        slow.set("/robots.txt", reply(200, RULES).after(1000));
        let url = slow.url_at(host, "/private");
        let fetching = tokio::spawn(self.gates[0].get(&url).into_future());
        let turn = self.turn.lock().await;
        slow.await_request("/robots.txt").await;
        drop((server, turn));
        assert_eq!(fetching.await.unwrap().status, 403);
        self.await_rounds(3).await;
        for gate in &self.gates[1..] {
            eventually("a verdict", async || (gate.get(&url).await.status == 403).then_some(()))
                .await;
        }
        assert_eq!(slow.robots_fetches(), 1);
    }

    async fn assert_one_fetch_and_one_pace(mut self) {
        self.tasks.abort_all();
        while let Some(ended) = self.tasks.join_next().await {
            assert!(ended.unwrap_err().is_cancelled());
        }
        for requests in by_host(self.paced.pages()).values() {
            assert_spaced(requests, DELAY_MILLIS);
        }
        let seen = self.paced.seen().into_iter().chain(self.broad.seen());
        let fetches = by_host(seen.filter(|it| it.target == "/robots.txt"));
        assert!(fetches.len() > self.hosts.len());
        for (host, fetches) in fetches {
            assert_eq!(fetches.len(), 1, "{host}");
        }
    }
}

fn by_host(requests: impl IntoIterator<Item = Seen>) -> HashMap<String, Vec<Seen>> {
    let mut hosts: HashMap<_, Vec<_>> = HashMap::new();
    for request in requests {
        let host = request.header("host").split(':').next().unwrap().to_owned();
        hosts.entry(host).or_default().push(request);
    }
    hosts
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs redis-server"]
async fn a_cluster_keeps_one_fetch_and_one_pace_through_a_resharding_and_a_killed_primary() {
    let mut cluster = Cluster::of_three_shards(1).await;
    let hosts = [0..300, 1000..5400, 5500..10_900, 11_000..16_384];
    let hosts = hosts.into_iter().flat_map(|slots| hosts_in(slots).take(2)).collect();
    // Any node will do, a replica too.
    let settings = format!("fleet.url = '{}'\nfleet.timeout = '5s'", cluster.nodes[4].url());
    let crawl = Crawl::start(&settings, hosts).await;

    cluster.reshard(0, 1, 300).await;
    let moved = format!("crawlgate:v1:{{{}}}:pace", crawl.hosts[0]);
    assert!(cluster.nodes[1].query::<bool>(&["EXISTS", &moved]));
    crawl.await_rounds(2).await;

    let unknown = hosts_in(5500..10_900).nth(5).unwrap();
    crawl.kill_during_a_fetch(cluster.nodes.remove(1), &unknown).await;
    crawl.assert_one_fetch_and_one_pace().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs redis-server"]
async fn sentinels_keep_one_fetch_and_one_pace_through_a_killed_primary() {
    let mut group = Sentinels::start().await;
    let crawl = Crawl::start(&group.settings(), hosts_in(0..16_384).take(6).collect()).await;
    crawl.kill_during_a_fetch(group.servers.remove(0), "slow.test").await;
    crawl.assert_one_fetch_and_one_pace().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs redis-server"]
async fn gates_leave_a_primary_that_the_sentinels_replace_while_it_runs() {
    let group = Sentinels::start().await;
    let crawl = Crawl::start(&group.settings(), hosts_in(0..16_384).take(6).collect()).await;
    // While there are two primaries, each can grant a lease.
    let turn = crawl.turn.clone().lock_owned().await;
    let fail_over =
        async || group.sentinels[0].try_query::<()>(&["SENTINEL", "FAILOVER", "main"]).ok();
    eventually("a replica that is fit", fail_over).await;
    for gate in &*crawl.gates {
        eventually("the move", async || gate.stderr().contains("now uses").then_some(())).await;
    }
    drop(turn);
    crawl.await_rounds(3).await;
    crawl.assert_one_fetch_and_one_pace().await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_shard_that_is_down_refuses_only_its_own_hosts_and_overrides_still_spread() {
    let mut cluster = Cluster::of_three_shards(0).await;
    let urls: Vec<_> = cluster.nodes.iter().map(Server::url).collect();
    let settings =
        format!("fleet.url = {urls:?}\nfleet.timeout = '5s'\nadmin.listen = '127.0.0.1:0'");
    let ([first, second], site) = ([(); 2].map(|()| Gate::start(&settings)), Site::http("").await);
    let hosts = SHARDS.map(|slots| hosts_in(slots).next().unwrap());
    let urls = hosts.each_ref().map(|host| site.url_at(host, "/"));

    // A single server keeps the overrides in this slot.
    let has_tag = |it: &Server| it.try_query::<()>(&["EXISTS", "{fleet}"]).is_ok();
    let down = cluster.nodes.iter().position(has_tag).unwrap();
    let up = (down + 1) % 3;
    drop(cluster.nodes.remove(down));
    let admin = Admin::of(&first);
    eventually("the outage", async || {
        let health = &admin.status().await["health"];
        (health["troubles"][0] == "the fleet is without 1 of its 3 shards").then_some(())
    })
    .await;
    assert_eq!(first.status()["health"]["state"], "degraded");
    let newcomer = Gate::start(&settings);
    for gate in [&first, &newcomer] {
        assert_eq!(gate.get(&urls[down]).await.outcome(), (503, "fleet_unavailable"));
        assert_eq!(gate.get(&urls[up]).await.status, 200);
    }

    first.site(&format!("block {}", hosts[up]));
    second.await_records("override", 1).await;
    let (code, _, said) = first.cli(&["cache", "clear"]);
    assert!(code == 2 && said.contains("unavailable"), "{said}");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn cache_clear_reaches_every_shard() {
    let cluster = Cluster::of_three_shards(0).await;
    let [first, second] = cluster.nodes[0].gates("fleet.timeout = '30s'");
    let site = Site::http("# open").await;
    let urls = SHARDS.map(|slots| site.url_at(&hosts_in(slots).next().unwrap(), "/private"));
    for url in &urls {
        await_recovery(&second, url).await;
    }
    site.set("/robots.txt", reply(200, RULES));
    first.stdout(&["cache", "clear"]);
    for (node, url) in cluster.nodes.iter().zip(&urls) {
        assert_eq!(node.query::<Vec<String>>(&["KEYS", "*:entry:*"]), [""; 0]);
        eventually("the new rules", async || (second.get(url).await.status == 403).then_some(()))
            .await;
    }
}
