//! Names that are awkward to resolve. Directly, glibc resolves them.

use hickory_proto::op::ResponseCode;
use hickory_proto::rr::RecordType;

use super::{Case, Expected, Row, compare, row};
use crate::names::namespace::Reply::{Addresses, After, Alias, Code, Long, NoSuchName, Silence};
use crate::names::namespace::{Reply, in_namespace, name_server, write_etc};
use crate::support::Site;

/// Where the sites listen, and an address at which they do not.
const HERE: Reply = Addresses("127.0.0.1");
const ELSEWHERE: Reply = Addresses("127.0.0.2");
const HOSTS: &str = "# café\nnonsense\n127.0.0.1\tListed.Test my_alias # comment";

fn zone(name: &str, family: RecordType) -> Reply {
    match (name, family) {
        ("no-aaaa.test", RecordType::AAAA) => Silence,
        ("bad-aaaa.test", RecordType::AAAA) => NoSuchName,
        ("slow-a.test", RecordType::A) => After(700, &HERE),
        ("slow-a.test", _) => Addresses("::1"),
        ("alias.test", _) => Alias("cdn_1.test", "127.0.0.1"),
        ("long.test", _) => Long("127.0.0.1"),
        ("listed.test" | "web" | "a.test.corp.test", _) => ELSEWHERE,
        ("svc.ns", _) => NoSuchName,
        _ if name.ends_with(".empty.test") => NoSuchName,
        _ => HERE,
    }
}

/// `resolv_conf` names the servers by their role. It is left out if it is empty.
fn resolved(name: &'static str, host: &'static str, resolv_conf: &'static str) -> Row {
    row(name, Expected::Page, move || async move {
        let roles = [("GOOD", 1), ("REFUSES", 2), ("FAILS", 3), ("SILENT", 4), ("CLOSED", 5)];
        let text = roles.iter().fold(resolv_conf.to_owned(), |text, (role, number)| {
            text.replace(role, &format!("nameserver 127.0.0.{number}"))
        });
        write_etc("resolv.conf", &text);
        if text.is_empty() {
            std::fs::remove_file("/etc/resolv.conf").unwrap();
        }
        let site = if host == "a.test" { Site::https("").await } else { Site::http("").await };
        let settings = "upstream = { hosts = {}, allow = ['127.0.0.0/8', '::1'] }".into();
        Case { url: site.url_at(host, "/"), settings, ..Case::default() }
    })
}

#[test]
#[ignore = "needs root, unshare, ip and curl"]
fn names_resolve_as_they_do_for_curl() {
    in_namespace(async || {
        write_etc("hosts", HOSTS);
        name_server("127.0.0.1", zone).await;
        name_server("127.0.0.2", |_, _| Code(ResponseCode::Refused)).await;
        name_server("127.0.0.3", |_, _| Code(ResponseCode::ServFail)).await;
        name_server("127.0.0.4", |_, _| Silence).await;
        name_server("127.0.0.6", |_, _| ELSEWHERE).await;
        compare([
            resolved("an underscore", "my_blog.site.test", "GOOD"),
            resolved("a hyphen at the end of a label", "otter-.site.test", "GOOD"),
            resolved("a hyphen at the start of a label", "www.-otter.test", "GOOD"),
            resolved("the hosts file before DNS", "listed.test", "GOOD"),
            resolved("an alias in the hosts file", "MY_ALIAS", "SILENT"),
            resolved("servers in their order", "slow-a.test", "GOOD\nnameserver 127.0.0.6"),
            resolved("servers that refuse and fail", "a.test", "REFUSES\nFAILS\nGOOD"),
            resolved("a closed port", "a.test", "CLOSED\nGOOD"),
            resolved("a silent server", "a.test", "SILENT\nGOOD\noptions timeout:1 attempts:5"),
            resolved("no resolv.conf", "a.test", ""),
            resolved("no server named", "a.test", "options edns0 trust-ad"),
            resolved("odd lines", "a.test", "what\nnameserver x\nGOOD # y\nsearch a..b -"),
            resolved("TCP only", "a.test", "GOOD\noptions use-vc"),
            resolved("a trailing dot", "a.test.", "GOOD\nsearch corp.test\noptions ndots:5"),
            resolved("a wildcard search domain", "a.test", "GOOD\nsearch corp.test"),
            resolved("no dot", "web", "GOOD\nsearch empty.test corp.test"),
            resolved("a dot and a search domain", "svc.ns", "GOOD\ndomain corp.test"),
            resolved("AAAA is never answered", "no-aaaa.test", "GOOD\noptions timeout:2"),
            resolved("AAAA gets NXDOMAIN", "bad-aaaa.test", "GOOD"),
            resolved("a CNAME", "alias.test", "GOOD"),
            resolved("a truncated answer", "long.test", "GOOD"),
        ])
        .await;
    });
}
