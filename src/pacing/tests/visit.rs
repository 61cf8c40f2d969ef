//! A request that goes through the pacer as the gate's do.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use crate::pacing::queue::Ticket;
use crate::pacing::*;
use crate::policy::client::ClientId;
use crate::policy::domain::without_www;
use crate::policy::pacing::WaitCause;
use crate::target::Origin;

pub const SECOND: Duration = Duration::from_secs(1);
pub const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

/// A request, and how it behaves.
#[derive(Clone, Debug)]
pub struct Visit {
    pub origin: &'static str,
    pub path: u32,
    pub group: &'static str,
    pub params: PacingParams,
    pub handshake: Duration,
    pub dial_fails: bool,
    pub response: Duration,
    pub feedback: Feedback,
    pub attempt: Attempt,
    pub follows_fetch: bool,
    pub bytes: u64,
    pub max_wait: Duration,
    /// On the gate, and on the host.
    pub max_queued: (usize, usize),
}

#[derive(Clone, Debug)]
pub struct Served {
    pub ticket: Ticket,
    pub visit: Visit,
    pub sent: Instant,
    pub waited_for: Option<WaitCause>,
}

pub fn pacer() -> Arc<Pacer> {
    Pacer::new(2, None, None)
}

pub fn visit(delay: u32, crawl_delay: u32) -> Visit {
    let params = PacingParams {
        crawl_delay: SECOND * crawl_delay,
        delay: SECOND * delay,
        subresource: false,
        ..PacingParams::unpaced(ClientId::Name("one".into()), NonZeroU32::MAX)
    };
    Visit {
        origin: "http://a.test",
        path: 0,
        group: "a.test",
        params,
        handshake: Duration::ZERO,
        dial_fails: false,
        response: Duration::ZERO,
        feedback: Feedback::Success,
        attempt: Attempt::First,
        follows_fetch: false,
        bytes: 0,
        max_wait: YEAR,
        max_queued: (1000, 500),
    }
}

impl Visit {
    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    pub fn by(self, agent: &str) -> Self {
        self.with(|it| it.params.agent = agent.to_owned().into())
    }

    pub fn from(self, client: &str) -> Self {
        self.with(|it| it.params.client = ClientId::Name(client.into()))
    }

    pub fn at(self, origin: &'static str, group: &'static str) -> Self {
        Self { origin, group, ..self }
    }

    pub fn subresource(self) -> Self {
        self.with(|it| (it.params.subresource, it.params.delay) = (true, Duration::ZERO))
    }

    pub fn request<'a>(&self, origin: &'a Origin) -> PacingRequest<'a> {
        PacingRequest {
            origin,
            host: without_www(&origin.host),
            group: self.group.parse().unwrap(),
            fetch_gap: None,
            is_grouped: origin.host.to_string() != self.group,
            params: self.params.clone(),
            crawl_delay_cap: Some(if self.params.is_unpaced() { Duration::ZERO } else { MAX_GAP }),
            resumed: None,
            max_wait: self.max_wait,
            max_queued: self.max_queued.0,
            max_queued_per_host: self.max_queued.1,
        }
    }

    pub fn start(
        self,
        pacer: &Arc<Pacer>,
    ) -> impl Future<Output = Result<Served, PacingError>> + use<> {
        let feedback = self.feedback;
        let ticket = Ticket::new(Instant::now());
        self.run(Reservation::new(pacer.clone(), ticket.arrived()), ticket, move || feedback)
    }

    /// Like [`Self::start`], with an answer that is chosen when the request reaches the site.
    pub async fn answered_by(
        self,
        pacer: &Arc<Pacer>,
        answer: impl FnOnce() -> Feedback,
    ) -> Result<Served, PacingError> {
        let ticket = Ticket::new(Instant::now());
        self.run(Reservation::new(pacer.clone(), ticket.arrived()), ticket, answer).await
    }

    async fn run(
        mut self,
        mut reservation: Reservation,
        ticket: Ticket,
        answer: impl FnOnce() -> Feedback,
    ) -> Result<Served, PacingError> {
        let origin = self.origin.parse().unwrap();
        let dial = if self.dial_fails { Dial::Failed } else { Dial::Connected };
        let in_flight = loop {
            let Some(turn) = reservation.wait_for_turn(&self.request(&origin)).await? else {
                continue;
            };
            sleep(self.handshake).await;
            if let Some(slot) = reservation.take_slot(turn, &origin, dial).await? {
                let mut in_flight = slot.commit();
                if in_flight.may_leave().await {
                    break in_flight;
                }
            }
        };
        let (sent, waited_for) = (Instant::now(), reservation.waited_for(Instant::now()));
        self.feedback = answer();
        sleep(self.response).await;
        let url = || format!("{}/{}", self.origin, self.path);
        let answer = Answer {
            feedback: self.feedback,
            attempt: self.attempt,
            host: &origin.host,
            fetched: self.follows_fetch.then_some(sent),
            is_refusal: false,
            is_timed: true,
            url,
        };
        in_flight.on_answer(answer).await;
        in_flight.end(self.bytes);
        Ok(Served { ticket, visit: self, sent, waited_for })
    }
}

pub fn spawn_all(
    pacer: &Arc<Pacer>,
    visits: impl IntoIterator<Item = Visit>,
) -> Vec<JoinHandle<Result<Served, PacingError>>> {
    visits.into_iter().map(|visit| tokio::spawn(visit.start(pacer))).collect()
}

/// What becomes of the visits, all arriving now and in this order.
pub async fn outcomes(
    pacer: &Arc<Pacer>,
    visits: impl IntoIterator<Item = Visit>,
) -> Vec<Result<Served, PacingError>> {
    let mut outcomes = Vec::new();
    for task in spawn_all(pacer, visits) {
        outcomes.push(task.await.unwrap());
    }
    outcomes
}

/// The seconds from now at which they are sent.
pub async fn send_times(pacer: &Arc<Pacer>, visits: impl IntoIterator<Item = Visit>) -> Vec<u64> {
    let start = Instant::now();
    outcomes(pacer, visits)
        .await
        .into_iter()
        .map(|it| (it.unwrap().sent - start).as_secs())
        .collect()
}
