//! A test's own network, `/etc` and name servers. The machine's are never touched.

#[path = "../../../src/upstream/resolver/test_server.rs"]
mod test_server;

use std::process::Command;
use std::{env, fs};

use hickory_proto::rr::RecordType;

pub use self::test_server::{NameServer, Reply};

const INSIDE: &str = "CRAWLGATE_TEST_NAMESPACE";
const SETUP: &str = r#"
    ip link set lo up
    echo crawler > /proc/sys/kernel/hostname
    mount -n -t tmpfs none /run
    mount -n -t tmpfs none /etc
    exec "$@"
"#;

/// Runs the calling test again as a process in new namespaces, and there runs `test`.
pub fn in_namespace<F: AsyncFnOnce()>(test: F) {
    if env::var_os(INSIDE).is_some() {
        assert_eq!(fs::read_dir("/etc").unwrap().count(), 0, "this is not the test's own /etc");
        write_etc("nsswitch.conf", "hosts: files dns");
        return tokio::runtime::Runtime::new().unwrap().block_on(test());
    }
    let (_crate, path) = std::any::type_name::<F>().split_once("::").unwrap();
    let output = Command::new("unshare")
        .args(["--net", "--mount", "--uts", "--propagation", "private", "sh", "-ec", SETUP, "sh"])
        .arg(env::current_exe().unwrap())
        .args(["--ignored", "--exact", path.trim_end_matches("::{{closure}}")])
        .env(INSIDE, "1")
        .output()
        .expect("unshare is installed");
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && printed.contains(" 1 passed"), "{printed}");
}

/// Replaces the file in one step, as DHCP clients do.
pub fn write_etc(name: &str, text: &str) {
    assert!(env::var_os(INSIDE).is_some());
    fs::write("/etc/new", format!("{text}\n")).unwrap();
    fs::rename("/etc/new", format!("/etc/{name}")).unwrap();
}

pub async fn name_server(
    ip: &str,
    zone: impl Fn(&str, RecordType) -> Reply + Send + Sync + 'static,
) -> NameServer {
    assert!(env::var_os(INSIDE).is_some());
    NameServer::start((ip.parse::<std::net::IpAddr>().unwrap(), 53).into(), zone).await
}
