//! The one decision: a request gets a [`Permit`] or a [`Refusal`], and either goes on record.

mod case;
mod exchange;
mod explain;
mod judge;
mod permit;
mod refusal;
mod snapshot;

use std::sync::Arc;

use arc_swap::ArcSwap;

pub use self::case::{Caller, Case, ListenerKind};
pub use self::exchange::Exchange;
pub use self::explain::{Explanation, Query};
pub use self::judge::Intent;
use self::judge::{Clearance, Ground, Ruling};
use self::permit::Line;
pub use self::permit::Permit;
pub use self::refusal::{Description, Refusal, Refused};
pub use self::snapshot::ConfigSnapshot;
use crate::audit::AuditLog;
use crate::pacing::{Pacer, Turn};
use crate::robots_cache::{Entry, RobotsCache};
use crate::upstream::UpstreamError;

pub struct Gate {
    pub config: ArcSwap<ConfigSnapshot>,
    pub cache: Arc<RobotsCache>,
    pub pacer: Arc<Pacer>,
    pub audit: Arc<AuditLog>,
}

/// The two ways of saying yes.
pub enum Allowed<T> {
    Forward(T),
    /// The crawler asked for robots.txt itself, which is answered from this entry.
    RobotsTxt(Arc<Entry>),
}

impl Gate {
    /// Decides a request and puts the decision on record. If the caller goes away meanwhile, the
    /// case records that instead.
    pub async fn decide<L: Line>(
        &self,
        mut case: Box<Case>,
    ) -> Result<Allowed<Permit<L>>, Box<Refused>> {
        let cleared = self.clear(&mut case).await;
        let outcome = match &cleared {
            Ok(Allowed::Forward((clearance, _))) => clearance.ground.outcome(),
            Ok(Allowed::RobotsTxt(_)) => Ground::ROBOTS_TXT.outcome(),
            Err(refusal) => refusal.outcome(),
        };
        let recorded = case.record(&self.audit, &outcome).await;
        match (cleared, recorded) {
            (Err(refusal), _) => Err(case.refused(refusal)),
            (Ok(_), Err(error)) => Err(case.refuse(Refusal::AuditUnavailable(error.to_string()))),
            (Ok(Allowed::RobotsTxt(entry)), Ok(())) => Ok(Allowed::RobotsTxt(entry)),
            (Ok(Allowed::Forward((_, line))), Ok(())) => {
                case.place.commit();
                Ok(Allowed::Forward(Permit::new(case, line)))
            }
        }
    }

    /// Takes a request up to the moment at which it may leave. Whenever it has had to wait, it
    /// starts over in the same place in the queue, so it leaves under the rules of that moment.
    async fn clear<L: Line>(
        &self,
        case: &mut Case,
    ) -> Result<Allowed<(Clearance, Result<L, UpstreamError>)>, Refusal> {
        let mut failed_dial = None;
        loop {
            case.renew(self.config.load_full());
            let clearance = match case.judge(&self.cache).await? {
                Ruling::Forward(clearance) => clearance,
                Ruling::RobotsTxt(entry) => return Ok(Allowed::RobotsTxt(entry)),
            };
            if case.turn(&clearance).await? == Turn::AfterWait {
                continue;
            }
            // A dial that fails takes its slot like any other, and is reported in the response.
            let line = match failed_dial.take() {
                Some(fault) => Err(fault),
                None => case.connect::<L>(&clearance).await?,
            };
            if !Arc::ptr_eq(&case.config, &self.config.load()) || clearance.is_superseded() {
                continue;
            }
            if case.place.slot().await? {
                return Ok(Allowed::Forward((clearance, line)));
            }
            failed_dial = line.err();
        }
    }
}
