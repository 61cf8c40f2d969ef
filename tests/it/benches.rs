//! The benchmarks' command line. What they measure is never a test.

use std::process::Command;

#[test]
#[ignore = "needs python3"]
fn a_missing_corpus_is_named_before_anything_is_measured() {
    let folder = tempfile::tempdir().unwrap();
    let benches = folder.path().join("clone/benches");
    std::fs::create_dir_all(&benches).unwrap();
    let mut copy = Command::new("cp");
    copy.current_dir(env!("CARGO_MANIFEST_DIR")).args(["-r", "benches/run", "benches/harness"]);
    assert!(copy.arg(&benches).status().unwrap().success());

    for suite in [&[][..], &["matcher"]] {
        let output = Command::new("sh").arg(benches.join("run")).args(suite).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(said.contains("shared/robots/real.jsonl; put it there"), "{said}");
        assert_eq!((output.status.code(), output.stdout.len()), (Some(1), 0));
    }
}
