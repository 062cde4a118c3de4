"""The `adapt_model` entry point, shared by the command, the app and the Python API."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from bloodfilm.adaptation.fitting import adapt_model
from bloodfilm.adaptation.result import AdaptationResult
from bloodfilm.evaluation import predictions
from bloodfilm.evaluation.labels import reader
from bloodfilm.evaluation.labels.examples import Example, list_uncounted_types
from bloodfilm.inference.model import Model
from bloodfilm.io.manifest import STORE_NAME
from bloodfilm.services.analysis import workers
from bloodfilm.services.review.lab_settings import list_white_classes
from bloodfilm.store.store import Store

MAX_EXAMPLES_PER_CLASS = 500  # a linear correction gains little from more, and a year's signed films would take an hour


def adapt_to_lab(
    labels: str | Path | Sequence[Example],
    out: str | Path | None = None,
    *,
    model: Model | str | Path | None = None,
    name: str = "",
    white: Iterable[str] = (),
    root: Path | None = None,
    um_per_px: float | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> AdaptationResult:
    """Teach a model one lab's stain, camera and classes, in seconds and without PyTorch.

    Args:
        labels: A reviewed analysis, a folder of class folders or a sheet; or examples. A test split is left out.
        out: The folder for the new model. Nothing is written or replaced unless adapting helps.
        model: The model to start from, or its folder. By default the bundled one.
        name: Of the new model; by default that of `out`.
        white: The labels' own classes that are white cells. Any other stays outside the differential, unless `labels`
            is an analysis that counts it.
        root: The folder that a sheet's paths start from.
        um_per_px: The scale of the images, if it is not to be estimated.
        progress: Called with the number of cells read, and their total.

    Returns:
        The model, whether adapting `helped`, and a `summary`, `changes` and `advice` to show to a person.

    Example:
        result = adapt_to_lab("out", "my-lab")
        print(result)
    """
    parent = model if isinstance(model, Model) else Model.load(model)
    given = reader.read_examples(Path(labels), root) if isinstance(labels, str | Path) else list(labels)
    examples = _sample_per_class(reader.drop_test_split(given) if given else [])
    white_types = {example.cell_type for example in examples}.difference(list_uncounted_types(examples, white))
    if isinstance(labels, str | Path) and (Path(labels) / STORE_NAME).is_file():
        with Store(Path(labels)) as store:
            white_types.update(list_white_classes(store))
    done_count = 0

    def report_progress(cells: float) -> None:
        nonlocal done_count
        done_count += int(cells)
        if progress:
            progress(done_count, len(examples))

    cells: list[predictions.Prediction]
    with workers.create_thread_pool(parent) as pool:
        cells, unread = predictions.predict_examples(
            examples, pool, predictions.PredictionOptions(um_per_px, thorough=True), report_progress
        )
    adapted = replace(
        adapt_model(parent, cells, name or (Path(out).resolve().name if out else "adapted"), white_types), unread=unread
    )
    if out and adapted.helped:
        adapted.save(out)
    return adapted


def _sample_per_class(examples: list[Example]) -> list[Example]:
    """A seeded sample of each type and subtype that has too many, in the order given."""
    rows: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    for row in np.random.default_rng(0).permutation(len(examples)).tolist():
        rows[examples[row].cell_type, examples[row].labels.get("subtype", "")].append(row)
    return [
        examples[row]
        for row in sorted(row for class_rows in rows.values() for row in class_rows[:MAX_EXAMPLES_PER_CLASS])
    ]
