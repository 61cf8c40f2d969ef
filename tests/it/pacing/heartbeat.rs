//! Heartbeats for requests that are held.

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::support::{Gate, PATIENCE, Site, read_head, reply};

const CONTINUE: &str = "HTTP/1.1 100 Continue\r\n\r\n";
const NEVER: u64 = 600_000;

/// A site that holds every first request for so long, as its robots.txt is slow.
fn holding(site: Site, millis: u64) -> Site {
    site.set("/robots.txt", reply(404, "").after(millis));
    site
}

async fn send<S: AsyncWrite + Unpin>(mut stream: S, request: &str) -> S {
    stream.write_all(request.as_bytes()).await.unwrap();
    stream
}

async fn ask(gate: &Gate, request: &str) -> TcpStream {
    send(TcpStream::connect(gate.address).await.unwrap(), request).await
}

/// The next `count` bytes.
async fn read(stream: &mut (impl AsyncRead + Unpin), count: usize) -> String {
    let mut bytes = vec![0; count];
    timeout(PATIENCE, stream.read_exact(&mut bytes)).await.unwrap().unwrap();
    String::from_utf8(bytes).unwrap()
}

#[tokio::test]
async fn every_held_request_gets_the_start_of_its_status_line_inside_tls_too() {
    let site = holding(Site::https("").await, NEVER);
    let gate = Gate::start(
        "user_agent = 'OtterBot/2.0'\nrobots.fetch_timeout = '10m'\n\
         site = [{ hosts = ['b.test'], tunnel = 'pinned' }]",
    );
    let mut streams = Vec::new();
    for rest in
        ["\r\n", "accept-language: *\r\nsec-fetch-mode: cors\r\n\r\n", "Content-Length: 1\r\n\r\nx"]
    {
        let request = format!("PUT / HTTP/1.1\r\nHost: a.test:{}\r\n{rest}", site.port);
        streams.push(send(gate.get(&site.url("/")).tls().await, &request).await);
    }
    let mut tunnel = ask(&gate, &format!("CONNECT b.test:{} HTTP/1.1\r\n\r\n", site.port)).await;
    for stream in &mut streams {
        assert_eq!(read(stream, 2).await, "HT");
    }
    assert_eq!(read(&mut tunnel, 2).await, "HT");
    assert_eq!(gate.records("decision").len(), 0);
}

#[tokio::test]
async fn a_request_gets_a_beat_as_it_leaves_and_only_as_the_settings_say() {
    let own = "pacing.heartbeat = true\nclient = [{ name = 'a', heartbeat = 'auto' }]";
    for (settings, version, beat) in [
        ("", "1.1", "H"),
        ("", "1.0", ""),
        ("pacing.heartbeat = false", "1.1", ""),
        ("pacing.heartbeat = true", "1.1", CONTINUE),
        (own, "1.1", "H"),
    ] {
        let (site, gate) = (holding(Site::http("").await, 400), Gate::start(settings));
        site.set("/", reply(200, "").after(NEVER));
        let mut stream = ask(&gate, &format!("GET {} HTTP/{version}\r\n\r\n", site.url("/"))).await;
        site.await_request("/").await;
        assert_eq!(read(&mut stream, beat.len()).await, beat, "{settings}");
        drop(gate);
        let rest = read_head(&mut stream).await;
        // On a busy machine, the hold may have lasted for a further beat.
        assert!(rest.is_empty() || (!beat.is_empty() && "TTP".starts_with(&rest)) || rest == beat);
    }
}

#[tokio::test]
async fn responses_are_whole_after_beats_in_a_pipeline_and_with_expect() {
    let (site, gate) = (holding(Site::http("").await, 400), Gate::start(""));
    site.set("/", reply(200, "").after(100));
    let [first, second, third] = ["a.test", "b.test", "c.test"].map(|it| site.url_at(it, "/"));
    let requests = format!(
        "GET {first} HTTP/1.1\r\n\r\nGET {second} HTTP/1.1\r\n\r\n\
         PUT {third} HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 4\r\n\r\n"
    );
    let mut stream = ask(&gate, &requests).await;
    for _ in 0..2 {
        assert!(read_head(&mut stream).await.starts_with("HTTP/1.1 200 OK\r\n"));
    }
    assert_eq!(read_head(&mut stream).await, CONTINUE);
    assert!(read_head(&mut send(stream, "body").await).await.starts_with("HTTP/1.1 200 OK\r\n"));
    assert_eq!(site.pages()[2].body, "body");
}
