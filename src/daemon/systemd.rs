//! Notifications for systemd. Without a service manager, they have no effect.

use std::time::Duration;

use sd_notify::NotifyState;
use tokio::time::interval;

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

/// Tells the watchdog that the gate is alive, and refreshes the status. Never returns.
pub async fn feed_watchdog(status: impl Fn() -> String) {
    let limit = sd_notify::watchdog_enabled();
    let mut due = interval(limit.map_or(STATUS_INTERVAL, |it| (it / 3).min(STATUS_INTERVAL)));
    loop {
        due.tick().await;
        notify(&[NotifyState::Watchdog, NotifyState::Status(&status())]);
    }
}

fn notify(state: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(state) {
        tracing::warn!("cannot notify the service manager: {error}");
    }
}
