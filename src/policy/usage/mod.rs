//! The opt-outs that sites publish beside Allow and Disallow.

mod headers;
mod html;
mod meta;
mod notice;
mod page;
mod purpose;
mod robots_txt;
mod signal;
mod tdmrep;
#[cfg(test)]
mod tests;
mod vocabulary;

pub use self::headers::in_response;
pub use self::notice::Notice;
pub use self::page::{Extent, Page, Scan, ScanEnd, Unscanned};
pub use self::purpose::Purpose;
pub use self::robots_txt::licenses;
use self::signal::Signals;
pub use self::signal::{Signal, SignalSource, reserving};
pub use self::tdmrep::Tdmrep;
pub use self::vocabulary::{includes_mining, reservations};
use crate::robots::Robots;

/// The signals in a site's policy files that cover a URL, in any form that a server may give it.
pub fn before_request(
    robots: Option<&Robots>,
    tdmrep: Option<&Tdmrep>,
    agents: &[String],
    path_and_query: &str,
) -> Vec<Signal> {
    let mut signals = Signals::default();
    if let Some(robots) = robots {
        robots_txt::add_signals(&mut signals, robots, agents, path_and_query);
    }
    if let Some(tdmrep) = tdmrep {
        tdmrep.add_signals(&mut signals, path_and_query);
    }
    signals.into_vec()
}
