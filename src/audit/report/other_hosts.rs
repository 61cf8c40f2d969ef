//! Keeps other hosts out of a report that is meant for one site's owner.
//!
//! What the site sent or was sent is its own business, and stays. But the gate's explanations and the
//! operator's reasons can name a host that shares the site's pace, or one that it redirects to.

use std::borrow::Cow;
use std::net::{Ipv4Addr, Ipv6Addr};

use crate::audit::read::{Filter, LoggedRequest};
use crate::audit::record::{Reason, host_of};
use crate::policy::public_suffix::known_suffix;

const OTHER_HOST: &str = "[another host]";
/// The log does not say whose an address is, so even the site's own is hidden.
const ADDRESS: &str = "[an address]";
/// The settings whose last part is also a top-level domain.
const SETTINGS: [&str; 3] = ["client.name", "identity.contact", "identity.name"];
/// In the operator's own words, these top-level domains are more likely to end a file's name.
const FILE_TYPES: [&str; 4] = ["md", "py", "sh", "zip"];
/// Top-level names that are in private use, which the Public Suffix List therefore lacks.
const PRIVATE_SUFFIXES: [&str; 10] = [
    "corp",
    "example",
    "home",
    "internal",
    "intranet",
    "invalid",
    "lan",
    "local",
    "localhost",
    "test",
];

/// Takes the hosts that `filter` does not cover out of the request's explanations.
pub fn hide(request: &mut LoggedRequest, filter: &Filter) {
    let decision = &mut request.decision;
    // A back-off may be due to another host's answer, and a client's quota and scope span all hosts.
    if matches!(decision.reason, Reason::RateLimited | Reason::QuotaSpent | Reason::OutOfScope) {
        decision.detail = None;
    }
    // The cause for which a robots.txt was not loaded may name another host too.
    if decision.is_unjudged() {
        decision.detail = None;
    }
    let is_by_operator = decision.reason.is_exemption() || decision.reason == Reason::SiteBlocked;
    if let Some(detail) = &mut decision.detail {
        let file_types = if is_by_operator { &FILE_TYPES[..] } else { &[] };
        *detail = without_other_hosts(detail, filter, file_types).into();
    }
    if let Some(error) = request.response.as_mut().and_then(|response| response.error.as_mut()) {
        *error = without_other_hosts(error, filter, &[]).into();
    }
}

fn without_other_hosts(text: &str, filter: &Filter, file_types: &[&str]) -> String {
    let words = text.split_inclusive(char::is_whitespace);
    let shown = words.map(|word| {
        let core = word.trim_matches(|c: char| !c.is_alphanumeric() && !"[]/".contains(c));
        match stand_in(&word.to_ascii_lowercase(), filter, file_types) {
            Some(stand_in) => Cow::Owned(word.replacen(core, stand_in, 1)),
            None => Cow::Borrowed(word),
        }
    });
    shown.collect()
}

/// What is shown in place of `word`, if it may name another host.
fn stand_in(word: &str, filter: &Filter, file_types: &[&str]) -> Option<&'static str> {
    let is_other = |host: &str| !filter.covers_host(host.trim_end_matches('.'));
    if let Some(host) = host_of(word.trim_end_matches(|c: char| !c.is_alphanumeric() && c != ']')) {
        return is_other(host).then_some(OTHER_HOST);
    }
    let parts = |marks: &'static str| {
        let parts = word.split(move |c: char| !c.is_alphanumeric() && !marks.contains(c));
        parts.map(|part| part.trim_matches('.'))
    };
    if parts("-._").any(|name| is_host_name(name, file_types) && is_other(name)) {
        return Some(OTHER_HOST);
    }
    let has_v4 = parts(".").any(|it| it.parse::<Ipv4Addr>().is_ok() && is_other(it));
    let mut v6 =
        parts(":").flat_map(|it| [it, it.trim_end_matches(':')]).flat_map(str::parse::<Ipv6Addr>);
    (has_v4 || v6.any(|it| !it.is_unspecified() && is_other(&format!("[{it}]")))).then_some(ADDRESS)
}

/// Tells `shop.com` from `robots.txt` and `pacing.delay`.
fn is_host_name(name: &str, file_types: &[&str]) -> bool {
    name.rsplit_once('.').is_some_and(|(first, last)| {
        let is_file = file_types.contains(&last) && !first.contains('.');
        let has_suffix = PRIVATE_SUFFIXES.contains(&last) || known_suffix(name).is_some();
        has_suffix && !is_file && !SETTINGS.contains(&name)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_names_urls_and_addresses_of_other_hosts_are_hidden() {
        let filter = Filter { domains: vec!["a.test".into()], ..Filter::default() };
        for (text, expected) in [
            ("since http://b.test/x?c=acme, twice", "since [another host], twice"),
            ("leads to http://[::1]:80, here", "leads to [another host], here"),
            ("valid for (\"*.Shop.co.uk\").", "valid for (\"*.[another host]\")."),
            ("agreed with bo@shop.com", "agreed with [another host]"),
            ("TLS handshake with shop.md: no", "TLS handshake with [another host]: no"),
            ("connecting to 127.0.0.1:18739: no", "connecting to [an address]: no"),
            ("at [2001:db8::1]:443 or fd00::2: no", "at [an address] or [an address]: no"),
            ("all of 10.1.0.0/16.", "all of [an address]."),
        ] {
            assert_eq!(without_other_hosts(text, &filter, &[]), expected);
        }
        let own = "robots.txt of https://www.a.test:8, (a.test) at 09:30:00: see notes.md, \
                   identity.contact and robots.fetch_timeout";
        assert_eq!(without_other_hosts(own, &filter, &FILE_TYPES), own);
    }

    #[test]
    fn a_report_for_an_address_keeps_that_address() {
        let filter = Filter { hosts: vec!["10.0.0.1".into(), "[::1]".into()], ..Filter::default() };
        let own = "connecting to 10.0.0.1:80 and [::1]:80";
        assert_eq!(without_other_hosts(own, &filter, &[]), own);
    }
}
