//! `hosts_file`: a list of domains, in the forms in which people keep them.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use super::error::Error;
use super::{files, value};
use crate::digest::Sha256;
use crate::policy::domain;
use crate::policy::pattern::HostPattern;
use crate::target::Host;
use crate::text::clipped;

/// Enough for a million URLs.
const MAX_MIB: u64 = 256;
/// The characters that an error shows of a bad line.
const MAX_SHOWN: usize = 80;

/// Where the patterns of a list came from.
pub struct HostList {
    pub path: PathBuf,
    pub sha256: Sha256,
    /// The line of each pattern.
    pub lines: Vec<usize>,
}

impl HostList {
    /// Adds the file's domains to `patterns`. `unreadable` says where the file was named.
    pub fn read(
        path: &Path,
        patterns: &mut Vec<HostPattern>,
        unreadable: impl FnOnce(String) -> Error,
    ) -> Result<Self, Error> {
        let bytes = files::read_up_to(path, MAX_MIB).map_err(unreadable)?;
        let mut lines = Vec::new();
        for (number, line) in (1..).zip(files::decode(&bytes).lines()) {
            let hosts = parse_line(line).ok_or_else(|| bad_line(path, number, line))?;
            patterns
                .extend(hosts.into_iter().map(HostPattern::domain).inspect(|_| lines.push(number)));
        }
        Ok(Self { path: path.into(), sha256: Sha256::of(&bytes), lines })
    }
}

fn parse_line(line: &str) -> Option<Vec<Host>> {
    // Files that were joined keep their byte-order marks.
    let words = line.trim_start_matches('\u{feff}').split_whitespace();
    let is_comment = |word: &&str| word.starts_with(['#', ';', '!']) || *word == "//";
    match *words.take_while(|word| !is_comment(word)).collect::<Vec<_>>() {
        [] => Some(Vec::new()),
        [word] => Some(vec![parse_word(word)?]),
        [address, ref names @ ..] if is_address(address) => {
            let names = names.iter().filter(|name| !is_this_machine(name));
            names.map(|name| parse_word(name)).collect()
        }
        _ => None,
    }
}

/// A spreadsheet may have put it in quotes.
fn parse_word(word: &str) -> Option<Host> {
    domain::host_of(word.trim_matches('"')).ok()
}

fn is_address(word: &str) -> bool {
    word.split('%').next().is_some_and(|address| address.parse::<IpAddr>().is_ok())
}

/// What a hosts file has at its top: `localhost`, `broadcasthost`, `ip6-allnodes` and the like.
fn is_this_machine(name: &str) -> bool {
    !name.contains('.') || name == "localhost.localdomain" || is_address(name)
}

fn bad_line(path: &Path, number: usize, line: &str) -> Error {
    let message = format!(
        "{} names no domain; write one to a line, as in shop.example, https://shop.example/ or \
         0.0.0.0 shop.example, and start a comment with #",
        value::quote(&clipped(line.trim(), MAX_SHOWN))
    );
    Error::at_line(number, message).in_file(Some(path))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_read_as_people_write_them() {
        for (line, expected) in [
            ("", ""),
            ("  # a comment", ""),
            ("! Title: a list", ""),
            ("Shop.Example. # asked on 3 May", "shop.example"),
            ("shop.example#asked", "shop.example"),
            ("\u{feff}\"bücher.example\"", "xn--bcher-kva.example"),
            ("*.shop.example", "shop.example"),
            (".shop.example", "shop.example"),
            ("HTTPS://user@shop.example:8443/a?b=http://c.example", "shop.example"),
            ("shop.example/login?next=https://c.example/", "shop.example"),
            ("0.0.0.0\ta.example b.example ; two", "a.example b.example"),
            ("127.0.0.1 localhost localhost.localdomain", ""),
            ("fe80::1%lo0 localhost", ""),
            ("0.0.0.0 0.0.0.0", ""),
            ("192.0.2.7", "192.0.2.7"),
            ("2001:db8::1", "[2001:db8::1]"),
        ] {
            let hosts: Vec<_> = parse_line(line).unwrap().iter().map(Host::to_string).collect();
            assert_eq!(hosts.join(" "), expected, "{line}");
        }
    }

    #[test]
    fn a_line_that_could_be_misread_is_refused() {
        for line in [
            "a.example b.example",
            "1,a.example",
            "||a.example^",
            "*",
            "img*.example",
            "10.0.0.0/8",
            "17",
        ] {
            assert_eq!(parse_line(line), None, "{line}");
        }
    }
}
