//! Origins whose robots.txt redirects to another origin's.

use jiff::Timestamp;
use serde_json::Value;

use super::RULES;
use super::retries::failing;
use crate::support::{Answer, Call, Gate, Server, Site, pause, reply, together};

const TARGET: &str = "www.a.test";

fn redirect(site: &Site, host: &str) -> Answer {
    reply(301, "").header("location", &site.url_at(host, "/robots.txt"))
}

/// A site that is an alias of `target` under every name.
async fn aliases_of(target: &Site) -> Site {
    let aliases = Site::http("").await;
    aliases.set("/robots.txt", redirect(target, TARGET));
    aliases
}

fn get(gate: &Gate, aliases: &Site, number: usize) -> Call {
    gate.get(&aliases.url_at(&format!("alias{number}.test"), "/x"))
}

async fn statuses(calls: impl IntoIterator<Item = Call>) -> Vec<u16> {
    together(calls).await.iter().map(|reply| reply.status).collect()
}

/// Thirty aliases, a further redirect away, are asked for at once with the target, and one afterwards.
async fn assert_one_fetch(gates: &[Gate]) {
    let target = Site::http("").await;
    target.set("/robots.txt", reply(200, RULES).after(300));
    let between = aliases_of(&target).await;
    let aliases = aliases_of(&between).await;
    let calls = gates.iter().cycle().zip(0..30).map(|(gate, number)| get(gate, &aliases, number));
    let own = gates[0].get(&target.url_at(TARGET, "/x"));
    assert_eq!(statuses(calls.chain([own])).await, [403; 31]);
    assert_eq!(get(&gates[0], &aliases, 30).await.status, 403);
    assert_eq!([&aliases, &between, &target].map(Site::robots_fetches), [31, 1, 1]);
    gates[0].stdout(&["audit", "verify", "--replay"]);
}

#[tokio::test]
async fn aliases_share_one_fetch_with_their_target_across_a_state_directory() {
    let first = Gate::start("");
    let second = first.start_neighbour("");
    assert_one_fetch(&[first, second]).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn aliases_share_one_fetch_with_their_target_across_a_fleet() {
    let server = Server::start().await;
    assert_one_fetch(&server.gates::<2>("")).await;
}

#[tokio::test]
async fn aliases_share_the_targets_tries_and_its_outcome() {
    for (failures, failure, fetches, status) in [
        (1, reply(502, ""), 2, 403),
        (9, reply(502, ""), 2, 503),
        (9, reply(404, ""), 1, 200),
        (9, reply(403, ""), 1, 200),
        (9, reply(200, "<html>Welcome</html>"), 1, 200),
    ] {
        let (target, gate) = (failing(failures, failure).await, Gate::start("pacing.retries = 1"));
        let aliases = aliases_of(&target).await;
        assert_eq!(statuses((0..5).map(|it| get(&gate, &aliases, it))).await, [status; 5]);
        assert_eq!((aliases.robots_fetches(), target.robots_fetches()), (5, fetches));
    }
}

#[tokio::test]
async fn an_alias_expires_with_its_target() {
    let (target, gate) = (Site::http(RULES).await, Gate::start("robots.ttl = '1h'"));
    gate.get(&target.url_at(TARGET, "/x")).await;
    pause(1000).await;
    get(&gate, &aliases_of(&target).await, 0).await;

    let manifest = gate.stdout(&["cache", "list", "--json"]);
    let alias: Value = manifest.lines().find(|it| it.contains("alias0")).unwrap().parse().unwrap();
    let time = |field: &str| alias[field].as_str().unwrap().parse::<Timestamp>().unwrap();
    assert!(time("expires").duration_since(time("fetched")).as_secs() <= 3599, "{alias}");
}

#[tokio::test]
async fn an_alias_gets_its_targets_stale_rules() {
    let target = Site::http(RULES).await;
    let gate = Gate::start("robots.ttl = '20ms'\npacing.retries = 0");
    gate.get(&target.url_at(TARGET, "/x")).await;
    target.set("/robots.txt", reply(500, ""));
    pause(30).await;
    assert_eq!(get(&gate, &aliases_of(&target).await, 0).await.status, 403);
    assert_eq!(gate.decided("cache"), ["fetched", "stale"]);
}

#[tokio::test]
async fn clearing_an_alias_fetches_its_target_anew() {
    let (target, gate) = (Site::http("").await, Gate::start(""));
    let aliases = aliases_of(&target).await;
    assert_eq!(get(&gate, &aliases, 0).await.status, 200);
    target.set("/robots.txt", reply(200, RULES));
    gate.stdout(&["cache", "clear", "alias0.test"]);
    assert_eq!(get(&gate, &aliases, 0).await.status, 403);
}

#[tokio::test]
async fn origins_that_redirect_to_each_other_have_no_file_at_one_gate_or_at_two() {
    let gate = Gate::start("robots.fetch_timeout = '3s'");
    let neighbour = gate.start_neighbour("robots.fetch_timeout = '3s'");
    for other in [&gate, &neighbour] {
        let (one, two) = (Site::http("").await, Site::http("").await);
        one.set("/robots.txt", redirect(&two, "b.test").after(100));
        two.set("/robots.txt", redirect(&one, "a.test").after(100));
        let calls = [gate.get(&one.url("/x")), other.get(&two.url_at("b.test", "/x"))];
        assert_eq!(statuses(calls).await, [200; 2]);
    }
    assert_eq!(gate.decided("reason"), ["robots_missing"; 3]);
}

#[tokio::test]
async fn the_targets_redirects_count_towards_the_five() {
    let (site, gate) = (Site::http("").await, Gate::start(""));
    let port = site.port;
    site.on("/robots.txt", move |seen| match seen.header("host")[1..2].parse::<u8>().unwrap() {
        0 => reply(200, RULES),
        hops => reply(301, "")
            .header("location", &format!("http://h{}.test:{port}/robots.txt", hops - 1)),
    });
    for (host, status) in [("h6.test", 200), ("h5.test", 403)] {
        assert_eq!(gate.get(&site.url_at(host, "/x")).await.status, status);
    }
}

#[tokio::test]
async fn a_target_is_not_shared_with_a_fetch_that_it_would_answer_differently() {
    let (target, gate) = (Site::http("").await, Gate::start(""));
    target.on("/robots.txt", |seen| match seen.header("cookie") {
        "" => reply(401, ""),
        _ => reply(200, RULES),
    });
    let own = || gate.get(&target.url_at(TARGET, "/x"));
    assert_eq!(own().await.status, 200);

    let same_host = Site::http("").await;
    same_host.set("/robots.txt", redirect(&target, TARGET).header("set-cookie", "a=1"));
    assert_eq!(gate.get(&same_host.url_at(TARGET, "/x")).await.status, 403);

    assert_eq!(own().header("cookie", "session=1").await.status, 403);
    let aliases = aliases_of(&target).await;
    assert_eq!(gate.get(&aliases.url_at("b.test", "/robots.txt")).await.status, 401);
}

#[tokio::test]
async fn a_blocked_targets_entry_is_not_used() {
    let (target, gate) = (Site::http(RULES).await, Gate::start(""));
    assert_eq!(gate.get(&target.url_at(TARGET, "/x")).await.status, 403);
    gate.reload(&format!("site = [{{ hosts = ['{TARGET}'], block = true }}]")).await;
    let aliases = aliases_of(&target).await;
    assert_eq!(get(&gate, &aliases, 0).await.outcome(), (503, "robots_unreachable"));
}
