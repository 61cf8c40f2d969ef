//! `crawlgate site`: overrides, which win over the settings in running gates and later ones. Each
//! command but `list` makes one override, has the [`Publisher`] spread it, and says how far it got.

mod args;
mod publish;

use std::io::{self, Write, stdout};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use humantime::format_duration;
use jiff::Timestamp;
use nix::unistd::{User, geteuid};

pub use self::args::Command;
use self::args::ReasonArgs;
use self::publish::Publisher;
use super::args::GlobalArgs;
use super::output::{NEGATIVE, say, warn, write_json_line};
use super::table::write_overrides;
use crate::audit::millis;
use crate::policy::overrides::{Override, OverrideAction};
use crate::target::Host;
use crate::text::printable;

pub fn run(command: Command, global: &GlobalArgs) -> anyhow::Result<ExitCode> {
    let location = global.location()?;
    location.syntax_error.iter().for_each(warn);
    let mut publisher = Publisher::open(location)?;
    match command {
        Command::Block { site, path, expiry } => {
            let action = OverrideAction::Block { path };
            restrict(publisher, new_override(site.domain, action, site.why, expiry.duration)?)
        }
        Command::Slow { site, delay, expiry } => {
            let action = OverrideAction::Slow { delay_ms: millis(delay) };
            restrict(publisher, new_override(site.domain, action, site.why, expiry.duration)?)
        }
        Command::Lift { site } => lift(publisher, site.domain, site.why),
        Command::Resume { host, why } => resume(publisher, host, why),
        Command::List { json } => {
            publisher.pull();
            match publisher.sources().in_force().restrictions() {
                all if json => all.iter().try_for_each(|it| write_json_line(&mut stdout(), it))?,
                all if all.is_empty() => {
                    say(format_args!("{} has no overrides", publisher.state_dir().display()));
                }
                all => write_overrides(&mut stdout(), all)?,
            }
            Ok(ExitCode::SUCCESS)
        }
    }
}

fn restrict(mut publisher: Publisher, new: Override) -> anyhow::Result<ExitCode> {
    let propagation = publisher.publish(new.clone())?;
    let hosts = match &new.domain {
        Host::Name(name) => format!("{name} and its subdomains"),
        address => address.to_string(),
    };
    let what = match (new.action.delay().map(format_duration), new.action.path().map(printable)) {
        (Some(gap), _) => format!("Slowed {hosts} to at most one request in {gap} for each host"),
        (None, Some(path)) => format!("Blocked the paths that match {path} on {hosts}"),
        (None, None) => format!("Blocked {hosts}"),
    };
    let until = new.until.map_or("it is lifted".into(), |until| format!("{until:.0}"));
    writeln!(stdout(), "{what}, on every scheme and port, until {until}.")?;
    if let Host::Name(name) = &new.domain
        && let Some(parent) = psl::domain_str(name).filter(|parent| *parent != &**name)
    {
        writeln!(stdout(), "This does not cover the rest of {parent}.")?;
    }
    let code = propagation.report()?;
    print_related(&publisher, &new.domain, "In force there now, of which the strictest applies:")?;
    Ok(code)
}

fn lift(mut publisher: Publisher, domain: Host, why: ReasonArgs) -> anyhow::Result<ExitCode> {
    publisher.pull();
    // Overrides that another state directory holds are in force too, but cannot be lifted here.
    let own = publisher.sources().own();
    let mut ended = own.restrictions();
    ended.retain(|it| it.domain.is_within(&domain));
    let code = if ended.is_empty() {
        let dir = publisher.state_dir().display();
        say(format_args!("{dir} has no override of {domain} to lift"));
        NEGATIVE.into()
    } else {
        let action = OverrideAction::Lift { ends: ended.iter().map(|it| it.id.clone()).collect() };
        let propagation = publisher.publish(new_override(domain.clone(), action, why, None)?)?;
        writeln!(stdout(), "Lifted:")?;
        write_overrides(&mut stdout(), ended)?;
        propagation.report()?
    };
    print_related(&publisher, &domain, "Still in force there:")?;
    Ok(code)
}

fn resume(mut publisher: Publisher, host: Host, why: ReasonArgs) -> anyhow::Result<ExitCode> {
    let before = publisher.host_status(&host);
    let resume = new_override(host.clone(), OverrideAction::Resume, why, None)?;
    let propagation = publisher.publish(resume)?;
    writeln!(
        stdout(),
        "Resumed {host}, which ends any back-off or site_refusing pause. Its Crawl-delay and budget stay."
    )?;
    if let Some(before) = before {
        let detail = before.detail.filter(|_| before.left_ms.is_some());
        let detail = printable(detail.as_deref().unwrap_or("it was in neither"));
        writeln!(stdout(), "Before: {detail}.")?;
    }
    let code = propagation.report()?;
    print_related(&publisher, &host, "Still in force there:")?;
    Ok(code)
}

/// Lists the blocks and slow-downs that cover the domain or a part of it.
fn print_related(publisher: &Publisher, domain: &Host, heading: &str) -> io::Result<()> {
    let in_force = publisher.sources().in_force();
    let mut related = in_force.restrictions();
    related.retain(|it| it.domain.is_within(domain) || domain.is_within(&it.domain));
    if !related.is_empty() {
        writeln!(stdout(), "\n{heading}")?;
        write_overrides(&mut stdout(), related)?;
    }
    Ok(())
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
