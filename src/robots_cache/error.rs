//! The gate's own errors in loading a file. A site's error is cached as an entry.

use crate::fleet::Outage;

#[derive(Clone, Debug)]
pub enum Error {
    TooManyFetches,
    /// Out of descriptors, or the fetch's task panicked.
    Internal(String),
    /// The file could not be committed, so no decision may cite it.
    Store(String),
    Fleet(Outage),
}
