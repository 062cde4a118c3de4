"""Verification and refinement of a hypothesised overlap, by correlating the film around the cells."""

import math
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from bloodfilm.domain.arrays import ComplexArray, FloatArray
from bloodfilm.registration import patches
from bloodfilm.registration.geometry import Transform
from bloodfilm.registration.landmarks import RIM_INSET_PX, Landmarks
from bloodfilm.registration.patches import compute_edges

INITIAL_WINDOW_PX = 40  # of the sketch: the window in which a guess is first aligned
WINDOW_PX = 96  # the window that is judged. A lens bends a wider piece too much for one transform.
MIN_SHARED_PX = 100
MAX_ZOOM = 2.5  # between two sketches, whose scales are only estimates
# The correlation that each further step of alignment requires.
MIN_STEP_CORRELATIONS = (0.2, 0.35, 0.45, 0.5, 0.55, 0.6, 0.6, 0.6)
CONVERGENCE_PX = 0.15
MAX_CELL_ERROR_PX = 2.5
MIN_FITTED_CELLS = 12  # cells
# (correlation, evidence) pairs: a high correlation suffices over a small area, and a lower one over a large area.
ACCEPTANCE_THRESHOLDS = ((0.82, 21), (0.65, 34))
SURROUNDINGS_THRESHOLD = (0.6, 7)


@dataclass(frozen=True)
class OverlapHypothesis:
    """A candidate transform between two sketches, valid around `centre` in the first."""

    transform: Transform
    centre: complex

    @classmethod
    def from_patches(
        cls, first: Landmarks, second: Landmarks, first_patch: int, second_patch: int
    ) -> OverlapHypothesis:
        centre = complex(first.patches.centres[first_patch])
        turn = complex(second.patches.axes[second_patch] / first.patches.axes[first_patch])
        return cls(Transform(turn, complex(second.patches.centres[second_patch]) - turn * centre), centre)


@dataclass(frozen=True)
class EdgeAgreement:
    correlation: float  # of the edges in the two images
    edge_px: float  # how much of the compared film has edges

    @classmethod
    def from_edges(cls, reference: FloatArray, other: FloatArray) -> EdgeAgreement:
        products = reference * other
        norm = math.sqrt((reference @ reference) * (other @ other)) + 1e-9
        return cls(float(products.sum()) / norm, float(np.abs(products).sum() ** 2 / (products @ products + 1e-9)))

    @property
    def evidence(self) -> float:
        """Roughly, in standard errors from unrelated film."""
        return math.atanh(min(max(self.correlation, 0), 0.98)) * math.sqrt(self.edge_px)

    def exceeds(self, correlation: float, evidence: float) -> bool:
        return self.correlation >= correlation and self.evidence >= evidence


class EdgeMaps:
    """An image's landmarks, with lazily computed edge maps."""

    def __init__(self, landmarks: Landmarks) -> None:
        self.landmarks = landmarks

    @cached_property
    def edges(self) -> FloatArray:
        """The sketch's edges; NaN on the rim and the border."""
        edges = compute_edges(self.landmarks.decode_sketch())
        outline = self.landmarks.outline
        if outline is not None:
            edges[patches.create_film_mask(outline, edges.shape, RIM_INSET_PX + 1) == 0] = np.nan
        edges[0] = edges[-1] = edges[:, 0] = edges[:, -1] = np.nan
        return edges

    @cached_property
    def edges_around_white_cells(self) -> FloatArray:
        edges = self.edges.copy()
        for centre, diameter in zip(self.landmarks.white_cells, self.landmarks.white_diameters, strict=True):
            cv2.circle(edges, (round(centre.real), round(centre.imag)), round(diameter / 2 + 1), np.nan, -1)
        return edges


