//! Keeps other hosts out of a report that is meant for one site's owner.
//!
//! What the site sent or was sent is its own business, and stays. But the gate's explanations and the
//! operator's reasons can name a host that shares the site's pace, or one that it redirects to.

use std::borrow::Cow;

use crate::audit::read::{Filter, LoggedRequest};
use crate::audit::record::{Reason, host_of};

const STAND_IN: &str = "[another host]";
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
    // The back-off that such a refusal tells of may be due to another host's answer.
    if decision.reason == Reason::RateLimited {
        decision.detail = None;
    }
    let error = request.response.as_mut().and_then(|response| response.error.as_mut());
    for text in decision.detail.iter_mut().chain(error) {
        *text = without_other_hosts(text, filter).into();
    }
}

fn without_other_hosts(text: &str, filter: &Filter) -> String {
    let words = text.split_inclusive(char::is_whitespace);
    let shown = words.map(|word| {
        let core = word.trim_matches(|c: char| !c.is_alphanumeric() && !"[]/".contains(c));
        match names_other_host(&core.to_ascii_lowercase(), filter) {
            true => Cow::Owned(word.replacen(core, STAND_IN, 1)),
            false => Cow::Borrowed(word),
        }
    });
    shown.collect()
}

fn names_other_host(word: &str, filter: &Filter) -> bool {
    if let Some(host) = host_of(word) {
        return !filter.covers_host(host.trim_end_matches('.'));
    }
    let names = word.split(|c: char| !c.is_alphanumeric() && !"-._".contains(c));
    names.map(|it| it.trim_matches('.')).any(|it| is_host_name(it) && !filter.covers_host(it))
}

/// Tells `shop.com` from `robots.txt` and `pacing.delay`.
fn is_host_name(name: &str) -> bool {
    name.rsplit_once('.').is_some_and(|(_, last)| {
        PRIVATE_SUFFIXES.contains(&last)
            || psl::suffix(name.as_bytes()).is_some_and(|suffix| suffix.is_known())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_names_and_urls_of_other_hosts_are_hidden() {
        let filter = Filter { domains: vec!["a.test".into()], ..Filter::default() };
        for (text, expected) in [
            ("since http://b.test/x?c=acme, twice", "since [another host], twice"),
            ("leads to http://[::1]:80, here", "leads to [another host], here"),
            ("valid for (\"*.Shop.co.uk\").", "valid for (\"*.[another host]\")."),
            ("agreed with bo@shop.com", "agreed with [another host]"),
        ] {
            assert_eq!(without_other_hosts(text, &filter), expected);
        }
        let own =
            "robots.txt of https://www.a.test:8 (a.test) at 10.0.0.1: see robots.fetch_timeout";
        assert_eq!(without_other_hosts(own, &filter), own);
    }
}
