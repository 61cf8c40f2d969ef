use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::{fs, io};

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, KeyUsagePurpose,
};
use rustls::crypto::CryptoProvider;
use rustls::crypto::aws_lc_rs::kx_group;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, ClientConnection, NamedGroup, RootCertStore, ServerConfig};
use tempfile::{TempDir, tempdir};
use time::{Duration, OffsetDateTime};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::{TlsAcceptor, TlsConnector};
use x509_parser::parse_x509_certificate;

use super::crypto::provider;
use super::*;
use crate::config::Settings;
use crate::target::Host;

const OURS: &str = "state_dir = '.'";
const THEIRS: &str = "state_dir = 'state'\n[tls]\nca_cert = 'ca.pem'\nca_key = 'ca.key'";

fn open(dir: &TempDir, settings: &str) -> Result<Authority, Error> {
    Authority::open(&Settings::parse(settings, dir.path()).unwrap())
}

pub(super) fn new_authority() -> (TempDir, Authority) {
    let dir = tempdir().unwrap();
    let authority = open(&dir, OURS).unwrap();
    (dir, authority)
}

fn host(text: &str) -> Host {
    text.parse().unwrap()
}

fn ca_params(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params
}

fn with_pair(certificate: impl AsRef<[u8]>, key: impl AsRef<[u8]>) -> TempDir {
    let dir = tempdir().unwrap();
    fs::write(dir.path().join("ca.pem"), certificate).unwrap();
    fs::write(dir.path().join("ca.key"), key).unwrap();
    dir
}

fn trusting(roots: &Path, provider: Arc<CryptoProvider>) -> ClientConfig {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(pem::certificates(roots, "").unwrap());
    let builder = ClientConfig::builder_with_provider(provider);
    let builder = builder.with_safe_default_protocol_versions().unwrap();
    builder.with_root_certificates(store).with_no_client_auth()
}

fn site_client(ca_file: Option<&Path>) -> ClientConfig {
    let verifier = Verifier::new(TrustedRoots::load(ca_file).unwrap(), Arc::default());
    client_config(Arc::new(verifier)).unwrap()
}

async fn handshake(
    server: Arc<ServerConfig>,
    client: ClientConfig,
    name: &str,
) -> io::Result<ClientConnection> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let socket = TcpStream::connect(listener.local_addr()?).await?;
    let accepted = TlsAcceptor::from(server).accept(listener.accept().await?.0);
    let name = ServerName::try_from(name.to_owned()).unwrap();
    let (_, client) =
        tokio::join!(accepted, TlsConnector::from(Arc::new(client)).connect(name, socket));
    Ok(client?.into_inner().1)
}

/// The chain that a client which trusts only `roots` is shown, and accepts.
async fn chain(authority: &Authority, roots: &Path, name: &str) -> Vec<CertificateDer<'static>> {
    let server = authority.server_config(&host(name)).unwrap();
    let client = handshake(server, trusting(roots, provider()), name).await.unwrap();
    client.peer_certificates().unwrap().to_vec()
}

#[tokio::test]
async fn every_kind_of_host_gets_a_short_lived_leaf_with_its_own_serial_and_not_the_cas_key() {
    let (_dir, authority) = new_authority();
    let long = format!("{0}.{0}.test", "a".repeat(63));
    let mut serials = HashSet::new();
    for name in ["a.test", "localhost", "my_host.test", &long, "127.0.0.1", "::1"] {
        let chain = chain(&authority, authority.path(), name).await;
        assert_eq!(pem::encode(&chain[1]), authority.pem());
        let [leaf, ca] = [0, 1].map(|n| parse_x509_certificate(&chain[n]).unwrap().1);
        assert_ne!(leaf.public_key().raw, ca.public_key().raw);
        assert!(leaf.validity().time_to_expiration().unwrap() <= Duration::days(7));
        assert!(serials.insert(leaf.raw_serial().to_vec()));
    }
}

#[tokio::test]
async fn the_client_accepts_a_site_only_with_its_root_and_its_name() {
    let (_dir, authority) = new_authority();
    let site = authority.server_config(&host("a.test")).unwrap();
    let (root, none) = (Some(authority.path()), None);
    for (roots, name, valid) in
        [(root, "a.test", true), (root, "b.test", false), (none, "a.test", false)]
    {
        let result = handshake(site.clone(), site_client(roots), name).await;
        assert_eq!(result.is_ok(), valid, "{name}");
    }
}

#[tokio::test]
async fn a_client_that_prefers_a_costly_group_gets_a_cheap_one_and_h2() {
    let (_dir, authority) = new_authority();
    let kx_groups = vec![kx_group::SECP384R1, kx_group::X25519];
    let mut client =
        trusting(authority.path(), CryptoProvider { kx_groups, ..(*provider()).clone() }.into());
    client.alpn_protocols = vec![b"http/1.1".into(), b"h2".into()];
    let server = authority.server_config(&host("a.test")).unwrap();
    let client = handshake(server, client, "a.test").await.unwrap();
    assert_eq!(client.negotiated_key_exchange_group().unwrap().name(), NamedGroup::X25519);
    assert_eq!(client.alpn_protocol(), Some(&b"h2"[..]));
}

