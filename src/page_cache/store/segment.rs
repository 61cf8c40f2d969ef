//! Appending records to segments.
//!
//! A segment has one writer, which locks it from before an append until the index points to the
//! new records. A cleaner leaves a locked segment alone, and nobody ever waits for the lock.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;

use bytes::Bytes;

use super::directory::{Directory, FileName, is_deleted, try_lock};
use super::index::Location;
use super::record::Sealed;
use crate::sys::file::{write_all_vectored_at, write_directly};

const MAX_SEGMENT: u64 = 128 << 20;
/// Records are written together until they have this many bytes.
const MAX_WRITE: u64 = 3 << 20;
/// A write of this size goes straight to the disk. Pages that arrive so fast are seldom read soon,
/// and finding memory for them in the kernel's cache costs more CPU than relaying them did.
const MIN_DIRECT_WRITE: usize = 128 << 10;
/// Smaller records take little of that cache, and would each cost a read from the disk later.
const MIN_DIRECT_RECORD: usize = 8 << 10;

#[derive(Default)]
pub struct Appender {
    current: Option<Segment>,
}

pub enum Records<'a> {
    New(Vec<&'a Sealed>),
    /// Records that have outlived their segment. They are in use, so they stay in the kernel's cache.
    Copied(Vec<Bytes>),
}

struct Segment {
    id: u32,
    file: File,
    length: u64,
}

impl Appender {
    /// How many bytes to gather for one append, if segments are to have about `segment_size`.
    pub fn write_size(segment_size: u64) -> u64 {
        segment_size.min(MAX_WRITE)
    }

    /// Writes records, and has `publish` enter their locations in the index.
    pub fn append(
        &mut self,
        directory: &Directory,
        segment_size: u64,
        records: &Records<'_>,
        publish: impl FnOnce(Vec<Location>) -> io::Result<()>,
    ) -> io::Result<()> {
        let is_usable = |it: &Segment| it.length < segment_size.min(MAX_SEGMENT) && it.resume();
        let mut segment = match self.current.take().filter(is_usable) {
            Some(segment) => segment,
            None => {
                let (id, file) = directory.create(FileName::Segment)?;
                Segment { id, file, length: 0 }
            }
        };
        publish(segment.write(records)?)?;
        let _ = segment.file.unlock();
        self.current = Some(segment);
        Ok(())
    }

    /// Lets go of the current segment if `is_unwanted` says so, or if it has been deleted.
    pub fn leave(&mut self, is_unwanted: impl FnOnce(FileName) -> bool) {
        self.current.take_if(|it| is_unwanted(FileName::Segment(it.id)) || is_deleted(&it.file));
    }
}

impl Segment {
    /// Takes the lock again. False if the segment is not as this writer left it.
    fn resume(&self) -> bool {
        try_lock(&self.file)
            && self.file.metadata().is_ok_and(|it| it.nlink() > 0 && it.len() == self.length)
    }

    fn write(&mut self, records: &Records<'_>) -> io::Result<Vec<Location>> {
        let lengths = Vec::from_iter(records.bytes().iter().map(|bytes| bytes.len()));
        let least = MIN_DIRECT_WRITE.max(lengths.len() * MIN_DIRECT_RECORD);
        let (start, parts) = match records {
            Records::New(records) if lengths.iter().sum::<usize>() >= least => {
                let parts = Vec::from_iter(records.iter().map(|record| record.sectors()));
                let blocks = write_directly(&self.file, &parts, self.length)?;
                self.length = blocks.end;
                (blocks.start, parts)
            }
            _ => {
                let (start, parts) = (self.length, records.bytes());
                self.length = write_all_vectored_at(&self.file, &parts, start)?;
                (start, parts)
            }
        };
        let mut next = start as u32;
        let locate = |(part, length): (&[u8], usize)| {
            let offset = next;
            next += part.len() as u32;
            Location { segment: self.id, offset, length: length as u32 }
        };
        Ok(parts.into_iter().zip(lengths).map(locate).collect())
    }
}

impl Records<'_> {
    fn bytes(&self) -> Vec<&[u8]> {
        match self {
            Self::New(records) => records.iter().map(|record| record.bytes()).collect(),
            Self::Copied(records) => records.iter().map(|record| &record[..]).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;
    use crate::page_cache::store::Key;
    use crate::page_cache::store::record::{Body, Record};

    #[test]
    fn records_lie_where_they_are_said_to_whichever_way_they_were_written() {
        let mut segment = Segment { id: 1, file: tempfile::tempfile().unwrap(), length: 0 };
        let mut written = Vec::new();
        for length in [100, MIN_DIRECT_WRITE + 1, 5000, MIN_DIRECT_WRITE / 2 + 7, 1] {
            let records = [(); 2].map(|()| {
                let key = Key::new("http://a.test/", Default::default());
                let body = Body::Inline((0..length).map(|_| fastrand::u8(..)).collect());
                Record { key, variant: Default::default(), head: "head".into(), body }.encode()
            });
            let locations = segment.write(&Records::New(records.iter().collect())).unwrap();
            written.extend(locations.into_iter().zip(records.map(|it| it.bytes().to_vec())));
            assert_eq!(segment.file.metadata().unwrap().len(), segment.length);
        }
        for (location, record) in written {
            let mut read = vec![0; location.length as usize];
            segment.file.read_exact_at(&mut read, location.offset.into()).unwrap();
            assert!(read == record);
        }
    }
}
