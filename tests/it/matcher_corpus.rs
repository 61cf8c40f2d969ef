//! Google's conformance cases, and files that real sites served, with known verdicts.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use crawlgate::robots::Robots;
use serde::Deserialize;

#[derive(Deserialize)]
struct File {
    source: String,
    robots_base64: String,
    cases: Vec<Case>,
}

#[derive(Debug, Deserialize)]
struct Case {
    agents: Vec<String>,
    url: String,
    allowed: bool,
}

#[test]
#[ignore = "needs the third-party data in ../shared/robots"]
fn every_case_in_the_corpus_gets_its_verdict() {
    let mut wrong = Vec::new();
    for name in ["spec.jsonl", "real.jsonl"] {
        let path = format!("{}/../shared/robots/{name}", env!("CARGO_MANIFEST_DIR"));
        let corpus = fs::read_to_string(&path).unwrap_or_else(|error| panic!("{path}: {error}"));
        assert!(!corpus.is_empty(), "{path} is empty");
        for line in corpus.lines() {
            let file: File = serde_json::from_str(line).unwrap();
            let robots = Robots::parse(&BASE64_STANDARD.decode(file.robots_base64).unwrap());
            for case in file.cases {
                let verdict = robots.check(&case.agents, &case.url);
                if verdict.is_allowed() != case.allowed {
                    wrong.push(format!("{}: {case:?} got {:?}", file.source, verdict.rule()));
                }
            }
        }
    }
    assert!(wrong.is_empty(), "{} wrong verdicts:\n{}", wrong.len(), wrong.join("\n"));
}
