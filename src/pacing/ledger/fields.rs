//! A [`Pace`] as named text fields, which is the form that the store and the fleet's server hold.
//!
//! Times are microseconds since the Unix epoch, on the clock of whoever holds the fields. A field
//! that makes no sense counts as absent.
//!
//! | Field | Holds |
//! |---|---|
//! | `at` | when the fields were last written |
//! | `last`, `last:AGENT` | the last send, and that of each matched agent and of each `clients:NAMES` with a `delay` of its own |
//! | `quota`, `full` | `DELAY/BURST`, and when that burst has built up again |
//! | `rest`, `pause` | the end of the back-off, and the pause that the next one doubles |
//! | `cause` | `REST STATUS URL` of the answer that started the back-off |
//! | `began` | when the back-off began, on the clock of the gate that started it |
//! | `learned`, `learned_subresources` | `GAP LIMIT EVIDENCE ACCEPTED STRIKES WIDENED REFUSED CHANGED`, the parts of a [`LearnedGap`] |
//! | `bandwidth` | when the bytes received are within `bandwidth` again |
//! | `counters` | budgets and refusals, as JSON |
//!
//! The following describe one machine's view, so the fleet's server does not have them:
//!
//! | Field | Holds |
//! |---|---|
//! | `expires` | when all but `counters` and the learned gaps can be forgotten |
//! | `resumed` | when the operator last ended a back-off, in RFC 3339 |
//! | `delay:ORIGIN AGENT` | the Crawl-delay that an origin asks of an agent |
//! | `latency`, `failures` | the time to first byte, and the length of a run of failures |
//! | `version` | orders the copies that the gates on a state directory move from their journal to the store |
//! | `www:FIELD` | what the store's schema 1 has for the host's `www.` name, which had a pace of its own |

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use crate::pacing::rules::{
    Backoff, BackoffCause, Bucket, Evidence, Health, LearnedGap, MAX_GAP, MAX_LEARNED_GAP, Pace,
};
use crate::policy::retry_after::MAX_RETRY_AFTER;
use crate::store::{PaceFields, WWW_FIELDS};

pub const VERSION: &str = "version";

/// One moment on two clocks. Gaps are kept on the monotonic one, which means nothing to another
/// process. The wall clock is this machine's, or that of the fleet's server.
#[derive(Clone, Copy)]
pub struct Clocks {
    pub monotonic: Instant,
    pub wall: Timestamp,
}

/// Fields that are being read, with their times moved to this gate's monotonic clock.
pub struct Reading<'a> {
    fields: &'a PaceFields,
    now: Clocks,
    /// Equal to `now`, unless the fields were written at a later wall time. The clock has then been
    /// set back since, and no time counts as having passed.
    clocks: Clocks,
}

pub fn encode(pace: &Pace, now: Clocks) -> PaceFields {
    let (backoff, health) = (&pace.backoff, &pace.health);
    let time = |at| now.encode(at);
    let cause = backoff.until.zip(backoff.cause.as_ref()).map(|(until, cause)| {
        let status = cause.status.map_or("-".into(), |status| status.to_string());
        format!("{} {status} {}", time(until), cause.url)
    });
    let [learned, learned_subresources] =
        pace.learned.each_ref().map(|it| Some(encode_learned(it.as_ref()?, now)));
    let fixed = [
        ("at", Some(time(now.monotonic))),
        ("last", pace.last_send.map(time)),
        ("quota", pace.bucket.map(|it| format!("{}/{}", micros(it.delay), it.burst))),
        ("full", pace.bucket.map(|it| time(it.full))),
        ("rest", backoff.until.map(time)),
        ("pause", (!backoff.pause.is_zero()).then(|| micros(backoff.pause))),
        ("cause", cause),
        ("began", backoff.cause.as_ref().map(|it| it.time.as_microsecond().to_string())),
        ("learned", learned),
        ("learned_subresources", learned_subresources),
        ("bandwidth", pace.bandwidth_until.map(time)),
        ("counters", pace.counters.as_ref().and_then(|it| serde_json::to_string(it).ok())),
        ("expires", pace.expires().map(time)),
        ("resumed", backoff.resumed.map(|at| at.to_string())),
        ("latency", health.latency().map(micros)),
        ("failures", (health.failures() > 0).then(|| health.failures().to_string())),
    ];
    let fixed = fixed.into_iter().filter_map(|(name, value)| Some((name.into(), value?)));
    let sends = pace.sends().map(|(agent, sent)| (format!("last:{agent}"), time(sent)));
    let delays = (pace.crawl_delays.iter())
        .map(|(origin, agent, delay)| (format!("delay:{origin} {agent}"), micros(delay)));
    fixed.chain(sends).chain(delays).collect()
}

