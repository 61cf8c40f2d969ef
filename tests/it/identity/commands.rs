//! `identity keygen` and `identity publish`, and keys and settings that are wrong.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use serde_json::Value;

use super::{CLIENTS, IDENTITY, UNSIGNED, keygen, keys_seen};
use crate::support::{Gate, Site};

const NOBODY: u32 = 65534;
const DIRECTORY: &str = "site/.well-known/http-message-signatures-directory";

fn read(gate: &Gate, file: &str) -> String {
    fs::read_to_string(gate.path(file)).unwrap()
}

fn published_keys(gate: &Gate) -> Vec<String> {
    let directory: Value = serde_json::from_str(&read(gate, DIRECTORY)).unwrap();
    let keys = directory["keys"].as_array().unwrap();
    assert!(keys.iter().all(|key| key.get("d").is_none()));
    keys.iter().map(|key| key["kid"].as_str().unwrap().into()).collect()
}

/// The page for these settings, on one line.
fn page(settings: &str) -> String {
    let gate = Gate::prepare(&format!("{IDENTITY}\n{settings}"));
    keygen(&gate, "bot.key");
    gate.stdout(&["identity", "publish", "site"]);
    read(&gate, "site/index.html").replace('\n', " ")
}

fn assert_one_line(gate: &Gate, args: &[&str], expected: &str) {
    let (status, _, said) = gate.cli(args);
    assert!(status == 2 && said.lines().count() == 1 && said.contains(expected), "{said}");
}

