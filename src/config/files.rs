//! Where settings and state are found, and how a text file is read however it was saved.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::path::{self, Path, PathBuf};
use std::{env, fs};

use super::error::Error;
use crate::text;

pub const SYSTEM_SETTINGS: &str = "/etc/crawlgate/crawlgate.toml";
/// Where the service keeps its state.
pub const SERVICE_STATE: &str = "/var/lib/crawlgate";
/// Enough for a block list of a million hosts, and a bound for a path that names a device.
const MAX_MIB: u64 = 64;

/// The settings file when `--config` is not given. `var` reads the environment.
pub fn find_settings(var: impl Fn(&'static str) -> Option<OsString>) -> Option<PathBuf> {
    if let Some(file) = var("CRAWLGATE_CONFIG").filter(|file| !file.is_empty()) {
        return Some(file.into());
    }
    // A home that cannot be entered is usually another user's, left over from `su`. The system's
    // file is skipped only if it is known to be absent: defaults must not replace it unnoticed.
    let is_absent = |error: io::Error| error.kind() == io::ErrorKind::NotFound;
    xdg_dir(&var, "XDG_CONFIG_HOME", ".config")
        .map(|dir| dir.join("crawlgate.toml"))
        .filter(|file| file.symlink_metadata().is_ok())
        .or_else(|| {
            (!fs::symlink_metadata(SYSTEM_SETTINGS).is_err_and(is_absent))
                .then(|| SYSTEM_SETTINGS.into())
        })
}

/// The state directory when neither `--state-dir` nor `state_dir` gives one.
pub fn find_state_dir(var: impl Fn(&'static str) -> Option<OsString>) -> Result<PathBuf, Error> {
    // systemd joins a unit's state directories with colons.
    var("STATE_DIRECTORY")
        .and_then(|dirs| path::absolute(env::split_paths(&dirs).next()?).ok())
        .or_else(|| xdg_dir(&var, "XDG_STATE_HOME", ".local/state"))
        .ok_or_else(|| Error::new("there is no home directory to keep state in; pass --state-dir"))
}

pub fn absolute(path: &Path) -> Result<PathBuf, Error> {
    path::absolute(path).map_err(|cause| {
        Error::new(format!("cannot resolve {path:?}: {cause}; give an absolute path"))
    })
}

/// The error gives the cause and the fix, but not the path.
pub fn read(path: &Path) -> Result<Vec<u8>, String> {
    read_up_to(path, MAX_MIB)
}

pub fn read_up_to(path: &Path, max_mib: u64) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    match File::open(path).and_then(|file| file.take(max_mib << 20).read_to_end(&mut bytes)) {
        Ok(size) if (size as u64) < max_mib << 20 => Ok(bytes),
        Ok(_) => Err(format!("the file is not under {max_mib} MiB; check the path")),
        Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => Err(format!(
            "cannot read the file: {cause}; let this user read it, or run as its owner"
        )),
        Err(cause) => Err(format!("cannot read the file: {cause}; check the path")),
    }
}

/// The file's text with LF line ends. Malformed bytes become U+FFFD, which does no harm in a
/// comment and is refused in a value.
pub fn decode(bytes: &[u8]) -> String {
    text::decode(bytes).trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n")
}

/// Our directory under an XDG base directory. The specification ignores relative paths.
fn xdg_dir(
    var: impl Fn(&'static str) -> Option<OsString>,
    name: &'static str,
    under_home: &str,
) -> Option<PathBuf> {
    let dir = |name| var(name).map(PathBuf::from).filter(|dir| dir.is_absolute());
    let home = || dir("HOME").or_else(env::home_dir).filter(|dir| dir.is_absolute());
    Some(dir(name).or_else(|| Some(home()?.join(under_home)))?.join("crawlgate"))
}
