//! A client that goes through the gate, on a connection of its own for each call.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use http::{HeaderMap, HeaderName, Method, Request, Response, Uri};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::{PATIENCE, provider};

/// A request that is made when it is awaited.
#[derive(Clone)]
pub struct Call {
    proxy: SocketAddr,
    trusted: PathBuf,
    url: Uri,
    method: Method,
    headers: HeaderMap,
    body: Bytes,
    credentials: Option<String>,
    http2: bool,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub trailers: HeaderMap,
}

impl Call {
    pub fn new(proxy: SocketAddr, trusted: PathBuf, url: &str) -> Self {
        let (url, method) = (url.parse().unwrap(), Method::GET);
        let (headers, body) = Default::default();
        let call =
            Self { proxy, trusted, url, method, headers, body, credentials: None, http2: false };
        call.agent("OtterBot/2.0")
    }

    pub fn method(self, method: &str) -> Self {
        Self { method: method.parse().unwrap(), ..self }
    }

    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.headers.append(name.parse::<HeaderName>().unwrap(), value.parse().unwrap());
        self
    }

    pub fn agent(mut self, user_agent: &str) -> Self {
        self.headers.remove("user-agent");
        self.header("user-agent", user_agent)
    }

    pub fn body(self, body: impl Into<Bytes>) -> Self {
        Self { body: body.into(), ..self }
    }

    pub fn sign_in(self, name: &str, password: &str) -> Self {
        let encoded = BASE64_STANDARD.encode(format!("{name}:{password}"));
        Self { credentials: Some(format!("Basic {encoded}")), ..self }
    }

    pub fn http2(self, http2: bool) -> Self {
        Self { http2, ..self }
    }

    /// Trusts this CA in place of the gate's.
    pub fn trusting(self, trusted: PathBuf) -> Self {
        Self { trusted, ..self }
    }

    /// Sends CONNECT, and gives the head of the answer with the stream.
    pub async fn connect(&self) -> (String, TcpStream) {
        let mut stream = TcpStream::connect(self.proxy).await.unwrap();
        let authority = self.url.authority().unwrap();
        let mut request = format!("CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n");
        request.extend(self.credentials.iter().map(|it| format!("Proxy-Authorization: {it}\r\n")));
        stream.write_all(format!("{request}\r\n").as_bytes()).await.unwrap();
        (read_head(&mut stream).await, stream)
    }

    /// CONNECT, then a TLS handshake that asks for `name`.
    pub async fn tls_as(&self, name: &str) -> std::io::Result<TlsStream<TcpStream>> {
        let (answer, stream) = self.connect().await;
        assert!(answer.starts_with("HTTP/1.1 200"), "{answer}");
        let mut roots = rustls::RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(&self.trusted).unwrap()).unwrap();
        let mut config = rustls::ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        config.alpn_protocols = vec![if self.http2 { "h2" } else { "http/1.1" }.into()];
        let name = ServerName::try_from(name.trim_matches(['[', ']']).to_owned()).unwrap();
        TlsConnector::from(Arc::new(config)).connect(name, stream).await
    }

    pub async fn tls(&self) -> TlsStream<TcpStream> {
        self.tls_as(self.url.host().unwrap()).await.unwrap()
    }

    /// Gives the response with its body still to come.
    pub async fn stream(mut self) -> hyper::Result<Response<Incoming>> {
        if !self.http2 && !self.headers.contains_key("host") {
            let authority = self.url.authority().unwrap().to_string();
            self = self.header("host", &authority);
        }
        if self.url.scheme_str() == Some("https") {
            let tls = self.tls().await;
            if !self.http2 {
                self.url = self.url.path_and_query().unwrap().clone().into();
            }
            return self.send(tls).await;
        }
        if let Some(credentials) = self.credentials.take() {
            self = self.header("proxy-authorization", &credentials);
        }
        let stream = TcpStream::connect(self.proxy).await.unwrap();
        self.send(stream).await
    }

    /// Like awaiting the call, but a broken connection is a result.
    pub async fn attempt(self) -> hyper::Result<Reply> {
        let (head, body) = self.stream().await?.into_parts();
        let body = body.collect().await?;
        let trailers = body.trailers().cloned().unwrap_or_default();
        Ok(Reply {
            status: head.status.into(),
            headers: head.headers,
            body: body.to_bytes(),
            trailers,
        })
    }

    async fn send(
        self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) -> hyper::Result<Response<Incoming>> {
        let mut request = Request::new(Full::new(self.body));
        (*request.method_mut(), *request.uri_mut()) = (self.method, self.url);
        *request.headers_mut() = self.headers;
        if self.http2 {
            let (mut sender, connection) =
                http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await?;
            tokio::spawn(connection);
            return sender.send_request(request).await;
        }
        let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        sender.send_request(request).await
    }
}

impl IntoFuture for Call {
    type Output = Reply;
    type IntoFuture = Pin<Box<dyn Future<Output = Reply> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async { timeout(PATIENCE, self.attempt()).await.unwrap().unwrap() })
    }
}

impl Reply {
    /// Empty if there is none.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    /// The status, and the gate's reason if it refused.
    pub fn outcome(&self) -> (u16, &str) {
        (self.status, self.header("crawlgate-reason"))
    }
}

/// Reads up to the empty line that ends a head, or to the end of the stream, and no further.
pub async fn read_head(stream: &mut (impl AsyncRead + Unpin)) -> String {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        let Ok(byte) = timeout(PATIENCE, stream.read_u8()).await.unwrap() else { break };
        head.push(byte);
    }
    String::from_utf8_lossy(&head).into_owned()
}
