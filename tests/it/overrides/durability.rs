//! What an override outlasts, and whom it binds.

use std::fs;

use super::BLOCKED;
use crate::run::Run;
use crate::support::{Gate, Site, eventually};

#[tokio::test]
async fn a_block_outlasts_a_crash_a_cache_clear_and_a_damaged_store() {
    let (mut gate, site) = (Gate::prepare(""), Site::http("").await);
    assert!(gate.site("block a.test").contains("no gate is running"));
    gate.serve();
    gate.stdout(&["cache", "clear"]);
    assert_eq!(gate.get(&site.url("/")).await.outcome(), BLOCKED);

    gate.kill();
    for name in ["store.db", "store.db-wal"] {
        fs::write(gate.path("state").join(name), "damage".repeat(1000)).unwrap();
    }
    gate.serve();
    assert_eq!(gate.get(&site.url("/")).await.outcome(), BLOCKED);
    assert_eq!(site.seen().len(), 0);
    assert_eq!(gate.records("override").len(), 2, "each start records what it applies");
}

#[tokio::test]
async fn a_running_gate_keeps_its_overrides_when_their_file_is_damaged_and_restores_it() {
    let (mut gate, site) = (Gate::start(""), Site::http("").await);
    let file = gate.path("state/overrides.json");
    gate.site("block a.test");
    fs::write(&file, "{").unwrap();
    let is_degraded = async || (gate.status()["health"]["state"] == "degraded").then_some(());
    eventually("the notice", is_degraded).await;
    assert_eq!(gate.get(&site.url("/")).await.outcome(), BLOCKED);

    fs::remove_file(&file).unwrap();
    eventually("the file", async || file.exists().then_some(())).await;
    gate.kill();
    assert!(gate.stdout(&["site", "list"]).contains("a.test"));
}

#[test]
fn no_gate_starts_with_overrides_that_it_cannot_read() {
    let gate = Gate::prepare("");
    gate.site("block a.test");
    for (contents, hint) in [("{", "repair the file"), (r#"{"v":2,"overrides":0}"#, "newer")] {
        fs::write(gate.path("state/overrides.json"), contents).unwrap();
        let (code, _, said) = gate.cli(&["run", "--", "true"]);
        assert!(code != 0 && said.contains("overrides.json") && said.contains(hint), "{said}");
    }
}

#[tokio::test]
async fn a_block_binds_the_runs_that_share_the_state_directory_or_the_settings() {
    let (gate, site) = (Gate::prepare(""), Site::http("").await);
    let runs = [Run::start(&gate, &[]), Run::start(&gate, &["--state-dir", "elsewhere"])];
    gate.site("block a.test");
    assert_eq!(runs[0].get(&site.url("/")).await.outcome(), BLOCKED);
    let is_blocked = async || (runs[1].get(&site.url("/")).await.status == 403).then_some(());
    eventually("the block", is_blocked).await;

    let later = Run::start(&gate, &["--state-dir", "another"]);
    assert_eq!(later.get(&site.url("/")).await.outcome(), BLOCKED);
    for run in runs.into_iter().chain([later]) {
        assert!(run.finish().contains("site_blocked"));
    }
}

#[tokio::test]
async fn a_site_can_be_blocked_while_the_settings_are_broken() {
    let (gate, site) = (Gate::start(""), Site::http("").await);
    let settings = fs::read_to_string(gate.path("crawlgate.toml")).unwrap();
    fs::write(gate.path("crawlgate.toml"), settings + "\n[[site]]\nhosts = [\"a.te").unwrap();
    gate.site("block a.test");
    assert_eq!(gate.get(&site.url("/")).await.outcome(), BLOCKED);
}

#[test]
fn overrides_that_are_given_at_once_are_all_kept() {
    let gate = Gate::prepare("");
    std::thread::scope(|scope| {
        for number in 0..8 {
            let gate = &gate;
            scope.spawn(move || gate.site(&format!("block s{number}.test")));
        }
    });
    assert_eq!(gate.stdout(&["site", "list", "--json"]).lines().count(), 8);
}
