//! The gate's own errors in loading a file. A site's error is cached as an entry.

use crate::fleet::Outage;

#[derive(Clone, Debug)]
pub enum Error {
    /// The file must be fetched, and the load was given no permit for that.
    NoPermit,
    /// Out of descriptors, or the fetch's task panicked.
    Internal(String),
    /// The file could not be committed, so no decision may cite it.
    Store(String),
    Fleet(Outage),
}
