//! The report as plain text.

use std::io::{self, Write};

use bytesize::ByteSize;

use super::summary::LogSummary;
use super::table::{Table, Value};
use super::tables;
use super::wording::{counted, date_time, label, number};
use crate::audit::read::Disposition;
use crate::audit::report::Report;
use crate::text::{clipped, printable};

pub fn write(out: &mut impl Write, summary: &LogSummary, top: usize) -> io::Result<()> {
    write_totals(out, summary)?;
    let highlights = summary.highlights().into_iter().map(|highlight| highlight.text);
    for line in highlights.chain(summary.operator.in_words()) {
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
    for table in tables::of(&summary.report).iter().filter(|table| table.len > 0) {
        write_table(out, table, top)?;
    }
    match summary.listing.is_complete() && summary.report.totals.requests > 0 {
        true => write_requests(out, summary),
        false => Ok(()),
    }
}

fn write_totals(out: &mut impl Write, summary: &LogSummary) -> io::Result<()> {
    let report @ Report { totals, .. } = &summary.report;
    let requests = format!("{} {}", counted(totals.requests, "request"), printable(&summary.scope));
    write!(out, "{}", requests.trim_end())?;
    if let Some((first, last)) = report.period {
        write!(out, ", from {} to {} UTC", date_time(first), date_time(last))?;
    }
    let part = |(it, count): (Disposition, u64)| format!("{} {}", number(count), label(it));
    let parts: Vec<_> = tables::dispositions(report).map(part).collect();
    let (withheld, received) = (number(totals.withheld), ByteSize(totals.bytes));
    writeln!(out, "\n{}; {withheld} withheld, {received} received", parts.join(", "))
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
        let (time, outcome) = (it.time.strftime("%F %T%.3f"), it.outcome());
        writeln!(out, "  {time}  {outcome:24}  {:7}  {} {}", it.status, it.method, it.url)
    })
}

fn write_table(out: &mut impl Write, table: &Table, top: usize) -> io::Result<()> {
    let cells =
        |row: Vec<Value>| row.iter().map(|value| clipped(&value.text(), 80).into()).collect();
    let titles = table.shown_columns().map(|column| column.title.to_uppercase()).collect();
    let rows: Vec<Vec<String>> =
        [titles].into_iter().chain(table.shown_rows().take(top).map(cells)).collect();
    let width = |index: usize| rows.iter().map(|row| row[index].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..table.shown_columns().count()).map(width).collect();
    writeln!(out, "\n{}", table.title)?;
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
