//! The status page, as a person uses it.

use serde_json::{Value, json};

use super::browser::Browser;
use super::{LISTEN, ROBOTS, start};
use crate::support::{Site, eventually, raw_site, reply};

#[tokio::test]
#[ignore = "needs Chromium"]
async fn the_page_follows_a_crawl_and_explains_urls() {
    let (mut gate, admin) = start(
        "client = [{ name = 'otter', password = 'o' },
                   { name = 'trial', password = 't', mode = 'report' }]",
    );
    let site = Site::https(&format!("{ROBOTS}User-agent: HeronBot\nDisallow: /\n")).await;
    site.set("/busy", reply(429, "").header("retry-after", "7200"));
    let mut page = Browser::open(&format!("http://{}/", admin.address)).await;
    page.await_text("#state", "Ready").await;
    page.await_text("main", "Nothing has been refused.").await;

    for path in ["/a", "/b", "/private?token=hunter2", "/busy"] {
        gate.get(&site.url(path)).sign_in("otter", "o").await;
    }
    page.await_text("#hosts", "since the site answered 429").await;
    page.await_text("#failures", "/busy").await;
    let decisions = page.await_text("#decisions", "otter\t3").await;
    assert!(decisions.trim().starts_with("robots_allowed"), "{decisions}");
    page.await_text("#refusals", "/private?token=REDACTED").await;
    page.await_text("#refusals", "Disallow: /private (line 2), for *").await;
    page.await_text("#cache", "75%").await;
    let bar = "document.querySelector('#chart .refused').getBBox().height > 0";
    eventually("a rate", async || (page.evaluate(bar).await == true).then_some(())).await;

    page.submit("#url", &site.url("/open")).await;
    page.await_text("#answer", "Allowed").await;
    page.submit("#user-agent", "HeronBot/1.0").await;
    let answer = page.await_text("#answer", "Refused").await;
    assert!(answer.contains("Disallow: / (line 4)") && answer.contains("HeronBot"), "{answer}");
    page.evaluate("document.querySelector('#client').value = 'trial'").await;
    page.submit("#url", &site.url("/open").replace("https://", "")).await;
    page.await_text("#answer", "Forwarded only by report mode").await;
    page.submit("#user-agent", "OtterBot/2.0 (Zürich)").await;
    page.submit("#url", &site.url("/open?next=https://a.test/").replacen("https://", "", 1)).await;
    page.await_text("#answer", "Allowed").await;
    page.submit("#url", "ftp://a.test/").await;
    page.await_text("#answer", "the URL must start with http://").await;
    assert_eq!(site.count("/open"), 0);

    let distrustful =
        gate.get(&site.url("/")).sign_in("otter", "o").trusting(gate.path("site-ca.pem"));
    distrustful.tls_as("a.test").await.unwrap_err();
    let notice = page.await_text("#handshakes", "1 TLS handshake with a client has failed").await;
    assert!(
        notice.contains("from otter for a.test") && notice.contains("the gate's CA"),
        "{notice}"
    );

    gate.stop().await;
    page.await_text("#state", "No answer").await;
    assert_eq!(page.close().await, Vec::<Value>::new());
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn strangers_text_stays_text() {
    const MARKUP: &str = "<img/src=x/onerror=window.owned=1><script>window.owned=1</script>";
    let (gate, admin) = start("");
    let site = Site::http(&format!("User-agent: *\nDisallow: /{MARKUP}\u{202e}\n")).await;
    let encoded = MARKUP.replace('<', "%3C").replace('>', "%3E") + "%E2%80%AE";
    let url = site.url(&format!("/{encoded}?'&amp;"));
    assert_eq!(gate.get(&url).agent(&format!("\"'>{MARKUP}")).await.status, 403);

    let mut page = Browser::open(&format!("http://{}/", admin.address)).await;
    let rule = format!(r"Disallow: /{MARKUP}\u{{202e}} (line 2)");
    let row = page.await_text("#refusals", &url).await;
    assert!(row.contains(&rule) && row.contains(&format!("\"'>{MARKUP}")), "{row}");
    page.submit("#url", &url).await;
    let answer = page.await_text("#answer", "Refused").await;
    assert!(answer.contains(&rule), "{answer}");

    gate.stdout(&["site", "block", "b.test", "--reason", MARKUP]);
    page.await_text("#overrides", MARKUP).await;

    let intruded = "'owned' in window || !!document.querySelector('main :is(img, script)')";
    assert_eq!(page.evaluate(intruded).await, false);
    let slip = "try { document.body.innerHTML = '<b>'; 'parsed' } catch (error) { error.name }";
    assert_eq!(page.evaluate(slip).await, "TypeError", "the policy forbids parsing strings");
    let complaints = page.close().await;
    assert!(complaints.iter().all(|it| it.to_string().contains("TrustedHTML")), "{complaints:?}");
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn the_page_asks_for_the_token_and_again_when_it_changes() {
    let hangs_up = raw_site(async |_| ()).await;
    let fleet = format!("fleet = {{ url = 'redis://127.0.0.1:{hangs_up}', on_outage = 'local' }}");
    let (gate, admin) = start(&format!("admin.token = 'sésame ☃'\n{fleet}"));
    let site = Site::http(ROBOTS).await;
    let mut page = Browser::open(&format!("http://{}/", admin.address)).await;
    page.await_text("#sign-in", "Sign in").await;
    assert_eq!(page.text("#wrong-token").await, "");
    page.submit("#token", "guess").await;
    page.await_text("#wrong-token", "does not accept").await;
    assert_eq!(page.text("main").await, "");

    page.submit("#token", "sésame ☃").await;
    page.await_text("#state", "Degraded").await;
    page.await_text("#troubles", "this gate paces alone").await;
    page.submit("#url", &site.url("/private")).await;
    page.await_text("#answer", "robots_disallowed").await;

    gate.reload(&format!("{LISTEN}admin.token = 'another'\n{fleet}")).await;
    page.await_text("#state", "Signed out").await;
    assert_eq!(page.text("main").await, "");
    assert_eq!(page.close().await, Vec::<Value>::new());
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn the_status_page_and_the_report_are_legible_on_a_phone() {
    let (gate, admin) = start("purposes = ['ai-train']\npacing.max_requests = 1000");
    let site = Site::http(&format!("{ROBOTS}Crawl-delay: 0.1\nLicense: /terms.xml")).await;
    site.set("/art", reply(200, "").header("x-robots-tag", "noai"));
    site.set("/busy", reply(429, "").header("retry-after", "7200"));
    let (host, long) =
        (format!("{}.test", "w".repeat(60)), format!("/private/{}", "x".repeat(200)));
    for path in ["/", "/art", &long, "/busy"] {
        gate.get(&site.url_at(&host, path)).agent(&format!("OtterBot/{long}")).await;
    }
    gate.site(&format!("block {host} --path {long}"));
    gate.stdout(&["audit", "report", "--domain", &host, "--html", "report.html"]);

    for (url, last) in [
        (format!("http://{}/", admin.address), "#overrides"),
        (format!("file://{}", gate.path("report.html").display()), "body"),
    ] {
        let mut page = Browser::open(&url).await;
        page.await_text(last, &host).await;
        for color_scheme in ["light", "dark"] {
            assert_eq!(
                page.flaws_on_a_phone(color_scheme).await,
                json!([]),
                "{url} {color_scheme}"
            );
        }
        assert_eq!(page.close().await, Vec::<Value>::new());
    }
}
