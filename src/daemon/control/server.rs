//! A gate's side of the control socket.

use std::io;
use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use serde::Serialize;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{mpsc, oneshot};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::sleep;

use super::ControlRequest;
use super::directory::{ControlDir, GateKind};
use crate::admin::{GateStatus, Sources, preview_all};
use crate::daemon::Command;
use crate::daemon::overrides::OverrideFollower;
use crate::daemon::reload::Reloaded;
use crate::target::Host;

/// Further callers wait to be accepted.
const MAX_CONNECTIONS: usize = 256;
/// The longest line that a gate reads.
const MAX_REQUEST_SIZE: u64 = 32 << 20;
/// How many hosts a status lists for each cause that holds hosts back.
const MAX_HOSTS: usize = 1000;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

struct Controls {
    sources: Arc<Sources>,
    overrides: Arc<OverrideFollower>,
    commands: Option<mpsc::Sender<Command>>,
}

/// Binds the socket, and gives the task that answers commands. Dropping the task removes the socket.
/// `commands` is `None` for the private gate of a `run`, whose settings are fixed.
pub fn listen(
    state_dir: &Path,
    sources: Arc<Sources>,
    overrides: Arc<OverrideFollower>,
    commands: Option<mpsc::Sender<Command>>,
) -> io::Result<impl Future<Output = ()> + use<>> {
    let kind = if commands.is_some() { GateKind::Serve } else { GateKind::Run };
    let (listener, file) = ControlDir::bind(state_dir, kind)?;
    listener.set_nonblocking(true)?;
    let listener = UnixListener::from_std(listener)?;
    let controls = Arc::new(Controls { sources, overrides, commands });
    Ok(async move {
        let _file = file;
        let mut connections = JoinSet::new();
        loop {
            tokio::select! {
                accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                    Ok((stream, _)) => drop(connections.spawn(serve(stream, controls.clone()))),
                    Err(_) => sleep(ACCEPT_RETRY_DELAY).await,
                },
                // A connection's error is ignored, since a caller that disconnects harms only itself.
                Some(_) = connections.join_next() => {}
            }
        }
    })
}

async fn serve(stream: UnixStream, controls: Arc<Controls>) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    loop {
        let mut line = Vec::new();
        (&mut stream).take(MAX_REQUEST_SIZE).read_until(b'\n', &mut line).await?;
        if !line.ends_with(b"\n") {
            return Ok(());
        }
        let answer = match serde_json::from_slice(&line) {
            Ok(ControlRequest::Reload) => encode(controls.reload().await),
            Ok(ControlRequest::Status(host)) => encode(controls.status(host).await),
            Ok(ControlRequest::Preview(urls)) => {
                encode(preview_all(&controls.sources.gate, urls, Ipv4Addr::LOCALHOST.into()).await)
            }
            Ok(ControlRequest::ApplyOverrides) => encode(controls.overrides.follow_files().await),
            Err(error) => encode(Err::<(), _>(anyhow!(
                "the gate does not understand this command ({error}); restart it after an upgrade"
            ))),
        };
        stream.write_all(&answer?).await?;
    }
}

fn encode(answer: Result<impl Serialize, impl ToString>) -> serde_json::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(&answer.map_err(|error| error.to_string()))?;
    line.push(b'\n');
    Ok(line)
}

impl Controls {
    async fn reload(&self) -> anyhow::Result<Reloaded> {
        let commands =
            self.commands.as_ref().context("a `run` keeps the settings that it began with")?;
        let (reply, outcome) = oneshot::channel();
        // A gate that is stopping drops the command, and `reply` with it.
        let _ = commands.send(Command::Reload(Some(reply))).await;
        Ok(outcome.await.context("the gate is stopping")??)
    }

    async fn status(&self, host: Option<Host>) -> anyhow::Result<GateStatus> {
        let sources = self.sources.clone();
        let status = spawn_blocking(move || GateStatus::of(&sources, MAX_HOSTS)).await?;
        let Some(host) = host else { return Ok(status) };
        let of_host = self.sources.gate.host_status(&host).await;
        Ok(status.narrowed(&host, of_host.map_err(|refusal| anyhow!(refusal.describe().why))?))
    }
}
