//! Sites that leave intermediates out of their chain.

use super::assert_fails_for_good;
use super::pki::{Cert, TlsSite, ca, der, gate_trusting, leaf};
use crate::support::{Gate, Site, closed_port, reply, together};

/// A root, its intermediate, and a server that has the intermediate at `/ca`.
struct Authority {
    root: Cert,
    intermediate: Cert,
    server: Site,
}

impl Authority {
    async fn new() -> Self {
        let (root, server) = (ca("root").self_signed(), Site::http("").await);
        let intermediate = ca("intermediate").signed_by(&root);
        server.set("/ca", reply(200, intermediate.der()));
        Self { root, intermediate, server }
    }

    fn url(&self, path: &str) -> String {
        self.server.url_at("ca.test", path)
    }

    /// A site that sends only its own certificate.
    async fn site(&self, urls: &[&str]) -> TlsSite {
        TlsSite::start(&[&leaf().aia(urls).signed_by(&self.intermediate)]).await
    }

    fn gate(&self, settings: &str) -> Gate {
        gate_trusting(&self.root, settings)
    }
}

/// The result has either the definite lengths of DER or the indefinite ones of BER.
fn pkcs7(certificates: &[&[u8]], indefinite: bool) -> Vec<u8> {
    let wrap = |tag, parts: &[&[u8]]| match indefinite {
        true => [&[tag, 0x80], &parts.concat()[..], &[0, 0]].concat(),
        false => der(tag, parts),
    };
    let oid = |last| der(0x06, &[&[0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 1, 7, last]]);
    let (version, none, data) = (der(0x02, &[&[1]]), der(0x31, &[]), der(0x30, &[&oid(1)]));
    let signed_data = wrap(0x30, &[&version, &none, &data, &wrap(0xa0, certificates), &none]);
    wrap(0x30, &[&oid(2), &wrap(0xa0, &[&signed_data])])
}

#[tokio::test]
async fn one_recorded_fetch_serves_every_site_of_an_issuer_and_outlasts_a_reload() {
    let authority = Authority::new().await;
    authority.server.set("/ca", reply(200, authority.intermediate.der()).after(300));
    let (url, gate) = (authority.url("/ca"), authority.gate("upstream.via = true"));
    let mut sites = Vec::new();
    for _ in 0..4 {
        sites.push(authority.site(&[&url]).await);
    }
    for page in together(sites.iter().map(|site| gate.get(&site.url("/open")))).await {
        assert_eq!(page.text(), "page /open");
    }
    assert_eq!(gate.get(&sites[0].url("/private")).await.status, 403);

    gate.reload("").await;
    let later = authority.site(&[&url]).await;
    later.behind.set("/robots.txt", reply(404, "").header("connection", "close"));
    assert_eq!(gate.get(&later.url("/")).await.status, 200);
    assert_eq!(later.handshakes(), 2, "one for robots.txt and one for the page: none failed");

    let [fetch] = &authority.server.seen()[..] else { panic!("{:?}", authority.server.seen()) };
    assert!(fetch.header("user-agent").starts_with("crawlgate/"));
    assert_eq!(fetch.header("via"), "1.1 crawlgate");
    let [record] = &gate.await_records("aia", 1).await[..] else { panic!("one record") };
    assert_eq!((&record["url"], &record["status"]), (&url.into(), &200.into()));
    assert!(sites.iter().any(|site| record["origin"] == site.url("")), "{record}");
    assert!(record["sha256"].is_string() && record["error"].is_null(), "{record}");
}

