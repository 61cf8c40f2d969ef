//! What reports say of each domain: its size, its opt-outs, and what was not looked at.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::{report, warnings};
use crate::support::{Gate, Site, reply};

/// Gives the columns of `audit report --csv`, a row to a line.
fn csv(gate: &Gate, columns: &str) -> Vec<String> {
    let text = gate.stdout(&["audit", "report", "--csv"]);
    let rows = csv::Reader::from_reader(text.as_bytes()).into_deserialize();
    let pick = |row: HashMap<String, String>| {
        Vec::from_iter(columns.split(' ').map(|column| &*row[column])).join(" ")
    };
    rows.map(|row| pick(row.unwrap())).collect()
}

#[tokio::test]
async fn the_csv_has_a_row_for_each_registrable_domain_the_largest_first() {
    let mut gate = Gate::start(
        "purposes = ['ai-train']\nupstream.hosts = { '*.co.uk' = '127.0.0.1', '*.test' = '127.0.0.1' }",
    );
    let site =
        Site::http("User-agent: *\nDisallow: /private\nContent-Usage: /art train-ai=n").await;
    site.set("/page", reply(200, [b' '; 300]).header("content-type", "Text/HTML; charset=utf-8"));
    site.set("/logo", reply(200, [0; 20]).header("content-type", "image/png"));
    for (host, path) in [
        ("a.test", "/logo"),
        ("shop.co.uk", "/page"),
        ("img.shop.co.uk", "/logo"),
        ("shop.co.uk", "/private"),
        ("news.co.uk", "/art"),
    ] {
        gate.get(&site.url_at(host, path)).await;
    }
    gate.stop().await;
    assert_eq!(
        csv(&gate, "domain requests bytes html_bytes image_bytes robots_refusals"),
        ["shop.co.uk 3 320 300 20 1", "a.test 1 20 0 20 0", "news.co.uk 1 0 0 0 0"]
    );
    assert_eq!(csv(&gate, "opt_outs_seen opt_outs_honoured"), ["0 0", "0 0", "1 1"]);
    let times = gate.decided("time");
    assert_eq!(csv(&gate, "first last")[0], format!("{} {}", times[1], times[3]));
}

#[tokio::test]
async fn reports_count_meta_tags_and_notices_and_state_what_was_not_looked_at() {
    let mut gate = Gate::start(
        "purposes = ['ai-train']
        client = [{ name = 'on', password = 'p' }, { name = 'off', password = 'p', page_signals = false }]",
    );
    let site = Site::http("License: /terms.xml").await;
    let page = |status, text: &str| reply(status, text).header("content-type", "text/html");
    site.set("/noai", page(200, "<meta name=robots content='noai, noindex'>"));
    site.set("/range", page(206, "<p>").header("content-range", "bytes 5-7/9"));
    site.set("/untyped", reply(200, "<p>").header("x-content-type-options", "nosniff"));
    site.set("/paid", page(402, "").header("crawler-price", "USD 0.01"));
    for (client, path) in [
        ("on", "/noai"),
        ("off", "/noai"),
        ("on", "/range"),
        ("on", "/paid"),
        ("on", "/untyped"),
        ("on", "/sniffed"),
    ] {
        gate.get(&site.url_at("www.a.test", path)).sign_in(client, "p").await;
    }
    gate.stop().await;

    let columns = "domain opt_outs_in_meta_tags pages_unscanned noindex license payment_required";
    assert_eq!(csv(&gate, columns), ["a.test 1 3 1 6 1"]);
    let report = report(&gate, &[]);
    let rows = |table: &str, keys: [&str; 2]| -> Value {
        report[table].as_array().unwrap().iter().map(|row| json!(keys.map(|it| &row[it]))).collect()
    };
    assert_eq!(
        rows("notices", ["kind", "value"]),
        json!([["license", "/terms.xml"], ["noindex", null], ["price", "USD 0.01"]])
    );
    assert_eq!(
        rows("unscanned", ["cause", "requests"]),
        json!([["no_content_type", 1], ["range", 1], ["scanning_off", 1]])
    );
    assert_eq!(rows("signals", ["source", "withheld"]), json!([["meta", 1]]));
    let warnings = warnings(&report);
    assert!(warnings.contains("passed unscanned") && warnings.contains("scanning off"));
    assert!(report["caveats"].to_string().contains("metadata inside images and documents"));
}
