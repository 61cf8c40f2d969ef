//! The thread that owns the connection, and runs whatever has queued up as one transaction.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender};
use std::time::Duration;
use std::{iter, mem, thread};

use rusqlite::Connection;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::Instant;

use super::Error;
use super::database::{self, Database};

/// Calls that may be queued. Further callers wait their turn.
const MAX_CALLS: usize = 1024;
/// Notes that may be queued. Further ones are dropped.
const MAX_NOTES: usize = 16_384;
/// Jobs taken at once, which bounds how long other processes wait for the write lock.
const MAX_BATCH: usize = 256;
/// How long a note waits for a commit to share.
const LINGER: Duration = Duration::from_millis(10);
const SYNC_INTERVAL: Duration = Duration::from_secs(1);

pub struct Worker {
    /// Bounded by the two semaphores, so that a flood of notes cannot crowd out calls.
    queue: Sender<Message>,
    calls: Arc<Semaphore>,
    notes: Arc<Semaphore>,
    dropped_notes: AtomicU64,
}

/// A step in a transaction. It runs a second time if the store is replaced after the first.
pub trait Work<T>: FnMut(&Connection) -> rusqlite::Result<T> + Send + 'static {}

impl<T, F: FnMut(&Connection) -> rusqlite::Result<T> + Send + 'static> Work<T> for F {}

impl Worker {
    pub fn start(database: Database) -> Result<Self, Error> {
        let path = database.path().to_owned();
        let (queue, messages) = mpsc::channel();
        let (committed, commits) = mpsc::sync_channel(1);
        let synced = path.clone();
        spawn("store-sync", &path, move || sync_after(&commits, &synced))?;
        spawn("store", &path, move || serve(database, &messages, &committed))?;
        Ok(Self {
            queue,
            calls: Arc::new(Semaphore::new(MAX_CALLS)),
            notes: Arc::new(Semaphore::new(MAX_NOTES)),
            dropped_notes: AtomicU64::new(0),
        })
    }

    pub async fn read<T: Send + 'static>(&self, work: impl Work<T>) -> Result<T, Error> {
        self.call(Message::Read, work).await
    }

    pub async fn write<T: Send + 'static>(&self, work: impl Work<T>) -> Result<T, Error> {
        self.call(Message::Write, work).await
    }

    /// Queues a write that nobody waits for.
    pub fn note(&self, work: impl Work<()>) {
        let Ok(_place) = Arc::clone(&self.notes).try_acquire_owned() else {
            let dropped = self.dropped_notes.fetch_add(1, Ordering::Relaxed) + 1;
            if dropped.is_power_of_two() {
                tracing::warn!("the store is behind; {dropped} notes of pace or agents are lost");
            }
            return;
        };
        let job = Call { work, value: None, reply: None, _place };
        let _ = self.queue.send(Message::Note(Box::new(job)));
    }

    pub async fn close(&self) {
        let (closing, closed) = oneshot::channel();
        let _ = self.queue.send(Message::Close(closing));
        let _ = closed.await;
    }

    async fn call<T: Send + 'static>(
        &self,
        kind: fn(Box<dyn Job>) -> Message,
        work: impl Work<T>,
    ) -> Result<T, Error> {
        let _place = Arc::clone(&self.calls).acquire_owned().await.map_err(|_| Error::Closed)?;
        let (reply, answer) = oneshot::channel();
        let job = Call { work, value: None, reply: Some(reply), _place };
        self.queue.send(kind(Box::new(job))).map_err(|_| Error::Closed)?;
        answer.await.map_err(|_| Error::Closed)?
    }
}

enum Message {
    Read(Box<dyn Job>),
    Write(Box<dyn Job>),
    Note(Box<dyn Job>),
    /// The sender is dropped once all is on the disk.
    Close(oneshot::Sender<()>),
}

trait Job: Send {
    fn run(&mut self, db: &Connection) -> rusqlite::Result<()>;
    /// Answers the caller, now that the transaction has ended.
    fn finish(self: Box<Self>, outcome: Result<(), Error>);
}

