//! A forwarded request until it ends, and the stages that its response passes.
//!
//! A stage can read or edit the head, hold it back while it looks at the start of the body, or end
//! the response with a [`Refusal`]. Stages take any [`PeekBody`], so a stored page passes the same
//! ones. [`CountedBody`](super::CountedBody) then counts the bytes. However the exchange ends,
//! dropping it writes one `response` record.

use std::borrow::Cow;
use std::future::poll_fn;
use std::mem;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::{Method, Response, StatusCode};
use hyper::body::Body as _;
use jiff::Timestamp;
use tokio::time::{Instant, Sleep, sleep};
use tracing::debug;

use super::arrival::Caller;
use super::body::{PeekBody, PeekEnd};
use super::context::RequestContext;
use super::heartbeat;
use super::page_scan::HeldPage;
use super::refusal::Refused;
use super::response_headers::rewrite_headers;
use super::scan_room::Owner;
use super::stream_scan::StreamScan;
use crate::audit;
use crate::config::Settings;
use crate::pacing::{Answer, Attempt, BackoffCause, Feedback, InFlight};
use crate::page_cache::Fill;
use crate::policy::challenge::Challenge;
use crate::policy::client::Mode;
use crate::policy::loopback;
use crate::policy::media_type::MediaType;
use crate::policy::secrets::SecretNames;
use crate::policy::site::{Block, Treatment};
use crate::policy::usage::{self, Page, Scan, ScanEnd, Unscanned};
use crate::policy::verdict::Refusal;
use crate::target::{Host, Target};
use crate::text::clipped;
use crate::upstream::{
    self, ErrorKind, PooledConnection, ResponseBody, SendError, UpstreamError, hop_by_hop,
};

/// The URL that started a back-off is kept with it, and cut to this many characters.
const MAX_CAUSE_URL: usize = 2048;
/// A request by a page's script that takes this long counts as a long poll.
const LONG_POLL_AFTER: Duration = Duration::from_secs(1);

pub struct Exchange {
    context: Box<RequestContext>,
    /// The attempt that counts towards its host's `concurrency`. Without one, the pacer is told
    /// nothing.
    in_flight: Option<InFlight>,
    /// Runs for a request that may be a long poll, until it counts as one.
    long_poll: Option<Pin<Box<Sleep>>>,
    /// The `response` record, which the stages fill in.
    record: audit::Response<'static>,
    content_type: Option<MediaType>,
    /// Whether the client gets a 2xx. After a revalidation, the record has the site's 304 instead.
    is_success: bool,
    /// Stores the body, if it arrives whole and is not withheld.
    fill: Option<Box<Fill>>,
    /// Bytes read for a scan, which the site has sent even if the client never gets them.
    held: u64,
    started: Instant,
    has_upload: bool,
    /// Why the last attempt failed, while its retry has not left.
    retry_cause: Option<String>,
    /// The time that the request has waited for retries, and the start of a wait that goes on.
    retry_wait: Duration,
    retry_wait_since: Option<Instant>,
    /// No end has been noted. If the exchange is dropped now, the client's connection has ended.
    is_open: bool,
}

impl Exchange {
    pub(super) fn new(context: Box<RequestContext>, in_flight: Option<InFlight>) -> Self {
        Self {
            started: in_flight.as_ref().map_or_else(Instant::now, InFlight::sent),
            in_flight,
            long_poll: None,
            record: audit::Response::new(context.id()),
            content_type: None,
            is_success: false,
            fill: None,
            held: 0,
            retry_cause: None,
            retry_wait: Duration::ZERO,
            retry_wait_since: None,
            has_upload: !context.request().body.is_end_stream(),
            is_open: true,
            context,
        }
    }

    /// Makes one attempt at the request.
    pub(super) async fn send(
        &mut self,
        connection: PooledConnection,
    ) -> Result<Response<ResponseBody>, SendError> {
        let Self { context, in_flight, long_poll, .. } = self;
        *long_poll = context.may_be_long_poll().then(|| Box::pin(sleep(LONG_POLL_AFTER)));
        let mut sending = pin!(context.send(connection));
        let polling = poll_fn(|cx| {
            watch_long_poll(long_poll, in_flight, cx);
            sending.as_mut().poll(cx)
        });
        polling.await
    }

