//! Every figure of a report beside the sites' own logs, after a crawl that has a little of all: a
//! gate and several runs on one state directory, a page's subresources, retries after 429, a tunnel,
//! a changed Crawl-delay, redirects of robots.txt and a kill.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::SystemTime;

use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::report;
use crate::crawlers;
use crate::run::Run;
use crate::support::*;

const SETTINGS: &str = "site = [
    { hosts = ['b.test'], tunnel = 'pinned' }, { hosts = ['*.test'] }, { hosts = ['*'], block = true },
]";
const RULES: &str = "User-agent: *\nDisallow: /private\nCrawl-delay: 0.2";
const IMAGES: [&str; 4] = ["/1.png", "/2.png", "/3.png", "/private/4.png"];

struct Crawl {
    gate: Gate,
    /// By host.
    sites: BTreeMap<&'static str, Site>,
}

/// A line of a site's own log.
struct Line {
    host: &'static str,
    seen: Seen,
    status: u16,
    bytes: usize,
    /// The site got this target before, as the same request.
    is_retry: bool,
    /// No retry followed.
    is_last: bool,
}

#[tokio::test]
async fn every_figure_is_that_of_the_sites_own_logs() {
    let crawl = Crawl::start().await;
    let (browser, shop) = (Run::start(&crawl.gate, &[]), &crawl.sites["a.test"]);
    browser.get(&shop.url("/")).await;
    together(IMAGES.map(|it| browser.get(&shop.url(it)).header("sec-fetch-dest", "image"))).await;
    browser.finish();
    crawl.finish_and_compare().await;
}

#[tokio::test]
#[ignore = "needs the clients that tests/crawlers/install.sh installs"]
async fn every_figure_is_that_of_the_sites_own_logs_with_a_real_browser() {
    let crawl = Crawl::start().await;
    std::fs::write(crawl.gate.path("browse.py"), include_str!("../../crawlers/browse.py")).unwrap();
    let (url, script) = (crawl.sites["a.test"].url("/"), crawlers::recipe("Playwright"));
    let output = crawlers::shell(&crawl.gate, &url, "Playwright", &script);
    assert!(output.status.success(), "{output:?}");
    crawl.finish_and_compare().await;
}

#[tokio::test]
async fn the_answer_of_a_host_that_robots_txt_redirects_to_is_that_hosts_own() {
    for path in ["/robots.txt", "/rules.txt?token=hush"] {
        let (gate, site) = (Gate::start("pacing.retries = 0"), Site::http("").await);
        let target = Site::http("").await;
        let location = target.url_at("b.test", path);
        site.set("/robots.txt", reply(301, "").header("location", &location));
        target.set(path, reply(500, ""));
        assert_eq!(gate.get(&site.url("/")).await.status, 503);

        let fetched = |url: String, status| json!([{ "url": url, "status": status, "fetches": 1 }]);
        let own = report(&gate, &["--host", "a.test"]);
        assert_eq!(own["own_fetches"], fetched(site.url("/robots.txt"), "301"));
        let why = own["requests"][0]["why"].as_str().unwrap();
        assert!(why.contains("redirect to [another host], that host answered 500"), "{why}");
        let other = ["--host", "b.test", "--since", "1h"];
        let masked = location.replace("hush", "REDACTED");
        assert_eq!(report(&gate, &other)["own_fetches"], fetched(masked, "500"));
        for command in ["report", "log"] {
            let (_, out, said) = gate.cli(&[&["audit", command], &other[..]].concat());
            let text = out + &said;
            assert!(text.contains("No crawler made") && !text.contains("spelling"), "{text}");
        }
    }
}

/// The status and the body of the answer to a target that was asked for `before` times.
fn answer(target: &str, before: usize) -> (u16, String) {
    match target {
        "/" => (200, IMAGES.map(|it| format!("<img src={it}>")).concat()),
        "/busy-once" if before == 0 => (429, "later".into()),
        "/busy" => (429, "later".into()),
        _ => (200, format!("page {target}")),
    }
}

