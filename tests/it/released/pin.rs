//! Makes a release's folder, for `tests/released/pin.sh`.

use std::path::PathBuf;
use std::{env, fs};

use super::state::OUTPUTS;
use super::{THIS_BUILD, assert_settings_accepted, commands, crawl, files_in, fleet_keys, stdout};

/// Without the script's variables, this pins the current build into a temporary folder.
#[tokio::test]
#[ignore = "needs redis-server; run by tests/released/pin.sh"]
async fn pin_a_release() {
    let scratch = tempfile::tempdir().unwrap();
    fs::write(scratch.path().join("settings.txt"), "").unwrap();
    let binary = env::var_os("PIN_BINARY").map_or(THIS_BUILD.into(), PathBuf::from);
    let dir = env::var_os("PIN_DIR").map_or(scratch.path().into(), PathBuf::from);
    assert!(dir.join("settings.txt").exists(), "list the new settings in {dir:?}/settings.txt");
    assert_settings_accepted(&binary, &dir.join("settings.txt"));

    let commands = commands::list(&binary);
    commands::assert_accepted(&binary, &commands);
    let (gate, emitted) = crawl::run(&binary).await;
    let home = gate.path("").display().to_string();
    let keep = |name: &str, bytes: &[u8]| {
        for private in [home.trim_end_matches('/'), "PRIVATE KEY"] {
            assert!(!String::from_utf8_lossy(bytes).contains(private), "{name} holds {private}");
        }
        fs::write(dir.join(name), bytes).unwrap();
    };

    for folder in ["state", "output"] {
        let _ = fs::remove_dir_all(dir.join(folder));
        fs::create_dir(dir.join(folder)).unwrap();
    }
    for file in files_in(&gate.path("state")) {
        let name = file.file_name().unwrap().to_str().unwrap();
        if ["store.db", "overrides.json"].contains(&name) || name.contains("audit.jsonl") {
            keep(&format!("state/{name}"), &fs::read(&file).unwrap());
        }
    }
    for (name, list) in emitted.files().into_iter().chain([("commands.txt", &commands)]) {
        keep(name, list.to_string().as_bytes());
    }
    keep(fleet_keys::FILE, fleet_keys::dump(&binary).await.as_bytes());
    for (name, arguments) in OUTPUTS {
        keep(name, stdout(&binary, &gate, arguments).as_bytes());
    }
}
