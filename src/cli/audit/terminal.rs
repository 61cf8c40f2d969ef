//! The full report, or some of its tables, as plain text.

use std::io::{self, Write};

use bytesize::ByteSize;

use super::summary::LogSummary;
use super::table::{Table, Value};
use super::wording::{counted, date_time, label, number};
use super::{clients, tables};
use crate::audit::read::Disposition;
use crate::audit::report::Report;
use crate::text::{clipped, printable};

pub fn write_full(out: &mut impl Write, summary: &LogSummary, top: usize) -> io::Result<()> {
    let highlights = summary.first_lines().into_iter().map(|highlight| highlight.text);
    for line in totals(summary).into_iter().chain(highlights).chain(summary.operator.in_words()) {
        writeln!(out, "{}", printable(&line))?;
    }
    match summary.heads.as_deref() {
        Ok([head]) => writeln!(out, "The chain is unbroken up to {head}")?,
        Ok(heads) => {
            writeln!(out, "Each of the {} chains is unbroken, up to", heads.len())?;
            heads.iter().take(top).try_for_each(|head| writeln!(out, "  {head}"))?;
            if heads.len() > top {
                writeln!(out, "  {} more not shown.", number((heads.len() - top) as u64))?;
            }
        }
        Err(error) => writeln!(out, "The chain does not verify: {error}")?,
    }
    summary.caveats.iter().try_for_each(|caveat| writeln!(out, "{caveat}"))?;
    for table in &tables::worth_showing(&summary.report) {
        writeln!(out)?;
        write_table(out, table, top)?;
    }
    match summary.listing.is_complete() && summary.report.totals.requests > 0 {
        true => write_requests(out, summary),
        false => Ok(()),
    }
}

/// Writes the tables whose names in JSON are `keys`.
pub fn write_tables(
    out: &mut impl Write,
    report: &Report,
    keys: &[String],
    top: usize,
) -> io::Result<()> {
    let tables = tables::of(report);
    let tables = keys.iter().filter_map(|key| tables.iter().find(|table| table.key == key));
    for (index, table) in tables.enumerate() {
        if index > 0 {
            writeln!(out)?;
        }
        if report.filter.names_hosts() && clients::NOT_FOR_OWNERS.contains(&table.key) {
            let why = "a report for a host or domain is meant for its owner";
            writeln!(out, "{}\n  left out, since {why}", table.title)?;
        } else {
            write_table(out, table, top)?;
        }
    }
    Ok(())
}

/// A line for the requests and their period, and one for what became of them.
pub fn totals(summary: &LogSummary) -> [String; 2] {
    let report @ Report { totals, .. } = &summary.report;
    let requests = format!("{} {}", counted(totals.requests, "request"), summary.scope);
    let period = report.period.map_or(String::new(), |(first, last)| {
        format!(", from {} to {} UTC", date_time(first), date_time(last))
    });
    let part = |(it, count)| {
        let withheld = match it {
            Disposition::Sent => totals.withheld - report.withheld_hits,
            Disposition::FromPageCache => report.withheld_hits,
            _ => 0,
        };
        let part = format!("{} {}", number(count), label(it));
        match withheld {
            0 => part,
            _ => format!("{part} (with {} withheld)", counted(withheld, "answer")),
        }
    };
    let parts: Vec<_> = tables::dispositions(report).map(part).collect();
    [
        format!("{}{period}", requests.trim_end()),
        format!("{}; {} received", parts.join(", "), ByteSize(totals.bytes)),
    ]
}

fn write_requests(out: &mut impl Write, summary: &LogSummary) -> io::Result<()> {
    let latest = summary.listing.latest();
    match summary.listing.has_earlier() {
        true => {
            let shown = number(latest.len() as u64);
            writeln!(out, "\nThe last {shown} requests; --html FILE and --json list them all")?;
        }
        false => writeln!(out, "\nEvery request")?,
    }
    latest.into_iter().try_for_each(|it| {
        let time = it.time.strftime("%F %T%.3f");
        let outcome = it.outcome();
        writeln!(out, "  {time}  {outcome:24}  {:7}  {} {}", it.status, it.method, it.url)
    })
}

fn write_table(out: &mut impl Write, table: &Table, top: usize) -> io::Result<()> {
    writeln!(out, "{}", table.title)?;
    if table.len == 0 { writeln!(out, "  none") } else { write_rows(out, table, top, 80) }
}

/// Writes the column titles and the first `top` rows, with texts cut to `max_chars`.
pub fn write_rows(
    out: &mut impl Write,
    table: &Table,
    top: usize,
    max_chars: usize,
) -> io::Result<()> {
    let cells = |row: Vec<Value>| {
        row.iter().map(|value| clipped(&value.text(), max_chars).into()).collect()
    };
    let titles = table.shown_columns().map(|column| column.title.to_uppercase()).collect();
    let rows: Vec<Vec<String>> =
        [titles].into_iter().chain(table.shown_rows().take(top).map(cells)).collect();
    let width = |index: usize| rows.iter().map(|row| row[index].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..table.shown_columns().count()).map(width).collect();
    for row in &rows {
        for ((cell, column), &width) in row.iter().zip(table.shown_columns()).zip(&widths) {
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
