//! Whether this gate may decide in its memory. The journal's thread writes this, and requests read it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use tokio::time::Instant;

/// One unbroken time for which the gate is alone.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Term(u64);

pub struct Lease {
    origin: Instant,
    /// Goes up when a term begins and when it ends, so it is odd during one.
    term: AtomicU64,
    /// The time from `origin` to the end of the lease, in nanoseconds.
    until: AtomicU64,
    /// The latest term whose paces were handed over to the other gates.
    handed_over: AtomicU64,
    unsaved: ArcSwapOption<Instant>,
}

impl Lease {
    pub fn new() -> Self {
        Self {
            origin: Instant::now(),
            term: AtomicU64::new(0),
            until: AtomicU64::new(0),
            handed_over: AtomicU64::new(0),
            unsaved: ArcSwapOption::empty(),
        }
    }

    /// The present term, whether or not its lease has run out.
    pub fn term(&self) -> Option<Term> {
        Some(self.term.load(SeqCst)).filter(|term| term % 2 == 1).map(Term)
    }

    /// The present term, if no other gate can have begun to decide by `now`.
    pub fn term_at(&self, now: Instant) -> Option<Term> {
        let until = Duration::from_nanos(self.until.load(SeqCst));
        self.term().filter(|_| now - self.origin < until)
    }

    pub fn terms_ended(&self) -> u64 {
        self.term.load(SeqCst) / 2
    }

    /// False for a term that ended because the others took the gate for dead.
    pub fn was_handed_over(&self, term: Term) -> bool {
        self.handed_over.load(SeqCst) == term.0
    }

    /// The latest time at which a gate that was alone may have sent a request and not saved it.
    pub fn unsaved(&self) -> Option<Instant> {
        self.unsaved.load().as_deref().copied()
    }

    /// Begins a term, or extends the present one.
    pub(super) fn extend(&self, until: Instant) {
        self.until.store((until - self.origin).as_nanos() as u64, SeqCst);
        self.term.fetch_or(1, SeqCst);
    }

    /// Ends the present term, if there is one.
    pub(super) fn end(&self) -> Option<Term> {
        self.term().inspect(|term| self.term.store(term.0 + 1, SeqCst))
    }

    pub(super) fn set_handed_over(&self, term: Term) {
        self.handed_over.store(term.0, SeqCst);
    }

    pub(super) fn set_unsaved(&self, at: Instant) {
        self.unsaved.store(Some(Arc::new(at)));
    }
}
