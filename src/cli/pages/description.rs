//! A stored page as JSON, as a row of the table, and field by field. Its secrets are masked.

use std::borrow::Cow;
use std::io::{self, Write};
use std::time::SystemTime;

use bytesize::ByteSize;
use http::HeaderName;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use url::Url;

use crate::audit::{MASK, millis, redact};
use crate::config::Settings;
use crate::page_cache::store::Page;
use crate::policy::caching::StoredHead;
use crate::policy::secrets::SecretNames;
use crate::robots::product_token;
use crate::target::Target;
use crate::text::{self, clipped, printable};

/// How many characters of a User-Agent the table shows.
const AGENT_WIDTH: usize = 24;

const STALE_NOTE: &str = "\
A gate asks the site before it serves a stale page again, unless the gate is offline
or the page is younger than its min_age, as under `run --cache=1d`.";

/// What `list` says of a page.
#[derive(Clone, Serialize, Deserialize)]
pub struct Description {
    pub url: String,
    status: u16,
    bytes: u64,
    content_type: Option<String>,
    pub content_encoding: Option<String>,
    pub fetched: Timestamp,
    used: Timestamp,
    age_ms: u64,
    fresh_ms: u64,
    user_agent: Option<String>,
    /// The only client that is served the page.
    client: Option<String>,
}

/// What `show` says of a page.
#[derive(Serialize)]
pub struct Details {
    #[serde(flatten)]
    pub description: Description,
    headers: Vec<(String, String)>,
}

/// The table of `list`. It is measured first, since its rows may not fit in memory together.
#[derive(Default)]
pub struct Table {
    client_width: usize,
    agent_width: usize,
    has_stale_pages: bool,
}

impl Details {
    /// `None` if the page is in a form that no gate of this release would serve.
    pub fn new(page: &Page, settings: &Settings) -> Option<Self> {
        let head = StoredHead::decode(page.head.clone())?;
        let target: Target = page.url.parse().ok()?;
        let secrets = &settings.audit.redact_query;
        let now = SystemTime::now();
        let min_age =
            settings.site(&target.origin.host, head.owner()).and_then(|site| site.min_age);
        let header = |name| head.headers.get(name).map(|it| text::lossy(it.as_bytes()).into());
        let description = Description {
            url: redact(&target, secrets).0,
            status: head.status.as_u16(),
            bytes: page.body_length(),
            content_type: header(CONTENT_TYPE),
            content_encoding: header(CONTENT_ENCODING),
            fetched: head.received().try_into().ok()?,
            used: page.used.try_into().ok()?,
            age_ms: millis(head.age(now)),
            fresh_ms: millis(head.fresh_for(min_age.unwrap_or(settings.page_cache.min_age), now)),
            user_agent: head.user_agent().map(String::from),
            client: head.owner().map(String::from),
        };
        let headers = head.headers.iter().map(|(name, value)| {
            (name.to_string(), masked(name, &text::lossy(value.as_bytes()), &page.url, secrets))
        });
        Some(Self { description, headers: headers.collect() })
    }

    /// `number` says which of its URL's pages this is, if there are several.
    pub fn write_fields(&self, out: &mut impl Write, number: Option<String>) -> io::Result<()> {
        let page = &self.description;
        let freshness = match page.time_left() {
            Some(time) => format!("fresh for {time}"),
            None => "stale, but still served offline or under a longer min_age".into(),
        };
        let fields = [
            ("page", number),
            ("url", Some(page.url.clone())),
            ("status", Some(page.status.to_string())),
            ("bytes", Some(page.bytes.to_string())),
            ("fetched", Some(format!("{:.0}", page.fetched))),
            ("last used", Some(format!("{:.0}", page.used))),
            ("age", Some(rough(page.age_ms))),
            ("freshness", Some(freshness)),
            ("user agent", page.user_agent.clone()),
            ("served to", Some(page.client.clone().unwrap_or_else(|| "any client".into()))),
        ];
        for (name, value) in fields.into_iter().filter_map(|(name, it)| Some((name, it?))) {
            writeln!(out, "{name:<11} {}", printable(&value))?;
        }
        writeln!(out)?;
        self.headers.iter().try_for_each(|(name, it)| writeln!(out, "{name}: {}", printable(it)))
    }
}

