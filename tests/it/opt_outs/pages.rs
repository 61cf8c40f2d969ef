//! Meta tags in pages that arrive at once.

use std::io::Read;

use flate2::Compression;
use flate2::read::{GzEncoder, ZlibEncoder};
use serde_json::{Value, json};

use super::CLIENTS;
use crate::support::{Answer, Gate, Site, SiteBuilder, reply};

pub const NOAI: &str = r#"<meta name="robots" content="noai">"#;

fn html(status: u16, body: impl AsRef<[u8]>) -> Answer {
    reply(status, body).header("content-type", "text/html")
}

fn encode(codings: &str, text: &str) -> Vec<u8> {
    codings.split(", ").fold(text.into(), |bytes, coding| {
        let mut packed = Vec::new();
        match coding {
            "gzip" => GzEncoder::new(&*bytes, Compression::fast()).read_to_end(&mut packed),
            "deflate" => ZlibEncoder::new(&*bytes, Compression::fast()).read_to_end(&mut packed),
            "zstd" => return zstd::encode_all(&*bytes, 1).unwrap(),
            // Uncompressed meta-blocks, of which the first also gives the window.
            "br" => {
                for (block, shift) in bytes.chunks(1 << 16).zip([1].into_iter().chain([0; 99])) {
                    let header = ((block.len() - 1) << 3 | 1 << 19) << shift;
                    packed.extend([&header.to_le_bytes()[..3], block].concat());
                }
                return [packed, vec![3]].concat();
            }
            _ => return bytes,
        }
        .unwrap();
        packed
    })
}

/// Text that hardly compresses.
fn noise(length: usize) -> String {
    std::iter::repeat_with(fastrand::alphanumeric).take(length).collect()
}

/// The `response` record of the request for `path`.
pub async fn response_to(gate: &Gate, path: &str) -> Value {
    let decisions = gate.records("decision");
    let decision =
        decisions.iter().rfind(|it| it["url"].as_str().unwrap().ends_with(path)).unwrap();
    let find = async || gate.records("response").into_iter().find(|it| it["id"] == decision["id"]);
    crate::support::eventually(path, find).await
}

#[tokio::test]
async fn a_reserved_page_is_refused_in_every_coding_and_the_rest_pass_unchanged() {
    let gate = Gate::start(CLIENTS);
    for (protocol, head) in [("http/1.1", 0), ("http/1.1", 100_000), ("h2", 100_000)] {
        let site = SiteBuilder { tls: Some(protocol), ..Default::default() }.start("").await;
        for coding in ["identity", "gzip", "deflate", "br", "zstd", "zstd, br, gzip"] {
            for (tag, status) in [(NOAI, 403), ("", 200)] {
                let text = format!("<!--{}-->{tag}<body>secret{}", noise(head), noise(50_000));
                let body = encode(coding, &text);
                site.set("/", html(200, &body).header("content-encoding", coding));
                let call = gate.get(&site.url("/")).http2(protocol == "h2");

                let got = call.clone().sign_in("train", "t").await;
                assert_eq!((got.status, got.body == body), (status, status == 200), "{coding}");
                assert!(got.status == 200 || !got.text().contains("secret"));
                assert!(call.sign_in("search", "s").await.body == body, "{coding}");
            }
        }
    }
    assert!(gate.records("response").iter().all(|it| it["unscanned"].is_null()));
}

