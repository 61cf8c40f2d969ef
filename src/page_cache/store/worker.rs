//! The writing thread, which does the queue's jobs in order.
//!
//! A page's bytes are written before the index points to them, so a gate that is killed leaves only
//! bytes that nothing points to. Nothing is synced: after a power cut, checksums find the losses.

use std::io;
use std::mem;
use std::sync::Arc;

use super::Shared;
use super::claim::ByteLock;
use super::directory::{FileName, check_disk_space};
use super::drafts::{Draft, DraftFile, Drafts};
use super::index::{self, Entry, Index, Location, UrlHash};
use super::queue::{Job, Put, Removal};
use super::record::{Body, Encoded};
use super::segment::{Appender, Records};
use crate::sys::file::Wait;

struct Worker<'a> {
    shared: &'a Shared,
    appender: Appender,
    drafts: Drafts,
    /// The index, once this batch has opened it.
    index: Option<Arc<Index>>,
    /// Pages that will be written with one call.
    gathered: Vec<Put>,
    /// The most that they add to the directory, with their entries.
    gathered_bytes: u64,
    /// Their bodies' files, which stay locked until the index points to them.
    finished: Vec<DraftFile>,
    /// The claims that end with this batch.
    unlocks: Vec<ByteLock>,
}

pub fn run(shared: &Shared) {
    let mut worker = Worker {
        shared,
        appender: Appender::default(),
        drafts: Drafts::default(),
        index: None,
        gathered: Vec::new(),
        gathered_bytes: 0,
        finished: Vec::new(),
        unlocks: Vec::new(),
    };
    while let Some(batch) = shared.queue.next_batch() {
        if batch.is_empty() {
            worker.appender.leave(|_| false);
        }
        for job in batch {
            let done = worker.handle(job);
            worker.report(done);
        }
        worker.write_gathered();
        worker.unlocks.clear();
        worker.drafts.delete_abandoned(&shared.directory);
        worker.index = None;
    }
    worker.drafts.abandon_all();
    worker.drafts.delete_abandoned(&shared.directory);
}

