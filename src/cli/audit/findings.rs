//! The lines that `audit verify` prints.

use super::format::number;
use crate::audit::read::Location;
use crate::text::{clipped, printable};

/// How many lines of one kind are listed. The others are only counted.
const MAX_LISTED: usize = 20;

/// Findings of one kind.
#[derive(Default)]
pub struct FindingList {
    first: Vec<String>,
    pub count: u64,
}

impl FindingList {
    pub fn add(&mut self, location: &Location, finding: &str) {
        self.count += 1;
        if self.first.len() < MAX_LISTED {
            self.first.push(format!("{location}: {}", clipped(finding, 1000)));
        }
    }

    pub fn report(&self, print: impl FnMut(String)) {
        let more = self.count - self.first.len() as u64;
        let more = (more > 0).then(|| format!("and {} more of that kind", number(more)));
        self.first.iter().cloned().chain(more).for_each(print);
    }
}

#[derive(Default)]
pub struct VerifyOutput {
    pub text: String,
    pub has_failed: bool,
}

impl VerifyOutput {
    pub fn pass(&mut self, finding: impl AsRef<str>) {
        self.add("ok", finding.as_ref());
    }

    pub fn note(&mut self, finding: impl AsRef<str>) {
        self.add("note", finding.as_ref());
    }

    pub fn fail(&mut self, finding: impl AsRef<str>) {
        self.has_failed = true;
        self.add("FAILED", finding.as_ref());
    }

    fn add(&mut self, label: &str, finding: &str) {
        self.text += &format!("{label}: {}\n", printable(finding));
    }
}
