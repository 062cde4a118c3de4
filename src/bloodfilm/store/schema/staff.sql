CREATE TABLE accounts (
    username TEXT PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    role TEXT NOT NULL,
    disabled INTEGER NOT NULL DEFAULT 0,
    password_hash TEXT NOT NULL
);

-- Signed-in browsers, and phone links, which have a specimen. Times are Unix times.
CREATE TABLE sessions (
    digest TEXT PRIMARY KEY,
    username TEXT NOT NULL REFERENCES accounts,
    specimen TEXT REFERENCES specimens,
    created_at REAL NOT NULL,
    expires_at REAL NOT NULL
);

-- Each film's history. Referrals, telephone calls and first signatures are stored only here.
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
