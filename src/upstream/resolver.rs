//! DNS, as the system's files configure it.

use std::fs;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use hickory_resolver::TokioResolver;
use hickory_resolver::config::LookupIpStrategy;
use hickory_resolver::net::NetError;
use tokio::time::timeout;

use super::error::{ErrorKind, UpstreamError};
use crate::digest::Sha256;
use crate::target::Host;

/// hickory reads these once, when a resolver is built.
const SYSTEM_FILES: [&str; 2] = ["/etc/resolv.conf", "/etc/hosts"];

pub(super) struct Resolver(ArcSwap<Configured>);

struct Configured {
    files: [Option<Sha256>; 2],
    /// Or why the files cannot be used. Literal addresses work all the same.
    resolver: Result<TokioResolver, String>,
}

impl Resolver {
    pub fn new() -> Self {
        Self(ArcSwap::from_pointee(Configured::new(digest_system_files())))
    }

    /// Starts over, with an empty cache, if the system's files have changed.
    pub fn refresh(&self) {
        let files = digest_system_files();
        if files != self.0.load().files {
            self.0.store(Arc::new(Configured::new(files)));
        }
    }

    /// Gives at least one address.
    pub async fn lookup(&self, host: &Host, limit: Duration) -> Result<Vec<IpAddr>, UpstreamError> {
        let failed =
            |kind, why: &str| UpstreamError::new(kind, format!("cannot resolve {host}: {why}"));
        let configured = self.0.load_full();
        let resolver = configured.resolver.as_ref().map_err(|why| failed(ErrorKind::Dns, why))?;
        let mut addresses: Vec<_> = match timeout(limit, resolver.lookup_ip(host.to_string())).await
        {
            Ok(Ok(found)) => found.iter().collect(),
            Ok(Err(error)) if error.is_no_records_found() => Vec::new(),
            Ok(Err(NetError::Timeout)) | Err(_) => {
                return Err(failed(ErrorKind::DnsTimeout, "the name server did not answer"));
            }
            Ok(Err(error)) => return Err(failed(ErrorKind::Dns, &error.to_string())),
        };
        if addresses.is_empty() {
            return Err(failed(ErrorKind::NoSuchName, "no such name"));
        }
        // A steady order, so that `group_by = "ip"` is not defeated by round-robin answers.
        addresses.sort_unstable();
        Ok(addresses)
    }
}

impl Configured {
    fn new(files: [Option<Sha256>; 2]) -> Self {
        let resolver = TokioResolver::builder_tokio().and_then(|mut builder| {
            builder.options_mut().ip_strategy = LookupIpStrategy::Ipv4AndIpv6;
            builder.build()
        });
        let unusable = |error| format!("the system's resolver settings are unusable ({error})");
        Self { files, resolver: resolver.map_err(unusable) }
    }
}

fn digest_system_files() -> [Option<Sha256>; 2] {
    SYSTEM_FILES.map(|path| fs::read(path).ok().map(|bytes| Sha256::of(&bytes)))
}
