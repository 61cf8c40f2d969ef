//! A forwarded request until it ends. However that happens, one `response` record is written.

use http::StatusCode;
use tokio::time::Instant;

use super::context::RequestContext;
use super::refusal::{Refusal, Refused};
use crate::audit;
use crate::config::Settings;
use crate::pacing::{Answer, Feedback, InFlight};
use crate::policy::client::Mode;
use crate::policy::media_type::MediaType;
use crate::policy::site::Treatment;
use crate::policy::usage::{self, Notice, Scan, ScanEnd, Signal, Unscanned};
use crate::text::clipped;
use crate::upstream::{ErrorKind, UpstreamError};

/// The URL that started a back-off is kept with it, and cut to so many characters.
const MAX_CAUSE_URL: usize = 2048;

pub struct Exchange {
    pub(super) context: Box<RequestContext>,
    /// The attempt that counts towards its host's `concurrency`, until its response ends.
    pub(super) in_flight: Option<InFlight>,
    pub(super) status: Option<StatusCode>,
    pub(super) content_type: Option<MediaType>,
    pub(super) signals: Vec<Signal>,
    pub(super) notices: Vec<Notice>,
    pub(super) unscanned: Option<Unscanned>,
    pub(super) sniffed: bool,
    pub(super) scanning_off: bool,
    /// Bytes read for a scan, which the site has sent even if the client never gets them.
    pub(super) held: u64,
    /// One of the signals reserves a purpose of the client's.
    pub(super) reserved: bool,
    /// The response has a challenge header.
    pub(super) challenge: bool,
    started: Instant,
    bytes: u64,
    end: End,
}

enum End {
    /// Still under way. If it is dropped now, the client or the gate has closed the connection.
    Open,
    Complete,
    Withheld,
    /// The page was streaming when its reservation was found.
    CutAtReservation,
    SiteFailed(UpstreamError),
    Failed(String),
}

impl Exchange {
    pub(super) fn new(context: Box<RequestContext>, in_flight: InFlight) -> Self {
        Self {
            context,
            in_flight: Some(in_flight),
            status: None,
            content_type: None,
            signals: Vec::new(),
            notices: Vec::new(),
            unscanned: None,
            sniffed: false,
            scanning_off: false,
            held: 0,
            reserved: false,
            challenge: false,
            started: Instant::now(),
            bytes: 0,
            end: End::Open,
        }
    }

    /// The settings under which the request was allowed.
    pub fn settings(&self) -> &Settings {
        &self.context.config().settings
    }

    /// Counts bytes on their way to the client.
    pub fn count(&mut self, bytes: u64) {
        self.bytes += bytes;
    }

    /// The response has ended normally, and no longer counts towards `concurrency`.
    pub fn complete(&mut self) {
        self.end = End::Complete;
        if let Some(in_flight) = self.in_flight.take() {
            in_flight.end(self.bytes);
        }
    }

    /// Tells the pacer how an attempt has ended.
    pub(super) async fn give_feedback(&mut self, feedback: Feedback, is_refusal: bool) {
        let Some(in_flight) = &self.in_flight else { return };
        let (target, has_upload) = (&self.context.request.target, self.context.has_upload);
        let secrets = &self.context.config().settings.audit.redact_query;
        let url = || clipped(&audit::redact(target, secrets).0, MAX_CAUSE_URL).into_owned();
        in_flight.on_answer(Answer { feedback, is_refusal, has_upload, url }).await;
    }

    /// The response may stay open for long, so it stops counting towards `concurrency`.
    pub(super) fn on_stream(&mut self) {
        if let Some(in_flight) = &mut self.in_flight {
            in_flight.on_stream();
        }
    }

    pub fn fail(&mut self, why: impl Into<String>) {
        self.end = End::Failed(why.into());
    }

    pub(super) fn site_failed(&mut self, error: UpstreamError) {
        self.end = End::SiteFailed(error);
    }

