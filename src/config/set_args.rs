//! `--set KEY=VALUE`.

use std::iter;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::error::Error;
use super::schema::Schema;

/// One `--set` argument. The value may be a secret.
pub struct SetArg<'a> {
    /// A table, a key in it and an entry of that key, as far as they are given.
    path: Vec<&'a str>,
    text: &'a str,
    /// `None` for bare text.
    toml: Option<DeValue<'a>>,
}

impl<'a> SetArg<'a> {
    pub fn parse(argument: &'a str) -> Result<Self, Error> {
        // The argument is not quoted: with its `=` mistyped, any part of it may be a secret.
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
        match parsed.toml.is_none() && text.starts_with(['"', '\'']) {
            true => {
                Err(parsed.error("the value is not valid TOML; check its quotes and backslashes"))
            }
            false => Ok(parsed),
        }
    }

    pub fn key(&self) -> String {
        self.path.join(".")
    }

    /// Whether this sets the value at `path`, or something around it or inside it.
    pub fn touches(&self, path: &[&str]) -> bool {
        iter::zip(&self.path, path).all(|(own, other)| own == other)
    }

    /// The value as text, if it is the value at `path` and is written without quotes. `4711` and
    /// `true` are valid TOML, and yet text to a key that takes text.
    pub fn bare_text(&self, path: &[&str]) -> Option<&'a str> {
        let is_bare =
            !matches!(self.toml, Some(DeValue::String(_) | DeValue::Array(_) | DeValue::Table(_)));
        (is_bare && self.path == path).then_some(self.text)
    }

    /// Puts the value into the parsed file, in place of what is there.
    pub fn apply(&self, document: &mut DeTable<'a>, schema: &Schema) -> Result<(), Error> {
        let Some((&key, parents)) = self.path.split_last() else { return Ok(()) };
        if let Some(name) = parents.first().filter(|name| schema.is_repeated(name)) {
            return Err(self.error(format!(
                "there can be many [[{name}]] entries, so this names none; edit the file, or \
                 replace them all with --set '{name}=[{{ key = \"value\" }}]'"
            )));
        }
        let mut table = document;
        for &name in parents {
            let empty = || unspanned(DeValue::Table(DeTable::new()));
            table = match table.entry(unspanned(name.into())).or_insert_with(empty).get_mut() {
                DeValue::Table(inner) => inner,
                _ => return Err(self.error(format!("`{name}` is not a table; set it as a whole"))),
            };
        }
        // `token` and `token_file` are two ways to give one setting.
        let twin = key.strip_suffix("_file").map_or_else(|| format!("{key}_file"), String::from);
        if schema.has_key(&parents.join("."), &twin) {
            table.remove(twin.as_str());
        }
        let value = self.toml.clone().unwrap_or(DeValue::String(self.text.into()));
        table.insert(unspanned(key.into()), unspanned(value));
        Ok(())
    }

    pub fn error(&self, message: impl Into<String>) -> Error {
        Error::in_set_arg(&self.key(), message)
    }
}

/// Errors name the argument, so its values need no position.
fn unspanned<T>(value: T) -> Spanned<T> {
    Spanned::new(0..0, value)
}
