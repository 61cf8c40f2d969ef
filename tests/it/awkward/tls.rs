//! Sites with unusual or old TLS.

use std::process::Stdio;
use std::{fs, io};

use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{ChildStdin, ChildStdout, Command};

use super::{Case, Expected, compare, row};
use crate::site_tls::pki::{TlsSite, ca, leaf};
use crate::support::{Site, reply};

const P256: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-256";
const P521: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-521";
const RSA: &str = "-newkey rsa:2048";
/// Without a configuration, and without these, `openssl req` makes X.509 version 1.
const AS_SITE: &str = "-addext subjectAltName=DNS:a.test";
const AS_CA: &str = "-addext subjectAltName=DNS:a.test -addext basicConstraints=critical,CA:TRUE";
const ANY_CIPHER: &str = "ALL:@SECLEVEL=0";

/// `openssl s_server` with a self-signed certificate, which both curl and the gate are given.
async fn openssl_site(certificate: &[&str], server: &str) -> Case {
    let dir = TempDir::new().unwrap();
    fs::write(dir.path().join("robots.txt"), "User-agent: *\nDisallow: /private\n").unwrap();
    fs::write(dir.path().join("page"), "the page").unwrap();
    let openssl = |args: String| {
        let mut command = Command::new("openssl");
        command.args(args.split(' ')).current_dir(&dir).stderr(Stdio::null()).kill_on_drop(true);
        command
    };
    let request = "req -x509 -config /dev/null -nodes -subj /CN=a.test -keyout key -out cert";
    let made = openssl(format!("{request} {}", certificate.join(" "))).status().await;
    assert!(made.expect("openssl is installed").success());

    let mut serve = openssl(format!("s_server -accept 127.0.0.1:0 -key key -cert cert {server}"));
    let mut process = serve.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
    let port = loop {
        let line = lines.next_line().await.unwrap().expect("s_server starts");
        if let Some(port) = line.strip_prefix("ACCEPT 127.0.0.1:") {
            break port.to_owned();
        }
    };
    tokio::spawn(renegotiate_before_answering(lines, process.stdin.take().unwrap()));
    let cert = dir.path().join("cert").display().to_string();
    Case {
        url: format!("https://a.test:{port}/page"),
        settings: format!("upstream.ca_file = '{cert}'"),
        direct_args: ["--cacert", &cert, "--ciphers", ANY_CIPHER, "--tlsv1.0"]
            .map(Into::into)
            .into(),
        guard: Some(Box::new((process, dir))),
        ..Case::default()
    }
}

/// Plays the site for an `s_server -msg`. One with `-WWW` shows no request, and answers by itself.
async fn renegotiate_before_answering(
    mut shown: Lines<BufReader<ChildStdout>>,
    mut typed: ChildStdin,
) -> io::Result<()> {
    let mut is_asked = false;
    while let Some(line) = shown.next_line().await? {
        if line.contains("GET /page") {
            is_asked = true;
            typed.write_all(b"r\n").await?;
        } else if is_asked && line.starts_with(">>>") && line.ends_with("Finished") {
            typed.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\npage").await?;
        }
    }
    Ok(())
}

/// curl fetches no intermediate, so it is given the one that a browser would fetch.
async fn leaf_alone() -> Case {
    let (root, server) = (ca("root").self_signed(), Site::http("").await);
    let intermediate = ca("intermediate").signed_by(&root);
    server.set("/ca", reply(200, intermediate.der()));
    let site = TlsSite::start(&[&leaf().aia(&[&server.url("/ca")]).signed_by(&intermediate)]).await;

    let dir = TempDir::new().unwrap();
    let [for_gate, for_curl] = ["root", "both"].map(|it| dir.path().join(it).display().to_string());
    fs::write(&for_gate, root.signed.pem()).unwrap();
    fs::write(&for_curl, root.signed.pem() + &intermediate.signed.pem()).unwrap();
    Case {
        url: site.url("/"),
        settings: format!("upstream.ca_file = '{for_gate}'"),
        direct_args: vec!["--cacert".into(), for_curl],
        guard: Some(Box::new(dir)),
        ..Case::default()
    }
}

async fn insecure(certificate: &[&str], server: &str) -> Case {
    let mut case = openssl_site(certificate, server).await;
    case.settings = "site = [{ hosts = 'a.test', insecure = 'a lab device' }]".into();
    case.direct_args.push("--insecure".into());
    case
}

#[tokio::test]
#[ignore = "needs curl and openssl"]
async fn sites_with_unusual_certificates_lose_no_page() {
    let page = |name, certificate: &'static [&'static str], server| {
        row(name, Expected::Page, move || openssl_site(certificate, server))
    };
    compare([
        row("the leaf alone, with an AIA URL", Expected::Page, leaf_alone),
        page("TLS 1.2 with a P-521 key", &[P521, AS_SITE], "-WWW -tls1_2"),
        page("TLS 1.3 with a P-521 key", &[P521, AS_SITE], "-WWW -tls1_3"),
        page("TLS 1.2 with only the group P-521", &[RSA, AS_SITE], "-WWW -tls1_2 -groups P-521"),
        page("TLS 1.3 with only the group P-521", &[P256, AS_SITE], "-WWW -tls1_3 -groups P-521"),
        page("CA:TRUE, in ca_file", &[P256, AS_CA], "-WWW"),
        page("X.509 version 1, in ca_file", &[P256], "-WWW"),
        page("X.509 version 1, in ca_file, with TLS 1.2", &[P256], "-WWW -tls1_2"),
        row("insecure, with a short key and SHA-1", Expected::Page, || {
            insecure(&["-newkey rsa:1024 -sha1"], "-WWW -cipher ALL:@SECLEVEL=0")
        }),
    ])
    .await;
}

#[tokio::test]
#[ignore = "needs curl and openssl"]
async fn sites_with_old_tls_meet_stated_limits() {
    let limit = |name, words, key: &'static str, server| {
        let start = move || async move { openssl_site(&[key, AS_SITE], server).await };
        row(name, Expected::Limit(Some(502), words), start)
    };
    compare([
        limit("CBC", "CBC ciphers", P256, "-WWW -tls1_2 -cipher ECDHE-ECDSA-AES128-SHA"),
        limit(
            "RSA key exchange",
            "RSA key exchange",
            RSA,
            "-WWW -tls1_2 -cipher AES128-GCM-SHA256",
        ),
        limit("TLS 1.0", "TLS below 1.2", P256, "-WWW -tls1 -cipher ALL:@SECLEVEL=0"),
        limit("TLS 1.1", "TLS below 1.2", P256, "-WWW -tls1_1 -cipher ALL:@SECLEVEL=0"),
        row("renegotiation", Expected::Limit(Some(502), "TLS renegotiation"), async || {
            let mut case = openssl_site(&[P256, AS_SITE], "-msg -tls1_2").await;
            case.settings += "\nsite = [{ hosts = 'a.test', exempt = 'it answers only the page' }]";
            case
        }),
    ])
    .await;
}
