//! `crawlgate run`: runs the command behind a gate, and prints a summary. The gate is a private one,
//! unless `--proxy` or the inherited variables name one that is running.

use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};
use std::path::{self, Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, ensure};
use clap::builder::PossibleValue;
use clap::{ValueEnum, value_parser};
use http::HeaderValue;
use jiff::Timestamp;

use super::args::{CacheArgs, GlobalArgs, PolicyArgs};
use super::audit;
use super::env::{self, GateAddress};
use super::output::say;
use crate::config::{self, Settings};
use crate::daemon::{self, BackgroundStderr, Daemon, Role, Stderr};
use crate::policy::address::ISOLATED_CALLER;
use crate::policy::pacing::PaceSubresources;
use crate::policy::pattern::OriginPattern;
use crate::policy::usage::Purpose;
use crate::run::{
    self, Confinement, Counter, Crawler, Ended, GateInfo, HiddenFiles, Inherited, NeverStarted,
    Plan, ProxyUrl, RunFolder, RunningGate, Trust, Variables, shell,
};
use crate::{proxy, sys};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    policy: PolicyArgs,
    /// Send this User-Agent in place of the command's own
    #[arg(long, value_name = "UA", value_parser = user_agent)]
    user_agent: Option<HeaderValue>,
    /// Say what the crawl is for, so that pages which opt out of that use are refused; may be
    /// repeated
    #[arg(long = "purpose", value_name = "PURPOSE")]
    purposes: Vec<Purpose>,
    /// Send the command's direct connections to this port through the gate, like those to 80 and
    /// 443, except on loopback; may be repeated
    #[arg(long = "port", value_name = "PORT", value_parser = value_parser!(u16).range(1..))]
    ports: Vec<u16>,
    /// Block every connection that does not go through the gate, and hide the gate's files from the
    /// command
    #[arg(long)]
    isolate: bool,
    /// Only set the proxy variables, and leave direct connections unchecked; for a command that
    /// uses sudo or is a snap
    #[arg(long, conflicts_with_all = ["isolate", "ports"])]
    no_capture: bool,
    /// Neither check nor pace the traffic to this host, which is one of the crawler's own services,
    /// such as an API; may be repeated
    #[arg(long, value_name = "HOST[:PORT]", value_parser = passthrough)]
    passthrough: Vec<OriginPattern>,
    /// Use the running gate at this address or https:// URL, in place of a private one; that gate's
    /// settings and audit log apply
    #[arg(long, value_name = "HOST:PORT", value_parser = GateAddress::parse)]
    proxy: Option<GateAddress>,
    /// Let whatever a page loads skip pacing.delay, however much and however late; the site's
    /// Crawl-delay still applies
    #[arg(long)]
    browser: bool,
    #[command(flatten)]
    cache: CacheArgs,
    /// Write the audit log here [default: a new folder under `runs` in the state directory]
    #[arg(long, value_name = "FILE")]
    audit: Option<PathBuf>,
    /// Show no live counts and no summary, only warnings
    #[arg(long, short)]
    quiet: bool,
    /// The crawler and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

pub fn run(args: Args, global: &GlobalArgs) -> anyhow::Result<ExitCode> {
    args.cache.check_command(&args.command)?;
    if let Some(address) = &args.proxy {
        return args.run_with_running_gate(args.named_gate(address, global)?, global);
    }
    // To learn what the inherited variables name, the run would have to contact it.
    if args.cache.offline || global.private_settings().is_ok_and(|settings| settings.is_offline()) {
        return args.run_with_private_gate(Ok(Inherited::Nothing), global);
    }
    let is_published = |gate: &GateInfo| {
        env::published_gate(global).is_some_and(|(published, _)| published.ca_pem == gate.ca_pem)
    };
    match Inherited::find(|gate| gate.is_trusted() || is_published(gate)) {
        Ok(Inherited::Gate(gate)) if !args.needs_private_gate(global) => {
            args.run_with_running_gate(gate, global)
        }
        inherited => args.run_with_private_gate(inherited, global),
    }
}

