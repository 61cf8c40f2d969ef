//! Further attempts at a request: each is evaluated, paced and recorded before it leaves.

use std::sync::Arc;

use serde_json::Value;
use tokio::io::AsyncWriteExt;
use tokio::sync::{Mutex, mpsc, oneshot};
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout};

use crate::admin::Admin;
use crate::audit::assert_verify;
use crate::support::{Call, Gate, PATIENCE, Reply, eventually, raw_site, read_head};

/// Serves robots.txt, and hands each request for a page to the test.
struct ScriptedSite {
    url: String,
    requests: Mutex<mpsc::UnboundedReceiver<Attempt>>,
}

/// Dropping it closes the connection without a response.
struct Attempt {
    answer: oneshot::Sender<()>,
    is_on_reused_connection: bool,
}

impl ScriptedSite {
    async fn start(robots: &str) -> Self {
        let (sender, requests) = mpsc::unbounded_channel();
        let robots: Arc<str> = robots.into();
        let port = raw_site(move |mut tcp| {
            let (sender, robots) = (sender.clone(), robots.clone());
            async move {
                for before in 0.. {
                    let body = match read_head(&mut tcp).await {
                        head if head.is_empty() => break,
                        head if head.starts_with("GET /robots.txt") => &*robots,
                        _ => {
                            let (answer, answered) = oneshot::channel();
                            sender
                                .send(Attempt { answer, is_on_reused_connection: before > 0 })
                                .ok()?;
                            answered.await.map(|()| "page").ok()?
                        }
                    };
                    let response =
                        format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{body}", body.len());
                    tcp.write_all(response.as_bytes()).await.ok()?;
                }
                Some(())
            }
        });
        Self { url: format!("http://a.test:{}/page", port.await), requests: requests.into() }
    }

    /// Makes `call`, and gives its attempt on a connection that has been used before.
    async fn first_attempt(&self, gate: &Gate, call: Call) -> (JoinHandle<Reply>, Attempt) {
        gate.get(&self.url.replace("/page", "/robots.txt")).await;
        loop {
            let (reply, attempt) = (tokio::spawn(call.clone().into_future()), self.next().await);
            if attempt.is_on_reused_connection {
                return (reply, attempt);
            }
            // The connection had yet to reach the pool.
            attempt.answer.send(()).unwrap();
            reply.await.unwrap();
        }
    }

    async fn next(&self) -> Attempt {
        timeout(PATIENCE, self.requests.lock().await.recv()).await.unwrap().unwrap()
    }

    async fn saw_no_more(&self) -> bool {
        self.requests.lock().await.is_empty()
    }
}

#[tokio::test]
async fn a_retry_is_paced_and_on_record_before_the_site_sees_it() {
    let site = ScriptedSite::start("User-agent: *\nAllow: /page\nCrawl-delay: 1\n").await;
    let (mut gate, before) = (Gate::start("admin.listen = '127.0.0.1:0'"), Instant::now());
    let (reply, first) = site.first_attempt(&gate, gate.get(&site.url)).await;
    drop(first);
    let second = site.next().await;
    assert!(before.elapsed().as_millis() >= 1000);

    let (decision, retries) = (gate.records("decision").pop().unwrap(), gate.records("retry"));
    let [retry] = &retries[..] else { panic!("{retries:?}") };
    for field in ["id", "url", "agents", "rule", "robots_sha256"] {
        assert!(retry[field] == decision[field] && !retry[field].is_null(), "{field}: {retry}");
    }
    assert_eq!(retry["attempt"], 2);
    assert!(retry["cause"].as_str().unwrap().contains("closed a pooled connection"), "{retry}");

    second.answer.send(()).unwrap();
    assert_eq!(reply.await.unwrap().text(), "page");
    let admin = Admin::of(&gate);
    assert_eq!(admin.metric("crawlgate_retries_total").await, Some(1.0));
    assert_eq!(admin.status().await["retries"], 1);
    gate.stop().await;
    let of_request =
        |event| gate.records(event).iter().filter(|it| it["id"] == retry["id"]).count();
    assert_eq!([of_request("decision"), of_request("response")], [1, 1]);
    assert_verify(&gate, &["--replay"], 0, "unbroken");
}

#[tokio::test]
async fn a_retry_that_cannot_be_recorded_is_not_sent() {
    let (site, mut gate) = (ScriptedSite::start("").await, Gate::prepare("audit.path = 'pipe'"));
    nix::unistd::mkfifo(&gate.path("pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    let reader =
        tokio::net::unix::pipe::OpenOptions::new().open_receiver(gate.path("pipe")).unwrap();
    gate.serve();
    let (reply, first) = site.first_attempt(&gate, gate.get(&site.url)).await;
    drop((reader, first));
    assert_eq!(reply.await.unwrap().outcome(), (503, "audit_unavailable"));
    assert!(site.saw_no_more().await);
}

#[tokio::test]
async fn a_retry_is_evaluated_under_the_settings_of_its_moment() {
    let (site, gate) = (ScriptedSite::start("").await, Gate::start(""));
    let (reply, first) = site.first_attempt(&gate, gate.get(&site.url)).await;
    gate.reload("site = [{ hosts = ['a.test'], block = true }]").await;
    drop(first);
    assert_eq!(reply.await.unwrap().outcome(), (403, "site_blocked"));
    assert!(site.saw_no_more().await && gate.records("retry").is_empty());
    let says_why = |response: &Value| response["error"].to_string().contains("blocked");
    eventually("its record", async || gate.records("response").into_iter().find(says_why)).await;
}

#[tokio::test]
async fn a_request_that_is_not_safe_to_repeat_is_not_retried() {
    let (site, gate) = (ScriptedSite::start("").await, Gate::start(""));
    let (reply, first) = site.first_attempt(&gate, gate.get(&site.url).method("POST")).await;
    drop(first);
    assert_eq!(reply.await.unwrap().outcome(), (502, "upstream_failed"));
    assert!(site.saw_no_more().await);
}

#[tokio::test]
async fn a_new_connection_that_fails_ends_the_attempts() {
    let (site, gate) = (ScriptedSite::start("").await, Gate::start(""));
    let (reply, first) = site.first_attempt(&gate, gate.get(&site.url)).await;
    drop(first);
    drop(site.next().await);
    assert_eq!(reply.await.unwrap().outcome(), (502, "upstream_failed"));
    assert!(site.saw_no_more().await);
    assert_eq!(gate.records("retry").len(), 1);
}
