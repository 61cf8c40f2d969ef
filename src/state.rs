//! The state directory, which holds the CA, the store, the overrides and by default the audit log.
//! Files there are made through this module, which gives each its mode and its owner.
//!
//! Any process may be suspended at any point, so no lock here is waited for without end. The lock
//! of [`exclusively`] is taken from a holder that keeps it, which can then do no harm.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, SystemTime};

use nix::libc::{O_DIRECTORY, O_NOFOLLOW};
use nix::unistd::{AccessFlags, access, geteuid};

/// The mode of a file that only its owner may read.
pub const PRIVATE: u32 = 0o600;
/// The mode of a file that every user may read.
pub const PUBLIC: u32 = 0o644;
/// Crawlers run as other users and need the CA certificate, so each file has its own mode.
const DIRECTORY_MODE: u32 = 0o755;
const PRIVATE_DIRECTORY_MODE: u32 = 0o700;

/// How long a holder may keep the lock while another process waits. One that has lost the lock
/// asks for twice as long, so that work on a slow disk gets done in the end.
const LOCK_TERM: Duration = Duration::from_secs(1);
const MAX_LOCK_TERM: Duration = Duration::from_secs(30);
const LOCK_POLL: Duration = Duration::from_millis(2);
/// How the name of the empty directory begins through which [`exclusively`] reaches its files.
const FENCE_PREFIX: &str = ".fence-";

#[derive(Debug, thiserror::Error)]
#[error(
    "cannot write to the state directory {}: {cause}; \
     give this user access to it, or name another with --state-dir or state_dir",
    .dir.display()
)]
pub struct Error {
    dir: PathBuf,
    cause: io::Error,
}

/// Makes the directory if need be, and checks that it can be written. An existing directory keeps
/// its permissions.
pub fn prepare(dir: &Path) -> Result<(), Error> {
    let make = || {
        if !dir.exists() {
            DirBuilder::new().recursive(true).mode(DIRECTORY_MODE).create(dir)?;
            take_dir(dir, DIRECTORY_MODE)?;
        } else if !dir.is_dir() {
            return Err(io::ErrorKind::NotADirectory.into());
        }
        Ok(access(dir, AccessFlags::W_OK | AccessFlags::X_OK)?)
    };
    make().map_err(|cause| Error { dir: dir.into(), cause })
}

/// Runs `work` under the lock of `dir`, and from the start again if the lock was taken from it.
///
/// `work` must make its changes through the path that it is given. That path leads to `dir` by way
/// of a directory which the next holder removes. So a process that was suspended, and wakes to
/// write what it had read before, changes nothing.
pub fn exclusively<T>(dir: &Path, mut work: impl FnMut(&Path) -> T) -> Result<T, Error> {
    let failed = |cause| Error { dir: dir.into(), cause };
    let mut term = LOCK_TERM;
    loop {
        let _lock = take_lock(dir, term).map_err(failed)?;
        let fence = replace_fence(dir).map_err(failed)?;
        let result = work(&fence.join(".."));
        match fs::remove_dir(&fence) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                term = MAX_LOCK_TERM.min(term * 2);
            }
            _ => return Ok(result),
        }
    }
}

/// A name beside `path` for a file that will replace it. Containers that share a volume can have
/// the same process ids, so the name is random.
pub fn temporary_name(path: &Path) -> PathBuf {
    path.with_added_extension(format!("{}.new", random_name()))
}

/// Makes a new file with exactly this mode, whatever the umask. Root makes it for the directory's
/// owner, so that `sudo crawlgate ca pem` does not lock the service out of its own key.
pub fn create(path: &Path, mode: u32) -> io::Result<File> {
    let file = OpenOptions::new().write(true).create_new(true).mode(mode).open(path)?;
    file.set_permissions(Permissions::from_mode(mode))?;
    give_to_directory_owner(&file, path);
    Ok(file)
}

/// Opens a file, making it if need be. Root makes it for the directory's owner, as in [`create`].
pub fn open(options: &OpenOptions, path: &Path) -> io::Result<File> {
    match options.clone().create_new(true).open(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            options.clone().create(true).open(path)
        }
        made => made.inspect(|file| give_to_directory_owner(file, path)),
    }
}

/// Writes a whole file. Readers see the old file or the new one, never a part.
pub fn replace(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    replace_with(path, mode, |mut file| file.write_all(bytes))
}

/// Like [`replace`], but returns only once the new file is on the disk.
pub fn replace_durably(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    replace_with(path, mode, |mut file| file.write_all(bytes).and_then(|()| file.sync_all()))?;
    path.parent().map_or(Ok(()), |dir| File::open(dir)?.sync_all())
}

/// Opens a directory that only its owner may enter, making it if need be.
pub fn private_dir(path: &Path) -> io::Result<File> {
    match DirBuilder::new().mode(PRIVATE_DIRECTORY_MODE).create(path) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        _ => take_dir(path, PRIVATE_DIRECTORY_MODE),
    }
}

/// Counts it as success that the file to be moved or removed was not there.
pub fn if_present(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other,
    }
}

