//! Accepting connections.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::connection::ClientConnection;
use super::dispatch;
use super::state::Proxy;
use super::warn::warn_throttled;
use crate::gate::ListenerKind;

/// The pause after a failed accept, which mostly means that descriptors have run out.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

impl Proxy {
    /// Serves `socket` until the drain.
    pub fn listen(
        self: &Arc<Self>,
        socket: std::net::TcpListener,
        kind: ListenerKind,
    ) -> io::Result<()> {
        socket.set_nonblocking(true)?;
        self.tasks.spawn(self.clone().accept(TcpListener::from_std(socket)?, kind));
        Ok(())
    }

    async fn accept(self: Arc<Self>, listener: TcpListener, kind: ListenerKind) {
        let mut connections = JoinSet::new();
        let mut stopping = pin!(self.stopping.cancelled());
        loop {
            let accepted = tokio::select! {
                biased;
                () = &mut stopping => break,
                Some(_) = connections.join_next() => continue,
                accepted = listener.accept() => accepted,
            };
            match accepted {
                Ok((tcp, peer)) => {
                    if let Some(connection) = ClientConnection::new(&self, peer, kind) {
                        connections.spawn(dispatch::serve_connection(connection, tcp));
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    warn_throttled!("cannot accept connections for now: {error}");
                    sleep(ACCEPT_BACKOFF).await;
                }
            }
        }
        drop(listener);
        let drained = async { while connections.join_next().await.is_some() {} };
        self.stopped.run_until_cancelled(drained).await;
        connections.shutdown().await;
    }
}
