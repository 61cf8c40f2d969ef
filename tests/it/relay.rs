//! What is allowed passes unchanged and streamed, in every protocol.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use http::Version;
use http_body_util::BodyExt;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::{
    Gate, Site, SiteBuilder, eventually, pause, raw_site, read_head, reply, site_tls,
};

const RULES: &str = "User-agent: *\nDisallow: /private\n";
/// For raw sites, which would otherwise have to speak of robots.txt first.
const EXEMPT: &str = r#"site = [{ hosts = ["*"], exempt = "a test" }]"#;

async fn send(stream: &mut (impl AsyncWrite + Unpin), text: &str) {
    stream.write_all(text.as_bytes()).await.unwrap();
    stream.flush().await.unwrap();
}

async fn rest(stream: &mut (impl AsyncRead + Unpin)) -> std::io::Result<String> {
    let mut text = String::new();
    stream.read_to_string(&mut text).await.map(|_| text)
}

/// The URL of a site that answers any request with these bytes and hangs up.
async fn canned(response: &'static str) -> String {
    let port = raw_site(move |mut stream| async move {
        read_head(&mut stream).await;
        send(&mut stream, response).await;
    });
    format!("http://a.test:{}/", port.await)
}

#[tokio::test]
async fn every_pairing_of_http1_and_http2_is_checked_and_relayed() {
    let gate = Gate::start("");
    let upload: Vec<u8> = (0..3_000_000_u32).map(|n| (n % 251) as u8).collect();
    for (protocol, version) in [("http/1.1", Version::HTTP_11), ("h2", Version::HTTP_2)] {
        for http2 in [false, true] {
            let site = SiteBuilder { tls: Some(protocol), ..Default::default() }.start(RULES).await;
            site.on("/echo", |seen| reply(201, &seen.body).header("x-site", "1"));
            let call =
                gate.get(&site.url("/echo")).http2(http2).method("POST").body(upload.clone());
            let echo = call.header("cookie", "a=1").header("cookie", "b=2").await;
            assert!(
                (echo.status, echo.header("x-site"), &echo.body[..]) == (201, "1", &upload[..])
            );
            assert_eq!(gate.get(&site.url("/private")).http2(http2).await.status, 403);

            let seen = &site.pages()[0];
            assert_eq!((site.pages().len(), seen.version, &seen.method[..]), (1, version, "POST"));
            assert_eq!(seen.header("cookie"), if http2 { "a=1; b=2" } else { "a=1" });
        }
    }
    let responses = gate.await_records("response", 4).await;
    assert!(
        responses.iter().all(|it| it["bytes"] == upload.len() && it["error"].is_null()),
        "{responses:?}"
    );
}

#[tokio::test]
async fn an_http2_body_without_a_length_ends_and_brings_its_trailers() {
    let port = raw_site(|stream| async {
        let service = hyper::service::service_fn(|_| async {
            let trailers = [("x-sum".parse().unwrap(), "7".parse().unwrap())].into_iter().collect();
            let body =
                http_body_util::Full::new(bytes::Bytes::from("body")).map_frame(|frame| frame);
            let body = body.with_trailers(async { Some(Ok(trailers)) });
            http::Response::builder().header("trailer", "x-sum").body(body)
        });
        let stream = hyper_util::rt::TokioIo::new(site_tls("h2").accept(stream).await.unwrap());
        let server = hyper::server::conn::http2::Builder::new(hyper_util::rt::TokioExecutor::new());
        server.serve_connection(stream, service).await
    });
    let (url, gate) = (format!("https://a.test:{}/", port.await), Gate::start(EXEMPT));
    for http2 in [false, true] {
        let reply = gate.get(&url).http2(http2).header("te", "trailers").await;
        assert_eq!((&reply.text()[..], reply.header("content-length")), ("body", ""));
        assert_eq!(reply.trailers["x-sum"], "7");
    }
}

