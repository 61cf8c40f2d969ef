//! The fields of the hash `PREFIX:v1:{HOST}:pace`. Times are microseconds on the server's clock.
//!
//! | Field | Holds |
//! |---|---|
//! | `last`, `last:AGENT` | the last send, and that of each matched agent |
//! | `quota`, `full` | `DELAY/BURST`, and when that burst has built up again |
//! | `rest`, `pause` | the end of the back-off, and the pause that the next one doubles |
//! | `hold`, `holder` | the end of a hold, and its token |
//! | `emptied` | the latest that an unrecorded request may have left |
//! | `next:AGENT` | `GATE ARRIVED DUE` of the agent's oldest waiting request |
//!
//! A gate of 0.1.0 ignores the rest:
//!
//! | Field | Holds |
//! |---|---|
//! | `at` | when it was last written |
//! | `cause` | `REST STATUS URL` of the back-off that ends at `REST` |
//! | `began` | when that back-off began, on the clock of the gate that started it |
//! | `bandwidth` | when the bytes received are within `bandwidth` again |
//! | `counters` | budgets and refusals, as JSON |

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::state::{SharedPace, WaitingRequest};
use crate::fleet::{PaceSnapshot, PaceWrite};
use crate::pacing::clocks::Clocks;
use crate::pacing::rules::{Backoff, BackoffCause, Bucket, Pace};

type Fields = BTreeMap<String, String>;

/// `received` is when the reply came. A field that makes no sense counts as absent.
pub fn decode(snapshot: &PaceSnapshot, received: Instant) -> SharedPace {
    let (fields, now) = (&snapshot.fields, Clocks { monotonic: received, wall: snapshot.now });
    let text = |name: &str| fields.get(name).map(String::as_str);
    let written = ["at", "last"].map(|name| text(name).and_then(timestamp));
    let clocks = now.for_reading(written.into_iter().flatten().max());
    let instant = |text: &str| timestamp(text).map(|at| clocks.monotonic(at));
    let time = |name| text(name).and_then(instant);
    let prefixed = |prefix: &'static str| {
        fields.iter().filter_map(move |(name, value)| Some((name.strip_prefix(prefix)?, value)))
    };

    let mut pace = Pace::default();
    pace.last_send = time("last");
    pace.bandwidth_until = time("bandwidth");
    pace.bucket = text("quota").and_then(|quota| {
        let (delay, burst) = quota.split_once('/')?;
        Some(Bucket { delay: duration(delay)?, burst: burst.parse().ok()?, full: time("full")? })
    });
    let cause =
        text("cause").and_then(|cause| cause.strip_prefix(text("rest")?)?.strip_prefix(' '));
    pace.backoff = Backoff {
        until: time("rest"),
        pause: text("pause").and_then(duration).unwrap_or_default(),
        cause: (cause.and_then(|cause| cause.split_once(' '))).map(|(status, url)| {
            let time = text("began").and_then(timestamp).unwrap_or_default();
            BackoffCause { status: status.parse().ok(), url: url.into(), time }.into()
        }),
        resumed: None,
    };
    for (agent, sent) in prefixed("last:") {
        instant(sent).into_iter().for_each(|sent| pace.note_send(agent, sent, received));
    }
    let waiting = prefixed("next:").filter_map(|(agent, value)| {
        let mut words = value.split(' ');
        let (gate, arrived, due) = (words.next()?, words.next()?, words.next()?);
        let request =
            WaitingRequest { gate: gate.into(), arrived: instant(arrived)?, due: instant(due)? };
        Some((agent.to_owned(), request))
    });
    SharedPace {
        now,
        pace,
        counters: text("counters").and_then(|json| serde_json::from_str(json).ok()),
        is_new: fields.is_empty(),
        is_from_future: clocks.wall > now.wall,
        hold: time("hold").zip(text("holder").map(String::from)),
        unrecorded: time("emptied"),
        emptied: snapshot.emptied.map(|at| now.monotonic(at)),
        waiting: waiting.collect(),
    }
}

/// The writes that turn `snapshot` into `shared`.
pub fn changes(shared: &SharedPace, snapshot: &PaceSnapshot) -> Vec<PaceWrite> {
    let (old, new) = (&snapshot.fields, encode(shared));
    let is_removed = |name: &&String| {
        (matches!(name.as_str(), "rest" | "pause" | "cause" | "began") || name.starts_with("next:"))
            && !new.contains_key(*name)
    };
    let removed = old.keys().filter(is_removed).map(|name| (name.clone(), String::new()));
    let changed = new.clone().into_iter().filter(|(name, value)| old.get(name) != Some(value));
    let mut writes: Vec<_> = changed.chain(removed).collect();
    if !writes.is_empty() {
        writes.push(("at".into(), snapshot.now.as_microsecond().to_string()));
    }
    let write = |(field, value): (String, String)| {
        // No slot depends on these, and requests without a gap change `last` all the time.
        let is_guarded = !matches!(&*field, "at" | "last") && !field.starts_with("next:");
        let expected = is_guarded.then(|| old.get(&field).cloned().unwrap_or_default());
        PaceWrite { field, expected, value }
    };
    writes.into_iter().map(write).collect()
}

fn encode(shared: &SharedPace) -> Fields {
    let time = |at: Instant| shared.now.wall(at).as_microsecond().to_string();
    let Pace { last_send, bucket, backoff, bandwidth_until, .. } = &shared.pace;
    let cause = backoff.until.zip(backoff.cause.as_ref()).map(|(until, cause)| {
        let status = cause.status.map_or("-".into(), |status| status.to_string());
        format!("{} {status} {}", time(until), cause.url)
    });
    let fixed = [
        ("last", last_send.map(time)),
        ("quota", bucket.map(|it| format!("{}/{}", it.delay.as_micros(), it.burst))),
        ("full", bucket.map(|it| time(it.full))),
        ("rest", backoff.until.map(time)),
        ("pause", (!backoff.pause.is_zero()).then(|| backoff.pause.as_micros().to_string())),
        ("cause", cause),
        ("began", backoff.cause.as_ref().map(|it| it.time.as_microsecond().to_string())),
        ("hold", shared.hold.as_ref().map(|(until, _)| time(*until))),
        ("holder", shared.hold.as_ref().map(|(_, token)| token.clone())),
        ("emptied", shared.unrecorded.map(time)),
        ("bandwidth", bandwidth_until.map(time)),
        ("counters", shared.counters.as_ref().and_then(|it| serde_json::to_string(it).ok())),
    ];
    let sends = shared.pace.sends().map(|(agent, sent)| (format!("last:{agent}"), time(sent)));
    let waiting = shared.waiting.iter().map(|(agent, it)| {
        (format!("next:{agent}"), format!("{} {} {}", it.gate, time(it.arrived), time(it.due)))
    });
    let fixed = fixed.into_iter().filter_map(|(name, value)| Some((name.into(), value?)));
    fixed.chain(sends).chain(waiting).collect()
}

/// Zero stands for never.
fn timestamp(text: &str) -> Option<Timestamp> {
    Timestamp::from_microsecond(text.parse().ok().filter(|&micros| micros > 0)?).ok()
}

fn duration(text: &str) -> Option<Duration> {
    text.parse().ok().map(Duration::from_micros)
}