    /// Takes what a scan has found, and fails if the page must not pass.
    pub(super) fn add_scan(&mut self, scan: Scan, is_cut_short: bool) -> Result<(), Refusal> {
        // The scan of a stream begins again at the top of the page.
        let signals =
            Vec::from_iter(scan.signals.into_iter().filter(|it| !self.signals.contains(it)));
        let notices =
            Vec::from_iter(scan.notices.into_iter().filter(|it| !self.notices.contains(it)));
        self.signals.extend(signals);
        self.notices.extend(notices);
        self.refuse_if_reserved()?;
        // An error page is no content to protect, and the middle of a compressed one is unreadable to
        // its client too.
        let must_be_read = self.context.client()?.mode == Mode::Enforce
            && self.status.is_some_and(|status| status.is_success())
            && self.unscanned != Some(Unscanned::Range);
        self.unscanned = match scan.end {
            _ if self.reserved => None,
            ScanEnd::NotHtml | ScanEnd::Undecided => None,
            ScanEnd::Unreadable if must_be_read => {
                let cause =
                    "the page is in a coding that the gate cannot read to look for opt-outs";
                let kind = if is_cut_short { ErrorKind::Protocol } else { ErrorKind::Malformed };
                return Err(Refusal::UpstreamFailed(UpstreamError::new(kind, cause)));
            }
            ScanEnd::SizeLimit => Some(Unscanned::TooLong),
            _ if is_cut_short => Some(Unscanned::CutShort),
            ScanEnd::Damage | ScanEnd::Unreadable => {
                self.unscanned.or(Some(Unscanned::Undecodable))
            }
            ScanEnd::Input | ScanEnd::Reservation => self.unscanned,
        };
        Ok(())
    }

    pub(super) fn refuse_if_reserved(&mut self) -> Result<(), Refusal> {
        let client = self.context.client()?;
        let reserving = usage::reserving(&self.signals, client.intent())
            .filter(|_| !matches!(self.context.treatment(), Treatment::Exempt(_)));
        self.reserved = reserving.is_some();
        match (reserving, client.mode) {
            (Some(signal), Mode::Enforce) => Err(Refusal::UsageReserved(signal.clone())),
            _ => Ok(()),
        }
    }

    /// Ends an exchange whose head the client has, so that it is too late for `refusal`.
    pub(super) fn cut(&mut self, refusal: Refusal) {
        self.refuse(refusal);
        if matches!(self.end, End::Withheld) {
            self.end = End::CutAtReservation;
        }
    }

    /// Ends the exchange with a response of the gate's own in place of the site's.
    pub(super) fn refuse(&mut self, refusal: Refusal) -> Box<Refused> {
        self.unscanned = None;
        self.end = match &refusal {
            Refusal::UsageReserved(_) if self.reserved => End::Withheld,
            Refusal::UpstreamFailed(error) => End::SiteFailed(error.clone()),
            other => End::Failed(other.describe().why.into_owned()),
        };
        self.context.for_client(refusal)
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        if let Some(in_flight) = self.in_flight.take() {
            if matches!(self.end, End::Open) && self.status.is_none() && !self.context.has_upload {
                in_flight.on_abandoned();
            }
            in_flight.end(self.bytes.max(self.held));
        }
        let (error, kind) = match &self.end {
            End::Open => (Some("the client's connection ended first"), None),
            End::Complete | End::Withheld => (None, None),
            End::CutAtReservation => (Some("cut off: the page reserves this use"), None),
            End::SiteFailed(error) => (Some(error.cause.as_str()), Some(error.kind.as_str())),
            End::Failed(why) => (Some(why.as_str()), None),
        };
        self.context.gate.audit.response(&audit::Response {
            id: self.context.arrival.id,
            status: self.status.map(|status| status.as_u16()),
            bytes: self.bytes,
            content_type: self.content_type.as_ref().map(|it| it.as_str().into()),
            duration: self.started.elapsed(),
            error: error.map(Into::into),
            fault: kind.map(Into::into),
            signals: self.signals.as_slice().into(),
            notices: self.notices.as_slice().into(),
            unscanned: self.unscanned,
            sniffed: self.sniffed,
            scanning_off: self.scanning_off,
            challenge: self.challenge,
            reserved: self.reserved,
            withheld: matches!(self.end, End::Withheld | End::CutAtReservation),
            target: Some((&self.context.request.target, &self.settings().audit.redact_query)),
        });
    }
}
