//! Whether the gate should be sent requests.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;

use serde::Serialize;

use super::View;

#[derive(Debug, Serialize)]
pub struct Health {
    pub state: State,
    /// Each cause of a state other than ready, in words.
    pub troubles: Vec<String>,
    pub draining: bool,
    pub audit_up: bool,
    pub store_up: bool,
    /// Absent without a fleet.
    pub fleet_up: Option<bool>,
}

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Ready,
    Degraded,
    NotReady,
}

impl Health {
    pub fn of(view: &View) -> Self {
        let fleet = view.sources.fleet.as_ref();
        let draining = view.draining.load(Relaxed);
        let audit_up = view.sources.gate.audit.is_healthy();
        let store_error = view.sources.store.write_error();
        let store_up = store_error.is_none();
        let fleet_up = fleet.map(|fleet| fleet.is_up());
        let outage = match fleet.is_some_and(|fleet| fleet.may_act_alone()) {
            true => (State::Degraded, "the fleet's server is unavailable; this gate paces alone"),
            false => (State::NotReady, "the fleet's server is unavailable"),
        };
        let troubles = [
            draining.then_some((State::NotReady, "the gate is draining")),
            (!audit_up).then_some((State::NotReady, "the audit log cannot be written")),
            (fleet_up == Some(false)).then_some(outage),
        ];
        // Origins whose files are stored are still served, so the gate is worth routing to.
        let store = store_error.map(|error| {
            (State::Degraded, format!("the store cannot be written: {}", error.summary()))
        });
        let troubles = troubles.into_iter().flatten().map(|(state, text)| (state, text.into()));
        let (states, troubles): (Vec<_>, _) = troubles.chain(store).unzip();
        let state = states.into_iter().max().unwrap_or(State::Ready);
        Self { state, troubles, draining, audit_up, store_up, fleet_up }
    }

    pub fn is_ready(&self) -> bool {
        self.state != State::NotReady
    }
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.state {
            State::Ready => "ready",
            State::Degraded => "degraded",
            State::NotReady => "not ready",
        })?;
        self.troubles.iter().try_for_each(|trouble| write!(f, "\n{trouble}"))
    }
}
