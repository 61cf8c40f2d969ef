//! The settings: finding the file, applying `--set`, and refusing what is unsafe or makes no sense.
//!
//! Each setting is declared once, in `settings.rs`, `sections.rs`, `identity.rs`, `clients.rs` or
//! `sites.rs`.

mod clients;
mod declare;
mod document;
mod error;
mod files;
mod host_list;
mod hosts;
mod identity;
mod location;
mod parent;
mod password;
mod schema;
mod secret;
mod sections;
mod service;
mod set_args;
mod settings;
mod shadowed;
mod sites;
mod source;
mod table;
#[cfg(test)]
mod tests;
mod value;

use std::path::Path;

pub use self::document::NamedFiles;
pub use self::error::Error;
pub use self::files::SERVICE_STATE;
pub use self::location::GateLocation;
pub use self::parent::{Parent, ParentKind};
pub use self::secret::Secret;
pub use self::sections::*;
pub use self::settings::Settings;
use self::source::SettingsFile;
pub use self::table::read_secret;
pub use self::value::{USER_AGENT_FORM, parse_duration, parse_user_agent};
use crate::digest::Sha256;

/// Finds, reads and validates the settings, given `--config`, `--state-dir` and each `--set`.
pub fn load(
    file: Option<&Path>,
    state_dir: Option<&Path>,
    set_args: &[String],
    named_files: NamedFiles,
) -> Result<Settings, Error> {
    let state_dir = state_dir.map(files::absolute).transpose()?;
    let file = SettingsFile::find(file)?;
    let settings = Settings::from_input(file.input(set_args, named_files), state_dir);
    let settings = settings.map_err(|error| file.blame(error))?;
    Ok(Settings {
        warnings: settings.warnings.iter().map(|it| file.blame(it.clone())).collect(),
        file_state_dir: settings.file_state_dir.clone().or(file.service_state_dir()),
        sha256: digest(file.bytes, set_args, &settings.host_lists),
        file: file.path,
        ..settings
    })
}

/// No argument can hold a NUL, so it separates them without ambiguity.
fn digest(mut file: Vec<u8>, set_args: &[String], host_lists: &[Sha256]) -> Sha256 {
    for part in set_args.iter().cloned().chain(host_lists.iter().map(Sha256::to_string)) {
        file.push(0);
        file.extend(part.as_bytes());
    }
    Sha256::of(&file)
}
