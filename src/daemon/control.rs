//! The control socket, through which commands ask a running gate. Each gate has one in `control/` of
//! its state directory, which only the owner may enter. A request is one line of JSON. So is its
//! answer, a `Result` whose error is a message for the user.
//!
//! The directory is held open and reached through its descriptor, since a socket's path may have only
//! 107 bytes, and a state directory's path can be longer.

use std::fs::{self, File};
use std::io::ErrorKind::{ConnectionRefused, NotFound};
use std::io::{self, BufRead, BufReader, Write};
use std::net::Ipv4Addr;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixListener;
use tokio::sync::oneshot;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::sleep;

use super::reload::Reloaded;
use super::{Command, Parts};
use crate::admin::{ExplainParams, GateStatus, preview_all};
use crate::gate::Preview;
use crate::state;
use crate::sys::process::descriptor_path;
use crate::target::Host;

const DIRECTORY: &str = "control";
/// Long enough to reload a million hosts on a busy machine.
const TIMEOUT: Duration = Duration::from_secs(60);
/// A gate that is suspended, as by Ctrl-Z, must not hold up a block for long.
const APPLY_TIMEOUT: Duration = Duration::from_secs(5);
/// Further callers wait to be accepted.
const MAX_CONNECTIONS: usize = 256;
/// The longest line that a gate reads.
const MAX_REQUEST_SIZE: u64 = 32 << 20;
/// How many hosts a status lists for each cause that holds hosts back.
const MAX_HOSTS: usize = 1000;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum ControlRequest {
    Reload,
    Status(Option<Host>),
    Preview(Vec<ExplainParams>),
    /// The overrides on disk have changed. The answer comes once they are in force.
    ApplyOverrides,
}

/// Where several gates run, a command prefers the kind that sorts first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum GateKind {
    Serve,
    Run,
}

impl GateKind {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Serve => "serve",
            Self::Run => "run",
        }
    }
}

/// A command's side of the socket.
pub struct ControlClient {
    kind: GateKind,
    stream: BufReader<UnixStream>,
}

impl ControlClient {
    /// Connects to every gate that runs on `state_dir`: each `serve`, then each `run`, newest first.
    pub fn all(state_dir: &Path) -> io::Result<Vec<Self>> {
        let dir = match File::open(state_dir.join(DIRECTORY)) {
            Err(error) if error.kind() == NotFound => return Ok(Vec::new()),
            dir => dir?,
        };
        let mut clients = Vec::new();
        for (kind, path) in sockets(&dir)? {
            match UnixStream::connect(path) {
                Err(error) if matches!(error.kind(), ConnectionRefused | NotFound) => {}
                stream => clients.push(Self { kind, stream: BufReader::new(stream?) }),
            }
        }
        Ok(clients)
    }

    pub fn kind(&self) -> GateKind {
        self.kind
    }

    pub fn reload(&mut self) -> anyhow::Result<Reloaded> {
        self.ask(&ControlRequest::Reload, TIMEOUT)
    }

    pub fn status(&mut self, host: Option<Host>) -> anyhow::Result<GateStatus> {
        self.ask(&ControlRequest::Status(host), TIMEOUT)
    }

    pub fn preview(&mut self, urls: Vec<ExplainParams>) -> anyhow::Result<Vec<Preview>> {
        self.ask(&ControlRequest::Preview(urls), TIMEOUT)
    }

    pub fn apply_overrides(&mut self) -> anyhow::Result<()> {
        self.ask(&ControlRequest::ApplyOverrides, APPLY_TIMEOUT)
    }

    fn ask<T: DeserializeOwned>(
        &mut self,
        request: &ControlRequest,
        limit: Duration,
    ) -> anyhow::Result<T> {
        let seconds = limit.as_secs();
        let line = self.exchange(request, limit).map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => {
                anyhow!("the gate has not answered in {seconds} s; see whether it is suspended")
            }
            _ => anyhow!("the gate has not answered: {error}; see whether it still runs"),
        })?;
        let answer: Result<T, String> = serde_json::from_str(&line)
            .context("cannot read the gate's answer; restart it after an upgrade")?;
        answer.map_err(anyhow::Error::msg)
    }

    fn exchange(&mut self, request: &ControlRequest, limit: Duration) -> io::Result<String> {
        let stream = self.stream.get_mut();
        stream.set_read_timeout(Some(limit))?;
        stream.set_write_timeout(Some(limit))?;
        stream.write_all((serde_json::to_string(request)? + "\n").as_bytes())?;
        let mut line = String::new();
        self.stream.read_line(&mut line)?;
        line.ends_with('\n').then_some(line).ok_or(io::ErrorKind::UnexpectedEof.into())
    }
}

