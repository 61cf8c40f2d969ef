//! Whether a gate would have failed as the gate that fetched did.
//!
//! A failure is stored with an [`Approach`], which sums up the settings that led the fetch to each
//! origin. A reader sums up its own settings for the same origins, and fetches for itself if they
//! differ, or if the fetch ran out of time and the reader would wait longer.

use std::fmt::Write;
use std::time::Duration;

use super::context::FetchContext;
use super::reply::Fetched;
use crate::config::Parent;
use crate::digest::Sha256;
use crate::policy::entry::{Approach, Failure};
use crate::target::{Origin, Scheme};
use crate::upstream::ErrorKind;

/// `None` if the failure binds every gate, as a Retry-After does that no parent can have written.
pub(super) fn of(context: &FetchContext, fetched: &Fetched, failure: &Failure) -> Option<Approach> {
    let last = fetched.origins.last()?;
    let is_from_site =
        last.scheme == Scheme::Https || context.settings.upstream.parent_for(last).is_none();
    if is_from_site && failure.retry_after.is_some() {
        return None;
    }
    // A parent that is too slow is reported as the parent's failure.
    let may_be_timeout = fetched.error.is_some_and(|it| it.is_timeout() || it == ErrorKind::Parent);
    let origins = Vec::from_iter(fetched.origins.iter().map(Origin::to_string));
    Some(Approach {
        route: route(context, &origins),
        origins,
        timeouts: may_be_timeout.then(|| timeouts(context)),
    })
}

pub(super) fn would_fail_alike(context: &FetchContext, approach: &Approach) -> bool {
    let waits_no_longer = |theirs: [Duration; 3]| {
        timeouts(context).into_iter().zip(theirs).all(|(own, theirs)| own <= theirs)
    };
    // A client that a block would stop on the way accepts any failure. Otherwise it and a client that
    // the block does not stop would each fetch again after every failure of the other.
    let is_stopped = || {
        let mut redirects =
            approach.origins.iter().skip(1).filter_map(|it| it.parse::<Origin>().ok());
        redirects.any(|origin| context.is_blocked(&origin.host))
    };
    (approach.timeouts.is_none_or(waits_no_longer)
        && approach.route == route(context, &approach.origins))
        || is_stopped()
}

fn timeouts(context: &FetchContext) -> [Duration; 3] {
    let whole = context.settings.robots.fetch_timeout;
    let upstream = &context.settings.upstream;
    [whole, upstream.connect_timeout.min(whole), upstream.read_timeout.min(whole)]
}

/// A digest of the settings that decide whether and where these origins are dialled.
fn route(context: &FetchContext, origins: &[String]) -> Sha256 {
    let upstream = &context.settings.upstream;
    let mut text = format!("{} {}", upstream.allow_loopback, upstream.search_domains);
    if !upstream.legacy_tls {
        text += " modern TLS";
    }
    for network in upstream.allow.iter() {
        let _ = write!(text, " {network}");
    }
    for origin in origins.iter().filter_map(|origin| origin.parse::<Origin>().ok()) {
        let _ = write!(text, "\n{}", context.is_blocked(&origin.host));
        let parent = upstream.parent_for(&origin);
        let (host, port) = parent.map_or((&origin.host, origin.port), |it| (&it.host, it.port));
        if let Some(pinned) = upstream.hosts.lookup(host, port) {
            let _ = write!(text, " {pinned}");
        }
        if let Some(parent) = parent {
            let _ = write!(text, " {:?} {host} {port} {:?}", parent.kind, credentials_tag(parent));
        }
    }
    Sha256::of(text.as_bytes())
}

/// Two bytes tell a corrected password from a wrong one, and are too few to recover it from a
/// record that a fleet shares.
fn credentials_tag(parent: &Parent) -> Option<[u8; 2]> {
    let (user, password) = parent.credentials.as_ref()?;
    let [first, second, ..] = Sha256::of(format!("{user}:{}", password.expose()).as_bytes()).0;
    Some([first, second])
}
