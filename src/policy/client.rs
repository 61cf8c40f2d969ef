//! Who is calling, and under which policy.

use std::collections::HashMap;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use http::HeaderValue;
use ipnet::IpNet;
use prefix_trie::joint::JointPrefixMap;

use super::heartbeat::HeartbeatMode;
use super::host_index::HostIndex;
use super::identity::SigningIdentity;
use super::named::named_enum;
use super::pacing::PaceSubresources;
use super::quota::{Quota, Rate, Share};
use super::usage::{ContentUse, Intent, Purpose};
use crate::digest::Sha256;
use crate::target::Host;

/// The clients in the order of the file, indexed by address and credentials. Cheap to clone.
#[derive(Clone, Default, PartialEq)]
pub struct Clients {
    entries: Arc<[Arc<Client>]>,
    /// The address is looked up first, so a password is never compared with that of a client which
    /// does not admit the address, and the time taken cannot reveal that it was right.
    by_network: Arc<JointPrefixMap<IpNet, NetworkClients>>,
    /// Whether any client with a password has `refusals = "empty"`.
    has_login_with_empty_refusals: bool,
}

/// One `[[client]]` entry, with the top-level settings filled in where it has none of its own.
#[derive(Clone, Debug, PartialEq)]
pub struct Client {
    /// `None` for the implicit client, which is used when the settings define none.
    pub name: Option<Arc<str>>,
    pub admits: Admits,
    /// The only hosts that the client may ask for, or `None` if it has no such list. Clients with
    /// the same `hosts_file` share its index.
    pub scope: Option<Vec<Arc<HostIndex>>>,
    /// The product tokens, most specific first. When there are none, they are read from each
    /// request's User-Agent.
    pub agents: Arc<[String]>,
    pub purposes: Arc<[Purpose]>,
    pub content_use: Option<ContentUse>,
    /// Whether HTML pages are scanned for meta tags, where a purpose calls for it.
    pub page_signals: bool,
    /// Replaces the caller's User-Agent.
    pub user_agent: Option<HeaderValue>,
    /// The identity that signs the client's requests, if any does.
    pub identity: Option<Arc<SigningIdentity>>,
    pub mode: Mode,
    pub max_wait: Duration,
    pub quota: Option<Quota>,
    pub rate: Option<Rate>,
    /// The largest part of any host's budget that the client may spend.
    pub budget_share: Option<Share>,
    pub pace_subresources: PaceSubresources,
    pub heartbeat: HeartbeatMode,
    /// Whether the client uses the page cache, if that is on.
    pub page_cache: bool,
    pub refusals: RefusalBody,
}

/// Whom a connection or a request counts against: its `[[client]]`, or the caller's address if the
/// settings define no clients.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ClientId {
    Name(Arc<str>),
    Address(IpAddr),
}

/// The callers that count as a client.
#[derive(Clone, Debug, PartialEq)]
pub enum Admits {
    /// Every caller, whatever credentials it sends. This is safe on a loopback listener only.
    Everyone,
    Loopback,
    Networks(Vec<IpNet>),
    /// Callers with any one of these credentials.
    Password(Vec<Credentials>),
    PasswordAndNetworks(Vec<Credentials>, Vec<IpNet>),
}

named_enum! {
    /// What follows the head of a refusal.
    pub enum RefusalBody {
        /// An explanation, as plain text or JSON.
        Text = "text",
        /// Nothing, for crawlers that take any body for the page.
        Empty = "empty",
    }
}

named_enum! {
    pub enum Mode {
        Enforce = "enforce",
        /// Forward what the site's rules would refuse, and log it as not enforced.
        Report = "report",
        /// Like `Report`, and keep no pace and no budget for the site's sake either.
        Observe = "observe",
    }
}

