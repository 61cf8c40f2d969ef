//! The body of a page that has been found.

use std::fs::File;
use std::future::poll_fn;
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;

use super::directory::FileName;
use super::index::Entry;
use super::record::{Body, BodyFile, damage};
use super::{Key, LOOKUP_PATIENCE, Pending, Shared};
use crate::sys::file::{Wait, read_at};

const CHUNK: u64 = 256 << 10;
/// Once a response has begun there is no other way to complete it, so the disk gets longer.
const TRANSFER_PATIENCE: Duration = Duration::from_secs(60);

/// It stays readable to its end, whatever becomes of the page: a small body is in memory, and a
/// large one's file is open.
pub struct StoredBody {
    pub(super) key: Key,
    pub(super) entry: Entry,
    pub(super) body: Body,
    rest: Range<u64>,
    reader: Option<FileReader>,
}

/// A body's file as it was when its checksum was right: with the time of its last change.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Verified(BodyFile, i64, i64);

struct FileReader {
    shared: Arc<Shared>,
    file: Arc<File>,
    expected: BodyFile,
    /// The checksum of all that has been read, and how much that is.
    checksum: crc32fast::Hasher,
    summed: u64,
    patience: Duration,
    chunk: Pending<io::Result<Vec<u8>>>,
}

impl StoredBody {
    /// Fails unless the whole body is there and sound.
    pub(super) async fn open(
        shared: &Arc<Shared>,
        key: Key,
        entry: Entry,
        body: Body,
    ) -> io::Result<Self> {
        let reader = match body.file() {
            Some(file) => Some(Box::pin(FileReader::open(shared, file)).await?),
            None => None,
        };
        Ok(Self { key, entry, rest: 0..body.len(), body, reader })
    }

    /// The length of the whole body, whatever has been read or left out.
    pub fn len(&self) -> u64 {
        self.body.len()
    }

    /// How many bytes have yet to be read.
    pub fn remaining(&self) -> u64 {
        self.rest.end.saturating_sub(self.rest.start)
    }

    /// Leaves out all but `range`. Call this before the first chunk is read.
    pub fn restrict(&mut self, range: Range<u64>) {
        self.rest = range.start..range.end.min(self.len());
    }

    pub fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Option<io::Result<Bytes>>> {
        if self.rest.is_empty() {
            return Poll::Ready(None);
        }
        let chunk = match &mut self.reader {
            Some(reader) => ready!(reader.poll_chunk(cx, self.rest.clone())),
            None => Ok(self.body.inline().slice(self.rest.start as usize..self.rest.end as usize)),
        };
        self.rest.start =
            chunk.as_ref().map_or(self.rest.end, |it| self.rest.start + it.len() as u64);
        Poll::Ready(Some(chunk))
    }
}

impl FileReader {
    /// Reads the file through once, unless that was done lately and it has not changed since.
    async fn open(shared: &Arc<Shared>, expected: BodyFile) -> io::Result<Self> {
        let open = move |shared: &Shared| {
            let file = shared.directory.open(FileName::Body(expected.id))?;
            Ok((file.metadata()?, Arc::new(file)))
        };
        let (metadata, file) = shared.in_background(LOOKUP_PATIENCE, open).await?;
        if metadata.len() != expected.length {
            return Err(damage());
        }
        let reader = |patience| Self {
            shared: shared.clone(),
            file: file.clone(),
            expected,
            checksum: crc32fast::Hasher::new(),
            summed: 0,
            patience,
            chunk: Pending::default(),
        };
        let state = Verified(expected, metadata.ctime(), metadata.ctime_nsec());
        if shared.verified.get(&state).is_none() {
            let mut trial = reader(LOOKUP_PATIENCE);
            while trial.summed < expected.length {
                poll_fn(|cx| trial.poll_chunk(cx, trial.summed..expected.length)).await?;
                tokio::task::yield_now().await;
            }
            shared.verified.insert(state, ());
        }
        Ok(reader(TRANSFER_PATIENCE))
    }

    /// Reads the start of `range`. If the whole body is read, damage fails its last chunk.
    fn poll_chunk(&mut self, cx: &mut Context<'_>, range: Range<u64>) -> Poll<io::Result<Bytes>> {
        let (offset, length) = (range.start, CHUNK.min(range.end - range.start) as usize);
        let chunk = ready!(self.chunk.poll(cx, || {
            let (shared, file, patience) = (self.shared.clone(), self.file.clone(), self.patience);
            let read = move |_: &Shared, wait: Wait| read_at(&file, offset, length, wait);
            async move { shared.read(patience, read).await }
        }))?;
        if offset == self.summed {
            self.checksum.update(&chunk);
            self.summed += chunk.len() as u64;
        }
        let is_corrupt = self.summed == self.expected.length
            && self.checksum.clone().finalize() != self.expected.checksum;
        if is_corrupt || chunk.len() < length {
            self.shared.verified.clear();
            return Poll::Ready(Err(damage()));
        }
        Poll::Ready(Ok(chunk.into()))
    }
}
