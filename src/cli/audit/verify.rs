//! `crawlgate audit verify`.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::process::ExitCode;

use jiff::Timestamp;

use super::{Files, Input, Source, TORN, counted, number};
use crate::audit::Head;
use crate::audit::chain::Chain;
use crate::audit::read::{Entry, Item, Place};
use crate::audit::replay::{Finding, Replay};
use crate::cli::args::GlobalArgs;
use crate::cli::output::NEGATIVE;
use crate::digest::Sha256;
use crate::text::{clipped, printable};

/// How many lines of one kind are named. The rest are counted.
const NAMED: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    files: Files,
    /// Also derive each verdict again from the stored robots.txt and the logged agents
    #[arg(long)]
    replay: bool,
    /// A head that the gate wrote to its service log, which the chain must pass through
    #[arg(long, value_name = "SEQ:HASH")]
    head: Vec<Head>,
    /// Accept a log that begins anywhere, such as the kept part of a gate's stdout
    #[arg(long)]
    excerpt: bool,
}

pub fn run(args: Args, global: &GlobalArgs) -> anyhow::Result<ExitCode> {
    let mut input = Input::open(args.files, false, global)?;
    let mut replay = args.replay.then(|| Replayed::new(global, input.source)).transpose()?;
    let mut chain = Chain::default();
    let mut heads = Heads::new(args.head);
    let mut torn = Mentions::default();
    let mut broken = None;
    while let Some(item) = input.reader.next()? {
        if let Err(fault) = chain.check(&item) {
            broken = Some(fault);
            break;
        }
        match (&item, &mut replay) {
            (Item::Entry(entry), Some(replay)) => replay.add(entry)?,
            (Item::Torn(place), _) => torn.add(place, &format!("{TORN}; it is not a record")),
            _ => {}
        }
        heads.see(&chain);
    }
    input.progress.finish_and_clear();

    let mut out = Outcome::default();
    torn.tell(|line| out.note(line));
    match broken {
        Some(fault) => out.fail(fault),
        None => {
            tell_chain(&chain, args.excerpt, &mut out);
            heads.tell(&chain, &mut out);
        }
    }
    if let Some(replay) = replay {
        replay.tell(&mut out);
    }
    // A reader that has gone must not turn a failure into success.
    match io::stdout().write_all(out.text.as_bytes()) {
        _ if out.has_failed => Ok(ExitCode::from(NEGATIVE)),
        written => Ok(written.map(|()| ExitCode::SUCCESS)?),
    }
}

fn tell_chain(chain: &Chain, is_excerpt: bool, out: &mut Outcome) {
    let Some((place, before)) = &chain.start else { return out.fail("the log has no records") };
    if let (Err(fault), false) = (chain.check_start(), is_excerpt) {
        return out.fail(format!("{fault} (--excerpt accepts a log that was cut on purpose)"));
    }
    if before.seq > 0 {
        out.note(format!(
            "the chain starts at record {} ({place}); earlier files were pruned or not given",
            before.seq + 1
        ));
    }
    if chain.restarts > 0 {
        let times = counted(chain.restarts, "time");
        out.note(format!("a gate that wrote to a stream began a new chain {times}"));
    }
    let records = counted(chain.records, "record");
    out.pass(format!("the chain of {records} is unbroken; its head is {}", chain.head()));
}

/// The heads that the operator gave, each with the hash that the log has for that record.
struct Heads(Vec<(Head, Option<Sha256>)>);

impl Heads {
    fn new(heads: Vec<Head>) -> Self {
        Self(heads.into_iter().map(|head| (head, None)).collect())
    }

    fn see(&mut self, chain: &Chain) {
        let seen = chain.head();
        for (head, found) in &mut self.0 {
            // A stream's chain may begin anew, and pass the same number again.
            if head.seq == seen.seq && chain.records > 0 && *found != Some(head.hash) {
                *found = Some(seen.hash);
            }
        }
    }

