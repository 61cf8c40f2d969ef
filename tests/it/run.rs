//! `crawlgate run`, with a shell as the command and the tests' own client as its crawler.

mod capture;
mod gates;
pub mod internet;
mod ownership;
mod process;

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};

use crate::support::{Call, Gate, Site, eventually, reply, site_ca_pem};

const ROBOTS: &str =
    "User-agent: *\nDisallow: /private\n\nUser-agent: HeronBot\nDisallow: /heron\n";

/// A run whose command says where the gate is, and ends with its stdin.
pub struct Run {
    process: Child,
    pub address: SocketAddr,
    bundle: PathBuf,
}

impl Run {
    const SCRIPT: &str = r#"printf '%s\n' "${https_proxy#http://}" "$SSL_CERT_FILE"; cat"#;

    pub fn start(gate: &Gate, options: &[&str]) -> Self {
        Self::start_with(gate, options, |_| ())
    }

    fn start_with(gate: &Gate, options: &[&str], adjust: impl FnOnce(&mut Command)) -> Self {
        let mut command = shell(gate, options, Self::SCRIPT);
        adjust(&mut command);
        Self::of(&mut command)
    }

    fn of(command: &mut Command) -> Self {
        let mut process = piped(command);
        let [address, bundle] = read_lines(&mut process);
        Self { process, address: address.parse().unwrap(), bundle: bundle.into() }
    }

    pub fn get(&self, url: &str) -> Call {
        Call::new(self.address, self.bundle.clone(), url)
    }

    /// Gives what it said.
    pub fn finish(self) -> String {
        let output = self.process.wait_with_output().unwrap();
        assert!(output.status.success(), "{output:?}");
        stderr(&output)
    }
}

fn shell(gate: &Gate, options: &[&str], script: &str) -> Command {
    let mut command = gate.command();
    // A shell cannot trap a signal that was ignored when the tests were started.
    command.arg("run").args(options).args(["--", "env", "--default-signal", "sh", "-c", script]);
    command
}

