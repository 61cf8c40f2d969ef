//! What `audit verify --replay` finds.

use std::collections::BTreeMap;
use std::path::Path;

use jiff::Timestamp;

use super::findings::{FindingList, VerifyOutput};
use super::format::{counted, number};
use crate::audit::read::{Event, LogEntry};
use crate::audit::replay::{Finding, Replay};
use crate::config::Settings;
use crate::store;

/// A replay and its findings.
pub struct ReplayResults {
    replay: Replay,
    agreed: u64,
    agreed_retries: u64,
    skipped: BTreeMap<&'static str, u64>,
    lost: FindingList,
    differences: FindingList,
    from_other_versions: FindingList,
}

impl ReplayResults {
    /// Uses the store in the log's `folder` if there is one, and else that of the settings.
    pub fn new(settings: &Settings, folder: Option<&Path>) -> Self {
        let state_dir = folder.filter(|it| store::is_in(it)).unwrap_or(&settings.state_dir);
        let kept_since =
            settings.audit.keep.and_then(|keep| Timestamp::now().checked_sub(keep).ok());
        Self {
            replay: Replay::new(state_dir.into(), kept_since),
            agreed: 0,
            agreed_retries: 0,
            skipped: BTreeMap::new(),
            lost: FindingList::default(),
            differences: FindingList::default(),
            from_other_versions: FindingList::default(),
        }
    }

    pub fn add(&mut self, LogEntry { record, location, .. }: &LogEntry) -> anyhow::Result<()> {
        let mut skip = |why| *self.skipped.entry(why).or_default() += 1;
        match self.replay.check(record)? {
            None => {}
            Some(Finding::Agrees) if matches!(record.event, Event::Retry(_)) => {
                self.agreed_retries += 1;
            }
            Some(Finding::Agrees) => self.agreed += 1,
            Some(Finding::NoFile) => skip("no file had a say"),
            Some(Finding::Redacted) => skip("the URL is redacted"),
            Some(Finding::Pruned) => skip("the file was pruned after audit.keep"),
            Some(Finding::Lost(file)) => {
                self.lost.add(location, &format!("the store has no file {file}"));
            }
            Some(Finding::Differs(difference)) => self.differences.add(location, &difference),
            Some(Finding::DiffersFromVersion(difference, version)) => {
                let difference = format!("written by another version, {version}: {difference}");
                self.from_other_versions.add(location, &difference);
            }
        }
        Ok(())
    }

    pub fn report(&self, out: &mut VerifyOutput) {
        for (why, &count) in &self.skipped {
            out.note(format!("replay skipped {}: {why}", counted(count, "decision")));
        }
        self.from_other_versions.report(|line| out.note(line));
        self.differences.report(|line| out.fail(line));
        self.lost.report(|line| out.fail(line));
        if self.lost.count > 0 {
            out.fail(format!(
                "replay could not check {} for lack of the files cited; check that --state-dir is \
                 that of the gate that wrote the log",
                counted(self.lost.count, "decision")
            ));
        }
        let retries = match self.agreed_retries {
            0 => String::new(),
            1 => " and 1 retry".into(),
            count => format!(" and {} retries", number(count)),
        };
        let agreed = format!("replay agrees with {}{retries}", counted(self.agreed, "decision"));
        match self.differences.count {
            0 if self.lost.count > 0 => out.note(agreed),
            0 => out.pass(agreed),
            count => out.fail(format!("{agreed} and differs from {}", number(count))),
        }
    }
}
