//! What the operator has ordered with `crawlgate site`. An override wins over the settings.
//!
//! Each command is an [`Override`]. An [`OverrideSet`] holds those that one state directory or gate
//! knows; sets can be merged in any order and any number of times, with the same result.
//! [`Overrides`] indexes a set for the lookups that requests make.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ahash::HashMap;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::domain::without_www;
use super::evaluate::RequestKind;
use super::pattern::{host_text, name_and_parents};
use super::site::{Block, Treatment};
use crate::robots::Robots;
use crate::target::{Host, Target};

/// One `crawlgate site` command, as the state directory and the fleet keep it. An override never
/// changes: lifting it creates another override.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Override {
    pub id: String,
    #[serde(flatten)]
    pub action: OverrideAction,
    /// The domain, which includes its subdomains for every action but a resume.
    pub domain: Host,
    pub reason: Arc<str>,
    pub user: String,
    pub issued: Timestamp,
    /// When the override expires.
    pub until: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "action", rename_all = "snake_case")]
pub enum OverrideAction {
    Block {
        /// The blocked path, which matches like a Disallow rule.
        path: Option<String>,
    },
    Slow {
        delay_ms: u64,
    },
    /// A lift names the overrides that it ends. No clocks have to agree, and a block that the
    /// lift's author did not know of stays in force.
    Lift {
        ends: Vec<String>,
    },
    /// Ends the back-offs, learned gaps and pauses that began before the resume was issued.
    Resume,
}

impl Override {
    pub fn has_expired(&self, now: Timestamp) -> bool {
        self.until.is_some_and(|until| until <= now)
    }
}

impl OverrideAction {
    /// How long the override must be remembered, or `None` if the operator chooses.
    pub fn lifetime(&self) -> Option<Duration> {
        match self {
            Self::Block { .. } | Self::Slow { .. } => None,
            // A gate that was down for longer than this would miss the lift, and restore the block.
            Self::Lift { .. } => Some(Duration::from_hours(24 * 365)),
            // A learned gap lasts for a week, which is longer than any back-off or pause.
            Self::Resume => Some(Duration::from_hours(7 * 24)),
        }
    }

    /// Whether the action holds requests back until it is lifted.
    pub fn is_restriction(&self) -> bool {
        matches!(self, Self::Block { .. } | Self::Slow { .. })
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Block { .. } => "block",
            Self::Slow { .. } => "slow",
            Self::Lift { .. } => "lift",
            Self::Resume => "resume",
        }
    }

    pub fn path(&self) -> Option<&str> {
        match self {
            Self::Block { path } => path.as_deref(),
            _ => None,
        }
    }

    pub fn delay(&self) -> Option<Duration> {
        match *self {
            Self::Slow { delay_ms } => Some(Duration::from_millis(delay_ms)),
            _ => None,
        }
    }
}

/// `block`, `block /private` or `slow 5s`.
impl fmt::Display for OverrideAction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        let delay = self.delay().map(|delay| humantime::format_duration(delay).to_string());
        self.path().or(delay.as_deref()).map_or(Ok(()), |detail| write!(f, " {detail}"))
    }
}

/// Overrides by id. A set never holds an override that one of its lifts has ended.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OverrideSet(BTreeMap<String, Override>);

impl OverrideSet {
    pub fn merge(&mut self, others: impl IntoIterator<Item = Override>) {
        for other in others {
            self.0.entry(other.id.clone()).or_insert(other);
        }
        let ended = self.iter().flat_map(|it| match &it.action {
            OverrideAction::Lift { ends } => ends.clone(),
            _ => Vec::new(),
        });
        let ended: HashSet<_> = ended.collect();
        self.0.retain(|id, _| !ended.contains(id));
    }

    /// Forgets the overrides whose time has passed.
    pub fn expire(&mut self, now: Timestamp) {
        self.0.retain(|_, it| !it.has_expired(now));
    }

    /// The overrides that `other` lacks, oldest first.
    pub fn without(&self, other: &Self) -> Vec<&Override> {
        oldest_first(self.iter().filter(|it| !other.0.contains_key(&it.id)))
    }

    /// The blocks and slow-downs, oldest first.
    pub fn restrictions(&self) -> Vec<&Override> {
        oldest_first(self.iter().filter(|it| it.action.is_restriction()))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Override> {
        self.0.values()
    }
}

impl FromIterator<Override> for OverrideSet {
    fn from_iter<I: IntoIterator<Item = Override>>(overrides: I) -> Self {
        let mut set = Self::default();
        set.merge(overrides);
        set
    }
}

fn oldest_first<'a>(overrides: impl Iterator<Item = &'a Override>) -> Vec<&'a Override> {
    let mut overrides = Vec::from_iter(overrides);
    overrides.sort_by_key(|it| it.issued);
    overrides
}

/// The overrides in force, indexed by domain.
#[derive(Default)]
pub struct Overrides {
    set: OverrideSet,
    /// A block of one path comes with a robots.txt that disallows the path.
    blocks: HashMap<String, Vec<(Treatment, Option<Robots>)>>,
    delays: HashMap<String, Duration>,
    resumed: HashMap<Host, Timestamp>,
}

impl Overrides {
    pub fn new(set: OverrideSet) -> Self {
        let mut index = Self::default();
        for it in set.iter() {
            let domain = host_text(&it.domain).into_owned();
            match &it.action {
                OverrideAction::Block { path } => {
                    let treatment = Treatment::Block(Block::Override(it.reason.clone()));
                    let rule = path.as_deref().map(disallowing);
                    index.blocks.entry(domain).or_default().push((treatment, rule));
                }
                &OverrideAction::Slow { delay_ms } => {
                    let longest = index.delays.entry(domain).or_default();
                    *longest = Duration::from_millis(delay_ms).max(*longest);
                }
                OverrideAction::Resume => {
                    let latest = index.resumed.entry(without_www(&it.domain)).or_insert(it.issued);
                    *latest = it.issued.max(*latest);
                }
                OverrideAction::Lift { .. } => {}
            }
        }
        Self { set, ..index }
    }

