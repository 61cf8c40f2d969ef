//! Sites that do not read an upload, or answer before they have.

use std::convert::Infallible;
use std::future::pending;

use bytes::Bytes;
use http::Response;
use http_body_util::Empty;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::support::{Gate, eventually, pause, raw_site, read_head, site_tls};

const SETTINGS: &str = r#"
upstream = { read_timeout = "1s" }
site = [{ hosts = ["a.test"], exempt = "it has no robots.txt to serve" }]
"#;
const WHOLE: &str = "HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n";
const HALF: &str = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n1";

#[tokio::test]
async fn a_site_that_stops_reading_does_not_keep_its_connection() {
    let gate = Gate::start(SETTINGS);
    let mut sites = Vec::new();
    for answer in ["", HALF, WHOLE] {
        sites.push(("http", raw_site(move |tcp| deaf(tcp, answer)).await));
        let tls = move |tcp| async move {
            deaf(site_tls("http/1.1").accept(tcp).await.unwrap(), answer).await;
        };
        sites.push(("https", raw_site(tls).await));
    }
    for answers in [false, true] {
        sites.push(("https", raw_site(move |tcp| deaf_http2(tcp, answers)).await));
    }

    let descriptors = || std::fs::read_dir(format!("/proc/{}/fd", gate.pid())).unwrap().count();
    pause(500).await;
    let before = descriptors();
    let more_than_buffers_hold = Bytes::from(vec![0; 64 << 20]);
    let mut uploads = JoinSet::new();
    for (scheme, port) in &sites {
        let call = gate.get(&format!("{scheme}://a.test:{port}/")).method("POST");
        uploads.spawn(call.body(more_than_buffers_hold.clone()).attempt());
    }
    gate.await_records("response", sites.len()).await;
    drop(uploads);
    eventually("the gate to let go", async || (descriptors() <= before).then_some(())).await;
}

#[tokio::test]
async fn a_connection_with_a_stuck_upload_is_not_given_to_the_next_request() {
    let gate = Gate::start(&SETTINGS.replace("1s", "60s"));
    let (sender, connections) = mpsc::unbounded_channel();
    let port = raw_site(move |tcp| {
        sender.send(()).unwrap();
        deaf_http2(tcp, true)
    });
    let url = format!("https://a.test:{}/", port.await);
    let mut upload = gate.get(&url).tls().await;
    upload.write_all(b"POST / HTTP/1.1\r\nContent-Length: 9\r\n\r\npart").await.unwrap();
    assert!(read_head(&mut upload).await.starts_with("HTTP/1.1 200"));
    assert_eq!(gate.get(&url).await.status, 200);
    assert_eq!(connections.len(), 2);
}

#[tokio::test]
async fn an_upload_goes_on_after_the_answer_for_as_long_as_it_moves() {
    let gate = Gate::start(&SETTINGS.replace("1s", "60s"));
    let (sender, mut received) = mpsc::unbounded_channel();
    let site = raw_site(move |mut tcp| {
        let sender = sender.clone();
        async move {
            read_head(&mut tcp).await;
            tcp.write_all(WHOLE.as_bytes()).await.unwrap();
            sender.send(tcp.read_exact(&mut [0; 30]).await.is_ok())
        }
    });
    let head = format!("POST http://a.test:{}/ HTTP/1.1\r\nContent-Length: 30\r\n\r\n", site.await);
    let mut client = TcpStream::connect(gate.address).await.unwrap();
    client.write_all(head.as_bytes()).await.unwrap();
    for _ in 0..30 {
        client.write_all(b"x").await.unwrap();
        pause(100).await;
    }
    assert_eq!(received.recv().await, Some(true));
}

async fn deaf(mut stream: impl AsyncRead + AsyncWrite + Unpin, answer: &str) {
    read_head(&mut stream).await;
    pause(500).await;
    stream.write_all(answer.as_bytes()).await.unwrap();
    stream.flush().await.unwrap();
    pending::<()>().await;
}

/// Reads its socket, but never opens the stream's window again.
async fn deaf_http2(tcp: TcpStream, answers: bool) {
    let service = service_fn(move |request| async move {
        std::mem::forget(request);
        pause(500).await;
        match answers {
            true => Ok::<_, Infallible>(Response::new(Empty::<Bytes>::new())),
            false => pending().await,
        }
    });
    let tls = TokioIo::new(site_tls("h2").accept(tcp).await.unwrap());
    let _ = http2::Builder::new(TokioExecutor::new()).serve_connection(tls, service).await;
}
