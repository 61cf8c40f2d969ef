//! Real crawlers, and a real server with pages in every encoding.

use std::fs;
use std::process::{Child, Command};

use tokio::net::TcpStream;

use crate::crawlers::{PROGRAMS, recipe, shell};
use crate::support::{Gate, closed_port, eventually};

struct Nginx(Child);

impl Nginx {
    /// Serves `site/` in the gate's home over HTTPS, as `a.test`.
    async fn start(gate: &Gate, port: u16) -> Self {
        let script = format!(
            "set -e; cp '{PROGRAMS}'/*.py .; python meta_site.py site
            openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=a.test \
                -addext subjectAltName=DNS:a.test -addext basicConstraints=CA:FALSE \
                -keyout site.key -out site-ca.pem"
        );
        let prepared = shell(gate, "", "", &script);
        assert!(prepared.status.success(), "{}", String::from_utf8_lossy(&prepared.stderr));

        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path temp;"))
            .concat();
        let settings = format!(
            r#"daemon off; master_process off; pid nginx.pid; events {{}}
            http {{
                {temporary}
                access_log off;
                map $uri $coding {{ ~^/(gzip|deflate|br|zstd)/ $1; }}
                server {{
                    listen 127.0.0.1:{port} ssl;
                    ssl_certificate site-ca.pem;
                    ssl_certificate_key site.key;
                    root site;
                    default_type text/html;
                    add_header Content-Encoding $coding;
                    location ~ /utf-16be/ {{ default_type "text/html; charset=utf-16be"; }}
                }}
            }}"#
        );
        fs::write(gate.path("nginx.conf"), settings).unwrap();
        let mut command = Command::new("/usr/sbin/nginx");
        command.arg("-p").arg(gate.path("")).args(["-c", "nginx.conf", "-e", "nginx.log"]);
        let nginx = Self(command.spawn().unwrap());
        eventually("nginx", async || TcpStream::connect(("127.0.0.1", port)).await.ok()).await;
        nginx
    }
}

impl Drop for Nginx {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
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
    let _nginx = Nginx::start(&gate, port).await;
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

    let report = gate.command().args(["audit", "report"]).output().unwrap();
    let report = String::from_utf8(report.stdout).unwrap();
    for tag in [r#"name="robots" content="noindex, noai""#, r#"name="tdm-reservation" content="1""#]
    {
        assert!(report.contains(tag), "{report}");
    }
}