#[tokio::test]
async fn both_keys_are_p256_and_the_gate_chooses_aes_128() {
    let (_dir, authority) = new_authority();
    let client = trusting(authority.path(), rustls::crypto::aws_lc_rs::default_provider().into());
    let server = authority.server_config(&host("a.test")).unwrap();
    let client = handshake(server, client, "a.test").await.unwrap();
    let suite = client.negotiated_cipher_suite().unwrap().suite();
    assert_eq!(suite, rustls::CipherSuite::TLS13_AES_128_GCM_SHA256);
    let bits =
        |der| parse_x509_certificate(der).unwrap().1.public_key().parsed().unwrap().key_size();
    let chain = client.peer_certificates().unwrap();
    assert_eq!([bits(&chain[0]), bits(&chain[1])], [256, 256]);
}

#[tokio::test]
async fn old_sites_with_tls_1_2_and_only_nist_curves_are_reached() {
    let site = rcgen::generate_simple_self_signed(["a.test".into()]).unwrap();
    let dir = with_pair(site.cert.pem(), "");
    for group in [kx_group::SECP256R1, kx_group::SECP384R1, &crypto::Secp521r1] {
        let provider = CryptoProvider { kx_groups: vec![group], ..(*provider()).clone() };
        let key = site.signing_key.serialize_der().try_into().unwrap();
        let server = ServerConfig::builder_with_provider(provider.into())
            .with_protocol_versions(&[&rustls::version::TLS12])
            .and_then(|b| {
                b.with_no_client_auth().with_single_cert(vec![site.cert.der().clone()], key)
            });
        let client = site_client(Some(&dir.path().join("ca.pem")));
        let client = handshake(server.unwrap().into(), client, "a.test").await.unwrap();
        assert_eq!(client.negotiated_key_exchange_group().unwrap().name(), group.name());
    }
}

#[test]
fn a_leaf_is_reused_then_renewed_and_none_is_minted_once_the_ca_has_expired() {
    let (_dir, authority) = new_authority();
    let now = OffsetDateTime::now_utc();
    let at = |hours| authority.server_config_at(&host("a.test"), now + Duration::hours(hours));
    let first = at(0).unwrap();
    assert!(Arc::ptr_eq(&first, &at(23).unwrap()));
    let second = at(25).unwrap();
    assert!(!Arc::ptr_eq(&first, &second));
    assert!(!Arc::ptr_eq(&second, &at(-48).unwrap()), "the clock was set back");
    assert!(at(24 * 3651).unwrap_err().to_string().contains("expired on"));
}

#[test]
fn a_crash_while_the_ca_is_made_leaves_a_job_that_the_next_start_finishes() {
    let (dir, made) = new_authority();
    let path = |name| dir.path().join(name);
    fs::rename(path("ca.pem"), path("ca.pem.new")).unwrap();
    assert_eq!(open(&dir, OURS).unwrap().pem(), made.pem());

    let earlier = tempdir().unwrap();
    for name in ["ca.key.new", "ca.pem.new"] {
        fs::write(earlier.path().join(name), "-----BEGIN").unwrap();
    }
    open(&earlier, OURS).unwrap();
    assert_eq!(earlier.path().join("ca.key").metadata().unwrap().mode() & 0o777, 0o600);
}

#[test]
fn half_a_pair_is_an_error_and_is_not_replaced() {
    for (lost, kept) in [("ca.key", "ca.pem"), ("ca.pem", "ca.key")] {
        let (dir, _) = new_authority();
        let (lost, kept) = (dir.path().join(lost), dir.path().join(kept));
        let before = fs::read(&kept).unwrap();
        fs::remove_file(&lost).unwrap();

        let error = open(&dir, OURS).err().unwrap().to_string();
        assert!(error.contains("is missing; restore it, or move"), "{error}");
        assert!(!lost.exists() && fs::read(&kept).unwrap() == before);
    }
}

#[test]
fn an_unusable_pair_gets_one_line_with_the_fix_and_is_not_replaced() {
    let pair = KeyPair::generate().unwrap();
    let certificate = |change: fn(&mut CertificateParams)| {
        let mut params = ca_params("Test CA");
        change(&mut params);
        params.self_signed(&pair).unwrap().pem()
    };
    let (good, key) = (certificate(|_| ()), pair.serialize_pem());
    for (certificate, key, cause) in [
        (good.clone(), &KeyPair::generate().unwrap().serialize_pem(), "is not the key of"),
        (good.clone(), &key.replace("PRIVATE", "ENCRYPTED PRIVATE"), "is encrypted"),
        (good.clone(), &good, "holds no PEM private key"),
        (good[..200].into(), &key, "cut short"),
        (String::new(), &key, "holds no PEM certificate"),
        (certificate(|ca| ca.is_ca = IsCa::ExplicitNoCa), &key, "lacks CA:TRUE"),
        (certificate(|ca| ca.key_usages = vec![KeyUsagePurpose::CrlSign]), &key, "keyCertSign"),
        (certificate(|ca| ca.not_after = rcgen::date_time_ymd(2001, 2, 3)), &key, "on 2001-02-03"),
        (certificate(|ca| ca.not_before = rcgen::date_time_ymd(4000, 1, 1)), &key, "clock"),
        (certificate(repeat_an_attribute), &key, "repeats"),
    ] {
        let dir = with_pair(&certificate, key);
        for settings in [OURS, THEIRS] {
            let error = open(&dir, settings).err().unwrap().to_string();
            let is_one_line_with_a_fix = error.contains("; ") && !error.contains('\n');
            assert!(error.contains(cause) && is_one_line_with_a_fix, "{error}");
            assert_eq!(fs::read_to_string(dir.path().join("ca.pem")).unwrap(), certificate);
        }
    }
}

