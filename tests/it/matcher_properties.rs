//! Seeded random files and paths, against a matcher that is too simple to be wrong.

use std::cmp::Reverse;

use crawlgate::robots::Robots;
use fastrand::Rng;

const AGENTS: &[&str] = &["ant", "bee", "cat"];

struct Group {
    agents: Vec<&'static str>,
    rules: Vec<Rule>,
}

struct Rule {
    line: u32,
    allows: bool,
    pattern: String,
}

#[test]
fn verdict_rule_and_agent_are_those_of_a_naive_matcher() {
    let mut outcomes = [0; 2];
    for seed in 0..1000 {
        let rng = &mut Rng::with_seed(seed);
        let (text, groups) = random_file(rng);
        let robots = Robots::parse(text.as_bytes());
        for _ in 0..20 {
            let agents = several(rng, AGENTS, 2);
            let path = format!("/{}", several(rng, &["a", "b", "a/", "b/", "?", "$"], 6).concat());
            let (agent, rule) = naive_check(&groups, &agents, &path);
            let allowed = rule.is_none_or(|rule| rule.allows);
            outcomes[usize::from(allowed)] += 1;

            for spelling in [path.clone(), respell(rng, &path)] {
                let verdict = robots.check(&agents, &spelling);
                assert_eq!(
                    (
                        verdict.is_allowed(),
                        verdict.rule().map(|r| r.line()),
                        verdict.matched_agent()
                    ),
                    (allowed, rule.map(|rule| rule.line), agent),
                    "seed {seed}: {agents:?} {spelling}\n{text}"
                );
            }
        }
    }
    assert!(outcomes.iter().all(|&count| count > 2000), "lopsided cases: {outcomes:?}");
}

#[test]
fn no_detour_reaches_a_refused_path() {
    let dots = ["/", "/./", "/x/../", "/x/%2e%2E/", "/x/..%2F", "/x\\..\\", "/x%5c..%5c", "//"];
    let detours = [&dots[..], &["/x/..;/", "/;y/", "/x;y=1/.;z/..;/"]].concat();
    let mut refused = 0;
    for seed in 0..1000 {
        let rng = &mut Rng::with_seed(seed);
        // An Allow that spells `//` would waive the merging.
        let text = random_file(rng).0.replace("//", "/a");
        let robots = Robots::parse(text.as_bytes());
        let segments = [vec!["a"], several(rng, &["a", "b", "ab"], 3)].concat();
        if robots.check(AGENTS, &format!("/{}", segments.join("/"))).is_allowed() {
            continue;
        }
        refused += 1;
        for _ in 0..10 {
            let path: String = segments.iter().flat_map(|s| [pick(rng, &detours), s]).collect();
            assert!(!robots.check(AGENTS, &path).is_allowed(), "seed {seed}: {path}\n{text}");
        }
    }
    assert!(refused > 100, "only {refused} cases");
}

#[test]
fn any_bytes_give_a_verdict_that_is_safe_to_print() {
    let pieces = b"\nUser-agent: *\n,\nAllow: /,\nDisallow: *,\nContent-Usage: /,\nCrawl-delay: ,\
        \xFF\xFE,\xEF,\xC3\xA9,\r,\0,\x1B,\t,<,>,#,:,*,$,%,2,F,e,/,.,?,\\,/index.htm";
    let pieces: Vec<&[u8]> = pieces.split(|&byte| byte == b',').collect();
    for seed in 0..3000 {
        let rng = &mut Rng::with_seed(seed);
        let robots = Robots::parse(&several(rng, &pieces, 60).concat());
        let path = several(rng, &pieces[5..], 12).concat();
        let verdict = robots.check(AGENTS, &String::from_utf8_lossy(&path));
        let shown = verdict.rule().map(|rule| rule.to_string()).unwrap_or_default();
        assert_eq!(verdict.is_allowed(), !shown.starts_with("Disallow: "), "seed {seed}");
        assert!(!shown.contains(char::is_control), "seed {seed}: {shown:?}");
    }
}

fn naive_check<'a>(
    groups: &'a [Group],
    agents: &[&'a str],
    path: &str,
) -> (Option<&'a str>, Option<&'a Rule>) {
    let is_named = |agent: &&str| groups.iter().any(|group| group.agents.contains(agent));
    let matched = agents.iter().copied().find(is_named);
    let tokens = if matched.is_some() { agents } else { &["*"] };
    let obeyed = groups.iter().filter(|group| tokens.iter().any(|t| group.agents.contains(t)));
    let rules = obeyed.flat_map(|group| &group.rules);
    let matching = rules.filter(|rule| naive_match(rule.pattern.as_bytes(), path.as_bytes()));
    (matched, matching.max_by_key(|rule| (rule.pattern.len(), rule.allows, Reverse(rule.line))))
}

fn naive_match(pattern: &[u8], path: &[u8]) -> bool {
    match pattern {
        [] => true,
        [b'$'] => path.is_empty(),
        [b'*', rest @ ..] => (0..=path.len()).any(|skip| naive_match(rest, &path[skip..])),
        [first, rest @ ..] => path.first() == Some(first) && naive_match(rest, &path[1..]),
    }
}

/// Few letters, so that rules often overlap and tie.
fn random_file(rng: &mut Rng) -> (String, Vec<Group>) {
    let (mut lines, mut groups) = (Vec::new(), Vec::new());
    for _ in 0..rng.usize(1..5) {
        let names = ["*", "*", "ant", "bee", "cat"];
        let agents = [vec![pick(rng, &names)], several(rng, &names, 2)].concat();
        lines.extend(agents.iter().map(|agent| format!("User-agent: {}", agent.to_uppercase())));
        let mut rules = Vec::new();
        for _ in 0..rng.usize(1..15) {
            let rest = several(rng, &["a", "a", "b", "b", "/", "*", "?", "$"], 5).concat();
            let pattern = format!("{}{rest}", pick(rng, &["/", "/", "/", "*"]));
            let allows = rng.bool();
            let key = if allows { "Allow" } else { "Disallow" };
            lines.push(format!("{key}: {}", respell(rng, &pattern)));
            rules.push(Rule { line: lines.len() as u32, allows, pattern });
        }
        groups.push(Group { agents, rules });
    }
    (lines.join("\n"), groups)
}

fn respell(rng: &mut Rng, text: &str) -> String {
    let spell = |c: char| match c.is_ascii_alphabetic() && rng.u8(..4) == 0 {
        true => format!("%{:x}", u32::from(c)),
        false => c.to_string(),
    };
    text.chars().map(spell).collect()
}

fn pick<T: Copy>(rng: &mut Rng, items: &[T]) -> T {
    items[rng.usize(..items.len())]
}

fn several<T: Copy>(rng: &mut Rng, items: &[T], most: usize) -> Vec<T> {
    (0..rng.usize(..=most)).map(|_| pick(rng, items)).collect()
}
