//! The environment variables that send clients through a gate.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;
use std::{env, io};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};

use super::inherited::{Position, folders_with};
use super::trust::{BUNDLE_VARIABLES, LWP_BUNDLE_VARIABLES, Trust};
use super::{chromium, inherited_proxy, java, shell};
use crate::config::{Parent, Secret};
use crate::tls::ListenerClient;

/// curl and wget read the lower case, while Go prefers the upper.
const PROXY_VARIABLES: [&str; 4] = ["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"];
/// Each of these would let some requests bypass the gate silently.
const BYPASS_VARIABLES: [&str; 4] = ["no_proxy", "NO_PROXY", "all_proxy", "ALL_PROXY"];
/// All but the unreserved characters of RFC 3986, section 2.3.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// The URL by which clients are told of the gate.
pub struct ProxyUrl {
    pub address: SocketAddr,
    /// A client's name and password.
    pub credentials: Option<(String, Secret)>,
    /// Present if the scheme is `https`.
    pub tls: Option<ListenerClient>,
}

#[derive(Serialize, Deserialize)]
pub struct Variables {
    set: Vec<(String, OsString)>,
    unset: Vec<String>,
}

impl Variables {
    /// The variables that most clients need. `bundle` is a PEM file that holds the gate's CA.
    pub fn common(proxy: &ProxyUrl, bundle: &Path) -> Self {
        let proxies = PROXY_VARIABLES.map(|name| (name.into(), proxy.expose().into()));
        let bundles = BUNDLE_VARIABLES.map(|name| (name.into(), bundle.into()));
        let node = ("NODE_USE_ENV_PROXY".into(), "1".into());
        Self {
            set: proxies.into_iter().chain(bundles).chain([node]).collect(),
            unset: BYPASS_VARIABLES.map(String::from).into(),
        }
    }

    /// The variables for every client, fitted to this process's environment. Writes the trust files.
    pub fn all(proxy: &ProxyUrl, trust: &Trust) -> anyhow::Result<Self> {
        let bundle = trust.bundle()?;
        let mut variables = Self::common(proxy, &bundle);
        variables.set.extend([
            ("WGETRC".into(), trust.wgetrc(proxy, &bundle)?.into()),
            ("PERL_LWP_ENV_PROXY".into(), "1".into()),
            (LWP_BUNDLE_VARIABLES[0].into(), bundle.into()),
        ]);
        // To PHP, an empty entry stands for the folder that it scans by default.
        variables.set.extend(folders_with(
            "PHP_INI_SCAN_DIR",
            &[""],
            &trust.php_folder()?,
            Position::Last,
        ));
        variables.set.extend(folders_with(
            "PYTHONPATH",
            &[],
            &trust.python_folder()?,
            Position::First,
        ));
        // Java and Chromium get no credentials. Neither would send them, and both would leak them:
        // the JVM prints its options on stderr, and Chromium's show in the list of processes.
        variables.set.extend(java::variables(proxy.address, &trust.java_store()?));
        variables.set.extend(chromium_variables(proxy.address, trust)?);
        variables.set.extend(git_variables(&proxy.expose()));
        let inherited = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        variables.unset.extend(inherited.filter(|name| overrides_proxy(name)));
        // A client such as curl also sends FTP to `all_proxy`. Without the variable, that would go
        // out directly and show the user's address, so the gate gets it and refuses it.
        for name in ["all_proxy", "ALL_PROXY"].into_iter().filter(|it| env::var_os(it).is_some()) {
            variables.put(name, Some(proxy.expose()));
        }
        for (name, value) in inherited_proxy::kept_variables(proxy) {
            variables.put(&name, value);
        }
        Ok(variables)
    }

    /// Makes runs inside this one use `parent` as their user's own proxy.
    pub fn keep_parent(&mut self, parent: &Parent) {
        for (name, value) in inherited_proxy::kept_parent(parent) {
            self.put(&name, value);
        }
    }

    /// A command that runs `words`, a program and its arguments, with these variables.
    pub fn command(&self, words: &[OsString]) -> io::Result<Command> {
        let (program, arguments) = words.split_first().ok_or(io::ErrorKind::NotFound)?;
        let mut command = Command::new(program);
        command.args(arguments).envs(self.set.iter().cloned());
        for name in &self.unset {
            command.env_remove(name);
        }
        Ok(command)
    }