#[tokio::test]
async fn the_refusal_the_log_and_the_report_name_the_tag() {
    let (site, mut gate) = (Site::http("").await, Gate::start(r#"purposes = ["ai-input"]"#));
    site.set("/", html(200, "<meta content=noai name=otterbot>"));
    let tag = r#"<meta name="otterbot" content="noai">"#;

    assert_eq!(gate.get(&site.url("/")).agent("Heron/1").await.status, 200);
    let refused = gate.get(&site.url("/")).agent("OtterBot/2").await;
    assert_eq!(refused.outcome(), (403, "usage_reserved"));
    assert!(refused.text().contains(tag), "{}", refused.text());
    let record = response_to(&gate, "/").await;
    assert_eq!(
        json!([record["signals"], record["withheld"], record["bytes"]]),
        json!([[{ "signal": tag, "source": "meta", "reserves": ["ai-input", "ai-train"] }], true, 0])
    );

    gate.stop().await;
    let report = gate.command().args(["audit", "report", "--full"]).output().unwrap();
    assert!(String::from_utf8(report.stdout).unwrap().contains(tag));
    let replay = gate.command().args(["audit", "verify", "--replay"]).output().unwrap();
    assert!(replay.status.success());
}

#[tokio::test]
async fn report_mode_an_exemption_and_page_signals_false_let_a_reserved_page_through() {
    let site = Site::http("").await;
    site.set("/", html(200, NOAI));
    for (settings, expected) in [
        ("mode = 'report'", json!([true, null])),
        ("site = [{ hosts = ['a.test'], exempt = 'licensed' }]", json!([null, null])),
        ("page_signals = false", json!([null, true])),
        ("client = [{ name = 'otter', page_signals = false }]", json!([null, true])),
    ] {
        let gate = Gate::start(&format!("purposes = ['ai-train']\n{settings}"));
        assert_eq!(gate.get(&site.url("/")).await.text(), NOAI, "{settings}");
        let record = response_to(&gate, "/").await;
        assert_eq!(json!([record["reserved"], record["scanning_off"]]), expected, "{settings}");
    }
}

#[tokio::test]
async fn a_reservation_anywhere_in_a_page_of_up_to_8_mib_gives_a_clean_403() {
    let (site, gate) = (Site::http("").await, Gate::start("purposes = ['ai-train']"));
    let styled = format!("<head><style>{}</style>{NOAI}</head>", "a{}".repeat(100_000));
    let large = format!("<body>{}{NOAI}", " ".repeat((8 << 20) - 100));
    for answer in [
        html(200, styled),
        html(200, format!("<body><p>text</p><div hidden>{NOAI}</div>")),
        html(200, &large),
        html(200, encode("gzip", &large.repeat(2))).header("content-encoding", "gzip"),
        html(200, "<meta name=robots content=noml>"),
        reply(200, format!("<!doctype html>{NOAI}")),
        reply(200, "").header("x-robots-tag", "noml"),
        reply(200, "").header("robots-tag", "*;noai"),
    ] {
        site.set("/", answer);
        assert_eq!(gate.get(&site.url("/")).await.outcome(), (403, "usage_reserved"));
    }
}

#[tokio::test]
async fn a_larger_page_is_scanned_as_it_streams_and_cut_at_a_reservation() {
    let gate = Gate::start(CLIENTS);
    for protocol in ["http/1.1", "h2"] {
        let site = SiteBuilder { tls: Some(protocol), ..Default::default() }.start("").await;
        let start = "<p>text ".repeat(1000) + &" ".repeat(9 << 20);
        site.set("/open", html(200, format!("{start}the end")));
        site.set("/reserved", html(200, format!("{start}{NOAI}the end")));
        let get = |path, client: &str, password| {
            gate.get(&site.url(path)).http2(protocol == "h2").sign_in(client, password)
        };

        assert!(get("/open", "train", "t").await.body.ends_with(b"the end"));
        let record = response_to(&gate, "/open").await;
        assert!(record["unscanned"].is_null() && record["error"].is_null(), "{record}");

        assert!(get("/reserved", "train", "t").attempt().await.is_err());
        let record = response_to(&gate, "/reserved").await;
        assert!(record["withheld"] == true && record["signals"][0]["signal"] == NOAI, "{record}");

        assert!(get("/reserved", "trial", "r").await.body.ends_with(b"the end"));
        assert_eq!(response_to(&gate, "/reserved").await["reserved"], true);
    }
}

#[tokio::test]
async fn a_page_in_a_coding_that_the_gate_cannot_read_does_not_pass() {
    let (site, gate) = (Site::http("").await, Gate::start("purposes = ['ai-train']"));
    for coding in ["zstd", "compress"] {
        site.set("/", html(200, b"\x1f\x9d\x90").header("content-encoding", coding));
        assert_eq!(gate.get(&site.url("/")).await.outcome(), (502, "upstream_failed"));
    }
}

#[tokio::test]
async fn a_page_that_cannot_be_read_to_its_end_passes_with_the_cause() {
    let (site, gate) = (Site::http("").await, Gate::start("purposes = ['ai-train']"));
    let too_late = encode("gzip", &" ".repeat(1 << 20)).repeat(64);
    let damaged = encode("gzip", &noise(9000))[..5000].to_vec();
    let coded = |coding, body: Vec<u8>| (200, "content-encoding", coding, body);
    let range = |range, body: &str| (206, "content-range", range, body.into());
    for ((status, name, value, body), cause) in [
        (coded("gzip", [too_late, encode("gzip", NOAI)].concat()), Some("too_long")),
        (coded("gzip", damaged), Some("undecodable")),
        (coded("gzip", b"not compressed".into()), None),
        (range("bytes 9-11/99", "<p>"), Some("range")),
        (range("bytes 0-5/6", "<body>"), None),
    ] {
        site.set("/", html(status, &body).header(name, value));
        assert!(gate.get(&site.url("/")).await.body == body, "{value}");
        assert_eq!(response_to(&gate, "/").await["unscanned"].as_str(), cause, "{value}");
    }
    site.set("/", html(206, NOAI).header("content-range", "bytes 9-43/99"));
    assert_eq!(gate.get(&site.url("/")).await.status, 403);
}

#[tokio::test]
async fn a_response_without_a_page_is_neither_refused_nor_unscanned() {
    let (site, gate) = (Site::http("").await, Gate::start("purposes = ['ai-train']"));
    for (method, answer, status) in [
        ("HEAD", html(200, NOAI), 200),
        ("GET", html(204, ""), 204),
        ("GET", html(304, ""), 304),
        ("GET", html(301, NOAI).header("location", "/new"), 301),
        ("GET", html(402, NOAI), 402),
        ("GET", reply(200, NOAI).header("content-type", "text/plain"), 200),
    ] {
        site.set("/", answer);
        assert_eq!(gate.get(&site.url("/")).method(method).await.status, status);
        assert!(response_to(&gate, "/").await["unscanned"].is_null(), "{status}");
    }
}

#[tokio::test]
async fn a_withheld_page_counts_towards_the_budget_of_bytes() {
    let site = Site::http("").await;
    site.set("/", html(200, noise(2000) + NOAI));
    let gate = Gate::start("purposes = ['ai-train']\npacing.max_bytes = '1KB'");
    assert_eq!(gate.get(&site.url("/")).await.outcome(), (403, "usage_reserved"));
    response_to(&gate, "/").await;
    assert_eq!(gate.get(&site.url("/")).await.header("crawlgate-reason"), "budget_spent");
}
