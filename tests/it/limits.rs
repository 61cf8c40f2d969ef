//! What happens past each limit.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::{Gate, Site, eventually, raw_site, read_head, together};

/// A connection that has made one request and stays open.
async fn kept_open(gate: &Gate, site: &Site) -> TcpStream {
    let mut stream = TcpStream::connect(gate.address).await.unwrap();
    stream.write_all(format!("HEAD {} HTTP/1.1\r\n\r\n", site.url("/")).as_bytes()).await.unwrap();
    assert!(read_head(&mut stream).await.starts_with("HTTP/1.1 200"));
    stream
}

#[tokio::test]
async fn a_connection_too_many_is_told_so_and_room_comes_back() {
    for limit in ["limits.connections", "limits.connections_per_client"] {
        let (site, gate) = (Site::http("").await, Gate::start(&format!("{limit} = 2")));
        let held = [kept_open(&gate, &site).await, kept_open(&gate, &site).await];
        let refused = gate.get(&site.url("/")).await;
        assert_eq!((refused.outcome(), refused.header("retry-after")), ((503, "overloaded"), "5"));
        assert!(refused.text().contains(limit), "{}", refused.text());
        drop(held);
        eventually("room", async || (gate.get(&site.url("/")).await.status == 200).then_some(()))
            .await;
    }
}

#[tokio::test]
async fn a_full_queue_refuses_at_once() {
    for (limit, outcome) in
        [("queued_per_host", (429, "rate_limited")), ("queued", (503, "overloaded"))]
    {
        let site = Site::http("User-agent: *\nCrawl-delay: 100\n").await;
        let gate = Gate::start(&format!("limits.{limit} = 1"));
        gate.get(&site.url("/")).await;
        let refused = tokio::select! {
            reply = gate.get(&site.url("/")).into_future() => reply,
            reply = gate.get(&site.url("/")).into_future() => reply,
        };
        assert_eq!(refused.outcome(), outcome);
        assert!(refused.text().contains(&format!("limits.{limit}\n")), "{}", refused.text());
    }
}

#[tokio::test]
async fn oversized_urls_and_headers_are_refused_on_record() {
    let (site, gate) = (Site::http("").await, Gate::start(""));
    let long = |kibibytes: usize| "x".repeat(kibibytes * 1024);
    let ordinary = gate.get(&site.url(&format!("/{}", long(15)))).header("cookie", &long(40));
    assert_eq!(ordinary.await.status, 200);
    let refused = gate.get(&site.url(&format!("/{}", long(17)))).await;
    assert!(refused.status == 400 && refused.text().contains("limits.url_size"));
    let request = format!("GET {} HTTP/1.1\r\nCookie: {}\r\n\r\n", site.url("/"), long(500));
    assert!(gate.raw(request).await.starts_with("HTTP/1.1 431"));
    assert_eq!(gate.await_records("decision", 3).await[2]["reason"], "bad_request");
}

#[tokio::test]
async fn clients_that_go_quiet_are_let_go_at_every_stage() {
    let site = Site::http("").await;
    let gate = Gate::start(
        r#"
        limits = { idle_timeout = "500ms", handshake_timeout = "500ms" }
        upstream.read_timeout = "1s"
        "#,
    );
    let (url, connect) = (site.url("/"), "CONNECT a.test:443 HTTP/1.1\r\n\r\n");
    let (nothing, after_a_request, in_a_tunnel, in_a_handshake, in_a_head, in_an_upload) = tokio::join!(
        gate.raw(""),
        gate.raw(format!("GET {url} HTTP/1.1\r\n\r\n")),
        gate.raw(connect),
        gate.raw(format!("{connect}\x16\x03\x01")),
        gate.raw("GET http://a.test/ HT"),
        gate.raw(format!("PUT {url} HTTP/1.1\r\nContent-Length: 9\r\n\r\nhalf")),
    );
    assert_eq!([nothing, in_a_head], ["", ""]);
    assert!(
        [after_a_request, in_a_tunnel, in_a_handshake]
            .iter()
            .all(|it| it.starts_with("HTTP/1.1 200"))
    );
    assert!(in_an_upload.contains("upload stalled"), "{in_an_upload}");
}

