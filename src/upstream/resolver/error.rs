//! Why a name has no addresses.

use std::io;
use std::net::{IpAddr, SocketAddr};

use crate::upstream::addresses::connect_error;
use crate::upstream::error::{ErrorKind, UpstreamError};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LookupError {
    /// The name server answered NXDOMAIN.
    #[error("no such name")]
    NoSuchName,
    /// The name exists, but not with a record of the type that was asked for.
    #[error("no such name, or it has no address")]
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
    pub fn io(server: SocketAddr, error: &io::Error) -> Self {
        match connect_error(server, error) {
            UpstreamError { kind: ErrorKind::Exhausted, cause } => Self::Exhausted(cause),
            _ => Self::Server(server.ip(), format!("cannot be asked: {error}")),
        }
    }

    pub fn too_many() -> Self {
        Self::Exhausted("too many names are being looked up".into())
    }

    pub fn is_exhausted(&self) -> bool {
        matches!(self, Self::Exhausted(_))
    }

    /// Chooses between two failures. A shortage at the gate wins, so that the name is not blamed.
    pub fn if_exhausted_or(self, other: Self) -> Self {
        if self.is_exhausted() { self } else { other }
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
