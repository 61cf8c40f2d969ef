//! What worked with a release keeps working. Each folder in `tests/released/` pins one.

mod commands;
mod crawl;
mod fleet_keys;
mod list;
mod pin;
mod state;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use jiff::{SignedDuration, Timestamp};

use self::list::List;
use crate::support::Gate;

const THIS_BUILD: &str = env!("CARGO_BIN_EXE_crawlgate");

#[tokio::test]
async fn every_released_record_refusal_route_and_metric_is_still_emitted() {
    let (_gate, emitted) = crawl::run(THIS_BUILD.as_ref()).await;
    for release in releases() {
        for (name, list) in emitted.files() {
            let missing = List::read(&release.join(name)).without(list);
            assert!(missing.is_empty(), "gone from {}/{name}:\n{missing}", release.display());
        }
    }
}

#[test]
fn every_released_command_and_flag_is_still_accepted() {
    for release in releases() {
        commands::assert_accepted(THIS_BUILD.as_ref(), &List::read(&release.join("commands.txt")));
    }
}

#[test]
fn every_released_setting_is_still_accepted() {
    for release in releases() {
        assert_settings_accepted(THIS_BUILD.as_ref(), &release.join("settings.txt"));
    }
}

fn releases() -> Vec<PathBuf> {
    let paths = files_in(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/released"));
    let releases: Vec<_> = paths.into_iter().filter(|path| path.is_dir()).collect();
    assert!(!releases.is_empty());
    releases
}

/// The releases that pin `file`, which is of a format that the first ones lack.
fn releases_with(file: &str) -> Vec<PathBuf> {
    let releases: Vec<_> = releases().into_iter().filter(|it| it.join(file).exists()).collect();
    assert!(!releases.is_empty(), "no release has {file}");
    releases
}

/// Moves each quoted RFC 3339 time in `json`.
fn shift_json(json: &str, by: SignedDuration) -> String {
    let shift =
        |text: &str| text.parse().map_or(text.into(), |at: Timestamp| (at + by).to_string());
    json.split('"').map(shift).collect::<Vec<_>>().join("\"")
}

/// Moves a budget's counts into the current period. Periods start at fixed times, so a count that
/// is moved like other times would belong to none.
fn into_current_period(counters: &str) -> String {
    let mut counters: serde_json::Value = counters.parse().unwrap();
    for window in counters["windows"].as_array_mut().unwrap() {
        let second = |field: &str| window[field].as_str()?.parse().map(Timestamp::as_second).ok();
        let period = second("end").unwrap() - second("start").unwrap();
        let start = Timestamp::now().as_second() / period * period;
        for (field, second) in [("start", start), ("end", start + period)] {
            window[field] = Timestamp::from_second(second).unwrap().to_string().into();
        }
    }
    counters.to_string()
}

/// Each line of `list` is a whole settings file.
fn assert_settings_accepted(binary: &Path, list: &Path) {
    let gate = Gate::prepare("");
    fs::write(gate.path("secret"), "secret\n").unwrap();
    fs::write(gate.path("hosts.txt"), "# asked\nshop.test\n0.0.0.0 ads.test\n").unwrap();
    for key in ["otter.key", "old.key"] {
        stdout(binary, &gate, &format!("identity keygen {key}"));
    }
    stdout(binary, &gate, "ca path");
    let check = |settings: &str| {
        fs::write(gate.path("crawlgate.toml"), settings).unwrap();
        run(binary, &gate, "config check")
    };
    assert!(!check("pacing.no_such_key = 1").status.success());
    for settings in fs::read_to_string(list).unwrap().lines() {
        let output = check(settings);
        assert!(output.status.success(), "{settings}: {output:?}");
    }
}

/// `binary` with the settings, state and environment of `gate`.
fn command(binary: &Path, gate: &Gate) -> Command {
    let (mut command, model) = (Command::new(binary), gate.command());
    command.env_clear().envs(model.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command.current_dir(gate.path(""));
    command
}

fn run(binary: &Path, gate: &Gate, arguments: &str) -> Output {
    command(binary, gate).args(arguments.split_whitespace()).output().unwrap()
}

#[track_caller]
fn stdout(binary: &Path, gate: &Gate, arguments: &str) -> String {
    let output = run(binary, gate, arguments);
    assert!(output.status.success(), "{arguments}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// In order of name.
fn files_in(dir: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(dir).unwrap().map(|file| file.unwrap().path()).collect();
    paths.sort();
    paths
}

/// The whole records of the audit log and its rotated files, oldest first.
fn records(state_dir: &Path) -> Vec<serde_json::Value> {
    let is_log = |path: &PathBuf| path.file_prefix().is_some_and(|prefix| prefix == "audit");
    let logs = files_in(state_dir).into_iter().filter(is_log);
    // A running gate may rename a file before it is read.
    let text: String = logs.filter_map(|path| fs::read_to_string(path).ok()).collect();
    let mut records: Vec<serde_json::Value> =
        text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
    records.sort_by_key(|record| record["seq"].as_u64());
    records
}