#[test]
fn keygen_writes_for_the_owner_only_and_over_nothing() {
    let gate = Gate::prepare(IDENTITY);
    keygen(&gate, "bot.key");
    let key = read(&gate, "bot.key");
    assert_eq!(gate.path("bot.key").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    gate.stdout(&["config", "check"]);

    std::os::unix::fs::symlink("elsewhere", gate.path("link")).unwrap();
    for file in ["bot.key", "link"] {
        assert_one_line(&gate, &["identity", "keygen", file], "never written over");
    }
    assert_one_line(&gate, &["identity", "keygen", "absent/key"], "cannot write");
    assert_eq!(read(&gate, "bot.key"), key);
    assert!(!gate.path("elsewhere").exists());
}

#[test]
#[ignore = "needs openssl"]
fn keys_pass_to_and_from_openssl() {
    let gate = Gate::prepare(IDENTITY);
    keygen(&gate, "own.key");
    for arguments in ["pkey -noout -in own.key", "genpkey -algorithm ed25519 -out bot.key"] {
        let mut openssl = Command::new("openssl");
        let openssl = openssl.args(arguments.split(' ')).current_dir(gate.path(""));
        assert!(openssl.status().unwrap().success());
    }
    gate.stdout(&["config", "check"]);
}

#[test]
fn a_wrong_key_stops_every_command_that_would_use_it() {
    let gate = Gate::prepare(IDENTITY);
    let p256 = rcgen::KeyPair::generate().unwrap();
    for (content, expected) in [
        (None, "bot.key cannot be read"),
        (Some(p256.serialize_pem()), "bot.key is not an Ed25519 key; make one"),
        (Some(p256.public_key_pem()), "bot.key holds no PEM private key; make one"),
    ] {
        content.inspect(|content| fs::write(gate.path("bot.key"), content).unwrap());
        for command in ["serve", "config check", "run true", "check a.test", "identity publish x"] {
            assert_one_line(&gate, &command.split(' ').collect::<Vec<_>>(), expected);
        }
    }
}

#[test]
fn wrong_settings_name_their_fix() {
    let gate = Gate::prepare(IDENTITY);
    for url in
        ["http://bot.example", "bot.example", "https://bot.example/bot", "https://a:b@c.test"]
    {
        let set = format!("identity.url={url}");
        assert_one_line(&gate, &["config", "check", "--set", &set], "must be the HTTPS origin");
    }
    for (settings, expected) in [
        ("identity.url = 'https://a.test'", "`identity.url` needs `identity.key_file`"),
        ("identity.key_file = 'key'", "`identity.key_file` needs `identity.url`"),
        ("client = [{ name = 'a', identity.key_file = 'key' }]", "needs both keys"),
        ("client = [{ name = 'a', identity.keyfile = 'key' }]", "did you mean `key_file`?"),
        ("client = [{ name = 'a', sign = true }]", "`sign = true` needs a key"),
        ("", "no identity is set"),
    ] {
        gate.configure(settings);
        assert_one_line(&gate, &["identity", "publish", "site"], expected);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn run_and_check_go_unsigned_if_the_key_is_not_theirs_to_read() {
    let (site, gate) = (Site::https("").await, Gate::prepare(IDENTITY));
    keygen(&gate, "bot.key");
    // Run a copy of the binary, since the build's folder may be closed to other users.
    let mut copy = Command::new("cp");
    assert!(
        copy.arg(env!("CARGO_BIN_EXE_crawlgate")).arg(gate.path("")).status().unwrap().success()
    );
    for (file, mode) in [("", 0o777), ("bot.key", 0)] {
        fs::set_permissions(gate.path(file), Permissions::from_mode(mode)).unwrap();
    }
    let unprivileged = |args: &[&str]| {
        let mut command = Command::new(gate.path("crawlgate"));
        command.args(args).current_dir(gate.path("")).env_clear();
        command.envs(gate.command().get_envs().filter_map(|(name, value)| Some((name, value?))));
        if nix::unistd::geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        let output = command.output().unwrap();
        (output.status.success(), String::from_utf8(output.stderr).unwrap())
    };
    for args in [["check", &site.url("/")], ["run", "/bin/true"]] {
        let (succeeded, said) = unprivileged(&args);
        assert!(succeeded && said.contains("warning: requests go unsigned"), "{said}");
    }
    assert_eq!(keys_seen(&site), [UNSIGNED]);
    for args in [&["serve"][..], &["run", "--set", "identity.key_file=bot.key", "/bin/true"]] {
        let (succeeded, said) = unprivileged(args);
        assert!(!succeeded && said.contains("bot.key cannot be read"), "{said}");
    }
}

#[test]
fn the_directory_lists_the_keys_of_one_url() {
    let gate = Gate::prepare(&format!("{IDENTITY}\n{CLIENTS}"));
    let [current, own, old] = ["bot.key", "own.key", "old.key"].map(|file| keygen(&gate, file));
    let previous = "identity.previous_keys=['old.key', 'bot.key']";
    let (status, out, said) = gate.cli(&["identity", "publish", "site", "--set", previous]);
    assert!(status == 0 && out.contains("signature expires on 20"), "{out}{said}");
    assert!(said.contains("https://own.example needs a folder of its own"), "{said}");
    assert_eq!(published_keys(&gate), [current, old]);

    let (nginx, headers) = (read(&gate, "site/nginx.conf"), read(&gate, "site/_headers"));
    let pairs: Vec<_> = headers.lines().filter_map(|line| line.trim().split_once(": ")).collect();
    assert_eq!(pairs.len(), 5);
    assert!(pairs.iter().all(|(_, value)| nginx.contains(value)), "{headers}{nginx}");

    gate.stdout(&["identity", "publish", "site", "--client", "own"]);
    assert_eq!(published_keys(&gate), [own]);
    assert_one_line(
        &gate,
        &["identity", "publish", "site", "--client", "unsigned"],
        "does not sign",
    );
}

#[test]
fn publish_leaves_the_operators_own_files_alone() {
    for file in ["site/index.html", "site/_headers", "site/nginx.conf", DIRECTORY] {
        let gate = Gate::prepare(IDENTITY);
        keygen(&gate, "bot.key");
        fs::create_dir_all(gate.path("site/.well-known")).unwrap();
        fs::write(gate.path(file), "mine").unwrap();
        assert_one_line(&gate, &["identity", "publish", "site"], "publish to an empty folder");
        assert_eq!(read(&gate, file), "mine");
    }
}

#[test]
fn the_page_says_what_the_settings_say() {
    let plain = page("");
    assert!(plain.contains("For a short time after each page") && plain.contains("up to 2 times"));
    for (settings, claim) in [
        ("agents = ['OtterBot', 'Otter']", "<code>OtterBot</code> and <code>Otter</code>"),
        ("user_agent = 'OtterBot/2.0'", "User-agent: OtterBot Disallow: /"),
        ("user_agent = '<b>'", "<code>&#60;b&#62;</code>"),
        ("purposes = 'search'", "Content-Signal: search=no"),
        ("purposes = 'ai-input'", "Content-Usage: ai-use=n"),
        ("purposes = 'ai-train'", "&lt;meta name="),
        ("mode = 'report'", "It does not obey them"),
        ("pacing = { delay = '3s', burst = 4 }", "at least 3s apart after a burst of up to 4"),
        ("fleet.url = 'redis://a.test'", "64 at a time from each of the operator's gates"),
        ("site = [{ hosts = 'a.test', tunnel = 'pinned' }]", "Crawl-delay is kept, except on some"),
        ("pacing.crawl_delay_cap = '10s'", "Crawl-delay is kept, up to 10s"),
        ("pace_subresources = false", "whatever the Crawl-delay"),
        ("pace_subresources = 'crawl-delay'", "<dd>What a page loads is fetched with no gap"),
        ("pacing.retries = 1", "repeated after that wait, once"),
        ("robots.ttl = '2h'", "after at most 2h"),
        ("robots.on_unreachable = 'allow'", "while its robots.txt cannot be fetched"),
        ("site = [{ hosts = 'a.test', exempt = 'ours' }]", "neither robots.txt nor opt-outs"),
        ("site = [{ hosts = 'a.test', sign = false }]", "except to some sites"),
        ("site = [{ hosts = 'a.test', delay = 0 }]", "a pace of their own"),
    ] {
        let page = page(settings);
        assert!(page.contains(claim) && !plain.contains(claim), "{settings}: {page}");
    }
    for (settings, claim) in [
        ("purposes = 'search'", "noai"),
        ("pace_subresources = true", "If it uses a browser"),
        ("pacing.retries = 0", "repeated"),
        ("purposes = 'ai-train'\npage_signals = false", "&lt;meta name="),
        ("agents = 'OtterBot'\npurposes = 'search'\nmode = 'report'", "Content-Signal"),
        ("client = [{ name = 'a' }, { name = 'b', agents = 'Stoat', sign = false }]", "Stoat"),
    ] {
        assert!(!page(settings).contains(claim), "{settings}");
    }
}
