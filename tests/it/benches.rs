//! The benchmarks' command line. What they measure is never a test.

use std::process::{Command, Output};

#[test]
#[ignore = "needs python3"]
fn a_missing_corpus_is_named_before_anything_is_measured() {
    let output = run_without_corpus("matcher");
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(said.contains("shared/robots/real.jsonl; put it there"), "{said}");
    assert_eq!((output.status.code(), output.stdout.len()), (Some(1), 0));
}

#[test]
#[ignore = "needs python3"]
fn a_run_of_all_suites_skips_the_matcher_without_its_corpus() {
    // With no workloads, the matcher is the only suite that has anything to do.
    let output = run_without_corpus("--workloads=");
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(said.starts_with("Skipping the matcher suite"), "{said}");
    assert!(said.ends_with("shared/robots/real.jsonl.\n"), "{said}");
    assert_eq!(output.status.code(), Some(0));
}

fn run_without_corpus(argument: &str) -> Output {
    let folder = tempfile::tempdir().unwrap();
    let benches = folder.path().join("clone/benches");
    std::fs::create_dir_all(&benches).unwrap();
    let mut copy = Command::new("cp");
    copy.current_dir(env!("CARGO_MANIFEST_DIR")).args(["-r", "benches/run", "benches/harness"]);
    assert!(copy.arg(&benches).status().unwrap().success());
    Command::new("sh").arg(benches.join("run")).arg(argument).output().unwrap()
}
