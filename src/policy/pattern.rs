//! Host patterns: a host, or a glob in which `*` stands for any text, dots included.

use std::str::FromStr;

use crate::target::Host;

/// Spelled as [`Host`] spells names, so that case, a trailing dot and Punycode make no difference.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HostPattern {
    Exact(Host),
    /// The text before the first star, between stars, and after the last.
    Glob {
        prefix: String,
        middle: Vec<String>,
        suffix: String,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PatternError {
    #[error("write a host such as \"shop.example\" or \"*.example\", with no scheme, port or path")]
    Malformed,
    #[error("a star cannot stand for part of an international label; put a dot between them")]
    SplitLabel,
}

impl HostPattern {
    pub fn matches(&self, host: &Host) -> bool {
        match (self, host) {
            (Self::Exact(exact), _) => exact == host,
            (Self::Glob { prefix, middle, suffix }, Host::Name(name)) => {
                glob_matches(prefix, middle, suffix, name)
            }
            (Self::Glob { prefix, middle, suffix }, Host::Ip(ip)) => {
                glob_matches(prefix, middle, suffix, &ip.to_string())
            }
        }
    }

    /// Greater for a pattern that spells out more of the host.
    pub fn specificity(&self) -> usize {
        match self {
            Self::Exact(_) => usize::MAX,
            Self::Glob { prefix, middle, suffix } => {
                middle.iter().chain([prefix, suffix]).map(String::len).sum()
            }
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
        let mut pieces = glob.split('*').map(String::from);
        let prefix = pieces.next().unwrap_or_default();
        let suffix = pieces.next_back().unwrap_or_default();
        Ok(Self::Glob { prefix, middle: pieces.collect(), suffix })
    }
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

fn glob_matches(prefix: &str, middle: &[String], suffix: &str, text: &str) -> bool {
    text.strip_prefix(prefix)
        .and_then(|rest| rest.strip_suffix(suffix))
        .and_then(|rest| {
            middle.iter().try_fold(rest, |rest, piece| Some(rest.split_once(piece)?.1))
        })
        .is_some()
}
