//! Lets a private gate use the system service's settings, but not its state directory or keys.

use std::env;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::errno::Errno;
use nix::unistd::{AccessFlags, User, access, geteuid};

use super::error::Error;
use super::files;
use super::sections::Tls;
use super::settings::Settings;

const SERVICE_USER: &str = "crawlgate";

impl Settings {
    /// For a private gate that found the machine's settings: keeps their policy, but gives up the
    /// state directory and the CA where they belong to another user, unless a flag named them.
    pub fn avoid_service_files(&mut self, keep_state_dir: bool) -> Result<(), Error> {
        if !self.is_of_service() {
            return Ok(());
        }
        let keep_state_dir = keep_state_dir || self.is_overridden("state_dir");
        if !keep_state_dir && belongs_to_another_user(&self.state_dir) {
            self.state_dir = files::find_state_dir(env::var_os)?;
        }
        let is_unreadable = |key: &Path| access(key, AccessFlags::R_OK).is_err();
        if !self.is_overridden("tls") && self.tls.ca_key.as_deref().is_some_and(is_unreadable) {
            self.tls = Tls::default();
        }
        Ok(())
    }

    /// For a private gate with its one client: goes unsigned if the key is not this user's to read,
    /// unless a flag named it. Gives the warning.
    pub fn avoid_service_key(&mut self) -> Option<String> {
        let key_file = self.clients.first()?.identity.as_ref()?.key_file.clone();
        let cause = access(&key_file, AccessFlags::R_OK).err()?;
        // systemd's credentials exist only while the service runs.
        let is_of_another = cause == Errno::EACCES || self.is_of_service();
        let is_named = self.overridden.iter().any(|key| key == "identity.key_file")
            && self.identity.key_file.as_ref() == Some(&key_file);
        if !is_of_another || is_named {
            return None;
        }
        self.change_clients(|client| client.identity = None);
        Some(format!(
            "requests go unsigned, since this user cannot read the signing key {}: {}; crawl \
             through the gate that holds it, or give your own with --set identity.key_file=FILE",
            key_file.display(),
            cause.desc()
        ))
    }

    fn is_of_service(&self) -> bool {
        self.file.as_deref() == Some(Path::new(files::SYSTEM_SETTINGS))
    }
}

/// Root could write there, but a private crawl must not write among the service's files.
fn belongs_to_another_user(path: &Path) -> bool {
    let Some((path, found)) = path.ancestors().find_map(|it| Some((it, it.metadata().ok()?)))
    else {
        return false;
    };
    let service = User::from_name(SERVICE_USER).ok().flatten().map(|user| user.uid);
    access(path, AccessFlags::W_OK).is_err()
        || service.is_some_and(|uid| uid.as_raw() == found.uid() && uid != geteuid())
}
