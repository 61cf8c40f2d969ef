//! `crawlgate identity`: the key that signs requests, and what sites need to verify them.

mod folder;
mod page;
mod publish;

use std::io::{self, Write};
use std::path::{self, Path, PathBuf};
use std::process::ExitCode;

use clap::Subcommand;

use super::args::GlobalArgs;
use crate::identity::Key;

#[derive(Subcommand)]
pub enum Command {
    /// Make a signing key
    Keygen {
        /// A new file, which only its owner may read
        #[arg(value_name = "FILE")]
        file: PathBuf,
    },
    /// Write the key directory, its response headers and a page for site owners
    Publish(publish::Args),
}

pub fn run(command: Command, global: &GlobalArgs) -> anyhow::Result<ExitCode> {
    match command {
        Command::Keygen { file } => keygen(&path::absolute(file)?)?,
        Command::Publish(args) => publish::run(&args, global)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn keygen(file: &Path) -> anyhow::Result<()> {
    let key = Key::create(file)?;
    let (id, path) = (key.id(), toml::Value::from(file.to_string_lossy().as_ref()));
    writeln!(
        io::stdout(),
        "Made the key {id}.\n\n\
         Add it to the settings, with an HTTPS origin of your own:\n  \
         [identity]\n  url = \"https://bot.example\"\n  key_file = {path}\n\n\
         Then run `crawlgate identity publish DIR`, and serve that folder there."
    )?;
    Ok(())
}
