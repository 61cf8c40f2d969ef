use std::collections::HashSet;
use std::fs::{self, File, OpenOptions};
use std::io::{Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::pin::{Pin, pin};
use std::task::{Context, Waker};
use std::thread;
use std::time::SystemTime;

use flate2::write::GzEncoder;
use nix::sys::stat::Mode;
use parking_lot::Mutex;

use super::appender::PIPE_TIMEOUT;
use super::*;
use crate::audit::Verdict;
use crate::audit::testing::*;
use crate::audit::{Reason, files};

const URL: &str = "http://a.test/";

#[test]
fn each_line_holds_the_hash_of_the_one_before_across_restarts() {
    let fixture = TestLog::new();
    fixture.run(2);
    fixture.run(2);
    let (mut prev, mut ids) = (Sha256::default(), HashSet::new());
    for ((line, record), seq) in fixture.text().lines().zip(fixture.records()).zip(1..) {
        assert_eq!((&record["v"], &record["seq"]), (&1.into(), &seq.into()));
        assert_eq!(record["prev"], prev.to_string());
        assert_eq!(record["time"].as_str().unwrap().len(), "2026-01-01T00:00:00.000000Z".len());
        assert_eq!(record.get("matched_agent"), Some(&serde_json::Value::Null));
        ids.insert(record["id"].to_string());
        prev = Sha256::of(line.as_bytes());
    }
    assert_eq!(ids.len(), 4);
    assert_eq!(fs::metadata(&fixture.path).unwrap().permissions().mode() & 0o007, 0);
}

#[test]
fn a_decision_is_written_at_once_and_a_response_without_further_traffic() {
    let fixture = TestLog::new();
    let log = fixture.open();
    let id = allow(&log, URL).unwrap();
    assert_eq!(fixture.records()[0]["id"], id.to_string());
    respond(&log, id);
    eventually(|| fixture.text().contains(r#""event":"response""#));
}

#[test]
fn a_second_writer_is_told_of_the_first() {
    let fixture = TestLog::new();
    let _first = fixture.open();
    let error = AuditLog::open(&fixture.path, &fixture.settings).err().unwrap().to_string();
    assert!(error.contains("audit.jsonl: another crawlgate is writing it"), "{error}");
}

#[test]
fn a_file_that_is_no_log_is_left_alone() {
    let fixture = TestLog::new();
    fs::write(&fixture.path, "my notes").unwrap();
    assert!(AuditLog::open(&fixture.path, &fixture.settings).is_err());
    assert_eq!(fixture.text(), "my notes");
}

#[test]
fn a_crash_at_any_byte_loses_nothing_and_the_chain_goes_on() {
    let whole = TestLog::new();
    whole.run(2);
    let text = whole.text();
    let second = text.find('\n').unwrap() + 1;
    let edges = [1, second - 1, second, second + 1, text.len() - 2, text.len() - 1];
    for cut in (7..text.len()).step_by(41).chain(edges) {
        let fixture = TestLog::new();
        fs::write(&fixture.path, &text[..cut]).unwrap();
        assert!(cut < second - 1 || fixture.verify().is_ok(), "cut at {cut}");
        fixture.run(1);
        assert!(fixture.text().starts_with(&text[..cut]));
        assert_eq!(fixture.verify().err(), None, "cut at {cut}");
    }
}

#[test]
fn a_second_crash_during_recovery_from_a_torn_line_is_recovered_too() {
    let fixture = TestLog::new();
    fixture.run(1);
    fs::write(&fixture.path, fixture.text() + "{\"v\":1,\"se\n{\"v\0\0\0").unwrap();
    fixture.run(1);
    assert_eq!(fixture.verify().unwrap().records(), 3);
}

#[test]
fn rotation_under_load_loses_and_reorders_nothing() {
    let mut fixture = TestLog::new();
    fixture.settings.rotate_size = 4096;
    let log = fixture.open();
    let sent = AtomicU64::new(0);
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                eventually(|| {
                    respond(&log, allow(&log, URL).unwrap());
                    sent.fetch_add(1, Ordering::Relaxed);
                    files::rotated(&fixture.path).unwrap().len() >= 4
                });
            });
        }
    });
    log.close();
    let rotations = files::rotated(&fixture.path).unwrap().len() as u64;
    assert_eq!(fixture.verify().unwrap().records(), 2 * sent.into_inner() + rotations);
    assert!(verify_files(&[&fixture.path]).is_ok(), "a file verifies alone");
}

