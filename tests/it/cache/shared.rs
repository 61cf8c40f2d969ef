//! Gates on one state directory: one fetch among them, and none held up by another.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use nix::sys::signal::Signal;
use tempfile::tempdir;
use tokio::io::AsyncWriteExt;
use tokio::sync::Notify;
use tokio::task::JoinHandle;

use super::RULES;
use crate::support::{
    Gate, Reply, Server, Site, closed_port, eventually, pause, raw_site, read_head, reply, together,
};

/// Longer than any test waits, so a request that is answered has not waited for this.
const LONG_TIMEOUT: &str = "robots.fetch_timeout = '5m'";

/// A gate with a log of its own, which has yet to be started.
fn prepare(state: &Path, settings: &str) -> Gate {
    Gate::prepare(&format!("state_dir = {state:?}\naudit.path = 'audit.jsonl'\n{settings}"))
}

/// Starts the gates at the same moment.
fn start<const N: usize>(state: &Path, settings: &str) -> [Gate; N] {
    let mut gates = [(); N].map(|()| prepare(state, settings));
    thread::scope(|scope| {
        for gate in &mut gates {
            scope.spawn(|| gate.serve());
        }
    });
    gates
}

async fn assert_all_refuse(gates: &[Gate], url: &str) {
    for reply in together(gates.iter().map(|gate| gate.get(url))).await {
        assert_eq!(reply.outcome(), (403, "robots_disallowed"));
    }
}

/// Takes the locks that a gate may have when it is suspended, until the result is dropped.
fn hold_locks(state: &Path) -> impl Sized + use<> {
    let db = rusqlite::Connection::open(state.join("store.db")).unwrap();
    db.execute_batch("BEGIN IMMEDIATE").unwrap();
    (db, hold_file(&state.join(".lock")))
}

fn hold_file(path: &Path) -> File {
    let file = File::create(path).unwrap();
    file.lock().unwrap();
    file
}

/// A site that holds back its first answer, which has no rules. Every later answer is [`RULES`].
struct HeldSite {
    url: String,
    asked: Arc<Notify>,
    release: Arc<Notify>,
}

impl HeldSite {
    async fn start(first_status: u16) -> Self {
        let (asked, release) = (Arc::new(Notify::new()), Arc::new(Notify::new()));
        let (signals, was_asked) = ((asked.clone(), release.clone()), AtomicBool::new(false));
        let port = raw_site(move |mut stream| {
            let (asked, release) = signals.clone();
            let is_first = !was_asked.swap(true, Relaxed);
            async move {
                read_head(&mut stream).await;
                if is_first {
                    asked.notify_one();
                    release.notified().await;
                }
                let (status, body) = if is_first { (first_status, "# old") } else { (200, RULES) };
                let head = format!("HTTP/1.1 {status} X\r\nConnection: close\r\n");
                let response = format!("{head}Content-Length: {}\r\n\r\n{body}", body.len());
                let _ = stream.write_all(response.as_bytes()).await;
            }
        });
        Self { url: format!("http://a.test:{}/x", port.await), asked, release }
    }

    async fn suspend_in_fetch(&self, gate: &Gate) -> JoinHandle<Reply> {
        let call = tokio::spawn(gate.get(&self.url).into_future());
        self.asked.notified().await;
        gate.suspend();
        call
    }

    /// The first gate is suspended while the second fetches, and the third asks last.
    async fn assert_newer_rules_hold(&self, [woken, other, later]: &[Gate; 3]) {
        let refused = (403, "robots_disallowed");
        let call = self.suspend_in_fetch(woken).await;
        self.release.notify_one();
        assert_eq!(other.get(&self.url).await.outcome(), refused);
        woken.signal(Signal::SIGCONT);
        assert_eq!(call.await.unwrap().outcome(), refused);
        assert_eq!(later.get(&self.url).await.outcome(), refused);
    }
}

#[tokio::test]
async fn twelve_gates_that_start_and_ask_at_once_fetch_each_file_once() {
    let (state, site) = (tempdir().unwrap(), Site::http("").await);
    let files = ["/robots.txt", "/.well-known/tdmrep.json", "/ai.txt"];
    site.set(files[0], reply(200, RULES).after(500));
    site.set(files[1], reply(200, "[]").after(500));
    site.set(files[2], reply(404, "").after(500));
    let gates = start::<12>(state.path(), "purposes = ['ai-train']");
    let replies = together(gates.iter().map(|gate| gate.get(&site.url("/")))).await;
    assert!(replies.iter().all(|reply| reply.status == 200), "{replies:?}");
    assert_eq!(files.map(|file| site.count(file)), [1; 3]);
}