    /// Notes a response's head, and tells the pacer what it says. This comes before the stages, so
    /// that the time for which a page is held is not put down to its site.
    pub(super) async fn on_head<B>(
        &mut self,
        response: &Response<B>,
        attempt: Attempt,
    ) -> Feedback {
        let (status, headers) = (response.status(), response.headers());
        self.record.status = Some(status.as_u16());
        self.record.challenge = Challenge::is_in(headers);
        self.content_type = MediaType::of(headers);
        debug!("the response is {status}, of type {}", self.media_type().unwrap_or("unknown"));
        // An API may answer a GET with 202, but only a firewall sends a page that way.
        let is_challenge = self.record.challenge
            || (status == StatusCode::ACCEPTED
                && self.context.is_read()
                && !self.context.may_be_long_poll()
                && self.media_type().is_none_or(|it| it == "text/html"));
        let feedback = match Feedback::of(status, headers, SystemTime::now) {
            Feedback::Success if is_challenge => Feedback::Challenge(status.as_u16()),
            feedback => feedback,
        };
        self.record.too_fast = matches!(feedback, Feedback::SlowDown(..));
        if let Feedback::SlowDown(status, wait) = feedback
            && self.context.is_observed()
        {
            let url = url_for_cause(self.context.target(), &self.settings().audit.redact_query);
            let cause = BackoffCause { status: Some(status), url, time: Timestamp::now() };
            Box::pin(self.context.back_off_others(wait, cause)).await;
        }
        self.give_feedback(feedback, attempt).await;
        feedback
    }

    /// Notes the head of a stored page, and ends the attempt in which the site confirmed the page,
    /// if there was one.
    pub(super) fn on_stored_head<B>(&mut self, response: &Response<B>) {
        self.end_attempt(0);
        self.record.is_hit = self.record.status.is_none();
        self.record.status.get_or_insert(response.status().as_u16());
        self.record.from_page_cache = true;
        self.content_type = MediaType::of(response.headers());
    }

    pub(super) fn store_in(&mut self, fill: Option<Box<Fill>>) {
        self.fill = fill;
    }

    /// The URL on loopback to which a response would send the client, if there is one.
    pub(super) fn redirect_to_loopback<B>(&self, response: &Response<B>) -> Option<Target> {
        loopback::redirect(&self.context.request().target, response.status(), response.headers())
    }

    /// Tells the pacer that the attempt has timed out or been dropped, unless it is a long poll.
    pub(super) async fn on_no_answer(&mut self) {
        if !self.context.may_be_long_poll() {
            self.give_feedback(Feedback::NoAnswer, Attempt::First).await;
        }
    }

    /// Runs the stages on a response whose head has been noted. If a page was not held to its end,
    /// returns the scan that the rest of its body must pass.
    pub(super) async fn run_stages<B: PeekBody>(
        &mut self,
        response: &mut Response<B>,
    ) -> Result<Option<StreamScan>, Refusal> {
        self.is_success = response.status().is_success();
        if self.is_event_stream() || response.status() == StatusCode::SWITCHING_PROTOCOLS {
            self.on_stream();
        }
        if !self.is_passthrough() {
            self.apply_header_opt_outs(response)?;
        }
        self.check_protocol(response)?;
        let scan = self.apply_page_opt_outs(response).await?;
        let via = self.settings().upstream.via && !self.is_passthrough();
        let via = via.then(|| upstream::via(response.version()));
        rewrite_headers(response, self.context.request().head.version, via);
        self.context.start_page_load();
        debug!("passing the response to the client");
        Ok(scan)
    }

    fn apply_header_opt_outs<B>(&mut self, response: &Response<B>) -> Result<(), Refusal> {
        let (signals, notices) =
            usage::in_response(response.status(), response.headers(), self.context.agents());
        debug!("opt-out signals in the headers: {}", signals.len());
        self.record.signals = signals.into();
        self.record.notices = notices.into();
        self.withhold_if_reserved()
    }

    fn check_protocol<B>(&mut self, response: &Response<B>) -> Result<(), Refusal> {
        let headers = response.headers();
        let violation = if response.status() == StatusCode::SWITCHING_PROTOCOLS
            && !(self.context.request().is_websocket() && hop_by_hop::names_websocket(headers))
        {
            "the site switched to a protocol that nobody asked for"
        } else if hop_by_hop::has_unknown_transfer_coding(headers) {
            "the site used a Transfer-Encoding that nobody offered"
        } else {
            return Ok(());
        };
        Err(self.site_failed(UpstreamError::new(ErrorKind::Malformed, violation)))
    }

