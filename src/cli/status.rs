//! `crawlgate status`.

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use bytesize::ByteSize;

use super::args::GlobalArgs;
use super::control::running_gate;
use super::output::{NEGATIVE, write_json_line};
use super::table::{rounded, write_overrides, write_table};
use crate::admin::{GateStatus, PageCacheStatus, QuotaLeft, QuotaUnit};
use crate::gate::{DomainStatus, HostStatus};
use crate::pacing::BudgetUse;
use crate::policy::domain;
use crate::target::Host;
use crate::text::printable;

#[derive(clap::Args)]
pub struct Args {
    /// Show only this host, whether or not it is held back
    #[arg(value_parser = domain::host_of)]
    host: Option<Host>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args, global: &GlobalArgs) -> anyhow::Result<ExitCode> {
    let status = running_gate(global)?.status(args.host.clone())?;
    let mut out = BufWriter::new(io::stdout().lock());
    match args.json {
        true => write_json_line(&mut out, &status)?,
        false => describe(&mut out, &status, args.host.as_ref())?,
    }
    out.flush()?;
    Ok(if status.health.is_ready() { ExitCode::SUCCESS } else { NEGATIVE.into() })
}

fn describe(out: &mut impl Write, status: &GateStatus, only: Option<&Host>) -> io::Result<()> {
    let GateStatus { version, health, connections, waiting, busy_hosts, hosts, .. } = status;
    for line in health.to_string().lines() {
        writeln!(out, "{}", printable(line))?;
    }
    let uptime = rounded(status.uptime_s.saturating_mul(1000));
    writeln!(
        out,
        "version {version}, up {uptime}; connections: {connections}, requests waiting: {waiting}"
    )?;
    if let Some(PageCacheStatus { mode, pages, bytes, max_bytes }) = status.page_cache {
        let mode = mode.as_str();
        let used = ByteSize(bytes);
        let room = ByteSize(max_bytes);
        writeln!(out, "page cache {mode}; pages: {pages}, in {used} of {room}")?;
    }
    for (client, requests) in &status.waiting_for_rate {
        writeln!(out, "requests waiting for the rate of the client {client}: {requests}")?;
    }
    if status.observes {
        writeln!(out, "observe mode is in use; observed requests are never held back")?;
    }
    if let Some(expires) = status.certificate_expires {
        writeln!(out, "listen_tls has a certificate that expires at {expires}")?;
    }
    writeln!(out)?;
    if hosts.is_empty() {
        writeln!(out, "No host has requests waiting, or is in a back-off or a pause.")?;
    } else {
        let heading = ["HOST", "CAUSE", "LEFT", "QUEUE", "IN FLIGHT", "GAP", "LATENCY", "BUDGET"];
        let (stopped, queued): (Vec<_>, Vec<_>) = hosts.iter().partition(|it| it.left_ms.is_some());
        write_table(out, heading, stopped.into_iter().chain(queued).map(row))?;
    }
    if only.is_none() && *busy_hosts > hosts.len() {
        writeln!(
            out,
            "and {} more; `crawlgate status HOST` shows any of them",
            busy_hosts - hosts.len()
        )?;
    }
    let explained =
        hosts.iter().filter(|it| only.is_some() || it.left_ms.is_some() || it.slowed_by.is_some());
    for (index, HostStatus { host, detail, .. }) in explained.enumerate() {
        let detail =
            detail.as_deref().unwrap_or("no request is waiting, and it is in no back-off or pause");
        writeln!(out, "{}{host}: {}", if index == 0 { "\n" } else { "" }, printable(detail))?;
    }
    for DomainStatus { domain, detail, .. } in &status.domains {
        writeln!(out, "all of {domain}: {}", printable(detail))?;
    }
    if !status.quotas.is_empty() {
        writeln!(out)?;
        write_table(out, ["CLIENT", "QUOTA LEFT", "UNTIL"], status.quotas.iter().map(quota_row))?;
    }
    if !status.overrides.is_empty() {
        writeln!(out)?;
        write_overrides(out, &status.overrides)?;
    }
    Ok(())
}

fn row(it: &HostStatus) -> [String; 8] {
    [
        Some(it.host.clone()),
        it.cause.clone(),
        it.left_ms.map(rounded),
        Some(it.waiting.to_string()),
        Some(it.in_flight.to_string()),
        it.gap_ms
            .map(|gap| rounded(gap) + if it.learned_ms == Some(gap) { " (learned)" } else { "" }),
        it.latency_ms.map(rounded),
        it.budget.map(budget),
    ]
    .map(|cell| cell.unwrap_or("-".into()))
}

fn quota_row(QuotaLeft { client, unit, left, limit, until }: &QuotaLeft) -> [String; 3] {
    let amounts = match unit {
        QuotaUnit::Requests => format!("{left} of {limit} requests"),
        QuotaUnit::Bytes => format!("{} of {}", ByteSize(*left), ByteSize(*limit)),
    };
    [client.to_string(), amounts, format!("{until:.0}")]
}

fn budget(BudgetUse { requests, max_requests, bytes, max_bytes, .. }: BudgetUse) -> String {
    let requests = max_requests.map(|max| format!("{requests} of {max}"));
    let bytes = max_bytes.map(|max| format!("{} of {}", ByteSize(bytes), ByteSize(max.get())));
    Vec::from_iter(requests.into_iter().chain(bytes)).join(", ")
}
