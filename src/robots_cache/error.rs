//! The gate's own errors in loading a file. A site's error is cached as an entry.

use crate::fleet::Outage;
use crate::policy::site::Block;

#[derive(Clone, Debug)]
pub enum Error {
    /// The file must be fetched, and the load was given no permit for that.
    NoPermit,
    /// An override has cut the fetch. Nothing is cached, so a lift needs no `cache clear`.
    Blocked(Block),
    /// Out of descriptors, or the fetch's task panicked.
    Internal(String),
    /// The file could not be committed, so no decision may cite it.
    Store(String),
    Fleet(Outage),
}
