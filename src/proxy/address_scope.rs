//! Which site the requests inside a CONNECT to an IP address are for. Clients that resolve names
//! themselves connect that way, and name the site only in TLS and in Host.

use std::net::IpAddr;

use parking_lot::Mutex;

use crate::gate::{Refusal, RequestContext, check_connect_address};
use crate::target::{Host, Origin};

pub struct AddressScope {
    /// The origin of the CONNECT, whose host is `address`.
    connected: Origin,
    address: IpAddr,
    /// The name in the client's TLS hello. A request may then give no other name.
    server_name: Option<Host>,
    /// The name that was last found to lead to the address.
    confirmed: Mutex<Option<Host>>,
}

impl AddressScope {
    /// Returns `None` if the CONNECT is to a name.
    pub fn new(connected: &Origin, server_name: Option<Host>) -> Option<Box<Self>> {
        let Host::Ip(address) = connected.host else { return None };
        let connected = connected.clone();
        Some(Box::new(Self { connected, address, server_name, confirmed: Mutex::default() }))
    }

    /// The origin of a request that names `authority`. The caller must still refuse a request whose
    /// authority is not that origin's.
    pub fn origin(&self, authority: Option<&str>) -> Origin {
        let named = authority.and_then(|it| Origin::parse(self.connected.scheme, it).ok());
        let host = match (named.map(|it| it.host), &self.server_name) {
            (Some(Host::Ip(_)), _) | (None, None) => self.connected.host.clone(),
            (_, Some(name)) => name.clone(),
            (Some(name), None) => name,
        };
        Origin { host, ..self.connected.clone() }
    }

    /// Refuses a request for a name that does not lead to the address.
    pub async fn check(&self, context: &mut RequestContext) -> Result<(), Refusal> {
        if context.target().origin == self.connected {
            return Ok(());
        }
        let mut confirmed = self.confirmed.lock().clone();
        let checked = check_connect_address(context, self.address, &mut confirmed).await;
        *self.confirmed.lock() = confirmed;
        checked
    }
}
