use std::fs;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};

use hickory_proto::op::ResponseCode;
use hickory_proto::rr::RecordType::{self, A, AAAA};
use tempfile::TempDir;
use tokio::task::JoinSet;

use super::exchange::MAX_SOCKETS;
use super::test_server::Reply::{self, *};
use super::test_server::{NameServer, TTL};
use super::*;
use crate::upstream::addresses::Addresses as SiteAddresses;
use crate::upstream::error::ErrorKind;

const ONE: Reply = Addresses("192.0.2.1");
const TWO: Reply = Addresses("192.0.2.2");
const NO_SUCH_NAME: &str = "no such name";
const SILENT: &str = "the name server did not answer";

/// A resolver with files of its own, and a loopback network for its name servers.
struct Machine {
    resolver: Arc<Resolver>,
    network: u8,
    _etc: TempDir,
}

impl Machine {
    /// The name servers are numbered from 1. Unless `settings` say so, none of them times out.
    fn new(servers: u8, settings: &str) -> Self {
        static NETWORKS: AtomicU8 = AtomicU8::new(0);
        let etc = TempDir::new().unwrap();
        let files = SystemFiles {
            resolv_conf: etc.path().join("resolv.conf"),
            hosts: etc.path().join("hosts"),
            // Below the ports that the kernel hands out.
            port: 10_000 + (std::process::id() % 20_000) as u16,
        };
        let resolver = Arc::new(Resolver::reading(files));
        let machine = Self { resolver, network: NETWORKS.fetch_add(1, Relaxed), _etc: etc };
        machine.configure(1..=servers, settings);
        machine.resolver.refresh();
        machine
    }

    fn configure(&self, servers: impl IntoIterator<Item = u8>, settings: &str) {
        let line = |number| format!("nameserver {}\n", self.address(number).ip());
        let servers: String = servers.into_iter().map(line).collect();
        let text = format!("{servers}search .\noptions timeout:30\n{settings}\n");
        fs::write(&self.resolver.files.resolv_conf, text).unwrap();
    }

    fn address(&self, number: u8) -> SocketAddr {
        ([127, 53, self.network, number], self.resolver.files.port).into()
    }

    async fn serve(
        &self,
        number: u8,
        zone: impl Fn(&str, RecordType) -> Reply + Send + Sync + 'static,
    ) -> NameServer {
        NameServer::start(self.address(number), zone).await
    }

    async fn find(&self, name: &str) -> Result<Found, UpstreamError> {
        self.resolver.lookup(&question(name), Duration::from_secs(600)).await.0
    }

