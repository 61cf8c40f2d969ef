//! Takes values out of the parsed document, so that each error has its line and its key.
//!
//! serde is not used for this: its errors quote the offending value, which may be a password, and
//! the rules that span several keys would have no line.

use std::path::{Path, PathBuf};

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::value::{self, Parsed};
use super::{Error, Secret, SecretFiles, files, keys};

/// The text of the settings, and the directory that its paths start from.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub text: &'a str,
    pub base: &'a Path,
    pub secret_files: SecretFiles,
}

/// A table that holds only known keys. One that the file leaves out reads as empty.
pub struct Table<'a> {
    source: Source<'a>,
    name: &'static str,
    /// Where its header is in the text.
    offset: usize,
    pairs: Option<&'a DeTable<'a>>,
}

impl<'a> Source<'a> {
    pub fn parse(self) -> Result<DeTable<'a>, Error> {
        DeTable::parse(self.text).map(Spanned::into_inner).map_err(|error| {
            let cause = error.message();
            let Some(span) = error.span() else { return Error::new(cause) };
            let line = self.text.lines().nth(self.line_index(span.start)).unwrap_or_default();
            let mend = syntax_mend(cause, line);
            self.error(span.start, format!("this is not valid TOML ({cause}); {mend}"))
        })
    }

    fn error(self, offset: usize, message: impl Into<String>) -> Error {
        Error { line: Some(self.line_index(offset) + 1), ..Error::new(message) }
    }

    fn line_index(self, offset: usize) -> usize {
        self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
    }
}

impl<'a> Table<'a> {
    pub fn top(source: Source<'a>, document: &'a DeTable<'a>) -> Result<Self, Error> {
        Self { source, name: "", offset: 0, pairs: Some(document) }.checked()
    }

    /// A `[name]` table.
    pub fn section(&self, name: &'static str) -> Result<Self, Error> {
        match self.value(name) {
            Some(value) => self.nested(name, value),
            None => Ok(Self { name, pairs: None, ..*self }),
        }
    }

    /// The `[[name]]` tables.
    pub fn entries(&self, name: &'static str) -> Result<Vec<Self>, Error> {
        let Some(value) = self.value(name) else { return Ok(Vec::new()) };
        let entries = value.get_ref().as_array().ok_or_else(|| self.misshapen(name, value))?;
        entries.iter().map(|entry| self.nested(name, entry)).collect()
    }

