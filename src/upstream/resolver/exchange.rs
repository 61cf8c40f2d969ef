//! One query to one name server. hickory's client does not connect its UDP socket, so it takes a
//! closed port for silence.

use std::io::{self, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use hickory_proto::op::{Edns, Header, Message, MessageType, Query, ResponseCode};
use hickory_proto::serialize::binary::BinDecodable;
use socket2::SockRef;
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::timeout;

use super::config::DnsConfig;

/// What `options edns0` offers: small enough not to be fragmented.
const EDNS_PAYLOAD: u16 = 1232;
/// Some servers send more than they were offered.
const MAX_DATAGRAM: usize = 4096;
/// When a datagram is first sent again. The pause doubles from there.
const RESEND_AFTER: Duration = Duration::from_secs(1);

pub(super) struct DnsExchange {
    server: SocketAddr,
    request: Message,
    tcp_only: bool,
}

impl DnsExchange {
    pub fn new(server: SocketAddr, query: Query, config: &DnsConfig) -> Self {
        let mut request = Message::query();
        request.metadata.recursion_desired = true;
        request.add_query(query);
        if config.edns {
            request.edns.insert(Edns::new()).set_max_payload(EDNS_PAYLOAD);
        }
        Self { server, request, tcp_only: config.tcp_only }
    }

    /// It has no time limit of its own.
    pub async fn response(self) -> io::Result<Message> {
        let request = self.request.to_vec().map_err(io::Error::other)?;
        if !self.tcp_only
            && let Some(response) = self.over_udp(&request).await?
        {
            return Ok(response);
        }
        self.over_tcp(&request).await
    }

    /// None if the response is truncated. Each query has a socket, and so a random port, of its own
    /// (RFC 5452, section 9.2).
    async fn over_udp(&self, request: &[u8]) -> io::Result<Option<Message>> {
        let any: IpAddr = match self.server {
            SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let socket = UdpSocket::bind((any, 0)).await?;
        socket.connect(self.server).await?;
        let mut pause = RESEND_AFTER;
        loop {
            socket.send(request).await?;
            match timeout(pause, self.receive(&socket)).await {
                Ok(response) => return response,
                Err(_) => pause *= 2,
            }
        }
    }

    async fn receive(&self, socket: &UdpSocket) -> io::Result<Option<Message>> {
        // The buffer is not held while waiting, as thousands of queries may be.
        let read = || {
            let mut buffer = [0; MAX_DATAGRAM];
            let length = (&*SockRef::from(socket)).read(&mut buffer)?;
            Ok(buffer[..length].to_vec())
        };
        loop {
            let datagram = &socket.async_io(Interest::READABLE | Interest::ERROR, read).await?;
            // A truncated response may end in the middle of a record.
            if Header::from_bytes(datagram)
                .is_ok_and(|it| it.id == self.request.id && it.truncation)
            {
                return Ok(None);
            }
            if let Some(response) = self.parse_response(datagram) {
                return Ok(Some(response));
            }
        }
    }

    async fn over_tcp(&self, request: &[u8]) -> io::Result<Message> {
        let length = u16::try_from(request.len()).map_err(io::Error::other)?;
        let mut stream = TcpStream::connect(self.server).await?;
        stream.write_all(&[&length.to_be_bytes(), request].concat()).await?;
        let mut response = vec![0; stream.read_u16().await?.into()];
        stream.read_exact(&mut response).await?;
        self.parse_response(&response).ok_or_else(|| io::Error::other("its response is malformed"))
    }

    /// None unless `bytes` respond to this very request. A failure need not repeat the question.
    fn parse_response(&self, bytes: &[u8]) -> Option<Message> {
        let response = Message::from_vec(bytes).ok()?;
        let is_failure =
            !matches!(response.response_code, ResponseCode::NoError | ResponseCode::NXDomain);
        let matches = (response.id, response.message_type)
            == (self.request.id, MessageType::Response)
            && (response.queries == self.request.queries
                || (is_failure && response.queries.is_empty()));
        matches.then_some(response)
    }
}
