-- Version 1. Times are microseconds since the Unix epoch.
--
-- Rows are appended in order of arrival, so a new origin touches the last page of each table and
-- one page of each unique index, however large the store is.

-- Every file that a decision may cite.
CREATE TABLE files (
    id         INTEGER PRIMARY KEY,
    sha256     BLOB NOT NULL UNIQUE,
    used_until INTEGER NOT NULL  -- the latest expiry of any entry that has cited it
) STRICT;

-- Apart from `files`, so that pruning does not read the bodies that it keeps.
CREATE TABLE bodies (
    id   INTEGER PRIMARY KEY,    -- files.id
    body BLOB NOT NULL
) STRICT;

CREATE TABLE entries (
    id      INTEGER PRIMARY KEY,
    origin  TEXT NOT NULL,
    path    TEXT NOT NULL,       -- /robots.txt, /.well-known/tdmrep.json or /ai.txt
    expires INTEGER NOT NULL,
    file    INTEGER,             -- files.id
    record  TEXT,                -- JSON; null while only `agents` is known
    agents  TEXT NOT NULL DEFAULT '[]',  -- JSON: the agent lists that asked
    UNIQUE (origin, path)
) STRICT;

CREATE INDEX entries_by_file ON entries (file) WHERE file IS NOT NULL;

CREATE TABLE paces (
    id    INTEGER PRIMARY KEY,
    name  TEXT NOT NULL UNIQUE,
    until INTEGER NOT NULL,
    pace  TEXT NOT NULL          -- JSON
) STRICT;

-- One row for each `cache clear`, which running gates poll.
CREATE TABLE clears (
    id     INTEGER PRIMARY KEY,  -- its time, or one more than the last if that is later
    origin TEXT                  -- null for all
) STRICT;
