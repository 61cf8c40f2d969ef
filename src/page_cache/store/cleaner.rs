//! The cleaning thread, which measures the cache, keeps it to its size, and deletes what is dead.

use std::io;
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use super::Shared;
use super::directory::try_lock;
use super::index::Index;
use super::segment::Appender;
use super::space::Round;
use super::survey::{FileUse, IfBusy, Survey};

const TICK: Duration = Duration::from_millis(500);
/// While the cache has room, surveys are so rare that they take one part in this many of the time.
const SURVEY_SPACING: u32 = 300;
/// While the cache has room, a segment is compacted only for at least this many dead bytes.
const MIN_GAIN: u64 = 1 << 20;

struct Cleaner<'a> {
    shared: &'a Shared,
    appender: Appender,
    next_survey: Instant,
    /// When the index had last been changed, as of the last survey.
    surveyed_change: Option<SystemTime>,
}

pub fn run(shared: &Shared) {
    let Shared { directory, space, .. } = shared;
    let (appender, next_survey) = (Appender::default(), Instant::now());
    let mut cleaner = Cleaner { shared, appender, next_survey, surveyed_change: None };
    while let Some(round) = space.next_round(TICK) {
        match directory.index().and_then(|index| cleaner.clean(&index, &round)) {
            Ok(()) => {}
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                space.set_bytes(&round, 0);
                space.set_pages(0);
            }
            Err(error) => directory.warn(error),
        }
        if !round.is_due {
            cleaner.appender.leave(|_| false);
        }
        directory.close_deleted_segments();
    }
}

impl Cleaner<'_> {
    fn clean(&mut self, index: &Index, round: &Round) -> io::Result<()> {
        let Shared { directory, space, .. } = self.shared;
        let (limits, start) = (round.limits, Instant::now());
        let change = Some(index.file().metadata()?.modified()?);
        let is_time = start >= self.next_survey && change != self.surveyed_change;
        if !round.is_due && !is_time {
            return Ok(());
        }
        let listing = directory.list()?;
        if listing.index_bytes > limits.size / 2 {
            tracing::warn!(
                "the page cache has been emptied, because its index took over half of \
                 page_cache.size; raise that setting to keep more pages"
            );
            directory.delete_all()?;
            return Err(io::ErrorKind::NotFound.into());
        }
        let high_mark = limits.high_mark().min(limits.size.saturating_sub(round.wanted));
        let is_full = listing.bytes > high_mark;
        let is_overfull = listing.bytes + round.wanted > limits.size;
        space.set_bytes(round, listing.bytes);
        // One gate cleans at a time. If that one is suspended, the others step in once they must.
        let lock = (is_full || is_time).then(|| CleaningLock::try_take(index)).flatten();
        if lock.is_none() && !is_overfull {
            return Ok(());
        }
        let mut survey =
            Survey::take(directory, index, &mut self.appender, listing, limits.step())?;
        self.next_survey = Instant::now() + start.elapsed() * SURVEY_SPACING;
        self.surveyed_change = change;
        let cleaned = if is_full {
            survey.shrink_to(high_mark.saturating_sub(limits.step()))
        } else {
            let is_waste = |file: &FileUse| file.live == 0 || file.dead() > file.live.max(MIN_GAIN);
            survey.compact(is_waste, 0, IfBusy::Keep)
        };
        space.set_pages(survey.pages);
        space.set_bytes(round, survey.bytes);
        cleaned
    }
}

struct CleaningLock<'a>(&'a Index);

impl<'a> CleaningLock<'a> {
    fn try_take(index: &'a Index) -> Option<Self> {
        try_lock(index.file()).then(|| Self(index))
    }
}

impl Drop for CleaningLock<'_> {
    fn drop(&mut self) {
        let _ = self.0.file().unlock();
    }
}