impl Args {
    fn run_with_private_gate(
        &self,
        inherited: anyhow::Result<Inherited>,
        global: &GlobalArgs,
    ) -> anyhow::Result<ExitCode> {
        let mut settings = self.settings(global)?;
        let parent = settings.upstream.parent.clone();
        let is_offline = settings.is_offline();
        if parent.is_none() && !is_offline {
            settings.upstream.inherited = inherited?.own_proxies()?;
            settings.validate()?;
        }
        let crawler = Crawler::prepare(self.plan(), None)?;
        let stderr = BackgroundStderr::start()?;
        let folder = RunFolder::make(&settings.state_dir)?;
        if !is_offline {
            warn_of_separate_pace(&settings, global);
        }
        let audit_log = settings.audit.path.get_or_insert_with(|| folder.audit_log()).clone();
        let mut hidden = self.hidden_files(global);
        hidden.hide([audit_log.clone()]);
        hidden.keep(folder.trust_dir());

        let counter = Arc::new(Counter::start()?);
        let began = Timestamp::now();
        let port = (!self.isolate).then(|| crawler.proxy());
        let role = Role::Run { observer: counter.clone(), port };
        let ending = daemon::runtime()?.block_on(async {
            let daemon = Daemon::start(settings, Vec::new(), role).await?;
            let crawl = async {
                let trust = Trust::new(&folder.trust_dir(), daemon.proxy().authority().pem())?;
                let mut variables = Variables::all(&crawler.proxy().into(), &trust)?;
                parent.inspect(|parent| variables.keep_parent(parent));
                let running =
                    match crawler.start(&variables, &hidden, |it| daemon.proxy().serve(it))? {
                        Ok(running) => running,
                        Err(never_started) => return Ok(Err(never_started)),
                    };
                // The command must not inherit the raised limit: select() breaks on high descriptors.
                daemon::raise_descriptor_limit(&daemon.settings().limits);
                let status = || {
                    let counts = counter.counts().headline();
                    let waiting = daemon.waiting_requests();
                    (!self.quiet).then(|| format!(" crawlgate: {counts}, {waiting} waiting "))
                };
                anyhow::Ok(Ok((running.wait(status).await?, daemon.proxy().accepted())))
            };
            let ending = crawl.await;
            let head = daemon.stop().await;
            ending.map(|ending| (ending, head))
        });
        stderr.finish();
        let (ending, head) = ending?;
        let (ended, connections) = match ending {
            Ok(ending) => ending,
            Err(never_started) => {
                folder.discard();
                return Ok(report(never_started));
            }
        };
        let path = shell::shown(&audit_log);
        let report = self.report_command(&folder, global);
        let log = format!("Audit log: {path}\nLog head: {head}\nReport: {report}\n");
        let mut summary = counter.summary();
        if counter.counts().has_observed() && !self.quiet {
            summary += &audit::cost_of_enforcing(&audit_log, began);
        }
        summary.extend(counter.counts().offline_advice().filter(|_| is_offline));
        self.print_summary(&summary, &ended, &log);
        warn_if_unused(&counter, &ended, connections);
        Ok(run::exit_code(ended.status).into())
    }

    fn run_with_running_gate(
        &self,
        gate: RunningGate,
        global: &GlobalArgs,
    ) -> anyhow::Result<ExitCode> {
        env::warn_of_missing_password(&gate.proxy, global);
        let address = gate.proxy.address;
        let parent = gate.as_parent();
        let source = (self.isolate && address.ip().to_canonical().is_loopback())
            .then_some(ISOLATED_CALLER.into());
        ensure!(
            source.is_none() || address.is_ipv4(),
            "--isolate cannot keep the command off loopback behind the gate at {address}; give \
             --proxy its IPv4 address, or add --audit FILE for a private gate"
        );
        // For a gate that takes TLS, the command gets a plain port of the run's, which adds the TLS.
        let ProxyUrl { credentials, tls, .. } = gate.proxy;
        let crawler = Crawler::prepare(self.plan(), tls.is_none().then_some(address))?;
        let stderr = BackgroundStderr::start()?;
        let trust_dir = tempfile::Builder::new().prefix("crawlgate-").tempdir();
        let trust_dir = trust_dir.context("cannot make a folder for trust files; check TMPDIR")?;
        let trust = Trust::new(trust_dir.path(), &gate.ca_pem)?;
        let local = ProxyUrl { address: crawler.proxy(), credentials, tls: None };
        let variables = Variables::all(&local, &trust)?;
        let hidden = self.hidden_files(global);
        let ending = daemon::runtime()?.block_on(async {
            let relay =
                |connections| drop(tokio::spawn(proxy::relay_to(parent, tls, source, connections)));
            anyhow::Ok(match crawler.start(&variables, &hidden, relay)? {
                Ok(running) => {
                    sys::process::raise_descriptor_limit();
                    Ok(running.wait(|| None).await?)
                }
                Err(never_started) => Err(never_started),
            })
        });
        stderr.finish();
        Ok(ending?.map_or_else(report, |ended| {
            let client = self.policy.client.iter().map(|name| format!(" --client {name}"));
            let headline = format!(
                "used the gate at {address}, whose audit log has the requests and any refusals\n\
                 Report, on that gate's machine: crawlgate audit report{}\n",
                client.collect::<String>()
            );
            self.print_summary(&headline, &ended, "");
            run::exit_code(ended.status).into()
        }))
    }

