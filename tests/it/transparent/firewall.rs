//! The manual's rules and settings, word for word, in network namespaces: a container, its
//! host with the gate, and the internet. The machine's own network is never touched.

use std::fs;
use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::thread;

use super::{Page, ROBOTS, dial, get, tls};
use crate::isolate::{STRANGER, as_stranger};
use crate::support::{Gate, Namespace, PATIENCE, Site, eventually};

const MANUAL: &str = include_str!("../../../docs/transparent-proxy.md");
const SITE_ADDRESSES: [&str; 2] = ["203.0.113.10", "2001:db8:2::10"];
const SITE_SETTINGS: &str = r#"
[upstream]
allow = ["203.0.113.10"]
hosts = { "*.test" = "203.0.113.10" }

[[site]]
hosts = "b.test"
tunnel = "pinned"
"#;

struct Network {
    container: Namespace,
    host: Namespace,
    internet: Namespace,
    gate: Gate,
    settings: String,
    /// On ports 80, 8080 and 81, the last of which the rules do not list.
    http: Site,
    https: Site,
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root, ip and nft"]
async fn the_rules_for_a_container_host_leave_no_way_round() {
    let network = Network::under("## A container host").await;
    network.assert_gated(&network.container).await;

    for ip in SITE_ADDRESSES {
        assert!(network.container.dial(ip, 81).is_err());
        assert!(network.host.dial(ip, 81).is_ok());
        assert!(network.datagram_arrives(&network.container, ip, 53));
    }
    let neighbour = Namespace::new();
    network.host.sh(&format!(
        "ip link add name veth1 up master crawl0 type veth peer name eth0 netns {}",
        neighbour.path()
    ));
    neighbour.sh("ip addr add 172.30.0.3/24 dev eth0; ip link set eth0 up");
    // The host's own web server, a neighbour's, and a published port work as before.
    for (server, ip, client) in [
        (&network.host, "172.30.0.1", &network.container),
        (&neighbour, "172.30.0.3", &network.container),
        (&network.container, "172.30.0.2", &network.internet),
    ] {
        let listener = server.enter(|| TcpListener::bind((ip, 80))).unwrap();
        let _stream = client.dial(ip, 80).unwrap();
        listener.set_nonblocking(true).unwrap();
        eventually("the connection", async || listener.accept().ok()).await;
    }
    network.assert_strangers_are_refused(&network.container).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root, ip and nft"]
async fn the_rules_for_local_crawlers_leave_out_only_the_gate() {
    let network = Network::under("## Crawlers on the gate's machine").await;
    network.assert_gated(&network.host).await;
    network.assert_strangers_are_refused(&network.host).await;
}

impl Network {
    async fn under(heading: &str) -> Self {
        let [container, host, internet] = wire();
        let (http, https) = (Site::http(ROBOTS).await, Site::https(ROBOTS).await);
        for (port, site) in [(80, &http), (8080, &http), (81, &http), (443, &https)] {
            internet.forward(port, site.port);
        }

        let settings = example(heading, "toml").to_owned() + SITE_SETTINGS;
        let mut gate = Gate::prepare(&settings);
        // The rules name a user, whom only nft needs to know.
        let (passwd, rules) = (gate.path("passwd"), gate.path("rules.nft"));
        fs::write(&passwd, format!("crawlgate:x:{STRANGER}:{STRANGER}::/:/bin/false\n")).unwrap();
        fs::write(&rules, example(heading, "nft")).unwrap();
        let (passwd, load) = (passwd.display(), format!("nft -f {}", rules.display()));
        host.sh(&format!(
            "unshare --mount sh -ec 'mount --bind {passwd} /etc/passwd; {load}; {load}'"
        ));
        let mut command = as_stranger(&gate);
        host.enter(|| gate.serve_with(command.arg("serve")));
        Self { container, host, internet, gate, settings, http, https }
    }

    async fn assert_gated(&self, crawler: &Namespace) {
        let (ours, sites) = (self.gate.ca_path(), self.gate.path("site-ca.pem"));
        for ip in SITE_ADDRESSES {
            let plain = |port, host, path| get(crawler.dial(ip, port).unwrap(), host, path);
            let secure = |name, trusted, host, path| {
                get(tls(crawler.dial(ip, 443).unwrap(), name, trusted), host, path)
            };
            let check = |page: io::Result<Page>, expected| {
                assert_eq!(page.unwrap().outcome(), expected, "dialling {ip}");
            };
            check(plain(80, "a.test", "/open"), (200, ""));
            check(plain(80, "a.test", "/private"), (403, "robots_disallowed"));
            check(plain(8080, "a.test:8080", "/open"), (200, ""));
            check(plain(8080, "a.test:80", "/moved"), (421, "host_mismatch"));
            check(secure("a.test", &ours, "a.test", "/open"), (200, ""));
            check(secure("a.test", &ours, "a.test", "/private"), (403, "robots_disallowed"));
            check(secure("a.test", &ours, "shop.co.test", "/moved"), (421, "host_mismatch"));
            check(secure(ip, &ours, "a.test", "/moved"), (421, "host_mismatch"));
            check(secure("b.test", &sites, "b.test", "/tunnelled"), (200, ""));
            assert!(!self.datagram_arrives(crawler, ip, 443), "QUIC to {ip}");
        }
        let ip = SITE_ADDRESSES[0];
        let without_sni = get(tls(crawler.dial(ip, 443).unwrap(), ip, &ours), ip, "/bare");
        assert_eq!(without_sni.unwrap().outcome(), (200, ""));

        assert_eq!(self.http.paths(), ["/open"; 4]);
        assert_eq!(self.https.paths(), ["/open", "/tunnelled", "/open", "/tunnelled", "/bare"]);
        self.gate.await_records("decision", 19).await;
        let urls = self.gate.decided("url");
        for url in ["http://a.test/open", "http://a.test:8080/open", "https://203.0.113.10/bare"] {
            assert!(urls.iter().any(|it| it == url), "{url} is not in {urls:?}");
        }
    }

    async fn assert_strangers_are_refused(&self, crawler: &Namespace) {
        let networks = self.settings.lines().find(|line| line.starts_with("networks")).unwrap();
        self.gate.reload(&self.settings.replace(networks, "networks = '10.9.9.0/24'")).await;
        let seen = || self.http.seen().len() + self.https.seen().len();
        let before = seen();
        for ip in SITE_ADDRESSES {
            let secure = |name, trusted| {
                get(tls(crawler.dial(ip, 443).unwrap(), name, trusted), name, "/open")
            };
            let (ours, sites) = (self.gate.ca_path(), self.gate.path("site-ca.pem"));
            let plain = get(crawler.dial(ip, 80).unwrap(), "a.test", "/open");
            assert_eq!(plain.unwrap().outcome(), (403, "client_denied"));
            assert_eq!(secure("a.test", &ours).unwrap().outcome(), (403, "client_denied"));
            assert!(secure("b.test", &sites).is_err());
        }
        assert_eq!(seen(), before);
    }

    /// False if it is rejected. One that is dropped in silence fails the test.
    fn datagram_arrives(&self, from: &Namespace, ip: &str, port: u16) -> bool {
        let server = self.internet.enter(|| UdpSocket::bind((ip, port))).unwrap();
        let client = from.enter(|| UdpSocket::bind("[::]:0")).unwrap();
        client.connect((ip, port)).unwrap();
        client.set_read_timeout(Some(PATIENCE)).unwrap();
        thread::spawn(move || server.send_to(b"!", server.recv_from(&mut [0])?.1));
        let echo = client.send(b"?").and_then(|_| client.recv(&mut [0]));
        assert!(!echo.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock));
        echo.is_ok()
    }
}

impl Namespace {
    fn dial(&self, ip: &str, port: u16) -> io::Result<TcpStream> {
        self.enter(|| dial(SocketAddr::new(ip.parse::<IpAddr>().unwrap(), port)))
    }
}

/// The container, the host and the internet, with routes all the way.
fn wire() -> [Namespace; 3] {
    let [container, host, internet] = [(); 3].map(|()| Namespace::new());
    let up = |device: &str, v4: &str, v6: &str| {
        format!(
            "ip addr add {v4}/24 dev {device}; ip addr add {v6}/64 dev {device} nodad
            ip link set {device} up\n"
        )
    };
    let route = |v4, v6| format!("ip route add default via {v4}; ip route add default via {v6}\n");
    host.sh(&format!(
        "ip link add name crawl0 type bridge
        ip link add name veth0 up master crawl0 type veth peer name eth0 netns {}
        ip link add name wan0 type veth peer name eth0 netns {}
        echo 1 > /proc/sys/net/ipv4/ip_forward; echo 1 > /proc/sys/net/ipv6/conf/all/forwarding",
        container.path(),
        internet.path()
    ));
    host.sh(&up("crawl0", "172.30.0.1", "fd00:30::1"));
    host.sh(&up("wan0", "198.51.100.2", "2001:db8:1::2"));
    host.sh(&route("198.51.100.1", "2001:db8:1::1"));
    container.sh(&up("eth0", "172.30.0.2", "fd00:30::2"));
    container.sh(&route("172.30.0.1", "fd00:30::1"));
    internet.sh(&up("eth0", "198.51.100.1", "2001:db8:1::1"));
    internet.sh(&up("eth0", SITE_ADDRESSES[0], SITE_ADDRESSES[1]));
    internet.sh(&route("198.51.100.2", "2001:db8:1::2"));
    [container, host, internet]
}

/// The first block in `language` under a heading of the manual.
fn example(heading: &str, language: &str) -> &'static str {
    let (_, section) = MANUAL.split_once(heading).unwrap();
    let (_, block) = section.split_once(&format!("```{language}\n")).unwrap();
    block.split_once("```").unwrap().0
}