fn encode_learned(learned: &LearnedGap, now: Clocks) -> String {
    let evidence = match learned.evidence {
        Evidence::Refused(gap) => format!("refused:{}", micros(gap)),
        Evidence::RefusedAgain(gap) => format!("refused_again:{}", micros(gap)),
        Evidence::Inconclusive => "inconclusive:".into(),
        Evidence::Successes(count) => format!("successes:{count}"),
    };
    let words = [
        micros(learned.gap),
        micros(learned.limit),
        evidence,
        learned.accepted.map_or("-".into(), micros),
        learned.strikes.to_string(),
        now.encode(learned.widened),
        learned.refused.to_string(),
        now.encode(learned.changed),
    ];
    words.join(" ")
}

/// The `version` field, which is a time in microseconds that each change to a shared pace raises.
pub fn version(fields: &PaceFields) -> i64 {
    fields.get(VERSION).and_then(|text| text.parse().ok()).unwrap_or(0)
}

impl<'a> Reading<'a> {
    pub fn new(fields: &'a PaceFields, now: Clocks) -> Self {
        let written = ["at", "last"].into_iter().filter_map(|name| timestamp(fields.get(name)?));
        Self { fields, now, clocks: Clocks { wall: written.fold(now.wall, Ord::max), ..now } }
    }

    pub fn now(&self) -> Clocks {
        self.now
    }

    pub fn is_from_future(&self) -> bool {
        self.clocks.wall > self.now.wall
    }

    pub fn pace(&self) -> Pace {
        let mut pace = Pace::default();
        let now = self.now.monotonic;
        pace.last_send = self.time("last");
        pace.bucket = self.text("quota").and_then(|quota| {
            let (delay, burst) = quota.split_once('/')?;
            let full = self.time("full")?;
            Some(Bucket { delay: duration(delay)?, burst: burst.parse().ok()?, full })
        });
        pace.backoff = Backoff {
            until: self.time("rest").map(|until| until.min(now + MAX_RETRY_AFTER)),
            pause: self.text("pause").and_then(duration).unwrap_or_default(),
            cause: self.backoff_cause().map(Into::into),
            resumed: self.text("resumed").and_then(|text| text.parse().ok()),
        };
        pace.learned =
            ["learned", "learned_subresources"].map(|it| self.learned_gap(it).map(Box::new));
        pace.bandwidth_until = self.time("bandwidth");
        pace.counters = self.text("counters").and_then(|json| serde_json::from_str(json).ok());
        let failures = self.text("failures").and_then(|text| text.parse().ok()).unwrap_or(0);
        let latency = self.text("latency").and_then(duration);
        pace.health = Health::restored(latency, pace.last_send, failures);

        let expires = self.time("expires").inspect(|&at| pace.expire_at(at)).unwrap_or(now);
        for (agent, sent) in self.prefixed("last:") {
            if let Some(sent) = self.instant(sent) {
                pace.note_send(agent, sent, expires);
            }
        }
        for (name, delay) in self.prefixed("delay:") {
            if let Some((origin, agent)) = name.split_once(' ')
                && let (Ok(origin), Some(delay)) = (origin.parse(), duration(delay))
            {
                pace.crawl_delays.slowest(&origin, agent, delay, now);
            }
        }
        let www = self.prefixed(WWW_FIELDS).map(|(name, value)| (name.into(), value.into()));
        let www = PaceFields::from_iter(www);
        if !www.is_empty() {
            let www = Reading::new(&www, self.now).current_pace();
            pace.merge(&www);
            www.counters.inspect(|counted| pace.counters.get_or_insert_default().add(counted));
        }
        pace
    }

