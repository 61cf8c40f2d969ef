//! Sites whose names rustls does not take.

use std::fs;
use std::process::Stdio;

use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

use super::{Case, Expected, compare, row};

#[tokio::test]
#[ignore = "needs curl and openssl"]
async fn a_hyphen_at_the_end_of_a_label_is_a_stated_limit() {
    let limit = || Expected::Limit(None, "a label starts or ends with a hyphen");
    compare([
        row("a label that ends with a hyphen", limit(), || openssl_site("otter-.site.test")),
        row("a label that starts with a hyphen", limit(), || openssl_site("www.-otter.test")),
    ])
    .await;
}

/// The tests' own sites use rustls, and so would refuse the direct request too.
async fn openssl_site(host: &str) -> Case {
    let (dir, own) = (TempDir::new().unwrap(), rcgen::generate_simple_self_signed([]).unwrap());
    let pem = own.cert.pem() + &own.signing_key.serialize_pem();
    fs::write(dir.path().join("server.pem"), pem).unwrap();
    let mut server = Command::new("openssl")
        .args(["s_server", "-www", "-accept", "127.0.0.1:0", "-cert", "server.pem"])
        .current_dir(&dir)
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(server.stdout.take().unwrap()).lines();
    let port = loop {
        let line = lines.next_line().await.unwrap().expect("openssl listens");
        if let Some(port) = line.strip_prefix("ACCEPT 127.0.0.1:") {
            break port.to_owned();
        }
    };
    Case {
        url: format!("https://{host}:{port}/"),
        direct_args: vec!["--insecure".into()],
        guard: Some(Box::new((server, lines, dir))),
        ..Case::default()
    }
}
