//! One client's password, for a command that hands it to a crawler.

use std::path::Path;

use super::document::{Document, RawSettings};
use super::entries::ClientEntry;
use super::error::Error;
use super::secret::{Secret, SecretFiles};
use super::settings::Settings;
use super::table::{Declared, Table};
use super::{files, value};

impl Settings {
    /// The password of the named client, if it has one. The settings keep only a digest, so this
    /// reads their file again, with the same `overrides`. It opens no other client's
    /// `password_file`, which this user may not be allowed to read.
    pub fn read_password(&self, name: &str, overrides: &[String]) -> Result<Option<Secret>, Error> {
        self.client(name)?;
        let file = self.file.as_deref();
        read(file, name, overrides).map_err(|error| error.in_file(file))
    }
}

fn read(file: Option<&Path>, name: &str, overrides: &[String]) -> Result<Option<Secret>, Error> {
    let bytes = file.map_or(Ok(Vec::new()), files::read).map_err(Error::new)?;
    let text = &files::decode(&bytes);
    let base = file.and_then(Path::parent).unwrap_or(Path::new("/"));
    let input = RawSettings { text, base, overrides, secret_files: SecretFiles::Read };
    let document = Document::parse(input, Settings::schema())?;
    for table in Table::top(&document)?.entries(ClientEntry::KEYS.table)? {
        if table.get("name", value::name)?.as_deref() == Some(name) {
            return Ok(ClientEntry::read(&table)?.password);
        }
    }
    Err(Error::new("the file changed while it was being read; try again"))
}
