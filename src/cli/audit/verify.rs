//! `crawlgate audit verify`: checks each log's chain, the heads that the operator gives, and with
//! `--replay` the verdicts.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::process::ExitCode;

use jiff::Timestamp;

use super::input::{Input, TORN};
use super::sources::{Source, SourceArgs};
use super::wording::{counted, number};
use crate::audit::Head;
use crate::audit::chain::Chain;
use crate::audit::read::{AtEnd, Event, Location, LogEntry, LogItem, LogReader};
use crate::audit::replay::{Finding, Replay};
use crate::cli::args::GlobalArgs;
use crate::cli::output::NEGATIVE;
use crate::config::Settings;
use crate::digest::Sha256;
use crate::store;
use crate::text::{clipped, printable};

/// How many findings of one kind are listed. The others are only counted.
const MAX_LISTED: usize = 20;
/// With more logs than this, only those that fail or have a given head get lines of their own.
const MAX_LOGS_SHOWN: usize = 5;

const NO_HEAD: &str = "without --head, a cut tail or a rewritten chain cannot be ruled out";
const ENDS_AT_SAVED_HEAD: &str =
    "it ends at the head saved beside it; without --head, a change to both cannot be ruled out";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    sources: SourceArgs,
    /// Also judge each request again by the stored robots.txt, and compare with the logged verdict
    #[arg(long)]
    replay: bool,
    /// Check the log against a head saved earlier: the "Log head" of a run's summary, or a head
    /// from a gate's service log; may be repeated
    #[arg(long, value_name = "SEQ:HASH")]
    head: Vec<Head>,
    /// Accept a log whose start or end is missing, such as a saved part of a gate's stdout
    #[arg(long)]
    excerpt: bool,
}

/// The options that hold for every log that is checked.
struct Verifier {
    input: Input,
    /// The settings to replay with, if `--replay` is given.
    replay_with: Option<Settings>,
    is_excerpt: bool,
}

pub fn run(args: Args, global: &GlobalArgs) -> anyhow::Result<ExitCode> {
    let verifier = Verifier {
        input: Input::find(args.sources, global, AtEnd::Stop)?,
        replay_with: args.replay.then(|| global.settings()).transpose()?,
        is_excerpt: args.excerpt,
    };
    let out = match &verifier.input.logs[..] {
        [log] => verifier.verify(log, &mut Heads::new(&args.head))?,
        _ => verifier.verify_each(&args.head)?,
    };
    verifier.input.progress.finish_and_clear();
    // A closed stdout must not turn a failure into success.
    match io::stdout().write_all(out.text.as_bytes()) {
        _ if out.has_failed => Ok(ExitCode::from(NEGATIVE)),
        written => Ok(written.map(|()| ExitCode::SUCCESS)?),
    }
}

impl Verifier {
    /// Each of `heads` must be in one of the logs.
    fn verify_each(&self, heads: &[Head]) -> anyhow::Result<VerifyOutput> {
        let mut all = VerifyOutput::default();
        let mut missing = heads.to_vec();
        let logs = &self.input.logs;
        let shows_all = logs.len() <= MAX_LOGS_SHOWN;
        let mut failed = 0;
        for log in logs {
            let mut heads = Heads { may_be_elsewhere: true, ..Heads::new(heads) };
            let out = self.verify(log, &mut heads)?;
            let is_in_log = |head: &Head| heads.given.contains(&(*head, Some(head.hash)));
            let has_head = missing.extract_if(.., |head| is_in_log(head)).count() > 0;
            failed += usize::from(out.has_failed);
            all.records += out.records;
            all.replayed += out.replayed;
            if shows_all || has_head || (out.has_failed && failed <= MAX_LISTED) {
                let path = log.log.path().to_string_lossy();
                all.text += &format!("{}:\n{}\n", printable(&path), out.text);
            }
        }
        if !shows_all && heads.is_empty() {
            all.note("without --head, a log that was deleted or rewritten cannot be ruled out");
        }
        for head in missing {
            all.fail(format!(
                "no log passes through the head {head}: one was changed, cut or left out"
            ));
        }
        let logs = number(logs.len() as u64);
        let records = counted(all.records, "record");
        if failed > 0 {
            let shown = match failed > MAX_LISTED && !shows_all {
                true => format!("; the first {MAX_LISTED} are shown"),
                false => String::new(),
            };
            all.fail(format!("{} of the {logs} logs did not verify{shown}", number(failed as u64)));
            return Ok(all);
        }
        all.pass(format!("each of the {logs} logs verifies by itself, with {records} in all"));
        if self.replay_with.is_some() {
            all.pass(format!("replay agrees with {} in all", counted(all.replayed, "decision")));
        }
        Ok(all)
    }

