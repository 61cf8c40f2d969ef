//! `crawlgate audit`: filters, summarizes and verifies the log.

mod findings;
mod format;
mod highlights;
mod input;
mod json;
mod listing;
mod log;
mod log_rows;
mod page;
mod replay;
mod report;
mod select;
mod spreadsheet;
mod summary;
mod table;
mod tables;
mod terminal;
mod verify;
mod wording;

use std::process::ExitCode;

use clap::Subcommand;

use super::args::GlobalArgs;

#[derive(Subcommand)]
pub enum Command {
    /// List requests, each with its response
    Log(log::Args),
    /// Sum the log up, for the terminal, as JSON, as an HTML page or as CSV by domain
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
