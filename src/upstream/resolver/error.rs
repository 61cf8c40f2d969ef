//! Why a name has no addresses.

use std::io;
use std::net::IpAddr;

use nix::errno::Errno;

use crate::upstream::error::{ErrorKind, UpstreamError};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum LookupError {
    /// NXDOMAIN.
    #[error("no such name")]
    NoSuchName,
    /// The name exists, but not with a record of the type that was asked for.
    #[error("no such name has an address")]
    NoAddress,
    #[error("the name server did not answer")]
    Timeout,
    #[error("the name server {0} in /etc/resolv.conf {1}")]
    Server(IpAddr, String),
    /// The gate's own failure, which says nothing about the name.
    #[error("{0}")]
    Exhausted(String),
}

impl LookupError {
    pub fn io(server: IpAddr, error: &io::Error) -> Self {
        match error.raw_os_error().map(Errno::from_raw) {
            Some(Errno::EMFILE | Errno::ENFILE | Errno::ENOBUFS) => {
                Self::Exhausted(error.to_string())
            }
            _ => Self::Server(server, format!("cannot be asked: {error}")),
        }
    }

    /// Whether this is a name server's answer, as opposed to the lack of one.
    pub fn is_answer(&self) -> bool {
        matches!(self, Self::NoSuchName | Self::NoAddress)
    }

    pub fn about(&self, name: &str) -> UpstreamError {
        let kind = match self {
            Self::NoSuchName | Self::NoAddress => ErrorKind::NoSuchName,
            Self::Timeout => ErrorKind::DnsTimeout,
            Self::Server(..) => ErrorKind::Dns,
            Self::Exhausted(_) => ErrorKind::Exhausted,
        };
        UpstreamError::new(kind, format!("cannot resolve {name}: {self}"))
    }
}
