//! The fallback for sites that will not talk to rustls.

use std::fs;
use std::sync::atomic::{AtomicU16, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use rustls::CipherSuite;
use rustls::server::Acceptor;
use rustls::version::{TLS12, TLS13};
use s2n_tls::config::Config;
use s2n_tls::security::Policy;
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, copy_bidirectional};
use tokio::net::TcpStream;
use tokio_rustls::LazyConfigAcceptor;

use super::limits::{ALERT, HANDSHAKE, close, record, server_hello};
use super::pki::{Cert, TlsSite, ca, gate_trusting, leaf, server_config};
use super::verification::{INSECURE, bad_chains};
use super::{RULES, assert_fails_for_good};
use crate::support::{Gate, Site, raw_site, read_head, reply};

const EXEMPT: &str = "site = [{ hosts = '*.test', exempt = 'each request is one attempt' }]";
const OFF: &str = "upstream.legacy_tls = false";
/// The group ffdhe2048 of RFC 7919.
const DHE_GROUP: &str = "-----BEGIN DH PARAMETERS-----
MIIBCAKCAQEA//////////+t+FRYortKmq/cViAnPTzx2LnFg84tNpWp4TZBFGQz
+8yTnc4kmz75fS/jY2MMddj2gbICrsRhetPfHtXV/WVhJDP1H18GbtCFY2VVPe0a
87VXE15/V8k1mE8McODmi3fipona8+/och3xWKE2rec1MKzKT0g6eXq8CrGCsyT7
YdEIqUuyyOP7uWrat2DX9GgdT0Kj3jlN9K5W7edjcrsZCwenyO4KbXCeAvzhzffi
7MA0BM0oNC9hkXL+nOmFg/+OTxIy7vKBg8P+OxtMb61zO7X8vC7CIAXFjvGDfRaD
ssbzSibBsu/6iGtCOGEoXJf//////////wIBAg==
-----END DH PARAMETERS-----";

/// A certificate for `a.test`, `b.test` and `127.0.0.1`.
static RSA: LazyLock<Cert> = LazyLock::new(|| {
    let address = rcgen::SanType::IpAddress([127, 0, 0, 1].into());
    let draft = leaf().with(|it| it.subject_alt_names.push(address));
    draft.key(&rcgen::PKCS_RSA_SHA256).self_signed()
});

/// One origin, whose connections go to whichever server the test has chosen.
struct Front {
    port: u16,
    target: Arc<AtomicU16>,
    connections: Arc<AtomicUsize>,
}

impl Front {
    async fn before(port: u16) -> Self {
        let (target, connections) = (Arc::new(AtomicU16::new(port)), Arc::<AtomicUsize>::default());
        let (chosen, counted) = (target.clone(), connections.clone());
        let port = raw_site(move |tcp| {
            counted.fetch_add(1, Relaxed);
            relay(tcp, chosen.load(Relaxed))
        });
        Self { port: port.await, target, connections }
    }

    fn url(&self, path: &str) -> String {
        format!("https://a.test:{}{path}", self.port)
    }

    /// The connections since the last call.
    fn connections(&self) -> usize {
        self.connections.swap(0, Relaxed)
    }
}

async fn relay(mut from: impl AsyncRead + AsyncWrite + Unpin, port: u16) -> std::io::Result<()> {
    let mut to = TcpStream::connect(("127.0.0.1", port)).await?;
    copy_bidirectional(&mut from, &mut to).await.map(drop)
}

/// Has the certificate [`RSA`], and only RSA key exchange unless it is given a group for DHE.
fn old_acceptor(dhe_group: Option<&str>) -> s2n_tls_tokio::TlsAcceptor {
    let mut config = Config::builder();
    config.set_security_policy(&Policy::from_version("20140601").unwrap()).unwrap();
    config.with_system_certs(false).unwrap().set_max_blinding_delay(0).unwrap();
    if let Some(group) = dhe_group {
        config.add_dhparams(group.as_bytes()).unwrap();
    }
    let key = RSA.issuer.key().serialize_pem();
    config.load_pem(RSA.signed.pem().as_bytes(), key.as_bytes()).unwrap();
    s2n_tls_tokio::TlsAcceptor::new(config.build().unwrap())
}

