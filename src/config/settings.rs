//! The settings as a whole: the top-level keys, loading, and the rules that span several keys.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use http::HeaderValue;
use nix::errno::Errno;
use nix::unistd::{AccessFlags, User, access, geteuid};

use super::clients::{self, ClientEntry};
use super::document::{Document, NamedFiles};
use super::files::{self, SettingsFile};
use super::host_list::ListNotes;
use super::schema::{Declared, declare_table};
use super::sections::*;
use super::table::Table;
use super::value::{self, Secret};
use super::{Error, sites};
use crate::digest::Sha256;
use crate::policy::client::{Admits, AuthError, Client, Clients, Credentials, Mode, RefusalBody};
use crate::policy::identity::{SignatureAgent, SigningIdentity};
use crate::policy::pacing::PaceSubresources;
use crate::policy::pattern::OriginPattern;
use crate::policy::site::{OnUnreachable, Site, Sites, Treatment};
use crate::policy::usage::{ContentUse, Purpose};
use crate::target::{Host, Origin};

const SERVICE_USER: &str = "crawlgate";

declare_table! {
    /// Everything that the operator can set, with defaults filled in and paths made absolute.
    pub struct Settings = "" {
        listen: Vec<SocketAddr> =
            list(value::listener) or vec![(Ipv4Addr::LOCALHOST, 3128).into()], restart;
        listen_tls: Vec<SocketAddr> = list(value::tls_listener) or Vec::new(), restart;
        transparent: Vec<SocketAddr> = list(value::listener) or Vec::new(), restart;
        /// Loading replaces the empty default with the directory that the environment gives.
        state_dir: PathBuf = path() or PathBuf::new(), restart;
        agents: Arc<[String]> = list(value::agent) or [].into();
        user_agent: Option<HeaderValue> = get(value::user_agent);
        purposes: Arc<[Purpose]> = list(value::choice) or [].into();
        content_use: Option<ContentUse> = get(value::choice);
        page_signals: bool = get(value::flag) or true;
        mode: Mode = get(value::choice) or Mode::Enforce;
        pace_subresources: PaceSubresources = get(value::pace_subresources) or PaceSubresources::Page;
        refusals: RefusalBody = get(value::choice) or RefusalBody::Text;
    }
    sections {
        robots: RobotsSettings;
        pacing: Pacing;
        page_cache: PageCacheSettings;
        upstream: Upstream;
        tls: Tls;
        audit: Audit;
        admin: Admin;
        identity: Identity;
        fleet: Fleet;
        limits: Limits;
    }
    computed {
        /// There is always a client: without `[[client]]` entries, an implicit one admits everyone.
        clients: Clients;
        sites: Sites;
        /// The hosts that `run --passthrough` names.
        passthrough: Vec<OriginPattern>;
        file: Option<PathBuf>;
        /// The keys that `--set` gave, without their values.
        overridden: Vec<String>;
        /// The state directory that the file names, or the service's. The overrides in that
        /// directory also bind a gate that keeps its own state elsewhere.
        file_state_dir: Option<PathBuf>;
        /// The part of [`Self::warnings`] that reading the entries' hosts found.
        host_warnings: Vec<Error>;
        /// The digest of the file's bytes, each `--set`, and the digest of each `hosts_file`.
        sha256: Sha256;
    }
}

/// Finds, reads and validates the settings, given `--config`, `--state-dir` and each `--set`.
pub fn load(
    file: Option<&Path>,
    state_dir: Option<&Path>,
    set_args: &[String],
    named_files: NamedFiles,
) -> Result<Settings, Error> {
    let state_dir = state_dir.map(files::absolute).transpose()?;
    let file = SettingsFile::find(file)?;
    Settings::from_file(&file, state_dir, set_args, named_files).map_err(|error| file.blame(error))
}

