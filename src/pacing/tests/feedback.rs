//! What responses do to the pace, and what a wait is put down to.

use std::num::{NonZeroU32, NonZeroU64};
use std::time::Duration;

use tokio::time::sleep;

use super::visit::*;
use crate::pacing::*;
use crate::policy::pacing::WaitCause;

fn answered_in(seconds: u32) -> Visit {
    visit(1, 0).with(|it| {
        (it.params.latency_factor, it.response) = (2.0, SECOND * seconds);
        it.params.heeds_failures = true;
        it.params.concurrency = NonZeroU32::MIN;
    })
}

fn failing(path: u32, feedback: Feedback) -> Visit {
    answered_in(0)
        .with(|it| (it.path, it.feedback, it.params.delay) = (path, feedback, Duration::ZERO))
}

#[tokio::test(start_paused = true)]
async fn the_gap_follows_the_smoothed_latency_up_to_30_s_and_back_down() {
    let times = send_times(&pacer(), [4, 8, 28, 0, 0, 0, 0, 0, 0, 0].map(answered_in)).await;
    let gaps: Vec<_> = times.windows(2).map(|pair| pair[1] - pair[0]).collect();
    assert_eq!(gaps, [8, 12, 30, 17, 8, 4, 2, 1, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_quick_error_does_not_shorten_the_latency_gap() {
    let visits = [answered_in(4), failing(1, Feedback::Failure(500)), answered_in(0)];
    assert_eq!(send_times(&pacer(), visits).await, [0, 8, 16]);
}

#[tokio::test(start_paused = true)]
async fn three_failures_in_a_row_on_different_urls_start_a_backoff_that_doubles() {
    let (error, timeout) = (Feedback::Failure(500), Feedback::NoAnswer);
    let run = |paths: &[u32]| paths.iter().map(|&path| failing(path, error)).collect::<Vec<_>>();
    let mixed = [
        failing(1, error),
        failing(2, timeout),
        failing(3, error),
        failing(4, error),
        failing(5, error),
    ];
    assert_eq!(send_times(&pacer(), mixed).await, [0, 0, 0, 1, 3]);
    assert_eq!(send_times(&pacer(), run(&[1, 2, 1, 2, 1])).await, [0; 5]);
    let broken = [run(&[1, 2]), vec![failing(9, Feedback::Success)], run(&[3, 4, 5])].concat();
    assert_eq!(send_times(&pacer(), broken).await, [0; 6]);
    let off =
        run(&[1, 2, 3, 4]).into_iter().map(|it| it.with(|it| it.params.heeds_failures = false));
    assert_eq!(send_times(&pacer(), off).await, [0; 4]);
}

#[tokio::test(start_paused = true)]
async fn a_subresource_skips_delay_and_latency_and_keeps_the_crawl_delay() {
    let page = answered_in(2).with(|it| it.params.delay = SECOND * 7);
    let image = answered_in(2).subresource();
    let visits = [page.clone(), page, image.clone(), image];
    assert_eq!(send_times(&pacer(), visits).await, [0, 7, 2, 4]);

    let visits = [visit(9, 2), visit(9, 2), visit(9, 2).subresource(), visit(9, 2).subresource()];
    assert_eq!(send_times(&pacer(), visits).await, [0, 9, 2, 4]);
}

fn download(bytes: u64) -> Visit {
    visit(0, 0).with(|it| {
        (it.params.bandwidth, it.params.concurrency) = (NonZeroU64::new(100), NonZeroU32::MIN);
        (it.bytes, it.response) = (bytes, SECOND);
    })
}

#[tokio::test(start_paused = true)]
async fn bandwidth_holds_the_next_request_and_a_lull_earns_no_credit() {
    let pacer = pacer();
    assert_eq!(send_times(&pacer, [500, 50, 300, 0].map(download)).await, [0, 5, 6, 9]);
    sleep(SECOND * 10).await;
    assert_eq!(send_times(&pacer, [400, 0].map(download)).await, [0, 4]);
}

#[tokio::test(start_paused = true)]
async fn a_wait_is_put_down_to_what_held_the_queue_for_longest() {
    let throttled = visit(1, 0).with(|it| it.feedback = Feedback::SlowDown(429, Some(SECOND * 9)));
    let single =
        visit(1, 0).with(|it| (it.params.concurrency, it.response) = (NonZeroU32::MIN, SECOND * 9));
    for (first, rest, cause) in [
        (visit(2, 1), visit(2, 1), WaitCause::Delay),
        (visit(2, 2), visit(2, 2), WaitCause::CrawlDelay),
        (
            answered_in(4).with(|it| it.params.latency_factor = 4.0),
            answered_in(0),
            WaitCause::Latency,
        ),
        (download(900), download(0), WaitCause::Bandwidth),
        (throttled, visit(1, 0), WaitCause::Backoff),
        (single.clone(), single, WaitCause::Concurrency),
        (visit(1, 0).with(|it| it.handshake = SECOND * 9), visit(1, 0), WaitCause::Connect),
    ] {
        let served = outcomes(&pacer(), [first, rest.clone(), rest.clone(), rest]).await;
        let causes: Vec<_> = served.into_iter().map(|it| it.unwrap().waited_for).collect();
        assert_eq!((causes[0], causes[3]), (None, Some(cause)));
    }
}
