//! `hosts_file`, and the warning for a `[[site]]` that an earlier one hides.

use std::fs;

use crate::support::{Gate, Site};

#[test]
fn a_hidden_pattern_gets_a_warning_with_both_lines_wherever_settings_are_loaded() {
    let mut gate = Gate::prepare("");
    let settings = r#"listen = "127.0.0.1:0"
        [[site]]
        hosts = ["*.shop.test"]
        [[site]]
        hosts = [
            "shop.test",
            "www.shop.test",
            "*.eu.shop.test",
        ]
        block = true"#;
    fs::write(gate.path("crawlgate.toml"), settings).unwrap();
    gate.serve();
    let outputs = [gate.cli(&["config", "check"]), (0, String::new(), gate.stderr())];
    for (code, _, said) in outputs.into_iter().chain([gate.cli(&["reload"])]) {
        let warnings: Vec<_> = said.lines().filter(|it| it.contains("matches first")).collect();
        assert_eq!((code, warnings.len()), (0, 2), "{said}");
        for (warning, at) in warnings.iter().zip([r#":7: "www.shop"#, r#":8: "*.eu.shop"#]) {
            assert!(warning.contains(at) && warning.contains("(line 3)"), "{warning}");
        }
    }
}

#[tokio::test]
async fn a_hosts_file_covers_its_domains_and_is_read_again_on_reload() {
    let mut gate = Gate::prepare("site = [{ hosts_file = 'list', block = 'on the list' }]");
    let list = "# asked\r\nShop.test\r\nhttps://news.test/a\r\n0.0.0.0 a.test b.test # ads\r\n";
    fs::write(gate.path("list"), list).unwrap();
    gate.serve();
    let site = Site::http("").await;
    let status = async |host| gate.get(&site.url_at(host, "/")).await.status;
    for host in ["shop.test", "www.news.test", "b.test"] {
        assert_eq!(status(host).await, 403, "{host}");
    }
    assert_eq!(status("workshop.test").await, 200);
    assert!(gate.decided("detail")[0].contains("on the list"));

    fs::write(gate.path("list"), "workshop.test\n\nnot a domain\n").unwrap();
    let (code, _, said) = gate.cli(&["reload"]);
    assert!(code == 2 && said.contains(r#"list:3: "not a domain""#), "{said}");
    fs::write(gate.path("list"), "workshop.test").unwrap();
    gate.stdout(&["reload"]);
    assert_eq!((status("shop.test").await, status("workshop.test").await), (200, 403));
    assert_ne!(
        gate.records("start")[0]["config_sha256"],
        gate.records("reload")[0]["config_sha256"]
    );
}

#[tokio::test]
async fn a_spreadsheet_blocks_its_sites_and_exempts_no_more_than_it_lists() {
    let mut gate = Gate::prepare(
        "site = [{ hosts_file = 'blocked.csv', block = true }, { hosts_file = 'ours.csv', exempt = 'ours' }]",
    );
    fs::write(gate.path("blocked.csv"), "Domain name,Note\r\nhttps://www.shop.test/,\"a, b\"\r\n")
        .unwrap();
    fs::write(gate.path("ours.csv"), "Test\nhttps://www.docs.test/,\n||wiki.test^\n").unwrap();
    gate.serve();
    let site = Site::http("User-agent: *\nDisallow: /").await;
    for (host, reason) in [
        ("shop.test", "site_blocked"),
        ("www.docs.test", ""),
        ("wiki.test", ""),
        ("docs.test", "robots_disallowed"),
        ("other.test", "robots_disallowed"),
    ] {
        assert_eq!(gate.get(&site.url_at(host, "/")).await.outcome().1, reason, "{host}");
    }
    fs::write(gate.path("ours.csv"), "Website\ndocs.test\nco.uk\n").unwrap();
    let (code, _, said) = gate.cli(&["reload"]);
    assert!(code == 2 && said.contains(r#"ours.csv:3: "co.uk" would cover every site"#), "{said}");
}

#[test]
fn a_value_that_would_widen_an_exemption_or_delete_evidence_is_an_error_with_its_line() {
    let gate = Gate::prepare("");
    for (table, line, cause) in [
        ("[[site]]\nhosts = 'a.test'", "exempt = 'no'", "would be turned on"),
        ("[[site]]\nhosts = 'a.test'", "tunnel = 'False'", "would be turned on"),
        ("[[site]]\nhosts = 'a.test'", "insecure = '0'", "would be turned on"),
        ("[[site]]\nexempt = 'ours'", "hosts = 'shop.*'", "anyone can register"),
        ("\n[audit]", "keep = 30", "a clear unit"),
        ("\n[audit]", "keep = '30'", "a clear unit"),
        ("\n[audit]", "keep = '6m'", "a clear unit"),
    ] {
        fs::write(gate.path("crawlgate.toml"), format!("{table}\n{line}")).unwrap();
        let (code, _, said) = gate.cli(&["config", "check"]);
        assert!(code == 2 && said.contains("toml:3: ") && said.contains(cause), "{line}: {said}");
    }
}

#[test]
fn a_listed_domain_that_an_earlier_entry_takes_is_named_by_its_line() {
    let gate = Gate::prepare(
        "site = [{ hosts = ['*.shop.test'], delay = 1 }, { hosts_file = 'list', block = true }]",
    );
    fs::write(gate.path("list"), "a.test\neu.shop.test\n").unwrap();
    let (code, _, said) = gate.cli(&["config", "check"]);
    assert!(code == 0 && said.contains(r#"list:2: "eu.shop.test""#), "{said}");
}
