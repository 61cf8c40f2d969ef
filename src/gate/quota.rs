//! The steps of the decision that hold a client to its own quota and `rate`.
//!
//! These limits are the operator's, and span all hosts, so they also bind a request that takes no
//! turn at its host. They come after the page cache, whose hits are free. The request of a client
//! with neither limit has no [`Allowance`], and passes each step at once.

use std::time::Duration;

use super::context::{RequestContext, SiteConnection};
use super::decision::Gate;
use super::lookup::Findings;
use super::refusal::amount_spent;
use super::request::PolicyRequest;
use crate::pacing::{Allowance, PacingError, Reservation, Stop, Turn};
use crate::page_cache::Transaction;
use crate::policy::client::Client;
use crate::policy::verdict::{Reason, Refusal};
use crate::upstream::Route;

/// The parts of a request's context that the steps work with.
pub(super) struct LimitedRequest<'a> {
    pub policy: PolicyRequest<'a, 'a>,
    pub findings: &'a Findings,
    pub allowance: &'a mut Allowance,
    pub reservation: &'a mut Reservation,
    /// The request's part in the page cache, unless this is a retry.
    pub page: Option<&'a mut Option<Box<Transaction>>>,
}

/// Refuses the request before any wait, if the quota is spent.
pub(super) async fn check(context: &mut RequestContext) -> Result<(), Refusal> {
    let Some(request) = context.limited() else { return Ok(()) };
    let client = request.policy.client;
    Box::pin(request.allowance.check()).await.map_err(|error| refusal(client, error))
}

/// Waits for the client's rate, and gives `turn` back if the request may dial. After more than a
/// moment it must be evaluated again instead. It has then given up its turn, and any fetch of the
/// page that it was to make for others. An observed request has `None` for a turn.
pub(super) async fn wait_for_rate<T: Into<Option<Turn>>>(
    context: &mut RequestContext,
    route: &Route,
    turn: T,
) -> Result<Option<T>, Refusal> {
    let Some(request) = context.limited().filter(|it| it.policy.client.rate.is_some()) else {
        return Ok(Some(turn));
    };
    let waiting = async move {
        let LimitedRequest { policy, findings, allowance, reservation, page } = request;
        let pacing = policy.pacing(findings, route.address());
        let mut turn = Some(turn);
        let give_way = || {
            page.into_iter().for_each(|page| *page = None);
            turn.take().and_then(Into::into)
        };
        match allowance.wait_for_token(reservation, &pacing, !policy.is_observed(), give_way).await
        {
            Ok(may_dial) => Ok(turn.filter(|_| may_dial)),
            Err(error) => Err(refusal(policy.client, error)),
        }
    };
    Box::pin(waiting).await
}

/// Counts the request once it is connected. The count is given back unless the request leaves.
pub(super) fn charge<'a>(
    context: &'a mut RequestContext,
    connection: &SiteConnection,
) -> impl Future<Output = Result<(), Refusal>> + use<'a> {
    let dial = connection.dial();
    async move {
        let Some(request) = context.limited() else { return Ok(()) };
        let client = request.policy.client;
        let charged = Box::pin(request.allowance.charge(request.reservation, dial)).await;
        charged.map_err(|error| refusal(client, error))
    }
}

/// How long a request of the client would wait for its rate, or how it would be refused.
pub(super) async fn preview(gate: &Gate, client: &Client) -> Result<Option<Duration>, Refusal> {
    // The settings of a long list of questions may have been replaced since it began.
    let config = gate.config.load_full();
    let in_force = config.settings.clients.iter().find(|it| it.name == client.name);
    let Some(allowance) = in_force.and_then(|it| gate.pacer.accounts().allowance(it)) else {
        return Ok(None);
    };
    allowance.preview(client.max_wait).await.map_err(|error| refusal(client, error))
}

fn refusal(client: &Client, error: PacingError) -> Refusal {
    let name = client.name.as_deref().unwrap_or_default();
    match error {
        PacingError::Stopped(stop) => {
            let amount = amount_spent(&stop);
            let why = format!("the client {name} has spent its quota of {amount}");
            let setting = match stop {
                Stop::BytesSpent { .. } => "max_bytes in a [[client]]",
                _ => "max_requests in a [[client]]",
            };
            Refusal::new(Reason::QuotaSpent, why)
                .governed_by(setting)
                .retry_after(stop.retry_after())
        }
        PacingError::TooLong(_) => {
            Refusal::from(error).governed_by("rate in a [[client]], or pacing.max_wait")
        }
        PacingError::StoreUnreadable => {
            let why = format!(
                "the gate cannot check the quota and rate of the client {name}, because it cannot \
                 read or update that client's counts; the gate's service log has the cause"
            );
            Refusal::new(Reason::Overloaded, why)
        }
        _ => error.into(),
    }
}
