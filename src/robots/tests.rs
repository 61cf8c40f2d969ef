//! The parts that only the crate can reach. The public API is tested in tests/it/.

use super::*;

#[test]
fn the_token_is_the_crawler_that_the_header_announces() {
    let chrome = "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) \
        Chrome/140.0.0.0 Safari/537.36";
    for header in [
        "OtterBot",
        "OtterBot/2.0 (compatible; libfetch/2)",
        "OtterBot (compatible; libfetch/2)",
        "Mozilla/5.0 (compatible; OtterBot/2.0; +https://otter.test)",
        "Mozilla/5.0 (compatible;OtterBot)",
        "Mozilla/5.0 AppleWebKit/537.36 (KHTML, like Gecko; compatible; OtterBot/2.0)",
        "Mozilla/5.0 AppleWebKit/537.36 (KHTML, like Gecko); compatible; OtterBot/2.0; +https://o.test",
        "Mozilla/5.0 (compatible; MSIE 9.0; Windows NT 6.1; OtterBot/2.0)",
        &format!("{chrome} OtterBot/2.0"),
        &format!("{chrome} (compatible; OtterBot/2.0)"),
        &format!("{chrome} (OtterBot/2.0; +https://otter.test/bot)"),
    ] {
        assert_eq!(product_token(header), Some("OtterBot"), "{header}");
    }
    assert_eq!(product_token("Scrapy/2.19.0 (+https://scrapy.org)"), Some("Scrapy"));
    assert_eq!(product_token("curl/8.5"), Some("curl"));
    for header in [
        "",
        "ü)(",
        chrome,
        &format!("{chrome} Edg/140.0"),
        &format!("{chrome} https://otter.test me@otter.test"),
        "Mozilla/5.0 (X11; Linux x86_64; rv:143.0) Gecko/20100101 Firefox/143.0",
        "Mozilla/5.0 (Linux; Android 9; CUBOT X19 Build/PPR1) Version/4.0 Mobile Safari/537.36",
        "Mozilla/4.0 (compatible; MSIE 8.0; Windows NT 6.1; Trident/4.0)",
        "Mozilla/5.0 (Windows NT 10.0; Trident/7.0; rv:11.0) like Gecko",
    ] {
        assert_eq!(product_token(header), None, "{header}");
    }
}

#[test]
fn a_crawler_is_found_after_its_library_and_both_are_obeyed() {
    for (header, tokens) in [
        ("http.rb/5.1.1 (Otterdon/4.2.0; +https://social.otter.test/)", "Otterdon http.rb"),
        ("python-requests/2.32.3 Otterdon/1.0", "Otterdon python-requests"),
        ("Python/3.11 aiohttp/3.9.1 Otterdon", "Otterdon Python"),
        ("Go-http-client/2.0 (compatible; Otterdon)", "Otterdon Go-http-client"),
        ("okhttp/4.12.0 (Linux; OtterBot)", "OtterBot okhttp"),
        ("node-fetch/1.0 (Otterdon; +https://otter.test)", "Otterdon node-fetch"),
        ("Apache-HttpClient/4.5.14 (Java/17.0.2) Otterdon/2", "Otterdon Apache-HttpClient"),
        ("Apache-HttpClient/4.5.14 (Java/17.0.2)", "Apache-HttpClient"),
        ("okhttp/4 Android/13 Glue/2 Otterdon/1", "Glue Otterdon okhttp"),
        ("http.rb/5 (Otterdon 4.2; bot@otter.test)", "Otterdon http.rb"),
        ("Python/3.11 aiohttp/3.9.1 (Otterdon)", "Otterdon Python"),
        ("Python/3.11 aiohttp/3.9.1", "Python"),
        ("Wget/1.21.3 (linux-gnu)", "Wget"),
        ("Faraday v2.9.0", "Faraday"),
        ("PycURL/7.45.3 libcurl/8.5.0 OpenSSL/3.0.13 zlib/1.3 nghttp2/1.59.0", "PycURL"),
        ("got (https://github.com/sindresorhus/got)", "got"),
        ("OtterBot (compatible; libfetch/2)", "OtterBot"),
    ] {
        assert_eq!(Vec::from_iter(product_tokens(header)).join(" "), tokens, "{header}");
    }
}

