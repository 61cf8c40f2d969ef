//! Scripts with a User-Agent of their own, a short time-out and no retries, on the default pacing.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use crate::crawlers::{PROGRAMS, shell};
use crate::support::{Gate, Site, assert_spaced, reply};

const PAGES: [&str; 3] = ["/1", "/2", "/3"];
const SETTINGS: &str = r#"
upstream = { allow = ["127.0.0.0/8"], hosts = { "*.test" = "127.0.0.1" }, ca_file = "site-ca.pem" }
"#;

/// Runs requests on the first site and httpx on the second, side by side.
fn assert_every_page_arrives(sites: &[Site; 2]) {
    thread::scope(|scope| {
        for (site, library) in sites.iter().zip(["requests", "httpx"]) {
            let urls = PAGES.map(|page| site.url(page)).join(" ");
            scope.spawn(move || {
                let gate = Gate::prepare("");
                fs::write(gate.path("crawlgate.toml"), SETTINGS).unwrap();
                let script =
                    format!("crawlgate run -- python '{PROGRAMS}/named.py' {library} $URL");
                let output = shell(&gate, &urls, "", &script);
                let said = String::from_utf8_lossy(&output.stderr);
                let got = String::from_utf8_lossy(&output.stdout);
                let got = Vec::from_iter(got.lines().filter(|line| !line.is_empty()));
                assert_eq!(got, PAGES.map(|page| format!("page {page}")), "{library}: {said}");
                assert!(
                    said.contains("3 allowed, 0 refused") && !said.contains("unreachable"),
                    "{said}"
                );
            });
        }
    });
}

#[tokio::test]
#[ignore = "needs the clients that tests/crawlers/install.sh installs"]
async fn requests_and_httpx_get_every_page_under_a_crawl_delay_of_ten_seconds() {
    let robots = "User-agent: *\nCrawl-delay: 10\n";
    let sites = [Site::https(robots).await, Site::https(robots).await];
    assert_every_page_arrives(&sites);
    for site in &sites {
        assert_spaced(&site.pages(), 10_000);
    }
}

#[tokio::test]
#[ignore = "needs the clients that tests/crawlers/install.sh installs"]
async fn requests_and_httpx_get_every_page_when_robots_txt_fails_once() {
    let sites = [Site::https("").await, Site::https("").await];
    for site in &sites {
        let has_failed = AtomicBool::new(false);
        site.on("/robots.txt", move |_| match has_failed.swap(true, SeqCst) {
            false => reply(503, "").header("retry-after", "6"),
            true => reply(200, "User-agent: *\nDisallow: /private\n"),
        });
    }
    assert_every_page_arrives(&sites);
    assert_eq!(sites.each_ref().map(Site::robots_fetches), [2, 2]);
}
