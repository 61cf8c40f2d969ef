//! The cache's files: their names, and the descriptors that are kept open.
//!
//! They all lie in one subdirectory, whose name has the format's version. So `page_cache.dir` may
//! hold other files, and no damage can make a cache look like one of another version.

use std::fs::{self, File, Metadata, OpenOptions};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use ahash::HashMap;
use arc_swap::ArcSwapOption;
use bytes::Bytes;
use nix::libc::O_NOFOLLOW;
use nix::sys::statvfs::fstatvfs;
use quick_cache::sync::Cache;

use super::Error;
use super::index::{Index, Location, Slot, UrlHash};
use super::record::{MAX_RECORD, Record, damage};
use crate::state::{self, if_present};
use crate::sys::file::{Wait, read_at};
use crate::throttle::Throttle;

pub const VERSION: u32 = 1;
const VERSION_PREFIX: &str = "pages-v";
const INDEX: &str = "index";
const MAX_OPEN_SEGMENTS: usize = 256;
const SEAL_ATTEMPTS: usize = 200;
/// Misses ask only this often whether the index has been deleted, or another gate has opened it.
/// That is less time than a gate takes to start, or to store a page in a new index.
pub const RECHECK_INTERVAL: Duration = Duration::from_millis(2);
/// The cache leaves this much of a disk free, or a sixteenth of a small one, because a gate that
/// cannot write its audit log refuses requests.
const DISK_RESERVE: u64 = 256 << 20;

pub struct Directory {
    /// `page_cache.dir`.
    root: PathBuf,
    path: PathBuf,
    index: ArcSwapOption<Index>,
    segments: Cache<u32, Arc<File>>,
    warnings: Throttle,
    checks_of_misses: Throttle,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum FileName {
    /// Records, one after another.
    Segment(u32),
    /// One large body.
    Body(u32),
}

/// What the directory held at one moment.
#[derive(Default)]
pub struct Listing {
    pub files: HashMap<FileName, FileSize>,
    /// Everything together, with the index and the directories themselves.
    pub bytes: u64,
    pub index_bytes: u64,
}

#[derive(Clone, Copy)]
pub struct FileSize {
    pub length: u64,
    /// The length, or the blocks that the file takes if they are more.
    pub on_disk: u64,
}

impl Directory {
    /// Makes nothing, and fails if a newer release has used the directory.
    pub fn at(root: &Path) -> Result<Self, Error> {
        let version = |file: io::Result<fs::DirEntry>| {
            file.ok()?.file_name().to_str()?.strip_prefix(VERSION_PREFIX)?.parse::<u32>().ok()
        };
        let newest = fs::read_dir(root).into_iter().flatten().filter_map(version).max();
        if let Some(version) = newest.filter(|&it| it > VERSION) {
            return Err(Error::Newer { dir: root.into(), version });
        }
        Ok(Self {
            root: root.into(),
            path: root.join(format!("{VERSION_PREFIX}{VERSION}")),
            index: ArcSwapOption::empty(),
            segments: Cache::new(MAX_OPEN_SEGMENTS),
            warnings: Throttle::new(Duration::from_secs(60)),
            checks_of_misses: Throttle::new(RECHECK_INTERVAL),
        })
    }

    /// Whether a gate has ever made a cache here.
    pub fn exists(&self) -> io::Result<bool> {
        self.path.try_exists()
    }

    pub fn unusable(&self, cause: io::Error) -> Error {
        Error::Unusable { dir: self.root.clone(), cause }
    }

    /// Says, at most once a minute, why the cache is not doing its work.
    pub fn warn(&self, cause: io::Error) {
        if self.warnings.allows() {
            tracing::warn!("{}", self.unusable(cause));
        }
    }

    /// A page can also be lost to eviction during its lookup, which is no damage.
    pub fn warn_of_damage(&self, error: &io::Error) {
        if error.kind() == io::ErrorKind::InvalidData && self.warnings.allows() {
            tracing::warn!("a page in {} is damaged, and counts as missing", self.root.display());
        }
    }

