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

const TRAINING: &str = "purposes = ['ai-train']\npacing.concurrency = 1000";
/// `max_wait` shortens the time for which a page is held.
const IMPATIENT: &str = "purposes = ['ai-train']\npacing.max_wait = '2s'";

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
async fn a_tag_that_follows_the_body_tag_later_is_refused() {
    let (mut site, gate) = (ManualSite::start().await, Gate::start(TRAINING));
    let mut visit = site.visit(&gate, "", "text/html").await;
    visit.send("<body><p>text").await;
    pause(200).await;
    visit.send(NOAI).await;
    visit.send("").await;
    assert_eq!(visit.response().await.status(), 403);
}

#[tokio::test]
async fn a_page_with_no_length_is_held_to_its_end() {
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
        visit.send(NOAI).await;
        let response = visit.response().await;
        visit.send("").await;
        assert_eq!(response.collect().await.unwrap().to_bytes(), NOAI, "{settings}");
    }
}

#[tokio::test]
async fn a_page_that_is_too_slow_to_hold_streams_and_is_cut_before_its_reservation() {
    let (mut site, gate) = (ManualSite::start().await, Gate::start(IMPATIENT));
    let start = Instant::now();
    let mut visit = site.visit(&gate, "", "text/html").await;
    visit.send("<p>first").await;
    let mut body = visit.response().await.into_body();
    assert!(start.elapsed() >= Duration::from_secs(2));
    assert_eq!(body.frame().await.unwrap().unwrap().into_data().unwrap(), "<p>first");
    visit.send("<p>second").await;
    assert_eq!(body.frame().await.unwrap().unwrap().into_data().unwrap(), "<p>second");
    visit.send(&format!("{NOAI}<p>third")).await;
    assert!(body.frame().await.unwrap().is_err());
    assert_eq!(response_to(&gate, "/page").await["withheld"], true);
}

#[tokio::test]
async fn a_page_that_is_cut_short_reaches_the_client_as_cut_short() {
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
async fn stalled_pages_keep_no_other_from_being_scanned() {
    let (mut site, gate) = (ManualSite::start().await, Gate::start(TRAINING));
    let mut stalled = Vec::new();
    for _ in 0..200 {
        let mut visit = site.visit(&gate, "", "text/html").await;
        visit.send(&" ".repeat(33 * 1024)).await;
        stalled.push(visit);
    }
    let mut reserved = site.visit(&gate, "/reserved", "text/html").await;
    reserved.send(&(" ".repeat(150 * 1024) + NOAI)).await;
    reserved.send("").await;
    assert_eq!(reserved.response().await.status(), 403);
}

#[tokio::test]
async fn a_page_that_finds_no_room_is_refused_and_never_passed() {
    // Each of these needs room for two of Brotli's windows, and a site's share has that three times.
    let labels = "text/html\r\nContent-Encoding: br, br";
    let (mut site, gate) = (ManualSite::start().await, Gate::start(IMPATIENT));
    let mut visits = Vec::new();
    for _ in 0..4 {
        visits.push(site.visit(&gate, "", labels).await);
    }
    let mut responses = Vec::new();
    for visit in &mut visits {
        responses.push(visit.response().await);
    }
    responses.sort_by_key(Response::status);
    assert_eq!(Vec::from_iter(responses.iter().map(Response::status)), [200, 200, 200, 503]);
    assert_eq!(responses[3].headers()["crawlgate-reason"], "overloaded");
}
