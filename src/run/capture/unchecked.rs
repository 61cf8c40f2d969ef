//! The connections that capture let go on, for the summary.

use std::fmt::{self, Display, Formatter};
use std::net::SocketAddr;

use indicatif::HumanCount;

use super::supervisor::is_this_machine;
use crate::audit::tally::Tally;

/// How many addresses the summary shows.
const ADDRESSES: usize = 10;

#[derive(Default)]
pub struct Unchecked {
    total: u64,
    by_address: Tally<u64, 1, 1>,
    /// Connections of processes that the system did not let the supervisor look into.
    unseen: u64,
}

impl Unchecked {
    pub fn is_empty(&self) -> bool {
        self.total == 0 && self.unseen == 0
    }

    /// What to say if capture could not see some connections, even when the run is quiet.
    pub fn warning(&self) -> Option<String> {
        (self.unseen > 0).then(|| {
            format!(
                "the system did not let capture see {} of the command's connections, as happens \
                 after a change of user; any that ignored the proxy settings went unchecked: start \
                 `run` as that user, or use --isolate",
                HumanCount(self.unseen)
            )
        })
    }

    pub(super) fn add(&mut self, address: SocketAddr) {
        self.total += 1;
        *self.by_address.at([&address.to_string()]) += 1;
    }

    pub(super) fn add_unseen(&mut self) {
        self.unseen += 1;
    }
}

impl Display for Unchecked {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if self.total == 0 {
            return Ok(());
        }
        writeln!(f, "Other connections, not checked: {}", HumanCount(self.total))?;
        for ([address], count) in self.by_address.rows().take(ADDRESSES) {
            writeln!(f, "  {address} ({})", HumanCount(*count))?;
        }
        if self.by_address.len() > ADDRESSES {
            writeln!(f, "  and more")?;
        }
        let addresses = self.by_address.rows().filter_map(|([it], _)| it.parse().ok());
        let ports = Vec::from_iter(addresses.filter(|it| !is_this_machine(it)).map(|it| it.port()));
        let looks_like_web =
            |port: &&u16| matches!(**port, 8000..9000) || matches!(**port % 1000, 80 | 443);
        let hint = match ports.iter().find(looks_like_web) {
            Some(port) => format!("add --port {port}"),
            None if ports.is_empty() => {
                "give the crawler the proxy, since --port leaves out loopback".into()
            }
            None => "name its port with --port".into(),
        };
        writeln!(f, "  Hint: if one is a site, {hint}; --isolate leaves no other way out")
    }
}
