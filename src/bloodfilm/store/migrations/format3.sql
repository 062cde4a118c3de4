-- The schema changes from store format 2 to 3. Frozen once format 3 is released.
DROP INDEX edits_undone;
ALTER TABLE edits RENAME COLUMN request TO idempotency_key;
ALTER TABLE edits ADD COLUMN author TEXT NOT NULL DEFAULT '';
ALTER TABLE edits ADD COLUMN client_id TEXT NOT NULL DEFAULT '';
ALTER TABLE edits ADD COLUMN base_revision INTEGER;
ALTER TABLE edits ADD COLUMN revision INTEGER NOT NULL DEFAULT 0;
ALTER TABLE edits ADD COLUMN undoable INTEGER NOT NULL DEFAULT 1;

DROP TRIGGER signatures_stay;
DROP TRIGGER signatures_hold;
ALTER TABLE signatures RENAME COLUMN basis TO token;
ALTER TABLE signatures ADD COLUMN reason TEXT NOT NULL DEFAULT '';
ALTER TABLE signatures ADD COLUMN last_edit INTEGER NOT NULL DEFAULT 0;
ALTER TABLE signatures ADD COLUMN utc_offsets TEXT NOT NULL DEFAULT 'null';

CREATE TABLE calibrations (
    version INTEGER PRIMARY KEY AUTOINCREMENT,
    model TEXT NOT NULL,
    time TEXT NOT NULL,
    films TEXT NOT NULL,
    fit TEXT NOT NULL,
    undone_films TEXT
);

CREATE TABLE pinned_calibrations (
    specimen TEXT PRIMARY KEY REFERENCES specimens ON DELETE CASCADE,
    version INTEGER NOT NULL
);

ALTER TABLE overlaps ADD COLUMN mirrored INTEGER NOT NULL DEFAULT 0;

ALTER TABLE specimens ADD COLUMN sealed INTEGER NOT NULL DEFAULT 0;
CREATE INDEX specimens_by_revision ON specimens (revision);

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

CREATE TABLE deliveries (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    specimen TEXT NOT NULL REFERENCES specimens,
    version INTEGER NOT NULL,
    is_retraction INTEGER NOT NULL,
    state TEXT NOT NULL,
    time TEXT NOT NULL,
    attempt_count INTEGER NOT NULL DEFAULT 0,
    retry_at REAL NOT NULL DEFAULT 0,
    error TEXT NOT NULL DEFAULT '',
    destination TEXT NOT NULL DEFAULT '',
    UNIQUE (specimen, version, is_retraction)
);
CREATE INDEX deliveries_by_state ON deliveries (state, specimen);

CREATE TABLE analyser_results (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    time TEXT NOT NULL,
    details TEXT NOT NULL,
    error TEXT NOT NULL,
    specimen TEXT REFERENCES specimens,
    attached_fields TEXT NOT NULL DEFAULT 'null',
    note TEXT NOT NULL DEFAULT ''
);
CREATE INDEX analyser_results_by_specimen ON analyser_results (specimen);

CREATE TABLE analyser_digests (digest BLOB PRIMARY KEY) WITHOUT ROWID;

CREATE TABLE snapshots (
    specimen TEXT NOT NULL REFERENCES specimens,
    version INTEGER NOT NULL,
    migrated_cells BLOB,
    content BLOB,
    PRIMARY KEY (specimen, version)
);

CREATE TABLE signed_images (
    specimen TEXT NOT NULL REFERENCES specimens,
    image INTEGER NOT NULL REFERENCES images,
    PRIMARY KEY (specimen, image)
) WITHOUT ROWID;
CREATE INDEX signed_images_by_image ON signed_images (image);

CREATE TABLE amendments (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    specimen TEXT NOT NULL REFERENCES specimens,
    version INTEGER NOT NULL,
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

-- The default is the layout that format 2 implied.
ALTER TABLE objects ADD COLUMN layout TEXT NOT NULL DEFAULT '
{"fields":[["box","<i4",[4]],["area","<u2",[]],["origin","|u1",[]],["cut","|b1",[]],["pictured","|b1",[]],
["cluster","|u1",[]],["contents","<f2",[6]],["shapes","<f2",[12]],["diameter_um","<f2",[]],["pallor","<f2",[]],
["density","<f2",[]]],"labels":{"origin":["white_cell","red_cell","platelet","missed"],
"contents":["red_cell","infected","platelet","clump","white_cell","dirt"],
"shapes":["schistocyte","spherocyte","target_cell","teardrop","elliptocyte","echinocyte",
"acanthocyte","stomatocyte","sickle_cell","hypochromic","normal","unreadable"]}}';
