-- What matching needs of each photo, crop or frame.
CREATE TABLE landmarks (
    image INTEGER PRIMARY KEY REFERENCES images (id) ON DELETE CASCADE,
    data BLOB NOT NULL
);

-- `company` is a digest of the ids of all images that this one was last matched with, its own among them.
CREATE TABLE matched (
    image INTEGER PRIMARY KEY REFERENCES images (id) ON DELETE CASCADE,
    company INTEGER NOT NULL
);

-- A pixel x + iy of `first` lies at turn * (x + iy) + shift in `second`. The two may be of different specimens.
CREATE TABLE overlaps (
    first INTEGER NOT NULL REFERENCES images (id) ON DELETE CASCADE,
    second INTEGER NOT NULL REFERENCES images (id) ON DELETE CASCADE,
    turn_real REAL NOT NULL,
    turn_imaginary REAL NOT NULL,
    shift_x REAL NOT NULL,
    shift_y REAL NOT NULL,
    mirrored INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (first, second)
) WITHOUT ROWID;
CREATE INDEX overlaps_by_second ON overlaps (second);

-- A few patches of every matched image, by which the same field is found in another specimen.
CREATE TABLE patch_codes (
    code INTEGER NOT NULL,
    image INTEGER NOT NULL REFERENCES images (id) ON DELETE CASCADE,
    patch INTEGER NOT NULL,
    PRIMARY KEY (code, image)
) WITHOUT ROWID;
CREATE INDEX patch_codes_by_image ON patch_codes (image);
