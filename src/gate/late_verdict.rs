//! The verdict on an observed request that has left before its site's files were there.
//!
//! An observed request waits for a file only during its origin's [`Grace`], which starts with the
//! first request that lacks the file. An ordinary site answers within that time. Otherwise the
//! request leaves as `unjudged`, and a task waits for the file in its place, as an enforced request
//! would have. The task writes one `verdict` record, which says `unjudged` again if it has given up.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use http::request::Parts;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use super::arrival::Arrival;
use super::decision::Gate;
use super::lookup::{Allowed, Findings, SiteLookup};
use super::scan_room::{Owner, Pool, Room};
use crate::audit::Decision;
use crate::pacing::Reservation;
use crate::policy::verdict::{Outcome, Reason, Refusal};
use crate::sharded::Sharded;
use crate::target::{Origin, Target};

const GRACE: Duration = Duration::from_millis(500);
/// How long a task waits for its verdict, which includes the wait behind the origin's other tasks.
const MAX_WAIT: Duration = Duration::from_mins(30);
/// How long a gate that is stopping waits for the verdicts that are still open.
const MAX_WAIT_AT_STOP: Duration = Duration::from_secs(5);
/// The memory that a task takes beside its request's head. This includes the read buffer, all of
/// which stays in memory as long as the head does.
const TASK_KIB: usize = 12;

/// The memory of the tasks, in KiB.
static WAITING: Pool<{ 128 * 1024 }> = Pool::new();

#[derive(Default)]
pub struct LateVerdicts {
    awaited: Arc<AwaitedOrigins>,
    tasks: TaskTracker,
    stopped: CancellationToken,
}

/// An origin is listed for as long as anyone holds a [`Grace`] for it.
type AwaitedOrigins = Sharded<HashMap<Origin, (Arc<Awaited>, usize)>>;

struct Awaited {
    since: Instant,
    /// One task at a time looks for the files, so that the pacer sees one waiting request and not
    /// thousands.
    lookup: Mutex<()>,
}

/// One request's share in the wait for an origin's files.
pub struct Grace {
    all: Arc<AwaitedOrigins>,
    origin: Origin,
    awaited: Arc<Awaited>,
}

/// What is needed to judge a request that has left.
pub(super) struct UnjudgedRequest {
    pub gate: Arc<Gate>,
    pub arrival: Arrival,
    pub head: Parts,
    pub target: Target,
    pub grace: Grace,
}

impl LateVerdicts {
    /// Joins the origin's grace, or starts it.
    pub(super) fn grace(&self, origin: &Origin) -> Grace {
        let start = || (Arc::new(Awaited { since: Instant::now(), lookup: Mutex::default() }), 0);
        let mut origins = self.awaited.lock(origin);
        let (awaited, holders) = origins.entry(origin.clone()).or_insert_with(start);
        *holders += 1;
        Grace { all: self.awaited.clone(), origin: origin.clone(), awaited: awaited.clone() }
    }

    /// Puts the request's verdict on record once there is one. Its decision must be on record.
    pub(super) fn judge(&self, request: UnjudgedRequest) {
        let Some(room) = request.take_room() else {
            let why = "too many requests were waiting for a verdict";
            return request.record(&Findings::default(), &Outcome::unjudged(why));
        };
        let stopped = self.stopped.clone();
        let span = request.arrival.span.clone();
        let judging = async move {
            let mut findings = Findings::default();
            let outcome = tokio::select! {
                biased;
                judged = timeout(MAX_WAIT, request.judge(&mut findings)) => match judged {
                    Ok(judged) => judged.unwrap_or_else(|refusal| Outcome::unjudged(refusal.why)),
                    Err(_) => Outcome::unjudged("the site's files never came"),
                },
                () = stopped.cancelled() => {
                    Outcome::unjudged("the gate stopped before the site's files came")
                }
            };
            request.record(&findings, &outcome);
            drop(room);
        };
        self.tasks.spawn(judging.instrument(span));
    }

    /// Gives the open verdicts a last moment, of at most `limit`, and records the rest as unjudged.
    pub async fn finish(&self, limit: Duration) {
        self.tasks.close();
        let _ = timeout(limit.min(MAX_WAIT_AT_STOP), self.tasks.wait()).await;
        self.stopped.cancel();
        self.tasks.wait().await;
    }
}

impl Grace {
    pub(super) fn ends(&self) -> Instant {
        self.awaited.since + GRACE
    }
}

impl Drop for Grace {
    fn drop(&mut self) {
        let mut origins = self.all.lock(&self.origin);
        if let Some((origin, (awaited, holders @ 2..))) = origins.remove_entry(&self.origin) {
            origins.insert(origin, (awaited, holders - 1));
        }
    }
}

impl UnjudgedRequest {
    fn take_room(&self) -> Option<Room> {
        let policy = self.arrival.policy(&self.head, &self.target).ok()?;
        let owner = Owner::new(&self.target.origin.host, &policy.client.id(policy.caller));
        let headers: usize = self.head.headers.values().map(|value| 64 + value.len()).sum();
        let kib = TASK_KIB + (self.target.path.as_str().len() + headers) / 1024;
        WAITING.try_take(owner, kib.try_into().ok()?)
    }

    async fn judge(&self, findings: &mut Findings) -> Result<Outcome, Refusal> {
        let _lookup = self.grace.awaited.lookup.lock().await;
        let allowed = Box::pin(async {
            let request = self.arrival.policy(&self.head, &self.target)?;
            let mut reservation = Reservation::new(self.gate.pacer.clone(), Instant::now());
            SiteLookup::new(request, &self.gate.cache, findings, &mut reservation).check().await
        });
        Ok(match allowed.await? {
            Allowed::Forward(outcome, _) => outcome,
            // The request is for robots.txt itself. It has gone to the site, so the reason
            // `robots_txt`, which stands for an answer from the cache, would be false.
            Allowed::Local(_) => match findings.evidence.robots_sha256 {
                Some(_) => Outcome::allowed(Reason::RobotsAllowed, None),
                None => Outcome::allowed(Reason::RobotsMissing, None),
            },
        })
    }

    fn record(&self, findings: &Findings, outcome: &Outcome) {
        let verdict =
            self.arrival.decision(Some(&self.head), Some(&self.target), findings, outcome);
        let waited = self.arrival.time.elapsed();
        self.gate.audit.verdict(&Decision { waited, signed_by: None, ..verdict });
    }
}
