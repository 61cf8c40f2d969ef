//! The thread that owns the connection, and runs whatever has queued up as one transaction.
//!
//! Waking the thread costs more than a job does. So a job is queued without waking it, and a caller
//! wakes it only after the other ready tasks have queued theirs.

use std::mem;
use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::thread::{self, Thread};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot};
use tokio::task::yield_now;
use tokio::time::{Instant, timeout};

use super::database::{self, Database};
use super::error::Error;
use super::job::{self, Job, Work};
use super::spool::Spool;
use super::tables::Tables;
use super::write_queue::{MAX_BATCH, NOTE_DELAY, WriteQueue, WriteStatus};

/// How many reads may be queued, and as many writes. Further callers wait their turn.
pub const MAX_CALLS: usize = 1024;
/// How many notes, which are writes that nobody waits for, may be queued. Further ones are dropped.
pub const MAX_NOTES: usize = 16_384;
/// A healthy thread goes round its loop at least once a second, even while another process holds the
/// write lock. One that has not for this long is stuck on its disk.
const STALL_TIME: Duration = Duration::from_secs(5);
const SYNC_INTERVAL: Duration = Duration::from_secs(1);

pub struct Worker {
    /// A semaphore for each kind of job bounds the queue, so that no kind can crowd out another.
    queue: Sender<Message>,
    thread: Thread,
    /// Whether the thread will look at the queue within [`NOTE_DELAY`], without being woken.
    is_polling: Arc<AtomicBool>,
    /// Counts the rounds of the thread's loop.
    rounds: Arc<AtomicU64>,
    /// The round in which the thread was last found to be stuck.
    stalled_in: AtomicU64,
    reads: Arc<Semaphore>,
    writes: Arc<Semaphore>,
    notes: Arc<Semaphore>,
    dropped_notes: AtomicU64,
    status: Arc<Mutex<WriteStatus>>,
}

enum Message {
    Read(Box<dyn Job>),
    Write(Box<dyn Job>),
    /// The sender is dropped once all is on the disk.
    Close(oneshot::Sender<()>),
}

impl Worker {
    pub fn start(database: Database, spool: Spool) -> Result<Self, Error> {
        let path = database.path().to_owned();
        let (queue, messages) = mpsc::channel();
        let (committed, commits) = mpsc::sync_channel(1);
        let spool = Arc::new(spool);
        let status = Arc::<Mutex<WriteStatus>>::default();
        let writes = WriteQueue::new(spool.clone(), status.clone(), Instant::now());
        let is_polling = Arc::<AtomicBool>::default();
        let rounds = Arc::<AtomicU64>::default();
        let inbox = Inbox { messages, is_polling: is_polling.clone(), rounds: rounds.clone() };
        let (synced_path, synced_spool) = (path.clone(), spool.clone());
        spawn("store-sync", &path, move || sync_after(&commits, &synced_path, &synced_spool))?;
        let thread =
            spawn("store", &path, move || serve(database, &spool, writes, &inbox, &committed))?;
        Ok(Self {
            queue,
            thread,
            is_polling,
            rounds,
            stalled_in: AtomicU64::new(u64::MAX),
            reads: Arc::new(Semaphore::new(MAX_CALLS)),
            writes: Arc::new(Semaphore::new(MAX_CALLS)),
            notes: Arc::new(Semaphore::new(MAX_NOTES)),
            dropped_notes: AtomicU64::new(0),
            status,
        })
    }

