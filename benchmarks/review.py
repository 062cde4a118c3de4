"""Review by groups, with a simulated reviewer who answers from the labels of `lld`.

Usage: python benchmarks/review.py DATA [OUT], where OUT is an existing analysis of `lld` with no corrections.
"""

import sys
import tempfile
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
from common import print_row, run_bloodfilm
from PIL import Image

from bloodfilm.app.api.catalog import LOW_CONFIDENCE_BELOW
from bloodfilm.domain.cells import Cells, ClassifierOutputs
from bloodfilm.domain.edits import Correction
from bloodfilm.domain.geometry import match_boxes
from bloodfilm.services.conclusion.specimen import conclude_all
from bloodfilm.services.conclusion.white_cells import apply_corrections
from bloodfilm.store.store import Store
from bloodfilm.white_cells.blasts import find_undecided_blasts
from bloodfilm.white_cells.grouping import compute_features, compute_outlier_scores, find_smaller_cluster, suggest_types

FIELD_PX = (960, 640)  # the published fields were squashed to a square
CLASS_INDICES = {
    "blast": (1, 2, 5, 6, 9),
    "neutrophil": (3,),
    "lymphocyte": (4, 7),
    "immature_granulocyte": (8, 11),
    "monocyte": (10,),
    "eosinophil": (12,),
    "basophil": (13,),
}
MIN_IOU = 0.3
MIN_ERRORS_TO_SPLIT = 6  # cells
MIN_GAIN = 2  # cells that an action on a group must correct
SHARE_TOLERANCE = 0.05


