//! TLS handshakes with clients that failed.

use serde::Serialize;

/// A client's TLS handshake with the gate failed, so none of its requests was seen.
#[derive(Clone, Debug, Serialize)]
pub struct HandshakeFailed<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client: Option<&'a str>,
    pub peer: &'a str,
    /// The site that the client wanted, or else the address that it dialled.
    pub host: &'a str,
    pub port: u16,
    pub cause: HandshakeCause,
    /// The cause in words.
    pub error: &'a str,
    /// What to do, if the client may have rejected the gate's certificate.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hint: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum HandshakeCause {
    Alert,
    Closed,
    /// The client hung up just after the handshake.
    NoRequest,
    Timeout,
    ServerName,
    Protocol,
}

impl HandshakeCause {
    pub const ALL: [Self; 6] = [
        Self::Alert,
        Self::Closed,
        Self::NoRequest,
        Self::Timeout,
        Self::ServerName,
        Self::Protocol,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Alert => "alert",
            Self::Closed => "closed",
            Self::NoRequest => "no_request",
            Self::Timeout => "timeout",
            Self::ServerName => "server_name",
            Self::Protocol => "protocol",
        }
    }
}
