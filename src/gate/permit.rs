//! Leave to send one request. Only the gate makes a permit, and sending uses it up.

use std::time::SystemTime;

use http::header::{CONTENT_TYPE, USER_AGENT};
use http::{Request, Response, StatusCode};
use hyper::body::Incoming;
use tokio::net::TcpStream;

use super::judge::Ground;
use super::{Allowed, Case, ConfigSnapshot, Exchange, Refusal, Refused};
use crate::pacing::Feedback;
use crate::policy::site::Treatment;
use crate::policy::usage;
use crate::target::Origin;
use crate::upstream::{Link, Need, Route, SendError, Upload, Upstream, UpstreamError};

/// A request that is on record and has its pacing slot, with the connection to leave on.
pub struct Permit<L> {
    exchange: Box<Exchange>,
    line: Result<L, UpstreamError>,
}

/// A connection to a site: an HTTP one, or a bare one for a tunnel.
pub trait Line: Sized + Send {
    fn open(
        upstream: &Upstream,
        origin: &Origin,
        route: &Route,
        need: Need,
    ) -> impl Future<Output = Result<Self, UpstreamError>> + Send;
}

impl<L> Permit<L> {
    pub(super) fn new(case: Box<Case>, line: Result<L, UpstreamError>) -> Self {
        Self { exchange: Box::new(Exchange::new(case)), line }
    }

    /// The settings under which it was given.
    pub fn config(&self) -> &ConfigSnapshot {
        self.exchange.config()
    }
}

impl Permit<Link> {
    /// Sends the request and gives the site's response, unless that reserves the client's purpose.
    pub async fn send(
        self,
        mut request: Box<Request<Upload>>,
    ) -> Result<(Response<Incoming>, Box<Exchange>), Box<Refused>> {
        let Self { mut exchange, mut line } = self;
        let response = loop {
            if let Some(user_agent) = exchange.case.client().ok().and_then(|c| c.user_agent.clone())
            {
                request.headers_mut().insert(USER_AGENT, user_agent);
            }
            let mut link = line.map_err(|fault| exchange.refuse(Refusal::UpstreamFailed(fault)))?;
            let refusal = match link.send(request).await {
                Ok(response) => {
                    exchange.answered(response.status(), link);
                    break response;
                }
                Err(SendError::Again(again, need)) => {
                    match Box::pin(retry(&mut exchange.case, need)).await {
                        Ok(fresh) => {
                            (request, line) = (again, fresh);
                            continue;
                        }
                        Err(refusal) => refusal,
                    }
                }
                Err(SendError::Site(fault)) => Refusal::UpstreamFailed(fault),
                Err(SendError::Client) => {
                    Refusal::BadRequest("the client's upload stalled or broke off".into())
                }
            };
            return Err(exchange.refuse(refusal));
        };

        let (status, headers) = (response.status(), response.headers());
        exchange.case.place.on_response(Feedback::of(status, headers, SystemTime::now)).await;
        exchange.signals = usage::in_response(headers, &exchange.case.found.agents);
        if let Err(refusal) = heed_signals(&mut exchange) {
            return Err(exchange.refuse(refusal));
        }
        let content_type = headers.get(CONTENT_TYPE).and_then(|it| it.as_bytes().get(..17));
        let events = content_type.is_some_and(|it| it.eq_ignore_ascii_case(b"text/event-stream"));
        if events || status == StatusCode::SWITCHING_PROTOCOLS {
            exchange.case.place.release();
        }
        Ok((response, exchange))
    }
}

impl Permit<TcpStream> {
    /// Gives the stream to a site that is not intercepted.
    pub fn open(self) -> Result<(TcpStream, Box<Exchange>), Box<Refused>> {
        let Self { mut exchange, line } = self;
        exchange.case.place.release();
        let stream = line.map_err(|fault| exchange.refuse(Refusal::UpstreamFailed(fault)))?;
        Ok((stream, exchange))
    }
}

impl Line for Link {
    async fn open(
        via: &Upstream,
        to: &Origin,
        route: &Route,
        need: Need,
    ) -> Result<Self, UpstreamError> {
        via.connect(to, route, need).await
    }
}

impl Line for TcpStream {
    async fn open(
        via: &Upstream,
        to: &Origin,
        route: &Route,
        _: Need,
    ) -> Result<Self, UpstreamError> {
        via.open_stream(to, route).await
    }
}

/// The site may have seen the first attempt, so the second is judged and paced like any request.
async fn retry(case: &mut Case, need: Need) -> Result<Result<Link, UpstreamError>, Refusal> {
    case.place.release();
    case.need = case.need.and(need);
    match case.gate.clone().clear(case).await? {
        Allowed::Forward((_, line)) => {
            case.place.commit();
            Ok(line)
        }
        Allowed::RobotsTxt(_) => Err(Refusal::Internal("robots.txt has just arrived".into())),
    }
}

fn heed_signals(exchange: &mut Exchange) -> Result<(), Refusal> {
    let case = &exchange.case;
    let client = case.client()?;
    let Err(refusal) = Refusal::unless_free_for(&client.purposes, &exchange.signals) else {
        return Ok(());
    };
    if matches!(case.treatment(), Some(Treatment::Exempt(_))) {
        return Ok(());
    }
    exchange.reserved = true;
    Ground::despite(refusal, client.mode).map(drop)
}
