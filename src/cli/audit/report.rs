//! `crawlgate audit report`.

use std::fs;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, ensure};
use bytesize::ByteSize;
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};
use serde_json::json;

use super::format::{counted, date_time, number};
use super::input::{FileArgs, Input};
use super::page;
use super::select::Selection;
use super::summary::LogSummary;
use super::tables::{self, Column, Table, Value};
use crate::audit::Head;
use crate::cli::args::GlobalArgs;
use crate::text::{clipped, printable};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    files: FileArgs,
    /// Write one self-contained HTML page to this file; `-` is stdout
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Print JSON, with every row
    #[arg(long)]
    json: bool,
    /// How many rows of each table to show [default: 15, or 100 in HTML]
    #[arg(long, value_name = "ROWS")]
    top: Option<usize>,
    #[command(flatten)]
    selection: Selection,
}

pub fn run(args: Args, global: &GlobalArgs) -> anyhow::Result<ExitCode> {
    if let Some(path) = &args.html {
        // `--html audit.jsonl` is an easy mistake, and would overwrite the log.
        ensure!(
            !crate::audit::is_log(path),
            "{} is an audit log; --html takes the name of the page to write",
            path.display()
        );
    }
    let filter = args.selection.filter()?;
    let mut input = Input::open(args.files, false, global)?;
    let summary = LogSummary::read(&mut input, &filter)?;
    let mut out = BufWriter::new(io::stdout().lock());
    if let Some(path) = &args.html {
        let page = page::render(&summary, args.top.unwrap_or(100))?;
        match path.to_str() {
            Some("-") => out.write_all(page.as_bytes())?,
            _ => {
                fs::write(path, page)
                    .with_context(|| format!("cannot write {}", path.display()))?;
            }
        }
    }
    if args.json {
        serde_json::to_writer_pretty(&mut out, &summary).map_err(io::Error::from)?;
        writeln!(out)?;
    } else if args.html.is_none() {
        write_text(&mut out, &summary, args.top.unwrap_or(15))?;
    }
    out.flush()?;
    Ok(input.exit_code())
}

fn write_text(out: &mut impl Write, summary: &LogSummary, top: usize) -> io::Result<()> {
    let LogSummary { report, scope, chain, has_several_chains, caveats } = summary;
    let totals = report.totals;
    let requests = format!("{} {}", counted(totals.requests, "request"), printable(scope));
    write!(out, "{}", requests.trim_end())?;
    if let Some((first, last)) = report.period {
        write!(out, ", from {} to {} UTC", date_time(first), date_time(last))?;
    }
    writeln!(
        out,
        "\n{} sent ({} of them only in report mode), {} refused, {} withheld, {} received",
        number(totals.forwarded),
        number(totals.would_refuse),
        number(totals.refused),
        number(totals.withheld),
        ByteSize(totals.bytes),
    )?;
    match chain {
        Ok(head) => writeln!(out, "The chain is unbroken up to {head}")?,
        Err(error) if *has_several_chains => {
            writeln!(out, "Not verified, as the files hold several chains: {}", printable(error))?;
        }
        Err(error) => writeln!(out, "The chain does not verify: {}", printable(error))?,
    }
    caveats.iter().try_for_each(|caveat| writeln!(out, "{caveat}"))?;
    let tables = tables::of(report);
    tables.iter().filter(|table| table.len > 0).try_for_each(|table| write_table(out, table, top))
}

fn write_table(out: &mut impl Write, table: &Table, top: usize) -> io::Result<()> {
    let cells =
        |row: Vec<Value>| row.iter().map(|value| clipped(&value.text(), 80).into()).collect();
    let titles = table.columns.iter().map(|column| column.title.to_uppercase()).collect();
    let rows: Vec<Vec<String>> =
        [titles].into_iter().chain(table.rows().take(top).map(cells)).collect();
    let width = |index: usize| rows.iter().map(|row| row[index].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..table.columns.len()).map(width).collect();
    writeln!(out, "\n{}", table.title)?;
    for row in &rows {
        for ((cell, column), &width) in row.iter().zip(&table.columns).zip(&widths) {
            match column.is_figure() {
                true => write!(out, "  {cell:>width$}")?,
                false => write!(out, "  {cell:width$}")?,
            }
        }
        writeln!(out)?;
    }
    match table.remainder(top) {
        remainder if remainder.is_empty() => Ok(()),
        remainder => writeln!(out, "  {remainder}"),
    }
}

impl Serialize for LogSummary {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let report = &self.report;
        let tables = tables::of(report);
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("first", &report.period.map(|(first, _)| first))?;
        map.serialize_entry("last", &report.period.map(|(_, last)| last))?;
        map.serialize_entry("totals", &report.totals)?;
        map.serialize_entry("retries", &report.retries)?;
        map.serialize_entry("head", &self.chain.as_ref().ok().map(Head::to_string))?;
        map.serialize_entry(
            "chain_error",
            &self.chain.as_ref().err().map(|error| printable(error)),
        )?;
        map.serialize_entry("caveats", &self.caveats)?;
        for table in &tables {
            map.serialize_entry(table.key, table)?;
        }
        let partial = tables.iter().filter(|table| table.is_partial).map(|table| table.key);
        map.serialize_entry("partial", &partial.collect::<Vec<_>>())?;
        let steps: Vec<_> = report.timeline.steps().collect();
        map.serialize_entry(
            "timeline",
            &json!({ "step_seconds": report.timeline.seconds, "steps": steps }),
        )?;
        map.end()
    }
}

impl Serialize for Table<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.rows().map(|values| Row(&self.columns, values)))
    }
}

struct Row<'a>(&'a [Column], Vec<Value<'a>>);

impl Serialize for Row<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|column| column.key).zip(&self.1))
    }
}
