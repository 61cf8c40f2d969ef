//! Which parameters of a URL hold secrets, as `audit.redact_query` names them.

/// Words that mark a secret nearly wherever they occur in a name.
#[rustfmt::skip]
const DEFAULT_WORDS: &[&str] = &[
    "access_code", "access_key", "api_key", "app_key", "assertion", "auth", "auth_code", "auth_key",
    "authorization", "bearer", "cookie", "credential", "csrf", "device_code", "hmac", "jwt", "key",
    "oauth", "otp", "pass", "passcode", "passphrase", "passwd", "password", "private_key", "pw",
    "pwd", "reset_code", "saml_response", "secret", "secret_key", "sess", "sess_id", "sess_key",
    "session", "session_id", "sid", "sig", "signature", "token", "totp", "verification_code",
    "verifier", "xsrf",
];
/// Whole names that hold a secret if their value is long enough to be one, as in OAuth and CAS.
const AMBIGUOUS_NAMES: [&str; 2] = ["code", "ticket"];
const MIN_AMBIGUOUS_SECRET: usize = 6;
/// A JSON Web Token begins with `{"alg"`, `{"typ"` or `{"kid"` in Base64, whatever it is called.
const JWT_STARTS: [&str; 3] = ["eyJhbGci", "eyJ0eXAi", "eyJraWQi"];
/// A word of this many letters also counts at the end of another, as in `csrftoken`.
const MIN_SUFFIX: usize = 5;
/// A word of this many letters counts anywhere, as in `ASPSESSIONIDQACS`.
const MIN_INFIX: usize = 8;

#[derive(Clone, Debug, PartialEq)]
pub struct SecretNames {
    /// In lower case and without separators.
    words: Vec<Vec<u8>>,
    /// Whether a value can also show that it is a secret. A list of the operator's own decides alone.
    judges_values: bool,
}

impl SecretNames {
    pub fn is_empty(&self) -> bool {
        self.words.is_empty()
    }

    /// `name` and `value` are decoded. The start of a long value is enough.
    pub fn is_secret(&self, name: &[u8], value: &[u8]) -> bool {
        (self.judges_values && shows_secret(name, value)) || self.has_word_of(name)
    }

    fn has_word_of(&self, name: &[u8]) -> bool {
        let letters = letters(name);
        let is_at = |start: usize, word: &[u8]| {
            let end = start + word.len();
            let starts_word = |at: usize| letters.get(at).is_none_or(|&(_, is_first)| is_first);
            letters.get(start..end).is_some_and(|it| it.iter().map(|(letter, _)| letter).eq(word))
                && (starts_word(start) || word.len() >= MIN_SUFFIX)
                && (starts_word(end) || word.len() >= MIN_INFIX)
        };
        (0..letters.len()).any(|start| {
            let first = Some(&letters[start].0);
            self.words.iter().any(|word| word.first() == first && is_at(start, word))
        })
    }
}

impl Default for SecretNames {
    fn default() -> Self {
        Self { judges_values: true, ..DEFAULT_WORDS.iter().copied().collect() }
    }
}

impl<T: AsRef<str>> FromIterator<T> for SecretNames {
    fn from_iter<I: IntoIterator<Item = T>>(names: I) -> Self {
        let word = |name: T| letters(name.as_ref().as_bytes()).iter().map(|it| it.0).collect();
        Self { words: names.into_iter().map(word).collect(), judges_values: false }
    }
}

fn shows_secret(name: &[u8], value: &[u8]) -> bool {
    let is_jwt = JWT_STARTS.iter().any(|start| value.starts_with(start.as_bytes()));
    let is_ambiguous = || AMBIGUOUS_NAMES.iter().any(|it| it.as_bytes().eq_ignore_ascii_case(name));
    is_jwt || (value.len() >= MIN_AMBIGUOUS_SECRET && is_ambiguous())
}

/// A name's letters and digits in lower case, each with whether it begins a word. Words part at
/// punctuation, at digits, and at the capitals of `accessToken` and `SAMLResponse`.
fn letters(name: &[u8]) -> Vec<(u8, bool)> {
    let is_letter = |byte: u8| byte.is_ascii_alphanumeric() || !byte.is_ascii();
    let letters = name.iter().enumerate().filter(|&(_, &byte)| is_letter(byte));
    let marked = letters.map(|(at, &byte)| {
        let before = at.checked_sub(1).map_or(b'_', |before| name[before]);
        let is_capital = byte.is_ascii_uppercase()
            && (before.is_ascii_lowercase()
                || name.get(at + 1).is_some_and(u8::is_ascii_lowercase));
        let is_first =
            !is_letter(before) || is_capital || before.is_ascii_digit() != byte.is_ascii_digit();
        (byte.to_ascii_lowercase(), is_first)
    });
    marked.collect()
}