    pub fn set(&self) -> &OverrideSet {
        &self.set
    }

    /// The block that takes the place of the request's `[[site]]` entry, if any. The gate cannot
    /// see the paths inside a tunnel, so a block of any path blocks the whole tunnel.
    pub fn treatment(&self, target: &Target, kind: RequestKind) -> Option<&Treatment> {
        self.find_block(&target.origin.host, |rule| {
            kind == RequestKind::Tunnel || !rule.check(&[""; 0], target.path.as_str()).is_allowed()
        })
    }

    /// The block of every path of `host`, if any. Such a block stops the gate's own fetches too.
    pub fn host_treatment(&self, host: &Host) -> Option<&Treatment> {
        self.find_block(host, |_| false)
    }

    /// The longest delay that the host is slowed to.
    pub fn delay(&self, host: &Host) -> Option<Duration> {
        covering(&self.delays, host).into_iter().max().copied()
    }

    /// When a host was last resumed, with or without `www.`. `paced_host` is the name without.
    pub fn resumed(&self, paced_host: &Host) -> Option<Timestamp> {
        self.resumed.get(paced_host).copied()
    }

    fn find_block(&self, host: &Host, matches: impl Fn(&Robots) -> bool) -> Option<&Treatment> {
        let mut blocks = covering(&self.blocks, host).into_iter().flatten();
        blocks.find_map(|(treatment, rule)| rule.as_ref().is_none_or(&matches).then_some(treatment))
    }
}

/// The values for `host` and for each domain above it.
fn covering<'a, T>(by_domain: &'a HashMap<String, T>, host: &Host) -> Vec<&'a T> {
    if by_domain.is_empty() {
        return Vec::new();
    }
    // Splitting an address like a name is harmless, because no domain looks like part of an address.
    name_and_parents(&host_text(host)).filter_map(|domain| by_domain.get(domain)).collect()
}

fn disallowing(path: &str) -> Robots {
    Robots::parse(format!("User-agent: *\nDisallow: {path}").as_bytes())
}

#[cfg(test)]
mod tests {
    use super::OverrideAction::{Block, Lift, Slow};
    use super::*;

    fn entry(id: &str, domain: &str, action: OverrideAction) -> Override {
        Override {
            id: id.into(),
            action,
            domain: domain.parse().unwrap(),
            reason: "asked".into(),
            user: "root".into(),
            issued: Timestamp::UNIX_EPOCH,
            until: None,
        }
    }

    fn ids(set: &OverrideSet) -> Vec<&str> {
        set.restrictions().iter().map(|it| it.id.as_str()).collect()
    }

    #[test]
    fn a_block_covers_its_domain_and_matches_its_path_like_a_disallow_rule() {
        let path = |path: &str| Block { path: Some(path.into()) };
        let overrides = Overrides::new(OverrideSet::from_iter([
            entry("1", "a.test", Block { path: None }),
            entry("2", "b.test", path("/private")),
            entry("3", "b.test", path("/*.pdf$")),
            entry("4", "192.0.2.7", Block { path: None }),
        ]));
        let blocks = |url: &str, kind| overrides.treatment(&url.parse().unwrap(), kind).is_some();
        for (url, is_blocked) in [
            ("https://x.y.A.test.:8443/robots.txt", true),
            ("http://aa.test/", false),
            ("http://www.b.test/open/../%70rivate/1", true),
            ("http://b.test/a.pdf", true),
            ("http://b.test/a.pdf.html", false),
            ("http://0xc0000207/", true),
        ] {
            assert_eq!(blocks(url, RequestKind::Read), is_blocked, "{url}");
        }
        assert!(blocks("https://b.test/", RequestKind::Tunnel));
        assert!(overrides.host_treatment(&"b.test".parse().unwrap()).is_none());
    }

    #[test]
    fn the_slowest_delay_applies() {
        let overrides = Overrides::new(OverrideSet::from_iter([
            entry("1", "a.test", Slow { delay_ms: 5000 }),
            entry("2", "a.test", Slow { delay_ms: 1000 }),
            entry("3", "www.a.test", Slow { delay_ms: 2000 }),
        ]));
        assert_eq!(overrides.delay(&"www.a.test".parse().unwrap()), Some(Duration::from_secs(5)));
        assert_eq!(overrides.delay(&"b.test".parse().unwrap()), None);
    }

    #[test]
    fn a_lift_ends_what_it_names_in_whatever_order_they_arrive() {
        let mut entries = [
            entry("1", "a.test", Block { path: None }),
            entry("2", "a.test", Lift { ends: vec!["1".into()] }),
            entry("3", "a.test", Block { path: None }),
        ];
        for _ in 0..entries.len() {
            let mut set = OverrideSet::default();
            entries.iter().for_each(|it| set.merge([it.clone()]));
            assert_eq!(ids(&set), ["3"]);
            entries.rotate_left(1);
        }
    }

    #[test]
    fn an_override_lasts_until_its_time() {
        let until = Timestamp::from_second(60).unwrap();
        let block = Override { until: Some(until), ..entry("1", "a.test", Block { path: None }) };
        let mut set = OverrideSet::from_iter([block]);
        set.expire(Timestamp::from_second(59).unwrap());
        assert_eq!(ids(&set), ["1"]);
        set.expire(until);
        assert_eq!(set, OverrideSet::default());
    }
}
