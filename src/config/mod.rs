//! The settings: finding the file, applying `--set`, and refusing what is unsafe or makes no sense.
//!
//! Each setting is declared once, in `settings.rs`, `sections.rs` or `entries.rs`.

mod declare;
mod document;
mod entries;
mod error;
mod files;
mod hosts;
mod overrides;
mod parent;
mod password;
mod schema;
mod secret;
mod sections;
mod service;
mod settings;
mod table;
#[cfg(test)]
mod tests;
mod value;

use std::env;
use std::path::Path;

use self::document::RawSettings;
pub use self::error::Error;
pub use self::parent::{Parent, ParentKind};
pub use self::secret::{Secret, SecretFiles};
pub use self::sections::*;
pub use self::settings::Settings;
use crate::digest::Sha256;

/// Finds, reads and validates the settings, given `--config`, `--state-dir` and each `--set`.
pub fn load(
    file: Option<&Path>,
    state_dir: Option<&Path>,
    overrides: &[String],
    secret_files: SecretFiles,
) -> Result<Settings, Error> {
    let state_dir = state_dir.map(files::absolute).transpose()?;
    let file = file.map(Path::to_owned).or_else(|| files::find_settings(env::var_os));
    let file = file.as_deref().map(files::absolute).transpose()?;
    let in_file = |error: Error| error.in_file(file.as_deref());
    let bytes = file.as_deref().map_or(Ok(Vec::new()), files::read);
    let bytes = bytes.map_err(|cause| in_file(Error::new(cause)))?;
    let text = &files::decode(&bytes);
    let sha256 = digest(bytes, overrides);
    let base = file.as_deref().and_then(Path::parent).unwrap_or(Path::new("/"));
    let input = RawSettings { text, base, overrides, secret_files };
    let settings = Settings::from_input(input, state_dir).map_err(in_file)?;
    Ok(Settings { file, sha256, ..settings })
}

/// No argument can hold a NUL, so it separates them without ambiguity.
fn digest(mut file: Vec<u8>, overrides: &[String]) -> Sha256 {
    for argument in overrides {
        file.push(0);
        file.extend(argument.as_bytes());
    }
    Sha256::of(&file)
}
