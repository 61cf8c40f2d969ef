//! The settings as parsed TOML: the file, with each `--set KEY=VALUE` applied. A document
//! remembers where each value came from, so that an error can name the line or the argument.

use std::iter;
use std::path::{Path, PathBuf};

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::files::SettingsFile;
use super::{Error, schema, value};

/// Which of the files named in the settings are opened. Each variant includes those above it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum NamedFiles {
    /// Opens none, for the commands that judge no request.
    None,
    /// Opens `hosts_file` and `parent_password_file`.
    HostLists,
    /// Also opens `password_file` and `token_file`, which most users may not read. The other
    /// variants put a random secret in place of each.
    All,
}

pub struct Document<'a> {
    file: &'a SettingsFile,
    root: DeTable<'a>,
    set_args: Vec<SetArg<'a>>,
    named_files: NamedFiles,
    file_state_dir: Option<PathBuf>,
}

impl<'a> Document<'a> {
    pub fn parse(
        file: &'a SettingsFile,
        set_args: &'a [String],
        named_files: NamedFiles,
    ) -> Result<Self, Error> {
        let root = DeTable::parse(&file.text).map_err(|error| syntax_error(&file.text, &error))?;
        Self::new(file, root.into_inner(), set_args, named_files)
    }

    /// Skips whatever is not valid TOML, and also returns the first such error.
    pub fn parse_leniently(
        file: &'a SettingsFile,
        set_args: &'a [String],
    ) -> Result<(Self, Option<Error>), Error> {
        let (root, errors) = DeTable::parse_recoverable(&file.text);
        let error = errors.first().map(|error| syntax_error(&file.text, error));
        Ok((Self::new(file, root.into_inner(), set_args, NamedFiles::None)?, error))
    }

    fn new(
        file: &'a SettingsFile,
        mut root: DeTable<'a>,
        set_args: &'a [String],
        named_files: NamedFiles,
    ) -> Result<Self, Error> {
        let file_state_dir =
            root.get("state_dir").and_then(|it| value::path(it.get_ref(), &file.base).ok());
        let set_args: Vec<_> =
            set_args.iter().map(|it| SetArg::parse(it)).collect::<Result<_, _>>()?;
        set_args.iter().try_for_each(|it| it.apply(&mut root))?;
        Ok(Self { file, root, set_args, named_files, file_state_dir })
    }

    pub fn root(&self) -> &DeTable<'a> {
        &self.root
    }

    pub fn opens(&self, files: NamedFiles) -> bool {
        self.named_files >= files
    }

    /// The file's own `state_dir`, whatever `--set` puts in its place.
    pub fn file_state_dir(&self) -> Option<PathBuf> {
        self.file_state_dir.clone()
    }

    pub fn overridden_keys(&self) -> Vec<String> {
        self.set_args.iter().map(|it| it.path.join(".")).collect()
    }

    /// The last `--set` that gave the value at `path`, a table around it or an entry inside it.
    pub fn set_arg_of(&self, path: &[&str]) -> Option<&SetArg<'a>> {
        self.set_args.iter().rfind(|it| iter::zip(&it.path, path).all(|(own, other)| own == other))
    }

    /// Where a relative path in the value at `path` starts: beside the settings file or, for a
    /// `--set`, in the working directory.
    pub fn base_of(&self, path: &[&str]) -> &Path {
        self.set_arg_of(path).map_or(&self.file.base, |_| Path::new(""))
    }

    /// The value at `path` as text, if a `--set` gave it without quotes. `4711` and `true` are
    /// valid TOML, and yet a key that takes text must read them as text.
    pub fn bare_text(&self, path: &[&str]) -> Option<&'a str> {
        let set = self.set_arg_of(path).filter(|it| it.path == path)?;
        match set.toml {
            Some(DeValue::String(_) | DeValue::Array(_) | DeValue::Table(_)) => None,
            _ => Some(set.text),
        }
    }

    /// An error in the value at `path`, which starts at `offset` if it comes from the file.
    pub fn error(&self, path: &[&str], offset: usize, message: impl Into<String>) -> Error {
        match self.set_arg_of(path) {
            Some(set) => set.error(message),
            None => Error::at_line(line_index(&self.file.text, offset) + 1, message),
        }
    }
}

/// One `--set` argument. The value may be a secret.
pub struct SetArg<'a> {
    /// A table, a key in it and an entry of that key, as far as they are given.
    path: Vec<&'a str>,
    text: &'a str,
    /// The value as TOML, or `None` if it is not valid TOML.
    toml: Option<DeValue<'a>>,
}

impl<'a> SetArg<'a> {
    fn parse(argument: &'a str) -> Result<Self, Error> {
        // The error never quotes the argument: if its `=` is mistyped, any part may be a secret.
        let malformed = || Error::in_set_arg("", "write KEY=VALUE, as in pacing.delay=200ms");
        let (key, text) = argument.split_once('=').ok_or_else(malformed)?;
        // The third part is a host, which keeps its dots even if a shell has taken its quotes.
        let path: Vec<_> =
            key.trim().splitn(3, '.').map(|it| it.trim_matches(['"', '\''])).collect();
        let is_key_char = |c: char| c.is_alphanumeric() || matches!(c, '_' | '-');
        if path.contains(&"") || !path.iter().take(2).all(|it| it.chars().all(is_key_char)) {
            return Err(malformed());
        }
        let text = text.trim();
        let parsed = Self { path, text, toml: DeValue::parse(text).ok().map(Spanned::into_inner) };
        if parsed.toml.is_none() && text.starts_with(['"', '\'']) {
            let message = "the value is not valid TOML; check its quotes and backslashes";
            return Err(parsed.error(message));
        }
        Ok(parsed)
    }

    /// Puts the value into the parsed file, in place of what is there.
    fn apply(&self, mut table: &mut DeTable<'a>) -> Result<(), Error> {
        let Some((&key, parents)) = self.path.split_last() else { return Ok(()) };
        if let Some(name) = parents.first().filter(|name| schema::is_repeated(name)) {
            return Err(self.error(format!(
                "there can be many [[{name}]] entries, so this names none; edit the file, or \
                 replace them all with --set '{name}=[{{ key = \"value\" }}]'"
            )));
        }
        for &name in parents {
            let empty = || unspanned(DeValue::Table(DeTable::new()));
            table = match table.entry(unspanned(name.into())).or_insert_with(empty).get_mut() {
                DeValue::Table(inner) => inner,
                _ => return Err(self.error(format!("`{name}` is not a table; set it as a whole"))),
            };
        }
        // `token` and `token_file` are two ways to give one setting.
        let twin = key.strip_suffix("_file").map_or_else(|| format!("{key}_file"), String::from);
        if schema::has_key(&parents.join("."), &twin) {
            table.remove(twin.as_str());
        }
        let value = self.toml.clone().unwrap_or(DeValue::String(self.text.into()));
        table.insert(unspanned(key.into()), unspanned(value));
        Ok(())
    }

    fn error(&self, message: impl Into<String>) -> Error {
        Error::in_set_arg(&self.path.join("."), message)
    }
}

/// A value from `--set` needs no position, because its errors name the argument.
fn unspanned<T>(value: T) -> Spanned<T> {
    Spanned::new(0..0, value)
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
