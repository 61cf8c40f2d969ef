//! Real clients that lose no page on the default pacing.

use std::fs;

use crate::crawlers::{PROGRAMS, shell};
use crate::support::{Gate, Nginx, Site, closed_port, reply};

/// A gate's home with no pacing settings, in which `a.test` is the only site.
fn home() -> Gate {
    let gate = Gate::prepare("");
    let settings = r#"
        state_dir = "state"
        site = [{ hosts = ["a.test"] }, { hosts = ["*"], block = true }]
        upstream = { allow = ["127.0.0.0/8"], hosts = { "*.test" = "127.0.0.1" }, ca_file = "site-ca.pem" }
    "#;
    fs::write(gate.path("crawlgate.toml"), settings).unwrap();
    gate
}

async fn gets_every_page_from_a_rate_limiter(get: &str) {
    let (gate, port) = (home(), closed_port());
    let zone = "limit_req_zone $server_port zone=all:1m rate=30r/m;";
    let server = "limit_req zone=all; limit_req_status 429; location = /robots.txt {}
                  location / { try_files /page =404; }";
    fs::create_dir(gate.path("site")).unwrap();
    fs::write(gate.path("site/page"), "page").unwrap();
    let _nginx = Nginx::start(&gate, port, zone, server).await;
    let script = format!(
        "import httpx, requests\n\
         own = {{'User-Agent': 'OtterBot/1.0'}}\n\
         print([{get}(f'https://a.test:{port}/{{n}}', headers=own, timeout=5).text for n in range(6)])"
    );
    fs::write(gate.path("pages.py"), script).unwrap();
    let output = shell(&gate, "", "", "crawlgate run -- python pages.py");
    let [got, said] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    assert_eq!(got.matches("'page'").count(), 6, "{got}{said}");
    let refused = fs::read_to_string(gate.path("nginx.log")).unwrap().matches("limiting").count();
    assert!(refused <= 4, "{refused} were refused");
}

#[tokio::test]
#[ignore = "needs nginx, and the clients that tests/crawlers/install.sh installs"]
async fn requests_and_httpx_get_every_page_from_a_rate_limiter() {
    gets_every_page_from_a_rate_limiter("requests.get").await;
    gets_every_page_from_a_rate_limiter("httpx.get").await;
}

#[tokio::test]
#[ignore = "needs the clients that tests/crawlers/install.sh installs"]
async fn playwright_loads_a_page_of_45_images_with_no_flag() {
    for site in [Site::https("").await, Site::http("").await] {
        let gate = home();
        let images = String::from_iter((0..45).map(|it| format!("<img src=/{it}.png>")));
        site.set("/", reply(200, images).header("content-type", "text/html"));
        let audit = "--audit state/audit.jsonl";
        let script = format!(
            "crawlgate run {audit} -- python {PROGRAMS}/browse.py chromium-headless-shell $URL"
        );
        let output = shell(&gate, &site.url("/"), "Playwright", &script);
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let mut decisions = gate.records("decision");
        decisions.retain(|it| it["url"].as_str().is_some_and(|url| url.ends_with(".png")));
        let skipped_the_delay = decisions.iter().filter(|it| it["subresource"] == true).count();
        let loaded = site.paths().iter().filter(|it| it.ends_with(".png")).count();
        assert_eq!((skipped_the_delay, loaded), (45, 45));
    }
}
