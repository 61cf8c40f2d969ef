//! `crawlgate audit verify`.

use std::io::{self, Write};
use std::process::ExitCode;

use super::findings::{FindingList, VerifyOutput};
use super::format::counted;
use super::input::{FileArgs, Input, InputLog, LogKind, TORN};
use super::replay::ReplayResults;
use crate::audit::Head;
use crate::audit::chain::Chain;
use crate::audit::read::{LogItem, LogReader};
use crate::cli::args::GlobalArgs;
use crate::cli::output::NEGATIVE;
use crate::config::Settings;
use crate::digest::Sha256;
use crate::text::printable;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    files: FileArgs,
    /// Also derive each verdict again from the stored robots.txt and the logged agents
    #[arg(long)]
    replay: bool,
    /// A head that the gate wrote to its service log, which the chain must pass through
    #[arg(long, value_name = "SEQ:HASH")]
    head: Vec<Head>,
    /// Accept a log that begins or ends anywhere, such as the kept part of a gate's stdout
    #[arg(long)]
    excerpt: bool,
}

/// What holds for every log that is checked.
struct Verifier {
    input: Input,
    /// None without `--replay`.
    replay_with: Option<Settings>,
    /// A folder's own store is used, unless `--state-dir` names another for the only log.
    uses_own_stores: bool,
    is_excerpt: bool,
}

pub fn run(args: Args, global: &GlobalArgs) -> anyhow::Result<ExitCode> {
    let input = Input::find(args.files, global)?;
    let replay_with = args.replay.then(|| match input.kind {
        LogKind::NewestRun => global.private_settings(),
        LogKind::Gate | LogKind::Named => global.settings(),
    });
    let uses_own_stores = input.logs.len() > 1 || global.state_dir.is_none();
    let verifier = Verifier {
        input,
        replay_with: replay_with.transpose()?,
        uses_own_stores,
        is_excerpt: args.excerpt,
    };
    let out = match &verifier.input.logs[..] {
        [log] => verifier.verify(log, &mut Heads::new(&args.head))?,
        _ => verifier.verify_each(&args.head)?,
    };
    verifier.input.progress.finish_and_clear();
    // A reader that has gone must not turn a failure into success.
    match io::stdout().write_all(out.text.as_bytes()) {
        _ if out.has_failed => Ok(ExitCode::from(NEGATIVE)),
        written => Ok(written.map(|()| ExitCode::SUCCESS)?),
    }
}

impl Verifier {
    /// Each of `heads` must be in one of the logs.
    fn verify_each(&self, heads: &[Head]) -> anyhow::Result<VerifyOutput> {
        let (mut all, mut missing, mut failed) = (VerifyOutput::default(), heads.to_vec(), 0);
        for log in &self.input.logs {
            let mut heads = Heads { may_be_elsewhere: true, ..Heads::new(heads) };
            let out = self.verify(log, &mut heads)?;
            missing.retain(|head| !heads.given.contains(&(*head, Some(head.hash))));
            failed += u64::from(out.has_failed);
            let folder = log.folder.as_deref().unwrap_or("-".as_ref()).to_string_lossy();
            all.text += &format!("{}:\n{}\n", printable(&folder), out.text);
        }
        for head in missing {
            all.fail(format!(
                "no log passes through the head {head}: one was changed, cut or left out"
            ));
        }
        let logs = self.input.logs.len();
        match failed {
            0 => all.pass(format!("each of the {logs} logs verifies by itself")),
            _ => all.fail(format!("{failed} of the {logs} logs did not verify")),
        }
        Ok(all)
    }

    fn verify(&self, log: &InputLog, heads: &mut Heads) -> anyhow::Result<VerifyOutput> {
        let mut reader = LogReader::open(log.log.clone(), false, self.input.progress.clone())?;
        let folder = log.folder.as_deref().filter(|_| self.uses_own_stores);
        let mut replay = self.replay_with.as_ref().map(|it| ReplayResults::new(it, folder));
        let (mut chain, mut torn, mut broken) = (Chain::default(), FindingList::default(), None);
        while let Some(item) = reader.next()? {
            if let Err(error) = chain.check(&item) {
                broken = Some(error);
                break;
            }
            match (&item, &mut replay) {
                (LogItem::LogEntry(entry), Some(replay)) => replay.add(entry)?,
                (LogItem::Torn(location), _) => {
                    torn.add(location, &format!("{TORN}; it is not a record"));
                }
                _ => {}
            }
            heads.observe(&chain);
        }

        let mut out = VerifyOutput::default();
        torn.report(|line| out.note(line));
        match broken {
            Some(error) => out.fail(error),
            None => {
                report_chain(&chain, log, self.is_excerpt, &mut out);
                heads.report(&chain, &mut out);
            }
        }
        if let Some(replay) = replay {
            replay.report(&mut out);
        }
        Ok(out)
    }
}

fn report_chain(chain: &Chain, log: &InputLog, is_excerpt: bool, out: &mut VerifyOutput) {
    let Some((location, before)) = &chain.start else { return out.fail("the log has no records") };
    if let (Err(error), false) = (log.check_complete(chain), is_excerpt) {
        return out.fail(format!("{error} (--excerpt accepts a log that was cut on purpose)"));
    }
    if before.seq > 0 {
        out.note(format!(
            "the chain starts at record {} ({location}); earlier files were pruned or not given",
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

/// The heads that the operator gave.
struct Heads {
    /// Each with the hash that the log has for that record.
    given: Vec<(Head, Option<Sha256>)>,
    /// One that this log lacks may be another's.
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
            if head.seq == seen.seq && chain.records > 0 && *found != Some(head.hash) {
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
            out.note("without --head, a cut tail or a rewritten chain cannot be ruled out");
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