class _AlignmentWindow:
    """A square of one sketch's edges, to lay another's over."""

    def __init__(self, edges: FloatArray, centre: complex, side_px: int) -> None:
        height, width = edges.shape
        left = max(0, min(round(centre.real) - side_px // 2, width - side_px))
        top = max(0, min(round(centre.imag) - side_px // 2, height - side_px))
        self._corner = Transform(1, complex(left, top))
        self._reference = edges[top : top + side_px, left : left + side_px]

    def _warp_edges(self, edges: FloatArray, transform: Transform) -> tuple[FloatArray, FloatArray]:
        matrix = self._corner.compose(transform).to_matrix()
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        other = cv2.warpAffine(edges, matrix, self._reference.shape[::-1], flags=flags, borderValue=np.nan)
        return self._reference.ravel(), other.ravel()

    def measure_agreement(self, edges: FloatArray, transform: Transform) -> EdgeAgreement:
        reference, other = self._warp_edges(edges, transform)
        shared = np.isfinite(reference + other)
        return EdgeAgreement.from_edges(reference[shared], other[shared])

    @cached_property
    def _jacobian(self) -> FloatArray:
        """(4, pixels): how the edges change with a shift right, a shift down, a zoom and a rotation."""
        x_gradient, y_gradient = (
            cv2.Sobel(self._reference, cv2.CV_32F, *order, ksize=1, scale=0.5) for order in ((1, 0), (0, 1))
        )
        y = np.arange(len(x_gradient), dtype=np.float32)[:, None]
        x = np.arange(x_gradient.shape[1], dtype=np.float32)
        jacobian = np.array(
            [x_gradient, y_gradient, x * x_gradient + y * y_gradient, x * y_gradient - y * x_gradient]
        ).reshape(4, -1)
        jacobian[np.isnan(jacobian)] = 0
        return jacobian

    def align(self, edges: FloatArray, transform: Transform) -> Transform | None:
        """Return `transform` refined by Gauss-Newton steps, or None once the correlation is below a step's minimum."""
        for min_correlation in MIN_STEP_CORRELATIONS:
            reference, other = self._warp_edges(edges, transform)
            shared = np.flatnonzero(np.isfinite(reference + other))
            reference = reference.take(shared)
            other = other.take(shared)
            if len(shared) < MIN_SHARED_PX or reference @ other <= min_correlation * math.sqrt(
                reference @ reference * (other @ other)
            ):
                return None
            jacobian = self._jacobian.take(shared, axis=1)
            errors = other * (reference @ reference / (reference @ other)) - reference
            right, down, zoom, angle = cv2.solve(jacobian @ jacobian.T, jacobian @ errors[:, None])[1].ravel().tolist()
            step = Transform(complex(1 + zoom, angle), complex(right, down))
            transform = self._corner.invert().compose(step.invert()).compose(self._corner).compose(transform)
            if not 1 / MAX_ZOOM < transform.zoom < MAX_ZOOM:
                return None
            if abs(step.shift) + abs(step.turn - 1) * len(self._reference) < CONVERGENCE_PX:
                break
        return transform


def _refit_transform(
    first: ComplexArray, second: ComplexArray, hypothesis: Transform, centre: complex, radius_px: float
) -> Transform:
    """Return `hypothesis` refitted to the cells within `radius_px` of `centre` that it already maps close to a cell."""
    source_cells = first[np.abs(first - centre) < radius_px]
    source_cells = source_cells[:: 1 + len(source_cells) // 128]
    target_cells = second[
        np.abs(second - (hypothesis.turn * centre + hypothesis.shift)) < radius_px * hypothesis.zoom + MAX_CELL_ERROR_PX
    ]
    if min(len(source_cells), len(target_cells)) < MIN_FITTED_CELLS:
        return hypothesis
    distances = np.abs(hypothesis(source_cells)[:, None] - target_cells)
    is_close = distances.min(axis=1) < MAX_CELL_ERROR_PX
    if np.count_nonzero(is_close) < MIN_FITTED_CELLS:
        return hypothesis
    return Transform.from_point_pairs(source_cells[is_close], target_cells[distances.argmin(axis=1)[is_close]])


def verify_overlap(first: EdgeMaps, second: EdgeMaps, hypothesis: OverlapHypothesis) -> Transform | None:
    """From the first image's pixels to the second's, if both show the same film where the guess says.

    The film must agree with the white cells left out too, so that cells which look alike are no reason to match.
    """
    window = _AlignmentWindow(first.edges, hypothesis.centre, WINDOW_PX)
    transform = _AlignmentWindow(first.edges, hypothesis.centre, INITIAL_WINDOW_PX).align(
        second.edges, hypothesis.transform
    )
    transform = transform and window.align(second.edges, transform)
    if transform is None:
        return None
    window_agreement = window.measure_agreement(second.edges, transform)
    if not any(window_agreement.exceeds(*level) for level in ACCEPTANCE_THRESHOLDS):
        return None
    if not window.measure_agreement(second.edges_around_white_cells, transform).exceeds(*SURROUNDINGS_THRESHOLD):
        return None
    radius_px = 0.7 * WINDOW_PX
    while radius_px < max(first.edges.shape):
        radius_px *= 2.5
        transform = _refit_transform(
            first.landmarks.cells, second.landmarks.cells, transform, hypothesis.centre, radius_px
        )
    return first.landmarks.to_image.invert().compose(transform).compose(second.landmarks.to_image)
