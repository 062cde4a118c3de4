"""Drawn films, as a guard against false alerts. python benchmarks/films.py DATA WORK [SPLIT]

Each lab's cells are analysed once by the installed command, with defaults and no scale. WORK keeps those analyses,
so that a run with other rules takes a minute; empty it when the model changes. SPLIT is test, or val to choose on.
"""

import sys
from pathlib import Path

import labs
import numpy as np
import pandas as pd
from common import load_cell_table, print_row
from labs import LabelledLab

from bloodfilm.domain.counts import Differential
from bloodfilm.domain.priority import find_leading_flag
from bloodfilm.domain.vocabulary import MATURE

FILMS = 100
MAX_CELLS_PER_TYPE = 100
NORMAL = {"neutrophil": 60, "lymphocyte": 30, "monocyte": 6, "eosinophil": 3, "basophil": 1}
LYMPHOCYTOSIS = {"neutrophil": 15, "lymphocyte": 80, "monocyte": 3, "eosinophil": 1, "basophil": 1}
COMPOSITIONS = {
    "normal": NORMAL,
    "80% lymphocytes": LYMPHOCYTOSIS,
    "20% reactive lymphocytes": {"neutrophil": 35, "lymphocyte": 40, "reactive": 20, "monocyte": 5},
    "5 blasts added": NORMAL | {"blast": 5},
    "20 blasts added": NORMAL | {"blast": 20},
    "80% lymphocytes, 5 blasts added": LYMPHOCYTOSIS | {"blast": 5},
}


def format_percent(hits: list[bool] | np.ndarray) -> str:
    return f"{100 * np.mean(hits):.1f}" if len(hits) else ""


def sample_films(lab: LabelledLab, composition: dict[str, int]) -> list[Differential]:
    """Cells are drawn without replacement, unless the lab has too few of a type."""
    rng = np.random.default_rng(0)
    pools = [(lab.find_rows(name), number) for name, number in composition.items()]
    if not all(len(rows) for rows, _ in pools):
        return []
    draws = ([rng.choice(rows, number, replace=number > len(rows)) for rows, number in pools] for _ in range(FILMS))
    return [lab.count_film(np.concatenate(rows)) for rows in draws]


def report_films(name: str, lab: LabelledLab) -> None:
    for title, composition in COMPOSITIONS.items():
        if counts := sample_films(lab, composition):
            share = 100 * (composition["lymphocyte"] + composition.get("reactive", 0)) / sum(composition.values())
            print_row(
                name,
                title,
                format_percent([count.blast_alert for count in counts]),
                format_percent([bool(find_leading_flag(count.flags, count, has_red_cells=True)) for count in counts]),
                f"{np.mean([count.cells_to_check for count in counts]):.1f}",
                f"{np.mean([abs((count['lymphocyte'].value or 0) - share) for count in counts]):.1f}",
            )


def report_marks(name: str, lab: LabelledLab) -> None:
    as_mature = np.isin(lab.reported["cell_type"], MATURE)
    print_row(
        name,
        format_percent(lab.reported["possible_blast"][np.isin(lab.types, MATURE)]),
        format_percent(as_mature[lab.types == "blast"]),
        format_percent(as_mature[lab.types == "immature_granulocyte"]),
    )


def sample_cells(data_directory: Path, dataset: str, split: str) -> pd.DataFrame:
    table = load_cell_table(data_directory)
    table = table[(table.dataset == dataset) & (table.split == split) & table.cell_type.isin([*MATURE, "blast"])]
    return table.sample(frac=1, random_state=0).groupby("cell_type").head(MAX_CELLS_PER_TYPE)


def load_labs(data_directory: Path, work_directory: Path, split: str) -> dict[str, LabelledLab]:
    return {
        "PBC": labs.load_crop_lab(sample_cells(data_directory, "pbc", split), work_directory / f"pbc-{split}"),
        "Raabin": labs.load_crop_lab(sample_cells(data_directory, "raabin", split), work_directory / f"raabin-{split}"),
        "JHU": labs.load_crop_lab(sample_cells(data_directory, "jhu", split), work_directory / f"jhu-{split}"),
        "Phone": labs.load_phone_lab(data_directory, work_directory / "phone"),
    } | (
        {"Zheng": labs.load_crop_lab(sample_cells(data_directory, "zheng_jtsc", split), work_directory / "zheng")}
        if split == "test"
        else {}
    )


if __name__ == "__main__":
    by_name = load_labs(Path(sys.argv[1]), Path(sys.argv[2]), (*sys.argv, "test")[3])
    print_row("Lab", "Film", "Blast alert", "Above routine", "Cells to check", "Error of the lymphocyte share")
    for item in by_name.items():
        report_films(*item)
    print_row("Lab", "Mature cells marked", "Blasts reported as mature", "Immature granulocytes reported as mature")
    for item in by_name.items():
        report_marks(*item)
