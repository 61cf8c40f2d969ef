//! The top level of the settings, and the rules that span several keys.

use std::env;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

use http::HeaderValue;

use super::clients::{self, ClientEntry};
use super::declare::declare_table;
use super::document::{Document, RawSettings};
use super::error::Error;
use super::identity::{ClientIdentity, Identity};
use super::schema::Schema;
use super::sections::{
    Admin, Audit, Fleet, GroupBy, Limits, Pacing, RobotsSettings, Tls, Upstream,
};
use super::set_args::SetArg;
use super::sites::{self, SiteEntry};
use super::table::{Declared, Table};
use super::{files, shadowed, value};
use crate::digest::Sha256;
use crate::policy::client::{Admits, AuthError, Client, Clients, Credentials, Mode};
use crate::policy::identity::SignatureAgent;
use crate::policy::pacing::PaceSubresources;
use crate::policy::site::{Site, Sites};
use crate::policy::usage::{ContentUse, Purpose};
use crate::target::Host;

declare_table! {
    /// Everything that the operator can set, with defaults filled in and paths made absolute.
    pub struct Settings = "" {
        listen: Vec<SocketAddr> =
            non_empty_list(value::listener) or vec![(Ipv4Addr::LOCALHOST, 3128).into()], restart;
        transparent: Vec<SocketAddr> = list(value::listener) or Vec::new(), restart;
        /// Loading replaces the empty default with the directory that the environment gives.
        state_dir: PathBuf = path() or PathBuf::new(), restart;
        agents: Arc<[String]> = list(value::agent) or [].into();
        user_agent: Option<HeaderValue> = get(value::user_agent);
        purposes: Arc<[Purpose]> = list(value::purpose) or [].into();
        content_use: Option<ContentUse> = get(value::content_use);
        page_signals: bool = get(value::flag) or true;
        mode: Mode = get(value::mode) or Mode::Enforce;
        pace_subresources: PaceSubresources = get(value::pace_subresources) or PaceSubresources::All;
    }
    sections {
        robots: RobotsSettings;
        pacing: Pacing;
        upstream: Upstream;
        tls: Tls;
        audit: Audit;
        admin: Admin;
        identity: Identity;
        fleet: Fleet;
        limits: Limits;
    }
    computed {
        /// Never empty: without `[[client]]` entries, one implicit client admits everyone.
        clients: Clients;
        sites: Sites;
        file: Option<PathBuf>;
        /// The keys that `--set` gave, without their values.
        overridden: Vec<String>;
        /// The state directory that the file names, or the service's. Its overrides bind a gate
        /// that keeps its own state elsewhere.
        file_state_dir: Option<PathBuf>;
        /// What is valid, and yet does not do what it says.
        warnings: Vec<Error>;
        /// The digest of each `hosts_file`.
        host_lists: Vec<Sha256>;
        /// Of the file's bytes as they are on disk, then a NUL before each `--set` and `host_lists`.
        sha256: Sha256;
    }
}

impl Settings {
    /// Reads and validates settings whose relative paths start from `base`.
    #[cfg(test)]
    pub fn parse(text: &str, base: &std::path::Path) -> Result<Self, Error> {
        let named_files = super::document::NamedFiles::All;
        let settings =
            Self::from_input(RawSettings { text, base, set_args: &[], named_files }, None)?;
        Ok(Self { sha256: Sha256::of(text.as_bytes()), ..settings })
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
        self.clients.identify(peer, credentials).map(|index| &self.clients[index])
    }

    /// The first `[[site]]` entry that covers `host`.
    pub fn site(&self, host: &Host) -> Option<&Site> {
        self.sites.first_match(host)
    }

    /// The form in which `host` gets signatures, or None if it gets none.
    pub fn signature_agent(&self, host: &Host) -> Option<SignatureAgent> {
        let (site, general) = (self.site(host), self.identity.signature_agent);
        site.is_none_or(Site::is_signed_for)
            .then(|| site.and_then(|site| site.signature_agent).unwrap_or(general))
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
        self.clients = Clients::from_iter([client]);
        Ok(())
    }

    pub fn change_clients(&mut self, change: impl Fn(&mut Client)) {
        let mut clients: Vec<_> = self.clients.iter().map(|client| Client::clone(client)).collect();
        clients.iter_mut().for_each(change);
        self.clients = clients.into_iter().collect();
    }

