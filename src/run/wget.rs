//! wget takes a CA only from its settings, and reads only one file of the user's. The file that the
//! gate writes therefore holds a copy of the user's settings, passwords included.

use std::env;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// Separates the user's own settings from the gate's.
const MARKER: &str = "\n# Added by crawlgate\n";
const MAX_SIZE: u64 = 1 << 20;

/// The settings that wget would have read, less what an earlier `run` or `env` added.
pub fn user_settings() -> Vec<u8> {
    let named = env::var_os("WGETRC").filter(|path| !path.is_empty()).map(PathBuf::from);
    let mut text = Vec::new();
    if let Some(path) = named.or_else(|| Some(env::home_dir()?.join(".wgetrc")))
        && let Err(error) =
            File::open(&path).and_then(|file| file.take(MAX_SIZE).read_to_end(&mut text))
        && error.kind() != io::ErrorKind::NotFound
    {
        tracing::warn!("wget will go without the settings in {}: {error}", path.display());
    }
    text.truncate(memchr::memmem::find(&text, MARKER.as_bytes()).unwrap_or(text.len()));
    text
}

/// Drops `proxy_user`, which wget would prefer to the credentials in the proxy's URL.
pub fn without_proxy_user(settings: &[u8]) -> Vec<u8> {
    // In a key, wget ignores case, hyphens and underscores.
    let is_proxy_user = |line: &[u8]| {
        let key = line.iter().take_while(|&&byte| byte != b'=');
        key.filter(|byte| !b"-_ \t".contains(byte)).map(u8::to_ascii_lowercase).eq(*b"proxyuser")
    };
    let lines = settings.split_inclusive(|&byte| byte == b'\n');
    lines.filter(|line| !is_proxy_user(line)).flatten().copied().collect()
}

/// The user's settings, then the gate's, which name the proxy because the file wins over variables.
pub fn settings(user: &[u8], proxy: &str, bundle: &Path) -> Vec<u8> {
    let ours = format!(
        "{MARKER}use_proxy = on\nhttp_proxy = {proxy}\nhttps_proxy = {proxy}\nno_proxy =\n\
         ca_certificate = "
    );
    [user, ours.as_bytes(), bundle.as_os_str().as_bytes(), b"\n"].concat()
}
