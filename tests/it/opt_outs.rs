//! Usage signals, from the site to the report.

mod files;
mod holding;
mod nginx;
mod pages;

use serde_json::json;

use crate::support::{Gate, Site, reply};

const CLIENTS: &str = r#"
client = [
    { name = "search", password = "s", purposes = ["search"] },
    { name = "train", password = "t", purposes = ["ai-train"] },
    { name = "trial", password = "r", purposes = ["ai-train"], mode = "report" },
]
"#;
const TDMREP: &str = "/.well-known/tdmrep.json";
/// Reserved before the request, with the signal that reserves each.
const KNOWN_BEFORE: [(&str, &str, &str); 3] = [
    ("Heron/1", "/signal", "Content-Signal"),
    ("OtterBot/2", "/usage/1", "Content-Usage"),
    ("OtterBot/2", "/tdm/1", "tdm-reservation"),
];
const IN_HEADERS: [(&str, &str); 5] = [
    ("Content-Signal", "search=yes, ai-train=no"),
    ("Content-Usage", "train-ai=n"),
    ("tdm-reservation", "1"),
    ("X-Robots-Tag", "noai"),
    ("X-Robots-Tag", "OtterBot: noimageai"),
];

async fn site_with_every_signal() -> Site {
    let site = Site::http(
        "User-agent: Heron\nContent-Signal: search=yes, ai-train=no\nAllow: /\n\n\
         User-agent: *\nContent-Usage: /usage/ train-ai=n\nDisallow: /private\n",
    )
    .await;
    site.set(TDMREP, reply(200, r#"[{"location": "/tdm/", "tdm-reservation": 1}]"#));
    for (index, (name, value)) in IN_HEADERS.into_iter().enumerate() {
        let image = reply(200, "the picture").header("content-type", "image/png");
        site.set(&format!("/header/{index}"), image.header(name, value));
    }
    site
}

fn reserved_pages() -> impl Iterator<Item = (&'static str, String, &'static str)> {
    let in_headers = IN_HEADERS.iter().enumerate();
    (KNOWN_BEFORE.into_iter().map(|(agent, path, signal)| (agent, path.to_owned(), signal))).chain(
        in_headers.map(|(index, (name, _))| ("OtterBot/2", format!("/header/{index}"), *name)),
    )
}

#[tokio::test]
async fn each_signal_refuses_training_and_leaves_search_alone_and_the_report_says_why() {
    let (site, mut gate) = (site_with_every_signal().await, Gate::start(CLIENTS));
    for (agent, path, signal) in reserved_pages() {
        let call = gate.get(&site.url(&path)).agent(agent);
        let refused = call.clone().sign_in("train", "t").await;
        assert_eq!(refused.outcome(), (403, "usage_reserved"), "{path}");
        assert!(refused.text().contains(signal) && !refused.text().contains("the picture"));
        assert_eq!(site.count(&path), usize::from(path.starts_with("/header")), "{path}");
        assert_eq!(call.sign_in("search", "s").await.status, 200, "{path}");
    }
    assert_eq!(gate.get(&site.url("/free")).sign_in("train", "t").await.status, 200);
    assert_eq!((site.robots_fetches(), site.count(TDMREP)), (1, 1));

    gate.stop().await;
    let withheld = gate.records("response").into_iter().filter(|it| it["withheld"] == true);
    assert_eq!(
        withheld.map(|it| it["signals"][0]["source"].clone()).collect::<Vec<_>>(),
        ["header"; 5]
    );
    let report = gate.command().args(["audit", "report", "--full"]).output().unwrap();
    let report = String::from_utf8(report.stdout).unwrap();
    assert!(reserved_pages().all(|(_, _, signal)| report.contains(signal)), "{report}");
    assert!(
        gate.command().args(["audit", "verify", "--replay"]).output().unwrap().status.success()
    );
}

#[tokio::test]
async fn without_a_purpose_nothing_is_refused_or_fetched_but_signals_are_logged() {
    let (site, gate) = (site_with_every_signal().await, Gate::start(""));
    for (agent, path, _) in reserved_pages() {
        assert_eq!(gate.get(&site.url(&path)).agent(agent).await.status, 200, "{path}");
    }
    assert_eq!(site.count(TDMREP), 0);
    assert_eq!(gate.records("decision")[0]["signals"][0]["source"], "robots.txt");
    assert_eq!(gate.await_records("response", 8).await[7]["signals"][0]["source"], "header");
}

#[tokio::test]
async fn report_mode_and_exemptions_let_reserved_pages_through() {
    let site = site_with_every_signal().await;
    let gate = Gate::start(&format!(
        "{CLIENTS}site = [{{ hosts = [\"b.test\"], exempt = \"licensed\" }}]"
    ));
    for (agent, path, _) in reserved_pages() {
        assert_eq!(gate.get(&site.url(&path)).agent(agent).sign_in("trial", "r").await.status, 200);
        assert_eq!(gate.get(&site.url_at("b.test", &path)).sign_in("train", "t").await.status, 200);
    }
    let first = &gate.records("decision")[0];
    assert_eq!((&first["reason"], &first["enforced"]), (&"usage_reserved".into(), &false.into()));
    let responses = gate.await_records("response", 16).await;
    assert_eq!(
        responses.iter().filter(|it| it["reserved"] == true && it["withheld"] != true).count(),
        5
    );
}

#[tokio::test]
async fn notices_are_logged_apart_from_signals_and_refuse_nothing() {
    let site = Site::http("License: https://a.test/site.xml\nUser-agent: *\nAllow: /").await;
    let page = "<meta name=robots content=noarchive><link type=application/rsl+xml href=/page.xml>";
    let page = reply(200, page).header("content-type", "text/html");
    let link = r#"</header.xml>; rel="license"; type="application/rsl+xml""#;
    site.set("/page", page.header("x-robots-tag", "noindex").header("link", link));
    site.set("/paid", reply(402, "").header("crawler-price", "USD 0.01"));

    let mut gate = Gate::start(r#"purposes = ["search", "ai-train"]"#);
    assert_eq!(gate.get(&site.url("/page")).await.status, 200);
    gate.await_records("response", 1).await;
    assert_eq!(gate.get(&site.url("/paid")).await.header("crawler-price"), "USD 0.01");
    gate.stop().await;

    let (decisions, responses) = (gate.records("decision"), gate.records("response"));
    assert_eq!(
        json!([decisions[0]["notices"], responses[0]["notices"], responses[1]["notices"]]),
        json!([
            [{ "kind": "license", "source": "robots.txt", "value": "https://a.test/site.xml" }],
            [
                { "kind": "noindex", "source": "header" },
                { "kind": "license", "source": "header", "value": "/header.xml" },
                { "kind": "noarchive", "source": "meta" },
                { "kind": "license", "source": "meta", "value": "/page.xml" },
            ],
            [{ "kind": "price", "source": "header", "value": "USD 0.01" }],
        ])
    );
    assert!(decisions.iter().chain(&responses).all(|record| record["signals"].is_null()));
    assert_eq!(site.paths(), ["/page", "/paid"]);
}

#[tokio::test]
async fn a_missing_or_malformed_tdmrep_reserves_nothing() {
    let gate = Gate::start(r#"purposes = ["ai-input"]"#);
    for answer in [reply(404, ""), reply(200, "<html>")] {
        let site = Site::http("").await;
        site.set(TDMREP, answer);
        for _ in 0..2 {
            assert_eq!(gate.get(&site.url("/")).await.status, 200);
        }
        assert_eq!(site.count(TDMREP), 1);
    }
}
