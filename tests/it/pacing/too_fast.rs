//! Answers of "too fast": how they are heard, and the gate's own retries.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;

use crate::audit::assert_verify;
use crate::support::{
    Answer, Frame, FrameSite, Gate, Site, assert_spaced, raw_site, read_head, reply, together,
};

/// Gives these answers in turn, and the last one from then on.
pub fn answer_in_turn(site: &Site, path: &str, answers: Vec<Answer>) {
    let asked = AtomicUsize::new(0);
    site.on(path, move |_| answers[asked.fetch_add(1, Relaxed).min(answers.len() - 1)].clone());
}

#[tokio::test]
async fn a_request_is_repeated_and_each_attempt_is_on_record_with_its_status() {
    let (site, mut gate) = (Site::http("").await, Gate::start(""));
    let forbidden = reply(403, "wait").header("retry-after", "1");
    answer_in_turn(&site, "/", vec![reply(429, "slow down"), forbidden, reply(200, "page")]);
    let got = gate.get(&site.url("/")).await;
    assert_eq!((got.outcome(), &*got.text()), ((200, ""), "page"));
    assert_spaced(&site.pages(), 1000);

    gate.stop().await;
    let statuses =
        |event| Vec::from_iter(gate.records(event).iter().map(|it| it["status"].clone()));
    assert_eq!([statuses("retry"), statuses("held")], [[429, 403], [429, 403]]);
    assert_eq!(statuses("response"), [200]);
    assert_eq!((gate.records("decision").len(), site.pages().len()), (1, 3));
    assert_verify(&gate, &["--replay"], 0, "ok");
}

#[tokio::test]
async fn no_run_of_answers_gets_more_attempts_than_retries_allows() {
    let (site, gate) = (Site::http("").await, Gate::start(""));
    let (mut rng, mut cases) = (fastrand::Rng::with_seed(1), Vec::new());
    for host in 0..24 {
        let statuses = [(); 4].map(|()| [429, 503, 430, 200, 404, 500][rng.usize(..6)]);
        let path = format!("/{host}");
        answer_in_turn(&site, &path, statuses.map(|it| reply(it, "")).into());
        let attempts =
            1 + statuses[..2].iter().take_while(|it| [429, 503, 430].contains(it)).count();
        cases.push((site.url_at(&format!("h{host}.test"), &path), path, attempts, statuses));
    }
    let replies = together(cases.iter().map(|(url, ..)| gate.get(url))).await;
    for (got, (_, path, attempts, statuses)) in replies.iter().zip(&cases) {
        assert_eq!((got.outcome(), site.count(path)), ((statuses[attempts - 1], ""), *attempts));
    }
    assert!(
        cases.iter().any(|(.., statuses)| statuses[..3].iter().all(|it| *it > 404 && *it != 500))
    );
}

#[tokio::test]
async fn without_a_retry_the_client_gets_the_sites_own_answer() {
    let body = "x".repeat(200_000);
    for (settings, method, upload, wait) in [
        ("pacing.retries = 0", "GET", "", "1"),
        ("", "POST", "", "1"),
        ("", "GET", "query", "1"),
        ("", "GET", "", "61"),
        ("pacing.max_wait = '5s'", "GET", "", "30"),
        ("pacing.delay = '2m'", "GET", "", "1"),
        ("pacing.max_requests = 1", "GET", "", "1"),
        ("site = [{ hosts = 'a.test', passthrough = 'ours' }]", "GET", "", "1"),
    ] {
        let (site, gate) = (Site::http("").await, Gate::start(settings));
        site.set("/", reply(429, &body).header("retry-after", wait));
        let got = gate.get(&site.url("/")).method(method).body(upload).await;
        let case = format!("{settings} {method} {upload} {wait}");
        assert_eq!((got.outcome(), got.header("retry-after")), ((429, ""), wait), "{case}");
        assert!(got.text() == body && site.pages().len() == 1, "{case}");
        let response = &gate.await_records("response", 1).await[0];
        assert!(response["status"] == 429 && response["error"].is_null(), "{case}: {response}");
        assert!(gate.records("retry").is_empty(), "{case}");
    }
}

#[tokio::test]
async fn a_retry_that_is_given_up_leaves_the_queue_while_its_answer_is_relayed() {
    let gate = Gate::start(
        "client = [{ name = 'hasty', password = 'h', max_wait = '0s' }, { name = 'calm' }]",
    );
    let site = Site::http("").await;
    site.set("/large", reply(429, vec![b'x'; 64 << 20]));
    let unread = gate.get(&site.url("/large")).sign_in("hasty", "h").stream().await.unwrap();
    assert_eq!((unread.status().as_u16(), gate.get(&site.url("/")).await.status), (429, 200));
}