/// A user name and password. Only their digest is kept, so that a comparison takes the same time
/// whichever of the two is wrong and however long they are.
/// A lookup in a `HashMap` reveals nothing either, because the map hashes with a secret key.
#[derive(Clone, Eq)]
pub struct Credentials(Sha256);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AuthError {
    /// The proxy credentials are missing or wrong.
    AuthRequired,
    /// No client is admitted from the caller's address.
    Denied,
}

/// The position of the first client that admits each kind of caller from one network.
#[derive(Default, PartialEq)]
struct NetworkClients {
    everyone: Option<usize>,
    without_credentials: Option<usize>,
    by_credentials: HashMap<Credentials, usize>,
}

impl Client {
    pub fn is_in_scope(&self, host: &Host) -> bool {
        self.scope
            .as_ref()
            .is_none_or(|scope| scope.iter().any(|it| it.first_match(host).is_some()))
    }

    pub fn intent(&self) -> Intent<'_> {
        Intent { purposes: &self.purposes, content_use: self.content_use }
    }

    /// Whether the client has a quota or a rate.
    pub fn has_limits(&self) -> bool {
        self.quota.is_some() || self.rate.is_some()
    }

    pub fn id(&self, address: IpAddr) -> ClientId {
        self.name.clone().map_or(ClientId::Address(address), ClientId::Name)
    }
}

impl Clients {
    /// The position of the first client that admits the caller.
    ///
    /// A caller with credentials is never taken for a client without a password: a mistyped
    /// password would otherwise crawl, unnoticed, under another client's agents.
    pub fn identify(
        &self,
        peer: IpAddr,
        credentials: Option<&Credentials>,
    ) -> Result<usize, AuthError> {
        // A dual-stack listener reports IPv4 peers as IPv4-mapped.
        let peer = IpNet::from(peer.to_canonical());
        let mut networks = self.by_network.cover_values(&peer).peekable();
        networks.peek().ok_or(AuthError::Denied)?;
        networks.filter_map(|it| it.first_match(credentials)).min().ok_or(AuthError::AuthRequired)
    }

    /// The refusals for a caller that no client admits, given the top-level setting. A caller with
    /// wrong credentials may be the crawler of any client that has a password.
    pub fn refusals_for_stranger(&self, has_credentials: bool, top: RefusalBody) -> RefusalBody {
        if has_credentials && self.has_login_with_empty_refusals { RefusalBody::Empty } else { top }
    }
}

impl FromIterator<Client> for Clients {
    fn from_iter<I: IntoIterator<Item = Client>>(entries: I) -> Self {
        let entries: Arc<[_]> = entries.into_iter().map(Arc::new).collect();
        let mut by_network = JointPrefixMap::<IpNet, NetworkClients>::new();
        for (position, client) in entries.iter().enumerate() {
            for &network in client.admits.networks() {
                by_network.entry(network).or_default().insert(&client.admits, position);
            }
        }
        let has_login_with_empty_refusals = entries.iter().any(|client| {
            matches!(client.admits, Admits::Password(_) | Admits::PasswordAndNetworks(..))
                && client.refusals == RefusalBody::Empty
        });
        Self { entries, by_network: by_network.into(), has_login_with_empty_refusals }
    }
}

impl Deref for Clients {
    type Target = [Arc<Client>];

    fn deref(&self) -> &[Arc<Client>] {
        &self.entries
    }
}

impl fmt::Debug for Clients {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.entries.fmt(f)
    }
}

impl NetworkClients {
    fn insert(&mut self, admits: &Admits, position: usize) {
        match admits {
            Admits::Everyone => _ = self.everyone.get_or_insert(position),
            Admits::Loopback | Admits::Networks(_) => {
                self.without_credentials.get_or_insert(position);
            }
            Admits::Password(accepted) | Admits::PasswordAndNetworks(accepted, _) => {
                for credentials in accepted {
                    self.by_credentials.entry(credentials.clone()).or_insert(position);
                }
            }
        }
    }

