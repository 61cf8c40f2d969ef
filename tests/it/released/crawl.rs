//! One short crawl that makes a gate emit every kind of record, refusal and metric.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use nix::libc::RLIM_INFINITY;
use serde_json::json;

use super::list::List;
use super::{command, records, stdout};
use crate::admin::{Admin, limit_file_size};
use crate::support::{Call, Gate, Reply, Site, closed_port, eventually, pause, reply, together};

pub const SHOP_ROBOTS: &str = "User-agent: OtterBot\nDisallow: /cart\nAllow: /cart/help\n\
                               Sitemap: http://shop.test/map.xml\n";
pub const SHOP_ETAG: &str = "\"v1\"";
pub const SHOP_TDMREP: &str = r#"[{"location": "/reserved/", "tdm-reservation": 1}]"#;
pub const ORDERS: [&str; 6] = [
    "block ordered.test",
    "block partly.test --path /cart",
    "slow slowed.test --delay 24h",
    "block lifted.test",
    "lift lifted.test",
    "resume resumed.test",
];
/// RFC 9309 makes this one group, and draft-ietf-aipref-attach two.
const NEWS_ROBOTS: &str = "User-agent: *\nContent-Usage: train-ai=n\n\
                           User-agent: FriendBot\nContent-Usage: /news/ train-ai=y\n";
const CLIENTS: &str = "client = [
    { name = 'otter', password = 'o', purposes = ['ai-train'] },
    { name = 'trial', password = 't', purposes = ['search'], mode = 'report', pace_subresources = false },
]";
const SITES: &str = "site = [
    { hosts = 'blocked.test', block = true },
    { hosts = ['ours.test', 'closed.test'], exempt = 'our own site' },
    { hosts = '*queue.test', exempt = 'our own site', delay = '4m' },
    { hosts = 'b.test', tunnel = 'its client pins the certificate' },
    { hosts = 'closed-door.test', max_refusals = 1 },
    { hosts = 'self-signed.test', insecure = 'its certificate cannot be renewed' },
]";
/// The period is long, so that a crawl and the tests of its state hardly ever span two.
pub const BUDGET_SITE: &str = "{ hosts = 'budget.test', max_requests = 1, budget_period = '365d' }";

#[derive(Default)]
pub struct Emitted {
    audit: List,
    refusals: List,
    admin: List,
    metrics: List,
    json_output: List,
}

struct Crawl {
    gate: Gate,
    emitted: Emitted,
}

