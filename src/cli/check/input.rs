//! The URLs that `check` is given, as arguments or as a list on stdin.

use std::io::{self, BufRead, BufReader, Read};

use anyhow::ensure;
use csv::{ReaderBuilder, StringRecord, Trim};

use crate::audit::Verdict;
use crate::gate::{Explanation, Preview};
use crate::text::decode_stream;

/// How many bytes of input go to a running gate at once.
const BATCH_SIZE: usize = 64 << 10;
/// The delimiters that make a line ambiguous. A `;` does not, because the matcher also judges a
/// path without its `;` parameters.
const ROW_DELIMITERS: [char; 2] = [',', '|'];
const COLUMN_NAMES: [&str; 5] = ["url", "urls", "uri", "link", "address"];

pub enum Input {
    Urls(Vec<String>),
    /// A line that is one URL with a comma or a bar in it, or else a URL and further cells.
    UrlOrRow(String),
    /// A line in which it is unclear where the URL ends.
    Unclear(Preview),
}

impl Input {
    /// Passes the URLs to `judge`. A line that may be a row is taken for one URL, unless that would
    /// hide the refusal of its first cell.
    pub fn judge(
        self,
        mut judge: impl FnMut(Vec<String>) -> anyhow::Result<Vec<Preview>>,
    ) -> anyhow::Result<Vec<Preview>> {
        let url = match self {
            Self::Urls(urls) => return judge(urls),
            Self::Unclear(error) => return Ok(vec![error]),
            Self::UrlOrRow(url) => url,
        };
        let mut is_refused = |url: &str| match judge(vec![url.into()]).as_deref() {
            Ok([Preview::Known { wait_ms, .. }]) => wait_ms.is_none(),
            Ok([Preview::Explained(Explanation { decision, .. })]) => {
                decision.verdict == Verdict::Deny
            }
            _ => false,
        };
        if is_refused(url.split(ROW_DELIMITERS).next().unwrap_or_default()) && !is_refused(&url) {
            let error = "the part before the delimiter is refused; put the URL in double quotes";
            return Ok(vec![Preview::Invalid { url, error: error.into() }]);
        }
        judge(vec![url])
    }
}

/// What the lines above the first URL have shown a list to be.
#[derive(Clone, Copy)]
enum List {
    Unknown,
    Lines,
    /// A spreadsheet, whose header names a column of URLs.
    Table {
        delimiter: u8,
        column: usize,
    },
}

/// Calls `check` for each batch of at most `max_urls`. A batch never waits for more input, so a
/// scheduler can ask through a pipe, line by line.
pub fn for_each_batch(
    arguments: &[String],
    max_urls: usize,
    mut check: impl FnMut(Input) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    for (index, urls) in arguments.split(|url| url == "-").enumerate() {
        if index > 0 {
            let mut input =
                BufReader::with_capacity(BATCH_SIZE, decode_stream(io::stdin().lock())?);
            let mut list = List::Unknown;
            while let Some(text) = read_batch(&mut input)? {
                list.parse(&text, max_urls).into_iter().try_for_each(&mut check)?;
            }
        }
        for urls in urls.chunks(max_urls) {
            check(Input::Urls(urls.iter().map(|url| without_note(url).into()).collect()))?;
        }
    }
    Ok(())
}

/// Reads one line, and any further lines that have arrived whole. Returns `None` at the end.
fn read_batch(input: &mut BufReader<impl Read>) -> anyhow::Result<Option<String>> {
    let mut bytes = Vec::new();
    while input.read_until(b'\n', &mut bytes)? > 0 && input.buffer().contains(&b'\n') {}
    ensure!(!bytes.contains(&0), "stdin is not text; save the list as UTF-8");
    Ok((!bytes.is_empty()).then(|| String::from_utf8_lossy(&bytes).into()))
}

impl List {
    fn parse(&mut self, text: &str, max_urls: usize) -> Vec<Input> {
        let mut inputs = Vec::new();
        let lines = text.split(['\n', '\r']).map(|line| line.trim_start_matches('\u{feff}'));
        let is_blank = |line: &str| line.chars().all(|c| c.is_whitespace() || ",;|".contains(c));
        for line in lines.filter(|line| !is_blank(line) && !line.trim().starts_with('#')) {
            if matches!(self, Self::Unknown) {
                if line.contains("://") {
                    *self = Self::Lines;
                } else if let Some(table) = Self::with_header(line) {
                    *self = table;
                    continue;
                }
            }
            let url = match *self {
                _ if line.contains('\u{fffd}') => {
                    Err("the line is not UTF-8; save the list as UTF-8")
                }
                Self::Table { delimiter, column } => {
                    url_in(cells(line, delimiter).get(column).unwrap_or_default()).map(String::from)
                }
                Self::Unknown | Self::Lines => url_in(line.trim()).map(String::from),
            };
            let may_be_row = matches!(self, Self::Lines) && !line.contains(['"', '\t']);
            match (url, inputs.last_mut()) {
                (Ok(url), _) if may_be_row && url.contains(ROW_DELIMITERS) => {
                    inputs.push(Input::UrlOrRow(url));
                }
                (Ok(url), Some(Input::Urls(urls))) if urls.len() < max_urls => urls.push(url),
                (Ok(url), _) => inputs.push(Input::Urls(vec![url])),
                (Err(error), _) => {
                    let (url, error) = (line.trim().into(), error.into());
                    inputs.push(Input::Unclear(Preview::Invalid { url, error }));
                }
            }
        }
        inputs
    }

    /// Recognises a table by its header line. A table of one column is read as tab-separated, since
    /// a URL may hold a comma.
    fn with_header(line: &str) -> Option<Self> {
        let delimiter =
            b"\t,;|".iter().copied().find(|it| line.as_bytes().contains(it)).unwrap_or(b'\t');
        let cells = cells(line, delimiter);
        let column = COLUMN_NAMES.iter().find_map(|name| {
            cells.iter().position(|cell| {
                cell.split(|c: char| !c.is_alphabetic()).any(|word| word.eq_ignore_ascii_case(name))
            })
        });
        Some(Self::Table { delimiter, column: column? })
    }
}

fn cells(line: &str, delimiter: u8) -> StringRecord {
    let mut reader = ReaderBuilder::new()
        .has_headers(false)
        .delimiter(delimiter)
        .trim(Trim::All)
        .from_reader(line.as_bytes());
    reader.records().next().and_then(Result::ok).unwrap_or_default()
}

/// A URL may be quoted, or be followed by a tab or a comment. Any other text after it would be
/// judged as part of it, and could make a disallowed URL look allowed.
fn url_in(line: &str) -> Result<&str, &'static str> {
    if let Some((url, _)) = line.strip_prefix('"').and_then(|rest| rest.split_once('"')) {
        return Ok(url.trim());
    }
    match without_note(line) {
        url if url.contains(char::is_whitespace) => {
            Err("the line has a space; write it as %20, or put a tab or # before a note")
        }
        url if url.ends_with([',', ';']) => {
            Err("the line ends in a delimiter; remove it, or put the URL in double quotes")
        }
        url => Ok(url),
    }
}

/// Drops what follows a tab or a `#`. A fragment is no part of what a site is asked for either.
fn without_note(text: &str) -> &str {
    let url = text.trim().split(['\t', '#']).next().unwrap_or_default();
    url.trim_matches(|c: char| c.is_whitespace() || c == '\u{200b}')
}