impl Crawl {
    async fn start() -> Self {
        let sites = BTreeMap::from([
            ("a.test", Site::https(RULES).await),
            ("b.test", Site::https(RULES).await),
            ("busy.test", Site::http("").await),
            ("changing.test", Site::http("User-agent: *\nAllow: /").await),
            ("slow.test", Site::http("User-agent: *\nCrawl-delay: 60").await),
        ]);
        sites["a.test"].set("/", reply(200, answer("/", 0).1).header("content-type", "text/html"));
        sites["slow.test"].set("/hangs", reply(200, "").after(3_600_000));
        let redirect = |to: &str| reply(301, "").header("location", to);
        let shared = sites["a.test"].url_at("a.test", "/robots.txt");
        sites["busy.test"].set("/robots.txt", redirect("/moved.txt"));
        sites["busy.test"].set("/moved.txt", reply(404, ""));
        sites["b.test"].set("/robots.txt", redirect(&shared));
        for target in ["/busy", "/busy-once"] {
            let asked = AtomicUsize::new(0);
            sites["busy.test"].on(target, move |_| {
                let (status, body) = answer(target, asked.fetch_add(1, Ordering::Relaxed));
                reply(status, body).header("retry-after", "1")
            });
        }
        Self { gate: Gate::start(SETTINGS), sites }
    }

    fn url(&self, host: &str, path: &str) -> String {
        self.sites[host].url_at(host, path)
    }

    async fn finish_and_compare(mut self) {
        let runs = [(); 2].map(|()| Run::start(&self.gate, &[]));
        tokio::join!(self.share_a_site(&runs), self.be_told_to_wait(&runs[0]), self.use_tunnels());
        self.meet_a_new_delay().await;
        drop(runs.map(Run::finish));
        let unanswered = self.be_killed().await;

        let report = report(&self.gate, &[]);
        let lines = self.site_logs();
        self.compare_counts(&report, &lines);
        self.compare_own_fetches(&report);
        self.compare_gaps(&report, &lines);
        let lost = self.gate.stdout(&["audit", "log", "--lost"]);
        let mut lost = Vec::from_iter(lost.lines());
        lost.sort_unstable();
        assert_eq!(lost, [&[self.url("busy.test", "/busy")][..], &unanswered].concat());
        assert_eq!(report["lost_urls"], lost.len());
    }

    async fn share_a_site(&self, [one, other]: &[Run; 2]) {
        let url = |path| self.url("a.test", path);
        let calls = [self.gate.get(&url("/g")), one.get(&url("/r1")), other.get(&url("/r2"))];
        together(calls.into_iter().chain([self.gate.get(&url("/private"))])).await;
    }

    async fn be_told_to_wait(&self, run: &Run) {
        assert_eq!(run.get(&self.url("busy.test", "/busy-once")).await.status, 200);
        assert_eq!(self.gate.get(&self.url("busy.test", "/busy")).await.status, 429);
    }

    async fn use_tunnels(&self) {
        for _ in 0..2 {
            let call = self.gate.get(&self.url("b.test", "/"));
            let mut tls = call.trusting(self.gate.path("site-ca.pem")).tls().await;
            let get = |more| format!("GET /inside HTTP/1.1\r\nHost: b.test\r\n{more}\r\n");
            let requests = ["", "", "Connection: close\r\n"].map(get).concat();
            tls.write_all(requests.as_bytes()).await.unwrap();
            tls.read_to_end(&mut Vec::new()).await.unwrap();
        }
        let has_ended = |it: &Value| it["status"].is_null();
        let ended = || self.gate.records("response").into_iter().filter(has_ended).count();
        eventually("the tunnels' ends", async || (ended() == 2).then_some(())).await;
    }

    async fn meet_a_new_delay(&self) {
        let get = |path| self.gate.get(&self.url("changing.test", path));
        together(["/before1", "/before2"].map(get)).await;
        self.sites["changing.test"].set("/robots.txt", reply(200, RULES));
        self.gate.stdout(&["cache", "clear", "changing.test"]);
        together(["/after1", "/after2"].map(get)).await;
    }

    /// Gives the URLs of the request in flight and of those in the queue.
    async fn be_killed(&mut self) -> [String; 3] {
        let urls = ["/hangs", "/queued1", "/queued2"].map(|path| self.url("slow.test", path));
        for url in &urls {
            tokio::spawn(self.gate.get(url).attempt());
            self.sites["slow.test"].await_request("/hangs").await;
        }
        let is_held = |url: &String| self.gate.records("held").iter().any(|it| it["url"] == *url);
        eventually("the holds", async || urls[1..].iter().all(is_held).then_some(())).await;
        let lost = self.gate.stdout(&["audit", "log", "--lost", "--host", "slow.test"]);
        assert_eq!(lost, "", "the gate is still running");
        self.gate.kill();
        urls
    }

