//! `crawlgate cache`: the robots.txt store, read and cleared beside running gates.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::Path;
use std::process::ExitCode;
use std::str::FromStr;
use std::thread;
use std::time::Duration;

use anyhow::Context;
use clap::Subcommand;
use jiff::Timestamp;
use serde::Serialize;

use super::{NEGATIVE, Places};
use crate::config::Settings;
use crate::digest::Sha256;
use crate::fleet::Fleet;
use crate::robots::{self, Robots};
use crate::store::{self, CLEAR_POLL, Listing, Reader};
use crate::target::{Host, Origin, Scheme, TargetError, split_authority};
use crate::text::{printable, printable_json};

/// By then a running gate has begun and finished a poll.
const TIME_TO_NOTICE: Duration =
    CLEAR_POLL.saturating_mul(2).saturating_add(Duration::from_millis(100));

#[derive(Subcommand)]
pub enum Command {
    /// List what is known of each origin
    List {
        /// Print the crawl manifest, as a line of JSON for each origin
        #[arg(long)]
        json: bool,
    },
    /// Show an origin's entry and its robots.txt
    Show {
        /// A URL, a bare host, or the SHA-256 of a file that the audit log cites
        #[arg(value_name = "ORIGIN")]
        subject: Subject,
    },
    /// Forget entries, in running gates too, so that they are fetched again
    Clear {
        /// A URL or a bare host [default: every origin]
        #[arg(value_name = "ORIGIN")]
        origins: Option<Origins>,
    },
}

#[derive(Clone)]
pub enum Subject {
    Origins(Origins),
    File(Sha256),
}

/// The origins that a person means: a URL's, or all of a host's.
#[derive(Clone)]
pub struct Origins {
    scheme: Option<Scheme>,
    host: Host,
    port: Option<u16>,
}

/// One origin's line of the manifest.
#[derive(Serialize)]
struct Line<'a> {
    origin: String,
    outcome: &'static str,
    /// The latest fetch failed, and the answer is an earlier one.
    stale: bool,
    status: Option<u16>,
    error: Option<&'a str>,
    fetched: Timestamp,
    confirmed: Option<Timestamp>,
    expires: Timestamp,
    etag: Option<&'a str>,
    last_modified: Option<&'a str>,
    robots_sha256: Option<Sha256>,
    sitemaps: Vec<&'a str>,
    asked: Vec<Asked<'a>>,
}

#[derive(Serialize)]
struct Asked<'a> {
    agents: &'a [String],
    matched_agent: &'a str,
}

pub fn run(command: Command, places: &Places) -> anyhow::Result<ExitCode> {
    let settings = places.settings()?;
    let dir = &settings.state_dir;
    let mut out = BufWriter::new(io::stdout().lock());
    let is_question = matches!(command, Command::Show { .. });
    let result = match command {
        Command::List { json } => list(dir, json, &mut out),
        Command::Show { subject: Subject::Origins(origins) } => show(dir, &origins, &mut out),
        Command::Show { subject: Subject::File(sha256) } => show_file(dir, &sha256, &mut out),
        Command::Clear { origins } => clear(&settings, origins.as_ref(), &mut out),
    };
    out.flush()?;
    match result {
        // No gate has run here, which is an empty store and perhaps the wrong directory.
        Err(error) if matches!(error.downcast_ref(), Some(store::Error::Absent(_))) => {
            let negative = not_found(&error.to_string());
            Ok(if is_question { negative } else { ExitCode::SUCCESS })
        }
        result => result,
    }
}

fn list(dir: &Path, json: bool, out: &mut impl Write) -> anyhow::Result<ExitCode> {
    let reader = Reader::open(dir)?;
    if !json {
        write_row(out, ["OUTCOME", "FETCHED", "EXPIRES", "ORIGIN", "MATCHED"])?;
    }
    for listing in reader.listings() {
        let listing = listing?;
        let robots = Robots::parse(&cited_file(&reader, &listing)?);
        let line = Line::new(&listing, &robots);
        if json {
            writeln!(out, "{}", printable_json(&serde_json::to_string(&line)?))?;
            continue;
        }
        let mut matched: Vec<_> = line.asked.iter().map(|asked| asked.matched_agent).collect();
        matched.sort_unstable();
        matched.dedup();
        let outcome = if line.stale { "stale" } else { line.outcome };
        let (fetched, expires) = (time(line.fetched), time(line.expires));
        write_row(out, [outcome, &fetched, &expires, &line.origin, &matched.join(",")])?;
    }
    Ok(ExitCode::SUCCESS)
}

