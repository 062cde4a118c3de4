"""How much `annotate` labels, and how rightly, through the command.

    python benchmarks/annotating.py DATA WORK [TASK ...]

raabin: Raabin's types, with the published labels as a person's answers to the queue. wbcatt: one round without answers.
other-labs: the labels that are given, before any answer, on other labs' images.
"""

import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

import pandas as pd
from common import gather, load_cell_table, print_row, run_bloodfilm

from bloodfilm.domain.vocabulary import ATTRIBUTES
from bloodfilm.evaluation.metrics import estimate_proportion, format_score

RAABIN_CELL_COUNT = 450
ANSWER_COUNT = 100
WBCATT_CELL_COUNT = 100
CELLS_PER_LAB = 20


def run_round(directory: Path, *options: object) -> pd.DataFrame:
    """Return labels.csv, in the order of the images' numbers."""
    run_bloodfilm("annotate", directory / "crops", "-o", directory / "labels", *options)
    return pd.read_csv(directory / "labels" / "labels.csv", keep_default_na=False).sort_values("img_name")


def format_share(mask: Iterable[bool]) -> str:
    return format_score(estimate_proportion(list(mask)))


def measure_raabin(table: pd.DataFrame, directory: Path) -> None:
    """The first round has only a random batch of the images, which the queue then holds whole."""
    cells = table.query("dataset == 'raabin'").head(RAABIN_CELL_COUNT)
    gather(list(cells.path[:ANSWER_COUNT]), directory / "crops")
    sheet = run_round(directory, "--only", "cell_type", "--queue", ANSWER_COUNT)
    print_row("Raabin, before any answer", f"filled {(sheet.label != '').sum()}", f"queued {sheet.in_queue.sum()}")
    sheet["label"] = cells.cell_type.to_numpy()[:ANSWER_COUNT]
    sheet.to_csv(directory / "labels" / "labels.csv", index=False)
    shutil.rmtree(directory / "crops")
    shutil.rmtree(directory / "labels" / "review")
    gather(list(cells.path), directory / "crops")
    sheet = run_round(directory, "--only", "cell_type", "--queue", 0).assign(expected=cells.cell_type.to_numpy())
    unanswered = sheet[sheet.label_source != "person"]
    filled = unanswered[unanswered.label_source == "model"]
    print_row(
        f"Raabin, after {len(sheet) - len(unanswered)} answers",
        f"filled {format_share(unanswered.label_source == 'model')} of {len(unanswered)}",
        f"right {format_share(filled.label.str.lower() == filled.expected)}",
    )


def measure_wbcatt(table: pd.DataFrame, directory: Path) -> None:
    cells = table.query("granularity != ''").head(WBCATT_CELL_COUNT)
    gather(list(cells.path), directory / "crops")
    given = run_round(directory, "--queue", 0)[list(ATTRIBUTES)].to_numpy()
    is_correct = (given == cells[list(ATTRIBUTES)].to_numpy())[given != ""]
    print_row("WBCAtt", f"filled {format_share((given != '').ravel())}", f"right {format_share(is_correct)}")


def measure_other_labs(table: pd.DataFrame, directory: Path) -> None:
    for lab in ("jhu", "munich", "bccd"):
        gather(list(table[table.dataset == lab].path.head(CELLS_PER_LAB)), directory / lab / "crops")
        sources = run_round(directory / lab, "--queue", 0).filter(like="_source")
        print_row(lab, f"{(sources == 'model').to_numpy().sum()} labels by the model")


TASKS = {"raabin": measure_raabin, "wbcatt": measure_wbcatt, "other-labs": measure_other_labs}

if __name__ == "__main__":
    test_cells = load_cell_table(Path(sys.argv[1])).query("split == 'test'").sample(frac=1, random_state=0)
    for task in sys.argv[3:] or TASKS:
        TASKS[task](test_cells, Path(sys.argv[2]) / task)
