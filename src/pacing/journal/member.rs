//! This gate's duties towards the others, which the journal's thread carries out: to join, to show
//! that it is alive, to hand its paces over to a newcomer, and to expel gates that have gone.

use std::collections::BTreeMap;
use std::fs::{File, OpenOptions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::contents::{Change, Contents, GateId, Position};
use super::file::JournalFile;
use super::lease::{Lease, Term};
use crate::state;
use crate::store::PaceFields;
use crate::sys::range_lock;

/// How often a gate with nothing to do reads the journal. A newcomer waits this long for its paces.
pub const POLL: Duration = Duration::from_millis(100);
/// How long a gate that has found itself alone may go on without looking again.
const LEASE: Duration = Duration::from_secs(1);
const HEARTBEAT: Duration = Duration::from_millis(500);
/// A gate that writes nothing for this long is expelled. Any lease of its own has run out by then.
const MAX_SILENCE: Duration = Duration::from_secs(3);
/// How many bytes of records a file takes before it is replaced.
const SHARED_ALLOWANCE: usize = 4 << 20;
/// The allowance while a gate is alone is small, because the next gate to start reads the whole file.
const ALONE_ALLOWANCE: usize = 16 << 10;
const PRESENCE_FILE: &str = "presence";

/// Stops the gate's own copies of its paces from deciding, and gives those that did.
pub type GiveUpPaces = Box<dyn Fn(GateId) -> Vec<(String, PaceFields)> + Send>;

pub struct Member {
    id: GateId,
    dir: PathBuf,
    file: JournalFile,
    presence: File,
    lease: Arc<Lease>,
    give_up_paces: GiveUpPaces,
    /// The paces of a term that has ended, until the journal has them.
    to_hand_over: Option<(Term, Vec<(String, PaceFields)>)>,
    /// The latest record of each other gate, and when this gate first saw it.
    heard: BTreeMap<GateId, (Position, Instant)>,
    last_write: Instant,
    last_check: Option<Instant>,
    /// Whether a pace has been written since the last [`Self::take_unsynced`].
    is_unsynced: bool,
    unsaved: Option<Timestamp>,
}

impl Member {
    pub fn join(dir: &Path, lease: Arc<Lease>, give_up_paces: GiveUpPaces) -> io::Result<Self> {
        let mut random = [0; 8];
        aws_lc_rs::rand::fill(&mut random).map_err(|_| io::Error::other("no random numbers"))?;
        let id = GateId::from_le_bytes(random);
        let (presence, file) = open(dir, id)?;
        let mut member = Self {
            id,
            dir: dir.into(),
            file,
            presence,
            lease,
            give_up_paces,
            to_hand_over: None,
            heard: BTreeMap::new(),
            last_write: Instant::now(),
            last_check: None,
            is_unsynced: false,
            unsaved: None,
        };
        member.catch_up()?;
        Ok(member)
    }

    pub fn id(&self) -> GateId {
        self.id
    }

    pub fn contents(&self) -> &Contents {
        self.file.contents()
    }

    pub fn is_only_gate(&self) -> bool {
        self.contents().gates().len() == 1
    }

    /// Reads what the other gates have written, and does whatever follows from that or is due.
    pub fn catch_up(&mut self) -> io::Result<()> {
        let now = Instant::now();
        let must_check = self.last_check.is_none_or(|last| now - last >= POLL);
        // A file that was replaced has a seal, which the read follows. Any other has been deleted.
        let was_deleted = must_check && self.file.is_deleted()?;
        self.file.catch_up()?;
        // With the whole state directory gone, no newcomer can come, and the old file still serves.
        if was_deleted
            && self.file.is_deleted()?
            && let Ok(opened) = open(&self.dir, self.id)
        {
            (self.presence, self.file) = opened;
        }
        if self.lease.term().is_some() && self.is_alone() {
            self.lease.extend(now + LEASE);
        } else {
            self.share()?;
            if must_check {
                self.expel_the_gone(now)?;
            }
            if !self.is_only_gate() && now - self.last_write >= HEARTBEAT {
                self.append(Change::Heartbeat)?;
            }
        }
        if must_check {
            self.last_check = Some(now);
        }
        self.note_unsaved();
        Ok(())
    }

    /// Makes a change that was decided on at `seen`, and says whether it was accepted.
    pub fn write(&mut self, seen: Position, change: Change) -> io::Result<bool> {
        if self.file.has_outgrown(SHARED_ALLOWANCE) {
            self.append(Change::Seal)?;
        }
        self.last_write = Instant::now();
        self.is_unsynced = true;
        self.file.append(seen, change)
    }

    /// Begins a term, if there is no other gate and the journal holds no pace.
    pub fn take_over(&mut self) -> io::Result<()> {
        let now = Instant::now();
        if self.append(Change::TakeOver)? && self.is_alone() {
            self.lease.extend(now + LEASE);
            if self.file.has_outgrown(ALONE_ALLOWANCE) {
                self.append(Change::Seal)?;
            }
        }
        Ok(())
    }

    pub fn leave(&mut self) -> io::Result<()> {
        self.lease.end();
        // A record is lost if it lands after a seal.
        while self.contents().has_gate(self.id) {
            self.append(Change::Leave)?;
        }
        Ok(())
    }

    /// The file, if it has paces of this gate's that may not be on the disk yet.
    pub fn take_unsynced(&mut self) -> io::Result<Option<File>> {
        std::mem::take(&mut self.is_unsynced).then(|| self.file.handle()).transpose()
    }

    fn is_alone(&self) -> bool {
        self.contents().alone() == Some(self.id) && self.is_only_gate()
    }

    /// Ends any term, and makes sure that the gate is one of those in the journal.
    fn share(&mut self) -> io::Result<()> {
        if let Some(term) = self.lease.end() {
            tracing::debug!("another gate uses the state directory; sharing paces with it");
            self.to_hand_over = Some((term, (self.give_up_paces)(self.id)));
        }
        while self.contents().alone() == Some(self.id) {
            let (term, paces) = self.to_hand_over.clone().unzip();
            if self.append(Change::HandOver(paces.unwrap_or_default()))? {
                self.is_unsynced = true;
                term.inspect(|&term| self.lease.set_handed_over(term));
            }
        }
        self.to_hand_over = None;
        while !self.contents().has_gate(self.id) {
            (self.give_up_paces)(self.id);
            self.append(Change::Join)?;
            // Silence counts from here, since a gate that is alone writes nothing until it sees this.
            self.heard.clear();
        }
        Ok(())
    }

    /// Expels the gates that are dead or silent. `now` is a time before the latest read, so that this
    /// gate's own suspension does not count as their silence.
    fn expel_the_gone(&mut self, now: Instant) -> io::Result<()> {
        let seen = self.contents().position();
        let mut gates = self.contents().gates().clone();
        gates.remove(&self.id);
        self.heard.retain(|gate, (position, _)| gates.get(gate) == Some(position));
        for (gate, position) in gates {
            let (_, since) = *self.heard.entry(gate).or_insert((position, Instant::now()));
            if now - since >= MAX_SILENCE
                || range_lock::locked_length(&self.presence, byte(gate))?.is_none()
            {
                tracing::debug!("a gate on the state directory is dead or silent; going on");
                self.file.append(seen, Change::Expel { gate, at: Timestamp::now() })?;
            }
        }
        Ok(())
    }

    fn note_unsaved(&mut self) {
        if let Some(at) = self.contents().unsaved().filter(|&at| Some(at) != self.unsaved) {
            self.unsaved = Some(at);
            let age = Duration::try_from(Timestamp::now().duration_since(at)).unwrap_or_default();
            Instant::now().checked_sub(age).inspect(|&at| self.lease.set_unsaved(at));
        }
    }

    fn append(&mut self, change: Change) -> io::Result<bool> {
        self.last_write = Instant::now();
        self.file.append(self.contents().position(), change)
    }
}

/// Announces the gate's presence before any record can name it, and opens the journal.
fn open(dir: &Path, id: GateId) -> io::Result<(File, JournalFile)> {
    state::private_dir(dir)?;
    let options = OpenOptions::new().read(true).write(true).mode(state::PRIVATE).clone();
    let presence = state::open(&options, &dir.join(PRESENCE_FILE))?;
    range_lock::share(&presence, byte(id))?;
    Ok((presence, JournalFile::open(dir, id)?))
}

/// The byte that a gate locks. Any system can address it.
fn byte(gate: GateId) -> Range<u64> {
    let offset = u64::from((gate >> 33) as u32);
    offset..offset + 1
}
