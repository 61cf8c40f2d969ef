//! Clients whose TLS handshake with the gate fails, on the proxy and the transparent listener.

use std::net::SocketAddr;
use std::sync::Arc;

use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio_rustls::TlsConnector;

use crate::admin::Admin;
use crate::audit::assert_verify;
use crate::support::{Gate, Site, eventually, pause};

const SETTINGS: &str = "
transparent = '127.0.0.1:0'
admin.listen = '127.0.0.1:0'
client = [{ name = 'otter', password = 'o' }, { name = 'local' }]
";
const CA_HINT: &str = "may not trust the gate's CA";
const HYPHEN: &str = "a label starts or ends with a hyphen";

fn start(handshake_timeout: &str) -> Gate {
    Gate::start(&format!("limits.handshake_timeout = '{handshake_timeout}'{SETTINGS}"))
}

/// A connection on which the gate awaits a hello for `host`, from the client `otter`.
async fn through_proxy(gate: &Gate, host: &str) -> TcpStream {
    let call = gate.get(&format!("https://{host}/")).sign_in("otter", "o");
    let (answer, stream) = call.connect().await;
    assert!(answer.starts_with("HTTP/1.1 200"), "{answer}");
    stream
}

fn transparent_listener(gate: &Gate) -> SocketAddr {
    let mut lines = gate.greeting.lines();
    let address = lines.find_map(|line| line.strip_prefix("Redirected traffic is taken on "));
    address.unwrap().parse().unwrap()
}

/// A connection to the transparent listener, from the client `local`.
async fn redirected(gate: &Gate) -> TcpStream {
    TcpStream::connect(transparent_listener(gate)).await.unwrap()
}

async fn on_both_listeners(gate: &Gate, host: &str) -> [TcpStream; 2] {
    [through_proxy(gate, host).await, redirected(gate).await]
}

fn trusting(roots: RootCertStore) -> Arc<ClientConfig> {
    let config = ClientConfig::builder_with_provider(default_provider().into());
    let config = config.with_safe_default_protocol_versions().unwrap();
    Arc::new(config.with_root_certificates(roots).with_no_client_auth())
}

/// A ClientHello for `name`, even one that rustls would not send.
fn hello(name: &str) -> Vec<u8> {
    let placeholder = "x".repeat(name.len());
    let config = trusting(RootCertStore::empty());
    let mut client =
        ClientConnection::new(config, placeholder.clone().try_into().unwrap()).unwrap();
    let mut hello = Vec::new();
    client.write_tls(&mut hello).unwrap();
    let at = memchr::memmem::find(&hello, placeholder.as_bytes()).unwrap();
    hello[at..at + name.len()].copy_from_slice(name.as_bytes());
    hello
}

/// Checks that each listener has left one record, with this host and cause, and gives the two.
async fn assert_recorded(gate: &Gate, host: &str, cause: &str) -> Vec<Value> {
    let mut records = gate.await_records("handshake_failed", 2).await;
    records.sort_by_key(|record| record["client"].to_string());
    let named: Value =
        records.iter().map(|it| json!([it["client"], it["host"], it["cause"]])).collect();
    assert_eq!(named, json!([["local", host, cause], ["otter", host, cause]]), "{records:?}");
    let series = format!("crawlgate_handshakes_failed_total{{cause=\"{cause}\"}}");
    let admin = Admin::of(gate);
    eventually(&series, async || admin.metric(&series).await.filter(|&count| count == 2.0)).await;
    records
}

async fn assert_recorded_with_hint(gate: &Gate, cause: &str) -> Vec<Value> {
    let records = assert_recorded(gate, "a.test", cause).await;
    assert!(records.iter().all(|it| it["hint"].as_str().unwrap().contains(CA_HINT)));
    eventually("the warning", async || gate.stderr().contains(CA_HINT).then_some(())).await;
    records
}

#[tokio::test]
async fn an_alert_is_recorded_counted_and_shown_with_a_hint() {
    let mut gate = start("1m");
    let connector = TlsConnector::from(trusting(RootCertStore::empty()));
    for mut stream in on_both_listeners(&gate, "a.test").await {
        connector.connect("a.test".try_into().unwrap(), &mut stream).await.unwrap_err();
        // A close with bytes unread would be a reset, which can overtake the alert.
        let _ = stream.read_to_end(&mut Vec::new()).await;
    }
    let records = assert_recorded_with_hint(&gate, "alert").await;
    assert!(records[1]["error"].as_str().unwrap().ends_with("UnknownCA"), "{records:?}");
    assert_eq!(records[1]["port"], 443);

    let status = Admin::of(&gate).status().await;
    assert_eq!(status["handshakes_failed"], 2);
    assert_eq!(status["last_handshake_failed"]["host"], "a.test");
    gate.stop().await;
    assert!(gate.records("decision").is_empty());
    assert_verify(&gate, &[], 0, "");
}