    pub fn get<T>(
        &self,
        key: &str,
        parse: impl Fn(&DeValue<'_>) -> Parsed<T>,
    ) -> Result<Option<T>, Error> {
        self.value(key).map(|value| self.located(key, value, parse(value.get_ref()))).transpose()
    }

    /// A list, for which one bare item may stand.
    pub fn list<T>(
        &self,
        key: &str,
        parse: impl Fn(&DeValue<'_>) -> Parsed<T>,
    ) -> Result<Option<Vec<T>>, Error> {
        let Some(value) = self.value(key) else { return Ok(None) };
        let items = value.get_ref().as_array().map_or(std::slice::from_ref(value), |list| list);
        let items = items.iter().map(|item| self.located(key, item, parse(item.get_ref())));
        items.collect::<Result<_, _>>().map(Some)
    }

    /// A list that may be left out, but not left empty.
    pub fn filled_list<T>(
        &self,
        key: &str,
        parse: impl Fn(&DeValue<'_>) -> Parsed<T>,
    ) -> Result<Option<Vec<T>>, Error> {
        match self.list(key, parse)? {
            Some(list) if list.is_empty() => {
                Err(self.error(key, format!("`{}` is empty; list at least one", self.full(key))))
            }
            list => Ok(list),
        }
    }

    /// A table whose keys are the operator's own.
    pub fn map<T>(
        &self,
        key: &str,
        parse: impl Fn(&str, &DeValue<'_>) -> Parsed<T>,
    ) -> Result<Vec<T>, Error> {
        let Some(value) = self.value(key) else { return Ok(Vec::new()) };
        let pairs = value.get_ref().as_table();
        let not_a_table = || value::expected("a table, as in { \"a\" = \"b\" }", value.get_ref());
        (self.located(key, value, pairs.ok_or_else(not_a_table))?.iter())
            .map(|(name, item)| self.located(key, item, parse(name.get_ref(), item.get_ref())))
            .collect()
    }

    pub fn path(&self, key: &str) -> Result<Option<PathBuf>, Error> {
        self.get(key, |value| value::path(value, self.source.base))
    }

    /// A secret that is given under `key`, or in the file that `<key>_file` names.
    pub fn secret(&self, key: &str) -> Result<Option<Secret>, Error> {
        let file_key = format!("{key}_file");
        match (self.get(key, value::secret)?, self.path(&file_key)?) {
            (inline, None) => Ok(inline),
            (Some(_), Some(_)) => {
                let message = format!("`{key}` and `{file_key}` are both set; remove one");
                Err(self.error(&file_key, message))
            }
            (None, Some(_)) if self.source.secret_files == SecretFiles::Skip => Secret::unknown()
                .map(Some)
                .ok_or_else(|| Error::new("the system gives no random numbers")),
            (None, Some(path)) => files::read(&path)
                .and_then(|bytes| {
                    let secret = value::secret_text(files::decode(&bytes).trim_end_matches('\n'));
                    secret.map_err(|fault| format!("its content {fault}"))
                })
                .map(Some)
                .map_err(|cause| {
                    self.error(&file_key, format!("`{}` {path:?}: {cause}", self.full(&file_key)))
                }),
        }
    }

    /// An error at the line of `key`, or of the table's header if the key is not there.
    pub fn error(&self, key: &str, message: impl Into<String>) -> Error {
        self.source.error(self.value(key).map_or(self.offset, |value| value.span().start), message)
    }

    fn value(&self, key: &str) -> Option<&'a Spanned<DeValue<'a>>> {
        debug_assert!(keys::is_known(self.name, key), "{key} is missing from keys::TABLES");
        self.pairs?.get(key)
    }

    fn located<T>(
        &self,
        key: &str,
        value: &Spanned<DeValue<'_>>,
        parsed: Parsed<T>,
    ) -> Result<T, Error> {
        parsed.map_err(|fault| {
            self.source.error(value.span().start, format!("`{}` {fault}", self.full(key)))
        })
    }

    fn nested(&self, name: &'static str, value: &'a Spanned<DeValue<'a>>) -> Result<Self, Error> {
        let pairs = value.get_ref().as_table().ok_or_else(|| self.misshapen(name, value))?;
        Self { source: self.source, name, offset: value.span().start, pairs: Some(pairs) }.checked()
    }

    fn misshapen(&self, name: &str, value: &Spanned<DeValue<'_>>) -> Error {
        let header = keys::header(name);
        let message = format!("`{name}` has the wrong form; put its keys under a line {header}");
        self.source.error(value.span().start, message)
    }

    fn checked(self) -> Result<Self, Error> {
        let unknown = (self.pairs.iter().flat_map(|pairs| pairs.keys()))
            .filter(|key| !keys::is_known(self.name, key.get_ref()))
            .min_by_key(|key| key.span().start);
        let Some(key) = unknown else { return Ok(self) };
        let (full, mend) = (self.full(key.get_ref()), keys::suggest(self.name, key.get_ref()));
        Err(self.source.error(key.span().start, format!("unknown key `{full}`; {mend}")))
    }

    fn full(&self, key: &str) -> String {
        match self.name {
            "" => key.to_owned(),
            name => format!("{name}.{key}"),
        }
    }
}

/// Text pasted from a web page brings faults that the parser's own words do not explain.
fn syntax_mend(cause: &str, line: &str) -> &'static str {
    let is_invisible =
        |c: char| (c.is_whitespace() && !c.is_ascii()) || matches!(c, '\u{200b}' | '\u{feff}');
    match cause {
        _ if cause.contains("duplicate") => "give each key and each [table] once",
        _ if cause.contains("escape") => "put text with backslashes in 'single quotes'",
        _ if line.contains(is_invisible) => {
            "the line holds a no-break or invisible space; retype it"
        }
        _ if line.starts_with("```") => "remove the Markdown fence",
        _ => "write `key = value`, with text and durations in straight \"quotes\"",
    }
}
