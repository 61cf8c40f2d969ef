//! `100 Continue` for requests that are held.

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::{Gate, Site, read_head, reply};

const CONTINUE: &str = "HTTP/1.1 100 Continue\r\n\r\n";
const URLLIB: &str = "User-Agent: Python-urllib/3.11\r\n";

/// A site that holds every first request for so long, as its robots.txt is slow.
async fn holding(site: Site, millis: u64) -> Site {
    site.set("/robots.txt", reply(404, "").after(millis));
    site
}

/// How many interim responses come before the final one, which must be 200.
async fn beats(mut stream: impl AsyncRead + AsyncWrite + Unpin, request: &str) -> usize {
    stream.write_all(request.as_bytes()).await.unwrap();
    let mut beats = 0;
    loop {
        match read_head(&mut stream).await {
            head if head == CONTINUE => beats += 1,
            head if head.contains(" 200 OK\r\n") => return beats,
            head => panic!("{head}"),
        }
    }
}

#[tokio::test]
async fn a_held_request_gets_beats_and_one_as_it_leaves_inside_tls_too() {
    let (site, gate) =
        (holding(Site::https("").await, 4000).await, Gate::start("robots.fetch_timeout = '50s'"));
    // Or the response could come in place of the last beat.
    site.set("/", reply(200, "").after(200));
    let request = format!("GET / HTTP/1.1\r\nHost: a.test:{}\r\n{URLLIB}\r\n", site.port);
    assert!(beats(gate.get(&site.url("/")).tls().await, &request).await >= 2);
}

#[tokio::test]
async fn only_http_1_1_without_a_body_gets_beats_and_only_as_the_settings_say() {
    let java = "User-Agent: Java-http-client/17\r\n";
    let replaced = "client = [{ name = 'a', user_agent = 'OtterBot/2.0' }]";
    for (settings, version, rest, has_beat) in [
        ("", "1.1", URLLIB, true),
        ("", "1.1", java, false),
        ("", "1.0", URLLIB, false),
        (replaced, "1.1", URLLIB, true),
        ("pacing.heartbeat = false", "1.1", URLLIB, false),
        ("pacing.heartbeat = true", "1.1", java, true),
        ("pacing.heartbeat = true", "1.1", "Content-Length: 2\r\n", false),
        (
            "pacing.heartbeat = true\nclient = [{ name = 'a', heartbeat = 'auto' }]",
            "1.1",
            java,
            false,
        ),
    ] {
        let (site, gate) = (holding(Site::http("").await, 400).await, Gate::start(settings));
        site.set("/", reply(200, "").after(200));
        let request = format!("PUT {} HTTP/{version}\r\n{rest}\r\n\r\n", site.url("/"));
        let beats = beats(TcpStream::connect(gate.address).await.unwrap(), &request).await;
        assert_eq!(beats > 0, has_beat, "{settings} {request}");
    }
}
