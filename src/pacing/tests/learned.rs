//! Crawls of sites that limit their rate, and the gap that these teach.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use super::visit::*;
use crate::pacing::*;
use crate::policy::pacing::WaitCause;

const DAY: Duration = Duration::from_hours(24);
const TOO_FAST: Feedback = Feedback::SlowDown(429, None);
const UNAVAILABLE: Feedback = Feedback::SlowDown(503, None);

/// A leaky bucket, as in nginx's `limit_req` with `nodelay`.
struct Limiter {
    period: Duration,
    burst: u32,
    empty_at: Instant,
}

impl Limiter {
    fn new(period: Duration, burst: u32) -> Self {
        Self { period, burst, empty_at: Instant::now() }
    }

    fn admits(&mut self) -> bool {
        let admits = self.empty_at - Instant::now() <= self.period * self.burst;
        if admits {
            self.empty_at = self.empty_at.max(Instant::now()) + self.period;
        }
        admits
    }
}

/// Asks for one page as the gate does, and gives each attempt. A refusal is the visit's feedback.
async fn fetch(pacer: &Arc<Pacer>, visit: &Visit, mut admits: impl FnMut() -> bool) -> Vec<Served> {
    let refusal = if visit.feedback == Feedback::Success { TOO_FAST } else { visit.feedback };
    let mut attempts = Vec::new();
    for attempt in [Attempt::First, Attempt::Retry, Attempt::LastRetry] {
        let answer = || if admits() { Feedback::Success } else { refusal };
        let visit = visit.clone().with(|it| it.attempt = attempt);
        attempts.push(visit.answered_by(pacer, answer).await.unwrap());
        if attempts.last().is_some_and(is_served) {
            break;
        }
    }
    attempts
}

fn is_served(attempt: &Served) -> bool {
    attempt.visit.feedback == Feedback::Success
}

async fn learned(pacer: &Pacer) -> Option<Duration> {
    let (visit, origin) = (visit(0, 0), "http://a.test".parse().unwrap());
    pacer.inspect(&visit.request(&origin)).await.unwrap().learned
}

fn refused(visit: Visit) -> Visit {
    visit.with(|it| it.feedback = TOO_FAST)
}

