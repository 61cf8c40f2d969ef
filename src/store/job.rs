//! A unit of work for the store's thread, and the way its result gets back to the caller.

use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::error::Error;
use super::tables::Tables;

/// A step in a transaction. The step runs again if the store proves damaged and is replaced.
pub trait Work<T>: FnMut(&Tables) -> rusqlite::Result<T> + Send + 'static {}

impl<T, F: FnMut(&Tables) -> rusqlite::Result<T> + Send + 'static> Work<T> for F {}

/// [`Work`] of any result type.
pub trait Job: Send {
    fn run(&mut self, tables: &Tables) -> rusqlite::Result<()>;
    /// Answers the caller, now that the transaction has ended.
    fn finish(self: Box<Self>, result: Result<(), Error>);
    /// Whether the job was queued with nobody to answer.
    fn is_note(&self) -> bool;
}

struct TypedJob<T, W> {
    work: W,
    value: Option<T>,
    reply: Option<oneshot::Sender<Result<T, Error>>>,
    /// Counts the job towards the limit on queued jobs.
    _permit: OwnedSemaphorePermit,
}

/// A job, and where its result will arrive.
pub fn call<T: Send + 'static>(
    work: impl Work<T>,
    permit: OwnedSemaphorePermit,
) -> (Box<dyn Job>, oneshot::Receiver<Result<T, Error>>) {
    let (reply, result) = oneshot::channel();
    (Box::new(TypedJob { work, value: None, reply: Some(reply), _permit: permit }), result)
}

/// A write that nobody waits for.
pub fn note(work: impl Work<()>, permit: OwnedSemaphorePermit) -> Box<dyn Job> {
    Box::new(TypedJob { work, value: None, reply: None, _permit: permit })
}

impl<T: Send, W: Work<T>> Job for TypedJob<T, W> {
    fn run(&mut self, tables: &Tables) -> rusqlite::Result<()> {
        self.value = Some((self.work)(tables)?);
        Ok(())
    }

    fn finish(self: Box<Self>, result: Result<(), Error>) {
        let Self { work, value, reply, .. } = *self;
        // The caller may count on the job holding nothing of the caller's once it has answered.
        drop(work);
        if let Some(reply) = reply {
            let _ = reply.send(result.and(value.ok_or(Error::Closed)));
        }
    }

    fn is_note(&self) -> bool {
        self.reply.is_none()
    }
}