fn take_lock(dir: &Path, term: Duration) -> io::Result<File> {
    // The lock is on a private file, since any user could lock the directory itself, and keep it.
    let path = dir.join(".lock");
    let mut last_holder = None;
    let mut left = Duration::ZERO;
    loop {
        let file = open(OpenOptions::new().write(true).mode(PRIVATE), &path)?;
        match file.try_lock() {
            Ok(()) => {
                // The time tells waiters that the lock has changed hands, and when its term ends.
                let _ = file.set_modified(SystemTime::now() + term);
                return Ok(file);
            }
            Err(TryLockError::WouldBlock) => {}
            Err(TryLockError::Error(error)) => return Err(error),
        }
        let metadata = file.metadata()?;
        let term_end = metadata.modified()?;
        if last_holder.replace((metadata.ino(), term_end)) != Some((metadata.ino(), term_end)) {
            let announced = term_end.duration_since(SystemTime::now()).unwrap_or_default();
            left = announced.clamp(LOCK_TERM, MAX_LOCK_TERM);
        }
        left = left.saturating_sub(LOCK_POLL);
        if left.is_zero() {
            // The holder keeps its lock, on a file that no longer counts.
            if_present(fs::remove_file(&path))?;
        }
        thread::sleep(LOCK_POLL);
    }
}

/// Makes a fence, and only then removes all others. Of two processes that both believe that they
/// have the lock, at least one therefore loses its fence.
fn replace_fence(dir: &Path) -> io::Result<PathBuf> {
    let own = dir.join(format!("{FENCE_PREFIX}{}", random_name()));
    DirBuilder::new().mode(PRIVATE_DIRECTORY_MODE).create(&own)?;
    for file in fs::read_dir(dir)? {
        let file = file?;
        if file.file_name().to_string_lossy().starts_with(FENCE_PREFIX) && file.path() != own {
            if_present(fs::remove_dir(file.path()))?;
        }
    }
    Ok(own)
}

fn random_name() -> String {
    format!("{:016x}", RandomState::new().hash_one(()))
}

fn replace_with(
    path: &Path,
    mode: u32,
    write: impl FnOnce(File) -> io::Result<()>,
) -> io::Result<()> {
    let new = temporary_name(path);
    let written = create(&new, mode).and_then(write);
    written.and_then(|()| fs::rename(&new, path)).inspect_err(|_| drop(fs::remove_file(&new)))
}

fn give_to_directory_owner(file: &File, path: &Path) {
    if geteuid().is_root()
        && let Some(dir) = path.parent().and_then(|dir| dir.metadata().ok())
    {
        // Root in a container may lack the right to change owners, but can still use the file.
        let _ = fchown(file, Some(dir.uid()), Some(dir.gid()));
    }
}

/// Gives a directory its owner and its mode.
fn take_dir(path: &Path, mode: u32) -> io::Result<File> {
    // A link is not followed, since the parent's owner could have put one in the directory's place.
    let dir = OpenOptions::new().read(true).custom_flags(O_DIRECTORY | O_NOFOLLOW).open(path)?;
    give_to_directory_owner(&dir, path);
    dir.set_permissions(Permissions::from_mode(mode))?;
    Ok(dir)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mode(path: &Path) -> u32 {
        path.metadata().unwrap().mode() & 0o777
    }

    #[test]
    fn a_new_directory_is_reachable_and_an_old_one_keeps_its_permissions() {
        let temp = tempfile::tempdir().unwrap();
        let dir = temp.path().join("state/crawlgate");
        prepare(&dir).unwrap();
        assert_eq!(mode(&dir), 0o755);

        fs::set_permissions(&dir, Permissions::from_mode(0o700)).unwrap();
        prepare(&dir).unwrap();
        assert_eq!(mode(&dir), 0o700);
    }

    #[test]
    fn a_holder_that_lost_the_lock_changes_nothing_and_starts_again() {
        let temp = tempfile::tempdir().unwrap();
        let read = || fs::read_to_string(temp.path().join("list")).unwrap_or_default();
        let write = |dir: &Path, text: String| replace(&dir.join("list"), text.as_bytes(), PRIVATE);
        let slow = |dir: &Path| {
            let found = read();
            if found.is_empty() {
                // This stands for another process, which works while this one is suspended.
                exclusively(temp.path(), |dir| write(dir, read() + "quick ")).unwrap().unwrap();
            }
            write(dir, found + "slow")
        };
        exclusively(temp.path(), slow).unwrap().unwrap();
        assert_eq!(read(), "quick slow");
        assert_eq!(fs::read_dir(&temp).unwrap().count(), 2, "only the list and the lock are left");
    }

    #[test]
    fn work_that_outlasts_a_term_is_done_although_another_process_keeps_asking() {
        let temp = tempfile::tempdir().unwrap();
        let slow = |dir: &Path| {
            thread::sleep(LOCK_TERM * 2);
            replace(&dir.join("done"), b"", PRIVATE)
        };
        thread::scope(|scope| {
            let slow = scope.spawn(|| exclusively(temp.path(), slow).unwrap().unwrap());
            while !slow.is_finished() {
                exclusively(temp.path(), |_| ()).unwrap();
                thread::sleep(LOCK_POLL);
            }
        });
    }

    #[test]
    fn a_file_in_the_way_is_named_with_the_fix() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for dir in [file.path(), &file.path().join("below")] {
            let error = prepare(dir).unwrap_err().to_string();
            assert!(error.contains(dir.to_str().unwrap()), "{error}");
            assert!(error.contains("a directory") && error.contains("--state-dir"), "{error}");
        }
    }
}
