//! The command line. [`main`] parses the arguments, starts the service log, and calls the `run` of
//! the module that is named after the command. Results go to stdout and messages to stderr. A
//! command returns its exit status, or an error that is printed as one line and exits with 2.

mod args;
mod audit;
mod ca;
mod cache;
mod check;
mod config;
mod control;
mod env;
mod identity;
mod manual;
mod output;
mod pages;
mod run;
mod serve;
mod site;
mod status;
mod table;

use std::io::{self, ErrorKind::BrokenPipe};
use std::iter::successors;
use std::process::ExitCode;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use tracing::level_filters::LevelFilter;

use self::args::GlobalArgs;
use self::output::{FAILED, say};
use crate::daemon;

const GETTING_STARTED: &str = "A running crawlgate proxy is called a gate. To try one: \
    crawlgate run -- curl https://example.com/";

/// A forward proxy that makes any crawler obey robots.txt.
#[derive(Parser)]
#[command(name = "crawlgate", version, after_help = GETTING_STARTED)]
struct Cli {
    #[command(flatten)]
    global: GlobalArgs,
    /// How much to log on stderr, in place of $CRAWLGATE_LOG; debug shows each step of a request
    #[arg(long, global = true, value_name = "LEVEL", help_heading = "Diagnostics")]
    #[arg(value_parser = log_level(), ignore_case = true)]
    log_level: Option<LevelFilter>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a gate that any number of crawlers can use as their proxy
    Serve(serve::Args),
    /// Run one crawler behind a gate, whether or not it uses proxy settings
    Run(run::Args),
    /// Print the variables that point a shell at a running gate
    Env(env::Args),
    /// Explain what the gate would decide about URLs
    Check(check::Args),
    /// Block, slow or resume a site, without editing the settings or restarting a gate
    #[command(subcommand)]
    Site(site::Command),
    /// Show a running gate's health, and why hosts are held back
    Status(status::Args),
    /// Make a running gate read its settings again
    Reload,
    /// Check the settings file
    #[command(subcommand)]
    Config(config::Command),
    /// Print the CA certificate that crawlers must trust, creating it if necessary
    #[command(subcommand)]
    Ca(ca::Command),
    /// Make and publish the key that proves to sites who crawls (Web Bot Auth)
    #[command(subcommand)]
    Identity(identity::Command),
    /// Read and clear the stored robots.txt files
    #[command(subcommand)]
    Cache(cache::Command),
    /// Read and clear the page cache
    #[command(subcommand)]
    Pages(pages::Command),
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
    if let Some(code) = crate::run::act_as_helper() {
        return code;
    }
    match Cli::parse_with_set_args().run() {
        Ok(code) => code,
        // The reader of the output has all that it wants, as in `crawlgate audit log | head`.
        Err(error) if error.downcast_ref().map(io::Error::kind) == Some(BrokenPipe) => {
            ExitCode::SUCCESS
        }
        Err(error) => {
            say(format_args!("{error:#}"));
            ExitCode::from(FAILED)
        }
    }
}

impl Cli {
    /// Of a global flag that is given both before and after a subcommand, clap keeps only the later
    /// values. So `--set` is parsed as a flag of each command, and gathered from all of them.
    fn parse_with_set_args() -> Self {
        const ID: &str = "set_args";
        fn add_to_subcommands(command: clap::Command, flag: &clap::Arg) -> clap::Command {
            command.mut_subcommands(|inner| add_to_subcommands(inner.arg(flag), flag))
        }

        let command = Self::command().mut_arg(ID, |flag| flag.global(false));
        let flag = command.get_arguments().find(|flag| flag.get_id() == ID).cloned();
        let matches =
            add_to_subcommands(command, &flag.expect("GlobalArgs declares --set")).get_matches();
        let mut cli = Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
        let levels = successors(Some(&matches), |level| Some(level.subcommand()?.1));
        cli.global.set_args =
            levels.filter_map(|level| level.get_many(ID)).flatten().cloned().collect();
        cli
    }

    fn run(self) -> anyhow::Result<ExitCode> {
        daemon::log_to_stderr(self.log_level, self.command.default_log_level())?;
        let global = &self.global;
        match self.command {
            Command::Serve(args) => serve::run(args, global),
            Command::Run(args) => run::run(args, global),
            Command::Env(args) => env::run(args, global),
            Command::Check(args) => check::run(args, global),
            Command::Site(command) => site::run(command, global),
            Command::Status(args) => status::run(args, global),
            Command::Reload => control::reload(global),
            Command::Config(command) => config::run(command, global),
            Command::Ca(command) => ca::run(command, global),
            Command::Identity(command) => identity::run(command, global),
            Command::Cache(command) => cache::run(command, global),
            Command::Pages(command) => pages::run(command, global),
            Command::Audit(command) => audit::run(command, global),
            Command::Man => manual::man(Self::command()),
            Command::Completions { shell } => manual::completions(Self::command(), shell),
        }
    }
}

impl Command {
    fn default_log_level(&self) -> LevelFilter {
        match self {
            Self::Serve(_) => LevelFilter::INFO,
            Self::Run(_) | Self::Env(_) | Self::Check(_) => LevelFilter::WARN,
            Self::Site(_) => LevelFilter::ERROR,
            _ => LevelFilter::OFF,
        }
    }
}

fn log_level() -> impl TypedValueParser<Value = LevelFilter> {
    PossibleValuesParser::new(["off", "error", "warn", "info", "debug", "trace"])
        .try_map(|level| level.parse::<LevelFilter>())
}
