"""Overlap detection and deduplication, without a store."""

from itertools import combinations
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bloodfilm import synthetic
from bloodfilm.domain.specimen import Settings
from bloodfilm.io.images import photo
from bloodfilm.io.images.scenes import Scene
from bloodfilm.io.images.slide import Photo
from bloodfilm.registration.duplicates import WhiteCellBoxes, mark_counted_objects, select_representative_rows
from bloodfilm.registration.geometry import Footprint, Overlap, SpecimenOverlaps, Transform
from bloodfilm.registration.landmarks import pack_landmarks
from bloodfilm.registration.overlaps import find_overlaps
from bloodfilm.registration.pairing import find_similar_codes
from bloodfilm.services.observation.images import observe_photos

UM_PER_PX = 0.2
SEEDS = st.integers(0, 2**32)
SQUARE = Footprint.from_corners(np.array([0, 500, 500j, 500 + 500j]), UM_PER_PX, 1)


@pytest.fixture(scope="module")
def film():
    return synthetic.generate_film((160, 160), UM_PER_PX, ["neutrophil", "lymphocyte"], seed=3).pixels


@pytest.fixture(scope="module")
def landmarks(model):
    def compute_landmarks(*images):
        observations = observe_photos(model, [Scene("", Photo(picture)) for picture in images], Settings())
        return {image: observation.landmarks for image, observation in enumerate(observations)}

    return compute_landmarks


def create_random_shot(film, rng):
    """About 70 µm across, near the film's middle, with its own angle, zoom, focus and exposure."""
    zoom = rng.uniform(0.7, 1.5)
    side = round(350 * zoom)
    turn = np.exp(1j * rng.uniform(0, 2 * np.pi)) / zoom
    to_film = Transform(turn, complex(*rng.uniform(330, 470, 2)) - turn * side * (0.5 + 0.5j))
    pixels = cv2.warpAffine(film, to_film.invert().to_matrix(), (side, side))
    pixels = cv2.GaussianBlur(pixels, (0, 0), rng.uniform(0.1, 2.5) * zoom)
    return cv2.convertScaleAbs(pixels, alpha=rng.uniform(0.6, 1.1)), to_film


@settings(max_examples=12)
@given(SEEDS)
def test_overlap_is_found_at_any_angle_zoom_focus_and_exposure(film, landmarks, seed):
    rng = np.random.default_rng(seed)
    images, to_film = zip(create_random_shot(film, rng), create_random_shot(film, rng), strict=True)
    (overlap,) = find_overlaps(landmarks(*images))
    center = np.array([400 + 400j])
    results = to_film[overlap.first].invert().compose(overlap.transform).compose(to_film[overlap.second])
    assert abs(results(center) - center) * UM_PER_PX < 1.5


def test_overlap_is_found_inside_eyepiece_rim(film, landmarks):
    rim = cv2.circle(np.zeros((400, 600, 3), np.uint8), (300, 200), 195, (1, 1, 1), -1)
    same, shifted, apart = (
        film[top : top + 400, left : left + 600] * rim for top, left in ((0, 0), (0, 150), (400, 0))
    )
    (overlap,) = find_overlaps(landmarks(same, shifted, apart))
    assert {overlap.first, overlap.second} == {0, 1}
    assert abs(overlap.transform.shift) == pytest.approx(150, abs=5)


def test_adjacent_fields_do_not_overlap(film, landmarks):
    quarters = [film[top : top + 400, left : left + 400].copy() for top in (0, 400) for left in (0, 400)]
    assert find_overlaps(landmarks(*quarters)) == []


@settings(max_examples=6)
@given(SEEDS)
def test_mirrored_overlap_is_found_at_any_angle(film, landmarks, seed):
    rng = np.random.default_rng(seed)
    (first, first_to_film), (second, second_to_film) = create_random_shot(film, rng), create_random_shot(film, rng)
    to_film = first_to_film, Transform(1, 1j * len(second), is_mirrored=True).compose(second_to_film)
    (overlap,) = find_overlaps(landmarks(first, second[::-1].copy()))
    points = np.array([400 + 400j, 430 + 370j])
    round_trip = to_film[overlap.first].invert().compose(overlap.transform).compose(to_film[overlap.second])
    assert overlap.transform.is_mirrored
    assert abs(round_trip(points) - points).max() * UM_PER_PX < 1.5


@pytest.mark.parametrize("red_cell_um", [7.7, None])
def test_identical_cell_in_other_surroundings_is_not_matched(landmarks, red_cell_um):
    crops = [synthetic.generate_film((36, 36), UM_PER_PX, ["monocyte"], red_cell_um, seed).pixels for seed in range(6)]
    on_cell = cv2.circle(np.zeros((180, 180), np.uint8), (90, 90), 44, 1, -1) > 0
    for shade, crop in enumerate(crops[1:], 1):
        crop[on_cell] = crops[0][on_cell]
        crop[:] = cv2.subtract(crop, (shade,) * 3)
    assert find_overlaps(landmarks(*crops)) == []