#[tokio::test]
async fn a_site_that_insists_on_http1_gets_it() {
    let port = raw_site(|stream| async {
        let mut tls = site_tls("h2").accept(stream).await.unwrap();
        if tls.get_ref().1.alpn_protocol() != Some(b"h2") {
            read_head(&mut tls).await;
            return send(&mut tls, "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\nold way").await;
        }
        let mut connection = h2::server::handshake(tls).await.unwrap();
        while let Some(Ok((_, mut respond))) = connection.accept().await {
            respond.send_reset(h2::Reason::HTTP_1_1_REQUIRED);
        }
    });
    let url = format!("https://a.test:{}/", port.await);
    assert_eq!(Gate::start("").get(&url).await.text(), "old way");
    // Here it is the page that meets the demand, and not the fetch of robots.txt.
    let gate = Gate::start(EXEMPT);
    assert_eq!(gate.get(&url).await.text(), "old way");
    let causes: Vec<_> = gate.records("retry").iter().map(|it| it["cause"].clone()).collect();
    assert_eq!(causes, ["the site requires HTTP/1.1"]);
}

#[tokio::test]
async fn only_hop_by_hop_headers_are_removed_and_the_rest_keep_case_and_order() {
    let port = raw_site(|mut stream| async move {
        let head = read_head(&mut stream).await;
        let response = "HTTP/1.1 200 Fine\r\nConnection: x-hop\r\nX-Hop: 1\r\nzETA: 1\r\n\
                        Keep-Alive: timeout=5\r\nCrawlgate-Reason: forged\r\nAlpha: 2\r\n";
        send(&mut stream, &format!("{response}Content-Length: {}\r\n\r\n{head}", head.len())).await;
    });
    let authority = format!("a.test:{}", port.await);
    let request = format!(
        "GET http://{authority}/a/../%7e?q HTTP/1.1\r\nHost: {authority}\r\nProxy-Connection: x\r\n\
         zETA: 1\r\nConnection: close, X-Hop, Upgrade\r\nX-Hop: 1\r\nUpgrade: h2c\r\nAlpha: 2\r\n\r\n"
    );
    let at_site =
        format!("GET /a/../%7e?q HTTP/1.1\r\nHost: {authority}\r\nzETA: 1\r\nAlpha: 2\r\n\r\n");
    let head = format!(
        "HTTP/1.1 200 Fine\r\nzETA: 1\r\nAlpha: 2\r\nContent-Length: {}\r\n",
        at_site.len()
    );
    let response = Gate::start(EXEMPT).raw(request).await.replace("Connection: close\r\n", "");
    assert_eq!(response, format!("{head}\r\n{at_site}"));
}

#[tokio::test]
async fn headers_keep_their_order_across_versions_and_host_comes_first() {
    let gate = Gate::start("");
    for (protocol, http2, expected) in [
        ("h2", false, "user-agent x-a x-b x-c"),
        ("h2", true, "user-agent x-a x-b x-c"),
        ("http/1.1", true, "host user-agent x-a x-b x-c"),
    ] {
        let site = SiteBuilder { tls: Some(protocol), ..Default::default() }.start("").await;
        let mut call = gate.get(&site.url("/")).http2(http2);
        if !http2 {
            call = call.header("host", &format!("a.test:{}", site.port));
        }
        call.header("x-a", "1").header("x-b", "2").header("x-c", "3").await;
        let names: Vec<_> = site.pages()[0].headers.keys().map(ToString::to_string).collect();
        assert_eq!(names.join(" "), expected);
    }
}

#[tokio::test]
async fn via_is_added_only_on_request() {
    let (site, gate) = (Site::http("").await, Gate::start("upstream.via = true"));
    assert_eq!(gate.get(&site.url("/")).await.header("via"), "1.1 crawlgate");
    assert!(site.seen().iter().all(|seen| seen.header("via") == "1.1 crawlgate"));
}

