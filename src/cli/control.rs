//! Finding the gate that a command asks, and `crawlgate reload`.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{bail, ensure};

use super::args::GlobalArgs;
use super::output::{say, warn};
use crate::daemon::{ControlClient, GateKind};

pub fn reload(global: &GlobalArgs) -> anyhow::Result<ExitCode> {
    let mut gates = running_gates(global)?;
    gates.retain(|gate| gate.kind() == GateKind::Serve);
    ensure!(
        !gates.is_empty(),
        "only `crawlgate run` is running, which keeps the settings that it began with; start it \
         again to apply new ones"
    );
    for mut gate in gates {
        let reloaded = gate.reload()?;
        reloaded.warnings.iter().for_each(warn);
        writeln!(io::stdout(), "{reloaded}")?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Connects to the newest `serve`, or else the newest `run`.
pub fn running_gate(global: &GlobalArgs) -> anyhow::Result<ControlClient> {
    let mut gates = running_gates(global)?;
    gates.sort_by_key(ControlClient::kind);
    if let count @ 2.. = gates.len() {
        let kind = gates[0].kind().as_str();
        say(format_args!("{count} gates are running; this is the newest `{kind}`"));
    }
    Ok(gates.remove(0))
}

/// Connects to every gate that this user can ask, and fails if there is none.
fn running_gates(global: &GlobalArgs) -> anyhow::Result<Vec<ControlClient>> {
    let location = global.location()?;
    let dir = &location.state_dir;
    let private = location.private_state_dir.iter().filter(|it| *it != dir);
    let private: Vec<_> =
        private.flat_map(|dir| ControlClient::all(dir).unwrap_or_default()).collect();
    let gates = match ControlClient::all(dir) {
        Ok(gates) => gates.into_iter().chain(private).collect(),
        Err(_) if !private.is_empty() => private,
        Err(error) => {
            let dir = dir.display();
            bail!("cannot reach a gate on {dir}: {error}; run this as its owner, or with sudo");
        }
    };
    if gates.is_empty() {
        location.syntax_error.clone().map_or(Ok(()), Err)?;
        bail!(
            "no gate is running on {}; start `crawlgate serve`, or give this command the gate's \
             --config or --state-dir",
            dir.display()
        );
    }
    Ok(gates)
}
