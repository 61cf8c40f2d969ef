//! A request's path, and the other paths that a server may take it for.

use std::borrow::Cow;
use std::iter;

use super::normalize::normalize_path;
use crate::text;

/// Servers differ in which of these rewrites they apply, so every combination is tried. Parameters
/// are dropped twice, because one server may pass a path on to another.
const REWRITES: [Rewrite; 5] = [
    (drop_parameters, |assumes| assumes.parameters = true),
    (|path| path.replace("%2F", "/").replace("%2f", "/"), |assumes| assumes.encoded_slashes = true),
    (|path| path.replace("%5C", "/").replace("%5c", "/"), |assumes| assumes.backslashes = true),
    (|path| path.replace('\\', "/"), |assumes| assumes.backslashes = true),
    (drop_parameters, |assumes| assumes.parameters = true),
];

/// A change that a server may make to a path, and what a reading with that change assumes.
type Rewrite = (fn(&str) -> String, fn(&mut Assumptions));

/// A request's path and query.
pub struct RequestPath<'a> {
    sent: Cow<'a, str>,
    /// The normal form, if it differs from `sent`.
    rewritten: Option<Vec<u8>>,
}

/// One reading of a path, with its dot segments removed.
pub struct ResolvedPath {
    pub slashes_kept: Vec<u8>,
    /// The path with repeated slashes merged, before and after the removal of dot segments. A
    /// result that is already listed is left out.
    pub slashes_merged: Vec<Vec<u8>>,
    /// What the reading assumes of the server. A reading with a dot segment leads out of the
    /// directory that the path names, and is judged as if it assumed nothing.
    pub assumes: Assumptions,
}

/// Ways of reading a path that only some servers have.
#[derive(Clone, Copy, Default)]
pub struct Assumptions {
    /// `;` starts a segment's parameters, as in a servlet container.
    pub parameters: bool,
    /// `%2F` is a slash, as in nginx.
    pub encoded_slashes: bool,
    backslashes: bool,
}

impl<'a> RequestPath<'a> {
    pub fn new(target: &'a str) -> Self {
        let sent = rooted(target);
        let rewritten = match normalize_path(sent.as_bytes()) {
            Cow::Borrowed(_) => None,
            Cow::Owned(bytes) => Some(bytes),
        };
        Self { sent, rewritten }
    }

    pub fn normalized(&self) -> &[u8] {
        self.rewritten.as_deref().unwrap_or(self.sent.as_bytes())
    }

    /// The ways in which servers may resolve the path. An ordinary path has none.
    pub fn resolved(&self) -> Vec<ResolvedPath> {
        let (normalized, query) = split_query(self.normalized());
        if !may_resolve(normalized) {
            return Vec::new();
        }
        let sent = text::split_first(&self.sent, b'?').map_or(&*self.sent, |(path, _)| path);
        let mut readings = vec![(sent.to_owned(), Assumptions::default())];
        for (rewrite, assume) in REWRITES {
            for at in 0..readings.len() {
                let (path, mut assumes) = (rewrite(&readings[at].0), readings[at].1);
                if readings.iter().all(|(known, _)| *known != path) {
                    assume(&mut assumes);
                    readings.push((path, assumes));
                }
            }
        }
        let resolved = readings.into_iter().filter_map(|(path, assumes)| {
            let path = normalize_path(path.as_bytes());
            match segments(&path).any(is_dot_segment) {
                true => Some(resolve(&path, query, Assumptions::default())),
                false => (!assumes.backslashes).then(|| resolve(&path, query, assumes)),
            }
        });
        resolved.collect()
    }

    /// The path as it stands, then each way to resolve it.
    pub fn forms(&self) -> impl Iterator<Item = Cow<'_, [u8]>> {
        let resolved = self.resolved().into_iter();
        let resolved =
            resolved.flat_map(|one| iter::once(one.slashes_kept).chain(one.slashes_merged));
        iter::once(self.normalized().into()).chain(resolved.map(Cow::Owned))
    }
}

fn drop_parameters(path: &str) -> String {
    Vec::from_iter(path.split('/').filter_map(|segment| segment.split(';').next())).join("/")
}

/// The path and query of any request target or URL, with a slash first.
fn rooted(target: &str) -> Cow<'_, str> {
    let target = text::split_first(target, b'#').map_or(target, |(before, _)| before);
    if target.starts_with('/') {
        return target.into();
    }
    let path = match target.split_once("://") {
        Some((scheme, rest)) if scheme.bytes().all(|byte| byte.is_ascii_alphabetic()) => {
            &rest[rest.find(['/', '?']).unwrap_or(rest.len())..]
        }
        _ => target,
    };
    match path {
        "" | "*" => "/".into(),
        _ if path.starts_with('/') => path.into(),
        _ => format!("/{path}").into(),
    }
}

fn split_query(normalized: &[u8]) -> (&[u8], &[u8]) {
    normalized.split_at(memchr::memchr(b'?', normalized).unwrap_or(normalized.len()))
}

/// A quick test that misses no parameter, no repeated or encoded slash, and no dot segment under
/// any separator.
fn may_resolve(path: &[u8]) -> bool {
    (1..path.len()).any(|at| match path[at] {
        b';' => true,
        b'/' => path[at - 1] == b'/',
        b'%' => path[at..].starts_with(b"%2F"),
        b'.' => {
            matches!(path[..at], [.., b'/'] | [.., b'%', b'5', b'C'])
                && matches!(path.get(at + 1), None | Some(b'.' | b'/' | b'%'))
        }
        _ => false,
    })
}

fn resolve(path: &[u8], query: &[u8], assumes: Assumptions) -> ResolvedPath {
    let kept = remove_dot_segments(path);
    let mut merged = vec![remove_dot_segments(&merge_slashes(path)), merge_slashes(&kept)];
    merged.dedup();
    merged.retain(|form| *form != kept);
    merged.iter_mut().for_each(|form| form.extend(query));
    ResolvedPath { slashes_kept: [&kept, query].concat(), slashes_merged: merged, assumes }
}

/// Resolves the segments `.` and `..` (RFC 3986, section 5.2.4).
pub fn remove_dot_segments(path: &[u8]) -> Vec<u8> {
    let mut resolved = Vec::with_capacity(path.len());
    for segment in segments(path) {
        match segment {
            b"." => {}
            b".." => resolved.truncate(memchr::memrchr(b'/', &resolved).unwrap_or(0)),
            _ => resolved.extend(iter::once(&b'/').chain(segment)),
        }
    }
    if path.ends_with(b"/.") || path.ends_with(b"/..") {
        resolved.push(b'/');
    }
    resolved
}

fn merge_slashes(path: &[u8]) -> Vec<u8> {
    let mut merged = path.to_vec();
    merged.dedup_by(|a, b| (*a, *b) == (b'/', b'/'));
    merged
}

fn segments(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').skip(1)
}

fn is_dot_segment(segment: &[u8]) -> bool {
    matches!(segment, b"." | b"..")
}
