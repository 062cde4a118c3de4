-- The red cells and platelets of each image, as the bytes of a structured array.
CREATE TABLE IF NOT EXISTS objects (
    image INTEGER PRIMARY KEY REFERENCES images (id) ON DELETE CASCADE,
    seen BLOB NOT NULL,
    layout TEXT NOT NULL -- JSON: the fields of `seen`, and the labels of its coded fields
);

-- JPEGs for the galleries, of a bounded number of objects. `position` is the object's place in `seen`.
CREATE TABLE IF NOT EXISTS object_pictures (
    image INTEGER NOT NULL REFERENCES images (id) ON DELETE CASCADE,
    position INTEGER NOT NULL,
    jpeg BLOB NOT NULL,
    PRIMARY KEY (image, position)
);
