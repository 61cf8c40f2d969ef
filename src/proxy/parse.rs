//! Reading the URL that a request is for.

use http::Method;
use http::header::HOST;
use http::request::Parts;
use http::uri::PathAndQuery;

use super::session::Scope;
use crate::config::Limits;
use crate::gate::Refusal;
use crate::target::{Origin, Scheme, Target};
use crate::upstream::hop_by_hop::has_unknown_transfer_coding;

const NOT_A_PROXY_REQUEST: &str = "this is a proxy, and the request names no site; set http_proxy and https_proxy to this address";

pub fn target(head: &Parts, scope: &Scope, limits: &Limits) -> Result<Target, Refusal> {
    if head.method == Method::CONNECT {
        let Scope::Proxy = scope else {
            return Err(bad_request("CONNECT is only for the proxy itself, not for a site"));
        };
        let authority = head.uri.authority().map_or("", |it| it.as_str());
        return Ok(tunnel_target(Origin::parse(Scheme::Https, authority)?));
    }
    if head.headers.get_all(HOST).iter().nth(1).is_some() {
        return Err(bad_request("the request has more than one Host header"));
    }
    let target = match scope {
        Scope::Proxy if head.uri.authority().is_none() => {
            return Err(bad_request(NOT_A_PROXY_REQUEST));
        }
        Scope::Proxy => Target::from_uri(&head.uri)?,
        Scope::Origin(origin) => Target::within(origin.clone(), &head.uri)?,
        Scope::Port(port) => {
            let named = authorities(head).next();
            let named = named.ok_or_else(|| bad_request("the request has no Host header"))?;
            Target::within(
                Origin { port: *port, ..Origin::parse(Scheme::Http, named)? },
                &head.uri,
            )?
        }
    };
    if target.path.as_str().len() > limits.url_size {
        return Err(bad_request("the URL is longer than limits.url_size"));
    }
    Ok(target)
}

/// Of the requests in a tunnel, the gate sees only the origin.
pub fn tunnel_target(origin: Origin) -> Target {
    Target { origin, path: PathAndQuery::from_static("/") }
}

/// Checks that the site would read the request as the gate does.
pub fn validate(head: &Parts, scope: &Scope, origin: &Origin) -> Result<(), Refusal> {
    let is_elsewhere = |named: &str| {
        named.contains('@') || Origin::parse(origin.scheme, named).as_ref() != Ok(origin)
    };
    // In a proxy request, the absolute URL wins over Host (RFC 9112, section 3.2.2).
    if !matches!(scope, Scope::Proxy) && authorities(head).any(is_elsewhere) {
        return Err(Refusal::HostMismatch);
    }
    if has_unknown_transfer_coding(&head.headers) {
        return Err(bad_request("the only Transfer-Encoding that the gate relays is chunked"));
    }
    Ok(())
}

/// The site as the URL names it, and then as Host does.
fn authorities(head: &Parts) -> impl Iterator<Item = &str> {
    let in_url = head.uri.authority().and_then(|it| it.as_str().rsplit('@').next());
    in_url.into_iter().chain(head.headers.get(HOST).map(|host| host.to_str().unwrap_or_default()))
}

fn bad_request(why: &str) -> Refusal {
    Refusal::BadRequest(why.into())
}