#[tokio::test]
async fn an_issuer_may_come_as_der_pem_or_pkcs7_and_among_others() {
    let authority = Authority::new().await;
    let (gate, other) = (authority.gate(""), ca("other").self_signed());
    let both = [other.der(), authority.intermediate.der()];
    let files = [
        [both[1], b"\r\n"].concat(),
        format!("subject=x\r\n{}{}", other.signed.pem(), authority.intermediate.signed.pem())
            .into(),
        pkcs7(&both, false),
        pkcs7(&both, true),
        pem::encode(&pem::Pem::new("PKCS7", pkcs7(&both, false))).into(),
    ];
    for (number, file) in files.iter().enumerate() {
        let path = format!("/{number}");
        authority.server.set(&path, reply(200, file));
        let site = authority.site(&[&authority.url(&path)]).await;
        assert_eq!(gate.get(&site.url("/")).await.text(), "page /", "file {number}");
    }
}

#[tokio::test]
async fn any_part_of_a_chain_may_be_missing_or_wrong() {
    let authority = Authority::new().await;
    let lower = ca("lower").aia(&[&authority.url("/ca")]).signed_by(&authority.intermediate);
    authority.server.set("/lower", reply(200, lower.der()));
    let own = leaf().aia(&[&authority.url("/lower")]).signed_by(&lower);
    let expired = ca("lower").expired().signed_by(&authority.root);
    let namesake = ca("lower").signed_by(&authority.root);
    for (sent, fetched) in [
        (vec![&own], vec!["/lower", "/ca"]),
        (vec![&own, &lower], vec!["/ca"]),
        (vec![&own, &authority.intermediate], vec!["/lower"]),
        (vec![&own, &expired], vec!["/lower", "/ca"]),
        (vec![&own, &namesake], vec!["/lower", "/ca"]),
        (vec![&own, &lower, &authority.intermediate], vec![]),
    ] {
        let (site, before) = (TlsSite::start(&sent).await, authority.server.paths().len());
        assert_eq!(authority.gate("").get(&site.url("/")).await.text(), "page /");
        assert_eq!(authority.server.paths()[before..], fetched);
    }
}

#[tokio::test]
async fn a_later_url_stands_in_for_one_that_fails() {
    let authority = Authority::new().await;
    let closed = format!("http://ca.test:{}/", closed_port());
    let urls = ["ldap://ca.test/cn=ca", &closed, &authority.url("/junk"), &authority.url("/ca")];
    let site = authority.site(&urls).await;
    assert_eq!(authority.gate("").get(&site.url("/")).await.text(), "page /");
}

#[tokio::test]
async fn what_is_fetched_is_never_a_root() {
    let authority = Authority::new().await;
    let stranger = ca("stranger").self_signed();
    authority.server.set("/stranger", reply(200, stranger.der()));
    let own = leaf().aia(&[&authority.url("/stranger")]).signed_by(&stranger);
    let (site, gate) = (TlsSite::start(&[&own]).await, authority.gate(""));
    for host in ["a.test", "b.test"] {
        assert_fails_for_good(&gate.get(&site.url_at(host, "/")).await, "unknown issuer");
    }
    assert_eq!((authority.server.count("/stranger"), site.behind.seen().len()), (1, 0));
}

#[tokio::test]
async fn a_certificate_that_no_issuer_would_make_valid_causes_no_fetch() {
    let authority = Authority::new().await;
    let (url, gate) = (authority.url("/ca"), authority.gate(""));
    let site = authority.site(&[&url]).await;
    assert_fails_for_good(&gate.get(&site.url_at("c.test", "/")).await, "not for the name");
    let expired = leaf().aia(&[&url]).expired().signed_by(&authority.intermediate);
    assert_fails_for_good(&gate.get(&TlsSite::start(&[&expired]).await.url("/")).await, "expired");
    assert!(authority.server.seen().is_empty());
}