/// Gives the stopped gate, with its state directory.
pub async fn run(binary: &Path) -> (Gate, Emitted) {
    let changing = Site::http("").await;
    let base = settings(&changing).await;
    let with = |more: &str| format!("{base}\n{CLIENTS}\n{more}");
    let mut crawl = Crawl { gate: Gate::prepare(&with("")), emitted: Emitted::default() };
    stdout(binary, &crawl.gate, "identity keygen otter.key");
    crawl.serve(binary);
    crawl.fetch_pages().await;
    crawl.misbehave().await;
    crawl.meet_limits().await;
    crawl.give_orders(binary).await;
    crawl.gate.reload(&with("robots.ttl = '1s'")).await;
    crawl.outlive_an_entry(&changing).await;
    crawl.gate.reload(&with("")).await;
    crawl.fill_the_queue().await;
    crawl.fill_the_disk().await;
    assert!(crawl.gate.stop().await.success());

    let log = File::options().append(true).open(crawl.gate.path("state/audit.jsonl"));
    log.unwrap().write_all(br#"{"v":1,"seq":"#).unwrap();
    let fleet = format!("fleet.url = 'redis://127.0.0.1:{}'", closed_port());
    crawl.gate.configure(&with(&fleet));
    crawl.serve(binary);
    crawl.get("http://shop.test/").await;
    crawl.gate.reload(&with(&format!("{fleet}\nfleet.on_outage = 'local'"))).await;
    crawl.get("http://shop.test/").await;
    crawl.scrape().await;
    crawl
        .gate
        .reload(&format!(
            "{base}\n{fleet}\nclient = [{{ name = 'far', networks = '192.0.2.0/24' }}]"
        ))
        .await;
    crawl.send(crawl.gate.get("http://shop.test/")).await;
    assert!(crawl.gate.stop().await.success());

    let Crawl { gate, mut emitted } = crawl;
    for line in stdout(binary, &gate, "site list --json").lines() {
        emitted.json_output.add_json("site list --json", "", &line.parse().unwrap());
    }
    for record in records(&gate.path("state")) {
        emitted.audit.add_json(record["event"].as_str().unwrap(), "", &record);
    }
    fs::write(gate.path("robots.txt"), SHOP_ROBOTS).unwrap();
    let check = "check --json --agent OtterBot --robots robots.txt http://shop.test/cart/help";
    let verdict = serde_json::from_str(&stdout(binary, &gate, check)).unwrap();
    emitted.json_output.add_json("check --json", "", &verdict);
    (gate, emitted)
}

/// Starts the sites. Each is reached on its scheme's default port, so no URL holds a random one.
async fn settings(changing: &Site) -> String {
    let (shop, down, empty) = (Site::http("").await, Site::http("").await, Site::http("").await);
    shop.set("/robots.txt", reply(200, SHOP_ROBOTS).header("etag", SHOP_ETAG));
    shop.set("/.well-known/tdmrep.json", reply(200, SHOP_TDMREP));
    shop.set("/photo", reply(200, "").header("x-robots-tag", "noai"));
    let page = r#"<meta name="robots" content="noai, noindex"><body>"#;
    shop.set("/essay", reply(200, page).header("content-type", "text/html"));
    let range = reply(206, "<p>").header("content-range", "bytes 3-5/9");
    shop.set("/part", range.header("content-type", "text/html"));
    empty.set("/busy", reply(429, "").header("retry-after", "86400"));
    empty.set("/forbidden", reply(403, "").header("cf-mitigated", "challenge"));
    down.set("/robots.txt", reply(500, ""));
    let (late, secure) = (Site::http("").await, Site::https("").await);
    late.set("/robots.txt", reply(404, "").after(300));
    let ports = [
        ("shop.test", shop.port),
        ("news.test", Site::http(NEWS_ROBOTS).await.port),
        ("slow.test", Site::http("User-agent: *\nCrawl-delay: 86400\n").await.port),
        ("down.test", down.port),
        ("changing.test", changing.port),
        ("closed.test", closed_port()),
        ("late*.test", late.port),
        ("a.test", secure.port),
        ("b.test", secure.port),
        ("c.test", secure.port),
        ("self-signed.test", secure.port),
        ("*.test", empty.port),
    ];
    let hosts = ports.map(|(host, port)| format!("'{host}' = '127.0.0.1:{port}'")).join(", ");
    let sites = SITES.replace("\n]", &format!("{BUDGET_SITE}]"));
    format!(
        "upstream.hosts = {{ {hosts}, 'admin.test' = '127.0.0.1' }}\nadmin.listen = '127.0.0.1:0'\n\
         audit.rotate_size = '12KiB'\nlimits.queued = 1\n{sites}\n\
         identity = {{ url = 'https://bot.test', key_file = 'otter.key' }}"
    )
}

impl Emitted {
    /// Each list, with the name of its file in a release's folder.
    pub fn files(&self) -> [(&'static str, &List); 5] {
        [
            ("audit.txt", &self.audit),
            ("refusals.txt", &self.refusals),
            ("admin.txt", &self.admin),
            ("metrics.txt", &self.metrics),
            ("json-output.txt", &self.json_output),
        ]
    }
}

impl Crawl {
    fn serve(&mut self, binary: &Path) {
        self.gate.serve_with(command(binary, &self.gate).arg("serve"));
    }

    async fn fetch_pages(&mut self) {
        for path in
            "/cart/help /cart /robots.txt /reserved/1 /photo /essay /part /?token=secret".split(' ')
        {
            self.get(&format!("http://shop.test{path}")).await;
        }
        for host in ["bare", "down", "slow", "slow", "blocked", "ours", "closed"] {
            self.get(&format!("http://{host}.test/")).await;
        }
        self.get("http://news.test/news/today").await;
        let trial = self.gate.get("http://shop.test/cart").sign_in("trial", "t");
        self.send(trial.header("sec-fetch-dest", "image")).await;
        self.send(self.call("https://b.test/").trusting(self.gate.path("site-ca.pem"))).await;
        // The site's certificate does not have this name.
        self.get("https://c.test/").await;
        self.get("https://a.test/signed").await;
        self.get("https://self-signed.test/").await;

        let (mut hosts, state) = (1.., self.gate.path("state"));
        eventually("two requests to share a fetch", async || {
            let call = self.call(&format!("http://late{}.test/", hosts.next()?));
            together([call.clone(), call]).await;
            records(&state).iter().any(|record| record["cache"] == "joined").then_some(())
        })
        .await;
    }

    async fn misbehave(&mut self) {
        self.send(self.gate.get("http://shop.test/")).await;
        self.send(self.call("https://a.test/").header("host", "shop.test")).await;
        self.get("ftp://shop.test/").await;
        self.get(&format!("http://admin.test:{}/", Admin::of(&self.gate).address.port())).await;
    }

    /// Leaves a spent budget, a back-off and a pause for refusals.
    async fn meet_limits(&mut self) {
        for url in ["budget.test/", "busy.test/busy", "closed-door.test/forbidden"] {
            self.get(&format!("http://{url}")).await;
            self.get(&format!("http://{url}")).await;
        }
    }

    /// Leaves an override of each kind.
    async fn give_orders(&mut self, binary: &Path) {
        self.get("http://resumed.test/busy").await;
        for order in ORDERS {
            stdout(binary, &self.gate, &format!("site {order} --reason asked"));
        }
        self.get("http://ordered.test/").await;
        let status = stdout(binary, &self.gate, "status --json").parse().unwrap();
        self.emitted.json_output.add_json("status --json", "", &status);
        let live = "check --live --json --client otter http://shop.test/cart/help";
        let preview = stdout(binary, &self.gate, live).parse().unwrap();
        self.emitted.json_output.add_json("check --live --json", "", &preview);
    }

    async fn outlive_an_entry(&mut self, site: &Site) {
        for answer in [reply(200, "# open").header("etag", "\"1\""), reply(304, ""), reply(500, "")]
        {
            pause(if site.robots_fetches() > 0 { 1100 } else { 0 }).await;
            site.set("/robots.txt", answer);
            self.get("http://changing.test/").await;
        }
    }

    /// Also surveys the admin listener, which has the most to show while a request waits.
    async fn fill_the_queue(&mut self) {
        let admin = Admin::of(&self.gate);
        self.get("http://queue.test/").await;
        let waiting = tokio::spawn(self.call("http://queue.test/").stream());
        eventually("a queue and a rate", async || {
            let status = admin.status().await;
            (status["queued"] == 1 && status["rates"][0].is_object()).then_some(())
        })
        .await;
        self.get("http://other.queue.test/").await;
        self.get("http://other.queue.test/").await;

        for path in "/ /page.css /page.js /icon.svg /healthz /readyz /metrics /status".split(' ') {
            let answer = admin.get(path).await;
            let content_type = answer.head.lines().find_map(|it| it.strip_prefix("content-type: "));
            let media_type = content_type.unwrap().split(';').next().unwrap();
            self.emitted.admin.add(&format!("GET {path}"), answer.status.to_string());
            self.emitted.admin.add(&format!("GET {path}"), media_type);
        }
        self.emitted.admin.add_json("GET /status", "", &admin.status().await);
        for url in ["shop.test/cart", "shop.test/cart/help", "shop.test/reserved/1", "slow.test/"] {
            let url = format!("http://{url}");
            let request = json!({ "url": url, "client": "otter", "user_agent": "OtterBot/2.0" });
            self.emitted.admin.add_json("POST /explain", "", &admin.explain(request).await.json());
        }
        self.scrape().await;

        waiting.abort();
        eventually("the hang-up", async || (admin.status().await["queued"] == 0).then_some(()))
            .await;
    }

    async fn fill_the_disk(&mut self) {
        limit_file_size(&self.gate, 0);
        for _ in 0..2 {
            self.get("http://ours.test/").await;
        }
        limit_file_size(&self.gate, RLIM_INFINITY);
        let state = self.gate.path("state");
        let resumed = async || records(&state).into_iter().find(|it| it["event"] == "resume");
        eventually("the log to resume", resumed).await;
    }

    /// Notes each metric's type, and the labels of its series.
    async fn scrape(&mut self) {
        for line in Admin::of(&self.gate).get("/metrics").await.body.lines() {
            if let Some((name, kind)) =
                line.strip_prefix("# TYPE ").and_then(|it| it.split_once(' '))
            {
                self.emitted.metrics.add(name, kind);
            } else if !line.starts_with('#') {
                let (series, _value) = line.rsplit_once(' ').unwrap();
                let (name, labels) = series.split_once('{').unwrap_or((series, ""));
                self.emitted.metrics.add(name, "sample");
                for label in labels.trim_end_matches('}').split_terminator(',') {
                    let label = if label.starts_with("version=") { "version" } else { label };
                    self.emitted.metrics.add(name, label);
                }
            }
        }
    }

    fn call(&self, url: &str) -> Call {
        self.gate.get(url).sign_in("otter", "o")
    }

    async fn get(&mut self, url: &str) {
        self.send(self.call(url)).await;
    }

    /// Notes a refusal's status, headers and JSON body.
    async fn send(&mut self, call: Call) {
        let answer: Reply = call.header("accept", "application/json").await;
        let (status, reason) = answer.outcome();
        if reason.is_empty() {
            return;
        }
        let (list, subject) = (&mut self.emitted.refusals, format!("{status} {reason}"));
        let names = answer.headers.keys().map(|name| name.as_str());
        let is_general = |name: &&str| ["connection", "content-length", "date"].contains(name);
        names.filter(|name| !is_general(name)).for_each(|name| list.add(&subject, name));
        let error = answer.header("proxy-status").split("; ").filter(|it| it.starts_with("error="));
        error.for_each(|error| list.add(&subject, error));
        list.add_json(&subject, "", &serde_json::from_slice(&answer.body).unwrap());
    }
}
