//! The listener for redirected traffic, and the firewall rules in docs/transparent-proxy.md.

mod firewall;

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::sync::Arc;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use crate::support::{Gate, PATIENCE, Site};

const ROBOTS: &str = "User-agent: *\nDisallow: /private\n";

/// The text of a response.
struct Page(String);

impl Page {
    /// The status, and the gate's reason if it refused.
    fn outcome(&self) -> (u16, &str) {
        let reason = self.0.lines().find_map(|line| {
            let (name, value) = line.split_once(": ")?;
            name.eq_ignore_ascii_case("crawlgate-reason").then_some(value)
        });
        (self.0.split(' ').nth(1).unwrap().parse().unwrap(), reason.unwrap_or_default())
    }
}

fn dial(address: SocketAddr) -> io::Result<TcpStream> {
    let stream = TcpStream::connect_timeout(&address, PATIENCE)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    Ok(stream)
}

fn get(mut stream: impl Read + Write, host: &str, path: &str) -> io::Result<Page> {
    let head = format!("Host: {host}\r\nUser-Agent: OtterBot/2.0\r\nConnection: close\r\n");
    stream.write_all(format!("GET {path} HTTP/1.1\r\n{head}\r\n").as_bytes())?;
    let mut text = String::new();
    match stream.read_to_string(&mut text) {
        Err(error) if text.is_empty() => Err(error),
        _ => Ok(Page(text)),
    }
}

/// A client that checks the certificate for `name`, which is its SNI unless it is an address.
fn tls(stream: TcpStream, name: &str, trusted: &Path) -> impl Read + Write + use<> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(trusted).unwrap()).unwrap();
    let provider = rustls::crypto::aws_lc_rs::default_provider();
    let config = rustls::ClientConfig::builder_with_provider(provider.into());
    let config =
        config.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
    let name = name.to_owned().try_into().unwrap();
    let client = rustls::ClientConnection::new(Arc::new(config.with_no_client_auth()), name);
    rustls::StreamOwned::new(client.unwrap(), stream)
}

/// With no firewall, the port dialled is the listener's own. So the gate takes the site's port, on
/// another address.
fn gate_before(site: &Site, settings: &str) -> (Gate, impl Fn() -> TcpStream + use<>) {
    let address = SocketAddr::from(([127, 0, 0, 2], site.port));
    (Gate::start(&format!("transparent = '{address}'\n{settings}")), move || dial(address).unwrap())
}

#[tokio::test]
async fn http_is_judged_by_its_host_header() {
    let site = Site::http(ROBOTS).await;
    let (gate, connect) = gate_before(&site, "");
    let host = format!("a.test:{}", site.port);
    assert!(get(connect(), &host, "/open").unwrap().0.ends_with("page /open"));
    assert_eq!(get(connect(), &host, "/private").unwrap().outcome(), (403, "robots_disallowed"));
    assert_eq!(get(connect(), "a.test:81", "/open").unwrap().outcome(), (421, "host_mismatch"));
    assert_eq!(site.paths(), ["/open"]);
    assert_eq!(gate.await_records("decision", 1).await[0]["url"], site.url("/open"));
}

#[tokio::test]
async fn tls_is_judged_by_its_server_name() {
    let site = Site::https(ROBOTS).await;
    let (gate, connect) = gate_before(&site, "");
    let fetch = |host: &str, path| {
        let stream = tls(connect(), "a.test", &gate.ca_path());
        get(stream, &format!("{host}:{}", site.port), path).unwrap()
    };
    assert!(fetch("a.test", "/open").0.ends_with("page /open"));
    assert_eq!(fetch("a.test", "/private").outcome(), (403, "robots_disallowed"));
    assert_eq!(fetch("b.test", "/other").outcome(), (421, "host_mismatch"));
    assert_eq!(site.paths(), ["/open"]);
}