    /// Holds an HTML page back and scans it for meta tags, if the client's purposes call for a
    /// scan. The page of an observed request is not held, and is scanned as it passes.
    async fn apply_page_opt_outs<B: PeekBody>(
        &mut self,
        response: &mut Response<B>,
    ) -> Result<Option<StreamScan>, Refusal> {
        let client = self.context.client()?;
        if !usage::includes_mining(&client.purposes)
            || response.body().is_complete()
            || self.is_exempt()
        {
            return Ok(None);
        }
        let media_type = self.content_type.as_ref();
        let page =
            Page::of(response.status(), media_type, response.headers(), self.context.agents());
        let Some(page) = page else { return Ok(None) };
        if !client.page_signals {
            self.record.scanning_off = !page.must_sniff();
            return Ok(None);
        }
        self.record.sniffed = media_type.is_none();
        self.record.unscanned = page.is_partial.then_some(Unscanned::Range);

        let owner = Owner::new(self.host(), &client.id(self.context.policy()?.caller));
        if self.context.is_observed() {
            let scan = StreamScan::try_start(page, owner);
            if scan.is_none() {
                self.record.unscanned = Some(Unscanned::Busy);
            }
            return Ok(scan);
        }
        debug!("holding the page to scan it");
        let held = HeldPage::new(page, response.body_mut(), owner, client.max_wait);
        let heartbeat = self.context.heartbeat();
        let scanned =
            Box::pin(async { heartbeat::during(heartbeat, pin!(held.scan())).await }).await;
        self.held = response.body().peeked().len() as u64;
        let (scan, rest) = scanned?;
        self.add_scan(scan, response.body().peek_end())?;
        Ok(rest)
    }

    /// Takes what the scan of a page has found, and fails if the page must not pass. `body_end`
    /// says what followed the bytes that were scanned.
    pub(super) fn add_scan(&mut self, scan: Scan, body_end: PeekEnd) -> Result<(), Refusal> {
        debug!(
            "opt-out signals in the page: {}; the scan ended at {:?}",
            scan.signals.len(),
            scan.end
        );
        // The scan of a stream begins again at the top of the page, so it repeats earlier finds.
        add_new(self.record.signals.to_mut(), scan.signals);
        add_new(self.record.notices.to_mut(), scan.notices);
        self.withhold_if_reserved()?;
        // A page may pass unread if it is an error page, or a range from the middle of a compressed
        // page, which its client cannot read either.
        let unscanned = self.record.unscanned;
        let must_be_read = self.context.mode() == Mode::Enforce
            && self.is_success
            && unscanned != Some(Unscanned::Range);
        let is_cut_short = body_end == PeekEnd::Error;
        self.record.unscanned = match scan.end {
            _ if self.record.reserved => None,
            ScanEnd::NotHtml | ScanEnd::Undecided => None,
            ScanEnd::Unreadable if must_be_read => {
                let cause =
                    "the gate cannot decode the page, so it cannot check the page for opt-outs";
                let kind = if is_cut_short { ErrorKind::Protocol } else { ErrorKind::Malformed };
                return Err(self.site_failed(UpstreamError::new(kind, cause)));
            }
            ScanEnd::SizeLimit => Some(Unscanned::TooLong),
            _ if is_cut_short => Some(Unscanned::CutShort),
            ScanEnd::Damage | ScanEnd::Unreadable => unscanned.or(Some(Unscanned::Undecodable)),
            ScanEnd::Input | ScanEnd::Reservation => unscanned,
        };
        Ok(())
    }

    fn withhold_if_reserved(&mut self) -> Result<(), Refusal> {
        let client = self.context.client()?;
        let reserving =
            usage::reserving(&self.record.signals, client.intent()).filter(|_| !self.is_exempt());
        self.record.reserved = reserving.is_some();
        let Some(signal) = reserving.filter(|_| self.context.mode() == Mode::Enforce) else {
            return Ok(());
        };
        let refusal = signal.into();
        self.fill.take().into_iter().for_each(Fill::withhold);
        self.end(None);
        self.record.withheld = true;
        Err(refusal)
    }

