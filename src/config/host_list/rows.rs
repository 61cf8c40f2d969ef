//! Finds the entries of a list among its comments, title rows, header and other columns.

use std::net::IpAddr;

use csv::{ReaderBuilder, StringRecord};

use super::Problem;
use super::entry::Entry;

const DELIMITERS: [char; 4] = [',', '\t', ';', '|'];
/// What people call the column of domains, from the most telling word to the least.
const HEADER_WORDS: [&str; 9] =
    ["domain", "hostname", "host", "website", "site", "url", "link", "address", "name"];
/// How many rows may stand above the first domain.
const MAX_HEADER_ROWS: usize = 10;

/// What the rows read so far have shown of the table.
#[derive(Default)]
pub(super) struct Rows {
    /// The lines above the first domain.
    skipped: Vec<usize>,
    /// The column that the header names.
    named_column: Option<usize>,
    /// The last of those rows was a single word, so it was no title.
    has_bare_header: bool,
    /// The column of domains, once a row has had one.
    column: Option<usize>,
}

impl Rows {
    /// Gives `add` each entry with its line. Returns the line of a row that was skipped as a header,
    /// if no row had a header's words.
    pub fn read(
        text: &str,
        mut add: impl FnMut(usize, Entry<'_>) -> Result<(), Problem>,
    ) -> Result<Option<usize>, (usize, Problem)> {
        let text = without_comment_lines(text);
        let mut reader = ReaderBuilder::new()
            .has_headers(false)
            .flexible(true)
            .delimiter(delimiter(&text) as u8)
            .from_reader(text.as_bytes());
        let (mut rows, mut record) = (Self::default(), StringRecord::new());
        let (mut start, mut next_line) = (0, 1);
        while reader.read_record(&mut record).or(Err((next_line, Problem::NoDomain)))? {
            let read = &text[start..reader.position().byte() as usize];
            let raw = read.trim_start_matches('\n');
            let line = next_line + read.len() - raw.len();
            (start, next_line) = (start + read.len(), line + raw.matches('\n').count());
            let added = rows.add(line, raw.trim(), &record, |entry| add(line, entry));
            added.map_err(|problem| (line, problem))?;
        }
        Ok(rows.skipped.first().copied().filter(|_| rows.named_column.is_none()))
    }

    fn add(
        &mut self,
        line: usize,
        raw: &str,
        record: &StringRecord,
        mut add: impl FnMut(Entry<'_>) -> Result<(), Problem>,
    ) -> Result<(), Problem> {
        if raw.contains('\n') && raw.matches('"').count() % 2 == 1 {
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
            None if self.is_header(&cells) => {
                self.skipped.push(line);
                self.named_column = named_column(&cells).or(self.named_column);
                self.has_bare_header = !raw.contains(char::is_whitespace) && cells.len() == 1;
                return Ok(());
            }
            None => *self.column.insert(self.choose_column(&cells)),
        };
        let column = if cells.len() == 1 { 0 } else { column };
        let cell = cells.get(column).copied().unwrap_or_default();
        let mut others = cells.iter().enumerate().filter(|&(at, _)| at != column);
        let has_other = others.any(|(_, other)| is_another_domain(other, cell));
        let has_comment = cell.split_whitespace().any(is_comment);
        match *Vec::from_iter(words(cell)) {
            [] if has_other => Err(Problem::NoDomain),
            [] => Ok(()),
            [_] if has_other && !has_comment && self.named_column != Some(column) => {
                Err(Problem::SeveralDomains)
            }
            [word] => add(word.strip_prefix("||").map_or(Entry::Typed(word), Entry::Rule)),
            _ => Err(Problem::NoDomain),
        }
    }

    /// Whether a row above the first domain is a title or a header, and not a domain with a mistake.
    fn is_header(&self, cells: &[&str]) -> bool {
        let first = cells.iter().find(|cell| !cell.is_empty()).copied().unwrap_or_default();
        let is_suffix = || psl::suffix(first.as_bytes()).is_some_and(|it| it.is_known());
        let is_entry =
            |cell: &&str| *cell == "localhost" || words(cell).next().is_some_and(has_domain_shape);
        self.skipped.len() < MAX_HEADER_ROWS
            && !cells.iter().any(is_entry)
            && match (self.named_column, named_column(cells)) {
                (None, named) => named.is_some() || !is_suffix(),
                // The row that seemed a header was a title, unless it was a single word itself.
                (Some(_), Some(_)) => cells.len() > 1 || !self.has_bare_header,
                (Some(_), None) => false,
            }
    }

    /// The named column, unless it holds the sites' names in words and another their domains.
    fn choose_column(&self, cells: &[&str]) -> usize {
        let holds_domain = |cell: &&str| words(cell).next().is_some_and(has_domain_shape);
        let is_right =
            |&at: &usize| cells.get(at).is_none_or(|it| it.is_empty() || holds_domain(it));
        let found = cells.iter().position(|cell| holds_domain(cell) && !is_mail(cell));
        self.named_column.filter(is_right).or(found).or(self.named_column).unwrap_or(0)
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
        return Err(Problem::PartialRule);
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
    let (has_names, sites) = (names.clone().next().is_some(), names.filter(is_site));
    let sites = Vec::from_iter(sites.map(Entry::HostsFile));
    let is_local = match address {
        IpAddr::V4(ip) => ip.is_loopback() || ip.is_unspecified() || ip.is_broadcast(),
        IpAddr::V6(ip) => !(0x2000..0xfe00).contains(&ip.segments()[0]),
    };
    Ok((!sites.is_empty() || (has_names && is_local)).then_some(sites))
}

/// The column whose heading most tellingly calls it one of domains.
fn named_column(cells: &[&str]) -> Option<usize> {
    let has_word = |cell: &str, word: &str| {
        let mut words = cell.split(|c: char| !c.is_alphabetic());
        words.any(|it| {
            it.strip_suffix(['s', 'S'])
                .into_iter()
                .chain([it])
                .any(|it| it.eq_ignore_ascii_case(word))
        })
    };
    HEADER_WORDS.iter().find_map(|word| cells.iter().position(|cell| has_word(cell, word)))
}

/// Whether a word is a site or an attempt at one. Numbers and dates are not.
fn has_domain_shape(word: &str) -> bool {
    let mut labels = word.split('.').skip(1);
    word.contains("://")
        || word.starts_with(['*', '|'])
        || word.split('/').next().and_then(address).is_some()
        || labels.any(|label| label.chars().take_while(|c| c.is_alphabetic()).count() > 1)
}

/// Whether a further cell is a bare domain, which `chosen` would leave out unnoticed.
fn is_another_domain(cell: &str, chosen: &str) -> bool {
    let last_label = |name: &str| name.rsplit('.').next().map(str::to_lowercase);
    let is_known = || psl::suffix(cell.to_lowercase().as_bytes()).is_some_and(|it| it.is_known());
    has_domain_shape(cell)
        && !cell.contains(|c: char| c.is_whitespace() || "/@".contains(c))
        && (chosen.is_empty() || is_known() || last_label(cell) == last_label(chosen))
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
