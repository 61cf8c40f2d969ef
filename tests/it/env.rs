//! `crawlgate env`, and the exports in the greeting of `serve`.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::process::{Command, Output};

use crate::support::{Call, Gate, Site, closed_port};

const NOBODY: u32 = 65534;
const AWKWARD_STATE: &str = r#"state_dir = "it's \"a\" $(state) `dir`\\""#;

type Environment = BTreeMap<String, String>;

/// What a shell exports after `script`, having inherited ways round the gate.
fn after(script: &str) -> Environment {
    let output = Command::new("/bin/sh")
        .args(["-ec", r#"eval "$1"; env"#, "sh", script])
        .env_clear()
        .envs(["no_proxy", "NO_PROXY", "all_proxy", "HTTPS_PROXY"].map(|name| (name, "rival")))
        .output()
        .unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{script}\n{output:?}");
    let text = String::from_utf8(output.stdout).unwrap();
    let pairs = text.lines().filter_map(|line| line.split_once('='));
    pairs.map(|(name, value)| (name.into(), value.into())).collect()
}

fn exported(output: &Output) -> Environment {
    assert!(output.status.success(), "{output:?}");
    after(str::from_utf8(&output.stdout).unwrap())
}

fn said(output: &Output) -> &str {
    str::from_utf8(&output.stderr).unwrap()
}

async fn assert_leads_through(gate: &Gate, environment: &Environment) {
    assert!(!environment.values().any(|value| value == "rival"), "{environment:?}");
    let address = format!("127.0.0.1:{}", gate.address.port());
    for name in ["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"] {
        assert_eq!(environment[name], format!("http://{address}"));
    }
    let site = Site::https("User-agent: *\nDisallow: /\n").await;
    let bundle = environment["SSL_CERT_FILE"].clone().into();
    assert_eq!(Call::new(address.parse().unwrap(), bundle, &site.url("/a")).await.status, 403);
}

#[tokio::test]
async fn env_and_the_greeting_lead_a_shell_through_the_gate_whatever_the_path() {
    let gate = Gate::start(AWKWARD_STATE);
    let output = gate.command().arg("env").output().unwrap();
    assert_eq!(said(&output), "");
    assert_leads_through(&gate, &exported(&output)).await;

    let (_, advice) = gate.greeting.split_once("Point a crawler at it:\n").unwrap();
    let (exports, rest) = advice.split_once("\n\n").unwrap();
    assert_leads_through(&gate, &after(exports)).await;
    assert!(rest.contains(r#"eval "$(crawlgate env)""#) && gate.greeting.lines().count() < 24);
}

#[tokio::test]
async fn a_gate_that_needs_a_password_says_so_in_its_greeting_and_to_env_and_run() {
    let gate = Gate::start("client = [{ name = 'otter', password = 'o' }]");
    assert!(gate.greeting.contains("crawlgate env --client NAME)"), "{}", gate.greeting);
    assert!(!gate.greeting.contains("export"), "{}", gate.greeting);

    let address = gate.address.to_string();
    for command in [&["env"][..], &["run", "--proxy", &address, "--", "true"]] {
        assert!(gate.cli(command).2.contains("add --client NAME"), "{command:?}");
        let signed_in = [&command[..1], &["--client", "otter"], &command[1..]].concat();
        assert!(!gate.cli(&signed_in).2.contains("warning"), "{command:?}");
    }

    let open = Gate::start("client = [{ name = 'otter', password = 'o' }, { name = 'local' }]");
    assert!(open.greeting.contains("export") && open.cli(&["env"]).2.is_empty());
}

#[tokio::test]
async fn a_gate_is_found_by_its_state_directory_wherever_it_listens() {
    let mut gate = Gate::prepare("client = [{ name = 'local', networks = ['127.0.0.0/8'] }]");
    gate.serve_with(gate.command().args([
        "serve",
        "--listen",
        "0.0.0.0:0",
        "--state-dir",
        "other",
    ]));
    let state = gate.path("other");
    assert!(gate.greeting.contains(&format!("crawlgate env --state-dir {})", state.display())));

    let mut env = gate.command();
    env.env("CRAWLGATE_CONFIG", "unreadable.toml").args(["env", "--state-dir", "other"]);
    assert_leads_through(&gate, &exported(&env.output().unwrap())).await;
    gate.stop().await;
    assert!(!state.join("gate.json").exists());
}

#[test]
fn a_second_eval_changes_nothing() {
    let gate = Gate::start(AWKWARD_STATE);
    fs::write(gate.path(".wgetrc"), "user_agent = mine\n").unwrap();
    let env = || {
        let mut command = gate.command();
        command.arg("env").env("JAVA_TOOL_OPTIONS", "-Dname='a b'");
        command
    };
    let first = exported(&env().output().unwrap());
    assert_eq!(exported(&env().envs(&first).output().unwrap()), first);
    assert!(first["JAVA_TOOL_OPTIONS"].starts_with("-Dname='a b' -D"));
    assert!(fs::read_to_string(&first["WGETRC"]).unwrap().starts_with("user_agent = mine\n"));
}

#[test]
fn inherited_lists_keep_the_users_entries_and_lose_an_earlier_gates() {
    let (earlier, gate) = (Gate::start(AWKWARD_STATE), Gate::start(""));
    let lists = [
        ("JDK_JAVA_OPTIONS", "-Xmx1g"),
        ("CHROME_EXTRA_FLAGS", "--lang=de"),
        ("NODE_OPTIONS", "--require=own.cjs"),
        ("PHP_INI_SCAN_DIR", ":/own"),
        ("PYTHONPATH", "/own:"),
    ];
    let first = exported(&earlier.command().arg("env").envs(lists).output().unwrap());
    let second = exported(&gate.command().arg("env").envs(&first).output().unwrap());
    for (name, own) in lists {
        // Python takes the first package that it finds, and the others take the last setting.
        let is_kept =
            if name == "PYTHONPATH" { str::ends_with::<&str> } else { str::starts_with::<&str> };
        assert!(is_kept(&second[name], own) && second[name] != own, "{}", second[name]);
        assert!(!second[name].contains("$(state)"), "{}", second[name]);
    }
}

#[test]
fn javas_other_variables_lose_only_what_would_override_the_gate() {
    let gate = Gate::start("");
    let names = ["_JAVA_OPTIONS", "JAVA_OPTS", "MAVEN_OPTS", "GRADLE_OPTS"];
    let inherited = names.map(|name| (name, "-Dhttp.nonProxyHosts=* -Xmx1g"));
    let environment = exported(&gate.command().arg("env").envs(inherited).output().unwrap());
    assert_eq!(names.map(|name| &*environment[name]), ["-Xmx1g"; 4]);
}

#[tokio::test]
async fn a_clients_password_reaches_the_variables_and_a_private_file_of_its_own() {
    let mut gate = Gate::prepare(
        "client = [{ name = 'otter', password_file = 'otter' }, \
                   { name = 'heron', password_file = 'heron' }]",
    );
    fs::write(gate.path("otter"), " it's \"$(a)\" `b` \\:@/?#%41+ü \n").unwrap();
    fs::write(gate.path("heron"), "fish").unwrap();
    fs::write(gate.path(".wgetrc"), "Proxy-User = other\nuser_agent = mine\n").unwrap();
    gate.serve();
    let env = |args: &[&str]| exported(&gate.command().arg("env").args(args).output().unwrap());
    let (plain, heron) = (env(&[]), env(&["--client", "heron"]));
    // Another client's file need not be readable.
    fs::remove_file(gate.path("heron")).unwrap();
    let otter = env(&["--client", "otter"]);

    let encoded = "it%27s%20%22%24%28a%29%22%20%60b%60%20%5C%3A%40%2F%3F%23%2541%2B%C3%BC";
    let otters = format!("otter:{encoded}@");
    for (environment, userinfo) in [(&plain, ""), (&heron, "heron:fish@"), (&otter, &otters)] {
        let url = format!("http://{userinfo}{}", gate.address);
        for name in ["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"] {
            assert_eq!(environment[name], url);
        }
        assert_eq!(environment["GIT_CONFIG_VALUE_0"], url.replace("%2541", "%252541"));
        let wgetrc = fs::read_to_string(&environment["WGETRC"]).unwrap();
        assert!(
            wgetrc.contains(&format!("\nhttp_proxy = {url}\nhttps_proxy = {url}\n")),
            "{wgetrc}"
        );
        assert_eq!(wgetrc.contains("Proxy-User"), userinfo.is_empty());
        assert!(wgetrc.contains("user_agent = mine\n"));
        assert_eq!(
            fs::metadata(&environment["WGETRC"]).unwrap().permissions().mode() & 0o777,
            0o600
        );
    }

    // A plain `env` in the same shell leaves no password behind.
    let again = exported(&gate.command().arg("env").envs(&heron).output().unwrap());
    assert!(!again.values().any(|value| value.contains("fish")), "{again:?}");
    assert!(!fs::read_to_string(&again["WGETRC"]).unwrap().contains("fish"));

    // The file's name, which others can list, says nothing of the password.
    fs::write(gate.path("heron"), "frog").unwrap();
    assert_eq!(env(&["--client", "heron"])["WGETRC"], heron["WGETRC"]);
    assert!(fs::read_to_string(&heron["WGETRC"]).unwrap().contains("heron:frog@"));
}

#[test]
fn a_client_that_is_unknown_or_has_no_usable_password_is_explained() {
    let gate = Gate::start("");
    gate.configure("client = [{ name = 'otter', password_file = 'gone' }, { name = 'local' }]");
    let env = |name| gate.command().args(["env", "--client", name]).output().unwrap();
    for (name, words) in [
        ("heron", ["no [[client]] is named \"heron\"", "choose from otter, local"]),
        ("otter", ["password_file", "gone\": cannot read the file"]),
    ] {
        let output = env(name);
        assert!(words.iter().all(|it| said(&output).contains(it)), "{output:?}");
        assert_eq!((output.status.code(), output.stdout.len()), (Some(2), 0));
    }
    let output = env("local");
    assert!(said(&output).contains("has no password"), "{output:?}");
    assert_eq!(exported(&output)["https_proxy"], format!("http://{}", gate.address));
}

#[test]
fn git_gets_the_bundle_and_the_proxy_after_its_own_settings() {
    let gate = Gate::start("");
    let own = [("COUNT", "1"), ("KEY_0", "user.name"), ("VALUE_0", "Otter")];
    let own = own.map(|(name, value)| (format!("GIT_CONFIG_{name}"), value));
    let environment = exported(&gate.command().arg("env").envs(own).output().unwrap());
    assert_eq!(environment["GIT_SSL_CAINFO"], environment["SSL_CERT_FILE"]);
    assert_eq!(environment["GIT_CONFIG_COUNT"], "2");
    assert_eq!(environment["GIT_CONFIG_KEY_1"], "http.proxy");
    assert_eq!(environment["GIT_CONFIG_VALUE_1"], environment["https_proxy"]);
    assert!(!environment.contains_key("GIT_CONFIG_KEY_0"));
}

#[tokio::test]
async fn without_a_gate_it_warns_and_still_points_at_the_setting() {
    let mut gate = Gate::start("");
    gate.kill();
    let output = gate.command().arg("env").output().unwrap();
    assert!(output.status.code() == Some(2) && said(&output).contains("no gate is running"));

    let address = format!("127.0.0.1:{}", closed_port());
    gate.configure(&format!("listen = '{address}'"));
    let output = gate.command().arg("env").output().unwrap();
    assert!(
        said(&output).contains(&format!("warning: no gate answers at {address}")),
        "{output:?}"
    );
    assert_eq!(exported(&output)["https_proxy"], format!("http://{address}"));
}

#[tokio::test]
async fn a_strange_ca_is_trusted_only_when_its_gate_is_named() {
    let gate = Gate::start("");
    let user = Gate::prepare(&format!("listen = '{}'", gate.address));
    let output = user.command().arg("env").output().unwrap();
    assert!(said(&output).contains("has another CA"), "{output:?}");
    let bundle = fs::read_to_string(&exported(&output)["SSL_CERT_FILE"]).unwrap();
    assert!(!bundle.contains(&fs::read_to_string(gate.ca_path()).unwrap()));

    let named =
        |port| user.command().args(["env", "--proxy", &format!("127.0.0.1:{port}")]).output();
    assert_leads_through(&gate, &exported(&named(gate.address.port()).unwrap())).await;
    let output = named(Site::http("").await.port).unwrap();
    assert!(output.status.code() == Some(2) && said(&output).contains("something else listens"));
}

#[tokio::test]
#[ignore = "needs root, to act as another user"]
async fn another_user_needs_only_to_read_the_state_directory() {
    let (gate, user) = (Gate::start(""), Gate::prepare(""));
    fs::set_permissions(gate.path(""), Permissions::from_mode(0o755)).unwrap();
    fs::set_permissions(gate.path("crawlgate.toml"), Permissions::from_mode(0o600)).unwrap();
    chown(user.path(""), Some(NOBODY), Some(NOBODY)).unwrap();
    // The build's folder may be closed to other users. Another process copies, lest a test that
    // forks meanwhile hold the file open for writing.
    let mut copy = Command::new("cp");
    assert!(
        copy.arg(env!("CARGO_BIN_EXE_crawlgate")).arg(user.path("")).status().unwrap().success()
    );

    let mut env = Command::new(user.path("crawlgate"));
    env.uid(NOBODY).gid(NOBODY).env_clear().env("HOME", user.path("")).arg("env");
    env.arg("--config").arg(gate.path("crawlgate.toml")).arg("--state-dir").arg(gate.path("state"));
    let environment = exported(&env.output().unwrap());
    assert!(environment["WGETRC"].starts_with(user.path(".cache/crawlgate").to_str().unwrap()));
    assert_leads_through(&gate, &environment).await;
}