    fn first_match(&self, credentials: Option<&Credentials>) -> Option<usize> {
        let position = match credentials {
            Some(given) => self.by_credentials.get(given).copied(),
            None => self.without_credentials,
        };
        position.into_iter().chain(self.everyone).min()
    }
}

impl Admits {
    pub fn needs_password(&self) -> bool {
        matches!(self, Self::Password(_) | Self::PasswordAndNetworks(..))
    }

    /// Whether the operator has said which callers from other machines are admitted.
    pub fn restricts_remote_callers(&self) -> bool {
        !matches!(self, Self::Everyone | Self::Loopback)
    }

    fn networks(&self) -> &[IpNet] {
        const ANYWHERE: [IpNet; 2] = [
            IpNet::new_assert(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0),
            IpNet::new_assert(IpAddr::V6(Ipv6Addr::UNSPECIFIED), 0),
        ];
        const LOOPBACK: [IpNet; 2] = [
            IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(127, 0, 0, 0)), 8),
            IpNet::new_assert(IpAddr::V6(Ipv6Addr::LOCALHOST), 128),
        ];
        match self {
            Self::Everyone | Self::Password(_) => &ANYWHERE,
            Self::Loopback => &LOOPBACK,
            Self::Networks(networks) | Self::PasswordAndNetworks(_, networks) => networks,
        }
    }
}

impl Credentials {
    /// `name` must hold no colon (RFC 7617, section 2).
    pub fn new(name: &str, password: &str) -> Self {
        Self(Sha256::of(format!("{name}:{password}").as_bytes()))
    }

    /// Reads Proxy-Authorization. Anything but well-formed Basic credentials counts as empty text,
    /// which lacks the colon and so matches nobody.
    pub fn from_header(header: &HeaderValue) -> Self {
        Self(Sha256::of(decode_basic(header).unwrap_or_default().as_bytes()))
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Credentials(..)")
    }
}

impl PartialEq for Credentials {
    fn eq(&self, other: &Self) -> bool {
        verify_slices_are_equal(&self.0.0, &other.0.0).is_ok()
    }
}

impl Hash for Credentials {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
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

    fn index(clients: &[Admits]) -> Clients {
        let client = |admits: &Admits| Client {
            name: None,
            admits: admits.clone(),
            scope: None,
            agents: [].into(),
            purposes: [].into(),
            content_use: None,
            user_agent: None,
            identity: None,
            mode: Mode::Enforce,
            max_wait: Duration::ZERO,
            quota: None,
            rate: None,
            budget_share: None,
            pace_subresources: PaceSubresources::All,
            page_signals: true,
            heartbeat: HeartbeatMode::Auto,
            page_cache: true,
            refusals: RefusalBody::Text,
        };
        clients.iter().map(client).collect()
    }

    fn identify(clients: &[Admits], peer: &str, pair: Option<&str>) -> Result<usize, AuthError> {
        index(clients).identify(peer.parse().unwrap(), pair.map(basic).as_ref())
    }

    /// The rule that the index implements, applied to one client after another.
    fn scan(
        clients: &[Admits],
        peer: IpAddr,
        given: Option<&Credentials>,
    ) -> Result<usize, AuthError> {
        let peer = peer.to_canonical();
        let is_in = |networks: &[IpNet]| networks.iter().any(|network| network.contains(&peer));
        let is_among = |own: &[Credentials]| given.is_some_and(|given| own.contains(given));
        let mut error = Denied;
        for (position, admits) in clients.iter().enumerate() {
            let address_and_credentials = match admits {
                Admits::Everyone => (true, true),
                Admits::Loopback => (peer.is_loopback(), given.is_none()),
                Admits::Networks(networks) => (is_in(networks), given.is_none()),
                Admits::Password(own) => (true, is_among(own)),
                Admits::PasswordAndNetworks(own, networks) => (is_in(networks), is_among(own)),
            };
            match address_and_credentials {
                (true, true) => return Ok(position),
                (true, false) => error = AuthRequired,
                (false, _) => {}
            }
        }
        Err(error)
    }

