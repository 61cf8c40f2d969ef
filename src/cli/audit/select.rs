//! The options that select requests.

use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::{anyhow, bail};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::de::value::{Error, StrDeserializer};

use crate::audit::read::{Filter, VerdictFilter};
use crate::audit::{PageCacheUse, Reason};
use crate::run::shell;
use crate::target::{Origin, TargetError, split_authority};

#[derive(clap::Args)]
#[command(next_help_heading = "Filters")]
pub struct FilterArgs {
    /// From this time on: 2026-03-01, 2026-03-01T09:30:00 (UTC unless it has an offset), or 2h (ago)
    #[arg(long, value_name = "TIME", value_parser = time)]
    since: Option<Timestamp>,
    /// Before this time
    #[arg(long, value_name = "TIME", value_parser = time)]
    until: Option<Timestamp>,
    /// To this host, on any port; *.example.com means the names below example.com
    #[arg(long = "host", value_name = "HOST", value_parser = host)]
    hosts: Vec<String>,
    /// To this name or any name below it
    #[arg(long = "domain", value_name = "DOMAIN", value_parser = domain)]
    domains: Vec<String>,
    /// From this [[client]]
    #[arg(long = "client", value_name = "NAME")]
    clients: Vec<String>,
    /// With this verdict: allow, deny, reported or withheld
    #[arg(long, value_parser = named::<VerdictFilter>)]
    verdict: Option<VerdictFilter>,
    /// With this reason, such as robots_disallowed
    #[arg(long = "reason", value_name = "REASON", value_parser = named::<Reason>)]
    reasons: Vec<Reason>,
    /// With this result from the page cache: hit, revalidated or miss
    #[arg(long, value_name = "RESULT", value_parser = named::<PageCacheUse>)]
    page_cache: Vec<PageCacheUse>,
    /// With this status from the site or a stored page, such as 404 or 5xx
    #[arg(long = "status", value_name = "STATUS", value_parser = status)]
    statuses: Vec<RangeInclusive<u16>>,
    /// With this id, as in a Crawlgate-Id header
    #[arg(long = "id", value_name = "ID")]
    ids: Vec<String>,
    /// Whose URL contains this text
    #[arg(long, value_name = "TEXT")]
    url: Option<String>,
}

impl FilterArgs {
    pub fn into_filter(self) -> anyhow::Result<Filter> {
        let Self {
            since,
            until,
            hosts,
            domains,
            clients,
            verdict,
            reasons,
            page_cache,
            statuses,
            ids,
            url,
        } = self;
        if let Some((since, until)) = since.zip(until).filter(|(since, until)| since > until) {
            bail!("--since ({since:.0}) is later than --until ({until:.0}); swap them");
        }
        Ok(Filter {
            since,
            until,
            hosts,
            domains,
            clients,
            verdict,
            reasons,
            page_cache,
            statuses,
            ids,
            url,
            takes_waiting: false,
        })
    }
}

/// The filter in words, or nothing if it matches everything.
pub fn describe(filter: &Filter) -> String {
    let reasons: Vec<_> = filter.reasons.iter().map(|reason| reason.as_str()).collect();
    let page_cache: Vec<_> = filter.page_cache.iter().map(|it| it.as_str()).collect();
    let statuses: Vec<_> = filter.statuses.iter().map(status_text).collect();
    let text = |time: Option<Timestamp>| time.map(|time| format!("{time:.0}")).unwrap_or_default();
    let conditions = [
        ("to", filter.hosts.join(" or ")),
        ("to the domain", filter.domains.join(" or ")),
        ("from client", filter.clients.join(" or ")),
        ("since", text(filter.since)),
        ("before", text(filter.until)),
        ("with verdict", filter.verdict.map_or("", VerdictFilter::as_str).into()),
        ("with reason", reasons.join(" or ")),
        ("with page_cache", page_cache.join(" or ")),
        ("with status", statuses.join(" or ")),
        ("with id", filter.ids.join(" or ")),
        ("with a URL that contains", filter.url.clone().unwrap_or_default()),
    ];
    let set = conditions.iter().filter(|(_, value)| !value.is_empty());
    set.map(|(words, value)| format!("{words} {value}")).collect::<Vec<_>>().join(", ")
}

