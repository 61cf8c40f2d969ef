//! `crawlgate config`

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Subcommand;

use super::Places;

#[derive(Subcommand)]
pub enum Command {
    /// Validate the settings, and print which file and state directory are in force
    Check,
}

pub fn run(command: Command, places: &Places) -> anyhow::Result<ExitCode> {
    let Command::Check = command;
    let settings = places.settings_with_secrets()?;
    let mut out = io::stdout().lock();
    match &settings.file {
        Some(file) => writeln!(out, "settings: {} (valid)", file.display())?,
        None => writeln!(out, "settings: no file, so the defaults apply")?,
    }
    writeln!(out, "state:    {}", settings.state_dir.display())?;
    Ok(ExitCode::SUCCESS)
}
