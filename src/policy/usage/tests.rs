mod pages;

use http::{HeaderMap, StatusCode};

use super::Purpose::{AiInput, AiTrain, Search};
use super::signal::{MAX_SIGNAL_CHARS, MAX_SIGNALS, SignalSource};
use super::*;

const NOTHING: &[Purpose] = &[];
const MINING: &[Purpose] = &[AiInput, AiTrain];

fn otter() -> Vec<String> {
    vec!["OtterBot".into()]
}

/// `|` stands for a line break.
fn in_robots(file: &str, path: &str) -> Vec<Signal> {
    let robots = Robots::parse(file.replace('|', "\n").as_bytes());
    OptOutFiles { robots: Some(&robots), ..OptOutFiles::default() }.signals(&otter(), path)
}

fn in_tdmrep(file: impl AsRef<[u8]>, path: &str) -> Vec<Signal> {
    let tdmrep = Tdmrep::parse(file.as_ref());
    OptOutFiles { tdmrep: Some(&tdmrep), ..OptOutFiles::default() }.signals(&otter(), path)
}

fn headers(lines: &str) -> HeaderMap {
    let mut headers = HeaderMap::new();
    for (name, value) in lines.split('|').map(|line| line.split_once(": ").unwrap()) {
        headers.append(name.parse::<http::HeaderName>().unwrap(), value.parse().unwrap());
    }
    headers
}

fn in_headers(lines: &str) -> Vec<Signal> {
    in_response(StatusCode::OK, &headers(lines), &otter()).0
}

fn shown(notices: &[Notice]) -> Vec<String> {
    notices.iter().map(Notice::to_string).collect()
}

fn intent(purposes: &[Purpose]) -> Intent<'_> {
    Intent { purposes, content_use: None }
}

fn reserved(signals: &[Signal]) -> Vec<Purpose> {
    Purpose::ALL.into_iter().filter(|&it| reserving(signals, intent(&[it])).is_some()).collect()
}

#[test]
fn a_signal_names_its_text_source_and_line() {
    let signals = in_robots("User-agent: *|content-signal:search=yes, ai-train=no # why", "/");
    let expected = Signal {
        signal: "Content-Signal: search=yes, ai-train=no".into(),
        source: SignalSource::RobotsTxt,
        line: Some(2),
        reserves: vec![AiTrain],
        content_use: None,
    };
    assert_eq!(reserving(&signals, intent(&[Search, AiTrain])), Some(&expected));
    assert_eq!(reserving(&signals, intent(&[Search])), None);
    assert_eq!(reserving(&signals, intent(&[])), None);
}

#[test]
fn robots_lines_reserve_what_the_site_plainly_meant() {
    for (line, expected) in [
        ("Content-Signal: search=no,ai-input=no,ai-train=no", &[Search, AiInput, AiTrain][..]),
        ("Content-Signal: AI-Train = No, use=reference, junk", &[AiTrain]),
        ("Content-Signal: ai-train=no, ai-train=yes", &[AiTrain]),
        ("Content-Signal: search=yes; ai_train=\"false\" ai-input: no", MINING),
        ("Content-Signal: train-ai=no", &[AiTrain]),
        ("Content Signal: search=no|content_usage: train-ai=n", &[Search, AiTrain]),
        ("Content-Signal: ai-train=maybe, ai-trains=no, ai-train", NOTHING),
        ("Content-Signal:", NOTHING),
        ("Content-Usage: train-ai=n, ai-use=n;why=1, bots=n", MINING),
        ("Content-Usage: search=n, train-ai=y", &[Search]),
        ("Content-Usage: /\ttrain-ai=n", &[AiTrain]),
        ("Content-Usage: train-ai=n, train-ai=y", &[AiTrain]),
        ("Content-Usage: train-ai=\"n\", search=no, ai-use=(n)", &[Search, AiInput, AiTrain]),
        ("Content-Usage: Train-AI=n", &[AiTrain]),
        ("Content-Usage: /", NOTHING),
        ("Content-Signal: ai-train=yes|Content-Usage: train-ai=n", &[AiTrain]),
        ("Content-Signal: ai-train=no|Content-Usage: /p train-ai=y", &[AiTrain]),
    ] {
        let signals = in_robots(&format!("User-agent: *|{line}"), "/p");
        assert_eq!(reserved(&signals), expected, "{line}");
    }
}

