//! [`Robots`]: finds the groups that apply to a request's agents, and in them the lines that cover
//! its path.

use std::cmp::Reverse;
use std::time::Duration;
use std::{fmt, iter};

use memchr::memmem;

use super::index::{self, AgentName, Index, PatternEntry};
use super::lines::UsageField;
use super::parse;
use super::path::{RequestPath, ResolvedPath};
use super::wildcard::{WildcardSearch, WorkCounter};

/// The most usage lines that are read for one form of a path.
const MAX_LINES_PER_PATH: usize = 64;

/// A parsed robots.txt, which serves every agent.
#[derive(Clone, Debug, Default)]
pub struct Robots {
    index: Index,
}

/// What a robots.txt says about one URL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Verdict<'a> {
    rule: Option<Rule<'a>>,
    matched_agent: Option<&'a str>,
    crawl_delay: Option<Duration>,
}

/// An Allow or Disallow line. It displays as `Disallow: /private`: the path as the site wrote it,
/// except that control characters and bytes that are not UTF-8 are percent-encoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rule<'a> {
    text: &'a str,
    line: u32,
    allows: bool,
}

/// A Content-Signal or Content-Usage line that covers a path. `policy::usage` gives its meaning.
#[derive(Clone, Copy, Debug)]
pub struct UsageLine<'a> {
    pub field: UsageField,
    pub line: u32,
    /// The whole line: `Content-Usage: /docs/ train-ai=n`.
    pub text: &'a str,
    /// What follows the path: `train-ai=n`.
    pub preferences: &'a str,
    /// The length of the pattern that matched, or `None` if the search gave up and the line may
    /// apply.
    pub length: Option<usize>,
}

/// Which rules a form of the path is judged by.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Rules {
    All,
    /// Disallow rules with a wildcard are left out when `%2F` is read as a slash, because
    /// `Disallow: /*/*/` is about depth, and not about `/wiki/AC%2FDC`.
    NoWildcardDisallow,
}

impl Robots {
    /// Reads a file in UTF-8, in UTF-16 with a byte-order mark, or in any encoding that extends
    /// ASCII. Lines that make no sense are skipped, so a file of nonsense allows everything.
    ///
    /// [`MAX_SIZE`](super::MAX_SIZE) is the caller's to apply. This reads up to 256 MiB.
    pub fn parse(file: &[u8]) -> Self {
        Self { index: parse::robots_txt(file) }
    }

    /// Reads an ai.txt. The syntax is looser than for robots.txt, since sites often get it wrong.
    pub(crate) fn parse_ai_txt(file: &[u8]) -> Self {
        Self { index: parse::ai_txt(file) }
    }

    /// Judges a URL's path and query, such as `/search?q=otter`. Given a whole URL, it ignores the
    /// scheme, host and fragment.
    ///
    /// `agents` are product tokens (`OtterBot`, without a version), most specific first. The rules
    /// obeyed are those of all the groups that name any of them, or else those of the `*` groups.
    ///
    /// The path is judged as it stands and as servers resolve it, and is allowed only if every form
    /// is. Nothing is allocated unless it needs normalizing or resolving.
    ///
    /// The work spent on wildcards is bounded. If a file and a URL are built to exhaust it, the
    /// Disallow rules left undecided count as matching.
    pub fn check<'a>(&'a self, agents: &'a [impl AsRef<str>], path_and_query: &str) -> Verdict<'a> {
        let matched_agent = self.matched_agent(agents);
        let obeyed = self.applicable_names(agents, matched_agent);
        let slowest = obeyed.clone().map(|name| name.delay_nanos).max();
        let deciding = self.deciding_rule(obeyed, &RequestPath::new(path_and_query));
        Verdict {
            rule: deciding.map(|entry| Rule {
                text: entry.text(&self.index.text),
                line: entry.line,
                allows: entry.allows(&self.index.text),
            }),
            matched_agent,
            crawl_delay: slowest.filter(|&nanos| nanos > 0).map(Duration::from_nanos),
        }
    }

