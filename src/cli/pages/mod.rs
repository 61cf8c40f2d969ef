//! `crawlgate pages`: the page cache, read and cleared beside running gates.

mod description;

use std::cmp::Reverse;
use std::io::{self, BufRead, BufReader, BufWriter, IsTerminal, Read, Write};
use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::str::FromStr;

use anyhow::bail;
use clap::Subcommand;

use self::description::{Description, Details, Table};
use super::args::GlobalArgs;
use super::output::{not_found, write_json_line};
use crate::audit::sorter::Sorter;
use crate::audit::{MASK, redact};
use crate::config::Settings;
use crate::page_cache::store::{Contents, Page};
use crate::target::{Target, TargetError, is_within};
use crate::text::{self, printable};

#[derive(Subcommand)]
pub enum Command {
    /// List the stored pages
    List {
        /// A domain with the names below it, or the URL of one page [default: every page]
        #[arg(value_name = "DOMAIN")]
        selection: Option<Selection>,
        /// Print a line of JSON for each page
        #[arg(long)]
        json: bool,
    },
    /// Show a stored page's status, headers and freshness, or its body
    Show(ShowArgs),
    /// Remove pages, for running gates too, so that they are fetched again
    Clear {
        /// A domain with the names below it, or the URL of one page [default: every page]
        #[arg(value_name = "DOMAIN")]
        selection: Option<Selection>,
    },
}

#[derive(clap::Args)]
pub struct ShowArgs {
    /// The page's URL, as it was asked for or as `pages list` prints it
    url: Target,
    /// Print a line of JSON for each page
    #[arg(long, conflicts_with = "body")]
    json: bool,
    /// Write only the body, exactly as the site sent it
    #[arg(long)]
    body: bool,
    /// Show only this copy, if several are stored for the URL; 1 is the newest
    #[arg(long, value_name = "N")]
    number: Option<NonZeroUsize>,
}

#[derive(Clone)]
pub enum Selection {
    Domain(String),
    Url(Target),
}

pub fn run(command: Command, global: &GlobalArgs) -> anyhow::Result<ExitCode> {
    let settings = global.settings()?;
    let dir = settings.page_cache_dir();
    // A missing cache counts as empty, but is mentioned, since the directory may be the wrong one.
    let Some(contents) = Contents::open(&dir)? else {
        let negative = not_found(&format!(
            "there is no page cache in {}; turn it on with `run --cache` or page_cache.mode, \
             or name the gate's state directory with --state-dir",
            dir.display()
        ));
        return Ok(if matches!(command, Command::Show(_)) { negative } else { ExitCode::SUCCESS });
    };
    let mut out = BufWriter::new(io::stdout().lock());
    let mut code = ExitCode::SUCCESS;
    match command {
        Command::List { selection, json } => list(&contents, &settings, selection, json, &mut out)?,
        Command::Show(args) => code = show(&contents, &settings, &args, &mut out)?,
        Command::Clear { selection } => {
            let size = settings.page_cache.size;
            let count = match selection {
                Some(selection) => {
                    contents.clear(size, |url| selection.includes(url, &settings))?
                }
                None => contents.clear_all()?,
            };
            writeln!(out, "cleared {count} {}", if count == 1 { "page" } else { "pages" })?;
        }
    }
    out.flush()?;
    Ok(code)
}

fn list(
    contents: &Contents,
    settings: &Settings,
    selection: Option<Selection>,
    json: bool,
    out: &mut impl Write,
) -> anyhow::Result<()> {
    let mut sorter = Sorter::default();
    let mut table = Table::default();
    contents.for_each(|page| {
        if selection.as_ref().is_none_or(|it| it.includes(&page.url, settings))
            && let Some(Details { description, .. }) = Details::new(&page, settings)
        {
            let key = (description.url.clone(), Reverse(description.fetched));
            let text_bytes = key.0.len() + description.text_bytes();
            table.make_room_for(&description);
            sorter.push(key, description, text_bytes);
        }
    })?;
    let pages = sorter.finish()?;
    let mut pages = pages.iter().map(|(_, page)| page);
    match json {
        true => pages.try_for_each(|page| write_json_line(out, &page))?,
        false => table.write(out, pages)?,
    }
    Ok(())
}

fn show(
    contents: &Contents,
    settings: &Settings,
    args: &ShowArgs,
    out: &mut impl Write,
) -> anyhow::Result<ExitCode> {
    let pages = pages_of(contents, settings, &args.url)?;
    if pages.is_empty() {
        return Ok(not_found("the cache has no page for that URL; `pages list` names them all"));
    }
    let count = pages.len();
    let only = args.number.map(NonZeroUsize::get).or(args.body.then_some(1));
    if only > Some(count) {
        return Ok(not_found(&format!("the pages of that URL have numbers up to {count}")));
    }
    for (number, (page, details)) in (1..).zip(pages) {
        if only.is_some_and(|only| only != number) {
            continue;
        }
        if args.body {
            let Some(body) = contents.body(&page)? else {
                return Ok(not_found("the page's body is damaged, so a gate will fetch it again"));
            };
            write_body(out, body, &details.description)?;
        } else if args.json {
            write_json_line(out, &details)?;
        } else {
            if number > 1 && only.is_none() {
                writeln!(out)?;
            }
            details.write_fields(out, (count > 1).then(|| format!("{number} of {count}")))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// The pages of a URL, newest first. A URL that has been masked takes a search of the whole cache.
fn pages_of(
    contents: &Contents,
    settings: &Settings,
    target: &Target,
) -> anyhow::Result<Vec<(Page, Details)>> {
    let url = target.to_string();
    let mut pages = contents.pages_of(&url)?;
    if pages.is_empty() && url.contains(MASK) {
        let selection = Selection::Url(target.clone());
        contents
            .for_each(|it| pages.extend(selection.includes(&it.url, settings).then_some(it)))?;
    }
    let describe = |page| Details::new(&page, settings).map(|details| (page, details));
    let mut pages = Vec::from_iter(pages.into_iter().filter_map(describe));
    pages.sort_by_key(|(_, details)| Reverse(details.description.fetched));
    Ok(pages)
}

/// A terminal gets the body as text, with its control characters spelled out.
fn write_body(out: &mut impl Write, mut body: impl Read, page: &Description) -> anyhow::Result<()> {
    if !io::stdout().is_terminal() {
        io::copy(&mut body, out)?;
        return Ok(());
    }
    if let Some(coding) = &page.content_encoding {
        bail!("the body is compressed with {}; redirect it to a file or a pipe", printable(coding));
    }
    for line in BufReader::new(body).split(b'\n') {
        let line = text::lossy(line?.trim_ascii_end()).replace('\t', " ");
        writeln!(out, "{}", printable(&line))?;
    }
    Ok(())
}

impl Selection {
    fn includes(&self, url: &str, settings: &Settings) -> bool {
        let Ok(page) = url.parse::<Target>() else { return false };
        match self {
            Self::Domain(domain) => is_within(&page.origin.host.to_string(), domain),
            Self::Url(target) => {
                let masked = || redact(&page, &settings.audit.redact_query).0;
                page == *target || (page.origin == target.origin && masked() == target.to_string())
            }
        }
    }
}

impl FromStr for Selection {
    type Err = TargetError;

    /// Anything with a scheme is one page, so that the home page can be named without its domain.
    fn from_str(text: &str) -> Result<Self, TargetError> {
        match text.contains("://") {
            true => text.parse().map(Self::Url),
            false => super::audit::domain(text).map(Self::Domain),
        }
    }
}
