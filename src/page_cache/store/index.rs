//! The index, which says where each page's record lies and when the page was last used.
//!
//! It is a hash trie in a sparse file, in which each bucket has eight below it. A URL's hash picks
//! one bucket on each level, and an entry goes into the first of them that has room. A lookup stops
//! at the first bucket that has never been full. Entries never move, and the index grows without
//! being rebuilt.
//!
//! The first level is made large enough for a cache that is full of ordinary pages, so that their
//! lookups take one read. The file's first byte says how large that is.
//!
//! Processes change it without a lock, since a process may be suspended while it holds one. That
//! is safe because an entry is only a hint: the record that it points to has the whole key and a
//! checksum. The worst that a race or damage can do is to lose a page.

use std::fs::File;
use std::io::{self, Write};
use std::iter;
use std::ops::RangeInclusive;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::{SystemTime, UNIX_EPOCH};

use bytes::{Buf, BufMut};

use super::claim::PRESENCE;
use crate::digest::Sha256;
use crate::sys::file::{Wait, expect_random_access, read_at};
use crate::sys::range_lock;

/// The pages of one URL and scope, and those of one URL. The least recently used makes way.
pub const MAX_VARIANTS: usize = 32;
pub const MAX_PAGES_OF_URL: usize = 128;
/// An entry adds a block to the file if it is the first there.
pub const MAX_GROWTH: u64 = 4096;

/// The first level is the one of these that is nearest to the file's first byte, so widening the
/// range needs a new version of the format.
const FIRST_LEVELS: RangeInclusive<Level> = Level(4)..=Level(14);
/// A new index gives its first level up to one part in this many of the cache.
const FIRST_LEVEL_SHARE: u64 = 256;
const DEEPEST_LEVEL: Level = Level(25);
const FAN_OUT: u64 = 8;
const BUCKET_SIZE: usize = 2048;
const SLOT_SIZE: usize = 44;
const SLOTS_PER_BUCKET: usize = BUCKET_SIZE / SLOT_SIZE;
/// Where the fields that change on their own lie in a slot.
const LOCATION_OFFSET: u64 = 24;
const USED_OFFSET: u64 = 36;
/// What a slot without an entry has in place of a URL's tag.
const NEVER_USED: u32 = 0;
const REMOVED: u32 = 1;

pub struct Index {
    file: File,
    first_level: Level,
}

/// A level of the trie, named by how many bits of a hash pick one of its buckets.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Level(u8);

/// The high bits choose a URL's buckets, and the low bits tell it from the others there.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct UrlHash(u64);

/// What the index knows of a page. A tag is 32 bits of a hash, and a time is in nanoseconds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Entry {
    pub url_tag: u32,
    pub scope_tag: u32,
    pub variant_tag: u32,
    /// The file that has the body, unless the record has it.
    pub body_file: Option<u32>,
    /// When the body was stored. This tells a page from one that has replaced it.
    pub stored: u64,
    pub location: Location,
    pub used: u64,
}

/// Where a record lies.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Location {
    pub segment: u32,
    pub offset: u32,
    pub length: u32,
}

/// An entry, and where in the index it was read.
#[derive(Clone, Copy)]
pub struct Slot {
    pub position: u64,
    pub entry: Entry,
}

struct Bucket<'a> {
    position: u64,
    /// These are fewer than a bucket's where the file ends.
    bytes: &'a [u8],
}

impl Index {
    /// Begins an index for a cache of `size` bytes. `file` is open for appending, so that of several
    /// gates that begin one at once, the first decides.
    pub fn begin(mut file: &File, size: u64) -> io::Result<()> {
        let buckets = size / FIRST_LEVEL_SHARE / BUCKET_SIZE as u64;
        file.write_all(&[buckets.max(1).ilog2() as u8])
    }

    /// Fails with `NotFound` if the index has not been begun.
    pub fn open(file: File) -> io::Result<Self> {
        expect_random_access(&file);
        let first_level = first_level(&file)?;
        let _ = range_lock::share(&file, PRESENCE);
        Ok(Self { file, first_level })
    }

    /// False if damage has changed where the index begins, so that gates would disagree about it.
    pub fn begins_as_opened(&self) -> bool {
        first_level(&self.file).is_ok_and(|level| level == self.first_level)
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// The file is sparse, so its length says little of what it takes on the disk.
    pub fn size(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.blocks() * 512)
    }

    /// The slots of a URL, in all scopes.
    pub fn lookup(&self, url: UrlHash, wait: Wait) -> io::Result<Vec<Slot>> {
        let mut slots = Vec::new();
        self.descend(url, wait, |_, bucket| slots.extend(bucket.slots_of(url)))?;
        Ok(slots)
    }