impl Settings {
    pub(super) fn from_file(
        file: &SettingsFile,
        state_dir: Option<PathBuf>,
        set_args: &[String],
        named_files: NamedFiles,
    ) -> Result<Self, Error> {
        let document = Document::parse(file, set_args, named_files)?;
        let top = Table::top(&document)?;
        let mut settings = Self::read(&top)?;
        if settings.listen.is_empty() && settings.listen_tls.is_empty() {
            return Err(top.invalid("listen", "is empty; list at least one, or set `listen_tls`"));
        }
        settings.state_dir = match state_dir.unwrap_or(settings.state_dir) {
            unset if unset.as_os_str().is_empty() => files::default_state_dir()?,
            dir => dir,
        };
        let mut notes = ListNotes::default();
        let implicit = settings.implicit_client();
        let period = settings.pacing.budget_period;
        let clients = clients::read(&top, implicit, period, &mut notes)?;
        let sites = sites::read(&top, &clients, &mut notes)?;
        // No argument can hold a NUL, so a NUL separates the parts without ambiguity.
        let digests = notes.digests.iter().map(Sha256::to_string);
        let mut parts = vec![file.bytes.clone()];
        parts.extend(set_args.iter().cloned().chain(digests).map(String::into_bytes));
        let settings = Self {
            clients,
            sites,
            file: file.path.clone(),
            overridden: document.overridden_keys(),
            file_state_dir: document.file_state_dir().or(file.service_state_dir()),
            host_warnings: notes.warnings.into_iter().map(|it| file.blame(it)).collect(),
            sha256: Sha256::of(&parts.join(&0)),
            ..settings
        };
        let Some((key, message)) = settings.conflict() else { return Ok(settings) };
        Err(match key.split_once('.') {
            Some((section, key)) => top.section(section)?.error(key, message),
            None => top.error(key, message),
        })
    }

    /// Reads and validates settings whose relative paths start from `base`.
    #[cfg(test)]
    pub fn parse(text: &str, base: &Path) -> Result<Self, Error> {
        Self::from_file(&SettingsFile::from_text(text, base), None, &[], NamedFiles::All)
    }

    /// Checks the rules that span several keys, as a caller must after changing a field.
    pub fn validate(&self) -> Result<(), Error> {
        self.conflict().map_or(Ok(()), |(_, message)| Err(Error::new(message)))
    }

    /// Warnings about settings that are valid, but will not have the effect intended. They are
    /// worked out when asked for, since a flag may have turned the page cache on after loading.
    pub fn warnings(&self) -> impl Iterator<Item = Error> {
        let unused = [self.unused_min_age(), self.unused_share(), self.unused_certificate()];
        self.host_warnings.iter().cloned().chain(unused.into_iter().flatten())
    }

    fn unused_share(&self) -> Option<Error> {
        let of_sites = self.sites.iter().map(|it| it.pacing.max_requests.or(it.pacing.max_bytes));
        let mut budgets = of_sites.chain([self.pacing.max_requests, self.pacing.max_bytes]);
        let has_share = self.clients.iter().any(|client| client.budget_share.is_some());
        (has_share && budgets.all(|it| it.is_none())).then(|| {
            Error::new(
                "budget_share has no effect while no host has a budget; set max_requests or \
                 max_bytes under [pacing] or in a [[site]]",
            )
        })
    }

    fn unused_certificate(&self) -> Option<Error> {
        (self.tls.cert_file.is_some() && self.listen_tls.is_empty()).then(|| {
            Error::new(
                "tls.cert_file has no effect, and no port takes TLS; name one in `listen_tls`, \
                 above the first [table]",
            )
        })
    }

