//! How the gates on one state directory agree, with no server and no lock.
//!
//! Every gate appends records to one file under `pacing/` there, and reads all that the others
//! append (`file.rs`). The records add up to a list of gates and the paces in use (`contents.rs`). A
//! record names how far its writer had read, and does not count if what it changes has changed since.
//! So a gate can be killed or suspended at any point, and leaves nothing for the others to wait on.
//!
//! A gate that finds itself the only one *takes over*, and then decides in its memory and writes
//! nothing. It renews a [`Lease`] by each read that shows no newcomer. When one has joined, the gate
//! *hands over* its paces. A gate that does neither, or falls silent later, is expelled by the others
//! and joins again when it wakes (`member.rs`).
//!
//! A thread does all the I/O, and [`Journal`] is the handle on it. What a pace means is the business
//! of `ledger/directory.rs`.

mod contents;
mod file;
mod lease;
mod member;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::time::Duration;
use std::{io, thread};

use tokio::sync::oneshot;
use tokio::time::timeout;

pub use self::contents::{Change, GateId, Position};
#[cfg(fuzzing)]
pub use self::contents::{Contents, Record};
pub use self::lease::{Lease, Term};
use self::member::POLL;
pub use self::member::{GiveUpPaces, Member};

const DIRECTORY: &str = "pacing";
/// How many calls may wait for the thread. Further ones fail.
const MAX_CALLS: usize = 16_384;
/// A call fails after so many waits of [`STALL_STEP`]. With one long wait, a call would also fail
/// whenever the gate had been suspended.
const STALL_STEPS: usize = 5;
const STALL_STEP: Duration = Duration::from_secs(1);

pub struct Journal {
    dir: PathBuf,
    gate: GateId,
    lease: Arc<Lease>,
    calls: SyncSender<Message>,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "cannot share paces through {}: {cause}; \
     check that its disk is local and has room, and that this user may write there",
    .dir.display()
)]
pub struct JournalError {
    dir: PathBuf,
    cause: io::Error,
}

enum Message {
    Call(Box<dyn FnOnce(&mut Member) + Send>),
    /// The sender is dropped once the gate has left.
    Leave(oneshot::Sender<()>),
}

impl Journal {
    /// Joins the gates on `state_dir`. A journal that is dropped without [`Self::leave`] looks to
    /// them like a gate that was killed.
    pub fn join(state_dir: &Path, give_up_paces: GiveUpPaces) -> Result<Self, JournalError> {
        let dir = state_dir.join(DIRECTORY);
        let lease = Arc::new(Lease::new());
        let (calls, messages) = mpsc::sync_channel(MAX_CALLS);
        let started = Member::join(&dir, lease.clone(), give_up_paces).and_then(|member| {
            let gate = member.id();
            thread::Builder::new().name("pacing".into()).spawn(move || serve(member, &messages))?;
            Ok(gate)
        });
        match started {
            Ok(gate) => Ok(Self { dir, gate, lease, calls }),
            Err(cause) => Err(JournalError { dir, cause }),
        }
    }

    pub fn gate(&self) -> GateId {
        self.gate
    }

    pub fn lease(&self) -> &Lease {
        &self.lease
    }

    /// Runs `work` on the journal's thread, once that has caught up with the other gates.
    pub async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Member) -> io::Result<T> + Send + 'static,
    ) -> Result<T, JournalError> {
        let (reply, result) = oneshot::channel();
        let call = move |member: &mut Member| {
            let _ = reply.send(member.catch_up().and_then(|()| work(member)));
        };
        let _ = self.calls.try_send(Message::Call(Box::new(call)));
        let result = unless_stalled(result).await;
        let result = result.unwrap_or_else(|| Err(io::Error::other("the disk has stalled")));
        result.map_err(|cause| JournalError { dir: self.dir.clone(), cause })
    }

    /// Tells the other gates that they or the store have all that this one knew. Later calls fail.
    pub async fn leave(&self) {
        let (leaving, left) = oneshot::channel();
        let _ = self.calls.try_send(Message::Leave(leaving));
        unless_stalled(left).await;
    }
}

fn serve(mut member: Member, messages: &Receiver<Message>) {
    loop {
        match messages.recv_timeout(POLL) {
            Ok(Message::Call(call)) => call(&mut member),
            // A failure is reported by the requests that need the journal.
            Err(RecvTimeoutError::Timeout) => _ = member.catch_up(),
            // If the record cannot be written, the others find the gate dead instead.
            Ok(Message::Leave(_leaving)) => return drop(member.leave()),
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

async fn unless_stalled<T>(mut reply: oneshot::Receiver<T>) -> Option<T> {
    for _ in 0..STALL_STEPS {
        if let Ok(reply) = timeout(STALL_STEP, &mut reply).await {
            return reply.ok();
        }
    }
    None
}
