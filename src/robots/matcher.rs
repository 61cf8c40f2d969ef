//! A parsed file, and how it is matched against a URL.

use std::cmp::Reverse;
use std::time::Duration;

use memchr::memmem;

use super::index::{self, AgentName, PatternEntry, Span};
use super::path::{RequestPath, ResolvedPath};
use super::verdict::{Rule, Verdict};
use super::wildcard::{WildcardSearch, WorkCounter};

/// A parsed robots.txt, which serves every agent.
#[derive(Clone, Debug, Default)]
pub struct Robots {
    /// Every string of the file, end to end, so that a cached file costs few allocations.
    pub(super) text: Box<str>,
    /// Sorted for [`Robots::named`].
    pub(super) names: Box<[AgentName]>,
    /// Group after group, each sorted for [`index::candidates`].
    pub(super) entries: Box<[PatternEntry]>,
    /// The usage lines, in groups of their own, sorted likewise.
    pub(super) usage: Box<[PatternEntry]>,
    /// The usage lines above the first group, which address every agent.
    pub(super) common_usage: Span,
    /// One URL a line.
    pub(super) sitemaps: Span,
    /// The same.
    pub(super) licenses: Span,
}

/// Which rules a form of the path is judged by.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Rules {
    All,
    /// For `%2F` read as a slash. `Disallow: /*/*/` is about depth, and not about `/wiki/AC%2FDC`.
    NoWildcardDisallow,
}

impl Robots {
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
                text: entry.text(&self.text),
                line: entry.line,
                allows: entry.allows(&self.text),
            }),
            matched_agent,
            crawl_delay: slowest.filter(|&nanos| nanos > 0).map(Duration::from_nanos),
        }
    }

    /// The values of the Sitemap lines, in file order.
    pub fn sitemaps(&self) -> impl Iterator<Item = &str> {
        self.text[self.sitemaps.range()].lines()
    }

    /// The values of the License lines, which name RSL licences, in file order.
    pub(crate) fn licenses(&self) -> impl Iterator<Item = &str> {
        self.text[self.licenses.range()].lines()
    }

    pub(crate) fn heap_size(&self) -> usize {
        let entries = size_of_val(&*self.entries) + size_of_val(&*self.usage);
        self.text.len() + size_of_val(&*self.names) + entries
    }

    pub(super) fn matched_agent<'a>(&self, agents: &'a [impl AsRef<str>]) -> Option<&'a str> {
        let mut tokens = agents.iter().map(AsRef::as_ref);
        tokens.find(|&token| token != "*" && self.named(token).next().is_some())
    }

    /// The user-agent lines whose groups apply to these agents.
    pub(super) fn applicable_names<'a>(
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
        let first = self.names.partition_point(|name| name.compare(&self.text, token).is_lt());
        self.names[first..].iter().take_while(|name| name.compare(&self.text, token).is_eq())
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
        let refuses = |entry: &&PatternEntry| !entry.allows(&self.text);
        // An Allow that spells a sign shows that the sign means something to the site.
        let spells = |allow: Option<&PatternEntry>, sign: &[u8]| {
            allow.is_some_and(|rule| memmem::find(rule.pattern(&self.text), sign).is_some())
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
        let text = &*self.text;
        let rank =
            |rule: &PatternEntry| (rule.pattern(text).len(), rule.allows(text), Reverse(rule.line));
        let mut search = WildcardSearch::new(form, work);
        let mut best = None;
        for name in obeyed {
            for rule in index::candidates(&self.entries[name.rules.range()], text, form) {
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
