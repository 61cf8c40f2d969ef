//! `crawlgate audit`: lists, sums up and verifies the log.
//!
//! `log.rs`, `report.rs` and `verify.rs` are the commands. They find their logs through `sources.rs`,
//! read them through `input.rs`, and get their filters from `select.rs`. `follow.rs` goes on
//! reading as logs grow.
//!
//! A report reads the logs once (`summary.rs`), and its tables (`tables.rs`, `clients.rs`) are then shown
//! by `terminal.rs`, by `page.rs`, or as JSON. The default is `brief.rs`, which leads with what
//! `attention.rs` finds.

mod attention;
mod brief;
mod clients;
mod cursor;
mod dry_run;
mod follow;
mod highlights;
mod input;
mod listing;
mod log;
mod page;
mod report;
mod select;
mod sources;
mod spreadsheet;
mod summary;
mod table;
mod tables;
mod terminal;
mod verify;
mod wording;

use std::process::ExitCode;

use clap::Subcommand;

pub(super) use self::dry_run::of_run as cost_of_enforcing;
pub(super) use self::select::domain;
use super::args::GlobalArgs;

#[derive(Subcommand)]
pub enum Command {
    /// List requests, each with its response
    Log(log::Args),
    /// Summarize the logs as text, JSON, an HTML page or CSV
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
