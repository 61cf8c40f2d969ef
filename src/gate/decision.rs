//! The decision, from top to bottom.

use std::pin::pin;

use super::context::{RequestContext, SiteConnection};
use super::lookup::{Allowed, SiteLookup};
use super::outcome::Outcome;
use super::permit::Permit;
use super::refusal::{Refusal, Refused};
use super::state::Gate;
use crate::pacing::Slot;
use crate::policy::evaluate::{Action, evaluate};
use crate::robots_cache::RobotsReply;

/// What becomes of a request.
pub enum Admission {
    Refuse(Box<Refused>),
    /// The client asked for robots.txt itself, and gets it from the cache.
    Local(Box<RobotsReply>),
    Forward(Permit),
}

impl Gate {
    /// Decides a request and records the decision. If this is cancelled, the context records that.
    pub async fn admit(&self, mut context: Box<RequestContext>) -> Admission {
        let decided = self.hold(&mut context).await;
        let recorded = context.record(Outcome::of(&decided)).await;
        match (decided, recorded) {
            (Err(refusal), _) => Admission::Refuse(context.for_client(refusal)),
            (Ok(allowed), Err(unrecorded)) => {
                if let Allowed::Forward(_, (_, slot)) = allowed {
                    slot.forfeit();
                }
                Admission::Refuse(context.refuse(unrecorded))
            }
            (Ok(Allowed::Local(reply)), _) => Admission::Local(reply),
            (Ok(Allowed::Forward(_, (connection, slot))), _) => {
                Admission::Forward(Permit::new(context, connection, slot))
            }
        }
    }

    /// Decides, with a heartbeat meanwhile if the request has one. A block ends any wait at once.
    pub(super) async fn hold(
        &self,
        context: &mut RequestContext,
    ) -> Result<Allowed<(SiteConnection, Slot)>, Refusal> {
        let mut heartbeat = context.heartbeat.take();
        let decided = {
            let blocked = context.blocked();
            let deciding = pin!(async {
                tokio::select! {
                    biased;
                    decided = self.decide(context) => decided,
                    block = blocked => Err(Refusal::SiteBlocked(block)),
                }
            });
            match &mut heartbeat {
                Some(heartbeat) => heartbeat.during(deciding).await,
                None => deciding.await,
            }
        };
        context.heartbeat = heartbeat;
        decided
    }

    /// Takes a request up to the moment at which it may leave. After any wait it starts over,
    /// keeping its place in the queue, so it leaves under the rules of that moment.
    async fn decide(
        &self,
        context: &mut RequestContext,
    ) -> Result<Allowed<(SiteConnection, Slot)>, Refusal> {
        let mut failed_dial = None;
        loop {
            context.arrival.refresh(self);
            let checked = check(context.lookup()?).await;
            context.start_robots_backoff().await;
            let (outcome, destination) = match checked? {
                Allowed::Forward(outcome, destination) => (outcome, destination),
                Allowed::Local(reply) => return Ok(Allowed::Local(reply)),
            };
            let Some(turn) = context.wait_for_turn(&destination.route).await? else { continue };
            // A dial that fails takes its slot like any other, and is reported in the response.
            let connection = match failed_dial.take() {
                Some(error) => SiteConnection::Failed(error),
                None => context.connect(&destination.route).await?,
            };
            if !context.arrival.is_current(self) || destination.has_new_rules() {
                context.reservation.keep_turn(turn);
            } else if let Some(slot) = context.take_slot(turn, &connection).await? {
                return Ok(Allowed::Forward(outcome, (connection, slot)));
            }
            // A dial that has failed is not made twice.
            failed_dial = connection.into_error();
        }
    }
}

/// Evaluates a request, loading the files that the policy asks for. The destination passes the
/// address guard before anything is fetched or allowed, but a name is not resolved only to be
/// refused by rules that are cached.
pub(super) async fn check(mut site: SiteLookup<'_>) -> Result<Allowed, Refusal> {
    if site.is_literal_address() {
        site.resolve().await?;
    }
    loop {
        let action;
        (action, *site.evidence) = evaluate(&site.input, site.files());
        match action {
            Action::Load(file) if site.load_from_memory(file) => {}
            Action::Load(file) => Box::pin(site.load(file)).await?,
            Action::Refuse(denial) => return Err(site.refusal(denial)),
            Action::AnswerRobotsTxt => return site.resolve_and_answer().await,
            Action::Forward(reason) => return site.resolve_and_allow(reason).await,
        }
    }
}
