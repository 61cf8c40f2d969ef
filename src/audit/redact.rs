//! Masks the secrets in a URL.
//!
//! A URL may hold another in a parameter, percent-encoded once for each level. So the URL is read
//! fully decoded, and each byte remembers how deeply it was encoded: a value then ends at the next
//! `&` of its own level or an outer one. Everything but the secrets is logged as it was sent.

use std::ops::Range;

use super::link::MASK;
use crate::policy::secrets::SecretNames;
use crate::target::Target;

/// A value is judged by this many bytes. Otherwise every `=` in a long URL would search the rest.
const MAX_JUDGED: usize = 16;
/// A user and password before a host are looked for within this many bytes, for the same reason.
const MAX_USERINFO: usize = 1024;

/// A parameter's name starts after the last of these.
const SEPARATORS: &[u8] = b"=&;?/#,{";

/// A URL, with every level of percent-encoding undone.
#[derive(Default)]
struct Decoded {
    bytes: Vec<u8>,
    /// For each byte, where it starts in the URL and how many times it was encoded.
    sources: Vec<(usize, usize)>,
}

/// The URL as it is logged, and whether anything in it was masked.
pub fn redact(target: &Target, names: &SecretNames) -> (String, bool) {
    let path = target.path.as_str();
    let mut url = target.url();
    if names.is_empty() || memchr::memchr3(b'=', b'%', b'@', path.as_bytes()).is_none() {
        return (url, false);
    }
    let decoded = Decoded::of(url.as_bytes());
    let secrets = decoded.secrets(names);
    for secret in secrets.iter().rev() {
        let offset = |at: usize| decoded.sources.get(at).map(|&(offset, _)| offset);
        let [start, end] = [secret.start, secret.end].map(|at| offset(at).unwrap_or(url.len()));
        url.replace_range(start..end, MASK);
    }
    (url, !secrets.is_empty())
}

impl Decoded {
    fn of(url: &[u8]) -> Self {
        let mut decoded = Self::default();
        let mut at = 0;
        while let Some(&first) = url.get(at) {
            let (start, mut byte, mut depth) = (at, first, 0);
            at += 1;
            // `%253D` is `%3D` encoded again.
            while byte == b'%'
                && let Some(Ok([escaped])) = url.get(at..at + 2).map(hex::decode_to_array)
            {
                (byte, depth, at) = (escaped, depth + 1, at + 2);
            }
            decoded.bytes.push(byte);
            decoded.sources.push((start, depth));
        }
        decoded
    }

    /// The secrets' places among the bytes, in order.
    fn secrets(&self, names: &SecretNames) -> Vec<Range<usize>> {
        let mut secrets = Vec::new();
        let mut in_query = false;
        let (mut name_start, mut at) = (0, 0);
        while let Some(&byte) = self.bytes.get(at) {
            let name = &self.bytes[name_start..at];
            // In JSON, a quoted name stands before a colon.
            let is_field = byte == b':' && matches!(name.trim_ascii_end(), [.., b'"' | b'\'']);
            let secret = match byte {
                b'=' => self.value(at, name, if in_query { b"&#" } else { b"/?;" }, names),
                b':' if is_field => self.field(at, name, names),
                b'/' if matches!(self.bytes[..at], [.., b':' | b'=', b'/']) => self.userinfo(at),
                _ => None,
            };
            in_query |= byte == b'?' && self.depth(at) == 0;
            at = secret.as_ref().map_or(at + 1, |secret| secret.end);
            if secret.is_some() || is_field || SEPARATORS.contains(&byte) {
                name_start = at;
            }
            secrets.extend(secret);
        }
        secrets
    }

    /// The value after the sign at `sign`, if it is a secret. Some servers also split a query at
    /// `;`, while to others that is part of the value, so a mask runs on to the next `&`.
    fn value(
        &self,
        sign: usize,
        name: &[u8],
        ends: &[u8],
        names: &SecretNames,
    ) -> Option<Range<usize>> {
        let (start, length) = (sign + 1, self.bytes.len());
        let end_before = |limit: usize| {
            let is_end =
                |&at: &usize| ends.contains(&self.bytes[at]) && self.depth(at) <= self.depth(sign);
            (start..limit).find(is_end).unwrap_or(limit)
        };
        let judged = &self.bytes[start..end_before(length.min(start + MAX_JUDGED))];
        (!judged.is_empty() && names.is_secret(name, judged)).then(|| start..end_before(length))
    }

