//! The pages on disk. This module knows nothing of HTTP: a page is a key, a head and a body.
//!
//! Pages are records (`record.rs`) that each gate appends to segments of its own (`segment.rs`), and
//! a large body has a file to itself. One index (`index.rs`) says where each page is and when it
//! was last used. Any number of processes share these files (`directory.rs`), and none ever waits
//! for another to read or write them.
//!
//! - **A lookup** reads the index and the record, and checks the record's key and checksum. It does
//!   so on the caller's thread if the kernel has the bytes in memory, and else in a blocking task.
//! - **A change** is queued (`queue.rs`) for the writing thread (`worker.rs`), which writes many
//!   pages with one call, from memory that is laid out for that (`slabs.rs`). A lookup of a URL
//!   that has changes queued waits for them.
//! - **A fetch** is claimed (`claim.rs`), so that another gate can wait for its page.
//! - **Eviction** is the work of the cleaning thread (`cleaner.rs`, `survey.rs`). The writing thread
//!   wakes it, and waits for it if the cache is full (`space.rs`).
//! - **A command** reads and clears the same files with no thread (`contents.rs`).
//!
//! A database would spare this module its index. But each lookup would then go to another thread and
//! back, which alone can cost as much as relaying a small page.

mod body;
mod claim;
mod cleaner;
mod contents;
mod directory;
mod drafts;
mod index;
mod key;
mod page_writer;
mod queue;
pub mod record;
mod segment;
mod slabs;
mod space;
mod survey;
#[cfg(test)]
mod tests;
mod worker;

use std::cmp::Reverse;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::task::{Context, Poll, ready};
use std::time::Duration;
use std::{io, thread};

use bytes::Bytes;
use parking_lot::Mutex;
use quick_cache::sync::Cache;
use tokio::sync::Semaphore;
use tokio::task::{spawn_blocking, yield_now};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

pub use self::body::StoredBody;
use self::body::Verified;
use self::claim::Presence;
pub use self::claim::{Claim, Claimed};
pub use self::contents::{Contents, Page};
use self::directory::Directory;
use self::index::Slot;
pub use self::index::UrlHash;
pub use self::key::Key;
pub use self::page_writer::PageWriter;
use self::queue::{Job, Put, Queue, Removal};
use self::record::{MAX_HEAD, Record, is_lost};
use self::slabs::Slabs;
use self::space::Space;
use crate::digest::Sha256;
use crate::sys::file::{Wait, is_under_way};

/// How long a lookup waits for one read, before it counts as a miss.
const LOOKUP_PATIENCE: Duration = Duration::from_secs(3);
const CLOSE_PATIENCE: Duration = Duration::from_secs(3);
const READS_WITHOUT_WAITING: usize = 3;
/// A disk that stalls can hold no more of the runtime's blocking threads than this.
const MAX_BLOCKING_READS: usize = 16;
/// How many large bodies are remembered as sound.
const MAX_VERIFIED: usize = 1024;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub pages: u64,
    pub bytes: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "the page cache in {} has version {version}, and this crawlgate reads version {}; \
         upgrade crawlgate, or name another directory in page_cache.dir",
        .dir.display(), directory::VERSION
    )]
    Newer { dir: PathBuf, version: u32 },
    #[error("cannot use the page cache in {}: {cause}; {}", .dir.display(), hint(.cause))]
    Unusable { dir: PathBuf, cause: io::Error },
}

/// A handle on the cache. Its threads end when the last handle is dropped.
#[derive(Clone)]
pub struct PageStore {
    shared: Arc<Shared>,
    threads: Arc<Threads>,
}

/// What handles, transfers and the two threads have in common.
struct Shared {
    directory: Directory,
    queue: Queue,
    space: Space,
    presence: Presence,
    slabs: Slabs,
    /// The memory that bodies have taken while they arrive.
    buffered: AtomicUsize,
    verified: Cache<Verified, ()>,
    blocking_reads: Arc<Semaphore>,
}

struct Threads {
    shared: Arc<Shared>,
    ended: CancellationToken,
}

/// A future that a `poll_*` method has started. The mutex is never locked, and only makes it `Sync`.
struct Pending<T>(Mutex<Option<Pin<Box<dyn Future<Output = T> + Send>>>>);