/// Old TLS in front of the plain site at `behind`.
async fn old_tls(behind: u16) -> u16 {
    let acceptor = old_acceptor(None);
    raw_site(move |tcp| {
        let acceptor = acceptor.clone();
        async move { relay(acceptor.accept(tcp).await?, behind).await }
    })
    .await
}

/// A site that hangs up on rustls. Its `/once` closes the connection, so that the next request needs
/// a handshake.
async fn old_site() -> (Front, Site) {
    let site = Site::http(RULES).await;
    site.set("/once", reply(200, "once").header("connection", "close"));
    (Front::before(old_tls(site.port).await).await, site)
}

/// Gives each connection to the next of these ports, and all further ones to the last.
async fn in_turn(ports: Vec<u16>) -> Front {
    let turn = AtomicUsize::new(0);
    let next = move || ports[turn.fetch_add(1, Relaxed).min(ports.len() - 1)];
    Front::before(raw_site(move |tcp| relay(tcp, next())).await).await
}

/// Hangs up on a hello that offers no CBC, as an old Windows server does, and presents any chain.
async fn hanging_up(chain: &[&Cert], behind: u16) -> u16 {
    let config = Arc::new(server_config(chain, &TLS12));
    raw_site(move |tcp| {
        let config = config.clone();
        async move {
            let begun = LazyConfigAcceptor::new(Acceptor::default(), tcp).await?;
            let cbc = CipherSuite::TLS_ECDHE_RSA_WITH_AES_128_CBC_SHA;
            if !begun.client_hello().cipher_suites().contains(&cbc) {
                return Ok(());
            }
            relay(begun.into_stream(config).await?, behind).await
        }
    })
    .await
}

/// Turns the first handshake down, and gives every later one this `answer` and then silence.
async fn answering_the_fallback(answer: Vec<u8>) -> u16 {
    let connections = AtomicUsize::new(0);
    raw_site(move |mut tcp| {
        let answer = match connections.fetch_add(1, Relaxed) {
            0 => record(ALERT, 3, &[2, 40]),
            _ => answer.clone(),
        };
        async move {
            tcp.write_all(&answer).await?;
            tokio::io::copy(&mut tcp, &mut tokio::io::sink()).await
        }
    })
    .await
}

/// What a site sends first for DHE with a prime of this size, without the signature.
fn dhe_flight(prime_bits: usize) -> Vec<u8> {
    let vector = |length_size: usize, content: &[u8]| {
        [&content.len().to_be_bytes()[size_of::<usize>() - length_size..], content].concat()
    };
    let messages = [
        (2, [&[3, 3][..], &[7; 32], &[0, 0, 0x33, 0]].concat()),
        (11, vector(3, &vector(3, RSA.der()))),
        (12, vector(2, &vec![0xff; prime_bits / 8])),
        (14, Vec::new()),
    ];
    let messages = messages.map(|(kind, body)| [vec![kind], vector(3, &body)].concat());
    messages.concat().chunks(100).flat_map(|fragment| record(HANDSHAKE, 3, fragment)).collect()
}

fn url(port: u16) -> String {
    format!("https://a.test:{port}/")
}

#[tokio::test]
async fn an_old_site_is_served_under_its_rules_and_remembered() {
    let ((front, site), gate) = (old_site().await, gate_trusting(&RSA, ""));
    assert_eq!(gate.get(&front.url("/once")).await.text(), "once");
    assert_eq!(front.connections(), 4);
    assert_eq!(gate.get(&front.url("/open")).http2(true).await.text(), "page /open");
    assert_eq!(front.connections(), 1);
    assert_eq!(gate.get(&front.url("/private")).await.outcome(), (403, "robots_disallowed"));

    assert_eq!(site.paths(), ["/once", "/open"]);
    assert_eq!(gate.decided("legacy_tls"), ["true", "true", "null"]);
    assert_eq!(gate.records("robots")[0]["legacy_tls"], true);
}