    fn tell(&self, chain: &Chain, out: &mut Outcome) {
        let last = chain.head().seq;
        if self.0.is_empty() {
            out.note("without --head, a cut tail or a rewritten chain cannot be ruled out");
        }
        for &(Head { seq, hash }, found) in &self.0 {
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

/// A replay and its findings.
struct Replayed {
    replay: Replay,
    agreed: u64,
    skipped: BTreeMap<&'static str, u64>,
    lost: Mentions,
    differences: Mentions,
    from_other_versions: Mentions,
}

impl Replayed {
    fn new(global: &GlobalArgs, source: Source) -> anyhow::Result<Self> {
        let settings = match source {
            Source::NewestRun => global.private_settings()?,
            Source::Gate | Source::Named => global.settings()?,
        };
        let kept_since =
            settings.audit.keep.and_then(|keep| Timestamp::now().checked_sub(keep).ok());
        Ok(Self {
            replay: Replay::new(settings.state_dir, kept_since),
            agreed: 0,
            skipped: BTreeMap::new(),
            lost: Mentions::default(),
            differences: Mentions::default(),
            from_other_versions: Mentions::default(),
        })
    }

    fn add(&mut self, Entry { record, place, .. }: &Entry) -> anyhow::Result<()> {
        let mut skip = |why| *self.skipped.entry(why).or_default() += 1;
        match self.replay.check(record)? {
            None => {}
            Some(Finding::Agrees) => self.agreed += 1,
            Some(Finding::NoFile) => skip("no file had a say"),
            Some(Finding::Redacted) => skip("the URL is redacted"),
            Some(Finding::Pruned) => skip("the file was pruned after audit.keep"),
            Some(Finding::Lost(file)) => {
                self.lost.add(place, &format!("the store has no file {file}"));
            }
            Some(Finding::Differs(difference)) => self.differences.add(place, &difference),
            Some(Finding::DiffersFromVersion(difference, version)) => {
                let difference = format!("written by another version, {version}: {difference}");
                self.from_other_versions.add(place, &difference);
            }
        }
        Ok(())
    }

    fn tell(&self, out: &mut Outcome) {
        for (why, &count) in &self.skipped {
            out.note(format!("replay skipped {}: {why}", counted(count, "decision")));
        }
        self.from_other_versions.tell(|line| out.note(line));
        self.differences.tell(|line| out.fail(line));
        self.lost.tell(|line| out.fail(line));
        if self.lost.count > 0 {
            out.fail(format!(
                "replay could not check {} for lack of the files cited; check that --state-dir is \
                 that of the gate that wrote the log",
                counted(self.lost.count, "decision")
            ));
        }
        let agreed = format!("replay agrees with {}", counted(self.agreed, "decision"));
        match self.differences.count {
            0 if self.lost.count > 0 => out.note(agreed),
            0 => out.pass(agreed),
            count => out.fail(format!("{agreed} and differs from {}", number(count))),
        }
    }
}

/// Findings of one kind.
#[derive(Default)]
struct Mentions {
    first: Vec<String>,
    count: u64,
}

impl Mentions {
    fn add(&mut self, place: &Place, finding: &str) {
        self.count += 1;
        if self.first.len() < NAMED {
            self.first.push(format!("{place}: {}", clipped(finding, 1000)));
        }
    }

    fn tell(&self, say: impl FnMut(String)) {
        let rest = self.count - self.first.len() as u64;
        let rest = (rest > 0).then(|| format!("and {} more of that kind", number(rest)));
        self.first.iter().cloned().chain(rest).for_each(say);
    }
}

#[derive(Default)]
struct Outcome {
    text: String,
    has_failed: bool,
}

impl Outcome {
    fn pass(&mut self, finding: impl AsRef<str>) {
        self.add("ok", finding.as_ref());
    }

    fn note(&mut self, finding: impl AsRef<str>) {
        self.add("note", finding.as_ref());
    }

    fn fail(&mut self, finding: impl AsRef<str>) {
        self.has_failed = true;
        self.add("FAILED", finding.as_ref());
    }

    fn add(&mut self, label: &str, finding: &str) {
        self.text += &format!("{label}: {}\n", printable(finding));
    }
}
