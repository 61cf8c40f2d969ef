//! Gaps, back-off and the end of a wait.

use std::num::NonZeroU32;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::visit::*;
use crate::pacing::*;
use crate::policy::pacing::WaitCause;

fn too_long(wait: Duration) -> PacingError {
    PacingError::TooLong(LongWait { wait, cause: WaitCause::CrawlDelay, backoff: None })
}

#[tokio::test(start_paused = true)]
async fn requests_go_oldest_first_at_the_longer_of_both_gaps() {
    assert_eq!(send_times(&pacer(), vec![visit(2, 0); 4]).await, [0, 2, 4, 6]);
    assert_eq!(send_times(&pacer(), vec![visit(2, 5); 3]).await, [0, 5, 10]);
}

#[tokio::test(start_paused = true)]
async fn burst_loosens_delay_and_never_crawl_delay() {
    let bursty = |visit: Visit| visit.with(|it| it.params.burst = NonZeroU32::new(3).unwrap());
    assert_eq!(send_times(&pacer(), vec![bursty(visit(2, 0)); 5]).await, [0, 0, 0, 2, 4]);
    assert_eq!(send_times(&pacer(), vec![bursty(visit(2, 3)); 3]).await, [0, 3, 6]);
}

#[tokio::test(start_paused = true)]
async fn a_slow_handshake_does_not_bring_the_next_request_closer() {
    let slow = visit(0, 2).with(|it| it.handshake = SECOND * 3);
    assert_eq!(send_times(&pacer(), [slow, visit(0, 2)]).await, [3, 5]);
}

#[tokio::test(start_paused = true)]
async fn a_slow_agent_delays_no_other_agent() {
    let (slow, quick) = (visit(1, 10).by("slow"), visit(1, 0).by("quick"));
    let visits = [slow.clone(), slow, quick.clone(), quick];
    assert_eq!(send_times(&pacer(), visits).await, [0, 10, 1, 2]);
}