#[test]
fn a_signal_that_reserves_nothing_is_still_seen() {
    assert_eq!(in_robots("User-agent: *|Content-Signal: search=yes", "/").len(), 1);
    assert_eq!(in_headers("tdm-reservation: 0").len(), 1);
    assert_eq!(in_robots("User-agent: *|Content-Signal: colour=blue", "/"), []);
}

#[test]
fn the_longest_path_wins_in_every_form_of_the_url() {
    let file = "User-agent: *|Content-Usage: train-ai=n|Content-Usage: /open/ train-ai=y\
        |Content-Usage: /open/*.pdf$ ai-use=n|Content-Usage: /junk/ ???|Content-Usage: /é search=n\
        |Content-Usage: /tie train-ai=y|Content-Usage: /tie train-ai=n";
    for (path, expected) in [
        ("/", &[AiTrain][..]),
        ("/open/a", NOTHING),
        ("/open/a.pdf", &[AiInput]),
        ("/junk/a", &[AiTrain]),
        ("/%c3%a9", &[Search]),
        ("/tie", &[AiTrain]),
        ("/open/../a", &[AiTrain]),
        ("/open/..%2Fa", &[AiTrain]),
    ] {
        assert_eq!(reserved(&in_robots(file, path)), expected, "{path}");
    }
}

#[test]
fn only_the_obeyed_groups_count_and_all_of_them_do() {
    let no = "Content-Signal: ai-train=no";
    for (file, expected) in [
        (format!("User-agent: *|{no}|Allow: /|User-agent: *|Disallow: /x"), &[AiTrain][..]),
        (format!("User-agent: *|{no}|Allow: /|User-agent: OtterBot|Allow: /"), NOTHING),
        (format!("User-agent: Heron|{no}|Allow: /|User-agent: *|Allow: /"), NOTHING),
        (format!("User-agent: Heron|{no}|User-agent: OtterBot|Allow: /"), NOTHING),
        (format!("{no}|User-agent: *|Allow: /"), &[AiTrain]),
        (format!("{no}|User-agent: OtterBot|Content-Signal: ai-train=yes"), &[AiTrain]),
        (format!("{no}|User-agent: Heron|Allow: /"), &[AiTrain]),
        (no.to_owned(), &[AiTrain]),
    ] {
        assert_eq!(reserved(&in_robots(&file, "/")), expected, "{file}");
    }
}

#[test]
fn a_user_agent_line_after_a_usage_line_starts_a_new_group() {
    let (no, yes) = ("Content-Usage: train-ai=n", "Content-Usage: /news/ train-ai=y");
    let too_long = format!("Content-Usage: {}", "x".repeat(2000));
    for (file, expected) in [
        (format!("User-agent: *|{no}|User-agent: FriendBot|{yes}"), &[AiTrain][..]),
        (format!("User-agent: *|{no}|User-agent: OtterBot|{yes}"), NOTHING),
        (format!("User-agent: *|{no}|User-agent: OtterBot|Content-Usage: train-ai=y"), NOTHING),
        (format!("User-agent: OtterBot|Content-Signal: search=yes|User-agent: *|{no}"), NOTHING),
        (format!("User-agent: OtterBot|{too_long}|User-agent: *|{no}"), NOTHING),
        (format!("User-agent: OtterBot|Crawl-delay: 1|User-agent: Heron|{no}"), &[AiTrain]),
        (format!("User-agent: Heron|{yes}|User-agent: OtterBot|Allow: /|{no}"), &[AiTrain]),
        (format!("User-agent: *|Content-Usage: search=n|User-agent: *|{no}"), &[Search, AiTrain]),
    ] {
        assert_eq!(reserved(&in_robots(&file, "/news/1")), expected, "{file}");
    }
}

