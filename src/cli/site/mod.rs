//! `crawlgate site`: overrides, which win over the settings in running gates and later ones. Each
//! command but `list` makes one override, saves it, tells the gates and the fleet, and says how far it got.

mod args;

use std::io::{self, Write, stdout};
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use anyhow::Context;
use humantime::format_duration;
use jiff::Timestamp;
use nix::unistd::{User, geteuid};

pub use self::args::Command;
use self::args::ReasonArgs;
use super::args::GlobalArgs;
use super::output::{FAILED, not_found, say, warn, write_json_line};
use super::table::write_overrides;
use crate::audit::millis;
use crate::config::GateLocation;
use crate::daemon::{self, ControlClient, OVERRIDE_POLL};
use crate::fleet::{self, Fleet};
use crate::overrides::OverrideSources;
use crate::policy::overrides::{Override, OverrideAction, OverrideSet};
use crate::policy::public_suffix::registrable_domain;
use crate::target::Host;
use crate::text::printable;

/// Long enough for a gate that cannot be asked to begin and finish a poll of the file and the fleet.
const PROPAGATION_DELAY: Duration =
    OVERRIDE_POLL.saturating_add(fleet::HEARTBEAT).saturating_add(Duration::from_millis(100));

/// The overrides of one state directory, and the way to its gates and its fleet.
struct Publisher {
    location: GateLocation,
    sources: OverrideSources,
}

pub fn run(command: Command, global: &GlobalArgs) -> anyhow::Result<ExitCode> {
    let location = global.location()?;
    location.syntax_error.iter().for_each(warn);
    let sources = OverrideSources::read(&location.state_dir, location.file_state_dir.as_deref())?;
    let mut publisher = Publisher { location, sources };
    match command {
        Command::Block { site, path, expiry } => {
            let action = OverrideAction::Block { path };
            publisher.restrict(new_override(site.domain, action, site.why, expiry.duration)?)
        }
        Command::Slow { site, delay, expiry } => {
            let action = OverrideAction::Slow { delay_ms: millis(delay) };
            let code =
                publisher.restrict(new_override(site.domain, action, site.why, expiry.duration)?);
            if code.is_ok() && publisher.observes(global) {
                let text =
                    "This does not slow requests in observe mode; `site block` stops those too.";
                writeln!(stdout(), "\n{text}")?;
            }
            code
        }
        Command::Lift { site } => publisher.lift(site.domain, site.why),
        Command::Resume { host, why } => publisher.resume(host, why),
        Command::List { json } => {
            publisher.pull();
            match publisher.sources.in_force().restrictions() {
                all if json => all.iter().try_for_each(|it| write_json_line(&mut stdout(), it))?,
                all if all.is_empty() => {
                    say(format_args!(
                        "{} has no overrides",
                        publisher.location.state_dir.display()
                    ));
                }
                all => write_overrides(&mut stdout(), all)?,
            }
            Ok(ExitCode::SUCCESS)
        }
    }
}

impl Publisher {
    fn restrict(&mut self, new: Override) -> anyhow::Result<ExitCode> {
        let hosts = match &new.domain {
            Host::Name(name) => format!("{name} and its subdomains"),
            address => address.to_string(),
        };
        let what = match (new.action.delay().map(format_duration), new.action.path().map(printable))
        {
            (Some(gap), _) => {
                format!("Slowed {hosts} to at most one request in {gap} for each host")
            }
            (None, Some(path)) => format!("Blocked the paths that match {path} on {hosts}"),
            (None, None) => format!("Blocked {hosts}"),
        };
        let until = new.until.map_or("it is lifted".into(), |until| format!("{until:.0}"));
        let mut done = format!("{what}, on every scheme and port, until {until}.\n");
        if let Host::Name(name) = &new.domain
            && let Some(parent) = registrable_domain(name).filter(|parent| *parent != &**name)
        {
            done += &format!("This does not cover the rest of {parent}.\n");
        }
        let code = self.publish(new.clone(), done.as_bytes())?;
        self.print_related(&new.domain, "Overrides in force there now (the strictest applies):")?;
        Ok(code)
    }

    /// Whether the settings, or those of a running gate, have any request observed.
    fn observes(&self, global: &GlobalArgs) -> bool {
        let mut gates = ControlClient::all(&self.location.state_dir).into_iter().flatten();
        gates.any(|mut gate| gate.status(None).is_ok_and(|status| status.observes))
            || global.settings().is_ok_and(|settings| settings.observes())
    }

    fn lift(&mut self, domain: Host, why: ReasonArgs) -> anyhow::Result<ExitCode> {
        self.pull();
        // Overrides that another state directory holds are in force too, but cannot be lifted here.
        let own = self.sources.own();
        let mut ended = own.restrictions();
        ended.retain(|it| it.domain.is_within(&domain));
        let code = if ended.is_empty() {
            let dir = self.location.state_dir.display();
            not_found(&format!("{dir} has no override of {domain} to lift"))
        } else {
            let action =
                OverrideAction::Lift { ends: ended.iter().map(|it| it.id.clone()).collect() };
            let mut done = b"Lifted:\n".to_vec();
            write_overrides(&mut done, ended)?;
            self.publish(new_override(domain.clone(), action, why, None)?, &done)?
        };
        self.print_related(&domain, "Still in force there:")?;
        Ok(code)
    }

