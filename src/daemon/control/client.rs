//! A command's side of the control socket.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow};
use serde::de::DeserializeOwned;

use super::ControlRequest;
use super::directory::{ControlDir, GateKind};
use crate::admin::{ExplainParams, GateStatus};
use crate::daemon::reload::Reloaded;
use crate::gate::Preview;
use crate::target::Host;

/// Long enough to reload a million hosts on a busy machine.
const TIMEOUT: Duration = Duration::from_secs(60);
/// A gate that is suspended, as by Ctrl-Z, must not hold up a block for long.
const APPLY_TIMEOUT: Duration = Duration::from_secs(5);

pub struct ControlClient {
    kind: GateKind,
    stream: BufReader<UnixStream>,
}

impl ControlClient {
    /// Connects to every gate that runs on `state_dir`, the newest first.
    pub fn all(state_dir: &Path) -> io::Result<Vec<Self>> {
        use io::ErrorKind::{ConnectionRefused, NotFound};

        let dir = match ControlDir::open(state_dir) {
            Err(error) if error.kind() == NotFound => return Ok(Vec::new()),
            dir => dir?,
        };
        let mut clients = Vec::new();
        for (kind, name) in dir.sockets()? {
            match dir.connect(&name) {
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
            .context("the gate's answer makes no sense; restart it after an upgrade")?;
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
