//! docs/getting-started.md, typed into one shell as a reader would type it.

use std::env;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::{Pid, User, getuid};
use tempfile::TempDir;
use tokio::net::TcpStream;

use crate::support::{closed_port, eventually};

const TUTORIAL: &str = include_str!("../../docs/getting-started.md");
const END_OF_OUTPUT: &str = "-- end of output --";

struct Shell {
    process: Child,
    output: BufReader<ChildStdout>,
}

#[tokio::test]
#[ignore = "needs bash and python3"]
async fn every_command_prints_what_the_tutorial_shows() {
    let (home, port) = (TempDir::new().unwrap(), closed_port());
    let user = User::from_uid(getuid()).unwrap().unwrap().name;
    let tutorial = TUTORIAL
        .replace("/home/me", home.path().to_str().unwrap())
        .replace(" me ", &format!(" {user} "))
        .replace("8000", &port.to_string());
    let mut shell = Shell::start(home.path());
    let mut compared = 0;
    for block in tutorial.split("```").skip(1).step_by(2) {
        let (command, shown) = match block.split_once('\n').unwrap() {
            ("sh", script) => (script, ""),
            ("console", text) => text.strip_prefix("$ ").unwrap().split_once('\n').unwrap(),
            (language, _) => panic!("a block of {language} would not be run"),
        };
        let printed = shell.run(command);
        assert_eq!(stable_words(&printed), stable_words(shown), "{command}\n{printed}");
        compared += shown.lines().count();
        if command.contains("http.server") {
            eventually("the site", async || TcpStream::connect(("127.0.0.1", port)).await.ok())
                .await;
        }
    }
    assert!(compared > 50, "only {compared} lines of output were compared");
    assert_eq!(shell.run("ls -A"), "", "the tutorial says that it leaves nothing behind");
}

impl Shell {
    fn start(home: &Path) -> Self {
        let binaries = Path::new(env!("CARGO_BIN_EXE_crawlgate")).parent().unwrap();
        let mut process = Command::new("bash")
            .current_dir(home)
            .env_clear()
            .env("HOME", home)
            .env("PATH", format!("{}:{}", binaries.display(), env::var("PATH").unwrap()))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .process_group(0)
            .spawn()
            .unwrap();
        let output = BufReader::new(process.stdout.take().unwrap());
        Self { process, output }
    }

    /// Returns what the commands wrote to stdout and stderr.
    fn run(&mut self, commands: &str) -> String {
        let script = format!("{{ {commands}\n}} </dev/null 2>&1\necho '{END_OF_OUTPUT}'\n");
        self.process.stdin.as_mut().unwrap().write_all(script.as_bytes()).unwrap();
        let lines = (&mut self.output).lines().map(Result::unwrap);
        lines.take_while(|line| line != END_OF_OUTPUT).map(|line| line + "\n").collect()
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        let _ = killpg(Pid::from_raw(self.process.id() as i32), Signal::SIGKILL);
        let _ = self.process.wait();
    }
}

/// The words of each line, without those that differ from one crawl to the next: times, ids and
/// hashes.
fn stable_words(text: &str) -> Vec<Vec<&str>> {
    let varies = |word: &str| {
        let is_seconds = word.strip_suffix('s').is_some_and(|it| it.contains('.'));
        let is_id = word.len() == 16 && word.chars().all(|it| it.is_ascii_hexdigit());
        let digits = word.chars().filter(char::is_ascii_digit).count();
        is_id || (is_seconds && digits > 0) || (digits >= 6 && !word.starts_with("http"))
    };
    text.lines().map(|line| line.split_whitespace().filter(|it| !varies(it)).collect()).collect()
}
