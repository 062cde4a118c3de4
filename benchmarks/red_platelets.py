"""The benchmarks of platelets and their clumps, which red.py runs."""

from collections import Counter, defaultdict
from pathlib import Path

import cv2
import numpy as np
from common import load_cell_table, print_row
from red_films import CONFIG, MODEL, NAMES, analyze_films, get_split, print_white_cells

from bloodfilm.detection import maps
from bloodfilm.domain import geometry
from bloodfilm.domain.objects import ContentClass, DetectionOrigin
from bloodfilm.domain.red_cell_report import (
    PLATELET_FINDINGS,
    RED_CELL_FINDINGS,
    Finding,
)
from bloodfilm.evaluation.labels import fields
from bloodfilm.red_cells import classification, crops, observation
from bloodfilm.training.bundled.cutouts import BACKGROUND_RGB
from bloodfilm.training.files import read_rgb
from bloodfilm.training.red_cells import bank, clump_examples

IML_UM_PER_PX = 0.098  # estimated from its red cells
FIELDS_PER_CLUMP = 4
CLUMP_CONTROLS_PER_TYPE = 2


def benchmark_counts(data_directory: Path, directory: Path, split: str) -> None:
    labelled = fields.read_txl_pbc(data_directory, split)
    (film,) = analyze_films({"txl_pbc": [field.path for field in labelled]}, directory)[0].values()
    objects = film.objects
    kinds = np.concatenate([field.truth.kinds for field in labelled])
    for name, kind, findings in (
        ("red cells", maps.RED, RED_CELL_FINDINGS),
        ("platelets", maps.PLATELET, PLATELET_FINDINGS),
    ):
        detected = objects.has_finding(*findings).sum()
        boxed = (kinds == kind).sum()
        print_row(f"TXL-PBC {name}", f"{detected} for {boxed}", f"{100 * (detected / boxed - 1):+.1f}%")


def benchmark_giants(data_directory: Path, directory: Path, split: str) -> None:
    """JHU's giant platelets lie at the centres of small fields of blood. Many with that label are nuclei or debris."""
    table = load_cell_table(data_directory).query("dataset == 'jhu' and split == @split")
    paths = [Path(path) for path in table.path if "Giant thrombocyte" in path]
    films, analysed_fields = analyze_films({"jhu": paths}, directory)
    names = []
    for path, field in analysed_fields.items():
        centre = np.array(cv2.imread(path).shape[1::-1]) / 2
        centres = geometry.compute_centers(field.film.objects.detections.boxes[field.rows])
        nearest = field.rows[np.linalg.norm(centres - centre, axis=1).argmin()] if len(field.rows) else -1
        names.append(str(field.get_finding_name(nearest)))
    print_row(f"JHU, {len(paths)} labelled giant platelets", dict(Counter(names)))
    print_white_cells("JHU", films)


def benchmark_clumps(data_directory: Path, directory: Path, split: str) -> None:
    """Erlangen's crops show no field, so each clump is pasted at its true size into the centres of IML's fields.

    Other Erlangen objects are pasted in the same way as controls, since the seam alone must not give a clump.
    """
    table = clump_examples.list_erlangen_crops(data_directory, split)
    clumps = table[table.is_clump]
    controls = table[~table.is_clump].groupby("cell_type").head(CLUMP_CONTROLS_PER_TYPE)
    rows = [*clumps.itertuples()] * FIELDS_PER_CLUMP + [*controls.itertuples()]
    hosts = [path for path in sorted(data_directory.glob("iml_malaria/*/*.JPG")) if get_split(path.name) == split]
    paths = [directory / "pasted" / f"{index}.png" for index in range(len(rows))]
    paths[0].parent.mkdir(parents=True, exist_ok=True)
    for index, (row, host, path) in enumerate(zip(rows, hosts[: len(rows)], paths, strict=True)):
        pixels = read_rgb(host)
        cutout = clump_examples.load_cutout(data_directory / row.path)
        centre = np.array(pixels.shape[1::-1]) / 2
        pixels = clump_examples.paste_cutout(
            pixels, cutout, row.side_um / IML_UM_PER_PX, centre, 90 * (index // len(clumps))
        )
        cv2.imwrite(path, pixels[..., ::-1])
    _, analysed_fields = analyze_films({path.stem: [path] for path in paths}, directory)
    hits = defaultdict(list)
    for row, field in zip(rows, analysed_fields.values(), strict=True):
        objects = field.film.objects
        offsets = (
            geometry.compute_centers(objects.detections.boxes[objects.has_finding(Finding.PLATELET_CLUMP)]) - centre
        )
        hits[row].append((np.linalg.norm(offsets, axis=1) * IML_UM_PER_PX < row.side_um / 2).any())
    for title, is_clump in (("Erlangen clumps, pasted", True), ("Erlangen controls, pasted", False)):
        results = [found for row, found in hits.items() if row.is_clump == is_clump]
        print_row(title, f"reported as clumps {np.sum(results)} of {np.size(results)}")
    print_row(
        "By clump", ", ".join(f"{row.side_um:.0f} µm {sum(found)}" for row, found in hits.items() if row.is_clump)
    )


def benchmark_erlangen(data_directory: Path, directory: Path, split: str) -> None:
    """Each crop is laid on even glass and given to the networks as a white-cell candidate."""
    cells = bank.load_erlangen_cutouts(data_directory, split)
    light = np.add(BACKGROUND_RGB, crops.LOG_OFFSET) * np.exp(-cells["density"].astype(np.float32)) - crops.LOG_OFFSET
    pixels = np.clip(light[:, bank.MARGIN : -bank.MARGIN, bank.MARGIN : -bank.MARGIN], 0, 255).astype(np.uint8)
    records = observation.infer_records(MODEL, pixels, crops.USUAL_RED_CELL, DetectionOrigin.WHITE_CELL)
    records["box"] = 10 * np.arange(len(records))[:, None]
    findings, _ = classification.classify_without_context(records, CONFIG)
    is_dropped = classification.find_non_white_boxes(
        records, records["box"], np.zeros(len(records), bool), CONFIG.stain
    )
    for content in np.unique(cells["content"]):
        rows = cells["content"] == content
        counts = dict(Counter(NAMES[findings[rows]].tolist()))
        print_row(f"Erlangen {ContentClass(content).name.lower()}", counts, f"not white: {is_dropped[rows].sum()}")
    is_giant = (cells["content"] == ContentClass.PLATELET) & (cells["diameter_um"] >= classification.GIANT_UM)
    print_row("Erlangen platelets whose box is giant", dict(Counter(NAMES[findings[is_giant]].tolist())))
