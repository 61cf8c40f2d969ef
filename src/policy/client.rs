//! Who is calling, and under which policy.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use http::HeaderValue;
use ipnet::IpNet;

use super::usage::Purpose;
use crate::digest::Sha256;

/// One `[[client]]` entry, with the top-level settings filled in where it has none of its own.
#[derive(Clone, Debug, PartialEq)]
pub struct Client {
    /// `None` for the implicit client, which stands in when the settings define none.
    pub name: Option<Arc<str>>,
    pub admits: Admits,
    /// Most specific first. When empty, the token is read from each request's User-Agent.
    pub agents: Arc<[String]>,
    pub purposes: Arc<[Purpose]>,
    /// Replaces the caller's User-Agent.
    pub user_agent: Option<HeaderValue>,
    pub mode: Mode,
    pub max_wait: Duration,
    pub pace_subresources: bool,
}

/// The callers that count as a client.
#[derive(Clone, Debug, PartialEq)]
pub enum Admits {
    /// Whatever credentials they send. Safe on a loopback listener only.
    Everyone,
    Loopback,
    Networks(Vec<IpNet>),
    Password(Credentials),
    PasswordAndNetworks(Credentials, Vec<IpNet>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Enforce,
    /// Forward what the site's rules would refuse, and log it as not enforced.
    Report,
}

/// A user name and password. Only their digest is kept, so that a comparison takes the same time
/// whichever of the two is wrong and however long they are.
#[derive(Clone)]
pub struct Credentials(Option<Sha256>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AuthError {
    #[error("proxy credentials are missing or wrong")]
    AuthRequired,
    #[error("no client is admitted from this address")]
    Denied,
}

/// Finds the index of the caller's client.
///
/// A caller with credentials is never taken for a client without a password: a mistyped password
/// would otherwise crawl, unnoticed, under another client's agents.
pub fn identify(
    clients: &[Arc<Client>],
    peer: IpAddr,
    credentials: Option<&Credentials>,
) -> Result<usize, AuthError> {
    // A dual-stack listener reports IPv4 peers as IPv4-mapped.
    let peer = peer.to_canonical();
    let mut refusal = AuthError::Denied;
    for (index, admits) in clients.iter().map(|client| &client.admits).enumerate() {
        if admits.address(peer) {
            if admits.credentials(credentials) {
                return Ok(index);
            }
            refusal = AuthError::AuthRequired;
        }
    }
    Err(refusal)
}

impl Admits {
    /// Whether the operator has said which callers from other machines are welcome.
    pub fn vets_remote_callers(&self) -> bool {
        !matches!(self, Self::Everyone | Self::Loopback)
    }

    fn address(&self, peer: IpAddr) -> bool {
        match self {
            Self::Everyone | Self::Password(_) => true,
            Self::Loopback => peer.is_loopback(),
            Self::Networks(networks) | Self::PasswordAndNetworks(_, networks) => {
                networks.iter().any(|network| network.contains(&peer))
            }
        }
    }

    fn credentials(&self, given: Option<&Credentials>) -> bool {
        match self {
            Self::Everyone => true,
            Self::Loopback | Self::Networks(_) => given.is_none(),
            Self::Password(own) | Self::PasswordAndNetworks(own, _) => given == Some(own),
        }
    }
}

impl Credentials {
    /// `name` must hold no colon (RFC 7617, section 2).
    pub fn new(name: &str, password: &str) -> Self {
        Self(Some(Sha256::of(format!("{name}:{password}").as_bytes())))
    }

    /// Reads Proxy-Authorization. Anything but well-formed Basic credentials matches nobody.
    pub fn from_header(header: &HeaderValue) -> Self {
        Self(decode_basic(header).map(|pair| Sha256::of(pair.as_bytes())))
    }
}

impl PartialEq for Credentials {
    fn eq(&self, other: &Self) -> bool {
        match (&self.0, &other.0) {
            (Some(ours), Some(theirs)) => verify_slices_are_equal(&ours.0, &theirs.0).is_ok(),
            _ => false,
        }
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Credentials(..)")
    }
}

fn decode_basic(header: &HeaderValue) -> Option<String> {
    let (scheme, encoded) = header.to_str().ok()?.trim().split_once(' ')?;
    if !scheme.eq_ignore_ascii_case("basic") {
        return None;
    }
    let pair = STANDARD_NO_PAD.decode(encoded.trim_start().trim_end_matches('=')).ok()?;
    // RFC 7617 leaves the encoding open, and Python's requests sends Latin-1.
    let latin1 = |bytes: Vec<u8>| bytes.into_iter().map(char::from).collect();
    Some(String::from_utf8(pair).unwrap_or_else(|error| latin1(error.into_bytes())))
}

#[cfg(test)]
mod tests {
    use base64::engine::general_purpose::STANDARD;

    use super::AuthError::{AuthRequired, Denied};
    use super::*;

    fn header(text: &str) -> Credentials {
        Credentials::from_header(&text.parse().unwrap())
    }

    fn basic(pair: impl AsRef<[u8]>) -> Credentials {
        header(&format!("Basic {}", STANDARD.encode(pair)))
    }

    fn network(range: &str) -> Vec<IpNet> {
        vec![range.parse().unwrap()]
    }

    fn sign_in(clients: &[Admits], peer: &str, pair: Option<&str>) -> Result<usize, AuthError> {
        let client = |admits: &Admits| Client {
            name: None,
            admits: admits.clone(),
            agents: [].into(),
            purposes: [].into(),
            user_agent: None,
            mode: Mode::Enforce,
            max_wait: Duration::ZERO,
            pace_subresources: true,
        };
        let clients: Vec<_> = clients.iter().map(client).map(Arc::new).collect();
        identify(&clients, peer.parse().unwrap(), pair.map(basic).as_ref())
    }

    #[test]
    fn a_client_with_a_password_and_networks_needs_both() {
        let both =
            [Admits::PasswordAndNetworks(Credentials::new("a", "pw"), network("10.0.0.0/8"))];
        assert_eq!(sign_in(&both, "10.0.0.1", Some("a:pw")), Ok(0));
        assert_eq!(sign_in(&both, "10.0.0.1", None), Err(AuthRequired));
        assert_eq!(sign_in(&both, "192.0.2.1", Some("a:pw")), Err(Denied));
        assert_eq!(sign_in(&both, "192.0.2.1", Some("a:wrong")), Err(Denied));
    }

    #[test]
    fn credentials_never_fall_back_to_a_network() {
        let clients = [
            Admits::Networks(network("10.0.0.0/8")),
            Admits::Password(Credentials::new("a", "pw")),
        ];
        assert_eq!(sign_in(&clients, "10.0.0.1", None), Ok(0));
        assert_eq!(sign_in(&clients, "10.0.0.1", Some("a:pw")), Ok(1));
        for wrong in ["a:p", "a:pw ", "a:", "A:pw", "b:pw", "apw", ":", ""] {
            assert_eq!(sign_in(&clients, "10.0.0.1", Some(wrong)), Err(AuthRequired), "{wrong}");
        }
        assert_eq!(sign_in(&clients, "192.0.2.1", None), Err(AuthRequired));
    }

    #[test]
    fn the_first_client_to_admit_an_address_wins_however_the_socket_spells_it() {
        let clients = [
            Admits::Networks(network("10.2.0.0/16")),
            Admits::Networks(network("10.0.0.0/8")),
            Admits::Loopback,
        ];
        for (peer, expected) in [
            ("10.2.0.1", Ok(0)),
            ("10.3.0.1", Ok(1)),
            ("127.0.0.2", Ok(2)),
            ("192.0.2.1", Err(Denied)),
        ] {
            assert_eq!(sign_in(&clients, peer, None), expected, "{peer}");
            assert_eq!(sign_in(&clients, &format!("::ffff:{peer}"), None), expected, "{peer}");
        }
        assert_eq!(sign_in(&clients, "::1", None), Ok(2));
    }

    #[test]
    fn the_implicit_client_ignores_credentials() {
        assert_eq!(sign_in(&[Admits::Everyone], "127.0.0.1", Some("left:over")), Ok(0));
    }

    #[test]
    fn basic_credentials_are_read_as_clients_send_them() {
        for text in ["Basic YTpwdw==", "basic YTpwdw", "BASIC   YTpwdw== "] {
            assert_eq!(header(text), Credentials::new("a", "pw"), "{text}");
        }
        assert_eq!(basic("a:p:é"), Credentials::new("a", "p:é"));
        assert_eq!(basic(b"a:p:\xe9"), Credentials::new("a", "p:é"));
    }

    #[test]
    fn a_malformed_header_matches_nothing() {
        for text in ["", "Basic", "Basic !!!", "Bearer YTpwdw==", "YTpwdw=="] {
            assert_ne!(header(text), Credentials::new("a", "pw"), "{text}");
            assert_ne!(header(text), header(text), "{text}");
        }
    }
}
