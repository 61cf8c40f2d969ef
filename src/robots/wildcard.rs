//! Matches normalized patterns against a path, without backtracking and with bounded work.
//!
//! One pattern costs one pass over the path. But a site chooses both its rules and its links, and
//! 100,000 passes over a long URL would hold a thread for seconds. So a check that grows costly
//! first rules patterns out by their fragments, which is exact, and in the end gives up.

use memchr::memmem;

use super::normalize::split_anchor;

/// The work done so far in one check, roughly in bytes read.
#[derive(Default)]
pub struct WorkCounter(usize);

/// One form of a path, to be matched against many patterns.
pub struct WildcardSearch<'a> {
    path: &'a [u8],
    work: &'a mut WorkCounter,
    fragments: Option<BloomFilter>,
}

/// After this much work, patterns are first tried against a Bloom filter of the path.
const FILTER_AFTER: usize = 1 << 20;
const GIVE_UP_AFTER: usize = 8 << 20;
/// What it costs to start a substring search.
const SETUP: usize = 16;

impl<'a> WildcardSearch<'a> {
    pub fn new(path: &'a [u8], work: &'a mut WorkCounter) -> Self {
        Self { path, work, fragments: None }
    }

    /// Whether `pattern` matches, or `None` if the check has no work left to find out.
    pub fn matches(&mut self, pattern: &[u8]) -> Option<bool> {
        let head = memchr::memchr2(b'*', b'$', pattern).unwrap_or(pattern.len());
        match self.path.starts_with(&pattern[..head]) {
            true => self.matches_past_head(pattern, head),
            false => Some(false),
        }
    }

    /// Like [`Self::matches`], where the `head` bytes before any wildcard or anchor are known to
    /// match.
    pub fn matches_past_head(&mut self, pattern: &[u8], head: usize) -> Option<bool> {
        let path = &self.path[head..];
        match split_anchor(&pattern[head..]) {
            (b"" | b"*", false) => Some(true),
            (b"", true) => Some(path.is_empty()),
            (pieces, false) => self.finds_in_order(pieces, path),
            (pieces, true) => {
                let last_star = memchr::memrchr(b'*', pieces).unwrap_or(0);
                match path.strip_suffix(&pieces[last_star + 1..]) {
                    Some(path) => self.finds_in_order(&pieces[..last_star], path),
                    None => Some(false),
                }
            }
        }
    }

    /// Takes each piece between stars at its first occurrence, which leaves most room for the rest.
    fn finds_in_order(&mut self, pieces: &[u8], mut path: &[u8]) -> Option<bool> {
        if self.work.0 > GIVE_UP_AFTER {
            return None;
        }
        self.work.0 += pieces.len();
        let mut pieces = pieces.split(|&byte| byte == b'*').filter(|piece| !piece.is_empty());
        if self.work.0 > FILTER_AFTER {
            let fragments = self.fragments.get_or_insert_with(|| BloomFilter::of(self.path));
            if !pieces.clone().all(|piece| fragments.may_contain(piece)) {
                return Some(false);
            }
        }
        Some(pieces.all(|piece| {
            let end = find(path, piece).map(|at| at + piece.len());
            self.work.0 += SETUP + end.unwrap_or(path.len());
            end.inspect(|&end| path = &path[end..]).is_some()
        }))
    }
}

/// Looks for the first byte alone before it sets up a substring search. Most pieces start with a
/// byte, such as `?`, that most paths lack.
fn find(path: &[u8], piece: &[u8]) -> Option<usize> {
    let start = memchr::memchr(*piece.first()?, path)?;
    Some(start + memmem::find(&path[start..], piece)?)
}

/// A Bloom filter of a path's short substrings.
struct BloomFilter(Vec<u64>);

impl BloomFilter {
    const LONGEST: usize = 4;
    const HASH_BITS: u32 = 19;

    fn of(path: &[u8]) -> Self {
        let mut words = vec![0; (1 << Self::HASH_BITS) / 64];
        for fragment in (1..=Self::LONGEST).flat_map(|length| path.windows(length)) {
            let (word, bit) = Self::bit_position(fragment);
            words[word] |= bit;
        }
        Self(words)
    }

    fn may_contain(&self, piece: &[u8]) -> bool {
        let fragments = piece.windows(piece.len().min(Self::LONGEST));
        fragments.map(Self::bit_position).all(|(word, bit)| self.0[word] & bit != 0)
    }

    /// Uses Fibonacci hashing without a random seed, so that a verdict can be replayed.
    fn bit_position(fragment: &[u8]) -> (usize, u64) {
        let packed = fragment.iter().fold(0, |packed, &byte| (packed << 8) | u32::from(byte));
        let hash = packed.wrapping_mul(0x9E37_79B1) >> (u32::BITS - Self::HASH_BITS);
        (hash as usize / 64, 1 << (hash % 64))
    }
}
