"""The attributes in two labs that no model learns from, and whether their disagreement with the type finds errors.

    python benchmarks/attributes.py DATA LLD_OUT PHONE_OUT

The last two are the analyses that patients.py leaves in WORK/lld/out and WORK/phone/out.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from common import print_row
from labs import PHONE_TYPES
from patients import LLD_TYPES, MAX_CENTRE_OFFSET
from sklearn.metrics import roc_auc_score

from bloodfilm.white_cells.reasoning import TypeReasoning

# The manifest does not document its codes. These were inferred from the images and from each code's cell types.
LLD_CODES = {
    "cell_size": ("Cell_Size", {0: "small", 2: "big"}),  # 1 is a medium size, which WBCAtt lacks
    "chromatin_density": ("Nuclear_Chromatin", {0: "loosely", 1: "densely"}),
    "cytoplasm_vacuole": ("Cytoplasmic_Vacuoles", {0: "no", 1: "yes"}),
    "nuclear_cytoplasmic_ratio": ("Cytoplasm", {0: "high", 1: "low"}),  # scanty or abundant cytoplasm
}
GRANULOCYTES = ("neutrophil", "eosinophil", "basophil")
# By attribute, the value that each type implies.
IMPLIED_VALUES = {
    "chromatin_density": dict.fromkeys((*GRANULOCYTES, "lymphocyte"), "densely") | {"blast": "loosely"},
    "granularity": dict.fromkeys((*GRANULOCYTES, "immature_granulocyte"), "yes") | {"lymphocyte": "no"},
    "granule_type": {"neutrophil": "small", "eosinophil": "round", "basophil": "coarse"},
    "granule_colour": {"neutrophil": "pink", "eosinophil": "red", "basophil": "purple"},
    "nuclear_cytoplasmic_ratio": dict.fromkeys(("neutrophil", "eosinophil", "monocyte"), "low"),
}
MIN_CONFIDENCE = 0.8  # the gallery shows cells below it first


def join_cells(boxes: pd.DataFrame, output_directory: Path) -> pd.DataFrame:
    """Return the `boxes` that were detected, with the columns of cells.csv. A box's coordinates are relative."""
    cells = pd.read_csv(output_directory / "cells.csv", keep_default_na=False)
    images = pd.read_csv(output_directory / "images.csv", usecols=["specimen", "image", "width", "height"])
    sizes = cells[["specimen", "image"]].merge(images, how="left")[["width", "height"]]
    centres = (cells[["x", "y"]].to_numpy() + cells[["width", "height"]].to_numpy() / 2) / sizes.to_numpy()
    cells[["centre_x", "centre_y"]] = centres
    stems = cells.image.map(lambda name: Path(name).stem)
    cells["key"] = stems if cells.specimen.nunique() == 1 else cells.specimen + "/" + stems
    pairs = boxes.reset_index(drop=True).reset_index(names="box").merge(cells, on="key", suffixes=("_box", ""))
    pairs["offset"] = np.maximum(
        abs(pairs.centre_x - pairs.x_box) / pairs.w, abs(pairs.centre_y - pairs.y_box) / pairs.h
    )
    return pairs[pairs.offset < MAX_CENTRE_OFFSET].sort_values("offset").drop_duplicates("box")


def load_lld_cells(data_directory: Path, output_directory: Path) -> pd.DataFrame:
    boxes = pd.read_csv(data_directory / "lld" / "celltype_manifest.csv").query("class_id > 0")
    boxes["key"] = "P" + boxes.image.str.replace(r".*/(\d+)_(\d+)_.*", r"\1/\2", regex=True)
    return join_cells(boxes.assign(label=np.array(LLD_TYPES)[boxes.class_id]), output_directory)


def load_phone_cells(data_directory: Path, output_directory: Path) -> pd.DataFrame:
    rows = [
        (path.stem, PHONE_TYPES[int(code)], *box)
        for path in sorted((data_directory / "phone" / "labels").glob("*.txt"))
        for code, *box in np.loadtxt(path, ndmin=2)
    ]
    return join_cells(pd.DataFrame(rows, columns=["key", "label", "x", "y", "w", "h"]), output_directory)


def print_recalls(lab: str, attribute: str, expected: pd.Series, cells: pd.DataFrame) -> None:
    is_correct = (cells[attribute] == expected)[expected.notna() & (cells[attribute] != "")]
    recalls = (f"{value} {hits.mean():.0%} of {len(hits)}" for value, hits in is_correct.groupby(expected))
    print_row(lab, attribute, *recalls)


def print_disagreement(lab: str, cells: pd.DataFrame) -> None:
    reasonings = [TypeReasoning.from_row(row) for row in cells.to_dict("records")]
    disagrees = np.array([reasoning.disagrees for reasoning in reasonings])
    is_wrong = (cells.best_guess != cells.label).to_numpy()
    confidence = cells.confidence.to_numpy(float)
    for title, rows in (("all cells", confidence >= 0), ("confident cells", confidence >= MIN_CONFIDENCE)):
        groups = {"disagree": rows & disagrees, "agree": rows & ~disagrees}
        print_row(
            lab, title, *(f"{name}: {is_wrong[mask].mean():.0%} wrong of {mask.sum()}" for name, mask in groups.items())
        )
    orders = {"confidence": -confidence, "disagreement, then confidence": disagrees - confidence}
    print_row(
        lab, "AUC for errors", *(f"{name} {roc_auc_score(is_wrong, order):.2f}" for name, order in orders.items())
    )


def main(data_directory: Path, lld_output: Path, phone_output: Path) -> None:
    lld = load_lld_cells(data_directory, lld_output)
    for attribute, (column, values) in LLD_CODES.items():
        print_recalls("lld", attribute, lld[column].map(values), lld)
    print_row("lld", "medium cells called big", f"{(lld.cell_size[lld.Cell_Size == 1] == 'big').mean():.0%}")
    print_disagreement("lld", lld)
    phone = load_phone_cells(data_directory, phone_output)
    for attribute, values in IMPLIED_VALUES.items():
        print_recalls("phone", attribute, phone.label.map(values), phone)
    print_disagreement("phone", phone)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
