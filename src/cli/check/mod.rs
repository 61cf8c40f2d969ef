//! `crawlgate check`: the verdict on URLs, without requesting them.
//!
//! [`input`] reads the URLs in batches. Each is judged by the site's own files, by a robots.txt on
//! disk, or with `--live` by the running gate, and [`print`] writes the result.

mod input;
mod print;

use std::io::Read;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Context;
use bytes::Bytes;
use http::HeaderValue;

use self::input::for_each_batch;
use self::print::{Format, Printer};
use super::args::{GlobalArgs, PolicyArgs};
use super::control::running_gate;
use super::output::warn;
use crate::admin::ExplainParams;
use crate::codings::Codings;
use crate::daemon;
use crate::digest::Sha256;
use crate::gate::{ConfigSnapshot, Preview, Query};
use crate::overrides::OverrideSources;
use crate::pacing::Pacer;
use crate::policy::entry::Resource;
use crate::policy::file::PolicyFile;
use crate::robots::{self, MAX_SIZE};
use crate::robots_cache::RobotsCache;
use crate::target::Target;
use crate::text::lossy;

#[derive(clap::Args)]
pub struct Args {
    /// The URLs to check; `-` reads them from stdin, one per line
    #[arg(required = true, value_name = "URL")]
    urls: Vec<String>,
    #[command(flatten)]
    policy: PolicyArgs,
    /// The crawler's User-Agent header, which names the agent if none is configured
    #[arg(long, value_name = "UA", value_parser = header_value)]
    user_agent: Option<HeaderValue>,
    /// Use this robots.txt, and contact no site
    #[arg(long, value_name = "FILE")]
    robots: Option<PathBuf>,
    /// Ask the running gate, which adds the wait; it fetches nothing, so an origin can be unknown
    #[arg(long, conflicts_with = "robots")]
    live: bool,
    /// One JSON object per URL, with the field names of the audit log
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args, global: &GlobalArgs) -> anyhow::Result<ExitCode> {
    daemon::log_to_stderr(tracing::Level::WARN);
    let mut printer = Printer::new(if args.json { Format::Json } else { Format::Text });
    match args.live {
        true => ask_gate(&args, global, &mut printer)?,
        false => ask_sites(&args, global, &mut printer)?,
    }
    Ok(printer.status().into())
}

fn ask_gate(args: &Args, global: &GlobalArgs, printer: &mut Printer) -> anyhow::Result<()> {
    let mut gate = running_gate(global)?;
    let params = ExplainParams {
        url: String::new(),
        client: args.policy.client.clone(),
        agents: args.policy.agents.clone(),
        user_agent: args.user_agent.as_ref().map(|it| lossy(it.as_bytes()).into()),
    };
    for_each_batch(&args.urls, |input| {
        let mut ask = |urls: Vec<String>| {
            gate.preview(
                urls.into_iter().map(|url| ExplainParams { url, ..params.clone() }).collect(),
            )
        };
        let is_refused = |url: &str| {
            matches!(ask(vec![url.into()]).as_deref(), Ok([Preview::Known { wait_ms: None, .. }]))
        };
        let previews = match input.into_urls(is_refused) {
            Ok(urls) => ask(urls)?,
            Err(error) => vec![*error],
        };
        previews.iter().try_for_each(|it| printer.preview(it))?;
        Ok(printer.flush()?)
    })
}

fn ask_sites(args: &Args, global: &GlobalArgs, printer: &mut Printer) -> anyhow::Result<()> {
    let settings = args.policy.settings(global)?;
    let overrides = OverrideSources::read(&settings.state_dir, settings.file_state_dir.as_deref())?;
    let file = args.robots.as_deref().map(read_robots).transpose()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    // The command has a cache of its own, so it reports what the site says now and touches no
    // state.
    let cache = Arc::new(RobotsCache::new(&settings, None));
    let pacer = Pacer::new(settings.limits.robots_fetches, None, None);
    let config = ConfigSnapshot::new(settings, &[])?;
    config.apply_overrides(overrides.in_force());
    let client = config.settings.clients.first().context("the settings leave no client")?;

    let explain = |url: Target| {
        let query = Query {
            client: client.clone(),
            caller: Ipv4Addr::LOCALHOST.into(),
            url,
            user_agent: args.user_agent.clone(),
        };
        match &file {
            Some(file) => query.by_file(&config, file),
            None => runtime.block_on(query.by_site(&config, &cache, &pacer)),
        }
    };
    for_each_batch(&args.urls, |input| {
        let is_refused = |url: &str| url.parse().is_ok_and(|url| explain(url).is_denied());
        let urls = match input.into_urls(is_refused) {
            Ok(urls) => urls,
            Err(error) => {
                printer.preview(&error)?;
                return Ok(printer.flush()?);
            }
        };
        for url in urls {
            match url.parse().map(explain) {
                Ok(explanation) => printer.explanation(&explanation, &explanation)?,
                Err(error) => {
                    printer.preview(&Preview::Invalid { url, error: error.to_string() })?;
                }
            }
            printer.flush()?;
        }
        Ok(())
    })
}

/// Reads a file as the gate would read it from a site.
fn read_robots(path: &Path) -> anyhow::Result<PolicyFile> {
    let mut raw = Vec::new();
    let decoded = std::fs::File::open(path)
        .and_then(|file| file.take(2 * MAX_SIZE as u64).read_to_end(&mut raw))
        .and_then(|_| Codings::default().decode(raw, true, 2 * MAX_SIZE))
        .with_context(|| {
            format!("cannot read {} as the robots.txt for --robots", path.display())
        })?;
    let bytes = Bytes::copy_from_slice(robots::cut(&decoded.bytes));
    if lacks_user_agent(&bytes) {
        warn(format_args!(
            "{} has no User-agent line, so it allows everything; check that it is a robots.txt",
            path.display()
        ));
    }
    Ok(PolicyFile::parse(Resource::Robots, Sha256::of(&bytes), bytes))
}

/// Whether a file has text but no User-agent line. A blank file is a usual way to allow everything.
/// Like the matcher, the search accepts misspelled keys and looks behind HTML tags.
fn lacks_user_agent(file: &[u8]) -> bool {
    let text = String::from_utf8_lossy(&robots::decode(file)).to_ascii_lowercase();
    let is_user_agent = |line: &str| {
        ["user-agent", "useragent", "user agent"].iter().any(|key| line.trim().starts_with(key))
    };
    !text.trim().is_empty() && !text.split(['\n', '\r', '>']).any(is_user_agent)
}

/// Parses `--user-agent`, which like a crawler's own header may hold any bytes but controls.
fn header_value(text: &str) -> Result<HeaderValue, &'static str> {
    HeaderValue::from_bytes(text.as_bytes()).or(Err("write it on one line"))
}