    fn verify(&self, log: &Source, heads: &mut Heads) -> anyhow::Result<VerifyOutput> {
        let mut chain = Chain::of(&log.log);
        let mut reader =
            LogReader::open(log.log.clone(), AtEnd::Stop, self.input.progress.clone())?;
        let mut replay = self.replay_of(log);
        let mut results = ReplayResults::default();
        let mut torn = FindingList::default();
        let mut broken = None;
        while let Some(item) = reader.next()? {
            if let Err(error) = chain.check(&item) {
                broken = Some(error);
                break;
            }
            match (&item, &mut replay) {
                (LogItem::LogEntry(entry), Some(replay)) => {
                    replay.check(&entry.record)?.into_iter().for_each(|it| results.add(it, entry));
                }
                (LogItem::Torn(location), _) => {
                    torn.add(location, &format!("{TORN}; it is not a record"));
                }
                _ => {}
            }
            heads.observe(&chain);
        }

        let records = chain.records();
        let replayed = results.agreed;
        let mut out = VerifyOutput { records, replayed, ..VerifyOutput::default() };
        torn.report(|line| out.note(line));
        match broken {
            Some(error) => out.fail(error.to_string()),
            None => {
                self.report_chain(&chain, &mut out);
                heads.report(&chain, &mut out);
            }
        }
        if replay.is_some() {
            results.report(&mut out);
        }
        Ok(out)
    }

    /// The replay uses the log's own store if that is known, and else that of the settings.
    fn replay_of(&self, log: &Source) -> Option<Replay> {
        let settings = self.replay_with.as_ref()?;
        let own = log.state_dir.as_ref().filter(|dir| store::is_in(dir));
        let kept_since =
            settings.audit.keep.and_then(|keep| Timestamp::now().checked_sub(keep).ok());
        Some(Replay::new(own.unwrap_or(&settings.state_dir).clone(), kept_since))
    }

    fn report_chain(&self, chain: &Chain, out: &mut VerifyOutput) {
        if let Err(error) = chain.check_complete() {
            if chain.records() == 0 {
                return out.fail(error.to_string());
            } else if !self.is_excerpt {
                return out
                    .fail(format!("{error} (--excerpt accepts a log that was cut on purpose)"));
            }
        }
        if let Some((location, before)) = chain.start().filter(|(_, before)| before.seq > 0) {
            out.note(format!(
                "the chain starts at record {} ({location}); earlier files were pruned or not given",
                before.seq + 1
            ));
        }
        if chain.restarts() > 0 {
            let times = counted(chain.restarts(), "time");
            out.note(format!("a gate that wrote to a stream began a new chain {times}"));
        }
        let records = counted(chain.records(), "record");
        out.pass(format!("the chain of {records} is unbroken; its head is {}", chain.head()));
    }
}

/// The heads that the operator gave.
struct Heads {
    /// Each head, with the hash that the log has for the record of the same number.
    given: Vec<(Head, Option<Sha256>)>,
    /// Several logs are checked, so a head that this log lacks may be another log's.
    may_be_elsewhere: bool,
}

impl Heads {
    fn new(heads: &[Head]) -> Self {
        Self { given: heads.iter().map(|&head| (head, None)).collect(), may_be_elsewhere: false }
    }