    fn resume(&mut self, host: Host, why: ReasonArgs) -> anyhow::Result<ExitCode> {
        let mut done = format!(
            "Resumed {host}, which ends any back-off, learned gap or site_refusing pause. Its \
             Crawl-delay and budget still apply.\n"
        );
        let gate = ControlClient::all(&self.location.state_dir).into_iter().flatten().next();
        if let Some(before) =
            gate.and_then(|mut it| it.status(Some(host.clone())).ok()?.hosts.pop())
        {
            let detail = before.detail.filter(|_| before.left_ms.or(before.learned_ms).is_some());
            let detail =
                printable(detail.as_deref().unwrap_or("it had no back-off, learned gap or pause"));
            done += &format!("Before: {detail}.\n");
        }
        let resume = new_override(host.clone(), OverrideAction::Resume, why, None)?;
        let code = self.publish(resume, done.as_bytes())?;
        self.print_related(&host, "Still in force there:")?;
        Ok(code)
    }

    /// Saves `new`, tells the gates and the fleet, and prints `done` and how far the override got.
    /// The exit status is a failure if a gate may still lack the override.
    fn publish(&mut self, new: Override, done: &[u8]) -> anyhow::Result<ExitCode> {
        let (_, saved) = self.sources.sync(Some(OverrideSet::from_iter([new])));
        saved.context("nothing has changed (for a service's state, use sudo)")?;
        let gates = match ControlClient::all(&self.location.state_dir) {
            Ok(gates) => gates.into_iter().map(|mut gate| gate.apply_overrides()).collect(),
            Err(error) => vec![Err(error.into())],
        };
        let fleet = self.exchange_with_fleet();
        thread::sleep(PROPAGATION_DELAY);

        stdout().write_all(done)?;
        let state_dir = self.location.state_dir.display();
        let running = match (gates.len(), gates.iter().filter(|it| it.is_ok()).count()) {
            (0, _) => "no gate is running there, and any that starts will obey it".into(),
            (1, 1) => "the gate that runs there has applied it".into(),
            (all, applied) => {
                format!("{applied} of the {all} gates that run there have applied it")
            }
        };
        let told = if matches!(fleet, Some(Ok(()))) { " The fleet has it too." } else { "" };
        writeln!(stdout(), "Saved in {state_dir}; {running}.{told}")?;
        let mut code = ExitCode::SUCCESS;
        for error in gates.into_iter().filter_map(Result::err) {
            say(format_args!("a gate has not confirmed it: {error:#}"));
            code = FAILED.into();
        }
        if let Some(Err(error)) = fleet {
            say(format_args!(
                "the fleet does not have it yet: {error:#}; a gate on this state directory passes it \
                 on when it can, or run this command on each gate's machine"
            ));
            code = FAILED.into();
        }
        Ok(code)
    }

    /// Takes in the fleet's overrides, if there is a fleet.
    fn pull(&mut self) {
        if let Some(Err(error)) = self.exchange_with_fleet() {
            warn(format_args!("the fleet may have more overrides: {error:#}"));
        }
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

    /// Lists the blocks and slow-downs that cover the domain or a part of it.
    fn print_related(&self, domain: &Host, heading: &str) -> io::Result<()> {
        let in_force = self.sources.in_force();
        let mut related = in_force.restrictions();
        related.retain(|it| it.domain.is_within(domain) || domain.is_within(&it.domain));
        if !related.is_empty() {
            writeln!(stdout(), "\n{heading}")?;
            write_overrides(&mut stdout(), related)?;
        }
        Ok(())
    }
}

fn new_override(
    domain: Host,
    action: OverrideAction,
    why: ReasonArgs,
    duration: Option<Duration>,
) -> anyhow::Result<Override> {
    let mut id = [0; 8];
    aws_lc_rs::rand::fill(&mut id).ok().context("the system gives no random numbers")?;
    let issued = Timestamp::now();
    let until = duration.or(action.lifetime()).map(|it| issued.checked_add(it)).transpose()?;
    let reason = why.reason.into();
    Ok(Override { id: hex::encode(id), action, domain, reason, user: user(), issued, until })
}

/// The name of the user who gave the command, even through sudo.
fn user() -> String {
    let uid = geteuid();
    let account = User::from_uid(uid).ok().flatten().map_or(uid.to_string(), |user| user.name);
    match std::env::var("SUDO_USER") {
        Ok(person) if !person.is_empty() && person != account => format!("{person} (as {account})"),
        _ => account,
    }
}
