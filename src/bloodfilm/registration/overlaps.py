"""The pairs of a specimen's images that overlap."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import lru_cache

import numpy as np

from bloodfilm.domain.arrays import BoolArray
from bloodfilm.registration.geometry import Overlap, Transform
from bloodfilm.registration.landmarks import Landmarks, MirroredLandmarks
from bloodfilm.registration.pairing import PatchPairing, iter_pairings
from bloodfilm.registration.verification import EdgeMaps, OverlapHypothesis, verify_overlap

MAX_FAILURES_PER_IMAGE = 24
SUFFICIENT_OVERLAP_COUNT = 8  # for one image; the rest follow from its neighbours'
EDGE_CACHE_SIZE = 256
# Low-scoring candidates are verified in descending order until the failure budget is spent.
FAILURES_PER_IMAGE = 4
BASE_FAILURE_BUDGET = 40
PATCHES_PER_FAILURE = 300
# Each overlap extends the budget; more so for small images, whose few patches give low scores.
FAILURES_PER_OVERLAP = 3
FAILURES_PER_SMALL_OVERLAP = 16
SMALL_IMAGE_PATCH_COUNT = 40


class _OverlapSearch:
    def __init__(self, landmarks: list[Landmarks]) -> None:
        self._get_edge_maps = lru_cache(EDGE_CACHE_SIZE)(lambda image: EdgeMaps(landmarks[image]))
        self._landmarks = landmarks
        self._links: dict[int, set[int]] = defaultdict(set)
        self._failures: Counter[int] = Counter()
        self._component_ids = np.arange(len(landmarks))  # equal for connected images

    def _are_connected(self, first: int, second: int) -> bool:
        return self._component_ids[first] == self._component_ids[second]

    def _is_resolved(self, first: int, second: int) -> bool:
        """Whether known overlaps imply the pair's transform, or both images have failed too often."""
        first_links = self._links[first]
        second_links = self._links[second]
        if second in first_links or not first_links.isdisjoint(second_links):
            return True
        if min(len(first_links), len(second_links)) >= SUFFICIENT_OVERLAP_COUNT and self._are_connected(first, second):
            return True
        return min(self._failures[first], self._failures[second]) >= MAX_FAILURES_PER_IMAGE

    def _verify_pairing(self, pairing: PatchPairing) -> Transform | None:
        first = self._get_edge_maps(pairing.first)
        second = self._get_edge_maps(pairing.second)
        hypothesis = OverlapHypothesis.from_patches(
            first.landmarks, second.landmarks, pairing.first_patch, pairing.second_patch
        )
        return verify_overlap(first, second, hypothesis)

    def verify_candidates(self, candidates: Iterable[PatchPairing], failure_budget: int) -> Iterator[Overlap]:
        for pairing in candidates:
            first = pairing.first
            second = pairing.second
            if failure_budget <= 0 and not pairing.is_likely:
                return
            if self._is_resolved(first, second):
                continue
            if transform := self._verify_pairing(pairing):
                self._component_ids[self._component_ids == self._component_ids[second]] = self._component_ids[first]
                self._links[first].add(second)
                self._links[second].add(first)
                is_small = min(len(self._landmarks[image].codes) for image in (first, second)) < SMALL_IMAGE_PATCH_COUNT
                failure_budget += FAILURES_PER_SMALL_OVERLAP if is_small else FAILURES_PER_OVERLAP
                yield Overlap(first, second, transform)
            else:
                self._failures.update((first, second))
                failure_budget -= not pairing.is_likely


def _find_unmirrored(landmarks: list[Landmarks], is_new: BoolArray) -> Iterator[Overlap]:
    patch_counts = [len(landmarks[image].codes) for image in np.flatnonzero(is_new)]
    failures = (
        min(FAILURES_PER_IMAGE * len(patch_counts), BASE_FAILURE_BUDGET) + sum(patch_counts) // PATCHES_PER_FAILURE
    )
    return _OverlapSearch(landmarks).verify_candidates(iter_pairings(landmarks, is_new), failures)


def _find_mirrored(contents: list[bytes], is_new: BoolArray, known: list[Overlap]) -> Iterator[Overlap]:
    """Yield the overlaps of the new images' mirror images with the others. Only likely pairs are tried."""
    images = [*range(len(contents)), *np.flatnonzero(is_new).tolist()]
    landmarks = [*map(Landmarks, contents), *(MirroredLandmarks(contents[image]) for image in images[len(contents) :])]
    joined = {frozenset((pair.first, pair.second)) for pair in known} | {frozenset([image]) for image in images}
    candidates = iter_pairings(landmarks, np.arange(len(images)) >= len(contents), only_with_old=True)
    unjoined = (pair for pair in candidates if frozenset((images[pair.first], images[pair.second])) not in joined)
    for pair in _OverlapSearch(landmarks).verify_candidates(unjoined, failure_budget=0):
        joined.add(frozenset((images[pair.first], images[pair.second])))
        yield Overlap(images[pair.first], images[pair.second], pair.transform)


def find_overlaps(landmarks: Mapping[int, bytes], new: Collection[int] | None = None) -> list[Overlap]:
    """Find the images that show some of the same film.

    Where many images show one place, enough pairs are given to join them all, and not every pair.

    Args:
        landmarks: What `pack_landmarks` gave, by image id.
        new: The images that have not been matched with the others yet; by default all.

    Returns:
        The overlaps that involve a new image.

    Example:
        find_overlaps({1: first_landmarks, 2: second_landmarks}, new={2})
    """
    new = set(landmarks if new is None else new)
    copies: dict[bytes, list[int]] = {}
    for image in sorted(landmarks, key=lambda image: (image in new, image)):
        if landmarks[image]:
            copies.setdefault(landmarks[image], []).append(image)
    overlaps = [
        Overlap(identical_ids[0], copy, Transform())
        for identical_ids in copies.values()
        for copy in identical_ids[1:]
        if copy in new
    ]
    # Sorted by content, so that neither the ids nor the order of arrival can change the result.
    contents = sorted(copies)
    images = [copies[content][0] for content in contents]
    is_new = np.array([image in new for image in images])
    if len(images) > 1 and is_new.any():
        pairs = list(_find_unmirrored([Landmarks(content) for content in contents], is_new))
        pairs += list(_find_mirrored(contents, is_new, pairs))
        overlaps += [Overlap(images[pair.first], images[pair.second], pair.transform) for pair in pairs]
    return overlaps
