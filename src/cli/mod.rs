//! The command line. Results go to stdout and messages to stderr.

mod audit;
mod ca;
mod cache;
mod check;
mod config;
mod env;
mod manual;
mod run;
mod serve;

use std::fmt::Display;
use std::io::{self, Write};
use std::iter::successors;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use serde::Serialize;

use crate::config::{SecretFiles, Settings};
use crate::policy::client::Client;
use crate::text::printable_json;

/// Exit status of a negative answer: a URL that is disallowed, a log that does not verify.
const NEGATIVE: u8 = 1;
/// Exit status of an error.
const FAILED: u8 = 2;
/// The heading of [`Places`] in `--help`.
const PLACES: &str = "Settings and state";

/// A forward proxy that makes any crawler obey robots.txt.
#[derive(Parser)]
#[command(name = "crawlgate", version)]
struct Cli {
    #[command(flatten)]
    places: Places,
    #[command(subcommand)]
    command: Command,
}

/// Where settings and state are, for every command.
#[derive(Args, Clone)]
struct Places {
    /// The settings file
    #[arg(long, global = true, value_name = "FILE", help_heading = PLACES)]
    config: Option<PathBuf>,
    /// Where the CA, the robots.txt store and the audit log are kept
    #[arg(long, global = true, value_name = "DIR", help_heading = PLACES)]
    state_dir: Option<PathBuf>,
    /// Override a setting with a TOML value or bare text, as in pacing.delay=200ms; may be repeated
    // Not parsed here, because clap's errors quote the argument, which may hold a secret.
    #[arg(long = "set", global = true, value_name = "KEY=VALUE", help_heading = PLACES)]
    overrides: Vec<String>,
}

/// Whose policy applies, for the commands that act for one crawler.
#[derive(Args)]
struct Policy {
    /// Obey the rules for this product token; repeat it, most specific first
    #[arg(long = "agent", value_name = "TOKEN", value_parser = product_token)]
    agents: Vec<String>,
    /// Use the policy of this client in the settings
    #[arg(long, value_name = "NAME")]
    client: Option<String>,
}

#[derive(Subcommand)]
enum Command {
    /// Run the proxy
    Serve(serve::Args),
    /// Run one crawler behind a private gate
    Run(run::Args),
    /// Print the variables that point a shell at a running gate
    Env(env::Args),
    /// Explain what the gate would decide about URLs
    Check(check::Args),
    /// Work with the settings file
    #[command(subcommand)]
    Config(config::Command),
    /// Print the CA certificate that crawlers must trust, creating it if necessary
    #[command(subcommand)]
    Ca(ca::Command),
    /// Read and clear the robots.txt store
    #[command(subcommand)]
    Cache(cache::Command),
    /// Search, summarize and verify the audit log
    #[command(subcommand)]
    Audit(audit::Command),
    /// Print the manual page, for `man -l -`
    Man,
    /// Print the script that completes these commands in a shell
    Completions {
        /// The shell to print it for
        shell: clap_complete::Shell,
    },
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    if crate::run::isolate::helper::is_called() {
        return crate::run::isolate::helper::main();
    }
    let Cli { places, command } = Cli::parse_with_overrides();
    match dispatch(command, &places) {
        Ok(code) => code,
        // The reader of our output has all it wants, as in `crawlgate audit log | head`.
        Err(error) if is_broken_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            say(format_args!("{error:#}"));
            ExitCode::from(FAILED)
        }
    }
}

impl Cli {
    /// Of a global flag that is given both before and after a subcommand, clap keeps only the later
    /// values. So `--set` is parsed as a flag of each command, and gathered from all of them.
    fn parse_with_overrides() -> Self {
        const ID: &str = "overrides";
        fn add_to_subcommands(command: clap::Command, flag: &clap::Arg) -> clap::Command {
            command.mut_subcommands(|inner| add_to_subcommands(inner.arg(flag), flag))
        }

        let command = Self::command().mut_arg(ID, |flag| flag.global(false));
        let flag = command.get_arguments().find(|flag| flag.get_id() == ID).cloned();
        let matches =
            add_to_subcommands(command, &flag.expect("it is declared above")).get_matches();
        let mut cli = Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
        let levels = successors(Some(&matches), |level| Some(level.subcommand()?.1));
        cli.places.overrides =
            levels.filter_map(|level| level.get_many(ID)).flatten().cloned().collect();
        cli
    }
}

impl Places {
    fn settings(&self) -> anyhow::Result<Settings> {
        self.load(SecretFiles::Skip)
    }

    /// The settings for a private crawl, which keeps out of the service's files.
    fn private_settings(&self) -> anyhow::Result<Settings> {
        let mut settings = self.settings()?;
        if self.config.is_none() {
            settings.avoid_service_files(self.state_dir.is_some())?;
        }
        Ok(settings)
    }

    /// The settings for a gate that authenticates its callers.
    fn settings_with_secrets(&self) -> anyhow::Result<Settings> {
        self.load(SecretFiles::Read)
    }

    fn load(&self, secret_files: SecretFiles) -> anyhow::Result<Settings> {
        let (file, state_dir) = (self.config.as_deref(), self.state_dir.as_deref());
        Ok(crate::config::load(file, state_dir, &self.overrides, secret_files)?)
    }
}

impl Policy {
    /// The settings, with this policy as their one client.
    fn settings(&self, places: &Places) -> anyhow::Result<Settings> {
        let mut settings = places.private_settings()?;
        settings.act_as(self.client.as_deref())?;
        if !self.agents.is_empty() {
            let with_agents =
                |client: &Client| Client { agents: self.agents[..].into(), ..client.clone() };
            settings.clients = settings.clients.iter().map(|client| with_agents(client)).collect();
        }
        Ok(settings)
    }
}

fn dispatch(command: Command, places: &Places) -> anyhow::Result<ExitCode> {
    match command {
        Command::Serve(args) => serve::run(args, places),
        Command::Run(args) => run::run(args, places),
        Command::Env(args) => env::run(args, places),
        Command::Check(args) => check::run(args, places),
        Command::Config(command) => config::run(command, places),
        Command::Ca(command) => ca::run(command, places),
        Command::Cache(command) => cache::run(command, places),
        Command::Audit(command) => audit::run(command, places),
        Command::Man => manual::man(),
        Command::Completions { shell } => manual::completions(shell),
    }
}

/// Writes a message to stderr. A failed write does not change the exit status.
fn say(message: impl Display) {
    let _ = writeln!(io::stderr(), "crawlgate: {message}");
}

fn write_json_line(out: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    writeln!(out, "{}", printable_json(&serde_json::to_string(value)?))
}

fn product_token(text: &str) -> Result<String, &'static str> {
    match crate::robots::is_token(text) {
        true => Ok(text.to_owned()),
        false => Err("give the name alone, as in OtterBot: letters, digits, '.', '_' and '-'"),
    }
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    let cause = error.downcast_ref::<io::Error>();
    cause.is_some_and(|cause| cause.kind() == io::ErrorKind::BrokenPipe)
}
