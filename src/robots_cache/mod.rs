//! What each origin's robots.txt says, fetched once per lifetime however many ask. tdmrep.json and
//! ai.txt are cached the same way.

mod context;
mod cookies;
mod credentials;
mod deadline;
mod entry;
mod error;
mod fetch;
mod get;
mod large_files;
mod load;
mod redirect;
mod reply;
mod single_flight;
mod state;

pub use self::context::FetchContext;
pub use self::credentials::SiteCredentials;
pub use self::entry::{Entry, RobotsReply, Superseded};
pub use self::error::Error;
pub use self::state::{Backing, RobotsCache};
