//! `crawlgate serve`: starts the gate, says how to reach it, and serves until it is told to stop.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::args::{CacheArgs, GlobalArgs};
use super::env;
use crate::config::Settings;
use crate::daemon::{self, BackgroundStderr, Daemon, Listener, Role, Stderr};
use crate::proxy::PortKind;
use crate::run::{GateInfo, Trust, Variables};

const ANNOUNCE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, clap::Args)]
// No command follows the flags, so a word after `--cache` can only be its duration.
#[command(mut_arg("cache", |flag| flag.require_equals(false)))]
pub struct Args {
    /// Listen here in place of the `listen` setting; may be repeated
    #[arg(long, value_name = "ADDR")]
    listen: Vec<SocketAddr>,
    #[command(flatten)]
    cache: CacheArgs,
}

pub fn run(args: Args, global: &GlobalArgs) -> anyhow::Result<ExitCode> {
    let settings = args.settings(global)?;
    let listeners = Listener::all(&settings)?;
    let _stderr = BackgroundStderr::start()?;
    let reachable = listeners.iter().filter(|it| !it.isolated);
    let addresses: Vec<_> = reachable.map(|it| (it.address, it.kind)).collect();
    for (key, wanted) in [("listen", &settings.listen), ("listen_tls", &settings.listen_tls)] {
        let is_bound = |address| addresses.iter().any(|(bound, _)| bound == address);
        for address in wanted.iter().filter(|address| address.port() != 0 && !is_bound(*address)) {
            tracing::warn!(
                "not listening on {address}, since systemd supplies the sockets; \
                 make `{key}` agree with ListenStream= in crawlgate.socket"
            );
        }
    }
    let state_dir = settings.state_dir.clone();
    daemon::runtime()?.block_on(async {
        // Signals are caught before anybody is told that the gate is ready, and so may send one.
        let (sender, commands) = mpsc::channel(1);
        daemon::forward_signals(sender.clone())?;
        let daemon = Daemon::start(settings, listeners, Role::Serve(sender)).await?;
        daemon::raise_descriptor_limit(&daemon.settings().limits);

        let info = gate_info(&daemon, &addresses);
        if let Some(Err(error)) = info.as_ref().map(|info| info.publish(&state_dir)) {
            let dir = state_dir.display();
            tracing::warn!("`crawlgate env` may not find this gate in {dir}: {error}");
        }
        announce(&daemon, announcement(&daemon, &addresses, info.as_ref(), global)).await;

        let global = global.clone();
        daemon.run(commands, move || args.settings(&global)).await;
        info.inspect(|info| info.unpublish(&state_dir));
        daemon.stop().await;
        Ok(ExitCode::SUCCESS)
    })
}

impl Args {
    fn settings(&self, global: &GlobalArgs) -> anyhow::Result<Settings> {
        let mut settings = global.settings_with_secrets()?;
        self.cache.apply(&mut settings);
        if !self.listen.is_empty() {
            settings.listen.clone_from(&self.listen);
            settings.validate()?;
        }
        Ok(settings)
    }
}

/// Describes the first plain proxy port, or else the first that takes TLS.
fn gate_info(daemon: &Daemon, addresses: &[(SocketAddr, PortKind)]) -> Option<GateInfo> {
    let first = |wanted| {
        let &(address, _) = addresses.iter().find(|(_, kind)| *kind == wanted)?;
        Some(GateInfo::new(address, daemon.proxy().authority().pem()))
    };
    first(PortKind::Proxy).or_else(|| {
        let mut info = first(PortKind::TlsProxy)?;
        info.cert_file.clone_from(&daemon.settings().tls.cert_file);
        Some(info)
    })
}

fn announcement(
    daemon: &Daemon,
    addresses: &[(SocketAddr, PortKind)],
    info: Option<&GateInfo>,
    global: &GlobalArgs,
) -> Vec<u8> {
    let settings = daemon.settings();
    let ca_path = daemon.proxy().authority().path();
    let mut text = String::new();
    for (address, kind) in addresses {
        text += &match kind {
            PortKind::Proxy => format!("crawlgate is listening on http://{address}\n"),
            PortKind::TlsProxy => format!("crawlgate is listening on https://{address}\n"),
            PortKind::Transparent => format!("Redirected traffic is taken on {address}\n"),
        };
    }
    if let Some(address) = settings.admin.listen {
        text += &format!("Status page and metrics: http://{address}\n");
    }
    text += &format!("CA certificate: {}\n", ca_path.display());
    text += &format!("Audit log: {}\n", settings.audit_path().display());
    let mut text = text.into_bytes();
    let needs_password = env::needs_password(&settings);
    let all = env::invocation(global, if needs_password { " --client NAME" } else { "" });
    if info.is_some_and(|info| needs_password || info.cert_file.is_some()) {
        text.extend(format!("\nPoint a crawler at it:\n  {all}\n").bytes());
    } else if let Some(info) = info {
        let trust_dir = settings.state_dir.join("trust");
        let bundle = Trust::new(&trust_dir, &info.ca_pem).and_then(|trust| trust.bundle());
        // If no bundle can be written, the CA alone is enough for all but `tunnel` sites.
        let bundle = bundle.unwrap_or_else(|_| ca_path.into());
        text.extend(b"\nPoint a crawler at it:\n");
        text.extend(Variables::common(&info.address.into(), &bundle).script("  "));
        text.extend(format!("\nOr, to cover wget, Java and Chromium too:\n  {all}\n").bytes());
    }
    text
}

/// Prints `text`, but waits only briefly, so that a gate whose output nobody reads still serves.
async fn announce(daemon: &Daemon, text: Vec<u8>) {
    // When the audit log goes to stdout, nothing else may.
    if daemon.settings().audit_path().as_os_str() == "-" {
        let _ = Stderr.write_all(&text);
        return;
    }
    // A plain thread writes, because the runtime would wait for a blocking task at exit.
    let (written, done) = oneshot::channel();
    thread::spawn(move || written.send(io::stdout().write_all(&text)));
    let _ = timeout(ANNOUNCE_TIMEOUT, done).await;
}