#[test]
fn retention_deletes_only_old_files_that_the_gate_rotated() {
    let mut fixture = TestLog::new();
    fixture.settings.keep = Some(Duration::from_secs(3600));
    let old = SystemTime::now() - Duration::from_secs(7200);
    let files = [
        ("audit.jsonl.20200101T000000Z-000000000009", old),
        ("audit.jsonl.20200102T000000Z-000000000019", SystemTime::now()),
        ("audit.jsonl.20200103T000000Z-000000000029", old),
        ("audit.jsonl.1", old),
        ("audit.jsonl.bak", old),
    ];
    for (name, time) in files {
        File::create(fixture.beside(name)).unwrap().set_modified(time).unwrap();
    }
    let log = fixture.open();
    eventually(|| !fixture.beside(files[0].0).exists());
    log.close();
    assert!(files[1..].iter().all(|(name, _)| fixture.beside(name).exists()));
}

#[test]
fn logrotate_by_rename_is_followed_with_or_without_a_reload() {
    let fixture = TestLog::new();
    let log = fixture.open();
    allow(&log, URL).unwrap();
    fs::rename(&fixture.path, fixture.beside("audit.jsonl.2")).unwrap();
    log.reopen().unwrap();
    assert_eq!(fixture.records()[0]["event"], "rotate");
    fs::rename(&fixture.path, fixture.beside("audit.jsonl.1")).unwrap();
    allow(&log, URL).unwrap();
    eventually(|| fixture.path.exists());
    log.close();
    assert_eq!(fixture.verify().unwrap().records(), 4);
}

#[test]
fn a_log_that_is_replaced_or_deleted_never_swallows_records() {
    let fixture = TestLog::new();
    let log = fixture.open();
    allow(&log, URL).unwrap();
    fs::write(fixture.beside("saved"), fixture.text().trim_end()).unwrap();
    fs::rename(fixture.beside("saved"), &fixture.path).unwrap();
    log.reopen().unwrap();
    allow(&log, URL).unwrap();
    assert_eq!(fixture.verify().unwrap().records(), 2);

    fs::write(fixture.beside("notes"), "my notes").unwrap();
    fs::rename(fixture.beside("notes"), &fixture.path).unwrap();
    assert!(log.reopen().is_err());
    assert!(allow(&log, URL).is_err());
    fs::remove_file(&fixture.path).unwrap();
    log.reopen().unwrap();
    allow(&log, URL).unwrap();
    let events: Vec<_> = fixture.records().iter().map(|record| record["event"].clone()).collect();
    assert_eq!(events, ["rotate", "resume", "decision"]);
}

#[test]
fn logrotate_by_copytruncate_keeps_the_chain() {
    let fixture = TestLog::new();
    let log = fixture.open();
    allow(&log, URL).unwrap();
    fs::copy(&fixture.path, fixture.beside("audit.jsonl-20260101")).unwrap();
    File::create(&fixture.path).unwrap();
    allow(&log, URL).unwrap();
    allow(&log, URL).unwrap();
    log.close();
    assert_eq!(fixture.verify().unwrap().records(), 4);
    assert_eq!(verify_files(&[&fixture.path]).unwrap().records(), 3);
}

