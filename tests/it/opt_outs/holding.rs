//! Pages that arrive slowly, or never end.

use std::time::Duration;

use http::Response;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout};

use super::pages::{NOAI, response_to};
use crate::support::{Gate, PATIENCE, pause, raw_site, read_head};

const TRAINING: &str = "purposes = ['ai-train']\npacing.concurrency = 200";
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);

/// A site whose pages the test writes, chunk by chunk.
struct ManualSite {
    port: u16,
    requests: mpsc::UnboundedReceiver<TcpStream>,
}

/// One request, from both ends.
struct Visit {
    site: TcpStream,
    client: JoinHandle<hyper::Result<Response<Incoming>>>,
}

impl ManualSite {
    async fn start() -> Self {
        let (sender, requests) = mpsc::unbounded_channel();
        let port = raw_site(move |mut stream| {
            let sender = sender.clone();
            async move {
                if read_head(&mut stream).await.starts_with("GET /page") {
                    return sender.send(stream).unwrap();
                }
                let missing = b"HTTP/1.1 404 Not Found\r\nConnection: close\r\n\r\n";
                let _ = stream.write_all(missing).await;
            }
        });
        Self { port: port.await, requests }
    }

    /// Asks for `/page` and `name`, and answers with the response's head.
    async fn visit(&mut self, gate: &Gate, name: &str, content_type: &str) -> Visit {
        let call = gate.get(&format!("http://a.test:{}/page{name}", self.port));
        let client = tokio::spawn(call.stream());
        let mut site = timeout(PATIENCE, self.requests.recv()).await.unwrap().unwrap();
        let fields = "Transfer-Encoding: chunked\r\nConnection: close";
        let head = format!("HTTP/1.1 200 OK\r\nContent-Type: {content_type}\r\n{fields}\r\n\r\n");
        site.write_all(head.as_bytes()).await.unwrap();
        Visit { site, client }
    }
}

impl Visit {
    /// An empty chunk ends the page. The gate may have hung up.
    async fn send(&mut self, chunk: &str) {
        let _ = self.site.write_all(format!("{:x}\r\n{chunk}\r\n", chunk.len()).as_bytes()).await;
    }

    async fn response(&mut self) -> Response<Incoming> {
        timeout(PATIENCE, &mut self.client).await.unwrap().unwrap().unwrap()
    }
}

#[tokio::test]
async fn a_page_streams_from_its_body_tag_on() {
    let (mut site, gate) = (ManualSite::start().await, Gate::start(TRAINING));
    let mut visit = site.visit(&gate, "", "text/html").await;
    let head = " ".repeat(5000) + "<bo";
    visit.send(&head).await;
    pause(200).await;
    visit.send("dy>").await;
    let body = visit.response().await.into_body();
    visit.send(NOAI).await;
    visit.send("").await;
    assert_eq!(body.collect().await.unwrap().to_bytes(), format!("{head}dy>{NOAI}"));
    assert!(response_to(&gate, "/page").await["unscanned"].is_null());
}

#[tokio::test]
async fn a_page_with_no_body_tag_and_no_length_is_held_to_its_end() {
    let (mut site, gate) = (ManualSite::start().await, Gate::start(TRAINING));
    let mut visit = site.visit(&gate, "", "text/html").await;
    visit.send("<p>all").await;
    pause(100).await;
    visit.send("").await;
    assert_eq!(visit.response().await.collect().await.unwrap().to_bytes(), "<p>all");
    let record = response_to(&gate, "/page").await;
    assert!(record["unscanned"].is_null() && record["error"].is_null(), "{record}");
}

#[tokio::test]
async fn a_tag_that_drips_is_refused_without_waiting_for_the_rest() {
    let (mut site, gate) = (ManualSite::start().await, Gate::start(TRAINING));
    let mut visit = site.visit(&gate, "", "text/html").await;
    for at in 0..NOAI.len() {
        visit.send(&NOAI[at..=at]).await;
        pause(10).await;
    }
    assert_eq!(visit.response().await.status(), 403);
    assert!(response_to(&gate, "/page").await["unscanned"].is_null());
}

#[tokio::test]
async fn other_types_and_other_purposes_are_not_held() {
    let mut site = ManualSite::start().await;
    for (settings, content_type) in
        [(TRAINING, "text/plain"), ("purposes = ['search']", "text/html"), ("", "text/html")]
    {
        let gate = Gate::start(settings);
        let mut visit = site.visit(&gate, "", content_type).await;
        let response = visit.response().await;
        visit.send("").await;
        response.collect().await.unwrap();
        // A page that was held would have come only by the time-out.
        assert!(response_to(&gate, "/page").await["unscanned"].is_null(), "{settings}");
    }
}

#[tokio::test]
async fn a_head_that_drips_for_ever_passes_after_ten_seconds() {
    let (mut site, gate) = (ManualSite::start().await, Gate::start(TRAINING));
    let (start, mut sent) = (Instant::now(), 0);
    let mut visit = site.visit(&gate, "", "text/html").await;
    while !visit.client.is_finished() {
        assert!(start.elapsed() < PATIENCE);
        visit.send("x").await;
        sent += 1;
        pause(50).await;
    }
    assert!(start.elapsed() >= HEAD_TIMEOUT);
    visit.send("").await;
    assert_eq!(visit.response().await.collect().await.unwrap().to_bytes(), "x".repeat(sent));
    assert_eq!(response_to(&gate, "/page").await["unscanned"], "timeout");
}

#[tokio::test]
async fn a_head_that_is_cut_short_reaches_the_client_as_cut_short() {
    let (mut site, gate) = (ManualSite::start().await, Gate::start(TRAINING));
    let mut visit = site.visit(&gate, "", "text/html").await;
    visit.send("<head>").await;
    visit.site.shutdown().await.unwrap();
    let mut body = visit.response().await.into_body();
    assert_eq!(body.frame().await.unwrap().unwrap().into_data().unwrap(), "<head>");
    assert!(body.frame().await.unwrap().is_err());
    assert_eq!(response_to(&gate, "/page").await["unscanned"], "cut_short");
}

#[tokio::test]
async fn long_heads_beyond_the_bound_wait_their_turn_and_hold_up_no_ordinary_page() {
    const LARGE_SLOTS: usize = 128;
    let (mut site, gate) = (ManualSite::start().await, Gate::start(TRAINING));
    let (start, long_head) = (Instant::now(), " ".repeat(33 * 1024));
    let mut stalled = Vec::new();
    for _ in 0..=LARGE_SLOTS {
        let mut visit = site.visit(&gate, "", "text/html").await;
        visit.send(&long_head).await;
        stalled.push(visit);
    }
    let mut ordinary = site.visit(&gate, "/ordinary", "text/html").await;
    ordinary.send(NOAI).await;
    assert_eq!(ordinary.response().await.status(), 403);

    for visit in &mut stalled {
        assert_eq!(visit.response().await.status(), 200);
    }
    // The last to get a slot had its own ten seconds, less what its first bytes took.
    assert!(start.elapsed() >= HEAD_TIMEOUT.mul_f64(1.5));
    drop(stalled);
    let records = gate.await_records("response", LARGE_SLOTS + 2).await;
    assert_eq!(records.iter().filter(|it| it["unscanned"] == "timeout").count(), LARGE_SLOTS + 1);
}