#[tokio::test]
async fn an_expired_file_is_fetched_again_once() {
    let (state, site) = (tempdir().unwrap(), Site::http("").await);
    // Only the first answer, that there is no file, has a short lifetime.
    site.set("/robots.txt", reply(404, ""));
    let gates = start::<4>(state.path(), "robots.miss_ttl = '2s'");
    together(gates.iter().map(|gate| gate.get(&site.url("/")))).await;
    site.set("/robots.txt", reply(200, RULES).after(500));
    let before = site.robots_fetches();
    let all_refuse = async || {
        let replies = together(gates.iter().map(|gate| gate.get(&site.url("/x")))).await;
        replies.iter().all(|reply| reply.status == 403).then_some(())
    };
    eventually("the new rules", all_refuse).await;
    assert_eq!(site.robots_fetches(), before + 1);
}

#[tokio::test]
async fn a_slow_site_is_not_taken_for_a_suspended_gate() {
    let (state, site) = (tempdir().unwrap(), Site::http("").await);
    site.set("/robots.txt", reply(200, RULES).after(6000));
    assert_all_refuse(&start::<3>(state.path(), LONG_TIMEOUT), &site.url("/x")).await;
    assert_eq!(site.robots_fetches(), 1);
}

#[tokio::test]
async fn one_gate_takes_over_the_fetch_of_a_gate_that_is_killed_or_suspended() {
    for signal in [Signal::SIGKILL, Signal::SIGSTOP] {
        let (state, site) = (tempdir().unwrap(), Site::http("").await);
        site.set("/robots.txt", reply(200, RULES).after(600_000));
        let [first, others @ ..] = start::<4>(state.path(), LONG_TIMEOUT);
        let request = format!("GET {} HTTP/1.1\r\nHost: a.test\r\n\r\n", site.url("/x"));
        tokio::select! {
            answer = first.raw(request) => panic!("{answer}"),
            () = site.await_request("/robots.txt") => first.signal(signal),
        }
        site.set("/robots.txt", reply(200, RULES).after(500));
        assert_all_refuse(&others, &site.url("/x")).await;
        assert_eq!(site.robots_fetches(), 2, "{signal}");
    }
}

