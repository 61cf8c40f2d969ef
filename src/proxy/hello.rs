//! Looking at a TLS ClientHello without answering it.

use std::io;

use rustls::server::Acceptor;
use tokio::io::AsyncReadExt;

use super::stream::ClientStream;
use crate::target::Host;

/// The first byte of a TLS handshake record.
pub const HANDSHAKE: u8 = 0x16;
/// The most that a handshake message can be, with room for record headers.
const MAX_HELLO: usize = 72 * 1024;

/// Gives the name that the client asks for (SNI), and leaves the hello unread.
pub async fn server_name(stream: &mut ClientStream) -> io::Result<Option<Host>> {
    let (mut acceptor, mut seen) = (Acceptor::default(), Vec::with_capacity(4096));
    let mut fed = 0;
    let accepted = loop {
        if fed == seen.len() && (fed > MAX_HELLO || stream.read_buf(&mut seen).await? == 0) {
            return Err(io::Error::other("the hello is incomplete"));
        }
        fed += acceptor.read_tls(&mut &seen[fed..])?;
        if let Some(accepted) = acceptor.accept().map_err(|(error, _)| io::Error::other(error))? {
            break accepted;
        }
    };
    stream.unread(&seen);
    accepted.client_hello().server_name().map(str::parse).transpose().map_err(io::Error::other)
}
