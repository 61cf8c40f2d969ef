//! The settings as parsed TOML: the file, with each `--set` applied.

use std::path::{Path, PathBuf};

use toml::de::DeTable;

use super::error::Error;
use super::schema::Schema;
use super::set_args::SetArg;
use super::value;

/// What settings are read from.
#[derive(Clone, Copy)]
pub struct RawSettings<'a> {
    pub text: &'a str,
    /// The directory that the text's relative paths start from.
    pub base: &'a Path,
    /// The `--set` arguments, in order.
    pub set_args: &'a [String],
    pub named_files: NamedFiles,
}

/// Which of the files that the settings name are opened. Each includes those above it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum NamedFiles {
    /// For commands that judge no request.
    None,
    /// `hosts_file` and `parent_password_file`.
    HostLists,
    /// Also `password_file` and `token_file`, which most users may not read. Where they are not
    /// opened, each such secret is replaced by a random one.
    All,
}

pub struct Document<'a> {
    pub input: RawSettings<'a>,
    pub schema: Schema,
    pub root: DeTable<'a>,
    pub set_args: Vec<SetArg<'a>>,
    /// The file's own `state_dir`, whatever `--set` puts in its place.
    pub file_state_dir: Option<PathBuf>,
}

impl<'a> Document<'a> {
    pub fn parse(input: RawSettings<'a>, schema: Schema) -> Result<Self, Error> {
        let root = DeTable::parse(input.text).map_err(|error| syntax_error(input.text, &error))?;
        Self::new(input, schema, root.into_inner())
    }

    /// Leaves out what is not valid TOML, and gives the first error of that kind.
    pub fn parse_leniently(
        input: RawSettings<'a>,
        schema: Schema,
    ) -> Result<(Self, Option<Error>), Error> {
        let (root, errors) = DeTable::parse_recoverable(input.text);
        let error = errors.first().map(|error| syntax_error(input.text, error));
        Ok((Self::new(input, schema, root.into_inner())?, error))
    }

    fn new(input: RawSettings<'a>, schema: Schema, mut root: DeTable<'a>) -> Result<Self, Error> {
        let file_state_dir =
            root.get("state_dir").and_then(|it| value::path(it.get_ref(), input.base).ok());
        let set_args = input.set_args.iter().map(|argument| SetArg::parse(argument));
        let set_args: Vec<_> = set_args.collect::<Result<_, _>>()?;

        set_args.iter().try_for_each(|it| it.apply(&mut root, &schema))?;
        Ok(Self { input, schema, root, set_args, file_state_dir })
    }

    /// The `--set` that the value at `path` comes from, if it does not come from the file.
    pub fn set_arg_of(&self, path: &[&str]) -> Option<&SetArg<'a>> {
        self.set_args.iter().rfind(|it| it.touches(path))
    }

    /// An error in the value at `path`, which starts at `offset` if it comes from the file.
    pub fn error(&self, path: &[&str], offset: usize, message: impl Into<String>) -> Error {
        match self.set_arg_of(path) {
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
