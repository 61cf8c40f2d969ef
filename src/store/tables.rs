//! The store as a job sees it: the database, with the spool's rows laid over it.
//!
//! A row moves to the database before it leaves the spool, and a transaction's view is fixed by its
//! first query. So each read here looks in the spool first, and never misses a row that is moving.

use std::cell::Cell;
use std::io;

use bytes::Bytes;
use jiff::Timestamp;
use rusqlite::{Connection, Result, ffi};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::clears::{self, ClearMark};
use super::entries::{self, Put};
use super::paces::{self, PaceFields, PaceRow, PaceUpdate};
use super::spool::{Kind, Name, Spool, SpoolWriter};
use crate::digest::Sha256;
use crate::policy::entry::{Key, Record, Resource};
use crate::target::Origin;

pub struct Tables<'a> {
    db: &'a Connection,
    /// `None` if there is no spool.
    spool: Option<&'a Spool>,
    /// Set while the database is locked, and writes go to the spool.
    writer: Option<&'a SpoolWriter<'a>>,
    /// The latest clear is read once for all the jobs of a transaction. No job adds a clear or
    /// removes the latest, and the transaction does not see what other processes add meanwhile.
    latest_clear: Cell<Option<ClearMark>>,
}

#[derive(Serialize, Deserialize)]
struct SpooledEntry {
    origin: String,
    resource: Resource,
    record: Record,
    mark: ClearMark,
}

impl<'a> Tables<'a> {
    pub fn new(db: &'a Connection, spool: Option<&'a Spool>) -> Self {
        Self { db, spool, writer: None, latest_clear: Cell::default() }
    }

    pub fn spooling(db: &'a Connection, spool: &'a Spool, writer: &'a SpoolWriter<'a>) -> Self {
        Self { writer: Some(writer), ..Self::new(db, Some(spool)) }
    }

    pub fn db(&self) -> &Connection {
        self.db
    }

    pub fn is_spooling(&self) -> bool {
        self.writer.is_some()
    }

    pub fn latest_clear(&self) -> Result<ClearMark> {
        let mark = self.latest_clear.get().map_or_else(|| clears::latest(self.db), Ok)?;
        self.latest_clear.set(Some(mark));
        Ok(mark)
    }

    /// Reads an entry, but leaves out its file if that has more than `max_file` bytes.
    pub fn entry(&self, key: &Key, max_file: usize) -> Result<Option<(Record, Option<Bytes>)>> {
        if self.spool.is_some()
            && let Some(spooled) = self.spooled::<SpooledEntry>(entry_name(key))?
        {
            let cited = spooled.record.version().map(|it| self.file(&it.sha256)).transpose()?;
            // A power cut may have kept the entry and lost its file.
            if !matches!(cited, Some(None)) && self.is_in_force(key, &spooled)? {
                let file = cited.flatten().filter(|file| file.len() <= max_file);
                return Ok(Some((spooled.record, file.map(Bytes::from))));
            }
        }
        entries::get(self.db, key, max_file)
    }

    pub fn file(&self, sha256: &Sha256) -> Result<Option<Vec<u8>>> {
        match self.spooled_file(sha256)? {
            None => entries::file(self.db, sha256),
            file => Ok(file),
        }
    }

    /// Returns `None`, and stores nothing, if the record cites a file that is neither given nor held.
    pub fn put_entry(
        &self,
        key: &Key,
        record: &Record,
        body: Option<&[u8]>,
        mark: ClearMark,
    ) -> Result<Option<Put>> {
        let refusal = self.refusal(key, record, mark)?;
        let Some(writer) = self.writer else {
            return entries::put(self.db, key, record, body, refusal);
        };
        if let Some(sha256) = record.version().map(|version| version.sha256)
            && self.spooled_file(&sha256)?.is_none()
        {
            match body.filter(|body| Sha256::of(body) == sha256) {
                Some(body) => writer.put(Name(Kind::File, sha256), body).map_err(failure)?,
                None if entries::file(self.db, &sha256)?.is_some() => {}
                None => return Ok(None),
            }
        }
        if refusal.is_some() {
            return Ok(refusal);
        }
        let origin = key.origin.to_string();
        let entry = SpooledEntry { origin, resource: key.resource, record: record.clone(), mark };
        writer.put_row(entry_name(key), &entry).map_err(failure)?;
        Ok(Some(Put::Stored))
    }

    pub fn add_agents(&self, origin: &Origin, agents: &[String]) -> Result<()> {
        let Some(writer) = self.writer else { return entries::add_agents(self.db, origin, agents) };
        let origin = origin.to_string();
        let name = Name::of(Kind::Agents, &origin);
        let mut lists = self.spooled::<(String, _)>(name)?.map_or_else(Vec::new, |row| row.1);
        if entries::add_list(&mut lists, agents) {
            writer.put_row(name, &(origin, lists)).map_err(failure)?;
        }
        Ok(())
    }

    /// A host that the store does not know has no fields.
    pub fn pace(&self, name: &str) -> Result<PaceFields> {
        let spooled = match self.spool {
            Some(_) => self.spooled::<(String, PaceRow)>(Name::of(Kind::Pace, name))?,
            None => None,
        };
        let stored = paces::get(self.db, name)?;
        let spooled = spooled.map(|(_, row)| row.fields);
        Ok(spooled.filter(|spooled| is_newer_pace(spooled, &stored)).unwrap_or(stored))
    }

    /// Some of the hosts that are in a back-off. Those that only the spool knows are left out.
    pub fn backoffs(&self) -> Result<Vec<(String, PaceFields)>> {
        let mut backoffs = paces::backoffs(self.db, Timestamp::now())?;
        if self.spool.is_some() {
            for (name, fields) in &mut backoffs {
                *fields = self.pace(name)?;
            }
        }
        Ok(backoffs)
    }

