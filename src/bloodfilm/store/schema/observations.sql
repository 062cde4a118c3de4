-- What the machine saw. An image shows only once its whole file is finished.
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
    added_by INTEGER REFERENCES edits, -- set on a cell that a person marked
    model TEXT NOT NULL,
    fault TEXT NOT NULL,
    logits BLOB, -- float32
    verdict TEXT, -- in place of logits, which format 1 did not keep
    embedding BLOB, -- float16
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

-- Apart from `cells`, so that concluding reads no pictures.
CREATE TABLE crops (
    cell INTEGER PRIMARY KEY REFERENCES cells ON DELETE CASCADE,
    left INTEGER NOT NULL,
    top INTEGER NOT NULL,
    side INTEGER NOT NULL,
    outline BLOB,
    jpeg BLOB NOT NULL
);
