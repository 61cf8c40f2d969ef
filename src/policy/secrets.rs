//! Which parameters of a URL hold secrets, as `audit.redact_query` names them.

use crate::text::is_one_of;

/// Words that mark a secret nearly wherever they occur in a name.
#[rustfmt::skip]
const DEFAULT_WORDS: &[&str] = &[
    "access_code", "activation_code", "app_id", "assertion", "auth", "auth_code", "authorization",
    "bearer", "confirmation_code", "cookie", "cred", "credential", "csrf", "device_code", "hmac",
    "invite_code", "jwt", "key", "login_code", "oauth", "oob_code", "oscsid", "otp", "pass",
    "passcode", "passphrase", "passwd", "password", "pin", "psw", "pswd", "pw", "pwd", "reset_code",
    "saml_art", "saml_response", "secret", "sess", "sess_id", "session", "session_id", "sid", "sig",
    "signature", "token", "token_id", "totp", "verification_code", "verifier", "xsrf",
];
/// Words that count at the end of another word although they are short, as in `apikey`.
const SHORT_SUFFIXES: [&[u8]; 3] = [b"key", b"pass", b"pwd"];
/// Whole names that only seem to end in such a word. `keys` is Drupal's search.
#[rustfmt::skip]
const ORDINARY_NAMES: &[&str] = &[
    "bypass", "compass", "donkey", "hockey", "hotkey", "keys", "monkey", "overpass", "turkey",
    "whiskey",
];
/// Whole names that hold a secret if their value is long enough to be one, as in OAuth and CAS.
const AMBIGUOUS_NAMES: [&str; 2] = ["code", "ticket"];
const MIN_AMBIGUOUS_SECRET: usize = 6;
/// A JSON Web Token begins with `{"alg"`, `{"typ"` or `{"kid"` in Base64, whatever it is called.
const TOKEN_STARTS: [&str; 5] = ["eyJhbGci", "eyJ0eXAi", "eyJraWQi", "Bearer ey", "Bearer+ey"];
/// A word of this many letters also counts at the end of another, as in `csrftoken`.
const MIN_SUFFIX: usize = 5;
/// A word of this many letters counts anywhere, as in `ASPSESSIONIDQACS`.
const MIN_INFIX: usize = 8;

#[derive(Clone, Debug, PartialEq)]
pub struct SecretNames {
    /// The words that mark a secret, in lower case and without separators.
    words: Vec<Vec<u8>>,
    /// The built-in list has exceptions and looks at values too. An operator's list does neither.
    is_default: bool,
}

impl SecretNames {
    pub fn is_empty(&self) -> bool {
        self.words.is_empty()
    }

    /// Whether a parameter holds a secret. Pass `name` and `value` decoded; the start of a long
    /// value is enough.
    pub fn is_secret(&self, name: &[u8], value: &[u8]) -> bool {
        if !self.is_default {
            return self.has_word_of(name);
        }
        TOKEN_STARTS.iter().any(|start| value.starts_with(start.as_bytes()))
            || (value.len() >= MIN_AMBIGUOUS_SECRET && is_one_of(&AMBIGUOUS_NAMES, name))
            || (!is_one_of(ORDINARY_NAMES, name) && self.has_word_of(name))
    }

    fn has_word_of(&self, name: &[u8]) -> bool {
        let letters = letters(name);
        let is_at = |start: usize, word: &[u8]| {
            let end = start + word.len();
            let starts_word = |at: usize| letters.get(at).is_none_or(|&(_, is_first)| is_first);
            let is_plural = letters.get(end).is_some_and(|it| it.0 == b's') && starts_word(end + 1);
            letters.get(start..end).is_some_and(|it| it.iter().map(|(letter, _)| letter).eq(word))
                && (starts_word(start)
                    || word.len() >= MIN_SUFFIX
                    || SHORT_SUFFIXES.contains(&word))
                && (starts_word(end) || is_plural || word.len() >= MIN_INFIX)
        };
        (0..letters.len()).any(|start| {
            let first = Some(&letters[start].0);
            self.words.iter().any(|word| word.first() == first && is_at(start, word))
        })
    }
}

impl Default for SecretNames {
    fn default() -> Self {
        Self { is_default: true, ..DEFAULT_WORDS.iter().copied().collect() }
    }
}

impl<T: AsRef<str>> FromIterator<T> for SecretNames {
    fn from_iter<I: IntoIterator<Item = T>>(names: I) -> Self {
        let word = |name: T| letters(name.as_ref().as_bytes()).iter().map(|it| it.0).collect();
        Self { words: names.into_iter().map(word).collect(), is_default: false }
    }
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
