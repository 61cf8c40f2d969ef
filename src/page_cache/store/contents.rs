//! The cache as a command reads and clears it, beside any running gates. Every call blocks.

use std::cmp::Reverse;
use std::io::{self, Cursor, Read, Seek};
use std::mem;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use flate2::CrcReader;

use super::Error;
use super::directory::{Directory, FileName};
use super::index::{Index, Slot, UrlHash};
use super::record::{Body, damage, is_lost};
use super::segment::Appender;
use super::space::Limits;
use super::survey::{IfBusy, Survey};
use crate::sys::file::Wait;

pub struct Contents {
    directory: Directory,
    /// There is none after a full clear, until a gate stores a page.
    index: Option<Arc<Index>>,
}

pub struct Page {
    pub url: Arc<str>,
    pub head: Bytes,
    pub used: SystemTime,
    body: Body,
}

impl Contents {
    /// `None` if no gate has made a cache in `dir`.
    pub fn open(dir: &Path) -> Result<Option<Self>, Error> {
        let directory = Directory::at(dir)?;
        if !directory.exists().map_err(|it| directory.unusable(it))? {
            return Ok(None);
        }
        let index = unless_lost(directory.index()).map_err(|it| directory.unusable(it))?;
        Ok(Some(Self { directory, index }))
    }

    /// Shows `visit` every page, in no useful order.
    pub fn for_each(&self, mut visit: impl FnMut(Page)) -> Result<(), Error> {
        self.with_index(|index| {
            index.scan(|slot| self.read(&slot).map(|page| page.into_iter().for_each(&mut visit)))
        })
    }

    /// The pages of a URL, newest first.
    pub fn pages_of(&self, url: &str) -> Result<Vec<Page>, Error> {
        self.with_index(|index| {
            let mut slots = index.lookup(UrlHash::of(url), Wait::Allowed)?;
            slots.sort_unstable_by_key(|slot| Reverse(slot.entry.stored));
            let pages = slots.iter().map(|slot| self.read(slot)).collect::<io::Result<Vec<_>>>()?;
            Ok(pages.into_iter().flatten().filter(|page| *page.url == *url).collect())
        })
    }

    /// `None` if the body is damaged, or has just been removed.
    pub fn body(&self, page: &Page) -> Result<Option<Box<dyn Read>>, Error> {
        let Some(expected) = page.body.file() else {
            return Ok(Some(Box::new(Cursor::new(page.body.inline()))));
        };
        let verified = || -> io::Result<Box<dyn Read>> {
            let mut reader = CrcReader::new(self.directory.open(FileName::Body(expected.id))?);
            let length = io::copy(&mut reader, &mut io::sink())?;
            if (length, reader.crc().sum()) != (expected.length, expected.checksum) {
                return Err(damage());
            }
            reader.get_mut().rewind()?;
            Ok(Box::new(reader.into_inner()))
        };
        unless_lost(verified()).map_err(|it| self.directory.unusable(it))
    }

    /// Deletes every page, and returns how many there were.
    pub fn clear_all(&self) -> Result<u64, Error> {
        let mut count = 0;
        self.with_index(|index| {
            index.scan(|slot| {
                let segment = FileName::Segment(slot.entry.location.segment);
                count += u64::from(!self.directory.is_missing(segment));
                Ok(())
            })
        })?;
        self.directory.delete_all().map_err(|it| self.directory.unusable(it))?;
        Ok(count)
    }

    /// Removes the pages whose URL `select` picks, and returns how many there were. Nothing says
    /// whose a dead record was, so all of those are erased too.
    pub fn clear(&self, size: u64, select: impl Fn(&str) -> bool) -> Result<u64, Error> {
        if self.index.is_none() {
            return self.clear_all();
        }
        self.with_index(|index| {
            let (mut count, mut is_done) = (0, false);
            // A gate may move a record between its reading and its removal, which then has no effect.
            while !mem::replace(&mut is_done, true) {
                index.scan(|slot| {
                    let is_selected = self.read(&slot)?.map(|page| select(&page.url));
                    if is_selected != Some(false) {
                        let was_removed = self.directory.remove_page(index, &slot)?;
                        count += u64::from(was_removed && is_selected.is_some());
                        is_done &= was_removed;
                    }
                    Ok(())
                })?;
            }
            let (mut appender, listing) = (Appender::default(), self.directory.list()?);
            let step = Limits { size }.step();
            Survey::take(&self.directory, index, &mut appender, listing, step)?.compact(
                |file| file.dead() > 0,
                0,
                IfBusy::Delete,
            )?;
            Ok(count)
        })
    }

    fn with_index<T: Default>(
        &self,
        work: impl FnOnce(&Index) -> io::Result<T>,
    ) -> Result<T, Error> {
        let result = self.index.as_deref().map(work).transpose();
        result.map(Option::unwrap_or_default).map_err(|it| self.directory.unusable(it))
    }

    /// `None` if the record is damaged or gone.
    fn read(&self, Slot { entry, .. }: &Slot) -> io::Result<Option<Page>> {
        let record = unless_lost(self.directory.read_record(entry.location, Wait::Allowed))?;
        let used = UNIX_EPOCH + Duration::from_nanos(entry.used);
        Ok(record.map(|it| Page { url: it.key.url().clone(), head: it.head, used, body: it.body }))
    }
}

impl Page {
    pub fn body_length(&self) -> u64 {
        self.body.len()
    }
}

fn unless_lost<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if is_lost(&error) => Ok(None),
        result => result.map(Some),
    }
}
