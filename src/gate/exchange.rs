//! A forwarded request until it ends. However that happens, one response goes on record.

use http::StatusCode;
use tokio::time::Instant;

use super::{Case, ConfigSnapshot, Refusal, Refused};
use crate::audit;
use crate::policy::usage::Signal;
use crate::upstream::{Link, UpstreamError};

pub struct Exchange {
    pub(super) case: Box<Case>,
    pub(super) signals: Vec<Signal>,
    pub(super) reserved: bool,
    link: Option<Link>,
    started: Instant,
    status: Option<StatusCode>,
    bytes: u64,
    end: End,
}

enum End {
    /// Still under way; dropped like this, it was the client or the gate that left.
    Open,
    Complete,
    Withheld,
    SiteFailed(UpstreamError),
    Failed(String),
}

impl Exchange {
    pub(super) fn new(case: Box<Case>) -> Self {
        Self {
            case,
            signals: Vec::new(),
            reserved: false,
            link: None,
            started: Instant::now(),
            status: None,
            bytes: 0,
            end: End::Open,
        }
    }

    pub fn config(&self) -> &ConfigSnapshot {
        &self.case.config
    }

    /// Counts body bytes on their way to the client.
    pub fn count(&mut self, bytes: u64) {
        self.bytes += bytes;
    }

    /// The response has ended as it should; its connection and its place are free for others.
    pub fn complete(&mut self) {
        self.end = End::Complete;
        if let Some(link) = self.link.take() {
            link.finish();
        }
        self.case.place.release();
    }

    pub fn site_failed(&mut self, fault: UpstreamError) {
        self.end = End::SiteFailed(fault);
    }

    pub fn failed(&mut self, why: impl Into<String>) {
        self.end = End::Failed(why.into());
    }

    /// Ends the exchange with an answer of the gate's own in place of the site's.
    pub fn refuse(&mut self, refusal: Refusal) -> Box<Refused> {
        self.end = match &refusal {
            Refusal::UsageReserved(_) if self.reserved => End::Withheld,
            Refusal::UpstreamFailed(fault) => End::SiteFailed(fault.clone()),
            other => End::Failed(other.describe().why.into_owned()),
        };
        self.case.refused(refusal)
    }

    pub(super) fn answered(&mut self, status: StatusCode, link: Link) {
        self.status = Some(status);
        self.link = Some(link);
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let (error, fault) = match &self.end {
            End::Open => (Some("the client's connection ended first"), None),
            End::Complete | End::Withheld => (None, None),
            End::SiteFailed(fault) => (Some(fault.cause.as_str()), Some(fault.kind.as_str())),
            End::Failed(why) => (Some(why.as_str()), None),
        };
        self.case.gate.audit.response(&audit::Response {
            id: self.case.id,
            status: self.status.map(|status| status.as_u16()),
            bytes: self.bytes,
            duration: self.started.elapsed(),
            error: error.map(Into::into),
            fault: fault.map(Into::into),
            signals: self.signals.as_slice().into(),
            reserved: self.reserved,
            withheld: matches!(self.end, End::Withheld),
        });
    }
}
