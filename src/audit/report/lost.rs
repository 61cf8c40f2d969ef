//! The URLs that a crawl lost and could still get.

use std::collections::BTreeSet;
use std::mem;

use ahash::HashMap;
use serde::{Deserialize, Serialize};

use super::exact_tally::ExactTally;
use crate::audit::read::{Disposition, Filter, LoggedRequest};
use crate::audit::record::{Reason, Response};
use crate::audit::scratch::ScratchError;
use crate::audit::sorter::{Sorted, Sorter, fingerprint};

/// The lost URLs of a log. They are known after [`Self::finish`].
#[derive(Default)]
pub struct LostUrls {
    filter: Filter,
    losses: Losses,
    redacted: u64,
    other_methods: u64,
}

/// Losses of URLs, less those that a later answer has made good. URLs and crawlers are given as
/// fingerprints. Times decide what came later, so the events may be added in any order.
#[derive(Default)]
pub struct Losses {
    /// By URL and time.
    events: Sorter<(u128, i64, EventKind), UrlEvent>,
    /// The text of each URL that stays lost, after the time at which it was first lost.
    remaining: Sorted<(i64, String), ()>,
    len: u64,
    /// How many of those URLs each named client has lost. Several may have lost the same one.
    by_client: ExactTally<u64, 1>,
}

/// At equal times, an answer sorts after a loss.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum EventKind {
    Loss,
    Answer,
}

#[derive(Clone, Serialize, Deserialize)]
struct UrlEvent {
    /// `None` stands for any crawler.
    crawler: Option<u64>,
    /// Only a loss has a text.
    text: Option<Box<str>>,
    /// The name of the client whose loss this is.
    client: Option<Box<str>>,
}

/// What a request means for its URL.
#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    Lost,
    Fetched,
    /// The response may yet come.
    InFlight,
    /// Asking again would get this crawler the same refusal.
    Forbidden,
}

impl LostUrls {
    /// `filter` selects the losses. A later fetch counts whether it matches or not.
    pub fn new(filter: &Filter) -> Self {
        Self { filter: filter.clone(), ..Self::default() }
    }

    pub fn add(&mut self, request: &LoggedRequest) {
        let decision = &request.decision;
        let (Some(method), Some(url), Some(fate)) =
            (decision.method.as_deref(), decision.url.as_deref(), Fate::of(request))
        else {
            return;
        };
        if method != "GET" {
            let is_lost = fate == Fate::Lost && !decision.is_tunnel();
            self.other_methods += u64::from(is_lost && self.filter.matches(request));
            return;
        }
        // The log does not say which agents a request without a decision would have had.
        let crawler = || {
            (decision.reason != Reason::Undecided)
                .then(|| fingerprint((&decision.client, &decision.agents)) as u64)
        };
        let start = request.time.as_microsecond();
        let duration = request.response.as_ref().map_or(0, |it| it.duration.as_micros());
        let end = start.saturating_add(duration.try_into().unwrap_or(i64::MAX));
        let key = fingerprint(url);
        match fate {
            Fate::Lost if !self.filter.matches(request) => {}
            Fate::Lost if decision.redacted => self.redacted += 1,
            Fate::Lost => self.losses.lose(key, decision.client.as_deref(), crawler(), start, url),
            Fate::Fetched => self.losses.answer(key, None, end),
            Fate::InFlight => self.losses.answer(key, None, i64::MAX),
            Fate::Forbidden => self.losses.answer(key, crawler(), end),
        }
    }

    pub fn finish(&mut self) -> Result<(), ScratchError> {
        self.losses.finish()
    }

    /// Each URL once, in the order in which they were lost.
    pub fn urls(&self) -> impl Iterator<Item = String> {
        self.losses.texts()
    }

    pub fn count(&self) -> u64 {
        self.losses.count()
    }

    pub fn by_client(&self) -> impl Iterator<Item = ([String; 1], u64)> {
        self.losses.by_client.rows()
    }

