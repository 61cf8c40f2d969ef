//! `crawlgate check`.

use std::io::Write;
use std::process::Stdio;

use serde_json::Value;

use crate::support::{Gate, Site};

const RULES: &str =
    "User-agent: *\nDisallow: /\n\nUser-agent: OtterBot\nDisallow: /private\nCrawl-delay: 0.01\n";

/// The exit status and stdout.
fn check(gate: &Gate, arguments: &[&str], stdin: &str) -> (i32, String) {
    let mut command = gate.command();
    command
        .arg("check")
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    let mut child = command.spawn().unwrap();
    child.stdin.take().unwrap().write_all(stdin.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    (output.status.code().unwrap(), String::from_utf8(output.stdout).unwrap())
}

#[tokio::test]
async fn check_explains_a_verdict_and_exits_by_it_without_touching_page_or_state() {
    let (site, gate) = (Site::https(RULES).await, Gate::prepare(""));
    let (open, private) = (site.url("/open"), site.url("/private"));
    assert_eq!(check(&gate, &[&open, "--agent", "OtterBot"], "").0, 0);
    assert_eq!(check(&gate, &[&open], "").0, 1);
    let (status, text) = check(&gate, &[&open, &private, "--user-agent", "OtterBot/2.0"], "");
    assert!(
        status == 1 && text.contains("Disallow: /private (line 5)") && text.contains("10ms"),
        "{text}"
    );
    assert_eq!(check(&gate, &[&open, "--agent", "OtterBot/2.0"], "").0, 2);
    assert_eq!((site.robots_fetches(), site.pages().len()), (3, 0));
    assert!(!gate.path("state").exists());
}

#[test]
fn json_gives_a_line_per_url_in_order_and_a_file_stands_in_for_the_site() {
    let gate =
        Gate::prepare("site = [{ hosts = [\"b.test\"], block = true }]\npurposes = [\"ai-train\"]");
    std::fs::write(gate.path("robots.txt"), format!("{RULES}Content-Usage: /art train-ai=n\n"))
        .unwrap();
    let urls = "\u{feff}http://a.test/é\r\n\r\nnonsense\nhttp://a.test/private\nhttp://b.test/\nhttp://a.test/art";
    let (status, lines) =
        check(&gate, &["-", "--json", "--robots", "robots.txt", "--agent", "OtterBot"], urls);
    let lines: Vec<Value> = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let reasons: Vec<_> =
        lines.iter().map(|line| line["reason"].as_str().unwrap_or("error")).collect();
    assert_eq!(
        reasons,
        ["robots_allowed", "error", "robots_disallowed", "site_blocked", "usage_reserved"]
    );
    assert_eq!(
        (status, &lines[2]["matched_agent"], &lines[2]["rule_line"]),
        (2, &"OtterBot".into(), &5.into())
    );
}