#[tokio::test]
async fn redirects_and_ranges_are_relayed_as_they_are() {
    let (site, gate) = (Site::http(RULES).await, Gate::start(""));
    site.set("/old", reply(302, "").header("location", "/private"));
    site.on("/film", |seen| {
        reply(206, seen.header("range")).header("content-range", "bytes 0-8/99")
    });
    let moved = gate.get(&site.url("/old")).await;
    assert_eq!((moved.status, moved.header("location")), (302, "/private"));
    let part = gate.get(&site.url("/film")).header("range", "bytes=0-8").await;
    assert_eq!(
        (part.status, &part.text()[..], part.header("content-range")),
        (206, "bytes=0-8", "bytes 0-8/99")
    );
    assert_eq!(gate.get(&site.url("/12345")).method("HEAD").await.header("content-length"), "11");
    assert_eq!(site.paths(), ["/old", "/film", "/12345"]);
}

#[tokio::test]
async fn connections_to_sites_are_shared_by_clients_under_one_cap() {
    let sites = [Site::https(RULES).await, Site::http(RULES).await];
    let gate = Gate::start("limits.idle_upstream = 1");
    for (site, count) in sites.iter().flat_map(|site| [site; 8]).zip(1..) {
        gate.get(&site.url("/")).await;
        // The site's connection is idle by the time that the response is on record.
        gate.await_records("response", count).await;
    }
    assert!(sites[0].seen().iter().all(|seen| seen.connection < 4));

    let before = sites.each_ref().map(|site| site.seen().iter().map(|it| it.connection).max());
    crate::support::together(sites.each_ref().map(|site| gate.get(&site.url("/")))).await;
    let after = sites.each_ref().map(|site| site.seen().iter().map(|it| it.connection).max());
    assert_ne!(before, after, "only one connection was kept");
}

#[tokio::test]
async fn the_leaf_names_exactly_the_host_and_ipv6_works() {
    let gate = Gate::start("");
    let v6 = SiteBuilder { tls: Some("h2"), ip: Some("::1"), ..Default::default() }.start("").await;
    let v4 = Site::https("").await;
    for url in [
        v4.url_at("shop.co.test", "/"),
        v4.url_at("127.0.0.1", "/"),
        v6.url_at("[::1]", "/"),
        v6.url_at("localhost", "/"),
    ] {
        assert_eq!(gate.get(&url).await.status, 200, "{url}");
        // After a CONNECT to an address, the leaf is for the name that the client gives.
        let is_address = !url.contains("shop") && !url.contains("localhost");
        assert_eq!(gate.get(&url).tls_as("other.co.test").await.is_ok(), is_address, "{url}");
    }
}

#[tokio::test]
async fn plain_http_inside_connect_is_checked_and_other_bytes_are_not_relayed() {
    let (site, gate) = (Site::http(RULES).await, Gate::start(""));
    let authority = format!("a.test:{}", site.port);
    // All at once, as a client may that does not wait for the answer to CONNECT.
    let connect = format!("CONNECT {authority} HTTP/1.0\r\n\r\n");
    let get = |path, then| {
        format!("GET {path} HTTP/1.1\r\nHost: {authority}\r\nConnection: {then}\r\n\r\n")
    };
    let answers = gate
        .raw([connect.clone(), get("/open", "keep-alive"), get("/private", "close")].concat())
        .await;
    assert!(answers.contains("page /open") && answers.contains("HTTP/1.1 403"), "{answers}");

    gate.raw(format!("{connect}\0\x01binary")).await;
    gate.raw(format!("{connect}SSH-2.0-client\r\n")).await;
    gate.raw(format!("{connect}{connect}")).await;
    gate.await_records("decision", 5).await;
    assert_eq!(gate.decided("reason")[2..], ["bad_request"; 3]);
    assert_eq!(site.paths(), ["/open"]);
}

