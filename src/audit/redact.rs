//! Masks the secret query values of a URL.

use std::fmt::Write;

use percent_encoding::percent_decode_str;

use super::link::MASK;
use crate::target::Target;

/// The URL as it is logged, and whether a value of a parameter in `redact_query` was masked.
pub fn redact(target: &Target, redact_query: &[String]) -> (String, bool) {
    // Room for most origins, so that there is one allocation.
    let mut url = String::with_capacity(64 + target.path.as_str().len());
    let Some(query) = target.path.query() else {
        write!(url, "{target}").expect("writing to a string succeeds");
        return (url, false);
    };
    write!(url, "{}{}", target.origin, target.path.path()).expect("writing to a string succeeds");
    let mut is_masked = false;
    for (index, part) in query.split('&').enumerate() {
        url.push(if index == 0 { '?' } else { '&' });
        match secret_start(part, redact_query).filter(|&start| start < part.len()) {
            Some(start) => {
                is_masked = true;
                url.extend([&part[..start], MASK]);
            }
            None => url.push_str(part),
        }
    }
    (url, is_masked)
}

/// Where the first secret value in `part` starts. Some servers also split a query at `;`, while to
/// others that is part of the value, so the mask runs on to the next `&`.
fn secret_start(part: &str, secrets: &[String]) -> Option<usize> {
    let mut start = 0;
    for pair in part.split(';') {
        match pair.split_once('=') {
            Some((name, _)) if is_secret(name, secrets) => return Some(start + name.len() + 1),
            _ => start += pair.len() + 1,
        }
    }
    None
}

fn is_secret(name: &str, secrets: &[String]) -> bool {
    let fold = |byte: u8| byte.to_ascii_lowercase();
    let mut secrets = secrets.iter();
    match name.contains('%') {
        true => secrets.any(|it| percent_decode_str(name).map(fold).eq(it.bytes().map(fold))),
        false => secrets.any(|it| name.eq_ignore_ascii_case(it)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secret_query_values_are_masked_however_their_names_are_spelled() {
        for (query, logged) in [
            ("a=1&token=s&b=2", "a=1&token=REDACTED&b=2"),
            ("TOKEN=s&%74oken=s=s", "TOKEN=REDACTED&%74oken=REDACTED"),
            ("a=1;token=s;s&b", "a=1;token=REDACTED&b"),
            ("tokens=1&a=token=1&token&token=&&", "tokens=1&a=token=1&token&token=&&"),
            ("", ""),
        ] {
            let target = format!("http://a.test/?{query}").parse().unwrap();
            let (url, is_masked) = redact(&target, &["token".into()]);
            assert_eq!(url, format!("http://a.test/?{logged}"));
            assert_eq!(is_masked, query != logged, "{query}");
        }
    }
}
