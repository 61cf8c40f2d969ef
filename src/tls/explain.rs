//! Why TLS with a site failed, in plain words.

use rustls::{AlertDescription, CertificateError, Error, PeerIncompatible, PeerMisbehaved};

use super::certificate::timestamp;
use super::verifier::{IncompleteChain, SelfSigned};
use crate::text::clipped;

pub const RENEGOTIATION: &str =
    "the site asks for TLS renegotiation, which the gate does not support";
/// What a site probably has if it shares no cipher with the gate.
pub const OLD_TLS: &str = "only ciphers such as Camellia, AES-CCM, ChaCha20 with DHE, 3DES and RC4, \
                           or TLS below 1.2, which the gate does not support";

const INSECURE: &str = "set insecure in a [[site]]";
const NAMES_SHOWN: usize = 3;
const MAX_NAME_WIDTH: usize = 80;

/// Describes the feature that the site needs and the gate lacks, if `error` has such a cause. A
/// retry would fail in the same way.
pub fn unsupported(error: &Error) -> Option<String> {
    use AlertDescription as Alert;
    Some(match error {
        _ if lacks_common_cipher(error) => no_common_cipher(OLD_TLS),
        Error::AlertReceived(Alert::ProtocolVersion)
        | Error::PeerIncompatible(PeerIncompatible::ServerDoesNotSupportTls12Or13) => {
            "the site has only TLS below 1.2, which the gate does not support".into()
        }
        Error::AlertReceived(Alert::NoRenegotiation)
        | Error::PeerMisbehaved(PeerMisbehaved::TooManyRenegotiationRequests) => {
            RENEGOTIATION.into()
        }
        Error::AlertReceived(Alert::CertificateRequired) => {
            "the site wants a client certificate, which the gate cannot present; \
             for the crawler to present it, set tunnel and on_unreachable in a [[site]]"
                .into()
        }
        _ => return None,
    })
}

/// Whether a handshake has failed as it does with a site that has none of the offered ciphers.
pub fn lacks_common_cipher(error: &Error) -> bool {
    use AlertDescription::{HandshakeFailure, InsufficientSecurity};
    matches!(
        error,
        Error::AlertReceived(HandshakeFailure | InsufficientSecurity)
            | Error::PeerMisbehaved(PeerMisbehaved::SelectedUnofferedCipherSuite)
    )
}

/// Describes a failure for which [`lacks_common_cipher`] holds. It has several possible causes, so
/// the message lists them all.
pub fn no_common_cipher(suspected: &str) -> String {
    format!(
        "the site shares no cipher with the gate: it probably has {suspected} (or else it wants a \
         client certificate, or does not serve this name)"
    )
}

/// Describes the cause of `error`, and the fix if the operator has one.
pub fn explain(error: &Error) -> String {
    if let Some(chain) = IncompleteChain::behind(error) {
        return explain(&chain.cause);
    }
    match error {
        Error::InvalidCertificate(error) => explain_certificate(error),
        Error::InvalidMessage(rustls::InvalidMessage::InvalidContentType) => {
            "the answer is not TLS; the port may serve plain HTTP".into()
        }
        Error::AlertReceived(AlertDescription::UnrecognisedName) => {
            "the site has no certificate for this name".into()
        }
        Error::AlertReceived(AlertDescription::InternalError) => {
            "the site reports an internal error; it may have no certificate for this name".into()
        }
        _ => unsupported(error).unwrap_or_else(|| error.to_string()),
    }
}

fn explain_certificate(error: &CertificateError) -> String {
    let in_ca_file = matches!(error, CertificateError::Other(other)
        if other.0.is::<SelfSigned>()
            || other.0.downcast_ref() == Some(&webpki::Error::CaUsedAsEndEntity));
    let fix = match error {
        CertificateError::UnknownIssuer => "add the issuer to upstream.ca_file, or ",
        _ if in_ca_file => "add it to upstream.ca_file, or ",
        _ => "",
    };
    format!("the site's certificate {}; to accept it, {fix}{INSECURE}", defect(error))
}

/// Completes "the site's certificate ...".
fn defect(error: &CertificateError) -> String {
    use CertificateError::*;
    match error {
        UnknownIssuer => "has an unknown issuer: the site uses a private CA, or has left out an \
                          intermediate certificate"
            .into(),
        ExpiredContext { not_after, .. } => {
            format!("(or one in its chain) expired on {}", timestamp(*not_after))
        }
        NotValidYetContext { not_before, .. } => {
            format!("(or one in its chain) is not valid until {}", timestamp(*not_before))
        }
        Expired | NotValidYet => "is not valid at any date".into(),
        NotValidForNameContext { expected, presented } => {
            format!("is not for the name {}, {}", expected.to_str(), names(presented))
        }
        BadSignature => "has a signature that does not match, or an RSA key below 2048 bits".into(),
        UnsupportedSignatureAlgorithmContext { .. }
        | UnsupportedSignatureAlgorithmForPublicKeyContext { .. } => {
            "uses a key or signature algorithm that the gate does not accept, such as SHA-1".into()
        }
        InvalidPurpose | InvalidPurposeContext { .. } => "is not meant for a TLS server".into(),
        BadEncoding => "is malformed".into(),
        Other(other) if other.0.is::<SelfSigned>() => "is self-signed".into(),
        Other(other) => match other.0.downcast_ref().and_then(webpki_defect) {
            Some(defect) => defect.into(),
            None => format!("is not valid ({other})"),
        },
        _ => format!("is not valid ({error})"),
    }
}

/// Describes the webpki errors that rustls has no name for.
fn webpki_defect(error: &webpki::Error) -> Option<&'static str> {
    use webpki::Error::*;
    Some(match error {
        CaUsedAsEndEntity => "is that of a CA",
        EndEntityUsedAsCa => "was issued by a certificate that is not a CA",
        UnsupportedCertVersion => "is older than X.509 version 3",
        UnsupportedCriticalExtension => "has a critical extension that the gate does not know",
        NameConstraintViolation => "has a name that its issuer may not certify",
        PathLenConstraintViolated | MaximumPathDepthExceeded => "has too long a chain of issuers",
        EmptyEkuExtension => "is not meant for a TLS server",
        ExtensionValueInvalid
        | InvalidSerialNumber
        | MalformedDnsIdentifier
        | MalformedExtensions
        | MalformedNameConstraint
        | SignatureAlgorithmMismatch => "is malformed",
        _ => return None,
    })
}

fn names(presented: &[String]) -> String {
    // webpki spells names as `DnsName("a.test")` and `IpAddress(::1)`.
    let bare = |name: &String| {
        let name = name.split_once('(').map_or(&**name, |(_, rest)| rest.trim_matches(['"', ')']));
        clipped(name, MAX_NAME_WIDTH).into_owned()
    };
    let shown = presented.iter().take(NAMES_SHOWN).map(bare).collect::<Vec<_>>().join(", ");
    match presented.len() {
        0 => "as it lists no alternative names".into(),
        1..=NAMES_SHOWN => format!("but for {shown}"),
        all => format!("but for {shown} and {} more", all - NAMES_SHOWN),
    }
}
