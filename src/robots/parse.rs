//! Gathers a file's lines into groups, and builds the [`Index`].

use std::mem;

use super::agent;
use super::index::{self, AgentName, Index, PatternEntry, Span};
use super::lines::{self, Directive, Field, UsageField, is_space};
use super::normalize::{is_plain_pattern, normalize_pattern, push_readable};

/// The most bytes that are parsed. Decoding and normalizing turn one byte into fewer than 16, so
/// offsets into the text fit 32 bits.
const SIZE_LIMIT: usize = 256 << 20;
/// A longer usage line or licence URL is skipped, which bounds the work for one request.
const MAX_VALUE_SIZE: usize = 1024;

pub fn robots_txt(file: &[u8]) -> Index {
    Builder::build(file, Builder::add)
}

pub fn ai_txt(file: &[u8]) -> Index {
    Builder::build(file, |builder, line| match line.key {
        Field::Allow | Field::Disallow => builder.add_loose_rules(line),
        _ => builder.add(line),
    })
}

#[derive(Default)]
struct Builder {
    text: String,
    names: Vec<AgentName>,
    rules: Vec<PatternEntry>,
    usage: Vec<PatternEntry>,
    common_usage: Span,
    sitemaps: String,
    licenses: String,
    group: OpenGroup,
    usage_group: UsageGroup,
    run: AgentRun,
}

/// The group being read.
#[derive(Default)]
struct OpenGroup {
    first_name: usize,
    first_rule: usize,
    has_agent: bool,
    has_rule: bool,
}

/// The part of the open group that shares its usage lines. draft-ietf-aipref-attach counts usage
/// lines as rules, so a user-agent line after one starts a new group, but only for usage lines.
#[derive(Default)]
struct UsageGroup {
    first_name: usize,
    first_line: usize,
    has_line: bool,
}

/// The latest unbroken run of user-agent lines, which owns the delays below it.
#[derive(Default)]
struct AgentRun {
    first_name: usize,
    delay_nanos: u64,
    is_open: bool,
}

impl Builder {
    fn build(file: &[u8], add: impl Fn(&mut Self, Directive)) -> Index {
        let file = lines::decode(lines::cut_at(file, SIZE_LIMIT));
        let mut builder = Self { text: String::with_capacity(file.len()), ..Self::default() };
        lines::read(&file).for_each(|line| add(&mut builder, line));
        builder.finish()
    }

    fn add(&mut self, Directive { number, key, value }: Directive) {
        match key {
            Field::UserAgent => self.add_agent(value),
            Field::Sitemap => push_url(&mut self.sitemaps, value),
            // Other parsers skip a License line, so it must not break a run of user-agent lines.
            Field::License => return self.add_license(value),
            Field::Usage(field) => self.add_usage(number, field, value),
            _ if !self.group.has_agent => {}
            Field::Allow => self.add_allow(number, value),
            Field::Disallow => self.add_rule(number, "Disallow", value),
            Field::CrawlDelay => self.add_delay(crawl_delay(value)),
            Field::RequestRate => self.add_delay(request_rate(value)),
        }
        self.run.is_open = key == Field::UserAgent;
    }

    /// Adds a rule of ai.txt. A rule above the first group applies to all agents, and `.jpg,
    /// images/` is read as the two rules `*.jpg` and `/images/`.
    fn add_loose_rules(&mut self, line: Directive) {
        if !self.group.has_agent {
            self.add_agent(b"*");
        }
        for path in line.value.split(|&byte| byte == b',').map(<[u8]>::trim_ascii) {
            let start: &[u8] = match path {
                [] | [b'/' | b'*', ..] => b"",
                [b'.', ..] => b"*",
                _ => b"/",
            };
            self.add(Directive { value: &[start, path].concat(), ..line });
        }
    }