    /// The variables as commands for a POSIX shell. Each line ends in a semicolon, because an `eval`
    /// without quotes joins the lines.
    pub fn script(&self, indent: &str) -> Vec<u8> {
        let mut script = format!("{indent}unset {};\n", self.unset.join(" ")).into_bytes();
        for (name, value) in &self.set {
            script.extend(format!("{indent}export {name}=").bytes());
            script.extend(shell::quote(value));
            script.extend(b";\n");
        }
        script
    }

    /// Sets a variable, or with `None` removes it, in place of anything said of it so far.
    fn put(&mut self, name: &str, value: Option<String>) {
        self.set.retain(|(other, _)| other != name);
        self.unset.retain(|other| other != name);
        match value {
            Some(value) => self.set.push((name.into(), value.into())),
            None => self.unset.push(name.into()),
        }
    }
}

impl ProxyUrl {
    /// The whole URL, password and all.
    pub fn expose(&self) -> String {
        self.format(Secret::expose)
    }

    /// The URL with an empty password, which still tells one client's from another's.
    pub fn redacted(&self) -> String {
        self.format(|_| "")
    }

    /// The host and port. Under TLS, the host is the name that the gate's certificate must have.
    pub fn authority(&self) -> String {
        match &self.tls {
            Some(tls) => format!("{}:{}", tls.host(), self.address.port()),
            None => self.address.to_string(),
        }
    }

    /// The gate as `--proxy` takes it.
    pub fn as_argument(&self) -> String {
        let scheme = if self.tls.is_some() { "https://" } else { "" };
        format!("{scheme}{}", self.authority())
    }

    fn format(&self, show: fn(&Secret) -> &str) -> String {
        let userinfo = self.credentials.as_ref().map(|(name, password)| {
            let [name, password] =
                [name, show(password)].map(|it| utf8_percent_encode(it, ESCAPED));
            format!("{name}:{password}@")
        });
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        format!("{scheme}://{}{}", userinfo.unwrap_or_default(), self.authority())
    }
}

impl From<SocketAddr> for ProxyUrl {
    fn from(address: SocketAddr) -> Self {
        Self { address, credentials: None, tls: None }
    }
}

fn chromium_variables(proxy: SocketAddr, trust: &Trust) -> anyhow::Result<[(String, OsString); 3]> {
    let keys = trust.key_hashes();
    let preload = trust.node_preload()?;
    let extra_flags = env::var_os("CHROME_EXTRA_FLAGS").unwrap_or_default();
    let node_options = env::var_os("NODE_OPTIONS").unwrap_or_default();
    Ok([
        ("CRAWLGATE_CHROMIUM_FLAGS".into(), chromium::flags(proxy, &keys).into()),
        ("CHROME_EXTRA_FLAGS".into(), chromium::extra_flags(&extra_flags, &keys)),
        ("NODE_OPTIONS".into(), chromium::node_options(&node_options, &preload)),
    ])
}

/// Overrides git's `http.proxy`, which git prefers to the proxy variables. Other git settings in
/// the environment are kept.
fn git_variables(proxy: &str) -> [(String, OsString); 4] {
    const PROXY_KEY: &str = "http.proxy";
    let count = env::var("GIT_CONFIG_COUNT").ok().and_then(|it| it.parse::<u16>().ok());
    let count = u32::from(count.unwrap_or_default());
    let key = |index| format!("GIT_CONFIG_KEY_{index}");
    let is_proxy = |&index: &u32| {
        env::var_os(key(index)).is_some_and(|name| name.eq_ignore_ascii_case(PROXY_KEY))
    };
    // git uses a key's last value, so the last one is replaced.
    let index = (0..count).rfind(is_proxy).unwrap_or(count);
    // git decodes the password, and libcurl then decodes it again.
    let proxy = proxy.replace("%25", "%2525");
    [
        ("GIT_CONFIG_COUNT".into(), count.max(index + 1).to_string().into()),
        (key(index), PROXY_KEY.into()),
        (format!("GIT_CONFIG_VALUE_{index}"), proxy.into()),
        // Otherwise git first asks without its credentials, and may pass for another client.
        ("GIT_HTTP_PROXY_AUTHMETHOD".into(), "basic".into()),
    ]
}

/// Python reads the usual names in any mix of cases, and Chromium puts `auto_proxy` before them.
fn overrides_proxy(name: &str) -> bool {
    let mut usual = PROXY_VARIABLES.iter().chain(&BYPASS_VARIABLES);
    name.eq_ignore_ascii_case("auto_proxy")
        || (!usual.clone().any(|it| *it == name) && usual.any(|it| it.eq_ignore_ascii_case(name)))
}
