-- The schema of store format 2. Frozen: never edit.

CREATE TABLE objects (
    image INTEGER PRIMARY KEY REFERENCES images (id) ON DELETE CASCADE,
    seen BLOB NOT NULL
);

CREATE TABLE object_pictures (
    image INTEGER NOT NULL REFERENCES images (id) ON DELETE CASCADE,
    position INTEGER NOT NULL,
    jpeg BLOB NOT NULL,
    PRIMARY KEY (image, position)
);

CREATE TABLE images (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    file INTEGER NOT NULL REFERENCES files ON DELETE CASCADE,
    part TEXT NOT NULL,
    key TEXT NOT NULL,
    finished INTEGER NOT NULL DEFAULT 0,
    record TEXT,
    overview BLOB
);
CREATE INDEX images_by_file ON images (file);
CREATE INDEX images_by_key ON images (key);

CREATE TABLE cells (
    id INTEGER PRIMARY KEY,
    image INTEGER NOT NULL REFERENCES images ON DELETE CASCADE,
    cell_id TEXT NOT NULL,
    added_by INTEGER REFERENCES edits,
    model TEXT NOT NULL,
    fault TEXT NOT NULL,
    logits BLOB,
    verdict TEXT,
    embedding BLOB,
    x INTEGER NOT NULL,
    y INTEGER NOT NULL,
    width INTEGER NOT NULL,
    height INTEGER NOT NULL,
    sharpness REAL,
    cell_area_um2 REAL,
    nucleus_area_um2 REAL,
    diameter_um REAL,
    nc_ratio REAL,
    lobes REAL,
    circularity REAL,
    nucleus_circularity REAL,
    nucleus_solidity REAL
);
CREATE INDEX cells_by_image ON cells (image);
CREATE INDEX cells_by_id ON cells (cell_id);

CREATE TABLE crops (
    cell INTEGER PRIMARY KEY REFERENCES cells ON DELETE CASCADE,
    left INTEGER NOT NULL,
    top INTEGER NOT NULL,
    side INTEGER NOT NULL,
    outline BLOB,
    jpeg BLOB NOT NULL
);

CREATE TABLE landmarks (
    image INTEGER PRIMARY KEY REFERENCES images (id) ON DELETE CASCADE,
    data BLOB NOT NULL
);

CREATE TABLE matched (
    image INTEGER PRIMARY KEY REFERENCES images (id) ON DELETE CASCADE,
    company INTEGER NOT NULL
);

CREATE TABLE overlaps (
    first INTEGER NOT NULL REFERENCES images (id) ON DELETE CASCADE,
    second INTEGER NOT NULL REFERENCES images (id) ON DELETE CASCADE,
    turn_real REAL NOT NULL,
    turn_imaginary REAL NOT NULL,
    shift_x REAL NOT NULL,
    shift_y REAL NOT NULL,
    PRIMARY KEY (first, second)
) WITHOUT ROWID;
CREATE INDEX overlaps_by_second ON overlaps (second);

CREATE TABLE patch_codes (
    code INTEGER NOT NULL,
    image INTEGER NOT NULL REFERENCES images (id) ON DELETE CASCADE,
    patch INTEGER NOT NULL,
    PRIMARY KEY (code, image)
) WITHOUT ROWID;
CREATE INDEX patch_codes_by_image ON patch_codes (image);

CREATE TABLE edits (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    specimen TEXT NOT NULL REFERENCES specimens,
    time TEXT NOT NULL,
    request TEXT UNIQUE,
    undoes INTEGER REFERENCES edits
);
CREATE INDEX edits_undone ON edits (undoes);

CREATE TABLE corrections (
    edit INTEGER NOT NULL REFERENCES edits,
    file INTEGER NOT NULL REFERENCES files,
    cell_id TEXT NOT NULL,
    changes TEXT NOT NULL
);
CREATE INDEX corrections_by_file ON corrections (file);
CREATE INDEX corrections_by_edit ON corrections (edit);

CREATE TABLE decisions (
    edit INTEGER NOT NULL REFERENCES edits,
    specimen TEXT REFERENCES specimens,
    file INTEGER REFERENCES files,
    topic TEXT NOT NULL,
    target TEXT NOT NULL,
    value TEXT NOT NULL,
    CHECK ((specimen IS NULL) != (file IS NULL))
);
CREATE INDEX decisions_by_specimen ON decisions (specimen);
CREATE INDEX decisions_by_file ON decisions (file);
CREATE INDEX decisions_by_edit ON decisions (edit);

CREATE TABLE seen (cell_id TEXT PRIMARY KEY) WITHOUT ROWID;

CREATE TABLE signatures (
    specimen TEXT NOT NULL REFERENCES specimens,
    version INTEGER NOT NULL,
    name TEXT NOT NULL,
    time TEXT NOT NULL,
    basis TEXT NOT NULL,
    report TEXT,
    page BLOB,
    PRIMARY KEY (specimen, version)
);

CREATE TRIGGER corrections_stay BEFORE DELETE ON corrections BEGIN SELECT RAISE(ABORT, 'append only'); END;
CREATE TRIGGER corrections_hold BEFORE UPDATE ON corrections BEGIN SELECT RAISE(ABORT, 'append only'); END;
CREATE TRIGGER decisions_stay BEFORE DELETE ON decisions BEGIN SELECT RAISE(ABORT, 'append only'); END;
CREATE TRIGGER decisions_hold BEFORE UPDATE ON decisions BEGIN SELECT RAISE(ABORT, 'append only'); END;
CREATE TRIGGER signatures_stay BEFORE DELETE ON signatures BEGIN SELECT RAISE(ABORT, 'append only'); END;
CREATE TRIGGER signatures_hold BEFORE UPDATE ON signatures WHEN OLD.page IS NOT NULL
BEGIN SELECT RAISE(ABORT, 'append only'); END;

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
    started INTEGER NOT NULL DEFAULT 0
);
CREATE UNIQUE INDEX specimens_by_name ON specimens (name) WHERE NOT removed;
CREATE INDEX specimens_by_folder ON specimens (folder);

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

CREATE TABLE arrangements (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    time TEXT NOT NULL,
    record TEXT NOT NULL,
    undone INTEGER NOT NULL DEFAULT 0
);

CREATE TABLE models (identity TEXT PRIMARY KEY, card TEXT NOT NULL, folder TEXT NOT NULL);
CREATE TABLE model_files (sha256 TEXT PRIMARY KEY, content BLOB NOT NULL);

CREATE TABLE published (specimen TEXT PRIMARY KEY REFERENCES specimens, stamp TEXT NOT NULL, summary TEXT NOT NULL);
CREATE TABLE published_rows (
    specimen TEXT NOT NULL REFERENCES specimens,
    file TEXT NOT NULL,
    rows BLOB NOT NULL,
    PRIMARY KEY (file, specimen)
);
