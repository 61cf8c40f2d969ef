//! What commands report: messages, JSON lines and exit statuses.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use serde::Serialize;

use crate::text::{printable, printable_json};

/// Exit status of a negative answer: a URL that is disallowed, a log that does not verify.
pub const NEGATIVE: u8 = 1;
/// Exit status of an error.
pub const FAILED: u8 = 2;

/// Writes a message to stderr. A failed write does not change the exit status.
pub fn say(message: impl Display) {
    let _ = writeln!(io::stderr(), "crawlgate: {message}");
}

pub fn warn(message: impl Display) {
    say(format_args!("warning: {}", printable(&message.to_string())));
}

/// Says that what was asked for is not there, and gives the exit status for that.
pub fn not_found(message: &str) -> ExitCode {
    say(message);
    ExitCode::from(NEGATIVE)
}

pub fn write_json_line(out: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    writeln!(out, "{}", printable_json(&serde_json::to_string(value)?))
}
