//! `crawlgate check`.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use bytes::Bytes;
use http::HeaderValue;

use super::args::{GlobalArgs, PolicyArgs};
use super::output::{FAILED, NEGATIVE, say, write_json_line};
use crate::audit::Verdict;
use crate::codings::Codings;
use crate::digest::Sha256;
use crate::gate::ConfigSnapshot;
use crate::gate::{Explanation, Query};
use crate::pacing::Pacer;
use crate::policy::entry::Resource;
use crate::policy::file::PolicyFile;
use crate::robots::{self, MAX_SIZE};
use crate::robots_cache::RobotsCache;
use crate::target::Target;
use crate::text::{decode_stream, printable};

#[derive(clap::Args)]
pub struct Args {
    /// The URLs to check; `-` reads them from stdin, one per line
    #[arg(required = true, value_name = "URL")]
    urls: Vec<String>,
    #[command(flatten)]
    policy: PolicyArgs,
    /// The crawler's User-Agent header, which names the agent if none is configured
    #[arg(long, value_name = "UA")]
    user_agent: Option<HeaderValue>,
    /// Use this robots.txt, and contact no site
    #[arg(long, value_name = "FILE")]
    robots: Option<PathBuf>,
    /// One JSON object per URL, with the field names of the audit log
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args, global: &GlobalArgs) -> anyhow::Result<ExitCode> {
    let settings = args.policy.settings(global)?;
    let file = args.robots.as_deref().map(read_robots).transpose()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    // A cache of its own: the answer is what the site says now, and no state is needed or changed.
    let cache = Arc::new(RobotsCache::new(&settings, None));
    let pacer = Pacer::new(settings.limits.robots_fetches, None, None);
    let config = ConfigSnapshot::new(settings, &[])?;
    let client = config.settings.clients.first().context("the settings leave no client")?;

    let (mut out, mut status) = (io::stdout().lock(), 0);
    let mut check = |text: &str| -> io::Result<()> {
        let url = match text.parse::<Target>() {
            Ok(url) => url,
            Err(error) => {
                status = FAILED;
                writeln!(io::stderr(), "crawlgate: {}: {error}", printable(text))?;
                let line = serde_json::json!({ "url": text, "error": error.to_string() });
                return if args.json { write_json_line(&mut out, &line) } else { Ok(()) };
            }
        };
        let query = Query { client, url: &url, user_agent: args.user_agent.as_ref() };
        let explanation = match &file {
            Some(file) => query.by_file(&config.settings, file),
            None => {
                runtime.block_on(query.by_site(&config, &cache, &pacer, Ipv4Addr::LOCALHOST.into()))
            }
        };
        if explanation.verdict == Verdict::Deny {
            status = status.max(NEGATIVE);
        }
        if args.json {
            write_json_line(&mut out, &explanation)
        } else {
            describe(&mut out, &explanation)
        }
    };
    for url in &args.urls {
        if url != "-" {
            check(url)?;
            continue;
        }
        for line in BufReader::new(decode_stream(io::stdin().lock())?).split(b'\n') {
            match String::from_utf8_lossy(&line?).trim_start_matches('\u{feff}').trim() {
                "" => {}
                line if line.contains('\0') => bail!("stdin is not text; save the list as UTF-8"),
                line => line.split('\r').try_for_each(&mut check)?,
            }
        }
    }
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
        say(format_args!(
            "warning: {} has no User-agent line, so it allows everything; check that it is a \
             robots.txt",
            printable(&path.to_string_lossy())
        ));
    }
    Ok(PolicyFile::parse(Resource::Robots, Sha256::of(&bytes), bytes))
}

/// A blank file is a usual way to allow everything. Like the matcher, this takes misspelled keys
/// and looks behind HTML tags.
fn lacks_user_agent(file: &[u8]) -> bool {
    let text = String::from_utf8_lossy(&robots::decode(file)).to_ascii_lowercase();
    let is_user_agent = |line: &str| {
        ["user-agent", "useragent", "user agent"].iter().any(|key| line.trim().starts_with(key))
    };
    !text.trim().is_empty() && !text.split(['\n', '\r', '>']).any(is_user_agent)
}

fn describe(out: &mut impl Write, it: &Explanation) -> io::Result<()> {
    let verdict = match (it.verdict, it.enforced) {
        (Verdict::Allow, _) => "allowed",
        (Verdict::Deny, true) => "refused",
        (Verdict::Deny, false) => "would be refused, but for report mode:",
    };
    writeln!(out, "{verdict} {}", printable(&it.url))?;
    let mut line = |label: &str, value: &str| writeln!(out, "  {label:<8} {}", printable(value));
    line("reason:", it.reason.as_str())?;
    if let Some(detail) = &it.detail {
        line("why:", detail)?;
    }
    if let Some(reason) = &it.insecure {
        line("insecure:", reason)?;
    }
    if it.robots_sha256.is_some() {
        match it.rule.as_ref().zip(it.rule_line) {
            Some((rule, number)) => line("rule:", &format!("{rule} (line {number})"))?,
            None => line("rule:", "none matches")?,
        }
        line("agent:", it.matched_agent.as_deref().unwrap_or("*"))?;
    }
    if let Some(millis) = it.crawl_delay_ms {
        line("delay:", &humantime::format_duration(Duration::from_millis(millis)).to_string())?;
    }
    it.signals.iter().try_for_each(|it| line("signal:", &format!("{} ({})", it.signal, it.source)))
}
