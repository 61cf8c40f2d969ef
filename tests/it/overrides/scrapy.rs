//! A real crawl through `serve`: stopping a site in the middle of it, and finishing it.

use std::collections::BTreeSet;
use std::fs;
use std::process::{Child, Stdio};
use std::time::{Duration, SystemTime};

use crate::crawlers::{PROGRAMS, shell_command};
use crate::support::{Gate, Site, closed_port, eventually, reply};

/// Starts a gate on a fixed port, so that the crawler finds it again after a restart.
fn start_gate(delay: &str) -> Gate {
    Gate::start(&format!(
        "listen = '127.0.0.1:{}'\npacing = {{ delay = '{delay}', max_wait = '3h' }}",
        closed_port()
    ))
}

fn crawl(gate: &Gate, urls: &str, options: &str) -> Child {
    fs::write(gate.path("urls"), urls).unwrap();
    let script = format!(
        r#"eval "$(crawlgate env)"; cp '{PROGRAMS}/list_spider.py' .
        exec scrapy runspider list_spider.py -a urls=urls -L CRITICAL -s TELNETCONSOLE_ENABLED=0 \
            -s CONCURRENT_REQUESTS=64 -s CONCURRENT_REQUESTS_PER_DOMAIN=64 {options}"#
    );
    shell_command(gate, "", "", &script).stdout(Stdio::piped()).spawn().unwrap()
}

fn pages(crawl: Child) -> BTreeSet<String> {
    let output = crawl.wait_with_output().unwrap();
    String::from_utf8(output.stdout).unwrap().lines().map(String::from).collect()
}

async fn await_pages(site: &Site, count: usize) {
    eventually("pages", async || (site.pages().len() >= count).then_some(())).await;
}

#[tokio::test]
#[ignore = "needs the clients that tests/crawlers/install.sh installs"]
async fn one_command_stops_a_domain_in_the_middle_of_a_crawl_and_a_crash_does_not_undo_it() {
    let (mut gate, shop, other) = (start_gate("50ms"), Site::http("").await, Site::http("").await);
    let hosts = [(&shop, "shop.test"), (&shop, "img.shop.test"), (&other, "b.test")];
    let urls =
        (0..300).flat_map(|n| hosts.map(|(site, host)| site.url_at(host, &format!("/{n}\n"))));
    let mut scrapy = crawl(&gate, &urls.collect::<String>(), "-s RETRY_TIMES=1000");
    await_pages(&shop, 20).await;

    gate.site("block shop.test");
    let returned = SystemTime::now();
    gate.kill();
    gate.serve();
    let logged = gate.records("decision").len();
    await_pages(&other, other.pages().len() + 100).await;
    scrapy.kill().unwrap();
    scrapy.wait().unwrap();

    assert!(gate.decided("reason")[logged..].contains(&"site_blocked".into()));
    // The site may be slow to read what was sent just before.
    assert!(shop.seen().iter().all(|it| it.at < returned + Duration::from_secs(1)));
}

#[tokio::test]
#[ignore = "needs the clients that tests/crawlers/install.sh installs"]
async fn feeding_the_lost_urls_back_completes_an_interrupted_crawl() {
    let (mut gate, site) = (start_gate("100ms"), Site::https("").await);
    let paths: Vec<_> = (0..40).map(|n| format!("/{n}")).collect();
    site.set("/1", reply(500, ""));
    site.set("/2", reply(200, "").after(3_600_000));
    gate.site("slow a.test --delay 4m");
    let urls: String = paths.iter().map(|path| site.url(path) + "\n").collect();
    let scrapy = crawl(&gate, &urls, "-s RETRY_ENABLED=0");
    gate.await_waiting(paths.len() - 1).await;
    gate.site("lift a.test");
    await_pages(&site, 15).await;
    gate.configure("");
    gate.signal(nix::sys::signal::Signal::SIGTERM);
    let is_decided = async || (gate.records("decision").len() == paths.len()).then_some(());
    eventually("every decision", is_decided).await;
    gate.kill();
    let mut got = pages(scrapy);

    let lost = gate.stdout(&["audit", "log", "--lost"]);
    assert!(got.len() < paths.len());
    for path in ["/1", "/2"] {
        site.set(path, reply(200, format!("page {path}")));
    }
    gate.serve();
    got.extend(pages(crawl(&gate, &lost, "")));
    assert_eq!(got, paths.iter().map(|path| format!("page {path}")).collect());
    gate.stop().await;
    assert_eq!(gate.stdout(&["audit", "log", "--lost"]), "");
}