    /// What the sites logged of the crawlers, but for what came through a tunnel.
    fn site_logs(&self) -> Vec<Line> {
        let mut lines = Vec::new();
        for (&host, site) in self.sites.iter().filter(|(host, _)| **host != "b.test") {
            let mut pages = site.pages();
            pages.retain(|seen| seen.target != "/moved.txt");
            pages.sort_by_key(|seen| seen.at);
            for (index, seen) in pages.iter().enumerate() {
                let same =
                    |them: &[Seen]| them.iter().filter(|it| it.target == seen.target).count();
                let (before, after) = (same(&pages[..index]), same(&pages[index + 1..]));
                let (status, body) = answer(&seen.target, before);
                let (status, bytes) =
                    if seen.target == "/hangs" { (0, 0) } else { (status, body.len()) };
                let (seen, is_retry, is_last) = (seen.clone(), before > 0, after == 0);
                lines.push(Line { host, seen, status, bytes, is_retry, is_last });
            }
        }
        lines
    }

    fn compare_counts(&self, report: &Value, lines: &[Line]) {
        let count = |test: &dyn Fn(&Line) -> bool| lines.iter().filter(|it| test(it)).count();
        let bytes = |test: &dyn Fn(&Line) -> bool| -> usize {
            lines.iter().filter(|it| it.is_last && test(it)).map(|it| it.bytes).sum()
        };
        assert_eq!(count(&|it| it.seen.target.ends_with(".png")), 3, "the images were loaded");
        for host in self.sites.keys().copied().filter(|host| *host != "b.test") {
            let row = row(report, "hosts", "host", host);
            let of_host = |it: &Line| it.host == host;
            assert_eq!(row["sent"], count(&|it| of_host(it) && !it.is_retry), "{row}");
            assert_eq!(row["retries"], count(&|it| of_host(it) && it.is_retry), "{row}");
            assert_eq!(row["bytes"], bytes(&of_host), "{row}");
            assert_eq!(row["refused_by_gate"], if host == "a.test" { 2 } else { 0 }, "{row}");

            let listed = super::report(&self.gate, &["--host", host])["requests"].take();
            let sent = listed.as_array().unwrap().iter().filter(|it| it["disposition"] == "sent");
            let mut sent = Vec::from_iter(sent.map(|it| it["url"].as_str().unwrap()));
            let logged = lines.iter().filter(|it| of_host(it) && !it.is_retry);
            let mut logged = Vec::from_iter(logged.map(|it| self.url(host, &it.seen.target)));
            sent.sort_unstable();
            logged.sort_unstable();
            assert_eq!(sent, logged);
        }
        // The site has each tunnel as one connection.
        let tunnelled = self.sites["b.test"].pages();
        let tunnels = tunnelled.chunk_by(|one, next| one.connection == next.connection).count();
        assert_eq!(row(report, "exemptions", "host", "b.test")["requests"], tunnels);
        let tunnel_bytes = row(report, "hosts", "host", "b.test")["bytes"].as_u64().unwrap();

        let sent = count(&|it| !it.is_retry) + tunnels;
        let dispositions = json!({
            "sent": sent, "refused": 2, "undecided": 2,
            "hung_up": 0, "from_cache": 0, "connect_failed": 0, "unsent": 0, "unprocessed": 0,
        });
        assert_eq!(report["dispositions"], dispositions);
        let totals = json!({
            "requests": sent + 4, "forwarded": sent, "refused": 2, "would_refuse": 0, "withheld": 0,
            "bytes": bytes(&|_| true) as u64 + tunnel_bytes,
        });
        assert_eq!(report["totals"], totals);
        assert_eq!(report["retries"], count(&|it| it.is_retry));
        assert_eq!(report["attempts"]["arrived"], lines.len() + tunnels);
        let answers = count(&|it| it.status == 429);
        let too_fast = json!([{ "host": "busy.test", "status": "429", "answers": answers }]);
        assert_eq!((&report["too_fast"], answers), (&too_fast, 4));
        for (status, name) in [(200, "200"), (429, "429"), (0, "unknown")] {
            let row = row(report, "statuses", "status", name);
            assert_eq!(row["requests"], count(&|it| it.is_last && it.status == status), "{row}");
            assert_eq!(row["bytes"], bytes(&|it| it.status == status), "{row}");
        }
        for table in ["clients", "matched_agents", "user_agents", "reasons"] {
            assert_eq!(sum(&report[table], "sent"), sent as u64, "{table}");
        }
        assert_eq!(sum(&report["timeline"]["steps"], "allowed"), sent as u64);
        assert_eq!(row(report, "rules", "rule", "Disallow: /private")["sent"], 0);
        for empty in ["closed_hosts", "down_hosts", "refusing_hosts", "gaps_between_gates"] {
            assert_eq!(report[empty], json!([]), "{empty}");
        }

        let csv = self.gate.stdout(&["audit", "report", "--csv"]);
        for host in report["hosts"].as_array().unwrap() {
            let figures = format!("{},{},{},", host["requests"], host["sent"], host["bytes"]);
            assert!(csv.contains(&format!("\n{},{figures}", host["host"].as_str().unwrap())));
        }
    }

