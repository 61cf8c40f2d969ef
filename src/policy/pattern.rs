//! Host patterns: a host, or a glob in which `*` stands for any text, dots included.

use std::borrow::Cow;
use std::fmt;
use std::iter::successors;
use std::num::NonZeroU16;
use std::str::FromStr;
use std::sync::Arc;

use crate::target::{Host, Origin, is_within};

/// A pattern is spelled as [`Host`] spells names, so case, a trailing dot and Punycode make no
/// difference.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum HostPattern {
    Exact(Host),
    /// `*.example`, kept as `.example`. A lone `*` has the empty suffix.
    Suffix(Arc<str>),
    /// A name and all below it, as a `hosts_file` lists them.
    Domain(Arc<str>),
    /// Any other pattern, as the pieces of text before, between and after its stars.
    Glob(Box<[String]>),
}

/// A host pattern with an optional port, as in `*.example:8443`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OriginPattern {
    pub host: HostPattern,
    pub port: Option<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PatternError {
    #[error(
        "write a host such as \"shop.example\" or \"*.example\", with no scheme, port or path; \
         it covers all of them"
    )]
    Malformed,
    #[error("a star cannot stand for part of an international label; put a dot between them")]
    SplitLabel,
}

impl HostPattern {
    /// The host, and for a name its subdomains.
    pub fn domain(host: Host) -> Self {
        match host {
            Host::Name(name) => Self::Domain(name),
            address => Self::Exact(address),
        }
    }

    pub fn matches(&self, host: &Host) -> bool {
        match self {
            Self::Exact(exact) => exact == host,
            Self::Suffix(suffix) => host_text(host).ends_with(&**suffix),
            Self::Domain(name) => is_within(&host_text(host), name),
            Self::Glob(pieces) => match_glob(pieces, &host_text(host)).is_some(),
        }
    }

    /// A host that stands for this pattern: another pattern that matches it matches all of this
    /// one's hosts. For a domain, only its own name is tested. A glob has no such host.
    pub fn stand_in(&self) -> Option<Host> {
        match self {
            Self::Exact(host) => Some(host.clone()),
            Self::Domain(name) => Some(Host::Name(name.clone())),
            // The name keeps its star, which only another star matches.
            Self::Suffix(_) => Some(Host::Name(self.to_string().into())),
            Self::Glob(_) => None,
        }
    }

    /// Whether the pattern names the start of a host and leaves the domain open, as `shop.*` does.
    /// A range of addresses such as `10.2.*` does not count.
    pub fn is_open_ended(&self) -> bool {
        matches!(self, Self::Glob(pieces) if pieces.last().is_some_and(String::is_empty)
            && pieces.iter().any(|piece| piece.contains(char::is_alphabetic)))
    }

    /// A rank that is greater for a pattern that spells out more of the host.
    pub fn specificity(&self) -> usize {
        match self {
            Self::Exact(_) => usize::MAX,
            Self::Suffix(suffix) => suffix.len(),
            Self::Domain(name) => name.len(),
            Self::Glob(pieces) => pieces.iter().map(String::len).sum(),
        }
    }
}

impl FromStr for HostPattern {
    type Err = PatternError;

    fn from_str(text: &str) -> Result<Self, PatternError> {
        if !text.contains('*') {
            return text.parse().map(Self::Exact).map_err(|_| PatternError::Malformed);
        }
        let labels = text.strip_suffix('.').unwrap_or(text).split('.').map(canonical_label);
        let glob = labels.collect::<Result<Vec<_>, _>>()?.join(".");
        Ok(match *Vec::from_iter(glob.split('*')) {
            ["", suffix] if suffix.is_empty() || suffix.starts_with('.') => {
                Self::Suffix(suffix.into())
            }
            _ => Self::Glob(glob.split('*').map(String::from).collect()),
        })
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exact(host) => host.fmt(f),
            Self::Suffix(suffix) => write!(f, "*{suffix}"),
            Self::Domain(name) => f.write_str(name),
            Self::Glob(pieces) => f.write_str(&pieces.join("*")),
        }
    }
}

impl OriginPattern {
    pub fn parse(text: &str) -> Option<Self> {
        if let Ok(host) = text.parse() {
            return Some(Self { host, port: None });
        }
        let (host, port) = text.rsplit_once(':')?;
        Some(Self { host: host.parse().ok()?, port: Some(port.parse::<NonZeroU16>().ok()?.get()) })
    }

