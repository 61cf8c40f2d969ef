//! Who sent a request, and which `[[client]]` that is.

use std::net::IpAddr;
use std::sync::Arc;

use super::refusal::Refusal;
use crate::config::Settings;
use crate::policy::client::{AuthError, Client, Credentials};

#[derive(Clone)]
pub struct Caller {
    /// Canonical: an IPv4 caller on a dual-stack listener is IPv4 here.
    pub address: IpAddr,
    /// The address and port, formatted once for all the records of a connection.
    pub peer: Arc<str>,
    /// Unique among the client connections of this process.
    pub connection: u64,
    pub listener: ListenerKind,
    pub credentials: Option<Credentials>,
}

/// The kind of listener that accepted a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListenerKind {
    Proxy,
    /// The caller believes that it is talking to the site.
    Transparent,
}

impl Caller {
    pub(super) fn identify(&self, settings: &Settings) -> Result<Arc<Client>, Refusal> {
        match (settings.identify(self.address, self.credentials.as_ref()), self.listener) {
            (Ok(client), _) => Ok(client.clone()),
            (Err(AuthError::AuthRequired), ListenerKind::Proxy) => Err(Refusal::AuthRequired),
            (Err(_), _) => Err(Refusal::ClientDenied),
        }
    }
}
