//! What each origin's robots.txt says, fetched once per lifetime however many ask. tdmrep.json is
//! cached the same way.

mod context;
mod cookies;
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
pub use self::entry::{Entry, Superseded};
pub use self::error::Error;
pub use self::state::{Backing, RobotsCache};
