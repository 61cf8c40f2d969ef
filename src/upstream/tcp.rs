//! A TCP connection to whichever of a host's addresses answers.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::error::{ErrorKind, UpstreamError};

/// The head start of each address over the next (RFC 8305, section 5).
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);
const MAX_ATTEMPTS: usize = 6;

/// Races the addresses, so that one that swallows packets does not use up the whole time-out.
pub(super) async fn connect_any(addresses: &[SocketAddr]) -> Result<TcpStream, UpstreamError> {
    if let [only] = addresses {
        return connect(*only).await;
    }
    let (v4, v6): (Vec<_>, Vec<_>) = addresses.iter().copied().partition(SocketAddr::is_ipv4);
    let mut untried = (0..addresses.len())
        .flat_map(|i| [v4.get(i).copied(), v6.get(i).copied()])
        .flatten()
        .take(MAX_ATTEMPTS);
    let mut attempts = JoinSet::new();
    let mut first_error = None;
    loop {
        let started = untried.next().map(|address| attempts.spawn(connect(address))).is_some();
        tokio::select! {
            ended = attempts.join_next() => match ended {
                Some(Ok(Ok(stream))) => return Ok(stream),
                Some(Ok(Err(error))) => first_error = first_error.or(Some(error)),
                Some(Err(_)) | None => break,
            },
            () = sleep(ATTEMPT_DELAY), if started => {}
        }
    }
    Err(first_error
        .unwrap_or_else(|| UpstreamError::new(ErrorKind::Unroutable, "no address to dial")))
}

async fn connect(address: SocketAddr) -> Result<TcpStream, UpstreamError> {
    let connected = TcpStream::connect(address).await;
    connected
        .and_then(|stream| stream.set_nodelay(true).map(|()| stream))
        .map_err(|error| UpstreamError::during(&format!("connecting to {address}"), &error))
}
