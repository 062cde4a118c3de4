-- The edit log. An undo is an edit too, and is named by the `undone_by` of the changes that it reverts.
CREATE TABLE edits (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    specimen TEXT NOT NULL REFERENCES specimens,
    time TEXT NOT NULL,
    idempotency_key TEXT UNIQUE,
    undoes INTEGER REFERENCES edits,
    author TEXT NOT NULL DEFAULT '',
    client_id TEXT NOT NULL DEFAULT '',
    base_revision INTEGER,
    revision INTEGER NOT NULL DEFAULT 0, -- of the specimen after this edit
    undoable INTEGER NOT NULL DEFAULT 1 -- 0 if it was part of a merge or a copy
);

CREATE TABLE seen (cell_id TEXT PRIMARY KEY) WITHOUT ROWID;

CREATE TABLE signatures (
    specimen TEXT NOT NULL REFERENCES specimens,
    version INTEGER NOT NULL,
    name TEXT NOT NULL,
    time TEXT NOT NULL,
    token TEXT NOT NULL, -- of the conclusion that was signed
    report TEXT,
    page BLOB, -- the report as it was shown: HTML, deflated
    reason TEXT NOT NULL DEFAULT '',
    last_edit INTEGER NOT NULL DEFAULT 0,
    utc_offsets TEXT NOT NULL DEFAULT 'null',
    PRIMARY KEY (specimen, version)
);

-- One value that an edit set. A change to a file's content moves with that file; any other belongs to its specimen.
CREATE TABLE changes (
    edit INTEGER NOT NULL REFERENCES edits,
    specimen TEXT REFERENCES specimens,
    file INTEGER REFERENCES files,
    topic TEXT NOT NULL,
    target TEXT NOT NULL,
    field TEXT NOT NULL,
    value TEXT NOT NULL,
    undone_by INTEGER REFERENCES edits,
    CHECK ((specimen IS NULL) != (file IS NULL))
);
CREATE INDEX changes_by_specimen ON changes (specimen);
CREATE INDEX changes_by_file ON changes (file);
CREATE INDEX changes_by_edit ON changes (edit);
CREATE INDEX changes_by_accession ON changes (value COLLATE NOCASE) WHERE field = 'accession';

-- The state of each signed version. `content` is NULL until a migrated version is first loaded.
CREATE TABLE snapshots (
    specimen TEXT NOT NULL REFERENCES specimens,
    version INTEGER NOT NULL,
    migrated_cells BLOB, -- its rows of cells.csv as format 2 published them, deflated
    content BLOB,
    PRIMARY KEY (specimen, version)
);

-- The images of each specimen's latest snapshot. Observing a file again keeps them, with `finished` cleared.
CREATE TABLE signed_images (
    specimen TEXT NOT NULL REFERENCES specimens,
    image INTEGER NOT NULL REFERENCES images,
    PRIMARY KEY (specimen, image)
) WITHOUT ROWID;
CREATE INDEX signed_images_by_image ON signed_images (image);

-- The latest row of a specimen that is signed and not sealed is open.
CREATE TABLE amendments (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    specimen TEXT NOT NULL REFERENCES specimens,
    version INTEGER NOT NULL, -- the signed version that it amends
    reason TEXT NOT NULL,
    author TEXT NOT NULL,
    time TEXT NOT NULL,
    discarded_by INTEGER REFERENCES edits
);
CREATE INDEX amendments_by_specimen ON amendments (specimen);

CREATE TRIGGER changes_no_delete BEFORE DELETE ON changes BEGIN SELECT RAISE(ABORT, 'append only'); END;
CREATE TRIGGER changes_no_update BEFORE UPDATE OF edit, specimen, file, topic, target, field, value ON changes
BEGIN SELECT RAISE(ABORT, 'append only'); END;
CREATE TRIGGER snapshots_no_update BEFORE UPDATE ON snapshots WHEN OLD.content IS NOT NULL
BEGIN SELECT RAISE(ABORT, 'append only'); END;
CREATE TRIGGER signatures_no_delete BEFORE DELETE ON signatures BEGIN SELECT RAISE(ABORT, 'append only'); END;
CREATE TRIGGER signatures_no_update BEFORE UPDATE ON signatures WHEN OLD.page IS NOT NULL
BEGIN SELECT RAISE(ABORT, 'append only'); END;
