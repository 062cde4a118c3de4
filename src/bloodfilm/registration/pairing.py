"""Candidate image pairs and their transforms, from patches with nearly equal codes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bloodfilm.domain.arrays import BoolArray, ComplexArray, IntArray, UInt8Array
from bloodfilm.registration.landmarks import Landmarks

MAX_HAMMING_DISTANCE = 20
ALWAYS_KEPT_DISTANCE = 8
MAX_PAIRS_PER_CODE = 0.5  # kept at most, since the more codes there are, the closer some come by chance
BASE_PAIR_BUDGET = 2000
MAX_BRUTE_FORCE_PAIRS = 1_000_000  # pairs of codes that are quicker to compare than to sort
STABLE_BITS = 47  # the highest of a code
SORT_PASSES = 16
WINDOW = 12  # codes with the same key that each code is compared with
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def _iter_key_masks(key_bits: int) -> Iterator[np.uint64]:
    """Fixed choices among the steady bits, each at its own stride."""
    for sort_pass in range(SORT_PASSES):
        yield np.uint64(
            sum(1 << 63 - (sort_pass * 11 + bit * (sort_pass + 2)) % STABLE_BITS for bit in range(key_bits))
        )


def _find_pairs_under_mask(mask: np.uint64, codes: IntArray, is_new: BoolArray, max_distance: int) -> IntArray:
    """(2, n) rows of alike codes that agree on all bits of the mask, the lower row first."""
    keys = ((codes & mask) * _HASH_MULTIPLIER >> np.uint64(42)).view(np.int64)
    rows = np.arange(len(codes)) if is_new.all() else np.flatnonzero(np.isin(keys, keys[is_new], kind="table"))
    rows = np.sort(keys[rows] << 32 | rows) & 2**32 - 1
    ordered = codes[rows]
    pairs = []
    for gap in range(1, WINDOW + 1):
        indices = np.flatnonzero(np.bitwise_count(ordered[:-gap] ^ ordered[gap:]) <= max_distance)
        pairs.append([rows[indices], rows[indices + gap]])
    all_pairs = np.concatenate(pairs, axis=1)
    return np.array([np.minimum(*all_pairs), np.maximum(*all_pairs)])


def _keep_closest_pairs(
    pairs: np.ndarray, codes: IntArray, image_indices: np.ndarray, is_new: BoolArray
) -> tuple[IntArray, int]:
    """Return the distinct eligible pairs within the budget, and the largest Hamming distance that it allows."""
    first, second = pairs
    is_eligible = (image_indices[first] != image_indices[second]) & (is_new[first] | is_new[second])
    pair_keys = np.sort(first[is_eligible] << 32 | second[is_eligible])
    pair_keys = pair_keys[np.diff(pair_keys, prepend=-1) > 0]
    pairs = np.array([pair_keys >> 32, pair_keys & 2**32 - 1])
    distances = np.bitwise_count(codes[pairs[0]] ^ codes[pairs[1]])
    pair_budget = BASE_PAIR_BUDGET + MAX_PAIRS_PER_CODE * np.count_nonzero(is_new)
    counts = np.bincount(distances, minlength=MAX_HAMMING_DISTANCE + 1)[ALWAYS_KEPT_DISTANCE + 1 :]
    max_distance = ALWAYS_KEPT_DISTANCE + int(np.count_nonzero(counts.cumsum() <= pair_budget))
    return pairs[:, distances <= max_distance], max_distance


def find_similar_codes(codes: IntArray, image_indices: np.ndarray, is_new: BoolArray) -> IntArray:
    """The closest pairs of codes from different images, of which at least one is new.

    Args:
        codes: (n,) uint64.
        image_indices: (n,) the image of each.
        is_new: (n,) whether that image is new.

    Returns:
        (2, pairs) rows of `codes`, the lower row first.
    """
    new_rows = np.flatnonzero(is_new)
    if len(new_rows) * len(codes) <= MAX_BRUTE_FORCE_PAIRS:
        new_indices, other_rows = np.nonzero(np.bitwise_count(codes[new_rows, None] ^ codes) <= MAX_HAMMING_DISTANCE)
        return _keep_closest_pairs(np.sort([new_rows[new_indices], other_rows], axis=0), codes, image_indices, is_new)[
            0
        ]
    pairs = np.zeros((2, 0), np.int64)
    max_distance = MAX_HAMMING_DISTANCE
    for mask in _iter_key_masks(len(codes).bit_length() - 3):
        pairs = np.hstack([pairs, _find_pairs_under_mask(mask, codes, is_new, max_distance)])
        pairs, max_distance = _keep_closest_pairs(pairs, codes, image_indices, is_new)
    return pairs


VOTE_WINDOW = 5  # a pair of patches is compared with this many others of its two images, on either side
MAX_TURN_DIFFERENCE = 0.3  # the difference in rotation and zoom, as a share
MAX_POSITION_ERROR_PX = 4
MIN_LIKELY_SCORE = 30  # a score that unrelated film hardly ever reaches
MAX_PAIRINGS = 3  # for each pair of images


@dataclass(frozen=True, slots=True)
class PatchPairing:
    """The indices of two images, and of one patch in each."""

    first: int
    second: int
    first_patch: int
    second_patch: int
    is_likely: bool


def _score_patch_pairs(
    image_pairs: IntArray, distances: UInt8Array, centres: ComplexArray, axes: ComplexArray
) -> np.ndarray:
    """Return each pair's similarity, plus votes from the pairs of the same images that imply the same transform."""
    similarity = MAX_HAMMING_DISTANCE + 1.0 - distances
    scores = similarity.copy()
    turns = axes[1] / axes[0]
    for gap in range(1, VOTE_WINDOW + 1):
        earlier = np.flatnonzero(image_pairs[:-gap] == image_pairs[gap:])
        later = earlier + gap
        spans = centres[:, later] - centres[:, earlier]
        errors_px = np.abs(spans[0] * (turns[earlier] + turns[later]) / 2 - spans[1])
        is_consistent = errors_px < MAX_POSITION_ERROR_PX + MAX_TURN_DIFFERENCE / 2 * np.abs(spans[1])
        is_consistent &= np.abs(turns[later] / turns[earlier] - 1) < MAX_TURN_DIFFERENCE
        scores[earlier] += is_consistent * similarity[later] * 0.6
        scores[later] += is_consistent * similarity[earlier] * 0.6
    return scores


