//! Names, resolved through name servers of the test's own. What one request can show is in
//! `awkward/names.rs`.

pub mod namespace;

use std::net::UdpSocket;

use hickory_proto::rr::RecordType;
use tokio::task::JoinSet;

use self::namespace::Reply::{Addresses, After, NoSuchName, Silence};
use self::namespace::{NameServer, Reply, in_namespace, name_server, write_etc};
use crate::support::{Gate, Site, SiteBuilder, eventually, reply, together};

const RULES: &str = "User-agent: *\nDisallow: /private\n";
const REAL_DNS: &str = "upstream = { hosts = {} }";
const HERE: Reply = Addresses("127.0.0.1");
const SERVER: &str = "nameserver 127.0.0.53\noptions timeout:30";

/// Only names under the search domain `corp.test` exist, and all of them do.
async fn wildcard_search_domain() -> NameServer {
    write_etc("resolv.conf", &format!("{SERVER}\nsearch corp.test"));
    let zone = |name: &str, _| if name.ends_with(".corp.test") { HERE } else { NoSuchName };
    name_server("127.0.0.53", zone).await
}

async fn assert_no_such_name(gate: &Gate, url: &str) {
    let reply = gate.get(url).await;
    assert_eq!(reply.outcome(), (502, "upstream_failed"), "{url}");
    assert!(reply.text().contains("no such name"), "{}", reply.text());
}

#[test]
#[ignore = "needs root, unshare and ip"]
fn a_name_with_a_trailing_dot_never_reaches_a_server_found_by_search() {
    in_namespace(async || {
        wildcard_search_domain().await;
        for site in [Site::http(RULES).await, Site::https(RULES).await] {
            let gate = Gate::start(REAL_DNS);
            assert_no_such_name(&gate, &site.url_at("a.test.", "/before")).await;
            assert_eq!(site.seen().len(), 0);
            // This leaves rules in the cache and a connection in the pool.
            assert_eq!(gate.get(&site.url("/open")).await.status, 200);
            assert_no_such_name(&gate, &site.url_at("a.test.", "/after")).await;
            assert_eq!(site.paths(), ["/open"]);
        }

        let site = Site::https(RULES).await;
        let gate =
            Gate::start(&format!("{REAL_DNS}\nsite = [{{ hosts = 'a.test', tunnel = 'x' }}]"));
        for (name, status) in [("a.test", "200"), ("a.test.", "502")] {
            let (answer, _) = gate.get(&site.url_at(name, "/")).connect().await;
            assert_eq!(answer.split(' ').nth(1), Some(status));
        }
    });
}

#[test]
#[ignore = "needs root, unshare and ip"]
fn both_spellings_share_one_robots_txt() {
    in_namespace(async || {
        write_etc("resolv.conf", SERVER);
        name_server("127.0.0.53", |_, _| HERE).await;
        let (gate, site) = (Gate::start(REAL_DNS), Site::http(RULES).await);
        for name in ["a.test.", "a.test"] {
            assert_eq!(gate.get(&site.url_at(name, "/open")).await.status, 200);
            assert_eq!(gate.get(&site.url_at(name, "/private")).await.status, 403);
        }
        assert_eq!(site.robots_fetches(), 1);
    });
}

#[test]
#[ignore = "needs root, unshare and ip"]
fn search_domains_can_be_turned_off_for_sites_but_not_for_the_parent() {
    in_namespace(async || {
        let (server, site) = (wildcard_search_domain().await, Site::http(RULES).await);
        let gate = Gate::start(REAL_DNS);
        assert_eq!(gate.get(&site.url("/open")).await.status, 200);
        gate.reload("upstream = { hosts = {}, search_domains = false }").await;
        assert_no_such_name(&gate, &site.url("/open")).await;
        assert_no_such_name(&gate, &site.url_at("web", "/open")).await;
        assert!(!server.asked().contains(&"web.corp.test".into()));

        let parent = Gate::start("");
        for (name, status) in [("proxy", 200), ("proxy.", 503)] {
            let parent = format!("http://{name}:{}", parent.address.port());
            let settings = format!("upstream = {{ search_domains = false, parent = '{parent}' }}");
            assert_eq!(Gate::start(&settings).get(&site.url("/open")).await.status, status);
        }
    });
}

#[test]
#[ignore = "needs root, unshare and ip"]
fn one_name_is_asked_once_whatever_ndots_says() {
    in_namespace(async || {
        write_etc(
            "resolv.conf",
            &format!("{SERVER} ndots:5\nsearch ns.svc.test svc.test k8s.test"),
        );
        let zone = |name: &str, _| if name == "a.test" { After(200, &HERE) } else { NoSuchName };
        let (server, site) = (name_server("127.0.0.53", zone).await, Site::http(RULES).await);
        let gate = Gate::start(REAL_DNS);
        let replies = together((0..20).map(|_| gate.get(&site.url("/open")))).await;
        assert!(replies.iter().all(|reply| reply.status == 200));
        assert_eq!(server.asked(), ["a.test"]);
    });
}