fn show(dir: &Path, origins: &Origins, out: &mut impl Write) -> anyhow::Result<ExitCode> {
    let reader = Reader::open(dir)?;
    let listings = origins.listings(&reader)?;
    if listings.is_empty() {
        return Ok(not_found(
            "the store has no entry for that origin; `cache list` names them all",
        ));
    }
    for (index, listing) in listings.iter().enumerate() {
        if index > 0 {
            writeln!(out)?;
        }
        let file = cited_file(&reader, listing)?;
        Line::new(listing, &Robots::parse(&file)).write_fields(out)?;
        if !file.is_empty() {
            writeln!(out)?;
            write_numbered(out, &file)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn show_file(dir: &Path, sha256: &Sha256, out: &mut impl Write) -> anyhow::Result<ExitCode> {
    match Reader::open(dir)?.file(sha256)? {
        Some(file) if io::stdout().is_terminal() => write_numbered(out, &file)?,
        Some(file) => out.write_all(&file)?,
        None => return Ok(not_found("the store has no file with that hash")),
    }
    Ok(ExitCode::SUCCESS)
}

fn clear(
    settings: &Settings,
    origins: Option<&Origins>,
    out: &mut impl Write,
) -> anyhow::Result<ExitCode> {
    let dir = &settings.state_dir;
    let origins = origins.map(|origins| origins.resolve(dir)).transpose()?;
    // The fleet first, or a gate could take the old entry straight back from it.
    let fleet = Fleet::new(&settings.fleet)?;
    if let Some(fleet) = &fleet {
        (crate::daemon::runtime()?.block_on(fleet.clear(origins.as_deref())))
            .context("nothing was cleared here, because the fleet's server is unavailable")?;
    }
    let cleared = match store::clear(dir, origins.as_deref()) {
        Err(store::Error::Absent(_)) if fleet.is_some() => 0,
        cleared => cleared?,
    };
    thread::sleep(TIME_TO_NOTICE);
    let noun = if cleared == 1 { "origin" } else { "origins" };
    let fleet = if fleet.is_some() { " here, and told the fleet" } else { "" };
    writeln!(out, "cleared {cleared} {noun}{fleet}")?;
    Ok(ExitCode::SUCCESS)
}

impl Origins {
    fn listings(&self, reader: &Reader) -> Result<Vec<Listing>, store::Error> {
        let mut listings = reader.listings_of(&self.host)?;
        listings.retain(|listing| self.includes(&listing.origin));
        Ok(listings)
    }

    /// The stored origins, and the likely ones too, whose first fetch may be in flight.
    fn resolve(&self, dir: &Path) -> Result<Vec<Origin>, store::Error> {
        let mut origins: Vec<_> = match Reader::open(dir) {
            Err(store::Error::Absent(_)) => Vec::new(),
            reader => self.listings(&reader?)?.into_iter().map(|listing| listing.origin).collect(),
        };
        for scheme in [Scheme::Http, Scheme::Https] {
            let port = self.port.unwrap_or(scheme.default_port());
            let likely = Origin { scheme, host: self.host.clone(), port };
            if self.includes(&likely) && !origins.contains(&likely) {
                origins.push(likely);
            }
        }
        Ok(origins)
    }

    fn includes(&self, origin: &Origin) -> bool {
        self.scheme.is_none_or(|scheme| scheme == origin.scheme)
            && self.port.is_none_or(|port| port == origin.port)
    }
}

impl FromStr for Origins {
    type Err = TargetError;

    fn from_str(text: &str) -> Result<Self, TargetError> {
        let (start, rest) = text.split_at(text.find(['/', '?', '#']).unwrap_or(text.len()));
        if start.ends_with(':') && rest.starts_with("//") {
            let Origin { scheme, host, port } = text.parse()?;
            return Ok(Self { scheme: Some(scheme), host, port: Some(port) });
        }
        let (host, port) =
            start.parse().map(|host| (host, None)).or_else(|_| split_authority(start))?;
        Ok(Self { scheme: None, host, port })
    }
}

impl FromStr for Subject {
    type Err = TargetError;

    /// A hash is one character too long to be a host name.
    fn from_str(text: &str) -> Result<Self, TargetError> {
        text.parse().map(Self::File).or_else(|_| text.parse().map(Self::Origins))
    }
}

impl<'a> Line<'a> {
    fn new(Listing { origin, record, agents }: &'a Listing, robots: &'a Robots) -> Self {
        let (answer, version) = (record.answer.as_ref(), record.version());
        let asked = |agents: &'a Vec<String>| {
            let matched = robots.check(agents, "/").matched_agent();
            Asked { agents, matched_agent: matched.unwrap_or("*") }
        };
        Self {
            origin: origin.to_string(),
            outcome: match (answer, version) {
                (_, Some(_)) => "rules",
                (Some(_), None) => "missing",
                (None, None) => "unreachable",
            },
            stale: record.is_stale(),
            status: answer.map(|answer| answer.status),
            error: record.failure.as_ref().map(|failure| &*failure.cause),
            fetched: record.fetched,
            confirmed: answer.map(|answer| answer.confirmed),
            expires: record.expires,
            etag: version.and_then(|version| version.etag.as_deref()),
            last_modified: version.and_then(|version| version.last_modified.as_deref()),
            robots_sha256: version.map(|version| version.sha256),
            sitemaps: robots.sitemaps().collect(),
            asked: agents.iter().map(asked).collect(),
        }
    }

    fn write_fields(&self, out: &mut impl Write) -> io::Result<()> {
        let mut field = |name: &str, value: Option<&str>| match value {
            Some(value) => writeln!(out, "{name:<14} {}", printable(value)),
            None => Ok(()),
        };
        field("origin", Some(&self.origin))?;
        field("outcome", Some(self.outcome))?;
        field("status", self.status.map(|status| status.to_string()).as_deref())?;
        field("stale since", self.confirmed.filter(|_| self.stale).map(time).as_deref())?;
        field("error", self.error)?;
        field("fetched", Some(&time(self.fetched)))?;
        field("expires", Some(&time(self.expires)))?;
        field("etag", self.etag)?;
        field("last-modified", self.last_modified)?;
        field("sha256", self.robots_sha256.map(|sha256| sha256.to_string()).as_deref())?;
        for sitemap in &self.sitemaps {
            field("sitemap", Some(sitemap))?;
        }
        for Asked { agents, matched_agent } in &self.asked {
            let agents = if agents.is_empty() { "no agent".into() } else { agents.join(", ") };
            field("asked by", Some(&format!("{agents} (matched {matched_agent})")))?;
        }
        Ok(())
    }
}

/// Empty where the origin has no robots.txt, which reads as a file without groups.
fn cited_file(reader: &Reader, listing: &Listing) -> Result<Vec<u8>, store::Error> {
    let file = listing.record.version().map(|version| reader.file(&version.sha256));
    Ok(file.transpose()?.flatten().unwrap_or_default())
}

/// The widths are fixed so that rows can stream.
fn write_row(out: &mut impl Write, cells: [&str; 5]) -> io::Result<()> {
    let [outcome, fetched, expires, origin, matched] = cells;
    let row = format!("{outcome:<11}  {fetched:<20}  {expires:<20}  {origin:<32}  {matched}");
    writeln!(out, "{}", printable(row.trim_end()))
}

/// Numbers the lines as `rule_line` in the audit log does.
fn write_numbered(out: &mut impl Write, file: &[u8]) -> io::Result<()> {
    let text = String::from_utf8_lossy(&robots::decode(file)).into_owned();
    let text = text.replace("\r\n", "\n").replace('\r', "\n").replace('\t', " ");
    (1..).zip(text.lines()).try_for_each(|(n, line)| writeln!(out, "{n:>5}  {}", printable(line)))
}

fn time(time: Timestamp) -> String {
    format!("{time:.0}")
}

fn not_found(message: &str) -> ExitCode {
    let _ = writeln!(io::stderr(), "crawlgate: {message}");
    ExitCode::from(NEGATIVE)
}