    fn unused_min_age(&self) -> Option<Error> {
        let is_set_for = |site: &Site| site.min_age.is_some_and(|age| !age.is_zero());
        let key = match self.page_cache.mode {
            CacheMode::Off if !self.page_cache.min_age.is_zero() => "page_cache.min_age",
            CacheMode::Off if self.sites.iter().any(is_set_for) => "min_age in a [[site]]",
            _ => return None,
        };
        Some(Error::new(format!(
            "{key} has no effect while the page cache is off; set page_cache.mode = \"on\", or \
             start the gate with --cache"
        )))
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

    /// The first `[[site]]` entry that covers `host` for the client of this name.
    pub fn site(&self, host: &Host, client: Option<&str>) -> Option<&Site> {
        self.sites.first_match(host, client)
    }

    /// The strictest `on_unreachable` that any client has for `host`. They all share one fetch of its
    /// robots.txt, which gets further tries if a failure would close the site to any of them.
    pub fn strictest_on_unreachable(&self, host: &Host) -> OnUnreachable {
        let denies = |site: Option<&Site>| {
            let own = site.and_then(|site| site.on_unreachable);
            own.unwrap_or(self.robots.on_unreachable) == OnUnreachable::Deny
        };
        match self.sites.first_matches(host).any(denies) {
            true => OnUnreachable::Deny,
            false => OnUnreachable::Allow,
        }
    }

    /// How requests to `origin` are treated, given its `[[site]]` entry. A block in the entry wins
    /// over `--passthrough`, which wins over the rest.
    pub fn treatment<'a>(&self, origin: &Origin, site: Option<&'a Site>) -> &'a Treatment {
        static NAMED_BY_FLAG: LazyLock<Treatment> =
            LazyLock::new(|| Treatment::Passthrough("run --passthrough".into()));
        let is_named = self.passthrough.iter().any(|pattern| pattern.matches(origin));
        match site {
            _ if is_named && !site.is_some_and(Site::is_blocked) => &NAMED_BY_FLAG,
            Some(site) => &site.treatment,
            None => &Treatment::Check,
        }
    }

    /// Whether any host is passed through.
    pub fn has_passthrough(&self) -> bool {
        !self.passthrough.is_empty() || self.sites.has_passthrough()
    }

    /// The files that hold a private key: the operator's own CA's, the TLS listeners', and every signing key.
    pub fn key_files(&self) -> Vec<PathBuf> {
        let identities = self.clients.iter().filter_map(|client| client.identity.as_deref());
        let of_clients = identities.flat_map(|it| it.previous_keys.iter().chain([&it.key_file]));
        let Identity { key_file, previous_keys, .. } = &self.identity;
        let of_tls = self.tls.ca_key.iter().chain(&self.tls.key_file);
        of_clients.chain(key_file).chain(previous_keys).chain(of_tls).cloned().collect()
    }

    /// The form of Signature-Agent that `host` gets, or `None` if its requests go unsigned.
    pub fn signature_agent(&self, host: &Host, client: Option<&str>) -> Option<SignatureAgent> {
        let Some(site) = self.site(host, client) else {
            return Some(self.identity.signature_agent);
        };
        site.is_signed_for().then(|| site.signature_agent.unwrap_or(self.identity.signature_agent))
    }

    /// Where the audit log goes; `-` is stdout.
    pub fn audit_path(&self) -> PathBuf {
        self.audit.path.clone().unwrap_or_else(|| self.state_dir.join("audit.jsonl"))
    }

    /// Where the page cache is kept.
    pub fn page_cache_dir(&self) -> PathBuf {
        self.page_cache.dir.clone().unwrap_or_else(|| self.state_dir.join("pages"))
    }

    /// Whether the gate must contact nobody.
    pub fn is_offline(&self) -> bool {
        self.page_cache.mode == CacheMode::Offline
    }

    /// Whether any client or `[[site]]` has `mode = "observe"`.
    pub fn observes(&self) -> bool {
        self.clients.iter().any(|client| client.mode == Mode::Observe)
            || self.sites.iter().any(|site| site.mode == Some(Mode::Observe))
    }

    /// Replaces the clients with a single one that admits everyone. The new client has the policy
    /// of the named client, or of the top level.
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

    /// The client that has the policy of the top level, and admits everyone.
    pub fn implicit_client(&self) -> Client {
        let Identity { url, key_file, previous_keys, .. } = self.identity.clone();
        let identity = url.zip(key_file).map(|(url, key_file)| SigningIdentity {
            url,
            key_file,
            previous_keys,
        });
        Client {
            name: None,
            admits: Admits::Everyone,
            scope: None,
            agents: self.agents.clone(),
            purposes: self.purposes.clone(),
            content_use: self.content_use,
            page_signals: self.page_signals,
            user_agent: self.user_agent.clone(),
            identity: identity.map(Arc::new),
            mode: self.mode,
            max_wait: self.pacing.max_wait,
            quota: None,
            rate: None,
            budget_share: None,
            pace_subresources: self.pace_subresources,
            heartbeat: self.pacing.heartbeat,
            page_cache: true,
            refusals: self.refusals,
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

    /// Reads the last password of the named client, if it has any. The settings keep only digests, so
    /// the file is read again, with the same `set_args`. No other client's `password_file` is
    /// opened, since this user may not be allowed to read it.
    pub fn read_password(&self, name: &str, set_args: &[String]) -> Result<Option<Secret>, Error> {
        self.client(name)?;
        let file = SettingsFile::read(self.file.clone())?;
        let read = || {
            let document = Document::parse(&file, set_args, NamedFiles::All)?;
            for table in Table::top(&document)?.entries(ClientEntry::KEYS.table)? {
                if table.get("name", value::name)?.as_deref() == Some(name) {
                    return Ok(ClientEntry::read(&table)?.password.and_then(|mut all| all.pop()));
                }
            }
            Err(Error::new("the file changed while it was being read; try again"))
        };
        read().map_err(|error| file.blame(error))
    }

    /// Lets a private gate use the system service's settings without its files. A state directory
    /// or a CA that belongs to another user is given up, unless a flag named it.
    pub fn avoid_service_files(&mut self, state_dir_flag: Option<&Path>) -> Result<(), Error> {
        if !self.is_of_service() {
            return Ok(());
        }
        let keep_state_dir = state_dir_flag.is_some() || self.is_overridden("state_dir");
        if !keep_state_dir && belongs_to_another_user(&self.state_dir) {
            self.state_dir = files::default_state_dir()?;
        }
        let is_unreadable = |key: &Path| access(key, AccessFlags::R_OK).is_err();
        if !self.is_overridden("tls") && self.tls.ca_key.as_deref().is_some_and(is_unreadable) {
            (self.tls.ca_cert, self.tls.ca_key) = (None, None);
        }
        Ok(())
    }

    /// Makes a private gate's only client go unsigned if its key belongs to another user, unless a
    /// flag named the key. Returns the warning to show in that case.
    pub fn avoid_service_key(&mut self) -> Option<String> {
        let key_file = self.clients.first()?.identity.as_ref()?.key_file.clone();
        let cause = access(&key_file, AccessFlags::R_OK).err()?;
        // systemd's credentials exist only while the service runs.
        let is_of_another = cause == Errno::EACCES || self.is_of_service();
        let is_named = self.overridden.iter().any(|key| key == "identity.key_file")
            && self.identity.key_file.as_ref() == Some(&key_file);
        if !is_of_another || is_named {
            return None;
        }
        self.change_clients(|client| client.identity = None);
        Some(format!(
            "requests go unsigned, since this user cannot read the signing key {}: {}; crawl \
             through the gate that holds it, or give your own with --set identity.key_file=FILE",
            key_file.display(),
            cause.desc()
        ))
    }

    fn is_of_service(&self) -> bool {
        self.file.as_deref() == Some(Path::new(files::SYSTEM_SETTINGS))
    }

    /// The first broken rule that spans several keys: the key to blame, and the message.
    fn conflict(&self) -> Option<(&'static str, String)> {
        let Self { tls, identity, fleet, .. } = self;
        let pairs = [
            ("tls.ca_cert", tls.ca_cert.is_some()),
            ("tls.ca_key", tls.ca_key.is_some()),
            ("tls.cert_file", tls.cert_file.is_some()),
            ("tls.key_file", tls.key_file.is_some()),
            ("identity.url", identity.url.is_some()),
            ("identity.key_file", identity.key_file.is_some()),
            ("fleet.cert_file", fleet.cert_file.is_some()),
            ("fleet.key_file", fleet.key_file.is_some()),
        ];
        for pair in pairs.chunks(2) {
            if let [(key, true), (other, false)] | [(other, false), (key, true)] = pair {
                return Some((key, format!("`{key}` needs `{other}`; set both or neither")));
            }
        }
        if !self.listen_tls.is_empty() && tls.cert_file.is_none() {
            let not_these = match (&tls.ca_cert, &fleet.cert_file) {
                (Some(_), _) => "; `ca_cert` and `ca_key` only sign the certificates of sites",
                (None, Some(_)) => "; those under [fleet] are only for the fleet's server",
                (None, None) => "",
            };
            let message = format!(
                "`listen_tls` needs a certificate for the name by which crawlers call the gate; \
                 set `cert_file` and `key_file` under [tls]{not_these}"
            );
            return Some(("listen_tls", message));
        }
        let sentinel_login = [
            ("fleet.sentinel_user", fleet.sentinel_user.is_some()),
            ("fleet.sentinel_password_file", fleet.sentinel_password_file.is_some()),
        ];
        if let Some((key, _)) = sentinel_login.iter().find(|it| it.1 && fleet.sentinel.is_none()) {
            return Some((key, format!("`{key}` needs `fleet.sentinel`, the primary's name")));
        }
        let listeners = (self.listen.iter().map(|&address| ("listen", address)))
            .chain(self.listen_tls.iter().map(|&address| ("listen_tls", address)))
            .chain(self.transparent.iter().map(|&address| ("transparent", address)))
            .chain(self.admin.listen.map(|address| ("admin.listen", address)));
        let mut taken = Vec::new();
        for (key, address) in listeners {
            let error = match key {
                "listen_tls" if self.listen.iter().any(|&plain| share_a_port(plain, address)) => {
                    Some(format!(
                        "`listen` has the port of {address} already; give `listen_tls` another \
                         port, or set listen = [] to take only TLS"
                    ))
                }
                _ if address.port() != 0 && taken.contains(&address) => {
                    Some(format!("{address} is listened on twice; give `{key}` another port"))
                }
                "admin.listen" if is_loopback(address) || self.admin.token.is_some() => None,
                "admin.listen" => Some(format!(
                    "`admin.listen` on {address} would show the crawl to other machines; \
                     set `admin.token` or `admin.token_file`, or listen on 127.0.0.1"
                )),
                _ => self.open_proxy(address),
            };
            if let Some(message) = error {
                return Some((key, message));
            }
            taken.push(address);
        }
        let parent =
            self.upstream.parent_source().filter(|_| self.pacing.group_by == GroupBy::Ip)?;
        let message = format!(
            "`pacing.group_by = \"ip\"` needs sites' addresses, which only the `{parent}` proxy \
             learns; group by \"host\" or \"domain\""
        );
        Some(("pacing.group_by", message))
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
}

/// Whether two listeners cannot both be bound.
fn share_a_port(one: SocketAddr, other: SocketAddr) -> bool {
    let has_wildcard = one.ip().is_unspecified() || other.ip().is_unspecified();
    let overlap = one.ip() == other.ip() || (has_wildcard && one.is_ipv4() == other.is_ipv4());
    overlap && one.port() == other.port() && one.port() != 0
}

fn is_loopback(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}

/// The service's files count as another user's even for root, who could write among them.
fn belongs_to_another_user(path: &Path) -> bool {
    let Some((path, found)) = path.ancestors().find_map(|it| Some((it, it.metadata().ok()?)))
    else {
        return false;
    };
    let service = User::from_name(SERVICE_USER).ok().flatten().map(|user| user.uid);
    access(path, AccessFlags::W_OK).is_err()
        || service.is_some_and(|uid| uid.as_raw() == found.uid() && uid != geteuid())
}
