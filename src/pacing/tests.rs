//! The pacer on a paused clock, where every wait is exact.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{Instant, sleep, timeout};

use super::schedule::MAX_GAP;
use super::*;
use crate::config::GroupBy;

const SECOND: Duration = Duration::from_secs(1);
const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

/// A request, and how it behaves.
#[derive(Clone, Debug)]
struct Visit {
    origin: &'static str,
    group: (GroupBy, &'static str),
    params: PacingParams,
    handshake: Duration,
    response: Duration,
    feedback: Feedback,
    max_wait: Duration,
}

#[derive(Clone, Debug)]
struct Served {
    ticket: Ticket,
    visit: Visit,
    sent: Instant,
}

fn visit(delay: u32, crawl_delay: u32) -> Visit {
    let params = PacingParams {
        agent: "*".into(),
        crawl_delay: SECOND * crawl_delay,
        delay: SECOND * delay,
        burst: NonZeroU32::MIN,
        concurrency: NonZeroU32::MAX,
        unpaced: false,
    };
    let (handshake, response) = Default::default();
    let (origin, group) = ("http://a.test", (GroupBy::Host, "a.test"));
    Visit {
        origin,
        group,
        params,
        handshake,
        response,
        feedback: Feedback::Success,
        max_wait: YEAR,
    }
}

impl Visit {
    fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    fn by(self, agent: &'static str) -> Self {
        self.with(|it| it.params.agent = agent.into())
    }

    fn start(
        self,
        pacer: &Arc<Pacer>,
    ) -> impl Future<Output = Result<Served, PacingError>> + use<> {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let ticket = Ticket(Instant::now(), SERIAL.fetch_add(1, Relaxed));
        self.run(Reservation::new(pacer.clone(), ticket), ticket)
    }

