//! Notifications for systemd. Without a service manager, they have no effect.

use std::time::Duration;

use sd_notify::NotifyState;

use super::listener::Listener;
use crate::config::Settings;

const STATUS_INTERVAL: Duration = Duration::from_secs(10);

pub fn ready(status: &str) {
    notify(&[NotifyState::Ready, NotifyState::Status(status)]);
}

pub fn reloading() {
    let now = NotifyState::monotonic_usec_now().ok();
    notify(&[NotifyState::Reloading].into_iter().chain(now).collect::<Vec<_>>());
}

pub fn stopping() {
    notify(&[NotifyState::Stopping, NotifyState::Status("Draining")]);
}

/// How often [`alive`] is due.
pub fn watchdog_interval() -> Duration {
    sd_notify::watchdog_enabled().map_or(STATUS_INTERVAL, |limit| (limit / 3).min(STATUS_INTERVAL))
}

pub fn alive(status: &str) {
    notify(&[NotifyState::Watchdog, NotifyState::Status(status)]);
}

/// Warns that inherited sockets take the place of `listen`, for an operator who has just edited it.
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

fn notify(state: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(state) {
        tracing::warn!("cannot notify the service manager: {error}");
    }
}