    /// How many lost requests have a masked URL. The log cannot tell which URLs those were, nor
    /// whether they were fetched afterwards.
    pub fn redacted(&self) -> u64 {
        self.redacted
    }

    /// How many requests failed or were put off that a list of URLs cannot repeat, such as a POST.
    pub fn other_methods(&self) -> u64 {
        self.other_methods
    }
}

impl Losses {
    /// `text` is what [`Self::texts`] shows for the URL, unless a later loss replaces it.
    pub fn lose(
        &mut self,
        url: u128,
        client: Option<&str>,
        crawler: Option<u64>,
        time: i64,
        text: &str,
    ) {
        let event = UrlEvent { crawler, text: Some(text.into()), client: client.map(Into::into) };
        let text_bytes = text.len() + client.map_or(0, str::len);
        self.events.push((url, time, EventKind::Loss), event, text_bytes);
    }

    /// Notes that `crawler` has no need to ask for the URL again.
    pub fn answer(&mut self, url: u128, crawler: Option<u64>, time: i64) {
        let event = UrlEvent { crawler, text: None, client: None };
        self.events.push((url, time, EventKind::Answer), event, 0);
    }

    pub fn finish(&mut self) -> Result<(), ScratchError> {
        let events = mem::take(&mut self.events).finish()?;
        let mut events = events.iter().peekable();
        let mut remaining = Sorter::default();
        while let Some(&((url, ..), _)) = events.peek() {
            let mut lost_since = HashMap::default();
            let mut last_text = String::new();
            while let Some(((_, time, _), event)) = events.next_if(|((it, ..), _)| *it == url) {
                match (event.text, event.crawler) {
                    (Some(text), crawler) => {
                        lost_since.entry((crawler, event.client)).or_insert(time);
                        last_text = text.into();
                    }
                    (None, None) => lost_since.clear(),
                    (None, crawler) => {
                        lost_since.retain(|(it, _), _| it.is_some() && *it != crawler);
                    }
                }
            }
            for client in BTreeSet::from_iter(lost_since.keys().filter_map(|it| it.1.as_deref())) {
                self.by_client.add([client], 1);
            }
            if let Some(first) = lost_since.into_values().min() {
                self.len += 1;
                let length = last_text.len();
                remaining.push((first, last_text), (), length);
            }
        }
        self.remaining = remaining.finish()?;
        self.by_client.finish()
    }

    /// The text of each URL that stays lost, in the order in which they were lost.
    pub fn texts(&self) -> impl Iterator<Item = String> {
        self.remaining.iter().map(|((_, text), ())| text)
    }

    pub fn count(&self) -> u64 {
        self.len
    }
}

impl Fate {
    /// `None` if the request says nothing about its URL.
    fn of(request: &LoggedRequest) -> Option<Self> {
        match request.disposition() {
            Disposition::Refused => Self::of_refusal(request.decision.reason),
            Disposition::FromCache => Some(Self::Fetched),
            _ if request.is_in_flight => Some(Self::InFlight),
            // Without a response, the client hung up in the queue or the gate was killed.
            _ => Some(request.response.as_ref().map_or(Self::Lost, Self::of_response)),
        }
    }

    pub fn of_refusal(reason: Reason) -> Option<Self> {
        match reason {
            Reason::UpstreamFailed | Reason::NotCached => Some(Self::Lost),
            _ if reason.is_temporary() => Some(Self::Lost),
            _ if reason.is_permanent() => Some(Self::Forbidden),
            _ => None,
        }
    }

    pub fn of_response(response: &Response) -> Self {
        match response.status {
            _ if response.is_cut_by_block() => Self::Forbidden,
            _ if response.is_too_fast() => Self::Lost,
            None | Some(500..600) => Self::Lost,
            _ if response.withheld => Self::Forbidden,
            // Only a page needs its whole body. The status of a redirect or a 404 says all.
            _ if response.is_page() && response.error.is_some() => Self::Lost,
            _ => Self::Fetched,
        }
    }
}
