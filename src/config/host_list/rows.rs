//! Finds the entries of a list among its comments, title rows, header and other columns.

use std::net::IpAddr;

use csv::{ReaderBuilder, StringRecord};

use super::Problem;
use crate::policy::public_suffix::known_suffix;

const DELIMITERS: [char; 4] = [',', '\t', ';', '|'];
/// What people call the column of domains, from the most telling word to the least.
const COLUMN_WORDS: [&str; 9] =
    ["domain", "hostname", "host", "website", "homepage", "site", "url", "web", "link"];
/// These words mark a row as a header, but may well head a column of firms or mail addresses.
const OTHER_HEADER_WORDS: [&str; 2] = ["name", "address"];
/// How many rows may stand above the first domain.
const MAX_HEADER_ROWS: usize = 10;

/// One site as a list writes it.
#[derive(Clone, Copy)]
pub enum Entry<'a> {
    /// A name, an address or a URL, as a person would type it.
    Typed(&'a str),
    /// A name in a hosts file.
    HostsFile(&'a str),
    /// What follows the `||` of an ad blocker's rule.
    Rule(&'a str),
}

/// What the rows read so far have shown of the table.
pub(super) struct Rows {
    delimiter: char,
    /// The lines above the first domain.
    skipped: Vec<usize>,
    header: Option<Header>,
    /// The column of domains, once a row has had one.
    column: Option<usize>,
}

struct Header {
    width: usize,
    /// The column that the header names as the one with the domains.
    named_column: Option<usize>,
    /// Whether the header is one word, which rules out a title with the real header below it.
    is_bare: bool,
}

impl Rows {
    /// Passes each entry and its line to `add`. If a row was skipped as a header although no row
    /// had a header's words, returns the line of the skipped row.
    pub fn read(
        text: &str,
        mut add: impl FnMut(usize, Entry<'_>) -> Result<(), Problem>,
    ) -> Result<Option<usize>, (usize, Problem)> {
        let table = without_comment_lines(text);
        let delimiter = delimiter(&table);
        let mut reader = ReaderBuilder::new()
            .has_headers(false)
            .flexible(true)
            .delimiter(delimiter as u8)
            .from_reader(table.as_bytes());
        let mut rows = Self { delimiter, skipped: Vec::new(), header: None, column: None };
        let mut record = StringRecord::new();
        let mut start = 0;
        let mut next_line = 1;
        while reader.read_record(&mut record).or(Err((next_line, Problem::NoDomain)))? {
            let read = &table[start..reader.position().byte() as usize];
            let raw = read.trim_start_matches('\n');
            let line = next_line + read.len() - raw.len();
            start += read.len();
            next_line = line + raw.matches('\n').count();
            let added = rows.add(line, raw.trim(), &record, |entry| add(line, entry));
            added.map_err(|problem| (line, problem))?;
        }
        // Refuse a comment that looks like a row, or a firm called `#1 Plumbing` would vanish.
        let is_row =
            |line: &str| is_comment(line) && rows.column > Some(0) && rows.holds_entry(line);
        match text.lines().position(is_row) {
            Some(index) => Err((index + 1, Problem::CommentOrRow)),
            None => Ok(rows.skipped.first().copied().filter(|_| rows.header.is_none())),
        }
    }

    fn add(
        &mut self,
        line: usize,
        raw: &str,
        record: &StringRecord,
        mut add: impl FnMut(Entry<'_>) -> Result<(), Problem>,
    ) -> Result<(), Problem> {
        // A stray quote would swallow the rows below into one cell.
        let has_odd_quotes = || raw.matches('"').count() % 2 == 1;
        if raw.lines().skip(1).any(|next| has_odd_quotes() || self.holds_entry(next)) {
            return Err(Problem::OpenQuote);
        }
        if let Some(entries) = whole_line(raw)? {
            self.column.get_or_insert(0);
            return entries.into_iter().try_for_each(add);
        }
        let cells = Vec::from_iter(record.iter().map(|cell| cell.trim_matches(is_padding)));
        if cells.iter().all(|cell| cell.is_empty()) {
            return Ok(());
        }
        let column = match self.column {
            Some(column) => column,
            None if self.is_above_table(&cells) => {
                self.skipped.push(line);
                self.header = Header::of(&cells).or(self.header.take());
                return Ok(());
            }
            None => *self.column.insert(self.choose_column(&cells)),
        };
        let column = if cells.len() == 1 { 0 } else { column };
        let cell = cells.get(column).copied().unwrap_or_default();
        // Once a header has named the column of domains, domains in its other columns are ignored.
        let header =
            self.header.as_ref().filter(|it| it.named_column == Some(column) && !cell.is_empty());
        let mut others = cells.iter().enumerate().skip(header.map_or(0, |it| it.width));
        let has_other = others.any(|(at, other)| at != column && is_another_domain(other, cell));
        let path = cells.iter().find(|cell| cell.starts_with('/')).copied().unwrap_or_default();
        match *Vec::from_iter(words(cell)) {
            [] if has_other => Err(Problem::NoDomain),
            [] => Ok(()),
            [_] if has_other && !cell.split_whitespace().any(is_comment) => {
                Err(Problem::SeveralDomains)
            }
            [word] => match word.strip_prefix("||") {
                Some(rule) => add(Entry::Rule(rule)),
                None => add(Entry::Typed(&[word, path].concat())),
            },
            _ => Err(Problem::NoDomain),
        }
    }

    /// Whether a row above the first domain is a title or a header, and not a domain with a
    /// mistake.
    fn is_above_table(&self, cells: &[&str]) -> bool {
        let first = cells.iter().find(|cell| !cell.is_empty()).copied().unwrap_or_default();
        let is_entry = |cell: &&str| *cell == "localhost" || words(cell).any(has_domain_shape);
        self.skipped.len() < MAX_HEADER_ROWS
            && !cells.iter().any(is_entry)
            && match (&self.header, Header::of(cells)) {
                (None, header) => header.is_some() || known_suffix(first).is_none(),
                (Some(earlier), Some(header)) => header.width > 1 || !earlier.is_bare,
                (Some(_), None) => false,
            }
    }

    /// Chooses the column that the header names, unless only another column holds a domain.
    fn choose_column(&self, cells: &[&str]) -> usize {
        let holds_domain =
            |cell: &&str| words(cell).next().is_some_and(has_domain_shape) && !is_mail(cell);
        let is_right =
            |&at: &usize| cells.get(at).is_none_or(|it| it.is_empty() || holds_domain(it));
        let named = self.header.as_ref().and_then(|header| header.named_column);
        named.filter(is_right).or(cells.iter().position(holds_domain)).or(named).unwrap_or(0)
    }

    /// Whether a line that was not read as a row has several cells, and a domain in the right one.
    fn holds_entry(&self, line: &str) -> bool {
        let cell = line.split(self.delimiter).nth(self.column.unwrap_or(0)).unwrap_or_default();
        line.contains(self.delimiter) && is_another_domain(cell.trim_matches(is_padding), "")
    }
}

impl Header {
    /// Reads a row as a header, if it has any of a header's words.
    fn of(cells: &[&str]) -> Option<Self> {
        let has_word = |cell: &str, word: &str| {
            let words = cell.split(|c: char| !c.is_alphabetic());
            let mut forms = words.flat_map(|it| [it, it.trim_end_matches(['s', 'S'])]);
            forms.any(|it| it.eq_ignore_ascii_case(word))
        };
        let column_of = |words: &[&str]| {
            words.iter().find_map(|word| cells.iter().position(|cell| has_word(cell, word)))
        };
        let named_column = column_of(&COLUMN_WORDS);
        let is_bare = matches!(cells, [cell] if !cell.contains(char::is_whitespace));
        named_column.or(column_of(&OTHER_HEADER_WORDS))?;
        Some(Self { width: cells.len(), named_column, is_bare })
    }
}

/// Blanks the lines that are comments, whose quotes would otherwise run on into the next lines.
fn without_comment_lines(text: &str) -> String {
    let is_adblock =
        text.lines().any(|line| line.starts_with("||") || line.starts_with("[Adblock"));
    let mut kept = String::with_capacity(text.len());
    for line in text.lines() {
        // Files that were joined keep their byte-order marks.
        let line = line.trim_start_matches('\u{feff}');
        let first = line.split_whitespace().next().unwrap_or_default();
        let hides_elements = || ["##", "#@#", "#?#", "#$#"].iter().any(|sign| first.contains(sign));
        if !is_comment(first) && !(is_adblock && (first.starts_with('[') || hides_elements())) {
            kept.push_str(line);
        }
        kept.push('\n');
    }
    kept
}

/// The delimiter that the most lines have outside quotes and comments.
fn delimiter(text: &str) -> char {
    let mut counts = [0_usize; DELIMITERS.len()];
    for line in text.lines().filter(|line| !line.starts_with("||")) {
        let end = [" #", "\t#", " ;", " !", " //"].iter().filter_map(|it| line.find(it)).min();
        let unquoted = line[..end.unwrap_or(line.len())].split('"').step_by(2);
        for (count, delimiter) in counts.iter_mut().zip(DELIMITERS) {
            *count += usize::from(unquoted.clone().any(|piece| piece.contains(delimiter)));
        }
    }
    let ranked = counts.into_iter().zip(DELIMITERS).rev().max_by_key(|&(count, _)| count);
    ranked.map_or(',', |(_, delimiter)| delimiter)
}

/// The entries of a line that has no cells: an ad blocker's rule, or a line of a hosts file.
fn whole_line(raw: &str) -> Result<Option<Vec<Entry<'_>>>, Problem> {
    let mut names = words(raw);
    let first = names.next().unwrap_or_default();
    if first.starts_with("@@") {
        return Err(Problem::ExceptionRule);
    }
    if let Some(rule) =
        first.strip_prefix("||").filter(|rule| rule.contains('$') || !rule.contains(DELIMITERS))
    {
        return Ok(Some(vec![Entry::Rule(rule)]));
    }
    let Some(address) = address(first) else { return Ok(None) };
    // A hosts file begins with `localhost`, `broadcasthost`, `ip6-allnodes` and the like.
    let is_site = |name: &&str| {
        name.contains('.') && *name != "localhost.localdomain" && self::address(name).is_none()
    };
    let has_names = names.clone().next().is_some();
    let sites = names.filter(is_site);
    let sites = Vec::from_iter(sites.map(Entry::HostsFile));
    let is_local = match address {
        IpAddr::V4(ip) => ip.is_loopback() || ip.is_unspecified() || ip.is_broadcast(),
        IpAddr::V6(ip) => !(0x2000..0xfe00).contains(&ip.segments()[0]),
    };
    Ok((!sites.is_empty() || (has_names && is_local)).then_some(sites))
}

/// Whether a word is a site or an attempt at one. Numbers and dates are not.
fn has_domain_shape(word: &str) -> bool {
    let mut labels = word.split('.').skip(1);
    word.contains("://")
        || word.starts_with(['*', '|'])
        || word.split('/').next().and_then(address).is_some()
        || labels.any(|label| label.chars().take_while(|c| c.is_alphabetic()).count() > 1)
}

/// Whether `cell` names a domain or front page other than that of the `chosen` cell. Reading only
/// `chosen` would leave such a site out unnoticed.
fn is_another_domain(cell: &str, chosen: &str) -> bool {
    let name_in = |cell: &str| {
        cell.split_once("://").map_or(cell, |(_, rest)| rest).trim_end_matches('/').to_lowercase()
    };
    let (name, chosen) = (name_in(cell), name_in(chosen));
    has_domain_shape(&name)
        && name.trim_start_matches("www.") != chosen.trim_start_matches("www.")
        && !name.contains(|c: char| c.is_whitespace() || "/@".contains(c))
        && (chosen.is_empty()
            || known_suffix(&name).is_some()
            || name.rsplit('.').next() == chosen.rsplit('.').next())
}

/// The words before any comment.
fn words(text: &str) -> impl Iterator<Item = &str> + Clone {
    text.split_whitespace()
        .take_while(|word| !is_comment(word))
        .map(|word| word.trim_matches(is_padding))
}

fn is_comment(word: &str) -> bool {
    word.starts_with(['#', ';', '!']) || word == "//"
}

fn is_padding(c: char) -> bool {
    c.is_whitespace() || "\"'“”‘’\u{200b}".contains(c)
}

fn is_mail(cell: &str) -> bool {
    cell.contains('@') && !cell.contains('/')
}

/// An IP address, with or without its zone.
fn address(word: &str) -> Option<IpAddr> {
    word.split('%').next()?.parse().ok()
}
