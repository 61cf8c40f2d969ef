//! Finding out which site a direct connection is for, without consuming any of its bytes.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::time::timeout;

use super::hello;
use super::stream::ClientStream;
use crate::target::{Host, Origin, Scheme};
use crate::tls::record::HANDSHAKE;

/// The most that is read of a request's head in search of its Host.
const MAX_HEAD: usize = 64 * 1024;
const MAX_HEADERS: usize = 128;

/// The site that the client names in its TLS hello or its Host header, or else the address that it
/// dialled. The port is always the one dialled.
pub async fn of(stream: &mut ClientStream, dialled: SocketAddr, limit: Duration) -> Origin {
    let name = match timeout(limit, stream.peek()).await {
        Ok(Ok(Some(HANDSHAKE))) => hello::server_name(stream, limit).await.ok().flatten(),
        Ok(Ok(Some(_))) => {
            let mut seen = Vec::with_capacity(4096);
            let host = timeout(limit, read_host(stream, &mut seen)).await;
            stream.unread(&seen);
            host.ok().flatten()
        }
        _ => None,
    };
    let host = name.unwrap_or(Host::Ip(dialled.ip().to_canonical()));
    Origin::new(Scheme::Https, host, dialled.port())
}

async fn read_host(stream: &mut ClientStream, seen: &mut Vec<u8>) -> Option<Host> {
    while seen.len() < MAX_HEAD && stream.read_buf(seen).await.ok()? > 0 {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        if request.parse(seen).ok()?.is_complete() {
            let host = request.headers.iter().find(|it| it.name.eq_ignore_ascii_case("host"))?;
            return Some(Origin::parse(Scheme::Http, str::from_utf8(host.value).ok()?).ok()?.host);
        }
    }
    None
}