/// A gate's side of the socket. Dropping the value removes the socket's file.
pub(super) struct ControlServer {
    listener: UnixListener,
    path: PathBuf,
    /// Keeps `path` valid.
    _dir: File,
}

impl ControlServer {
    /// Makes this process's socket, and removes those that dead gates have left.
    pub fn bind(state_dir: &Path, kind: GateKind) -> io::Result<Self> {
        let dir = state::private_dir(&state_dir.join(DIRECTORY))?;
        for (_, path) in sockets(&dir)? {
            if UnixStream::connect(&path).is_err_and(|error| error.kind() == ConnectionRefused) {
                let _ = fs::remove_file(path);
            }
        }
        let name =
            format!("{}-{}-{}", kind.as_str(), Timestamp::now().as_microsecond(), process::id());
        // A socket also looks dead between its bind and its listen, so it gets its name only after both.
        let unnamed = descriptor_path(&dir).join(format!(".{name}"));
        let listener = UnixListener::bind(&unnamed)?;
        let path = descriptor_path(&dir).join(name);
        fs::rename(unnamed, &path)?;
        Ok(Self { listener, path, _dir: dir })
    }

    pub async fn serve(self, parts: Arc<Parts>) {
        let mut connections = JoinSet::new();
        loop {
            tokio::select! {
                accepted = self.listener.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                    Ok((stream, _)) => drop(connections.spawn(answer(stream, parts.clone()))),
                    Err(_) => sleep(ACCEPT_RETRY_DELAY).await,
                },
                // A connection's error is ignored, since a caller that disconnects harms only itself.
                Some(_) = connections.join_next() => {}
            }
        }
    }
}

impl Drop for ControlServer {
    fn drop(&mut self) {
        // If the socket stays behind, the next gate removes it.
        let _ = fs::remove_file(&self.path);
    }
}

/// The sockets in `dir`, sorted by kind, and the newest of each kind first.
fn sockets(dir: &File) -> io::Result<Vec<(GateKind, PathBuf)>> {
    let mut sockets = Vec::new();
    for entry in fs::read_dir(descriptor_path(dir))? {
        let entry = entry?;
        let is_of =
            |kind: &GateKind| entry.file_name().to_string_lossy().starts_with(kind.as_str());
        let kind = [GateKind::Serve, GateKind::Run].into_iter().find(is_of);
        sockets.extend(kind.zip(Some(entry.path())));
    }
    sockets.sort_by(|a, b| a.0.cmp(&b.0).then(b.1.cmp(&a.1)));
    Ok(sockets)
}

async fn answer(stream: tokio::net::UnixStream, parts: Arc<Parts>) -> io::Result<()> {
    let mut stream = tokio::io::BufReader::new(stream);
    loop {
        let mut line = Vec::new();
        (&mut stream).take(MAX_REQUEST_SIZE).read_until(b'\n', &mut line).await?;
        if !line.ends_with(b"\n") {
            return Ok(());
        }
        let answer = match serde_json::from_slice(&line) {
            Ok(ControlRequest::Reload) => encode(reload(&parts).await),
            Ok(ControlRequest::Status(host)) => encode(status(&parts, host).await),
            Ok(ControlRequest::Preview(urls)) => {
                encode(preview_all(&parts.sources.gate, urls, Ipv4Addr::LOCALHOST.into()).await)
            }
            Ok(ControlRequest::ApplyOverrides) => encode(parts.overrides.follow_files().await),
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

async fn reload(parts: &Parts) -> anyhow::Result<Reloaded> {
    let commands =
        parts.commands.as_ref().context("a `run` keeps the settings that it began with")?;
    let (reply, outcome) = oneshot::channel();
    // A gate that is stopping drops the command, and `reply` with it.
    let _ = commands.send(Command::Reload(Some(reply))).await;
    outcome.await.context("the gate is stopping")?
}

async fn status(parts: &Parts, host: Option<Host>) -> anyhow::Result<GateStatus> {
    let sources = parts.sources.clone();
    let status = spawn_blocking(move || GateStatus::of(&sources, MAX_HOSTS)).await?;
    let Some(host) = host else { return Ok(status) };
    let of_host = parts.sources.gate.host_status(&host).await;
    Ok(status.narrowed(&host, of_host?))
}
