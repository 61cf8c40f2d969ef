//! The result of a check.

use std::fmt;
use std::time::Duration;

/// What a robots.txt says about one URL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Verdict<'a> {
    pub(super) rule: Option<Rule<'a>>,
    pub(super) matched_agent: Option<&'a str>,
    pub(super) crawl_delay: Option<Duration>,
}

/// An Allow or Disallow line. It displays as `Disallow: /private`: the path as the site wrote it,
/// except that control characters and bytes that are not UTF-8 are percent-encoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rule<'a> {
    pub(super) text: &'a str,
    pub(super) line: u32,
    pub(super) allows: bool,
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
