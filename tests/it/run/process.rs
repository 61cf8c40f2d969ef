//! The command fares under `run` as it would without.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::process::{Child, Command};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::pty::{Winsize, openpty};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::{piped, read_lines, shell, stderr, stdout};
use crate::support::{Call, Gate, PATIENCE, Site};

/// It ends by itself, should a test fail.
const IDLE: &str = "set -- $(seq 1200); echo ready; for _; do sleep 0.05; done";

#[test]
fn streams_signals_limits_and_exit_codes_are_the_commands() {
    behaves_as_the_command(&[]);
    behaves_as_the_command(&["--no-capture"]);
}

#[test]
#[ignore = "needs user namespaces"]
fn the_same_holds_under_isolate() {
    behaves_as_the_command(&["--isolate"]);
}

fn behaves_as_the_command(options: &[&str]) {
    let gate = Gate::prepare("audit.path = '-'");
    passes_streams_and_exit_codes(&gate, options);
    reports_a_command_that_cannot_start(&gate, options);
    passes_signals(&gate, options);
    keeps_what_it_inherited(&gate, options);
    gives_ctrl_c_once(&gate, options);
}

fn passes_streams_and_exit_codes(gate: &Gate, options: &[&str]) {
    let mut run = piped(&mut shell(gate, options, "cat; echo aside >&2; exit 42"));
    run.stdin.as_mut().unwrap().write_all(b"in\0\xff").unwrap();
    let output = run.wait_with_output().unwrap();
    assert_eq!((output.status.code(), &*output.stdout), (Some(42), &b"in\0\xff"[..]));
    assert!(stderr(&output).starts_with("aside\ncrawlgate: "), "{output:?}");
    assert_eq!(shell(gate, options, "kill -9 $$").output().unwrap().status.code(), Some(137));
}

fn reports_a_command_that_cannot_start(gate: &Gate, options: &[&str]) {
    let folders = || gate.path("state/runs").read_dir().unwrap().count();
    let before = folders();
    for (program, code) in [("./absent", 127), ("./site-ca.pem", 126)] {
        let output = gate.command().arg("run").args(options).arg(program).output().unwrap();
        let said = stderr(&output);
        assert_eq!(output.status.code(), Some(code), "{said}");
        assert!(said.contains(program) && said.lines().count() == 1, "{said}");
    }
    assert_eq!(folders(), before);
}

fn passes_signals(gate: &Gate, options: &[&str]) {
    use Signal::*;
    let trapped = [SIGHUP, SIGINT, SIGQUIT, SIGUSR1, SIGUSR2];
    let traps = trapped.map(|it| format!("trap 'echo {it}' {};", it as i32)).concat();
    let mut run = piped(&mut shell(gate, options, &(traps + IDLE)));
    assert_eq!(read_lines(&mut run), ["ready"]);
    for signal in trapped {
        send(&run, signal);
        assert_eq!(read_lines(&mut run), [signal.as_str()]);
    }
    send(&run, SIGTERM);
    let output = run.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(143));
    assert!(stderr(&output).contains("Audit log: "), "{output:?}");
}