    async fn give_feedback(&mut self, feedback: Feedback, attempt: Attempt) {
        let Some(in_flight) = &self.in_flight else { return };
        debug!("feedback for the pacer: {feedback:?}");
        let target = &self.context.request().target;
        let secrets = &self.context.settings().audit.redact_query;
        let url = || url_for_cause(target, secrets);
        let fetched = self.context.fetched();
        let host = &target.origin.host;
        let is_timed = self.is_timed();
        let is_refusal = self.record.is_refusal() == Some(true);
        in_flight
            .on_answer(Answer { feedback, attempt, host, fetched, is_refusal, is_timed, url })
            .await;
    }

    /// Stops counting the request towards `concurrency`, because its response may stay open for
    /// long.
    pub(super) fn on_stream(&mut self) {
        if let Some(in_flight) = &mut self.in_flight {
            in_flight.on_stream();
        }
    }

    /// Whether the attempt still has its slot. Nothing may wait between this and the write.
    pub(super) async fn may_leave(&mut self) -> bool {
        if let Some(in_flight) = &mut self.in_flight
            && !in_flight.may_leave().await
        {
            return false;
        }
        self.context.allowance().iter_mut().for_each(|it| it.on_send());
        true
    }

    /// Ends an attempt for which the site has sent `bytes`. Its status stays on record until a retry
    /// leaves.
    pub(super) fn end_attempt(&mut self, bytes: u64) {
        self.in_flight.take().into_iter().for_each(|in_flight| in_flight.end(bytes));
        self.context.allowance().take().into_iter().for_each(|it| it.on_end(bytes));
    }

    /// Notes why an attempt has failed. If its retry never leaves, the response's `error` begins
    /// with this, from which a report knows whether the site got the attempt.
    pub(super) fn await_retry(&mut self, cause: String) {
        self.retry_cause = Some(cause);
    }

    pub(super) fn start_retry_wait(&mut self) {
        self.retry_wait_since = Some(Instant::now());
    }

    pub(super) fn end_retry_wait(&mut self) {
        self.retry_wait += self.retry_wait_since.take().map_or(Duration::ZERO, |it| it.elapsed());
    }

    pub(super) fn begin_retry(&mut self, in_flight: Option<InFlight>) {
        self.record = audit::Response::new(self.context.id());
        self.in_flight = in_flight;
        self.content_type = None;
        self.retry_cause = None;
    }

    /// Whether the gate may send the request again although the site has answered it.
    pub(super) fn is_repeatable(&self) -> bool {
        self.context.is_read()
            && !self.has_upload
            && !self.is_passthrough()
            && !self.context.is_observed()
    }

    pub(super) fn is_event_stream(&self) -> bool {
        self.media_type() == Some("text/event-stream")
    }

    /// Called while the body is awaited, since a long poll may get its head at once.
    pub(super) fn watch_long_poll(&mut self, cx: &mut Context<'_>) {
        watch_long_poll(&mut self.long_poll, &mut self.in_flight, cx);
    }

