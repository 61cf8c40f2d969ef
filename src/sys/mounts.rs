//! Changes to the files that a private mount namespace shows. The kernel passes no mount from a
//! less privileged namespace back to the machine's.

use std::path::Path;
use std::{fs, io};

use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::stat::Mode;

use super::process::descriptor_path;

/// Mounted over for a moment, to hold the new files. Any directory that is sure to exist would do.
const STAGING_DIR: &str = "/dev";
const NONE: Option<&str> = None;

/// Shows read-only text in place of each named file of `directory`. A missing file stays missing.
pub fn replace_files(directory: &str, files: &[(&str, &str)]) -> io::Result<()> {
    mount_tmpfs(STAGING_DIR, MsFlags::empty())?;
    for (name, text) in files {
        let staged = Path::new(STAGING_DIR).join(name);
        fs::write(&staged, text)?;
        // The mount goes on a symlink itself: its target may be missing, hidden or replaced.
        let flags = OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
        let original = match open(&Path::new(directory).join(name), flags, Mode::empty()) {
            Err(Errno::ENOENT) => continue,
            original => original?,
        };
        mount(Some(&staged), &descriptor_path(&original), NONE, MsFlags::MS_BIND, NONE)?;
    }
    mount(NONE, STAGING_DIR, NONE, MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY, NONE)?;
    Ok(umount2(STAGING_DIR, MntFlags::MNT_DETACH)?)
}

/// Shows an empty, read-only directory in place of `directory`.
pub fn hide(directory: &str) -> io::Result<()> {
    mount_tmpfs(directory, MsFlags::MS_RDONLY)
}

fn mount_tmpfs(directory: &str, flags: MsFlags) -> io::Result<()> {
    Ok(mount(Some("crawlgate"), directory, Some("tmpfs"), flags, NONE)?)
}