#[tokio::test]
async fn a_retry_obeys_a_robots_txt_that_has_changed_meanwhile() {
    let (site, gate) = (Site::http("").await, Gate::start(""));
    site.set("/", reply(429, "").header("retry-after", "50"));
    let asking = tokio::spawn(gate.get(&site.url("/")).into_future());
    gate.await_waiting(1).await;
    site.set("/robots.txt", reply(200, "User-agent: *\nDisallow: /\n"));
    gate.stdout(&["cache", "clear", "a.test"]);
    let is_refused =
        async || (gate.get(&site.url("/robots.txt")).await.status == 200).then_some(());
    crate::support::eventually("the new rules", is_refused).await;
    gate.site("resume a.test");
    assert_eq!((asking.await.unwrap().outcome(), site.count("/")), ((429, ""), 1));
}

#[tokio::test]
async fn every_way_of_asking_for_a_wait_holds_the_next_request() {
    let (site, gate) = (Site::http("").await, Gate::start("pacing.max_wait = '0s'"));
    let in_a_minute = (SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() + 60).to_string();
    let quota = |left| reply(200, "").header("x-ratelimit-remaining", left);
    for (index, (answer, wait)) in [
        (reply(403, "").header("retry-after", "600"), Some(600)),
        (reply(429, "").header("retry-after", &in_a_minute), Some(60)),
        (reply(200, "").header("retry-after", "600"), Some(60)),
        (reply(200, "").header("ratelimit", r#""all";r=0;t=90"#), Some(90)),
        (quota("0").header("x-ratelimit-reset", &in_a_minute), Some(60)),
        (quota("0").header("x-ratelimit-reset", "86400"), Some(3600)),
        (quota("1").header("x-ratelimit-reset", "60"), None),
        (reply(302, "").header("retry-after", "600").header("location", "/"), None),
        (reply(403, ""), None),
    ]
    .into_iter()
    .enumerate()
    {
        let host = format!("h{index}.test");
        site.set("/first", answer);
        assert_eq!(gate.get(&site.url_at(&host, "/first")).await.outcome().1, "");
        let left = gate.get(&site.url_at(&host, "/")).await.header("retry-after").parse().ok();
        let is_as_asked =
            left.zip(wait).is_some_and(|(left, it): (u32, u32)| left <= it + 1 && left + 50 > it);
        assert!(is_as_asked || left.or(wait).is_none(), "case {index}: {left:?}");
    }
}

#[tokio::test]
async fn runs_of_challenges_and_of_errors_back_off_under_any_delay_and_403s_do_not() {
    let page = |status| reply(status, "").header("content-type", "text/html");
    for (settings, answer, backs_off) in [
        ("", page(202), true),
        ("", page(403).header("cf-mitigated", "challenge"), true),
        ("", page(500), true),
        ("", page(403), false),
        ("", reply(202, "{}").header("content-type", "application/json"), false),
        ("pacing.latency_factor = 0", page(500), false),
    ] {
        let (site, gate) = (Site::http("").await, Gate::start(settings));
        for path in ["/1", "/2", "/3", "/4"] {
            site.set(path, answer.clone());
            gate.get(&site.url(path)).await;
        }
        match backs_off {
            true => assert_spaced(&site.pages()[2..], 1000),
            false => assert!(!gate.decided("waited_for").contains(&"backoff".into())),
        }
    }
}

#[tokio::test]
async fn a_run_of_dropped_connections_backs_off() {
    let times = Arc::new(Mutex::new(Vec::new()));
    let seen = times.clone();
    let port = raw_site(move |mut tcp| {
        let seen = seen.clone();
        async move {
            read_head(&mut tcp).await;
            seen.lock().push(SystemTime::now());
        }
    });
    let (port, gate) = (port.await, Gate::start("site = [{ hosts = '*', exempt = 'ours' }]"));
    for page in 0..4 {
        assert_eq!(gate.get(&format!("http://a.test:{port}/{page}")).await.status, 502);
    }
    let times = times.lock();
    assert!(times[3].duration_since(times[2]).unwrap() >= Duration::from_secs(1), "{times:?}");
}

#[tokio::test]
async fn a_wait_is_heard_although_the_answers_http2_length_is_wrong() {
    const HEAD: Frame =
        Frame::Head(&[(":status", "429"), ("retry-after", "2"), ("content-length", "9")]);
    let site = FrameSite::start(|_| &[HEAD, Frame::LastData("wait")]).await;
    let (gate, start) =
        (Gate::start("site = [{ hosts = '*', exempt = 'ours' }]"), SystemTime::now());
    assert_eq!(gate.get(&site.url).await.text(), "page");
    assert!(start.elapsed().unwrap() >= Duration::from_secs(2));
    assert_eq!(site.versions(), ["2", "1.1"]);
}

#[tokio::test]
async fn a_domain_that_backs_off_is_not_even_asked_for_robots_txt() {
    let (site, gate) = (Site::http("").await, Gate::start("pacing.max_wait = '5s'"));
    site.set("/", reply(429, "").header("retry-after", "200"));
    for number in 0..10 {
        let got = gate.get(&site.url_at(&format!("s{number}.shop.test"), "/")).await;
        assert_eq!(got.outcome(), (429, if number < 3 { "" } else { "rate_limited" }));
    }
    assert_eq!((site.pages().len(), site.robots_fetches()), (3, 3));
    assert_eq!(gate.get(&site.url_at("other.test", "/open")).await.status, 200);
}