fn keeps_what_it_inherited(gate: &Gate, options: &[&str]) {
    // A command always begins with huge pages on, so the runner's own choice must not show.
    nix::sys::prctl::set_thp_disable(false).unwrap();
    let fields = "^(SigBlk|SigIgn|THP_enabled|Max open)";
    let probe = ["grep", "-hE", fields, "/proc/self/status", "/proc/self/limits"];
    let start = ["sh", "-c", r#"ulimit -Sn 200; trap '' HUP; exec "$@""#, "sh"];
    let mut run = gate.command();
    run.arg("run").args(options).args(probe);
    let with = stdout(&through(&start, &run).output().unwrap());
    let without = stdout(&through(&start, Command::new("env").args(probe)).output().unwrap());
    assert!(with.contains(" 200 "), "{with}");
    // glibc keeps signals 32 and 33 for itself, and ignores them in a child of posix_spawn.
    const PRIVATE: u64 = 0b11 << 31;
    let public = |line: &str| match line.split_once('\t') {
        Some((name, mask)) => {
            format!("{name} {:x}", u64::from_str_radix(mask, 16).unwrap() & !PRIVATE)
        }
        None => line.into(),
    };
    assert_eq!(
        Vec::from_iter(with.lines().map(public)),
        Vec::from_iter(without.lines().map(public))
    );
}

fn gives_ctrl_c_once(gate: &Gate, options: &[&str]) {
    let script = format!("trap 'echo interrupted' INT; trap 'exit 0' TERM; {IDLE}");
    let mut terminal = Terminal::start(&shell(gate, options, &script));
    terminal.read_until("ready");
    // Two signals that come close together count as one, so a second is kept back.
    send(&terminal.process, Signal::SIGSTOP);
    terminal.master.write_all(b"\x03").unwrap();
    terminal.read_until("interrupted");
    send(&terminal.process, Signal::SIGCONT);
    send(&terminal.process, Signal::SIGTERM);
    terminal.read_until("Audit log");
    assert_eq!(terminal.screen.matches("interrupted").count(), 1);
    assert!(terminal.process.wait().unwrap().success());
}

#[test]
fn the_command_is_told_to_end_when_run_is_killed() {
    let gate = Gate::prepare("");
    // Linux may repeat the signal, as the command passes from one dying thread to the next.
    let script = format!(r#"trap 'trap "" TERM; echo told; exit' TERM; {IDLE}"#);
    let mut run = piped(&mut shell(&gate, &[], &script));
    assert_eq!(read_lines(&mut run), ["ready"]);
    run.kill().unwrap();
    assert_eq!(stdout(&run.wait_with_output().unwrap()), "told\n");
}

#[test]
fn the_command_inherits_descriptors_and_a_survivor_does_not_keep_the_run_waiting() {
    let gate = Gate::prepare("");
    // The survivor ends when the test closes its stdin.
    let script = "cat <&3; exec 4<&0; cat <&4 >/dev/null 2>&1 &";
    let start = ["sh", "-c", r#"echo third > "$HOME/file"; exec "$@" 3< "$HOME/file""#, "sh"];
    let mut run = piped(&mut through(&start, &shell(&gate, &[], script)));
    let _stdin = run.stdin.take();
    let output = run.wait_with_output().unwrap();
    assert_eq!((output.status.code(), &*stdout(&output)), (Some(0), "third\n"));
}

#[tokio::test]
async fn a_terminal_shows_live_counts_in_a_row_that_is_given_back() {
    let (site, gate) = (Site::http("").await, Gate::prepare(""));
    let mut terminal =
        Terminal::start(&shell(&gate, &[], r#"echo "$http_proxy is it"; read line"#));
    terminal.read_until(" is it");
    let address = terminal.screen.split_once("http://").unwrap().1.split(' ').next().unwrap();
    Call::new(address.parse().unwrap(), gate.path("state/ca.pem"), &site.url("/a")).await;
    terminal.read_until("1 allowed, 0 refused, 0 waiting");
    terminal.master.write_all(b"\n").unwrap();
    terminal.read_until("Audit log");
    let (_, after) = terminal.screen.rsplit_once("\x1b[1;23r").unwrap();
    assert!(after.contains("\x1b[r"), "{after:?}");
    assert!(terminal.process.wait().unwrap().success());
}

/// A command in the foreground of a terminal of its own.
struct Terminal {
    process: Child,
    master: File,
    screen: String,
}

impl Terminal {
    fn start(command: &Command) -> Self {
        let size = Winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 };
        let pty = openpty(&size, None).unwrap();
        let end = || pty.slave.try_clone().unwrap();
        let mut session = through(&["setsid", "-c"], command);
        session.env("TERM", "xterm").stdin(end()).stdout(end()).stderr(end());
        Self { process: session.spawn().unwrap(), master: pty.master.into(), screen: String::new() }
    }

    fn read_until(&mut self, text: &str) {
        let mut chunk = [0; 4096];
        while !self.screen.contains(text) {
            let mut waiting = [PollFd::new(self.master.as_fd(), PollFlags::POLLIN)];
            let ready = match poll(&mut waiting, PollTimeout::try_from(PATIENCE).unwrap()) {
                // Other tests start children through tokio, which catches SIGCHLD for the process.
                Err(Errno::EINTR) => continue,
                ready => ready.unwrap(),
            };
            let length = if ready > 0 { self.master.read(&mut chunk).unwrap_or(0) } else { 0 };
            assert!(length > 0, "{text} is not in {:?}", self.screen);
            self.screen += &String::from_utf8_lossy(&chunk[..length]);
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.process.kill();
    }
}

/// `command`, started by the program and arguments in `start`.
fn through(start: &[&str], command: &Command) -> Command {
    let mut outer = Command::new(start[0]);
    outer.args(&start[1..]).arg(command.get_program()).args(command.get_args()).env_clear();
    outer.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    outer
}

fn send(process: &Child, signal: Signal) {
    kill(Pid::from_raw(process.id().cast_signed()), signal).unwrap();
}
