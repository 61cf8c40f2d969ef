//! This process: its streams, its descriptors and its privileges.

use std::{env, io};

use nix::sys::stat::fstat;

/// Whether stderr leads to systemd's journal. Programs whose stderr leads elsewhere inherit
/// `JOURNAL_STREAM` too, so the variable names the stream's device and inode.
pub fn stderr_is_journal() -> bool {
    let stream = fstat(io::stderr()).map(|it| format!("{}:{}", it.st_dev, it.st_ino));
    stream.is_ok_and(|stream| env::var("JOURNAL_STREAM") == Ok(stream))
}
