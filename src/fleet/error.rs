//! Why a fleet cannot be joined, and why its server cannot be used.

/// Why the server cannot be used. It never holds the URL, which may hold a password.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Outage(pub String);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("fleet.url is unusable ({0}); write it as redis://[user:password@]host:port[/db]")]
    Url(String),
    #[error("cannot use fleet.ca_file ({0}); it must be a readable PEM file of CA certificates")]
    Roots(String),
    #[error("the system gives no random numbers, which a gate needs to name itself in a fleet")]
    Random,
}
