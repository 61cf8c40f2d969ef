//! Memory for records, which is aligned so that they can go straight to the disk.
//!
//! Records are cut one after another from a few slabs, each of which is one huge page where the kernel
//! allows that. A direct write then has a few pieces of memory to pin and send, and not hundreds.

use std::mem;

use bytes::BytesMut;
use parking_lot::Mutex;

use crate::sys::file::SECTOR;
use crate::sys::memory::{HUGE_PAGE, prefer_huge_pages};

/// One batch gathers while another is written, and each can lie in two slabs.
const MAX_SLABS: usize = 4;
/// An allocation of this size holds a whole huge page, wherever it begins.
const ALLOCATION: usize = 2 * HUGE_PAGE;

#[derive(Default)]
pub struct Slabs {
    /// What is left of each slab. Records are cut from the last.
    rests: Mutex<Vec<BytesMut>>,
}

impl Slabs {
    /// An empty buffer with room for `length` bytes and their padding. While slow transfers or a slow
    /// disk keep every slab in use, it is allocated apart.
    pub fn take(&self, length: usize) -> BytesMut {
        let length = length.next_multiple_of(SECTOR);
        let cut = |rests: &mut Vec<BytesMut>| {
            let rest = rests.last_mut().filter(|rest| rest.capacity() >= length)?;
            let after = rest.split_off(length);
            Some(mem::replace(rest, after))
        };
        let mut rests = self.rests.lock();
        cut(&mut rests).unwrap_or_else(|| {
            renew(&mut rests);
            cut(&mut rests).unwrap_or_else(|| allocate_apart(length))
        })
    }
}

/// Like [`Slabs::take`], but from the allocator.
pub fn allocate_apart(length: usize) -> BytesMut {
    let length = length.next_multiple_of(SECTOR);
    aligned(BytesMut::with_capacity(length + SECTOR), SECTOR, length)
}

/// Puts a whole slab last, if one has no records left or another may be made.
fn renew(rests: &mut Vec<BytesMut>) {
    if let Some(unused) = rests.iter_mut().rposition(|rest| rest.try_reclaim(ALLOCATION)) {
        let slab = aligned(rests.remove(unused), HUGE_PAGE, HUGE_PAGE);
        rests.push(slab);
    } else if rests.len() < MAX_SLABS {
        let mut slab = aligned(BytesMut::with_capacity(ALLOCATION), HUGE_PAGE, HUGE_PAGE);
        prefer_huge_pages(slab.spare_capacity_mut());
        rests.push(slab);
    }
}

/// The `length` bytes of an empty buffer's room that follow the first multiple of `alignment`.
fn aligned(mut memory: BytesMut, alignment: usize, length: usize) -> BytesMut {
    let mut memory = memory.split_off(memory.as_ptr().addr().wrapping_neg() % alignment);
    drop(memory.split_off(length));
    memory
}

#[cfg(test)]
mod tests {
    use super::*;

    const LENGTH: usize = 100_001;

    fn slab_of(buffer: &BytesMut) -> usize {
        buffer.as_ptr().addr() / HUGE_PAGE
    }

    #[test]
    fn buffers_are_aligned_and_keep_their_bytes_when_the_slabs_run_out() {
        let slabs = Slabs::default();
        let buffers = Vec::from_iter((0..200).map(|n| {
            let mut buffer = slabs.take(LENGTH);
            buffer.resize(LENGTH.next_multiple_of(SECTOR), n);
            buffer
        }));
        assert_eq!(slabs.rests.lock().len(), MAX_SLABS);
        for (n, buffer) in (0..).zip(buffers) {
            assert_eq!(buffer.as_ptr().addr() % SECTOR, 0);
            assert!(buffer[..LENGTH] == [n; LENGTH]);
        }
    }

    #[test]
    fn a_slab_is_used_again_once_its_last_record_is_gone() {
        let slabs = Slabs::default();
        let slow = slabs.take(LENGTH);
        let used = Vec::from_iter((0..200).map(|_| slab_of(&slabs.take(LENGTH))));
        let later = &used[HUGE_PAGE / LENGTH..];
        assert!(later.iter().all(|&slab| slab == later[0] && slab != slab_of(&slow)));
        assert_eq!(slabs.rests.lock().len(), 2);
    }
}