#[tokio::test]
async fn a_failed_fetch_is_explained_recorded_and_remembered() {
    let authority = Authority::new().await;
    let gate = authority.gate("robots.fetch_timeout = '1m'\nupstream.connect_timeout = '1m'");
    let padded = [authority.intermediate.der(), &[0; 64 * 1024]].concat();
    let cases = [
        (reply(404, authority.intermediate.der()), "answered 404"),
        (reply(302, "").header("location", "/ca"), "follows no redirect"),
        (reply(200, "<html>"), "holds no certificate"),
        (reply(200, [0x30, 0x80].repeat(30_000)), "holds no certificate"),
        (reply(200, padded), "larger than 64 KiB"),
        (reply(200, "").after(600_000), "no complete answer in 5s"),
    ];
    for (number, (answer, words)) in cases.into_iter().enumerate() {
        let path = format!("/{number}");
        authority.server.set(&path, answer);
        let site = authority.site(&[&authority.url(&path)]).await;
        for host in ["a.test", "b.test"] {
            assert_fails_for_good(&gate.get(&site.url_at(host, "/")).await, words);
        }
        assert_eq!(authority.server.count(&path), 1);
        let records = gate.await_records("aia", number + 1).await;
        assert!(records[number]["error"].as_str().unwrap().contains(words));
    }
    assert_eq!(authority.server.count("/ca"), 0);
}

#[tokio::test]
async fn a_long_chain_is_followed_for_five_issuers() {
    let authority = Authority::new().await;
    let mut issuer = ca("top").self_signed();
    for depth in 0..9 {
        authority.server.set(&format!("/{depth}"), reply(200, issuer.der()));
        let url = authority.url(&format!("/{depth}"));
        let draft = if depth < 8 { ca(&depth.to_string()) } else { leaf() };
        issuer = draft.aia(&[&url]).signed_by(&issuer);
    }
    let site = TlsSite::start(&[&issuer]).await;
    assert_eq!(authority.gate("").get(&site.url("/")).await.status, 502);
    assert_eq!(authority.server.seen().len(), 5);
}

#[tokio::test]
async fn a_block_stops_the_fetch_until_it_is_lifted() {
    let authority = Authority::new().await;
    let gate = authority.gate("site = [{ hosts = 'ca.test', block = true }]");
    let site = authority.site(&[&authority.url("/ca")]).await;
    assert_fails_for_good(&gate.get(&site.url("/")).await, "the operator has blocked ca.test");
    assert!(authority.server.seen().is_empty());
    gate.reload("").await;
    assert_eq!(gate.get(&site.url_at("b.test", "/")).await.status, 200);
}

#[tokio::test]
async fn allow_loopback_does_not_open_an_address_to_the_fetch() {
    let authority = Authority::new().await;
    let gate = authority.gate("upstream = { allow = [], allow_loopback = true }");
    let urls = ["127.0.0.1", "localhost", "ca.test"].map(|it| authority.server.url_at(it, "/ca"));
    let own = leaf().aia(&urls.each_ref().map(String::as_str)).with(|it| {
        it.subject_alt_names = vec![rcgen::SanType::IpAddress([127, 0, 0, 1].into())];
    });
    let site = TlsSite::start(&[&own.signed_by(&authority.intermediate)]).await;
    assert_fails_for_good(&gate.get(&site.url_at("127.0.0.1", "/")).await, "not a public address");
    assert!(authority.server.seen().is_empty());
}

#[tokio::test]
async fn the_fetch_goes_through_the_parent_but_not_to_a_private_address_for_an_unknown_site() {
    let parent = Gate::start(
        "[[site]]\nhosts = 'a.test'\ntunnel = 'a parent'\ninsecure = 'it fetches no issuer itself'\n\
         [[site]]\nhosts = '*'\nexempt = 'a parent'",
    );
    let authority = Authority::new().await;
    let gate = authority.gate(&format!("upstream.parent = 'http://{}'", parent.address));
    let site = authority.site(&[&authority.server.url_at("127.0.0.1", "/ca")]).await;
    assert_fails_for_good(&gate.get(&site.url("/")).await, "not at a public address");
    assert!(authority.server.seen().is_empty());

    let by_name = authority.site(&[&authority.url("/ca")]).await;
    assert_eq!(gate.get(&by_name.url("/")).await.text(), "page /");
    assert!(parent.decided("url").contains(&authority.url("/ca")));
}
