//! Which logs were stamped by one clock.

use std::collections::HashMap;

use crate::digest::Sha256;

/// Sets of logs, by their indices. A log is on a machine of its own until it is joined to another.
#[derive(Default)]
pub struct Machines {
    /// Leads from a log to an earlier one of the same machine.
    earlier: HashMap<usize, usize>,
    /// The first log that named each boot.
    by_boot: HashMap<Sha256, usize>,
}

impl Machines {
    /// The machine's number, which is the index of its first log.
    pub fn of(&self, mut log: usize) -> usize {
        while let Some(&earlier) = self.earlier.get(&log) {
            log = earlier;
        }
        log
    }

    pub fn join(&mut self, one: usize, other: usize) {
        let (one, other) = (self.of(one), self.of(other));
        if one != other {
            self.earlier.insert(one.max(other), one.min(other));
        }
    }

    pub fn note_boot(&mut self, log: usize, boot: Sha256) {
        let first = *self.by_boot.entry(boot).or_insert(log);
        self.join(first, log);
    }
}
