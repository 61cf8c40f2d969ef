//! The `[[client]]` entries. [`declare_table`] explains the notation.

use std::collections::HashSet;
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderValue;
use ipnet::IpNet;

use super::Error;
use super::document::NamedFiles;
use super::host_list::{self, Effect, ListNotes};
use super::schema::{Declared, declare_table};
use super::table::Table;
use super::value::{self, BUDGET_PERIOD, Secret, WAIT, duration};
use crate::policy::client::{Admits, Client, Clients, Credentials, Mode, RefusalBody};
use crate::policy::heartbeat::HeartbeatMode;
use crate::policy::host_index::HostIndex;
use crate::policy::identity::SigningIdentity;
use crate::policy::pacing::PaceSubresources;
use crate::policy::pattern::HostPattern;
use crate::policy::quota::{Quota, Rate, Share};
use crate::policy::usage::{ContentUse, Purpose};
use crate::target::Origin;

declare_table! {
    pub struct ClientEntry = "client" {
        name: Option<Arc<str>> = get(value::name);
        password: Option<Vec<Secret>> = secrets("password_file");
        password_file: Option<PathBuf> = path();
        networks: Option<Vec<IpNet>> = non_empty_list(value::network);
        hosts: Option<Vec<HostPattern>> = non_empty_list(value::host_pattern);
        hosts_file: Option<PathBuf> = path();
        agents: Option<Arc<[String]>> = non_empty_list(value::agent);
        user_agent: Option<HeaderValue> = get(value::user_agent);
        identity: Option<ClientIdentity> = inline();
        sign: Option<bool> = get(value::flag);
        purposes: Option<Arc<[Purpose]>> = list(value::choice);
        content_use: Option<ContentUse> = get(value::choice);
        page_signals: Option<bool> = get(value::flag);
        mode: Option<Mode> = get(value::choice);
        max_wait: Option<Duration> = get(duration(WAIT));
        max_requests: Option<NonZeroU64> = get(value::max_requests);
        max_bytes: Option<NonZeroU64> = get(value::max_bytes);
        budget_period: Option<Duration> = get(duration(BUDGET_PERIOD));
        rate: Option<Rate> = get(value::rate);
        budget_share: Option<Share> = get(value::share);
        pace_subresources: Option<PaceSubresources> = get(value::pace_subresources);
        heartbeat: Option<HeartbeatMode> = get(value::heartbeat);
        page_cache: Option<bool> = get(value::flag);
        refusals: Option<RefusalBody> = get(value::choice);
    }
}

declare_table! {
    pub struct ClientIdentity = "client.identity" {
        url: Option<Origin> = get(value::identity_url);
        key_file: Option<PathBuf> = path();
        previous_keys: Vec<PathBuf> = paths() or Vec::new();
    }
}

/// Reads the entries. Each inherits what it leaves out from `implicit`, which holds the top-level
/// values and is the only client if there are no entries. `budget_period` is that of `[pacing]`.
pub fn read(
    top: &Table<'_>,
    implicit: Client,
    budget_period: Duration,
    notes: &mut ListNotes,
) -> Result<Clients, Error> {
    let tables = top.entries(ClientEntry::KEYS.table)?;
    if tables.is_empty() {
        return Ok(Clients::from_iter([implicit]));
    }
    let mut names = HashSet::new();
    tables.iter().map(|table| client(table, &implicit, budget_period, &mut names, notes)).collect()
}

