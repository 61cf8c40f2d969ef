//! The environment variables that send clients through a gate.

use std::env;
use std::ffi::OsString;
use std::path::Path;
use std::process::Command;

use serde::{Deserialize, Serialize};

use super::proxy_url::ProxyUrl;
use super::trust::{BUNDLE_VARIABLES, Trust};
use super::{git, java, shell};

/// curl and wget read the lower case, while Go prefers the upper.
const PROXY_VARIABLES: [&str; 4] = ["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"];
/// Each of these would let some requests bypass the gate silently.
const BYPASS_VARIABLES: [&str; 4] = ["no_proxy", "NO_PROXY", "all_proxy", "ALL_PROXY"];

#[derive(Serialize, Deserialize)]
pub struct Variables {
    set: Vec<(String, OsString)>,
    unset: Vec<String>,
}

impl Variables {
    /// What most clients need. `bundle` is a PEM file that holds the gate's CA.
    pub fn common(proxy: &ProxyUrl, bundle: &Path) -> Self {
        let proxies = PROXY_VARIABLES.map(|name| (name.into(), proxy.expose().into()));
        let bundles = BUNDLE_VARIABLES.map(|name| (name.into(), bundle.into()));
        let node = ("NODE_USE_ENV_PROXY".into(), "1".into());
        Self {
            set: proxies.into_iter().chain(bundles).chain([node]).collect(),
            unset: BYPASS_VARIABLES.map(String::from).into(),
        }
    }

    /// What every client needs, fitted to this process's own environment. Writes the trust files.
    pub fn all(proxy: &ProxyUrl, trust: &Trust) -> anyhow::Result<Self> {
        let bundle = trust.bundle()?;
        // Java and Chromium get no credentials. They would send none, while the JVM prints its
        // options on stderr, and every user can read Chromium's in the list of processes.
        let address = proxy.address;
        let inherited_java = env::var_os("JAVA_TOOL_OPTIONS").unwrap_or_default();
        let java = java::options(&inherited_java, address, &trust.java_store()?);
        let chromium = format!(
            "--proxy-server=http://{address} --proxy-bypass-list=<-loopback> \
             --ignore-certificate-errors-spki-list={}",
            trust.key_hashes()
        );
        let mut variables = Self::common(proxy, &bundle);
        variables.set.extend([
            ("WGETRC".into(), trust.wgetrc(proxy, &bundle)?.into()),
            ("JAVA_TOOL_OPTIONS".into(), java),
            ("CRAWLGATE_CHROMIUM_FLAGS".into(), chromium.into()),
        ]);
        variables.set.extend(git::variables(&proxy.expose()));
        let inherited = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        variables.unset.extend(inherited.filter(|name| overrides_proxy(name)));
        Ok(variables)
    }

    pub fn apply_to(&self, command: &mut Command) {
        for (name, value) in &self.set {
            command.env(name, value);
        }
        for name in &self.unset {
            command.env_remove(name);
        }
    }

    /// Commands for a POSIX shell, one a line. The semicolons are for an `eval` without quotes,
    /// which joins the lines.
    pub fn script(&self, indent: &str) -> Vec<u8> {
        let mut script = format!("{indent}unset {};\n", self.unset.join(" ")).into_bytes();
        for (name, value) in &self.set {
            script.extend(format!("{indent}export {name}=").bytes());
            script.extend(shell::quote(value));
            script.extend(b";\n");
        }
        script
    }
}

/// Python reads the usual names in any mix of cases, and Chromium puts `auto_proxy` before them.
fn overrides_proxy(name: &str) -> bool {
    let mut usual = PROXY_VARIABLES.iter().chain(&BYPASS_VARIABLES);
    name.eq_ignore_ascii_case("auto_proxy")
        || (!usual.clone().any(|it| *it == name) && usual.any(|it| it.eq_ignore_ascii_case(name)))
}
