//! `crawlgate config`: checking the settings without starting a gate.

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Subcommand;

use super::args::GlobalArgs;
use super::output::warn;
use crate::config;
use crate::fleet::Fleet;
use crate::identity::Keyring;
use crate::text::printable;
use crate::tls::ListenerCertificate;

#[derive(Subcommand)]
pub enum Command {
    /// Validate the settings, and say which file, --set keys and state directory are in use
    Check,
}

pub fn run(command: Command, global: &GlobalArgs) -> anyhow::Result<ExitCode> {
    let Command::Check = command;
    let settings = global.settings_with_secrets()?;
    Keyring::load(&settings)?;
    let certificate = ListenerCertificate::load(&settings)?;
    // No `ca_file` is opened here, so settings that name one can be checked on another machine.
    Fleet::new(&config::Fleet { ca_file: None, ..settings.fleet.clone() })?;
    settings.warnings().for_each(warn);
    let mut out = io::stdout().lock();
    match &settings.file {
        Some(file) => writeln!(out, "settings: {} (valid)", file.display())?,
        None => writeln!(out, "settings: no file, so the defaults apply")?,
    }
    if !settings.overridden.is_empty() {
        // Only the keys are printed, since a value may be a secret.
        writeln!(out, "--set:    {}", printable(&settings.overridden.join(", ")))?;
    }
    writeln!(out, "state:    {}", settings.state_dir.display())?;
    if let Some(ListenerCertificate { expires, .. }) = certificate {
        writeln!(out, "tls:      the certificate expires at {expires}")?;
    }
    Ok(ExitCode::SUCCESS)
}
