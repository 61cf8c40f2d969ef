//! The decision, from top to bottom.

use std::future::pending;
use std::pin::pin;
use std::sync::Arc;

use arc_swap::ArcSwap;
use tracing::Instrument;

use super::cache_steps::PageLookup;
use super::context::{RequestContext, SiteConnection};
use super::heartbeat;
use super::hosts::{self, HostStatus};
use super::late_verdict::LateVerdicts;
use super::lookup::{Allowed, Destination, outcome_of};
use super::permit::{Permit, Source};
use super::quota;
use super::refusal::Refused;
use super::snapshot::ConfigSnapshot;
use crate::audit::AuditLog;
use crate::pacing::Pacer;
use crate::policy::verdict::Refusal;
use crate::robots_cache::{RobotsCache, RobotsReply, Superseded};
use crate::target::Host;

/// What all requests share. A reload swaps `config`; the rest lives as long as the process.
pub struct Gate {
    pub config: ArcSwap<ConfigSnapshot>,
    pub cache: Arc<RobotsCache>,
    pub pacer: Arc<Pacer>,
    pub audit: Arc<AuditLog>,
    pub late_verdicts: LateVerdicts,
}

/// What becomes of a request.
pub enum Admission {
    Refuse(Box<Refused>),
    /// The client asked for robots.txt itself, and gets it from the cache.
    Local(Box<RobotsReply>),
    Forward(Permit),
}

type Decided = Result<Allowed<Source>, Refusal>;

impl Gate {
    /// Decides a request and records the decision. If the future is dropped, the context records
    /// that the client has gone.
    pub async fn admit(&self, mut context: Box<RequestContext>) -> Admission {
        let span = context.span().clone();
        let admitting = async move {
            let decided = self.hold(&mut context).await;
            let recorded = context.record(&outcome_of(&decided)).await;
            match (decided, recorded) {
                (Err(refusal), _) => Admission::Refuse(context.for_client(refusal)),
                (Ok(allowed), Err(unrecorded)) => {
                    if let Allowed::Forward(_, Source::Site(_, Some(slot))) = allowed {
                        slot.forfeit();
                    }
                    Admission::Refuse(context.refuse(unrecorded))
                }
                (Ok(Allowed::Local(reply)), _) => Admission::Local(reply),
                (Ok(Allowed::Forward(outcome, source)), _) => {
                    context.judge_later(&outcome);
                    Admission::Forward(Permit::new(context, source))
                }
            }
        };
        pin!(admitting).instrument(span).await
    }

    /// Runs [`Self::decide`] with the request's heartbeat beating. A long wait is put on record,
    /// and any wait ends at once if the operator blocks the site.
    pub(super) async fn hold(&self, context: &mut RequestContext) -> Decided {
        let mut heartbeat = context.heartbeat().take();
        let decided = {
            let held = context.held();
            let is_recorded = context.is_recorded();
            let recording = async {
                if !is_recorded {
                    held.record_when_due(&self.audit).await;
                }
                pending().await
            };
            // Pinning the large future first keeps `select!` from copying it.
            let deciding = pin!(self.decide(context));
            let deciding = pin!(async {
                tokio::select! {
                    biased;
                    decided = deciding => decided,
                    block = held.blocked() => Err(Refusal::from(&block)),
                    never = recording => never,
                }
            });
            heartbeat::during(&mut heartbeat, deciding).await
        };
        *context.heartbeat() = heartbeat;
        decided
    }

    /// Takes a request up to the moment at which it may leave. After any wait the loop starts over,
    /// with the request's place in the queue kept, so it leaves under the rules of that moment.
    async fn decide(&self, context: &mut RequestContext) -> Decided {
        let mut failed_dial = None;
        loop {
            context.refresh();
            let checked = {
                let mut lookup = context.lookup()?;
                let checked = lookup.check().await;
                lookup.start_backoff().await;
                checked
            };
            let (outcome, Destination { route, superseded }) = match checked? {
                Allowed::Forward(outcome, destination) => (outcome, destination),
                Allowed::Local(reply) => return Ok(Allowed::Local(reply)),
            };
            if context.has_page_cache() {
                match Box::pin(context.look_up_page(&outcome)).await? {
                    PageLookup::Hit(page) => {
                        return Ok(Allowed::Forward(outcome, Source::PageCache(page)));
                    }
                    PageLookup::Waited => continue,
                    PageLookup::Miss => {}
                }
            }
            if context.treatment().is_passthrough() {
                let connection = Box::pin(context.connect(&route)).await?;
                return Ok(Allowed::Forward(outcome, Source::Site(connection, None)));
            }
            quota::check(context).await?;
            if context.is_observed() {
                let Some(_) = quota::wait_for_rate(context, &route, None).await? else { continue };
                let Some(connection) = Box::pin(context.skip_turn(&route)).await? else { continue };
                quota::charge(context, &connection).await?;
                return Ok(Allowed::Forward(outcome, Source::Site(connection, None)));
            }
            let Some(turn) = context.wait_for_turn(&route).await? else { continue };
            let Some(turn) = quota::wait_for_rate(context, &route, turn).await? else { continue };
            // A dial that fails takes its slot like any other, and is reported in the response.
            let connection = match failed_dial.take() {
                Some(error) => SiteConnection::Failed(error),
                None => context.connect(&route).await?,
            };
            quota::charge(context, &connection).await?;
            if !context.is_current() || superseded.as_ref().is_some_and(Superseded::is_set) {
                context.keep_turn(turn);
            } else if let Some(slot) = context.take_slot(turn, &connection).await? {
                return Ok(Allowed::Forward(outcome, Source::Site(connection, Some(slot))));
            }
            // Keep a failed dial's error for the next round, so that the site is not dialled again.
            if let SiteConnection::Failed(error) = connection {
                failed_dial = Some(error);
            }
        }
    }

    /// The state of any host, busy or not.
    pub async fn host_status(&self, host: &Host) -> Result<HostStatus, Refusal> {
        let config = self.config.load_full();
        let overrides = config.overrides().current();
        let target = hosts::any_url(host);
        let state = self.pacer.inspect(&hosts::any_request(&config, &overrides, &target)).await?;
        Ok(HostStatus::new(state, &config, &overrides))
    }

    /// Ends a host's back-off and learned gap, once the operator's `site resume` is in force.
    pub fn resume(&self, host: &Host) {
        let config = self.config.load();
        let overrides = config.overrides().current();
        self.pacer.resume(&hosts::any_request(&config, &overrides, &hosts::any_url(host)));
    }
}