impl Description {
    /// The length of the text that the description owns.
    pub fn text_bytes(&self) -> usize {
        let texts = [&self.content_type, &self.content_encoding, &self.user_agent, &self.client];
        self.url.len() + texts.into_iter().flatten().map(String::len).sum::<usize>()
    }

    fn time_left(&self) -> Option<String> {
        (self.fresh_ms > 0).then(|| rough(self.fresh_ms))
    }

    /// The crawler's name and version, which may stand far into its User-Agent.
    fn short_agent(&self) -> Cow<'_, str> {
        let whole = self.user_agent.as_deref().unwrap_or("-");
        let mut products = whole.split([' ', ';', ',', '(', ')']);
        let named = product_token(whole)
            .and_then(|name| products.find(|it| it.split('/').next() == Some(name)));
        clipped(named.unwrap_or(whole), AGENT_WIDTH)
    }
}

impl Table {
    const HEADING: [&str; 7] =
        ["STATUS", "SIZE", "FETCHED", "FRESH", "CLIENT", "USER-AGENT", "URL"];

    pub fn make_room_for(&mut self, page: &Description) {
        let client = page.client.as_deref().unwrap_or_default();
        self.client_width = self.client_width.max(client.chars().count());
        self.agent_width = self.agent_width.max(page.short_agent().chars().count());
        self.has_stale_pages |= page.fresh_ms == 0;
    }

    pub fn write(
        &self,
        out: &mut impl Write,
        pages: impl Iterator<Item = Description>,
    ) -> io::Result<()> {
        self.write_row(out, Self::HEADING)?;
        for page in pages {
            let status = page.status.to_string();
            let size = ByteSize(page.bytes).to_string();
            let fetched = format!("{:.0}", page.fetched);
            let fresh = page.time_left().unwrap_or_else(|| "stale".into());
            let client = page.client.as_deref().unwrap_or("-");
            let agent = page.short_agent();
            self.write_row(out, [&status, &size, &fetched, &fresh, client, &agent, &page.url])?;
        }
        if self.has_stale_pages {
            writeln!(out, "\n{STALE_NOTE}")?;
        }
        Ok(())
    }

    fn write_row(&self, out: &mut impl Write, cells: [&str; 7]) -> io::Result<()> {
        let [status, size, fetched, fresh, client, agent, url] = cells;
        let [.., client_title, agent_title, _] = Self::HEADING;
        let client_width = self.client_width.max(client_title.len());
        let agent_width = self.agent_width.max(agent_title.len());
        let row = format!(
            "{status:<6}  {size:>10}  {fetched:<20}  {fresh:<8}  {client:<client_width$}  \
             {agent:<agent_width$}  {url}"
        );
        writeln!(out, "{}", printable(&row))
    }
}

/// A header's value, without the secret that it may hold.
fn masked(name: &HeaderName, value: &str, page_url: &str, secrets: &SecretNames) -> String {
    match name.as_str() {
        "set-cookie" | "set-cookie2" => {
            let (pair, attributes) = value.split_at(value.find(';').unwrap_or(value.len()));
            let cookie_name = &pair[..pair.find('=').map_or(0, |sign| sign + 1)];
            format!("{cookie_name}{MASK}{attributes}")
        }
        "location" | "content-location" => {
            let url = Url::parse(page_url).and_then(|base| base.join(value)).ok();
            match url.and_then(|it| it.as_str().parse().ok()).map(|it| redact(&it, secrets)) {
                Some((masked, true)) => masked,
                _ => value.into(),
            }
        }
        name if secrets.is_secret(name.as_bytes(), value.as_bytes()) => MASK.into(),
        _ => value.into(),
    }
}

/// A duration in its two largest units, such as `3d 4h` or `59m 58s`.
fn rough(millis: u64) -> String {
    let seconds = millis.div_ceil(1000);
    let (days, hours, minutes) = (seconds / 86_400, seconds / 3600 % 24, seconds / 60 % 60);
    match seconds {
        0..60 => format!("{seconds}s"),
        60..3600 => format!("{minutes}m {}s", seconds % 60),
        3600..86_400 => format!("{hours}h {minutes}m"),
        _ => format!("{days}d {hours}h"),
    }
}