    fn observe(&mut self, chain: &Chain) {
        let seen = chain.head();
        for (head, found) in &mut self.given {
            // A stream's chain may begin anew, and pass the same number again.
            if head.seq == seen.seq && chain.records() > 0 && *found != Some(head.hash) {
                *found = Some(seen.hash);
            }
        }
    }

    fn report(&mut self, chain: &Chain, out: &mut VerifyOutput) {
        let last = chain.head().seq;
        if self.may_be_elsewhere {
            self.given.retain(|(head, found)| *found == Some(head.hash));
        }
        if self.given.is_empty() {
            out.note(if chain.ends_at_saved_head() { ENDS_AT_SAVED_HEAD } else { NO_HEAD });
        }
        for &(Head { seq, hash }, found) in &self.given {
            match found {
                Some(found) if found == hash && seq == last => {
                    out.pass(format!("the head given is record {seq}, the last"));
                }
                Some(found) if found == hash => {
                    out.pass(format!("the head given is record {seq}; it does not cover later ones"));
                }
                Some(_) => out.fail(format!(
                    "record {seq} is not the head given: it or an earlier one was changed"
                )),
                None if seq > last => out.fail(format!(
                    "the head given is record {seq}, but the log ends at {last}: its tail is missing"
                )),
                None => out.fail(format!("the head given is record {seq}, before these files start")),
            }
        }
    }
}

/// What a replay has found.
#[derive(Default)]
struct ReplayResults {
    agreed: u64,
    agreed_retries: u64,
    skipped: BTreeMap<&'static str, u64>,
    lost: FindingList,
    differences: FindingList,
    from_other_versions: FindingList,
}

impl ReplayResults {
    fn add(&mut self, finding: Finding, LogEntry { record, location, .. }: &LogEntry) {
        let mut skip = |why| *self.skipped.entry(why).or_default() += 1;
        match finding {
            Finding::Agrees if matches!(record.event, Event::Retry(_)) => self.agreed_retries += 1,
            Finding::Agrees => self.agreed += 1,
            Finding::NoFile => skip("no file had a say"),
            Finding::Unjudged => skip("the request left before its verdict"),
            Finding::Redacted => skip("the URL is redacted"),
            Finding::Pruned => skip("the file was pruned after audit.keep"),
            Finding::Lost(file) => {
                self.lost.add(location, &format!("the store has no file {file}"));
            }
            Finding::Differs(difference) => self.differences.add(location, &difference),
            Finding::DiffersFromVersion(difference, version) => {
                let difference = format!("written by another version, {version}: {difference}");
                self.from_other_versions.add(location, &difference);
            }
        }
    }

    fn report(&self, out: &mut VerifyOutput) {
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

/// Findings of one kind.
#[derive(Default)]
struct FindingList {
    first: Vec<String>,
    count: u64,
}

impl FindingList {
    fn add(&mut self, location: &Location, finding: &str) {
        self.count += 1;
        if self.first.len() < MAX_LISTED {
            self.first.push(format!("{location}: {}", clipped(finding, 1000)));
        }
    }

    fn report(&self, print: impl FnMut(String)) {
        let more = self.count - self.first.len() as u64;
        let more = (more > 0).then(|| format!("and {} more of that kind", number(more)));
        self.first.iter().cloned().chain(more).for_each(print);
    }
}

/// The lines that the command prints.
#[derive(Default)]
struct VerifyOutput {
    text: String,
    has_failed: bool,
    /// How many records were checked, and with how many decisions a replay agreed.
    records: u64,
    replayed: u64,
}

impl VerifyOutput {
    fn pass(&mut self, finding: impl AsRef<str>) {
        self.text += &format!("ok: {}\n", printable(finding.as_ref()));
    }

    fn note(&mut self, finding: impl AsRef<str>) {
        self.text += &format!("note: {}\n", printable(finding.as_ref()));
    }

    fn fail(&mut self, finding: impl AsRef<str>) {
        self.text += &format!("FAILED: {}\n", printable(finding.as_ref()));
        self.has_failed = true;
    }
}
