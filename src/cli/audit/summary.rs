//! One pass over a log, from which every form of the report is made.

use std::iter;

use super::format::number;
use super::highlights::{self, Highlight};
use super::input::{Input, InputLog};
use super::listing::RequestListing;
use super::select;
use crate::audit::Head;
use crate::audit::chain::Chain;
use crate::audit::read::{Disposition, Filter, Join};
use crate::audit::report::Report;

/// The figures of a log, and whether its chain verifies.
pub struct LogSummary {
    pub report: Report,
    pub listing: RequestListing,
    pub operator: Operator,
    /// The filter, in words.
    pub scope: String,
    /// The head of each whole log, or what is wrong with the first chain that does not verify.
    pub heads: Result<Vec<Head>, String>,
    /// The check failed because the named files hold more than one chain.
    pub has_several_chains: bool,
    /// What limits the figures, a sentence each.
    pub caveats: Vec<String>,
}

/// Who ran the crawl, from `[identity]`.
#[derive(Default, serde::Serialize)]
pub struct Operator {
    pub name: Option<String>,
    pub contact: Option<String>,
}

impl LogSummary {
    pub fn read(input: &mut Input, filter: &Filter, operator: Operator) -> anyhow::Result<Self> {
        let mut report = Report::new(filter.clone());
        let mut listing = RequestListing::new(filter.names_hosts());
        let mut drain = |report: &mut Report, join: &mut Join| {
            iter::from_fn(|| report.take_next(join)).try_for_each(|request| listing.add(&request))
        };
        let hosts = filter.hosts_only();
        let (mut logs, mut join) = (input.merged(false)?, Join::new(&hosts));
        let mut chains: Vec<_> = input.logs.iter().map(|_| Chain::default()).collect();
        let mut linked = Ok(());
        while let Some((log, item)) = logs.next()? {
            linked = linked.and_then(|()| chains[log].check(&item));
            let Some(entry) = input.entry_of(item) else { continue };
            report.observe(&entry.record);
            join.add(log, entry);
            drain(&mut report, &mut join)?;
        }
        join.finish();
        drain(&mut report, &mut join)?;
        report.finish();
        input.progress.finish_and_clear();
        input.warn_of_no_match(filter, report.totals.requests);
        let checked = || iter::zip(&input.logs, &chains);
        let head = |(log, chain)| head_of(log, chain, chains.len() > 1);
        Ok(Self {
            caveats: caveats(&report, &chains, join.abandoned),
            report,
            listing,
            operator,
            scope: select::describe(filter),
            has_several_chains: checked()
                .any(|(log, chain)| chain.found_another_chain && !log.is_whole()),
            heads: linked.and_then(|()| checked().map(head).collect()),
        })
    }

    pub fn highlights(&self) -> Vec<Highlight> {
        let about_log = match &self.heads {
            _ if self.report.totals.requests == 0 => Some(select::no_match(&self.report.filter)),
            Ok(_) => None,
            Err(_) if self.has_several_chains => {
                Some("These figures come from several logs, which were not verified.".into())
            }
            Err(_) => Some("The log does not verify, so these figures may be wrong.".into()),
        };
        about_log.map(Highlight::warning).into_iter().chain(highlights::of(&self.report)).collect()
    }
}

impl Operator {
    /// Nothing if the settings name nobody.
    pub fn in_words(&self) -> Option<String> {
        let parts = [("Operator", &self.name), ("Contact", &self.contact)];
        let parts =
            parts.iter().filter_map(|(title, it)| Some(format!("{title}: {}", it.as_ref()?)));
        parts.reduce(|name, contact| format!("{name}. {contact}"))
    }
}

fn head_of(log: &InputLog, chain: &Chain, is_one_of_several: bool) -> Result<Head, String> {
    match (log.check_complete(chain), log.folder.as_ref().filter(|_| is_one_of_several)) {
        (Ok(()), _) => Ok(chain.head()),
        (Err(error), Some(folder)) => Err(format!("in {}, {error}", folder.display())),
        (Err(error), None) => Err(error),
    }
}

fn caveats(report: &Report, chains: &[Chain], abandoned: u64) -> Vec<String> {
    let starts = chains.iter().filter_map(|chain| chain.start.as_ref());
    let earlier = starts.fold(0, |sum: u64, (_, before)| sum.saturating_add(before.seq));
    let caveats = [
        (earlier, "Records from before these files, pruned or not read"),
        (report.unrecorded, "Records lost while the log could not be written and the gate refused"),
        (
            report.dispositions.get(Disposition::Unsent),
            "Requests that were let through but never left, and count as neither sent nor refused",
        ),
        (
            report.unanswered,
            "Requests sent with no answer on record, which the site's log may lack",
        ),
        (
            report.totals.retries,
            "Retries, which were sent on top of these requests and count in the gaps",
        ),
        (report.unpaced, "Subresources sent without a pause, which count in the gaps"),
        (
            report.without_ai_purpose,
            "Requests sent for a crawler that declares neither ai-train nor ai-input, whose pages \
             are not scanned for meta tags",
        ),
        (report.fleet_outage, "Requests judged while the gate was cut off from its fleet"),
        (abandoned, "Responses not looked for, because too many requests were open at once"),
    ];
    let present = caveats.into_iter().filter(|&(count, _)| count > 0);
    let gaps = (report.filter.is_narrower_than_hosts() && report.gaps.hosts.len() > 0).then(|| {
        "Gaps are judged on all of a host's requests in the log, whatever the filter.".into()
    });
    let metadata = (report.totals.sent > 0)
        .then(|| "Opt-outs in the metadata inside images and documents are not looked at.".into());
    let counted = present.map(|(count, what)| format!("{what}: {}.", number(count)));
    counted.chain(gaps).chain(metadata).collect()
}
