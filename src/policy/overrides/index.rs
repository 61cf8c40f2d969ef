//! The overrides in force, as requests look them up.

use std::time::Duration;

use ahash::HashMap;
use jiff::Timestamp;

use super::entry::OverrideAction;
use super::set::OverrideSet;
use crate::policy::evaluate::RequestKind;
use crate::policy::pattern::{host_text, name_and_parents};
use crate::policy::site::{Block, Treatment};
use crate::robots::Robots;
use crate::target::{Host, Target};

#[derive(Default)]
pub struct Overrides {
    set: OverrideSet,
    by_domain: HashMap<String, Vec<Restriction>>,
    resumed: HashMap<Host, Timestamp>,
}

enum Restriction {
    /// With a file that disallows its path, if it has one.
    Block(Treatment, Option<Robots>),
    Slow(Duration),
}

impl Overrides {
    pub fn new(set: OverrideSet) -> Self {
        let mut index = Self::default();
        for it in set.iter() {
            let restriction = match &it.action {
                OverrideAction::Block { path } => Restriction::Block(
                    Treatment::Block(Block::Override(it.reason.clone())),
                    path.as_deref().map(disallowing),
                ),
                &OverrideAction::Slow { delay_ms } => {
                    Restriction::Slow(Duration::from_millis(delay_ms))
                }
                OverrideAction::Lift { .. } => continue,
                OverrideAction::Resume => {
                    let latest = index.resumed.entry(it.domain.clone()).or_insert(it.issued);
                    *latest = it.issued.max(*latest);
                    continue;
                }
            };
            index.by_domain.entry(host_text(&it.domain).into()).or_default().push(restriction);
        }
        Self { set, ..index }
    }

    pub fn set(&self) -> &OverrideSet {
        &self.set
    }

    /// What takes the place of the request's `[[site]]` entry. A tunnel's paths cannot be seen, so
    /// any path blocks it whole.
    pub fn treatment(&self, target: &Target, kind: RequestKind) -> Option<&Treatment> {
        self.find_block(&target.origin.host, |rule| {
            kind == RequestKind::Tunnel || !rule.check(&[""; 0], target.path.as_str()).is_allowed()
        })
    }

    /// A block of every path, which stops the gate's own fetches too.
    pub fn host_treatment(&self, host: &Host) -> Option<&Treatment> {
        self.find_block(host, |_| false)
    }

    /// The longest delay that the host is slowed to.
    pub fn delay(&self, host: &Host) -> Option<Duration> {
        let delays = self.covering(host).into_iter().filter_map(|it| match it {
            Restriction::Slow(delay) => Some(*delay),
            Restriction::Block(..) => None,
        });
        delays.max()
    }

    /// When the host was last resumed.
    pub fn resumed(&self, host: &Host) -> Option<Timestamp> {
        self.resumed.get(host).copied()
    }

    fn find_block(&self, host: &Host, matches: impl Fn(&Robots) -> bool) -> Option<&Treatment> {
        self.covering(host).into_iter().find_map(|it| match it {
            Restriction::Block(treatment, rule) => {
                rule.as_ref().is_none_or(&matches).then_some(treatment)
            }
            Restriction::Slow(_) => None,
        })
    }

    fn covering(&self, host: &Host) -> Vec<&Restriction> {
        if self.by_domain.is_empty() {
            return Vec::new();
        }
        // No domain is spelled like the end of an address.
        name_and_parents(&host_text(host))
            .filter_map(|it| self.by_domain.get(it))
            .flatten()
            .collect()
    }
}

fn disallowing(path: &str) -> Robots {
    Robots::parse(format!("User-agent: *\nDisallow: {path}").as_bytes())
}
