//! What a running gate can be told. Everything reaches it through one channel.

use std::io;

use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, oneshot};

use super::reload::ReloadOutcome;

pub enum Command {
    /// With where to report the outcome, besides the service log.
    Reload(Option<oneshot::Sender<ReloadOutcome>>),
    Stop,
}

/// Turns SIGHUP, SIGTERM and SIGINT into commands from now on.
pub fn forward_signals(commands: &mpsc::Sender<Command>) -> io::Result<()> {
    let signals: [(_, fn() -> Command); 3] = [
        (SignalKind::hangup(), || Command::Reload(None)),
        (SignalKind::terminate(), || Command::Stop),
        (SignalKind::interrupt(), || Command::Stop),
    ];
    for (kind, command) in signals {
        let (mut signal, commands) = (signal(kind)?, commands.clone());
        tokio::spawn(async move {
            while signal.recv().await.is_some() && commands.send(command()).await.is_ok() {}
        });
    }
    Ok(())
}