fn piped(command: &mut Command) -> Child {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

/// The command must print no more than these until it is prompted.
fn read_lines<const N: usize>(process: &mut Child) -> [String; N] {
    let mut lines = BufReader::new(process.stdout.as_mut().unwrap()).lines();
    [(); N].map(|()| lines.next().expect("the command ended early").unwrap())
}

fn stdout(output: &Output) -> String {
    String::from_utf8_lossy(&output.stdout).into_owned()
}

fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

pub fn audit_log(said: &str) -> &str {
    said.lines().find_map(|line| line.strip_prefix("Audit log: ")).unwrap()
}

#[tokio::test]
async fn the_summary_counts_each_host_and_names_its_rules_and_a_log_that_verifies() {
    let (site, gate) = (Site::https(ROBOTS).await, Gate::prepare(""));
    let run = Run::start(&gate, &[]);
    for (path, status) in [("/a", 200), ("/private/1", 403), ("/private/2", 403)] {
        assert_eq!(run.get(&site.url(path)).await.status, status);
    }
    assert_eq!(run.get(&site.url_at("b.test", "/b")).await.status, 200);
    let said = run.finish();

    let log = audit_log(&said);
    let head = fs::read_to_string(log.replace("audit.jsonl", ".audit.jsonl.head")).unwrap();
    let expected = [
        "crawlgate: 2 allowed, 2 refused",
        "    allowed   refused  host",
        "          1         2  a.test",
        "                    2    Disallow: /private",
        "          1         0  b.test",
        &format!("Audit log: {log}"),
        &format!("Log head: {}", head.trim_end()),
        "Report: crawlgate audit report --last-run",
    ];
    assert_eq!(said.lines().collect::<Vec<_>>(), expected);
    assert_eq!(site.paths(), ["/a", "/b"]);
    assert_eq!(fs::read_to_string(log).unwrap().matches(r#""event":"decision""#).count(), 4);
    assert!(gate.command().args(["audit", "verify", log]).output().unwrap().status.success());
}

#[tokio::test]
async fn urls_refused_for_the_moment_are_listed_masked_unless_fetched_later() {
    let site = Site::http("").await;
    let gate = Gate::prepare("robots.miss_ttl = '1s'\naudit.redact_query = ['key']");
    site.set("/robots.txt", reply(503, ""));
    let run = Run::start(&gate, &[]);
    for path in ["/dropped?key=secret", "/retried"] {
        assert_eq!(run.get(&site.url(path)).await.status, 503);
    }
    site.set("/robots.txt", reply(404, ""));
    let retry = async || (run.get(&site.url("/retried")).await.status == 200).then_some(());
    eventually("the retry", retry).await;

    let said = run.finish();
    let url = site.url("/dropped?key=REDACTED");
    let list = format!("never fetched afterwards: 1\n  {url} (robots_unreachable)\nAudit log");
    assert!(said.contains(&list), "{said}");
}

#[tokio::test]
async fn the_summary_names_what_the_site_put_off_and_what_was_withheld() {
    let (site, gate) = (Site::http("").await, Gate::prepare("purposes = ['ai-train']"));
    site.set("/art", reply(200, "art").header("x-robots-tag", "noai"));
    let run = Run::start(&gate, &[]);
    assert_eq!(run.get(&site.url("/art")).await.status, 403);
    for (host, status) in [("b.test", 429), ("c.test", 503)] {
        site.set("/busy", reply(status, ""));
        assert_eq!(run.get(&site.url_at(host, "/busy")).await.status, status);
    }
    let said = run.finish();
    for expected in [
        "  a.test\n          1              usage_reserved (withheld)\n",
        "never fetched afterwards: 2\n",
        &format!("{} (the site answered 429)", site.url_at("b.test", "/busy")),
        &format!("{} (the site answered 503)", site.url_at("c.test", "/busy")),
    ] {
        assert!(said.contains(expected), "{expected} is not in {said}");
    }
}

#[tokio::test]
async fn a_sites_text_cannot_drive_the_terminal() {
    let site = Site::http("User-agent: *\nDisallow: /a\u{202e}\u{9b}\n").await;
    let gate = Gate::prepare("");
    let run = Run::start(&gate, &[]);
    assert_eq!(run.get(&site.url("/a%E2%80%AE%C2%9B")).await.status, 403);
    let said = run.finish();
    assert!(said.contains("Disallow: /a") && said.is_ascii(), "{said:?}");
}

#[tokio::test]
async fn report_mode_is_told_apart_in_the_summary() {
    let (site, gate) = (Site::http(ROBOTS).await, Gate::prepare("mode = 'report'"));
    let run = Run::start(&gate, &[]);
    assert_eq!(run.get(&site.url("/private")).await.status, 200);
    let said = run.finish();
    assert!(said.contains("1 allowed (1 only by report mode), 0 refused"), "{said}");
}

#[tokio::test]
async fn listeners_sign_in_and_the_log_of_the_settings_are_ignored_but_a_policy_can_be_picked() {
    let site = Site::http(ROBOTS).await;
    let taken = [(); 3].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [listen, transparent, admin] = taken.each_ref().map(|it| it.local_addr().unwrap());
    let gate = Gate::prepare(&format!(
        "listen = '{listen}'\ntransparent = '{transparent}'\nadmin.listen = '{admin}'\n\
         audit.path = '-'\n\
         [[client]]\nname = 'heron'\npassword = 'a long password'\nagents = ['HeronBot']"
    ));
    let (any, client, agent) = (&[][..], &["--client", "heron"][..], &["--agent", "HeronBot"][..]);
    for (options, status) in [(any, 200), (client, 403), (agent, 403)] {
        let run = Run::start(&gate, options);
        assert_eq!(run.get(&site.url("/heron")).await.status, status, "{options:?}");
        run.finish();
    }
    assert_eq!(site.robots_fetches(), 1, "runs share the store");
}

#[tokio::test]
async fn runs_at_once_share_the_ca_and_keep_their_own_logs() {
    let (site, gate) = (Site::https(ROBOTS).await, Gate::prepare(""));
    let runs = std::thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(|| Run::start(&gate, &[]))).map(|it| it.join().unwrap())
    });
    for run in &runs {
        let call = run.get(&site.url("/a")).trusting(gate.path("state/ca.pem"));
        assert_eq!(call.await.status, 200);
    }
    let said = runs.map(Run::finish);
    for said in &said {
        assert_eq!(fs::read_to_string(audit_log(said)).unwrap().matches("\"decision\"").count(), 1);
    }
}

#[tokio::test]
async fn with_a_fleet_it_does_not_crawl_alone() {
    let (site, port) = (Site::http(ROBOTS).await, crate::support::closed_port());
    let gate = Gate::start(&format!("fleet.url = 'redis://127.0.0.1:{port}'"));
    let run = Run::start(&gate, &[]);
    assert_eq!(run.get(&site.url("/a")).await.status, 503);
    let said = run.finish();
    assert!(said.contains("(fleet_unavailable)"), "{said}");
}

#[test]
fn a_run_without_requests_says_so_even_when_quiet() {
    for (flag, advice) in [("--no-capture", "--isolate"), ("--port=81", "no other connection")] {
        let said = Run::start(&Gate::prepare(""), &["--quiet", flag]).finish();
        assert!(said.contains("no request came through") && said.contains(advice), "{said}");
        assert_eq!(said.lines().count(), 1);
    }
}

