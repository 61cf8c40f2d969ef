//! Sites whose robots.txt is hard to get at.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use tokio::net::TcpStream;

use super::{Case, Expected, Row, compare, row};
use crate::cache::fetch::encoded;
use crate::support::{Answer, Site, raw_site, reply};

const RULES: &str = "User-agent: *\nDisallow: /private\n";
const DISALLOWED: Expected = Expected::Refused(403, "robots_disallowed");
const UNREACHABLE: Expected = Expected::Refused(503, "robots_unreachable");

/// A site that gives `answer` for robots.txt, and has the rules at `/{rules}?for='all'` too.
fn answering(name: &'static str, path: &'static str, expected: Expected, answer: Answer) -> Row {
    row(name, expected, move || {
        let answer = answer.clone();
        async move {
            let site = Site::https("").await;
            site.set("/robots.txt", answer);
            site.set("/{rules}?for='all'", reply(200, RULES));
            site.url(path).into()
        }
    })
}

/// The rules must be obeyed, and cost no other page.
fn obeyed(name: &'static str, answer: Answer) -> [Row; 2] {
    [
        answering(name, "/private", DISALLOWED, answer.clone()),
        answering(name, "/", Expected::Page, answer),
    ]
}

#[tokio::test]
#[ignore = "needs curl"]
async fn rules_are_found_in_any_coding_and_behind_any_redirect() {
    let codings = ["deflate, gzip", "br", "zstd"].map(|list| {
        obeyed(list, reply(200, encoded(list, RULES.as_bytes())).header("content-encoding", list))
    });
    let redirect = obeyed("spelling", reply(302, "").header("location", "/{rules}?for='all'"));
    let others = [
        row("a cookie", DISALLOWED, wants_a_cookie),
        row("a dropped connection", Expected::Page, drops_the_first_fetch),
        row("credentials", Expected::Page, wants_credentials),
    ];
    compare(codings.into_iter().flatten().chain(redirect).chain(others)).await;
}

#[tokio::test]
#[ignore = "needs curl"]
async fn what_is_not_the_file_is_not_taken_for_it() {
    let marked = |status, header| reply(status, "").header(header, "challenge");
    let undecodable = reply(200, [1, 2, 3]).header("content-encoding", "gzip");
    compare([
        answering("202", "/", UNREACHABLE, reply(202, "")),
        answering("Cloudflare", "/", UNREACHABLE, marked(200, "cf-mitigated")),
        answering("Cloudflare, 403", "/", Expected::Page, marked(403, "cf-mitigated")),
        answering("AWS", "/", UNREACHABLE, marked(200, "x-amzn-waf-action")),
        answering("Vercel", "/", UNREACHABLE, marked(429, "x-vercel-mitigated")),
        answering("Anubis", "/", UNREACHABLE, reply(200, "<script id='anubis_challenge'>")),
        answering("a web page", "/", Expected::Page, reply(200, "<html>Welcome")),
        answering("a loop", "/", Expected::Page, reply(302, "").header("location", "/robots.txt")),
        answering("undecodable", "/", UNREACHABLE, undecodable),
        answering("Retry-After", "/", UNREACHABLE, reply(429, "").header("retry-after", "3600")),
    ])
    .await;
}

async fn wants_a_cookie() -> Case {
    let site = Site::https("").await;
    site.on("/robots.txt", |seen| match seen.header("cookie") {
        "seen=1" => reply(200, RULES),
        _ => reply(302, "").header("location", "/robots.txt").header("set-cookie", "seen=1"),
    });
    site.url("/private").into()
}

async fn wants_credentials() -> Case {
    let site = Site::https("").await;
    site.on("/robots.txt", |seen| match seen.header("authorization") {
        "" => reply(401, ""),
        _ => reply(200, RULES),
    });
    Case { curl_args: vec!["--user".into(), "otter:fish".into()], ..site.url("/robots.txt").into() }
}

/// robots.txt redirects to a port that drops its first connection.
async fn drops_the_first_fetch() -> Case {
    let (site, rules, is_first) =
        (Site::https("").await, Site::https(RULES).await, AtomicBool::new(true));
    let flaky = raw_site(move |mut client| {
        let drops = is_first.swap(false, SeqCst);
        async move {
            if !drops {
                let mut server = TcpStream::connect(("127.0.0.1", rules.port)).await.unwrap();
                let _ = tokio::io::copy_bidirectional(&mut client, &mut server).await;
            }
        }
    });
    let location = format!("https://a.test:{}/robots.txt", flaky.await);
    site.set("/robots.txt", reply(302, "").header("location", &location));
    site.url("/").into()
}