    pub fn matches(&self, origin: &Origin) -> bool {
        self.port.is_none_or(|port| port == origin.port) && self.host.matches(&origin.host)
    }
}

/// Returns the text that is left for the last star, or `None` if the glob does not match.
fn match_glob<'a>(pieces: &[String], text: &'a str) -> Option<&'a str> {
    let [prefix, middle @ .., suffix] = pieces else { return None };
    let rest = text.strip_suffix(suffix)?.strip_prefix(prefix)?;
    middle.iter().try_fold(rest, |rest, piece| Some(rest.split_once(piece)?.1))
}

/// The text that a pattern with a star is compared with.
pub(super) fn host_text(host: &Host) -> Cow<'_, str> {
    match host {
        Host::Name(name) => Cow::Borrowed(name),
        Host::Ip(ip) => Cow::Owned(ip.to_string()),
    }
}

/// For `a.b.test`, yields `a.b.test`, `b.test` and `test`.
pub(super) fn name_and_parents(name: &str) -> impl Iterator<Item = &str> {
    successors(Some(name), |name| Some(name.split_once('.')?.1))
}

fn canonical_label(label: &str) -> Result<String, PatternError> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '*');
    match (label.is_ascii(), label.contains('*')) {
        (true, _) if !label.is_empty() && label.chars().all(is_plain) => {
            Ok(label.to_ascii_lowercase())
        }
        (true, _) => Err(PatternError::Malformed),
        // Punycode encodes a label as a whole.
        (false, true) => Err(PatternError::SplitLabel),
        (false, false) => match label.parse() {
            Ok(Host::Name(name)) => Ok(name.to_string()),
            _ => Err(PatternError::Malformed),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_every_spelling_of_their_hosts_and_no_other_host() {
        for (pattern, matched, unmatched) in [
            ("Shop.Example.", "shop.example SHOP.example.", "www.shop.example shop.example.org"),
            (
                "*.Shop.Example.",
                "a.shop.example a.b.shop.example.",
                "shop.example a.myshop.example",
            ),
            ("*shop.example", "shop.example workshop.example", "shop.example.org"),
            ("BÜCHER.test", "bücher.test xn--bcher-kva.test", "bucher.test"),
            ("*.BÜCHER.test", "www.bücher.test a.XN--BCHER-KVA.test", "www.bucher.test"),
            ("*.xn--bcher-kva.test", "www.Bücher.test", "bücher.test"),
            ("img*.*.cdn.*", "img.a.cdn.test img2.a.b.cdn.co.uk", "img.cdn.test a.img.b.cdn.test"),
            ("ab*ba", "abba ab.ba", "aba"),
            ("192.0.2.7", "192.0.2.7 0xc0.0.2.7 [::ffff:192.0.2.7]", "192.0.2.70"),
            ("192.0.2.*", "192.0.2.7 0xc0000207", "192.0.20.7"),
            ("[2001:DB8::1]", "[2001:db8:0::1]", "[2001:db8::2]"),
            ("*.2.7", "192.0.2.7", "192.0.12.7"),
            ("*", "localhost a.b.test 192.0.2.7 [::1]", ""),
        ] {
            let parsed: HostPattern = pattern.parse().unwrap();
            for (hosts, expected) in [(matched, true), (unmatched, false)] {
                for host in hosts.split_whitespace() {
                    let matches = parsed.matches(&host.parse().unwrap());
                    assert_eq!(matches, expected, "{pattern} against {host}");
                }
            }
        }
    }

    #[test]
    fn a_stand_in_is_matched_only_by_patterns_that_are_as_wide() {
        let patterns = ["a.b.test", "*.b.test", "*b.test", "*.test", "*"];
        let patterns = patterns.map(|text| text.parse::<HostPattern>().unwrap());
        for (at, pattern) in patterns.iter().enumerate() {
            let first =
                pattern.stand_in().map(|host| patterns.iter().position(|it| it.matches(&host)));
            assert_eq!(first, (at != 2).then_some(Some(at)), "{pattern}");
        }
    }

    #[test]
    fn a_pattern_that_could_never_match_is_refused() {
        let urls = ["http://a.test", "a.test/x", "a.test:80", "*.test:80"];
        for pattern in ["", ".a.test", "*..test", "* .a"].into_iter().chain(urls) {
            assert_eq!(pattern.parse::<HostPattern>(), Err(PatternError::Malformed), "{pattern}");
        }
        assert_eq!("bü*.test".parse::<HostPattern>(), Err(PatternError::SplitLabel));
    }
}