class SimulatedReview:
    """One film's review by the page's rules. A cell whose label is empty is grouped, but not scored."""

    def __init__(self, cells: Cells, outputs: ClassifierOutputs, labels: np.ndarray) -> None:
        self.cells = cells
        self.outputs = outputs
        self.labels = labels
        self.is_scored = labels != ""

    @property
    def is_wrong(self) -> np.ndarray:
        """An unidentified cell is wrong, whatever is suggested for it."""
        return self.is_scored & (self.cells["cell_type"] != self.labels)

    @property
    def blast_share_error(self) -> float:
        differences = (self.cells["cell_type"] == "blast").astype(int) - (self.labels == "blast")
        return abs(differences[self.is_scored].mean())

    def _type_cells(self, rows: np.ndarray, cell_type: str) -> None:
        corrections = [Correction(0, cell_id, {"cell_type": cell_type}) for cell_id in self.cells["cell_id"][rows]]
        self.cells = apply_corrections(self.cells, np.arange(len(self.cells)), corrections)

    def _select_targets(self, rows: np.ndarray, cell_type: str, suggestions: np.ndarray) -> np.ndarray:
        """Return the `rows` of a group that the page types as `cell_type`. See `partitionBuckets` in groups.js."""
        may_be_blast = find_undecided_blasts(self.cells) | (suggestions == "blast")
        if cell_type != "blast" and not may_be_blast[rows].all():
            rows = rows[~may_be_blast[rows]]
        types = self.cells["cell_type"]
        is_confident = ~may_be_blast & (suggestions == types) & (self.cells["confidence"] >= LOW_CONFIDENCE_BELOW)
        is_dissenter = is_confident & (types != cell_type)
        return rows[~is_dissenter[rows]] if cell_type in suggestions[rows] else rows

    def _review_groups(self) -> Iterator[None]:
        """Give each group the type that corrects most cells, if at least two. Split it if that would mistype many."""
        group_ids = self.cells["group_id"]
        features = compute_features(self.cells, self.outputs)
        queue = [np.flatnonzero(group_ids == group_id) for group_id in np.unique(group_ids)]
        while queue:
            rows = queue.pop(0)
            suggestions = suggest_types(self.cells, self.outputs)
            options = []
            for cell_type in sorted(set(self.labels[rows]) - {""}):
                targets = self._select_targets(rows, cell_type, suggestions)
                error_count = (self.is_scored & (self.labels != cell_type))[targets].sum()
                gains = self.is_wrong.astype(int) - (self.is_scored & (self.labels != cell_type))
                # Skipped cells take a second action, which is possible only after this one.
                gain = gains[targets].sum() + max(0, gains[np.setdiff1d(rows, targets)].sum())
                options.append((gain, error_count, cell_type, targets))
            if not options:
                continue
            gain, error_count, cell_type, targets = max(options, key=lambda option: option[0])
            wrong_count = error_count if gain >= MIN_GAIN else self.is_wrong[rows].sum()
            is_mixed = wrong_count >= max(MIN_ERRORS_TO_SPLIT, self.is_scored[targets].sum() / 4)
            if is_mixed and (is_detached := find_smaller_cluster(features[rows])).any():
                queue[:0] = [rows[is_detached], rows[~is_detached]]
                yield
            elif gain >= MIN_GAIN:
                self._type_cells(targets, cell_type)
                queue.insert(0, np.setdiff1d(rows, targets))
                yield

    def _correct_cells(self) -> Iterator[None]:
        """Correct one cell per action: errors that involve a blast first, and outliers first among those."""
        is_blast_error = (self.cells["cell_type"] == "blast") != (self.labels == "blast")
        outlier_scores = compute_outlier_scores(self.outputs.embeddings, self.cells["group_id"])
        order = np.lexsort([-outlier_scores, ~is_blast_error])
        for row in order[self.is_wrong[order]]:
            self._type_cells(np.array([row]), self.labels[row])
            yield

    def run(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the number of wrong cells and the error of the blast share, after 0, 1, 2 and more actions."""
        actions = chain([None], self._review_groups(), self._correct_cells())
        error_counts, share_errors = np.array([(self.is_wrong.sum(), self.blast_share_error) for _ in actions]).T
        return error_counts, share_errors


def print_results(reviews: list[SimulatedReview]) -> None:
    runs = [review.run() for review in reviews]
    cell_count = sum(review.is_scored.sum() for review in reviews)
    for action_count, target in {0: "", 8: "92%", 15: "96%"}.items():
        error_count = sum(counts[min(action_count, len(counts) - 1)] for counts, _ in runs)
        print_row(
            f"Of {cell_count:,} cells, right after {action_count} actions",
            f"{1 - error_count / cell_count:.1%}",
            target,
        )
    is_outside = [errors > SHARE_TOLERANCE for _, errors in runs]
    action_counts_by_criterion = {
        "is first": [mask.argmin() for mask in is_outside],
        "stays": [max(np.flatnonzero(mask) + 1, default=0) for mask in is_outside],  # opposite errors can cancel
    }
    for criterion, action_counts in action_counts_by_criterion.items():
        result = f"median {np.median(action_counts):.0f}, worst {max(action_counts)} of {len(runs)} patients"
        print_row(f"Actions until the blast share {criterion} within 5 points", result, "4; 12")


def load_labels(cells: Cells, label_directory: Path) -> np.ndarray:
    names = {index: name for name, indices in CLASS_INDICES.items() for index in indices}
    labels = np.full(len(cells), "", object)
    for image in set(cells["image"]):
        rows = np.flatnonzero(cells["image"] == image)
        lines = (label_directory / f"{Path(image).stem}.txt").read_text().splitlines()
        table = np.array([line.split()[:5] for line in lines if line.strip()], float).reshape(-1, 5)
        centres, half_sizes = table[:, 1:3] * FIELD_PX, table[:, 3:] * FIELD_PX / 2
        boxes = np.hstack([centres - half_sizes, centres + half_sizes])
        for cell_index, box_index in match_boxes(cells.boxes[rows], boxes, MIN_IOU):
            labels[rows[cell_index]] = names.get(int(table[box_index, 0]), "")
    return labels


def load_reviews(output_directory: Path, label_directory: Path) -> list[SimulatedReview]:
    with Store(output_directory) as store:
        conclusions = conclude_all(store).conclusions.values()
    return [
        SimulatedReview(
            cells := conclusion.cells.counted,
            conclusion.outputs.take(conclusion.cells["duplicate_of"] == ""),
            load_labels(cells, label_directory),
        )
        for conclusion in conclusions
    ]


def analyze_lld(data_directory: Path, work_directory: Path) -> Path:
    for path in (data_directory / "lld" / "images").iterdir():
        patient_directory = work_directory / "fields" / path.name.split("_")[0]
        patient_directory.mkdir(parents=True, exist_ok=True)
        Image.open(path).resize(FIELD_PX).save(patient_directory / f"{path.stem}.png", compress_level=1)
    run_bloodfilm("analyze", work_directory / "fields", "-o", work_directory / "out")
    return work_directory / "out"


if __name__ == "__main__":
    data_directory, *output_directories = map(Path, sys.argv[1:])
    with tempfile.TemporaryDirectory() as directory:
        output_directory = output_directories[0] if output_directories else analyze_lld(data_directory, Path(directory))
        print_results(load_reviews(output_directory, data_directory / "lld" / "labels"))
