-- Runs after the rows of format 2 are converted.
DROP TABLE corrections;
DROP TABLE decisions;

CREATE TRIGGER signatures_no_delete BEFORE DELETE ON signatures BEGIN SELECT RAISE(ABORT, 'append only'); END;
CREATE TRIGGER signatures_no_update BEFORE UPDATE ON signatures WHEN OLD.page IS NOT NULL
BEGIN SELECT RAISE(ABORT, 'append only'); END;

CREATE TABLE accounts (
    username TEXT PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    role TEXT NOT NULL,
    disabled INTEGER NOT NULL DEFAULT 0,
    password_hash TEXT NOT NULL
);

CREATE TABLE sessions (
    digest TEXT PRIMARY KEY,
    username TEXT NOT NULL REFERENCES accounts,
    specimen TEXT REFERENCES specimens,
    created_at REAL NOT NULL,
    expires_at REAL NOT NULL
);

CREATE TABLE events (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    specimen TEXT NOT NULL REFERENCES specimens,
    time TEXT NOT NULL,
    author TEXT NOT NULL,
    action TEXT NOT NULL,
    detail TEXT NOT NULL,
    edit INTEGER REFERENCES edits,
    reference TEXT NOT NULL DEFAULT ''
);
CREATE INDEX events_by_specimen ON events (specimen, action, detail);
CREATE INDEX events_by_action ON events (action);
CREATE TRIGGER events_no_delete BEFORE DELETE ON events BEGIN SELECT RAISE(ABORT, 'append only'); END;
CREATE TRIGGER events_no_update BEFORE UPDATE ON events BEGIN SELECT RAISE(ABORT, 'append only'); END;

-- The history that format 2 implies.
INSERT INTO events (specimen, time, author, action, detail, edit)
SELECT specimen, time, author, action, detail, edit FROM (
    SELECT id AS specimen, created AS time, '' AS author, 'added' AS action, 'The specimen' AS detail, NULL AS edit,
        0 AS rank FROM specimens
    UNION ALL SELECT specimen, time, '', 'changed', iif(undoes, 'Undid', ''), coalesce(undoes, id), id FROM edits
    UNION ALL SELECT specimen, time, name, 'signed', 'Version ' || version, NULL, 1e12 + version FROM signatures
    UNION ALL SELECT specimen, time, '', 'amended', reason, NULL, 1e13 FROM amendments
) ORDER BY rank > 0, time, rank;
