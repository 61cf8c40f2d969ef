//! The `[[client]]` and `[[site]]` entries.

use std::sync::Arc;

use super::Error;
use super::table::Table;
use super::value::{self, DELAY, WAIT, duration};
use crate::policy::client::{Admits, Client, Credentials};
use crate::policy::site::{Site, Treatment};

/// `implicit` holds the top-level values, and is the one client when there are no entries.
pub fn clients(tables: &[Table<'_>], implicit: Client) -> Result<Vec<Arc<Client>>, Error> {
    if tables.is_empty() {
        return Ok(vec![implicit.into()]);
    }
    let mut clients: Vec<Arc<Client>> = Vec::new();
    for table in tables {
        let name = table.get("name", value::client_name)?.ok_or_else(|| {
            table.error("name", "this [[client]] has no name; add one, as in name = \"otter\"")
        })?;
        if clients.iter().any(|earlier| earlier.name.as_ref() == Some(&name)) {
            let message = format!("an earlier [[client]] is also named {name:?}; rename one");
            return Err(table.error("name", message));
        }
        clients.push(client(table, name, implicit.clone())?.into());
    }
    Ok(clients)
}

pub fn site(table: &Table<'_>) -> Result<Site, Error> {
    let hosts = table.filled_list("hosts", value::host_pattern)?.ok_or_else(|| {
        table.error("hosts", "this [[site]] has no hosts; add them, as in hosts = [\"*.example\"]")
    })?;
    Ok(Site {
        hosts,
        treatment: treatment(table)?,
        delay: table.get("delay", duration(DELAY))?,
        concurrency: table.get("concurrency", value::per_host)?,
        on_unreachable: table.get("on_unreachable", value::on_unreachable)?,
    })
}

fn client(table: &Table<'_>, name: Arc<str>, top: Client) -> Result<Client, Error> {
    let credentials = table.secret("password")?.map(|it| Credentials::new(&name, it.expose()));
    let admits = match (credentials, table.filled_list("networks", value::network)?) {
        (None, None) => Admits::Loopback,
        (None, Some(networks)) => Admits::Networks(networks),
        (Some(credentials), None) => Admits::Password(credentials),
        (Some(credentials), Some(networks)) => Admits::PasswordAndNetworks(credentials, networks),
    };
    Ok(Client {
        name: Some(name),
        admits,
        agents: table.filled_list("agents", value::agent)?.map_or(top.agents, Arc::from),
        purposes: table.list("purposes", value::purpose)?.map_or(top.purposes, Arc::from),
        user_agent: table.get("user_agent", value::user_agent)?,
        mode: table.get("mode", value::mode)?.unwrap_or(top.mode),
        max_wait: table.get("max_wait", duration(WAIT))?.unwrap_or(top.max_wait),
        pace_subresources: (table.get("pace_subresources", value::flag)?)
            .unwrap_or(top.pace_subresources),
    })
}

fn treatment(table: &Table<'_>) -> Result<Treatment, Error> {
    let given = [
        ("block", table.get("block", value::flag)?.filter(|&on| on).map(|_| Treatment::Block)),
        ("exempt", table.get("exempt", value::reason)?.map(Treatment::Exempt)),
        ("tunnel", table.get("tunnel", value::reason)?.map(Treatment::Tunnel)),
    ];
    let mut given = given.into_iter().filter_map(|(key, treatment)| Some((key, treatment?)));
    match (given.next(), given.next()) {
        (None, _) => Ok(Treatment::Check),
        (Some((_, treatment)), None) => Ok(treatment),
        (Some((first, _)), Some((second, _))) => {
            let message = format!("a [[site]] cannot have both `{first}` and `{second}`; keep one");
            Err(table.error(second, message))
        }
    }
}
