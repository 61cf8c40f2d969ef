//! More hosts than are kept whole.

use std::num::NonZeroU64;
use std::sync::Arc;

use tokio::time::{Instant, sleep};

use super::visit::*;
use crate::pacing::group::HostGroup;
use crate::pacing::groups::MAX_WHOLE;
use crate::pacing::*;
use crate::policy::pacing::WaitCause;
use crate::store::Store;

/// Sweeps among so many later hosts, all in a back-off, that `a.test` is the first to make room.
/// Says whether it is still whole.
fn stays_whole_in_a_crowd(pacer: &Pacer) -> bool {
    let now = Instant::now();
    for number in 0..2 * MAX_WHOLE {
        let group = pacer.groups.named(&format!("h{number}.test").parse().unwrap());
        let pace = &mut group.state.lock().schedule.pace;
        (pace.last_send, pace.backoff.until) = (Some(now), Some(now + SECOND * 900));
        pace.keep_until(now + SECOND * 900);
    }
    pacer.sweep();
    let mut names = Vec::new();
    pacer.groups.for_each(|group| names.push(group.name.to_string()));
    assert!(names.len() <= MAX_WHOLE, "{}", names.len());
    names.contains(&"a.test".into())
}

/// When `then` are sent, counted from 10 s after `first`, with a summary made in between.
async fn across_a_summary(first: Vec<Visit>, then: Vec<Visit>) -> Vec<u64> {
    let pacer = pacer();
    send_times(&pacer, first).await;
    sleep(SECOND * 10).await;
    assert!(!stays_whole_in_a_crowd(&pacer));
    let times = send_times(&pacer, then).await;
    sleep(YEAR).await;
    pacer.sweep();
    assert!(pacer.groups.is_empty());
    times
}

fn with_budget(max_requests: u64) -> Visit {
    let max_requests = NonZeroU64::new(max_requests);
    let budget = Budget { max_requests, max_bytes: None, period: YEAR };
    visit(0, 0).with(|it| it.params.budget = Some(budget))
}

fn group(pacer: &Pacer) -> Arc<HostGroup> {
    pacer.groups.named(&"a.test".parse().unwrap())
}

#[tokio::test(start_paused = true)]
async fn a_summary_keeps_the_delay_in_whichever_group_the_host_is_next() {
    assert_eq!(across_a_summary(vec![visit(60, 0)], vec![visit(60, 0)]).await, [50]);
    let regrouped = visit(60, 0).with(|it| it.group = "test");
    assert_eq!(across_a_summary(vec![visit(60, 0)], vec![regrouped]).await, [50]);
}

#[tokio::test(start_paused = true)]
async fn a_summary_keeps_a_crawl_delay_for_its_agent_on_every_origin_of_the_host() {
    let then = vec![visit(0, 0).at("https://a.test", "a.test"), visit(0, 60).by("other")];
    assert_eq!(across_a_summary(vec![visit(0, 60)], then).await, [50, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_summary_keeps_a_backoff_and_its_doubling() {
    let throttled = |wait| visit(0, 0).with(|it| it.feedback = Feedback::SlowDown(429, wait));
    let first = vec![throttled(Some(SECOND * 60))];
    assert_eq!(across_a_summary(first, vec![visit(0, 0)]).await, [50]);
    let then = vec![throttled(None), visit(0, 0).with(|it| it.handshake = SECOND)];
    assert_eq!(across_a_summary(vec![throttled(None)], then).await, [0, 3]);
}

#[tokio::test(start_paused = true)]
async fn an_earlier_resume_does_not_end_a_summarized_backoff() {
    let (pacer, visit, time) = (pacer(), visit(0, 0), jiff::Timestamp::now());
    let origin = visit.origin.parse().unwrap();
    let request = PacingRequest { resumed: Some(time - SECOND), ..visit.request(&origin) };
    let cause = BackoffCause { status: Some(429), url: String::new(), time };
    pacer.back_off(request.clone(), SECOND * 60, cause).await;
    assert!(!stays_whole_in_a_crowd(&pacer));
    assert_eq!(pacer.preview(&request).await, Ok(Some((SECOND * 60, WaitCause::Backoff))));
}

#[tokio::test(start_paused = true)]
async fn a_summary_keeps_the_gaps_of_bandwidth_and_latency() {
    let large = visit(0, 0).with(|it| (it.bytes, it.params.bandwidth) = (60, NonZeroU64::new(1)));
    assert_eq!(across_a_summary(vec![large.clone()], vec![large]).await, [50]);
    let slow = visit(0, 0).with(|it| (it.response, it.params.latency_factor) = (SECOND * 5, 4.0));
    assert_eq!(across_a_summary(vec![slow.clone()], vec![slow]).await, [5]);
}

#[tokio::test(start_paused = true)]
async fn a_host_stays_whole_while_it_is_in_use_or_its_counts_are_not_saved() {
    let (in_use, unsaved) = (pacer(), pacer());
    send_times(&in_use, [visit(0, 0)]).await;
    let _held = group(&in_use);
    assert!(stays_whole_in_a_crowd(&in_use));
    send_times(&unsaved, [with_budget(9)]).await;
    assert!(stays_whole_in_a_crowd(&unsaved));
}

#[tokio::test]
async fn a_budget_counts_on_after_a_summary() {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(dir.path()).unwrap();
    let pacer = Pacer::new(2, Some(store.clone()), None);
    with_budget(2).start(&pacer).await.unwrap();
    // Writes end in order, so the count has been saved once this returns.
    store.save_paces(Vec::new()).await.unwrap();
    assert!(!stays_whole_in_a_crowd(&pacer));
    with_budget(2).start(&pacer).await.unwrap();
    let refused = with_budget(2).start(&pacer).await;
    assert!(matches!(refused, Err(PacingError::Stopped(Stop::RequestsSpent { .. }))));
}

/// The memory of a broad crawl is a multiple of these.
#[test]
fn groups_and_summaries_stay_small() {
    assert!(size_of::<HostGroup>() <= 624, "{}", size_of::<HostGroup>());
    assert!(size_of::<summary::Summary>() <= 24);
}
