//! The matcher's public API. In the files here, `|` stands for a line break.

use std::time::Duration;

use crawlgate::robots::{MAX_SIZE, Robots};

const OTTER: &[&str] = &["OtterBot"];

fn parse(file: &str) -> Robots {
    Robots::parse(file.replace('|', "\n").as_bytes())
}

#[track_caller]
fn assert_verdicts(file: &str, allowed: &[&str], refused: &[&str]) {
    let robots = parse(file);
    for (paths, expected) in [(allowed, true), (refused, false)] {
        for path in paths {
            assert_eq!(robots.check(OTTER, path).is_allowed(), expected, "{path} under {file}");
        }
    }
}

#[track_caller]
fn assert_rules(rules: &str, allowed: &[&str], refused: &[&str]) {
    assert_verdicts(&format!("User-agent: *|{rules}"), allowed, refused);
}

mod matched_agent {
    use super::*;

    fn matched(file: &str) -> Option<String> {
        parse(file).check(&["OtterBot", "botify"], "/").matched_agent().map(String::from)
    }

    #[test]
    fn is_none_with_only_star_groups() {
        let file = "User-agent: *|Disallow: /";
        assert_eq!(matched(file), None);
        assert_eq!(parse(file).check(&["*", ""], "/").matched_agent(), None);
    }

    #[test]
    fn is_none_for_an_empty_file() {
        assert_eq!(matched(""), None);
    }

    #[test]
    fn is_none_for_an_agent_we_do_not_carry() {
        assert_eq!(matched("User-agent: HeronBot|Disallow: /"), None);
    }

    #[test]
    fn is_the_one_token_that_has_a_group() {
        assert_eq!(matched("User-agent: OtterBot|Disallow: /x").unwrap(), "OtterBot");
        assert_eq!(matched("User-agent: botify|Disallow: /x").unwrap(), "botify");
    }

    #[test]
    fn follows_the_list_and_not_the_file() {
        let (otter, botify) =
            ("User-agent: OtterBot|Disallow: /a|", "User-agent: botify|Allow: /|");
        assert_eq!(matched(&format!("{otter}{botify}")).unwrap(), "OtterBot");
        assert_eq!(matched(&format!("{botify}{otter}")).unwrap(), "OtterBot");
    }

    #[test]
    fn ignores_a_version_in_the_file() {
        assert_eq!(matched("User-agent: botify/2.0|Disallow: /").unwrap(), "botify");
    }

    #[test]
    fn is_never_a_prefix() {
        assert_eq!(matched("User-agent: botifybot|User-agent: Otter|Disallow: /"), None);
    }

    #[test]
    fn is_spelled_as_the_list_spells_it() {
        assert_eq!(matched("User-agent: OTTERBOT|Disallow: /").unwrap(), "OtterBot");
    }

    #[test]
    fn counts_a_group_without_rules() {
        let file = "User-agent: *|Disallow: /|User-agent: botify";
        assert_eq!(matched(file).unwrap(), "botify");
        assert!(parse(file).check(&["botify"], "/").is_allowed());
    }

    #[test]
    fn does_not_narrow_the_union_of_rules() {
        let robots = parse(
            "User-agent: a|Disallow: /a|User-agent: b|Disallow: /b|Allow: /a/open\
            |User-agent: *|Disallow: /",
        );
        for agents in [["a", "b"], ["b", "a"]] {
            let verdicts = ["/a", "/b", "/a/open", "/c"].map(|path| robots.check(&agents, path));
            assert_eq!(verdicts.map(|verdict| verdict.is_allowed()), [false, false, true, true]);
            assert_eq!(verdicts.map(|verdict| verdict.matched_agent()), [Some(agents[0]); 4]);
        }
    }

    #[test]
    fn may_hold_digits_and_dots() {
        let robots = parse("User-agent: MJ12bot/1.4|User-agent: archive.org_bot|Disallow: /");
        for (token, is_named) in
            [("mj12bot", true), ("MJ", true), ("MJ12", false), ("archive.org_bot", true)]
        {
            assert_eq!(robots.check(&[token], "/").matched_agent().is_some(), is_named, "{token}");
        }
    }
}

