//! Reading back what the writer wrote.

use std::fs;

use indicatif::ProgressBar;

use super::AuditLog;
use super::read::{AtEnd, Log, LogItem, LogReader};
use super::testing::*;

#[test]
fn the_first_line_that_was_changed_removed_or_moved_is_named() {
    type Edit = fn(&mut Vec<String>);
    let cases: [(Edit, &str); _] = [
        (|lines| lines[2] = lines[2].replace("a.test", "b.test"), "3: record 3 was changed"),
        (|lines| lines[2].push(' '), "3: record 3 was changed"),
        (|lines| lines[2] = lines[2].replace(":3,", ":9,"), "3: this line was changed"),
        (|lines| drop(lines.remove(2)), "3: record 3 was removed or moved"),
        (|lines| drop(lines.remove(0)), "1: the log begins with record 2"),
        (|lines| lines.swap(1, 3), "2: record 2 was removed or moved"),
        (|lines| lines.insert(3, lines[1].clone()), "4: record 2 was moved or repeated"),
        (|lines| lines.push(lines[0].clone()), "6: a new chain begins"),
        (|lines| lines[2].truncate(50), "3: this line is not an audit record"),
        (|lines| lines[4].truncate(50), "5: this line is not an audit record"),
        (|lines| lines.insert(2, "{\"v\":1,".into()), "3: this line is not an audit"),
    ];
    for (edit, expected) in cases {
        let fixture = TestLog::new();
        fixture.run(5);
        let mut lines = fixture.text().lines().map(String::from).collect();
        edit(&mut lines);
        fs::write(&fixture.path, lines.join("\n") + "\n").unwrap();
        let error = fixture.verify().err().expect("the edit must be found");
        assert!(error.split_once("audit.jsonl:").unwrap().1.starts_with(expected), "{error}");
    }
}

#[test]
fn a_torn_line_hides_no_edit() {
    let fixture = TestLog::new();
    fixture.run(3);
    fs::write(&fixture.path, fixture.text() + "{\"v\":1,\"seq\":4,").unwrap();
    fixture.run(1);
    assert!(fixture.verify().is_ok());
    let lines: Vec<_> = fixture.text().lines().map(|line| format!("{line}\n")).collect();
    for index in [2, 3] {
        for replacement in
            [lines[index].replacen("\"v\"", " \"v\"", 1), "{\"v\n".into(), String::new()]
        {
            let mut edited = lines.clone();
            edited[index] = replacement;
            fs::write(&fixture.path, edited.concat()).unwrap();
            assert!(fixture.verify().is_err(), "{}", edited.concat());
        }
    }
}

#[test]
fn a_log_verifies_however_an_editor_saved_it() {
    let fixture = TestLog::new();
    fixture.run(3);
    fs::write(&fixture.path, format!("\u{feff}{}\r\n", fixture.text().replace('\n', "\r\n")))
        .unwrap();
    fixture.run(1);
    assert_eq!(fixture.verify().unwrap().records(), 4);
}

#[test]
fn a_log_in_utf16_is_read_but_not_appended_to() {
    let fixture = TestLog::new();
    fixture.run(3);
    let text = format!("\u{feff}{}", fixture.text());
    let saved: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    fs::write(&fixture.path, &saved).unwrap();
    assert_eq!(fixture.verify().unwrap().records(), 3);
    assert!(AuditLog::open(&fixture.path, &fixture.settings).is_err());
    assert_eq!(fs::read(&fixture.path).unwrap(), saved);
}

#[test]
fn the_chain_continues_from_a_first_line_with_a_byte_order_mark() {
    let fixture = TestLog::new();
    fixture.run(1);
    fs::write(&fixture.path, format!("\u{feff}{}", fixture.text())).unwrap();
    fixture.run(1);
    assert_eq!(fixture.verify().unwrap().records(), 2);
}

#[test]
fn following_misses_and_repeats_nothing_across_rotations() {
    let fixture = TestLog::new();
    let log = fixture.open();
    let live = Log::Live(fixture.path.clone());
    let mut reader = LogReader::open(live, AtEnd::Follow, ProgressBar::hidden()).unwrap();
    let mut seen = Vec::new();
    let mut catch_up = || {
        reader.refresh().unwrap();
        while let Some(LogItem::LogEntry(entry)) = reader.next().unwrap() {
            seen.push(entry.record.seq);
        }
    };
    for name in
        ["audit.jsonl.5", "audit.jsonl.4", "audit.jsonl.3", "audit.jsonl.2", "audit.jsonl.1"]
    {
        allow(&log, "http://a.test/").unwrap();
        // The reader sleeps through one whole file.
        if name != "audit.jsonl.3" {
            catch_up();
        }
        allow(&log, "http://a.test/").unwrap();
        if name == "audit.jsonl.2" {
            fs::copy(&fixture.path, fixture.beside(name)).unwrap();
            fs::File::create(&fixture.path).unwrap();
        } else {
            fs::rename(&fixture.path, fixture.beside(name)).unwrap();
        }
        log.reopen().unwrap();
    }
    catch_up();
    assert_eq!(seen, (1..=15).collect::<Vec<_>>());
}
