//! Usage signals and notices in a page's `<meta>` and `<link>` tags.

use super::html::Tag;
use super::notice::{self, Notice, Notices};
use super::signal::{Signal, SignalSource, Signals};
use super::vocabulary;
use crate::text;

/// Gathers what the tags say to these agents.
pub struct MetaTags<'a> {
    agents: &'a [String],
    signals: Signals,
    notices: Notices,
}

impl<'a> MetaTags<'a> {
    pub fn new(agents: &'a [String]) -> Self {
        Self { agents, signals: Signals::default(), notices: Notices::new(SignalSource::Meta) }
    }

    pub fn add(&mut self, tag: &Tag) {
        match tag.name() {
            b"meta" => {
                if let Some(name) = tag.attribute("name")
                    && let Some(content) = tag.attribute("content")
                {
                    self.add_meta(name.trim_ascii(), content.trim_ascii());
                }
            }
            b"link" => {
                if tag.attribute("type").is_some_and(|it| notice::is_rsl(&text::lossy(it)))
                    && let Some(url) = tag.attribute("href")
                {
                    self.notices.add_license(&text::lossy(url));
                }
            }
            _ => {}
        }
    }

    pub fn finish(self) -> (Vec<Signal>, Vec<Notice>) {
        (self.signals.into_vec(), self.notices.into_vec())
    }

    fn add_meta(&mut self, name: &[u8], content: &[u8]) {
        let is_named = |known: &str| name.eq_ignore_ascii_case(known.as_bytes());
        if is_named("tdm-reservation") && matches!(content, b"0" | b"1") {
            self.add_signal(name, content, content == b"1");
        } else if is_named("robots") || self.agents.iter().any(|agent| is_named(agent)) {
            let list = text::lossy(content);
            let mut directives = list.split([',', ';']).flat_map(vocabulary::directives);
            directives.clone().for_each(|directive| self.notices.add_directive(directive));
            if directives.any(|directive| directive.eq_ignore_ascii_case("noai")) {
                self.add_signal(name, content, true);
            }
        }
    }

    fn add_signal(&mut self, name: &[u8], content: &[u8], is_set: bool) {
        let (name, content) = (text::lossy(name), text::lossy(content));
        let tag = format!(r#"<meta name="{name}" content="{content}">"#);
        self.signals.add(&tag, SignalSource::Meta, None, vocabulary::mining(is_set));
    }
}
