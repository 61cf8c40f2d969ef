//! `crawlgate cache`: the robots.txt store, read and cleared beside running gates.

mod manifest;

use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::Path;
use std::process::ExitCode;
use std::str::FromStr;
use std::thread;
use std::time::Duration;

use anyhow::Context;
use clap::Subcommand;

use self::manifest::ManifestEntry;
use super::args::GlobalArgs;
use super::output::{not_found, write_json_line};
use crate::config::Settings;
use crate::digest::Sha256;
use crate::fleet::Fleet;
use crate::robots::{self, Robots};
use crate::store::{self, CLEAR_POLL, Listing, Reader};
use crate::target::{Host, Origin, Scheme, TargetError, split_authority};
use crate::text::printable;

/// Long enough for every running gate to begin and finish a poll for clears.
const CLEAR_PROPAGATION_DELAY: Duration =
    CLEAR_POLL.saturating_mul(2).saturating_add(Duration::from_millis(100));

#[derive(Subcommand)]
pub enum Command {
    /// List each origin (a scheme, host and port), with the result of its last robots.txt fetch
    List {
        /// Print a line of JSON for each origin
        #[arg(long)]
        json: bool,
    },
    /// Show an origin's robots.txt, and when and how it was fetched
    Show {
        /// A URL, a bare host, or the SHA-256 of a file that the audit log cites
        #[arg(value_name = "ORIGIN|SHA256")]
        selection: Selection,
    },
    /// Forget robots.txt files, in running gates too, so that they are fetched again
    Clear {
        /// A URL or a bare host [default: every origin]
        #[arg(value_name = "ORIGIN")]
        origins: Option<Origins>,
    },
}

#[derive(Clone)]
pub enum Selection {
    Origins(Origins),
    File(Sha256),
}

/// The origins that the user means: a URL's, or all of a host's.
#[derive(Clone)]
pub struct Origins {
    scheme: Option<Scheme>,
    host: Host,
    port: Option<u16>,
}

pub fn run(command: Command, global: &GlobalArgs) -> anyhow::Result<ExitCode> {
    let settings = global.settings()?;
    let mut out = BufWriter::new(io::stdout().lock());
    let is_lookup = matches!(command, Command::Show { .. });
    let result = execute(command, &settings, &mut out);
    out.flush()?;
    match result {
        // A missing store counts as empty, but is mentioned, since the directory may be the wrong one.
        Err(error) if matches!(error.downcast_ref(), Some(store::Error::Absent(_))) => {
            let negative = not_found(&error.to_string());
            Ok(if is_lookup { negative } else { ExitCode::SUCCESS })
        }
        result => result,
    }
}

