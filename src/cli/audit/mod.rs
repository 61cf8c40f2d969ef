//! `crawlgate audit`: filters, summarizes and verifies the log.

mod format;
mod input;
mod log;
mod page;
mod report;
mod select;
mod summary;
mod tables;
mod verify;

use std::process::ExitCode;

use clap::Subcommand;

use super::args::GlobalArgs;

#[derive(Subcommand)]
pub enum Command {
    /// List requests, each with its response
    Log(log::Args),
    /// Sum the log up, for the terminal, as JSON or as an HTML page
    Report(report::Args),
    /// Check that no line was changed, removed or moved
    Verify(verify::Args),
}

pub fn run(command: Command, global: &GlobalArgs) -> anyhow::Result<ExitCode> {
    match command {
        Command::Log(args) => log::run(args, global),
        Command::Report(args) => report::run(args, global),
        Command::Verify(args) => verify::run(args, global),
    }
}
