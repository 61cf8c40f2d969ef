//! One client's password, for a command that hands it to a crawler.

use std::path::Path;

use super::clients::ClientEntry;
use super::document::{Document, NamedFiles};
use super::error::Error;
use super::secret::Secret;
use super::settings::Settings;
use super::source::SettingsFile;
use super::table::{Declared, Table};
use super::value;

impl Settings {
    /// The password of the named client, if it has one. The settings keep only a digest, so this
    /// reads their file again, with the same `set_args`. It opens no other client's
    /// `password_file`, which this user may not be allowed to read.
    pub fn read_password(&self, name: &str, set_args: &[String]) -> Result<Option<Secret>, Error> {
        self.client(name)?;
        let file = self.file.as_deref();
        read(file, name, set_args).map_err(|error| error.in_file(file))
    }
}

fn read(file: Option<&Path>, name: &str, set_args: &[String]) -> Result<Option<Secret>, Error> {
    let file = SettingsFile::read(file.map(Path::to_owned))?;
    let document = Document::parse(file.input(set_args, NamedFiles::All), Settings::schema())?;
    for table in Table::top(&document)?.entries(ClientEntry::KEYS.table)? {
        if table.get("name", value::name)?.as_deref() == Some(name) {
            return Ok(ClientEntry::read(&table)?.password);
        }
    }
    Err(Error::new("the file changed while it was being read; try again"))
}
