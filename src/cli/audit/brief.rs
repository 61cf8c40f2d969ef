//! The report on one screen: what needs attention, the totals, and as many clients and hosts as there
//! is room for.

use std::io::{self, Write};

use textwrap::{Options, WordSplitter};

use super::attention::{self, Commands};
use super::highlights::{Highlight, Topic};
use super::summary::LogSummary;
use super::wording::counted;
use super::{clients, tables, terminal};
use crate::text::printable;

const COLUMNS: usize = 80;
/// A screen has 24 lines, of which the prompt takes one.
const LINES: usize = 23;
/// The lines that follow what needs attention, other than the totals: two blank ones, and the last
/// command.
const FRAME: usize = 3;
/// The lines of a table other than its rows: a blank one, the titles, and the count of the rest.
const TABLE_FRAME: usize = 3;
/// The most rows that clients take from hosts.
const MAX_CLIENTS: usize = 5;

/// `above` is the message on stderr that shares the screen with the report.
pub fn write(
    out: &mut impl Write,
    summary: &LogSummary,
    commands: &Commands,
    above: Option<&str>,
) -> io::Result<()> {
    if summary.report.totals.requests == 0 && summary.heads.is_ok() {
        wrapped(&summary.no_match()).iter().try_for_each(|line| writeln!(out, "{line}"))?;
        if summary.report.own_fetches.len() > 0 {
            writeln!(out, "    {}", commands.report("--table own_fetches"))?;
        }
        return summary.unread.iter().try_for_each(|line| writeln!(out, "{line}"));
    }
    let above = above.map_or(1, |it| format!("crawlgate: {it}").chars().count().div_ceil(COLUMNS));
    let height = LINES.saturating_sub(above);
    let totals = terminal::totals(summary);
    let totals = Vec::from_iter(totals.iter().chain(&summary.unread).flat_map(|it| wrapped(it)));
    let warnings = attention::of(summary);
    let room = height.saturating_sub(totals.len() + FRAME);
    let (mut lines, left_out) = attention_lines(&warnings, commands, room);
    lines.extend(totals);

    let last = match left_out {
        0 => "The rest".into(),
        more => format!("{}, and the rest", counted(more as u64, "more warning")),
    };
    let last = format!("{last}: {}", commands.about(Topic::Other));
    let notes = summary.highlights().into_iter().filter(|it| !it.needs_attention).map(|it| it.text);
    let all_is_well = warnings.is_empty().then(|| "Nothing needs attention.".into());
    for note in all_is_well.into_iter().chain(notes).chain(verified(summary)) {
        let note = wrapped(&note);
        if lines.len() + note.len() + 2 <= height {
            lines.extend(note);
        }
    }
    lines.iter().try_for_each(|line| writeln!(out, "{line}"))?;

    let mut room = height.saturating_sub(lines.len() + 2 + TABLE_FRAME);
    let clients = clients::in_brief(&summary.report);
    let rows = clients.len.min(room).min(MAX_CLIENTS);
    if rows > 1 {
        writeln!(out)?;
        terminal::write_rows(out, &clients, rows, 20)?;
        room = room.saturating_sub(rows + TABLE_FRAME - usize::from(rows == clients.len));
    }
    let hosts = tables::hosts_in_brief(&summary.report);
    if room > 0 && hosts.len > 0 {
        writeln!(out)?;
        // A column of hits takes its width from the hosts' names.
        let width = if summary.report.totals.hits > 0 { 32 } else { 40 };
        terminal::write_rows(out, &hosts, room, width)?;
    }
    writeln!(out, "\n{last}")
}

/// The lines of the topics that fit into `room`, and how many warnings are left out.
fn attention_lines(
    warnings: &[Highlight],
    commands: &Commands,
    room: usize,
) -> (Vec<String>, usize) {
    let mut lines = Vec::new();
    let mut shown = 0;
    for topic in warnings.chunk_by(|one, other| one.topic == other.topic) {
        let text = Vec::from_iter(topic.iter().flat_map(|warning| wrapped(&warning.text)));
        if lines.len() + text.len() + 1 > room {
            break;
        }
        lines.extend(text);
        lines.push(format!("    {}", commands.about(topic[0].topic)));
        shown += topic.len();
    }
    lines.extend((shown > 0).then(String::new));
    (lines, warnings.len() - shown)
}

fn verified(summary: &LogSummary) -> Option<String> {
    Some(match summary.heads.as_ref().ok()?.len() as u64 {
        1 => "The log's chain of hashes is unbroken.".into(),
        logs => format!("The chains of hashes in {} are unbroken.", counted(logs, "log")),
    })
}

/// Lines break only at spaces, so that a host's name stays whole.
fn wrapped(text: &str) -> Vec<String> {
    let options =
        Options::new(COLUMNS).break_words(false).word_splitter(WordSplitter::NoHyphenation);
    textwrap::wrap(&printable(text), options).into_iter().map(String::from).collect()
}