    fn compare_own_fetches(&self, report: &Value) {
        let mut logged = Vec::new();
        for (&host, site) in &self.sites {
            for path in ["/robots.txt", "/moved.txt"].into_iter().filter(|it| site.count(it) > 0) {
                let status = match (host, path) {
                    (_, "/moved.txt") => "404",
                    ("b.test" | "busy.test", _) => "301",
                    _ => "200",
                };
                let url = self.url(host, path);
                logged.push(json!({ "url": url, "status": status, "fetches": site.count(path) }));
            }
        }
        let reported = report["own_fetches"].as_array().unwrap();
        assert_eq!(reported.len(), logged.len(), "{reported:?}");
        assert!(logged.iter().all(|row| reported.contains(row)), "{logged:?}\n{reported:?}");
    }

    fn compare_gaps(&self, report: &Value, lines: &[Line]) {
        // The gate stamps an attempt before the site does. The longest such lag bounds the error of
        // a gap, however busy the machine is.
        let assert_gap = |reported: &Value, host: &str, prefix: &str| {
            let lines = lines.iter().filter(|it| it.host == host);
            let stamped = self.times_on_record(host).into_iter().zip(lines);
            let stamped = stamped.filter(|(_, line)| line.seen.target.starts_with(prefix));
            let (lags, arrivals): (Vec<_>, Vec<_>) = stamped
                .map(|(time, it)| (it.seen.at.duration_since(time).unwrap(), it.seen.at))
                .unzip();
            let gaps = arrivals.windows(2).map(|it| it[1].duration_since(it[0]).unwrap());
            let Some(smallest) = gaps.min() else { return assert!(reported.is_null()) };
            let error = smallest.as_millis().abs_diff(reported.as_u64().unwrap().into());
            let lag = lags.into_iter().max().unwrap().as_millis();
            assert!(error <= lag + 2, "{host}: {reported} ms, but the site saw {smallest:?}");
        };
        for host in self.sites.keys().copied().filter(|host| *host != "b.test") {
            let row = row(report, "gaps", "host", host);
            assert_eq!(row["attempts"], lines.iter().filter(|it| it.host == host).count());
            assert_gap(&row["smallest_gap_ms"], host, "/");
        }
        for (host, prefix) in [("a.test", "/"), ("changing.test", "/after")] {
            let row = row(report, "crawl_delays", "host", host);
            assert_gap(&row["smallest_gap_ms"], host, prefix);
            assert_gap(&row["smallest_overall_gap_ms"], host, prefix);
            assert_eq!(row["kept"], row["smallest_gap_ms"].as_u64() >= Some(190), "{row}");
        }
        for host in ["b.test", "slow.test"] {
            let row = row(report, "crawl_delays", "host", host);
            assert!(row["kept"].is_null() && row["smallest_gap_ms"].is_null(), "{row}");
        }
    }

    /// When each attempt that was sent to `host` was put on record.
    fn times_on_record(&self, host: &str) -> Vec<SystemTime> {
        let filter = ["audit", "log", "--json", "--verdict", "allow", "--host", host];
        let mut times = Vec::new();
        for row in self.gate.stdout(&filter).lines().map(|it| it.parse::<Value>().unwrap()) {
            let attempts = row["retries"].as_array().into_iter().flatten().chain([&row]);
            let time = |it: &Value| humantime::parse_rfc3339(it["time"].as_str().unwrap()).unwrap();
            times.extend(attempts.map(time));
        }
        times.sort();
        times
    }
}

#[track_caller]
fn row<'a>(report: &'a Value, table: &str, key: &str, value: &str) -> &'a Value {
    let row = report[table].as_array().unwrap().iter().find(|row| row[key] == value);
    row.unwrap_or_else(|| panic!("{table} has no {value}: {}", report[table]))
}

fn sum(rows: &Value, key: &str) -> u64 {
    rows.as_array().unwrap().iter().map(|row| row[key].as_u64().unwrap()).sum()
}