    /// The gate that `--proxy` names.
    fn named_gate(&self, named: &GateAddress, global: &GlobalArgs) -> anyhow::Result<RunningGate> {
        let address = named.socket;
        // Under --isolate, the run opens the port inside, and the gate's settings pass it through.
        let opens_ports = self.isolate && self.passthrough.iter().all(|it| it.port.is_some());
        let flag = self.private_gate_flag().filter(|&flag| flag != "--passthrough" || !opens_ports);
        if let Some(flag) = flag {
            anyhow::bail!(
                "{flag} needs a private gate; leave out --proxy, or change the settings of the \
                 gate at {address}"
            );
        }
        let client = self.policy.client.clone();
        let credentials = client.map_or(Ok(None), |name| env::credentials(global, name))?;
        if let Some(name) = run::own_proxy_variable(address) {
            tracing::warn!(
                "{name} is not used: the gate at {address} uses no proxy but its upstream.parent"
            );
        }
        RunningGate::at(ProxyUrl { credentials, ..named.url()? })
    }

    /// Whether the flags ask for more than an inherited gate would give.
    fn needs_private_gate(&self, global: &GlobalArgs) -> bool {
        self.private_gate_flag().is_some()
            || self.policy.client.is_some()
            || global.config.is_some()
            || global.state_dir.is_some()
            || !global.set_args.is_empty()
    }

    /// A flag that changes what the gate does, which a running gate cannot follow.
    fn private_gate_flag(&self) -> Option<&'static str> {
        let flags = [
            ("--agent", !self.policy.agents.is_empty()),
            ("--user-agent", self.user_agent.is_some()),
            ("--purpose", !self.purposes.is_empty()),
            ("--browser", self.browser),
            ("--offline", self.cache.offline),
            ("--cache", self.cache.is_given()),
            ("--audit", self.audit.is_some()),
            ("--passthrough", !self.passthrough.is_empty()),
        ];
        flags.into_iter().find_map(|(flag, is_given)| is_given.then_some(flag))
    }

    fn plan(&self) -> Plan<'_> {
        let confinement = match (self.isolate, self.no_capture) {
            (true, _) => Confinement::Isolate,
            (false, true) => Confinement::None,
            (false, false) => Confinement::Capture,
        };
        Plan {
            command: &self.command,
            confinement,
            ports: &self.ports,
            passthrough: &self.passthrough,
        }
    }

    fn settings(&self, global: &GlobalArgs) -> anyhow::Result<Settings> {
        ensure!(
            self.audit.as_deref() != Some(Path::new("-")),
            "stdout belongs to the command; give --audit a file"
        );
        let mut settings = self.policy.settings(global)?;
        settings.change_clients(|client| {
            if let Some(user_agent) = &self.user_agent {
                client.user_agent = Some(user_agent.clone());
            }
            if !self.purposes.is_empty() {
                client.purposes = self.purposes[..].into();
            }
            if self.browser {
                client.pace_subresources = PaceSubresources::CrawlDelay;
            }
        });
        self.cache.apply(&mut settings);
        if self.cache.is_given() && settings.clients.iter().any(|it| !it.page_cache) {
            tracing::warn!(
                "no page is stored or served, since this --client has page_cache = false"
            );
        }
        settings.passthrough.clone_from(&self.passthrough);
        settings.listen.clear();
        settings.listen_tls.clear();
        (settings.tls.cert_file, settings.tls.key_file) = (None, None);
        settings.transparent.clear();
        settings.admin.listen = None;
        // An isolated command cannot reach the machine's loopback, and the gate must not offer a way.
        settings.upstream.allow_loopback &= !self.isolate;
        settings.audit.path = self.audit.as_ref().map(path::absolute).transpose()?;
        Ok(settings)
    }

    /// The state, the pages and the keys that the settings name, which an isolated command must not touch.
    fn hidden_files(&self, global: &GlobalArgs) -> HiddenFiles {
        let mut files = HiddenFiles::default();
        // The settings are read again, because the run's own have lost the other clients' keys.
        if let Some(Ok(settings)) = self.isolate.then(|| global.private_settings()) {
            files.hide(settings.key_files());
            files.hide(settings.page_cache.dir);
            files.hide(settings.audit.path);
            let dirs = [
                Some(settings.state_dir),
                settings.file_state_dir,
                config::default_state_dir().ok(),
            ];
            for dir in dirs.into_iter().flatten() {
                files.keep(dir.join("ca.pem"));
                files.hide([dir]);
            }
        }
        files
    }

    /// The command that reports on this run alone.
    fn report_command(&self, folder: &RunFolder, global: &GlobalArgs) -> String {
        let source = match &self.audit {
            Some(path) => shell::shown(Path::new(".").join(path)),
            None if folder.is_newest() => format!("--last-run{}", global.location_flags()),
            None => shell::shown(folder.path()),
        };
        format!("crawlgate audit report {source}")
    }

    fn print_summary(&self, head: &str, ended: &Ended, foot: &str) {
        if !self.quiet {
            // The command may have left its last line open, as Ctrl-C does.
            let gap = if io::stderr().is_terminal() { "\n" } else { "" };
            let forbidden = (ended.capture_forbidden.iter())
                .map(|why| format!("Direct connections were not captured, since {why}\n"))
                .collect::<String>();
            let summary = format!("{gap}crawlgate: {head}{}{forbidden}{foot}", ended.unchecked);
            let _ = Stderr.write_all(summary.as_bytes());
        }
        ended.unchecked.warning().inspect(|warning| tracing::warn!("{warning}"));
    }
}

