//! A short list of the latest records, from which a flood of one kind cannot push the others.

use std::collections::VecDeque;

use serde::{Serialize, Serializer};

const CAPACITY: usize = 50;

/// Serializes as an array, with the newest record first.
pub struct Recent<K, T> {
    /// The records of each kind with their serial numbers, oldest first. No kind comes from the
    /// network, so there are few.
    kinds: Vec<(K, VecDeque<(u64, T)>)>,
    pushed: u64,
}

impl<K: PartialEq, T> Recent<K, T> {
    /// A full list drops the oldest record of the kind that it has the most of.
    pub fn push(&mut self, kind: K, record: T) {
        self.pushed += 1;
        match self.kinds.iter_mut().find(|(known, _)| *known == kind) {
            Some((_, records)) => records.push_back((self.pushed, record)),
            None => self.kinds.push((kind, [(self.pushed, record)].into())),
        }
        if self.pushed > CAPACITY as u64
            && let Some((_, largest)) = self.kinds.iter_mut().max_by_key(|(_, it)| it.len())
        {
            largest.pop_front();
        }
    }
}

impl<K, T> Default for Recent<K, T> {
    fn default() -> Self {
        Self { kinds: Vec::new(), pushed: 0 }
    }
}

impl<K, T: Serialize> Serialize for Recent<K, T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut records = Vec::from_iter(self.kinds.iter().flat_map(|(_, records)| records));
        records.sort_by_key(|(serial, _)| *serial);
        serializer.collect_seq(records.iter().rev().map(|(_, record)| record))
    }
}