#[tokio::test]
async fn a_command_that_breaks_off_the_handshake_is_told_of_the_ca_and_not_of_the_proxy() {
    let gate = Gate::prepare("");
    for options in [&[][..], &["--quiet"]] {
        let run = Run::start(&gate, options);
        let call = run.get("https://a.test/").trusting(gate.path("site-ca.pem"));
        call.tls_as("a.test").await.unwrap_err();
        let said = run.finish();
        assert!(
            said.contains("may not trust the gate's CA") && !said.contains("ignored"),
            "{said}"
        );
        assert!(said.contains("because the command's TLS handshakes with it failed"), "{said}");
        let list = "Failed TLS handshakes with the gate: 1\n  a.test (1): the client ";
        assert_eq!(said.contains(list), options.is_empty(), "{said}");
    }
}

#[tokio::test]
async fn a_command_that_only_connects_is_not_told_that_it_ignored_the_proxy() {
    let gate = Gate::prepare("");
    let run = Run::start(&gate, &[]);
    run.get("https://a.test/").connect().await;
    let said = run.finish();
    assert!(said.contains("though the command connected") && !said.contains("ignored"), "{said}");
}

#[test]
fn ways_round_the_gate_are_cleared_and_the_users_own_settings_kept() {
    let gate = Gate::prepare("upstream.parent = 'http://127.0.0.1:1'");
    let own_root = rcgen::generate_simple_self_signed(["db.test".into()]).unwrap().cert.pem();
    fs::write(gate.path("own.pem"), &own_root).unwrap();
    fs::write(gate.path("own wgetrc"), "user_agent = mine").unwrap();
    let rivals = ["no_proxy", "NO_PROXY", "No_Proxy", "ALL_PROXY", "Https_Proxy", "HTTP_PROXY"];
    let output = shell(&gate, &[], r#"env; cat "$WGETRC" "$NODE_EXTRA_CA_CERTS"; ls -l "$WGETRC""#)
        .envs(rivals.map(|name| (name, "rival://")))
        .envs([
            ("WGETRC", "own wgetrc"),
            ("JAVA_TOOL_OPTIONS", "-Xss2m"),
            ("NODE_EXTRA_CA_CERTS", "own.pem"),
        ])
        .output()
        .unwrap();
    let got = stdout(&output);
    assert!(!got.contains("=rival"), "{got}");
    let ca = fs::read_to_string(gate.path("state/ca.pem")).unwrap();
    let own = ["user_agent = mine\n", "-rw-------", "JAVA_TOOL_OPTIONS=-Xss2m -Dhttp.proxyHost="];
    for kept in own.into_iter().chain([&*own_root, &site_ca_pem(), &ca]) {
        assert!(got.contains(kept), "{kept} is not in {got}");
    }
    assert_eq!(fs::read_to_string(gate.path("own wgetrc")).unwrap(), "user_agent = mine");
}

#[test]
fn only_the_log_stays_behind_and_it_can_go_elsewhere() {
    let gate = Gate::prepare("");
    let run = Run::start(&gate, &["--audit", "logs/mine.jsonl"]);
    let folder = run.bundle.ancestors().nth(2).unwrap().to_owned();
    assert_eq!(folder.parent().unwrap(), gate.path("state/runs"));
    assert_eq!(audit_log(&run.finish()), gate.path("logs/mine.jsonl").to_str().unwrap());
    assert!(!folder.exists() && gate.path("logs/mine.jsonl").exists());
}

#[test]
fn without_a_gate_the_command_does_not_run() {
    let gate = Gate::prepare("");
    let faults = [
        (["--audit", "-"], "--audit"),
        (["--audit", "site-ca.pem/log"], "audit log"),
        (["--client", "nobody"], "nobody"),
        (["--port=8080", "--no-capture"], "--no-capture"),
        (["--passthrough", "https://api.test/v1"], "write a host"),
        (["--passthrough", "api.*"], "anyone can register"),
        (["--proxy=127.0.0.1:1", "--browser"], "--browser needs a private gate"),
    ];
    for (options, named) in faults {
        let output = shell(&gate, &options, "echo ran").output().unwrap();
        assert_eq!((output.status.code(), &*stdout(&output)), (Some(2), ""));
        assert!(stderr(&output).contains(named), "{output:?}");
    }
}

#[tokio::test]
#[ignore = "needs curl and user namespaces"]
async fn isolate_turns_allow_loopback_off() {
    let (site, gate) = (Site::http(ROBOTS).await, Gate::prepare("upstream.allow = []"));
    let script = format!("curl -s {}", site.url_at("127.0.0.1", "/a"));
    assert_eq!(stdout(&shell(&gate, &[], &script).output().unwrap()), "page /a");
    let isolated = shell(&gate, &["--isolate"], &script).output().unwrap();
    assert!(stdout(&isolated).contains("destination_denied"), "{isolated:?}");
    assert_eq!(site.count("/a"), 1);
}
