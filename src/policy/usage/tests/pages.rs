use std::io::Read;

use flate2::Compression;
use flate2::read::GzEncoder;

use super::*;
use crate::policy::media_type::MediaType;

const HTML: &str = "Content-Type: text/html";
const NOAI: &str = "<meta name=robots content=noai>";

fn page_of(status: u16, lines: &str) -> Option<Page> {
    let headers = headers(lines);
    Page::of(status.try_into().unwrap(), &MediaType::of(&headers)?, &headers, &otter().into())
}

/// Scans it in both ways, which must agree.
fn scan(lines: &str, body: impl AsRef<[u8]>) -> Scan {
    let page = page_of(200, lines).unwrap();
    let scan = page.scan(body.as_ref(), true);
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
        "<meta name=tdm-reservation content=' 1 '>",
        "<meta name=tdm-reservation content=0><meta name=TDM-Reservation content=1>",
    ] {
        let Scan { signals, end, .. } = scan(HTML, format!("<head>{tag}</head><BODY class=a>"));
        assert_eq!((&*reserved(&signals), end), (MINING, ScanEnd::BodyTag), "{tag}");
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
        "<body><meta name=robots content=noai>",
    ] {
        assert_eq!(scan(HTML, tag).signals, [], "{tag}");
    }
}

#[test]
fn what_a_browser_does_not_take_for_tags_neither_reserves_nor_ends_the_head() {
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
fn the_head_lasts_until_body_or_the_end() {
    for before in ["<head></head>", "<head><img src=a>", "text"] {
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
fn no_prefix_says_what_the_whole_page_does_not() {
    let text =
        "<!-- <body> --><meta name=robots content=noair><meta name=OtterBot content=noai><body>";
    for (coding, body) in [("identity", text.into()), ("gzip", gzip(text))] {
        let page = page_of(200, &format!("{HTML}|Content-Encoding: {coding}")).unwrap();
        let whole = page.scan_quickly(&body).unwrap();
        for length in 0..body.len() {
            let part = page.scan(&body[..length], false);
            assert!(whole.signals.starts_with(&part.signals), "{length}");
            assert!(part.end != ScanEnd::BodyTag || part == whole, "{length}");
        }
    }
}

#[test]
fn a_scan_reads_256_kib_of_text() {
    let gzipped = format!("{HTML}|Content-Encoding: gzip");
    let fitting = " ".repeat(256 * 1024 - NOAI.len()) + NOAI;
    assert_eq!(reserved(&scan(&gzipped, gzip(&fitting)).signals), MINING);
    let beyond = scan(&gzipped, gzip(format!(" {fitting}<body>")));
    assert_eq!(beyond, Scan { end: ScanEnd::SizeLimit, ..Scan::default() });
}

#[test]
fn a_damaged_or_mislabelled_body_is_read_as_far_as_it_goes() {
    let packed = gzip(NOAI);
    for (coding, body) in
        [("gzip", &packed[..packed.len() - 4]), ("gzip", NOAI.as_bytes()), ("lzw", NOAI.as_bytes())]
    {
        let Scan { signals, end, .. } = scan(&format!("{HTML}|Content-Encoding: {coding}"), body);
        assert_eq!((&*reserved(&signals), end), (MINING, ScanEnd::Undecodable), "{coding}");
    }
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
        (404, HTML, Some(Extent::Whole)),
        (200, "Content-Type: text/plain", None),
        (301, &format!("{HTML}|Location: /"), None),
        (402, HTML, None),
        (206, &range("0-9/10"), Some(Extent::Whole)),
        (206, &range("0-9/11"), Some(Extent::FirstRange)),
        (206, &range("0-9/*"), Some(Extent::FirstRange)),
        (206, &range("1-9/10"), Some(Extent::LaterRange)),
        (206, "Content-Type: multipart/byteranges; boundary=a", Some(Extent::LaterRange)),
    ] {
        assert_eq!(page_of(status, lines).map(|page| page.extent), expected, "{lines}");
    }
}
