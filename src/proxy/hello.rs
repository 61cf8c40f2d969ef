//! Looking at a TLS ClientHello without answering it.

use std::time::Duration;

use rustls::InvalidMessage::HandshakePayloadTooLarge;
use rustls::server::{Accepted, Acceptor};
use tokio::io::AsyncReadExt;
use tokio::time::timeout;

use super::handshake::HandshakeError;
use super::stream::ClientStream;
use crate::target::Host;
use crate::tls::record::take_vector;

/// The largest size of a handshake message, with room for record headers.
const MAX_HELLO: usize = 72 * 1024;

/// A hello that cannot be used.
pub struct BadHello {
    /// The server name in the hello, if one could be read.
    pub name: Option<Host>,
    pub error: HandshakeError,
}

/// Returns the name that the client asks for (SNI), and leaves the hello unread.
pub async fn server_name(
    stream: &mut ClientStream,
    limit: Duration,
) -> Result<Option<Host>, BadHello> {
    let mut seen = Vec::with_capacity(4096);
    let hello = timeout(limit, read(stream, &mut seen)).await;
    let name = hello.unwrap_or(Err(HandshakeError::Timeout)).and_then(|accepted| {
        let name = accepted.client_hello().server_name().map(str::parse).transpose();
        name.map_err(|_| HandshakeError::InvalidName)
    });
    stream.unread(&seen);
    name.map_err(|error| match raw_server_name(&seen) {
        Some(name) => BadHello { error: error.for_host(&name), name: Some(name) },
        None => BadHello { error, name: None },
    })
}

async fn read(stream: &mut ClientStream, seen: &mut Vec<u8>) -> Result<Accepted, HandshakeError> {
    let mut acceptor = Acceptor::default();
    let mut fed = 0;
    loop {
        if fed > MAX_HELLO {
            return Err(HandshakeError::Protocol(HandshakePayloadTooLarge.into()));
        }
        if fed == seen.len() && stream.read_buf(seen).await? == 0 {
            return Err(HandshakeError::Closed);
        }
        fed += acceptor.read_tls(&mut &seen[fed..])?;
        if let Some(accepted) = acceptor.accept().map_err(|(error, _)| error)? {
            return Ok(accepted);
        }
    }
}

/// Reads the server name from a hello that rustls has refused. The name goes into the record, and
/// decides nothing. The layout is that of RFC 8446, section 4.1.2, and RFC 6066, section 3.
pub fn raw_server_name(mut records: &[u8]) -> Option<Host> {
    const SERVER_NAME: [u8; 2] = [0, 0];
    let mut message = Vec::new();
    // Each record has a type and a version before its payload.
    while let Some(payload) = records.split_off(..3).and_then(|_| take_vector(&mut records, 2)) {
        message.extend_from_slice(payload);
    }
    // Skip the message's type and length, the version and the random bytes.
    let mut hello = message.get(4 + 2 + 32..)?;
    // Skip the session id, the cipher suites and the compression methods.
    for length_size in [1, 2, 1] {
        take_vector(&mut hello, length_size)?;
    }
    let mut extensions = take_vector(&mut hello, 2)?;
    loop {
        let (kind, body) = (extensions.split_off(..2)?, take_vector(&mut extensions, 2)?);
        if kind == SERVER_NAME {
            // Skip the length of the list and the type of its first name.
            let name = take_vector(&mut body.get(2 + 1..)?, 2)?;
            return str::from_utf8(name).ok()?.parse().ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use rustls::crypto::aws_lc_rs::default_provider;
    use rustls::{ClientConfig, ClientConnection, RootCertStore};

    use super::*;

    #[test]
    fn the_name_is_read_from_a_whole_hello_in_any_number_of_records() {
        for max_fragment_size in [None, Some(32)] {
            let config = ClientConfig::builder_with_provider(default_provider().into());
            let config = config.with_safe_default_protocol_versions().unwrap();
            let mut config =
                config.with_root_certificates(RootCertStore::empty()).with_no_client_auth();
            config.max_fragment_size = max_fragment_size;
            let name = "a.test".try_into().unwrap();
            let mut client = ClientConnection::new(Arc::new(config), name).unwrap();
            let mut hello = Vec::new();
            while client.wants_write() {
                client.write_tls(&mut hello).unwrap();
            }
            assert_eq!(raw_server_name(&hello), "a.test".parse().ok());
            assert!((0..hello.len()).all(|size| raw_server_name(&hello[..size]).is_none()));
        }
    }
}
