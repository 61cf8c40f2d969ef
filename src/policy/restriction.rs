//! A site that keeps its policy file from callers without credentials.
//!
//! A crawler that is signed in would be shown the file, so the gate asks again with that crawler's
//! Cookie and Authorization. This module remembers those tries, and bounds them.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The tries in one lifetime of an entry for one crawler and set of names. A session cookie may
/// change with every response, and must not use up the tries that a later login needs.
const MAX_TRIES_PER_KIND: usize = 3;
/// The tries in one lifetime of an entry for one `[[client]]`.
const MAX_TRIES_PER_CLIENT: usize = 8;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Restriction {
    /// The last status of the fetch without credentials.
    pub status: Option<u16>,
    /// The WWW-Authenticate of a 401, without which some crawlers send no password.
    pub authenticate: Vec<String>,
    pub tries: Vec<(CredentialsId, TryOutcome)>,
}

/// Tells credentials apart, and reveals nothing of them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CredentialsId {
    pub client: Option<Arc<str>>,
    /// A hash of the crawler's name, its cookies' names and its scheme of Authorization.
    pub kind: u64,
    /// A hash of the headers, under a key that only one process knows.
    pub values: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TryOutcome {
    /// The site showed the file.
    Shown,
    /// The site showed these credentials no file either.
    NotShown,
    /// The site failed, so what it would show them is unknown.
    Failed,
}

impl Restriction {
    /// Whether these credentials are due a fetch of their own.
    pub fn should_try(&self, id: &CredentialsId) -> bool {
        let own = || self.tries.iter().map(|(tried, _)| tried).filter(|it| it.client == id.client);
        !self.was_shown()
            && self.outcome(id).is_none()
            && own().count() < MAX_TRIES_PER_CLIENT
            && own().filter(|tried| tried.kind == id.kind).count() < MAX_TRIES_PER_KIND
    }

    pub fn outcome(&self, id: &CredentialsId) -> Option<TryOutcome> {
        self.tries.iter().find(|(tried, _)| tried == id).map(|&(_, outcome)| outcome)
    }

    /// Whether the site has shown the file to any credentials.
    pub fn was_shown(&self) -> bool {
        self.tries.iter().any(|&(_, outcome)| outcome == TryOutcome::Shown)
    }

    /// Whether the latest try with credentials of this kind failed.
    pub fn has_failed_for(&self, id: &CredentialsId) -> bool {
        let is_alike = |tried: &CredentialsId| (&tried.client, tried.kind) == (&id.client, id.kind);
        matches!(
            self.tries.iter().rfind(|(tried, _)| is_alike(tried)),
            Some((_, TryOutcome::Failed))
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn changing_cookies_leave_tries_for_a_login_and_no_client_takes_anothers() {
        let mut restriction = Restriction::default();
        let mut tries = |client: &str, kinds: &[u64]| {
            let ids = kinds.iter().flat_map(|&kind| (0..50).map(move |values| (kind, values / 2)));
            let made = ids.filter(|&(kind, values)| {
                let id = CredentialsId { client: Some(client.into()), kind, values };
                let is_due = restriction.should_try(&id);
                restriction.tries.extend(is_due.then_some((id, TryOutcome::NotShown)));
                is_due
            });
            made.count()
        };
        assert_eq!(tries("a", &[1]), MAX_TRIES_PER_KIND);
        assert_eq!(tries("a", &[1, 2, 3, 4]), MAX_TRIES_PER_CLIENT - MAX_TRIES_PER_KIND);
        assert_eq!(tries("b", &[1]), MAX_TRIES_PER_KIND);
    }
}
