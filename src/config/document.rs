//! The settings as parsed TOML: the file, with the overrides applied.

use std::path::Path;

use toml::Spanned;
use toml::de::DeTable;

use super::error::Error;
use super::overrides::Override;
use super::schema::Schema;
use super::secret::SecretFiles;

/// What settings are read from.
#[derive(Clone, Copy)]
pub struct RawSettings<'a> {
    pub text: &'a str,
    /// The directory that the text's relative paths start from.
    pub base: &'a Path,
    /// The `--set` arguments, in order.
    pub overrides: &'a [String],
    pub secret_files: SecretFiles,
}

pub struct Document<'a> {
    pub input: RawSettings<'a>,
    pub schema: Schema,
    pub root: DeTable<'a>,
    pub overrides: Vec<Override<'a>>,
}

impl<'a> Document<'a> {
    pub fn parse(input: RawSettings<'a>, schema: Schema) -> Result<Self, Error> {
        let overrides = input.overrides.iter().map(|argument| Override::parse(argument));
        let overrides: Vec<_> = overrides.collect::<Result<_, _>>()?;
        let mut root = DeTable::parse(input.text)
            .map(Spanned::into_inner)
            .map_err(|error| syntax_error(input.text, &error))?;
        overrides.iter().try_for_each(|it| it.apply(&mut root, &schema))?;
        Ok(Self { input, schema, root, overrides })
    }

    /// The override that the value at `path` comes from, if it does not come from the file.
    pub fn override_of(&self, path: &[&str]) -> Option<&Override<'a>> {
        self.overrides.iter().rfind(|it| it.touches(path))
    }

    /// An error in the value at `path`, which starts at `offset` if it comes from the file.
    pub fn error(&self, path: &[&str], offset: usize, message: impl Into<String>) -> Error {
        match self.override_of(path) {
            Some(set) => set.error(message),
            None => Error::at_line(line_index(self.input.text, offset) + 1, message),
        }
    }
}

fn syntax_error(text: &str, error: &toml::de::Error) -> Error {
    let cause = error.message();
    let Some(span) = error.span() else { return Error::new(cause) };
    let index = line_index(text, span.start);
    let hint = syntax_hint(cause, text.lines().nth(index).unwrap_or_default());
    Error::at_line(index + 1, format!("this is not valid TOML ({cause}); {hint}"))
}

/// Text pasted from a web page has mistakes that the parser's own message does not explain.
fn syntax_hint(cause: &str, line: &str) -> &'static str {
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

fn line_index(text: &str, offset: usize) -> usize {
    text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
}