impl Worker<'_> {
    fn handle(&mut self, job: Job) -> io::Result<()> {
        match job {
            Job::Put(put) => self.gather(put),
            Job::Finish { mut record, time, draft } => {
                let Some(file) = self.drafts.finish(&draft) else {
                    let (url, which) = (record.key.url_hash(), Removal::replaced_by(&record));
                    return self.handle(Job::Remove { url, which });
                };
                record.body = Body::File(file.body());
                self.finished.push(file);
                self.gather(Put { record: record.encode(), time, refreshes: None });
            }
            Job::Remove { url, which } => {
                self.write_gathered();
                self.remove(url, which)?;
            }
            Job::Append { draft, chunk } => {
                self.append(&draft, &chunk).inspect_err(|_| draft.abandon())?;
            }
            Job::Touch { position, time } => self.index()?.touch(position, time)?,
            Job::Flush(done) => {
                self.write_gathered();
                let _ = done.send(());
            }
            Job::Unlock(lock) => self.unlocks.push(lock),
            Job::Wake => {}
        }
        Ok(())
    }

    fn append(&mut self, draft: &Arc<Draft>, chunk: &[u8]) -> io::Result<()> {
        let Shared { directory, space, .. } = self.shared;
        let bytes = chunk.len() as u64;
        self.drafts.delete_abandoned(directory);
        if draft.is_abandoned() || !self.drafts.have_room(draft, bytes, space.limits().max_page()) {
            draft.abandon();
            return Ok(());
        }
        self.wait_for_room(bytes)?;
        self.drafts.append(directory, draft, chunk)?;
        space.add(bytes);
        Ok(())
    }

    fn gather(&mut self, page: Put) {
        self.gathered_bytes += page.record.sectors().len() as u64 + index::MAX_GROWTH;
        self.gathered.push(page);
        if self.gathered_bytes >= Appender::write_size(self.shared.space.limits().step()) {
            self.write_gathered();
        }
    }

    fn write_gathered(&mut self) {
        let (pages, bytes) = (mem::take(&mut self.gathered), mem::take(&mut self.gathered_bytes));
        if pages.is_empty() {
            return;
        }
        let written = self.write(&pages, bytes);
        if written.is_err() {
            // The pages that these were to replace are out of date.
            for page in pages.iter().filter(|page| page.refreshes.is_none()) {
                let Encoded { url, scope_tag, variant_tag, .. } = page.record.record;
                let _ = self.remove(url, Removal::Variant { scope_tag, variant_tag });
            }
        }
        self.finished.clear();
        self.report(written);
    }

    fn write(&mut self, pages: &[Put], bytes: u64) -> io::Result<()> {
        let shared = self.shared;
        let index = self.wait_for_room(bytes)?;
        let records = Records::New(pages.iter().map(|page| &page.record).collect());
        let enter = |locations: Vec<Location>| {
            pages.iter().zip(locations).try_for_each(|(page, at)| publish(page, shared, &index, at))
        };
        let segment_size = shared.space.limits().step();
        let written = self.appender.append(&shared.directory, segment_size, &records, enter);
        shared.space.add(bytes);
        written
    }

    fn remove(&mut self, url: UrlHash, which: Removal) -> io::Result<()> {
        let index = self.index()?;
        // A cleaner may move a record between the lookup and the removal, which then has no effect.
        loop {
            let slots = index.lookup(url, Wait::Allowed)?;
            let mut is_done = true;
            for slot in slots.iter().filter(|slot| which.includes(&slot.entry)) {
                is_done &= self.shared.directory.remove_page(&index, slot)?;
            }
            if is_done {
                return Ok(());
            }
        }
    }

    /// Gives the index, once there is room for `bytes` in the cache and on the disk.
    fn wait_for_room(&mut self, bytes: u64) -> io::Result<Arc<Index>> {
        if !self.shared.space.wait_for_room(bytes) {
            return Err(io::Error::new(io::ErrorKind::TimedOut, "eviction cannot keep up"));
        }
        let index = self.shared.directory.create_index(self.shared.space.limits().size)?;
        check_disk_space(index.file(), bytes)?;
        Ok(self.index.insert(index).clone())
    }

    fn index(&mut self) -> io::Result<Arc<Index>> {
        match &self.index {
            Some(index) => Ok(index.clone()),
            None => Ok(self.index.insert(self.shared.directory.index()?).clone()),
        }
    }

    fn report(&self, result: io::Result<()>) {
        // A cache that has been cleared or deleted has nothing left to change.
        if let Some(error) = result.err().filter(|it| it.kind() != io::ErrorKind::NotFound) {
            self.shared.directory.warn(error);
        }
    }
}

/// Points the index to a page's record, and deletes the bodies of the pages that it displaces.
fn publish(page: &Put, shared: &Shared, index: &Index, location: Location) -> io::Result<()> {
    let Encoded { url, scope_tag, variant_tag, body_file, .. } = page.record.record;
    let entry = Entry {
        url_tag: url.tag(),
        scope_tag,
        variant_tag,
        body_file,
        stored: page.refreshes.map_or(page.time, |old| old.stored),
        location,
        used: page.time,
    };
    let mut old_slot = None;
    if page.refreshes.is_some() {
        let slots = index.lookup(url, Wait::Allowed)?;
        old_slot = slots.into_iter().find(|slot| slot.entry.is_page(&entry));
        if old_slot.is_none() {
            return Ok(());
        }
    }
    let displaced = index.insert(url, &entry, shared.space.limits().max_index())?;
    if let Some(old) = old_slot.filter(|old| !old.entry.is_variant(&entry)) {
        index.remove(&old)?;
    }
    (displaced.iter().filter_map(|it| it.body_file))
        .filter(|&id| Some(id) != entry.body_file)
        .try_for_each(|id| shared.directory.delete(FileName::Body(id)))
}
