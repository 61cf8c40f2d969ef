//! The settings file: finding it, reading it, and refusing what is unsafe or makes no sense.

mod entries;
mod files;
mod hosts;
mod keys;
mod sections;
mod service;
mod table;
#[cfg(test)]
mod tests;
mod value;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{env, fmt};

pub use self::hosts::HostMap;
pub use self::sections::*;
use self::table::{Source, Table};
use crate::digest::Sha256;
pub use crate::policy::client::Mode;
use crate::policy::client::{Admits, AuthError, Client, Credentials, identify};
pub use crate::policy::site::OnUnreachable;
use crate::policy::site::Site;
use crate::policy::usage::Purpose;
use crate::target::Host;

const NO_STATE_DIR: &str = "there is no home directory to keep state in; pass --state-dir";

/// Everything that the operator can set, with defaults filled in and paths made absolute.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub file: Option<PathBuf>,
    /// Of the file's bytes as they are on disk; of no bytes when there is no file.
    pub sha256: Sha256,
    pub listen: Vec<SocketAddr>,
    pub transparent: Vec<SocketAddr>,
    pub state_dir: PathBuf,
    pub agents: Arc<[String]>,
    pub purposes: Arc<[Purpose]>,
    pub mode: Mode,
    pub robots: RobotsSettings,
    pub pacing: Pacing,
    pub upstream: Upstream,
    pub tls: Tls,
    pub audit: Audit,
    pub admin: Admin,
    pub fleet: Fleet,
    pub limits: Limits,
    /// Never empty: without `[[client]]` entries, one implicit client admits everyone.
    pub clients: Vec<Arc<Client>>,
    pub sites: Vec<Site>,
}

/// One line that says where the fault is, what it is and how to mend it. It never holds a secret.
#[derive(Clone, Debug, thiserror::Error)]
pub struct Error {
    file: Option<PathBuf>,
    line: Option<usize>,
    message: String,
}

/// Whether to open `password_file` and `token_file`, which most users may not read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SecretFiles {
    Read,
    /// For commands that let nobody sign in. Each secret becomes one that nobody knows.
    Skip,
}

/// Finds, reads and validates the settings. The paths are `--config` and `--state-dir`.
pub fn load(
    file: Option<&Path>,
    state_dir: Option<&Path>,
    secret_files: SecretFiles,
) -> Result<Settings, Error> {
    let state_dir = state_dir.map(files::absolute).transpose()?;
    let Some(file) = file.map(Path::to_owned).or_else(|| files::find_settings(env::var_os)) else {
        return Settings::read(Source { text: "", base: Path::new("/"), secret_files }, state_dir);
    };
    let file = files::absolute(&file)?;
    let in_file = |error| Error { file: Some(file.clone()), ..error };
    let bytes = files::read(&file).map_err(|cause| in_file(Error::new(cause)))?;
    let base = file.parent().unwrap_or(&file);
    let source = Source { text: &files::decode(&bytes), base, secret_files };
    let settings = Settings::read(source, state_dir).map_err(in_file)?;
    Ok(Settings { file: Some(file), sha256: Sha256::of(&bytes), ..settings })
}

impl Settings {
    /// Reads and validates settings whose relative paths start from `base`.
    #[cfg(test)]
    pub fn parse(text: &str, base: &Path) -> Result<Self, Error> {
        Self::read(Source { text, base, secret_files: SecretFiles::Read }, None)
    }

    /// Checks the rules that span several keys. Call it again after changing a field.
    pub fn validate(&self) -> Result<(), Error> {
        self.conflict().map_or(Ok(()), |(_, message)| Err(Error::new(message)))
    }

    /// Refuses a proxy listener at `address` if it would be an open proxy.
    pub fn check_listener(&self, address: SocketAddr) -> Result<(), Error> {
        self.open_proxy(address).map_or(Ok(()), |message| Err(Error::new(message)))
    }

    /// The client that a caller authenticates as.
    pub fn identify(
        &self,
        peer: IpAddr,
        credentials: Option<&Credentials>,
    ) -> Result<&Arc<Client>, AuthError> {
        identify(&self.clients, peer, credentials).map(|index| &self.clients[index])
    }

    /// The first `[[site]]` entry that covers `host`.
    pub fn site(&self, host: &Host) -> Option<&Site> {
        self.sites.iter().find(|site| site.covers(host))
    }

    /// Where the audit log goes; `-` is stdout.
    pub fn audit_path(&self) -> PathBuf {
        self.audit.path.clone().unwrap_or_else(|| self.state_dir.join("audit.jsonl"))
    }

    /// Leaves one client that admits everyone, with the named client's policy or the top level's.
    pub fn act_as(&mut self, client: Option<&str>) -> Result<(), Error> {
        let client = match client {
            Some(name) => Client { admits: Admits::Everyone, ..Client::clone(self.client(name)?) },
            None => self.implicit_client(),
        };
        self.clients = vec![client.into()];
        Ok(())
    }

