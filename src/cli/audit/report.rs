//! `crawlgate audit report`.

use std::fs;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, ensure};
use bytesize::ByteSize;
use jiff::Timestamp;
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};
use serde_json::json;

use super::select::{self, Selection};
use super::tables::{self, Column, Table, Value};
use super::{Files, Input, Source, counted, number, page};
use crate::audit::Head;
use crate::audit::chain::Chain;
use crate::audit::read::{Event, Filter, Join, Record};
use crate::audit::report::Report;
use crate::cli::args::GlobalArgs;
use crate::text::{clipped, printable};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    files: Files,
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

/// All that one reading of the log found.
pub struct Summary {
    pub report: Report,
    /// The filter, in words.
    pub scope: String,
    /// The head of the whole log, or what is wrong with its chain.
    pub chain: Result<Head, String>,
    /// What is wrong is that the files that were named hold more than one chain.
    pub has_several_chains: bool,
    /// What limits the figures, a sentence each.
    pub caveats: Vec<String>,
}

pub fn run(args: Args, global: &GlobalArgs) -> anyhow::Result<ExitCode> {
    if let Some(path) = &args.html {
        // `--html audit.jsonl` is an easy slip, and would cost the log.
        ensure!(
            !crate::audit::is_log(path),
            "{} is an audit log; --html takes the name of the page to write",
            path.display()
        );
    }
    let filter = args.selection.filter()?;
    let mut input = Input::open(args.files, false, global)?;
    let summary = Summary::read(&mut input, &filter)?;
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

/// `2026-03-01 09:30:00`.
pub fn moment(time: Timestamp) -> String {
    time.strftime("%F %T").to_string()
}

impl Summary {
    fn read(input: &mut Input, filter: &Filter) -> anyhow::Result<Self> {
        let (mut report, mut join, mut chain) =
            (Report::default(), Join::default(), Chain::default());
        let mut linked = Ok(());
        while let Some(item) = input.reader.next()? {
            linked = linked.and_then(|()| chain.check(&item));
            let Some(entry) = input.entry_of(item) else { continue };
            let Record { time, event, .. } = &entry.record;
            if let Event::Resume(resume) = event
                && filter.covers(*time)
            {
                report.unrecorded = report.unrecorded.saturating_add(resume.unrecorded);
            }
            join.add(entry, filter);
            report.take_from(&mut join, filter);
        }
        join.finish();
        report.take_from(&mut join, filter);
        input.progress.finish_and_clear();
        Ok(Self {
            caveats: caveats(&report, &chain, join.abandoned),
            report,
            scope: select::describe(filter),
            has_several_chains: chain.met_another_log && input.source == Source::Named,
            chain: linked.and_then(|()| chain.check_start()).map(|()| chain.head()),
        })
    }
}

fn caveats(report: &Report, chain: &Chain, abandoned: u64) -> Vec<String> {
    let earlier = chain.start.as_ref().map_or(0, |(_, before)| before.seq);
    let caveats = [
        (earlier, "Records from before these files, pruned or not read"),
        (report.unrecorded, "Records lost while the log could not be written and the gate refused"),
        (
            report.unsent,
            "Requests that were let through but never left, and count as neither sent nor refused",
        ),
        (report.unpaced, "Subresources sent without a pause, and left out of the gaps"),
        (report.fleet_outage, "Requests judged while the gate was cut off from its fleet"),
        (abandoned, "Responses not looked for, because too many requests were open at once"),
    ];
    let present = caveats.into_iter().filter(|&(count, _)| count > 0);
    present.map(|(count, what)| format!("{what}: {}.", number(count))).collect()
}

fn write_text(out: &mut impl Write, summary: &Summary, top: usize) -> io::Result<()> {
    let Summary { report, scope, chain, has_several_chains, caveats } = summary;
    let totals = report.totals;
    let requests = format!("{} {}", counted(totals.requests, "request"), printable(scope));
    write!(out, "{}", requests.trim_end())?;
    if let Some((first, last)) = report.period {
        write!(out, ", from {} to {} UTC", moment(first), moment(last))?;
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
        Err(fault) if *has_several_chains => {
            writeln!(out, "Not verified, as the files hold several chains: {}", printable(fault))?;
        }
        Err(fault) => writeln!(out, "The chain does not verify: {}", printable(fault))?,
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

impl Serialize for Summary {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let report = &self.report;
        let tables = tables::of(report);
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("first", &report.period.map(|(first, _)| first))?;
        map.serialize_entry("last", &report.period.map(|(_, last)| last))?;
        map.serialize_entry("totals", &report.totals)?;
        map.serialize_entry("head", &self.chain.as_ref().ok().map(Head::to_string))?;
        map.serialize_entry(
            "chain_error",
            &self.chain.as_ref().err().map(|fault| printable(fault)),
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
