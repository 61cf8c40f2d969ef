//! Hosts that keep turning a crawler away.

use std::mem;

use serde::{Deserialize, Serialize};

use super::exact_tally::RankedRows;
use crate::audit::scratch::ScratchError;
use crate::audit::sorter::{Sorter, fingerprint};

/// Fewer refusals in a row than this are likely to be a few dead links.
const MIN_REFUSALS: u64 = 5;

#[derive(Default)]
pub struct RefusingHosts {
    /// Each answer, by host and crawler and then in order.
    answers: Sorter<(u128, u64), Answer>,
    table: RankedRows<u64, 2>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Answer {
    is_refusal: bool,
    /// The host and the crawler, which only a selected refusal names.
    names: Option<Box<[String; 2]>>,
}

impl RefusingHosts {
    /// `position` puts the answers in order. A host is listed only if one of its refusals is selected.
    pub fn add(
        &mut self,
        host: &str,
        crawler: &str,
        position: u64,
        is_refusal: bool,
        is_selected: bool,
    ) {
        let names =
            (is_refusal && is_selected).then(|| Box::new([host, crawler].map(String::from)));
        let bytes = names.as_deref().map_or(0, |it| size_of_val(it) + host.len() + crawler.len());
        self.answers.push(
            (fingerprint((host, crawler)), position),
            Answer { is_refusal, names },
            bytes,
        );
    }

    pub fn finish(&mut self) -> Result<(), ScratchError> {
        let answers = mem::take(&mut self.answers).finish()?;
        let mut answers = answers.iter().peekable();
        while let Some(&((pair, _), _)) = answers.peek() {
            let (mut in_a_row, mut longest, mut names) = (0, 0, None);
            while let Some((_, answer)) = answers.next_if(|((next, _), _)| *next == pair) {
                in_a_row = if answer.is_refusal { in_a_row + 1 } else { 0 };
                longest = longest.max(in_a_row);
                names = names.or(answer.names);
            }
            if let Some([host, crawler]) = names.as_deref().filter(|_| longest >= MIN_REFUSALS) {
                self.table.push([host, crawler], longest);
            }
        }
        self.table.finish()
    }

    /// Host, crawler and the most refusals in a row, from the highest down.
    pub fn rows(&self) -> impl Iterator<Item = ([String; 2], u64)> {
        self.table.rows()
    }

    pub fn len(&self) -> usize {
        self.table.len()
    }
}
