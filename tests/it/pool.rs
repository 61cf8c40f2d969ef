//! Which requests share a connection to a site, and when it is closed.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use http::Response;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::support::{Gate, Site, eventually, pause, raw_site, read_head, reply, site_tls};

const EXEMPT: &str = r#"site = [{ hosts = ["*"], exempt = "a test" }]"#;

/// Requests `path`, and gives the number of the connection on which the site got the request.
async fn connection_of(gate: &Gate, site: &Site, path: &str) -> usize {
    let responses = gate.records("response").len();
    assert_eq!(gate.get(&site.url(path)).await.status, 200);
    // The connection is back in the pool before its response is recorded.
    gate.await_records("response", responses + 1).await;
    site.seen().last().unwrap().connection
}

#[tokio::test]
async fn an_http2_response_without_a_length_is_complete_and_frees_its_connection() {
    let connections = Arc::new(AtomicUsize::new(0));
    let counter = connections.clone();
    let port = raw_site(move |tcp| {
        counter.fetch_add(1, SeqCst);
        async {
            let tls = site_tls("h2").accept(tcp).await.unwrap();
            let mut connection = h2::server::handshake(tls).await.unwrap();
            while let Some(Ok((request, mut respond))) = connection.accept().await {
                let mut body = respond.send_response(Response::new(()), false).unwrap();
                let page = if request.method() == "HEAD" { "" } else { "page" };
                body.send_data(page.into(), true).unwrap();
            }
        }
    });
    let (url, gate) = (format!("https://a.test:{}/", port.await), Gate::start(EXEMPT));
    let requests = [("GET", false), ("HEAD", false), ("GET", true), ("HEAD", true)].repeat(3);
    for (index, (method, http2)) in requests.into_iter().enumerate() {
        assert_eq!(gate.get(&url).method(method).http2(http2).await.status, 200);
        let response = &gate.await_records("response", index + 1).await[index];
        assert!(response["error"].is_null(), "{method}: {response}");
    }
    assert_eq!(connections.load(SeqCst), 1);
}

#[tokio::test]
async fn a_full_pool_keeps_the_connection_of_a_busy_host() {
    let (busy, others) = (Site::http("").await, Site::http("").await);
    let gate = Gate::start(&format!("{EXEMPT}\nlimits.idle_upstream = 4"));
    for host in 0..64 {
        assert_eq!(gate.get(&others.url_at(&format!("h{host}.test"), "/")).await.status, 200);
        if host >= 4 {
            assert_eq!(gate.get(&busy.url("/")).await.status, 200);
        }
    }
    assert!(busy.seen().iter().all(|request| request.connection == 0));

    assert_eq!(gate.get(&others.url_at("h0.test", "/")).await.status, 200);
    assert_eq!(others.seen().last().unwrap().connection, 64);
}

/// Beyond 96 idle connections, the gate gives up their buffers.
#[tokio::test]
async fn connections_that_carried_large_pages_are_reused_in_a_crowded_pool() {
    let (gate, page) = (Gate::start(""), "x".repeat(300_000));
    let mut sites = Vec::new();
    for _ in 0..110 {
        let site = Site::http("").await;
        site.set("/large", reply(200, &page));
        assert_eq!(gate.get(&site.url("/large")).await.text().len(), page.len());
        sites.push(site);
    }
    for site in &sites[100..] {
        assert_eq!(gate.get(&site.url("/large")).await.text().len(), page.len());
        assert!(site.seen().iter().all(|it| it.connection == site.seen()[0].connection));
    }
}

#[tokio::test]
async fn an_idle_connection_that_the_site_has_closed_costs_no_attempt() {
    let (answered, mut streams) = tokio::sync::mpsc::unbounded_channel();
    let port = raw_site(move |mut stream| {
        let answered = answered.clone();
        async move {
            read_head(&mut stream).await;
            stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok").await.unwrap();
            answered.send(stream).unwrap();
        }
    });
    let (url, gate) = (format!("http://127.0.0.1:{}", port.await), Gate::start(""));
    for (method, path) in [("GET", "/robots.txt"), ("POST", "/a"), ("POST", "/b")] {
        assert_eq!(gate.get(&format!("{url}{path}")).method(method).await.text(), "ok");
        let mut stream = streams.recv().await.unwrap();
        stream.shutdown().await.unwrap();
        // A gate that has answered a later event has also been told of the close.
        gate.status();
    }
    assert!(gate.records("retry").is_empty());
}

#[tokio::test]
async fn a_connection_that_is_authenticated_serves_its_caller_alone() {
    for scheme in ["NTLM", "negotiate"] {
        let (site, gate) = (Site::http("").await, Gate::start(EXEMPT));
        let mut caller = TcpStream::connect(gate.address).await.unwrap();
        let mut head = async |headers: &str| {
            let request = format!("HEAD {} HTTP/1.1\r\n{headers}\r\n", site.url("/own"));
            caller.write_all(request.as_bytes()).await.unwrap();
            assert!(read_head(&mut caller).await.starts_with("HTTP/1.1 200"));
            site.seen().last().unwrap().connection
        };
        let own = head(&format!("Authorization: {scheme} dG9rZW4=\r\n")).await;
        gate.await_records("response", 1).await;
        assert_ne!(connection_of(&gate, &site, "/other").await, own);
        assert_eq!([head("").await, head("").await], [own, own]);
        drop(caller);
        assert_ne!(connection_of(&gate, &site, "/other").await, own);
    }
}

#[tokio::test]
async fn a_reload_keeps_a_connection_unless_the_new_settings_would_not_have_made_it() {
    let (site, gate) = (Site::https("").await, Gate::start(""));
    let get = || gate.get(&site.url("/"));
    let first = connection_of(&gate, &site, "/").await;
    gate.reload("pacing.burst = 2\nupstream.read_timeout = '50s'").await;
    assert_eq!(connection_of(&gate, &site, "/").await, first);

    gate.reload("upstream.hosts = { 'a.test' = '127.0.0.2' }").await;
    assert_eq!(get().await.outcome(), (502, "upstream_failed"));
    gate.reload("").await;
    assert_ne!(connection_of(&gate, &site, "/").await, first);

    // The gate's own CA has signed nothing of the site's.
    std::fs::copy(gate.ca_path(), gate.path("site-ca.pem")).unwrap();
    gate.reload("").await;
    assert_eq!(get().await.header("proxy-status"), "crawlgate; error=tls_certificate_error");
}

#[tokio::test]
async fn reloads_during_an_event_stream_leave_no_connections_behind() {
    let events = raw_site(|mut tcp| async move {
        read_head(&mut tcp).await;
        tcp.write_all(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n").await.unwrap();
        pending::<()>().await;
    });
    let events = format!("http://a.test:{}/", events.await);
    let (site, gate) = (Site::http("").await, Gate::start(EXEMPT));
    let descriptors = || std::fs::read_dir(format!("/proc/{}/fd", gate.pid())).unwrap().count();
    pause(500).await;
    let (before, mut streams) = (descriptors(), Vec::new());
    for round in 1..=3 {
        streams.push(gate.get(&events).stream().await.unwrap());
        for host in 0..10 {
            assert_eq!(gate.get(&site.url_at(&format!("h{host}.test"), "/")).await.status, 200);
        }
        gate.reload(&format!("{EXEMPT}\nupstream.allow = ['127.0.0.0/{}']", 8 + round)).await;
    }
    let expected = before + 2 * streams.len();
    eventually("the idle connections to close", async || (descriptors() <= expected).then_some(()))
        .await;
}