#[tokio::test]
async fn a_request_that_is_held_is_not_idle() {
    let site = Site::https("User-agent: *\nCrawl-delay: 7\n").await;
    let gate = Gate::start(r#"limits.idle_timeout = "1s""#);
    let replies = together([false, true].map(|http2| gate.get(&site.url("/")).http2(http2))).await;
    assert_eq!([replies[0].status, replies[1].status], [200, 200]);
}

#[tokio::test]
async fn a_client_that_stops_reading_loses_its_place() {
    let port = raw_site(|stream| async {
        let mut tls = crate::support::site_tls("http/1.1").accept(stream).await.unwrap();
        read_head(&mut tls).await;
        tokio::io::copy(
            &mut (&b"HTTP/1.1 200 OK\r\n\r\n"[..]).chain(tokio::io::repeat(0)),
            &mut tls,
        )
        .await
    });
    let gate = Gate::start(
        "limits.client_timeout = \"500ms\"\nsite = [{ hosts = [\"*\"], exempt = \"a test\" }]",
    );
    let url = format!("https://a.test:{}/", port.await);
    let _unread = (gate.get(&url).stream().await, gate.get(&url).http2(true).stream().await);
    assert!(gate.await_records("response", 2).await.iter().all(|it| it["error"].is_string()));
}

/// A command that runs the binary with a soft limit of 40 descriptors, and a hard limit of 80.
fn with_80_descriptors(gate: &Gate) -> Command {
    let plain = gate.command();
    let mut limited = Command::new("sh");
    limited.args(["-c", r#"ulimit -Sn 40 && ulimit -Hn 80 && exec "$0" "$@""#]);
    limited.arg(plain.get_program());
    limited.envs(plain.get_envs().filter_map(|(name, value)| Some((name, value?))));
    limited
}

fn serve_with_80_descriptors(gate: &mut Gate) {
    gate.serve_with(with_80_descriptors(gate).arg("serve"));
}

#[test]
fn a_low_descriptor_limit_is_not_mentioned_while_connections_are_the_default_or_fit() {
    for settings in ["", "limits.connections = 20000", "limits.connections = 40"] {
        let mut gate = Gate::prepare(settings);
        serve_with_80_descriptors(&mut gate);
        let said = gate.stderr() + &gate.greeting;
        for word in ["warning", "descriptors", "open files", "limits.connections"] {
            assert!(!said.contains(word), "{settings}: {said}");
        }
    }
}

#[test]
fn more_connections_than_fit_get_a_warning_at_the_start_and_at_a_reload() {
    let mut gate = Gate::prepare("limits.connections = 100");
    serve_with_80_descriptors(&mut gate);
    let said = gate.stderr();
    assert!(said.contains("warning: limits.connections is 100, but the limit of 80 "), "{said}");
    assert!(said.contains("raise that limit to 2248 (ulimit -n"), "{said}");

    gate.configure("limits.connections = 200");
    let (_, _, said) = gate.cli(&["reload"]);
    assert!(said.contains("warning: limits.connections is 200"), "{said}");
}

#[tokio::test]
async fn a_run_that_is_out_of_descriptors_names_the_fix() {
    let gate = Gate::prepare("");
    let mut run = with_80_descriptors(&gate);
    run.args(["run", "--no-capture", "--", "sh", "-c", "echo $CRAWLGATE_PROXY; read -r _"]);
    run.stderr(std::fs::File::create(gate.path("stderr")).unwrap());
    let mut run = run.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let address = BufReader::new(run.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let mut crowd = Vec::new();
    for _ in 0..100 {
        crowd.push(TcpStream::connect(&address).await.unwrap());
    }
    let fix = "raise the limit on open files";
    eventually("the warning", async || gate.stderr().contains(fix).then_some(())).await;
    drop(crowd);
    // The wait closes the command's stdin, which ends it.
    run.wait().unwrap();
}

#[tokio::test]
async fn running_out_of_descriptors_slows_accepting_and_passes() {
    let (site, mut gate) = (Site::http("").await, Gate::prepare(""));
    serve_with_80_descriptors(&mut gate);
    let limits = std::fs::read_to_string(format!("/proc/{}/limits", gate.pid())).unwrap();
    let open_files = limits.lines().find_map(|line| line.strip_prefix("Max open files")).unwrap();
    assert_eq!(open_files.split_whitespace().next(), Some("80"), "it raises its own limit");

    let mut crowd = Vec::new();
    for _ in 0..100 {
        crowd.push(TcpStream::connect(gate.address).await.unwrap());
    }
    let fix = "raise the limit on open files";
    eventually("the warning", async || gate.stderr().contains(fix).then_some(())).await;
    crowd[0].write_all(format!("GET {} HTTP/1.1\r\n\r\n", site.url("/")).as_bytes()).await.unwrap();
    assert!(read_head(&mut crowd[0]).await.contains("overloaded"), "the site is not to blame");
    drop(crowd);
    let descriptors = || std::fs::read_dir(format!("/proc/{}/fd", gate.pid())).unwrap().count();
    eventually("the crowd to be gone", async || (descriptors() < 40).then_some(())).await;
    eventually("service", async || (gate.get(&site.url("/")).await.status == 200).then_some(()))
        .await;
}
