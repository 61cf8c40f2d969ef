//! Capture: what a command opens directly to a web port goes to the gate, and nothing else changes.

use std::io::ErrorKind;
use std::net::UdpSocket;

use super::internet::{ADDRESS, ADDRESS_V6, Internet, lines};
use super::{stderr, stdout};
use crate::crawlers::{PROGRAMS, search_path};
use crate::isolate::STRANGER;
use crate::support::{Server, reply};

const REFUSED: &str = "403 robots_disallowed";
/// Fetches a disallowed page with a socket that `prepare` has set up, and prints the status.
const RAW_CLIENT: &str = r#"
import select, socket
def fetch(address, family=socket.AF_INET, prepare=lambda s: None):
    with socket.socket(family) as s:
        prepare(s)
        s.connect((address, 80))
        assert address.endswith(s.getpeername()[0]) and s.getpeername()[1] == 80, s.getpeername()
        s.sendall(b"GET /private HTTP/1.1\r\nHost: a.test\r\n\r\n")
        print(s.recv(12)[9:].decode())
        return s.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
"#;
/// `deny.py NUMBER COMMAND…` runs a command for which one system call fails, as in a container.
const DENY: &str = r#"
import ctypes, os, struct, sys
steps = [(0x20, 0, 0, 0), (0x15, 0, 1, int(sys.argv[1])), (6, 0, 0, 0x50001), (6, 0, 0, 0x7fff0000)]
program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *it) for it in steps))
prctl = ctypes.CDLL(None).prctl
assert prctl(38, 1, 0, 0, 0) == 0
assert prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(program)), 0, 0) == 0
os.execvp(sys.argv[2], sys.argv[2:])
"#;

#[tokio::test]
#[ignore = "needs root, ip and the clients that tests/crawlers/install.sh installs"]
async fn clients_that_know_no_proxy_are_refused_with_no_flag_and_no_privilege() {
    for client in [
        "python $PROGRAMS/crawl.py aiohttp",
        "python $PROGRAMS/crawl.py urllib3",
        "python $PROGRAMS/crawl.py trafilatura",
        "node $PROGRAMS/crawl.mjs",
        "./crawl -direct",
    ] {
        let internet = Internet::new("").await;
        let links = r#"<html><a href="/open">open</a> <a href="/private">private</a></html>"#;
        internet.https.set("/", reply(200, links));
        let build = if client.starts_with("./") { "go build $PROGRAMS/crawl.go" } else { "" };
        let script = format!("{build}\ncrawlgate run -- {client} https://a.test/");
        let said = with_clients(&internet, &script);
        assert_eq!(internet.https.paths(), ["/", "/open"], "{client}: {said}");
        assert!(said.contains("crawlgate: 2 allowed, 1 refused\n"), "{client}: {said}");
    }
}

