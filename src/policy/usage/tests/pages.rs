use std::io::Read;

use flate2::Compression;
use flate2::read::GzEncoder;

use super::*;
use crate::policy::media_type::MediaType;

const HTML: &str = "Content-Type: text/html";
const NOAI: &str = "<meta name=robots content=noai>";

fn page_of(status: u16, lines: &str) -> Option<Page> {
    let headers = headers(lines);
    let media_type = MediaType::of(&headers);
    Page::of(status.try_into().unwrap(), media_type.as_ref(), &headers, &otter().into())
}

/// Scans a body in all three ways, which must agree.
fn scan(lines: &str, body: impl AsRef<[u8]>) -> Scan {
    let page = page_of(200, lines).unwrap();
    let (scan, streamed) = (page.scan(body.as_ref()), page.scan_stream(body.as_ref()));
    assert_eq!(scan.has_reservation(), streamed.end == ScanEnd::Reservation);
    assert!(scan.has_reservation() || scan == streamed, "{scan:?} {streamed:?}");
    assert!(page.scan_quickly(body.as_ref()).is_none_or(|quick| quick == scan));
    scan
}

fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut packed = Vec::new();
    GzEncoder::new(bytes.as_ref(), Compression::fast()).read_to_end(&mut packed).unwrap();
    packed
}

