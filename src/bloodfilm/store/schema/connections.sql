-- The delivery queue. A row names a message of a signed version, which is encoded again for each attempt.
CREATE TABLE deliveries (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    specimen TEXT NOT NULL REFERENCES specimens,
    version INTEGER NOT NULL,
    is_retraction INTEGER NOT NULL,
    state TEXT NOT NULL,
    time TEXT NOT NULL, -- of the last change to `state`
    attempt_count INTEGER NOT NULL DEFAULT 0,
    retry_at REAL NOT NULL DEFAULT 0, -- Unix time
    error TEXT NOT NULL DEFAULT '',
    destination TEXT NOT NULL DEFAULT '', -- the one that acknowledged it
    UNIQUE (specimen, version, is_retraction)
);
CREATE INDEX deliveries_by_state ON deliveries (state, specimen);

-- Recent results from the analyser. `specimen` is the film that has the counts or, with a `note`, that was refused them.
CREATE TABLE analyser_results (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    time TEXT NOT NULL,
    details TEXT NOT NULL,
    error TEXT NOT NULL,
    specimen TEXT REFERENCES specimens,
    attached_fields TEXT NOT NULL DEFAULT 'null', -- JSON; null unless it is attached
    note TEXT NOT NULL DEFAULT ''
);
CREATE INDEX analyser_results_by_specimen ON analyser_results (specimen);

-- Outlives `analyser_results`, so that reading a file again brings back no expired or erased result.
CREATE TABLE analyser_digests (digest BLOB PRIMARY KEY) WITHOUT ROWID;
