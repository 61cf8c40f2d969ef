//! Where writes go while another process keeps the database locked, as a suspended gate does.
//!
//! The spool is a directory with one file for each row, which is replaced whole. Every read looks
//! there first, and takes the newer of the spool's row and the database's. The next gate that can
//! write to the database moves the rows in (`write_queue.rs`), and removes the directory. A gate that is
//! alone therefore pays only for finding that there is no such directory.
//!
//! Changes are made under [`state::exclusively`], which no suspended process can keep.

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{io, mem};

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use crate::digest::Sha256;
use crate::state;

/// The name holds the version of the format.
const DIRECTORY: &str = "store.spool-v1";
/// Thousands of files take too long to sync one by one. The rest are left to the kernel.
const MAX_SYNC_TIME: Duration = Duration::from_secs(1);

pub struct Spool {
    state_dir: PathBuf,
    dir: PathBuf,
    /// The files that this process has written since the last sync.
    unsynced: Mutex<HashSet<Name>>,
}

/// The right to change the spool.
pub struct SpoolWriter<'a> {
    spool: &'a Spool,
    /// A path to the spool that leads nowhere once another process has taken over.
    dir: PathBuf,
}

/// A file's name: the kind of its row, and a hash of what identifies the row.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Name(pub Kind, pub Sha256);

/// A `File` holds the bytes that a site sent. The other kinds hold JSON.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    File,
    Entry,
    Agents,
    Pace,
}

impl Spool {
    pub fn new(state_dir: &Path) -> Self {
        let dir = state_dir.join(DIRECTORY);
        Self { state_dir: state_dir.into(), dir, unsynced: Mutex::default() }
    }

    pub fn exists(&self) -> bool {
        self.dir.exists()
    }

    /// The names of all rows, in no order.
    pub fn names(&self) -> impl Iterator<Item = Name> {
        let files = fs::read_dir(&self.dir).into_iter().flatten().flatten();
        files.filter_map(|file| Name::parse(file.file_name().to_str()?))
    }

    /// A row that a power cut has left incomplete counts as absent.
    pub fn row<T: DeserializeOwned>(&self, name: Name) -> io::Result<Option<T>> {
        Ok(self.read(name)?.and_then(|json| serde_json::from_slice(&json).ok()))
    }

    /// The file with this hash, checked against it.
    pub fn file(&self, sha256: &Sha256) -> io::Result<Option<Vec<u8>>> {
        Ok(self.read(Name(Kind::File, *sha256))?.filter(|body| Sha256::of(body) == *sha256))
    }

    /// Runs `work` while no other process changes the spool. It runs again if it was suspended.
    pub fn change<T>(&self, mut work: impl FnMut(&SpoolWriter) -> T) -> Result<T, state::Error> {
        state::exclusively(&self.state_dir, |state_dir| {
            work(&SpoolWriter { spool: self, dir: state_dir.join(DIRECTORY) })
        })
    }

    /// Syncs what this process has written. A file that is gone has been synced in the database.
    pub fn sync(&self) {
        let names = mem::take(&mut *self.unsynced.lock());
        if !names.is_empty() {
            let deadline = Instant::now() + MAX_SYNC_TIME;
            let names = names.into_iter().take_while(|_| Instant::now() < deadline);
            let files = names.map(|name| name.path_in(&self.dir));
            for path in files.chain([self.dir.clone(), self.state_dir.clone()]) {
                let _ = File::open(path).and_then(|file| file.sync_all());
            }
        }
    }

    fn read(&self, name: Name) -> io::Result<Option<Vec<u8>>> {
        match fs::read(name.path_in(&self.dir)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            read => read.map(Some),
        }
    }
}

impl SpoolWriter<'_> {
    pub fn put_row(&self, name: Name, row: &impl Serialize) -> io::Result<()> {
        self.put(name, &serde_json::to_vec(row)?)
    }

    pub fn put(&self, name: Name, bytes: &[u8]) -> io::Result<()> {
        if !self.dir.exists() {
            state::private_dir(&self.dir)?;
        }
        state::replace(&name.path_in(&self.dir), bytes, state::PRIVATE)?;
        self.spool.unsynced.lock().insert(name);
        Ok(())
    }

    /// Removes these rows and, if they were the last, the spool with any half-written files.
    pub fn remove(&self, names: &[Name]) -> io::Result<()> {
        names.iter().try_for_each(|name| fs::remove_file(name.path_in(&self.dir)))?;
        if self.spool.names().next().is_some() || !self.spool.exists() {
            return Ok(());
        }
        // Each file is removed by its path, which `remove_dir_all` would resolve only once.
        fs::read_dir(&self.dir)?.try_for_each(|file| fs::remove_file(file?.path()))?;
        fs::remove_dir(&self.dir)
    }
}

impl Name {
    pub fn of(kind: Kind, identity: &str) -> Self {
        Self(kind, Sha256::of(identity.as_bytes()))
    }

    fn parse(name: &str) -> Option<Self> {
        let (prefix, hash) = name.split_once('-')?;
        let kinds = [Kind::File, Kind::Entry, Kind::Agents, Kind::Pace];
        Some(Self(kinds.into_iter().find(|kind| kind.prefix() == prefix)?, hash.parse().ok()?))
    }

    fn path_in(self, dir: &Path) -> PathBuf {
        dir.join(format!("{}-{}", self.0.prefix(), self.1))
    }
}

impl Kind {
    fn prefix(self) -> &'static str {
        match self {
            Self::File => "file",
            Self::Entry => "entry",
            Self::Agents => "agents",
            Self::Pace => "pace",
        }
    }
}
