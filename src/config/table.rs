//! Reads typed values from a table, so that each error has its key and its line or `--set`.
//!
//! serde is not used for this: its errors quote the offending value, which may be a password, and
//! the rules that span several keys would have no line.

use std::path::{Path, PathBuf};

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::document::{Document, NamedFiles};
use super::error::Error;
use super::files;
use super::schema::{TableKeys, dotted};
use super::secret::Secret;
use super::set_args::SetArg;
use super::value::{self, Parsed};

/// A struct that `declare_table!` made.
pub trait Declared: Sized {
    const KEYS: TableKeys;
    const SECTIONS: &[TableKeys];

    fn read(table: &Table<'_>) -> Result<Self, Error>;

    /// The full names of the `restart` keys that differ in `new`.
    fn restart_keys_changed(&self, new: &Self) -> Vec<&'static str>;
}

/// A table that holds only known keys. One that the file leaves out reads as empty.
pub struct Table<'a> {
    document: &'a Document<'a>,
    name: &'static str,
    /// Where its header is in the text.
    offset: usize,
    pairs: Option<&'a DeTable<'a>>,
}

impl<'a> Table<'a> {
    pub fn top(document: &'a Document<'a>) -> Result<Self, Error> {
        Self::unchecked_top(document).reject_unknown_keys()
    }

    /// For reading a few keys, whatever is wrong with the others.
    pub fn unchecked_top(document: &'a Document<'a>) -> Self {
        Self { document, name: "", offset: 0, pairs: Some(&document.root) }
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
        let entries = value.get_ref().as_array().ok_or_else(|| self.wrong_form(name, value))?;
        entries.iter().map(|entry| self.nested(name, entry)).collect()
    }

    /// A table that is the value of a key.
    pub fn inline<T: Declared>(&self, key: &str) -> Result<Option<T>, Error> {
        let Some(value) = self.value(key) else { return Ok(None) };
        if value.get_ref().as_table().is_none() {
            let what = format!("a table with the keys {}", T::KEYS.keys.join(", "));
            return Err(self.error(key, self.about(key, &value::expected(&what, value.get_ref()))));
        }
        T::read(&self.nested(T::KEYS.table, value)?).map(Some)
    }