#[test]
fn a_flood_of_signals_leaves_a_short_record_that_keeps_the_reservation() {
    let padding = "x".repeat(900);
    let flood = format!("Content-Signal: search=yes, {padding}|").repeat(500);
    let signals = in_robots(&format!("User-agent: *|{flood}Content-Signal: ai-train=no"), "/");
    assert_eq!(reserved(&signals), [AiTrain]);
    assert_eq!(signals.len(), MAX_SIGNALS + 1);
    assert_eq!(signals[0].signal.chars().count(), MAX_SIGNAL_CHARS + 1);
}

#[test]
fn the_first_match_in_tdmrep_wins() {
    let file = r#"[{"location": "/open/*.jpg$", "tdm-reservation": 0},
                   {"location": "/open/", "tdm-reservation": 1, "tdm-policy": "https://a.test/"},
                   {"location": "/open/late", "tdm-reservation": 0}]"#;
    for (path, expected) in [
        ("/open/a.jpg", NOTHING),
        ("/open/late", MINING),
        ("/other", NOTHING),
        ("/other/../%6Fpen/", MINING),
    ] {
        assert_eq!(reserved(&in_tdmrep(file, path)), expected, "{path}");
    }
    assert_eq!(in_tdmrep(file, "/open/")[0].signal, "tdm-reservation: 1 for /open/");
}

