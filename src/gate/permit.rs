//! Permission to send one request.

use http::{Response, StatusCode};
use hyper::upgrade::OnUpgrade;
use tokio::net::TcpStream;

use super::body::CountedBody;
use super::context::{RequestContext, SiteConnection};
use super::exchange::Exchange;
use super::lookup::Allowed;
use super::refusal::{Refusal, Refused};
use super::stages;
use crate::pacing::Feedback;
use crate::target::Host;
use crate::upstream::{ErrorKind, RetryCause, SendError};

/// A request that is allowed, recorded and has its pacing slot. Only the gate makes a permit, and a
/// permit sends only the request that it holds.
pub struct Permit {
    exchange: Box<Exchange>,
    connection: SiteConnection,
}

/// What the site gives for a permit.
pub enum Forwarded {
    Response(Response<CountedBody>),
    WebSocket {
        head: Response<()>,
        site: OnUpgrade,
        exchange: Box<Exchange>,
    },
    /// The request was a CONNECT.
    Tunnel {
        host: Host,
        site: TcpStream,
        exchange: Box<Exchange>,
    },
}

impl Permit {
    pub(super) fn new(mut context: Box<RequestContext>, connection: SiteConnection) -> Self {
        context.reservation.commit();
        Self { exchange: Box::new(Exchange::new(context)), connection }
    }

    /// Sends the request, retries it if a connection fails, and passes the response through
    /// the [`stages`].
    pub async fn send(self) -> Result<Forwarded, Box<Refused>> {
        let Self { mut exchange, mut connection } = self;
        let mut attempt = 1;
        let mut response = loop {
            let context = &mut *exchange.context;
            let sent = match connection {
                SiteConnection::Http(connection) => {
                    let user_agent = context.arrival.configured_user_agent();
                    connection.send(&mut context.request, user_agent).await
                }
                SiteConnection::Tunnel(site) => {
                    context.reservation.on_stream();
                    let host = context.request.target.origin.host.clone();
                    return Ok(Forwarded::Tunnel { host, site, exchange });
                }
                SiteConnection::Failed(error) => Err(SendError::Site(error)),
            };
            attempt += 1;
            let next = match sent {
                Ok(response) => break response,
                Err(SendError::Retry(cause)) => Box::pin(retry(context, attempt, cause)).await,
                Err(SendError::Site(error)) => {
                    if matches!(error.kind, ErrorKind::ConnectTimeout | ErrorKind::ReadTimeout) {
                        Box::pin(context.give_feedback(Feedback::Timeout, false)).await;
                    }
                    Err(Refusal::UpstreamFailed(error))
                }
                Err(SendError::Client) => {
                    Err(Refusal::BadRequest("the client's upload stalled or broke off".into()))
                }
            };
            connection = next.map_err(|refusal| exchange.refuse(refusal))?;
        };

        exchange.status = Some(response.status());
        let staged = stages::run(&mut response, &mut exchange).await;
        staged.map_err(|refusal| exchange.refuse(refusal))?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let site = hyper::upgrade::on(&mut response);
            return Ok(Forwarded::WebSocket { head: response.map(drop), site, exchange });
        }
        Ok(Forwarded::Response(response.map(|body| CountedBody::new(body, exchange))))
    }
}

/// The site may have seen the attempt that failed, so the next one is evaluated, paced and recorded
/// like any request.
async fn retry(
    context: &mut RequestContext,
    attempt: u32,
    cause: RetryCause,
) -> Result<SiteConnection, Refusal> {
    context.reservation.release();
    cause.avoid_in(&mut context.connect_options);
    let Allowed::Forward(outcome, connection) = context.gate.clone().hold(context).await? else {
        return Err(Refusal::Internal("a reload has ended the site's exemption; ask again".into()));
    };
    context.record_retry(attempt, &cause, outcome).await?;
    context.reservation.commit();
    Ok(connection)
}