#[tokio::test]
async fn another_host_inside_a_tunnel_gets_421() {
    let (site, gate) = (Site::https("").await, Gate::start(""));
    for host in
        [format!("b.test:{}", site.port), "a.test".into(), format!("b.test@a.test:{}", site.port)]
    {
        for http2 in [false, true] {
            let refused = gate.get(&site.url("/")).http2(http2).header("host", &host).await;
            assert_eq!(refused.outcome(), (421, "host_mismatch"), "{host}");
        }
    }
    let mut tls = gate.get(&site.url("/")).tls().await;
    send(&mut tls, &format!("GET {} HTTP/1.1\r\n\r\n", site.url_at("b.test", "/"))).await;
    assert!(read_head(&mut tls).await.starts_with("HTTP/1.1 421"));
    assert!(site.seen().is_empty());
}

#[tokio::test]
async fn https_as_the_proxys_scheme_is_explained_in_the_log() {
    let gate = Gate::start("");
    gate.raw(b"\x16\x03\x01\x00\x05hello").await;
    assert!(gate.stderr().contains("start the proxy's URL with http://"), "{}", gate.stderr());
}

#[tokio::test]
async fn a_websocket_is_checked_then_relayed_and_leaves_its_place_to_others() {
    let port = raw_site(|stream| async {
        let mut stream = site_tls("h2").accept(stream).await.unwrap();
        if stream.get_ref().1.alpn_protocol() == Some(b"h2") {
            let robots = hyper::service::service_fn(|_| async {
                http::Response::builder().body(RULES.to_owned())
            });
            let server =
                hyper::server::conn::http2::Builder::new(hyper_util::rt::TokioExecutor::new());
            return drop(
                server.serve_connection(hyper_util::rt::TokioIo::new(stream), robots).await,
            );
        }
        assert!(read_head(&mut stream).await.contains("Upgrade: websocket"));
        send(
            &mut stream,
            "HTTP/1.1 101 Switching\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\nhi ",
        )
        .await;
        let said = rest(&mut stream).await.unwrap();
        send(&mut stream, &said).await;
    });
    let (url, gate) =
        (format!("https://a.test:{}/", port.await), Gate::start("pacing.concurrency = 1"));
    let open = async |path| {
        let mut tls = gate.get(&url).tls().await;
        send(
            &mut tls,
            &format!("GET {path} HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"),
        )
        .await;
        (read_head(&mut tls).await, tls)
    };
    assert!(open("/private").await.0.starts_with("HTTP/1.1 403"));
    let (head, mut socket) = open("/chat").await;
    assert!(head.starts_with("HTTP/1.1 101") && head.contains("Upgrade: websocket"), "{head}");
    assert_eq!(gate.get(&url).await.status, 200);
    send(&mut socket, "there").await;
    socket.shutdown().await.unwrap();
    assert_eq!(rest(&mut socket).await.unwrap(), "hi there");
}

#[tokio::test]
async fn a_switch_that_nobody_asked_for_is_a_fault() {
    let url = canned("HTTP/1.1 101 Switching\r\nUpgrade: h2c\r\n\r\n").await;
    let reply = Gate::start(EXEMPT)
        .get(&url)
        .header("connection", "upgrade")
        .header("upgrade", "h2c")
        .await;
    assert_eq!(reply.outcome(), (502, "upstream_failed"));
}

#[tokio::test]
async fn events_arrive_while_their_stream_is_open_and_leave_their_place_to_others() {
    let port = raw_site(|mut stream| async move {
        read_head(&mut stream).await;
        send(&mut stream, "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: 1\n\n")
            .await;
        rest(&mut stream).await
    });
    let gate =
        Gate::start(&format!("pacing = {{ concurrency = 1, max_wait = \"20s\" }}\n{EXEMPT}"));
    let (url, mut streams) = (format!("http://a.test:{}/", port.await), Vec::new());
    for _ in 0..2 {
        let mut events = gate.get(&url).stream().await.unwrap().into_body();
        assert_eq!(events.frame().await.unwrap().unwrap().into_data().unwrap(), "data: 1\n\n");
        streams.push(events);
    }
}