#[test]
fn the_chain_goes_on_from_a_file_that_was_rotated_after_a_crash() {
    for name in ["audit.jsonl.1", "audit.jsonl.1.gz"] {
        let fixture = TestLog::new();
        fixture.run(1);
        let stale = fs::read(fixture.beside(".audit.jsonl.head")).unwrap();
        fixture.run(1);
        fs::write(fixture.beside(".audit.jsonl.head"), stale).unwrap();
        let file = File::create(fixture.beside(name)).unwrap();
        let mut file: Box<dyn Write> = match name.ends_with(".gz") {
            true => Box::new(GzEncoder::new(file, flate2::Compression::fast())),
            false => Box::new(file),
        };
        write!(file, "{}{{\"v\":1,", fixture.text()).unwrap();
        drop(file);
        File::create(&fixture.path).unwrap();
        fixture.run(1);
        assert_eq!(fixture.verify().unwrap().records(), 4, "{name}");
    }
}

#[test]
fn the_chain_goes_on_from_a_file_that_was_archived() {
    let fixture = TestLog::new();
    fixture.run(2);
    fs::rename(&fixture.path, fixture.beside("archive")).unwrap();
    fixture.run(1);
    assert_eq!(verify_files(&[&fixture.path, &fixture.beside("archive")]).unwrap().records(), 4);
}

#[test]
fn a_device_that_takes_nothing_fails_decisions_by_its_path() {
    let log = AuditLog::open(Path::new("/dev/full"), &TestLog::new().settings).unwrap();
    assert!(allow(&log, URL).unwrap_err().to_string().contains("/dev/full: No space left"));
    assert!(!log.is_healthy());
}

