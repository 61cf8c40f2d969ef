//! A decision as the audit log states it.

use std::borrow::Cow;

use super::refusal::{Description, Refusal};
use crate::policy::entry::Failure;
use crate::policy::evaluate::AllowReason;
use crate::policy::verdict::{Reason, Verdict};

#[derive(Clone)]
pub(super) struct Outcome {
    pub verdict: Verdict,
    pub reason: Reason,
    pub enforced: bool,
    pub detail: Option<Cow<'static, str>>,
}

impl Outcome {
    pub const ROBOTS_TXT: Self = Self::allow(Reason::RobotsTxt, None);

    /// `failure` is why robots.txt is unreachable, if it is.
    pub fn forwarded(reason: AllowReason, failure: Option<&Failure>) -> Self {
        let (reason, detail) = match reason {
            AllowReason::RobotsAllowed => (Reason::RobotsAllowed, None),
            AllowReason::RobotsMissing => (Reason::RobotsMissing, None),
            AllowReason::RobotsUnreachable => {
                (Reason::RobotsUnreachable, failure.map(|failure| failure.cause.clone()))
            }
            AllowReason::SiteExempt(why) => (Reason::SiteExempt, Some(why.to_string())),
            AllowReason::Tunnel(why) => (Reason::Tunnel, Some(why.to_string())),
            AllowReason::ReportMode(denial) => {
                // It is forwarded, so it is not the 502 that a permanent failure would have been.
                let failure = failure.map(|it| Failure { permanent: None, ..it.clone() });
                let refusal = Refusal::of(denial, failure, Default::default());
                return Self { enforced: false, ..Self::refused(&refusal) };
            }
        };
        Self::allow(reason, detail.map(Cow::Owned))
    }

    pub fn refused(refusal: &Refusal) -> Self {
        let Description { reason, why, .. } = refusal.describe();
        // A disallowed request has its rule to say why.
        let detail = (reason != Reason::RobotsDisallowed).then_some(why);
        Self { verdict: Verdict::Deny, reason, enforced: true, detail }
    }

    pub fn is_forwarded(&self) -> bool {
        self.verdict.forwards(self.reason, self.enforced)
    }

    const fn allow(reason: Reason, detail: Option<Cow<'static, str>>) -> Self {
        Self { verdict: Verdict::Allow, reason, enforced: true, detail }
    }
}