    /// The index as it was last opened, without asking the disk whether it is still there.
    pub fn open_index(&self) -> Option<Arc<Index>> {
        self.index.load_full()
    }

    /// The index, which is opened again if it has been deleted, replaced or overwritten.
    pub fn index(&self) -> io::Result<Arc<Index>> {
        let path = self.path.join(INDEX);
        let current = path.metadata().inspect_err(|_| self.index.store(None))?;
        let is_current = |index: &Arc<Index>| {
            index.file().metadata().is_ok_and(|open| open.ino() == current.ino())
                && index.begins_as_opened()
        };
        if let Some(index) = self.index.load_full().filter(is_current) {
            return Ok(index);
        }
        let index = Arc::new(Index::open(options().write(true).open(path)?)?);
        self.index.store(Some(index.clone()));
        Ok(index)
    }

    /// Like [`Self::index`], but makes the directory and an empty index, for a cache of `size`
    /// bytes, if need be.
    pub fn create_index(&self, size: u64) -> io::Result<Arc<Index>> {
        match self.index() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            index => return index,
        }
        if !self.root.exists() {
            self.root.parent().map_or(Ok(()), fs::create_dir_all)?;
            state::private_dir(&self.root)?;
        }
        state::private_dir(&self.path)?;
        let file = state::open(options().append(true).mode(state::PRIVATE), &self.path.join(INDEX));
        Index::begin(&file?, size)?;
        self.index()
    }

    /// The slots of a URL, in all scopes.
    pub fn lookup(&self, url: UrlHash, wait: Wait) -> io::Result<Vec<Slot>> {
        if wait == Wait::Allowed {
            return self.index()?.lookup(url, wait);
        }
        let current = self.index.load();
        if let Some(index) = &*current {
            let slots = index.lookup(url, wait)?;
            let must_check = !slots.is_empty() || self.checks_of_misses.allows();
            if !(must_check && is_deleted(index.file())) {
                return Ok(slots);
            }
            self.index.compare_and_swap(&current, None);
        }
        Err(io::ErrorKind::WouldBlock.into())
    }

    pub fn read_record(&self, location: Location, wait: Wait) -> io::Result<Record> {
        Record::decode(self.read_raw(location, wait)?)
    }

    /// The bytes of a record, which have not been checked.
    pub fn read_raw(&self, location: Location, wait: Wait) -> io::Result<Bytes> {
        let segment = match self.segments.get(&location.segment) {
            Some(segment) => segment,
            None if wait == Wait::Never => return Err(io::ErrorKind::WouldBlock.into()),
            None => {
                let segment = Arc::new(self.open(FileName::Segment(location.segment))?);
                self.segments.insert(location.segment, segment.clone());
                segment
            }
        };
        let length = location.length.min(MAX_RECORD) as usize;
        let bytes = read_at(&segment, location.offset.into(), length, wait)?;
        if bytes.len() == location.length as usize { Ok(bytes.into()) } else { Err(damage()) }
    }

    /// Removes a page from the index, and its body's file. False if the slot has changed.
    pub fn remove_page(&self, index: &Index, slot: &Slot) -> io::Result<bool> {
        let was_removed = index.remove(slot)?;
        if let (true, Some(id)) = (was_removed, slot.entry.body_file) {
            self.delete(FileName::Body(id))?;
        }
        Ok(was_removed)
    }

    pub fn open(&self, name: FileName) -> io::Result<File> {
        options().open(self.path_of(name))
    }

    /// Makes a file with a new id. It is locked, which tells cleaners that it is being written.
    pub fn create(&self, name: fn(u32) -> FileName) -> io::Result<(u32, File)> {
        loop {
            let id = (RandomState::new().hash_one(()) as u32).max(1);
            match state::create(&self.path_of(name(id)), state::PRIVATE) {
                // A cleaner may take the new file for a leftover before it is locked.
                Ok(file) if try_lock(&file) && !is_deleted(&file) => return Ok((id, file)),
                Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
                _ => {}
            }
        }
    }

