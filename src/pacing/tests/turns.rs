//! Fairness between clients, in queues and in fetches.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use super::visit::*;
use crate::pacing::*;

#[tokio::test(start_paused = true)]
async fn clients_take_turns_and_each_keeps_its_own_order() {
    for gaps in [visit(1, 0), visit(0, 1)] {
        let visits = ["a", "a", "a", "a", "b", "b", "c"].map(|client| gaps.clone().from(client));
        assert_eq!(send_times(&pacer(), visits).await, [0, 3, 5, 6, 1, 4, 2]);
    }
}

#[tokio::test(start_paused = true)]
async fn clients_take_turns_though_their_agents_differ() {
    let visits = ["a", "a", "a", "b", "b"].map(|name| visit(1, 0).from(name).by(name));
    assert_eq!(send_times(&pacer(), visits).await, [0, 2, 4, 1, 3]);
}

#[tokio::test(start_paused = true)]
async fn the_expected_wait_counts_turns_and_not_the_whole_queue() {
    let hasty = visit(1, 0).from("b").with(|it| it.max_wait = SECOND * 4);
    let visits = [vec![visit(1, 0); 256], vec![hasty; 3]].concat();
    let (start, outcomes) = (Instant::now(), outcomes(&pacer(), visits).await);
    let waits = outcomes[256..].iter().map(|outcome| match outcome {
        Ok(served) => Ok((served.sent - start).as_secs()),
        Err(PacingError::TooLong(wait)) => Err(wait.wait.as_secs()),
        Err(other) => panic!("{other:?}"),
    });
    assert_eq!(waits.collect::<Vec<_>>(), [Ok(1), Ok(3), Err(5)]);
}

#[tokio::test(start_paused = true)]
async fn the_expected_wait_counts_every_one_of_many_clients() {
    let client = |number: u32| visit(1, 0).from(&number.to_string());
    let hasty = [300, 301].map(|number| client(number).with(|it| it.max_wait = SECOND * 300));
    let outcomes = outcomes(&pacer(), (0..300).map(client).chain(hasty)).await;
    assert!(outcomes[..=300].iter().all(Result::is_ok));
    assert!(matches!(&outcomes[301], Err(PacingError::TooLong(it)) if it.wait == SECOND * 301));
}

#[tokio::test(start_paused = true)]
async fn turns_in_one_lane_do_not_cost_a_client_its_place_in_another() {
    let slow = |client| visit(1, 10).by("slow").from(client);
    let visits = [vec![slow("b"); 5], vec![slow("a")], vec![visit(1, 0).from("a"); 50]].concat();
    assert!(send_times(&pacer(), visits).await[5] <= 20);
}

