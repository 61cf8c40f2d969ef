//! The arguments of `crawlgate site`.

use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::ensure;
use clap::Subcommand;

use crate::config::parse_duration;
use crate::policy::domain;
use crate::run::shell;
use crate::target::Host;

/// The most characters in a reason or a path. A reason goes into every refusal and its record.
const MAX_TEXT: usize = 1000;
const DELAY: RangeInclusive<Duration> = Duration::from_millis(1)..=Duration::from_hours(24);
const LIFETIME: RangeInclusive<Duration> =
    Duration::from_millis(1)..=Duration::from_hours(24 * 3653);

#[derive(Subcommand)]
pub enum Command {
    /// Refuse all requests to a domain and its subdomains, and end those in flight
    Block {
        #[command(flatten)]
        site: SiteArgs,
        /// Block only the paths that match this, written as in a Disallow rule: /private or /*.pdf$
        #[arg(long, value_name = "PREFIX", value_parser = path)]
        path: Option<String>,
        #[command(flatten)]
        expiry: ExpiryArgs,
    },
    /// Keep a longer gap between the requests to each host of a domain
    Slow {
        #[command(flatten)]
        site: SiteArgs,
        /// The minimum gap, as in 10s; a longer one from the settings or the site still applies
        #[arg(long, value_name = "DURATION", value_parser = delay)]
        delay: Duration,
        #[command(flatten)]
        expiry: ExpiryArgs,
    },
    /// End the blocks and slow-downs of a domain and its subdomains
    Lift {
        #[command(flatten)]
        site: SiteArgs,
    },
    /// End the wait that the gate began after a host failed, said "too fast" or kept refusing; its
    /// Crawl-delay still applies
    Resume {
        /// The host's name, or a URL on it
        #[arg(value_parser = domain::host_of)]
        host: Host,
        #[command(flatten)]
        why: ReasonArgs,
    },
    /// List the blocks and slow-downs in force
    List {
        /// Print a line of JSON for each
        #[arg(long)]
        json: bool,
    },
}

#[derive(clap::Args)]
pub struct SiteArgs {
    /// A domain, an IP address or a site's URL
    #[arg(value_parser = whole_domain)]
    pub domain: Host,
    #[command(flatten)]
    pub why: ReasonArgs,
}

#[derive(clap::Args)]
pub struct ReasonArgs {
    /// Why, for the audit log; crawlers and this machine's users can read it
    #[arg(long, value_name = "TEXT", value_parser = reason)]
    pub reason: String,
}

#[derive(clap::Args)]
pub struct ExpiryArgs {
    /// End the override after this long, as in 2h or 30d [default: until `site lift`]
    #[arg(long = "for", value_name = "DURATION", value_parser = lifetime)]
    pub duration: Option<Duration>,
}

fn whole_domain(text: &str) -> anyhow::Result<Host> {
    let (host, path) = domain::split(text)?;
    ensure!(
        !domain::is_public_suffix(&host),
        "{host} is a public suffix, shared by unrelated sites; name one of them, as in example.{host}"
    );
    ensure!(
        path.is_empty(),
        "this URL has a path; write {host} for the whole site, or `site block {host} --path {}` for \
         that part",
        shell::shown(format!("/{}", path.trim_start_matches('/')))
    );
    Ok(host)
}

fn path(text: &str) -> anyhow::Result<String> {
    let text = text.trim();
    ensure!(
        text.starts_with(['/', '*']) && !text.contains(|c: char| c.is_control() || c == '#'),
        "write it as in a Disallow rule: /private or /*.pdf$, on one line and with no #"
    );
    bounded(text)
}

fn reason(text: &str) -> anyhow::Result<String> {
    ensure!(!text.trim().is_empty(), "say why, as in --reason 'the owner asked by mail'");
    bounded(text.trim())
}

fn bounded(text: &str) -> anyhow::Result<String> {
    ensure!(text.chars().count() <= MAX_TEXT, "keep it to {MAX_TEXT} characters");
    Ok(text.into())
}

fn delay(text: &str) -> Result<Duration, &'static str> {
    parse_duration(text)
        .filter(|it| DELAY.contains(it))
        .ok_or("write a duration from 1ms to 24h, as in 10s")
}

fn lifetime(text: &str) -> Result<Duration, &'static str> {
    let duration = parse_duration(text).filter(|it| LIFETIME.contains(it));
    duration.ok_or("write a duration of up to 10 years, as in 90m, 2h or 30d")
}