#[tokio::test]
async fn the_full_report_names_the_hosts_with_old_tls() {
    let ((front, _site), gate) = (old_site().await, gate_trusting(&RSA, ""));
    let plain = Site::http("").await;
    for url in [front.url("/open"), front.url("/private"), plain.url_at("b.test", "/")] {
        gate.get(&url).await;
    }
    let full = gate.stdout(&["audit", "report", "--full"]);
    let table = full.split("\n\n").find(|it| it.contains("reached over old TLS")).expect(&full);
    assert!(table.contains("a.test") && !table.contains("b.test"), "{table}");
    let report: Value = gate.stdout(&["audit", "report", "--json"]).parse().unwrap();
    assert_eq!(report["legacy_tls"], serde_json::json!([{ "host": "a.test", "requests": 1 }]));
}

#[tokio::test]
async fn one_hang_up_gives_old_tls_to_one_request_only() {
    let ((old, _site), gate) = (old_site().await, gate_trusting(&RSA, EXEMPT));
    let modern = TlsSite::with(server_config(&[&RSA], &TLS12)).await;
    let front = in_turn(vec![raw_site(close).await, old.port, modern.port]).await;
    for _ in 0..3 {
        assert_eq!(gate.get(&front.url("/")).await.status, 200);
    }
    assert_eq!(gate.decided("legacy_tls"), ["true", "null", "null"]);
}

#[tokio::test]
async fn a_site_is_remembered_after_one_alert_or_two_hang_ups() {
    let ((old, _site), gate) = (old_site().await, gate_trusting(&RSA, EXEMPT));
    let alerting = in_turn(vec![answering_the_fallback(Vec::new()).await, old.port]).await;
    for (front, expected) in [(&old, [2, 2, 1]), (&alerting, [2, 1, 1])] {
        for connections in expected {
            assert_eq!(gate.get(&front.url("/once")).await.status, 200);
            assert_eq!(front.connections(), connections);
        }
    }
}

#[tokio::test]
async fn large_bodies_pass_in_both_directions_to_a_site_named_by_its_address() {
    let ((front, site), gate) = (old_site().await, gate_trusting(&RSA, ""));
    site.on("/echo", |seen| reply(200, &seen.body));
    let body: String = (0..500_000).map(|number| format!("{number} ")).collect();
    let url = format!("https://127.0.0.1:{}/echo", front.port);
    assert!(gate.get(&url).method("POST").body(body.clone()).await.text() == body);
}

#[tokio::test]
async fn a_body_may_end_without_close_notify() {
    let acceptor = old_acceptor(None);
    let port = raw_site(move |tcp| {
        let acceptor = acceptor.clone();
        async move {
            let mut tls = acceptor.accept(tcp).await?;
            read_head(&mut tls).await;
            tls.write_all(b"HTTP/1.0 200 OK\r\n\r\npage").await?;
            close(tls.into_parts().1).await
        }
    });
    let gate = gate_trusting(&RSA, EXEMPT);
    assert_eq!(gate.get(&url(port.await)).await.text(), "page");
    assert_eq!(gate.await_records("response", 1).await[0]["error"], Value::Null);
}

#[tokio::test]
async fn nothing_is_signed_over_old_tls_and_no_record_says_that_it_is() {
    let ((front, old), modern) = (old_site().await, TlsSite::start(&[&RSA]).await);
    let mut gate = Gate::prepare("identity = { url = 'https://bot.example', key_file = 'key' }");
    fs::write(gate.path("site-ca.pem"), RSA.signed.pem()).unwrap();
    gate.stdout(&["identity", "keygen", "key"]);
    let checked: Value =
        serde_json::from_str(&gate.stdout(&["check", "--json", &front.url("/")])).unwrap();
    gate.serve();
    let tries = AtomicUsize::new(0);
    old.on("/", move |_| reply(if tries.fetch_add(1, Relaxed) == 0 { 429 } else { 200 }, ""));

    assert_eq!(gate.get(&front.url("/")).await.status, 200);
    assert!(old.seen().iter().all(|seen| !seen.headers.contains_key("signature")));
    for record in [&checked, &gate.records("decision")[0], &gate.records("retry")[0]] {
        assert!(record["legacy_tls"] == true && record["signed_by"].is_null(), "{record}");
    }

    assert_eq!(gate.get(&modern.url("/")).await.status, 200);
    assert!(modern.behind.seen().iter().all(|seen| seen.headers.contains_key("signature")));
    let record = &gate.records("decision")[1];
    assert!(record["legacy_tls"].is_null() && record["signed_by"].is_string(), "{record}");
}

