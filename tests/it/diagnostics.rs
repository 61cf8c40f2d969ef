//! `--log-level` and `CRAWLGATE_LOG`.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::MetadataExt;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::signal::Signal;
use serde_json::Value;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::names::namespace::{Reply, in_namespace, name_server, write_etc};
use crate::run::Run;
use crate::support::{Gate, Site, closed_port, eventually, raw_site, read_head, reply};

/// Starts a gate with `CRAWLGATE_LOG` set to `filter`.
fn serve(settings: &str, filter: &str, flags: &[&str]) -> Gate {
    let mut gate = Gate::prepare(settings);
    gate.serve_with(gate.command().env("CRAWLGATE_LOG", filter).arg("serve").args(flags));
    gate
}

/// The log of a gate that has forwarded one request, and that request's id.
async fn log_of_a_request(filter: &str, flags: &[&str]) -> (String, String) {
    let (site, mut gate) = (Site::https("").await, serve("", filter, flags));
    assert_eq!(gate.get(&site.url("/")).await.status, 200);
    gate.signal(Signal::SIGHUP);
    gate.await_records("reload", 1).await;
    assert!(gate.stop().await.success());
    (gate.stderr(), gate.decided("id").remove(0))
}

/// The lines of the gate's log that carry the id of an audit record.
fn lines_of(gate: &Gate, record: &Value) -> Vec<String> {
    let id = format!(" id={} ", record["id"].as_str().unwrap());
    gate.stderr().lines().filter(|line| line.contains(&id)).map(String::from).collect()
}

#[tokio::test]
async fn each_step_of_a_request_that_waits_is_a_line_with_its_id_and_a_time() {
    // The two sites have one host, and so one queue, but each has its own robots.txt.
    let (busy, site) = (Site::http("").await, Site::http("").await);
    busy.set("/never", reply(200, "").after(600_000));
    let gate = serve("pacing.concurrency = 1", "", &["--log-level", "debug"]);
    let ahead = tokio::spawn(gate.get(&busy.url("/never")).attempt());
    busy.await_request("/never").await;
    let waiting = tokio::spawn(gate.get(&site.url("/page")).into_future());
    let has_queued = async || gate.stderr().contains("for concurrency").then_some(());
    eventually("the wait", has_queued).await;
    ahead.abort();
    assert_eq!(waiting.await.unwrap().status, 200);

    gate.await_records("response", 2).await;
    let lines = lines_of(&gate, &gate.records("decision")[1]);
    let mut rest = lines.iter();
    for step in [
        "/page from 127.0.0.1",
        "fetching http://a.test",
        "dialled",
        "looked up /robots.txt",
        "for concurrency",
        "verdict: ",
        "sending the request",
        "the response is 200",
        "ended after",
    ] {
        assert!(rest.any(|line| line.contains(step)), "no {step:?} in its place in {lines:#?}");
    }
    for line in lines {
        let time = line.strip_prefix("crawlgate: debug: ").unwrap().split(' ').next().unwrap();
        time.parse::<jiff::Timestamp>().unwrap();
    }
}

#[test]
#[ignore = "needs root, unshare and ip"]
fn a_dns_lookup_is_a_line_with_the_id_of_its_request() {
    in_namespace(async || {
        write_etc("resolv.conf", "nameserver 127.0.0.53\noptions timeout:30");
        let _server = name_server("127.0.0.53", |_: &str, _| Reply::Addresses("127.0.0.1")).await;
        let site = Site::http("").await;
        let gate = serve("upstream.hosts = {}", "debug", &[]);
        assert_eq!(gate.get(&site.url("/")).await.status, 200);
        let lines = lines_of(&gate, &gate.records("decision")[0]);
        for step in ["asking the name servers for a.test", "a.test resolves to [127.0.0.1]"] {
            assert!(lines.iter().any(|line| line.contains(step)), "no {step:?} in {lines:#?}");
        }
    });
}

#[tokio::test]
async fn a_retry_is_a_line_with_the_id_of_its_request() {
    // The site answers one request on each connection, and closes at the second.
    let port = raw_site(async |mut tcp: TcpStream| {
        read_head(&mut tcp).await;
        tcp.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n").await.ok()?;
        Some(read_head(&mut tcp).await)
    });
    let url = format!("http://a.test:{}/", port.await);
    let gate = serve("", "debug", &[]);
    let retried = eventually("a retry", async || {
        assert_eq!(gate.get(&url).await.status, 200);
        gate.records("retry").pop()
    });
    let lines = lines_of(&gate, &retried.await);
    assert!(lines.iter().any(|line| line.contains("retrying, as attempt 2")), "{lines:#?}");
}

#[tokio::test]
async fn no_secret_is_shown_even_at_trace() {
    let parent = Gate::start(
        r#"
        client = [{ name = "me", password = "hunter2-parent" }]
        site = [{ hosts = ["*"], tunnel = "a parent" }]
        "#,
    );
    let client = "client = [{ name = 'otter', password = 'hunter2-proxy' }]";
    let behind =
        format!("{client}\nupstream.parent = 'http://me:hunter2-parent@{}'", parent.address);
    let site = Site::https("User-agent: *\nDisallow: /private\n").await;
    site.set("/page", reply(200, "").header("set-cookie", "session=hunter2-site"));
    for settings in [client, &behind] {
        let mut gate = serve(settings, "trace,h2=trace,hyper=trace,rustls=trace", &[]);
        for (path, status, http2) in
            [("page", 200, false), ("page", 200, true), ("private", 403, true)]
        {
            let call = gate.get(&site.url(&format!("/{path}?access_token=hunter2-query")));
            let call = call.header("authorization", "Bearer hunter2-bearer");
            let call = call.header("cookie", "session=hunter2-cookie").http2(http2);
            assert_eq!(call.sign_in("otter", "hunter2-proxy").await.status, status);
        }
        let mistyped = gate.get("http://a.test/?token=hunter2").sign_in("otter", "hunter2-wrong");
        assert_eq!(mistyped.await.status, 407);
        assert!(gate.stop().await.success());

        let log = gate.stderr();
        assert!(log.contains("crawlgate: debug: ") && !log.contains("hunter2"), "{log}");
        for credentials in ["otter:hunter2", "me:hunter2-p"] {
            assert!(!log.contains(&BASE64_STANDARD.encode(credentials)[..16]), "{log}");
        }
        // h2 logs every frame, under module names such as these.
        assert!(!log.contains(" codec: ") && !log.contains(" proto: "), "{log}");
    }
}

