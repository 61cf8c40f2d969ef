//! A table of figures that stays exact however many rows it has.

use std::cmp::Reverse;
use std::mem;
use std::ops::AddAssign;

use ahash::HashMap;

use crate::audit::scratch::ScratchError;
use crate::audit::sorter::{BUDGET, Sorted, Sorter, Stored};
use crate::audit::tally::{Ranked, split_key, write_key};

/// A table whose keys have `N` parts. When its memory is full, the rows go to disk, and
/// [`Self::finish`] adds up those that have one key.
#[derive(Default)]
pub struct ExactTally<C, const N: usize> {
    recent: HashMap<Box<str>, C>,
    bytes: usize,
    earlier: Sorter<Box<str>, C>,
    /// The buffer in which keys are joined, so that a lookup allocates nothing.
    key: String,
    table: RankedRows<C, N>,
}

/// Rows by rank, and then by key.
#[derive(Default)]
pub struct RankedRows<C, const N: usize> {
    unsorted: Sorter<RankedKey, C>,
    sorted: Sorted<RankedKey, C>,
    len: usize,
}

type RankedKey = (Reverse<u64>, Box<str>);

impl<C: Ranked + Stored + AddAssign, const N: usize> ExactTally<C, N> {
    /// Adds `counts` to the row for a key, which is made if there is none.
    pub fn add(&mut self, parts: [&str; N], counts: C) {
        write_key(&mut self.key, parts);
        if let Some(row) = self.recent.get_mut(&*self.key) {
            return *row += counts;
        }
        if self.bytes > BUDGET {
            self.move_recent();
            self.earlier.spill();
        }
        // A hash table may be half empty.
        self.bytes += 2 * size_of::<(Box<str>, C)>() + self.key.len();
        self.recent.insert(self.key.as_str().into(), counts);
    }

    /// Ends the counting. Only then does the table show its rows.
    pub fn finish(&mut self) -> Result<(), ScratchError> {
        self.move_recent();
        self.recent.shrink_to_fit();
        let parts = mem::take(&mut self.earlier).finish()?;
        let mut parts = parts.iter().peekable();
        while let Some((key, mut row)) = parts.next() {
            while let Some((_, more)) = parts.next_if(|(next, _)| *next == key) {
                row += more;
            }
            self.table.push_joined(key, row);
        }
        self.table.finish()
    }

    /// The rows by rank, and then by key.
    pub fn rows(&self) -> impl Iterator<Item = ([String; N], C)> {
        self.table.rows()
    }

    /// Reads through the rows for one key, which suits only a table with few of them.
    pub fn find(&self, parts: [&str; N]) -> Option<C> {
        self.rows().find(|(key, _)| *key == parts).map(|(_, row)| row)
    }

    pub fn len(&self) -> usize {
        self.table.len()
    }

    fn move_recent(&mut self) {
        self.bytes = 0;
        for (key, row) in self.recent.drain() {
            let length = key.len();
            self.earlier.push(key, row, length);
        }
    }
}

impl<C: Ranked + Stored, const N: usize> RankedRows<C, N> {
    /// Adds the one row that a key has.
    pub fn push(&mut self, parts: [&str; N], row: C) {
        let mut key = String::new();
        write_key(&mut key, parts);
        self.push_joined(key.into(), row);
    }

    /// Ends the adding. Only then does the table show its rows.
    pub fn finish(&mut self) -> Result<(), ScratchError> {
        self.sorted = mem::take(&mut self.unsorted).finish()?;
        Ok(())
    }

    pub fn rows(&self) -> impl Iterator<Item = ([String; N], C)> {
        self.sorted.iter().map(|((_, key), row)| (split_key(&key).map(String::from), row))
    }

    pub fn len(&self) -> usize {
        self.len
    }

    fn push_joined(&mut self, key: Box<str>, row: C) {
        self.len += 1;
        let length = key.len();
        self.unsorted.push((Reverse(row.rank()), key), row, length);
    }
}
