//! The changes that wait for the writing thread.
//!
//! An idle thread is woken for the first job. After each batch it lingers, and jobs gather without
//! waking it, unless someone is waiting for them.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use ahash::HashSet;
use bytes::Bytes;
use parking_lot::{Condvar, Mutex};
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::claim::ByteLock;
use super::drafts::Draft;
use super::index::{Entry, UrlHash, tag};
use super::record::{Record, Sealed};

const LINGER: Duration = Duration::from_millis(4);
/// How often an idle thread looks up.
const IDLE_TICK: Duration = Duration::from_secs(1);
/// How long anyone waits for the thread, before the disk counts as stalled.
const PATIENCE: Duration = Duration::from_secs(5);
/// With so many bytes waiting, the thread stops lingering.
const BATCH_BYTES: usize = 2 << 20;
/// With so many, transfers wait for it.
const CONGESTED_BYTES: usize = 8 << 20;
/// With so many, pages are given up. Removals are taken up to twice as many.
const MAX_BYTES: usize = 32 << 20;

pub enum Job {
    Put(Put),
    /// Stores a page whose body is the draft's file.
    Finish {
        record: Box<Record>,
        time: u64,
        draft: Arc<Draft>,
    },
    Remove {
        url: UrlHash,
        which: Removal,
    },
    /// Adds to the body of a page that is still arriving.
    Append {
        draft: Arc<Draft>,
        chunk: Bytes,
    },
    Touch {
        position: u64,
        time: u64,
    },
    /// Ends a claim, once all earlier jobs are done.
    Unlock(ByteLock),
    /// Answers once all earlier jobs are done.
    Flush(oneshot::Sender<()>),
    /// Only makes the thread look for drafts that were given up.
    Wake,
}

/// A record to write, and to enter in the index.
pub struct Put {
    pub record: Sealed,
    pub time: u64,
    /// The page whose record this replaces. If that page is gone, nothing is entered.
    pub refreshes: Option<Entry>,
}

/// Which of a URL's pages to remove.
#[derive(Clone, Copy)]
pub enum Removal {
    All,
    Variant {
        scope_tag: u32,
        variant_tag: u32,
    },
    Page(Entry),
    /// The page, unless it has been given another record.
    Damaged(Entry),
}

#[derive(Default)]
pub struct Queue {
    state: Mutex<State>,
    wake: Condvar,
}

#[derive(Default)]
struct State {
    jobs: Vec<Job>,
    waiting: Load,
    /// The batch that the thread is working on.
    taken: Load,
    is_idle: bool,
    is_urgent: bool,
    is_stalled: bool,
    is_closed: bool,
}

#[derive(Default)]
struct Load {
    bytes: usize,
    /// The URLs whose pages will change.
    urls: HashSet<UrlHash>,
}

impl Queue {
    /// False if the job was dropped, because too much is waiting.
    pub fn push(&self, job: Job) -> bool {
        let mut state = self.state.lock();
        let limit = if let Job::Remove { .. } = job { 2 * MAX_BYTES } else { MAX_BYTES };
        if state.is_closed || state.bytes() > limit {
            return false;
        }
        state.waiting.bytes += job.size();
        state.waiting.urls.extend(job.changed_url());
        let is_urgent = matches!(job, Job::Flush(_)) || state.waiting.bytes > BATCH_BYTES;
        state.jobs.push(job);
        state.is_urgent |= is_urgent;
        if mem::take(&mut state.is_idle) || is_urgent {
            drop(state);
            self.wake.notify_one();
        }
        true
    }

    pub fn will_change(&self, url: UrlHash) -> bool {
        let state = self.state.lock();
        state.waiting.urls.contains(&url) || state.taken.urls.contains(&url)
    }

    pub fn is_congested(&self) -> bool {
        self.state.lock().bytes() > CONGESTED_BYTES
    }

    /// Whether a wait for the thread has run out, and it has not finished a batch since.
    pub fn is_stalled(&self) -> bool {
        self.state.lock().is_stalled
    }

    /// Waits until all that is queued has been done. False if that takes too long.
    pub async fn flush(&self) -> bool {
        let (done, is_done) = oneshot::channel();
        if self.is_stalled() || !self.push(Job::Flush(done)) {
            return false;
        }
        let answer = timeout(PATIENCE, is_done).await;
        if answer.is_err() {
            let mut state = self.state.lock();
            state.is_stalled = state.bytes() > 0;
        }
        matches!(answer, Ok(Ok(())))
    }

    /// Takes no more jobs. The thread ends when it has done those that wait.
    pub fn close(&self) {
        self.state.lock().is_closed = true;
        self.wake.notify_one();
    }

    /// Ends the last batch, and waits for the next, which may be empty. `None` once closed.
    pub fn next_batch(&self) -> Option<Vec<Job>> {
        let mut guard = self.state.lock();
        guard.taken.bytes = 0;
        guard.taken.urls.clear();
        guard.is_stalled = false;
        self.wake.wait_while_for(&mut guard, |it| !it.is_urgent && !it.is_closed, LINGER);
        if guard.jobs.is_empty() && !guard.is_closed {
            guard.is_idle = true;
            self.wake.wait_for(&mut guard, IDLE_TICK);
        }
        let state = &mut *guard;
        state.is_idle = false;
        state.is_urgent = false;
        mem::swap(&mut state.waiting, &mut state.taken);
        Some(mem::take(&mut state.jobs)).filter(|jobs| !jobs.is_empty() || !state.is_closed)
    }
}

impl State {
    fn bytes(&self) -> usize {
        self.waiting.bytes + self.taken.bytes
    }
}

impl Job {
    fn size(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Put(put) => put.record.size(),
                Self::Finish { record, .. } => record.key.url().len() + record.head.len(),
                Self::Append { chunk, .. } => chunk.len(),
                _ => 0,
            }
    }

    fn changed_url(&self) -> Option<UrlHash> {
        match self {
            Self::Put(put) => Some(put.record.record.url),
            Self::Finish { record, .. } => Some(record.key.url_hash()),
            Self::Remove { url, .. } => Some(*url),
            _ => None,
        }
    }
}

impl Removal {
    /// Selects the page that `record` replaces.
    pub fn replaced_by(record: &Record) -> Self {
        Self::Variant { scope_tag: record.key.scope_tag(), variant_tag: tag(&record.variant) }
    }

    pub fn includes(&self, entry: &Entry) -> bool {
        match *self {
            Self::All => true,
            Self::Variant { scope_tag, variant_tag } => {
                entry.scope_tag == scope_tag && entry.variant_tag == variant_tag
            }
            Self::Page(page) => entry.is_page(&page),
            Self::Damaged(page) => entry.is_page(&page) && entry.location == page.location,
        }
    }
}
