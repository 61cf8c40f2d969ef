//! `crawlgate check`.

use std::io::Write;
use std::process::Stdio;

use serde_json::Value;

use crate::support::{Gate, Site};

const RULES: &str =
    "User-agent: *\nDisallow: /\n\nUser-agent: OtterBot\nDisallow: /private\nCrawl-delay: 0.01\n";

/// The exit status and stdout.
fn check(gate: &Gate, arguments: &[&str], stdin: impl AsRef<[u8]>) -> (i32, String) {
    let mut command = gate.command();
    command
        .arg("check")
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    let mut child = command.spawn().unwrap();
    child.stdin.take().unwrap().write_all(stdin.as_ref()).unwrap();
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
fn text_after_a_url_never_makes_it_look_allowed() {
    let gate = Gate::prepare("");
    std::fs::write(gate.path("robots.txt"), "User-agent: *\nDisallow: /*.pdf$").unwrap();
    for (line, status) in [
        ("$\tThe annual report", 1),
        ("# reports\n$ # note", 1),
        ("\"$\",\"The annual report\"", 1),
        ("Title,URL\n\"Report, annual\",$", 1),
        ("URL\n$ # note", 1),
        ("Page URL,Title\n$,Report", 1),
        ("url;title\n$;Report", 1),
        ("$ The annual report", 2),
        ("$,", 2),
        ("$,Report", 2),
        ("\"$,b\"", 0),
        ("http://a.test/a,b", 0),
    ] {
        let list = line.replace('$', "http://a.test/a.pdf");
        assert_eq!(check(&gate, &["--robots", "robots.txt", "-"], list).0, status, "{line}");
    }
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
    // Keys keep the order of the audit log, and those of a real request are left out.
    assert!(lines.starts_with(r#"{"url":"#) && !lines.contains("waited_ms"), "{lines}");
    assert!(lines.contains(r#""signals":[{"signal":"#), "{lines}");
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

#[test]
fn a_list_may_be_in_utf16() {
    let gate = Gate::prepare("");
    std::fs::write(gate.path("robots.txt"), RULES).unwrap();
    let urls = "http://a.test/é\r\nhttp://a.test/private\r\n";
    let arguments = ["-", "--robots", "robots.txt", "--agent", "OtterBot"];
    let expected = check(&gate, &arguments, urls);
    assert_eq!((expected.0, expected.1.matches("http://").count()), (1, 2));
    for text in [urls, &format!("\u{feff}{urls}")] {
        for to_bytes in [u16::to_le_bytes, u16::to_be_bytes] {
            let list: Vec<_> = text.encode_utf16().flat_map(to_bytes).collect();
            assert_eq!(check(&gate, &arguments, list), expected);
        }
    }
}

#[test]
fn a_file_with_no_user_agent_line_gets_a_warning() {
    let gate = Gate::prepare("");
    for (file, is_warned_of) in [
        (&b"\x89PNG\r\n\x1a\n\0\0"[..], true),
        (b"# User-agent: *\nDisallow: /\n", true),
        (b"\xef\xbb\xbf\n", false),
        (b"\xef\xbb\xbf USER-AGENT: *\n", false),
        (b"<pre>useragent: *\n", false),
    ] {
        std::fs::write(gate.path("file"), file).unwrap();
        let arguments = ["check", "--robots", "file", "http://a.test/"];
        let output = gate.command().args(arguments).output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert_eq!(said.contains("file has no User-agent line"), is_warned_of, "{file:?}");
        assert!(output.status.success(), "{said}");
    }
}
