//! The status page, as a person uses it.

use serde_json::{Value, json};

use super::browser::Browser;
use super::lists::hang_up;
use super::{LISTEN, ROBOTS, start};
use crate::support::{Site, eventually, raw_site, reply, together};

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
    page.await_text("#answer", "the gate is backing off").await;
    gate.site("resume a.test");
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

#[tokio::test]
#[ignore = "needs Chromium"]
async fn explain_gives_the_proxys_answer_and_says_what_it_assumes() {
    let site = Site::http("").await;
    let (gate, admin) = start(&format!(
        "agents = 'OtterBot'\npacing = {{ max_requests = 1, budget_period = '365d' }}
        upstream.hosts = {{ 'shop.test' = '127.0.0.1:{}' }}",
        site.port
    ));
    let mut page = Browser::open(&format!("http://{}/", admin.address)).await;
    page.await_text("#state", "Ready").await;
    for (typed, url) in [
        ("shop.test:80/cart", "http://shop.test/cart"),
        ("//shop.test:8080?next=a:443", "http://shop.test:8080/?next=a:443"),
    ] {
        page.submit("#url", typed).await;
        let answer = page.await_text("#answer", url).await;
        assert!(answer.starts_with("Allowed") && answer.contains("http:// is assumed"), "{answer}");
    }

    gate.get("http://shop.test/").await;
    page.submit("#user-agent", "HeronBot/1.0").await;
    let answer = page.await_text("#answer", "Refused").await;
    for part in ["budget_spent", "429", "Retry after", "`agents` is set to OtterBot"] {
        assert!(answer.contains(part), "{answer}");
    }
    assert_eq!(page.close().await, Vec::<Value>::new());
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn no_row_is_out_of_sight_and_a_paused_list_claims_nothing() {
    let ((gate, admin), site) = (start("pacing.max_wait = '2h'"), Site::http(ROBOTS).await);
    let mut page = Browser::open(&format!("http://{}/", admin.address)).await;
    page.await_text("main", "Nothing has been refused.").await;
    page.click("#hold").await;
    assert!(!page.await_text("main", "This list is paused").await.contains("Nothing has been"));

    (0..8).for_each(|number| drop(gate.site(&format!("block h{number}.test"))));
    gate.get(&site.url_at("h0.test", "/")).await;
    together(vec![gate.get(&site.url("/private")); 20]).await;
    hang_up(&gate, 12).await;
    let waiting = tokio::spawn(gate.get(&site.url_at("slow.test", "/")).attempt());
    page.await_text("#hosts", "site slow").await;
    assert_eq!(page.text("#refusals").await, "");

    page.evaluate("location = '/healthz'").await;
    page.await_text("pre", "ok").await;
    page.evaluate("history.back()").await;
    let refusals = page.await_text("#refusals", "site_blocked").await;
    assert_eq!(refusals.matches("robots_disallowed").count(), 10);
    page.await_text("#refusals-more", "Show all 21").await;
    page.click("#refusals-more").await;
    assert_eq!(page.text("#refusals").await.matches("robots_disallowed").count(), 20);

    page.await_text("#hang-ups", "slow.test").await;
    assert_eq!(page.text("#overrides").await.matches("every path").count(), 8);
    let is_cut =
        "(it) => it.scrollHeight > it.clientHeight && getComputedStyle(it).overflowY != 'visible'";
    let cut = format!("[...document.querySelectorAll('section, section *')].some({is_cut})");
    assert_eq!(page.evaluate(&cut).await, false);
    assert_eq!(page.close().await, Vec::<Value>::new());
    waiting.abort();
}
