//! Origins whose file redirects to the same file at another origin, its *target*.
//!
//! An alias makes its own entry from the target's, so the target is asked once however many aliases
//! lead there. Wherever the target's entry may differ from what the alias would have been shown, the
//! alias follows the redirect by itself.

use std::collections::HashMap;
use std::iter;
use std::sync::Arc;

use parking_lot::Mutex;

use super::entry::Entry;
use super::reply::Fetched;
use crate::policy::entry::{Answer, Failure, FetchResult, Key, RetryAfter};
use crate::policy::restriction::Restriction;
use crate::target::Origin;
use crate::upstream::ErrorKind;

/// How many loads can be started in a row by one request's redirects. Three cover
/// `http://old.example` to `https://old.example`, to `https://new.example` and on to its `www.`.
pub(super) const MAX_DEPTH: usize = 3;

/// The target for which each alias's load is waiting.
#[derive(Default)]
pub(super) struct Aliases(Mutex<HashMap<Key, Key>>);

/// One alias's wait, until it is dropped.
pub(super) struct Link<'a>(&'a Aliases, &'a Key);

impl Aliases {
    /// `None` if the target's load is waiting for the alias's, directly or through others.
    pub fn link<'a>(&'a self, alias: &'a Key, target: &Key) -> Option<Link<'a>> {
        let mut targets = self.0.lock();
        if iter::successors(Some(target), |key| targets.get(key)).any(|key| key == alias) {
            return None;
        }
        targets.insert(alias.clone(), target.clone());
        Some(Link(self, alias))
    }
}

impl Drop for Link<'_> {
    fn drop(&mut self) {
        let Self(aliases, alias) = self;
        aliases.0.lock().remove(alias);
    }
}

/// The result of a fetch whose redirects have led through `origins` to the one that `target` is for.
/// `status` is that of the last redirect.
pub(super) fn fetched(
    target: Arc<Entry>,
    mut origins: Vec<Origin>,
    status: Option<u16>,
) -> Fetched {
    let record = &target.record;
    origins.extend(record.redirect_origins());
    let is_own_host = origins.first().map(|it| &it.host) == origins.last().map(|it| &it.host);
    let answer = record.answer.as_ref().filter(|_| record.failure.is_none());
    let result = match answer.map(Answer::without_validators) {
        Some(Answer { status, file: Some(version), .. }) if target.has_rules() => {
            FetchResult::File { status, version }
        }
        Some(Answer { status, file: Some(version), .. }) => {
            FetchResult::WebPage { status, version }
        }
        Some(Answer { status, file: None, .. }) => FetchResult::Missing { status, challenge: None },
        None => {
            let failure =
                record.failure.clone().unwrap_or_else(|| Failure::new("no answer".into()));
            let retry_after = failure.retry_after.map(|it| RetryAfter {
                wait: it.wait.saturating_sub(target.age()),
                from_own_host: is_own_host,
                ..it
            });
            FetchResult::Failed(Failure { retry_after, approach: None, ..failure })
        }
    };
    let status = answer.map(|answer| answer.status).or(status);
    // As after any redirect to another host, a missing file may be the alias's way to ask for
    // credentials.
    let is_missing_elsewhere = !is_own_host && matches!(result, FetchResult::Missing { .. });
    let restriction = match record.restriction.as_deref() {
        Some(restriction) if is_own_host => {
            Some(Restriction { tries: Vec::new(), ..restriction.clone() })
        }
        None if !is_missing_elsewhere => None,
        _ => Some(Restriction { status, ..Restriction::default() }),
    };
    let may_be_timeout = record.approach().is_some_and(|approach| approach.timeouts.is_some());
    Fetched {
        result,
        status,
        body: target.bytes(),
        restriction,
        origins,
        error: may_be_timeout.then_some(ErrorKind::ReadTimeout),
        target: Some(target),
    }
}
