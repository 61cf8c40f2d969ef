//! `crawlgate check`: the verdict on URLs, without requesting them.
//!
//! [`input`] reads the URLs in batches. Each is judged by the site's own files, by a robots.txt on
//! disk, or with `--live` by the running gate, and [`print`] puts the result into words.

mod input;
mod print;

use std::io::{self, BufWriter, Read, Write};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Context;
use bytes::Bytes;
use http::HeaderValue;

use self::input::for_each_batch;
use super::args::{GlobalArgs, PolicyArgs};
use super::control::running_gate;
use super::output::{FAILED, NEGATIVE, say, warn, write_json_line};
use crate::admin::{ExplainParams, MAX_URLS};
use crate::audit::Verdict;
use crate::codings::Codings;
use crate::digest::Sha256;
use crate::gate::{ConfigSnapshot, Preview, Query};
use crate::overrides::OverrideSources;
use crate::pacing::Pacer;
use crate::policy::entry::Resource;
use crate::policy::file::PolicyFile;
use crate::robots::{self, MAX_SIZE};
use crate::robots_cache::RobotsCache;
use crate::store;
use crate::target::Target;
use crate::text::{lossy, printable};

#[derive(clap::Args)]
pub struct Args {
    /// The URLs to check; `-` reads them from stdin, one per line
    #[arg(required = true, value_name = "URL")]
    urls: Vec<String>,
    #[command(flatten)]
    policy: PolicyArgs,
    /// The crawler's User-Agent header; the name in it chooses the rules, unless --agent or the
    /// settings give one
    #[arg(long, value_name = "UA", value_parser = header_value)]
    user_agent: Option<HeaderValue>,
    /// Use this robots.txt, and contact no site
    #[arg(long, value_name = "FILE")]
    robots: Option<PathBuf>,
    /// Ask the running gate, which also knows the waits and budgets. Nothing is fetched, so the
    /// answer is "unknown" if the gate lacks the site's robots.txt
    #[arg(long, conflicts_with = "robots")]
    live: bool,
    /// Print a line of JSON for each URL, with the field names of the audit log
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args, global: &GlobalArgs) -> anyhow::Result<ExitCode> {
    match args.live {
        true => ask_gate(&args, global),
        false => ask_sites(&args, global),
    }
}

fn ask_gate(args: &Args, global: &GlobalArgs) -> anyhow::Result<ExitCode> {
    let mut gate = running_gate(global)?;
    let params = ExplainParams {
        url: String::new(),
        client: args.policy.client.clone(),
        agents: args.policy.agents.clone(),
        user_agent: args.user_agent.as_ref().map(|it| lossy(it.as_bytes()).into()),
    };
    check_all(args, MAX_URLS, |urls| {
        gate.preview(urls.into_iter().map(|url| ExplainParams { url, ..params.clone() }).collect())
    })
}

fn ask_sites(args: &Args, global: &GlobalArgs) -> anyhow::Result<ExitCode> {
    let settings = args.policy.settings(global)?;
    let overrides = OverrideSources::read(&settings.state_dir, settings.file_state_dir.as_deref())?;
    let file = args.robots.as_deref().map(read_robots).transpose()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    // The command has a cache of its own, so it reports what the site says now and touches no
    // state. Offline, it fills that cache from the store.
    let cache = Arc::new(RobotsCache::new(&settings, None));
    let is_store_read =
        settings.is_offline() && file.is_none() && store::is_in(&settings.state_dir);
    let store = is_store_read.then(|| store::Reader::open(&settings.state_dir)).transpose()?;
    let pacer = Pacer::new(settings.limits.robots_fetches, None, None);
    let config = ConfigSnapshot::new(settings, &[])?;
    config.apply_overrides(overrides.in_force());
    let client = config.settings.clients.first().context("the settings leave no client")?;

    let explain = |url: Target| {
        if let Some(store) = &store {
            runtime.block_on(cache.copy_from(store, &url.origin))?;
        }
        let query = Query {
            client: client.clone(),
            caller: Ipv4Addr::LOCALHOST.into(),
            url,
            user_agent: args.user_agent.clone(),
        };
        anyhow::Ok(match &file {
            Some(file) => query.by_file(&config, file),
            None => runtime.block_on(query.by_site(&config, &cache, &pacer)),
        })
    };
    let judge = |url: String| match url.parse() {
        Ok(url) => explain(url).map(Preview::Explained),
        Err(error) => Ok(Preview::Invalid { url, error: error.to_string() }),
    };
    // A site may be slow, so each verdict is printed before the next URL is judged.
    check_all(args, 1, |urls| urls.into_iter().map(judge).collect())
}

/// Prints what `judge` says of every URL, in batches of `max_urls`, and exits by the worst result.
fn check_all(
    args: &Args,
    max_urls: usize,
    mut judge: impl FnMut(Vec<String>) -> anyhow::Result<Vec<Preview>>,
) -> anyhow::Result<ExitCode> {
    let mut out = BufWriter::new(io::stdout().lock());
    let mut status = 0;
    for_each_batch(&args.urls, max_urls, |input| {
        for preview in input.judge(&mut judge)? {
            match &preview {
                Preview::Invalid { url, error } => {
                    status = FAILED;
                    say(format_args!("{}: {error}", printable(url)));
                }
                Preview::Known { explanation, .. } | Preview::Explained(explanation)
                    if explanation.decision.verdict == Verdict::Deny =>
                {
                    status = status.max(NEGATIVE);
                }
                _ => {}
            }
            match args.json {
                true => write_json_line(&mut out, &preview)?,
                false => print::preview(&mut out, &preview)?,
            }
        }
        Ok(out.flush()?)
    })?;
    Ok(status.into())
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
