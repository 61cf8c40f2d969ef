//! What a gate needs of its process: a runtime, signals and descriptors.

use std::io;
use std::thread::available_parallelism;

use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use super::Command;
use crate::config::Limits;
use crate::sys;

/// How many tasks a busy thread polls before it looks for I/O and timers. A request takes about six
/// polls, so tokio's 61 would let only ten share an `epoll_wait` and a write to the audit log.
const EVENT_INTERVAL: u32 = 511;

/// Builds the runtime. On one core, a scheduler without work stealing costs less per request.
pub fn runtime() -> io::Result<Runtime> {
    let one_core = available_parallelism().is_ok_and(|cores| cores.get() == 1);
    let mut builder =
        if one_core { Builder::new_current_thread() } else { Builder::new_multi_thread() };
    builder.event_interval(EVENT_INTERVAL).enable_all().build()
}

/// Turns SIGHUP, SIGTERM and SIGINT into commands, for as long as the runtime lives.
pub fn forward_signals(commands: mpsc::Sender<Command>) -> io::Result<()> {
    let mut hangup = signal(SignalKind::hangup())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    tokio::spawn(async move {
        while !commands.is_closed() {
            let command = tokio::select! {
                _ = hangup.recv() => Command::Reload(None),
                _ = terminate.recv() => Command::Stop,
                _ = interrupt.recv() => Command::Stop,
            };
            let _ = commands.send(command).await;
        }
    });
    Ok(())
}

/// Raises the limit on descriptors as far as is allowed, and says so if `limits` may need more.
pub fn raise_descriptor_limit(limits: &Limits) {
    let Some(granted) = sys::process::raise_descriptor_limit() else { return };
    let wanted = 2 * limits.connections + limits.idle_upstream + limits.robots_fetches;
    if granted < wanted as u64 {
        tracing::info!(
            "{granted} file descriptors are allowed, so about {} connections fit; for all of \
             limits.connections, raise the hard limit to {wanted}",
            granted / 2
        );
    }
}
