//! `crawlgate ca`: the certificate that crawlers must trust.

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::process::ExitCode;

use clap::Subcommand;

use super::args::GlobalArgs;
use crate::tls::CaCertificate;

#[derive(Subcommand)]
pub enum Command {
    /// Print the CA certificate
    Pem,
    /// Print the path of the CA certificate
    Path,
}

pub fn run(command: Command, global: &GlobalArgs) -> anyhow::Result<ExitCode> {
    let ca = CaCertificate::open(&global.settings()?)?;
    let text = match command {
        Command::Pem => ca.pem().into(),
        Command::Path => [ca.path().as_os_str().as_bytes(), b"\n"].concat(),
    };
    io::stdout().write_all(&text)?;
    Ok(ExitCode::SUCCESS)
}
