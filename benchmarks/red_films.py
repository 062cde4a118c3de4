"""Analysing fields as films, and printing their red-cell results. The benchmarks of red.py share this."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

import numpy as np
from common import gather, print_row, run_bloodfilm

import bloodfilm
from bloodfilm.domain import geometry
from bloodfilm.domain.conclusion import Conclusion
from bloodfilm.domain.counts import FlagLevel
from bloodfilm.domain.red_cell_report import (
    OBJECT_FINDINGS,
    RED_CELL_FINDINGS,
    RedReport,
)
from bloodfilm.red_cells import crops, observation
from bloodfilm.training.datasets.splits import compute_bucket

MODEL = bloodfilm.Model.load()
CONFIG = MODEL.card.red_cells
NAMES = np.array([*OBJECT_FINDINGS, "missed"])
FILM_FIELDS = 10  # of a film, where a dataset does not name its patients


@dataclass(frozen=True)
class Field:
    """An analysed image, and the rows of its objects in its film."""

    film: Conclusion
    rows: np.ndarray

    def find_red_cell(self, point: Sequence[float], reach_px: float) -> int:
        """Return the row of the red cell whose centre is nearest to `point` and within `reach_px`, or -1."""
        rows = self.rows[self.film.objects.has_finding(*RED_CELL_FINDINGS)[self.rows]]
        distances = np.linalg.norm(geometry.compute_centers(self.film.objects.detections.boxes[rows]) - point, axis=1)
        return rows[distances.argmin()] if len(rows) and distances.min() < reach_px else -1

    def get_finding_name(self, row: int) -> str:
        return NAMES[self.film.objects.findings[row] if row >= 0 else -1]


def get_split(name: str) -> str:
    return "val" if compute_bucket(name) < 50 else "test"


def load_films(directory: Path) -> dict[str, Conclusion]:
    conclusions = bloodfilm.load(directory / "out").analysis.conclusions
    return {film.specimen.name: film for film in conclusions.values()}


def analyze_films(
    paths_by_film: Mapping[str, Sequence[Path]], directory: Path
) -> tuple[dict[str, Conclusion], dict[Path, Field]]:
    """Analyse each film as one specimen. Return the conclusions by film, and the fields by source path."""
    if not (directory / "images").exists():
        for number, paths in enumerate(paths_by_film.values()):
            gather(list(paths), directory / "images" / f"film{number}")
    run_bloodfilm("analyze", directory / "images", "-o", directory / "out")
    specimens = load_films(directory)
    films = {}
    analysed_fields = {}
    for number, (name, paths) in enumerate(paths_by_film.items()):
        films[name] = film = specimens[f"film{number}"]
        keys = {int(Path(image_name).stem): key for key, image_name in film.image_names.items()}
        for index, path in enumerate(paths):
            rows = film.objects.detections.get_image_rows(keys.get(index, ""))
            analysed_fields[path] = Field(film, np.arange(rows.start, rows.stop))
    return films, analysed_fields


def split_into_films(name: str, paths: Iterable[Path], field_count: int = FILM_FIELDS) -> dict[str, tuple[Path, ...]]:
    return {f"{name} from {film[0].name}": film for film in batched(paths, field_count, strict=False)}


def classify_crops(pixels: np.ndarray) -> np.ndarray:
    """What the networks make of crops that are each centred on a red cell."""
    small = crops.pool_crops(pixels, CONFIG.crops)
    return observation.infer_records(
        MODEL,
        pixels,
        crops.estimate_film_colour(
            crops.measure_cell_colours(crops.compute_densities(small, crops.estimate_glass(small)))
        ),
    )


def list_alert_codes(red: RedReport) -> list[str]:
    return [flag.code for flag in red.flags if flag.level is FlagLevel.ALERT]


def print_films(films: Mapping[str, Conclusion]) -> None:
    for name, film in films.items():
        red = film.report.red
        print_row(
            f"{name}, {len(film.images)} fields",
            f"{red.assessed} of {red.red_cells} assessed",
            ", ".join(f"{row.finding} {row.percent.value:.1f}% {row.grade}" for row in red.graded),
            f"suspects {red.parasites.suspects} {' '.join(red.parasites.suggested_stages)}",
            f"platelets per 1,000 {red.platelets.per_1000_red.value:.0f}, clumps {red.platelets.clumps}",
            f"sickle cells {red['sickle_cell'].count}",
            f"alerts: {', '.join(list_alert_codes(red))}",
        )


def print_white_cells(title: str, films: Mapping[str, Conclusion]) -> None:
    cell_types = Counter(name for film in films.values() for name in film.cells.counted["cell_type"].tolist())
    blast_count = sum(film.cells.counted["possible_blast"].sum() for film in films.values())
    print_row(f"{title}, listed as white cells", dict(cell_types), f"possible blasts {blast_count}")
