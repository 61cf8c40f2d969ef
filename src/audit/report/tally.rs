//! Sums by key, in bounded memory.

use std::cmp::Reverse;

use ahash::HashMap;

use crate::text::clipped;

/// Longer parts of a key are cut. No host name is.
const MAX_PART: usize = 300;
/// What a row costs beside its key's text.
const ROW_BYTES: usize = 192;
/// Joins the parts of a key. `clipped` spells it out wherever a part contains it.
const SEPARATOR: char = '\n';

/// What a table holds for one key.
pub trait Ranked: Default {
    /// Rows of higher rank are shown first, and dropped last.
    fn rank(&self) -> u64;
}

/// A row that only counts.
#[derive(Default)]
pub struct Count(pub u64);

/// A table whose keys have `N` parts. When it is full it drops its lower half, so that a row's
/// figures may then be too low, and [`Self::is_partial`] says so.
pub struct Tally<C, const N: usize> {
    rows: HashMap<Box<str>, C>,
    bytes: usize,
    budget: usize,
    pub is_partial: bool,
    key: String,
}

impl<C: Ranked, const N: usize> Tally<C, N> {
    pub fn with_megabytes(megabytes: usize) -> Self {
        let budget = megabytes << 20;
        Self { rows: HashMap::default(), bytes: 0, budget, is_partial: false, key: String::new() }
    }

    pub fn at(&mut self, parts: [&str; N]) -> &mut C {
        write_key(&mut self.key, parts);
        if !self.rows.contains_key(&*self.key) {
            if self.bytes > self.budget {
                self.drop_lower_half();
            }
            self.bytes += ROW_BYTES + self.key.len();
            self.rows.insert(self.key.as_str().into(), C::default());
        }
        self.rows.get_mut(&*self.key).expect("the row was just made")
    }

    /// Like [`Self::at`], but makes no row.
    pub fn get_mut(&mut self, parts: [&str; N]) -> Option<&mut C> {
        if self.rows.is_empty() {
            return None;
        }
        write_key(&mut self.key, parts);
        self.rows.get_mut(&*self.key)
    }

    pub fn get(&self, parts: [&str; N]) -> Option<&C> {
        let mut key = String::new();
        write_key(&mut key, parts);
        self.rows.get(&*key)
    }

    /// Drops the rows whose key fails the test.
    pub fn retain(&mut self, test: impl Fn([&str; N]) -> bool) {
        self.rows.retain(|key, _| test(split_key(key)));
    }

    /// By rank, then by key.
    pub fn rows(&self) -> impl Iterator<Item = ([&str; N], &C)> {
        let mut rows: Vec<_> = self.rows.iter().collect();
        rows.sort_unstable_by_key(|&(key, row)| (Reverse(row.rank()), key));
        rows.into_iter().map(|(key, row)| (split_key(key), row))
    }

    /// In no order, and so without the cost of [`Self::rows`].
    pub fn values(&self) -> impl Iterator<Item = &C> {
        self.rows.values()
    }

    pub fn len(&self) -> usize {
        self.rows.len()
    }

    fn drop_lower_half(&mut self) {
        let mut rows: Vec<_> = self.rows.drain().collect();
        let half = rows.len() / 2;
        rows.select_nth_unstable_by_key(half, |(_, row)| Reverse(row.rank()));
        rows.truncate(half);
        self.bytes = rows.iter().map(|(key, _)| ROW_BYTES + key.len()).sum();
        self.rows.extend(rows);
        self.is_partial = true;
    }
}

impl Ranked for Count {
    fn rank(&self) -> u64 {
        self.0
    }
}

fn write_key<const N: usize>(key: &mut String, parts: [&str; N]) {
    key.clear();
    for part in parts {
        key.push_str(&clipped(part, MAX_PART));
        key.push(SEPARATOR);
    }
}

fn split_key<const N: usize>(key: &str) -> [&str; N] {
    let mut parts = key.split(SEPARATOR);
    std::array::from_fn(|_| parts.next().unwrap_or_default())
}