#[tokio::test]
#[ignore = "needs root, ip, redis-server and the clients that tests/crawlers/install.sh installs"]
async fn a_spider_writes_to_redis_with_and_without_isolation() {
    let (internet, redis) = (Internet::new("").await, Server::start().await);
    internet.namespace.forward(6379, redis.port);
    internet.https.set(
        "/",
        reply(200, r#"<a href="/open">a</a><a href="/private">b</a>"#)
            .header("content-type", "text/html"),
    );
    for (flags, host, note) in [
        ("", "localhost", "  127.0.0.1:6379 (1)\n"),
        ("", "db.test", "name its port with --port;"),
        ("--isolate --passthrough localhost:6379", "localhost", "(1 passed through), 1 refused"),
        ("--isolate --passthrough db.test:6379", "db.test", "(1 passed through), 1 refused"),
    ] {
        let said = with_clients(
            &internet,
            &format!(
                "crawlgate run {flags} -- scrapy runspider $PROGRAMS/redis_spider.py --nolog \
                 -a url=https://a.test/ -a redis=redis://:hunter2@{host}:6379"
            ),
        );
        assert!(said.contains(note), "{flags}: {said}");
        let stored: Option<String> = redis.query(&["LPOP", "pages"]);
        assert_eq!(stored.as_deref(), Some("page /open"), "{flags}: {said}");
    }
    assert_eq!(internet.https.count("/private"), 0);
}

#[tokio::test]
#[ignore = "needs root, ip and curl"]
async fn web_ports_are_captured_and_the_rest_is_counted() {
    let internet = Internet::new("").await;
    let calls = format!(
        "direct http://a.test/open; direct http://a.test/private; direct https://a.test/private
        direct -g --connect-to ::[{ADDRESS_V6}]: https://a.test/private
        direct --tcp-fastopen http://a.test/private; proxied http://a.test/private
        direct http://a.test:8080/private/1; direct http://a.test:8080/private/2
        direct http://127.0.0.1/private/3"
    );
    let (got, said) = internet.sh(&format!("crawlgate run -- sh fetch '{calls}'"));
    assert_eq!(lines(&got), [&["200"][..], &[REFUSED; 5], &["200"; 3]].concat());
    let others = format!(
        "Other connections, not checked: 3\n  {ADDRESS}:8080 (2)\n  127.0.0.1:80 (1)\n  Hint: "
    );
    assert!(said.contains("1 allowed, 5 refused") && said.contains(&others), "{said}");
    assert!(said.contains("--port 8080") && said.contains("--isolate"), "{said}");

    let (got, said) =
        internet.sh("crawlgate run --port 8080 -- sh fetch direct http://a.test:8080/private");
    assert!(lines(&got) == [REFUSED] && !said.contains("not checked"), "{got}{said}");
    let (got, _) =
        internet.sh("crawlgate run --no-capture -- sh fetch direct http://a.test/private/4");
    assert_eq!(lines(&got), ["200"]);
    assert_eq!(internet.http.count("/private") + internet.https.count("/private"), 0);
}

#[tokio::test]
#[ignore = "needs root, ip and python3"]
async fn every_kind_of_socket_is_captured_and_keeps_its_options() {
    let internet = Internet::new("").await;
    internet.write("deny.py", DENY);
    let cases = format!(
        r#"{RAW_CLIENT}
import threading
keep_alive = lambda s: s.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
print(fetch("{ADDRESS}", prepare=keep_alive))
fetch("{ADDRESS}", prepare=lambda s: s.settimeout(60))
fetch("{ADDRESS}", prepare=lambda s: s.bind(("{ADDRESS}", 0)))
fetch("{ADDRESS}", prepare=lambda s: s.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo"))
fetch("::ffff:{ADDRESS}", socket.AF_INET6)
fetch("{ADDRESS_V6}", socket.AF_INET6, lambda s: s.setsockopt(41, socket.IPV6_V6ONLY, 1))
fetch("{ADDRESS_V6}", socket.AF_INET6, lambda s: s.bind(("{ADDRESS_V6}", 0)))
threading.Thread(target=fetch, args=["{ADDRESS}"]).start()"#
    );
    internet.write("cases.py", &cases);
    let pidfd_getfd = nix::libc::SYS_pidfd_getfd;
    // Where a container denies that call, the socket is swapped, which loses its options.
    for (container, keep_alive) in
        [(String::new(), "1"), (format!("python3 deny.py {pidfd_getfd}"), "0")]
    {
        let (got, said) = internet.sh(&format!("{container} crawlgate run -- python3 cases.py"));
        assert_eq!(lines(&got), [&["403", keep_alive][..], &["403"; 7]].concat(), "{said}");
    }
    assert!(internet.http.paths().is_empty());
}

#[tokio::test]
#[ignore = "needs root, ip and python3"]
async fn quic_fast_open_and_io_uring_are_no_way_round_and_other_udp_passes() {
    let internet = Internet::new("").await;
    let [quic, dns] =
        [443, 53].map(|port| internet.namespace.enter(|| UdpSocket::bind(("::", port))).unwrap());
    let program = format!(
        r#"
import ctypes, errno, socket, struct
libc = ctypes.CDLL(None, use_errno=True)
def checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), "")
def sendmmsg(s, to):
    name = ctypes.create_string_buffer(struct.pack("H", 2) + struct.pack("!H", to[1]) + socket.inet_aton(to[0]), 16)
    checked(libc.sendmmsg(s.fileno(), struct.pack("PI52x", ctypes.addressof(name), 16), 1, 0))
def attempt(call, *arguments):
    try:
        call(*arguments)
        print("ok")
    except OSError as error:
        print(errno.errorcode[error.errno])
udp = lambda family=socket.AF_INET: socket.socket(family, socket.SOCK_DGRAM)
for port in 443, 53:
    to = ("{ADDRESS}", port)
    attempt(lambda s: (s.connect(to), s.send(b"q")), udp())
    attempt(udp().sendto, b"q", to)
    attempt(udp().sendmsg, [b"q"], [], 0, to)
    attempt(sendmmsg, udp(), to)
    attempt(udp(socket.AF_INET6).sendto, b"q", ("{ADDRESS_V6}", port))
attempt(udp().connect, ("{ADDRESS}", 80))
attempt(socket.socket().sendto, b"GET /private HTTP/1.0\r\n\r\n", socket.MSG_FASTOPEN, ("{ADDRESS}", 80))
attempt(lambda: checked(libc.syscall(425, 1, ctypes.create_string_buffer(120))))"#
    );
    internet.write("udp.py", &program);
    let (got, said) = internet.sh("crawlgate run -- python3 udp.py");
    let expected = [&["ENETUNREACH"; 5][..], &["ok"; 6], &["ENOTSUP", "ENOSYS"]].concat();
    assert_eq!(lines(&got), expected);
    assert!(!said.contains("not checked"), "{said}");
    (0..5).for_each(|_| _ = dns.recv(&mut [0]).unwrap());
    quic.set_nonblocking(true).unwrap();
    assert_eq!(quic.recv(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[tokio::test]
#[ignore = "needs root, ip and python3"]
async fn the_commands_own_servers_work_on_any_address() {
    let program = format!(
        r#"
import socket
for family, address in (socket.AF_INET, ("{ADDRESS}", 0)), (socket.AF_UNIX, "socket"):
    server, client = socket.socket(family), socket.socket(family)
    server.bind(address), server.listen()
    client.connect(server.getsockname())
    client.sendmsg([b"heard"])
    print(server.accept()[0].recv(5).decode())"#
    );
    let internet = Internet::new("").await;
    internet.write("server.py", &program);
    assert_eq!(internet.sh("crawlgate run -- python3 server.py").0, "heard\nheard\n");
}

#[tokio::test]
#[ignore = "needs root, ip and curl"]
async fn an_orphan_is_captured_and_after_the_run_keeps_all_but_the_web() {
    let internet = Internet::new("").await;
    let calls = "direct http://a.test/private; direct http://a.test:8080/open";
    internet.write(
        "orphan",
        &format!("for turn in 1 2; do cat go$turn; sh fetch '{calls}' > done$turn; done"),
    );
    let (got, _) = internet.sh("mkfifo go1 go2 done1 done2
        crawlgate run -- sh -c 'setsid -f sh orphan >/dev/null 2>&1; : > go1; cat done1'
        : > go2; cat done2");
    assert_eq!(lines(&got), [REFUSED, "200", "000 exit 7", "200"]);
}

#[tokio::test]
#[ignore = "needs root, ip, curl and python3"]
async fn where_capture_is_forbidden_the_run_says_so_and_goes_on_with_the_variables() {
    let internet = Internet::new("").await;
    internet.write("deny.py", DENY);
    for call in [nix::libc::SYS_seccomp, nix::libc::SYS_process_vm_readv] {
        let command = "sh fetch 'echo started >&2; proxied http://a.test/private'";
        let (got, said) =
            internet.sh(&format!("python3 deny.py {call} crawlgate run -- {command}"));
        assert_eq!(lines(&got), [REFUSED]);
        let said = lines(&said);
        assert!(
            said[0].contains("capture is not possible here") && said[1] == "started",
            "{said:?}"
        );
        assert!(
            said[2..].iter().any(|line| line.starts_with("Direct connections were not captured")),
            "{said:?}"
        );
    }
}

#[tokio::test]
#[ignore = "needs root, ip and python3"]
async fn a_process_that_cannot_be_looked_into_is_reported_even_when_quiet() {
    let internet = Internet::new("").await;
    let undumpable = "import ctypes; ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)";
    internet.write("hidden.py", &format!("{RAW_CLIENT}{undumpable}\nfetch('{ADDRESS}')"));
    let (_, said) = internet.sh("crawlgate run --quiet -- python3 hidden.py");
    assert!(said.contains("did not let capture see 1 of the command's connections"), "{said}");
}

#[tokio::test]
#[ignore = "needs root, ip and python3"]
async fn a_suspended_run_does_not_hold_up_the_commands_other_connections() {
    let program = r#"
import os, signal, socket
run = int(open(f"/proc/{os.getppid()}/stat").read().split()[3])
os.kill(run, signal.SIGSTOP)
signal.signal(signal.SIGALRM, lambda *_: (os.kill(run, signal.SIGCONT), os._exit(1)))
signal.alarm(60)
server = socket.create_server(("127.0.0.1", 0))
for _ in range(2000):
    socket.create_connection(server.getsockname()).close()
    server.accept()[0].close()
os.kill(run, signal.SIGCONT)
print("done")"#;
    let internet = Internet::new("").await;
    internet.write("busy.py", program);
    assert_eq!(internet.sh("crawlgate run -- python3 busy.py").0, "done\n");
}

#[tokio::test]
#[ignore = "needs root, ip and curl"]
async fn a_captured_connection_that_is_not_for_a_site_is_named() {
    let internet = Internet::new("").await;
    let (_, said) =
        internet.sh("crawlgate run -- sh fetch proxied --proxy b.test:80 https://a.test/");
    assert!(said.contains(&format!("refused a direct connection to {ADDRESS}:80")), "{said}");
    assert!(internet.http.seen().is_empty());
}

#[cfg(target_arch = "x86_64")]
#[tokio::test]
#[ignore = "needs root, ip, a C compiler and a kernel that runs 32-bit programs"]
async fn a_32_bit_program_is_captured_by_either_of_its_calls() {
    let program = r#"
static int call(int number, int a, const void *b, int c) {
    __asm__ volatile("int $0x80" : "+a"(number) : "b"(a), "c"(b), "d"(c) : "memory");
    return number;
}
static const char request[] = "GET /private HTTP/1.1\r\nHost: a.test\r\n\r\n";
static const unsigned char site[16] = {2, 0, 0, 80, ADDRESS};
void _start(void) {
    for (int by_socketcall = 0; by_socketcall < 2; by_socketcall++) {
        char answer[13];
        int socket = call(359, 2, (void *)1, 0), arguments[] = {socket, (int)site, 16};
        by_socketcall ? call(102, 3, arguments, 0) : call(362, socket, site, 16);
        call(4, socket, request, sizeof request - 1);
        call(4, 1, answer, call(3, socket, answer, sizeof answer));
    }
    call(1, 0, 0, 0);
}"#;
    let internet = Internet::new("").await;
    internet.write("old.c", &program.replace("ADDRESS", &ADDRESS.replace('.', ",")));
    let (got, _) = internet
        .sh("cc -m32 -nostdlib -static -fno-stack-protector -o old old.c; crawlgate run -- ./old");
    assert_eq!(got, "HTTP/1.1 403 ".repeat(2));
}

/// Runs a script with the installed clients, and returns its stderr. The user has no privileges,
/// but can read root's files, among which the clients may be.
fn with_clients(internet: &Internet, script: &str) -> String {
    std::os::unix::fs::chown(internet.gate.path(""), Some(0), Some(0)).unwrap();
    let launcher = format!("unshare --map-user {STRANGER} --map-group {STRANGER}");
    let output = internet.output(
        &launcher,
        &search_path(""),
        &format!("PROGRAMS='{PROGRAMS}'; export PYTHONDONTWRITEBYTECODE=1\n{script}"),
    );
    assert!(output.status.success(), "{script}\n{}{}", stdout(&output), stderr(&output));
    stderr(&output)
}
