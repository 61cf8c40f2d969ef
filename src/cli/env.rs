//! `crawlgate env`: finds a gate, and prints the variables that send a shell's commands through it.

use std::env;
use std::io::{self, Write};
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::unix::fs::MetadataExt;
use std::path::{self, Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, anyhow};
use nix::unistd::geteuid;

use super::args::GlobalArgs;
use crate::config::{SERVICE_STATE, Secret, Settings};
use crate::run::{GateInfo, ProxyUrl, RunningGate, Trust, Variables, fetch_ca, shell};
use crate::state;
use crate::target::{Host, Origin, Scheme};
use crate::tls::{CaCertificate, ListenerClient};

#[derive(clap::Args)]
#[command(after_help = "Use it as: eval \"$(crawlgate env)\"")]
pub struct Args {
    /// Use the gate at this address or https:// URL, and trust the CA that it hands out
    #[arg(long, value_name = "HOST:PORT", value_parser = GateAddress::parse)]
    proxy: Option<GateAddress>,
    /// Put the name and password of this [[client]] into the proxy URL
    #[arg(long, value_name = "NAME")]
    client: Option<String>,
}

/// The gate that `--proxy` names.
#[derive(Clone)]
pub struct GateAddress {
    pub socket: SocketAddr,
    /// The host of an `https://` URL.
    tls_host: Option<Host>,
}

pub fn run(args: Args, global: &GlobalArgs) -> anyhow::Result<ExitCode> {
    // A running gate is found even without valid settings, so a mistyped `--set` is caught here.
    if !global.set_args.is_empty() {
        global.settings()?;
    }
    let credentials = args.client.map_or(Ok(None), |name| credentials(global, name))?;
    let (gate, trust) = match args.proxy {
        Some(named) => {
            let RunningGate { proxy, ca_pem } = RunningGate::at(named.url()?)?;
            (proxy, Trust::new(&trust_dir(None)?, &ca_pem)?)
        }
        None => {
            let (gate, dir) = published_gate(global).map_or_else(|| configured_gate(global), Ok)?;
            let mut trust = Trust::new(&trust_dir(Some(&dir))?, &gate.ca_pem)?;
            gate.cert_file.as_ref().map_or(Ok(()), |file| trust.add_roots(file))?;
            (gate.url()?, trust)
        }
    };
    if gate.tls.is_some() {
        tracing::warn!(
            "some clients, such as urllib, ignore https:// in a proxy's URL and send a password in \
             clear, and curl may need --proxy-cacert; `crawlgate run --proxy {}` covers them all",
            gate.as_argument()
        );
    }
    let proxy = ProxyUrl { credentials, ..gate };
    warn_of_missing_password(&proxy, global);
    io::stdout().write_all(&Variables::all(&proxy, &trust)?.script(""))?;
    Ok(ExitCode::SUCCESS)
}

/// The gate that runs on this user's state directory, or else the service, with its state directory.
/// The settings need not be readable, since a service's settings may hold passwords.
pub fn published_gate(global: &GlobalArgs) -> Option<(GateInfo, PathBuf)> {
    let settings = global.state_dir.is_none().then(|| global.settings().ok()).flatten();
    let is_explicit = global.state_dir.is_some()
        || settings.as_ref().is_some_and(|it| it.is_overridden("state_dir"))
        || global.config.is_some()
        || env::var_os("CRAWLGATE_CONFIG").is_some_and(|file| !file.is_empty());
    let own = global.state_dir.clone().or(settings.map(|it| it.state_dir));
    let mut dirs = own.into_iter().chain((!is_explicit).then(|| SERVICE_STATE.into()));
    dirs.find_map(|dir| Some((GateInfo::of_running_gate(&dir)?, path::absolute(dir).ok()?)))
}

/// The `crawlgate env` command line that finds the gate of `global`. It leaves out `--set`, whose
/// values may hold a secret.
pub fn invocation(global: &GlobalArgs, more_flags: &str) -> String {
    let state_dir = global.state_dir.clone().or_else(|| overridden_state_dir(global));
    let flags = [("--config", &global.config), ("--state-dir", &state_dir)];
    let flags = flags.into_iter().filter_map(|(flag, path)| {
        Some(format!(" {flag} {}", shell::shown(path::absolute(path.as_ref()?).ok()?)))
    });
    format!("eval \"$(crawlgate env{}{more_flags})\"", flags.collect::<String>())
}

/// The state directory, if `--set` changes it or the settings are not valid without `--set`.
fn overridden_state_dir(global: &GlobalArgs) -> Option<PathBuf> {
    if global.set_args.is_empty() {
        return None;
    }
    let state_dir = |global: &GlobalArgs| Some(global.settings().ok()?.state_dir);
    let from_file = state_dir(&GlobalArgs { set_args: Vec::new(), ..global.clone() });
    state_dir(global).filter(|dir| Some(dir) != from_file.as_ref())
}

