//! What the journal's records add up to. Every gate applies the same records in the same order, so
//! all agree on which were accepted. There is no I/O and no clock here.

use std::collections::BTreeMap;

use ahash::HashMap;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::store::PaceFields;

/// A random number that stands for one process.
pub type GateId = u64;
/// A count of records, which goes on from one file to the next.
pub type Position = u64;

#[derive(Serialize, Deserialize)]
pub struct Record {
    pub gate: GateId,
    /// How far the gate had read when it decided on the change.
    pub seen: Position,
    pub change: Change,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Join,
    Heartbeat,
    Leave,
    /// Removes a gate that is dead or silent, unless it has written since.
    Expel {
        gate: GateId,
        at: Timestamp,
    },
    /// Replaces a group's pace, unless another gate has come first.
    Put {
        group: String,
        fields: PaceFields,
    },
    /// Drops those of these paces that have not changed since. The store has them.
    Forget(Vec<String>),
    /// The only gate decides in its memory from here on.
    TakeOver,
    /// The gate that has taken over stops deciding in its memory, and these are the paces that it had.
    HandOver(Vec<(String, PaceFields)>),
    /// Ends the file. The records that follow it there do not count.
    Seal,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Contents {
    position: Position,
    /// Each gate that has joined, with the position of its latest record.
    gates: BTreeMap<GateId, Position>,
    /// The gate that decides in its memory. No pace can be put while there is one.
    alone: Option<GateId>,
    /// When a gate that was alone was last expelled. It may have sent requests that nothing has recorded.
    unsaved: Option<Timestamp>,
    paces: HashMap<String, Entry>,
    /// The latest position at which a pace was dropped.
    forgotten: Position,
    #[serde(skip)]
    is_sealed: bool,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    written: Position,
    fields: PaceFields,
}

impl Contents {
    /// Says whether the record is accepted.
    pub fn apply(&mut self, Record { gate, seen, change }: Record) -> bool {
        self.position += 1;
        let position = self.position;
        if seen >= position || !(self.has_gate(gate) || matches!(change, Change::Join)) {
            return false;
        }
        self.gates.insert(gate, position);
        match change {
            Change::Join | Change::Heartbeat => {}
            Change::Leave => {
                self.gates.remove(&gate);
                self.alone.take_if(|alone| *alone == gate);
            }
            Change::Expel { gate, at } if self.gates.get(&gate).is_some_and(|&it| it <= seen) => {
                self.gates.remove(&gate);
                if self.alone.take_if(|alone| *alone == gate).is_some() {
                    self.unsaved = Some(at);
                }
            }
            Change::Put { group, fields } if self.may_put(&group, seen) => {
                self.paces.insert(group, Entry { written: position, fields });
            }
            Change::Forget(groups) => {
                self.forgotten = position;
                for group in groups {
                    if self.paces.get(&group).is_some_and(|entry| entry.written <= seen) {
                        self.paces.remove(&group);
                    }
                }
            }
            Change::TakeOver if self.gates.len() == 1 && self.paces.is_empty() => {
                self.alone = Some(gate);
                // The map is empty already, and a new one frees the memory that it has grown to.
                self.paces = HashMap::default();
            }
            Change::HandOver(paces) if self.alone == Some(gate) => {
                self.alone = None;
                self.forgotten = position;
                let entry = |(group, fields)| (group, Entry { written: position, fields });
                self.paces.extend(paces.into_iter().map(entry));
            }
            Change::Seal => self.is_sealed = true,
            Change::Expel { .. } | Change::Put { .. } | Change::TakeOver | Change::HandOver(_) => {
                return false;
            }
        }
        true
    }

    pub fn position(&self) -> Position {
        self.position
    }

    /// Each gate, with the position of its latest record.
    pub fn gates(&self) -> &BTreeMap<GateId, Position> {
        &self.gates
    }

    pub fn has_gate(&self, gate: GateId) -> bool {
        self.gates.contains_key(&gate)
    }

    pub fn alone(&self) -> Option<GateId> {
        self.alone
    }

    pub fn unsaved(&self) -> Option<Timestamp> {
        self.unsaved
    }

    pub fn pace(&self, group: &str) -> Option<&PaceFields> {
        self.paces.get(group).map(|entry| &entry.fields)
    }

    /// The paces that have not changed after `position`.
    pub fn paces_up_to(&self, position: Position) -> impl Iterator<Item = (&String, &PaceFields)> {
        let paces = self.paces.iter().filter(move |(_, entry)| entry.written <= position);
        paces.map(|(group, entry)| (group, &entry.fields))
    }

    pub fn is_sealed(&self) -> bool {
        self.is_sealed
    }

    /// A pace that is not here was read from the store, and is stale if any has moved there since.
    fn may_put(&self, group: &str, seen: Position) -> bool {
        let changed = self.paces.get(group).map_or(self.forgotten, |entry| entry.written);
        self.alone.is_none() && changed <= seen
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_gates(gates: &[GateId]) -> Contents {
        let mut contents = Contents::default();
        gates.iter().for_each(|&gate| assert!(apply(&mut contents, gate, 0, Change::Join)));
        contents
    }

    fn apply(contents: &mut Contents, gate: GateId, seen: Position, change: Change) -> bool {
        contents.apply(Record { gate, seen, change })
    }

    fn put() -> Change {
        Change::Put { group: "a.test".into(), fields: PaceFields::new() }
    }

    fn expel(gate: GateId) -> Change {
        Change::Expel { gate, at: Timestamp::UNIX_EPOCH }
    }

    #[test]
    fn of_two_changes_to_the_same_reading_only_the_first_counts() {
        let contents = &mut with_gates(&[1, 2]);
        assert!(apply(contents, 1, 2, put()));
        assert!(!apply(contents, 2, 2, put()));
        assert!(apply(contents, 2, 3, put()));
    }

    #[test]
    fn a_pace_that_came_and_went_meanwhile_is_not_overwritten() {
        let contents = &mut with_gates(&[1, 2]);
        assert!(apply(contents, 1, 2, put()));
        apply(contents, 1, 2, Change::Forget(vec!["a.test".into()]));
        assert!(contents.pace("a.test").is_some(), "it has changed since it was saved");
        apply(contents, 1, 3, Change::Forget(vec!["a.test".into()]));
        assert!(contents.pace("a.test").is_none());
        assert!(!apply(contents, 2, 2, put()));
    }

    #[test]
    fn a_gate_is_expelled_only_if_it_stays_silent_and_then_changes_nothing() {
        let contents = &mut with_gates(&[1, 2]);
        assert!(apply(contents, 2, 2, Change::Heartbeat));
        assert!(!apply(contents, 1, 2, expel(2)));
        assert!(apply(contents, 1, 3, expel(2)));
        assert!(!apply(contents, 2, 5, put()));
        assert_eq!(contents.unsaved(), None);
    }

    #[test]
    fn a_newcomer_changes_nothing_until_the_gate_that_is_alone_hands_over_or_is_expelled() {
        for (gate, change, has_unsaved) in
            [(1, Change::HandOver(Vec::new()), false), (2, expel(1), true)]
        {
            let contents = &mut with_gates(&[1]);
            assert!(apply(contents, 1, 1, Change::TakeOver));
            assert!(apply(contents, 2, 2, Change::Join));
            assert!(!apply(contents, 2, 3, put()) && !apply(contents, 2, 3, Change::TakeOver));
            assert!(apply(contents, gate, 5, change));
            assert!(apply(contents, 2, 6, put()));
            assert_eq!(contents.unsaved().is_some(), has_unsaved);
        }
    }
}
