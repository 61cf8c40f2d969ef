//! Attempts that a site's log cannot have, and logs that outgrow the memory of their readers.

use std::fs;

use serde_json::json;

use super::report;
use crate::http2_sites::UNPROCESSED;
use crate::support::*;

#[tokio::test]
async fn what_the_site_did_not_process_is_neither_sent_nor_a_retry() {
    for (name, frames) in UNPROCESSED {
        let mut gate = Gate::start("site = [{ hosts = ['a.test'], exempt = 'ours' }]");
        let site = FrameSite::start(move |_| frames).await;
        assert_eq!(gate.get(&site.url).method("PUT").body("x").await.status, 502, "{name}");
        assert_eq!(gate.get(&site.url).await.text(), "page", "{name}");
        assert_eq!(site.versions(), ["2", "2", "2", "1.1"], "{name}");
        gate.stop().await;

        let report = report(&gate, &[]);
        let (parts, attempts) = (&report["dispositions"], &report["attempts"]);
        assert_eq!(
            json!([parts["sent"], parts["unprocessed"], report["retries"]]),
            json!([1, 1, 0])
        );
        assert_eq!(json!([attempts["arrived"], attempts["unprocessed"]]), json!([1, 3]), "{name}");
        assert_eq!(report["gaps"][0]["attempts"], 1, "{name}");
    }
}

#[tokio::test]
async fn an_unprocessed_attempt_is_not_sent_even_if_its_retry_never_comes() {
    let mut gate = Gate::start(
        "pacing = { delay = '1h', max_wait = '1s' }\nsite = [{ hosts = ['a.test'], exempt = 'ours' }]",
    );
    let site = FrameSite::start(|_| UNPROCESSED[0].1).await;
    assert_eq!(gate.get(&site.url).await.outcome(), (429, "rate_limited"));
    gate.stop().await;
    assert_eq!(report(&gate, &[])["dispositions"]["unprocessed"], 1);
}

#[test]
fn thousands_of_open_requests_with_long_urls_all_meet_their_responses() {
    let gate = Gate::prepare("");
    let url = |id| format!("http://a.test/{id}/{}", "x".repeat(5000));
    let line = |event: &str, id: u32, fields: String| {
        let (time, prev) = (format!("2026-01-01T00:00:00.{id:04}Z"), "0".repeat(64));
        let envelope = format!(r#""v":1,"seq":{id},"time":"{time}","event":"{event}""#);
        format!(r#"{{{envelope},"id":"{id}",{fields},"prev":"{prev}"}}"#) + "\n"
    };
    let allowed = r#""method":"GET","verdict":"allow","reason":"robots_missing","enforced":true"#;
    let decisions =
        (0..5000).map(|id| line("decision", id, format!(r#""url":"{}",{allowed}"#, url(id))));
    let responses = (1..5000).map(|id| line("response", id, r#""status":200,"bytes":7"#.into()));
    fs::write(gate.path("log"), String::from_iter(decisions.chain(responses))).unwrap();

    let csv = gate.stdout(&["audit", "report", "--csv", "log"]);
    assert!(csv.contains(&format!("\na.test,5000,5000,{},", 4999 * 7)), "{csv}");
    assert_eq!(gate.stdout(&["audit", "log", "--lost", "log"]), url(0) + "\n");
    let listed = report(&gate, &["log", "--host", "a.test"])["requests"].take();
    assert!(
        listed
            .as_array()
            .unwrap()
            .iter()
            .map(|it| &it["url"])
            .eq(&(0..5000).map(url).collect::<Vec<_>>())
    );
}
