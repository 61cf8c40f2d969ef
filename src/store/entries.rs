//! Each origin's entry, and the files that entries cite.

use bytes::Bytes;
use jiff::Timestamp;
use rusqlite::{Connection, OptionalExtension, Result};

use super::sql::{Json, damage};
use crate::digest::Sha256;
use crate::policy::entry::{Key, Record, Resource};
use crate::target::Origin;

/// Agents can come from a crawler's User-Agent header, so both their size and number are bounded.
pub const MAX_AGENT_LIST_SIZE: usize = 2048;
/// How many agent lists an entry remembers. The manifest names no more than these.
pub const MAX_AGENT_LISTS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Put {
    Stored,
    /// The origin was cleared after the given mark. The file is kept, the entry is not.
    Cleared,
    /// The store has the entry of a later fetch. The file is kept, the entry is not.
    Overtaken,
}

pub fn record(db: &Connection, key: &Key) -> Result<Option<Record>> {
    db.prepare_cached(
        "SELECT record FROM entries WHERE origin = ?1 AND path = ?2 AND record IS NOT NULL",
    )?
    .query_row((key.origin.to_string(), key.resource.path()), |row| row.get(0))
    .map(|Json(record)| record)
    .optional()
}

pub fn get(db: &Connection, key: &Key, max_file: usize) -> Result<Option<(Record, Option<Bytes>)>> {
    let Some(record) = record(db, key)? else { return Ok(None) };
    let Some(version) = record.version() else { return Ok(Some((record, None))) };
    let is_too_large = db
        .prepare_cached(
            "SELECT 1 FROM files JOIN bodies USING (id) WHERE sha256 = ?1 AND length(body) > ?2",
        )?
        .exists((version.sha256.0, i64::try_from(max_file).unwrap_or(i64::MAX)))?;
    if is_too_large {
        return Ok(Some((record, None)));
    }
    let file = file(db, &version.sha256)?.ok_or_else(|| damage("an entry's file is missing"))?;
    Ok(Some((record, Some(file.into()))))
}

/// Returns `None`, and stores nothing, if the record cites a file that is neither given nor held.
/// With a `refusal`, only the file is stored.
pub fn put(
    db: &Connection,
    key: &Key,
    record: &Record,
    body: Option<&[u8]>,
    refusal: Option<Put>,
) -> Result<Option<Put>> {
    let expires = record.expires.as_microsecond();
    let file = match record.version() {
        Some(version) => match keep_file(db, &version.sha256, body, expires)? {
            None => return Ok(None),
            id => id,
        },
        None => None,
    };
    if refusal.is_some() {
        return Ok(refusal);
    }
    db.prepare_cached(
        "INSERT INTO entries (origin, path, expires, file, record) VALUES (?1, ?2, ?3, ?4, ?5)
         ON CONFLICT (origin, path) DO UPDATE SET expires = ?3, file = ?4, record = ?5",
    )?
    .execute((key.origin.to_string(), key.resource.path(), expires, file, Json(record)))?;
    Ok(Some(Put::Stored))
}

pub fn add_agents(db: &Connection, origin: &Origin, agents: &[String]) -> Result<()> {
    let (origin, path) = (origin.to_string(), Resource::Robots.path());
    let Json(mut lists): Json<Vec<Vec<String>>> = db
        .prepare_cached("SELECT agents FROM entries WHERE origin = ?1 AND path = ?2")?
        .query_row((&origin, path), |row| row.get(0))
        .optional()?
        .unwrap_or(Json(Vec::new()));
    if !add_list(&mut lists, agents) {
        return Ok(());
    }
    db.prepare_cached(
        "INSERT INTO entries (origin, path, expires, agents) VALUES (?1, ?2, ?3, ?4)
         ON CONFLICT (origin, path) DO UPDATE SET agents = ?4",
    )?
    .execute((&origin, path, Timestamp::now().as_microsecond(), Json(lists)))?;
    Ok(())
}

/// False if the list is known, or there is no room for it.
pub fn add_list(lists: &mut Vec<Vec<String>>, agents: &[String]) -> bool {
    let is_added = lists.len() < MAX_AGENT_LISTS && !lists.iter().any(|list| list == agents);
    if is_added {
        lists.push(agents.to_vec());
    }
    is_added
}

/// SQLite has no checksums, and rules that changed on the disk must not be obeyed.
pub fn file(db: &Connection, sha256: &Sha256) -> Result<Option<Vec<u8>>> {
    let body: Option<Vec<u8>> = db
        .prepare_cached("SELECT body FROM files JOIN bodies USING (id) WHERE sha256 = ?1")?
        .query_row([sha256.0], |row| row.get(0))
        .optional()?;
    match body {
        Some(body) if Sha256::of(&body) != *sha256 => Err(damage("a file does not match its hash")),
        body => Ok(body),
    }
}

/// Makes sure that the file is held and counts as used `until` then, and returns its id.
pub fn keep_file(
    db: &Connection,
    sha256: &Sha256,
    body: Option<&[u8]>,
    until: i64,
) -> Result<Option<i64>> {
    let held = db
        .prepare_cached("SELECT id FROM files WHERE sha256 = ?1")?
        .query_row([sha256.0], |row| row.get(0))
        .optional()?;
    if let Some(id) = held {
        db.prepare_cached("UPDATE files SET used_until = ?2 WHERE id = ?1 AND used_until < ?2")?
            .execute((id, until))?;
        return Ok(Some(id));
    }
    // Bytes under the wrong hash would later read as damage to the whole store.
    let Some(body) = body.filter(|body| Sha256::of(body) == *sha256) else { return Ok(None) };
    let id = db
        .prepare_cached("INSERT INTO files (sha256, used_until) VALUES (?1, ?2)")?
        .insert((sha256.0, until))?;
    db.prepare_cached("INSERT INTO bodies (id, body) VALUES (?1, ?2)")?.execute((id, body))?;
    Ok(Some(id))
}