fn client(
    table: &Table<'_>,
    top: &Client,
    budget_period: Duration,
    names: &mut HashSet<Arc<str>>,
    notes: &mut ListNotes,
) -> Result<Client, Error> {
    let entry = ClientEntry::read(table)?;
    let name = entry.name.ok_or_else(|| {
        table.error("name", "this [[client]] has no name; add one, as in name = \"otter\"")
    })?;
    if !names.insert(name.clone()) {
        let message = format!("an earlier [[client]] is also named {name:?}; rename one");
        return Err(table.error("name", message));
    }
    let ClientEntry { max_requests, max_bytes, .. } = entry;
    if entry.budget_period.is_some() && max_requests.or(max_bytes).is_none() {
        let fix = "is the period of the client's quota; add `max_requests` or `max_bytes`";
        return Err(table.invalid("budget_period", fix));
    }
    let period = entry.budget_period.unwrap_or(budget_period);
    let identity = match entry.identity {
        None => top.identity.clone(),
        Some(ClientIdentity { url: Some(url), key_file: Some(key_file), previous_keys }) => {
            Some(Arc::new(SigningIdentity { url, key_file, previous_keys }))
        }
        Some(_) => {
            let example = "identity = { url = \"https://bot.example\", key_file = \"bot.key\" }";
            return Err(table.invalid("identity", format!("needs both keys, as in {example}")));
        }
    };
    if entry.sign == Some(true) && identity.is_none() {
        let message = "`sign = true` needs a key; set `url` and `key_file` under [identity]";
        return Err(table.error("sign", message));
    }
    let credentials = entry
        .password
        .map(|passwords| passwords.iter().map(|it| Credentials::new(&name, it.expose())).collect());
    Ok(Client {
        scope: scope(table, &name, entry.hosts, entry.hosts_file, notes)?,
        name: Some(name),
        admits: match (credentials, entry.networks) {
            (None, None) => Admits::Loopback,
            (None, Some(networks)) => Admits::Networks(networks),
            (Some(credentials), None) => Admits::Password(credentials),
            (Some(credentials), Some(ranges)) => Admits::PasswordAndNetworks(credentials, ranges),
        },
        agents: entry.agents.unwrap_or_else(|| top.agents.clone()),
        purposes: entry.purposes.unwrap_or_else(|| top.purposes.clone()),
        content_use: entry.content_use.or(top.content_use),
        page_signals: entry.page_signals.unwrap_or(top.page_signals),
        user_agent: entry.user_agent.or_else(|| top.user_agent.clone()),
        identity: identity.filter(|_| entry.sign != Some(false)),
        mode: entry.mode.unwrap_or(top.mode),
        max_wait: entry.max_wait.unwrap_or(top.max_wait),
        quota: max_requests.or(max_bytes).map(|_| Quota { max_requests, max_bytes, period }),
        rate: entry.rate,
        budget_share: entry.budget_share,
        pace_subresources: entry.pace_subresources.unwrap_or(top.pace_subresources),
        heartbeat: entry.heartbeat.unwrap_or(top.heartbeat),
        page_cache: entry.page_cache.unwrap_or(top.page_cache),
        refusals: entry.refusals.unwrap_or(top.refusals),
    })
}

/// The hosts that a client may ask. They are read as strictly as those of an exemption, since both
/// grant something. An empty list grants no host.
fn scope(
    table: &Table<'_>,
    name: &str,
    hosts: Option<Vec<HostPattern>>,
    hosts_file: Option<PathBuf>,
    notes: &mut ListNotes,
) -> Result<Option<Vec<Arc<HostIndex>>>, Error> {
    let mut scope = Vec::new();
    if hosts.is_some() {
        let (patterns, _) = host_list::patterns(table, hosts, None, Effect::Exempts)?;
        scope.push(Arc::new(patterns.iter().collect()));
    }
    if let Some(path) = hosts_file {
        if !notes.scopes.contains_key(&path) {
            let (patterns, list) =
                host_list::patterns(table, None, Some(path.clone()), Effect::Exempts)?;
            list.iter().for_each(|list| notes.add(list));
            notes.scopes.insert(path.clone(), Arc::new(patterns.iter().collect()));
        }
        let listed = notes.scopes[&path].clone();
        if scope.is_empty() && *listed == HostIndex::default() && table.opens(NamedFiles::HostLists)
        {
            let message =
                format!("the client {name:?} has no hosts, so all its requests are refused");
            notes.warnings.push(table.error("hosts_file", message));
        }
        scope.push(listed);
    }
    Ok(Some(scope).filter(|scope| !scope.is_empty()))
}
