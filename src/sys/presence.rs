//! Shows other processes that this one exists, by a lock on one byte of a file. The kernel ends the
//! lock with the process, in any container, and asking about a lock never waits.

use std::fs::File;
use std::io;

use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;

/// Takes a shared lock on the byte at `offset` for as long as `file` is open. The file must be open
/// for reading, and need not be that long.
pub fn announce(file: &File, offset: u32) -> io::Result<()> {
    fcntl(file, FcntlArg::F_OFD_SETLK(&byte(offset, libc::F_RDLCK)))?;
    Ok(())
}

/// Whether the byte at `offset` is locked through any opening of the file but this one.
pub fn is_announced(file: &File, offset: u32) -> io::Result<bool> {
    let mut lock = byte(offset, libc::F_WRLCK);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut lock))?;
    Ok(lock.l_type != libc::F_UNLCK as libc::c_short)
}

fn byte(offset: u32, kind: libc::c_int) -> libc::flock {
    libc::flock {
        l_type: kind as libc::c_short,
        l_whence: libc::SEEK_SET as libc::c_short,
        l_start: offset as libc::off_t,
        l_len: 1,
        l_pid: 0,
    }
}
