//! Sorts any number of rows in fixed memory. Rows that do not fit are written to a temporary file
//! in sorted runs, which are merged as they are read.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::hash::Hash;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;
use std::{iter, mem};

use ahash::RandomState;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::scratch::ScratchError;

/// The memory for rows. Unit tests have so little that a few rows reach the disk.
pub const BUDGET: usize = if cfg!(test) { 4 << 10 } else { 4 << 20 };
/// How many runs are read side by side, each through a buffer of its own.
const MAX_RUNS: usize = if cfg!(test) { 4 } else { 256 };

/// A key or a value that can be written to disk and read back.
pub trait Stored: Clone + Serialize + DeserializeOwned + 'static {}

impl<T: Clone + Serialize + DeserializeOwned + 'static> Stored for T {}

/// Takes rows in any order. A failure to write them is kept for [`Self::finish`].
pub struct Sorter<K, V> {
    rows: Vec<(K, V)>,
    bytes: usize,
    runs: io::Result<Option<Runs>>,
}

/// Rows in the order of their keys, which can be read any number of times.
pub struct Sorted<K, V> {
    /// All the rows, unless they are in `runs`.
    rows: Vec<(K, V)>,
    runs: Option<Runs>,
}

/// A file without a name, and the parts of it that each hold sorted rows.
struct Runs {
    file: File,
    ranges: Vec<Range<u64>>,
}

/// Reads one run, and leaves the file's position alone.
struct RunReader<'a> {
    file: &'a File,
    rest: Range<u64>,
}

/// A short key that stands for a long one, such as a URL. It has too many bits for two to collide.
pub fn fingerprint(value: impl Hash) -> u128 {
    static HASHERS: LazyLock<[RandomState; 2]> = LazyLock::new(Default::default);
    let [high, low] = HASHERS.each_ref().map(|hasher| u128::from(hasher.hash_one(&value)));
    high << 64 | low
}

impl<K: Stored + Ord, V: Stored> Sorter<K, V> {
    /// `text_bytes` is the length of the text that the key and the value own.
    pub fn push(&mut self, key: K, value: V, text_bytes: usize) {
        self.rows.push((key, value));
        self.bytes += size_of::<(K, V)>() + text_bytes;
        if self.bytes > BUDGET {
            self.spill();
        }
    }

    /// Moves the rows in memory to disk.
    pub fn spill(&mut self) {
        self.bytes = 0;
        let rows = self.take_sorted();
        self.runs = mem::replace(&mut self.runs, Ok(None)).and_then(|runs| {
            let mut runs = runs.map_or_else(Runs::create, Ok)?;
            runs.ranges.push(runs.append(rows.into_iter())?);
            Ok(Some(runs))
        });
    }

    pub fn finish(mut self) -> Result<Sorted<K, V>, ScratchError> {
        if matches!(self.runs, Ok(None)) {
            return Ok(Sorted { rows: self.take_sorted(), runs: None });
        }
        self.spill();
        let mut runs = self.runs?;
        while let Some(runs) = runs.as_mut().filter(|runs| runs.ranges.len() > MAX_RUNS) {
            let merged = runs.append(runs.merge::<K, V>(&runs.ranges[..MAX_RUNS]))?;
            runs.ranges.drain(..MAX_RUNS);
            runs.ranges.push(merged);
        }
        Ok(Sorted { rows: Vec::new(), runs })
    }

    fn take_sorted(&mut self) -> Vec<(K, V)> {
        let mut rows = mem::take(&mut self.rows);
        rows.sort_unstable_by(|(one, _), (other, _)| one.cmp(other));
        rows
    }
}

impl<K, V> Default for Sorter<K, V> {
    fn default() -> Self {
        Self { rows: Vec::new(), bytes: 0, runs: Ok(None) }
    }
}

impl<K: Stored + Ord, V: Stored> Sorted<K, V> {
    /// Rows with equal keys come in any order.
    pub fn iter(&self) -> impl Iterator<Item = (K, V)> {
        let on_disk = self.runs.iter().flat_map(|runs| runs.merge(&runs.ranges));
        self.rows.iter().cloned().chain(on_disk)
    }
}

impl<K, V> Default for Sorted<K, V> {
    fn default() -> Self {
        Self { rows: Vec::new(), runs: None }
    }
}

impl Runs {
    fn create() -> io::Result<Self> {
        Ok(Self { file: tempfile::tempfile()?, ranges: Vec::new() })
    }

    /// Writes each row after its length, and returns the part of the file that they take.
    fn append(&self, rows: impl Iterator<Item: Serialize>) -> io::Result<Range<u64>> {
        let mut out = BufWriter::with_capacity(64 << 10, &self.file);
        let start = out.stream_position()?;
        let mut encoded = Vec::new();
        for row in rows {
            encoded.clear();
            postcard::to_io(&row, &mut encoded).map_err(io::Error::other)?;
            out.write_all(&u32::try_from(encoded.len()).map_err(io::Error::other)?.to_le_bytes())?;
            out.write_all(&encoded)?;
        }
        Ok(start..out.stream_position()?)
    }

    fn merge<K: Stored + Ord, V: Stored>(
        &self,
        ranges: &[Range<u64>],
    ) -> impl Iterator<Item = (K, V)> {
        let open = |rest: &Range<u64>| RunReader { file: &self.file, rest: rest.clone() };
        let mut readers = Vec::from_iter(ranges.iter().map(open).map(BufReader::new));
        let mut encoded = Vec::new();
        // The heap has the next key of each run, and `values` has what goes with those keys.
        let mut values = vec![None; ranges.len()];
        let mut advance = move |run: usize, heap: &mut BinaryHeap<_>| {
            let row: Option<(K, V)> = read_row(&mut readers[run], &mut encoded)
                .expect("a temporary file that was written without an error can be read");
            let (key, value) = row.unzip();
            heap.extend(key.map(|key| Reverse((key, run))));
            mem::replace(&mut values[run], value)
        };
        let mut heap = BinaryHeap::new();
        for run in 0..ranges.len() {
            advance(run, &mut heap);
        }
        iter::from_fn(move || {
            let Reverse((key, run)) = heap.pop()?;
            Some((key, advance(run, &mut heap)?))
        })
    }
}

fn read_row<T: Stored>(input: &mut impl BufRead, encoded: &mut Vec<u8>) -> io::Result<Option<T>> {
    if input.fill_buf()?.is_empty() {
        return Ok(None);
    }
    let mut length = [0; 4];
    input.read_exact(&mut length)?;
    encoded.resize(u32::from_le_bytes(length) as usize, 0);
    input.read_exact(encoded)?;
    postcard::from_bytes(encoded).map(Some).map_err(io::Error::other)
}

impl Read for RunReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let room = (self.rest.end - self.rest.start).min(buffer.len() as u64) as usize;
        let read = self.file.read_at(&mut buffer[..room], self.rest.start)?;
        self.rest.start += read as u64;
        Ok(read)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_come_back_in_order_from_memory_and_from_any_number_of_runs() {
        for count in [0, 10, 200, 5000] {
            let mut rows = Vec::from_iter((0..count).map(|key: u32| (key, key.to_string())));
            fastrand::Rng::with_seed(1).shuffle(&mut rows);
            let mut sorter = Sorter::default();
            rows.iter().for_each(|(key, text)| sorter.push(*key, text.clone(), text.len()));
            let sorted = sorter.finish().unwrap();
            assert_eq!(sorted.runs.is_some(), count > 10);
            rows.sort();
            for _ in 0..2 {
                assert_eq!(Vec::from_iter(sorted.iter()), rows);
            }
        }
    }
}