    #[test]
    fn the_index_agrees_with_a_scan() {
        let peers = "10.0.0.1 10.0.0.2 10.0.1.1 10.9.0.1 192.0.2.1 127.0.0.1 127.255.0.9 128.0.0.1 \
            ::1 ::2 fd00::1 fd00:1::1 ::ffff:10.0.0.1 ::ffff:127.0.0.1 ::a00:1";
        let peers: Vec<IpAddr> = peers.split(' ').map(|peer| peer.parse().unwrap()).collect();
        let given = [Some(basic("a:0")), Some(basic("a:1")), Some(header("Basic !")), None];
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..1000 {
            let clients = (0..rng.usize(..6)).map(|_| {
                let passwords = (0..rng.usize(1..3)).map(|_| rng.u8(..4).to_string());
                let credentials = passwords.map(|it| Credentials::new("a", &it)).collect();
                let networks = (0..rng.usize(1..3)).map(|_| {
                    let address = IpNet::from(peers[rng.usize(..peers.len())]);
                    let length = rng.u8(..=address.max_prefix_len() / 8) * 8;
                    IpNet::new(address.addr(), length).unwrap().trunc()
                });
                let networks = networks.collect();
                match rng.u8(..16) {
                    0 => Admits::Everyone,
                    1..3 => Admits::Loopback,
                    3..5 => Admits::Password(credentials),
                    5..10 => Admits::Networks(networks),
                    _ => Admits::PasswordAndNetworks(credentials, networks),
                }
            });
            let clients: Vec<_> = clients.collect();
            let index = index(&clients);
            for &peer in &peers {
                for given in given.iter().map(Option::as_ref) {
                    let expected = scan(&clients, peer, given);
                    assert_eq!(index.identify(peer, given), expected, "{peer} {clients:?}");
                }
            }
        }
    }

    #[test]
    fn a_client_with_a_password_and_networks_needs_both() {
        let both =
            [Admits::PasswordAndNetworks(vec![Credentials::new("a", "pw")], network("10.0.0.0/8"))];
        assert_eq!(identify(&both, "10.0.0.1", Some("a:pw")), Ok(0));
        assert_eq!(identify(&both, "10.0.0.1", None), Err(AuthRequired));
        assert_eq!(identify(&both, "192.0.2.1", Some("a:pw")), Err(Denied));
        assert_eq!(identify(&both, "192.0.2.1", Some("a:wrong")), Err(Denied));
    }

    #[test]
    fn credentials_never_fall_back_to_a_network() {
        let clients = [
            Admits::Networks(network("10.0.0.0/8")),
            Admits::Password(vec![Credentials::new("a", "pw")]),
        ];
        assert_eq!(identify(&clients, "10.0.0.1", None), Ok(0));
        assert_eq!(identify(&clients, "10.0.0.1", Some("a:pw")), Ok(1));
        for wrong in ["a:p", "a:pw ", "a:", "A:pw", "b:pw", "apw", ":", ""] {
            assert_eq!(identify(&clients, "10.0.0.1", Some(wrong)), Err(AuthRequired), "{wrong}");
        }
        assert_eq!(identify(&clients, "192.0.2.1", None), Err(AuthRequired));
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
            assert_eq!(identify(&clients, peer, None), expected, "{peer}");
            assert_eq!(identify(&clients, &format!("::ffff:{peer}"), None), expected, "{peer}");
        }
        assert_eq!(identify(&clients, "::1", None), Ok(2));
    }

    #[test]
    fn the_implicit_client_ignores_credentials() {
        assert_eq!(identify(&[Admits::Everyone], "127.0.0.1", Some("left:over")), Ok(0));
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
            assert_ne!(header(text), Credentials::new("", ""), "{text}");
        }
    }
}