#[tokio::test]
async fn a_bad_certificate_is_refused_in_the_same_words_and_passes_only_as_insecure() {
    let root = ca("root").self_signed();
    let (strict, lax) = (gate_trusting(&root, ""), gate_trusting(&root, INSECURE));
    for (chain, words) in bad_chains(&root) {
        let site = Site::http(RULES).await;
        let url = url(hanging_up(&Vec::from_iter(&chain), site.port).await);
        assert_fails_for_good(&strict.get(&url).await, words);
        assert!(site.seen().is_empty(), "{words}");
        assert_eq!(lax.get(&url).await.text(), "page /", "{words}");
    }
    assert!(lax.decided("legacy_tls").iter().all(|it| it == "true"));
}

#[tokio::test]
async fn a_good_certificate_counts_only_with_its_key() {
    let (own, site) = (leaf().self_signed(), Site::http(RULES).await);
    let gate = gate_trusting(&own, "");
    let copy = Cert { signed: own.signed, ..leaf().self_signed() };
    let refused = gate.get(&url(hanging_up(&[&copy], site.port).await)).await;
    assert_fails_for_good(&refused, "a signature that does not match");
    assert!(site.seen().is_empty());
}

#[tokio::test]
async fn a_missing_intermediate_is_fetched() {
    let (root, site) = (ca("root").self_signed(), Site::http(RULES).await);
    let intermediate = ca("intermediate").signed_by(&root);
    site.set("/ca", reply(200, intermediate.der()));
    let own = leaf().aia(&[&site.url("/ca")]).signed_by(&intermediate);
    let gate = gate_trusting(&root, "");
    assert_eq!(gate.get(&url(hanging_up(&[&own], site.port).await)).await.text(), "page /");
    assert_eq!(site.count("/ca"), 1);
}

#[tokio::test]
async fn a_reload_that_ends_the_trust_also_ends_it_for_a_remembered_site() {
    let ((front, site), gate) = (old_site().await, gate_trusting(&RSA, EXEMPT));
    for _ in 0..2 {
        assert_eq!(gate.get(&front.url("/")).await.status, 200);
    }
    fs::write(gate.path("site-ca.pem"), leaf().self_signed().signed.pem()).unwrap();
    gate.reload(EXEMPT).await;
    assert_fails_for_good(&gate.get(&front.url("/")).await, "the site's certificate");
    assert_eq!(site.seen().len(), 2);
}

#[tokio::test]
async fn a_certificate_error_is_not_followed_by_a_fallback() {
    let site = TlsSite::with(server_config(&[&leaf().self_signed()], &TLS12)).await;
    assert_fails_for_good(&Gate::start(EXEMPT).get(&site.url("/")).await, "self-signed");
    assert_eq!(site.handshakes(), 1);
}

#[tokio::test]
async fn a_site_that_upgrades_gets_modern_tls_at_once_and_cannot_be_pushed_back() {
    for version in [&TLS12, &TLS13] {
        let ((front, old), gate) = (old_site().await, gate_trusting(&RSA, EXEMPT));
        let modern = TlsSite::with(server_config(&[&RSA], version)).await;
        modern.behind.set("/once", reply(200, "modern").header("connection", "close"));
        for _ in 0..2 {
            assert_eq!(gate.get(&front.url("/once")).await.text(), "once");
        }

        let old_port = front.target.swap(modern.port, Relaxed);
        for _ in 0..2 {
            assert_eq!(gate.get(&front.url("/once")).await.text(), "modern");
        }
        assert_eq!(gate.decided("legacy_tls")[3], "null");

        front.target.store(old_port, Relaxed);
        front.connections();
        let refused = gate.get(&front.url("/once")).await;
        assert_eq!((refused.status, front.connections(), old.seen().len()), (502, 1, 2));
        assert!(refused.text().contains("legacy TLS is not tried within an hour"));
        assert!(!refused.text().contains("will not help"));
    }
}

