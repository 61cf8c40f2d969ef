//! A robots.txt parser and matcher: RFC 9309, with the leniencies of Google's parser.
//!
//! Parse a file once, then check any number of URLs for any agents. A [`Verdict`] says which rule
//! decided and whose group was obeyed.
//!
//! ```
//! use crawlgate::robots::Robots;
//!
//! let robots = Robots::parse(
//!     b"User-agent: *
//!       Disallow: /
//!
//!       User-agent: OtterBot
//!       Disallow: /private
//!       Crawl-delay: 2",
//! );
//!
//! let verdict = robots.check(&["OtterBot"], "/private/notes?page=2");
//! assert!(!verdict.is_allowed());
//! assert_eq!(verdict.matched_agent(), Some("OtterBot"));
//! assert_eq!(verdict.crawl_delay(), Some(std::time::Duration::from_secs(2)));
//!
//! let rule = verdict.rule().unwrap();
//! assert_eq!((rule.line(), rule.to_string().as_str()), (5, "Disallow: /private"));
//!
//! assert!(robots.check(&["OtterBot"], "/news").is_allowed());
//! assert!(!robots.check(&["OtterBot"], "/news/../%70rivate").is_allowed());
//! assert!(!robots.check(&["HeronBot"], "/news").is_allowed());
//! ```

mod agent;
mod delay;
mod index;
mod lines;
mod parse;
mod path;
mod spelling;
#[cfg(test)]
mod tests;
mod usage;
mod wildcard;

use std::cmp::Reverse;
use std::fmt;
use std::time::Duration;

pub(crate) use self::agent::{is_token, product_token};
use self::index::{Entry, Name, Span};
pub(crate) use self::lines::decode;
pub(crate) use self::path::Path;
pub(crate) use self::spelling::spell_pattern;
pub(crate) use self::usage::{UsageField, UsageLine};
pub(crate) use self::wildcard::{Effort, Search};

/// How many bytes of a robots.txt the proxy reads. RFC 9309, section 2.5, asks for at least 500 KiB.
pub const MAX_SIZE: usize = 1 << 20;

/// A parsed robots.txt, which serves every agent.
#[derive(Clone, Debug, Default)]
pub struct Robots {
    /// Every string of the file, end to end, so that a cached file costs three allocations.
    text: Box<str>,
    /// Sorted for [`Robots::named`].
    names: Box<[Name]>,
    /// Group after group, each sorted for [`index::candidates`].
    entries: Box<[Entry]>,
    /// One URL a line.
    sitemaps: Span,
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

impl Robots {
    /// Reads a file in UTF-8, in UTF-16 with a byte-order mark, or in any encoding that extends
    /// ASCII. Lines that make no sense are skipped, so a file of nonsense allows everything.
    ///
    /// [`MAX_SIZE`] is the caller's to apply. This reads up to 256 MiB.
    pub fn parse(file: &[u8]) -> Self {
        parse::parse(file)
    }

    /// Judges a URL's path and query, such as `/search?q=otter`. Given a whole URL, it ignores the
    /// scheme, host and fragment.
    ///
    /// `agents` are product tokens (`OtterBot`, without a version), most specific first. The rules
    /// obeyed are those of all the groups that name any of them, or else those of the `*` groups.
    ///
    /// The path is judged as it stands and as servers resolve it, and is allowed only if every form
    /// is. Nothing is allocated unless it needs respelling or resolving.
    ///
    /// The work spent on wildcards is bounded. If a file and a URL are built to exhaust it, the
    /// Disallow rules left undecided count as matching.
    pub fn check<'a>(&'a self, agents: &'a [impl AsRef<str>], path_and_query: &str) -> Verdict<'a> {
        let matched_agent = self.matched_agent(agents);
        let obeyed = self.obeyed(agents, matched_agent);
        let slowest = obeyed.clone().map(|name| name.delay_nanos).max();
        let winner = self.judge(obeyed, &Path::new(path_and_query));
        Verdict {
            rule: winner.map(|entry| Rule {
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

    pub(crate) fn heap_size(&self) -> usize {
        self.text.len() + size_of_val(&*self.names) + size_of_val(&*self.entries)
    }

    fn matched_agent<'a>(&self, agents: &'a [impl AsRef<str>]) -> Option<&'a str> {
        let mut tokens = agents.iter().map(AsRef::as_ref);
        tokens.find(|&token| token != "*" && self.named(token).next().is_some())
    }

    /// The user-agent lines whose groups bind these agents.
    fn obeyed<'a>(
        &'a self,
        agents: &'a [impl AsRef<str>],
        matched_agent: Option<&str>,
    ) -> impl Iterator<Item = &'a Name> + Clone {
        let (agents, fallback) = match matched_agent {
            Some(_) => (agents, None),
            None => (&[][..], Some("*")),
        };
        let tokens = agents.iter().map(AsRef::as_ref).filter(|&token| token != "*");
        tokens.chain(fallback).flat_map(|token| self.named(token))
    }

    fn named<'a>(&'a self, token: &'a str) -> impl Iterator<Item = &'a Name> + Clone {
        let first = self.names.partition_point(|name| name.compare(&self.text, token).is_lt());
        self.names[first..].iter().take_while(|name| name.compare(&self.text, token).is_eq())
    }

    /// The rule that refuses some form of the path, or else the one that allows it as it stands.
    fn judge<'a>(
        &'a self,
        obeyed: impl Iterator<Item = &'a Name> + Clone,
        path: &Path,
    ) -> Option<&'a Entry> {
        let mut effort = Effort::default();
        let mut winner = |form: &[u8]| self.winner(obeyed.clone(), form, &mut effort);
        let refuses = |entry: &&Entry| !entry.allows(&self.text);

        let as_sent = winner(path.spelled());
        if as_sent.as_ref().is_some_and(refuses) {
            return as_sent;
        }
        for resolved in path.resolved() {
            match winner(&resolved.slashes_kept) {
                Some(entry) if refuses(&entry) => return Some(entry),
                // The site has shown that repeated slashes mean something to it.
                Some(entry) if entry.pattern(&self.text).windows(2).any(|s| s == b"//") => continue,
                _ => {}
            }
            let refusal = resolved.slashes_merged.iter().filter_map(|f| winner(f)).find(refuses);
            if refusal.is_some() {
                return refusal;
            }
        }
        as_sent
    }

    /// The longest match, with Allow winning a tie (RFC 9309, section 2.2.2).
    fn winner<'a>(
        &'a self,
        obeyed: impl Iterator<Item = &'a Name>,
        form: &[u8],
        effort: &mut Effort,
    ) -> Option<&'a Entry> {
        if form == b"/robots.txt" {
            return None;
        }
        let text = &*self.text;
        let rank = |rule: &Entry| (rule.pattern(text).len(), rule.allows(text), Reverse(rule.line));
        let mut search = Search::new(form, effort);
        let mut best = None;
        for name in obeyed {
            for rule in index::candidates(&self.entries[name.rules.range()], text, form) {
                if best.is_none_or(|best| rank(rule) > rank(best))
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

/// The first [`MAX_SIZE`] bytes of a file, less a line that is cut there.
pub(crate) fn cut(file: &[u8]) -> &[u8] {
    lines::cut(file, MAX_SIZE)
}
