//! A site that keeps its policy file from callers without credentials.
//!
//! A crawler that is signed in would be shown the file, so the gate asks again with that crawler's
//! Cookie and Authorization. This module remembers those tries, and bounds them.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// How many tries one crawler gets without a pause, for one set of cookie names. A session cookie
/// may change with every response, and must not use up the tries that a later login needs.
const MAX_TRIES_PER_KIND: usize = 3;
/// How many tries one `[[client]]` of one gate gets without a pause.
const MAX_TRIES_PER_CLIENT: usize = 8;
/// Past those limits, the next try waits for a pause, which doubles up to four times.
const FIRST_PAUSE: Duration = Duration::from_secs(20);
/// How many tries are remembered. Once the list is full, every further try waits for the pause.
const MAX_TRIES: usize = 128;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Restriction {
    /// The last status of the fetch without credentials.
    pub status: Option<u16>,
    /// The WWW-Authenticate of a 401, without which some crawlers send no password.
    pub authenticate: Vec<String>,
    pub tries: Vec<(CredentialsId, TryOutcome)>,
}

/// Tells credentials apart, and reveals nothing of them: its hashes have a key that only one
/// process knows.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CredentialsId {
    /// A hash of the `[[client]]`. It differs in each process, so each run has tries of its own.
    pub client: u64,
    /// A hash of the crawler's name, its cookies' names and its scheme of Authorization, and of
    /// whether it asks for robots.txt itself.
    pub kind: u64,
    /// A hash of the headers.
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
    /// Whether these credentials are due a fetch of their own, `age` after the latest fetch.
    pub fn should_try(&self, id: &CredentialsId, age: Duration) -> bool {
        let own = || self.tries.iter().map(|(tried, _)| tried).filter(|it| it.client == id.client);
        let is_within_limits = self.tries.len() < MAX_TRIES
            && own().count() < MAX_TRIES_PER_CLIENT
            && own().filter(|tried| tried.kind == id.kind).count() < MAX_TRIES_PER_KIND;
        let pause = FIRST_PAUSE * (1 << own().count().saturating_sub(MAX_TRIES_PER_KIND).min(4));
        !self.was_shown() && self.outcome(id).is_none() && (is_within_limits || age >= pause)
    }

    pub fn add_try(&mut self, id: CredentialsId, outcome: TryOutcome) {
        self.tries.drain(..(self.tries.len() + 1).saturating_sub(MAX_TRIES));
        self.tries.push((id, outcome));
    }

    pub fn outcome(&self, id: &CredentialsId) -> Option<TryOutcome> {
        let is_same =
            |tried: &CredentialsId| (tried.client, tried.values) == (id.client, id.values);
        self.tries.iter().find(|(tried, _)| is_same(tried)).map(|&(_, outcome)| outcome)
    }

    /// Whether the site has shown the file to any credentials.
    pub fn was_shown(&self) -> bool {
        self.tries.iter().any(|&(_, outcome)| outcome == TryOutcome::Shown)
    }

    /// Whether the try with these credentials failed. If they have not been tried, the latest try
    /// with credentials of the same kind counts.
    pub fn has_failed_for(&self, id: &CredentialsId) -> bool {
        let is_alike = |tried: &CredentialsId| (tried.client, tried.kind) == (id.client, id.kind);
        let alike = self.tries.iter().rfind(|(tried, _)| is_alike(tried)).map(|it| it.1);
        self.outcome(id).or(alike) == Some(TryOutcome::Failed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 50 different values for each kind get a try, `seconds` after the try before.
    fn tries(restriction: &mut Restriction, client: u64, kinds: &[u64], seconds: u64) -> usize {
        let ids = kinds.iter().flat_map(|&kind| {
            (0..50).map(move |n| CredentialsId { client, kind, values: kind * 100 + n })
        });
        let made = ids.filter(|id| {
            let is_due = restriction.should_try(id, Duration::from_secs(seconds));
            if is_due {
                restriction.add_try(id.clone(), TryOutcome::NotShown);
            }
            is_due
        });
        made.count()
    }

    #[test]
    fn changing_cookies_leave_tries_for_a_login_and_no_client_takes_anothers() {
        let restriction = &mut Restriction::default();
        assert_eq!(tries(restriction, 1, &[1], 0), MAX_TRIES_PER_KIND);
        assert_eq!(tries(restriction, 1, &[1, 2, 3], 0), MAX_TRIES_PER_CLIENT - MAX_TRIES_PER_KIND);
        assert_eq!(tries(restriction, 2, &[1], 0), MAX_TRIES_PER_KIND);
    }

    #[test]
    fn past_the_limits_a_try_waits_for_a_pause_that_doubles() {
        let restriction = &mut Restriction::default();
        let made = [19, 20, 39, 40, 319].map(|seconds| tries(restriction, 1, &[1], seconds));
        assert_eq!(made, [3, 1, 0, 1, 2]);
        assert_eq!(tries(restriction, 1, &[2, 3, 4], 320), 150);
        assert_eq!(restriction.tries.len(), MAX_TRIES);
    }
}