fn execute(
    command: Command,
    settings: &Settings,
    out: &mut impl Write,
) -> anyhow::Result<ExitCode> {
    let open = || Reader::open(&settings.state_dir);
    match command {
        Command::List { json } => {
            let reader = open()?;
            if !json {
                ManifestEntry::write_heading(out)?;
            }
            for listing in reader.listings() {
                let listing = listing?;
                let robots = Robots::parse(&cited_file(&reader, &listing)?);
                let entry = ManifestEntry::new(&listing, &robots);
                if json { write_json_line(out, &entry) } else { entry.write_row(out) }?;
            }
        }
        Command::Show { selection: Selection::Origins(it) } => return show(&open()?, &it, out),
        Command::Show { selection: Selection::File(sha256) } => match open()?.file(&sha256)? {
            Some(file) if io::stdout().is_terminal() => write_numbered(out, &file)?,
            Some(file) => out.write_all(&file)?,
            None => return Ok(not_found("the store has no file with that hash")),
        },
        Command::Clear { origins } => writeln!(out, "{}", clear(settings, origins)?)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn show(reader: &Reader, origins: &Origins, out: &mut impl Write) -> anyhow::Result<ExitCode> {
    let listings = origins.listings(reader)?;
    if listings.is_empty() {
        return Ok(not_found(
            "the store has no entry for that origin; `cache list` names them all",
        ));
    }
    for (index, listing) in listings.iter().enumerate() {
        if index > 0 {
            writeln!(out)?;
        }
        let file = cited_file(reader, listing)?;
        ManifestEntry::new(listing, &Robots::parse(&file)).write_fields(out)?;
        if !file.is_empty() {
            writeln!(out)?;
            write_numbered(out, &file)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Clears `origins`, or else everything, and gives the line that says what was cleared.
fn clear(settings: &Settings, origins: Option<Origins>) -> anyhow::Result<String> {
    let dir = &settings.state_dir;
    let origins = origins.map(|origins| origins.resolve(dir)).transpose()?;
    // The fleet is cleared first, or a gate could take the old entry straight back from there.
    let fleet = Fleet::new(&settings.fleet)?;
    if let Some(fleet) = &fleet {
        (crate::daemon::runtime()?.block_on(fleet.clear(origins.as_deref())))
            .context("nothing was cleared here, because the fleet's server is unavailable")?;
    }
    let cleared = match store::clear(dir, origins.as_deref()) {
        Err(store::Error::Absent(_)) if fleet.is_some() => 0,
        cleared => cleared?,
    };
    thread::sleep(CLEAR_PROPAGATION_DELAY);
    let noun = if cleared == 1 { "origin" } else { "origins" };
    let fleet = if fleet.is_some() { " here, and told the fleet" } else { "" };
    Ok(format!("cleared {cleared} {noun}{fleet}"))
}

/// The robots.txt that an entry cites. An origin without one gives an empty file, with no groups.
fn cited_file(reader: &Reader, listing: &Listing) -> Result<Vec<u8>, store::Error> {
    let file = listing.record.version().map(|version| reader.file(&version.sha256));
    Ok(file.transpose()?.flatten().unwrap_or_default())
}

/// Numbers the lines as `rule_line` in the audit log does.
fn write_numbered(out: &mut impl Write, file: &[u8]) -> io::Result<()> {
    let text = String::from_utf8_lossy(&robots::decode(file)).into_owned();
    let text = text.replace("\r\n", "\n").replace('\r', "\n").replace('\t', " ");
    (1..).zip(text.lines()).try_for_each(|(n, line)| writeln!(out, "{n:>5}  {}", printable(line)))
}

impl Origins {
    fn listings(&self, reader: &Reader) -> Result<Vec<Listing>, store::Error> {
        let mut listings = reader.listings_of(&self.host)?;
        listings.retain(|listing| self.includes(&listing.origin));
        Ok(listings)
    }

    /// The matching origins in the store, and the likely ones whose first fetch may be in flight.
    fn resolve(&self, dir: &Path) -> Result<Vec<Origin>, store::Error> {
        let listings = match Reader::open(dir) {
            Err(store::Error::Absent(_)) => Vec::new(),
            reader => self.listings(&reader?)?,
        };
        let mut origins = Vec::from_iter(listings.iter().map(|listing| listing.origin.clone()));
        // An origin whose robots.txt redirects would take the old file back from its target's entry.
        for target in listings.iter().flat_map(|listing| listing.record.redirect_origins()) {
            if !origins.contains(&target) {
                origins.push(target);
            }
        }
        for scheme in [Scheme::Http, Scheme::Https] {
            let port = self.port.unwrap_or(scheme.default_port());
            let likely = Origin::new(scheme, self.host.clone(), port);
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
            let Origin { scheme, host, port, .. } = text.parse()?;
            return Ok(Self { scheme: Some(scheme), host, port: Some(port) });
        }
        let (host, port) =
            start.parse().map(|host| (host, None)).or_else(|_| split_authority(start))?;
        Ok(Self { scheme: None, host, port })
    }
}

impl FromStr for Selection {
    type Err = TargetError;

    /// A hash cannot be mistaken for a host name, since it is one character too long for a label.
    fn from_str(text: &str) -> Result<Self, TargetError> {
        text.parse().map(Self::File).or_else(|_| text.parse().map(Self::Origins))
    }
}
