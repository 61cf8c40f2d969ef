//! Real crawlers, and a real server with pages in every encoding.

use std::fs;

use crate::crawlers::{PROGRAMS, recipe, shell};
use crate::support::{Gate, Nginx, closed_port};

/// Serves the pages of `meta_site.py`.
async fn start_nginx(gate: &Gate, port: u16) -> Nginx {
    let script = format!("cp '{PROGRAMS}'/*.py . && python meta_site.py site");
    let prepared = shell(gate, "", "", &script);
    assert!(prepared.status.success(), "{}", String::from_utf8_lossy(&prepared.stderr));
    let server = r#"default_type text/html;
        add_header Content-Encoding $coding;
        location ~ /utf-16be/ { default_type "text/html; charset=utf-16be"; }"#;
    Nginx::start(gate, port, "map $uri $coding { ~^/(gzip|deflate|br|zstd)/ $1; }", server).await
}

#[tokio::test]
#[ignore = "needs nginx, openssl and the clients that tests/crawlers/install.sh installs"]
async fn scrapy_gets_reserved_pages_only_for_search() {
    gets_reserved_pages_only_for_search(&recipe("Scrapy").replace("spider.py", "digest_spider.py"))
        .await;
}

#[tokio::test]
#[ignore = "needs nginx, openssl and the clients that tests/crawlers/install.sh installs"]
async fn chromium_gets_reserved_pages_only_for_search() {
    let command = format!("rm -rf profile; {} --virtual-time-budget=60000", recipe("Chromium"));
    gets_reserved_pages_only_for_search(&command).await;
}

async fn gets_reserved_pages_only_for_search(command: &str) {
    let (port, gate) = (closed_port(), Gate::prepare(""));
    let _nginx = start_nginx(&gate, port).await;
    let expected = fs::read_to_string(gate.path("site/expected")).unwrap();
    assert_eq!(expected.lines().count(), 45);

    for purpose in ["search", "ai-train"] {
        gate.configure(&format!(
            r#"purposes = ["{purpose}"]
            upstream.hosts = {{ "a.test:443" = "127.0.0.1:{port}" }}
            site = [{{ hosts = ["a.test"] }}, {{ hosts = ["*"], block = true }}]"#
        ));
        let output = shell(&gate, "https://a.test/", "", command);
        let [got, said] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
        for (path, digest) in expected.lines().filter_map(|line| line.split_once(' ')) {
            let line = match purpose == "search" || path.ends_with("/open") {
                true => format!("200 {path} {digest}"),
                false => format!("403 {path} "),
            };
            assert!(got.contains(&line), "{purpose}: no {line} in:\n{got}\n{said}");
        }
    }

    let report = gate.command().args(["audit", "report", "--full"]).output().unwrap();
    let report = String::from_utf8(report.stdout).unwrap();
    for tag in [r#"name="robots" content="noindex, noai""#, r#"name="tdm-reservation" content="1""#]
    {
        assert!(report.contains(tag), "{report}");
    }
}