#[tokio::test]
async fn a_woken_gate_uses_the_newer_entry_and_does_not_replace_it() {
    for late_status in [200, 503] {
        let (state, site) = (tempdir().unwrap(), HeldSite::start(late_status).await);
        site.assert_newer_rules_hold(&start(state.path(), LONG_TIMEOUT)).await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_woken_gate_does_not_replace_its_fleets_newer_entry() {
    let (server, site) = (Server::start().await, HeldSite::start(200).await);
    site.assert_newer_rules_hold(&server.gates("robots.fetch_timeout = '5s'")).await;
}

#[tokio::test]
async fn a_time_out_after_a_suspension_is_not_held_against_the_site() {
    let site = HeldSite::start(200).await;
    let gate = Gate::start("robots.fetch_timeout = '5s'");
    let call = site.suspend_in_fetch(&gate).await;
    // Only a stop of over 2 s counts as a suspension. The first fetch is never answered.
    pause(2500).await;
    gate.signal(Signal::SIGCONT);
    assert_eq!(call.await.unwrap().outcome(), (403, "robots_disallowed"));
}

#[tokio::test]
async fn a_failure_of_one_gates_own_making_binds_only_gates_like_it() {
    let parent = Site::http("").await;
    parent.set("/robots.txt", reply(407, ""));
    for broken in [
        format!("upstream.parent = 'http://127.0.0.1:{}'", closed_port()),
        format!("upstream.parent = '{}'", parent.url_at("127.0.0.1", "")),
        format!("upstream.hosts = {{ '*.test' = '127.0.0.1:{}' }}", closed_port()),
        "robots.fetch_timeout = '500ms'".into(),
        "upstream.read_timeout = '500ms'".into(),
    ] {
        let (state, site) = (tempdir().unwrap(), Site::http("").await);
        site.set("/robots.txt", reply(200, RULES).after(600_000));
        let gates = start::<2>(state.path(), &broken);
        for gate in &gates {
            assert_eq!(gate.get(&site.url("/")).await.outcome(), (503, "robots_unreachable"));
        }
        site.set("/robots.txt", reply(200, RULES));
        let [healthy] = start(state.path(), "");
        assert_eq!(healthy.get(&site.url("/")).await.status, 200, "{broken}");
        let log = std::fs::read_to_string(gates[1].path("audit.jsonl")).unwrap();
        assert!(!log.contains(r#""event":"fetch""#), "{broken}");
    }
}

#[tokio::test]
async fn a_redirect_that_one_gate_may_not_follow_does_not_close_the_site_for_another() {
    let (state, site) = (tempdir().unwrap(), Site::http("").await);
    site.set("/robots.txt", reply(302, "").header("location", &site.url("/rules")));
    site.set("/rules", reply(200, RULES));
    let url = site.url_at("127.0.0.1", "/x");
    let [narrow] = start(state.path(), "upstream.allow = []");
    assert_eq!(narrow.get(&url).await.outcome(), (503, "robots_unreachable"));
    assert_all_refuse(&start::<1>(state.path(), ""), &url).await;
}

#[tokio::test]
async fn a_certificate_that_one_gate_distrusts_does_not_close_the_site_for_another() {
    let (state, site) = (tempdir().unwrap(), Site::https(RULES).await);
    let [trusting] = start(state.path(), "");
    let mut distrusting = prepare(state.path(), "");
    std::fs::copy(trusting.ca_path(), distrusting.path("site-ca.pem")).unwrap();
    distrusting.serve();
    assert_eq!(distrusting.get(&site.url("/")).await.status, 502);
    assert_eq!(trusting.get(&site.url("/")).await.status, 200);
}

#[tokio::test]
async fn gates_start_share_fetches_and_keep_what_they_cite_while_the_store_is_locked() {
    let (state, site) = (tempdir().unwrap(), Site::http("").await);
    site.set("/robots.txt", reply(200, format!("{RULES}Crawl-delay: 3600\n")).after(500));
    let [mut maker] = start(state.path(), "");
    maker.stop().await;
    let locks = hold_locks(state.path());

    let mut gates = start::<3>(state.path(), "");
    assert_all_refuse(&gates, &site.url("/x")).await;
    assert_eq!(gates[0].get(&site.url("/")).await.status, 200);
    assert!(gates[0].stop().await.success());
    gates.iter_mut().for_each(Gate::kill);

    let check = async |gate: &mut Gate| {
        gate.stdout(&["audit", "verify", "--replay"]);
        gate.serve();
        assert_eq!(gate.get(&site.url("/")).await.outcome(), (429, "rate_limited"));
        assert_eq!(site.robots_fetches(), 1);
    };
    check(&mut gates[1]).await;
    drop(locks);
    let spool = state.path().join("store.spool-v1");
    eventually("the spool to empty", async || (!spool.exists()).then_some(())).await;
    check(&mut gates[2]).await;
}

#[tokio::test]
async fn a_process_suspended_while_it_sets_up_the_directory_holds_up_no_gate_or_command() {
    let (state, site) = (tempdir().unwrap(), Site::http(RULES).await);
    let _lock = hold_file(&state.path().join(".lock"));
    let gates = start::<3>(state.path(), "");
    assert_all_refuse(&gates, &site.url("/x")).await;
    let _lock = hold_file(&state.path().join(".lock"));
    gates[0].site("block b.test");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_gate_goes_on_wherever_a_busy_neighbour_is_suspended() {
    let (state, site) = (tempdir().unwrap(), Site::http("").await);
    site.on("/robots.txt", |seen| reply(200, format!("{RULES}# {}", seen.header("host"))));
    let [busy, other] = start(state.path(), "").map(Arc::new);
    let is_done = Arc::new(AtomicBool::new(false));
    let crawlers = [0, 1, 2, 3].map(|crawler| {
        let (busy, site, is_done) = (busy.clone(), site.clone(), is_done.clone());
        tokio::spawn(async move {
            for host in (0..).take_while(|_| !is_done.load(Relaxed)) {
                let url = site.url_at(&format!("busy{crawler}-{host}.test"), "/x");
                assert_eq!(busy.get(&url).await.status, 403);
            }
        })
    });
    let probe = rusqlite::Connection::open(state.path().join("store.db")).unwrap();
    probe.busy_timeout(Duration::from_millis(50)).unwrap();
    // Only a few suspensions in a hundred come in the middle of a write.
    for round in 0..300 {
        busy.signal(Signal::SIGSTOP);
        let reply = other.get(&site.url_at(&format!("other{round}.test"), "/")).await;
        let had_the_lock = probe.execute_batch("BEGIN IMMEDIATE; ROLLBACK").is_err();
        busy.signal(Signal::SIGCONT);
        assert_eq!(reply.status, 200);
        if had_the_lock {
            break;
        }
    }
    is_done.store(true, Relaxed);
    for crawler in crawlers {
        crawler.await.unwrap();
    }
    for gate in [busy, other] {
        gate.stdout(&["audit", "verify", "--replay"]);
    }
}
