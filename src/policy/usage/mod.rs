//! The opt-outs that sites publish beside Allow and Disallow.

mod headers;
mod html;
mod mentions;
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
pub use self::page::{Page, Scan, ScanEnd, Unscanned};
pub use self::purpose::{ContentUse, Intent, Purpose};
pub use self::robots_txt::licenses;
use self::signal::Signals;
pub use self::signal::{Signal, SignalSource, reserving};
pub use self::tdmrep::Tdmrep;
pub use self::vocabulary::{includes_mining, reservations};
use crate::robots::Robots;

/// The files in which a site may have stated opt-outs.
#[derive(Clone, Copy, Default)]
pub struct OptOutFiles<'a> {
    pub robots: Option<&'a Robots>,
    pub tdmrep: Option<&'a Tdmrep>,
    pub ai_txt: Option<&'a Robots>,
}

impl OptOutFiles<'_> {
    /// The signals that cover a URL, in any form that a server may give it.
    pub fn signals(self, agents: &[String], path_and_query: &str) -> Vec<Signal> {
        let mut signals = Signals::default();
        if let Some(robots) = self.robots {
            robots_txt::add_signals(&mut signals, robots, agents, path_and_query);
        }
        if let Some(tdmrep) = self.tdmrep {
            tdmrep.add_signals(&mut signals, path_and_query);
        }
        if let Some(ai_txt) = self.ai_txt {
            robots_txt::add_ai_txt(&mut signals, ai_txt, agents, path_and_query);
        }
        signals.into_vec()
    }
}
