//! The fleet's state without a server: a map stands for the hash.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::shared::{Claim, ClaimResult, SharedPace};
use crate::fleet::PaceSnapshot;
use crate::pacing::rules::{Pace, PacingParams};
use crate::policy::client::ClientId;

struct Server {
    hash: BTreeMap<String, String>,
    wall: Timestamp,
    now: Instant,
}

impl Server {
    fn with(fields: &[(&str, &str)]) -> Self {
        let hash = fields.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        Self { hash, wall: Timestamp::from_second(1000).unwrap(), now: Instant::now() }
    }

    fn update<T>(&mut self, change: impl FnOnce(&mut SharedPace) -> T) -> T {
        let snapshot = PaceSnapshot { now: self.wall, fields: self.hash.clone(), emptied: None };
        let mut shared = SharedPace::decode(&snapshot, self.now);
        let outcome = change(&mut shared);
        self.hash.extend(shared.changes(&snapshot).into_iter().map(|it| (it.field, it.value)));
        self.hash.retain(|_, value| !value.is_empty());
        outcome
    }

    /// How long the request must wait. If not at all, it is sent.
    fn wait(&mut self, params: &PacingParams) -> Duration {
        let claim = Claim {
            params,
            arrived: self.now,
            gate: "gate",
            token: "token",
            hold_time: Duration::from_secs(3),
            own_send: None,
        };
        match self.update(|shared| shared.claim(&claim)) {
            ClaimResult::Wait((due, _), _) => due - self.now,
            ClaimResult::Stopped(stop) => panic!("{stop:?}"),
            ClaimResult::Granted => {
                self.hash.retain(|name, _| !name.starts_with("hold"));
                Duration::ZERO
            }
        }
    }

    fn pass(&mut self, time: Duration) {
        (self.wall, self.now) = (self.wall + time, self.now + time);
    }
}

fn page(agent: &'static str, delay: u64, crawl_delay: u64, burst: u32) -> PacingParams {
    PacingParams {
        agent: agent.into(),
        delay: Duration::from_secs(delay),
        crawl_delay: Duration::from_secs(crawl_delay),
        burst: NonZeroU32::new(burst).unwrap(),
        subresource: false,
        ..PacingParams::unpaced(ClientId::Name("one".into()), NonZeroU32::MIN)
    }
}

#[test]
fn the_fleet_and_a_gate_alone_give_the_same_waits() {
    for seed in 0..100 {
        let (mut rng, mut server, mut own) =
            (fastrand::Rng::with_seed(seed), Server::with(&[]), Pace::default());
        let crawlers =
            ["*", "otter"].map(|agent| page(agent, rng.u64(1..3), rng.u64(0..5), rng.u32(1..4)));
        for _ in 0..50 {
            let (params, now) = (&crawlers[rng.usize(..2)], server.now);
            let alone = own.due(params, now).map_or(Duration::ZERO, |(due, _)| due - now);
            assert_eq!(server.wait(params), alone, "seed {seed}");
            if alone.is_zero() {
                own.commit(params, now);
            }
            server.pass(Duration::from_millis(rng.u64(0..2000)));
        }
    }
}

#[test]
fn a_hold_that_has_run_out_counts_as_a_send_at_its_end() {
    let mut server =
        Server::with(&[("last", "990000000"), ("hold", "999000000"), ("holder", "dead")]);
    assert_eq!(server.wait(&page("otter", 0, 5, 1)).as_secs(), 4);
}

#[test]
fn a_backoff_from_before_the_clock_was_set_back_lasts_no_longer_than_was_asked() {
    let mut server = Server::with(&[("at", "3000000000000"), ("rest", "3000060000000")]);
    assert_eq!(server.wait(&page("*", 1, 0, 1)).as_secs(), 60);
    server.pass(Duration::from_secs(60));
    assert_eq!(server.wait(&page("*", 1, 0, 1)).as_secs(), 0);
}

#[test]
fn fields_that_make_no_sense_neither_panic_nor_stop_the_host_for_good() {
    let names = [
        "last", "last:*", "quota", "full", "rest", "pause", "hold", "holder", "next:*", "counters",
    ];
    for value in ["soon", "-1", "1/0", "99999999999999999999", "{\"windows\":7}", "a b c"] {
        let mut server = Server::with(&names.map(|name| (name, value)));
        assert_eq!(server.wait(&page("*", 1, 1, 1)), Duration::ZERO, "{value}");
    }
}
