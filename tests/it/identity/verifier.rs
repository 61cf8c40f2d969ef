//! Real crawlers, a real nginx with the published folder, and a site with an independent verifier.

use std::fs;
use std::process::Stdio;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::process::{Child, Command};

use super::keygen;
use crate::crawlers::{PROGRAMS, shell_command};
use crate::support::{Gate, Nginx, closed_port, eventually};

const FORMS: [&str; 2] = ["string", "dictionary"];
const CRAWLERS: [(&str, &str); 3] = [
    ("curl", "curl -sS $URL"),
    (
        "scrapy",
        "scrapy runspider spider.py -a url=$URL -s HTTPERROR_ALLOW_ALL=1 -s DOWNLOAD_TIMEOUT=900",
    ),
    (
        "chromium",
        "chromium $CRAWLGATE_CHROMIUM_FLAGS --headless --no-sandbox --no-first-run \
         --user-data-dir=$(mktemp -d -p .) --disable-background-networking --dump-dom $URL",
    ),
];
const LONGER_THAN_A_SIGNATURE_LIVES: Duration = Duration::from_secs(62);

fn spawn(gate: &Gate, url: &str, script: &str) -> Child {
    let mut command = Command::from(shell_command(gate, url, "", script));
    command.stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true).spawn().unwrap()
}

async fn assert_prints(crawler: Child, expected: &str) {
    let output = crawler.wait_with_output().await.unwrap();
    let [got, said] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(got.contains(expected), "no {expected} in:\n{got}\n{said}");
}

#[tokio::test]
#[ignore = "needs nginx, openssl and the clients that tests/crawlers/install.sh installs"]
async fn a_site_that_serves_only_verified_crawlers_serves_those_behind_the_gate() {
    let (directory_port, site_port) = (closed_port(), closed_port());
    let mut gate = Gate::prepare(&format!(
        r#"
        pacing = {{ concurrency = 1, max_wait = "15m" }}
        robots.fetch_timeout = "1m"
        upstream = {{ hosts = {{ "*.a.test" = "127.0.0.1:{site_port}" }}, read_timeout = "15m" }}
        site = [
            {{ hosts = "dictionary-*.a.test", signature_agent = "dictionary" }},
            {{ hosts = "unsigned.a.test", sign = false }},
            {{ hosts = "*.a.test" }},
            {{ hosts = "*", block = true }},
        ]
        [identity]
        url = "https://localhost:{directory_port}"
        key_file = "bot.key"
        previous_keys = "old.key"
        "#
    ));
    let [id, _] = ["bot.key", "old.key"].map(|file| keygen(&gate, file));
    gate.stdout(&["identity", "publish", "site"]);
    let compressing = "gzip on; gzip_types *;";
    let _nginx = Nginx::start(&gate, directory_port, compressing, "include site/nginx.conf;").await;
    fs::copy(format!("{PROGRAMS}/spider.py"), gate.path("spider.py")).unwrap();
    let _site =
        spawn(&gate, "", &format!("exec python '{PROGRAMS}/verifying_site.py' {site_port}"));
    eventually("the site", async || TcpStream::connect(("127.0.0.1", site_port)).await.ok()).await;
    gate.serve();
    let crawl = |host: &str, path, command| {
        let url = format!("https://{host}.a.test{path}");
        spawn(&gate, &url, &format!("eval \"$(crawlgate env)\"; exec {command}"))
    };

    let direct = format!("curl -sS --cacert site-ca.pem https://localhost:{site_port}/");
    assert_prints(spawn(&gate, "", &direct), "not verified: unsigned").await;
    for (name, command) in CRAWLERS {
        assert_prints(crawl("unsigned", "/", command), "not verified: unsigned").await;
        for form in FORMS {
            let crawler = crawl(&format!("{form}-{name}"), "/", command);
            assert_prints(crawler, &format!("verified {form} {id}")).await;
        }
    }

    // Each crawler queues behind a request that the site holds.
    let (mut holders, mut waiting) = (Vec::new(), Vec::new());
    for (name, command) in CRAWLERS {
        for form in FORMS {
            let host = format!("{form}-{name}-late");
            holders.push(crawl(&host, "/hold", "curl $URL"));
            let is_held = || gate.decided("url").contains(&format!("https://{host}.a.test/hold"));
            eventually("the held request", async || is_held().then_some(())).await;
            waiting.push((form, crawl(&host, "/late", command)));
            gate.await_waiting(waiting.len()).await;
        }
    }
    tokio::time::sleep(LONGER_THAN_A_SIGNATURE_LIVES).await;
    fs::write(gate.path("release"), "").unwrap();
    for (form, crawler) in waiting {
        assert_prints(crawler, &format!("verified {form} {id}")).await;
    }
    let decisions = gate.records("decision");
    let late =
        decisions.iter().filter(|it| it["url"].as_str().is_some_and(|it| it.ends_with("/late")));
    assert_eq!(late.filter(|it| it["waited_ms"].as_u64() > Some(60_000)).count(), 6);
    for response in gate.records("response") {
        let is_signed =
            decisions.iter().any(|it| it["id"] == response["id"] && it["signed_by"] == *id);
        assert!(!is_signed || response["status"] != 403, "{response}");
    }
}
