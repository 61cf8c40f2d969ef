//! What a site says that is logged and never refused, because the crawler must be able to read it.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::signal::{SignalSource, loggable};

/// From one source. With this limit, a site cannot choose the size of a record.
pub const MAX_LICENSES: usize = 4;

const DIRECTIVES: [NoticeKind; 4] =
    [NoticeKind::Noindex, NoticeKind::Nofollow, NoticeKind::None, NoticeKind::Noarchive];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Notice {
    pub kind: NoticeKind,
    pub source: SignalSource,
    /// A licence's URL, or a price, as the site wrote it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub value: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NoticeKind {
    Noindex,
    Nofollow,
    None,
    Noarchive,
    /// An RSL licence.
    License,
    /// The `crawler-price` of a 402.
    Price,
}

/// The notices from one source, each once.
pub struct Notices {
    source: SignalSource,
    list: Vec<Notice>,
}

impl NoticeKind {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Noindex => "noindex",
            Self::Nofollow => "nofollow",
            Self::None => "none",
            Self::Noarchive => "noarchive",
            Self::License => "license",
            Self::Price => "price",
        }
    }
}

/// `noindex`, or `price USD 0.01`.
impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.kind.as_str())?;
        self.value.iter().try_for_each(|value| write!(f, " {value}"))
    }
}

impl Notices {
    pub fn new(source: SignalSource) -> Self {
        Self { source, list: Vec::new() }
    }

    /// Ignores a directive that is no notice.
    pub fn add_directive(&mut self, directive: &str) {
        if let Some(kind) =
            DIRECTIVES.into_iter().find(|it| it.as_str().eq_ignore_ascii_case(directive))
        {
            self.add(kind, None);
        }
    }

    pub fn add_license(&mut self, url: &str) {
        if self.list.iter().filter(|it| it.kind == NoticeKind::License).count() < MAX_LICENSES {
            self.add(NoticeKind::License, Some(url));
        }
    }

    /// A licence that the page itself holds, and that therefore has no URL.
    pub fn add_inline_license(&mut self) {
        self.add(NoticeKind::License, None);
    }

    pub fn add_price(&mut self, price: &str) {
        self.add(NoticeKind::Price, Some(price));
    }

    pub fn into_vec(self) -> Vec<Notice> {
        self.list
    }

    fn add(&mut self, kind: NoticeKind, value: Option<&str>) {
        let notice =
            Notice { kind, source: self.source, value: value.map(str::trim).map(loggable) };
        if !self.list.contains(&notice) {
            self.list.push(notice);
        }
    }
}

/// Whether a link of this type leads to an RSL licence.
pub fn is_rsl(media_type: &str) -> bool {
    media_type.trim().eq_ignore_ascii_case("application/rsl+xml")
}
