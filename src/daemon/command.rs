//! What a running gate can be told. Everything reaches it through one channel.

use std::io;

use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc::{self, Receiver};

#[derive(Clone, Copy, Debug)]
pub enum Command {
    Reload,
    Stop,
}

/// Turns SIGHUP, SIGTERM and SIGINT into commands from now on.
pub fn commands_from_signals() -> io::Result<Receiver<Command>> {
    let (sender, receiver) = mpsc::channel(1);
    for (kind, command) in [
        (SignalKind::hangup(), Command::Reload),
        (SignalKind::terminate(), Command::Stop),
        (SignalKind::interrupt(), Command::Stop),
    ] {
        let (mut signal, sender) = (signal(kind)?, sender.clone());
        tokio::spawn(async move {
            while signal.recv().await.is_some() && sender.send(command).await.is_ok() {}
        });
    }
    Ok(receiver)
}
