//! A page on its way into the cache.
//!
//! A small body gathers in memory, and goes into a segment with its head. A large one goes to a
//! file of its own as it arrives, and so does any body while too many others are in memory.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use bytes::Bytes;

use super::drafts::Draft;
use super::index;
use super::queue::{Job, Put, Removal};
use super::record::{Body, Encoded, MAX_HEAD, MAX_INLINE_BODY, Record};
use super::{Key, Pending, Shared};
use crate::digest::Sha256;

/// The memory for all bodies that are gathering.
pub const MAX_BUFFERED: usize = 32 << 20;
const MIN_SHARED_CHUNK: usize = 4096;

/// Dropping it abandons the page, and frees its space.
pub struct PageWriter {
    shared: Arc<Shared>,
    /// The page without its body. `None` once it is finished or abandoned.
    record: Option<Record>,
    announced: Option<u64>,
    received: u64,
    max_length: u64,
    /// The record, while its body gathers in memory.
    buffer: Option<Encoded>,
    /// What the buffer has taken of [`MAX_BUFFERED`].
    reserved: usize,
    draft: Option<Arc<Draft>>,
    flush: Pending<bool>,
}

impl PageWriter {
    pub(super) fn new(
        shared: &Arc<Shared>,
        key: &Key,
        variant: Sha256,
        head: Bytes,
        length: Option<u64>,
    ) -> Option<Self> {
        let max_length = shared.space.limits().max_page().checked_sub(head.len() as u64)?;
        if head.len() > MAX_HEAD || length > Some(max_length) || shared.queue.is_stalled() {
            return None;
        }
        let record = Record { key: key.clone(), variant, head, body: Body::Inline(Bytes::new()) };
        Some(Self {
            shared: shared.clone(),
            record: Some(record),
            announced: length,
            received: 0,
            max_length,
            buffer: None,
            reserved: 0,
            draft: None,
            flush: Pending::default(),
        })
    }

    /// Holds the transfer back while the disk is behind. If the disk stalls, the page is abandoned.
    pub fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.flush.is_started() || (!self.is_abandoned() && self.shared.queue.is_congested()) {
            let shared = self.shared.clone();
            if !ready!(self.flush.poll(cx, || async move { shared.queue.flush().await })) {
                self.abandon();
            }
        }
        Poll::Ready(())
    }

    pub fn push(&mut self, chunk: Bytes) {
        self.received += chunk.len() as u64;
        if self.is_abandoned() || self.received > self.max_length {
            return self.abandon();
        }
        if self.draft.is_none() && self.reserve() {
            return self.buffer.iter_mut().for_each(|buffer| buffer.push(&chunk));
        }
        let Some(url) = self.record.as_ref().map(|record| record.key.url()) else { return };
        let draft = self.draft.get_or_insert_with(|| Draft::new(url)).clone();
        // A chunk keeps the whole buffer that it was read into, which the queue does not count.
        let chunk = if chunk.len() < MIN_SHARED_CHUNK { chunk.to_vec().into() } else { chunk };
        let mut chunks = [self.take_buffer().map(Encoded::into_body).unwrap_or_default(), chunk]
            .into_iter()
            .filter(|it| !it.is_empty());
        if !chunks.all(|chunk| self.shared.queue.push(Job::Append { draft: draft.clone(), chunk }))
        {
            self.abandon();
        }
    }

    pub fn is_abandoned(&self) -> bool {
        self.record.is_none() || self.draft.as_ref().is_some_and(|it| it.is_abandoned())
    }

    /// Stores the page, unless its body has another length than was announced.
    pub fn finish(mut self) {
        let is_whole = self.announced.is_none_or(|length| length == self.received);
        let Some(record) = self.record.take().filter(|_| is_whole) else { return };
        let (url, which) = (record.key.url_hash(), Removal::replaced_by(&record));
        let time = index::now();
        let job = match self.draft.clone() {
            Some(draft) => Job::Finish { record: record.into(), time, draft },
            None => {
                // The checksum costs least here, while the body is still in the processor's cache.
                let record = self.take_buffer().map_or_else(|| record.encode(), Encoded::seal);
                Job::Put(Put { record, time, refreshes: None })
            }
        };
        if self.shared.queue.push(job) {
            self.draft = None;
        } else {
            self.shared.queue.push(Job::Remove { url, which });
        }
    }

    /// Makes the buffer large enough for all that has been received. False if it may not be.
    fn reserve(&mut self) -> bool {
        let needed = self.received.max(self.announced.unwrap_or(0));
        if needed > MAX_INLINE_BODY as u64 {
            return false;
        }
        if needed as usize <= self.reserved {
            return true;
        }
        let capacity = (needed as usize).max(2 * self.reserved).min(MAX_INLINE_BODY);
        let more = capacity - mem::replace(&mut self.reserved, capacity);
        if self.shared.buffered.fetch_add(more, Relaxed) + more > MAX_BUFFERED {
            return false;
        }
        let allocate = |length| self.shared.slabs.take(length);
        match &mut self.buffer {
            Some(buffer) => buffer.reserve(capacity, allocate),
            None => {
                self.buffer = self.record.as_ref().map(|record| record.begin(capacity, allocate));
            }
        }
        true
    }

    fn take_buffer(&mut self) -> Option<Encoded> {
        self.shared.buffered.fetch_sub(mem::take(&mut self.reserved), Relaxed);
        self.buffer.take()
    }

    fn abandon(&mut self) {
        self.record = None;
        self.take_buffer();
        if let Some(draft) = self.draft.take() {
            draft.abandon();
            self.shared.queue.push(Job::Wake);
        }
    }
}

impl Drop for PageWriter {
    fn drop(&mut self) {
        self.abandon();
    }
}
