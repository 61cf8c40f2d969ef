//! Getting an override to the state directory, to its gates and to the fleet.

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use anyhow::Context;

use crate::cli::output::{FAILED, say, warn};
use crate::config::GateLocation;
use crate::daemon::{self, ControlClient, OVERRIDE_POLL};
use crate::fleet::{self, Fleet};
use crate::gate::HostStatus;
use crate::overrides::OverrideSources;
use crate::policy::overrides::{Override, OverrideSet};
use crate::target::Host;

/// Long enough for a gate that cannot be asked to begin and finish a poll of the file and the fleet.
const PROPAGATION_DELAY: Duration =
    OVERRIDE_POLL.saturating_add(fleet::HEARTBEAT).saturating_add(Duration::from_millis(100));

pub struct Publisher {
    location: GateLocation,
    sources: OverrideSources,
}

/// How far an override has got.
pub struct Propagation {
    state_dir: String,
    /// The answer of each gate that runs on the state directory.
    gates: Vec<anyhow::Result<()>>,
    /// The answer of the fleet's server, if there is a fleet.
    fleet: Option<anyhow::Result<()>>,
}

impl Publisher {
    pub fn open(location: GateLocation) -> anyhow::Result<Self> {
        let sources =
            OverrideSources::read(&location.state_dir, location.file_state_dir.as_deref())?;
        Ok(Self { location, sources })
    }

    pub fn state_dir(&self) -> &Path {
        &self.location.state_dir
    }

    pub fn sources(&self) -> &OverrideSources {
        &self.sources
    }

    /// Takes in the fleet's overrides, if there is a fleet.
    pub fn pull(&mut self) {
        if let Some(Err(error)) = self.exchange_with_fleet() {
            warn(format_args!("the fleet may have more overrides: {error:#}"));
        }
    }

    /// Saves `new`, and tells the gates and the fleet. Fails only if the override cannot be saved.
    pub fn publish(&mut self, new: Override) -> anyhow::Result<Propagation> {
        let (_, saved) = self.sources.sync(Some(OverrideSet::from_iter([new])));
        saved.context("nothing has changed (for a service's state, use sudo)")?;
        let gates = match ControlClient::all(self.state_dir()) {
            Ok(gates) => gates.into_iter().map(|mut gate| gate.apply_overrides()).collect(),
            Err(error) => vec![Err(error.into())],
        };
        let fleet = self.exchange_with_fleet();
        thread::sleep(PROPAGATION_DELAY);
        Ok(Propagation { state_dir: self.state_dir().display().to_string(), gates, fleet })
    }

    /// The host's status in the newest gate on the state directory.
    pub fn host_status(&self, host: &Host) -> Option<HostStatus> {
        let gates = ControlClient::all(self.state_dir()).ok()?;
        let mut gate = gates.into_iter().min_by_key(ControlClient::kind)?;
        gate.status(Some(host.clone())).ok()?.hosts.pop()
    }

    fn exchange_with_fleet(&mut self) -> Option<anyhow::Result<()>> {
        let fleet = self.location.fleet.clone().map_err(anyhow::Error::from);
        let fleet = fleet.and_then(|settings| Ok(Fleet::new(&settings)?)).transpose()?;
        Some(fleet.and_then(|fleet| {
            let exchange = async {
                fleet.heartbeat().await;
                fleet.exchange_overrides(&self.sources.own()).await
            };
            let (merged, _) =
                daemon::runtime()?.block_on(exchange).context("its server is unavailable")?;
            // A failed write is ignored, so that a user who may only read can still list overrides.
            let _ = self.sources.sync(Some(merged));
            Ok(())
        }))
    }
}

impl Propagation {
    /// Prints how far the override got. The exit status is a failure if a gate may still lack it.
    pub fn report(self) -> io::Result<ExitCode> {
        let Self { state_dir, gates, fleet } = self;
        let running = match (gates.len(), gates.iter().filter(|it| it.is_ok()).count()) {
            (0, _) => "no gate is running there, and any that starts will obey it".into(),
            (1, 1) => "the gate that runs there has applied it".into(),
            (all, applied) => {
                format!("{applied} of the {all} gates that run there have applied it")
            }
        };
        let told = if matches!(fleet, Some(Ok(()))) { " The fleet has it too." } else { "" };
        writeln!(io::stdout(), "Saved in {state_dir}; {running}.{told}")?;
        let mut code = ExitCode::SUCCESS;
        for error in gates.into_iter().filter_map(Result::err) {
            say(format_args!("a gate has not confirmed it: {error:#}"));
            code = FAILED.into();
        }
        if let Some(Err(error)) = fleet {
            say(format_args!(
                "the fleet does not have it yet: {error:#}; a gate on this state directory passes it \
                 on when it can, or give this command beside each gate"
            ));
            code = FAILED.into();
        }
        Ok(code)
    }
}