    /// For each form of the path, calls `each_form` with the usage lines that cover it, in file
    /// order. The lines come from the obeyed groups and from above the first group.
    pub(crate) fn usage_lines<'a>(
        &'a self,
        agents: &'a [impl AsRef<str>],
        path_and_query: &str,
        mut each_form: impl FnMut(&[UsageLine<'a>]),
    ) {
        let obeyed = self.applicable_names(agents, self.matched_agent(agents));
        let groups = iter::once(self.index.common_usage).chain(obeyed.map(|name| name.usage));
        let groups = groups.map(|lines| &self.index.usage[lines.range()]);
        if groups.clone().all(<[_]>::is_empty) {
            return;
        }
        let text = &*self.index.text;
        let mut work = WorkCounter::default();
        for form in RequestPath::new(path_and_query).forms() {
            let mut search = WildcardSearch::new(&form, &mut work);
            let mut lines = Vec::new();
            for entry in groups.clone().flat_map(|g| index::candidates(g, text, &form)) {
                let length = match entry.matches(text, &mut search) {
                    Some(false) => continue,
                    Some(true) => Some(entry.pattern(text).len()),
                    None => None,
                };
                lines.push(UsageLine::new(entry.line, entry.text(text), length));
                if lines.len() == MAX_LINES_PER_PATH {
                    break;
                }
            }
            lines.sort_unstable_by_key(|line| line.line);
            if !lines.is_empty() {
                each_form(&lines);
            }
        }
    }

    /// The values of the Sitemap lines, in file order.
    pub fn sitemaps(&self) -> impl Iterator<Item = &str> {
        self.index.text[self.index.sitemaps.range()].lines()
    }

    /// The values of the License lines, which name RSL licences, in file order.
    pub(crate) fn licenses(&self) -> impl Iterator<Item = &str> {
        self.index.text[self.index.licenses.range()].lines()
    }

    pub(crate) fn heap_size(&self) -> usize {
        let Index { text, names, rules, usage, .. } = &self.index;
        text.len() + size_of_val(&**names) + size_of_val(&**rules) + size_of_val(&**usage)
    }

    fn matched_agent<'a>(&self, agents: &'a [impl AsRef<str>]) -> Option<&'a str> {
        let mut tokens = agents.iter().map(AsRef::as_ref);
        tokens.find(|&token| token != "*" && self.named(token).next().is_some())
    }

    /// The user-agent lines whose groups apply to these agents.
    fn applicable_names<'a>(
        &'a self,
        agents: &'a [impl AsRef<str>],
        matched_agent: Option<&str>,
    ) -> impl Iterator<Item = &'a AgentName> + Clone {
        let (agents, fallback) = match matched_agent {
            Some(_) => (agents, None),
            None => (&[][..], Some("*")),
        };
        let tokens = agents.iter().map(AsRef::as_ref).filter(|&token| token != "*");
        tokens.chain(fallback).flat_map(|token| self.named(token))
    }

    pub(super) fn named<'a>(
        &'a self,
        token: &'a str,
    ) -> impl Iterator<Item = &'a AgentName> + Clone {
        let Index { text, names, .. } = &self.index;
        let first = names.partition_point(|name| name.compare(text, token).is_lt());
        names[first..].iter().take_while(|name| name.compare(text, token).is_eq())
    }

    /// The rule that refuses some form of the path, or else the one that allows it as it stands.
    fn deciding_rule<'a>(
        &'a self,
        obeyed: impl Iterator<Item = &'a AgentName> + Clone,
        path: &RequestPath,
    ) -> Option<&'a PatternEntry> {
        let mut work = WorkCounter::default();
        let mut best_for =
            |form: &[u8], rules| self.longest_match(obeyed.clone(), form, rules, &mut work);
        let refuses = |entry: &&PatternEntry| !entry.allows(&self.index.text);
        // If the winning Allow itself spells `;`, `%2F` or `//`, the site treats that sequence as
        // part of the path, so the form that resolves it away is skipped.
        let spells = |allow: Option<&PatternEntry>, sign: &[u8]| {
            allow.is_some_and(|rule| memmem::find(rule.pattern(&self.index.text), sign).is_some())
        };

        let as_sent = best_for(path.normalized(), Rules::All);
        if as_sent.as_ref().is_some_and(refuses) {
            return as_sent;
        }
        for ResolvedPath { slashes_kept, slashes_merged, assumes } in path.resolved() {
            if (assumes.parameters && spells(as_sent, b";"))
                || (assumes.encoded_slashes && spells(as_sent, b"%2F"))
            {
                continue;
            }
            let rules =
                if assumes.encoded_slashes { Rules::NoWildcardDisallow } else { Rules::All };
            match best_for(&slashes_kept, rules) {
                Some(entry) if refuses(&entry) => return Some(entry),
                allow if spells(allow, b"//") => continue,
                _ => {}
            }
            let refusal = slashes_merged.iter().filter_map(|it| best_for(it, rules)).find(refuses);
            if refusal.is_some() {
                return refusal;
            }
        }
        as_sent
    }

    /// The longest match, with Allow winning a tie (RFC 9309, section 2.2.2).
    fn longest_match<'a>(
        &'a self,
        obeyed: impl Iterator<Item = &'a AgentName>,
        form: &[u8],
        rules: Rules,
        work: &mut WorkCounter,
    ) -> Option<&'a PatternEntry> {
        if form == b"/robots.txt" {
            return None;
        }
        let text = &*self.index.text;
        let rank =
            |rule: &PatternEntry| (rule.pattern(text).len(), rule.allows(text), Reverse(rule.line));
        let mut search = WildcardSearch::new(form, work);
        let mut best = None;
        for name in obeyed {
            for rule in index::candidates(&self.index.rules[name.rules.range()], text, form) {
                if (rules == Rules::All || rule.allows(text) || !rule.has_wildcard(text))
                    && best.is_none_or(|best| rank(rule) > rank(best))
                    && rule.matches(text, &mut search).unwrap_or(!rule.allows(text))
                {
                    best = Some(rule);
                }
            }
        }
        best
    }
}