    /// The value after the colon at `colon`, if it is a secret. A string ends at its closing quote.
    fn field(&self, colon: usize, name: &[u8], names: &SecretNames) -> Option<Range<usize>> {
        let spaces = self.bytes[colon + 1..].iter().take_while(|byte| b" +".contains(byte)).count();
        let first = colon + 1 + spaces;
        let Some(&quote @ (b'"' | b'\'')) = self.bytes.get(first) else {
            return self.value(colon, name, b"&,}", names);
        };
        let rest = &self.bytes[first + 1..];
        let is_end = |at: usize| rest[at] == quote && !rest[..at].ends_with(b"\\");
        let length = || (0..rest.len()).find(|&at| is_end(at)).unwrap_or(rest.len());
        let is_secret = names.is_secret(name, &rest[..rest.len().min(MAX_JUDGED)]);
        is_secret.then(|| first + 1..first + 1 + length()).filter(|secret| !secret.is_empty())
    }

    /// The user and password after the slashes that end at `slash`. A token often stands alone there.
    fn userinfo(&self, slash: usize) -> Option<Range<usize>> {
        let is_end =
            |&at: &usize| b"/?#&".contains(&self.bytes[at]) && self.depth(at) <= self.depth(slash);
        let start = slash + 1;
        let limit = self.bytes.len().min(start + MAX_USERINFO);
        let authority = &self.bytes[start..(start..limit).find(is_end).unwrap_or(limit)];
        Some(start..start + memchr::memrchr(b'@', authority).filter(|&length| length > 0)?)
    }

    fn depth(&self, at: usize) -> usize {
        self.sources[at].1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In `url`, `$` stands for a secret.
    #[track_caller]
    fn assert_masked(names: &SecretNames, url: &str) {
        let url = format!("http://a.test{url}");
        let logged = redact(&url.replace('$', "s3cr3t").parse().unwrap(), names);
        assert_eq!(logged, (url.replace('$', MASK), url.contains('$')));
    }

    #[test]
    fn a_secret_is_known_by_a_word_in_its_name() {
        let secret = "key KEY api-key api_key apikey APIKey x-api-key accessToken private_token jwt \
            pwd PHPSESSID user[password] user%5Bpassword%5D password2 csrfmiddlewaretoken %74oken \
            ASPSESSIONIDQACS SAMLResponse X-Amz-Signature AWSAccessKeyId code client_secret sid \
            licensekey newpwd userpass api_keys tokens[] oobCode";
        let plain = "keyword author page monkey keys tokenizer secretary passenger side design q \
            country_code authority";
        for (names, value) in [(secret, "$"), (plain, "readable")] {
            for name in names.split(' ') {
                assert_masked(&SecretNames::default(), &format!("/?a=1&{name}={value}&b=2"));
            }
        }
    }

    #[test]
    fn a_secret_is_masked_wherever_it_stands_and_nothing_else_is() {
        for url in [
            "/a;jsessionid=$?q=1",
            "/a;v=1;jsessionid=$;w=2/b",
            "/?a=1;token=$&b",
            "/?next=https://b.test/cb?token=$&page=2",
            "/?next=https%3A%2F%2Fb.test%2F%3Ftoken%3D$%26page%3D2&a=1",
            "/?next=%2Fa%3Fnext%3D%252Fb%253Fpwd%253D$%2526c%26d&e",
            "/?next=%2Fcb%23access_token%3D$%26state%3D1",
            "/?url=https://$@b.test/&mail=otter@b.test",
            "/?url=https%3A%2F%2F$%40b.test%2F%40otter",
            "/web/2026/https://$@b.test/",
            "/?json=%7B%22a%22%3A1%2C%22apiKey%22%3A$%2C%22b%22%3A2%7D",
            "/?json={'pwd'%20:%20'$','a':'b'}",
            "/?url=//$@b.test/",
            "/?code=US&token&token=&&a=token",
            "/@otter/token/%zz%",
            "/",
        ] {
            assert_masked(&SecretNames::default(), url);
        }
    }

    #[test]
    fn a_mask_covers_the_whole_value() {
        for (query, logged) in [
            ("token=a=b;c%26d/é&e", "token=REDACTED&e"),
            ("u=x%3Fpwd%3Da%2526b%26c", "u=x%3Fpwd%3DREDACTED%26c"),
            ("j={%22pwd%22:%22a,b%22,1}", "j={%22pwd%22:%22REDACTED%22,1}"),
            ("u=ftp://otter:a%40b%2Fc@b.test", "u=ftp://REDACTED@b.test"),
            ("t=eyJhbGciOiJub25lIn0.eyJzdWIiOiIxIn0.c2ln", "t=REDACTED"),
        ] {
            let target = format!("http://a.test/?{query}").parse().unwrap();
            assert_eq!(
                redact(&target, &SecretNames::default()).0,
                format!("http://a.test/?{logged}")
            );
        }
    }

    #[test]
    fn a_list_of_the_operators_own_replaces_the_default() {
        let names = SecretNames::from_iter(["customer_no"]);
        assert_masked(&names, "/?customerNo=$&customer=1&token=readable&code=readable");
        assert_masked(&SecretNames::from_iter([""; 0]), "/?token=1&u=https://a:b@c.test");
    }
}
