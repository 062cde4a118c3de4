"""The published methods and their ablations, each beside a control with the same data and time.

    python benchmarks/papers.py DATA WORK [--short] [TASK ...]

A killed run goes on from WORK, and finished models there are not trained again.
"""

import argparse
import random
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
from common import load_cell_table, print_row

from bloodfilm.evaluation.labels import reader
from bloodfilm.evaluation.labels.examples import Example
from bloodfilm.evaluation.preparation import Degradation, PredictionOptions
from bloodfilm.training import comparison_runner, methods
from bloodfilm.training.crops import HALF_RESOLUTION, NOISY
from bloodfilm.training.job import TrainingJob, build_recipe

SHORT_PX = 96
SHORT_CELLS = {"train": 1500, "val": 100, "test": 1000}


@dataclass(frozen=True)
class ComparisonTask:
    cells: str
    methods: tuple[str, ...]
    short_steps: int
    settings: dict[str, str] = field(default_factory=dict)
    first_stage: str = ""
    degradations: dict[str, Degradation] = field(default_factory=lambda: {"": Degradation()})


TASKS = {
    "poor-images": ComparisonTask(
        "pbc", ("two-dcnn",), 300, degradations={", half resolution": HALF_RESOLUTION, ", noise": NOISY}
    ),
    "bccd-score-map": ComparisonTask("bccd", ("drfa-net",), 120, first_stage="bcisc"),
    "candidate-sets": ComparisonTask("wbcatt", ("p4bc",), 150),
    "two-networks": ComparisonTask("wbcatt", ("attrigen",), 300),
    "raabin-score-map": ComparisonTask("raabin", ("drfa-net",), 300, first_stage="bcisc"),
    "bccd-transfer": ComparisonTask("bccd", ("two-dcnn", *methods.BASELINES), 200, first_stage="pbc"),
    "no-labels": ComparisonTask("wbcatt", ("knowledge",), 300, {"labelled": "0"}),
    "few-labels": ComparisonTask("wbcatt", ("knowledge",), 300, {"labelled": "100"}),
}


def build_sheets(data_directory: Path) -> dict[str, pd.DataFrame]:
    table = load_cell_table(data_directory)
    types = table[["path", "split", "dataset", "cell_type", "mask"]]
    six = table.query("dataset == 'pbc' and granularity != '' and (cell_type != 'neutrophil' or subtype != '')")
    return {
        "wbcatt": table[table.granularity != ""].drop(columns="subtype"),
        "raabin": types.query("dataset == 'raabin'"),
        "bcisc": types.query("dataset == 'bcisc'"),
        "bccd": types.query("dataset == 'bccd' and cell_type != 'basophil'"),
        "pbc": types.loc[six.index].assign(cell_type=six.subtype.where(six.cell_type == "neutrophil", six.cell_type)),
    }


def load_examples(sheet: pd.DataFrame, path: Path, short: bool) -> list[Example]:
    if short:
        shuffled = sheet.iloc[random.Random(0).sample(range(len(sheet)), len(sheet))]
        sheet = shuffled[shuffled.groupby("split").cumcount() < shuffled.split.map(SHORT_CELLS)]
    sheet.to_csv(path, index=False)
    return reader.read_examples(path)


def build_job(method: str, task: ComparisonTask, first: list[Example] | None, short: bool) -> TrainingJob:
    settings = {"size": str(SHORT_PX)} if short else {}
    settings |= {} if method == comparison_runner.CONTROL else task.settings
    recipe = build_recipe(method, "cpu", settings, bool(first))
    return TrainingJob(method, recipe, [], first, task.short_steps if short else None)


def run_task(name: str, all_sheets: dict[str, pd.DataFrame], work_directory: Path, short: bool, centres: dict) -> None:
    def load_sheet(cells: str) -> list[Example]:
        return load_examples(all_sheets[cells], work_directory / f"{cells}.csv", short)

    task = TASKS[name]
    folds = comparison_runner.make_folds(load_sheet(task.cells), None)
    first = reader.drop_test_split(load_sheet(task.first_stage)) if task.first_stage else None
    trained = [comparison_runner.CONTROL, *(method for method in task.methods if method in methods.NAMES)]
    control, *jobs = (build_job(method, task, first, short) for method in trained)
    baselines = [method for method in task.methods if method in methods.BASELINES]
    for title, degradation in task.degradations.items():
        options = PredictionOptions(degradation=degradation, centres=centres)
        runner = comparison_runner.ComparisonRunner(
            folds, work_directory / name, lambda text: print(text, file=sys.stderr), options
        )
        comparison = comparison_runner.compare_methods(runner, control, jobs, baselines, ablations=True)
        print(f"\n{name}{title}: {comparison.entries[comparison_runner.CONTROL].outcome.scores.cells} cells")
        for row in comparison.to_table():
            print_row(*row)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"Of {', '.join(TASKS)}. Default: all.")
    parser.add_argument("--short", action="store_true", help="Fewer cells, pixels and steps: minutes, not hours.")
    arguments = parser.parse_intermixed_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    loaded = build_sheets(arguments.data)
    centres_cache: dict = {}
    for chosen in arguments.tasks or TASKS:
        run_task(chosen, loaded, arguments.work, arguments.short, centres_cache)