    /// Adds an entry, and returns those that had to make way. No level is begun that would make the
    /// file longer than `max_length`.
    pub fn insert(&self, url: UrlHash, new: &Entry, max_length: u64) -> io::Result<Vec<Entry>> {
        let (mut of_url, mut free, mut crowded_out) = (Vec::new(), None, None);
        self.descend(url, Wait::Allowed, |level, bucket| {
            of_url.extend(bucket.slots_of(url));
            let fits = |level: Level| level == self.first_level || level.end() <= max_length;
            if free.is_none() && fits(level) {
                free = bucket.free_position(new);
                if free.is_none() && !level.below().is_some_and(fits) {
                    crowded_out = least_used(bucket.slots());
                }
            }
        })?;
        let of_key = || of_url.iter().copied().filter(|it| it.entry.scope_tag == new.scope_tag);
        let mut displaced = Vec::from_iter(of_key().filter(|it| it.entry.is_variant(new)));
        if displaced.is_empty() {
            displaced.extend(if of_key().count() >= MAX_VARIANTS {
                least_used(of_key())
            } else if of_url.len() >= MAX_PAGES_OF_URL {
                least_used(of_url.iter().copied())
            } else {
                crowded_out
            });
        }
        let position = displaced.first().map(|slot| slot.position).or(free);
        self.file.write_all_at(&new.encode(), position.ok_or(io::ErrorKind::StorageFull)?)?;
        // Two gates that stored one page at the same moment may each have taken a slot.
        for duplicate in displaced.iter().skip(1) {
            self.remove(duplicate)?;
        }
        Ok(displaced.iter().map(|slot| slot.entry).collect())
    }

    /// Removes an entry. False if the slot has changed since it was read.
    pub fn remove(&self, slot: &Slot) -> io::Result<bool> {
        self.change(slot, 0, &REMOVED.to_le_bytes())
    }

    /// Points an entry to a copy of its record. False if the slot has changed since it was read.
    pub fn relocate(&self, slot: &Slot, to: Location) -> io::Result<bool> {
        self.change(slot, LOCATION_OFFSET, to.encode().as_flattened())
    }

    /// Notes a use. If the slot has changed hands meanwhile, its new page is just as recent.
    pub fn touch(&self, position: u64, time: u64) -> io::Result<()> {
        self.file.write_all_at(&time.to_le_bytes(), position + USED_OFFSET)
    }

    /// Whether a slot still points to the same record.
    pub fn holds(&self, slot: &Slot) -> io::Result<bool> {
        let bytes = read_at(&self.file, slot.position, SLOT_SIZE, Wait::Allowed)?;
        let current = bytes.first_chunk().map(Entry::decode);
        Ok(current.is_some_and(|it| Entry { used: slot.entry.used, ..it } == slot.entry))
    }

    /// Shows `visit` every entry, in no useful order.
    pub fn scan(&self, mut visit: impl FnMut(Slot) -> io::Result<()>) -> io::Result<()> {
        let firsts = (0..self.first_level.buckets()).step_by(FAN_OUT as usize);
        let mut runs = Vec::from_iter(firsts.map(|first| (self.first_level, first)));
        while let Some((level, first)) = runs.pop() {
            let (start, length) = (level.position(first), FAN_OUT as usize * BUCKET_SIZE);
            let run = read_at(&self.file, start, length, Wait::Allowed)?;
            for (number, bytes) in (first..).zip(run.chunks(BUCKET_SIZE)) {
                // Most buckets of a young cache are empty, and one comparison passes them by.
                if bytes == [0; BUCKET_SIZE] {
                    continue;
                }
                let bucket = Bucket { position: level.position(number), bytes };
                bucket.slots().try_for_each(&mut visit)?;
                if bucket.has_been_full() {
                    runs.extend(level.below().map(|below| (below, number * FAN_OUT)));
                }
            }
        }
        Ok(())
    }

    /// Shows `visit` each bucket that may hold entries of the URL, with its level.
    fn descend(
        &self,
        url: UrlHash,
        wait: Wait,
        mut visit: impl FnMut(Level, &Bucket<'_>),
    ) -> io::Result<()> {
        for level in iter::successors(Some(self.first_level), |level| level.below()) {
            let position = level.position(url.0 >> (64 - level.0));
            let bytes = read_at(&self.file, position, BUCKET_SIZE, wait)?;
            let bucket = Bucket { position, bytes: &bytes };
            visit(level, &bucket);
            if !bucket.has_been_full() {
                break;
            }
        }
        Ok(())
    }

    /// Writes only the field that changes, so that no race can bring a removed entry back.
    fn change(&self, slot: &Slot, offset: u64, field: &[u8]) -> io::Result<bool> {
        let is_unchanged = self.holds(slot)?;
        if is_unchanged {
            self.file.write_all_at(field, slot.position + offset)?;
        }
        Ok(is_unchanged)
    }
}

impl Level {
    fn buckets(self) -> u64 {
        1 << self.0
    }

    fn below(self) -> Option<Self> {
        Some(Self(self.0 + FAN_OUT.ilog2() as u8)).filter(|&below| below <= DEEPEST_LEVEL)
    }

    /// A level lies after the room for all that could be above it, and for the file's first byte.
    fn position(self, bucket: u64) -> u64 {
        (self.buckets() / (FAN_OUT - 1) + bucket) * BUCKET_SIZE as u64
    }

