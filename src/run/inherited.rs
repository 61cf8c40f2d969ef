//! Lists of options and of folders that a command inherits, and that the gate must add to.
//!
//! The user's entries are kept. Those of an earlier `run` or `env` are dropped, since their files may
//! be gone, and so that a second `eval` changes nothing.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

/// How the names of the trust files that go into such lists begin.
pub const PREFIX: &str = "crawlgate-";

/// Splits options as the JVM and Chromium do, at white space outside quotes. The quotes are kept.
pub fn words(options: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut open_quote = None;
    let ends_word = move |&byte: &u8| {
        match (open_quote, byte) {
            (None, b'"' | b'\'') => open_quote = Some(byte),
            (Some(quote), _) if quote == byte => open_quote = None,
            _ => {}
        }
        open_quote.is_none() && byte.is_ascii_whitespace()
    };
    options.split(ends_word).filter(|word| !word.is_empty())
}

/// The name and the value of an option such as `-Dname="value"`, without any quotes.
pub fn name_and_value(word: &[u8]) -> (String, String) {
    let word = String::from_utf8_lossy(word).replace(['"', '\''], "");
    let (name, value) = word.split_once('=').unwrap_or((&word, ""));
    (name.into(), value.into())
}

/// Where in a list of folders the gate's own takes effect.
pub enum Position {
    First,
    Last,
}

/// The variable `name`, a list of folders, with the gate's `folder` added. The list `default`
/// stands in for a variable that is not set.
pub fn folders_with(
    name: &str,
    default: &[&str],
    folder: &Path,
    position: Position,
) -> Option<(String, OsString)> {
    let mut folders: Vec<PathBuf> = match env::var_os(name) {
        None => default.iter().map(PathBuf::from).collect(),
        Some(list) if list.is_empty() => Vec::new(),
        Some(list) => env::split_paths(&list).filter(|it| !is_like(it, folder)).collect(),
    };
    match position {
        Position::First => folders.insert(0, folder.into()),
        Position::Last => folders.push(folder.into()),
    }
    let list = env::join_paths(folders).inspect_err(|_| {
        tracing::warn!(
            "{name} cannot hold {folder:?}, so some clients will not trust the gate; \
             name a --state-dir without a colon"
        );
    });
    Some((name.into(), list.ok()?))
}

/// Whether `path` is a trust file of the same kind as `ours`: the names differ only in their hashes.
pub fn is_like(path: &Path, ours: &Path) -> bool {
    fn kind(path: &Path) -> Option<&str> {
        Some(path.file_name()?.to_str()?.strip_prefix(PREFIX)?.rsplit_once('-')?.0)
    }
    path.extension() == ours.extension() && kind(path) == kind(ours)
}
