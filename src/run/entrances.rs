//! The ways in which the command's connections come to a run: its listeners, and capture. All lead
//! into one channel, which the run's own gate serves, or a relay to a running gate.

use std::collections::HashSet;
use std::io;
use std::net::{self, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use nix::unistd::{Uid, geteuid};
use parking_lot::Mutex;
use tokio::io::{AsyncWriteExt, copy, sink};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::proxy::{Entrance, Incoming, warn_of_failed_accept};
use crate::sys::other_process::has_descendant_as;
use crate::sys::socket_owner::SocketOwners;
use crate::throttle::Throttle;

/// How many connections can wait to be served. Further ones wait in the kernel.
const BACKLOG: usize = 64;
/// The pause after a failed accept, which mostly means that descriptors have run out.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);
/// How many connections of other users are looked into, or told of their refusal, at once.
const MAX_STRANGERS: usize = 32;
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(1);
/// This has no body, since the run cannot know whether another user's crawler would store one.
const REFUSAL: &str = "HTTP/1.1 403 Forbidden\r\nCrawlgate-Reason: client_denied\r\n\
    Crawlgate-Detail: this port belongs to another user's `crawlgate run`; start a run of your own\r\n\
    Cache-Control: no-store\r\nContent-Length: 0\r\nConnection: close\r\n\r\n";

#[derive(Clone)]
pub struct Entrances {
    connections: mpsc::Sender<Incoming>,
    runtime: Handle,
}

/// A listening socket of a run.
pub enum Port {
    /// The proxy's port on the machine's loopback, which every user can connect to.
    Shared(net::TcpListener),
    /// A port inside the command's namespace.
    Isolated(net::TcpListener, Entrance),
}

/// Who may use a [`Port::Shared`]: the run's user, and any user that the command changes to.
struct Users {
    owners: SocketOwners,
    admitted: Mutex<HashSet<Uid>>,
    strangers: Arc<Semaphore>,
}

impl Entrances {
    /// Accepts on `ports` until the receiver is dropped. Call this inside the runtime.
    pub fn open(ports: Vec<Port>) -> io::Result<(Self, mpsc::Receiver<Incoming>)> {
        let (connections, receiver) = mpsc::channel(BACKLOG);
        let entrances = Self { connections, runtime: Handle::current() };
        for port in ports {
            let (socket, entrance, users) = match port {
                Port::Isolated(socket, entrance) => (socket, entrance, None),
                Port::Shared(socket) => {
                    let users = Users::of(socket.local_addr()?);
                    (socket, Entrance::Proxy, Some(users))
                }
            };
            socket.set_nonblocking(true)?;
            tokio::spawn(entrances.clone().accept(TcpListener::from_std(socket)?, entrance, users));
        }
        Ok((entrances, receiver))
    }

    /// Takes a connection that was meant for `dialled`. Call this outside the runtime.
    pub(super) fn add_captured(&self, stream: net::TcpStream, dialled: SocketAddr) {
        let register = || {
            let _entered = self.runtime.enter();
            stream.set_nonblocking(true)?;
            io::Result::Ok((stream.peer_addr()?, TcpStream::from_std(stream)?))
        };
        // A connection that cannot be served is closed, which its client sees.
        if let Ok((peer, tcp)) = register() {
            let entrance = Entrance::Site(dialled);
            let _ = self.connections.blocking_send(Incoming { tcp, peer, entrance });
        }
    }

    async fn accept(self, listener: TcpListener, entrance: Entrance, users: Option<Arc<Users>>) {
        loop {
            let accepted = tokio::select! {
                () = self.connections.closed() => return,
                accepted = listener.accept() => accepted,
            };
            let (tcp, peer) = match accepted {
                Ok(accepted) => accepted,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
                Err(error) => {
                    warn_of_failed_accept(&error);
                    sleep(ACCEPT_BACKOFF).await;
                    continue;
                }
            };
            let incoming = Incoming { tcp, peer, entrance: entrance.clone() };
            match &users {
                None => drop(self.connections.send(incoming).await),
                Some(users) => users.admit(incoming, &self.connections).await,
            }
        }
    }
}

impl Users {
    fn of(port: SocketAddr) -> Arc<Self> {
        Arc::new(Self {
            owners: SocketOwners::of_callers(port),
            admitted: Mutex::new([geteuid()].into()),
            strangers: Semaphore::new(MAX_STRANGERS).into(),
        })
    }

    /// Passes the connection on, or refuses it. Other users' connections never delay the run's own.
    async fn admit(self: &Arc<Self>, incoming: Incoming, to: &mpsc::Sender<Incoming>) {
        let user = match self.owners.find(incoming.peer).await {
            Ok(Some(user)) => user,
            // A socket that its client has closed already has no owner, and nobody to answer.
            Ok(None) => return,
            Err(error) => return warn_of_failed_accept(&error),
        };
        if self.admitted.lock().contains(&user) {
            return drop(to.send(incoming).await);
        }
        let Ok(permit) = self.strangers.clone().try_acquire_owned() else { return };
        let (users, to) = (self.clone(), to.clone());
        tokio::spawn(async move {
            if spawn_blocking(move || has_descendant_as(user)).await.unwrap_or(false) {
                users.admitted.lock().insert(user);
                let _ = to.send(incoming).await;
            } else {
                refuse(incoming.tcp, user).await;
            }
            drop(permit);
        });
    }
}

/// The request is not read, so nothing that another user wrote gets into the run's log.
async fn refuse(mut tcp: TcpStream, user: Uid) {
    static WARNINGS: Throttle = Throttle::new(Duration::from_secs(10));
    if WARNINGS.allows() {
        tracing::warn!(
            "refused a connection from user {user}, since this run belongs to another user"
        );
    }
    // Closing with input unread would reset the connection, and destroy the response.
    let answer = async {
        tcp.write_all(REFUSAL.as_bytes()).await?;
        tcp.shutdown().await?;
        copy(&mut tcp, &mut sink()).await
    };
    let _ = timeout(REFUSAL_TIMEOUT, answer).await;
}