    /// Starts lookups of `count` names under `.dead`, and waits until `server` has been asked for all.
    async fn find_dead(
        self: &Arc<Self>,
        count: usize,
        server: &NameServer,
    ) -> JoinSet<Result<Found, UpstreamError>> {
        let find = |machine: Arc<Self>, n| async move { machine.find(&format!("{n}.dead")).await };
        let lookups = (0..count).map(|n| find(self.clone(), n)).collect();
        while server.asked().len() < count {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        lookups
    }

    /// The addresses of both families, or the cause.
    async fn resolve(&self, name: &str) -> String {
        match self.find(name).await {
            Ok(Found { late: Some(late), .. }) => listed(&late.all().await.unwrap()),
            Ok(found) => listed(&found.addresses),
            Err(error) => error.cause.split_once(": ").unwrap().1.into(),
        }
    }
}

fn question(name: &str) -> Question {
    let search = if name.ends_with('.') { Search::AsWritten } else { Search::Domains };
    Question { name: name.trim_end_matches('.').into(), search }
}

fn listed(addresses: &[IpAddr]) -> String {
    addresses.iter().map(IpAddr::to_string).collect::<Vec<_>>().join(" ")
}

#[tokio::test]
async fn the_hosts_file_comes_first_with_its_aliases_in_any_case() {
    let machine = Machine::new(1, "");
    let server = machine.serve(1, |_, _| NoSuchName).await;
    let hosts = b"# caf\xe9\nnonsense a.test\n192.0.2.9\tA.Test  my_alias -odd.test # b.test\r\n\
        2001:db8::1 a.test.\n192.0.2.3 a.test a.test";
    fs::write(&machine.resolver.files.hosts, hosts).unwrap();
    assert_eq!(machine.resolve("a.test").await, "192.0.2.9 2001:db8::1 192.0.2.3");
    for name in ["my_alias", "my_alias.", "-odd.test"] {
        assert_eq!(machine.resolve(name).await, "192.0.2.9");
    }
    assert_eq!(machine.resolve("app.localhost").await, "127.0.0.1 ::1");
    for name in ["b.test", "a.invalid", "a.onion"] {
        assert_eq!(machine.resolve(name).await, NO_SUCH_NAME);
    }
    assert_eq!(server.asked(), ["b.test"]);
}

#[tokio::test]
async fn labels_may_have_underscores_and_hyphens_anywhere() {
    let machine = Machine::new(1, "search my_corp.test");
    let server = machine.serve(1, |_, _| ONE).await;
    for name in ["my_blog.test", "_a_.test", "-a.test", "a-.test", "xn--0.test", "web"] {
        assert_eq!(machine.resolve(name).await, "192.0.2.1", "{name}");
    }
    assert_eq!(server.asked().last().unwrap(), "web.my_corp.test");
}

#[tokio::test]
async fn the_first_server_is_believed_though_the_second_is_faster() {
    let machine = Machine::new(2, "");
    machine.serve(1, |name, _| if name == "a.test" { After(400, &ONE) } else { NoSuchName }).await;
    let second = machine.serve(2, |_, _| TWO).await;
    assert_eq!(machine.resolve("a.test").await, "192.0.2.1");
    assert_eq!(machine.resolve("b.test").await, NO_SUCH_NAME);
    assert_eq!(second.asked(), [""; 0]);
}

#[tokio::test]
async fn the_next_server_is_asked_after_a_failure() {
    for code in [ResponseCode::Refused, ResponseCode::ServFail, ResponseCode::NotImp] {
        // The second one's port is closed.
        let machine = Machine::new(3, "");
        machine.serve(1, move |_, _| Code(code)).await;
        machine.serve(3, |_, _| TWO).await;
        assert_eq!(machine.resolve("a.test").await, "192.0.2.2");
    }
}

#[tokio::test]
async fn a_refusal_is_told_apart_from_silence() {
    let machine = Machine::new(1, "options attempts:3");
    let error = machine.find("a.test").await.err().unwrap();
    assert_eq!(error.kind, ErrorKind::Dns);
    assert!(error.cause.contains("Connection refused"), "{error}");

    let server = machine.serve(1, |_, _| Code(ResponseCode::Refused)).await;
    assert!(machine.resolve("b.test").await.ends_with("answered \"Query Refused\""));
    assert!(server.asked().len() > 1);
}

#[tokio::test]
async fn a_silent_server_is_passed_over_and_still_asked_first() {
    let machine = Machine::new(2, "options timeout:1 attempts:5");
    let first = machine.serve(1, |_, _| Silence).await;
    machine.serve(2, |_, _| TWO).await;
    for name in ["a.test", "b.test"] {
        assert_eq!(machine.resolve(name).await, "192.0.2.2");
        assert!(first.asked().contains(&name.into()));
    }
}

#[tokio::test]
async fn a_lost_query_is_sent_again() {
    let (machine, was_lost) =
        (Machine::new(1, "options attempts:1 no-aaaa"), AtomicBool::new(false));
    machine.serve(1, move |_, _| if was_lost.swap(true, Relaxed) { ONE } else { Silence }).await;
    assert_eq!(machine.resolve("a.test").await, "192.0.2.1");
}

#[tokio::test]
async fn rotate_spreads_the_queries() {
    let machine = Machine::new(2, "options rotate no-aaaa");
    machine.serve(1, |_, _| Addresses("192.0.2.1 2001:db8::1")).await;
    machine.serve(2, |_, _| TWO).await;
    assert_eq!(machine.resolve("a.test").await, "192.0.2.1");
    assert_eq!(machine.resolve("b.test").await, "192.0.2.2");
}

#[tokio::test]
async fn search_domains_are_tried_in_the_documented_order() {
    let zone = |name: &str, _| match name {
        "a.test" | "svc.ns.y.test" | "web.y.test" | "flaky.y.test" | "tld" => ONE,
        "empty.test" | "web.x.test" => Addresses(""),
        "broken.test" | "flaky.x.test" => Code(ResponseCode::ServFail),
        _ => NoSuchName,
    };
    for (options, name, is_found, asked) in [
        ("ndots:5", "a.test", true, "a.test"),
        ("ndots:5", "svc.ns", true, "svc.ns svc.ns.x.test svc.ns.y.test"),
        ("", "svc.ns.", false, "svc.ns"),
        ("", "empty.test", false, "empty.test"),
        ("", "broken.test", false, "broken.test"),
        ("", "web", true, "web.x.test web.y.test"),
        ("", "web.", false, "web"),
        ("", "flaky", true, "flaky.x.test flaky.y.test"),
        ("", "tld", true, "tld.x.test tld.y.test tld"),
        ("no-tld-query", "tld", false, "tld.x.test tld.y.test"),
        ("ndots:0", "web", true, "web web.x.test web.y.test"),
    ] {
        let settings = format!("search x.test. y.test\noptions attempts:1 no-aaaa {options}");
        let machine = Machine::new(1, &settings);
        let server = machine.serve(1, zone).await;
        assert_eq!(machine.find(name).await.is_ok(), is_found, "{name}");
        assert_eq!(server.asked().join(" "), asked);
    }
}

#[tokio::test]
async fn a_silent_family_does_not_hold_up_the_other() {
    for (silent, expected) in [(AAAA, "192.0.2.1"), (A, "2001:db8::1")] {
        let machine = Machine::new(1, "");
        let both = Addresses("192.0.2.1 2001:db8::1");
        machine.serve(1, move |_, it| if it == silent { Silence } else { both.clone() }).await;
        let found = machine.find("a.test").await.unwrap();
        assert_eq!(listed(&found.addresses), expected);
    }
}

#[tokio::test]
async fn a_server_that_mishandles_aaaa_costs_no_name() {
    for mishandled in [NoSuchName, Code(ResponseCode::ServFail), Silence] {
        let machine = Machine::new(1, "search corp.test");
        let zone = move |name: &str, family| match (name, family) {
            (_, AAAA) => mishandled.clone(),
            ("a.test" | "svc.ns.corp.test", _) => After(100, &ONE),
            ("svc.ns", _) => NoSuchName,
            _ => TWO,
        };
        machine.serve(1, zone).await;
        for name in ["a.test", "svc.ns"] {
            assert_eq!(listed(&machine.find(name).await.unwrap().addresses), "192.0.2.1");
        }
    }
}

#[tokio::test]
async fn late_addresses_are_dialled_if_the_guard_lets_them() {
    let machine = Machine::new(1, "");
    let zone = |_: &str, family| match family {
        A => After(700, &Addresses("127.0.0.1")),
        _ => Addresses("::ffff:127.53.0.0"),
    };
    machine.serve(1, zone).await;
    let site = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = site.local_addr().unwrap().port();
    let addresses = SiteAddresses::of(machine.find("a.test").await.unwrap(), port);
    assert!(addresses.connect(|_| true).await.is_ok());
    let was_in_time = addresses.known().len() == 2;
    assert_eq!(addresses.connect(|_| false).await.is_ok(), was_in_time);
}

#[tokio::test]
async fn aliases_are_followed_and_long_answers_come_over_tcp() {
    let machine = Machine::new(1, "options edns0");
    let zone = |name: &str, _| match name {
        "whole.test" => Alias("_cdn.test", "192.0.2.1"),
        "bare.test" => Alias("long.test", ""),
        "loop.test" => Alias("loop.test", ""),
        _ => Long("192.0.2.3 2001:db8::1 192.0.2.2"),
    };
    machine.serve(1, zone).await;
    assert!(machine.resolve("whole.test").await.starts_with("192.0.2.1"));
    assert_eq!(machine.resolve("bare.test").await, "192.0.2.2 192.0.2.3 2001:db8::1");
    assert_eq!(machine.find("loop.test").await.err().unwrap().kind, ErrorKind::NoSuchName);
}

#[tokio::test]
async fn many_requests_share_one_lookup_until_its_ttl_ends() {
    let machine = Arc::new(Machine::new(1, ""));
    let server = machine.serve(1, |_, _| After(100, &ONE)).await;
    let resolve = |machine: Arc<Machine>| async move { machine.resolve("a.test").await };
    let lookups: JoinSet<_> = (0..50).map(|_| resolve(machine.clone())).collect();
    assert_eq!(lookups.join_all().await, ["192.0.2.1"; 50]);
    assert_eq!(machine.resolve("a.test").await, "192.0.2.1");
    assert_eq!(server.asked().len(), 1);

    let expired = Instant::now() + Duration::from_secs(TTL.into());
    assert!(machine.resolver.current.load().known(&question("a.test"), expired).is_none());
}

#[tokio::test]
async fn a_failure_is_remembered_briefly() {
    let machine = Machine::new(1, "options timeout:1 attempts:1");
    machine.serve(1, |_, _| Silence).await;
    let before = Instant::now();
    assert_eq!(machine.resolve("a.test").await, SILENT);

    let system = machine.resolver.current.load_full();
    let remembered = system.known(&question("a.test"), before + Duration::from_secs(2));
    assert_eq!(remembered.unwrap().err(), Some(LookupError::Timeout));
    assert!(system.known(&question("a.test"), Instant::now() + Duration::from_secs(10)).is_none());
}

#[tokio::test]
async fn dead_names_share_sockets_and_a_healthy_name_is_answered_among_them() {
    let machine = Arc::new(Machine::new(1, "options no-aaaa"));
    let zone = |name: &str, _| match name {
        "a.test" => ONE,
        "b.test" => Long("192.0.2.2"),
        _ => Silence,
    };
    let server = machine.serve(1, zone).await;
    let _dead = machine.find_dead(3 * MAX_SOCKETS, &server).await;
    let answers = tokio::join!(machine.resolve("a.test"), machine.resolve("b.test"));
    assert_eq!(answers, ("192.0.2.1".into(), "192.0.2.2".into()));
    assert_eq!(server.client_ports(), MAX_SOCKETS);
}

#[tokio::test]
async fn over_tcp_a_stalled_query_yields_its_connection_and_its_name_is_not_blamed() {
    let machine = Arc::new(Machine::new(1, "options no-aaaa use-vc"));
    let zone = |name: &str, _| if name == "a.test" { ONE } else { After(600_000, &ONE) };
    let server = machine.serve(1, zone).await;
    let mut dead = machine.find_dead(MAX_SOCKETS, &server).await;
    assert_eq!(machine.resolve("a.test").await, "192.0.2.1");
    let yielded = timeout(Duration::from_secs(20), dead.join_next()).await.unwrap();
    assert_eq!(yielded.unwrap().unwrap().unwrap_err().kind, ErrorKind::Exhausted);
}

#[tokio::test]
async fn changed_files_replace_what_was_known() {
    let machine = Machine::new(1, "");
    machine.serve(1, |_, _| ONE).await;
    machine.serve(20, |_, _| TWO).await;
    assert_eq!(machine.resolve("a.test").await, "192.0.2.1");

    machine.configure([20], "");
    assert_eq!(machine.resolve("b.test").await, "192.0.2.2");
    assert_eq!(machine.resolve("a.test").await, "192.0.2.2");

    fs::write(&machine.resolver.files.hosts, "192.0.2.3 a.test").unwrap();
    tokio::time::sleep(CHECK_INTERVAL).await;
    assert_eq!(machine.resolve("a.test").await, "192.0.2.3");
}

#[test]
fn resolv_conf_is_read_as_glibc_reads_it() {
    assert_eq!(DnsConfig::parse(b"").servers, ["127.0.0.1:53".parse().unwrap()]);

    let config = DnsConfig::parse(
        b"; caf\xe9\r\nnameserver nonsense\nnameserver 192.0.2.1 # caf\xe9\nnameserver fe80::1%7\n\
        search old.test\ndomain corp.test.\nfrobnicate\noptions what timeout:0 attempts:99 use-vc",
    );
    assert_eq!(config.servers, ["192.0.2.1:53", "[fe80::1%7]:53"].map(|it| it.parse().unwrap()));
    assert_eq!(config.search, ["corp.test"]);
    assert_eq!((config.timeout.as_secs(), config.attempts, config.options.use_vc), (1, 5, true));
}