    /// A single value.
    pub fn get<T>(
        &self,
        key: &str,
        parse: impl Fn(&DeValue<'_>) -> Parsed<T>,
    ) -> Result<Option<T>, Error> {
        self.value(key).map(|value| self.parse(key, value, parse)).transpose()
    }

    /// A list, or one item without brackets.
    pub fn list<T, List: FromIterator<T>>(
        &self,
        key: &str,
        parse: impl Fn(&DeValue<'_>) -> Parsed<T>,
    ) -> Result<Option<List>, Error> {
        let Some(value) = self.value(key) else { return Ok(None) };
        // What a shell leaves of ["a","b"] must not pass for one item.
        let is_mangled = |text: &str| text.contains(',') || text.ends_with(']');
        if self.bare_text(key).is_some_and(is_mangled) {
            let example = format!("--set '{}=[\"a\", \"b\"]'", dotted(self.name, key));
            return Err(self.error(key, format!("write a list as TOML, in quotes: {example}")));
        }
        let items = value.get_ref().as_array().map_or(std::slice::from_ref(value), |list| list);
        items.iter().map(|item| self.parse(key, item, &parse)).collect::<Result<_, _>>().map(Some)
    }

    /// A list that may be left out, but not left empty.
    pub fn non_empty_list<T, List: FromIterator<T>>(
        &self,
        key: &str,
        parse: impl Fn(&DeValue<'_>) -> Parsed<T>,
    ) -> Result<Option<List>, Error> {
        if self.value(key).and_then(|it| it.get_ref().as_array()).is_some_and(|it| it.is_empty()) {
            return Err(self.error(key, self.about(key, "is empty; list at least one")));
        }
        self.list(key, parse)
    }

    /// A table whose keys the operator chooses. Entries that `--set` gave come first.
    pub fn map<T, Map: FromIterator<T>>(
        &self,
        key: &str,
        parse: impl Fn(&str, &DeValue<'_>) -> Parsed<T>,
    ) -> Result<Option<Map>, Error> {
        let Some(value) = self.value(key) else { return Ok(None) };
        let pairs = value.get_ref().as_table().ok_or_else(|| {
            let cause = value::expected("a table, as in { \"a\" = \"b\" }", value.get_ref());
            self.error(key, self.about(key, &cause))
        })?;
        let mut entries: Vec<_> =
            pairs.iter().map(|(name, item)| ([self.name, key, name.get_ref()], item)).collect();
        entries.sort_by_key(|(path, _)| self.document.set_arg_of(path).is_none());
        let entries = entries.into_iter().map(|(path @ [.., name], item)| {
            parse(name, item.get_ref()).map_err(|cause| {
                self.document.error(&path, item.span().start, self.about(key, &cause))
            })
        });
        entries.collect::<Result<_, _>>().map(Some)
    }

    pub fn path(&self, key: &str) -> Result<Option<PathBuf>, Error> {
        self.get(key, |value| value::path(value, self.base(key)))
    }

    pub fn paths(&self, key: &str) -> Result<Option<Vec<PathBuf>>, Error> {
        self.list(key, |value| value::path(value, self.base(key)))
    }

    /// A path, or `-`.
    pub fn path_or_stdout(&self, key: &str) -> Result<Option<PathBuf>, Error> {
        match self.value(key).and_then(|value| value.get_ref().as_str()) {
            Some("-") => Ok(Some("-".into())),
            _ => self.path(key),
        }
    }

    /// A secret that is given under `key`, or in the file that `file_key` names.
    pub fn secret(&self, key: &str, file_key: &str) -> Result<Option<Secret>, Error> {
        match (self.get(key, value::secret)?, self.path(file_key)?) {
            (inline, None) => Ok(inline),
            (Some(_), Some(_)) => {
                Err(self
                    .error(file_key, format!("`{key}` and `{file_key}` are both set; remove one")))
            }
            (None, Some(_)) if !self.opens(NamedFiles::All) => {
                let secret = Secret::random();
                secret.map(Some).ok_or_else(|| Error::new("the system gives no random numbers"))
            }
            (None, Some(path)) => self.secret_in(file_key, &path).map(Some),
        }
    }

    /// The secret in the file at `path`, which `key` names.
    pub fn secret_in(&self, key: &str, path: &Path) -> Result<Secret, Error> {
        read_secret(path)
            .map_err(|cause| self.error(key, self.about(key, &format!("{path:?}: {cause}"))))
    }

    pub fn opens(&self, files: NamedFiles) -> bool {
        self.document.input.named_files >= files
    }

    /// An error at the line of `key`, or of the table's header if the key is not there.
    pub fn error(&self, key: &str, message: impl Into<String>) -> Error {
        self.error_at(key, self.value(key).map_or(self.offset, |it| it.span().start), message)
    }

    /// An error at the line of one item of the list `key`.
    pub fn item_error(&self, key: &str, index: usize, message: impl Into<String>) -> Error {
        match self.value(key).and_then(|list| list.get_ref().as_array()?.get(index)) {
            Some(item) => self.error_at(key, item.span().start, message),
            None => self.error(key, message),
        }
    }

    fn value(&self, key: &str) -> Option<&'a Spanned<DeValue<'a>>> {
        self.pairs?.get(key)
    }

    /// A relative path starts from the settings file, or in a `--set` from the working directory.
    fn base(&self, key: &str) -> &Path {
        self.set_arg_of(key).map_or(self.document.input.base, |_| Path::new(""))
    }

    fn parse<T>(
        &self,
        key: &str,
        value: &Spanned<DeValue<'_>>,
        parse: impl Fn(&DeValue<'_>) -> Parsed<T>,
    ) -> Result<T, Error> {
        parse(value.get_ref())
            .or_else(|cause| parse(&DeValue::String(self.bare_text(key).ok_or(cause)?.into())))
            .map_err(|cause| self.error_at(key, value.span().start, self.about(key, &cause)))
    }

    fn nested(&self, name: &'static str, value: &'a Spanned<DeValue<'a>>) -> Result<Self, Error> {
        let pairs = value.get_ref().as_table().ok_or_else(|| self.wrong_form(name, value))?;
        Self { name, offset: value.span().start, pairs: Some(pairs), ..*self }.reject_unknown_keys()
    }

    fn wrong_form(&self, name: &str, value: &Spanned<DeValue<'_>>) -> Error {
        let schema = &self.document.schema;
        let hint = match (self.set_arg_of(name), schema.is_repeated(name)) {
            (None, _) => format!("put its keys under a line {}", schema.header(name)),
            (Some(_), true) => format!("write --set '{name}=[{{ key = \"value\" }}]'"),
            (Some(_), false) => format!("write --set {name}.KEY=VALUE"),
        };
        self.error_at(name, value.span().start, format!("`{name}` has the wrong form; {hint}"))
    }

    fn reject_unknown_keys(self) -> Result<Self, Error> {
        let schema = &self.document.schema;
        let unknown = (self.pairs.iter().flat_map(|pairs| pairs.keys()))
            .filter(|key| !schema.has_key(self.name, key.get_ref()))
            .min_by_key(|key| key.span().start);
        let Some(unknown) = unknown else { return Ok(self) };
        let key = unknown.get_ref();
        let hint = schema.hint(self.name, key, self.set_arg_of(key).is_some());
        let message = format!("unknown key `{}`; {hint}", dotted(self.name, key));
        Err(self.error_at(key, unknown.span().start, message))
    }

    fn error_at(&self, key: &str, offset: usize, message: impl Into<String>) -> Error {
        self.document.error(&self.key_path(key), offset, message)
    }

    /// Starts a message with the key's full name.
    pub fn about(&self, key: &str, cause: &str) -> String {
        format!("`{}` {cause}", dotted(self.name, key))
    }

    fn set_arg_of(&self, key: &str) -> Option<&'a SetArg<'a>> {
        self.document.set_arg_of(&self.key_path(key))
    }

    fn bare_text(&self, key: &str) -> Option<&'a str> {
        self.set_arg_of(key)?.bare_text(&self.key_path(key))
    }

    fn key_path<'k>(&self, key: &'k str) -> Vec<&'k str> {
        self.name.split_terminator('.').chain([key]).collect()
    }
}

/// Spaces around the secret are dropped, since nobody sees them in an editor. The error gives the
/// cause and the fix, but not the path.
pub fn read_secret(path: &Path) -> Result<Secret, String> {
    let text = files::decode(&files::read(path)?);
    value::secret_text(text.trim()).map_err(|cause| format!("its content {cause}"))
}
