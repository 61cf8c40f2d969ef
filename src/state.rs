//! The state directory, which holds the CA, the store, the overrides and by default the audit log.
//! Files there are made through this module, which gives each its mode and its owner.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::process;

use nix::libc::{O_DIRECTORY, O_NOFOLLOW};
use nix::unistd::{AccessFlags, access, geteuid};

/// The mode of a file that only its owner may read.
pub const PRIVATE: u32 = 0o600;
/// The mode of a file that every user may read.
pub const PUBLIC: u32 = 0o644;
/// Crawlers run as other users and need the CA certificate, so each file has its own mode.
const DIRECTORY_MODE: u32 = 0o755;
const PRIVATE_DIRECTORY_MODE: u32 = 0o700;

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

/// Keeps other processes from making or moving files in `dir` until the result is dropped.
pub fn lock(dir: &Path) -> Result<File, Error> {
    // The lock is on a private file, since any user could lock the directory itself, and keep it.
    let path = dir.join(".lock");
    create(&path, PRIVATE)
        .or_else(|error| match error.kind() {
            io::ErrorKind::AlreadyExists => OpenOptions::new().write(true).open(&path),
            _ => Err(error),
        })
        .and_then(|file| file.lock().map(|()| file))
        .map_err(|cause| Error { dir: dir.into(), cause })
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

fn replace_with(
    path: &Path,
    mode: u32,
    write: impl FnOnce(File) -> io::Result<()>,
) -> io::Result<()> {
    let new = path.with_added_extension(format!("{}.new", process::id()));
    // A crash may have left a file of this name.
    let _ = fs::remove_file(&new);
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
    fn a_file_in_the_way_is_named_with_the_fix() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for dir in [file.path(), &file.path().join("below")] {
            let error = prepare(dir).unwrap_err().to_string();
            assert!(error.contains(dir.to_str().unwrap()), "{error}");
            assert!(error.contains("a directory") && error.contains("--state-dir"), "{error}");
        }
    }
}