#[test]
fn a_token_has_no_version_or_space() {
    assert!(["OtterBot", "MJ12bot", "archive.org_bot", "a-b"].into_iter().all(is_token));
    assert!(!["", "*", "OtterBot/2.0", "Otter Bot", "bøt"].into_iter().any(is_token));
}

#[test]
fn a_line_cut_at_the_limit_is_dropped() {
    for (file, kept) in [
        ("ab\ncde", "ab\ncde"),
        ("ab\ncdef", "ab\n"),
        ("ab\rcdef", "ab\r"),
        ("ab\ncde\nf", "ab\ncde"),
        ("abcdefg\n", ""),
    ] {
        assert_eq!(lines::cut_at(file.as_bytes(), 6), kept.as_bytes(), "{file:?}");
    }
    let file = "Allow: /abc\n".repeat(MAX_SIZE / 10);
    assert_eq!(cut(file.as_bytes()).len(), MAX_SIZE - MAX_SIZE % 12);
}

#[test]
fn utf16_is_cut_at_a_line_end_and_not_at_a_byte_that_looks_like_one() {
    for to_bytes in [u16::to_le_bytes, u16::to_be_bytes] {
        let encode = |text: &str| text.encode_utf16().flat_map(to_bytes).collect::<Vec<u8>>();
        assert_eq!(
            lines::cut_at(&encode("\u{FEFF}a\n\u{0A0A}\u{010D}bc"), 12),
            encode("\u{FEFF}a\n")
        );
    }
}

#[test]
fn no_file_takes_more_than_ten_times_its_size() {
    let agents: String = (0..20_000).map(|n| format!("useragent:a{n}\n")).collect();
    for file in [
        [agents.as_bytes(), &b"allow:/x\n".repeat(20_000)].concat(),
        [&b"user-agent:*\n"[..], &b"allow:/\n".repeat(20_000)].concat(),
        [&b"user-agent:*\nallow:/"[..], &[0xFF; 20_000], b"/index.htm"].concat(),
        b"useragent:a1\nallow:/\n".repeat(20_000),
    ] {
        let size = Robots::parse(&file).heap_size();
        assert!((file.len()..file.len() * 10).contains(&size), "{size} for {}", file.len());
    }
}

#[test]
fn a_group_that_repeats_a_name_is_searched_once() {
    let file = "User-agent: a\nUser-agent: A\nCrawl-delay: 2\n".repeat(1000) + "Disallow: /";
    assert_eq!(Robots::parse(file.as_bytes()).named("a").count(), 1);

    let file = "User-agent: a\nUser-agent: a\nContent-Usage: x\n".repeat(1000) + "Disallow: /";
    let robots = Robots::parse(file.as_bytes());
    assert_eq!(robots.named("a").count(), 1000);
    assert_eq!(robots.named("a").filter(|name| !name.rules.is_empty()).count(), 1);
}

#[test]
fn usage_and_license_lines_move_no_verdict_or_delay() {
    let robots = Robots::parse(
        b"User-agent: a\nContent-Usage: train-ai=n\nUser-agent: b\nLicense: /terms.xml\n\
          User-agent: c\nCrawl-delay: 2\nDisallow: /",
    );
    assert!(["a", "b", "c"].iter().all(|agent| !robots.check(&[agent], "/").is_allowed()));
    assert!(robots.check(&["b"], "/").crawl_delay().is_some());
}

#[test]
fn a_license_line_in_a_web_page_does_not_make_it_a_robots_txt() {
    assert!(is_robots_txt(b"License: https://a.test/terms.xml"));
    assert!(!is_robots_txt(b"<html><!--\nLicense: https://a.test/terms\n-->"));
    assert!(!is_robots_txt(b"License: MIT"));
}
