-- From version 1 to 2: a host's pace and counters share one row. The tables `paces` and `counters`
-- of version 1 are read for a host that has no row here, and empty as their rows expire.

CREATE TABLE hosts (
    id            INTEGER PRIMARY KEY,
    name          TEXT NOT NULL UNIQUE,
    until         INTEGER NOT NULL,
    backoff_until INTEGER,
    fields        TEXT NOT NULL  -- JSON
) STRICT;

CREATE INDEX hosts_by_backoff ON hosts (backoff_until) WHERE backoff_until IS NOT NULL;

-- Only some stores of version 1 have this table.
CREATE TABLE IF NOT EXISTS counters (
    id       INTEGER PRIMARY KEY,
    name     TEXT NOT NULL UNIQUE,
    until    INTEGER NOT NULL,
    counters TEXT NOT NULL  -- JSON
) STRICT;
