//! A host's addresses, of which one family's may still be on their way.

use std::net::SocketAddr;
use std::pin::pin;

use tokio::net::TcpStream;

use super::error::UpstreamError;
use super::resolver::{Found, LateAddresses};
use super::tcp::connect_any;

#[derive(Clone, Debug)]
pub(super) struct Addresses {
    /// Never empty. To dial only some of these, make new `Addresses` from them: that leaves out the
    /// late ones.
    pub known: Vec<SocketAddr>,
    /// With the port that they are dialled at.
    late: Option<(LateAddresses, u16)>,
}

impl Addresses {
    pub fn of(found: Found, port: u16) -> Self {
        let known = found.addresses.iter().map(|&ip| SocketAddr::new(ip, port)).collect();
        Self { known, late: found.late.map(|late| (late, port)) }
    }

    /// Waits for the addresses that are not among the known ones.
    pub async fn late(&self) -> Vec<SocketAddr> {
        let Some((late, port)) = self.late.clone() else { return Vec::new() };
        let all = late.all().await;
        let all = all.iter().map(|&ip| SocketAddr::new(ip, port));
        all.filter(|address| !self.known.contains(address)).collect()
    }

    /// Dials the known addresses, and as soon as they come, the late ones that `may_dial` accepts.
    pub async fn connect(
        &self,
        may_dial: impl Fn(SocketAddr) -> bool,
    ) -> Result<TcpStream, UpstreamError> {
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
                Ok(stream) => Ok(stream),
                Err(error) => late.await.map_err(|_| error),
            },
            dialled = &mut late => match dialled {
                Ok(stream) => Ok(stream),
                Err(_) => known.await,
            },
        }
    }
}

impl From<Vec<SocketAddr>> for Addresses {
    fn from(known: Vec<SocketAddr>) -> Self {
        Self { known, late: None }
    }
}
