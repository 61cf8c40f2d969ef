//! `crawlgate serve`.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::Path;
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::args::GlobalArgs;
use super::env;
use crate::config::Settings;
use crate::daemon::{self, BackgroundStderr, Daemon, Listener, Stderr, systemd};
use crate::gate::ListenerKind;
use crate::run::{GateInfo, Trust, Variables};

const ANNOUNCE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, clap::Args)]
pub struct Args {
    /// Listen here in place of the `listen` setting; may be repeated
    #[arg(long, value_name = "ADDR")]
    listen: Vec<SocketAddr>,
}

pub fn run(args: Args, global: &GlobalArgs) -> anyhow::Result<ExitCode> {
    let settings = args.settings(global)?;
    let listeners = Listener::all(&settings)?;
    let _stderr = BackgroundStderr::start()?;
    systemd::warn_of_unused_addresses(&settings, &listeners);
    daemon::runtime()?.block_on(serve(settings, listeners, args, global.clone()))?;
    Ok(ExitCode::SUCCESS)
}

impl Args {
    fn settings(&self, global: &GlobalArgs) -> anyhow::Result<Settings> {
        let mut settings = global.settings_with_secrets()?;
        if !self.listen.is_empty() {
            settings.listen.clone_from(&self.listen);
            settings.validate()?;
        }
        Ok(settings)
    }
}

async fn serve(
    settings: Settings,
    listeners: Vec<Listener>,
    args: Args,
    global: GlobalArgs,
) -> anyhow::Result<()> {
    // Before anybody is told that the gate is ready, and so may signal it.
    let (sender, commands) = mpsc::channel(1);
    daemon::forward_signals(&sender)?;

    let addresses: Vec<_> =
        listeners.iter().filter(|it| !it.isolated).map(|it| (it.address, it.kind)).collect();
    let state_dir = settings.state_dir.clone();
    let daemon = Daemon::start_with_admin(settings, listeners, sender).await?;
    daemon::raise_descriptor_limit(&daemon.gate.config.load().settings.limits);
    let info = publish_info(&daemon, &addresses, &state_dir);
    announce(&daemon, announcement(&daemon, &addresses, info.as_ref(), &global)).await;

    daemon.run(commands, move || args.settings(&global)).await;
    info.inspect(|info| info.unpublish(&state_dir));
    daemon.stop().await;
    Ok(())
}

/// Lets `env` and `run` find this gate.
fn publish_info(
    daemon: &Daemon,
    addresses: &[(SocketAddr, ListenerKind)],
    state_dir: &Path,
) -> Option<GateInfo> {
    let (address, _) = addresses.iter().find(|(_, kind)| *kind == ListenerKind::Proxy)?;
    let info = GateInfo::new(*address, daemon.proxy.authority().pem());
    if let Err(error) = info.publish(state_dir) {
        tracing::warn!(
            "`crawlgate env` may not find this gate in {}: {error}",
            state_dir.display()
        );
    }
    Some(info)
}

fn announcement(
    daemon: &Daemon,
    addresses: &[(SocketAddr, ListenerKind)],
    info: Option<&GateInfo>,
    global: &GlobalArgs,
) -> Vec<u8> {
    let settings = &daemon.gate.config.load().settings;
    let ca_path = daemon.proxy.authority().path().display();
    let mut text = String::new();
    for (address, kind) in addresses {
        text += &match kind {
            ListenerKind::Proxy => format!("crawlgate is listening on http://{address}\n"),
            ListenerKind::Transparent => format!("Redirected traffic is taken on {address}\n"),
        };
    }
    if let Some(address) = settings.admin.listen {
        text += &format!("Status page and metrics: http://{address}\n");
    }
    text += &format!("CA certificate: {ca_path}\nAudit log: {}\n", settings.audit_path().display());
    let mut text = text.into_bytes();
    if let Some(info) = info {
        let trust_dir = settings.state_dir.join("trust");
        let bundle = Trust::new(&trust_dir, &info.ca_pem).and_then(|trust| trust.bundle());
        // The CA alone does for all but `tunnel` sites.
        let bundle = bundle.unwrap_or_else(|_| daemon.proxy.authority().path().into());
        text.extend(b"\nPoint a crawler at it:\n");
        text.extend(Variables::common(&info.address.into(), &bundle).script("  "));
        let all = env::invocation(global);
        text.extend(format!("\nOr, to cover wget, Java and Chromium too:\n  {all}\n").bytes());
    }
    text
}

/// A gate whose output nobody reads serves all the same.
async fn announce(daemon: &Daemon, text: Vec<u8>) {
    // Where stdout is the audit log, it holds nothing else.
    if daemon.gate.config.load().settings.audit_path().as_os_str() == "-" {
        let _ = Stderr.write_all(&text);
        return;
    }
    // Not a blocking task, for which the runtime would wait at exit.
    let (written, done) = oneshot::channel();
    thread::spawn(move || written.send(io::stdout().write_all(&text)));
    let _ = timeout(ANNOUNCE_TIMEOUT, done).await;
}
