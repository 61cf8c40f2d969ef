//! Locks on byte ranges of a file. They belong to the open file and not to a process id, so they work
//! between containers, and the kernel ends them when their holder dies. No call here waits.

use std::fs::File;
use std::io;
use std::ops::Range;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc::{F_RDLCK, F_UNLCK, F_WRLCK, SEEK_SET, c_int, c_short, flock};

/// False if another open file has a lock within the range.
pub fn try_lock(file: &File, range: Range<u64>) -> io::Result<bool> {
    match fcntl(file, FcntlArg::F_OFD_SETLK(&describe(F_WRLCK, range)?)) {
        Ok(_) => Ok(true),
        Err(Errno::EAGAIN | Errno::EACCES) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

/// Takes a lock that others may have too. The file must be open for reading.
pub fn share(file: &File, range: Range<u64>) -> io::Result<()> {
    fcntl(file, FcntlArg::F_OFD_SETLK(&describe(F_RDLCK, range)?))?;
    Ok(())
}

pub fn unlock(file: &File, range: Range<u64>) -> io::Result<()> {
    fcntl(file, FcntlArg::F_OFD_SETLK(&describe(F_UNLCK, range)?))?;
    Ok(())
}

/// The length of a lock that another open file has within the range, if there is one.
pub fn locked_length(file: &File, range: Range<u64>) -> io::Result<Option<u64>> {
    let mut lock = describe(F_WRLCK, range)?;
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut lock))?;
    Ok((c_int::from(lock.l_type) != F_UNLCK).then_some(lock.l_len as u64))
}

fn describe(kind: c_int, range: Range<u64>) -> io::Result<flock> {
    Ok(flock {
        l_type: kind as c_short,
        l_whence: SEEK_SET as c_short,
        l_start: range.start.try_into().map_err(io::Error::other)?,
        l_len: (range.end - range.start).try_into().map_err(io::Error::other)?,
        l_pid: 0,
    })
}
