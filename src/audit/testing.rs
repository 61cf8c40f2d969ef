//! For tests: a log in a directory of its own, and ordinary records.

use std::fs;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use indicatif::ProgressBar;
use serde_json::Value;
use tempfile::TempDir;

use super::chain::Chain;
use super::id::Id;
use super::read::{AtEnd, Log, LogReader};
use super::record::{Decision, Reason, Response, Verdict};
use super::write::{AuditLog, Error};
use crate::config::{self, Settings};

pub struct TestLog {
    pub directory: TempDir,
    pub path: PathBuf,
    pub settings: config::Audit,
}

impl TestLog {
    pub fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let settings = Settings::parse("state_dir = '.'", directory.path()).unwrap().audit;
        Self { path: directory.path().join("audit.jsonl"), directory, settings }
    }

    pub fn open(&self) -> AuditLog {
        AuditLog::open(&self.path, &self.settings).unwrap()
    }

    /// One run of a gate that allows `count` requests.
    pub fn run(&self, count: usize) {
        let log = self.open();
        for n in 0..count {
            allow(&log, &format!("http://a.test/{n}")).unwrap();
        }
    }

    pub fn text(&self) -> String {
        fs::read_to_string(&self.path).unwrap()
    }

    pub fn records(&self) -> Vec<Value> {
        self.text().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub fn beside(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn verify(&self) -> Result<Chain, String> {
        verify(Log::Live(self.path.clone()))
    }
}

pub fn verify_files(paths: &[&Path]) -> Result<Chain, String> {
    verify(Log::Files(paths.iter().map(PathBuf::from).collect()))
}

pub fn allow(log: &AuditLog, url: &str) -> Result<Id, Error> {
    let id = log.next_id();
    decide(log, id, url, Verdict::Allow, Reason::RobotsMissing).map(|()| id)
}

pub fn decide(
    log: &AuditLog,
    id: Id,
    url: &str,
    verdict: Verdict,
    reason: Reason,
) -> Result<(), Error> {
    block_on(log.decision(&decision(id, url, verdict, reason)))
}

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(future)
}

pub fn respond(log: &AuditLog, id: Id) {
    log.response(&response(id));
}

pub fn decision(id: Id, url: &str, verdict: Verdict, reason: Reason) -> Decision<'_> {
    Decision {
        peer: Some("127.0.0.1:5000".into()),
        method: Some("GET".into()),
        url: Some(url.into()),
        user_agent: Some("Otter\"Bot\n".into()),
        ..Decision::new(id, verdict, reason)
    }
}

pub fn response(id: Id) -> Response<'static> {
    Response { status: Some(200), bytes: 5, ..Response::new(id) }
}

#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let mut tries = 0..6000;
    while !condition() {
        assert!(tries.next().is_some(), "the condition never held");
        thread::sleep(Duration::from_millis(5));
    }
}

fn verify(log: Log) -> Result<Chain, String> {
    let mut reader = LogReader::open(log, AtEnd::Stop, ProgressBar::hidden()).unwrap();
    let mut chain = Chain::default();
    while let Some(item) = reader.next().unwrap() {
        chain.check(&item).map_err(|error| error.to_string())?;
    }
    chain.check_start().map(|()| chain).map_err(|error| error.to_string())
}
