//! Huge pages for a few buffers, in a process whose allocator has turned them off.

use std::mem::MaybeUninit;

use nix::libc::{MADV_HUGEPAGE, PR_SET_THP_DISABLE, c_ulong, madvise, prctl};

pub const HUGE_PAGE: usize = 2 << 20;
const PR_THP_DISABLE_EXCEPT_ADVISED: c_ulong = 2;

/// Asks for huge pages for `memory`, and for nothing else. This has no effect before Linux 6.18.
pub fn prefer_huge_pages(memory: &mut [MaybeUninit<u8>]) {
    let (on, unused): (c_ulong, c_ulong) = (1, 0);
    // SAFETY: neither call reads, writes or frees memory. nix's `prctl` takes no flags.
    unsafe {
        if prctl(PR_SET_THP_DISABLE, on, PR_THP_DISABLE_EXCEPT_ADVISED, unused, unused) == 0 {
            madvise(memory.as_mut_ptr().cast(), memory.len(), MADV_HUGEPAGE);
        }
    }
}
