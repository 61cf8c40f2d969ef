//! A host's addresses, of which one family's may still be on their way.

use std::net::SocketAddr;
use std::pin::pin;

use tokio::net::TcpStream;

use super::error::UpstreamError;
use super::resolver::{Found, LateAddresses};
use super::tcp::connect_any;
use crate::policy::address::is_public;

#[derive(Clone, Debug)]
pub(super) struct Addresses {
    /// Never empty.
    pub known: Vec<SocketAddr>,
    /// With the port that they are dialled at.
    late: Option<(LateAddresses, u16)>,
    public_only: bool,
}

impl Addresses {
    pub fn of(found: Found, port: u16) -> Self {
        let known = found.addresses.iter().map(|&ip| SocketAddr::new(ip, port)).collect();
        Self { known, late: found.late.map(|late| (late, port)), public_only: false }
    }

    /// Leaves out those that are not public, late ones too. None if no known one is left.
    pub fn only_public(mut self) -> Option<Self> {
        self.known.retain(|address| is_public(address.ip()));
        (!self.known.is_empty()).then_some(Self { public_only: true, ..self })
    }

    /// Waits for the addresses that are not among the known ones.
    pub async fn late(&self) -> Vec<SocketAddr> {
        let Some((late, port)) = self.late.clone() else { return Vec::new() };
        let all = late.all().await;
        let all = all
            .iter()
            .filter(|&&ip| !self.public_only || is_public(ip))
            .map(|&ip| SocketAddr::new(ip, port));
        all.filter(|address| !self.known.contains(address)).collect()
    }

    /// Dials the known addresses, and as soon as they come, the late ones that `may_dial` accepts.
    pub async fn connect(
        &self,
        may_dial: impl Fn(SocketAddr) -> bool,
    ) -> Result<(TcpStream, SocketAddr), UpstreamError> {
        let mut known = pin!(connect_any(&self.known));
        if self.late.is_none() {
            return known.await;
        }
        let mut late = Box::pin(async {
            let mut late = self.late().await;
            late.retain(|&address| may_dial(address));
            connect_any(&late).await
        });
        tokio::select! {
            dialled = &mut known => match dialled {
                Ok(connected) => Ok(connected),
                Err(error) => late.await.map_err(|_| error),
            },
            dialled = &mut late => match dialled {
                Ok(connected) => Ok(connected),
                Err(_) => known.await,
            },
        }
    }
}

impl From<Vec<SocketAddr>> for Addresses {
    fn from(known: Vec<SocketAddr>) -> Self {
        Self { known, late: None, public_only: false }
    }
}
