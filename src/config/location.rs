//! The few settings that lead to running gates. A site can be blocked, and a gate asked, while the
//! rest of the file is wrong.

use std::env;
use std::path::{Path, PathBuf};

use super::document::{Document, NamedFiles};
use super::error::Error;
use super::files;
use super::sections::Fleet;
use super::settings::Settings;
use super::source::SettingsFile;
use super::table::{Declared, Table};

pub struct GateLocation {
    pub state_dir: PathBuf,
    /// As in [`Settings`].
    pub file_state_dir: Option<PathBuf>,
    /// Where this user's `run` keeps its state, if the settings are the service's.
    pub private_state_dir: Option<PathBuf>,
    pub fleet: Result<Fleet, Error>,
    /// The file is not valid TOML, so any of the above may have been missed.
    pub syntax_error: Option<Error>,
}

impl GateLocation {
    /// Takes `--config`, `--state-dir` and each `--set`.
    pub fn find(
        file: Option<&Path>,
        state_dir: Option<&Path>,
        set_args: &[String],
    ) -> Result<Self, Error> {
        let file = SettingsFile::find(file)?;
        let blame = |error| file.blame(error);
        let input = file.input(set_args, NamedFiles::None);
        let (document, syntax_error) =
            Document::parse_leniently(input, Settings::schema()).map_err(blame)?;
        let top = Table::unchecked_top(&document);
        let service_state_dir = file.service_state_dir();
        let named = match state_dir {
            Some(dir) => Some(files::absolute(dir)?),
            None => top.path("state_dir").map_err(blame)?,
        };
        let is_service = service_state_dir.is_some() && named == document.file_state_dir;
        let default = files::find_state_dir(env::var_os);
        Ok(Self {
            private_state_dir: default.clone().ok().filter(|_| is_service),
            state_dir: named
                .or(service_state_dir.clone().filter(|dir| dir.exists()))
                .map_or(default, Ok)?,
            file_state_dir: document.file_state_dir.clone().or(service_state_dir),
            fleet: top.section(Fleet::KEYS.table).and_then(|it| Fleet::read(&it)).map_err(blame),
            syntax_error: syntax_error.map(blame),
        })
    }
}
