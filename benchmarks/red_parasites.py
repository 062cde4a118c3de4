"""The benchmarks of parasites, which red.py runs."""

import json
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
from common import print_row
from red_films import (
    CONFIG,
    Field,
    analyze_films,
    classify_crops,
    get_split,
    list_alert_codes,
    print_films,
    print_white_cells,
    split_into_films,
)

from bloodfilm.domain.assessment import PARASITE_STAGES
from bloodfilm.domain.conclusion import Conclusion
from bloodfilm.domain.objects import ContentClass
from bloodfilm.domain.red_cell_report import (
    RED_CELL_FINDINGS,
    ParasiteState,
)
from bloodfilm.evaluation.metrics import estimate_proportion, format_score
from bloodfilm.red_cells import classification, crops
from bloodfilm.training.red_cells import bank, patient_fields


def get_suspect_mask(film: Conclusion) -> np.ndarray:
    return film.objects.has_parasite_state(ParasiteState.SUSPECTED)


def benchmark_mp_idb(data_directory: Path, directory: Path, split: str) -> None:
    """Always the test slides, since the set has no val split. A parasite counts if a suspect's box contains it."""
    paths = defaultdict(list)
    for path in patient_fields.list_mp_idb_fields(data_directory, "test"):
        paths[f"{path.parts[-3]} {path.name.split('-')[0]}"].append(path)
    films, analysed_fields = analyze_films(paths, directory)
    print_films(films)
    for name, film in films.items():
        is_found = []
        for path in paths[name]:
            rows = analysed_fields[path].rows
            boxes = film.objects.detections.boxes[rows[get_suspect_mask(film)[rows]]]
            for point in patient_fields.read_parasite_points(path):
                is_found.append(((boxes[:, :2] <= point) & (point <= boxes[:, 2:])).all(axis=1).any())
        stage_letters = Counter(letter for path in paths[name] for letter in path.stem if letter.isalpha())
        print_row(name, f"{sum(is_found)} of {len(is_found)} parasites within suspects", dict(stage_letters))
    print_white_cells("MP-IDB", films)


def is_thin_tail(field: Field) -> bool:
    """Whether the field's median red cell has no clear central pallor."""
    rows = field.rows[field.film.objects.has_finding(*RED_CELL_FINDINGS)[field.rows]]
    pallors = field.film.objects.detections.records["pallor"][rows]
    return bool(len(rows) and np.median(pallors) < classification.CLEAR_PALLOR)


def benchmark_iml(data_directory: Path, directory: Path, split: str) -> None:
    """An infected cell that was not found counts as missed."""
    annotations = json.loads((data_directory / "iml_malaria" / "annotations.json").read_text())
    cells_by_path = {
        data_directory / "iml_malaria" / "IML_Malaria" / field["image_name"]: field["objects"]
        for field in annotations
        if get_split(field["image_name"]) == split
    }
    films, analysed_fields = analyze_films(split_into_films("IML", sorted(cells_by_path)), directory)
    is_found = []
    stage_pairs = Counter()
    other_count = 0
    for path, field in analysed_fields.items():
        is_suspect = np.append(get_suspect_mask(field.film), False)
        is_other = is_suspect & np.append(field.film.objects.counted, False)
        for cell in cells_by_path[path]:
            if cell["type"] == "red blood cell":
                continue
            x, y, width, height = (float(cell["bbox"][key]) for key in "xywh")
            row = field.find_red_cell((x + width / 2, y + height / 2), width / 2)
            is_other[row] = False
            is_found += [is_suspect[row]] * (cell["type"] in PARASITE_STAGES)
            if is_suspect[row] and cell["type"] in PARASITE_STAGES:
                stages = field.film.objects.detections.records["stages"][row]
                stage_pairs[cell["type"], list(PARASITE_STAGES)[stages.argmax()]] += 1
        other_count += is_other[field.rows].sum()
    red_count = sum(film.report.red.red_cells for film in films.values())
    alert_count = sum("parasites_suspected" in list_alert_codes(film.report.red) for film in films.values())
    print_row(
        f"IML, {len(is_found)} infected of {red_count}",
        f"among the suspects {format_score(estimate_proportion(np.array(is_found)))}",
        f"other suspects per 1,000 {1000 * other_count / red_count:.1f}",
        f"alert in {alert_count} of {len(films)} films",
    )
    print_row("IML, labelled and suggested stage", dict(sorted(stage_pairs.items())))
    print_white_cells("IML", films)
    tail_count = sum(is_thin_tail(field) for field in analysed_fields.values())
    grades = Counter(str(row.finding) for film in films.values() for row in film.report.red.graded)
    print_row(f"IML, {tail_count} of {len(analysed_fields)} fields without pallor", f"films graded {dict(grades)}")


def benchmark_nih(data_directory: Path, directory: Path, split: str) -> None:
    """The set's cells are cut out on black, so each is laid on even glass."""
    cells = bank.load_nih_cells(data_directory, split)
    glass = np.minimum(
        255, (cells["pixels"][:, :1, :1] + np.float32(crops.LOG_OFFSET)) * np.exp(bank.NIH_RED_CELL) - crops.LOG_OFFSET
    )
    pixels = glass + cells["mask"][..., None] / np.float32(255) * (cells["pixels"] - glass)
    probabilities = classify_crops(pixels.astype(np.uint8))["contents"][:, ContentClass.INFECTED]
    is_correct = (probabilities >= 0.5) == cells["infected"]
    is_suspect = probabilities >= CONFIG.stain.suspect_probability
    print_row(
        f"NIH, {len(cells)} cells",
        f"accuracy {format_score(estimate_proportion(is_correct))}",
        f"infected among the suspects {format_score(estimate_proportion(is_suspect[cells['infected']]))}",
    )