impl PageStore {
    /// Opens the cache, making it if need be. This blocks, but reads no page. On a full disk the
    /// cache opens, and stores nothing until there is room.
    pub fn open(dir: &Path, size: u64) -> Result<Self, Error> {
        let directory = Directory::at(dir)?;
        match directory.create_index(size) {
            Ok(_) => {}
            Err(error) if is_full(&error) => directory.warn(error),
            Err(error) => return Err(directory.unusable(error)),
        }
        let shared = Shared::new(directory, size);
        let threads = Threads::start(&shared).map_err(|it| shared.directory.unusable(it))?;
        Ok(Self { shared, threads: threads.into() })
    }

    pub fn resize(&self, size: u64) {
        self.shared.space.resize(size);
    }

    /// Shows `select` the head of each variant under the key, newest first, until it returns
    /// something. That page counts as used. Any failure is a miss, and a damaged page is removed.
    pub async fn find<T>(
        &self,
        key: &Key,
        mut select: impl FnMut(Bytes) -> Option<T>,
    ) -> Option<(T, StoredBody)> {
        let (shared, url) = (&self.shared, key.url_hash());
        if shared.queue.will_change(url) && !Box::pin(shared.queue.flush()).await {
            return None;
        }
        match shared.find(key, &mut select).await {
            Ok(found) => found,
            Err(error) if is_lost(&error) => None,
            Err(error) => {
                shared.directory.warn(error);
                None
            }
        }
    }

    /// Tells other gates that this one is about to fetch the page, unless one of them is fetching it.
    pub fn claim(&self, key: &Key) -> Claimed {
        Claimed::take(&self.shared, key)
    }

    pub fn is_claimed_elsewhere(&self, key: &Key) -> bool {
        claim::is_held_elsewhere(&self.shared, key)
    }

    /// Begins a page that will replace the one with the same key and variant. `None` if it is too
    /// large, or the disk has stalled.
    pub fn begin(
        &self,
        key: &Key,
        variant: Sha256,
        head: Bytes,
        length: Option<u64>,
    ) -> Option<PageWriter> {
        PageWriter::new(&self.shared, key, variant, head, length)
    }

    /// Gives a page a new head, and perhaps another variant. A large body is not written again.
    /// Nothing happens if the page has meanwhile been replaced or removed.
    pub fn refresh(&self, body: &StoredBody, variant: Sha256, head: Bytes) {
        if head.len() > MAX_HEAD {
            return self.discard(body);
        }
        let record =
            Record { key: body.key.clone(), variant, head, body: body.body.clone() }.encode();
        let job = Job::Put(Put { record, time: index::now(), refreshes: Some(body.entry) });
        if !self.shared.queue.push(job) {
            self.discard(body);
        }
    }

    /// Removes that one page.
    pub fn discard(&self, body: &StoredBody) {
        let (url, which) = (body.key.url_hash(), Removal::Page(body.entry));
        self.shared.queue.push(Job::Remove { url, which });
    }

    /// Removes every page of the URL, in all scopes.
    pub fn invalidate(&self, url: UrlHash) {
        self.shared.queue.push(Job::Remove { url, which: Removal::All });
    }

    /// Writes out what is queued, unless the disk stalls. No handle changes the cache after this.
    pub async fn close(&self) {
        self.shared.queue.close();
        let _ = timeout(CLOSE_PATIENCE, self.threads.ended.cancelled()).await;
    }

    /// The figures of all gates together. They lag by a second, or more in a large cache.
    pub fn usage(&self) -> Usage {
        self.shared.space.usage()
    }
}

impl Shared {
    fn new(directory: Directory, size: u64) -> Arc<Self> {
        Arc::new(Self {
            directory,
            queue: Queue::default(),
            space: Space::new(size),
            presence: Presence::default(),
            slabs: Slabs::default(),
            buffered: AtomicUsize::new(0),
            verified: Cache::new(MAX_VERIFIED),
            blocking_reads: Semaphore::new(MAX_BLOCKING_READS).into(),
        })
    }