#[tokio::test]
async fn a_slow_reader_holds_the_site_back() {
    let written = Arc::new(AtomicUsize::new(0));
    let count = written.clone();
    let port = raw_site(move |mut stream| {
        let count = count.clone();
        async move {
            read_head(&mut stream).await;
            send(&mut stream, "HTTP/1.1 200 OK\r\nContent-Length: 2147483648\r\n\r\n").await;
            while stream.write_all(&[0; 1 << 16]).await.is_ok() {
                count.fetch_add(1 << 16, Relaxed);
            }
        }
    });
    let gate = Gate::start(EXEMPT);
    let _unread = gate.get(&format!("http://a.test:{}/", port.await)).stream().await.unwrap();
    let stalled_at = eventually("the site to stall", async || {
        let before = written.load(Relaxed);
        pause(500).await;
        (written.load(Relaxed) == before).then_some(before)
    });
    assert!(stalled_at.await < 1 << 28, "only socket buffers lie between them");
}

#[tokio::test]
async fn an_upload_is_invited_only_once_it_is_allowed_and_may_outlast_read_timeout() {
    let (site, gate) = (Site::http(RULES).await, Gate::start(r#"upstream.read_timeout = "2s""#));
    let offer = async |path| {
        let mut stream = TcpStream::connect(gate.address).await.unwrap();
        let headers = "Expect: 100-continue\r\nTransfer-Encoding: chunked";
        send(&mut stream, &format!("PUT {} HTTP/1.1\r\n{headers}\r\n\r\n", site.url(path))).await;
        (read_head(&mut stream).await, stream)
    };
    assert!(offer("/private").await.0.starts_with("HTTP/1.1 403"));
    let (head, mut stream) = offer("/open").await;
    assert!(head.starts_with("HTTP/1.1 100"), "{head}");
    for _ in 0..10 {
        send(&mut stream, "1\r\nx\r\n").await;
        pause(250).await;
    }
    send(&mut stream, "0\r\n\r\n").await;
    assert!(read_head(&mut stream).await.starts_with("HTTP/1.1 200"));
    assert_eq!(site.pages()[0].body, "xxxxxxxxxx");
}

#[tokio::test]
async fn a_client_that_sends_its_whole_upload_first_still_gets_the_refusal() {
    let (site, gate) = (Site::http(RULES).await, Gate::start(""));
    let head =
        format!("POST {} HTTP/1.1\r\nContent-Length: 20000000\r\n\r\n", site.url("/private"));
    assert!(gate.raw(head + &"x".repeat(20_000_000)).await.starts_with("HTTP/1.1 403"));
}

#[tokio::test]
async fn old_sites_and_old_clients_work() {
    let gate = Gate::start(EXEMPT);
    let folded =
        canned("HTTP/1.0 200 OK\r\nX-Long: a\r\n b\r\nX-Spaced : c\r\n\r\nto the end").await;
    let reply = gate.get(&folded).await;
    assert_eq!((reply.header("x-long"), reply.header("x-spaced")), ("a b", "c"));
    assert_eq!(reply.text(), "to the end");

    let chunked = canned(
        "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\nContent-Length: 1\r\n\r\n2\r\nhi\r\n0\r\n\r\n",
    );
    let response = gate.raw(format!("GET {} HTTP/1.0\r\n\r\n", chunked.await)).await;
    assert_eq!(response, "HTTP/1.0 200 OK\r\n\r\nhi");

    let port = raw_site(|stream| async {
        let mut tls = site_tls("http/1.1").accept(stream).await.unwrap();
        read_head(&mut tls).await;
        send(&mut tls, "HTTP/1.1 200 OK\r\n\r\nno close_notify").await;
    });
    assert_eq!(
        gate.get(&format!("https://a.test:{}/", port.await)).await.text(),
        "no close_notify"
    );
}

#[tokio::test]
async fn a_response_that_the_site_cuts_short_reaches_every_client_as_cut_short() {
    let gate = Gate::start(EXEMPT);
    const CHUNKED: &str = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n";
    for response in ["HTTP/1.1 200 OK\r\nContent-Length: 8\r\n\r\nhalf", CHUNKED] {
        let port = raw_site(move |stream| async move {
            let mut tls = site_tls("http/1.1").accept(stream).await.unwrap();
            read_head(&mut tls).await;
            send(&mut tls, response).await;
        });
        let url = format!("https://a.test:{}/", port.await);
        for http2 in [false, true] {
            assert!(gate.get(&url).http2(http2).attempt().await.is_err(), "{response}");
        }
    }
    let mut old = TcpStream::connect(gate.address).await.unwrap();
    send(&mut old, &format!("GET {} HTTP/1.0\r\n\r\n", canned(CHUNKED).await)).await;
    assert!(rest(&mut old).await.is_err(), "an orderly close would pass for the end");
    for response in gate.await_records("response", 5).await {
        assert!(
            response["error"].as_str().unwrap().contains("cut the response short"),
            "{response}"
        );
    }
}

#[tokio::test]
async fn a_silent_site_gets_504_before_the_head_and_a_cut_after_it() {
    let gate = Gate::start(&format!("upstream.read_timeout = \"1s\"\n{EXEMPT}"));
    let silent_after = async |bytes: &'static str| {
        let port = raw_site(move |mut stream| async move {
            read_head(&mut stream).await;
            send(&mut stream, bytes).await;
            rest(&mut stream).await
        });
        gate.get(&format!("http://a.test:{}/", port.await)).attempt().await
    };
    assert_eq!(silent_after("").await.unwrap().outcome(), (504, "upstream_failed"));
    assert!(silent_after("HTTP/1.1 200 OK\r\n\r\nhalf").await.is_err());
}

#[tokio::test]
async fn a_malformed_robots_txt_response_is_502_with_no_advice_to_retry() {
    let port = raw_site(|mut tcp| async move {
        read_head(&mut tcp).await;
        tcp.write_all(b"ICY 200 OK\r\n\r\n").await
    });
    let url = format!("http://a.test:{}/", port.await);
    let refused = Gate::start("").get(&url).await;
    assert_eq!((refused.outcome(), refused.header("retry-after")), ((502, "upstream_failed"), ""));
    assert!(refused.text().contains("valid status line"), "{}", refused.text());
}

#[tokio::test]
async fn an_http2_client_gets_one_valid_length_or_none() {
    let gate = Gate::start(EXEMPT);
    for (method, status, sent, relayed) in [
        ("GET", 200, "4\r\nContent-Length: 4", "4"),
        ("GET", 200, "4, 4", "4"),
        ("HEAD", 200, "4\r\nContent-Length: 4", "4"),
        ("HEAD", 200, "many", ""),
        ("GET", 204, "4", ""),
    ] {
        let port = raw_site(move |tcp| async move {
            let mut tls = site_tls("http/1.1").accept(tcp).await.unwrap();
            read_head(&mut tls).await;
            send(&mut tls, &format!("HTTP/1.1 {status} \r\nContent-Length: {sent}\r\n\r\npage"))
                .await;
        });
        let reply =
            gate.get(&format!("https://a.test:{}/", port.await)).method(method).http2(true).await;
        let lengths: Vec<_> =
            reply.headers.get_all("content-length").iter().map(|it| it.to_str().unwrap()).collect();
        assert_eq!((reply.status, &*lengths.join("|")), (status, relayed), "{method} {sent}");
    }
}

#[tokio::test]
async fn the_site_is_told_the_host_that_was_evaluated() {
    let (site, gate) = (Site::http("").await, Gate::start(""));
    gate.get(&site.url("/")).header("host", "other.test").await;
    assert_eq!(site.pages()[0].header("host"), format!("a.test:{}", site.port));
}

#[tokio::test]
async fn a_get_keeps_its_chunked_body() {
    let (site, gate) = (Site::http("").await, Gate::start(""));
    let head = "Connection: close\r\nTransfer-Encoding: chunked";
    gate.raw(format!("GET {} HTTP/1.1\r\n{head}\r\n\r\n4\r\nbody\r\n0\r\n\r\n", site.url("/")))
        .await;
    assert_eq!(site.pages()[0].body, "body");
}
