//! A line of live counts at the foot of the terminal.
//!
//! The command writes to the same terminal at any moment, so the line is kept out of its way:
//! the last row is taken out of the scrolling region.

use std::env;
use std::io::{self, Write};

use nix::unistd::{getpgrp, tcgetpgrp};
use terminal_size::{Height, Width, terminal_size_of};

use crate::daemon::Stderr;
use crate::text::clipped;

const SAVE_CURSOR: &str = "\x1b7";
const RESTORE_CURSOR: &str = "\x1b8";
/// Moves the cursor down and up again, which scrolls if the cursor is in the last row.
const MAKE_ROOM: &str = "\x1bD\x1b[A";
const ERASE_BELOW: &str = "\x1b[J";
const ERASE_ROW: &str = "\x1b[2K";
const SCROLL_ALL: &str = "\x1b[r";

#[derive(Default)]
pub struct StatusLine {
    /// The terminal's columns and rows, while its last row is ours.
    size: Option<(u16, u16)>,
}

impl StatusLine {
    /// Does nothing unless stderr is a terminal and we are its foreground job.
    pub fn show(&mut self, text: &str) {
        let Some(size @ (columns, rows)) = usable_size() else { return self.hide() };
        let mut codes = String::new();
        if self.size.is_some_and(|old| old != size) {
            // The old line has moved with the resize, to somewhere below the cursor.
            codes += &format!("{SAVE_CURSOR}{SCROLL_ALL}{RESTORE_CURSOR}{ERASE_BELOW}");
        }
        if self.size.replace(size) != Some(size) {
            codes += &format!("{MAKE_ROOM}{SAVE_CURSOR}\x1b[1;{}r{RESTORE_CURSOR}", rows - 1);
        }
        let text = clipped(text, usize::from(columns - 1));
        codes +=
            &format!("{SAVE_CURSOR}\x1b[{rows}H\x1b[m{ERASE_ROW}\x1b[7m{text}{RESTORE_CURSOR}");
        write(&codes);
    }

    pub fn hide(&mut self) {
        if let Some((_, rows)) = self.size.take() {
            write(&format!("{SAVE_CURSOR}{SCROLL_ALL}\x1b[{rows}H{ERASE_ROW}{RESTORE_CURSOR}"));
        }
    }
}

impl Drop for StatusLine {
    fn drop(&mut self) {
        self.hide();
    }
}

fn usable_size() -> Option<(u16, u16)> {
    let (Width(columns), Height(rows)) = terminal_size_of(io::stderr())?;
    let is_capable = env::var_os("TERM").is_some_and(|term| !term.is_empty() && term != "dumb");
    let is_ours = tcgetpgrp(io::stderr()) == Ok(getpgrp());
    (is_capable && is_ours && columns > 1 && rows > 2).then_some((columns, rows))
}

/// Sends `codes` in one write, so that the command's output does not land in the middle.
fn write(codes: &str) {
    let _ = Stderr.write_all(codes.as_bytes());
}
