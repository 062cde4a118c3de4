"""The images' landmarks, and the overlaps found from them, within a specimen and between specimens."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

import numpy as np

from bloodfilm.registration.geometry import Overlap, SpecimenOverlaps, Transform
from bloodfilm.registration.landmarks import Landmarks, MirroredLandmarks
from bloodfilm.registration.overlaps import find_overlaps
from bloodfilm.registration.verification import EdgeMaps, OverlapHypothesis, verify_overlap
from bloodfilm.store.database import Database

MIN_INDEXED_PATCHES = 3  # patches of an image
MAX_INDEXED_PATCHES = 24
IGNORED_BITS_MASK = 2**40 - 1  # a look-up needs the other 24 bits of a code to be the same
MAX_HAMMING_DISTANCE = 10
MAX_ATTEMPTS = 6  # to find an image in other specimens
_IN_JSON_LIST = "IN (SELECT value FROM json_each(?1))"


def _to_json_list(numbers: Iterable[int]) -> str:
    return json.dumps(sorted(numbers))


def _hash_image_set(images: Iterable[int]) -> int:
    return int.from_bytes(hashlib.blake2b(_to_json_list(images).encode(), digest_size=7).digest())


def save_landmarks(database: Database, image: int, landmarks: bytes) -> None:
    """Store the packed `landmarks` of a new image."""
    if landmarks:
        with database.transaction(write=True) as db:
            db.execute("INSERT INTO landmarks VALUES (?, ?)", (image, landmarks))


def delete_matches(database: Database, image: int) -> None:
    """Remove an image from the overlaps and the patch index. `match_images` then treats it as new."""
    database.execute("DELETE FROM overlaps WHERE first = ?1 OR second = ?1", image)
    for table in ("matched", "patch_codes"):
        database.execute(f"DELETE FROM {table} WHERE image = ?", image)


def _load_landmarks(database: Database, images: Iterable[int]) -> dict[int, bytes]:
    return dict(database.query(f"SELECT image, data FROM landmarks WHERE image {_IN_JSON_LIST}", _to_json_list(images)))


def _group_by_set_hash(database: Database, images: Iterable[int]) -> dict[int | None, set[int]]:
    """Group the images that have landmarks by the hash of the image set that they were last matched in."""
    groups = defaultdict(set)
    sql = f"SELECT image, company FROM landmarks LEFT JOIN matched USING (image) WHERE image {_IN_JSON_LIST}"
    for image, set_hash in database.query(sql, _to_json_list(images)):
        groups[set_hash].add(image)
    return groups


def _iter_index_rows(image: int, landmarks: Landmarks) -> Iterator[tuple[int, int, int]]:
    """Yield patch index rows, sampled evenly over the image."""
    codes = landmarks.codes.view(np.int64).tolist()
    patch_count = min(max(len(codes) // 5, MIN_INDEXED_PATCHES), MAX_INDEXED_PATCHES, len(codes))
    for index in range(patch_count):
        patch = index * len(codes) // patch_count
        yield codes[patch], image, patch


def _find_foreign_overlaps(
    database: Database, image: int, landmarks: Landmarks, specimen_image_ids: Collection[int]
) -> Iterator[Overlap]:
    """Overlaps of an image with indexed images that are not among `specimen_image_ids`."""
    codes = landmarks.codes.view(np.int64).tolist()
    rows = database.query(
        "SELECT key, code, image, patch FROM json_each(?1) CROSS JOIN patch_codes"
        " WHERE code BETWEEN value & ~?2 AND value | ?2",
        json.dumps(codes),
        IGNORED_BITS_MASK,
    )
    hits = sorted(
        (((codes[patch] ^ code) % 2**64).bit_count(), other, patch, other_patch)
        for patch, code, other, other_patch in rows
        if other not in specimen_image_ids
    )
    edge_maps = EdgeMaps(landmarks)
    matched_ids = set()
    attempt_count = 0
    for distance, other, patch, other_patch in hits:
        if distance > MAX_HAMMING_DISTANCE or attempt_count == MAX_ATTEMPTS:
            return
        if other not in matched_ids:
            attempt_count += 1
            other_edge_maps = EdgeMaps(Landmarks(_load_landmarks(database, [other])[other]))
            if transform := verify_overlap(
                edge_maps,
                other_edge_maps,
                OverlapHypothesis.from_patches(landmarks, other_edge_maps.landmarks, patch, other_patch),
            ):
                matched_ids.add(other)
                yield Overlap(image, other, transform)


def _to_row(overlap: Overlap) -> tuple[int, int, float, float, float, float, bool]:
    turn = overlap.transform.turn
    shift = overlap.transform.shift
    return overlap.first, overlap.second, turn.real, turn.imag, shift.real, shift.imag, overlap.transform.is_mirrored


def match_images(database: Database, images: Collection[int]) -> None:
    """Bring the overlaps of a specimen up to date. It costs one query when no image has come or gone.

    Args:
        database: The store.
        images: The ids of all of the specimen's images.
    """
    groups = _group_by_set_hash(database, images)
    intact = [members for set_hash, members in groups.items() if set_hash == _hash_image_set(members)]
    new = set().union(*groups.values()) - max(intact, key=len, default=set())
    if not new:
        return
    landmarks = _load_landmarks(database, images)
    overlaps = find_overlaps(landmarks, new)
    unmatched = {image: Landmarks(landmarks[image]) for image in groups.get(None, ())}
    if database.query(f"SELECT 1 FROM matched WHERE image NOT {_IN_JSON_LIST} LIMIT 1", _to_json_list(landmarks)):
        for image, image_landmarks in unmatched.items():
            for variant in (image_landmarks, MirroredLandmarks(landmarks[image])):
                overlaps += _find_foreign_overlaps(database, image, variant, landmarks)
    set_hash = _hash_image_set(landmarks)
    with database.transaction(write=True) as db:
        db.execute(
            f"DELETE FROM overlaps WHERE first {_IN_JSON_LIST} AND +second {_IN_JSON_LIST}"
            " AND NOT (first IN (SELECT value FROM json_each(?2)) AND +second IN (SELECT value FROM json_each(?2)))",
            (_to_json_list(landmarks), _to_json_list(landmarks.keys() - new)),
        )
        db.executemany("REPLACE INTO overlaps VALUES (?, ?, ?, ?, ?, ?, ?)", map(_to_row, overlaps))
        db.executemany("REPLACE INTO matched VALUES (?, ?)", ((image, set_hash) for image in landmarks))
        index_rows = (
            row for image, image_landmarks in unmatched.items() for row in _iter_index_rows(image, image_landmarks)
        )
        db.executemany("INSERT OR IGNORE INTO patch_codes VALUES (?, ?, ?)", index_rows)


def load_overlaps(database: Database, images: Collection[int]) -> SpecimenOverlaps:
    """The overlaps that `match_images` found among a specimen's images, for `registration.duplicates`."""
    rows = database.query(
        f"SELECT * FROM overlaps WHERE first {_IN_JSON_LIST} AND +second {_IN_JSON_LIST}", _to_json_list(images)
    )
    overlaps = [
        Overlap(row[0], row[1], Transform(complex(*row[2:4]), complex(*row[4:6]), bool(row[6]))) for row in rows
    ]
    landmarks = _load_landmarks(database, {image for row in rows for image in row[:2]})
    return SpecimenOverlaps(overlaps, {image: Landmarks(data).compute_footprint() for image, data in landmarks.items()})


def list_shared_fields(database: Database, images: Collection[int]) -> list[tuple[int, int]]:
    """Likely mix-ups: pairs of one of a specimen's images and an image of another specimen that shows the same film."""
    return database.query(
        f"SELECT first, second FROM overlaps WHERE first {_IN_JSON_LIST} AND second NOT {_IN_JSON_LIST}"
        f" UNION SELECT second, first FROM overlaps WHERE second {_IN_JSON_LIST} AND first NOT {_IN_JSON_LIST}",
        _to_json_list(images),
    )
