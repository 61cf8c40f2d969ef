//! Finding the gate that a command asks, and `crawlgate reload`.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{anyhow, bail, ensure};

use super::args::GlobalArgs;
use super::output::{say, warn};
use crate::config::GateLocation;
use crate::daemon::{ControlClient, GateKind};

pub fn reload(global: &GlobalArgs) -> anyhow::Result<ExitCode> {
    let mut gates = running_gates(&global.location()?)?;
    gates.retain(|gate| gate.kind == GateKind::Serve);
    ensure!(
        !gates.is_empty(),
        "only `crawlgate run` is running, which keeps the settings that it began with"
    );
    for mut gate in gates {
        let reloaded = gate.reload()?;
        reloaded.warnings.iter().for_each(warn);
        writeln!(io::stdout(), "{reloaded}")?;
    }
    Ok(ExitCode::SUCCESS)
}

/// The newest `serve`, or else the newest `run`.
pub fn running_gate(global: &GlobalArgs) -> anyhow::Result<ControlClient> {
    let mut gates = running_gates(&global.location()?)?;
    gates.sort_by_key(|gate| gate.kind);
    let (gate, others) = (gates.remove(0), gates.len());
    if others > 0 {
        say(format_args!(
            "{} gates are running; this is the newest `{}`",
            others + 1,
            gate.kind.as_str()
        ));
    }
    Ok(gate)
}

/// At least one.
fn running_gates(location: &GateLocation) -> anyhow::Result<Vec<ControlClient>> {
    let dir = &location.state_dir;
    let private = location.private_state_dir.iter().filter(|it| *it != dir);
    let private: Vec<_> =
        private.flat_map(|dir| ControlClient::all(dir).unwrap_or_default()).collect();
    let gates = match ControlClient::all(dir) {
        Ok(gates) => gates.into_iter().chain(private).collect(),
        Err(_) if !private.is_empty() => private,
        Err(error) => {
            let dir = dir.display();
            return Err(anyhow!(
                "cannot reach a gate on {dir}: {error}; run this as its owner, or with sudo"
            ));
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
