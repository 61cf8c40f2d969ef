//! CSV whose cells stay text in a spreadsheet.

use std::io::{self, Write};

use crate::text::printable;

pub struct CsvWriter<W: Write>(csv::Writer<W>);

impl<W: Write> CsvWriter<W> {
    pub fn with_header(out: W, titles: impl IntoIterator<Item = &'static str>) -> io::Result<Self> {
        let mut writer = Self(csv::Writer::from_writer(out));
        writer.write_row(titles)?;
        Ok(writer)
    }

    pub fn write_row(&mut self, cells: impl IntoIterator<Item: AsRef<str>>) -> io::Result<()> {
        let cells = cells.into_iter().map(|cell| escape_formula(cell.as_ref()));
        self.0.write_record(cells).map_err(io_error)
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Puts `'` before a cell that starts like a formula, which a spreadsheet would run.
fn escape_formula(cell: &str) -> String {
    let is_formula = cell.trim_start().starts_with(['=', '+', '-', '@']);
    format!("{}{}", if is_formula { "'" } else { "" }, printable(cell))
}

/// Converts an error and keeps its kind, by which a closed pipe is told from a failure.
fn io_error(error: csv::Error) -> io::Error {
    match error.kind() {
        csv::ErrorKind::Io(cause) => io::Error::new(cause.kind(), error),
        _ => error.into(),
    }
}
