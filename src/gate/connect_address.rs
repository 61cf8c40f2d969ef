//! A CONNECT to an IP address, inside which the client names a site.
//!
//! The request is the named site's in every respect, but only if the name resolves to that address.
//! The client so gets nothing that a CONNECT to the name would not have given it.

use std::net::IpAddr;

use super::context::RequestContext;
use super::request::PolicyRequest;
use crate::policy::address::{is_placeholder, shares_loopback};
use crate::policy::site::Treatment;
use crate::policy::verdict::{Reason, Refusal};
use crate::target::{Host, Origin, Target};

/// Refuses a request for a name unless the name leads to `address`. `confirmed` is the name that has
/// last passed on the same connection. It is not looked up again, so that an open connection
/// outlasts a change in DNS, as a direct one does.
pub async fn check_connect_address(
    context: &mut RequestContext,
    address: IpAddr,
    confirmed: &mut Option<Host>,
) -> Result<(), Refusal> {
    let request = context.policy()?;
    let (settings, origin) = (&request.config.settings, &request.target.origin);
    check_blocks(request, address)?;
    if confirmed.as_ref() == Some(&origin.host) || is_placeholder(address) || settings.is_offline()
    {
        return Ok(());
    }
    let upstream = request.config.upstream();
    let is_passthrough = request.treatment.is_passthrough();
    let route =
        upstream.route_without_parent(origin, shares_loopback(request.caller), is_passthrough);
    if !route.await?.leads_to(address).await.map_err(|error| Refusal::from(&error))? {
        let why = format!(
            "the CONNECT is to {address} and the request is for {}, but the gate does not resolve \
             that name to that address; put the name in the CONNECT",
            origin.host
        );
        return Err(Refusal::new(Reason::HostMismatch, why).governed_by("upstream.hosts"));
    }
    *confirmed = Some(origin.host.clone());
    Ok(())
}

/// A name out of scope, or a block of the name or of the address, refuses the request before any
/// query to a name server.
fn check_blocks(request: PolicyRequest<'_, '_>, address: IpAddr) -> Result<(), Refusal> {
    let PolicyRequest { config, overrides, target, kind, .. } = request;
    let origin = Origin { host: Host::Ip(address), ..target.origin.clone() };
    let at_address = Target { origin, path: target.path.clone() };
    // A list of allowed names ends by blocking `*`, which says nothing against their addresses.
    let (sites, client) = (&config.settings.sites, request.client.name.as_deref());
    let position = sites.position(&at_address.origin.host, client);
    let singled_out = position.filter(|_| position != sites.position_of_catch_all(client));
    let treatments = [
        request.block(),
        Some(request.treatment),
        overrides.treatment(&at_address, kind),
        singled_out.map(|position| &sites[position].treatment),
    ];
    treatments.into_iter().try_for_each(|treatment| match treatment {
        Some(Treatment::Block(block)) => Err(block.into()),
        _ => Ok(()),
    })
}