def iter_pairings(landmarks: list[Landmarks], is_new: BoolArray, only_with_old: bool = False) -> Iterator[PatchPairing]:
    """A few pairs of patches for each pair of images that may overlap, of which at least one is new.

    With `only_with_old`, exactly one is.
    """
    counts = np.array([len(entry.codes) for entry in landmarks])
    image_indices = np.repeat(np.arange(len(landmarks)), counts)
    codes = np.concatenate([entry.codes for entry in landmarks])
    rows = find_similar_codes(codes, is_new[image_indices] if only_with_old else image_indices, is_new[image_indices])
    image_pairs = image_indices[rows[0]] * len(landmarks) + image_indices[rows[1]]
    distances = np.bitwise_count(codes[rows[0]] ^ codes[rows[1]])
    order = np.argsort(image_pairs * 64 + distances, kind="stable")
    rows = rows[:, order]
    image_pairs = image_pairs[order]
    centres = np.concatenate([entry.patches.centres for entry in landmarks])
    axes = np.concatenate([entry.patches.axes for entry in landmarks])
    scores = _score_patch_pairs(image_pairs, distances[order], centres[rows], axes[rows])

    order = np.lexsort((-scores, image_pairs))
    best = order[np.arange(len(order)) - np.searchsorted(image_pairs, image_pairs) < MAX_PAIRINGS]
    patches = rows - (counts.cumsum() - counts)[image_indices[rows]]
    for pair in best[np.argsort(-scores[best], kind="stable")]:
        first, second = image_indices[rows[:, pair]].tolist()
        first_patch, second_patch = patches[:, pair].tolist()
        yield PatchPairing(first, second, first_patch, second_patch, scores[pair] >= MIN_LIKELY_SCORE)