    /// Fields can outlive their gaps for the sake of their counters or their learned gap, and then only those count.
    pub fn current_pace(&self) -> Pace {
        let mut pace = self.pace();
        if pace.expires() <= Some(self.now.monotonic) {
            let lasting = (pace.counters.take(), std::mem::take(&mut pace.learned));
            pace = Pace::default();
            (pace.counters, pace.learned) = lasting;
        }
        pace
    }

    pub fn text(&self, name: &str) -> Option<&'a str> {
        self.fields.get(name).map(String::as_str)
    }

    pub fn time(&self, name: &str) -> Option<Instant> {
        self.instant(self.text(name)?)
    }

    pub fn instant(&self, text: &str) -> Option<Instant> {
        timestamp(text).map(|at| self.clocks.monotonic(at))
    }

    /// The rest of the name, and the value, of each field whose name begins with `prefix`.
    pub fn prefixed(&self, prefix: &str) -> impl Iterator<Item = (&'a str, &'a str)> {
        self.fields
            .iter()
            .filter_map(move |(name, value)| Some((name.strip_prefix(prefix)?, &**value)))
    }

    fn learned_gap(&self, name: &str) -> Option<LearnedGap> {
        let words = Vec::from_iter(self.text(name)?.split(' '));
        let [gap, limit, evidence, accepted, strikes, widened, refused, changed] = words[..] else {
            return None;
        };
        Some(LearnedGap {
            gap: duration(gap)?.min(MAX_LEARNED_GAP),
            limit: duration(limit)?,
            evidence: match evidence.split_once(':')? {
                ("refused", gap) => Evidence::Refused(duration(gap)?),
                ("refused_again", gap) => Evidence::RefusedAgain(duration(gap)?),
                ("successes", count) => Evidence::Successes(count.parse().ok()?),
                _ => Evidence::Inconclusive,
            },
            accepted: duration(accepted),
            strikes: strikes.parse().ok()?,
            widened: self.instant(widened)?,
            refused: refused.parse().ok()?,
            changed: self.instant(changed)?,
        })
    }

    fn backoff_cause(&self) -> Option<BackoffCause> {
        let (_rest, answer) = self.text("cause")?.split_once(' ')?;
        let (status, url) = answer.split_once(' ')?;
        let time = self.text("began").and_then(timestamp).unwrap_or_default();
        Some(BackoffCause { status: status.parse().ok(), url: url.into(), time })
    }
}

impl Clocks {
    pub fn now() -> Self {
        Self { monotonic: Instant::now(), wall: Timestamp::now() }
    }

    pub fn wall(&self, at: Instant) -> Timestamp {
        let moved = match at.checked_duration_since(self.monotonic) {
            Some(ahead) => self.wall.checked_add(ahead),
            None => self.wall.checked_sub(self.monotonic - at),
        };
        moved.unwrap_or(self.wall)
    }

    pub fn monotonic(&self, at: Timestamp) -> Instant {
        let offset = at.duration_since(self.wall).unsigned_abs().min(MAX_GAP * 10);
        let moved = match at > self.wall {
            true => self.monotonic.checked_add(offset),
            false => self.monotonic.checked_sub(offset),
        };
        moved.unwrap_or(self.monotonic)
    }

    /// The time as a field has it.
    pub fn encode(&self, at: Instant) -> String {
        self.wall(at).as_microsecond().to_string()
    }
}

/// Zero stands for never.
fn timestamp(text: &str) -> Option<Timestamp> {
    Timestamp::from_microsecond(text.parse().ok().filter(|&micros| micros > 0)?).ok()
}

fn micros(duration: Duration) -> String {
    duration.as_micros().to_string()
}

fn duration(text: &str) -> Option<Duration> {
    text.parse().ok().map(|micros| Duration::from_micros(micros).min(MAX_GAP))
}