#[tokio::test(start_paused = true)]
async fn against_any_limiter_few_requests_are_refused_none_is_lost_and_no_gap_is_too_short() {
    for seed in 0..60 {
        let (pacer, mut rng, start) = (pacer(), Rng::with_seed(seed), Instant::now());
        let period = Duration::from_millis(rng.u64(1100..6000));
        let mut limiter = Limiter::new(period, [0, 0, 1, 5, 20][rng.usize(..5)]);
        let page = [visit(1, 0), visit(0, 1)][rng.usize(..2)].clone();
        let page = page.with(|it| it.feedback = [TOO_FAST, UNAVAILABLE][rng.usize(..2)]);
        let mut attempts = Vec::new();
        for _ in 0..300 {
            attempts.extend(fetch(&pacer, &page, || limiter.admits()).await);
        }
        let pages = attempts.iter().filter(|it| is_served(it)).count();
        let ratio = start.elapsed().div_duration_f64(period * (299 - limiter.burst));
        let case = format!("seed {seed}: {} attempts, {ratio} times as long", attempts.len());
        assert!(pages == 300 && attempts.len() <= 309 && ratio <= 1.25, "{case}");
        assert!(attempts.windows(2).all(|it| it[1].sent - it[0].sent >= SECOND), "{case}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_fast_limiter_whose_burst_refills_during_a_backoff_is_learned_too() {
    for (millis, burst) in [(200, 5), (200, 20), (333, 5), (500, 20)] {
        let (pacer, page) = (pacer(), visit(0, 0).with(|it| it.feedback = UNAVAILABLE));
        let (mut limiter, mut attempts) = (Limiter::new(Duration::from_millis(millis), burst), 0);
        for _ in 0..300 {
            attempts += fetch(&pacer, &page, || limiter.admits()).await.len();
        }
        assert!(attempts <= 309, "{millis} ms, burst {burst}: {attempts}");
    }
}

#[tokio::test(start_paused = true)]
async fn whatever_a_site_has_answered_the_gap_stays_bounded_and_recovers() {
    for seed in 0..40 {
        let (pacer, mut rng) = (pacer(), Rng::with_seed(seed));
        let (page, refusals) = (visit(rng.u32(0..3), 0), rng.u8(1..10));
        for _ in 0..rng.u32(1..60) {
            fetch(&pacer, &page, || rng.u8(..10) >= refusals).await;
            assert!(learned(&pacer).await <= Some(SECOND * 60), "seed {seed}");
        }
        fetch(&pacer, &page, || true).await;
        let mut successes = 0;
        while let Some(before) = learned(&pacer).await {
            fetch(&pacer, &page, || true).await;
            successes += 1;
            assert!(learned(&pacer).await <= Some(before) && successes < 500, "seed {seed}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn successes_narrow_the_gap_ever_more_slowly_towards_the_one_that_failed() {
    let pacer = pacer();
    refused(visit(4, 0)).start(&pacer).await.unwrap();
    outcomes(&pacer, vec![visit(4, 0); 4]).await;
    let served = outcomes(&pacer, vec![visit(4, 0); 20]).await;
    let served = Vec::from_iter(served.into_iter().map(Result::unwrap));
    let gaps = Vec::from_iter(served.windows(2).map(|it| it[1].sent - it[0].sent));
    let steps = Vec::from_iter(gaps.windows(2).map(|it| it[0] - it[1]));
    assert!(gaps[0] > SECOND * 7 && gaps[18] > SECOND * 5, "{gaps:?}");
    assert!(steps[17] < steps[0] * 3 / 5, "{steps:?}");
    assert_eq!(served[19].waited_for, Some(WaitCause::Learned));
}

#[tokio::test(start_paused = true)]
async fn urls_that_are_always_refused_do_not_slow_the_host_without_end() {
    let pacer = pacer();
    for index in 0..500 {
        fetch(&pacer, &visit(1, 0), || index % 10 != 0).await;
        assert!(learned(&pacer).await <= Some(SECOND * 4));
    }
}

#[tokio::test(start_paused = true)]
async fn retries_do_not_double_the_backoff() {
    let (pacer, page) = (pacer(), visit(0, 0).with(|it| it.feedback = UNAVAILABLE));
    for _ in 0..5 {
        fetch(&pacer, &page, || false).await;
    }
    assert_eq!(send_times(&pacer, [visit(0, 0)]).await, [16]);
}

#[tokio::test(start_paused = true)]
async fn refusals_of_requests_that_were_in_flight_together_widen_the_gap_once() {
    let page = refused(visit(1, 0)).with(|it| {
        (it.response, it.params.burst) = (SECOND, NonZeroU32::new(5).unwrap());
    });
    let pacer = pacer();
    outcomes(&pacer, vec![page; 5]).await;
    assert_eq!(learned(&pacer).await, Some(SECOND * 2));
}

#[tokio::test(start_paused = true)]
async fn pages_and_subresources_learn_their_gaps_apart() {
    let (pacer, image) = (pacer(), visit(0, 0).subresource());
    refused(visit(5, 0)).start(&pacer).await.unwrap();
    assert_eq!(send_times(&pacer, vec![image.clone(); 3]).await, [1, 1, 1]);
    refused(image.clone()).start(&pacer).await.unwrap();
    let times = send_times(&pacer, vec![image; 45]).await;
    assert!((2..=3).contains(&(times[44] - times[0])), "{times:?}");
    assert_eq!(learned(&pacer).await, Some(SECOND * 10));
}

#[tokio::test(start_paused = true)]
async fn a_site_that_fails_now_and_then_at_any_pace_is_not_slowed_to_a_crawl() {
    let page = visit(1, 0).with(|it| it.feedback = UNAVAILABLE);
    for percent in [1, 2, 5] {
        let mut gaps = Vec::new();
        for seed in 0..9 {
            let (pacer, mut rng) = (pacer(), Rng::with_seed(seed));
            for _ in 0..1000 {
                fetch(&pacer, &page, || rng.u8(..100) >= percent).await;
            }
            gaps.push(learned(&pacer).await.unwrap_or(SECOND));
        }
        gaps.sort();
        assert!(gaps[4] < SECOND * 6, "{percent}%: {gaps:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_limit_that_is_lowered_is_learned_anew() {
    for refusal in [TOO_FAST, UNAVAILABLE] {
        let (pacer, page) = (pacer(), visit(1, 0).with(|it| it.feedback = refusal));
        let mut attempts = 0;
        for (period, pages) in [(2, 100), (5, 100), (5, 200)] {
            let mut limiter = Limiter::new(SECOND * period, 0);
            attempts = 0;
            for _ in 0..pages {
                attempts += fetch(&pacer, &page, || limiter.admits()).await.len();
            }
        }
        assert!(attempts <= 208, "{refusal:?}: {attempts}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_limit_per_minute_costs_no_page() {
    for allowed in [5, 10, 20, 40] {
        let (pacer, start, mut window) = (pacer(), Instant::now(), (0, 0));
        let mut admits = || {
            let minute = start.elapsed().as_secs() / 60;
            window = (minute, if window.0 == minute { window.1 + 1 } else { 1 });
            window.1 <= allowed
        };
        for page in 0..200 {
            let attempts = fetch(&pacer, &visit(1, 0), &mut admits).await;
            assert!(attempts.last().is_some_and(is_served), "page {page} of {allowed} a minute");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_post_that_always_fails_widens_the_gap_at_most_fourfold() {
    let post = visit(1, 0).with(|it| (it.attempt, it.feedback) = (Attempt::Only, UNAVAILABLE));
    let pacer = pacer();
    for _ in 0..20 {
        post.clone().start(&pacer).await.unwrap();
        visit(1, 0).start(&pacer).await.unwrap();
    }
    assert!(learned(&pacer).await <= Some(SECOND * 4));
}

#[tokio::test(start_paused = true)]
async fn neither_a_slow_refusal_nor_one_after_the_gates_own_fetch_teaches_a_wide_gap() {
    let slow = visit(1, 0).with(|it| (it.response, it.params.latency_factor) = (SECOND * 10, 1.0));
    let after_fetch = visit(1, 10).with(|it| it.follows_fetch = true);
    for (visit, seconds) in [(slow, 2), (after_fetch, 11)] {
        let pacer = pacer();
        refused(visit).start(&pacer).await.unwrap();
        assert_eq!(learned(&pacer).await, Some(SECOND * seconds));
    }
}

#[tokio::test(start_paused = true)]
async fn an_unused_gap_lasts_for_two_days_and_has_faded_after_seven() {
    let pacer = pacer();
    refused(visit(5, 0)).start(&pacer).await.unwrap();
    for (time, seconds) in [(DAY * 2, Some(10)), (DAY * 5 / 2, Some(5)), (DAY * 5 / 2, None)] {
        sleep(time).await;
        assert_eq!(learned(&pacer).await, seconds.map(Duration::from_secs));
    }
}

#[tokio::test(start_paused = true)]
async fn three_hosts_within_a_minute_back_their_domain_off_for_the_shortest_wait() {
    let at = |host: &'static str| visit(0, 0).at(host, &host["http://".len()..]);
    let says = |host, wait| at(host).with(|it| it.feedback = Feedback::SlowDown(429, Some(wait)));
    let others = || ["http://d.shop.test", "http://shop.test", "http://other.test"].map(at);
    let pacer = pacer();
    says("http://a.shop.test", SECOND).start(&pacer).await.unwrap();
    sleep(SECOND * 61).await;
    outcomes(&pacer, [says("http://b.shop.test", DAY), says("http://c.shop.test", SECOND * 9)])
        .await;
    assert_eq!(send_times(&pacer, others()).await, [0, 0, 0]);
    says("http://a.shop.test", SECOND * 30).start(&pacer).await.unwrap();

    let (resumed, origin) = (at("http://e.shop.test"), "http://e.shop.test".parse().unwrap());
    let request = PacingRequest { resumed: Some(Timestamp::now()), ..resumed.request(&origin) };
    assert_eq!(pacer.preview(&request).await, Ok(None));
    let start = Instant::now();
    let sent = outcomes(&pacer, others()).await.into_iter().map(|it| it.unwrap().sent - start);
    let sent = Vec::from_iter(sent);
    let are_spread =
        sent[..2].iter().all(|it| (9..14).contains(&it.as_secs())) && sent[0] != sent[1];
    assert!(are_spread && sent[2].is_zero(), "{sent:?}");
}