#[test]
fn files_that_other_crawlers_have_misread() {
    assert_rules("Disallow: /|Allow: /open", &["/open/x"], &["/shut"]);
    let wildcards = "Disallow: /*/draft/|Disallow: /find/*";
    assert_rules(wildcards, &["/draft/"], &["/a/b/draft/c", "/find/all.jsp"]);
    assert_rules("Disallow: /", &["/robots.txt"], &["/robots.txt?x", "/robots.txt/"]);
    assert_verdicts("User-agent: Otter|Disallow: /", &["/"], &[]);
    assert_verdicts("User-agent: libfetch|Disallow: /", &["/"], &[]);
    assert_verdicts("User-agent: OtterBot|Disallow:|User-agent: *|Disallow: /", &["/"], &[]);
}

#[test]
fn a_file_gives_the_same_verdicts_however_it_was_saved() {
    let clean = "User-agent: *\n# café\nAllow: /shed/open\nDisallow: /shed";
    let marked = format!("\u{FEFF}{clean}");
    for file in [
        marked.clone().into_bytes(),
        [b"\xEF", clean.as_bytes()].concat(),
        [b"\xEF\xBB", clean.as_bytes()].concat(),
        clean.replace('\n', "\r").into_bytes(),
        clean.replace('\n', "\r\n").into_bytes(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        clean.chars().map(|latin1| latin1 as u8).collect(),
        format!("<html><pre style=\"color:#000\">{clean}</pre></html>").into_bytes(),
        format!("<p>{}</p>", clean.replace('\n', "<br>\n")).into_bytes(),
        format!("{clean}\n<html><body>Not found</body></html>").into_bytes(),
    ] {
        let (robots, clean) = (Robots::parse(&file), parse(clean));
        for path in ["/", "/shed/1", "/shed/open"] {
            assert_eq!(robots.check(OTTER, path), clean.check(OTTER, path), "{file:?}");
        }
        assert!(!robots.check(OTTER, "/shed/1").is_allowed());
    }
}

#[test]
fn a_rule_is_shown_as_written_but_safe_to_print() {
    for (line, path, shown) in [
        (&b"dissalow : /%7ea # why"[..], "/~a", "Disallow: /%7ea"),
        ("ALLOW:/café".as_bytes(), "/caf%C3%A9", "Allow: /café"),
        (b"Disallow: /caf\xE9", "/caf%e9", "Disallow: /caf%E9"),
        (b"Disallow: /\x1B[2J", "/%1B%5B2J", "Disallow: /%1B[2J"),
        (b"Allow: /d/index.html", "/d/", "Allow: /d/index.html"),
    ] {
        let robots = Robots::parse(&[b"User-agent: *\r\n\r", line].concat());
        let rule = robots.check(OTTER, path).rule().unwrap();
        assert_eq!((rule.line(), rule.to_string().as_str()), (3, shown));
    }
}

#[test]
fn sloppy_lines_are_read_leniently() {
    for key in ["dissallow", "dissalow", "disalow", "diasllow", "disallaw", "DISALLOWED"] {
        assert_rules(&format!("{key}: /a"), &["/b"], &["/a"]);
    }
    for line in ["useragent: *", "User Agent : * and friends", "User-agent\t*"] {
        assert_verdicts(&format!("{line}|Disallow /a"), &["/b"], &["/a"]);
    }
    assert_rules("Disallow /wiki/Special:Find", &["/wiki/"], &["/wiki/Special:Find"]);
    assert_rules("Disallow /a /b|Disallow: c|: /d", &["/a", "/b", "/c", "/d"], &[]);
    assert_rules("Disallow: /|Allow: /d/index.htm", &["/d/"], &["/d/x", "/d/?q"]);
    assert_verdicts("User-agent: *bot|Disallow: /", &["/"], &[]);
}

#[test]
fn only_a_rule_lets_the_next_agent_line_start_a_group() {
    for line in ["", "Crawl-delay: 1", "Sitemap: /s", "Content-Signal: search=no", "Host: a"] {
        assert_verdicts(
            &format!("User-agent: OtterBot|{line}|User-agent: b|Disallow: /"),
            &[],
            &["/"],
        );
    }
    assert_verdicts("User-agent: OtterBot|Allow:|User-agent: b|Disallow: /", &["/"], &[]);
    assert_verdicts("Disallow: /a|User-agent: *|Disallow: /b", &["/a"], &["/b"]);
}

#[test]
fn the_longest_rule_wins_and_allow_wins_a_tie() {
    assert_rules("Disallow: /a|Allow: /a|Disallow: /a/b", &["/a"], &["/a/b"]);
    assert_rules("Disallow: /%61%62|Allow: /ab", &["/ab"], &[]);
    assert_rules("Allow: /page|Disallow: /*.html", &["/page"], &["/page.html"]);
}

#[test]
fn star_and_dollar_are_literal_when_escaped() {
    assert_rules("Disallow: /a%2Ab", &["/axb", "/a%5Eb", "/a^b"], &["/a*b", "/a%2ab"]);
    assert_rules("Disallow: /a%24", &["/a", "/a%7C"], &["/a$b", "/a%24"]);
    assert_rules("Disallow: /a$b$", &["/a", "/a$bc"], &["/a$b", "/a%24b"]);
}

#[test]
fn every_spelling_of_a_path_meets_its_rule() {
    assert_rules("Disallow: /a b[é]", &[], &["/a%20b%5b%c3%a9%5D", "/%61 b[é]"]);
    assert_rules("Disallow: /a%2fb", &["/a/b"], &["/a%2Fb"]);
    assert_rules("Disallow: /*%", &["/a"], &["/a%20", "/100%"]);
    assert_rules("Disallow: /$", &["/a"], &["", "*", "/#top", "https://a.test"]);
    assert_rules("Disallow: /?q|Disallow: /a", &[], &["?q", "a", "http://b.test:81/a"]);
}

#[test]
fn a_path_is_refused_if_a_server_could_resolve_it_to_a_refused_one() {
    assert_rules(
        "Disallow: /private",
        &["/open/./a", "/open/..a/private", "/open?/../private", "/a/%252e%252e/private"],
        &[
            "/./private",
            "/../private",
            "/open/%2e%2E/private",
            "//private",
            "/%2Fprivate",
            "/open//../private",
            "/private/../open",
            "/open/..%2Fprivate",
            "/open%2f..%2fprivate",
            "/open\\..\\private",
            "/open/..%5Cprivate",
            "/a\\b/..%2Fprivate",
            "/a%5Cb\\..\\private",
        ],
    );
    assert_rules("Disallow: /a/b", &[], &["/a//../b", "//a//../b"]);
    assert_rules("Disallow: /a/$|Disallow: /b?q", &["/a/b"], &["/a/b/..", "/a/.", "//b?q"]);
}

#[test]
fn an_allow_that_spells_two_slashes_waives_only_the_merging() {
    assert_rules(
        "Disallow: /web/|Allow: /web//open|Disallow: /private",
        &["/web//open/a", "/web//open/./a"],
        &["/web/open", "/web//open/../shut", "/web//open/..%2Fshut", "/web//open/../../private"],
    );
}

#[test]
fn a_path_is_also_judged_without_its_parameters() {
    assert_rules(
        "Disallow: /search?|Disallow: /*.pdf$|Disallow: /private/",
        &["/search%3Bx?q=1", "/a.pdf%3Bx", "/open;/private/p", "/open?a=..;/private/"],
        &[
            "/search;jsessionid=AB?q=1",
            "/a.pdf;jsessionid=AB",
            "/open/..;/private/p",
            "/private;v=1/p",
            "/;/private/p",
            "/private;a%2Fp",
            "/open/%2e%2e;a=%2F/private/p",
        ],
    );
    assert_rules("Disallow: /a/|Allow: /a;open/", &["/a;open/p"], &["/a;open/x/..;/p", "/a;b/p"]);
}

#[test]
fn an_encoded_slash_is_also_judged_as_a_slash_by_rules_without_a_wildcard() {
    assert_rules("Disallow: /private/", &["/private?%2Fp", "/private%252Fp"], &["/private%2fp"]);
    assert_rules("Disallow: /a/*|Disallow: /b/c$", &["/b%2Fcd"], &["/a%2Fp", "/b%2Fc"]);
    assert_rules("Disallow: /*/*/", &["/wiki/AC%2FDC"], &["/wiki/AC/DC"]);
    assert_rules("Disallow: /|Allow: /*.html", &["/a%2Fb.html"], &["/a%2Fb"]);
    assert_rules("Disallow: /a/|Allow: /a%2Fb", &["/a%2Fb"], &["/a%2Fc", "/a%2Fb%2F..%2Fc"]);
}

fn delay(file: &str, agents: &[&str]) -> Option<f64> {
    parse(file).check(agents, "/").crawl_delay().as_ref().map(Duration::as_secs_f64)
}

#[test]
fn delays_are_read_in_seconds_and_the_slowest_wins() {
    for (lines, seconds) in [
        ("Crawl-delay: 0.25", Some(0.25)),
        ("Request-rate: 1/5", Some(5.0)),
        ("Request-rate: 10/1m", Some(6.0)),
        ("Request-rate: 2 / 1h 0600-0845", Some(1800.0)),
        ("Crawl-delay: 3|Request-rate: 1/7|Crawl-delay: 2|Crawl-delay: x", Some(7.0)),
        ("Crawl-delay: 0", None),
        ("Crawl-delay: -1|Crawl-delay: inf|Crawl-delay: NaN|Crawl-delay: 1e|Crawl-delay:", None),
        ("Crawl-delay: 1e3", Some(1000.0)),
        ("Request-rate: 0/5|Request-rate: 5|Request-rate: 1/|Request-rate: 1/5é", None),
    ] {
        assert_eq!(delay(&format!("User-agent: *|{lines}"), OTTER), seconds, "{lines}");
    }
    let endless = format!("User-agent: *|Crawl-delay: {}", "9".repeat(400));
    assert!(delay(&endless, OTTER).unwrap() > 1e10);
}

#[test]
fn a_delay_belongs_to_the_run_of_agents_above_it() {
    let file = "Crawl-delay: 99|User-agent: a||User-agent: b|Crawl-delay: 5|User-agent: c\
        |Disallow: /x|Crawl-delay: 2|User-agent: d|Allow: /|User-agent: *|Crawl-delay: 9";
    let delays = ["a", "b", "c", "d", "e"].map(|agent| delay(file, &[agent]));
    assert_eq!(delays, [Some(5.0), Some(5.0), Some(2.0), None, Some(9.0)]);
    assert_eq!(delay(file, &["c", "a"]), Some(5.0));
}

#[test]
fn sitemaps_are_listed_from_anywhere_in_the_file() {
    let robots = parse("Sitemap: https://a.test/1|User-agent: a|Sitemap:|sitemap https://a.test/2");
    assert!(robots.sitemaps().eq(["https://a.test/1", "https://a.test/2"]));
}

fn full_of(rule: impl Fn(usize) -> String) -> String {
    let mut file = String::from("User-agent: *|");
    for n in 0.. {
        if file.len() > MAX_SIZE - 100 {
            break;
        }
        file += &rule(n);
    }
    file
}

#[test]
fn a_huge_file_of_wildcards_is_still_matched_exactly_against_a_long_url() {
    let robots = parse(&full_of(|n| format!("Disallow: /*a*a*a*a*b{n}c|")));
    let long = format!("/{}", "a".repeat(16_000));
    assert_eq!(robots.check(OTTER, &long).rule(), None);
    assert_eq!(robots.check(OTTER, &format!("{long}b7c")).rule().unwrap().line(), 9);
}

#[test]
fn a_check_that_runs_out_of_effort_errs_towards_refusal() {
    // Every piece is in the URL, but not in this order, so each rule costs a whole pass.
    let long = format!("/x{}y", "a".repeat(16_000));
    let disallows = parse(&full_of(|_| "Disallow: /*y*x|".into()));
    assert!(!disallows.check(OTTER, &long).is_allowed());
    assert!(disallows.check(OTTER, "/xy").is_allowed());

    let allows = parse(&(full_of(|_| "Allow: /*y*x|".into()) + "Disallow: /"));
    assert!(!allows.check(OTTER, &long).is_allowed());
}
