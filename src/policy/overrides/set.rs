//! All the overrides that one state directory or gate knows. Sets can be merged in any order and
//! any number of times, with the same result.

use std::collections::{BTreeMap, HashSet};

use jiff::Timestamp;

use super::entry::{Override, OverrideAction};

/// It holds nothing that one of its lifts has ended.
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

    /// Forgets those whose time has passed.
    pub fn expire(&mut self, now: Timestamp) {
        self.0.retain(|_, it| !it.has_expired(now));
    }

    /// Those that `other` lacks, oldest first.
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
