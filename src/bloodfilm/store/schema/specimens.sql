-- Specimens and their files. Any change to a file of this folder needs a new format, and a migration to it.
CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL);

CREATE TABLE specimens (
    id TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    label TEXT NOT NULL,
    pinned INTEGER NOT NULL,
    folder BLOB NOT NULL,
    settings TEXT NOT NULL,
    model TEXT NOT NULL,
    created TEXT NOT NULL,
    drawn INTEGER NOT NULL,
    removed INTEGER NOT NULL DEFAULT 0,
    revision INTEGER NOT NULL DEFAULT 0,
    version INTEGER NOT NULL DEFAULT 0,
    started INTEGER NOT NULL DEFAULT 0,
    sealed INTEGER NOT NULL DEFAULT 0
);
CREATE UNIQUE INDEX specimens_by_name ON specimens (name) WHERE NOT removed;
CREATE INDEX specimens_by_revision ON specimens (revision);
CREATE INDEX specimens_by_folder ON specimens (folder);

-- A file is known by its digest. `key` also tells copies apart, and the ids of its cells derive from it.
CREATE TABLE files (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    specimen TEXT NOT NULL REFERENCES specimens,
    key TEXT NOT NULL UNIQUE,
    digest TEXT NOT NULL,
    name TEXT NOT NULL,
    path BLOB NOT NULL,
    stamp TEXT NOT NULL,
    state TEXT NOT NULL,
    error TEXT NOT NULL DEFAULT '',
    shows_blood INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX files_by_specimen ON files (specimen);
CREATE INDEX files_by_digest ON files (digest);
CREATE INDEX files_by_path ON files (path);

-- Each merge, split, renaming and removal, with what an undo puts back.
CREATE TABLE arrangements (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    time TEXT NOT NULL,
    record TEXT NOT NULL,
    undone INTEGER NOT NULL DEFAULT 0
);

-- The card of every model that was used, and the files of those that are not bundled.
CREATE TABLE models (identity TEXT PRIMARY KEY, card TEXT NOT NULL, folder TEXT NOT NULL);
CREATE TABLE model_files (sha256 TEXT PRIMARY KEY, content BLOB NOT NULL);

-- What the tables of OUT hold of each specimen. It can always be made again.
CREATE TABLE published (specimen TEXT PRIMARY KEY REFERENCES specimens, stamp TEXT NOT NULL, summary TEXT NOT NULL);
CREATE TABLE published_rows (
    specimen TEXT NOT NULL REFERENCES specimens,
    file TEXT NOT NULL,
    rows BLOB NOT NULL,
    PRIMARY KEY (file, specimen)
);
