-- Each version of the lab's calibration. A film key is a specimen's id with one of its signed versions.
CREATE TABLE calibrations (
    version INTEGER PRIMARY KEY AUTOINCREMENT,
    model TEXT NOT NULL,
    time TEXT NOT NULL,
    films TEXT NOT NULL, -- film keys
    fit TEXT NOT NULL,
    undone_films TEXT -- set by an undo: the film keys that are excluded from training
);

-- The version that a specimen keeps because its review had begun; 0 for none. Others follow the active version.
CREATE TABLE pinned_calibrations (
    specimen TEXT PRIMARY KEY REFERENCES specimens ON DELETE CASCADE,
    version INTEGER NOT NULL
);
