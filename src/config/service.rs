//! Borrowing the service's settings without borrowing its files.

use std::env;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::unistd::{AccessFlags, User, access, geteuid};

use super::{Error, NO_STATE_DIR, Settings, Tls, files};

const SERVICE_USER: &str = "crawlgate";

impl Settings {
    /// For a private gate that found the machine's settings: keeps their policy, but gives up the
    /// state directory and the CA where they are not this user's to use.
    pub fn leave_service_files(&mut self, keep_state_dir: bool) -> Result<(), Error> {
        if self.file.as_deref() != Some(Path::new(files::SYSTEM_SETTINGS)) {
            return Ok(());
        }
        if !keep_state_dir && is_anothers(&self.state_dir) {
            self.state_dir =
                files::find_state_dir(env::var_os).ok_or_else(|| Error::new(NO_STATE_DIR))?;
        }
        if self.tls.ca_key.as_ref().is_some_and(|key| access(key, AccessFlags::R_OK).is_err()) {
            self.tls = Tls { ca_cert: None, ca_key: None };
        }
        Ok(())
    }
}

/// Root could write there, but a private crawl has no place among the service's files.
fn is_anothers(path: &Path) -> bool {
    let Some((path, found)) = path.ancestors().find_map(|it| Some((it, it.metadata().ok()?)))
    else {
        return false;
    };
    let service = User::from_name(SERVICE_USER).ok().flatten().map(|user| user.uid);
    access(path, AccessFlags::W_OK).is_err()
        || service.is_some_and(|uid| uid.as_raw() == found.uid() && uid != geteuid())
}
