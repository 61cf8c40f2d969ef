//! One connection to the proxy, and just enough HTTP/1.1 to check what comes back.

use std::io::{ErrorKind, Write};
use std::mem::MaybeUninit;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::rustls::client::Resumption;
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, version};
use tokio_rustls::{TlsConnector, TlsStream};
use tokio_util::either::Either;

use crate::Options;

const HEADERS: &str = "User-Agent: OtterBot/2.0 (+https://otter.test/bot)\r\n\
    Accept: text/html,*/*;q=0.8\r\nAccept-Language: en\r\n";

pub struct Client<'a> {
    options: &'a Options,
    tls: Option<&'a TlsConnector>,
    stream: Option<Stream>,
    buffer: Vec<u8>,
}

type Stream = Either<TcpStream, Box<TlsStream<TcpStream>>>;

struct Head {
    length: usize,
    status: u16,
    body_size: Option<usize>,
    closes: bool,
}

/// Every handshake is a full one, in TLS 1.3 with X25519, whatever the proxy would prefer.
#[expect(deprecated, reason = "ring lacks post-quantum groups, and none is wanted here")]
pub fn connector(ca: &Path) -> anyhow::Result<TlsConnector> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(ca)?)?;
    let kx_groups = vec![ring::kx_group::X25519];
    let provider = Arc::new(CryptoProvider { kx_groups, ..ring::default_provider() });
    let mut config = ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&version::TLS13])?
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.resumption = Resumption::disabled();
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(Arc::new(config).into())
}

impl<'a> Client<'a> {
    pub fn new(options: &'a Options, tls: &'a Option<TlsConnector>) -> Self {
        Self { options, tls: tls.as_ref(), stream: None, buffer: Vec::new() }
    }

    pub async fn get(&mut self, origin: &str, path: &str) -> anyhow::Result<()> {
        self.send(origin, path).await?;
        let stream = self.stream.as_mut().expect("a request was just sent");
        let head = read_head(stream, &mut self.buffer).await?;
        ensure!(head.status == self.options.status, "got {}", self.buffer.escape_ascii());
        let size = if self.options.chunked {
            ensure!(head.body_size.is_none(), "got a Content-Length");
            read_chunks(stream, &mut self.buffer, head.length).await?
        } else {
            let end = head.length + head.body_size.context("no Content-Length")?;
            fill(stream, &mut self.buffer, end).await?;
            self.buffer.len() - head.length
        };
        ensure!(Some(size) == self.options.size.or(head.body_size), "got {size} bytes");
        if head.closes {
            self.close().await;
        }
        Ok(())
    }

    pub async fn send(&mut self, origin: &str, path: &str) -> anyhow::Result<()> {
        if self.stream.is_none() {
            self.stream = Some(self.connect(origin).await?);
        }
        self.buffer.clear();
        match self.tls {
            Some(_) => write!(self.buffer, "GET {path}")?,
            None => write!(self.buffer, "GET http://{origin}{path}")?,
        }
        write!(self.buffer, " HTTP/1.1\r\nHost: {origin}\r\n{HEADERS}")?;
        if let Some(value) = &self.options.authorization {
            write!(self.buffer, "Proxy-Authorization: {value}\r\n")?;
        }
        self.buffer.extend(b"\r\n");
        let stream = self.stream.as_mut().expect("it was connected above");
        stream.write_all(&self.buffer).await?;
        Ok(stream.flush().await?)
    }

    pub async fn close(&mut self) {
        if let Some(mut stream) = self.stream.take() {
            // The proxy may have closed first.
            let _ = stream.shutdown().await;
        }
    }

    /// Whether the connection is open, with nothing to read.
    pub fn is_held(&self) -> bool {
        let socket = match &self.stream {
            Some(Either::Left(socket)) => socket,
            Some(Either::Right(tls)) => tls.get_ref().0,
            None => return false,
        };
        let peeked = SockRef::from(socket).peek(&mut [MaybeUninit::uninit()]);
        peeked.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }

    async fn connect(&mut self, origin: &str) -> anyhow::Result<Stream> {
        let mut socket = TcpStream::connect(self.options.proxy).await?;
        socket.set_nodelay(true)?;
        let Some(tls) = self.tls else { return Ok(Either::Left(socket)) };
        if !self.options.direct {
            let request = format!("CONNECT {origin} HTTP/1.1\r\nHost: {origin}\r\n\r\n");
            socket.write_all(request.as_bytes()).await?;
            let head = read_head(&mut socket, &mut self.buffer).await?;
            ensure!(head.status == 200, "CONNECT got {}", self.buffer.escape_ascii());
        }
        let host = origin.split_once(':').map_or(origin, |(host, _)| host);
        let stream = tls.connect(ServerName::try_from(host.to_owned())?, socket).await?;
        Ok(Either::Right(Box::new(stream.into())))
    }
}

/// Reads the chunked body that begins at `start`, and returns its size. Trailers are an error.
async fn read_chunks(
    stream: &mut Stream,
    buffer: &mut Vec<u8>,
    mut start: usize,
) -> anyhow::Result<usize> {
    let mut total = 0;
    loop {
        let parsed = httparse::parse_chunk_size(&buffer[start..]).ok().context("a bad chunk")?;
        let httparse::Status::Complete((line, size)) = parsed else {
            fill(stream, buffer, buffer.len() + 1).await?;
            continue;
        };
        let size = usize::try_from(size)?;
        start += line + size + 2;
        fill(stream, buffer, start).await?;
        ensure!(buffer[..start].ends_with(b"\r\n"), "a chunk runs past its size");
        if size == 0 {
            return Ok(total);
        }
        total += size;
    }
}

/// Reads until `buffer` holds at least `length` bytes.
async fn fill(stream: &mut Stream, buffer: &mut Vec<u8>, length: usize) -> anyhow::Result<()> {
    buffer.reserve(length.saturating_sub(buffer.len()));
    while buffer.len() < length {
        ensure!(stream.read_buf(buffer).await? > 0, "the body was cut short");
    }
    Ok(())
}

async fn read_head(
    stream: &mut (impl AsyncRead + Unpin),
    buffer: &mut Vec<u8>,
) -> anyhow::Result<Head> {
    buffer.clear();
    loop {
        buffer.reserve(4096);
        ensure!(stream.read_buf(buffer).await? > 0, "closed without an answer");
        let mut headers = [httparse::EMPTY_HEADER; 32];
        let mut response = httparse::Response::new(&mut headers);
        let httparse::Status::Complete(length) = response.parse(buffer)? else { continue };
        let header = |name: &str| {
            let header = response.headers.iter().find(|it| it.name.eq_ignore_ascii_case(name))?;
            str::from_utf8(header.value).ok()
        };
        return Ok(Head {
            length,
            status: response.code.unwrap_or_default(),
            body_size: header("content-length").and_then(|size| size.parse().ok()),
            closes: header("connection").is_some_and(|value| value.eq_ignore_ascii_case("close")),
        });
    }
}
