//! `/etc/resolv.conf` and `/etc/hosts`: reading them as glibc does, and telling cheaply whether they
//! have changed. Everything that touches the files blocks.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs, io};

use nix::net::if_::if_nametoindex;
use resolv_conf::{Config, ScopedIp};

const DNS_PORT: u16 = 53;
/// Variables that stand for a last line of resolv.conf, as resolv.conf(5) describes.
const VARIABLES: [(&str, &str); 2] = [("LOCALDOMAIN", "search"), ("RES_OPTIONS", "options")];

pub(super) struct SystemFiles {
    pub resolv_conf: PathBuf,
    pub hosts: PathBuf,
    /// The port of every name server. resolv.conf cannot name one, and tests need their own.
    pub port: u16,
}

pub(super) type Stamps = [Option<Stamp>; 2];

/// A file's stamp changes when it is written, replaced or mounted over, or its link is redirected.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Stamp {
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
        [&self.resolv_conf, &self.hosts].map(|path| {
            let file = fs::metadata(path).ok()?;
            let changed = (file.ctime(), file.ctime_nsec());
            Some(Stamp { device: file.dev(), inode: file.ino(), size: file.size(), changed })
        })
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
        Ok((config, parse_hosts(&read_or_empty(&self.hosts)?)))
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

/// What resolv.conf says, with glibc's defaults and bounds.
pub(super) struct DnsConfig {
    /// There is always at least one server.
    pub servers: Vec<SocketAddr>,
    /// The search domains, without trailing dots.
    pub search: Vec<String>,
    /// How long each server is waited for.
    pub timeout: Duration,
    /// How many times the list of servers is gone through.
    pub attempts: usize,
    /// The file as it was parsed, for the options that need no adjusting.
    pub options: Config,
}

impl DnsConfig {
    /// Unknown and malformed lines are skipped.
    pub fn parse(text: &[u8]) -> Self {
        let (file, _) = Config::parse_with_errors(String::from_utf8_lossy(text).as_bytes());
        let mut servers: Vec<_> = file.nameservers.iter().map(socket_address).collect();
        if servers.is_empty() {
            servers.push((Ipv4Addr::LOCALHOST, DNS_PORT).into());
        }
        let mut domains: Vec<_> = file.get_last_search_or_domain().cloned().collect();
        if file.get_search().is_none() && domains.is_empty() {
            domains.extend(file.get_system_domain());
        }
        let domains = domains.iter().map(|domain| domain.trim_matches('.'));
        Self {
            servers,
            search: domains.filter(|domain| !domain.is_empty()).map(String::from).collect(),
            timeout: Duration::from_secs(file.timeout.clamp(1, 30).into()),
            attempts: file.attempts.clamp(1, 5) as usize,
            options: file,
        }
    }
}

fn socket_address(server: &ScopedIp) -> SocketAddr {
    match server {
        ScopedIp::V6(ip, Some(zone)) => {
            let index = zone.parse().or_else(|_| if_nametoindex(zone.as_str())).unwrap_or(0);
            SocketAddrV6::new(*ip, DNS_PORT, 0, index).into()
        }
        _ => SocketAddr::new(server.into(), DNS_PORT),
    }
}

/// Each name's addresses, in the order of /etc/hosts.
pub(super) type HostsFile = HashMap<Box<str>, Arc<[IpAddr]>>;

/// hickory's reader is not used, because it drops names with an underscore and stops at a byte that
/// is not UTF-8.
fn parse_hosts(bytes: &[u8]) -> HostsFile {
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
    names.into_iter().map(|(name, addresses)| (name.into(), addresses.into())).collect()
}
