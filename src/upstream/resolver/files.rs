//! Reading the system's files, and telling cheaply whether they have changed. All of it blocks.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use super::config::{DNS_PORT, DnsConfig};
use super::hosts::HostsFile;

/// Variables that stand for a last line of resolv.conf, as resolv.conf(5) describes.
const VARIABLES: [(&str, &str); 2] = [("LOCALDOMAIN", "search"), ("RES_OPTIONS", "options")];

pub(super) struct SystemFiles {
    pub resolv_conf: PathBuf,
    pub hosts: PathBuf,
    /// Of every name server, since resolv.conf cannot name one.
    pub port: u16,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Stamps([Option<Stamp>; 2]);

/// Differs once a file is written, replaced or mounted over, or a link leads to another.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Stamp {
    device: u64,
    inode: u64,
    size: u64,
    changed: (i64, i64),
}

impl Default for SystemFiles {
    fn default() -> Self {
        Self { resolv_conf: "/etc/resolv.conf".into(), hosts: "/etc/hosts".into(), port: DNS_PORT }
    }
}

impl SystemFiles {
    pub fn stamps(&self) -> Stamps {
        Stamps([&self.resolv_conf, &self.hosts].map(|path| {
            let file = fs::metadata(path).ok()?;
            let changed = (file.ctime(), file.ctime_nsec());
            Some(Stamp { device: file.dev(), inode: file.ino(), size: file.size(), changed })
        }))
    }

    /// Fails only for a reason that may pass, such as a lack of descriptors.
    pub fn read(&self) -> io::Result<(DnsConfig, HostsFile)> {
        let mut text = read_or_empty(&self.resolv_conf)?;
        for (variable, keyword) in VARIABLES {
            if let Ok(value) = env::var(variable) {
                text.extend(format!("\n{keyword} {value}").bytes());
            }
        }
        let mut config = DnsConfig::parse(&text);
        config.servers.iter_mut().for_each(|server| server.set_port(self.port));
        Ok((config, HostsFile::parse(&read_or_empty(&self.hosts)?)))
    }
}

/// As in glibc, a file that is missing or forbidden counts as empty.
fn read_or_empty(path: &Path) -> io::Result<Vec<u8>> {
    if !path.is_file() {
        return Ok(Vec::new());
    }
    fs::read(path).or_else(|error| match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied => Ok(Vec::new()),
        _ => Err(error),
    })
}
