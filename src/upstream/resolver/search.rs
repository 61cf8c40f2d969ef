//! One lookup: which names are tried, and which address family is believed.

use std::future::ready;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use hickory_proto::rr::{Name, RecordType};
use tokio::time::timeout;

use super::error::LookupError;
use super::servers::{NameServers, Records, TimeLimit};

/// How long IPv6 addresses are waited for once the A query has found no such name.
const AAAA_AFTER_NXDOMAIN: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Question {
    /// The name in lower case, without a trailing dot.
    pub name: Arc<str>,
    pub search: Search,
}

/// Whether a name may be tried under the search domains.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Search {
    #[default]
    AsWritten,
    Domains,
}

/// The records of the address family that answered with addresses first.
pub(super) struct FirstFamily {
    pub records: Records,
    /// The other family's query, which may have ended.
    pub other: FamilyQuery,
}

pub(super) type FamilyQuery = Pin<Box<dyn Future<Output = Result<Records, LookupError>> + Send>>;

pub(super) async fn look_up(
    servers: &Arc<NameServers>,
    Question { name, search }: &Question,
    time_limit: TimeLimit,
) -> Result<FirstFamily, LookupError> {
    let config = servers.config();
    let domains = if *search == Search::Domains { &config.search[..] } else { &[] };
    let as_written = || both_families(servers, name, time_limit);
    let searched = || under_domains(servers, name, domains, time_limit);

    if name.contains('.') || domains.is_empty() {
        return match as_written().await {
            // A search domain's failure says nothing about a name that was meant as written.
            Err(LookupError::NoSuchName) => {
                searched().await.map_err(|error| error.if_exhausted_or(LookupError::NoSuchName))
            }
            found => found,
        };
    }
    let search_first = config.options.ndots > 0;
    if !search_first && let ended @ (Ok(_) | Err(LookupError::Exhausted(_))) = as_written().await {
        return ended;
    }
    match searched().await {
        Err(error) if search_first && !config.options.no_tld_query => {
            as_written().await.map_err(|last| last.if_exhausted_or(error))
        }
        found => found,
    }
}

async fn under_domains(
    servers: &Arc<NameServers>,
    name: &str,
    domains: &[String],
    time_limit: TimeLimit,
) -> Result<FirstFamily, LookupError> {
    let mut failure = LookupError::NoSuchName;
    for domain in domains {
        match both_families(servers, &format!("{name}.{domain}"), time_limit).await {
            Err(error) if error.is_answer() => {}
            Err(error @ LookupError::Server(..)) => failure = error,
            ended => return ended,
        }
    }
    Err(failure)
}

async fn both_families(
    servers: &Arc<NameServers>,
    name: &str,
    time_limit: TimeLimit,
) -> Result<FirstFamily, LookupError> {
    // The labels are given as bytes, since hickory refuses text with an underscore or a hyphen in
    // some places.
    let labels = name.split('.').map(str::as_bytes);
    let name = Name::from_labels(labels).map_err(|_| LookupError::NoSuchName)?;
    let ask = |family| -> FamilyQuery {
        Box::pin(servers.clone().addresses(name.clone(), family, time_limit))
    };
    let failed = |error| -> FamilyQuery { Box::pin(ready(Err(error))) };
    let no_aaaa = servers.config().options.no_aaaa;
    let mut v4 = ask(RecordType::A);
    let mut v6 = if no_aaaa { failed(LookupError::NoAddress) } else { ask(RecordType::AAAA) };
    let v4_ended = tokio::select! {
        biased;
        ended = &mut v4 => ended,
        ended = &mut v6 => match ended {
            Ok(records) => return Ok(FirstFamily { records, other: v4 }),
            Err(error) => {
                v6 = failed(error);
                v4.await
            }
        },
    };
    // Some servers mishandle AAAA queries (RFC 4074), so of two failures A's is the one to believe.
    match v4_ended {
        Ok(records) => Ok(FirstFamily { records, other: v6 }),
        Err(error @ LookupError::NoSuchName) => match timeout(AAAA_AFTER_NXDOMAIN, v6).await {
            Ok(Ok(records)) => Ok(FirstFamily { records, other: failed(error) }),
            _ => Err(error),
        },
        Err(error) => match v6.await {
            Ok(records) => Ok(FirstFamily { records, other: failed(error) }),
            Err(other) if error == LookupError::NoAddress && !other.is_answer() => Err(other),
            Err(other) => Err(other.if_exhausted_or(error)),
        },
    }
}