#[test]
#[ignore = "needs root, unshare and ip"]
fn changed_files_take_effect_without_a_reload_and_despite_the_pool() {
    in_namespace(async || {
        write_etc("resolv.conf", SERVER);
        name_server("127.0.0.53", |_, _| HERE).await;
        name_server("127.0.0.54", |_, _| Addresses("127.0.0.2")).await;
        let (gate, site) = (Gate::start(REAL_DNS), Site::http(RULES).await);
        let becomes = async |status| {
            let has_status = async || gate.get(&site.url("/open")).await.status == status;
            eventually("the change", async || has_status().await.then_some(())).await;
        };
        becomes(200).await;
        write_etc("resolv.conf", "nameserver 127.0.0.54");
        becomes(502).await;
        write_etc("hosts", "127.0.0.1 a.test");
        becomes(200).await;
        std::fs::remove_file("/etc/hosts").unwrap();
        becomes(502).await;
    });
}

#[test]
#[ignore = "needs root, unshare and ip"]
fn a_request_that_cached_rules_refuse_makes_no_query() {
    in_namespace(async || {
        write_etc("resolv.conf", SERVER);
        write_etc("hosts", "127.0.0.1 a.test");
        let server = name_server("127.0.0.53", |_, _| Silence).await;
        let (mut gate, site) = (Gate::start(REAL_DNS), Site::http(RULES).await);
        assert_eq!(gate.get(&site.url("/open")).await.status, 200);
        write_etc("hosts", "");
        gate.reload(REAL_DNS).await;
        assert_eq!(gate.get(&site.url("/private")).await.status, 403);

        // After a restart the rules are only in the store.
        gate.stop().await;
        gate.serve();
        assert_eq!(gate.get(&site.url("/private")).await.status, 403);
        assert_eq!(server.asked(), [""; 0]);
    });
}

#[test]
#[ignore = "needs root, unshare and ip"]
fn the_guard_judges_the_addresses_of_a_late_family_too() {
    in_namespace(async || {
        write_etc("resolv.conf", SERVER);
        let zone = |name: &str, family| match (name, family) {
            ("a.test", RecordType::A) => Addresses("127.0.0.2"),
            (_, RecordType::A) => Addresses("10.0.0.1"),
            _ => After(300, &Addresses("::1")),
        };
        name_server("127.0.0.53", zone).await;
        let site = SiteBuilder { ip: Some("::1"), ..SiteBuilder::default() }.start(RULES).await;

        let gate = Gate::start(REAL_DNS);
        assert_eq!(gate.get(&site.url("/")).await.status, 503);
        assert_eq!(gate.get(&site.url_at("b.test", "/")).await.status, 403);
        assert_eq!(site.seen().len(), 0);

        let gate = Gate::start("upstream = { hosts = {}, allow = ['127.0.0.0/8', '::1'] }");
        assert_eq!(gate.get(&site.url("/")).await.status, 200);
        assert_eq!(gate.get(&site.url_at("b.test", "/")).await.status, 200);
    });
}

#[test]
#[ignore = "needs root, unshare and ip"]
fn neither_dead_names_nor_a_lack_of_ports_is_held_against_a_site() {
    in_namespace(async || {
        write_etc("resolv.conf", SERVER);
        let zone = |name: &str, _| if name.starts_with("dead") { Silence } else { HERE };
        let server = name_server("127.0.0.53", zone).await;
        let site = Site::http(RULES).await;
        let gate = Gate::start("upstream = { hosts = {}, connect_timeout = '10m' }");
        // This setting belongs to the test's own network namespace.
        std::fs::write("/proc/sys/net/ipv4/ip_local_port_range", "40000 40199").unwrap();

        let all_ports: Vec<_> = std::iter::from_fn(|| UdpSocket::bind("0.0.0.0:0").ok()).collect();
        assert_eq!(gate.get(&site.url("/open")).await.outcome(), (503, "overloaded"));
        drop(all_ports);
        assert_eq!(gate.get(&site.url("/open")).await.status, 200);

        let get_dead = |n| gate.get(&site.url_at(&format!("dead{n}.test"), "/")).into_future();
        let _dead: JoinSet<_> = (0..110).map(get_dead).collect();
        eventually("the queries", async || (server.asked().len() > 110).then_some(())).await;
        assert_eq!(gate.get(&site.url_at("b.test", "/open")).await.status, 200);
        assert!(server.client_ports() < 100);
    });
}

#[test]
#[ignore = "needs root, unshare and ip"]
fn a_dead_name_is_not_asked_again_by_a_fetch_that_waited_for_its_permit() {
    in_namespace(async || {
        write_etc("resolv.conf", "nameserver 127.0.0.53\noptions timeout:1 attempts:1");
        write_etc("hosts", "127.0.0.1 a.test");
        let server = name_server("127.0.0.53", |_, _| Silence).await;
        let slow = Site::http("").await;
        // The only permit is held until the lookup has failed, and its failure has expired.
        slow.set("/robots.txt", reply(200, RULES).after(7000));
        let gate = Gate::start(&format!("{REAL_DNS}\nlimits.robots_fetches = 1"));
        let _holder = tokio::spawn(gate.get(&slow.url("/")).into_future());
        slow.await_request("/robots.txt").await;
        let dead = gate.get(&slow.url_at("dead.test", "/")).await;
        assert_eq!(dead.outcome(), (503, "robots_unreachable"));
        assert_eq!(server.asked(), ["dead.test"]);
    });
}
