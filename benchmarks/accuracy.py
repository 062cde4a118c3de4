"""The bundled model on single cells of the test splits, through the command: python benchmarks/accuracy.py DATA [CARD]

With CARD, the figures are also written into that model card.
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from common import evaluate_rows, load_cell_table, print_row

from bloodfilm.domain.vocabulary import ATTRIBUTES
from bloodfilm.evaluation.metrics import Score, estimate_proportion, format_score

KNOWN_LABS = ("pbc", "raabin", "jhu", "munich", "mll_marrow", "bcisc", "bccd")
UNSEEN = ("zheng_jtsc", "zheng_cellavision", "munich_rare", "marrow_stages")
DEGRADED_CELLS = 500
DEGRADATIONS = {
    "as published": (),
    "half resolution": ("--resolution", 0.5),
    "noise 10": ("--noise", 10),
    "blur 2": ("--blur", 2),
    "JPEG 50": ("--jpeg", 50),
}
Figures = dict[str, Score | None]


def flatten_scores(report: dict) -> Figures:
    """Every score of scores.json under a flat name."""
    attributes = report.get("attributes", {})
    parts = {"type ": report["type"], "": report["safety"] | report, "attribute ": attributes}
    parts["accuracy of "] = {name: attribute["accuracy"] for name, attribute in attributes.get("each", {}).items()}
    return {
        prefix + name: Score(**score)
        for prefix, part in parts.items()
        for name, score in part.items()
        if isinstance(score, dict) and "value" in score
    }


def score_attributes_and_lobes(training: pd.DataFrame, test: pd.DataFrame, work_directory: Path) -> Figures:
    """From PBC's predictions.csv. A value is unusual if it is not the commonest in its type's training cells."""
    reported = (
        pd.read_csv(work_directory / "scores" / "predictions.csv", index_col="path").loc[test.path].set_axis(test.index)
    )
    usual = (
        training[training.granularity != ""].groupby("cell_type")[list(ATTRIBUTES)].agg(lambda values: values.mode()[0])
    )
    expected = test.loc[test.granularity != "", list(ATTRIBUTES)]
    is_unusual = expected.to_numpy() != usual.loc[test.cell_type[expected.index]].to_numpy()
    is_correct = reported.loc[expected.index, list(ATTRIBUTES)].to_numpy() == expected.to_numpy()
    return {
        "recall of unusual values": estimate_proportion(is_correct[is_unusual]),
        "segmented neutrophils with two lobes or more": estimate_proportion(
            np.array(reported.lobes[test.subtype == "segmented"] > 1)
        ),
        "bands with one lobe": estimate_proportion(np.array(reported.lobes[test.subtype == "band"] == 1)),
    }


def measure(data_directory: Path, work_directory: Path) -> Iterator[tuple[str, Figures]]:
    table = load_cell_table(data_directory)
    test = table[table.split == "test"]
    for name in (*KNOWN_LABS, *UNSEEN):
        rows = test[test.dataset == name]
        figures = flatten_scores(evaluate_rows(rows, work_directory))
        if name == "pbc":
            figures |= score_attributes_and_lobes(table[table.split == "train"], rows, work_directory)
        yield name + (", never trained on but used to choose the recipe" if name in UNSEEN else ""), figures
    sample = test[test.dataset == "pbc"].sample(DEGRADED_CELLS, random_state=0)
    for name, options in DEGRADATIONS.items():
        figures = flatten_scores(evaluate_rows(sample, work_directory, *options))
        yield (
            f"{DEGRADED_CELLS} of pbc, {name}",
            {key: figures[key] for key in ("type accuracy", "attribute mean_accuracy")},
        )


if __name__ == "__main__":
    results: dict[str, dict] = {}
    with tempfile.TemporaryDirectory() as directory:
        for test_set, measured in measure(Path(sys.argv[1]), Path(directory)):
            results[test_set] = {
                name: f"{format_score(score)} %, n = {score.n}" for name, score in measured.items() if score
            }
            for item in results[test_set].items():
                print_row(test_set, *item)
    for path in map(Path, sys.argv[2:]):
        card = json.loads(path.read_bytes())
        card["results"]["test"] = results
        path.write_text(json.dumps(card, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
