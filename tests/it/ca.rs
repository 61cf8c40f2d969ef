//! `crawlgate ca`.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Output, Stdio};

use nix::unistd::geteuid;
use tempfile::tempdir;

const BINARY: &str = env!("CARGO_BIN_EXE_crawlgate");
const NOBODY: u32 = 65534;

/// Runs under a umask that would hide everything from other users.
fn ca(binary: impl AsRef<Path>, state_dir: &Path, what: &str) -> Command {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", "umask 077; exec \"$@\"", "sh"]).arg(binary.as_ref());
    command.args(["ca", what, "--config", "/dev/null", "--state-dir"]).arg(state_dir);
    command.env_clear().stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn stdout(output: std::io::Result<Output>) -> String {
    let output = output.expect("the command starts");
    assert!(output.status.success(), "{output:?}");
    String::from_utf8_lossy(&output.stdout).into()
}

fn chmod(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).expect("the file is ours");
}

#[test]
fn a_new_ca_can_sign_only_for_tls_servers() {
    let pem = stdout(ca(BINARY, tempdir().unwrap().path(), "pem").output());
    let der = pem::parse(pem).unwrap().into_contents();
    let (_, certificate) = x509_parser::parse_x509_certificate(&der).unwrap();
    let usage = certificate.extended_key_usage().unwrap().unwrap().value;
    assert!(usage.server_auth);
    assert!(!(usage.any || usage.client_auth || usage.code_signing || usage.email_protection));
}

#[test]
fn processes_that_start_at_once_make_one_ca_whose_key_alone_is_private() {
    let temp = tempdir().unwrap();
    let dir = temp.path().join("state");
    let children = [(); 8].map(|()| ca(BINARY, &dir, "pem").spawn().unwrap());
    let printed = children.map(|child| stdout(child.wait_with_output()));

    let path = stdout(ca(BINARY, &dir, "path").output());
    let pem = fs::read_to_string(path.trim_end()).unwrap();
    assert!(pem.starts_with("-----BEGIN CERTIFICATE-----"));
    assert_eq!(printed, [&*pem; 8]);
    let modes =
        [".", "ca.pem", "ca.key"].map(|name| dir.join(name).metadata().unwrap().mode() & 0o777);
    assert_eq!(modes, [0o755, 0o644, 0o600]);
}

#[test]
fn a_user_who_can_only_read_the_certificate_gets_it() {
    let temp = tempdir().unwrap();
    let (dir, binary) = (temp.path().join("state"), temp.path().join("crawlgate"));
    let pem = stdout(ca(BINARY, &dir, "pem").output());
    // The build directory may be closed to other users. A copy written by this process could be
    // open in a child that another test is starting, and would then be too busy to run.
    stdout(Command::new("cp").arg(BINARY).arg(&binary).output());
    for (path, mode) in
        [(temp.path(), 0o755), (&binary, 0o755), (&dir.join("ca.key"), 0), (&dir, 0o555)]
    {
        chmod(path, mode);
    }
    let unprivileged = |dir: &Path, what| {
        let mut command = ca(&binary, dir, what);
        if geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command.output()
    };

    assert_eq!(stdout(unprivileged(&dir, "pem")), pem);
    assert_eq!(Path::new(stdout(unprivileged(&dir, "path")).trim_end()), dir.join("ca.pem"));

    let refused = unprivileged(&dir.join("new"), "pem").unwrap();
    let message = String::from_utf8(refused.stderr).unwrap();
    assert_eq!((refused.status.code(), message.lines().count()), (Some(2), 1));
    assert!(message.contains("cannot write to the state directory"), "{message}");
    chmod(&dir, 0o755);
}

#[test]
fn the_ca_belongs_to_the_owner_of_the_state_directory_even_if_root_makes_it() {
    let dir = tempdir().unwrap();
    if geteuid().is_root() {
        chown(&dir, Some(NOBODY), Some(NOBODY)).unwrap();
    }
    stdout(ca(BINARY, dir.path(), "pem").output());
    let owner = |name| dir.path().join(name).metadata().unwrap().uid();
    assert_eq!(["ca.key", "ca.pem", ".lock"].map(owner), [owner("."); 3]);
}