    /// The keys that differ in `new` and that a reload cannot apply.
    pub fn needs_restart(&self, new: &Self) -> Vec<&'static str> {
        macro_rules! changed {
            ($($first:ident $(. $second:ident)?),*) => {
                [$((
                    concat!(stringify!($first) $(, ".", stringify!($second))?),
                    self.$first $(.$second)? != new.$first $(.$second)?,
                )),*]
            };
        }
        let keys = changed![
            listen,
            transparent,
            state_dir,
            tls.ca_cert,
            tls.ca_key,
            audit.path,
            admin.listen,
            fleet.url,
            fleet.prefix,
            fleet.ca_file,
            fleet.timeout,
            robots.cache_size,
            limits.robots_fetches,
            limits.idle_upstream
        ];
        keys.into_iter().filter_map(|(key, changed)| changed.then_some(key)).collect()
    }

    fn read(source: Source<'_>, state_dir: Option<PathBuf>) -> Result<Self, Error> {
        const LISTEN: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 3128);

        let document = source.parse()?;
        let top = Table::top(source, &document)?;
        let mut settings = Self {
            file: None,
            sha256: Sha256::of(source.text.as_bytes()),
            listen: top.filled_list("listen", value::listener)?.unwrap_or(vec![LISTEN.into()]),
            transparent: top.list("transparent", value::listener)?.unwrap_or_default(),
            state_dir: state_dir
                .or(top.path("state_dir")?)
                .or_else(|| files::find_state_dir(env::var_os))
                .ok_or_else(|| Error::new(NO_STATE_DIR))?,
            agents: top.list("agents", value::agent)?.unwrap_or_default().into(),
            purposes: top.list("purposes", value::purpose)?.unwrap_or_default().into(),
            mode: top.get("mode", value::mode)?.unwrap_or(Mode::Enforce),
            robots: RobotsSettings::read(&top.section("robots")?)?,
            pacing: Pacing::read(&top.section("pacing")?)?,
            upstream: Upstream::read(&top.section("upstream")?)?,
            tls: Tls::read(&top.section("tls")?)?,
            audit: Audit::read(&top.section("audit")?)?,
            admin: Admin::read(&top.section("admin")?)?,
            fleet: Fleet::read(&top.section("fleet")?)?,
            limits: Limits::read(&top.section("limits")?)?,
            clients: Vec::new(),
            sites: top.entries("site")?.iter().map(entries::site).collect::<Result<_, _>>()?,
        };
        settings.clients = entries::clients(&top.entries("client")?, settings.implicit_client())?;
        let Some((key, message)) = settings.conflict() else { return Ok(settings) };
        Err(match key.split_once('.') {
            Some((section, key)) => top.section(section)?.error(key, message),
            None => top.error(key, message),
        })
    }

    fn implicit_client(&self) -> Client {
        Client {
            name: None,
            admits: Admits::Everyone,
            agents: self.agents.clone(),
            purposes: self.purposes.clone(),
            user_agent: None,
            mode: self.mode,
            max_wait: self.pacing.max_wait,
            pace_subresources: true,
        }
    }

    fn client(&self, name: &str) -> Result<&Arc<Client>, Error> {
        self.clients.iter().find(|client| client.name.as_deref() == Some(name)).ok_or_else(|| {
            let names: Vec<_> = self.clients.iter().filter_map(|c| c.name.as_deref()).collect();
            let mend = match names.is_empty() {
                true => "add one to the settings".to_owned(),
                false => format!("choose from {}", names.join(", ")),
            };
            let message = format!("no [[client]] is named {name:?}; {mend}");
            Error { file: self.file.clone(), ..Error::new(message) }
        })
    }

    /// The first broken rule that spans several keys: the key to blame, and the message.
    fn conflict(&self) -> Option<(&'static str, String)> {
        let listeners = (self.listen.iter().map(|&address| ("listen", address)))
            .chain(self.transparent.iter().map(|&address| ("transparent", address)))
            .chain(self.admin.listen.map(|address| ("admin.listen", address)));
        let mut taken = Vec::new();
        for (key, address) in listeners {
            let fault = match key {
                _ if address.port() != 0 && taken.contains(&address) => {
                    Some(format!("{address} is listened on twice; give `{key}` another port"))
                }
                "admin.listen" => self.open_admin(address),
                _ => self.open_proxy(address),
            };
            if let Some(message) = fault {
                return Some((key, message));
            }
            taken.push(address);
        }
        (self.pacing.group_by == GroupBy::Ip && self.upstream.parent.is_some()).then(|| {
            let message = "`pacing.group_by = \"ip\"` needs sites' addresses, which only the \
                           `upstream.parent` proxy learns; group by \"host\" or \"domain\"";
            ("pacing.group_by", message.to_owned())
        })
    }

    fn open_proxy(&self, address: SocketAddr) -> Option<String> {
        let is_vetted = self.clients.iter().any(|client| client.admits.vets_remote_callers());
        (!is_loopback(address) && !is_vetted).then(|| {
            format!(
                "listening on {address}, beyond loopback, must not make an open proxy; \
                 add a [[client]] with a password or networks, or listen on 127.0.0.1"
            )
        })
    }

    fn open_admin(&self, address: SocketAddr) -> Option<String> {
        (!is_loopback(address) && self.admin.token.is_none()).then(|| {
            format!(
                "`admin.listen` on {address} would show the crawl to other machines; \
                 set `admin.token` or `admin.token_file`, or listen on 127.0.0.1"
            )
        })
    }
}

impl Error {
    fn new(message: impl Into<String>) -> Self {
        Self { file: None, line: None, message: message.into() }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = match (&self.file, self.line) {
            (Some(file), Some(line)) => format!("{}:{line}: ", file.display()),
            (Some(file), None) => format!("{}: ", file.display()),
            (None, Some(line)) => format!("line {line}: "),
            (None, None) => String::new(),
        };
        // Keys and paths may hold line breaks or terminal escapes.
        place.chars().chain(self.message.chars()).try_for_each(|c| match c.is_control() {
            true => write!(f, "{}", c.escape_default()),
            false => write!(f, "{c}"),
        })
    }
}

fn is_loopback(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}
