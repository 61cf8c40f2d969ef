//! The flags that several commands share, and the settings that they select.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use clap::Args;

use super::output::warn;
use crate::config::{self, CacheMode, GateLocation, NamedFiles, Settings};
use crate::run::shell;

/// The heading of [`GlobalArgs`] in `--help`.
const HEADING: &str = "Settings and state";

/// The flags of every command, which say where settings and state come from.
#[derive(Args, Clone)]
pub struct GlobalArgs {
    /// The settings file [default: the first of $CRAWLGATE_CONFIG,
    /// ~/.config/crawlgate/crawlgate.toml and /etc/crawlgate/crawlgate.toml]
    #[arg(long, global = true, value_name = "FILE", help_heading = HEADING)]
    pub config: Option<PathBuf>,
    /// Where the CA, the robots.txt store and the audit log are kept
    #[arg(long, global = true, value_name = "DIR", help_heading = HEADING)]
    pub state_dir: Option<PathBuf>,
    /// Override one setting of the file, as in pacing.delay=200ms; may be repeated
    // The value is parsed later, because clap's errors quote the argument, which may hold a secret.
    #[arg(long = "set", global = true, value_name = "KEY=VALUE", help_heading = HEADING)]
    pub set_args: Vec<String>,
}

/// Whose policy applies, for the commands that act for one crawler.
#[derive(Args)]
pub struct PolicyArgs {
    /// Obey the robots.txt rules for this crawler name, as in OtterBot; may be repeated, with the
    /// most specific name first
    #[arg(long = "agent", value_name = "TOKEN", value_parser = product_token)]
    pub agents: Vec<String>,
    /// Use the settings of the [[client]] with this name
    #[arg(long, value_name = "NAME")]
    pub client: Option<String>,
}

/// The flags that turn the page cache on, for the commands that start a gate.
#[derive(Args, Clone)]
pub struct CacheArgs {
    /// Store pages, and download them again only if they have changed. With a duration, as in
    /// --cache=1d, serve pages younger than that without contacting the site
    #[arg(long, value_name = "MIN_AGE", require_equals = true, value_parser = min_age)]
    cache: Option<Option<Duration>>,
    /// Contact no site, and serve only the pages that --cache has stored
    #[arg(long)]
    pub offline: bool,
}

impl GlobalArgs {
    /// The settings for a command that judges no request.
    pub fn settings(&self) -> anyhow::Result<Settings> {
        self.load(NamedFiles::None)
    }

    /// The settings for a private crawl, which keeps out of the service's files.
    pub fn private_settings(&self) -> anyhow::Result<Settings> {
        self.load_private(NamedFiles::None)
    }

    /// The settings for a gate that authenticates its callers.
    pub fn settings_with_secrets(&self) -> anyhow::Result<Settings> {
        self.load(NamedFiles::All)
    }

    /// Where gates and their overrides are, even if the settings are otherwise wrong.
    pub fn location(&self) -> anyhow::Result<GateLocation> {
        let (file, state_dir) = (self.config.as_deref(), self.state_dir.as_deref());
        Ok(GateLocation::find(file, state_dir, &self.set_args)?)
    }

    /// The flags that lead a suggested command to the same state and logs, each after a space.
    /// Other `--set` values are left out, since they may hold secrets.
    pub fn location_flags(&self) -> String {
        let paths = [("--config", &self.config), ("--state-dir", &self.state_dir)];
        let paths = paths.iter().filter_map(|(flag, it)| Some((*flag, shell::shown(it.as_ref()?))));
        let is_location = |arg: &&String| {
            arg.split_once('=')
                .is_some_and(|(key, _)| matches!(key.trim(), "state_dir" | "audit.path"))
        };
        let sets = self.set_args.iter().filter(is_location).map(|it| ("--set", shell::shown(it)));
        paths.chain(sets).map(|(flag, value)| format!(" {flag} {value}")).collect()
    }

    fn load_private(&self, named_files: NamedFiles) -> anyhow::Result<Settings> {
        let mut settings = self.load(named_files)?;
        if self.config.is_none() {
            settings.avoid_service_files(self.state_dir.as_deref())?;
        }
        Ok(settings)
    }

    fn load(&self, named_files: NamedFiles) -> anyhow::Result<Settings> {
        let (file, state_dir) = (self.config.as_deref(), self.state_dir.as_deref());
        Ok(config::load(file, state_dir, &self.set_args, named_files)?)
    }
}

impl PolicyArgs {
    /// The settings, with this policy as their one client.
    pub fn settings(&self, global: &GlobalArgs) -> anyhow::Result<Settings> {
        let mut settings = global.load_private(NamedFiles::HostLists)?;
        settings.act_as(self.client.as_deref())?;
        settings.avoid_service_key().inspect(|warning| warn(warning));
        if !self.agents.is_empty() {
            settings.change_clients(|client| client.agents = self.agents[..].into());
        }
        Ok(settings)
    }
}

impl CacheArgs {
    pub fn is_given(&self) -> bool {
        self.cache.is_some() || self.offline
    }

    /// `--cache` does not put a gate online whose settings say that it is offline.
    pub fn apply(&self, settings: &mut Settings) {
        let cache = &mut settings.page_cache;
        cache.min_age = self.cache.flatten().unwrap_or(cache.min_age);
        cache.mode = match cache.mode {
            _ if self.offline => CacheMode::Offline,
            CacheMode::Off if self.cache.is_some() => CacheMode::On,
            mode => mode,
        };
    }

    /// Catches `run --cache 1d`, whose duration would be run as the command.
    pub fn check_command(&self, command: &[OsString]) -> anyhow::Result<()> {
        let program = command.first().and_then(|program| program.to_str());
        match program.filter(|it| self.cache == Some(None) && min_age(it).is_ok()) {
            Some(age) => anyhow::bail!("--cache takes its duration after `=`; write --cache={age}"),
            None => Ok(()),
        }
    }
}

fn min_age(text: &str) -> anyhow::Result<Duration> {
    (config::parse_duration(text).filter(|age| config::MIN_AGE.contains(age)))
        .context("give a duration of up to 100 years, as in --cache=30m or --cache=1d")
}

fn product_token(text: &str) -> Result<String, &'static str> {
    match crate::robots::is_token(text) {
        true => Ok(text.to_owned()),
        false => Err("give the name alone, as in OtterBot: letters, digits, '.', '_' and '-'"),
    }
}
