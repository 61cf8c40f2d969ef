//! Quoting for a POSIX shell.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::text::printable;

/// Quotes `word` so that the shell reads back exactly its bytes.
pub fn quote(word: impl AsRef<OsStr>) -> Vec<u8> {
    let word = word.as_ref().as_bytes();
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"%+,-./:@_".contains(byte);
    if !word.is_empty() && word.iter().all(is_plain) {
        return word.into();
    }
    let parts: Vec<_> = word.split(|&byte| byte == b'\'').collect();
    [b"'", &parts.join(&br"'\''"[..])[..], b"'"].concat()
}

/// Like [`quote`], as printable text, for a command that a message suggests.
pub fn shown(word: impl AsRef<OsStr>) -> String {
    printable(&String::from_utf8_lossy(&quote(word))).into_owned()
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn the_shell_reads_back_every_byte() {
        let every_byte: Vec<u8> = (1..=255).collect();
        let words = every_byte.chunks(1).chain([&every_byte[..], b"", b"''", b"$(exit 1)", b"~/a"]);
        let (mut script, mut expected) = (br"printf '%s\0'".to_vec(), Vec::new());
        for word in words {
            script.extend([b" ", &quote(OsStr::from_bytes(word))[..]].concat());
            expected.extend([word, b"\0"].concat());
        }
        let output = Command::new("sh").arg("-c").arg(OsStr::from_bytes(&script)).output().unwrap();
        assert_eq!(output.stdout, expected);
    }
}
