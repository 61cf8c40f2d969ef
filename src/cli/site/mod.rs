//! `crawlgate site`: overrides, which win over the settings in running gates and later ones.

mod args;
mod publish;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use jiff::Timestamp;
use nix::unistd::{User, geteuid};

pub use self::args::Command;
use self::publish::Publisher;
use super::args::GlobalArgs;
use super::output::{NEGATIVE, say, warn, write_json_line};
use super::table::write_overrides;
use crate::audit::millis;
use crate::policy::overrides::{Override, OverrideAction, OverrideSet};
use crate::target::Host;
use crate::text::printable;

pub fn run(command: Command, global: &GlobalArgs) -> anyhow::Result<ExitCode> {
    let location = global.location()?;
    location.syntax_error.iter().for_each(warn);
    let mut publisher = Publisher::open(location)?;
    let out = &mut io::stdout().lock();
    match command {
        Command::Block { site, path, expiry } => {
            let block = new_override(
                site.domain,
                OverrideAction::Block { path },
                site.why.reason,
                expiry.duration,
            )?;
            restrict(out, &mut publisher, block)
        }
        Command::Slow { site, delay, expiry } => {
            let action = OverrideAction::Slow { delay_ms: millis(delay) };
            restrict(
                out,
                &mut publisher,
                new_override(site.domain, action, site.why.reason, expiry.duration)?,
            )
        }
        Command::Lift { site } => lift(out, &mut publisher, site.domain, site.why.reason),
        Command::Resume { host, why } => resume(out, &mut publisher, host, why.reason),
        Command::List { json } => list(out, &mut publisher, json),
    }
}

fn restrict(
    out: &mut impl Write,
    publisher: &mut Publisher,
    new: Override,
) -> anyhow::Result<ExitCode> {
    let propagation = publisher.publish(new.clone())?;
    let hosts = match &new.domain {
        Host::Name(name) => format!("{name} and its subdomains"),
        address => address.to_string(),
    };
    let what = match (new.action.delay(), new.action.path()) {
        (Some(delay), _) => {
            format!(
                "Slowed {hosts} to at most one request in {} for each host",
                humantime::format_duration(delay)
            )
        }
        (None, Some(path)) => {
            format!("Blocked the paths that match {} on {hosts}", printable(path))
        }
        (None, None) => format!("Blocked {hosts}"),
    };
    let until = new.until.map_or("it is lifted".into(), |until| format!("{until:.0}"));
    writeln!(out, "{what}, on every scheme and port, until {until}.")?;
    if let Host::Name(name) = &new.domain
        && let Some(parent) = psl::domain_str(name).filter(|parent| *parent != &**name)
    {
        writeln!(out, "This does not cover the rest of {parent}.")?;
    }
    let code = propagation.report(out)?;
    write_related(
        out,
        &publisher.in_force(),
        &new.domain,
        "In force there now, of which the strictest applies:",
    )?;
    Ok(code)
}

fn lift(
    out: &mut impl Write,
    publisher: &mut Publisher,
    domain: Host,
    reason: String,
) -> anyhow::Result<ExitCode> {
    publisher.pull();
    let own = publisher.own();
    let mut ended = own.restrictions();
    ended.retain(|it| it.domain.is_within(&domain));
    let mut code = NEGATIVE.into();
    if ended.is_empty() {
        say(format_args!(
            "{} has no override of {domain} to lift",
            publisher.state_dir().display()
        ));
    } else {
        let action = OverrideAction::Lift { ends: ended.iter().map(|it| it.id.clone()).collect() };
        let propagation = publisher.publish(new_override(domain.clone(), action, reason, None)?)?;
        writeln!(out, "Lifted:")?;
        write_overrides(out, ended)?;
        code = propagation.report(out)?;
    }
    write_related(out, &publisher.in_force(), &domain, "Still in force there:")?;
    Ok(code)
}

fn resume(
    out: &mut impl Write,
    publisher: &mut Publisher,
    host: Host,
    reason: String,
) -> anyhow::Result<ExitCode> {
    let before = publisher.host_status(&host);
    let propagation =
        publisher.publish(new_override(host.clone(), OverrideAction::Resume, reason, None)?)?;
    writeln!(
        out,
        "Resumed {host}, which ends any back-off or site_refusing pause. Its Crawl-delay and budget stay."
    )?;
    if let Some(before) = before {
        let detail = before.detail.filter(|_| before.left_ms.is_some());
        writeln!(out, "Before: {}.", printable(detail.as_deref().unwrap_or("it was in neither")))?;
    }
    let code = propagation.report(out)?;
    write_related(out, &publisher.in_force(), &host, "Still in force there:")?;
    Ok(code)
}

fn list(out: &mut impl Write, publisher: &mut Publisher, json: bool) -> anyhow::Result<ExitCode> {
    publisher.pull();
    let set = publisher.in_force();
    match set.restrictions() {
        all if json => all.iter().try_for_each(|it| write_json_line(out, it))?,
        all if all.is_empty() => {
            say(format_args!("{} has no overrides", publisher.state_dir().display()));
        }
        all => write_overrides(out, all)?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Lists the blocks and slow-downs that cover the domain or a part of it.
fn write_related(
    out: &mut impl Write,
    set: &OverrideSet,
    domain: &Host,
    heading: &str,
) -> io::Result<()> {
    let mut related = set.restrictions();
    related.retain(|it| it.domain.is_within(domain) || domain.is_within(&it.domain));
    if !related.is_empty() {
        writeln!(out, "\n{heading}")?;
        write_overrides(out, related)?;
    }
    Ok(())
}

fn new_override(
    domain: Host,
    action: OverrideAction,
    reason: String,
    duration: Option<Duration>,
) -> anyhow::Result<Override> {
    let (mut id, issued) = ([0; 8], Timestamp::now());
    aws_lc_rs::rand::fill(&mut id).ok().context("the system gives no random numbers")?;
    let until = duration.or(action.lifetime()).map(|it| issued.checked_add(it)).transpose()?;
    Ok(Override {
        id: hex::encode(id),
        action,
        domain,
        reason: reason.into(),
        user: user(),
        issued,
        until,
    })
}

/// Who gave the command, also through sudo.
fn user() -> String {
    let uid = geteuid();
    let account = User::from_uid(uid).ok().flatten().map_or(uid.to_string(), |user| user.name);
    match std::env::var("SUDO_USER") {
        Ok(person) if !person.is_empty() && person != account => format!("{person} (as {account})"),
        _ => account,
    }
}