    async fn run(
        self,
        mut reservation: Reservation,
        ticket: Ticket,
    ) -> Result<Served, PacingError> {
        let origin = self.origin.parse().unwrap();
        let request = || PacingRequest {
            origin: &origin,
            crawl_delay_cap: Duration::MAX,
            group_by: self.group.0,
            group: self.group.1.parse().unwrap(),
            params: self.params.clone(),
            max_wait: self.max_wait,
            max_queued: 1000,
            max_queued_per_host: 500,
        };
        loop {
            if reservation.turn(request()).await? == Turn::Now {
                sleep(self.handshake).await;
                if reservation.slot().await? {
                    break;
                }
            }
        }
        reservation.commit();
        let sent = Instant::now();
        sleep(self.response).await;
        reservation.on_response(self.feedback).await;
        Ok(Served { ticket, visit: self, sent })
    }
}

fn spawn_all(
    pacer: &Arc<Pacer>,
    visits: impl IntoIterator<Item = Visit>,
) -> Vec<JoinHandle<Result<Served, PacingError>>> {
    visits.into_iter().map(|visit| tokio::spawn(visit.start(pacer))).collect()
}

/// The seconds from now at which the visits, all arriving now and in this order, are sent.
async fn send_times(pacer: &Arc<Pacer>, visits: impl IntoIterator<Item = Visit>) -> Vec<u64> {
    let (start, mut times) = (Instant::now(), Vec::new());
    for task in spawn_all(pacer, visits) {
        times.push((task.await.unwrap().unwrap().sent - start).as_secs());
    }
    times
}

#[tokio::test(start_paused = true)]
async fn requests_go_oldest_first_at_the_longer_of_both_gaps() {
    assert_eq!(send_times(&Arc::default(), vec![visit(2, 0); 4]).await, [0, 2, 4, 6]);
    assert_eq!(send_times(&Arc::default(), vec![visit(2, 5); 3]).await, [0, 5, 10]);
}

#[tokio::test(start_paused = true)]
async fn burst_loosens_delay_and_never_crawl_delay() {
    let bursty = |visit: Visit| visit.with(|it| it.params.burst = NonZeroU32::new(3).unwrap());
    assert_eq!(send_times(&Arc::default(), vec![bursty(visit(2, 0)); 5]).await, [0, 0, 0, 2, 4]);
    assert_eq!(send_times(&Arc::default(), vec![bursty(visit(2, 3)); 3]).await, [0, 3, 6]);
}

#[tokio::test(start_paused = true)]
async fn a_slow_handshake_does_not_bring_the_next_request_closer() {
    let slow = visit(0, 2).with(|it| it.handshake = SECOND * 3);
    assert_eq!(send_times(&Arc::default(), [slow, visit(0, 2)]).await, [3, 5]);
}

#[tokio::test(start_paused = true)]
async fn a_slow_agent_delays_no_other_agent() {
    let (slow, quick) = (visit(1, 10).by("slow"), visit(1, 0).by("quick"));
    let visits = [slow.clone(), slow, quick.clone(), quick];
    assert_eq!(send_times(&Arc::default(), visits).await, [0, 10, 1, 2]);
}

#[tokio::test(start_paused = true)]
async fn a_slow_host_delays_no_other_host() {
    let quick = visit(1, 0).with(|it| (it.origin, it.group.1) = ("http://b.test", "b.test"));
    let visits = [visit(1, 60), visit(1, 60), visit(1, 60), quick.clone(), quick];
    assert_eq!(send_times(&Arc::default(), visits).await, [0, 60, 120, 0, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_sweep_keeps_an_idle_host_until_its_crawl_delay_has_passed() {
    let pacer = Arc::<Pacer>::default();
    send_times(&pacer, [visit(0, 600)]).await;
    sleep(SECOND * 500).await;
    pacer.sweep();
    assert_eq!(send_times(&pacer, [visit(0, 600)]).await, [100]);
}

#[tokio::test(start_paused = true)]
async fn a_sweep_does_not_refill_a_burst_early() {
    let pacer = Arc::<Pacer>::default();
    let bursty = visit(10, 0).with(|it| it.params.burst = NonZeroU32::new(5).unwrap());
    assert_eq!(send_times(&pacer, vec![bursty.clone(); 5]).await, [0; 5]);
    sleep(SECOND * 30).await;
    pacer.sweep();
    assert_eq!(send_times(&pacer, vec![bursty; 5]).await, [0, 0, 0, 10, 20]);
}

#[tokio::test(start_paused = true)]
async fn a_backoff_keeps_doubling_after_a_lull_and_a_sweep() {
    let pacer = Arc::<Pacer>::default();
    let throttled = visit(0, 0).with(|it| it.feedback = Feedback::SlowDown(None));
    send_times(&pacer, [throttled.clone()]).await;
    sleep(SECOND * 200).await;
    pacer.sweep();
    send_times(&pacer, [throttled]).await;
    assert_eq!(send_times(&pacer, [visit(0, 0)]).await, [2]);
}

#[tokio::test(start_paused = true)]
async fn laxer_params_in_the_same_group_do_not_starve_stricter_ones() {
    let visits = [visit(1, 0).by("lax"), visit(5, 0), visit(1, 0).by("lax"), visit(1, 0).by("lax")];
    assert_eq!(send_times(&Arc::default(), visits).await, [0, 5, 6, 7]);
}

#[tokio::test(start_paused = true)]
async fn a_changed_delay_or_grouping_grants_no_free_slot() {
    let pacer = Arc::<Pacer>::default();
    let regrouped = visit(4, 0).with(|it| it.group = (GroupBy::Domain, "test"));
    let bursty = visit(3, 0).with(|it| it.params.burst = NonZeroU32::new(9).unwrap());
    for (next, wait) in
        [(visit(0, 0), 0), (visit(2, 0), 2), (bursty, 3), (visit(0, 7), 7), (regrouped, 4)]
    {
        pacer.sweep();
        assert_eq!(send_times(&pacer, [next]).await, [wait]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_host_keeps_its_schedule_when_its_address_changes() {
    let at = |address| visit(0, 5).with(|it| it.group = (GroupBy::Ip, address));
    assert_eq!(send_times(&Arc::default(), [at("127.0.0.1"), at("127.0.0.2")]).await, [0, 5]);
}

#[tokio::test(start_paused = true)]
async fn a_request_that_hangs_up_gives_up_its_place_and_uses_no_slot() {
    let (pacer, start) = (Arc::default(), Instant::now());
    let mut tasks = spawn_all(&pacer, vec![visit(10, 0); 3]);
    sleep(SECOND).await;
    tasks.remove(1).abort();
    assert_eq!((tasks.remove(1).await.unwrap().unwrap().sent - start).as_secs(), 10);
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_would_pass_max_wait_is_refused_at_once() {
    let (pacer, start) = (Arc::default(), Instant::now());
    let impatient = visit(0, 10).with(|it| it.max_wait = SECOND * 25);
    let mut tasks = spawn_all(&pacer, vec![impatient; 4]);
    assert_eq!(tasks.remove(3).await.unwrap().unwrap_err(), PacingError::TooLong(SECOND * 30));
    assert_eq!(start.elapsed(), Duration::ZERO);
    assert!(tasks.remove(2).await.unwrap().is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_nobody_could_foresee_ends_at_max_wait() {
    let (pacer, start) = (Arc::default(), Instant::now());
    let single = visit(0, 0).with(|it| {
        (it.params.concurrency, it.response, it.max_wait) = (NonZeroU32::MIN, YEAR, SECOND * 7);
    });
    let refused = spawn_all(&pacer, vec![single; 2]).remove(1).await.unwrap();
    assert!(matches!(refused, Err(PacingError::TooLong(_))));
    assert_eq!(start.elapsed().as_secs(), 7);
}

#[tokio::test(start_paused = true)]
async fn absurd_params_neither_overflow_nor_hang() {
    let absurd = visit(0, 0).with(|it| {
        (it.params.delay, it.params.crawl_delay) = (MAX_GAP, MAX_GAP);
        it.params.burst = NonZeroU32::MAX;
    });
    let pacer = Arc::default();
    assert!(absurd.clone().start(&pacer).await.is_ok());
    assert_eq!(absurd.start(&pacer).await.unwrap_err(), PacingError::TooLong(MAX_GAP));
}

#[tokio::test(start_paused = true)]
async fn a_backoff_holds_even_a_subresource_that_is_already_connecting() {
    let throttled = visit(0, 0).with(|it| {
        (it.response, it.feedback) = (SECOND, Feedback::SlowDown(Some(SECOND * 30)));
    });
    let image = visit(0, 0).with(|it| (it.params.unpaced, it.handshake) = (true, SECOND * 2));
    assert_eq!(send_times(&Arc::default(), [throttled, image]).await, [0, 33]);
}

#[tokio::test(start_paused = true)]
async fn closing_refuses_waiting_requests() {
    let pacer = Arc::<Pacer>::default();
    let mut tasks = spawn_all(&pacer, vec![visit(10, 0); 3]);
    sleep(SECOND).await;
    pacer.close();
    for task in tasks.drain(1..) {
        assert_eq!(task.await.unwrap().unwrap_err(), PacingError::Closed);
    }
}

#[tokio::test(start_paused = true)]
async fn random_crawls_keep_every_gap_starve_nobody_and_leak_nothing() {
    for seed in 0..300 {
        let pacer = Arc::<Pacer>::default();
        let served = random_crawl(&pacer, &mut fastrand::Rng::with_seed(seed)).await;
        for (index, later) in served.iter().enumerate() {
            assert_keeps_the_pace(&served[..index], later, seed);
        }
        assert_eq!(pacer.queued(), 0, "seed {seed}");
        sleep(SECOND * 3600).await;
        pacer.sweep();
        assert!(pacer.members.each().all(|members| members.is_empty()), "seed {seed}");
    }
}

/// Gives those who were served, in the order of their sends. Panics if anybody who stayed was not.
async fn random_crawl(pacer: &Arc<Pacer>, rng: &mut fastrand::Rng) -> Vec<Served> {
    let mut millis = {
        let mut rng = rng.fork();
        move |most| Duration::from_millis(if rng.bool() { rng.u64(0..most) } else { 0 })
    };
    let count = |number| NonZeroU32::new(number).unwrap();
    let (delay, burst, concurrency) = (millis(2000), count(rng.u32(1..4)), count(rng.u32(1..4)));
    let agents = ["*", "otter", "heron"].map(|agent| (agent, millis(5000)));
    let mut tasks = JoinSet::new();
    for _ in 0..40 {
        let (agent, crawl_delay) = agents[rng.usize(..agents.len())];
        let mut visit = visit(0, 0).by(agent);
        visit.params = PacingParams { delay, crawl_delay, burst, concurrency, ..visit.params };
        (visit.handshake, visit.response) = (millis(3000), millis(4000));
        let mut client_timeout = YEAR;
        match rng.u8(..12) {
            0 => visit.feedback = Feedback::SlowDown(Some(millis(9000))),
            1 => {
                (visit.params.unpaced, visit.params.delay, visit.params.crawl_delay) =
                    (true, Duration::ZERO, Duration::ZERO);
            }
            // With no response to wait for, nobody hangs up after a send that then goes unchecked.
            2 | 3 => (client_timeout, visit.response) = (millis(8000), Duration::ZERO),
            4 => pacer.interrupt(),
            5 => pacer.sweep(),
            _ => {}
        }
        let visiting = timeout(client_timeout, visit.start(pacer));
        tasks.spawn(async move { (visiting.await, client_timeout) });
        sleep(millis(1500)).await;
    }
    let mut served = Vec::new();
    for (ended, client_timeout) in tasks.join_all().await {
        assert!(ended.is_ok() || client_timeout < YEAR, "a request starved");
        served.extend(ended.map(Result::unwrap));
    }
    served.sort_by_key(|it| (it.sent, it.ticket));
    served
}

fn assert_keeps_the_pace(earlier: &[Served], it: &Served, seed: u64) {
    let params = &it.visit.params;
    let answered = |other: &Served| other.sent + other.visit.response;
    // Of two that were sent in one instant, the one with no response time may have come first.
    let overlaps = |other: &&Served| answered(other) > it.sent && other.sent < answered(it);
    let in_flight = earlier.iter().filter(overlaps).count();
    assert!(in_flight < params.concurrency.get() as usize, "concurrency, seed {seed}");
    for other in earlier.iter().filter(|other| answered(other) < it.sent) {
        if let Feedback::SlowDown(Some(backoff)) = other.visit.feedback {
            assert!(it.sent >= answered(other) + backoff, "back-off, seed {seed}");
        }
    }
    let paced = earlier.iter().rev().filter(|other| !other.visit.params.unpaced);
    for (other, sends_since) in paced.zip(1_u32..) {
        let gap = it.sent - other.sent;
        let beyond_burst = (sends_since + 1).saturating_sub(params.burst.get());
        assert!(gap >= params.delay * beyond_burst, "delay, seed {seed}");
        if other.visit.params.agent == params.agent && !params.crawl_delay.is_zero() {
            assert!(gap >= params.crawl_delay, "Crawl-delay, seed {seed}");
            assert!(other.ticket < it.ticket, "order, seed {seed}");
        }
    }
}