    async fn find<T>(
        self: &Arc<Self>,
        key: &Key,
        select: &mut impl FnMut(Bytes) -> Option<T>,
    ) -> io::Result<Option<(T, StoredBody)>> {
        let (url, scope_tag) = (key.url_hash(), key.scope_tag());
        // A page can be moved or replaced between the reads of its slot and its record. So a page
        // that proves lost is looked up once more.
        for _ in 0..2 {
            let variants = move |shared: &Self, wait| shared.variants(url, scope_tag, wait);
            let (slots, mut newest) = self.read(LOOKUP_PATIENCE, variants).await?;
            let mut has_lost_one = false;
            for Slot { position, entry } in slots {
                let read = move |it: &Self, wait| it.directory.read_record(entry.location, wait);
                let record = match newest.take() {
                    Some(record) => Ok(record),
                    None => self.read(LOOKUP_PATIENCE, read).await,
                };
                let page = async {
                    let Record { key: stored_key, head, body, .. } = record?;
                    match (stored_key == *key).then(|| select(head)).flatten() {
                        Some(selected) => {
                            let body = StoredBody::open(self, stored_key, entry, body).await?;
                            Ok(Some((selected, body)))
                        }
                        None => io::Result::Ok(None),
                    }
                };
                match page.await {
                    Ok(None) => {}
                    Err(error) if is_lost(&error) => {
                        self.queue.push(Job::Remove { url, which: Removal::Damaged(entry) });
                        self.directory.warn_of_damage(&error);
                        has_lost_one = true;
                    }
                    found => {
                        self.queue.push(Job::Touch { position, time: index::now() });
                        return found;
                    }
                }
            }
            if !has_lost_one || !Box::pin(self.queue.flush()).await {
                break;
            }
        }
        Ok(None)
    }

    /// The slots that are probably a key's, newest first. The first one's record comes with them if
    /// it can be read, which saves most lookups a second blocking task.
    fn variants(
        &self,
        url: UrlHash,
        scope_tag: u32,
        wait: Wait,
    ) -> io::Result<(Vec<Slot>, Option<Record>)> {
        let mut slots = self.directory.lookup(url, wait)?;
        slots.retain(|slot| slot.entry.scope_tag == scope_tag);
        slots.sort_unstable_by_key(|slot| Reverse(slot.entry.stored));
        let read = |slot: &Slot| self.directory.read_record(slot.entry.location, wait).ok();
        let newest = slots.first().and_then(read);
        Ok((slots, newest))
    }

    /// Runs `read` at once if it needs no disk, and else in a blocking task.
    ///
    /// A read that would wait has set the disk going. On a busy gate the bytes have often come by the
    /// time that the other requests have had their turn, which spares the trip to another thread.
    async fn read<T: Send + 'static>(
        self: &Arc<Self>,
        patience: Duration,
        read: impl Fn(&Self, Wait) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        for _ in 0..READS_WITHOUT_WAITING {
            match read(self, Wait::Never) {
                Err(error) if is_under_way(&error) => yield_now().await,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                result => return result,
            }
        }
        Box::pin(self.in_background(patience, move |shared| read(shared, Wait::Allowed))).await
    }

    async fn in_background<T: Send + 'static>(
        self: &Arc<Self>,
        patience: Duration,
        work: impl FnOnce(&Self) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let shared = self.clone();
        let task = async move {
            let permit = shared.blocking_reads.clone().acquire_owned().await;
            let work = move || {
                let _permit = permit;
                work(&shared)
            };
            spawn_blocking(work).await?
        };
        let stalled = |_| io::Error::new(io::ErrorKind::TimedOut, "the disk does not answer");
        timeout(patience, task).await.map_err(stalled)?
    }
}

impl Threads {
    fn start(shared: &Arc<Shared>) -> io::Result<Self> {
        let threads = Self { shared: shared.clone(), ended: CancellationToken::new() };
        let (writing, cleaning, ended) = (shared.clone(), shared.clone(), threads.ended.clone());
        thread::Builder::new().name("pages-write".into()).spawn(move || {
            worker::run(&writing);
            writing.space.close();
        })?;
        thread::Builder::new().name("pages-clean".into()).spawn(move || {
            cleaner::run(&cleaning);
            ended.cancel();
        })?;
        Ok(threads)
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.shared.queue.close();
    }
}

impl<T> Pending<T> {
    fn is_started(&mut self) -> bool {
        self.0.get_mut().is_some()
    }

    /// Polls the future that is under way, or else a new one from `start`.
    fn poll<F>(&mut self, cx: &mut Context<'_>, start: impl FnOnce() -> F) -> Poll<T>
    where
        F: Future<Output = T> + Send + 'static,
    {
        let future = self.0.get_mut();
        let output = ready!(future.get_or_insert_with(|| Box::pin(start())).as_mut().poll(cx));
        *future = None;
        Poll::Ready(output)
    }
}

impl<T> Default for Pending<T> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

fn hint(error: &io::Error) -> &'static str {
    match error.kind() {
        _ if is_full(error) => "no page is stored until you make room, or lower page_cache.size",
        io::ErrorKind::TimedOut => "check the disk",
        _ => "give this user access to it, or name another directory in page_cache.dir",
    }
}
