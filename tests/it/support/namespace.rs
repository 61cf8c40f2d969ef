//! Network namespaces of a test's own. The machine's network is never touched.

use std::fs::File;
use std::net::TcpListener;
use std::os::fd::AsRawFd;
use std::process::Command;
use std::sync::LazyLock;
use std::thread;

use nix::sched::{CloneFlags, setns, unshare};
use tokio::runtime::Runtime;

/// It has no name, so it goes with its last user, however the test ends.
pub struct Namespace(File);

impl Namespace {
    pub fn new() -> Self {
        let made = thread::spawn(|| {
            unshare(CloneFlags::CLONE_NEWNET).unwrap();
            File::open("/proc/thread-self/ns/net").unwrap()
        });
        let namespace = Self(made.join().unwrap());
        // Addresses are usable at once, and every rejection is reported.
        namespace.sh("cd /proc/sys/net; echo 0 > ipv6/conf/default/accept_dad
            echo 0 > ipv4/icmp_ratemask; echo 0 > ipv6/icmp/ratelimit; ip link set lo up");
        namespace
    }

    /// Sockets and processes that `work` makes belong to this namespace.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let inside = || {
            setns(&self.0, CloneFlags::CLONE_NEWNET).unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(inside).join().unwrap())
    }

    pub fn sh(&self, script: &str) {
        let output = self.enter(|| Command::new("sh").args(["-ec", script]).output()).unwrap();
        assert!(output.status.success(), "{script}\n{}", String::from_utf8_lossy(&output.stderr));
    }

    /// Gives a server on the machine's loopback a port at every address of this namespace.
    pub fn forward(&self, port: u16, server_port: u16) {
        let listener = self.enter(|| TcpListener::bind(("::", port))).unwrap();
        // The relay has a runtime of its own, since a test may block its runtime on a command.
        static RELAYS: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());
        RELAYS.spawn(relay(listener, server_port));
    }

    /// How `ip` can refer to it.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }
}

async fn relay(listener: TcpListener, site_port: u16) {
    listener.set_nonblocking(true).unwrap();
    let listener = tokio::net::TcpListener::from_std(listener).unwrap();
    while let Ok((mut client, _)) = listener.accept().await {
        let mut site = tokio::net::TcpStream::connect(("127.0.0.1", site_port)).await.unwrap();
        tokio::spawn(async move { tokio::io::copy_bidirectional(&mut client, &mut site).await });
    }
}
