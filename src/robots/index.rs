//! The records of a parsed file, and the order that makes them quick to search.

use std::cmp::Ordering;
use std::iter;
use std::ops::Range;

use super::wildcard::WildcardSearch;

/// A parsed file, as plain data.
#[derive(Clone, Debug, Default)]
pub struct Index {
    /// Every string of the file, end to end, so that a cached file costs few allocations.
    pub text: Box<str>,
    /// The names, in the order of [`AgentName::compare`].
    pub names: Box<[AgentName]>,
    /// The Allow and Disallow lines, group after group. Each group is sorted for [`candidates`].
    pub rules: Box<[PatternEntry]>,
    /// The usage lines, which form groups of their own and are sorted in the same way.
    pub usage: Box<[PatternEntry]>,
    /// The usage lines above the first group, which address every agent.
    pub common_usage: Span,
    /// The parts of `text` that list the sitemaps and the licences, with one URL on each line.
    pub sitemaps: Span,
    pub licenses: Span,
}

/// A range of a file's text or entries, at half the size of a `Range<usize>`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    pub start: u32,
    pub end: u32,
}

/// A token that a user-agent line names. The names of a group share its entries, so that memory
/// grows with their sum and not their product.
#[derive(Clone, Copy, Debug, Default)]
pub struct AgentName {
    /// The token's text, in lower case.
    pub token: Span,
    pub rules: Span,
    pub usage: Span,
    pub delay_nanos: u64,
}

/// A line that applies to the paths that match its pattern.
#[derive(Clone, Copy, Debug)]
pub struct PatternEntry {
    pub line: u32,
    /// Where the line, as it is shown to people, starts in the text. A line feed ends it.
    text: u32,
    pattern: Span,
    /// The length of the pattern's head: the plain text before any wildcard or anchor.
    head: u32,
    /// The nearest earlier entry of the group whose head is a prefix of this one's.
    parent: u32,
}

/// The `parent` of an entry that has none. It lies beyond the end of every group.
const NO_PARENT: u32 = u32::MAX;

/// Orders one group's entries by head, and links each to its parent.
pub fn sort_and_link(group: &mut [PatternEntry], text: &str) {
    group.sort_unstable_by_key(|entry| (entry.head(text), entry.line));
    for at in 1..group.len() {
        let head = group[at].head(text);
        let mut parent = narrow(at - 1);
        while let Some(other) = group.get(parent as usize)
            && !head.starts_with(other.head(text))
        {
            parent = other.parent;
        }
        group[at].parent = parent;
    }
}

/// The entries of a sorted group whose head is a prefix of `path`.
///
/// Whatever sorts between a prefix of the path and the path itself starts with that prefix too.
/// Every candidate is therefore the last entry that does not sort after the path, or one of that
/// entry's ancestors.
pub fn candidates<'a>(
    group: &'a [PatternEntry],
    text: &str,
    path: &[u8],
) -> impl Iterator<Item = &'a PatternEntry> + use<'a> {
    let last = group[..group.partition_point(|entry| entry.head(text) <= path)].last();
    let head = last.map_or(&[][..], |entry| entry.head(text));
    let shared = iter::zip(head, path).take_while(|(a, b)| a == b).count();
    iter::successors(last, |entry| group.get(entry.parent as usize))
        .skip_while(move |entry| entry.head as usize > shared)
}

impl Span {
    pub fn new(range: Range<usize>) -> Self {
        Self { start: narrow(range.start), end: narrow(range.end) }
    }

    pub fn range(self) -> Range<usize> {
        self.start as usize..self.end as usize
    }

    pub fn is_empty(self) -> bool {
        self.start == self.end
    }

    pub fn of(self, text: &str) -> &[u8] {
        &text.as_bytes()[self.range()]
    }
}

impl AgentName {
    /// Orders names by length first, which settles most comparisons without reading the text.
    pub fn compare(&self, text: &str, token: &str) -> Ordering {
        let lower_case = token.bytes().map(|byte| byte.to_ascii_lowercase());
        let own = self.token.of(text);
        own.len().cmp(&token.len()).then_with(|| own.iter().copied().cmp(lower_case))
    }
}

impl PatternEntry {
    pub fn new(line: u32, text_at: usize, pattern: Span, text: &str) -> Self {
        let bytes = pattern.of(text);
        let head = narrow(memchr::memchr2(b'*', b'$', bytes).unwrap_or(bytes.len()));
        Self { line, text: narrow(text_at), pattern, head, parent: NO_PARENT }
    }

    pub fn text<'a>(&self, text: &'a str) -> &'a str {
        let rest = &text[self.text as usize..];
        rest.split_once('\n').map_or(rest, |(line, _)| line)
    }

    /// Whether this is an Allow line. No other line is shown with an `A` first.
    pub fn allows(&self, text: &str) -> bool {
        text.as_bytes()[self.text as usize] == b'A'
    }

    pub fn pattern<'a>(&self, text: &'a str) -> &'a [u8] {
        self.pattern.of(text)
    }

    /// Whether the pattern has a wildcard. A star at the very end changes nothing, and does not
    /// count.
    pub fn has_wildcard(&self, text: &str) -> bool {
        self.pattern(text).windows(2).any(|pair| pair[0] == b'*' && pair[1] != b'*')
    }

    /// Finishes the match of one of the [`candidates`]. Returns `None` if the search has given up.
    pub fn matches(&self, text: &str, search: &mut WildcardSearch) -> Option<bool> {
        search.matches_past_head(self.pattern(text), self.head as usize)
    }

    fn head<'a>(&self, text: &'a str) -> &'a [u8] {
        Span { start: self.pattern.start, end: self.pattern.start + self.head }.of(text)
    }
}

fn narrow(offset: usize) -> u32 {
    offset.try_into().expect("the parser's size limit keeps offsets within 32 bits")
}