    fn add_agent(&mut self, value: &[u8]) {
        if !self.run.is_open {
            self.end_run();
        }
        if self.group.has_rule {
            self.end_group();
        } else if self.usage_group.has_line {
            self.end_usage_group();
        }
        self.group.has_agent = true;
        for token in agent::named_by(value) {
            let start = self.text.len();
            self.text.extend(token.iter().map(|byte| char::from(byte.to_ascii_lowercase())));
            let token = Span::new(start..self.text.len());
            self.names.push(AgentName { token, ..AgentName::default() });
        }
    }

    fn add_allow(&mut self, line: u32, path: &[u8]) {
        let text_at = self.text.len();
        let count = self.rules.len();
        self.add_rule(line, "Allow", path);
        // Google's leniency: to allow a directory's index page is to allow the directory's own URL.
        if let Some(rule) = self.rules.get(count)
            && let pattern = rule.pattern(&self.text)
            && let Some(slash) = memchr::memrchr(b'/', pattern)
            && pattern[slash..].starts_with(b"/index.htm")
        {
            let directory = [&pattern[..=slash], b"$"].concat();
            let pattern = self.push_pattern(&directory);
            self.rules.push(PatternEntry::new(line, text_at, pattern, &self.text));
        }
    }

    fn add_rule(&mut self, line: u32, key: &str, path: &[u8]) {
        self.group.has_rule = true;
        if let [b'/' | b'*', ..] = path {
            let entry = self.entry(line, key, path, path);
            self.rules.push(entry);
        }
    }

    fn add_usage(&mut self, line: u32, field: UsageField, value: &[u8]) {
        self.usage_group.has_line = true;
        if value.len() <= MAX_VALUE_SIZE {
            let entry = self.entry(line, field.name(), value, usage_path(value));
            self.usage.push(entry);
        }
    }

    fn add_delay(&mut self, nanos: Option<u64>) {
        self.run.delay_nanos = self.run.delay_nanos.max(nanos.unwrap_or(0));
    }

    fn add_license(&mut self, url: &[u8]) {
        if url.len() <= MAX_VALUE_SIZE {
            push_url(&mut self.licenses, url);
        }
    }

    /// Stores a line whose `value` starts with `path`. Most paths are their own pattern, and are
    /// stored once.
    fn entry(&mut self, line: u32, key: &str, value: &[u8], path: &[u8]) -> PatternEntry {
        let text_at = self.text.len();
        self.text.extend([key, ": "]);
        let value_at = self.text.len();
        push_readable(&mut self.text, value);
        self.text.push('\n');
        let pattern = match is_plain_pattern(path) {
            true => Span::new(value_at..value_at + path.len()),
            false => self.push_pattern(&normalize_pattern(path)),
        };
        PatternEntry::new(line, text_at, pattern, &self.text)
    }

    fn push_pattern(&mut self, ascii: &[u8]) -> Span {
        let start = self.text.len();
        self.text.extend(ascii.iter().copied().map(char::from));
        Span::new(start..self.text.len())
    }

    fn end_run(&mut self) {
        let next = AgentRun { first_name: self.names.len(), ..AgentRun::default() };
        let run = mem::replace(&mut self.run, next);
        for name in &mut self.names[run.first_name..] {
            name.delay_nanos = run.delay_nanos;
        }
    }

    fn end_usage_group(&mut self) {
        let lines = Span::new(self.usage_group.first_line..self.usage.len());
        index::sort_and_link(&mut self.usage[lines.range()], &self.text);
        if !self.group.has_agent {
            self.common_usage = lines;
        }
        for name in &mut self.names[self.usage_group.first_name..] {
            name.usage = lines;
        }
        let (first_name, first_line) = (self.names.len(), self.usage.len());
        self.usage_group = UsageGroup { first_name, first_line, has_line: false };
    }