impl<'a> Verdict<'a> {
    /// Whether the URL may be fetched.
    pub fn is_allowed(&self) -> bool {
        self.rule.is_none_or(|rule| rule.allows)
    }

    /// The rule that decided. There is none when no rule matches, or for `/robots.txt` itself.
    pub fn rule(&self) -> Option<Rule<'a>> {
        self.rule
    }

    /// The first of the caller's agents that any group names, as the caller spelled it. `None`
    /// means that the `*` groups, if there are any, were obeyed.
    pub fn matched_agent(&self) -> Option<&'a str> {
        self.matched_agent
    }

    /// The longest pause between requests that a Crawl-delay or Request-rate asks of these agents,
    /// if it is more than zero. The site chooses it, and it can be as long as 584 years.
    pub fn crawl_delay(&self) -> Option<Duration> {
        self.crawl_delay
    }
}

impl<'a> Rule<'a> {
    /// The rule's line in the file, counted from 1.
    pub fn line(&self) -> u32 {
        self.line
    }

    pub(crate) fn text(&self) -> &'a str {
        self.text
    }
}

impl fmt::Display for Rule<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.text())
    }
}

impl<'a> UsageLine<'a> {
    fn new(line: u32, text: &'a str, length: Option<usize>) -> Self {
        let field = match text.starts_with(UsageField::ContentSignal.name()) {
            true => UsageField::ContentSignal,
            false => UsageField::ContentUsage,
        };
        let value = &text[field.name().len() + ": ".len()..];
        let preferences = value[parse::usage_path(value.as_bytes()).len()..].trim_start();
        Self { field, line, text, preferences, length }
    }
}