    /// The keys that differ in `new` and that a reload cannot apply.
    pub fn needs_restart(&self, new: &Self) -> Vec<&'static str> {
        self.restart_keys_changed(new)
    }

    /// Whether `--set` gave a top-level key, or anything in a table of that name.
    pub fn is_overridden(&self, name: &str) -> bool {
        self.overridden.iter().any(|key| key.split('.').next() == Some(name))
    }

    pub(super) fn schema() -> Schema {
        Schema {
            tables: [&[Self::KEYS], Self::SECTIONS].concat(),
            repeated: vec![ClientEntry::KEYS, SiteEntry::KEYS],
            inline: vec![ClientIdentity::KEYS],
        }
    }

    /// Reads and validates. `state_dir` is `--state-dir`.
    pub(super) fn from_input(
        input: RawSettings<'_>,
        state_dir: Option<PathBuf>,
    ) -> Result<Self, Error> {
        let document = Document::parse(input, Self::schema())?;
        let top = Table::top(&document)?;
        let mut settings = Self::read(&top)?;
        settings.state_dir = match state_dir.unwrap_or(settings.state_dir) {
            unset if unset.as_os_str().is_empty() => files::find_state_dir(env::var_os)?,
            dir => dir,
        };
        settings.file_state_dir.clone_from(&document.file_state_dir);
        let (sites, sources) = sites::read(&top)?;
        settings.warnings = shadowed::warnings(&sites, &sources);
        settings.warnings.extend(sources.iter().filter_map(|it| it.list.as_ref()?.warning.clone()));
        settings.host_lists =
            sources.iter().filter_map(|it| Some(it.list.as_ref()?.sha256)).collect();
        settings.sites = sites;
        settings.clients = clients::read(&top, settings.implicit_client())?;
        settings.overridden = document.set_args.iter().map(SetArg::key).collect();
        let Some((key, message)) = settings.conflict() else { return Ok(settings) };
        Err(match key.split_once('.') {
            Some((section, key)) => top.section(section)?.error(key, message),
            None => top.error(key, message),
        })
    }

    /// The policy of the top level.
    pub fn implicit_client(&self) -> Client {
        Client {
            name: None,
            admits: Admits::Everyone,
            agents: self.agents.clone(),
            purposes: self.purposes.clone(),
            content_use: self.content_use,
            page_signals: self.page_signals,
            user_agent: self.user_agent.clone(),
            identity: self.identity.signing(),
            mode: self.mode,
            max_wait: self.pacing.max_wait,
            pace_subresources: self.pace_subresources,
            heartbeat: self.pacing.heartbeat,
        }
    }

    pub fn client(&self, name: &str) -> Result<&Arc<Client>, Error> {
        self.clients.iter().find(|client| client.name.as_deref() == Some(name)).ok_or_else(|| {
            let names: Vec<_> = self.clients.iter().filter_map(|c| c.name.as_deref()).collect();
            let hint = match names.is_empty() {
                true => "add one to the settings".to_owned(),
                false => format!("choose from {}", names.join(", ")),
            };
            let message = format!("no [[client]] is named {name:?}; {hint}");
            Error::new(message).in_file(self.file.as_deref())
        })
    }

    /// The first broken rule that spans several keys: the key to blame, and the message.
    fn conflict(&self) -> Option<(&'static str, String)> {
        let Self { tls, identity, fleet, .. } = self;
        for pair in [
            [("tls.ca_cert", tls.ca_cert.is_some()), ("tls.ca_key", tls.ca_key.is_some())],
            [
                ("identity.url", identity.url.is_some()),
                ("identity.key_file", identity.key_file.is_some()),
            ],
            [
                ("fleet.cert_file", fleet.cert_file.is_some()),
                ("fleet.key_file", fleet.key_file.is_some()),
            ],
        ] {
            if let [(key, true), (other, false)] | [(other, false), (key, true)] = pair {
                return Some((key, format!("`{key}` needs `{other}`; set both or neither")));
            }
        }
        let listeners = (self.listen.iter().map(|&address| ("listen", address)))
            .chain(self.transparent.iter().map(|&address| ("transparent", address)))
            .chain(self.admin.listen.map(|address| ("admin.listen", address)));
        let mut taken = Vec::new();
        for (key, address) in listeners {
            let error = match key {
                _ if address.port() != 0 && taken.contains(&address) => {
                    Some(format!("{address} is listened on twice; give `{key}` another port"))
                }
                "admin.listen" => self.open_admin(address),
                _ => self.open_proxy(address),
            };
            if let Some(message) = error {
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
        let is_restricted =
            self.clients.iter().any(|client| client.admits.restricts_remote_callers());
        (!is_loopback(address) && !is_restricted).then(|| {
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

fn is_loopback(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}
