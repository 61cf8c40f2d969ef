//! An open HTTP connection, and which requests may use it.

use std::sync::Arc;

use http::HeaderValue;

use super::resolver::NameScope;
use super::sender::Sender;
use crate::target::Origin;

pub(super) struct Connection {
    pub origin: Origin,
    pub scope: NameScope,
    pub sender: Sender,
    pub peer: Peer,
    /// Of the [`Upstream`](super::Upstream) that made it.
    pub generation: u64,
    /// The caller that has authenticated on it, and that alone may use it from then on.
    pub owner: Option<CallerId>,
}

/// Who reads the requests on a connection.
pub(super) enum Peer {
    /// The site, directly or at the end of a tunnel.
    Site,
    /// An HTTP parent proxy, which takes absolute URLs.
    Parent { authorization: Option<HeaderValue> },
}

/// What a request needs of its connection.
#[derive(Clone, Debug, Default)]
pub struct ConnectOptions {
    /// For an upgrade, which exists only in HTTP/1.1, or a site whose HTTP/2 has failed.
    pub http1_only: bool,
    /// Not from the pool, since a connection has just failed this request.
    pub fresh: bool,
    /// The request has been repeated because the site did not process it.
    pub was_unprocessed: bool,
    /// None for the gate's own fetches.
    pub caller: Option<CallerId>,
}

/// One `[[client]]` on one connection to the gate.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CallerId {
    pub connection: u64,
    pub client: Option<Arc<str>>,
}
