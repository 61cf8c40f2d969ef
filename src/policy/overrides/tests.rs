use std::time::Duration;

use jiff::Timestamp;

use super::OverrideAction::{self, Block, Lift, Slow};
use super::{Override, OverrideSet, Overrides};
use crate::policy::evaluate::RequestKind;

fn entry(id: &str, domain: &str, action: OverrideAction) -> Override {
    let (id, domain, issued) = (id.into(), domain.parse().unwrap(), Timestamp::UNIX_EPOCH);
    Override {
        id,
        action,
        domain,
        reason: "asked".into(),
        user: "root".into(),
        issued,
        until: None,
    }
}

fn ids(set: &OverrideSet) -> Vec<&str> {
    set.restrictions().iter().map(|it| it.id.as_str()).collect()
}

#[test]
fn a_block_covers_its_domain_and_matches_its_path_like_a_disallow_rule() {
    let path = |path: &str| Block { path: Some(path.into()) };
    let overrides = Overrides::new(OverrideSet::from_iter([
        entry("1", "a.test", Block { path: None }),
        entry("2", "b.test", path("/private")),
        entry("3", "b.test", path("/*.pdf$")),
        entry("4", "192.0.2.7", Block { path: None }),
    ]));
    let blocks = |url: &str, kind| overrides.treatment(&url.parse().unwrap(), kind).is_some();
    for (url, is_blocked) in [
        ("https://x.y.A.test.:8443/robots.txt", true),
        ("http://aa.test/", false),
        ("http://www.b.test/open/../%70rivate/1", true),
        ("http://b.test/a.pdf", true),
        ("http://b.test/a.pdf.html", false),
        ("http://0xc0000207/", true),
    ] {
        assert_eq!(blocks(url, RequestKind::Read), is_blocked, "{url}");
    }
    assert!(blocks("https://b.test/", RequestKind::Tunnel));
    assert!(overrides.host_treatment(&"b.test".parse().unwrap()).is_none());
}

#[test]
fn the_slowest_delay_applies() {
    let overrides = Overrides::new(OverrideSet::from_iter([
        entry("1", "a.test", Slow { delay_ms: 5000 }),
        entry("2", "a.test", Slow { delay_ms: 1000 }),
        entry("3", "www.a.test", Slow { delay_ms: 2000 }),
    ]));
    assert_eq!(overrides.delay(&"www.a.test".parse().unwrap()), Some(Duration::from_secs(5)));
    assert_eq!(overrides.delay(&"b.test".parse().unwrap()), None);
}

#[test]
fn a_lift_ends_what_it_names_in_whatever_order_they_arrive() {
    let mut entries = [
        entry("1", "a.test", Block { path: None }),
        entry("2", "a.test", Lift { ends: vec!["1".into()] }),
        entry("3", "a.test", Block { path: None }),
    ];
    for _ in 0..entries.len() {
        let mut set = OverrideSet::default();
        entries.iter().for_each(|it| set.merge([it.clone()]));
        assert_eq!(ids(&set), ["3"]);
        entries.rotate_left(1);
    }
}

#[test]
fn an_override_lasts_until_its_time() {
    let until = Timestamp::from_second(60).unwrap();
    let block = Override { until: Some(until), ..entry("1", "a.test", Block { path: None }) };
    let mut set = OverrideSet::from_iter([block]);
    set.expire(Timestamp::from_second(59).unwrap());
    assert_eq!(ids(&set), ["1"]);
    set.expire(until);
    assert_eq!(set, OverrideSet::default());
}
