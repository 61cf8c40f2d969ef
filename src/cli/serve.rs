//! `crawlgate serve`.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::Path;
use std::process::ExitCode;

use tokio::signal::unix::{SignalKind, signal};
use tokio::time::interval;

use super::args::GlobalArgs;
use super::env;
use crate::config::Settings;
use crate::daemon::{self, Daemon, Listener, systemd};
use crate::gate::ListenerKind;
use crate::run::{GateInfo, Trust, Variables};

#[derive(clap::Args)]
pub struct Args {
    /// Listen here in place of the `listen` setting; may be repeated
    #[arg(long, value_name = "ADDR")]
    listen: Vec<SocketAddr>,
}

pub fn run(args: Args, global: &GlobalArgs) -> anyhow::Result<ExitCode> {
    let settings = args.settings(global)?;
    let listeners = Listener::all(&settings)?;
    daemon::log_to_stderr(tracing::Level::INFO);
    systemd::warn_of_unused_addresses(&settings, &listeners);
    daemon::runtime()?.block_on(serve(settings, listeners, global, || args.settings(global)))?;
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
    global: &GlobalArgs,
    read_settings: impl Fn() -> anyhow::Result<Settings>,
) -> anyhow::Result<()> {
    // Before anybody is told that the gate is ready, and so may signal it.
    let mut hangup = signal(SignalKind::hangup())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;

    let addresses: Vec<_> =
        listeners.iter().filter(|it| !it.isolated).map(|it| (it.address, it.kind)).collect();
    let state_dir = settings.state_dir.clone();
    let daemon = Daemon::start_with_admin(settings, listeners).await?;
    daemon::raise_descriptor_limit(&daemon.gate.config.load().settings.limits);
    let info = publish_info(&daemon, &addresses, &state_dir);
    // A gate whose output nobody reads serves all the same.
    let _ = announce(&daemon, &addresses, info.as_ref(), global);
    systemd::ready(&daemon);

    let mut pulse = interval(systemd::pulse());
    loop {
        tokio::select! {
            _ = pulse.tick() => systemd::alive(&daemon),
            _ = hangup.recv() => reload(&daemon, &read_settings),
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
        }
    }
    systemd::stopping();
    info.inspect(|info| info.unpublish(&state_dir));
    daemon.stop().await;
    Ok(())
}

fn reload(daemon: &Daemon, read_settings: impl Fn() -> anyhow::Result<Settings>) {
    systemd::reloading();
    match read_settings().and_then(|settings| daemon.reload(settings)) {
        Ok(deferred) if deferred.is_empty() => tracing::info!("reloaded the settings"),
        Ok(deferred) => {
            tracing::warn!("reloaded the settings; these need a restart: {}", deferred.join(", "));
        }
        Err(error) => {
            tracing::error!("the old settings stay: {error:#}");
            // logrotate sends the same signal, and must not depend on the state of the file.
            if let Err(error) = daemon.gate.audit.reopen() {
                tracing::error!("{error}");
            }
        }
    }
    systemd::ready(daemon);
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

fn announce(
    daemon: &Daemon,
    addresses: &[(SocketAddr, ListenerKind)],
    info: Option<&GateInfo>,
    global: &GlobalArgs,
) -> io::Result<()> {
    let audit_path = daemon.gate.config.load().settings.audit_path();
    let ca_path = daemon.proxy.authority().path().display();
    let mut text = String::new();
    for (address, kind) in addresses {
        text += &match kind {
            ListenerKind::Proxy => format!("crawlgate is listening on http://{address}\n"),
            ListenerKind::Transparent => format!("Redirected traffic is taken on {address}\n"),
        };
    }
    if let Some(address) = daemon.gate.config.load().settings.admin.listen {
        text += &format!("Status page and metrics: http://{address}\n");
    }
    text += &format!("CA certificate: {ca_path}\nAudit log: {}\n", audit_path.display());
    let mut text = text.into_bytes();
    if let Some(info) = info {
        let trust_dir = daemon.gate.config.load().settings.state_dir.join("trust");
        let bundle = Trust::new(&trust_dir, &info.ca_pem).and_then(|trust| trust.bundle());
        // The CA alone does for all but `tunnel` sites.
        let bundle = bundle.unwrap_or_else(|_| daemon.proxy.authority().path().into());
        text.extend(b"\nPoint a crawler at it:\n");
        text.extend(Variables::common(info.address, &bundle).script("  "));
        let all = env::invocation(global);
        text.extend(format!("\nOr, to cover wget, Java and Chromium too:\n  {all}\n").bytes());
    }
    // Where stdout is the audit log, it holds nothing else.
    match audit_path.as_os_str() == "-" {
        true => io::stderr().write_all(&text),
        false => io::stdout().write_all(&text),
    }
}