    pub fn delete(&self, name: FileName) -> io::Result<()> {
        if let FileName::Segment(id) = name {
            self.segments.remove(&id);
        }
        if_present(fs::remove_file(self.path_of(name)))
    }

    /// Deletes every page. Gates notice that the index is gone, and start a new one.
    pub fn delete_all(&self) -> io::Result<()> {
        if_present(fs::remove_file(self.path.join(INDEX)))?;
        self.list()?.files.into_keys().try_for_each(|name| self.delete(name))
    }

    /// Makes a segment's writer go on in another, by adding a byte that it does not expect.
    pub fn seal(&self, id: u32) -> io::Result<()> {
        let mut segment = options().append(true).open(self.path_of(FileName::Segment(id)))?;
        for _ in 0..SEAL_ATTEMPTS {
            if try_lock(&segment) {
                return segment.write_all(&[0]);
            }
            thread::sleep(Duration::from_millis(1));
        }
        Err(io::ErrorKind::WouldBlock.into())
    }

    /// Closes the segments that others have deleted, which frees their space.
    pub fn close_deleted_segments(&self) {
        for (id, _) in self.segments.iter().filter(|(_, file)| is_deleted(file)) {
            self.segments.remove(&id);
        }
    }

    pub fn list(&self) -> io::Result<Listing> {
        let size = |path: &Path| path.metadata().map_or(0, |it| FileSize::from(it).on_disk);
        let index_bytes = self.open_index().map_or(Ok(0), |index| index.size())?;
        let bytes = size(&self.root) + size(&self.path) + index_bytes;
        let mut listing = Listing { bytes, index_bytes, ..Listing::default() };
        for file in fs::read_dir(&self.path)? {
            let file = file?;
            if let Some(name) = file.file_name().to_str().and_then(FileName::parse)
                && let Ok(size) = file.metadata().map(FileSize::from)
            {
                listing.bytes += size.on_disk;
                listing.files.insert(name, size);
            }
        }
        Ok(listing)
    }

    pub fn is_missing(&self, name: FileName) -> bool {
        matches!(self.path_of(name).try_exists(), Ok(false))
    }

    fn path_of(&self, name: FileName) -> PathBuf {
        self.path.join(match name {
            FileName::Segment(id) => format!("{id:08x}.segment"),
            FileName::Body(id) => format!("{id:08x}.body"),
        })
    }
}

impl FileName {
    fn parse(name: &str) -> Option<Self> {
        let (id, kind) = name.split_once('.')?;
        let id = u32::from_str_radix(id, 16).ok()?;
        match kind {
            "segment" => Some(Self::Segment(id)),
            "body" => Some(Self::Body(id)),
            _ => None,
        }
    }
}

impl From<Metadata> for FileSize {
    fn from(metadata: Metadata) -> Self {
        Self { length: metadata.len(), on_disk: metadata.len().max(metadata.blocks() * 512) }
    }
}

/// False if the file is locked already. A file system without locks counts as granting them.
pub fn try_lock(file: &File) -> bool {
    !matches!(file.try_lock(), Err(fs::TryLockError::WouldBlock))
}

pub fn is_deleted(file: &File) -> bool {
    !file.metadata().is_ok_and(|it| it.nlink() > 0)
}

/// Fails if writing `bytes` more would take from the reserve of the disk that `file` is on.
pub fn check_disk_space(file: &File, bytes: u64) -> io::Result<()> {
    let disk = fstatvfs(file)?;
    let in_bytes = |blocks| u128::from(blocks) * u128::from(disk.fragment_size());
    let reserve = (in_bytes(disk.blocks()) / 16).min(DISK_RESERVE.into());
    // Some file systems give no size at all.
    if disk.blocks() > 0 && in_bytes(disk.blocks_available()) < reserve + u128::from(bytes) {
        return Err(io::Error::new(io::ErrorKind::StorageFull, "the disk is nearly full"));
    }
    Ok(())
}

/// A link is not followed, since root may be working in another user's directory.
fn options() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).custom_flags(O_NOFOLLOW);
    options
}
