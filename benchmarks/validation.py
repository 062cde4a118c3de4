"""A validation on JHU's test patients, with their labels as the manual count.

python benchmarks/validation.py DATA WORK

WORK must be new. It gets the analysis, the sheet and the report. In place of a person's review, each cell that
the analysis leaves unidentified or marks as a possible blast gets its label, and no other cell is touched.
"""

import subprocess
import sys
from pathlib import Path

import pandas as pd
from common import COMMAND, gather, print_row

from bloodfilm.domain.vocabulary import NOT_COUNTED, OTHER, UNIDENTIFIED, format_label
from bloodfilm.services.conclusion.specimen import conclude
from bloodfilm.services.delivery.publishing import publish
from bloodfilm.services.review import editing, lab_settings
from bloodfilm.store.store import Store
from bloodfilm.validation.api import validate
from bloodfilm.validation.result import Validation
from bloodfilm.validation.statistics import IntervalEstimate, Proportion


def load_labelled_cells(data_directory: Path) -> pd.DataFrame:
    """With `label`, which is the subtype where the vocabulary has one."""
    table = (
        pd.read_csv(data_directory / "cells.csv", dtype=str).fillna("").query("dataset == 'jhu' and split == 'test'")
    )
    has_subtype = (table.subtype != "") & (table.cell_type != OTHER)
    return table.assign(label=table.subtype.where(has_subtype, table.cell_type))


def review(store: Store, table: pd.DataFrame) -> int:
    """Returns the number of cells that were looked at."""
    lab_settings.add_class(store, OTHER, is_white=True)
    reviewed = 0
    for specimen in store.specimens.list_all():
        labels = table.label[table.group == specimen.name].tolist()
        changes = {
            cell.cell_id: {"cell_type": labels[int(Path(cell.image).stem)]}
            for cell in conclude(store, specimen.id).cells.counted.records()
            if cell.possible_blast or cell.cell_type in ("blast", UNIDENTIFIED)
        }
        editing.correct_cells(store, specimen.id, changes)
        reviewed += len(changes)
    return reviewed


def format_estimate(estimate: IntervalEstimate | None, decimals: int) -> str:
    if estimate is None:
        return ""
    value, low, high = (f"{number:z.{decimals}f}" for number in (estimate.value, estimate.low, estimate.high))
    return f"{value} ({low} to {high})"


def format_proportion(part: Proportion) -> str:
    return f"{part.count} of {part.total}"


def show(validation: Validation) -> None:
    for row in validation.types:
        fitted = row.regression
        slope = format_estimate(fitted.slope, 2) if fitted else row.shortfall
        correlation = f"{row.correlation.value:.2f}" if row.correlation else ""
        bias = format_estimate(row.differences and row.differences.bias, 1)
        print_row(
            format_label(row.cell_type),
            row.stage.split()[0],
            slope,
            correlation,
            bias,
            format_proportion(row.agreement),
        )
    print(*validation.notes, sep="\n")
    for flag in validation.flags:
        print_row(
            flag.text, flag.stage.split()[0], format_proportion(flag.sensitivity), format_proportion(flag.specificity)
        )


def main(data_directory: Path, work_directory: Path) -> None:
    table = load_labelled_cells(data_directory)
    for patient, patient_cells in table.groupby("group"):
        gather([data_directory / path for path in patient_cells.path], work_directory / "films" / patient)
    counted = table[~table.label.isin(NOT_COUNTED)]
    pd.crosstab(counted.group.rename("specimen"), counted.label).to_csv(work_directory / "manual.csv")
    command = [COMMAND, "analyze", work_directory / "films", "-o", work_directory / "out", "--single-cell"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    with Store(work_directory / "out") as store:
        print(f"{table.group.nunique()} patients and {len(table)} cells, of which {review(store, table)} were reviewed")
        publish(store)
        show(validate(store, work_directory / "manual.csv", work_directory / "validation"))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
