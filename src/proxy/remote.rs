//! Handing connections on to a gate in another process, for a `run` that has no gate of its own.
//!
//! That gate sees an ordinary proxy client. A connection that was made directly to a site reaches
//! it as a CONNECT to that site, inside which a gate serves both TLS and plain HTTP.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use tokio::io::copy_bidirectional;
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::{Semaphore, mpsc};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_util::either::Either;

use super::destination;
use super::incoming::{Entrance, Incoming};
use super::stream::ClientStream;
use crate::config::Parent;
use crate::tls::ListenerClient;
use crate::upstream;

/// The most connections that are relayed at once, which is the default of `limits.connections`.
/// Further connections wait to be accepted.
const MAX_CONNECTIONS: usize = 20_000;
/// How long a client has to name its site. This is the default of `limits.idle_timeout`, since
/// browsers connect ahead of need.
const NAMING_TIMEOUT: Duration = Duration::from_mins(2);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// Relays each connection to `gate` until the channel closes, inside `tls` and from the address
/// `source` if those are given.
pub async fn relay_to(
    gate: Parent,
    tls: Option<ListenerClient>,
    source: Option<IpAddr>,
    mut connections: mpsc::Receiver<Incoming>,
) {
    let gate = Arc::new(gate);
    let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(permit) = room.clone().acquire_owned().await
        && let Some(incoming) = connections.recv().await
    {
        let (gate, tls) = (gate.clone(), tls.clone());
        tokio::spawn(async move {
            if let Err(error) = relay(&gate, tls, source, incoming).await {
                let Parent { host, port, .. } = &*gate;
                warn_throttled!(
                    "a connection did not get through the gate at {host}:{port}: {error}"
                );
            }
            drop(permit);
        });
    }
}

async fn relay(
    gate: &Parent,
    tls: Option<ListenerClient>,
    source: Option<IpAddr>,
    Incoming { tcp, entrance, .. }: Incoming,
) -> anyhow::Result<()> {
    let _ = tcp.set_nodelay(true);
    let mut client = ClientStream::new(tcp, NAMING_TIMEOUT);
    let site = match entrance {
        Entrance::Proxy | Entrance::TlsProxy => None,
        Entrance::Site(dialled) => {
            Some(destination::of(&mut client, dialled, NAMING_TIMEOUT).await)
        }
        Entrance::Service(origin) => Some(*origin),
    };
    let connecting = async {
        let address = format!("{}:{}", gate.host, gate.port).parse()?;
        let stream = match source {
            None => TcpStream::connect(address).await?,
            Some(source) => {
                let socket = TcpSocket::new_v4()?;
                socket.bind((source, 0).into())?;
                socket.connect(address).await?
            }
        };
        stream.set_nodelay(true)?;
        let stream = match tls {
            Some(ListenerClient { config, name }) => {
                Either::Right(Box::new(TlsConnector::from(config).connect(name, stream).await?))
            }
            None => Either::Left(stream),
        };
        anyhow::Ok(match &site {
            Some(site) => Either::Left(upstream::tunnel_through_gate(gate, stream, site).await?),
            None => Either::Right(stream),
        })
    };
    let connected = timeout(CONNECT_TIMEOUT, connecting).await;
    let mut stream = connected.context("the gate did not answer in time")??;
    client.lift_timeout();
    // The client and the gate each learn of a broken connection by themselves.
    let _ = copy_bidirectional(&mut client, &mut stream).await;
    Ok(())
}
