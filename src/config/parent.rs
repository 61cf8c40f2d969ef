//! `upstream.parent`: the proxy through which sites are reached.

use percent_encoding::percent_decode_str;
use toml::de::DeValue;

use super::document::NamedFiles;
use super::error::Error;
use super::secret::Secret;
use super::table::Table;
use super::value::{Parsed, secret_url};
use crate::target::Host;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parent {
    pub kind: ParentKind,
    pub host: Host,
    /// The name was written with one, which rules out search domains.
    pub trailing_dot: bool,
    pub port: u16,
    /// User name and password, percent-decoded.
    pub credentials: Option<(String, Secret)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ParentKind {
    Http,
    Socks5,
}

impl Table<'_> {
    /// The parent under `key`, whose password may be in the file that `file_key` names.
    pub fn parent(&self, key: &str, file_key: &str) -> Result<Option<Parent>, Error> {
        let mut parent = self.get(key, Parent::parse)?;
        if let Some(path) = self.path(file_key)? {
            let credentials = parent.as_mut().and_then(|parent| parent.credentials.as_mut());
            let Some((_, password)) = credentials.filter(|(_, it)| it.expose().is_empty()) else {
                let fix = format!("needs a `{key}` with a user and no password: http://USER@host");
                return Err(self.error(file_key, self.about(file_key, &fix)));
            };
            // Unlike a caller's password, it is needed by every command that fetches.
            if !self.opens(NamedFiles::HostLists) {
                return Ok(parent);
            }
            *password = self.secret_in(file_key, &path)?;
        }
        if parent.as_ref().is_some_and(Parent::breaks_socks_limits) {
            let fix = "must give SOCKS5 both a user and a password, of at most 255 bytes each";
            return Err(self.error(key, self.about(key, fix)));
        }
        Ok(parent)
    }
}

impl Parent {
    fn parse(value: &DeValue<'_>) -> Parsed<Self> {
        secret_url(value, "\"http://host:8080\" or \"socks5://host:1080\"", |url| {
            let (kind, port) = match url.scheme() {
                "http" => (ParentKind::Http, 80),
                "socks5" | "socks5h" => (ParentKind::Socks5, 1080),
                _ => return None,
            };
            let decode = |text| percent_decode_str(text).decode_utf8().ok();
            let credentials = match (url.username(), url.password().unwrap_or_default()) {
                ("", "") => None,
                (user, password) => Some((decode(user)?.into(), Secret::from(&*decode(password)?))),
            };
            let (host, trailing_dot) = Host::parse_with_dot(url.host_str()?).ok()?;
            let port = url.port().unwrap_or(port);
            let is_bare = matches!(url.path(), "" | "/") && url.query().is_none();
            is_bare.then_some(Self { kind, host, trailing_dot, port, credentials })
        })
    }

    /// RFC 1929, section 2.
    fn breaks_socks_limits(&self) -> bool {
        let fits = |text: &str| (1..=255).contains(&text.len());
        let breaks = |(user, password): &(String, Secret)| !fits(user) || !fits(password.expose());
        self.kind == ParentKind::Socks5 && self.credentials.as_ref().is_some_and(breaks)
    }
}