    fn end_group(&mut self) {
        self.end_usage_group();
        let rules = Span::new(self.group.first_rule..self.rules.len());
        index::sort_and_link(&mut self.rules[rules.range()], &self.text);
        for name in &mut self.names[self.group.first_name..] {
            name.rules = rules;
        }
        let (first_name, first_rule) = (self.names.len(), self.rules.len());
        self.group = OpenGroup { first_name, first_rule, ..OpenGroup::default() };
    }

    fn finish(mut self) -> Index {
        self.end_run();
        self.end_group();
        let Self { mut text, mut names, rules, usage, common_usage, sitemaps, licenses, .. } = self;
        sort_names(&mut names, &text);

        let [sitemaps, licenses] = [sitemaps, licenses].map(|urls| {
            text.push_str(&urls);
            Span::new(text.len() - urls.len()..text.len())
        });
        // Copy the vectors: shrinking them in place would leave a hole in the heap after each
        // cached file.
        Index {
            text: text.as_str().into(),
            names: names.as_slice().into(),
            rules: rules.as_slice().into(),
            usage: usage.as_slice().into(),
            common_usage,
            sitemaps,
            licenses,
        }
    }
}

fn push_url(list: &mut String, url: &[u8]) {
    if !url.is_empty() {
        push_readable(list, url);
        list.push('\n');
    }
}

/// Sorts the names for look-up. A group that repeats a name must not be searched once for each
/// repeat, so a repeat keeps only the lines that are new, and is dropped if there are none.
fn sort_names(names: &mut Vec<AgentName>, text: &str) {
    let token = |name: &AgentName| (name.token.range().len(), name.token.of(text));
    names.sort_unstable_by_key(|name| (token(name), name.token.start));
    for at in (1..names.len()).rev() {
        let (earlier, name) = (names[at - 1], &mut names[at]);
        if token(name) == token(&earlier) {
            let if_new = |own, other| if own == other { Span::default() } else { own };
            name.rules = if_new(name.rules, earlier.rules);
            name.usage = if_new(name.usage, earlier.usage);
        }
    }
    names.dedup_by(|name, kept| {
        let is_spare = token(name) == token(kept) && name.rules.is_empty() && name.usage.is_empty();
        if is_spare {
            kept.delay_nanos = kept.delay_nanos.max(name.delay_nanos);
        }
        is_spare
    });
}

/// The path that starts a usage line's value, which is empty if the line covers every path.
pub fn usage_path(value: &[u8]) -> &[u8] {
    value.split(is_space).next().filter(|word| word.starts_with(b"/")).unwrap_or_default()
}

/// Reads a Crawl-delay such as `10` or `0.5` as nanoseconds.
fn crawl_delay(value: &[u8]) -> Option<u64> {
    number(str::from_utf8(value).ok()?).map(nanos)
}

/// Reads a Request-rate such as `1/5` or `10/1m` as nanoseconds between requests. A time of day
/// after the rate (`1/5 0600-0845`) is dropped, so the rate holds all day.
fn request_rate(value: &[u8]) -> Option<u64> {
    let (requests, period) = str::from_utf8(value).ok()?.split_once('/')?;
    let requests = number(requests.trim_end()).filter(|&count| count > 0.0)?;
    let period = period.split_whitespace().next()?;
    let (count, unit) = period.split_at(period.find(char::is_alphabetic).unwrap_or(period.len()));
    let seconds = match unit {
        "" | "s" | "S" => 1.0,
        "m" | "M" => 60.0,
        "h" | "H" => 3600.0,
        "d" | "D" => 86400.0,
        _ => return None,
    };
    Some(nanos(number(count)? * seconds / requests))
}

/// Reads a number, but refuses the signs and `inf` that `f64`'s own parser takes.
fn number(text: &str) -> Option<f64> {
    text.starts_with(|c: char| c.is_ascii_digit() || c == '.').then(|| text.parse().ok())?
}

/// Converts seconds to nanoseconds, saturating at `u64::MAX`.
fn nanos(seconds: f64) -> u64 {
    (seconds * 1e9).round() as u64
}