fn repeat_an_attribute(ca: &mut CertificateParams) {
    ca.distinguished_name.push(DnType::CustomDnType(vec![2, 5, 4, 3]), "a second common name");
}

#[tokio::test]
async fn the_operators_ca_works_however_it_was_saved() {
    let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P384_SHA384).unwrap();
    let certificate = ca_params("Test CA").self_signed(&key).unwrap();
    let both = certificate.pem() + &key.serialize_pem();
    let utf16 = format!("\u{feff}{both}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let saved: [Vec<u8>; 5] = [
        format!("\u{feff}{}", both.replace('\n', "\r\n")).into(),
        both.replace('\n', "\r").into(),
        format!("Bag Attributes: é\n{both}").replace('\n', "\n  ").into(),
        both.replace("-\n-", "--").into(),
        utf16,
    ];
    let der = with_pair(certificate.der(), &both);
    for dir in saved.iter().map(|file| with_pair(file, file)).chain([der]) {
        let authority = open(&dir, THEIRS).unwrap();
        assert_eq!(authority.pem(), certificate.pem());
        assert_eq!(&chain(&authority, authority.path(), "a.test").await[1], certificate.der());
    }
}

#[tokio::test]
async fn an_intermediate_is_sent_with_its_chain_and_no_leaf_outlives_it() {
    let root =
        CertifiedIssuer::self_signed(ca_params("Root"), KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate_for(&rcgen::PKCS_RSA_SHA256).unwrap();
    let mut params = ca_params("Intermediate");
    params.not_after = OffsetDateTime::now_utc() + Duration::days(2);
    let middle = params.signed_by(&key, &root).unwrap();
    let trusted = with_pair(root.pem(), "");

    for file in [middle.pem() + &root.pem(), root.pem() + &middle.pem()] {
        let authority = open(&with_pair(file, key.serialize_pem()), THEIRS).unwrap();
        let chain = chain(&authority, &trusted.path().join("ca.pem"), "a.test").await;
        assert_eq!(chain[1..], [middle.der().clone(), root.der().clone()]);
        let [leaf, ca] = [0, 1].map(|n| parse_x509_certificate(&chain[n]).unwrap().1);
        assert_eq!(leaf.validity().not_after, ca.validity().not_after);
    }
}

#[tokio::test]
#[ignore = "needs openssl"]
async fn openssl_strictly_verifies_leaves_of_our_ca_and_of_its_own_in_every_key_format() {
    let openssl = |dir: &TempDir, args: &str| {
        let mut command = std::process::Command::new("openssl");
        let output = command.args(args.split(' ')).current_dir(dir).output().unwrap();
        assert!(output.status.success(), "{args}: {output:?}");
    };
    let mut authorities = vec![new_authority()];
    for (make_key, label) in [
        ("genrsa -traditional -out ca.key 2048", "BEGIN RSA PRIVATE"),
        ("ecparam -genkey -name prime256v1 -out ca.key", "BEGIN EC PRIVATE"),
        ("genpkey -algorithm RSA -out ca.key", "BEGIN PRIVATE"),
    ] {
        let dir = tempdir().unwrap();
        openssl(&dir, make_key);
        assert!(fs::read_to_string(dir.path().join("ca.key")).unwrap().contains(label));
        openssl(
            &dir,
            "req -x509 -config /dev/null -key ca.key -out ca.pem -subj /C=NL/O=Test/CN=CA \
             -addext basicConstraints=critical,CA:TRUE -addext keyUsage=critical,keyCertSign \
             -addext subjectKeyIdentifier=hash",
        );
        let authority = open(&dir, THEIRS).unwrap();
        authorities.push((dir, authority));
    }
    for (dir, authority) in &authorities {
        for (name, kind) in [("a.test", "hostname"), ("127.0.0.1", "ip")] {
            let chain = chain(authority, authority.path(), name).await;
            fs::write(dir.path().join("leaf.pem"), pem::encode(&chain[0])).unwrap();
            let strictly = "verify -x509_strict -purpose sslserver -CAfile ca.pem";
            openssl(dir, &format!("{strictly} -verify_{kind} {name} leaf.pem"));
        }
    }
}