#[test]
fn a_stalled_pipe_fails_decisions_and_then_recovers_with_whole_lines() {
    // A short line fits whole or not at all, and a long one is cut in the middle.
    for (url, is_cut) in [(URL.into(), false), (format!("{URL}{}", "x".repeat(19_000)), true)] {
        let fixture = TestLog::new();
        let mut pipe = make_pipe(&fixture);
        let log = fixture.open();
        let mut sent = 0;
        let refused = loop {
            let id = log.next_id();
            match decide(&log, id, &url, Verdict::Allow, Reason::RobotsMissing) {
                Ok(()) => sent += 1,
                Err(_) => break id,
            }
        };
        assert!(allow(&log, &url).is_err() && !log.is_healthy());

        let mut text = String::new();
        eventually(|| pipe.read_to_string(&mut text).is_err() && log.is_healthy());
        decide(&log, refused, URL, Verdict::Deny, Reason::AuditUnavailable).unwrap();
        allow(&log, URL).unwrap();
        drop(log);
        // The writer thread closes its end a moment later.
        eventually(|| pipe.read_to_string(&mut text).is_ok());

        assert_eq!(text.matches(r#""event":"decision""#).count(), sent + 2);
        assert_eq!(text.contains("not sent"), is_cut);
        let records = text.lines().map(|line| line.parse::<serde_json::Value>().unwrap());
        let unrecorded: u64 = records.filter_map(|record| record["unrecorded"].as_u64()).sum();
        assert_eq!(unrecorded, 2 - u64::from(is_cut));
        fs::write(fixture.beside("read"), text.repeat(2)).unwrap();
        assert_eq!(verify_files(&[&fixture.beside("read")]).unwrap().restarts(), 1);
    }
}

/// Makes the log a named pipe, and returns its reading end.
fn make_pipe(fixture: &TestLog) -> File {
    nix::unistd::mkfifo(&fixture.path, Mode::S_IRWXU).unwrap();
    OpenOptions::new().read(true).custom_flags(nix::libc::O_NONBLOCK).open(&fixture.path).unwrap()
}

/// Fills the pipe with blank lines.
fn fill_pipe(fixture: &TestLog) {
    let mut options = OpenOptions::new();
    let mut pipe =
        options.write(true).custom_flags(nix::libc::O_NONBLOCK).open(&fixture.path).unwrap();
    while pipe.write(&[b'\n'; 4096]).is_ok() {}
}

/// Reads until the log has recovered, closes it, and returns the events.
fn drain_pipe(mut pipe: File, log: AuditLog) -> Vec<String> {
    let mut text = String::new();
    eventually(|| pipe.read_to_string(&mut text).is_err() && log.is_healthy());
    drop(log);
    let _ = pipe.read_to_string(&mut text);
    let records = text.trim().lines().map(|line| line.parse::<serde_json::Value>().unwrap());
    records.map(|record| record["event"].as_str().unwrap().into()).collect()
}

fn is_pending(future: Pin<&mut impl Future>) -> bool {
    future.poll(&mut Context::from_waker(Waker::noop())).is_pending()
}

fn allowed(id: u64) -> Decision<'static> {
    decision(Id(id), URL, Verdict::Allow, Reason::RobotsMissing)
}

fn retry_of(decision: Decision<'_>) -> Retry<'_> {
    Retry { attempt: 2, cause: "closed".into(), status: None, decision }
}

/// With no writer thread, nothing can reach the pipe unless the calling thread writes it.
#[tokio::test(start_paused = true)]
async fn only_the_writer_writes_to_a_pipe_and_the_wait_for_it_is_bounded() {
    let fixture = TestLog::new();
    let (mut pipe, log) = (make_pipe(&fixture), fixture.open());
    let _keeps_pipe_open = OpenOptions::new().write(true).open(&fixture.path).unwrap();
    log.close();
    eventually(|| Arc::strong_count(&log.appender) == 1);
    log.refusal(&decision(Id(1), URL, Verdict::Deny, Reason::ClientGone));
    (0..1000).for_each(|id| respond(&log, Id(id)));
    assert!(log.is_healthy());

    let began = tokio::time::Instant::now();
    let error = log.decision(&allowed(2)).await.unwrap_err().to_string();
    assert!(error.contains("its reader is too slow") && !log.is_healthy(), "{error}");
    assert!(log.retry(&retry_of(allowed(3))).await.is_err());
    assert_eq!(began.elapsed(), PIPE_TIMEOUT, "a failing log is not waited for again");
    assert!(pipe.read(&mut [0]).is_err());
}

#[tokio::test(start_paused = true)]
async fn clients_that_hang_up_do_not_prolong_the_wait_for_a_stalled_writer() {
    let fixture = TestLog::new();
    let (_pipe, log) = (make_pipe(&fixture), fixture.open());
    log.close();
    eventually(|| Arc::strong_count(&log.appender) == 1);

    let began = tokio::time::Instant::now();
    let decisions = [1, 2, 3].map(allowed);
    let (impatient, second, third) = tokio::join!(
        tokio::time::timeout(PIPE_TIMEOUT / 2, log.decision(&decisions[0])),
        log.decision(&decisions[1]),
        log.decision(&decisions[2]),
    );
    assert!(impatient.is_err() && second.is_err() && third.is_err());
    assert_eq!(began.elapsed(), PIPE_TIMEOUT);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn decisions_that_share_a_write_each_succeed_only_once_they_are_in_the_file() {
    let fixture = Arc::new(TestLog::new());
    let log = Arc::new(fixture.open());
    let mut requests = tokio::task::JoinSet::new();
    for task in 0..20 {
        let (fixture, log) = (fixture.clone(), log.clone());
        requests.spawn(async move {
            for id in task * 10..task * 10 + 10 {
                log.decision(&allowed(id)).await.unwrap();
                assert!(fixture.text().contains(&format!(r#""id":"{}""#, Id(id))));
            }
        });
    }
    requests.join_all().await;
    assert_eq!(fixture.verify().unwrap().records(), 200);
}

#[tokio::test]
async fn a_request_that_is_no_longer_polled_holds_up_no_other() {
    let fixture = TestLog::new();
    let (log, first, second) = (fixture.open(), allowed(1), allowed(2));
    let mut stuck = pin!(log.decision(&first));
    assert!(is_pending(stuck.as_mut()));
    let other = tokio::time::timeout(Duration::from_secs(60), log.decision(&second));
    other.await.unwrap().unwrap();
}

#[test]
fn a_decision_succeeds_only_once_the_pipe_has_its_line() {
    let fixture = TestLog::new();
    let (mut pipe, log) = (make_pipe(&fixture), fixture.open());
    for _ in 0..50 {
        // An overloaded machine may time a decision out, which promises nothing.
        let (allowed, mut text) = (allow(&log, URL), String::new());
        let _ = pipe.read_to_string(&mut text);
        assert!(allowed.ok().is_none_or(|id| text.contains(&id.to_string())));
    }
}

#[test]
fn the_backlog_of_a_stalled_pipe_is_bounded_and_its_losses_are_counted() {
    let fixture = TestLog::new();
    let (mut pipe, log) = (make_pipe(&fixture), fixture.open());
    // Seven fit in the backlog, however much of them the pipe takes.
    let error = "x".repeat(1100 << 10);
    (0..10).for_each(|id| {
        log.response(&Response { error: Some((&error).into()), ..response(Id(id)) });
    });
    let mut text = String::new();
    eventually(|| pipe.read_to_string(&mut text).is_err() && text.contains("resume"));
    assert_eq!(text.lines().count(), 8);
    assert!(text.contains(r#""unrecorded":3"#));
}

#[test]
fn a_log_closes_although_its_pipe_is_never_read() {
    let fixture = TestLog::new();
    let (_pipe, log) = (make_pipe(&fixture), fixture.open());
    fill_pipe(&fixture);
    assert!(log.lifecycle(Lifecycle::Stop, &Sha256::default()).is_err());
    log.close();
}

#[test]
fn a_start_reload_or_retry_that_fails_never_appears() {
    type WriteRecord = fn(&AuditLog) -> Result<(), Error>;
    let writes: [WriteRecord; 3] = [
        |log| log.lifecycle(Lifecycle::Start, &Sha256::default()),
        |log| log.lifecycle(Lifecycle::Reload, &Sha256::default()),
        |log| block_on(log.retry(&retry_of(allowed(1)))),
    ];
    for write in writes {
        let fixture = TestLog::new();
        let (pipe, log) = (make_pipe(&fixture), fixture.open());
        fill_pipe(&fixture);
        assert!(write(&log).is_err() && write(&log).is_err());
        assert!(drain_pipe(pipe, log).iter().all(|event| event == "resume"));
    }
}

#[test]
fn a_failed_retry_that_cannot_be_withdrawn_is_cancelled() {
    let fixture = TestLog::new();
    let (pipe, log) = (make_pipe(&fixture), fixture.open());
    fill_pipe(&fixture);
    let retry = retry_of(allowed(1));
    block_on(async {
        let staged = log.stage("retry", &retry, Attempt::retry(&retry));
        respond(&log, Id(2));
        assert!(log.write(staged).await.is_err());
    });
    assert_eq!(drain_pipe(pipe, log), ["retry", "response", "retry_cancelled"]);
}

#[test]
fn an_attempt_that_is_dropped_before_its_write_is_on_record_as_not_sent() {
    let fixture = TestLog::new();
    let log = fixture.open();
    assert!(is_pending(pin!(log.decision(&allowed(1)))));
    assert!(is_pending(pin!(log.retry(&retry_of(allowed(2))))));
    assert!(is_pending(pin!(log.decision(&Decision::new(
        Id(3),
        Verdict::Deny,
        Reason::Overloaded
    )))));
    log.close();
    let records = fixture.records();
    let events: Vec<_> = records.iter().map(|record| &record["event"]).collect();
    assert_eq!(events, ["decision", "response", "retry", "retry_cancelled", "decision"]);
    for index in [1, 3] {
        assert_eq!(records[index]["id"], records[index - 1]["id"]);
        assert_eq!(records[index]["error"], "not sent: the client hung up");
    }
}

#[test]
fn a_refusal_and_a_retry_are_written_to_a_file_at_once() {
    let fixture = TestLog::new();
    let log = fixture.open();
    log.refusal(&decision(Id(1), URL, Verdict::Deny, Reason::ClientGone));
    block_on(log.flushed());
    assert_eq!(fixture.records().len(), 1);
    block_on(log.retry(&retry_of(allowed(2)))).unwrap();
    assert_eq!(fixture.records().len(), 2);
}

#[derive(Default)]
struct Observed(Mutex<Vec<&'static str>>);

impl Observer for Observed {
    fn decision(&self, decision: &Decision) {
        self.0.lock().push(decision.verdict.as_str());
    }

    fn response(&self, _: &Response) {}

    fn retry(&self, _: &Retry) {
        self.0.lock().push("retry");
    }
}

#[test]
fn observers_see_every_refusal_but_only_the_attempts_that_were_written() {
    let fixture = TestLog::new();
    for (path, expected) in
        [(Path::new("/dev/full"), &["deny"][..]), (&fixture.path, &["allow", "retry", "deny"])]
    {
        let mut log = AuditLog::open(path, &fixture.settings).unwrap();
        let observed = Arc::new(Observed::default());
        log.observe(observed.clone());
        let _ = allow(&log, URL);
        let _ = block_on(log.retry(&retry_of(allowed(1))));
        let after_unsent = Retry { cause: "not sent: why".into(), ..retry_of(allowed(1)) };
        let _ = block_on(log.retry(&after_unsent));
        let _ = decide(&log, Id(2), URL, Verdict::Deny, Reason::SiteBlocked);
        assert_eq!(*observed.0.lock(), expected);
    }
}

#[test]
fn decisions_fail_while_the_file_cannot_be_synced() {
    let fixture = TestLog::new();
    // A stream is never synced, so only this test reports a sync's result.
    let sink = Sink::stream(File::create(&fixture.path).unwrap()).unwrap();
    let log = AuditLog::start(&fixture.path, sink, &fixture.settings).unwrap();
    log.appender.on_sync(Err(io::Error::other("the disk is failing")));
    assert!(allow(&log, URL).is_err() && !log.is_healthy());
    log.appender.on_sync(Ok(()));
    allow(&log, URL).unwrap();
    assert_eq!(fixture.records()[0]["unrecorded"], 1);
}

#[test]
fn every_field_keeps_its_name_and_its_place_in_the_line() {
    let hash = Sha256::default();
    let signals = r#""signals":[{"signal":"s","source":"header","reserves":["search"]}]"#;
    let decision = format!(
        r#""id":"00000000000000ab","client":"c","peer":"p","method":"GET","url":"u","redacted":true,"user_agent":"a/1","agents":["a"],"matched_agent":"a","verdict":"deny","reason":"robots_disallowed","enforced":false,"rule":"r","rule_line":2,"robots_sha256":"{hash}","cache":"hit","waited_ms":3,"crawl_delay_ms":4,"detail":"d","purposes":["search"],{signals},"tdmrep_sha256":"{hash}","fleet_outage":true,"unpaced":true"#
    );
    let response = format!(
        r#""id":"00000000000000ab","status":200,"bytes":1,"duration_ms":2,"error":"e","fault":"f",{signals},"reserved":true,"withheld":true"#
    );
    assert_round_trip::<Decision>(&decision);
    assert_round_trip::<Decision>(
        r#""id":"00000000000000ab","peer":"p","agents":[],"matched_agent":null,"verdict":"deny","reason":"bad_request","enforced":true,"waited_ms":0"#,
    );
    assert_round_trip::<Retry>(&format!(r#""attempt":2,"cause":"c",{decision}"#));
    assert_round_trip::<Response>(&response);
    assert_round_trip::<Response>(r#""id":"00000000000000ab","bytes":0,"duration_ms":0"#);
}

#[track_caller]
fn assert_round_trip<T: serde::Serialize + serde::de::DeserializeOwned>(fields: &str) {
    let record: T = serde_json::from_str(&format!("{{{fields}}}")).unwrap();
    assert_eq!(
        String::from_utf8(encoded("e", &record)).unwrap(),
        format!(r#","event":"e",{fields}"#)
    );
}