def test_neither_ids_nor_order_change_the_overlaps(film, landmarks):
    rng = np.random.default_rng(0)
    by_id = landmarks(*(create_random_shot(film, rng)[0] for _ in range(4)))
    forwards = {(pair.first, pair.second) for pair in find_overlaps(by_id)}
    reversed_order = {9 - image: data for image, data in reversed(by_id.items())}
    assert len(forwards) >= 3
    assert {(9 - pair.first, 9 - pair.second) for pair in find_overlaps(reversed_order)} == forwards
    assert all(3 in (pair.first, pair.second) for pair in find_overlaps(by_id, new={3}))


@given(st.integers(1, 60), st.integers(1, 60), st.integers(0, 9), st.sampled_from([1, 256]), SEEDS)
def test_small_image_matches_only_its_copy(height, width, cells, levels, seed):
    rng = np.random.default_rng(seed)

    def pack_noise():
        view = SimpleNamespace(box=(0, 0, width, height), pixels=rng.integers(0, levels, (height, width, 3), np.uint8))
        corners = rng.uniform(0, 1, (cells, 2)) * (width, height)
        return pack_landmarks([view], np.hstack([corners, corners + 9]), rng.random(cells) < 0.3, 0.4)

    first = pack_noise()
    pairs = [(pair.first, pair.second) for pair in find_overlaps({1: first, 2: pack_noise(), 3: first})]
    assert pairs == ([(1, 3)] if cells else [])


@pytest.mark.parametrize("new_codes", [200, 50_000])
def test_close_codes_are_found_among_many(new_codes):
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 2**64, 50_000, np.uint64)
    flipped_bits = np.uint64(1) << rng.integers(0, 64, (5, 200), np.uint64)
    codes[-200:] = codes[:200] ^ np.bitwise_or.reduce(flipped_bits)
    rows = np.arange(len(codes))
    pairs = set(zip(*find_similar_codes(codes, rows, rows < new_codes).tolist(), strict=True))
    assert len(pairs & {(row, len(codes) - 200 + row) for row in range(200)}) >= 196
    assert len(pairs) < len(codes)


def create_strip(lefts, pairs):
    """Square images along a line, of which `pairs` are known to overlap."""
    overlaps = [Overlap(first, second, Transform(1, lefts[first] - lefts[second])) for first, second in pairs]
    return SpecimenOverlaps(overlaps, dict.fromkeys(range(len(lefts)), SQUARE))


def create_random_strip(seed):
    """Only consecutive images are known to overlap, though others do too."""
    lefts = np.random.default_rng(seed).uniform(0, 400, 8).cumsum()
    return lefts, create_strip(lefts, [(image, image + 1) for image in range(7)])


@given(SEEDS)
def test_each_red_cell_of_a_strip_counts_once(seed):
    lefts, matches = create_random_strip(seed)
    positions = np.random.default_rng(seed).uniform((lefts[0], 0), (lefts[-1] + 500, 500), (300, 2))
    x_offsets = positions[:, 0] - lefts[:, None]
    images, cells = np.nonzero((x_offsets > 0) & (x_offsets < 500))
    counts = mark_counted_objects(matches, images, np.c_[x_offsets[images, cells], positions[cells, 1]])
    assert np.bincount(cells[counts], minlength=300).tolist() == [1] * 300


@given(SEEDS)
def test_touching_white_cells_count_once_from_best_complete_detection(seed):
    lefts, matches = create_random_strip(seed)
    rng = np.random.default_rng(seed)
    x_offsets = np.arange(lefts[0] + 40, lefts[-1] + 460, 60) - lefts[:, None]
    images, cells = np.nonzero((x_offsets > 0) & (x_offsets < 500))
    centres = np.c_[x_offsets[images, cells], np.full(len(cells), 250)]
    is_whole = np.abs(centres[:, 0] - 250) < 215
    quality = rng.random(len(cells))
    boxes = np.hstack([centres - 30, centres + 30]).clip(0, 500)
    counted = select_representative_rows(
        matches, WhiteCellBoxes(images, boxes, is_whole, quality, np.zeros(len(cells), bool))
    )
    best = {cell: np.argmax((cells == cell) * (1 + is_whole + quality)) for cell in cells}
    assert counted.tolist() == [best[cell] for cell in cells]


def test_many_images_of_one_field_count_once():
    images = np.arange(150)
    matches = create_strip([0] * 150, [(0, image) for image in range(1, 150)])
    boxes = np.tile([200.0, 200, 260, 260], (150, 1))
    counted = select_representative_rows(matches, WhiteCellBoxes(images, boxes, images >= 0, images / 150, images < 0))
    assert set(counted.tolist()) == {149}
    assert mark_counted_objects(matches, images, boxes[:, :2]).sum() == 1


def test_real_fields_overlap_only_shots_of_same_field(sample, landmarks):
    fields = [photo.read_photo(path).pixels for path in sorted(sample.glob("bcisc/original-images/*/*.jpg"))[::3][:4]]
    shots = [shot.copy() for field in fields for shot in (field[:1100, :1400], np.rot90(field[400:, 600:]))]
    pairs = {frozenset((pair.first, pair.second)) for pair in find_overlaps(landmarks(*shots))}
    assert len(fields) > 1
    assert pairs == {frozenset(pair) for pair in combinations(range(len(shots)), 2) if pair[0] // 2 == pair[1] // 2}