    fn end(self) -> u64 {
        self.position(self.buckets())
    }
}

impl UrlHash {
    pub fn of(url: &str) -> Self {
        Self((&Sha256::of(url.as_bytes()).0[..]).get_u64_le())
    }

    pub fn tag(self) -> u32 {
        (self.0 as u32).max(REMOVED + 1)
    }
}

impl Entry {
    /// Whether both are for the same URL, scope and variant.
    pub fn is_variant(&self, other: &Self) -> bool {
        (self.url_tag, self.scope_tag, self.variant_tag)
            == (other.url_tag, other.scope_tag, other.variant_tag)
    }

    /// Whether both have the same body, whatever has happened to the head since.
    pub fn is_page(&self, other: &Self) -> bool {
        (self.url_tag, self.scope_tag, self.stored)
            == (other.url_tag, other.scope_tag, other.stored)
    }

    fn encode(&self) -> [u8; SLOT_SIZE] {
        let mut slot = [0; SLOT_SIZE];
        let mut bytes = &mut slot[..];
        for word in [self.url_tag, self.scope_tag, self.variant_tag, self.body_file.unwrap_or(0)] {
            bytes.put_u32_le(word);
        }
        bytes.put_u64_le(self.stored);
        bytes.put_slice(self.location.encode().as_flattened());
        bytes.put_u64_le(self.used);
        slot
    }

    fn decode(slot: &[u8; SLOT_SIZE]) -> Self {
        let mut bytes = &slot[..];
        Self {
            url_tag: bytes.get_u32_le(),
            scope_tag: bytes.get_u32_le(),
            variant_tag: bytes.get_u32_le(),
            body_file: Some(bytes.get_u32_le()).filter(|&id| id != 0),
            stored: bytes.get_u64_le(),
            location: Location {
                segment: bytes.get_u32_le(),
                offset: bytes.get_u32_le(),
                length: bytes.get_u32_le(),
            },
            used: bytes.get_u64_le(),
        }
    }
}

impl Location {
    fn encode(self) -> [[u8; 4]; 3] {
        [self.segment, self.offset, self.length].map(u32::to_le_bytes)
    }
}

impl Bucket<'_> {
    fn slots(&self) -> impl Iterator<Item = Slot> {
        self.slots_where(|tag| tag > REMOVED)
    }

    fn slots_of(&self, url: UrlHash) -> impl Iterator<Item = Slot> {
        self.slots_where(move |tag| tag == url.tag())
    }

    /// Entries lie at random in a bucket, so a branch on each slot's tag would often be mispredicted.
    fn slots_where(&self, is_wanted: impl Fn(u32) -> bool) -> impl Iterator<Item = Slot> {
        let bit = |n| u64::from(is_wanted(self.tag(n))) << n;
        let mut wanted: u64 = (0..SLOTS_PER_BUCKET).map(bit).sum();
        iter::from_fn(move || {
            let n = wanted.trailing_zeros() as usize;
            wanted &= wanted.checked_sub(1)?;
            self.slot(n)
        })
    }

    fn has_been_full(&self) -> bool {
        (0..SLOTS_PER_BUCKET).all(|n| self.tag(n) != NEVER_USED)
    }

    /// Prefers a slot that has been used, so that the bucket counts as full no sooner than it is.
    /// Each page starts looking elsewhere, so that two gates seldom choose the same slot at once.
    fn free_position(&self, new: &Entry) -> Option<u64> {
        let start = (new.url_tag ^ new.scope_tag ^ new.variant_tag) as usize % SLOTS_PER_BUCKET;
        let first = |tag| (start..SLOTS_PER_BUCKET).chain(0..start).find(|&n| self.tag(n) == tag);
        first(REMOVED).or_else(|| first(NEVER_USED)).map(|n| self.position_of(n))
    }

    fn tag(&self, n: usize) -> u32 {
        self.raw(n).map_or(NEVER_USED, |slot| (&slot[..]).get_u32_le())
    }

    fn slot(&self, n: usize) -> Option<Slot> {
        Some(Slot { position: self.position_of(n), entry: Entry::decode(self.raw(n)?) })
    }

    fn raw(&self, n: usize) -> Option<&[u8; SLOT_SIZE]> {
        self.bytes.as_chunks().0.get(n)
    }

    fn position_of(&self, n: usize) -> u64 {
        self.position + (n * SLOT_SIZE) as u64
    }
}

/// The tag of a scope or a variant.
pub fn tag(digest: &Sha256) -> u32 {
    crc32fast::hash(&digest.0)
}

/// The present, as entries give times.
pub fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_nanos() as u64)
}

fn first_level(file: &File) -> io::Result<Level> {
    let level = read_at(file, 0, 1, Wait::Allowed)?.pop().ok_or(io::ErrorKind::NotFound)?;
    Ok(Level(level).clamp(*FIRST_LEVELS.start(), *FIRST_LEVELS.end()))
}

fn least_used(slots: impl Iterator<Item = Slot>) -> Option<Slot> {
    slots.min_by_key(|slot| slot.entry.used)
}
