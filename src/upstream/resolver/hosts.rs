//! `/etc/hosts`. hickory's reader drops names with an underscore, and stops at a byte that is not
//! UTF-8.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

/// Each name's addresses, in the order of the file.
#[derive(Default)]
pub(super) struct HostsFile(HashMap<Box<str>, Arc<[IpAddr]>>);

impl HostsFile {
    pub fn parse(bytes: &[u8]) -> Self {
        let text = String::from_utf8_lossy(bytes).to_ascii_lowercase();
        let mut names = HashMap::<&str, Vec<IpAddr>>::new();
        for line in text.trim_start_matches('\u{feff}').lines() {
            let mut words = line.split_once('#').map_or(line, |it| it.0).split_ascii_whitespace();
            let Some(Ok(address)) = words.next().map(str::parse) else { continue };
            for name in words {
                let addresses = names.entry(name.trim_end_matches('.')).or_default();
                if !addresses.contains(&address) {
                    addresses.push(address);
                }
            }
        }
        Self(names.into_iter().map(|(name, addresses)| (name.into(), addresses.into())).collect())
    }

    pub fn get(&self, name: &str) -> Option<Arc<[IpAddr]>> {
        self.0.get(name).cloned()
    }
}
