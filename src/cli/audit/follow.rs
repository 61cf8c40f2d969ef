//! `audit log --follow`: gives each request as it ends, from logs that grow, rotate and are added.

use std::thread;
use std::time::Duration;

use tokio::time::Instant;

use super::cursor::Cursor;
use super::input::Input;
use crate::audit::read::{Filter, Join, LoggedRequest, MergedLogs};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// How often new logs are looked for and the cursor is saved. Both take longer with thousands of runs.
const SEARCH_INTERVAL: Duration = Duration::from_secs(1);

/// Like [`Input::for_each_request`]. It returns only if no more records can come.
pub fn for_each_request(
    input: &mut Input,
    mut logs: MergedLogs,
    filter: &Filter,
    mut cursor: Cursor,
    mut print: impl FnMut(&LoggedRequest) -> anyhow::Result<()>,
) -> anyhow::Result<u64> {
    let mut count = 0;
    let mut visit = |cursor: &Cursor, request: LoggedRequest| {
        count += 1;
        if cursor.is_behind(request.log) { Ok(()) } else { print(&request) }
    };
    let mut join = Join::new(filter);
    let mut last_search = Instant::now();
    loop {
        let next = logs.next()?;
        let is_at_end = next.is_none();
        for log in logs.take_ended() {
            if cursor.is_new_end(log) {
                cursor.catch_up(log);
            }
            join.end_log(log, &mut |it| visit(&cursor, it))?;
            cursor.note_end(log);
        }
        if let Some((log, item)) = next
            && let Some(entry) = input.entry_of(item)
        {
            cursor.note_record(log, &input.logs[log], &entry.record);
            join.add(log, entry, &mut |it| visit(&cursor, it))?;
            // With no ended request held back, the cursor can be saved after any record.
            join.release_finished(&mut |it| visit(&cursor, it))?;
        }
        if is_at_end {
            input.progress.finish_and_clear();
            if !logs.is_following() && !input.may_gain_logs() {
                break;
            }
            thread::sleep(POLL_INTERVAL);
        }
        let is_search_due = last_search.elapsed() >= SEARCH_INTERVAL;
        if is_search_due {
            cursor.save()?;
            input.add_new_logs(&mut logs)?;
            last_search = Instant::now();
        }
        if is_at_end || is_search_due {
            logs.refresh()?;
        }
    }
    cursor.save().map(|()| count)
}
