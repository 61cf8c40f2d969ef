//! The way to the file: codings, redirects, cookies and failed connections.

use std::io::Read;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use flate2::Compression;
use flate2::read::{GzEncoder, ZlibEncoder};
use nix::sys::signal::Signal;
use tokio::io::AsyncWriteExt;
use tokio::sync::Notify;

use super::RULES;
use crate::support::{Gate, Site, pause, raw_site, read_head, reply, site_tls};

/// Applies each coding of `list` in turn.
pub fn encoded(list: &str, bytes: &[u8]) -> Vec<u8> {
    list.split(", ").fold(bytes.to_vec(), |plain, coding| {
        let (mut packed, level) = (Vec::new(), Compression::fast());
        match coding {
            "gzip" => drop(GzEncoder::new(&*plain, level).read_to_end(&mut packed).unwrap()),
            "deflate" => drop(ZlibEncoder::new(&*plain, level).read_to_end(&mut packed).unwrap()),
            "zstd" => packed = zstd::encode_all(&*plain, 1).unwrap(),
            // One uncompressed meta-block, and the empty last one.
            "br" => {
                let header = (plain.len() - 1) << 4 | 1 << 20;
                packed = [&header.to_le_bytes()[..3], &plain, &[3]].concat();
            }
            _ => panic!("{coding}"),
        }
        packed
    })
}

fn response_with_rules() -> String {
    format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{RULES}", RULES.len())
}

#[tokio::test]
async fn any_list_of_codings_is_decoded_and_obeyed() {
    let gate = Gate::start("");
    for list in ["br", "zstd", "deflate, gzip", "gzip, zstd, br, deflate"] {
        let site = Site::http("").await;
        let answer = reply(200, encoded(list, RULES.as_bytes()));
        site.set("/robots.txt", answer.header("content-encoding", list));
        assert_eq!(gate.get(&site.url("/x")).await.outcome(), (403, "robots_disallowed"), "{list}");
    }
}

#[tokio::test]
async fn a_long_file_that_hardly_compresses_is_obeyed_up_to_the_size_limit() {
    let (site, gate) = (Site::http("").await, Gate::start(""));
    let mut random = fastrand::Rng::with_seed(1);
    let noise = (1..2_000_000).map(|at| if at % 999 == 0 { b'\n' } else { random.u8(14..) });
    let file: Vec<u8> = RULES.bytes().chain(noise).collect();
    let answer = reply(200, encoded("zstd, zstd", &file));
    site.set("/robots.txt", answer.header("content-encoding", "zstd, zstd"));
    assert_eq!(gate.get(&site.url("/x")).await.outcome(), (403, "robots_disallowed"));
}

#[tokio::test]
async fn what_cannot_be_decoded_is_unreachable_and_mislabelled_rules_are_obeyed() {
    let gate = Gate::start("");
    let packed = encoded("zstd", RULES.as_bytes());
    for (label, body, status) in [
        ("snappy", &packed[..8], 503),
        ("gzip", &packed[..8], 503),
        ("zstd", &packed[..packed.len() - 4], 503),
        ("gzip", RULES.as_bytes(), 403),
        ("text", RULES.as_bytes(), 403),
    ] {
        let site = Site::http("").await;
        site.set("/robots.txt", reply(200, body).header("content-encoding", label));
        let refused = gate.get(&site.url("/x")).await;
        assert_eq!(refused.status, status, "{label}");
        assert!(status == 403 || refused.text().contains(label), "{}", refused.text());
    }
}

#[tokio::test]
async fn a_redirect_is_followed_as_its_bytes_spell_it() {
    let port = raw_site(|mut stream| async move {
        let response = match read_head(&mut stream).await.split(' ').nth(1) {
            Some("/robots.txt") => {
                b"HTTP/1.0 302 Found\r\nLocation: caf\xe9/{1}?a='b'\r\n\r\n".to_vec()
            }
            Some("/caf%E9/{1}?a='b'") => response_with_rules().into(),
            _ => b"HTTP/1.0 404 Not Found\r\n\r\n".to_vec(),
        };
        stream.write_all(&response).await
    });
    let gate = Gate::start("");
    assert_eq!(gate.get(&format!("http://a.test:{}/x", port.await)).await.status, 403);
}

