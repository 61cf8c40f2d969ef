//! The `[[client]]` and `[[site]]` entries. [`declare_table`] explains the notation.

use std::collections::{HashMap, HashSet};
use std::num::{NonZeroU32, NonZeroU64};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderValue;
use ipnet::IpNet;

use super::declare::declare_table;
use super::error::Error;
use super::secret::Secret;
use super::table::{Declared, Table};
use super::value::{self, BUDGET_PERIOD, DELAY, WAIT, duration};
use crate::policy::client::{Admits, Client, Clients, Credentials, Mode};
use crate::policy::pacing::{HeartbeatMode, PaceSubresources, SitePacing};
use crate::policy::pattern::HostPattern;
use crate::policy::site::{OnUnreachable, Site, Sites, Treatment};
use crate::policy::usage::Purpose;

declare_table! {
    pub struct ClientEntry = "client" {
        /// Required.
        name: Option<Arc<str>> = get(value::name);
        password: Option<Secret> = secret("password_file");
        password_file: Option<PathBuf> = path();
        networks: Option<Vec<IpNet>> = non_empty_list(value::network);
        agents: Option<Arc<[String]>> = non_empty_list(value::agent);
        user_agent: Option<HeaderValue> = get(value::user_agent);
        purposes: Option<Arc<[Purpose]>> = list(value::purpose);
        mode: Option<Mode> = get(value::mode);
        max_wait: Option<Duration> = get(duration(WAIT));
        pace_subresources: Option<PaceSubresources> = get(value::pace_subresources);
        heartbeat: Option<HeartbeatMode> = get(value::heartbeat);
    }
}

declare_table! {
    pub struct SiteEntry = "site" {
        /// Required.
        hosts: Option<Vec<HostPattern>> = non_empty_list(value::host_pattern);
        block: bool = get(value::flag) or false;
        exempt: Option<Arc<str>> = get(value::reason);
        tunnel: Option<Arc<str>> = get(value::reason);
        insecure: Option<Arc<str>> = get(value::reason);
        delay: Option<Duration> = get(duration(DELAY));
        concurrency: Option<NonZeroU32> = get(value::per_host);
        on_unreachable: Option<OnUnreachable> = get(value::on_unreachable);
        group: Option<Arc<str>> = get(value::name);
        latency_factor: Option<f64> = get(value::latency_factor);
        max_refusals: Option<NonZeroU32> = get(value::per_host);
        max_requests: Option<NonZeroU64> = get(value::max_requests);
        max_bytes: Option<NonZeroU64> = get(value::max_bytes);
        budget_period: Option<Duration> = get(duration(BUDGET_PERIOD));
        bandwidth: Option<NonZeroU64> = get(value::bandwidth);
    }
}

/// `implicit` holds the top-level values, and is the one client when there are no entries.
pub fn clients(top: &Table<'_>, implicit: Client) -> Result<Clients, Error> {
    let tables = top.entries(ClientEntry::KEYS.table)?;
    if tables.is_empty() {
        return Ok(Clients::from_iter([implicit]));
    }
    let mut names = HashSet::new();
    tables.iter().map(|table| client(table, &implicit, &mut names)).collect()
}

pub fn sites(top: &Table<'_>) -> Result<Sites, Error> {
    let (mut sites, mut groups) = (Vec::new(), HashMap::<_, SitePacing>::new());
    for table in top.entries(SiteEntry::KEYS.table)? {
        let site = site(&table)?;
        if let Some(name) = &site.pacing.group {
            let group = groups.entry(name.clone()).or_default();
            if group.budget_period.zip(site.pacing.budget_period).is_some_and(|(a, b)| a != b) {
                let message = format!(
                    "an earlier [[site]] gives the group {name:?} another `budget_period`; keep one"
                );
                return Err(table.error("budget_period", message));
            }
            group.tighten(&site.pacing);
        }
        sites.push(site);
    }
    let with_group_pacing = |site: Site| match &site.pacing.group {
        Some(name) => Site { pacing: groups[name].clone(), ..site },
        None => site,
    };
    Ok(sites.into_iter().map(with_group_pacing).collect())
}

fn client(table: &Table<'_>, top: &Client, names: &mut HashSet<Arc<str>>) -> Result<Client, Error> {
    let entry = ClientEntry::read(table)?;
    let name = entry.name.ok_or_else(|| {
        table.error("name", "this [[client]] has no name; add one, as in name = \"otter\"")
    })?;
    if !names.insert(name.clone()) {
        let message = format!("an earlier [[client]] is also named {name:?}; rename one");
        return Err(table.error("name", message));
    }
    let credentials = entry.password.map(|it| Credentials::new(&name, it.expose()));
    Ok(Client {
        name: Some(name),
        admits: match (credentials, entry.networks) {
            (None, None) => Admits::Loopback,
            (None, Some(networks)) => Admits::Networks(networks),
            (Some(credentials), None) => Admits::Password(credentials),
            (Some(credentials), Some(ranges)) => Admits::PasswordAndNetworks(credentials, ranges),
        },
        agents: entry.agents.unwrap_or_else(|| top.agents.clone()),
        purposes: entry.purposes.unwrap_or_else(|| top.purposes.clone()),
        user_agent: entry.user_agent,
        mode: entry.mode.unwrap_or(top.mode),
        max_wait: entry.max_wait.unwrap_or(top.max_wait),
        pace_subresources: entry.pace_subresources.unwrap_or(top.pace_subresources),
        heartbeat: entry.heartbeat.unwrap_or(top.heartbeat),
    })
}

fn site(table: &Table<'_>) -> Result<Site, Error> {
    let entry = SiteEntry::read(table)?;
    let mut hosts = entry.hosts.ok_or_else(|| {
        table.error("hosts", "this [[site]] has no hosts; add them, as in hosts = [\"*.example\"]")
    })?;
    hosts.shrink_to_fit();
    let both = |first, second| {
        table.error(
            second,
            format!("a [[site]] cannot have both `{first}` and `{second}`; keep one"),
        )
    };
    let treatment = match (entry.block, entry.exempt, entry.tunnel) {
        (false, None, None) => Treatment::Check,
        (true, None, None) => Treatment::Block,
        (false, Some(reason), None) => Treatment::Exempt(reason),
        (false, None, Some(reason)) => Treatment::Tunnel(reason),
        (true, Some(_), _) => return Err(both("block", "exempt")),
        (true, None, Some(_)) => return Err(both("block", "tunnel")),
        (false, Some(_), Some(_)) => return Err(both("exempt", "tunnel")),
    };
    let pacing = SitePacing {
        group: entry.group,
        delay: entry.delay,
        concurrency: entry.concurrency,
        latency_factor: entry.latency_factor,
        max_refusals: entry.max_refusals,
        max_requests: entry.max_requests,
        max_bytes: entry.max_bytes,
        budget_period: entry.budget_period,
        bandwidth: entry.bandwidth,
    };
    let (insecure, on_unreachable) = (entry.insecure, entry.on_unreachable);
    Ok(Site { hosts, treatment, insecure, pacing, on_unreachable })
}
