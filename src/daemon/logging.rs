//! The service log: one plain line per event, on stderr.

use std::fmt;
use std::os::fd::AsFd;

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

use super::stderr::Stderr;
use crate::text::printable;

/// Shows the gate's own events from `level` up.
pub fn log_to_stderr(level: Level) {
    let format = LineFormat { journal: stderr_is_the_journal() };
    let layer = tracing_subscriber::fmt::layer()
        .log_internal_errors(false)
        .event_format(format)
        .with_writer(|| Stderr);
    let ours = Targets::new().with_target(env!("CARGO_CRATE_NAME"), level);
    let _ = tracing_subscriber::registry().with(layer).with(ours).try_init();
}

struct LineFormat {
    journal: bool,
}

impl<S, N> FormatEvent<S, N> for LineFormat
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let (priority, label) = match *event.metadata().level() {
            Level::ERROR => (3, "error: "),
            Level::WARN => (4, "warning: "),
            _ => (6, ""),
        };
        let mut message = String::new();
        context.format_fields(Writer::new(&mut message), event)?;
        let message = printable(&message);
        // The journal adds time and name itself, and reads a leading <N> as the priority.
        match self.journal {
            true => writeln!(line, "<{priority}>{message}"),
            false => writeln!(line, "crawlgate: {label}{message}"),
        }
    }
}

/// The variable is inherited by programs whose stderr leads elsewhere, so it names the stream.
fn stderr_is_the_journal() -> bool {
    let (Ok(journal), Ok(stderr)) =
        (std::env::var("JOURNAL_STREAM"), nix::sys::stat::fstat(std::io::stderr().as_fd()))
    else {
        return false;
    };
    journal == format!("{}:{}", stderr.st_dev, stderr.st_ino)
}