    /// Hosts that only the spool knows are left out.
    pub fn paces_after(&self, name: &str) -> Result<Vec<(String, PaceFields)>> {
        let names = paces::names_after(self.db, name)?.into_iter();
        names.map(|name| self.pace(&name).map(|fields| (name, fields))).collect()
    }

    pub fn update_pace(&self, update: &impl PaceUpdate) -> Result<()> {
        let name = update.row_name();
        let found = self.pace(&name)?;
        let Some(row) = update.apply(&found) else { return Ok(()) };
        match self.writer {
            None => paces::put(self.db, &name, &row, &found),
            Some(it) => it.put_row(Name::of(Kind::Pace, &name), &(&name, row)).map_err(failure),
        }
    }

    /// The robots.txt entries that the spool has in place of the database's.
    pub fn spooled_robots(&self) -> Result<Vec<(Origin, Record)>> {
        let names = self.spool.into_iter().flat_map(Spool::names);
        let mut found = Vec::new();
        for name in names.filter(|name| name.0 == Kind::Entry) {
            if let Some((key, entry)) = self.entry_in_force(name)?
                && key.resource == Resource::Robots
            {
                found.push((key.origin, entry.record));
            }
        }
        Ok(found)
    }

    /// Copies a row of the spool to the database, unless that has a newer one. Doing so twice is
    /// harmless, so a gate may die before it has removed the row.
    pub fn copy_from_spool(&self, name: Name) -> Result<()> {
        match name.0 {
            Kind::File => {
                let body = self.spooled_file(&name.1)?;
                let now = Timestamp::now();
                entries::keep_file(self.db, &name.1, body.as_deref(), now.as_microsecond())?;
            }
            Kind::Entry => {
                if let Some((key, SpooledEntry { record, .. })) = self.entry_in_force(name)? {
                    let body = record.version().map(|it| self.spooled_file(&it.sha256));
                    let body = body.transpose()?.flatten();
                    entries::put(self.db, &key, &record, body.as_deref(), None)?;
                }
            }
            Kind::Agents => {
                if let Some((origin, lists)) = self.spooled::<(String, Vec<Vec<String>>)>(name)?
                    && let Ok(origin) = origin.parse()
                {
                    lists.iter().try_for_each(|it| entries::add_agents(self.db, &origin, it))?;
                }
            }
            Kind::Pace => {
                if let Some((host, row)) = self.spooled::<(String, PaceRow)>(name)? {
                    let stored = paces::get(self.db, &host)?;
                    if is_newer_pace(&row.fields, &stored) {
                        paces::put(self.db, &host, &row, &stored)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Why `record` may not take the place of the record in force, if it may not.
    fn refusal(&self, key: &Key, record: &Record, mark: ClearMark) -> Result<Option<Put>> {
        let current = self.record(key)?;
        if self.latest_clear()? > mark && clears::covers(self.db, &key.origin.to_string(), mark)? {
            return Ok(Some(Put::Cleared));
        }
        let is_overtaken = current.is_some_and(|it| record.is_overtaken_by(&it, Timestamp::now()));
        Ok(is_overtaken.then_some(Put::Overtaken))
    }

    /// The record in force, whether the spool has it or the database.
    fn record(&self, key: &Key) -> Result<Option<Record>> {
        if self.spool.is_some()
            && let Some((_, spooled)) = self.entry_in_force(entry_name(key))?
        {
            return Ok(Some(spooled.record));
        }
        entries::record(self.db, key)
    }

    fn entry_in_force(&self, name: Name) -> Result<Option<(Key, SpooledEntry)>> {
        let Some(entry) = self.spooled::<SpooledEntry>(name)? else { return Ok(None) };
        let Ok(origin) = entry.origin.parse() else { return Ok(None) };
        let key = Key { origin, resource: entry.resource };
        Ok(self.is_in_force(&key, &entry)?.then_some((key, entry)))
    }

    /// Whether neither a clear nor a later fetch has overtaken the entry.
    fn is_in_force(&self, key: &Key, entry: &SpooledEntry) -> Result<bool> {
        let stored = entries::record(self.db, key)?;
        Ok(!stored.is_some_and(|it| entry.record.is_overtaken_by(&it, Timestamp::now()))
            && !clears::covers(self.db, &entry.origin, entry.mark)?)
    }

    fn spooled<T: DeserializeOwned>(&self, name: Name) -> Result<Option<T>> {
        self.spool.map_or(Ok(None), |spool| spool.row(name)).map_err(failure)
    }

    fn spooled_file(&self, sha256: &Sha256) -> Result<Option<Vec<u8>>> {
        self.spool.map_or(Ok(None), |spool| spool.file(sha256)).map_err(failure)
    }
}

fn entry_name(key: &Key) -> Name {
    Name::of(Kind::Entry, &key.to_string())
}

/// A stored row from the future was written before the clock was set back, and is the older one.
fn is_newer_pace(spooled: &PaceFields, stored: &PaceFields) -> bool {
    let (spooled, stored) = (paces::written(spooled), paces::written(stored));
    spooled >= stored || stored > Some(Timestamp::now())
}

/// Reports a failure of the spool's disk as SQLite reports one of its own.
fn failure(error: io::Error) -> rusqlite::Error {
    let is_full = error.kind() == io::ErrorKind::StorageFull;
    let code = if is_full { ffi::SQLITE_FULL } else { ffi::SQLITE_IOERR };
    rusqlite::Error::SqliteFailure(ffi::Error::new(code), Some(error.to_string()))
}
