//! `audit log --follow`: gives each request as it ends, from logs that grow, rotate and are added.

use std::thread;
use std::time::Duration;

use super::cursor::Cursor;
use super::input::Input;
use crate::audit::read::{Filter, Join, LoggedRequest, MergedLogs};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// New logs are looked for, and the cursor is saved, at every so many polls. Both take longer with
/// thousands of runs.
const POLLS_PER_SEARCH: u64 = 5;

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
    for poll in 0_u64.. {
        while let Some((log, item)) = logs.next()? {
            let Some(entry) = input.entry_of(item) else { continue };
            if cursor.is_first_new(log, &entry.record) {
                join.release_finished(&mut |it| visit(&cursor, it))?;
                cursor.catch_up(log);
            }
            cursor.note_record(log, &input.logs[log], &entry.record);
            join.add(log, entry, &mut |it| visit(&cursor, it))?;
        }
        input.progress.finish_and_clear();
        join.release_finished(&mut |it| visit(&cursor, it))?;
        for log in logs.take_ended() {
            if cursor.is_new_end(log) {
                cursor.catch_up(log);
            }
            join.end_log(log, &mut |it| visit(&cursor, it))?;
            cursor.note_end(log);
        }
        if !logs.is_following() && !input.may_gain_logs() {
            break;
        }
        if poll % POLLS_PER_SEARCH == 0 {
            cursor.save()?;
            input.add_new_logs(&mut logs)?;
        }
        thread::sleep(POLL_INTERVAL);
        logs.refresh()?;
    }
    cursor.save().map(|()| count)
}
