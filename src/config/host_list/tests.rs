use super::Effect::{Blocks, Exempts, Other};
use super::*;

/// The patterns, with `=` before a name that leaves out its subdomains.
fn read(text: &str, effect: Effect) -> Result<String, (usize, Problem)> {
    let mut patterns = Vec::new();
    parse(text, effect, |_, pattern| match pattern {
        HostPattern::Exact(host) => patterns.push(format!("={host}")),
        other => patterns.push(other.to_string()),
    })?;
    Ok(patterns.join(" "))
}

#[test]
fn lines_are_read_as_people_write_them() {
    for (line, expected) in [
        ("", ""),
        ("  # a comment, \"with a quote", ""),
        ("! Title: a list", ""),
        ("Shop.Example. # asked on 3 May, by b.example", "shop.example"),
        ("shop.example ; asked", "shop.example"),
        ("shop.example#asked", "shop.example"),
        ("\u{feff}\"bücher.example\"", "xn--bcher-kva.example"),
        ("*.shop.example", "shop.example"),
        (".shop.example", "shop.example"),
        ("HTTPS://user@shop.example:8443/a?b=http://c.example", "shop.example"),
        ("shop.example/login?next=https://c.example/", "shop.example"),
        ("0.0.0.0\ta.example b.example ; two", "a.example b.example"),
        ("127.0.0.1 localhost localhost.localdomain", ""),
        ("fe80::1%lo0 localhost", ""),
        ("0.0.0.0 0.0.0.0", ""),
        ("192.0.2.7", "=192.0.2.7"),
        ("192.0.2.7\tours", "=192.0.2.7"),
        ("2001:db8::1", "=[2001:db8::1]"),
        ("||shop.example^", "shop.example"),
        ("||shop.example^$third-party,important", "shop.example"),
        ("shop.example,", "shop.example"),
        ("*.ru", "ru"),
        ("https://gov.uk/", "=gov.uk"),
        ("localhost", "=localhost"),
    ] {
        let all = format!("first.example {expected} last.example").replace("  ", " ");
        assert_eq!(read(&format!("first.example\n{line}\nlast.example"), Other), Ok(all), "{line}");
        assert_eq!(read(line, Other).as_deref(), Ok(expected), "{line}");
    }
}

#[test]
fn the_domains_are_found_in_a_spreadsheet() {
    for table in [
        "Website\na.example\nb.example",
        "site\na.example\n\nb.example\n",
        "Host\na.example\nb.example",
        "Name\na.example\nb.example",
        "Shop\na.example\nb.example",
        "Domain name\na.example\nb.example",
        "Blocked sites, May\n\nDomain\na.example\nb.example",
        "sep=;\nid;domain;note\n1;a.example;\"asked, twice\"\n2;b.example;see c.example\n;;",
        "Name\tURL\nC.example\thttps://a.example/\nB Inc.\tb.example",
        "Site,Contact,Web\nThe A shop,me@c.example,a.example\nB,,b.example",
        "Email address,Homepage\nme@c.example,https://a.example/\n,b.example",
        "1,a.example,3.5\n2,b.example,12.05.2026",
        "a.example,\"asked:\nc.example too\"\nb.example,https://c.example/ticket",
        "a.example|asked\nb.example|",
        "[Adblock Plus 2.0]\n! Title: x\n||a.example^\nc.example,d.example##.ad\n||b.example^",
    ] {
        for effect in [Blocks, Exempts] {
            assert_eq!(read(table, effect).as_deref(), Ok("a.example b.example"), "{table}");
        }
    }
}

#[test]
fn a_block_covers_the_site_and_an_exemption_only_what_is_written() {
    let widened = || Err((1, Problem::Widened("shop.example".into())));
    for (line, blocks, exempts) in [
        ("https://www.shop.example/", "shop.example", Ok("www.shop.example")),
        ("www2.shop.example", "shop.example", Ok("www2.shop.example")),
        ("www.gov.uk", "www.gov.uk", Ok("www.gov.uk")),
        ("0.0.0.0 www.shop.example", "www.shop.example", Ok("www.shop.example")),
        ("*.shop.example", "shop.example", Ok("*.shop.example")),
        ("https://shop.example/@otter", "shop.example", widened()),
        ("shop.example,/blog/", "shop.example", widened()),
        ("shop.example:8443", "shop.example", widened()),
        ("otter@shop.example", "shop.example", widened()),
        ("*.com", "com", Err((1, Problem::PublicSuffix("com".into())))),
    ] {
        assert_eq!(read(line, Blocks).as_deref(), Ok(blocks));
        assert_eq!(read(line, Exempts), exempts.map(String::from));
    }
}

#[test]
fn a_line_that_could_be_misread_is_an_error_with_its_number() {
    let suffix = |name: &str| Problem::PublicSuffix(name.into());
    for (text, line, problem) in [
        ("a.example b.example", 1, Problem::NoDomain),
        ("*", 1, Problem::NoDomain),
        ("img*.example", 1, Problem::NoDomain),
        ("10.0.0.0/8", 1, Problem::NoDomain),
        ("a.example\n17", 2, Problem::NoDomain),
        ("com\na.example", 1, suffix("com")),
        ("Website\n\n# note\nSite", 4, suffix("site")),
        ("a.example\nco.uk", 2, suffix("co.uk")),
        ("a.example\ngithub.io", 2, suffix("github.io")),
        ("a.example\nSum", 2, Problem::SingleWord("sum".into())),
        ("a.example,b.example", 1, Problem::SeveralDomains),
        ("Domain,Partner\n,b.example", 2, Problem::NoDomain),
        ("a.example,\"x\ny\"\nb.example,\"asked\nc.example,", 3, Problem::OpenQuote),
        ("||a.example/ads/*", 1, Problem::PartialRule),
        ("||a.example^$domain=b.example", 1, Problem::PartialRule),
        ("@@||a.example^", 1, Problem::ExceptionRule),
        ("Domain\na.example,b.example", 2, Problem::SeveralDomains),
        ("https://a.example/,https://b.example/", 1, Problem::SeveralDomains),
        ("Name,Shop\nA.example,https://b.example/", 2, Problem::SeveralDomains),
        ("Name,Domain\nA,a.example\n#1 Plumbing,b.example", 3, Problem::CommentOrRow),
        ("a.example,\"big\nb.example,7\" tab", 1, Problem::OpenQuote),
        ("local-zone: \"a.example\" static", 1, Problem::NoDomain),
    ] {
        assert_eq!(read(text, Blocks), Err((line, problem)), "{text}");
    }
}

#[test]
fn a_header_without_a_known_word_is_pointed_out() {
    assert_eq!(parse("# ours\nintranet\na.example", Blocks, |_, _| ()), Ok(Some(2)));
    assert_eq!(parse("Ours\nDomain\na.example", Blocks, |_, _| ()), Ok(None));
}