#[tokio::test(start_paused = true)]
async fn a_slow_host_delays_no_other_host() {
    let quick = visit(1, 0).at("http://b.test", "b.test");
    let visits = [visit(1, 60), visit(1, 60), visit(1, 60), quick.clone(), quick];
    assert_eq!(send_times(&pacer(), visits).await, [0, 60, 120, 0, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_sweep_keeps_an_idle_host_until_its_crawl_delay_has_passed() {
    let pacer = pacer();
    send_times(&pacer, [visit(0, 600)]).await;
    sleep(SECOND * 500).await;
    pacer.sweep();
    assert_eq!(send_times(&pacer, [visit(0, 600)]).await, [100]);
}

#[tokio::test(start_paused = true)]
async fn a_sweep_does_not_refill_a_burst_early() {
    let pacer = pacer();
    let bursty = visit(10, 0).with(|it| it.params.burst = NonZeroU32::new(5).unwrap());
    assert_eq!(send_times(&pacer, vec![bursty.clone(); 5]).await, [0; 5]);
    sleep(SECOND * 30).await;
    pacer.sweep();
    assert_eq!(send_times(&pacer, vec![bursty; 5]).await, [0, 0, 0, 10, 20]);
}

#[tokio::test(start_paused = true)]
async fn a_backoff_keeps_doubling_after_a_lull_and_a_sweep() {
    let pacer = pacer();
    let throttled = visit(0, 0).with(|it| it.feedback = Feedback::SlowDown(429, None));
    send_times(&pacer, [throttled.clone()]).await;
    sleep(SECOND * 200).await;
    pacer.sweep();
    send_times(&pacer, [throttled]).await;
    assert_eq!(send_times(&pacer, [visit(0, 0)]).await, [2]);
}

#[tokio::test(start_paused = true)]
async fn laxer_params_in_the_same_group_do_not_starve_stricter_ones() {
    let visits = [visit(1, 0).by("lax"), visit(5, 0), visit(1, 0).by("lax"), visit(1, 0).by("lax")];
    assert_eq!(send_times(&pacer(), visits).await, [0, 5, 6, 7]);
}

#[tokio::test(start_paused = true)]
async fn a_changed_delay_or_grouping_grants_no_free_slot() {
    let pacer = pacer();
    let regrouped = visit(4, 0).with(|it| it.group = "test");
    let named = visit(5, 0).with(|it| it.group = "group:test");
    let bursty = visit(3, 0).with(|it| it.params.burst = NonZeroU32::new(9).unwrap());
    for (next, wait) in [
        (visit(0, 0), 0),
        (visit(2, 0), 2),
        (bursty, 3),
        (visit(0, 7), 7),
        (regrouped, 4),
        (named, 5),
        (visit(6, 0), 6),
    ] {
        pacer.sweep();
        assert_eq!(send_times(&pacer, [next]).await, [wait]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_host_keeps_its_schedule_when_its_address_changes() {
    let at = |address| visit(0, 5).with(|it| it.group = address);
    assert_eq!(send_times(&pacer(), [at("127.0.0.1"), at("127.0.0.2")]).await, [0, 5]);
}

#[tokio::test(start_paused = true)]
async fn a_request_that_hangs_up_gives_up_its_place_and_uses_no_slot() {
    let (pacer, start) = (pacer(), Instant::now());
    let mut tasks = spawn_all(&pacer, vec![visit(10, 0); 3]);
    sleep(SECOND).await;
    tasks.remove(1).abort();
    assert_eq!((tasks.remove(1).await.unwrap().unwrap().sent - start).as_secs(), 10);
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_would_pass_max_wait_is_refused_at_once() {
    let (pacer, start) = (pacer(), Instant::now());
    let impatient = visit(0, 10).with(|it| it.max_wait = SECOND * 25);
    let mut tasks = spawn_all(&pacer, vec![impatient; 4]);
    assert_eq!(tasks.remove(3).await.unwrap().unwrap_err(), too_long(SECOND * 30));
    assert_eq!(start.elapsed(), Duration::ZERO);
    assert!(tasks.remove(2).await.unwrap().is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_nobody_could_foresee_ends_at_max_wait() {
    let (pacer, start) = (pacer(), Instant::now());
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
    let pacer = pacer();
    assert!(absurd.clone().start(&pacer).await.is_ok());
    assert_eq!(absurd.start(&pacer).await.unwrap_err(), too_long(MAX_GAP));
}

#[tokio::test(start_paused = true)]
async fn a_backoff_holds_even_a_subresource_that_is_already_connecting() {
    let throttled = visit(0, 0).with(|it| {
        (it.response, it.feedback) = (SECOND, Feedback::SlowDown(429, Some(SECOND * 30)));
    });
    let image = visit(0, 0).subresource().with(|it| it.handshake = SECOND * 2);
    assert_eq!(send_times(&pacer(), [throttled, image]).await, [0, 33]);
}

#[tokio::test(start_paused = true)]
async fn closing_refuses_at_once_only_what_could_not_leave_in_time() {
    let (pacer, start) = (pacer(), tokio::time::Instant::now());
    let mut tasks = spawn_all(&pacer, vec![visit(10, 0); 5]);
    sleep(SECOND).await;
    pacer.close_after(SECOND * 20);
    for task in tasks.drain(3..) {
        assert_eq!(task.await.unwrap().unwrap_err(), PacingError::Closed);
    }
    assert_eq!(start.elapsed(), SECOND);
    for (task, seconds) in tasks.into_iter().zip([0, 10, 20]) {
        assert_eq!(task.await.unwrap().unwrap().sent - start, SECOND * seconds);
    }
}

#[tokio::test(start_paused = true)]
async fn closing_ends_a_wait_whose_length_is_unknown() {
    let slow =
        visit(0, 0).with(|it| (it.params.concurrency, it.response) = (NonZeroU32::MIN, YEAR));
    let (pacer, start) = (pacer(), tokio::time::Instant::now());
    let waiting = spawn_all(&pacer, vec![slow; 2]).remove(1);
    pacer.close_after(SECOND * 20);
    assert_eq!(waiting.await.unwrap().unwrap_err(), PacingError::Closed);
    assert_eq!(start.elapsed(), SECOND * 20);
}

#[tokio::test(start_paused = true)]
async fn a_host_in_a_named_group_does_not_take_the_group_of_its_subdomains_along() {
    let [own, sub] = [("http://a.test", "group:x"), ("http://sub.a.test", "a.test")]
        .map(|(origin, group)| visit(5, 0).at(origin, group));
    assert_eq!(send_times(&pacer(), [own.clone(), sub.clone(), own, sub]).await, [0, 0, 5, 5]);
}
