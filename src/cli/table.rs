//! Tables and figures for a terminal.

use std::io::{self, Write};
use std::time::Duration;

use crate::policy::overrides::Override;
use crate::text::printable;

/// Each column is as wide as its widest cell. Control characters in a cell are escaped.
pub fn write_table<const N: usize>(
    out: &mut impl Write,
    heading: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    let rows = rows.into_iter().map(|row| row.map(|cell| printable(&cell).into_owned()));
    let rows: Vec<_> = [heading.map(String::from)].into_iter().chain(rows).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [usize; N] = std::array::from_fn(|column| width(column).unwrap_or(0));
    for row in &rows {
        let cells: Vec<_> =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        writeln!(out, "{}", cells.join("  ").trim_end())?;
    }
    Ok(())
}

pub fn write_overrides<'a>(
    out: &mut impl Write,
    overrides: impl IntoIterator<Item = &'a Override>,
) -> io::Result<()> {
    let rows = overrides.into_iter().map(|it| {
        [
            it.domain.to_string(),
            it.action.to_string(),
            format!("{:.0}", it.issued),
            it.until.map_or("no end".into(), |until| format!("{until:.0}")),
            it.user.clone(),
            it.reason.to_string(),
        ]
    });
    write_table(out, ["DOMAIN", "OVERRIDE", "SINCE", "UNTIL", "USER", "REASON"], rows)
}

/// `120ms`, `1.5s` or `4m 2s`.
pub fn rounded(millis: u64) -> String {
    match millis {
        1..1000 => format!("{millis}ms"),
        ..60_000 => format!("{}s", (millis as f64 / 100.0).round() / 10.0),
        _ => humantime::format_duration(Duration::from_secs(millis.div_ceil(1000))).to_string(),
    }
}
