"""Whether explanations point at the right part of the cell.

    python benchmarks/explaining.py DATA [SPLIT] [CELLS] [MODEL]

For each attribute: the share of its map that lies on the part that it is about, over that part's share of the crop.
The parts are the bundled model's outlines. A flat map scores 1. A map's peak is counted in every
cell, and again in those that have the attribute, since an absent feature has no location.
"""

import sys
from pathlib import Path

import pandas as pd
from common import load_cell_table, print_row

from bloodfilm.evaluation.labels.examples import Example
from bloodfilm.evaluation.masks import CYTOPLASM, NUCLEUS, crop_mask
from bloodfilm.evaluation.preparation import PredictionOptions, classify_located_cell, locate_example
from bloodfilm.explanation import attribution
from bloodfilm.inference.model import Model
from bloodfilm.white_cells.observation import compute_crop_window

PARTS = {
    "nucleus_shape": NUCLEUS,
    "chromatin_density": NUCLEUS,
    "granularity": CYTOPLASM,
    "granule_type": CYTOPLASM,
    "granule_colour": CYTOPLASM,
    "cytoplasm_vacuole": CYTOPLASM,
}


def measure_maps(path: Path, model: Model, bundled: Model) -> list[dict]:
    located = locate_example(Example(path.name, path=path), bundled, PredictionOptions())
    described = classify_located_cell(located, model)
    window = compute_crop_window(located.centre.box, located.centre.um_per_px, model.card.window_um)
    parts = crop_mask(classify_located_cell(located, bundled).to_image_mask(located.image), window, model.card.crop_px)
    top_values = attribution.get_top_values(described.output.probabilities, described.cell.best_guess)
    support = attribution.compute_attributions(model, described.pixels, top_values)
    # A map that is blank points at nothing, and scores 0.
    return [
        {
            "attribute": head,
            "enrichment": support[head][parts == part].mean() / (support[head].mean() + 1e-12),
            "peaks_on_nucleus": parts.flat[support[head].argmax()] == NUCLEUS,
            "is_present": top_values[head] not in ("no", "nil"),
        }
        for head, part in PARTS.items()
        if (parts == part).any()
    ]


def main(data_directory: str, split: str = "test", count: str = "40", directory: str | None = None) -> None:
    paths = (
        load_cell_table(Path(data_directory))
        .query("split == @split and granularity != ''")
        .path.sample(int(count), random_state=0)
    )
    model = Model.load(directory)
    bundled = Model.load()
    maps = pd.DataFrame(row for path in paths for row in measure_maps(Path(path), model, bundled))
    print_row("Attribute", "Part", "Mean", "Cells at 2 or more", "Peak on the nucleus", "where present")
    for head, rows in maps.groupby("attribute", sort=False):
        part = "nucleus" if PARTS[head] == NUCLEUS else "cytoplasm"
        masks = (rows.enrichment >= 2, rows.peaks_on_nucleus, rows.peaks_on_nucleus[rows.is_present])
        print_row(head, part, f"{rows.enrichment.mean():.1f}", *(f"{mask.mean():.0%} of {len(mask)}" for mask in masks))


if __name__ == "__main__":
    main(*sys.argv[1:])
