//! A set of hosts in fixed memory: a Bloom filter with one hash.

use ahash::RandomState;

const BYTES: usize = 8 << 20;

/// The set may claim hosts that were never inserted, but it loses none.
pub struct HostSet {
    bits: Vec<u8>,
    hasher: RandomState,
}

impl Default for HostSet {
    fn default() -> Self {
        Self { bits: vec![0; BYTES], hasher: RandomState::new() }
    }
}

impl HostSet {
    pub fn insert(&mut self, host: &str) {
        let (byte, bit) = self.position(host);
        self.bits[byte] |= bit;
    }

    pub fn may_contain(&self, host: &str) -> bool {
        let (byte, bit) = self.position(host);
        self.bits[byte] & bit != 0
    }

    fn position(&self, host: &str) -> (usize, u8) {
        let hash = self.hasher.hash_one(host) as usize;
        (hash / 8 % BYTES, 1 << (hash % 8))
    }
}