/// The flags that give the same filter to a suggested command, each after a space.
pub fn flags(filter: &Filter) -> String {
    let flags: [(_, Vec<String>); _] = [
        ("since", filter.since.iter().map(Timestamp::to_string).collect()),
        ("until", filter.until.iter().map(Timestamp::to_string).collect()),
        ("host", filter.hosts.clone()),
        ("domain", filter.domains.clone()),
        ("client", filter.clients.clone()),
        ("verdict", filter.verdict.iter().map(|verdict| verdict.as_str().into()).collect()),
        ("reason", filter.reasons.iter().map(|reason| reason.as_str().into()).collect()),
        ("page-cache", filter.page_cache.iter().map(|it| it.as_str().into()).collect()),
        ("status", filter.statuses.iter().map(status_text).collect()),
        ("id", filter.ids.clone()),
        ("url", filter.url.iter().cloned().collect()),
    ];
    let pairs = flags.iter().flat_map(|(flag, values)| values.iter().map(move |it| (flag, it)));
    pairs.map(|(flag, value)| format!(" --{flag}={}", shell::shown(value))).collect()
}

/// What to say when a filter took no request.
pub fn no_match(filter: &Filter, has_own_requests: bool) -> String {
    if has_own_requests && filter.names_hosts() && !filter.picks_requests() {
        return format!(
            "No crawler made a request {}. The gate's own fetches did go there, as when another \
             site's robots.txt redirects.",
            describe(filter)
        );
    }
    let hint = match filter.hosts.iter().any(|host| !host.starts_with('*')) {
        true => " Check the spelling; --domain also takes the names below a host.",
        false => "",
    };
    match describe(filter).as_str() {
        "" => "The log has no requests.".into(),
        scope => format!("Nothing matched: the log has no request {scope}.{hint}"),
    }
}

fn time(text: &str) -> Result<Timestamp, &'static str> {
    let ago = |age: Duration| Timestamp::now().checked_sub(age).ok();
    let absolute = ["", "Z", "T00:00Z"].iter().find_map(|end| format!("{text}{end}").parse().ok());
    absolute
        .or_else(|| humantime::parse_duration(text).ok().and_then(ago))
        .ok_or("expected a time such as 2026-03-01 or 2026-03-01T09:30:00Z, or an age such as 2h")
}

/// Takes a host however it is spelled, also from a URL.
fn host(text: &str) -> Result<String, TargetError> {
    if text.contains("://") {
        return Ok(text.parse::<Origin>()?.host.to_string());
    }
    let (wildcard, name) = text.strip_prefix("*.").map_or(("", text), |name| ("*.", name));
    let host =
        name.parse().or_else(|_: TargetError| split_authority(name).map(|(host, _)| host))?;
    Ok(format!("{wildcard}{host}"))
}

pub fn domain(text: &str) -> Result<String, TargetError> {
    host(text.trim_start_matches(['*', '.']))
}

/// A status, or a class of them.
fn status(text: &str) -> Result<RangeInclusive<u16>, &'static str> {
    let bound = |digits| text.to_ascii_lowercase().replace("xx", digits).parse::<u16>().ok();
    match bound("00").zip(bound("99")) {
        Some((first @ 100..1000, last)) if first == last || last - first == 99 => Ok(first..=last),
        _ => Err("expected a status such as 404, or a class such as 5xx"),
    }
}

fn status_text(range: &RangeInclusive<u16>) -> String {
    match range.len() {
        1 => range.start().to_string(),
        _ => format!("{}xx", range.start() / 100),
    }
}

/// Reads a value by its name in the log. The error lists the names.
fn named<T: DeserializeOwned>(name: &str) -> anyhow::Result<T> {
    T::deserialize(StrDeserializer::<Error>::new(name)).map_err(|error| {
        let error = error.to_string().replace('`', "");
        anyhow!("{}", &error[error.rfind("expected").unwrap_or(0)..])
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_without_an_offset_is_utc() {
        for text in ["2026-03-01", "2026-03-01T00:00", "2026-03-01 00:00:00", "2026-03-01T01:00+01"]
        {
            assert_eq!(time(text).unwrap().to_string(), "2026-03-01T00:00:00Z", "{text}");
        }
        assert!(time("2h").unwrap() < time("1h").unwrap());
        assert!(time("yesterday").is_err());
    }

    #[test]
    fn a_status_is_a_code_or_a_class() {
        assert_eq!((status("404"), status("5XX")), (Ok(404..=404), Ok(500..=599)));
        for text in ["", "5", "50x", "xx5", "0xx", "5xxx", "1000", "ok"] {
            assert!(status(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_host_is_spelled_as_the_log_spells_it() {
        for (text, logged) in [
            ("Shop.Test.", "shop.test"),
            ("https://shop.test:8443/a", "shop.test"),
            ("shop.test:81", "shop.test"),
            ("*.Bücher.test", "*.xn--bcher-kva.test"),
            ("::1", "[::1]"),
        ] {
            assert_eq!(host(text).unwrap(), logged);
        }
    }
}