    pub async fn read<T: Send + 'static>(&self, work: impl Work<T>) -> Result<T, Error> {
        self.call(&self.reads, Message::Read, work).await
    }

    pub async fn write<T: Send + 'static>(&self, work: impl Work<T>) -> Result<T, Error> {
        self.call(&self.writes, Message::Write, work).await
    }

    /// Queues a write that nobody waits for.
    pub fn note(&self, work: impl Work<()>) {
        let Ok(permit) = Arc::clone(&self.notes).try_acquire_owned() else {
            let dropped = self.dropped_notes.fetch_add(1, Ordering::Relaxed) + 1;
            if dropped.is_power_of_two() {
                tracing::warn!(
                    "the store cannot keep up, and has skipped {dropped} writes: a restart may \
                     forget a host's gap, and the manifest may lack an agent; check whether the \
                     state directory's disk is slow"
                );
            }
            return;
        };
        let _ = self.queue.send(Message::Write(job::note(work, permit)));
        if !self.is_polling.swap(true, Ordering::SeqCst) {
            self.thread.unpark();
        }
    }

    pub fn status(&self) -> WriteStatus {
        self.status.lock().clone()
    }

    pub async fn close(&self) {
        let (closing, closed) = oneshot::channel();
        self.send_close(closing);
        if let Err(error) = self.unless_stalled(closed).await {
            tracing::warn!("{error}");
        }
    }

    /// Waits for a call for as long as the thread makes progress.
    pub async fn unless_stalled<T>(&self, call: impl Future<Output = T>) -> Result<T, Error> {
        let mut call = pin!(call);
        loop {
            let round = self.rounds.load(Ordering::Relaxed);
            if self.stalled_in.load(Ordering::Relaxed) == round {
                return Err(Error::Stalled);
            }
            match timeout(STALL_TIME, &mut call).await {
                Ok(result) => return Ok(result),
                Err(_) => self.stalled_in.store(round, Ordering::Relaxed),
            }
        }
    }

    fn send_close(&self, closing: oneshot::Sender<()>) {
        let _ = self.queue.send(Message::Close(closing));
        self.thread.unpark();
    }

    async fn call<T: Send + 'static>(
        &self,
        limit: &Arc<Semaphore>,
        kind: fn(Box<dyn Job>) -> Message,
        work: impl Work<T>,
    ) -> Result<T, Error> {
        let permit = Arc::clone(limit).acquire_owned().await.map_err(|_| Error::Closed)?;
        let (job, result) = job::call(work, permit);
        self.queue.send(kind(job)).map_err(|_| Error::Closed)?;
        // The other tasks that are ready add their jobs first. If this one is cancelled meanwhile,
        // its job runs at the next wake-up, within a second.
        yield_now().await;
        if result.is_empty() {
            self.thread.unpark();
        }
        result.await.map_err(|_| Error::Closed)?
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.send_close(oneshot::channel().0);
    }
}

/// The thread's end of the queue.
struct Inbox {
    messages: Receiver<Message>,
    is_polling: Arc<AtomicBool>,
    rounds: Arc<AtomicU64>,
}

impl Inbox {
    /// Gives the next batch, which is empty only once `due` has come.
    fn receive(&self, due: Instant) -> Vec<Message> {
        self.rounds.fetch_add(1, Ordering::Relaxed);
        let mut has_polled = false;
        loop {
            let batch: Vec<_> = self.messages.try_iter().take(MAX_BATCH).collect();
            let wait = due - Instant::now();
            if !batch.is_empty() || wait.is_zero() {
                return batch;
            }
            if !self.is_polling.load(Ordering::SeqCst) {
                thread::park_timeout(wait);
            } else if mem::replace(&mut has_polled, true) {
                self.is_polling.swap(false, Ordering::SeqCst);
            } else {
                thread::park_timeout(wait.min(NOTE_DELAY));
            }
        }
    }
}

fn serve(
    mut database: Database,
    spool: &Spool,
    mut writes: WriteQueue,
    inbox: &Inbox,
    committed: &SyncSender<()>,
) {
    let (mut reads, mut closers) = (Vec::new(), Vec::new());
    while closers.is_empty() {
        let batch = inbox.receive(writes.due());
        let now = Instant::now();
        for message in batch {
            match message {
                Message::Read(job) => reads.push(job),
                Message::Write(job) => writes.push(job, now),
                Message::Close(closer) => closers.push(closer),
            }
        }
        // Reads have a transaction of their own, which needs neither the lock nor room on the disk.
        if !reads.is_empty() {
            answer_reads(&mut database, spool, &mut reads);
        }
        if writes.due() <= now && writes.flush(&mut database, now) {
            let _ = committed.try_send(());
        }
    }
    while writes.is_pending() {
        inbox.rounds.fetch_add(1, Ordering::Relaxed);
        thread::sleep(writes.due() - Instant::now());
        writes.flush(&mut database, Instant::now());
    }
    database::sync(database.path());
    spool.sync();
    database.close();
    drop(closers);
}

fn answer_reads(database: &mut Database, spool: &Spool, reads: &mut Vec<Box<dyn Job>>) {
    if spool.exists() {
        // Each read must look in the spool before its transaction's view is fixed.
        for mut job in reads.drain(..) {
            let result = database.read(|db| job.run(&Tables::new(db, Some(spool))));
            job.finish(result);
        }
    } else {
        let result = database.read(|db| {
            let tables = Tables::new(db, None);
            reads.iter_mut().try_for_each(|job| job.run(&tables))
        });
        reads.drain(..).for_each(|job| job.finish(result.clone()));
    }
}

/// Syncs after commits, on a thread of its own so that no fetch waits for the disk.
fn sync_after(commits: &Receiver<()>, path: &Path, spool: &Spool) {
    for () in commits {
        database::sync(path);
        spool.sync();
        thread::sleep(SYNC_INTERVAL);
    }
}

fn spawn(name: &str, path: &Path, body: impl FnOnce() + Send + 'static) -> Result<Thread, Error> {
    let spawned = thread::Builder::new().name(name.into()).spawn(body);
    spawned.map(|handle| handle.thread().clone()).map_err(|error| {
        let hint = "raise the limit on threads";
        Error::Unusable { path: path.into(), cause: error.to_string(), hint }
    })
}
