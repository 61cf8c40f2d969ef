//! Bytes relayed both ways unread: WebSockets, and tunnels to sites that are not intercepted.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split};
use tokio::time::sleep;

use super::session::Upgrade;
use crate::gate::Exchange;

const CHUNK: usize = 16 * 1024;

/// Relays a WebSocket. `ahead` is what the client sent before it was told of the switch.
pub async fn upgraded(client: impl AsyncRead + AsyncWrite, ahead: &[u8], upgrade: Upgrade) {
    let Upgrade { site, mut exchange } = upgrade;
    let (from_client, to_client) = split(client);
    match site.await {
        Ok(site) => {
            let client = tokio::io::join(ahead.chain(from_client), to_client);
            both_ways(client, TokioIo::new(site), exchange).await;
        }
        Err(error) => exchange.failed(format!("the upgrade failed: {error}")),
    }
}

/// Relays until both sides have closed, one fails, or neither has spoken for `limits.idle_timeout`.
pub async fn both_ways(
    client: impl AsyncRead + AsyncWrite,
    site: impl AsyncRead + AsyncWrite,
    exchange: Box<Exchange>,
) {
    let idle_timeout = exchange.config().settings.limits.idle_timeout;
    let mut tally = Tally { exchange, up: AtomicU64::new(0), down: AtomicU64::new(0) };
    let Tally { exchange, up, down } = &mut tally;
    let ((from_client, to_client), (from_site, to_site)) = (split(client), split(site));
    let relaying = async {
        tokio::try_join!(one_way(from_client, to_site, up), one_way(from_site, to_client, down))
    };
    let idle = async {
        let moved = || up.load(Relaxed) + down.load(Relaxed);
        let mut before = None;
        while before.replace(moved()) != Some(moved()) {
            sleep(idle_timeout).await;
        }
    };
    tokio::select! {
        ended = relaying => match ended {
            Ok(_) => exchange.complete(),
            Err(error) => exchange.failed(format!("the relay broke off: {error}")),
        },
        () = idle => exchange.failed("closed after limits.idle_timeout"),
    }
}

async fn one_way(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    moved: &AtomicU64,
) -> io::Result<()> {
    let mut chunk = Vec::with_capacity(CHUNK);
    loop {
        chunk.clear();
        match from.read_buf(&mut chunk).await {
            Ok(0) => break,
            // TLS that was closed without close_notify.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => break,
            read => moved.fetch_add(read? as u64, Relaxed),
        };
        to.write_all(&chunk).await?;
        to.flush().await?;
    }
    // The other side may have gone already, which is no fault at the end.
    let _ = to.shutdown().await;
    Ok(())
}

/// Hands the count to the exchange however the relay ends, a drain's deadline included.
struct Tally {
    exchange: Box<Exchange>,
    up: AtomicU64,
    down: AtomicU64,
}

impl Drop for Tally {
    fn drop(&mut self) {
        self.exchange.count(*self.down.get_mut());
    }
}
