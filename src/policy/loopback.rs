//! Keeps a site from leading a crawler to a service on the crawler's own machine.
//!
//! A local crawler may ask for `localhost`, which is how people try the gate. It must not be sent
//! there by a redirect or a link on some other site.

use http::header::{LOCATION, ORIGIN, REFERER, REFRESH};
use http::{HeaderMap, StatusCode};
use url::{Position, Url};

use crate::target::{Host, Origin, Target};
use crate::text;

/// For a request to loopback, returns the other site that its Referer or Origin names, if any.
pub fn led_by(destination: &Origin, headers: &HeaderMap) -> Option<Host> {
    if !is_this_machine(&destination.host) {
        return None;
    }
    let sources = [REFERER, ORIGIN].into_iter().flat_map(|name| headers.get_all(name));
    let urls = sources.filter_map(|value| Url::parse(&text::lossy(value.as_bytes())).ok());
    urls.filter_map(|url| url.host_str()?.parse().ok()).find(|host| !is_this_machine(host))
}

/// Returns the loopback URL to which a response redirects by Location or Refresh, unless `from` is
/// on loopback itself. A URL with another scheme, such as `ftp:`, is returned as an HTTP URL.
pub fn redirect(from: &Target, status: StatusCode, headers: &HeaderMap) -> Option<Target> {
    let locations = headers.get_all(LOCATION).iter().filter(|_| status.is_redirection());
    let locations = locations.map(|value| text::lossy(value.as_bytes()).trim().to_owned());
    // A Refresh header reads like `0; url=https://a.test/`.
    let refreshes = headers.get_all(REFRESH).iter().filter_map(|value| {
        let value = text::lossy(value.as_bytes());
        let (_, url) = value.split_once([';', ','])?;
        let url = url
            .split_once('=')
            .filter(|(key, _)| key.trim().eq_ignore_ascii_case("url"))
            .map_or(url, |it| it.1);
        Some(url.trim_matches([' ', '\'', '"']).to_owned())
    });
    let mut urls = locations.chain(refreshes).filter(|_| !is_this_machine(&from.origin.host));
    urls.find_map(|url| {
        // Browsers and curl disagree about the host of some URLs, so each reading counts.
        let base = Url::parse(&format!("{}://site.invalid/", from.origin.scheme.as_str()));
        let parsed =
            [base.and_then(|base| base.join(&url)), Url::parse(&url)].into_iter().flatten();
        let parsed = parsed.map(|url| match url.scheme() {
            "https" => url.into(),
            _ => format!("http{}", &url[Position::AfterScheme..]),
        });
        let mut targets = parsed.chain([url]).filter_map(|url| url.parse::<Target>().ok());
        targets.find(|target| is_this_machine(&target.origin.host))
    })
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
    fn a_refresh_is_a_redirect_too() {
        for refresh in ["0;url=http://localhost/", "5, URL = 'http://localhost/'", "0; //localhost"]
        {
            let headers = HeaderMap::from_iter([(REFRESH, refresh.parse().unwrap())]);
            let target = redirect(&"http://a.test/".parse().unwrap(), StatusCode::OK, &headers);
            assert_eq!(target.unwrap().to_string(), "http://localhost/", "{refresh}");
        }
    }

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
            "HTTP:/localhost:81/admin",
            "ftp://localhost:81/",
        ] {
            assert!(leads_there("http://a.test/", location), "{location}");
            assert!(!leads_there("http://127.0.0.1/", location), "{location}");
        }
        for location in ["/localhost", "localhost", "http://localhost.test/", "?a=//localhost"] {
            assert!(!leads_there("http://a.test/", location), "{location}");
        }
    }
}