#[tokio::test(start_paused = true)]
async fn at_a_queue_limit_the_newest_request_of_the_largest_client_is_refused() {
    for (max_queued, origin, group) in
        [((1000, 4), "http://a.test", "a.test"), ((4, 500), "http://b.test", "b.test")]
    {
        let greedy = visit(1, 0).with(|it| it.max_queued = max_queued);
        let other = greedy.clone().from("b").at(origin, group);
        let pacer = pacer();
        send_times(&pacer, [other.clone()]).await;
        send_times(&pacer, [greedy.clone().with(|it| it.params.delay = Duration::ZERO)]).await;
        let outcomes = outcomes(&pacer, [vec![greedy; 5], vec![other; 3]].concat()).await;
        let served: Vec<_> = outcomes.iter().map(Result::is_ok).collect();
        assert_eq!(served, [true, true, false, false, false, true, true, false], "{max_queued:?}");
        let is_host = matches!(outcomes[2], Err(PacingError::HostFull(_)));
        assert_eq!((is_host, pacer.queued()), (max_queued.1 == 4, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_port_whose_dials_time_out_takes_turns_with_a_sound_one() {
    let stalled = visit(1, 0).at("https://a.test", "a.test");
    let stalled = stalled.with(|it| (it.handshake, it.dial_fails) = (SECOND * 10, true));
    let visits = [vec![stalled; 8], vec![visit(1, 0).by("otter"); 2]].concat();
    assert_eq!(send_times(&pacer(), visits).await[8..], [11, 23]);
}

#[tokio::test(start_paused = true)]
async fn any_number_of_agents_that_have_used_a_host_keep_no_other_from_it() {
    let (pacer, agent) = (pacer(), |number: u32| visit(0, 3600).by(&format!("bot{number}")));
    for number in 0..1000 {
        assert_eq!(send_times(&pacer, [agent(number)]).await, [0]);
    }
    assert_eq!(send_times(&pacer, [agent(0)]).await, [3600]);
}

/// Fetches robots.txt for ten seconds, and gives the second in which that began.
fn fetch(pacer: &Arc<Pacer>, visit: Visit) -> JoinHandle<Result<u64, PacingError>> {
    let (start, visit) = (Instant::now(), visit.subresource());
    let mut reservation = Reservation::new(pacer.clone(), start);
    tokio::spawn(async move {
        let origin = visit.origin.parse().unwrap();
        let _permit = match reservation.try_fetch(&visit.request(&origin)) {
            Some(permit) => permit,
            None => reservation.fetch(&visit.request(&origin)).await?.unwrap(),
        };
        let began = start.elapsed().as_secs();
        sleep(SECOND * 10).await;
        Ok(began)
    })
}

async fn fetch_times(pacer: &Arc<Pacer>, visits: Vec<Visit>) -> Vec<Result<u64, PacingError>> {
    let mut times = Vec::new();
    for task in visits.into_iter().map(|visit| fetch(pacer, visit)).collect::<Vec<_>>() {
        times.push(task.await.unwrap());
    }
    assert_eq!(pacer.queued(), 0);
    times
}

#[tokio::test(start_paused = true)]
async fn fetches_past_the_limit_wait_and_no_client_can_take_them_all() {
    let visits = [vec![visit(0, 0); 5], vec![visit(0, 0).from("b"); 2]].concat();
    assert_eq!(fetch_times(&pacer(), visits).await, [0, 0, 10, 20, 20, 0, 10].map(Ok));
}

#[tokio::test(start_paused = true)]
async fn the_wait_for_a_fetch_ends_at_max_wait_and_counts_as_queued() {
    let hasty = visit(0, 0).with(|it| (it.max_wait, it.max_queued.0) = (SECOND * 5, 1));
    let expected = [Ok(0), Ok(0), Err(PacingError::FetchesFull), Err(PacingError::GateFull)];
    assert_eq!(fetch_times(&pacer(), vec![hasty; 4]).await, expected);
}

#[tokio::test(start_paused = true)]
async fn fetches_in_a_group_share_its_concurrency_with_pages() {
    let member = visit(0, 0).at("http://www.a.test", "a.test");
    let (member, pacer) = (member.with(|it| it.params.concurrency = NonZeroU32::MIN), pacer());
    let _page = spawn_all(&pacer, [member.clone().with(|it| it.response = SECOND * 3)]);
    assert_eq!(fetch_times(&pacer, vec![member; 2]).await, [Ok(3), Ok(13)]);
}

#[tokio::test(start_paused = true)]
async fn the_wait_for_a_fetch_counts_towards_max_wait_and_the_fetch_itself_does_not() {
    for (max_wait, is_served) in [(13, false), (15, true)] {
        let page = visit(24, 0).at("http://www.a.test", "a.test");
        let page = page
            .with(|it| (it.max_wait, it.params.concurrency) = (SECOND * max_wait, NonZeroU32::MIN));
        let (pacer, origin) = (pacer(), page.origin.parse().unwrap());
        let _first = spawn_all(&pacer, [page.clone().with(|it| it.response = SECOND * 4)]);
        sleep(Duration::from_millis(1)).await;

        let mut reservation = Reservation::new(pacer, Instant::now());
        let permit = reservation.fetch(&page.clone().subresource().request(&origin)).await;
        sleep(SECOND * 10).await;
        drop(permit.unwrap());
        assert_eq!(reservation.wait_for_turn(&page.request(&origin)).await.is_ok(), is_served);
    }
}