#[tokio::test]
async fn the_setting_turns_the_fallback_off_and_on_with_a_reload() {
    let ((front, site), gate) = (old_site().await, gate_trusting(&RSA, OFF));
    let assert_is_off = async || {
        let refused = gate.get(&front.url("/")).await;
        assert!(refused.status >= 502 && refused.text().contains(OFF), "{}", refused.text());
    };
    assert_is_off().await;
    gate.reload("").await;
    assert_eq!(gate.get(&front.url("/")).await.status, 200);
    gate.reload(OFF).await;
    assert_is_off().await;
    assert_eq!(site.pages().len(), 1);
}

#[tokio::test]
async fn both_attempts_go_through_a_parent() {
    let (front, _site) = old_site().await;
    let parent = gate_trusting(&RSA, "site = [{ hosts = 'a.test', tunnel = 'a parent' }]");
    let settings = format!("upstream = {{ parent = 'http://{}', allow = [] }}", parent.address);
    assert_eq!(gate_trusting(&RSA, &settings).get(&front.url("/")).await.text(), "page /");
    assert_eq!(parent.decided("method"), ["CONNECT"; 4]);
}

#[tokio::test]
async fn the_fallback_is_tried_once_and_offers_only_aes_and_http1() {
    let offers = Arc::new(Mutex::new(Vec::new()));
    let noted = offers.clone();
    let port = raw_site(move |tcp| {
        let noted = noted.clone();
        async move {
            let begun = LazyConfigAcceptor::new(Acceptor::default(), tcp).await?;
            let hello = begun.client_hello();
            let protocols = Vec::from_iter(hello.alpn().unwrap().map(<[u8]>::to_vec));
            let suites = Vec::from_iter(hello.cipher_suites().iter().map(|&it| u16::from(it)));
            noted.lock().push((hello.server_name().map(str::to_owned), protocols, suites));
            std::io::Result::Ok(())
        }
    });
    assert_eq!(Gate::start(EXEMPT).get(&url(port.await)).await.status, 502);

    let [_, (name, protocols, suites)] = &offers.lock().clone()[..] else { panic!("{offers:?}") };
    assert_eq!((name.as_deref(), &protocols[..]), (Some("a.test"), &[b"http/1.1".to_vec()][..]));
    let with_3des_or_rc4 = [0x04, 0x05, 0x0a, 0x16, 0xc007, 0xc008, 0xc011, 0xc012];
    assert!(!suites.iter().any(|suite| with_3des_or_rc4.contains(suite)), "{suites:x?}");
}

#[tokio::test]
async fn a_site_with_dhe_is_served() {
    let acceptor = old_acceptor(Some(DHE_GROUP));
    let port = raw_site(move |tcp| {
        let acceptor = acceptor.clone();
        async move {
            let mut tls = acceptor.accept(tcp).await?;
            read_head(&mut tls).await;
            let page = format!("HTTP/1.0 200 OK\r\n\r\n{}", tls.as_ref().cipher_suite()?);
            tls.write_all(page.as_bytes()).await?;
            tls.shutdown().await
        }
    });
    let page = gate_trusting(&RSA, EXEMPT).get(&url(port.await)).await;
    assert_eq!(page.text(), "DHE-RSA-AES128-SHA256");
}

#[tokio::test]
async fn the_fallback_refuses_old_versions_3des_and_dhe_groups_that_are_weak_or_costly() {
    let gate = gate_trusting(&RSA, EXEMPT);
    for (answer, words) in [
        (server_hello(1), "has only TLS below 1.2"),
        (server_hello(2), "has only TLS below 1.2"),
        (server_hello(3), "3DES and RC4"),
        (dhe_flight(1024), "DHE group has 1024 bits"),
        (dhe_flight(8192), "DHE group has 8192 bits"),
    ] {
        assert_fails_for_good(&gate.get(&url(answering_the_fallback(answer).await)).await, words);
    }
}

#[tokio::test]
async fn a_site_that_falls_silent_in_the_fallback_meets_the_time_out() {
    let gate = Gate::start(&format!("{EXEMPT}\nupstream.connect_timeout = '1s'"));
    let refused = gate.get(&url(answering_the_fallback(Vec::new()).await)).await;
    assert!(refused.status == 504 && refused.text().contains("upstream.connect_timeout"));
}
