//! What the service manager is told. Without one, none of this has any effect.

use std::time::Duration;

use sd_notify::NotifyState;

use super::{Daemon, Listener};
use crate::config::Settings;

const STATUS_EVERY: Duration = Duration::from_secs(10);

pub fn ready(daemon: &Daemon) {
    notify(&[NotifyState::Ready, NotifyState::Status(&status(daemon))]);
}

pub fn reloading() {
    let now = NotifyState::monotonic_usec_now().ok();
    notify(&[NotifyState::Reloading].into_iter().chain(now).collect::<Vec<_>>());
}

pub fn stopping() {
    notify(&[NotifyState::Stopping, NotifyState::Status("Draining")]);
}

/// How often [`alive`] is due.
pub fn pulse() -> Duration {
    sd_notify::watchdog_enabled().map_or(STATUS_EVERY, |limit| (limit / 3).min(STATUS_EVERY))
}

pub fn alive(daemon: &Daemon) {
    notify(&[NotifyState::Watchdog, NotifyState::Status(&status(daemon))]);
}

/// Inherited sockets take the place of `listen`, which surprises whoever has just edited that.
pub fn warn_of_unused_addresses(settings: &Settings, listeners: &[Listener]) {
    for &address in settings.listen.iter().filter(|address| address.port() != 0) {
        if !listeners.iter().any(|listener| listener.address == address && !listener.isolated) {
            tracing::warn!(
                "not listening on {address}, since systemd supplies the sockets; \
                 make `listen` agree with ListenStream= in crawlgate.socket"
            );
        }
    }
}

fn status(daemon: &Daemon) -> String {
    let trouble = if !daemon.gate.audit.is_healthy() {
        "The audit log cannot be written"
    } else if daemon.fleet.as_ref().is_some_and(|fleet| !fleet.is_up()) {
        "The fleet's server is unavailable"
    } else {
        "Serving"
    };
    format!(
        "{trouble}: {} connections, {} requests waiting, {} cache entries",
        daemon.proxy.connections(),
        daemon.gate.pacer.queued(),
        daemon.gate.cache.entry_count()
    )
}

fn notify(state: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(state) {
        tracing::warn!("cannot notify the service manager: {error}");
    }
}
