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

#[test]
fn a_listed_domain_that_an_earlier_entry_takes_is_named_by_its_line() {
    let gate = Gate::prepare(
        "site = [{ hosts = ['*.shop.test'], delay = 1 }, { hosts_file = 'list', block = true }]",
    );
    fs::write(gate.path("list"), "a.test\nwww.shop.test\n").unwrap();
    let (code, _, said) = gate.cli(&["config", "check"]);
    assert!(code == 0 && said.contains(r#"list:2: "www.shop.test""#), "{said}");
}