#[tokio::test]
async fn the_failed_handshake_of_an_isolated_run_names_its_client() {
    const ISOLATED_CALLER: &str = "127.31.196.1:0";
    let gate = Gate::start(
        "transparent = '127.0.0.1:0'
        client = [{ name = 'local', networks = ['127.0.0.1/32'] }]",
    );
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(ISOLATED_CALLER.parse().unwrap()).unwrap();
    let mut stream = socket.connect(transparent_listener(&gate)).await.unwrap();
    stream.write_all(&hello("a.test")).await.unwrap();
    stream.shutdown().await.unwrap();
    assert_eq!(gate.await_records("handshake_failed", 1).await[0]["client"], "local");
}

#[tokio::test]
async fn a_close_during_the_handshake_is_recorded() {
    let gate = start("1m");
    for mut stream in on_both_listeners(&gate, "a.test").await {
        stream.write_all(&hello("a.test")).await.unwrap();
        stream.read_u8().await.unwrap();
    }
    assert_recorded_with_hint(&gate, "closed").await;
}

#[tokio::test]
async fn silence_during_the_handshake_is_recorded() {
    let gate = start("200ms");
    let mut streams = on_both_listeners(&gate, "a.test").await;
    for stream in &mut streams {
        stream.write_all(&hello("a.test")).await.unwrap();
    }
    assert_recorded_with_hint(&gate, "timeout").await;
}

#[tokio::test]
async fn a_close_just_after_the_handshake_is_recorded() {
    let (gate, mut roots) = (start("1m"), RootCertStore::empty());
    roots.add(CertificateDer::from_pem_file(gate.ca_path()).unwrap()).unwrap();
    let connector = TlsConnector::from(trusting(roots));
    for stream in on_both_listeners(&gate, "a.test").await {
        let mut tls = connector.connect("a.test".try_into().unwrap(), stream).await.unwrap();
        tls.shutdown().await.unwrap();
        let _ = tls.read_to_end(&mut Vec::new()).await;
    }
    assert_recorded_with_hint(&gate, "no_request").await;
}

#[tokio::test]
async fn a_redirected_hello_that_is_cut_short_names_the_address_dialled() {
    let gate = start("1m");
    redirected(&gate).await.write_all(&hello("a.test")[..20]).await.unwrap();
    let record = &gate.await_records("handshake_failed", 1).await[0];
    assert_eq!([&record["host"], &record["cause"]], ["127.0.0.1", "closed"]);
}

#[tokio::test]
async fn a_hyphen_at_the_end_of_a_label_is_named_and_the_ca_is_not_blamed() {
    for host in ["otter-.site.test", "www.-otter.test"] {
        let mut gate = start("1m");
        let mut streams = on_both_listeners(&gate, host).await;
        for stream in &mut streams {
            stream.write_all(&hello(host)).await.unwrap();
        }
        for record in assert_recorded(&gate, host, "server_name").await {
            assert!(record["error"].as_str().unwrap().contains(HYPHEN), "{record}");
            assert_eq!(record.get("hint"), None);
        }
        gate.stop().await;
        assert!(gate.stderr().contains(HYPHEN) && !gate.stderr().contains(CA_HINT));
    }
}

#[tokio::test]
async fn a_tunnel_that_is_closed_for_a_hyphen_says_so() {
    let site = Site::https("").await;
    let gate = Gate::start("site = [{ hosts = ['*.test'], tunnel = 'pinned' }]");
    let (_, mut stream) = gate.get(&site.url("/")).connect().await;
    stream.write_all(&hello("otter-.test")).await.unwrap();
    let response = &gate.await_records("response", 1).await[0];
    assert!(response["error"].as_str().unwrap().contains(HYPHEN), "{response}");
}

#[tokio::test]
async fn requests_and_connections_that_never_begin_tls_are_no_failures() {
    let (site, mut gate) = (Site::https("").await, start("1m"));
    drop(on_both_listeners(&gate, "a.test").await);
    for http2 in [false, true] {
        assert_eq!(gate.get(&site.url("/")).http2(http2).await.status, 200);
    }
    gate.stop().await;
    assert!(gate.records("handshake_failed").is_empty());
}

#[tokio::test]
async fn a_spare_connection_that_is_closed_later_is_no_failure() {
    let mut gate = start("500ms");
    let spare = gate.get("https://a.test/").tls_as("a.test").await;
    pause(600).await;
    drop(spare);
    gate.stop().await;
    assert!(!gate.records("handshake_failed").iter().any(|it| it["cause"] == "no_request"));
}