    /// Holds the body back, briefly, if the page cache cannot store it as fast as it comes.
    pub(super) fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.fill.as_mut().map_or(Poll::Ready(()), |fill| fill.poll_ready(cx))
    }

    /// Counts a chunk that has passed the stages, and stores it if the page is being stored.
    pub(super) fn on_chunk(&mut self, chunk: &Bytes) {
        self.count(chunk.len() as u64);
        self.fill.iter_mut().for_each(|fill| fill.push(chunk));
    }

    /// Notes that the whole body has passed the stages.
    pub(super) fn on_body_end(&mut self) {
        self.fill.take().into_iter().for_each(Fill::finish);
        self.complete();
    }

    pub(super) fn note_repair(&mut self, is_repaired: bool) {
        self.record.repaired = is_repaired;
    }

    /// Counts bytes on their way to the client.
    pub fn count(&mut self, bytes: u64) {
        self.record.bytes += bytes;
    }

    /// Notes that the response has ended normally, so that it stops counting towards `concurrency`.
    pub fn complete(&mut self) {
        self.end(None);
        self.end_attempt(self.record.bytes);
    }

    pub fn fail(&mut self, why: impl Into<Cow<'static, str>>) {
        self.end(Some(why.into()));
    }

    /// Notes that the site's side has failed, and returns the refusal that tells the client so.
    pub(super) fn site_failed(&mut self, error: UpstreamError) -> Refusal {
        let refusal = Refusal::from(&error);
        self.fail(error.cause);
        self.record.fault = Some(error.kind.as_str().into());
        refusal
    }

    /// Ends the exchange with a response of the gate's own in place of the site's.
    pub(super) fn refuse(&mut self, refusal: Refusal) -> Box<Refused> {
        self.record.unscanned = None;
        if self.is_open {
            self.fail(refusal.why.clone());
        }
        self.context.for_client(refusal)
    }

    /// Ends the exchange when the client already has the head, so that `refusal` comes too late.
    pub(super) fn cut(&mut self, refusal: Refusal) {
        self.refuse(refusal);
        if self.record.withheld {
            self.fail("cut off: the page reserves this use");
        }
    }

    pub fn host(&self) -> &Host {
        &self.context.request().target.origin.host
    }

    pub fn caller(&self) -> &Caller {
        self.context.caller()
    }

    pub fn is_passthrough(&self) -> bool {
        self.context.treatment().is_passthrough()
    }

    /// The settings under which the request was allowed.
    pub fn settings(&self) -> &Settings {
        self.context.settings()
    }

    /// Ends once an override blocks the request.
    pub fn blocked(&self) -> impl Future<Output = Block> + Send + Sync + use<> {
        self.context.blocked()
    }

    pub(super) fn context(&mut self) -> &mut RequestContext {
        &mut self.context
    }

    /// Notes how the exchange has ended, in place of any earlier end.
    fn end(&mut self, error: Option<Cow<'static, str>>) {
        self.is_open = false;
        self.fill = None;
        self.record.error = error;
        self.record.fault = None;
    }

    /// Whether the time to the site's answer shows how the site is coping.
    fn is_timed(&self) -> bool {
        !self.has_upload && !self.context.may_be_long_poll()
    }

    fn media_type(&self) -> Option<&str> {
        self.content_type.as_ref().map(MediaType::as_str)
    }

    fn is_exempt(&self) -> bool {
        matches!(self.context.treatment(), Treatment::Exempt(_) | Treatment::Passthrough(_))
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let _entered = self.context.span().clone().entered();
        if let Some(in_flight) = &self.in_flight
            && self.is_open
            && self.record.status.is_none()
            && self.is_timed()
        {
            in_flight.on_abandoned();
        }
        self.end_attempt(self.record.bytes.max(self.held));
        if self.is_open {
            self.fail("the client's connection ended first");
        }
        if let (Some(cause), Some(error)) = (&self.retry_cause, &mut self.record.error) {
            *error = format!("{cause}; then {error}").into();
        }
        self.end_retry_wait();
        let record = mem::replace(&mut self.record, audit::Response::new(self.context.id()));
        let error = record.error.as_deref().unwrap_or("no error");
        debug!("ended after {} bytes: {error}", record.bytes);
        self.context.gate().audit.response(&audit::Response {
            content_type: self.media_type().map(Into::into),
            duration: self.started.elapsed(),
            target: Some((&self.context.request().target, &self.settings().audit.redact_query)),
            client: self.context.client().ok().and_then(|client| client.name.as_deref()),
            is_get: self.context.request().head.method == Method::GET,
            retry_wait: self.retry_wait,
            ..record
        });
    }
}

/// Tells the pacer once a request that may be a long poll has taken long enough to count as one.
fn watch_long_poll(
    timer: &mut Option<Pin<Box<Sleep>>>,
    in_flight: &mut Option<InFlight>,
    cx: &mut Context<'_>,
) {
    if timer.take_if(|timer| timer.as_mut().poll(cx).is_ready()).is_some() {
        in_flight.iter_mut().for_each(InFlight::on_long_poll);
    }
}

fn url_for_cause(target: &Target, secrets: &SecretNames) -> String {
    clipped(&audit::redact(target, secrets).0, MAX_CAUSE_URL).into_owned()
}

fn add_new<T: PartialEq>(known: &mut Vec<T>, mut found: Vec<T>) {
    found.retain(|it| !known.contains(it));
    known.extend(found);
}