#[test]
fn an_untidy_tdmrep_reserves_what_the_site_plainly_meant() {
    let rule = r#"{"location": "/docs/", "tdm-reservation": 1}"#;
    let values = [r#""1""#, "1.0", "true", r#""true""#, "'1'", "True", "1,", "1 // ours\n"];
    let locations = ["docs/", "./docs/", " /docs/*", "https://a.test/docs/", r"\/docs\/"];
    let wrappers = ["$", "[$,]", "[$", r#"{"rules": [$]}"#, "{} $", "{};$"];
    let noise = ["# ours\n[$]", "[\u{200b}$]", "<pre>[$]</pre>"];
    let files = (values.iter().map(|value| format!("[{}]", rule.replace('1', value))))
        .chain(locations.iter().map(|location| format!("[{}]", rule.replace("/docs/", location))))
        .chain(wrappers.iter().chain(&noise).map(|it| it.replace('$', rule)))
        .chain([rule.replace('"', "'"), rule.replace('"', "“"), rule.replace("tdm-r", "TDM_R")]);
    for file in files {
        assert_eq!(reserved(&in_tdmrep(&file, "/docs/a")), MINING, "{file}");
        assert_eq!(in_tdmrep(&file, "/other"), [], "{file}");
    }
    assert_eq!(reserved(&in_tdmrep(r#"{"tdm-reservation": 1}"#, "/other")), MINING);
    for file in [
        r#"{"location": ["/news/", "/docs/"], "tdm-reservation": 1}"#,
        r#"{"path": "/docs/", "tdm-reservation": 1}"#,
        r#"{"/docs/": {"tdm-reservation": 1}}"#,
        r#"{"location": "/docs/", "rights": {"tdm-reservation": 1}}"#,
        r#""location": "/docs/", "tdm-reservation": 1"#,
    ] {
        assert_eq!(reserved(&in_tdmrep(file, "/docs/a")), MINING, "{file}");
        assert_eq!(in_tdmrep(file, "/other"), [], "{file}");
    }
    let decomposed = "[{'location': '/cafe\u{301}/', 'tdm-reservation': 1}]";
    assert_eq!(reserved(&in_tdmrep(decomposed, "/caf%C3%A9/")), MINING);
    let latin1 = b"[{\"location\": \"/caf\xe9/\", \"tdm-reservation\": 1}]";
    assert_eq!(reserved(&in_tdmrep(latin1, "/caf%C3%A9/")), MINING);
}

#[test]
fn nonsense_in_tdmrep_reserves_nothing_and_hides_no_rule() {
    for file in ["", "<html>", r#"{"error": 1}"#, &"[".repeat(100_000), &"{".repeat(100_000)] {
        assert_eq!(in_tdmrep(file, "/"), []);
    }
    let file = r#"[7, {}, {"location": 3}, {"location": "", "tdm-reservation": 0},
        {"location": "/", "tdm-reservation": 2}, {"location": "/", "tdm-reservation": 1}]"#;
    assert_eq!(reserved(&in_tdmrep(file, "/")), MINING);
}

#[test]
fn ai_txt_reserves_training_by_the_rules_of_robots_txt() {
    for (file, path, expected) in [
        ("User-Agent: *|Disallow: *.jpg", "/a/b.jpg", &[AiTrain][..]),
        ("User-Agent: *|Allow: *.txt|Disallow: /", "/b.txt", NOTHING),
        ("User-Agent: *|Disallow: *.png, .jpg", "/a/b.jpg", &[AiTrain]),
        ("User-Agent: *|Disallow: images/", "/images/b", &[AiTrain]),
        ("User-Agent: *|Disallow:", "/", NOTHING),
        ("User-Agent: Heron|Disallow: /", "/", NOTHING),
        ("Disallow: /|User-Agent: Heron|Allow: /", "/", &[AiTrain]),
    ] {
        let ai_txt = Robots::parse_ai_txt(file.replace('|', "\n").as_bytes());
        let files = OptOutFiles { ai_txt: Some(&ai_txt), ..OptOutFiles::default() };
        assert_eq!(reserved(&files.signals(&otter(), path)), expected, "{file}");
    }
}

#[test]
fn a_use_refuses_only_a_client_that_declares_more() {
    let file = "User-agent: *|Content-Signal: ai-train=no, use=reference\
        |Content-Signal: /live use=immediate|Content-Signal: /open search=yes";
    let declared = [None].into_iter().chain(ContentUse::ALL.map(Some));
    for (path, refusals, reserves) in
        [("/", 1, &[AiTrain][..]), ("/live", 2, &[AiTrain]), ("/open", 1, NOTHING)]
    {
        let signals = in_robots(file, path);
        let is_refused =
            |&content_use: &_| reserving(&signals, Intent { purposes: &[], content_use }).is_some();
        assert_eq!(declared.clone().filter(is_refused).count(), refusals, "{path}");
        assert_eq!(reserved(&signals), reserves, "{path}");
    }
}

#[test]
fn tdmrep_is_read_however_it_was_saved() {
    let file = "\u{FEFF}[{\"location\": \"/\", \"tdm-reservation\": 1}]\r\n";
    let utf16: Vec<u8> = file.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(reserved(&in_tdmrep(file, "/")), MINING);
    assert_eq!(reserved(&in_tdmrep([&utf16[..], b"\n"].concat(), "/")), MINING);
    assert_eq!(reserved(&in_tdmrep(utf16, "/")), MINING);
    assert_eq!(reserved(&in_tdmrep([b"\xEF\xBB", &file.as_bytes()[3..]].concat(), "/")), MINING);
}

#[test]
fn headers_reserve_what_is_addressed_to_us() {
    for (headers, expected) in [
        ("Content-Type: text/html", NOTHING),
        ("Content-Usage: train-ai=n|Content-Usage: search=n", &[Search, AiTrain]),
        ("Content-Usage: train-ai=n,,", &[AiTrain]),
        ("Content-Signal: search=yes, AI-Train=no", &[AiTrain]),
        ("Content-Signal: search=no|Content-Signal: ai-input=no", &[Search, AiInput]),
        ("Content-Signal: ai-train=yes", NOTHING),
        ("TDM-Reservation: 1", MINING),
        ("tdm-reservation: 0|tdm-reservation: 1", MINING),
        ("tdm-reservation: 1, 1", MINING),
        ("tdm-reservation: 10", NOTHING),
        ("tdm-reservation: 0|Content-Usage: train-ai=n", &[AiTrain]),
        ("tdm-reservation: \"1\"", MINING),
        ("X-Robots-Tag: noindex, NoAI", MINING),
        ("X-Robots-Tag: noml", MINING),
        ("Robots-Tag: no-ai;noindex", MINING),
        ("X-Robots-Tag: noindex; noai; nofollow", MINING),
        ("X-Robots-Tag: nositelinkssearchbox; noai.", MINING),
        ("Robots-Tag: noai", MINING),
        ("Robots-Tag: heron;noindex, *;noindex;noml", MINING),
        ("Robots-Tag: \"OtterBot\";noai=?1", MINING),
        ("Robots-Tag: heron;noai, otterbot;noai=?0", NOTHING),
        ("X-Robots-Tag: noindex, noair", NOTHING),
        ("X-Robots-Tag: otterbot: noindex, noai", MINING),
        ("X-Robots-Tag: heron: noindex, noai", NOTHING),
        ("X-Robots-Tag: heron: noindex, OtterBot: noai", MINING),
        ("X-Robots-Tag: heron: noindex, *: noai", MINING),
        ("X-Robots-Tag: heron: noindex|X-Robots-Tag: noai", MINING),
        ("X-Robots-Tag: max-snippet: 20, noai", MINING),
        ("X-Robots-Tag: unavailable_after: Fri, 25-Jun-2027 15:00:00 GMT, noai", MINING),
        ("X-Robots-Tag: noimageai|Content-Type: Image/PNG", MINING),
        ("X-Robots-Tag: noimageai|Content-Type: text/html", NOTHING),
    ] {
        assert_eq!(reserved(&in_headers(headers)), expected, "{headers}");
    }
}

#[test]
fn notices_in_headers_are_no_signals() {
    let rsl = r#"rel="license"; TYPE="application/rsl+xml""#;
    for (status, lines, expected) in [
        (200, "X-Robots-Tag: NoIndex,nofollow|X-Robots-Tag: noindex", &["noindex", "nofollow"][..]),
        (200, "X-Robots-Tag: heron: noindex, otterbot: none noarchive", &["none", "noarchive"]),
        (200, "X-Robots-Tag: max-image-preview: none", &[]),
        (200, &format!("Link: </a>; type=text/css, </b,c>; {rsl}, </d>"), &["license /b,c"]),
        (200, "Link: </terms>; rel=license", &[]),
        (402, "Crawler-Price: USD 0.01", &["price USD 0.01"]),
        (200, "Crawler-Price: USD 0.01", &[]),
    ] {
        let (signals, notices) = in_response(status.try_into().unwrap(), &headers(lines), &otter());
        assert_eq!(shown(&notices), expected, "{lines}");
        assert_eq!(signals, []);
    }
}

#[test]
fn the_first_licenses_in_robots_txt_are_noticed_wherever_they_stand() {
    let file = "license: https://a.test/1\nLicense: MIT\nUser-agent: Heron\nLicense: /2 # why\n\
        License: /3\nLicense: /4\nLicense: /5";
    assert_eq!(
        shown(&licenses(&Robots::parse(file.as_bytes()))),
        ["license https://a.test/1", "license /2", "license /3", "license /4"]
    );
}

#[test]
fn names_are_shown_as_they_are_logged() {
    for purpose in [Search, AiInput, AiTrain] {
        assert_eq!(serde_json::to_value(purpose).unwrap(), purpose.to_string());
    }
    for source in SignalSource::ALL {
        assert_eq!(serde_json::to_value(source).unwrap(), source.to_string());
    }
}
