//! `hosts_file`: a list of domains, as a text editor, a spreadsheet or an ad blocker saved it.
//!
//! `rows` finds the cells that name sites, and `entry` says which hosts each of them covers. What
//! could be read in two ways is an error with its line.

mod entry;
mod rows;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

pub use self::entry::Effect;
use self::rows::Rows;
use super::error::Error;
use super::{files, value};
use crate::digest::Sha256;
use crate::policy::pattern::HostPattern;
use crate::text::clipped;

/// Enough for a million URLs.
const MAX_MIB: u64 = 256;
/// The characters that a message shows of a line.
const MAX_SHOWN: usize = 80;

/// Where the patterns of a list came from.
pub struct HostList {
    pub path: PathBuf,
    pub sha256: Sha256,
    /// The line of each pattern.
    pub lines: Vec<usize>,
    /// Tells of a line that was taken for a header on little evidence, or of a file without domains.
    pub warning: Option<Error>,
}

/// What is wrong with a line. Each message follows the line's text.
#[derive(Debug, PartialEq, thiserror::Error)]
enum Problem {
    #[error(
        "names no domain; write one to a line, as in shop.example, https://shop.example/ or \
         0.0.0.0 shop.example, and start a comment with #"
    )]
    NoDomain,
    #[error(
        "would cover every site under {0}; if that is meant, add \"*.{0}\" to `hosts`, and for \
         that one host write http://{0}/"
    )]
    PublicSuffix(String),
    #[error("is a word and not a domain; remove it, or for a host of that name write http://{0}/")]
    SingleWord(String),
    #[error(
        "has several domains; write one to a line, or add a header row that calls one column Domain"
    )]
    SeveralDomains,
    #[error("could be a comment or a row; put its first cell in double quotes, or delete the line")]
    CommentOrRow,
    #[error("is an ad blocker's exception; remove it, and list the host in an earlier [[site]]")]
    ExceptionRule,
    #[error("has a quote that is never closed; close it, or remove it")]
    OpenQuote,
    #[error(
        "is an ad blocker's rule for less than a whole domain; write ||shop.example^ or remove it"
    )]
    PartialRule,
    #[error("names only part of {0}, but all of that would be exempt; if that is meant, write {0}")]
    Widened(String),
}

impl HostList {
    /// Adds the file's domains to `patterns`. `unreadable` says where the file was named.
    pub fn read(
        path: &Path,
        effect: Effect,
        patterns: &mut Vec<HostPattern>,
        unreadable: impl FnOnce(String) -> Error,
    ) -> Result<Self, Error> {
        let bytes = files::read_up_to(path, MAX_MIB).map_err(unreadable)?;
        let text = files::decode(&bytes);
        let about = |number: usize, message: &dyn std::fmt::Display| {
            let line = text.lines().nth(number - 1).unwrap_or_default().trim();
            let message = format!("{} {message}", value::quote(&clipped(line, MAX_SHOWN)));
            Error::at_line(number, message).in_file(Some(path))
        };
        let mut lines = Vec::new();
        let doubtful_header = parse(&text, effect, |line, pattern| {
            lines.push(line);
            patterns.push(pattern);
        });
        let doubtful_header = doubtful_header.map_err(|(line, problem)| about(line, &problem))?;
        let warning = doubtful_header
            .map(|line| about(line, &"is skipped as a header; start it with # if it is one"));
        let is_empty = || Error::new("this list names no domain").in_file(Some(path));
        let warning = warning.or_else(|| lines.is_empty().then(is_empty));
        Ok(Self { path: path.into(), sha256: Sha256::of(&bytes), lines, warning })
    }
}

/// Gives `add` each pattern with its line, and returns the line of a doubtful header.
fn parse(
    text: &str,
    effect: Effect,
    mut add: impl FnMut(usize, HostPattern),
) -> Result<Option<usize>, (usize, Problem)> {
    Rows::read(text, |line, word| entry::pattern(word, effect).map(|pattern| add(line, pattern)))
}
