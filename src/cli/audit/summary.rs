//! One pass over a log, from which every form of the report is made.

use super::format::number;
use super::input::{Input, LogKind};
use super::select;
use crate::audit::Head;
use crate::audit::chain::Chain;
use crate::audit::read::{Event, Filter, Join, LogRecord};
use crate::audit::report::Report;

/// The figures of a log, and whether its chain verifies.
pub struct LogSummary {
    pub report: Report,
    /// The filter, in words.
    pub scope: String,
    /// The head of the whole log, or what is wrong with its chain.
    pub chain: Result<Head, String>,
    /// The check failed because the named files hold more than one chain.
    pub has_several_chains: bool,
    /// What limits the figures, a sentence each.
    pub caveats: Vec<String>,
}

impl LogSummary {
    pub fn read(input: &mut Input, filter: &Filter) -> anyhow::Result<Self> {
        let (mut report, mut join, mut chain) =
            (Report::default(), Join::new(filter), Chain::default());
        let mut linked = Ok(());
        while let Some(item) = input.reader.next()? {
            linked = linked.and_then(|()| chain.check(&item));
            let Some(entry) = input.entry_of(item) else { continue };
            let LogRecord { time, event, .. } = &entry.record;
            if let Event::Resume(resume) = event
                && filter.covers(*time)
            {
                report.unrecorded = report.unrecorded.saturating_add(resume.unrecorded);
            }
            join.add(entry);
            report.take_from(&mut join);
        }
        join.finish();
        report.take_from(&mut join);
        input.progress.finish_and_clear();
        Ok(Self {
            caveats: caveats(&report, &chain, join.abandoned),
            report,
            scope: select::describe(filter),
            has_several_chains: chain.found_another_chain && input.kind == LogKind::Named,
            chain: linked.and_then(|()| chain.check_start()).map(|()| chain.head()),
        })
    }
}

fn caveats(report: &Report, chain: &Chain, abandoned: u64) -> Vec<String> {
    let earlier = chain.start.as_ref().map_or(0, |(_, before)| before.seq);
    let caveats = [
        (earlier, "Records from before these files, pruned or not read"),
        (report.unrecorded, "Records lost while the log could not be written and the gate refused"),
        (
            report.unsent,
            "Requests that were let through but never left, and count as neither sent nor refused",
        ),
        (report.retries, "Retries, which were sent on top of these requests and count in the gaps"),
        (report.unpaced, "Subresources sent without a pause, and left out of the gaps"),
        (report.fleet_outage, "Requests judged while the gate was cut off from its fleet"),
        (abandoned, "Responses not looked for, because too many requests were open at once"),
    ];
    let present = caveats.into_iter().filter(|&(count, _)| count > 0);
    present.map(|(count, what)| format!("{what}: {}.", number(count))).collect()
}
