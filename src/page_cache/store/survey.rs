//! Eviction and compaction, based on one pass over the directory and the index.
//!
//! Evicting a page removes its entry, and leaves its record as dead bytes in a segment. The space
//! comes back when the segment is deleted, after any live records have been copied out of it.
//! Pages are mostly used in the order in which they were stored, so whole segments die together.

use std::cmp::Reverse;
use std::fs::File;
use std::{io, mem};

use ahash::HashMap;

use super::directory::{Directory, FileName, FileSize, Listing, try_lock};
use super::index::{Entry, Index, Slot};
use super::record::is_lost;
use super::segment::{Appender, Records};
use crate::sys::file::Wait;

/// The pages' times of use are kept for about so many equal shares of the cache.
const SAMPLES: u64 = 4096;

pub struct Survey<'a> {
    directory: &'a Directory,
    index: &'a Index,
    appender: &'a mut Appender,
    /// The size of new segments, and the most that is copied before old ones are deleted.
    step: u64,
    files: HashMap<FileName, FileUse>,
    /// Times of use, latest first, each with the bytes that it stands for.
    sample: Vec<(u64, u64)>,
    pub pages: u64,
    pub bytes: u64,
}

#[derive(Clone, Copy)]
pub struct FileUse {
    size: FileSize,
    /// The bytes that the index points to.
    pub live: u64,
    /// The file is a segment that was idle before the index was read, so `live` has missed no page.
    is_counted: bool,
}

/// What to do with a file that a gate writes to while it is being compacted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IfBusy {
    Keep,
    /// Send a segment's writer elsewhere, and delete it even if that fails.
    Delete,
}

impl<'a> Survey<'a> {
    /// Also removes the entries whose files are gone.
    pub fn take(
        directory: &'a Directory,
        index: &'a Index,
        appender: &'a mut Appender,
        listing: Listing,
        step: u64,
    ) -> io::Result<Self> {
        let Listing { files, bytes, .. } = listing;
        let files = files.into_iter().map(|(name, size)| {
            let is_segment = matches!(name, FileName::Segment(_));
            let is_counted = is_segment && lock_if_idle(directory, name, size).is_some();
            (name, FileUse { size, live: 0, is_counted })
        });
        let files = files.collect();
        let mut this =
            Self { directory, index, appender, step, files, sample: Vec::new(), pages: 0, bytes };
        let mut unsampled = 0;
        index.scan(|slot| {
            let is_gone = |name| !this.files.contains_key(&name) && directory.is_missing(name);
            if files_of(&slot.entry).any(is_gone) {
                return directory.remove_page(index, &slot).map(drop);
            }
            this.pages += 1;
            for name in files_of(&slot.entry) {
                if let Some(file) = this.files.get_mut(&name) {
                    let share = file.share(name, &slot.entry);
                    file.live += share;
                    unsampled += share;
                }
            }
            if unsampled > bytes / SAMPLES {
                this.sample.push((slot.entry.used, mem::take(&mut unsampled)));
            }
            Ok(())
        })?;
        this.sample.sort_unstable_by_key(|&(used, _)| Reverse(used));
        Ok(this)
    }

    /// Evicts and compacts until the directory has at most `limit` bytes, and about a step less.
    ///
    /// Only a segment that is a quarter dead is compacted, and more is evicted if those do not
    /// suffice. So at most three bytes are copied for each that is freed.
    pub fn shrink_to(&mut self, limit: u64) -> io::Result<()> {
        let is_worthwhile = |file: &FileUse| file.dead() >= file.size.length / 4;
        while self.bytes > limit {
            let dead: u64 =
                self.files.values().filter(|it| is_worthwhile(it)).map(FileUse::dead).sum();
            let before = (self.sample.len(), self.files.len());
            self.evict((self.bytes + self.step).saturating_sub(limit + dead))?;
            self.compact(is_worthwhile, limit, IfBusy::Keep)?;
            if (self.sample.len(), self.files.len()) == before {
                break;
            }
        }
        Ok(())
    }

    /// Deletes the files that `select` picks, emptiest first, after copying what is live in them.
    /// Nothing more is copied once the directory would have at most `limit` bytes.
    pub fn compact(
        &mut self,
        select: impl Fn(&FileUse) -> bool,
        limit: u64,
        if_busy: IfBusy,
    ) -> io::Result<()> {
        let mut chosen = Vec::from_iter(self.files.iter().map(|(name, file)| (*name, *file)));
        chosen.retain(|(_, file)| select(file));
        chosen.sort_unstable_by_key(|(_, file)| file.live * 1000 / file.size.length.max(1));
        let (mut batch, mut to_copy, mut to_free) = (HashMap::default(), 0, 0);
        for (name, file) in chosen {
            if file.live > 0 && self.bytes.saturating_sub(to_free) <= limit {
                break;
            }
            if to_copy + file.live > self.step || (to_copy == 0 && file.live > 0) {
                self.replace(mem::take(&mut batch), if_busy)?;
                (to_copy, to_free) = (0, 0);
            }
            self.files.remove(&name);
            if let (FileName::Segment(id), IfBusy::Delete) = (name, if_busy) {
                let _ = self.directory.seal(id);
            }
            if lock_if_idle(self.directory, name, file.size).is_some() || if_busy.deletes(name) {
                batch.insert(name, file);
                to_copy += file.live;
                to_free += file.dead();
            }
        }
        self.replace(batch, if_busy)
    }

