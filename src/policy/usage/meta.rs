//! Usage signals and notices in a page's `<meta>`, `<link>` and `<script>` tags.

use super::html::Tag;
use super::notice::{self, Notice, Notices};
use super::signal::{Signal, SignalSource, Signals};
use super::vocabulary::{self, NO_MINING, Preferences, is_punctuation, is_same_key};
use crate::text::{self, is_one_of};

/// Gathers what the tags say to these agents.
pub struct MetaTags<'a> {
    agents: &'a [String],
    signals: Signals,
    notices: Notices,
    has_reservation: bool,
}

impl<'a> MetaTags<'a> {
    pub fn new(agents: &'a [String]) -> Self {
        let notices = Notices::new(SignalSource::Meta);
        Self { agents, signals: Signals::default(), notices, has_reservation: false }
    }

    pub fn add(&mut self, tag: &Tag) {
        match tag.name() {
            b"meta" => {
                // Sites also write `property`, as for Open Graph, and `http-equiv`, as for a header.
                let mut names = ["name", "property", "http-equiv"].into_iter();
                if let Some(name) = names.find_map(|attribute| tag.attribute(attribute))
                    && let Some(content) = tag.attribute("content")
                {
                    self.add_meta(name.trim_ascii(), content.trim_ascii());
                }
            }
            name @ (b"link" | b"script")
                if tag.attribute("type").is_some_and(|it| notice::is_rsl(&text::lossy(it))) =>
            {
                match tag.attribute("href").or(tag.attribute("src")) {
                    Some(url) => self.notices.add_license(&text::lossy(url)),
                    None if name == b"script" => self.notices.add_inline_license(),
                    None => {}
                }
            }
            _ => {}
        }
    }

    pub fn has_reservation(&self) -> bool {
        self.has_reservation
    }

    pub fn finish(self) -> (Vec<Signal>, Vec<Notice>) {
        (self.signals.into_vec(), self.notices.into_vec())
    }

    fn is_addressed(&self, name: &str) -> bool {
        is_one_of(&["robots", "x-robots-tag", "robots-tag"], name) || is_one_of(self.agents, name)
    }

    fn add_meta(&mut self, name: &[u8], content: &[u8]) {
        let (name, content) = (text::lossy(name), text::lossy(content));
        let is_reserved = if is_same_key(&name, "tdm-reservation") {
            vocabulary::tdm_reservation(&content)
        } else if name.split(',').any(|name| self.is_addressed(name.trim_matches(is_punctuation))) {
            let mut directives = content.split(',').flat_map(vocabulary::directives);
            directives.clone().for_each(|directive| self.notices.add_directive(directive));
            directives.any(|directive| is_one_of(&NO_MINING, directive)).then_some(true)
        } else {
            None
        };
        if let Some(is_reserved) = is_reserved {
            let tag = format!(r#"<meta name="{name}" content="{content}">"#);
            self.signals.add(&tag, SignalSource::Meta, None, Preferences::mining(is_reserved));
            self.has_reservation |= is_reserved;
        }
    }
}