#[tokio::test]
async fn by_default_no_step_is_shown_and_the_flag_wins_over_the_variable() {
    for (filter, flags) in [("", &[][..]), ("debug", &["--log-level", "info"])] {
        let (log, id) = log_of_a_request(filter, flags).await;
        assert!(log.contains("reloaded") && !log.contains("debug") && !log.contains(&id), "{log}");
    }
    assert_eq!(log_of_a_request("off", &[]).await.0, "");
}

#[tokio::test]
async fn a_filter_selects_one_module_whose_lines_keep_the_id() {
    for filter in ["crawlgate::upstream=debug", "upstream=debug"] {
        let (log, id) = log_of_a_request(filter, &[]).await;
        assert!(log.contains(&format!(" id={id} upstream: ")) && log.contains("reloaded"), "{log}");
        assert!(!log.contains(" gate: "), "{log}");
    }
}

#[test]
fn every_command_takes_the_flag_and_a_bad_value_names_the_levels() {
    let gate = Gate::prepare("");
    gate.stdout(&["--log-level", "debug", "config", "check"]);
    gate.stdout(&["site", "list", "--log-level=TRACE"]);
    let (code, _, said) = gate.cli(&["config", "check", "--log-level", "loud"]);
    assert!(code == 2 && said.contains("off, error, warn, info, debug, trace"), "{said}");
    for bad in ["verbose", "crawlgate=loud", "debug,[", "\x1b[2J\n"] {
        let output = gate.command().env("CRAWLGATE_LOG", bad).arg("man").output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert_eq!((output.status.code(), said.lines().count()), (Some(2), 1), "{said}");
        assert!(said.contains("CRAWLGATE_LOG") && said.contains("debug or trace"), "{said}");
        assert!(!said.contains('\x1b'));
    }
}

#[tokio::test]
async fn run_shows_the_steps_and_leaves_the_crawler_its_own_flag() {
    let (site, gate) = (Site::http("").await, Gate::prepare(""));
    let (_, out, said) = gate.cli(&["run", "echo", "--log-level", "loud"]);
    assert!(out == "--log-level loud\n" && !said.contains("debug"), "{out}{said}");

    let run = Run::start(&gate, &["--log-level", "debug"]);
    assert_eq!(run.get(&site.url("/")).await.status, 200);
    let said = run.finish();
    let (steps, summary) = said.split_once("1 allowed").unwrap();
    assert!(steps.contains(" id=") && !summary.contains("debug: "), "{said}");
}

#[tokio::test]
async fn the_journal_gets_a_priority_in_place_of_the_time() {
    let (site, mut gate) = (Site::http("").await, Gate::prepare(""));
    let stderr = std::fs::File::create(gate.path("stderr")).unwrap().metadata().unwrap();
    let stream = format!("{}:{}", stderr.dev(), stderr.ino());
    gate.serve_with(
        gate.command().env("JOURNAL_STREAM", stream).args(["serve", "--log-level=debug"]),
    );
    gate.get(&site.url("/")).await;
    let start = format!("<7>id={} ", gate.decided("id")[0]);
    assert!(gate.stderr().lines().any(|line| line.starts_with(&start)), "{}", gate.stderr());
}

#[tokio::test]
async fn a_flood_that_nobody_reads_is_counted_and_holds_up_neither_requests_nor_other_messages() {
    let port = closed_port();
    let site = Site::http("User-agent: *\nDisallow: /\n").await;
    let mut gate = Gate::prepare(&format!("listen = '127.0.0.1:{port}'"));
    let (reader, mut stderr) = std::io::pipe().unwrap();
    let capacity = fcntl(&stderr, FcntlArg::F_GETPIPE_SZ).unwrap();
    stderr.write_all(&vec![b'\n'; capacity as usize]).unwrap();
    let stdout = std::process::Stdio::null();
    gate.spawn(gate.command().args(["serve", "--log-level=debug"]).stdout(stdout).stderr(stderr));
    gate.address.set_port(port);
    eventually("the listener", async || TcpStream::connect(gate.address).await.ok()).await;

    // Each request's URL is in a line, so these are more than the 4 MiB that may wait.
    let request = format!("GET {}{} HTTP/1.0\r\n\r\n", site.url("/"), "a".repeat(7000));
    for _ in 0..700 {
        assert_eq!(&gate.raw(&request).await[9..12], "403");
    }
    gate.stdout(&["reload"]);
    let reading = std::thread::spawn(|| {
        let lines = BufReader::new(reader).lines().map(Result::unwrap);
        let awaited = ["messages were dropped", "reloaded the settings"];
        lines.filter(|line| awaited.iter().any(|text| line.contains(text))).take(2).count()
    });
    eventually("both messages", async || reading.is_finished().then_some(())).await;
    assert_eq!(reading.join().unwrap(), 2);
}
