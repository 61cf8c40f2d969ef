//! Whether the bytes at a policy file's URL are such a file at all.

use super::entry::Resource;
use super::usage::Tdmrep;
use crate::robots;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BodyKind {
    /// A policy file, even if it is empty or wrapped in a web page.
    PolicyFile,
    Markup,
    Other,
}

impl BodyKind {
    pub fn of(resource: Resource, body: &[u8]) -> Self {
        let is_file = match resource {
            Resource::Robots | Resource::AiTxt => robots::is_robots_txt(&robots::decode(body)),
            Resource::Tdmrep => Tdmrep::is_file(body),
        };
        match is_file {
            true => Self::PolicyFile,
            false if is_markup(body) => Self::Markup,
            false => Self::Other,
        }
    }
}

pub fn is_markup(body: &[u8]) -> bool {
    robots::decode(body).trim_ascii_start().starts_with(b"<")
}

#[cfg(test)]
mod tests {
    use super::BodyKind::{Markup, Other, PolicyFile};
    use super::*;

    #[test]
    fn prose_and_scripts_do_not_make_a_page_a_robots_txt() {
        for (body, kind) in [
            ("", PolicyFile),
            ("\u{feff}\r\n # <b>all</b> are welcome\n", PolicyFile),
            ("User-agent: OtterBot", PolicyFile),
            ("<html><pre>User-agent: OtterBot\nDisallow:</pre>", PolicyFile),
            ("<html>\nSitemap: https://a.test/map.xml\n</html>", PolicyFile),
            ("\u{feff}\n<!DOCTYPE html><p>Not found", Markup),
            ("<html>\n<button>Allow cookies</button>\n<b>Sitemap:</b> here", Markup),
            ("<script>\nallowed: true,\nuserAgent: navigator.userAgent\n</script>", Markup),
            ("<h1>Blocked</h1>\n<p>User-Agent: OtterBot</p>", Markup),
            ("Not found", Other),
        ] {
            assert_eq!(BodyKind::of(Resource::Robots, body.as_bytes()), kind, "{body}");
        }
    }
}
