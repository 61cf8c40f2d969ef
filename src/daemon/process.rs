//! What a gate needs of its process: a runtime, signals and descriptors.

use std::io;
use std::thread::available_parallelism;

use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use super::Command;
use crate::config::{DEFAULT_CONNECTIONS, Limits};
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

/// Raises the limit on descriptors as far as is allowed, and warns if `limits` asks for more.
pub fn raise_descriptor_limit(limits: &Limits) {
    sys::process::raise_descriptor_limit();
    descriptor_warning(limits).inspect(|warning| tracing::warn!("{warning}"));
}

/// The warning for a `limits.connections` that the operator has chosen, and that cannot be reached.
/// The default gets none: it is a ceiling which few crawls come near.
pub(super) fn descriptor_warning(limits: &Limits) -> Option<String> {
    let Limits { connections, idle_upstream, robots_fetches, .. } = *limits;
    let granted = sys::usage::descriptor_limit()?;
    // A crawler's connection takes one descriptor, and its connection to the site takes another.
    let fitting = granted / 2;
    let wanted = 2 * connections + idle_upstream + robots_fetches;
    (connections != DEFAULT_CONNECTIONS && connections as u64 > fitting).then(|| {
        format!(
            "limits.connections is {connections}, but the limit of {granted} open files has room \
             for only about {fitting} connections; lower the setting, or raise that limit to \
             {wanted} (ulimit -n, or LimitNOFILE)"
        )
    })
}