#[tokio::test]
async fn the_scope_and_the_entries_of_the_callers_client_apply() {
    let site = Site::http(ROBOTS).await;
    let settings =
        "client = [{ name = 'other', password = 'pw' }, { name = 'own', hosts = '*.a.test' }]
        site = [
            { hosts = 'others.a.test', clients = 'other', passthrough = 'theirs' },
            { hosts = ['own.a.test', 'b.test'], clients = 'own', passthrough = 'ours' },
        ]";
    let (gate, connect) = gate_before(&site, settings);
    for (count, host) in (1..).zip(["own.a.test", "others.a.test", "c.test", "b.test"]) {
        // A passthrough that is refused is only closed.
        let _ = get(connect(), &format!("{host}:{}", site.port), "/private");
        gate.await_records("decision", count).await;
    }
    let reasons = ["passthrough", "robots_disallowed", "out_of_scope", "out_of_scope"];
    assert_eq!(gate.decided("reason"), reasons);
    assert_eq!(site.paths(), ["/private"]);
}

#[tokio::test]
async fn a_request_for_the_listener_itself_does_not_loop() {
    let site = Site::http("").await;
    let (gate, connect) = gate_before(&site, "");
    let host = format!("127.0.0.2:{}", site.port);
    let plain = get(connect(), &host, "/").unwrap();
    let without_sni = get(tls(connect(), "127.0.0.2", &gate.ca_path()), &host, "/").unwrap();
    assert_eq!([plain.outcome(), without_sni.outcome()], [(403, "destination_denied"); 2]);
}

#[tokio::test]
async fn what_names_no_site_is_not_relayed() {
    let site = Site::http("").await;
    let (gate, connect) = gate_before(&site, "");
    let answer = |request: &[u8]| {
        let (mut stream, mut text) = (connect(), String::new());
        stream.write_all(request).unwrap();
        // A reset ends it as well as a close.
        let _ = stream.read_to_string(&mut text);
        Page(text)
    };
    assert_eq!(answer(b"GET / HTTP/1.0\r\n\r\n").outcome(), (400, "bad_request"));
    let connect_request = format!("CONNECT a.test:{} HTTP/1.0\r\n\r\n", site.port);
    assert_eq!(answer(connect_request.as_bytes()).outcome(), (400, "bad_request"));
    assert_eq!(answer(b"\x05\x01\x00").0, "");
    assert_eq!(answer(b"\x16\x03\x01\x00\x04junk").0, "");
    gate.await_records("decision", 4).await;
    assert_eq!(gate.decided("reason"), ["bad_request"; 4]);
    assert!(site.seen().is_empty());
}

#[tokio::test]
async fn clients_match_by_networks_and_never_by_password() {
    for (client, expected) in [
        ("networks = ['127.0.0.0/8']", (200, "")),
        ("networks = ['10.0.0.0/8']", (403, "client_denied")),
        ("password = 'a-long-password'", (403, "client_denied")),
    ] {
        let site = Site::http("").await;
        let (_gate, connect) = gate_before(&site, &format!("[[client]]\nname = 'news'\n{client}"));
        // news:a-long-password
        let signed = "\r\nProxy-Authorization: Basic bmV3czphLWxvbmctcGFzc3dvcmQ=";
        let page = get(connect(), &format!("a.test:{}{signed}", site.port), "/").unwrap();
        assert_eq!(page.outcome(), expected, "{client}");
    }
}

#[tokio::test]
async fn a_tunnel_site_is_relayed_unread_or_closed() {
    for (robots, reached) in [(ROBOTS, true), ("User-agent: *\nDisallow: /\n", false)] {
        let site = Site::https(robots).await;
        let (gate, connect) = gate_before(&site, "[[site]]\nhosts = 'a.test'\ntunnel = 'pinned'");
        let page = get(tls(connect(), "a.test", &gate.path("site-ca.pem")), "a.test", "/open");
        assert_eq!((page.is_ok(), site.count("/open")), (reached, reached.into()));
        let reason = &gate.await_records("decision", 1).await[0]["reason"];
        assert_eq!(reason == "robots_disallowed", !reached);
    }
}