#[tokio::test]
async fn cookies_last_for_one_fetch_and_return_only_to_their_host() {
    let (site, gate) = (Site::http("").await, Gate::start(r#"robots.ttl = "20ms""#));
    let away = site.url_at("www.a.test", "/away");
    site.on("/robots.txt", move |seen| match seen.header("cookie") {
        "" => reply(302, "").header("location", &away).header("set-cookie", "a=1; Domain=a.test"),
        _ => reply(200, RULES),
    });
    let back = reply(302, "").header("location", &site.url("/robots.txt"));
    site.set("/away", back.header("set-cookie", "b=2; Domain=a.test"));
    for _ in 0..2 {
        assert_eq!(gate.get(&site.url("/x")).await.status, 403);
        pause(30).await;
    }
    let sent: Vec<_> = site.seen().iter().map(|seen| seen.header("cookie").to_owned()).collect();
    assert_eq!(sent, ["", "", "a=1", "", "", "a=1"]);
}

#[tokio::test]
async fn a_connection_that_fails_before_any_answer_is_tried_once_more() {
    let gate = Gate::start("pacing.retries = 0");
    for (failures, status) in [(1, 403), (2, 503)] {
        let connections = Arc::new(AtomicUsize::new(0));
        let counted = connections.clone();
        let port = raw_site(move |mut stream| {
            let fails = counted.fetch_add(1, SeqCst) < failures;
            async move {
                read_head(&mut stream).await;
                if !fails {
                    stream.write_all(response_with_rules().as_bytes()).await.unwrap();
                }
            }
        });
        assert_eq!(gate.get(&format!("http://a.test:{}/x", port.await)).await.status, status);
        assert_eq!(connections.load(SeqCst), 2);
    }
}

#[tokio::test]
async fn a_refused_stream_is_tried_once_more() {
    let gate = Gate::start("");
    let (streams, tls) = (Arc::new(AtomicUsize::new(0)), site_tls("h2"));
    let counted = streams.clone();
    let port = raw_site(move |tcp| {
        let (streams, tls) = (counted.clone(), tls.clone());
        async move {
            let mut server = h2::server::handshake(tls.accept(tcp).await.ok()?).await.ok()?;
            while let Some(Ok((_, mut respond))) = server.accept().await {
                if streams.fetch_add(1, SeqCst) == 0 {
                    respond.send_reset(h2::Reason::REFUSED_STREAM);
                    continue;
                }
                let mut body = respond.send_response(http::Response::new(()), false).ok()?;
                body.send_data(RULES.into(), true).ok()?;
            }
            Some(())
        }
    });
    assert_eq!(gate.get(&format!("https://a.test:{}/x", port.await)).await.status, 403);
    assert_eq!(streams.load(SeqCst), 2);
}

#[tokio::test]
async fn an_answer_that_comes_while_the_gate_is_suspended_is_read() {
    let (asked, stopped) = (Arc::new(Notify::new()), Arc::new(Notify::new()));
    let signals = (asked.clone(), stopped.clone());
    let port = raw_site(move |mut stream| {
        let (asked, stopped) = signals.clone();
        async move {
            read_head(&mut stream).await;
            asked.notify_one();
            stopped.notified().await;
            stream.write_all(response_with_rules().as_bytes()).await.unwrap();
        }
    });
    let gate = Gate::start(r#"robots.fetch_timeout = "5s""#);
    let call = tokio::spawn(gate.get(&format!("http://a.test:{}/x", port.await)).into_future());
    asked.notified().await;
    gate.signal(Signal::SIGSTOP);
    stopped.notify_one();
    pause(5500).await;
    gate.signal(Signal::SIGCONT);
    assert_eq!(call.await.unwrap().outcome(), (403, "robots_disallowed"));
}