pub fn credentials(global: &GlobalArgs, name: String) -> anyhow::Result<Option<(String, Secret)>> {
    let password = global.settings()?.read_password(&name, &global.set_args)?;
    if password.is_none() {
        tracing::warn!(
            "the client {name:?} has no password, so the gate will go by the crawler's address, \
             and take the first client that admits it; set `password` to select this one"
        );
    }
    Ok(password.map(|password| (name, password)))
}

/// Whether a gate with these settings refuses every caller that gives no password.
pub fn needs_password(settings: &Settings) -> bool {
    settings.clients.iter().all(|client| client.admits.needs_password())
}

/// Warns if `proxy` leads to this machine's gate, and lacks the password that the gate needs.
pub fn warn_of_missing_password(proxy: &ProxyUrl, global: &GlobalArgs) {
    if proxy.credentials.is_none()
        && published_gate(global).is_some_and(|(gate, _)| gate.address == proxy.address)
        && global.settings().is_ok_and(|settings| needs_password(&settings))
    {
        tracing::warn!(
            "every client of this gate has a password, so requests will get 407; add --client NAME"
        );
    }
}

/// The gate that the settings would start. Pointing at a closed port is better than printing
/// nothing, which would leave the crawler unchecked.
fn configured_gate(global: &GlobalArgs) -> anyhow::Result<(GateInfo, PathBuf)> {
    let settings = global.settings()?;
    let cert_file = settings.tls.cert_file.clone().filter(|_| settings.listen.is_empty());
    let listeners = if cert_file.is_some() { &settings.listen_tls } else { &settings.listen };
    let &address = (listeners.iter().find(|address| address.port() != 0))
        .context("no gate is running, and `listen` names no port; start `crawlgate serve` first")?;
    let ca = CaCertificate::open(&settings)?;
    let mut gate = GateInfo::new(address, ca.pem());
    gate.cert_file = cert_file;
    let url = gate.url()?;
    let address = url.as_argument();
    match fetch_ca(gate.address, url.tls.as_ref()) {
        Ok(served) if served == gate.ca_pem => {}
        Ok(_) => tracing::warn!(
            "the gate at {address} has another CA than {}, so HTTPS will fail; \
             name its --state-dir, or trust the CA that it hands out with --proxy {address}",
            ca.path().display()
        ),
        Err(error) => {
            tracing::warn!("no gate answers at {address}: {error}; start `crawlgate serve`");
        }
    }
    Ok((gate, settings.state_dir))
}

/// Trust files go in the gate's state directory if this user owns it, or else in the user's cache.
fn trust_dir(state_dir: Option<&Path>) -> anyhow::Result<PathBuf> {
    let is_own = |dir: &&Path| dir.metadata().is_ok_and(|it| it.uid() == geteuid().as_raw());
    let own = state_dir.filter(is_own).map(|dir| dir.join("trust"));
    let cache = (env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute()))
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .map(|dir| dir.join("crawlgate/trust"));
    (own.into_iter().chain(cache).find(|dir| state::prepare(dir).is_ok()))
        .context("there is no folder to write trust files to; name one with XDG_CACHE_HOME")
}

impl GateAddress {
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        let hint = "write it as in 10.0.0.5:3128 or https://gate.example:3129";
        let text = text.trim_end_matches('/');
        let (authority, tls_host) = match text.strip_prefix("https://") {
            Some(authority) => {
                let origin = Origin::parse(Scheme::Https, authority);
                let Origin { host, port, .. } =
                    origin.map_err(|error| anyhow!("{error}; {hint}"))?;
                (format!("{host}:{port}"), Some(host))
            }
            None => (text.trim_start_matches("http://").into(), None),
        };
        let found = authority.to_socket_addrs().map_err(|error| anyhow!("{error}; {hint}"))?;
        let socket = found.min_by_key(SocketAddr::is_ipv6);
        Ok(Self { socket: socket.with_context(|| format!("it has no address; {hint}"))?, tls_host })
    }

    /// The gate's URL, without credentials. Under TLS, `SSL_CERT_FILE` may name the issuer of the
    /// gate's certificate, or the certificate itself.
    pub fn url(&self) -> anyhow::Result<ProxyUrl> {
        let ca_file = env::var_os("SSL_CERT_FILE").filter(|it| !it.is_empty()).map(PathBuf::from);
        let tls = self.tls_host.as_ref().map(|host| ListenerClient::new(host, ca_file.as_deref()));
        Ok(ProxyUrl { address: self.socket, credentials: None, tls: tls.transpose()? })
    }
}
