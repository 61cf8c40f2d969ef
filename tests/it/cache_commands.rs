//! `crawlgate cache`, on a store in the format of version 1 that another process has open.

use std::process::{Command, Output};
use std::time::{Duration, SystemTime};

use aws_lc_rs::digest::{SHA256, digest};
use rusqlite::Connection;
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

const FILE: &str = "\u{feff}User-agent: otterbot\r\nDisallow: /private\r# \x1b[2J\n\
                    Sitemap: https://a.test/map.xml\n";
const TIME: &str = "2024-05-01T10:00:00Z";
const ORIGINS: [&str; 5] = [
    "http://[::1]",
    "http://a.test",
    "https://a.test",
    "https://a.test.org",
    "https://a.test:8443",
];

struct Fixture {
    dir: TempDir,
    _gate: Connection,
}

fn hash() -> String {
    hex::encode(digest(&SHA256, FILE.as_bytes()))
}

impl Fixture {
    fn new() -> Result<Self, Box<dyn std::error::Error>> {
        let dir = tempdir()?;
        let db = Connection::open(dir.path().join("store.db"))?;
        db.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF")?;
        db.execute_batch("PRAGMA application_id = 0x63726774; PRAGMA user_version = 1")?;
        db.execute_batch(include_str!("../../src/store/schema.sql"))?;
        db.execute("INSERT INTO files VALUES (1, unhex(?1), 0)", [hash()])?;
        db.execute("INSERT INTO bodies VALUES (1, ?1)", [FILE.as_bytes()])?;

        let file = json!({"sha256": hash(), "etag": "\"v1\"", "last_modified": null});
        let rules = json!({"confirmed": TIME, "status": 200, "file": file});
        let missing = json!({"confirmed": TIME, "status": 404, "file": null});
        let (failed, none) = (json!({"cause": "timed out\u{9b}", "lasting": null}), Value::Null);
        let states = [
            (&none, &failed),
            (&missing, &none),
            (&rules, &none),
            (&rules, &none),
            (&rules, &failed),
        ];
        for (origin, (answer, failure)) in ORIGINS.into_iter().zip(states) {
            let record = json!({
                "answer": answer, "failure": failure, "fetched": TIME, "expires": TIME, "turned_away": [],
            });
            db.execute(
                r#"INSERT INTO entries (origin, path, expires, record, agents)
                   VALUES (?1, '/robots.txt', 0, ?2, '[["News","OtterBot"],["curl"],[]]')"#,
                (origin, record.to_string()),
            )?;
        }
        Ok(Self { dir, _gate: db })
    }

    fn stdout(&self, args: &[&str]) -> String {
        let output = cache(&self.dir, args);
        assert!(output.status.success(), "{output:?}");
        String::from_utf8_lossy(&output.stdout).into()
    }

    fn manifest(&self) -> Vec<Value> {
        let lines = self.stdout(&["list", "--json"]);
        lines.lines().map(|line| serde_json::from_str(line).expect("a line is JSON")).collect()
    }
}

fn cache(dir: &TempDir, args: &[&str]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_crawlgate"));
    command.env_clear().args(["--config", "/dev/null", "--state-dir"]).arg(dir.path());
    command.arg("cache").args(args).output().expect("the command starts")
}

#[test]
fn the_manifest_gives_each_outcome_and_the_agent_that_each_list_matched() {
    let manifest = Fixture::new().unwrap().manifest();
    let expected = json!({
        "origin": "https://a.test", "outcome": "rules", "stale": false, "status": 200, "error": null,
        "fetched": TIME, "confirmed": TIME, "expires": TIME, "etag": "\"v1\"", "last_modified": null,
        "robots_sha256": hash(), "sitemaps": ["https://a.test/map.xml"],
        "asked": [
            {"agents": ["News", "OtterBot"], "matched_agent": "OtterBot"},
            {"agents": ["curl"], "matched_agent": "*"},
            {"agents": [], "matched_agent": "*"},
        ],
    });
    assert_eq!(manifest[2], expected);
    let column = |name| Value::from_iter(manifest.iter().map(|line| line[name].clone()));
    assert_eq!(column("outcome"), json!(["unreachable", "missing", "rules", "rules", "rules"]));
    assert_eq!(column("stale"), json!([false, false, false, false, true]));
    assert_eq!(manifest[1]["asked"][0]["matched_agent"], "*");
}

#[test]
fn show_takes_any_url_or_a_bare_host() {
    let store = Fixture::new().unwrap();
    for (subject, expected) in [
        ("HTTPS://A.test:443/any/page?q", &["https://a.test"][..]),
        ("a.test", &["http://a.test", "https://a.test", "https://a.test:8443"]),
        ("a.test:8443/go?to=http://b.test", &["https://a.test:8443"]),
        ("::1", &["http://[::1]"]),
    ] {
        let shown = store.stdout(&["show", subject]);
        let origins = shown.lines().filter_map(|line| line.strip_prefix("origin"));
        assert_eq!(origins.map(str::trim).collect::<Vec<_>>(), expected);
    }
    assert!(store.stdout(&["show", "https://a.test"]).contains("    2  Disallow: /private\n"));
    for (subject, code) in [("b.test", 1), (&"0".repeat(64), 1), ("ftp://a.test", 2), ("", 2)] {
        assert_eq!(cache(&store.dir, &["show", subject]).status.code(), Some(code), "{subject}");
    }
}

#[test]
fn a_sites_text_cannot_command_the_terminal() {
    let store = Fixture::new().unwrap();
    for args in [&["list"][..], &["list", "--json"], &["show", "a.test"]] {
        let shown = store.stdout(args);
        assert!(shown.contains("https://a.test:8443"));
        assert!(!shown.contains(|c: char| c.is_control() && c != '\n'), "{shown:?}");
    }
}

#[test]
fn clear_forgets_entries_waits_for_gates_and_keeps_the_files() {
    let store = Fixture::new().unwrap();
    let started = SystemTime::now();
    assert_eq!(store.stdout(&["clear", "https://a.test/page"]), "cleared 1 origin\n");
    assert!(started.elapsed().unwrap() > Duration::from_millis(400));
    assert_eq!(store.stdout(&["clear", "a.test"]), "cleared 2 origins\n");
    assert_eq!(cache(&store.dir, &["clear", ""]).status.code(), Some(2));
    let left: Vec<_> = store.manifest().iter().map(|line| line["origin"].clone()).collect();
    assert_eq!(left, ["http://[::1]", "https://a.test.org"]);

    assert_eq!(store.stdout(&["clear"]), "cleared 2 origins\n");
    assert!(store.manifest().is_empty());
    assert_eq!(store.stdout(&["show", &hash()]), FILE);
}

#[test]
fn commands_neither_make_a_store_nor_touch_a_damaged_one() {
    let dir = tempdir().unwrap();
    let commands = [(&["list"][..], 0), (&["show", "a.test"], 1), (&["clear"], 0)];
    let fails = |args, code, message| {
        let output = cache(&dir, args);
        assert_eq!((output.status.code(), &*output.stdout), (Some(code), &[][..]));
        assert!(String::from_utf8_lossy(&output.stderr).contains(message), "{output:?}");
    };
    for (args, code) in commands {
        fails(args, code, "there is no store");
    }
    assert_eq!(dir.path().read_dir().unwrap().count(), 0);

    let (path, junk) = (dir.path().join("store.db"), "junk".repeat(1000));
    std::fs::write(&path, &junk).unwrap();
    for (args, _) in commands {
        fails(args, 2, "is damaged");
    }
    assert_eq!(std::fs::read_to_string(path).unwrap(), junk);
}