struct Call<T, W> {
    work: W,
    value: Option<T>,
    reply: Option<oneshot::Sender<Result<T, Error>>>,
    _place: OwnedSemaphorePermit,
}

impl<T: Send, W: Work<T>> Job for Call<T, W> {
    fn run(&mut self, db: &Connection) -> rusqlite::Result<()> {
        self.value = Some((self.work)(db)?);
        Ok(())
    }

    fn finish(self: Box<Self>, outcome: Result<(), Error>) {
        if let Self { reply: Some(reply), value, .. } = *self {
            let _ = reply.send(outcome.and(value.ok_or(Error::Closed)));
        }
    }
}

/// What has been taken from the queue and not yet run.
#[derive(Default)]
struct Batch {
    reads: Vec<Box<dyn Job>>,
    writes: Vec<Box<dyn Job>>,
    /// When the writes must be committed.
    due: Option<Instant>,
    closers: Vec<oneshot::Sender<()>>,
}

impl Batch {
    /// Waits for messages, or until the writes are due. False when no more are to be served.
    fn fill(&mut self, messages: &Receiver<Message>) -> bool {
        let first = match self.due {
            Some(due) => messages.recv_timeout(due.saturating_duration_since(Instant::now())),
            None => messages.recv().map_err(RecvTimeoutError::from),
        };
        let first = match first {
            Ok(message) => message,
            Err(error) => return error == RecvTimeoutError::Timeout,
        };
        for message in iter::once(first).chain(messages.try_iter()).take(MAX_BATCH) {
            match message {
                Message::Read(job) => self.reads.push(job),
                Message::Write(job) => self.write_within(Duration::ZERO, job),
                Message::Note(job) => self.write_within(LINGER, job),
                Message::Close(closer) => self.closers.push(closer),
            }
        }
        self.closers.is_empty()
    }

    fn write_within(&mut self, wait: Duration, job: Box<dyn Job>) {
        self.writes.push(job);
        let due =
            Instant::now() + if self.writes.len() < MAX_BATCH { wait } else { Duration::ZERO };
        self.due = Some(self.due.map_or(due, |earlier| earlier.min(due)));
    }
}

fn serve(mut database: Database, messages: &Receiver<Message>, committed: &SyncSender<()>) {
    let mut batch = Batch::default();
    let (mut open, mut failing) = (true, false);
    while open {
        open = batch.fill(messages);
        // Reads have a transaction of their own, which needs neither the lock nor room on the disk.
        if !batch.reads.is_empty() {
            let outcome = database.read(|db| run_all(&mut batch.reads, db));
            batch.reads.drain(..).for_each(|job| job.finish(outcome.clone()));
        }
        if batch.due.take_if(|due| !open || *due <= Instant::now()).is_some() {
            let outcome = database.write(|db| run_all(&mut batch.writes, db));
            batch.writes.drain(..).for_each(|job| job.finish(outcome.clone()));
            let _ = committed.try_send(());
            match (mem::replace(&mut failing, outcome.is_err()), outcome) {
                (false, Err(error)) => tracing::error!("{error}"),
                (true, Ok(())) => tracing::info!("the store can be written again"),
                _ => {}
            }
        }
    }
    database::sync(database.path());
    drop(database);
    drop(batch.closers);
}

fn run_all(jobs: &mut [Box<dyn Job>], db: &Connection) -> rusqlite::Result<()> {
    jobs.iter_mut().try_for_each(|job| job.run(db))
}

/// Runs on a thread of its own, so that no fetch waits for the disk.
fn sync_after(commits: &Receiver<()>, path: &Path) {
    for () in commits {
        database::sync(path);
        thread::sleep(SYNC_INTERVAL);
    }
}

fn spawn(name: &str, path: &Path, body: impl FnOnce() + Send + 'static) -> Result<(), Error> {
    thread::Builder::new().name(name.into()).spawn(body).map(drop).map_err(|error| {
        let mend = "raise the limit on threads";
        Error::Unusable { path: path.into(), cause: error.to_string(), mend }
    })
}
