//! One lookup: which names are tried, and how long each address family is waited for.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use hickory_proto::rr::{Name, RecordType};
use tokio::time::timeout;

use super::error::LookupError;
use super::servers::{NameServers, Records, TimeLimit};

/// How long IPv4 addresses wait for IPv6 ones (RFC 8305, section 3).
const SHORT_WAIT: Duration = Duration::from_millis(50);
/// How long the other family is waited for where its answer may well change the result.
const LONG_WAIT: Duration = Duration::from_millis(500);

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
    pub other: OtherFamily,
}

pub(super) enum OtherFamily {
    Ended(Result<Records, LookupError>),
    Late(FamilyQuery),
}

type FamilyQuery = Pin<Box<dyn Future<Output = Result<Records, LookupError>> + Send>>;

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
    if !config.search_first
        && let ended @ (Ok(_) | Err(LookupError::Exhausted(_))) = as_written().await
    {
        return ended;
    }
    match searched().await {
        Err(error) if config.search_first && !config.no_tld_query => {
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
    // The labels are given as bytes, since hickory refuses text with an underscore or hyphen in some places.
    let labels = name.split('.').map(str::as_bytes);
    let name = Name::from_labels(labels).map_err(|_| LookupError::NoSuchName)?;
    let mut v4: FamilyQuery =
        Box::pin(servers.clone().addresses(name.clone(), RecordType::A, time_limit));
    if servers.config().no_aaaa {
        return Ok(FirstFamily::after(LookupError::NoAddress, v4.await?));
    }
    let mut v6: FamilyQuery =
        Box::pin(servers.clone().addresses(name, RecordType::AAAA, time_limit));

    // Some servers mishandle AAAA queries (RFC 4074), so of two failures A's is the one to believe.
    tokio::select! {
        biased;
        ended = &mut v4 => match ended {
            Ok(records) => Ok(FirstFamily::awaiting(records, v6, SHORT_WAIT).await),
            Err(LookupError::NoSuchName) => match timeout(LONG_WAIT, v6).await {
                Ok(Ok(records)) => Ok(FirstFamily::after(LookupError::NoAddress, records)),
                _ => Err(LookupError::NoSuchName),
            },
            Err(v4_error) => match v6.await {
                Ok(records) => Ok(FirstFamily::after(v4_error, records)),
                Err(v6_error) => Err(combine(v4_error, v6_error)),
            },
        },
        ended = &mut v6 => match ended {
            Ok(records) => Ok(FirstFamily::awaiting(records, v4, LONG_WAIT).await),
            Err(v6_error) => match v4.await {
                Ok(records) => Ok(FirstFamily::after(v6_error, records)),
                Err(v4_error) => Err(combine(v4_error, v6_error)),
            },
        },
    }
}

fn combine(v4: LookupError, v6: LookupError) -> LookupError {
    if v4 == LookupError::NoAddress && !v6.is_answer() { v6 } else { v6.if_exhausted_or(v4) }
}

impl FirstFamily {
    fn after(other: LookupError, records: Records) -> Self {
        Self { records, other: OtherFamily::Ended(Err(other)) }
    }

    async fn awaiting(records: Records, mut other: FamilyQuery, wait: Duration) -> Self {
        let other = match timeout(wait, &mut other).await {
            Ok(ended) => OtherFamily::Ended(ended),
            Err(_) => OtherFamily::Late(other),
        };
        Self { records, other }
    }
}
