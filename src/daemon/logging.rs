//! The service log: which events are shown, and how each becomes one plain line on stderr.

use std::sync::LazyLock;
use std::{env, fmt};

use jiff::Timestamp;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::{EnvFilter, filter_fn};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::writer::MakeWriterExt;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields, FormattedFields, MakeWriter};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

use super::stderr::{DebugStderr, Stderr};
use crate::sys;
use crate::text::printable;

const VARIABLE: &str = "CRAWLGATE_LOG";
const CRATE: &str = env!("CARGO_CRATE_NAME");

/// Selects the events that are shown.
pub struct LogFilter(EnvFilter);

#[derive(Debug, thiserror::Error)]
#[error(
    "{VARIABLE} cannot be {value:?}; give a level (off, error, warn, info, debug or trace), or a \
     filter such as crawlgate::upstream=debug"
)]
pub struct InvalidFilter {
    value: String,
}

impl LogFilter {
    /// The filter in `CRAWLGATE_LOG`. Modules that the variable leaves out keep the `default` level.
    pub fn from_env(default: LevelFilter) -> Result<Self, InvalidFilter> {
        Self::parse(&env::var_os(VARIABLE).unwrap_or_default().to_string_lossy(), default)
    }

    fn parse(value: &str, default: LevelFilter) -> Result<Self, InvalidFilter> {
        let directives = value.split(',').map(str::trim).filter(|it| !it.is_empty());
        // tracing would take a mistyped level for the name of a module, and show nothing more.
        let is_unknown_word = |directive: &str| {
            !directive.contains(['=', '[', ']'])
                && !directive.starts_with(CRATE)
                && directive.parse::<LevelFilter>().is_err()
        };
        // Naming the span of a request keeps its id on the lines of whichever module is selected.
        let base = format!("[request]=off,{default}");
        let all = directives.clone().fold(base, |all, directive| all + "," + directive);
        match EnvFilter::builder().with_regex(false).parse(all) {
            Ok(filter) if !directives.clone().any(is_unknown_word) => Ok(Self(filter)),
            _ => Err(InvalidFilter { value: value.into() }),
        }
    }
}

impl<L: Into<LevelFilter>> From<L> for LogFilter {
    fn from(level: L) -> Self {
        Self(EnvFilter::default().add_directive(level.into().into()))
    }
}

/// Starts the service log. Only the first call in a process has an effect.
pub fn log_to_stderr(filter: impl Into<LogFilter>) {
    let writer = (|| Stderr).with_max_level(Level::INFO).or_else(|| DebugStderr);
    let _ = subscriber(filter.into(), writer).try_init();
}

fn subscriber<W>(LogFilter(filter): LogFilter, writer: W) -> impl Subscriber
where
    W: for<'a> MakeWriter<'a> + 'static,
{
    let lines = tracing_subscriber::fmt::layer()
        .log_internal_errors(false)
        .event_format(LineFormat)
        .with_writer(writer);
    // Libraries log headers and passwords, so no filter may select their events. This test has no
    // level of its own, which would raise the maximum that makes a disabled `debug!` free.
    let own_events = filter_fn(|metadata| metadata.target().starts_with(CRATE));
    tracing_subscriber::registry().with(lines).with(filter).with(own_events)
}

/// A whole line of the log, in which `message` cannot control a terminal or begin another line.
pub(super) fn line(level: Level, message: &str) -> String {
    static IS_JOURNAL: LazyLock<bool> = LazyLock::new(sys::process::stderr_is_journal);
    let message = printable(message);
    let (priority, label) = match level {
        Level::ERROR => (3, "error: ".into()),
        Level::WARN => (4, "warning: ".into()),
        Level::INFO => (6, String::new()),
        _ => (7, format!("debug: {:.3} ", Timestamp::now())),
    };
    // The journal adds the time and the name itself, and reads a leading <N> as the priority.
    if *IS_JOURNAL {
        format!("<{priority}>{message}\n")
    } else {
        format!("crawlgate: {label}{message}\n")
    }
}

struct LineFormat;

impl<S, N> FormatEvent<S, N> for LineFormat
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut out: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let level = *event.metadata().level();
        let mut text = String::new();
        let mut message = Writer::new(&mut text);
        for span in context.event_scope().into_iter().flat_map(|scope| scope.from_root()) {
            if let Some(fields) = span.extensions().get::<FormattedFields<N>>() {
                write!(message, "{fields} ")?;
            }
        }
        if level > Level::INFO {
            let module = event.metadata().target().split("::").nth(1);
            write!(message, "{}: ", module.unwrap_or(CRATE))?;
        }
        context.format_fields(message, event)?;
        out.write_str(&line(level, &text))
    }
}

#[test]
fn the_maximum_level_stays_low_so_that_debug_lines_cost_nothing() {
    let unset = LogFilter::parse("", LevelFilter::INFO).unwrap();
    for filter in [unset, LevelFilter::INFO.into()] {
        assert_eq!(subscriber(filter, std::io::sink).max_level_hint(), Some(LevelFilter::INFO));
    }
}