#[test]
fn a_tag_reserves_however_it_is_spelled() {
    for tag in [
        r#"<meta name="robots" content="noai">"#,
        "<META CONTENT='NoIndex,NoAI' NAME=Robots>",
        "<meta\r\nname = ' otterbot '\tcontent = 'max-snippet: 20 noai'/>",
        "<meta name=r&#111;bots content=noindex&comma;no&#x61;i>",
        "<meta title='>' name=robots content=noai content=all>",
        "<meta title='>' name=robots content=no&#x61;i>",
        "<meta name=robots content=noml>",
        "<meta name=robots content='index, No-AI'>",
        "<meta name=robots content=no_ai>",
        "<meta name=”robots” content=”noai”>",
        "<meta name='heron, robots' content=noai/>",
        "<meta name=tdm_reservation content=1>",
        "<meta property=robots content='noindex;noai'>",
        "<meta http-equiv=X-Robots-Tag content=noai>",
        "<meta name=tdm-reservation content=true>",
        "<meta name=tdm-reservation content=' 1 '>",
        "<meta name=tdm-reservation content=0><meta name=TDM-Reservation content=1>",
    ] {
        let Scan { signals, end, .. } = scan(HTML, format!("<head>{tag}</head><BODY class=a>"));
        assert_eq!((&*reserved(&signals), end), (MINING, ScanEnd::Input), "{tag}");
    }
    let signal = &scan(HTML, "<META content='a, NoAI' name=Robots>").signals[0];
    assert_eq!(signal.signal, r#"<meta name="Robots" content="a, NoAI">"#);
    assert_eq!(signal.source, SignalSource::Meta);
}

#[test]
fn other_tags_reserve_nothing() {
    for tag in [
        "<meta name=heron content=noai>",
        "<meta name=description content=noai>",
        "<meta name=robots content='noair, noimageai'>",
        "<meta name name=robots content=noai>",
        "<meta data-name=robots content=noai>",
        "<meta name=robots><meta content=noai>",
        "<meta name=tdm-reservation content=10>",
        "<metal name=robots content=noai>",
        "</meta name=robots content=noai>",
        "&lt;meta name=robots content=noai>",
        "<meta name=robots content=noai",
    ] {
        assert_eq!(scan(HTML, tag).signals, [], "{tag}");
    }
}

#[test]
fn what_a_browser_does_not_take_for_tags_reserves_nothing_and_hides_no_later_tag() {
    let elements = ["script", "STYLE", "title", "textarea", "noscript", "noframes", "template"];
    let wrappers = elements.map(|name| format!("<{name}>$</{name}>")).into_iter().chain(
        [
            "<!-- > $ -->",
            "<link title='$'>",
            "<script src=a />$</script>",
            "<script></style>$</script>",
            "<script><!--<script></script>$--></script>",
            "<template><template></template>$</template>",
        ]
        .map(String::from),
    );
    for wrapper in wrappers {
        let inert = wrapper.replace('$', &format!("{NOAI}<body>"));
        assert_eq!(scan(HTML, &inert), Scan::default(), "{wrapper}");
        assert_eq!(reserved(&scan(HTML, inert + NOAI).signals), MINING, "{wrapper}");
    }
}

#[test]
fn a_tag_counts_anywhere_in_the_page() {
    for before in [
        "<head></head>",
        "text",
        "<body><div hidden>",
        "</body></html>",
        "<svg><title/><style/><script href=a /></svg><svg><title>icon</svg>",
        &format!("<style>{}</style>", "a{}".repeat(100_000)),
        &format!("<img src='{}'><title></{}</title>", "a".repeat(100_000), "b".repeat(100_000)),
    ] {
        assert_eq!(reserved(&scan(HTML, format!("{before}{NOAI}")).signals), MINING, "{before}");
    }
}

#[test]
fn xhtml_has_empty_elements_and_cdata() {
    let reserves = |start| {
        let page = format!("<?xml version='1.0'?>{start}<meta name='robots' content='noai'/>");
        !scan("Content-Type: application/xhtml+xml", page).signals.is_empty()
    };
    assert!(reserves("<title/><script src='a'/><template/>"));
    assert!(!reserves("<![CDATA[ > "));
}

#[test]
fn utf16_is_known_by_its_mark_or_else_its_charset() {
    let utf16 = |mark, unit: fn(u16) -> [u8; 2]| -> Vec<u8> {
        format!("{mark}{NOAI}<body>").encode_utf16().flat_map(unit).collect()
    };
    for (charset, body) in [
        ("utf-8", utf16("\u{feff}", u16::to_le_bytes)),
        ("utf-16le", utf16("\u{feff}", u16::to_be_bytes)),
        ("utf-16", utf16("", u16::to_le_bytes)),
        ("\"UTF-16BE\"", utf16("", u16::to_be_bytes)),
        ("utf-16", format!("\u{feff}{NOAI}").into()),
        ("shift_jis", [b"<title>\x83\x5c\xff</title>", NOAI.as_bytes()].concat()),
    ] {
        let scan = scan(&format!("{HTML}; Charset={charset}"), body);
        assert_eq!(reserved(&scan.signals), MINING, "{charset}");
    }
}

#[test]
fn a_tag_is_found_across_the_edge_of_any_chunk() {
    for (tag, signals, notices) in [(NOAI, 1, 0), ("<meta name=robots content=noindex>", 0, 1)] {
        for before in (32 * 1024 - 40..32 * 1024).chain(2008..2048) {
            let page = format!("{}{tag}{}", " ".repeat(before), "<p>".repeat(1000));
            let scan = page_of(200, HTML).unwrap().scan(page.as_bytes());
            assert_eq!((scan.signals.len(), scan.notices.len()), (signals, notices), "{before}");
        }
    }
}

#[test]
fn an_ordinary_page_is_not_tokenized() {
    let page = "<meta name=viewport content='a>b'><p style=display:none><a rel=nofollow>&#8217;";
    assert_eq!(super::super::meta::last_mention(page.as_bytes()), None);
}

#[test]
fn no_prefix_says_what_the_whole_page_does_not() {
    let text = "<!-- <body> --><meta name=robots content=noair><meta name=OtterBot content=noai>";
    for (coding, body) in [("identity", text.into()), ("gzip", gzip(text))] {
        let page = page_of(200, &format!("{HTML}|Content-Encoding: {coding}")).unwrap();
        let whole = page.scan_quickly(&body).unwrap();
        for length in 0..body.len() {
            assert!(whole.signals.starts_with(&page.scan(&body[..length]).signals), "{length}");
        }
    }
}

#[test]
fn a_damaged_or_mislabelled_body_is_read_as_far_as_it_goes() {
    let (packed, whole) = (gzip(NOAI), format!("\u{feff}<!-- a -->{NOAI}"));
    for (coding, body, expected) in [
        ("gzip", &packed[..packed.len() - 4], ScanEnd::Damage),
        ("gzip", &[&packed[..], b"\r\n"].concat(), ScanEnd::Input),
        ("gzip", NOAI.as_bytes(), ScanEnd::Input),
        ("lzw", NOAI.as_bytes(), ScanEnd::Input),
        ("br", whole.as_bytes(), ScanEnd::Input),
        ("identity", &packed, ScanEnd::Input),
    ] {
        let Scan { signals, end, .. } = scan(&format!("{HTML}|Content-Encoding: {coding}"), body);
        assert_eq!((&*reserved(&signals), end), (MINING, expected), "{coding}");
    }
    assert_eq!(scan(&format!("{HTML}|Content-Encoding: br"), "").end, ScanEnd::Input);
    assert_eq!(
        scan("Content-Type: text/xml", "<?xml version='1.0'?><events>").end,
        ScanEnd::NotHtml
    );
    for coding in ["lzw", "zstd", "br, br, br"] {
        let scan = scan(&format!("{HTML}|Content-Encoding: {coding}"), b"\x1f\x9d\x90");
        assert_eq!(scan.end, ScanEnd::Unreadable, "{coding}");
    }
}

#[test]
fn a_body_without_a_usable_type_is_a_page_if_it_begins_like_one() {
    for (lines, start, is_page) in [
        ("Server: a", "\u{feff}\r\n <!DOCTYPE html>", true),
        ("Content-Type: html", "<p>", true),
        ("Content-Type: */*", "<p>", true),
        ("Content-Type: unknown/unknown", "<p>", true),
        ("Content-Type: text/plain|Content-Type: text/html", "text", true),
        ("Content-Type: application/xml", "<?xml version='1.0'?><html>", true),
        ("Content-Type: application/xml", "<?xml version='1.0'?><rss>", false),
        (
            "Content-Type: text/xml",
            &format!("<!--<rss>{}--><!DOCTYPE html><html a='b'>", " ".repeat(2000)),
            true,
        ),
        ("Server: a", "{\"html\": \"", false),
    ] {
        let scan = scan(lines, format!("{start}{NOAI}"));
        assert_eq!(scan.has_reservation(), is_page, "{lines} {start}");
    }
    assert!(scan("Content-Encoding: gzip", gzip(NOAI)).has_reservation());
}

#[test]
fn an_inline_licence_is_a_notice() {
    let scan = scan(HTML, "<script type='application/rsl+xml'><rsl></rsl></script>");
    assert_eq!(shown(&scan.notices), ["license"]);
}

#[test]
fn a_flood_of_tags_leaves_a_short_record_that_keeps_the_reservation() {
    let tags = (0..1000).map(|n| {
        format!("<link type=application/rsl+xml href=/{n}><meta name=robots content=none,noai,{n}>")
    });
    let Scan { signals, notices, .. } = scan(HTML, tags.collect::<String>());
    assert_eq!(signals.len(), MAX_SIGNALS);
    assert_eq!(shown(&notices), ["license /0", "none", "license /1", "license /2", "license /3"]);
}

#[test]
fn the_head_of_a_response_says_how_much_of_a_page_it_has() {
    let range = |range| format!("{HTML}|Content-Range: bytes {range}");
    for (status, lines, expected) in [
        (404, HTML, Some(false)),
        (200, "Content-Type: text/plain", None),
        (301, &format!("{HTML}|Location: /"), None),
        (402, HTML, None),
        (200, "X-Content-Type-Options: nosniff", None),
        (206, &range("0-9/10"), Some(false)),
        (206, &range("0-9/11"), Some(true)),
        (206, &range("0-9/*"), Some(true)),
        (206, &range("1-9/10"), Some(true)),
        (206, "Content-Type: multipart/byteranges; boundary=a", Some(true)),
    ] {
        assert_eq!(page_of(status, lines).map(|page| page.is_partial), expected, "{lines}");
    }
}
