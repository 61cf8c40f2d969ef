//! A quick search for the few words without which a page can hold no signal or notice. Most pages
//! have none of them, and are never tokenized.

use std::io::Read;
use std::sync::LazyLock;

use memchr::memmem::Finder;

use super::vocabulary::NO_MINING;

const CHUNK_SIZE: u64 = 32 * 1024;
/// Each chunk begins with this much of the one before, which is longer than any of the words.
const OVERLAP: usize = 16;

/// These are rare, and are searched for in the whole text.
static ANYWHERE: LazyLock<Vec<Finder>> =
    LazyLock::new(|| finders(&[&NO_MINING[..], &["tdm-reservation", "rsl+xml"]].concat()));
/// These are common in links and styles, and count only inside a `<meta>` tag. A character
/// reference could spell any word.
static IN_META: LazyLock<Vec<Finder>> =
    LazyLock::new(|| finders(&["noindex", "nofollow", "noarchive", "none", "tdm", "&#"]));
static META: LazyLock<Finder> = LazyLock::new(|| Finder::new("<meta"));

/// Reads `text` to its end. Gives the offset of the last word that could matter.
pub fn last_mention(mut text: impl Read) -> Option<u64> {
    let mut chunk = Vec::with_capacity(CHUNK_SIZE as usize + OVERLAP);
    let (mut offset, mut last) = (0, None);
    loop {
        let read = text.by_ref().take(CHUNK_SIZE).read_to_end(&mut chunk);
        chunk.make_ascii_lowercase();
        last = last.max(last_in(&chunk).map(|at| offset + at as u64));
        if !read.is_ok_and(|length| length as u64 == CHUNK_SIZE) {
            return last;
        }
        offset += chunk.drain(..chunk.len() - OVERLAP).len() as u64;
    }
}

fn last_in(chunk: &[u8]) -> Option<usize> {
    let mut last = ANYWHERE.iter().filter_map(|word| word.find_iter(chunk).last()).max();
    let mut from = 0;
    while let Some(start) = META.find(&chunk[from..]).map(|at| from + at) {
        // A tag that goes on in the next chunk may say anything there.
        let Some(length) = tag_length(&chunk[start..]) else { return Some(chunk.len()) };
        from = start + length;
        if IN_META.iter().any(|word| word.find(&chunk[start..from]).is_some()) {
            last = last.max(Some(from));
        }
    }
    last
}

/// The distance to the first `>` outside quotes.
fn tag_length(text: &[u8]) -> Option<usize> {
    let mut at = 0;
    loop {
        at += memchr::memchr3(b'>', b'"', b'\'', &text[at..])?;
        match text[at] {
            b'>' => return Some(at),
            quote => at += memchr::memchr(quote, &text[at + 1..])? + 2,
        }
    }
}

fn finders(words: &[&'static str]) -> Vec<Finder<'static>> {
    words.iter().map(|&word| Finder::new(word)).collect()
}