    /// Removes the pages that were used longest ago, and that have about `bytes` together.
    fn evict(&mut self, bytes: u64) -> io::Result<()> {
        let (mut horizon, mut sum) = (None, 0);
        while sum < bytes
            && let Some((used, share)) = self.sample.pop()
        {
            horizon = Some(used);
            sum += share;
        }
        let Some(horizon) = horizon else { return Ok(()) };
        self.index.scan(|slot| {
            if slot.entry.used > horizon || !self.directory.remove_page(self.index, &slot)? {
                return Ok(());
            }
            self.pages = self.pages.saturating_sub(1);
            let Entry { location, body_file, .. } = slot.entry;
            if let Some(segment) = self.files.get_mut(&FileName::Segment(location.segment)) {
                segment.live = segment.live.saturating_sub(location.length.into());
            }
            if let Some(body) = body_file.and_then(|id| self.files.remove(&FileName::Body(id))) {
                self.bytes = self.bytes.saturating_sub(body.size.on_disk);
            }
            Ok(())
        })
    }

    /// Deletes files that were found idle, once their live records have been copied.
    fn replace(
        &mut self,
        mut files: HashMap<FileName, FileUse>,
        if_busy: IfBusy,
    ) -> io::Result<()> {
        self.appender.leave(|name| files.contains_key(&name));
        // A file that is deleted even if it is busy may have gained pages since they were counted.
        let is_dead = |file: &FileUse| file.live == 0 && file.is_counted && if_busy == IfBusy::Keep;
        if !files.values().all(is_dead) {
            self.rescue(&mut files)?;
        }
        for (name, file) in files {
            // The lock is kept until the file is gone, or its writer could still add to it.
            let lock = lock_if_idle(self.directory, name, file.size);
            if lock.is_some() || if_busy.deletes(name) {
                self.directory.delete(name)?;
                self.bytes = self.bytes.saturating_sub(file.size.on_disk);
            }
        }
        Ok(())
    }

    /// Copies the live records out of segments, and takes the bodies that are in use out of `files`.
    /// The index is read again, since a file's writer may have finished with it after the survey.
    fn rescue(&mut self, files: &mut HashMap<FileName, FileUse>) -> io::Result<()> {
        let (mut slots, mut bytes) = (Vec::new(), 0);
        self.index.scan(|slot| {
            if let Some(id) = slot.entry.body_file {
                files.remove(&FileName::Body(id));
            }
            if files.contains_key(&FileName::Segment(slot.entry.location.segment)) {
                slots.push(slot);
                bytes += u64::from(slot.entry.location.length);
            }
            if bytes >= Appender::write_size(self.step).max(1) {
                bytes = 0;
                self.copy(mem::take(&mut slots))?;
            }
            Ok(())
        })?;
        self.copy(slots)
    }

    fn copy(&mut self, slots: Vec<Slot>) -> io::Result<()> {
        let (mut readable, mut records) = (Vec::new(), Vec::new());
        for slot in slots {
            match self.directory.read_raw(slot.entry.location, Wait::Allowed) {
                Ok(record) => {
                    self.bytes += record.len() as u64;
                    readable.push(slot);
                    records.push(record);
                }
                Err(error) if is_lost(&error) => {
                    self.directory.remove_page(self.index, &slot)?;
                }
                Err(error) => return Err(error),
            }
        }
        if records.is_empty() {
            return Ok(());
        }
        self.appender.append(self.directory, self.step, &Records::Copied(records), |locations| {
            let mut moves = readable.iter().zip(locations);
            moves.try_for_each(|(slot, to)| self.index.relocate(slot, to).map(drop))
        })
    }
}

impl FileUse {
    pub fn dead(&self) -> u64 {
        self.size.length.saturating_sub(self.live)
    }

    /// How many of the file's bytes belong to a page.
    fn share(&self, name: FileName, entry: &Entry) -> u64 {
        match name {
            FileName::Segment(_) => self.size.length.min(entry.location.length.into()),
            FileName::Body(_) => self.size.on_disk,
        }
    }
}

impl IfBusy {
    fn deletes(self, name: FileName) -> bool {
        self == Self::Delete && matches!(name, FileName::Segment(_))
    }
}

/// `None` if somebody is writing to the file, or has done so since it was listed.
fn lock_if_idle(directory: &Directory, name: FileName, listed: FileSize) -> Option<File> {
    let file = directory.open(name).ok().filter(try_lock)?;
    (file.metadata().ok()?.len() == listed.length).then_some(file)
}

fn files_of(entry: &Entry) -> impl Iterator<Item = FileName> {
    [FileName::Segment(entry.location.segment)]
        .into_iter()
        .chain(entry.body_file.map(FileName::Body))
}