impl ValueEnum for Purpose {
    fn value_variants<'a>() -> &'a [Self] {
        &Self::ALL
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(self.as_str().into())
    }
}

fn user_agent(text: &str) -> anyhow::Result<HeaderValue> {
    config::parse_user_agent(text).with_context(|| format!("give {}", config::USER_AGENT_FORM))
}

fn passthrough(text: &str) -> anyhow::Result<OriginPattern> {
    let pattern = OriginPattern::parse(text).context(
        "write a host with an optional port, as in api.example, '*.example' or localhost:6379",
    )?;
    ensure!(
        !pattern.host.is_open_ended(),
        "it also matches names that anyone can register; name the domains instead"
    );
    Ok(pattern)
}

fn report(NeverStarted { exit_code, message }: NeverStarted) -> ExitCode {
    message.inspect(|message| say(format_args!("{message}")));
    exit_code.into()
}

/// Gates share a pace only through one state directory or a fleet, and the service has its own.
fn warn_of_separate_pace(settings: &Settings, global: &GlobalArgs) {
    let is_apart = |dir: &Path| dir.canonicalize().ok() != settings.state_dir.canonicalize().ok();
    if settings.fleet.url.is_none()
        && let Some((gate, _)) = env::published_gate(global).filter(|(_, dir)| is_apart(dir))
        && let Ok(address) = gate.url().map(|url| url.as_argument())
    {
        tracing::warn!(
            "this run does not share its pacing with the gate at {address}, so a site that both \
             visit may be asked twice as often; to use that gate, add --proxy {address}"
        );
    }
}

/// A run in which the gate saw no request has most likely not done what its user thinks.
fn warn_if_unused(counter: &Counter, ended: &Ended, connections: u64) {
    let counts = counter.counts();
    let explanation = match ended.confinement {
        _ if !counts.is_empty() => return,
        _ if counts.has_failed_handshakes() => {
            ", because the command's TLS handshakes with it failed"
        }
        _ if connections > 0 => {
            ", though the command connected to it; see the command's own errors"
        }
        Confinement::Isolate => {
            ", and --isolate let nothing else out; a client that ignores proxies must ask for sites \
             by name, and needs --port for ports other than 80 and 443, and --passthrough \
             HOST:PORT for a service"
        }
        Confinement::Capture if ended.unchecked.is_empty() => {
            ", and the command made no other connection"
        }
        Confinement::Capture => {
            "; if the command fetched anything, it went unchecked: name the site's port with --port, \
             or for a site on loopback have the command use the proxy variables"
        }
        Confinement::None => {
            "; if the command fetched anything, it ignored the proxy settings and went \
             unchecked: run it with --isolate"
        }
    };
    tracing::warn!("no request came through the gate{explanation}");
}
