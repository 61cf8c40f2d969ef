//! Keeps a site from leading a crawler to a service on the crawler's own machine.
//!
//! A local crawler may ask for `localhost`, which is how people try the gate. It must not be sent
//! there by a redirect or a link on some other site.

use http::header::{LOCATION, ORIGIN, REFERER};
use http::{HeaderMap, StatusCode};
use url::Url;

use crate::target::{Host, Origin, Target};
use crate::text;

/// The site that a request for loopback names as where it came from, unless that is loopback too.
pub fn led_by(destination: &Origin, headers: &HeaderMap) -> Option<Host> {
    if !is_this_machine(&destination.host) {
        return None;
    }
    let sources = [REFERER, ORIGIN].into_iter().flat_map(|name| headers.get_all(name));
    let urls = sources.filter_map(|value| Url::parse(&text::lossy(value.as_bytes())).ok());
    urls.filter_map(|url| url.host_str()?.parse().ok()).find(|host| !is_this_machine(host))
}

/// The URL on loopback to which a response redirects, unless it came `from` loopback itself.
pub fn redirect(from: &Target, status: StatusCode, headers: &HeaderMap) -> Option<Target> {
    if !status.is_redirection() || is_this_machine(&from.origin.host) {
        return None;
    }
    let base = Url::parse(&format!("{}://site.invalid/", from.origin.scheme.as_str())).ok()?;
    // A browser and curl disagree about the host of some URLs, so both readings count.
    let readings = headers.get_all(LOCATION).iter().flat_map(|value| {
        let location = text::lossy(value.as_bytes());
        [base.join(&location).ok().map(String::from), Some(location.trim().to_owned())]
    });
    let mut targets = readings.filter_map(|url| url?.parse::<Target>().ok());
    targets.find(|target| is_this_machine(&target.origin.host))
}

/// Clients take `0.0.0.0` and the names under `localhost` for this machine too (RFC 6761).
fn is_this_machine(host: &Host) -> bool {
    host.is_literal_loopback()
        || match host {
            Host::Name(name) => name.ends_with(".localhost"),
            Host::Ip(address) => address.is_unspecified(),
        }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_redirect_to_this_machine_is_found_however_it_is_spelled() {
        let leads_there = |from: &str, location: &str| {
            let headers = HeaderMap::from_iter([(LOCATION, location.parse().unwrap())]);
            redirect(&from.parse().unwrap(), StatusCode::FOUND, &headers).is_some()
        };
        for location in [
            "http://LocalHost.:81/admin",
            "//127.0.0.2",
            "http://0x7f.1/",
            "http://2130706433/",
            "https://[::1]/",
            "http://[::ffff:127.0.0.1]/",
            "http://0.0.0.0/",
            "http://app.localhost/",
            "http://b.test@localhost/",
            r"http://b.test\@localhost/",
            r"\\localhost\admin",
            "http:///localhost/",
        ] {
            assert!(leads_there("http://a.test/", location), "{location}");
            assert!(!leads_there("http://127.0.0.1/", location), "{location}");
        }
        for location in ["/localhost", "localhost", "http://localhost.test/", "?a=//localhost"] {
            assert!(!leads_there("http://a.test/", location), "{location}");
        }
    }
}
