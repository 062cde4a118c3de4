"""The `annotate` entry point, shared by the Python API and the command."""

import os
from collections.abc import Sequence
from pathlib import Path

from bloodfilm.annotation import qualification
from bloodfilm.annotation.rounds import RoundRequest, RoundResult, run_round
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.evaluation.api import predict_on_threads
from bloodfilm.evaluation.labels import reader
from bloodfilm.evaluation.labels.examples import normalize_columns
from bloodfilm.evaluation.predictions import Predictor
from bloodfilm.inference.model import Model
from bloodfilm.io.images.discovery import discover_sources

Location = str | os.PathLike
MIN_GIVEN_BAR = 0.5
MAX_QUEUE_LENGTH = 5000


def annotate(
    paths: Location | Sequence[Location],
    out: Location,
    *,
    labels: Location | None = None,
    second: Location | None = None,
    bar: float | None = None,
    queue: int = 100,
    only: str | Sequence[str] = (),
    model: Location | Model | None = None,
    root: Location | None = None,
    um_per_px: float | None = None,
    predictor: Predictor = predict_on_threads,
) -> RoundResult:
    """Run one round: label crops wherever the model is qualified, and queue cells for a person to answer.

    Args:
        paths: Images, or directories of them.
        out: The directory for labels.csv, probabilities.csv, the data card and the queue. Its answers are kept.
        labels: Expert labels to learn from and qualify against.
        second: A second reading of some of `labels`. Its agreement with them sets the bar.
        bar: The accuracy to reach without a second reading. Default: that of the model's own qualification.
        queue: The maximum number of cells to queue.
        only: The columns to label, such as `cell_type`. Default: the type and every attribute.
        model: A model or its directory. Default: the bundled model.
        root: The directory that a sheet's paths are relative to. Default: the sheet's directory.
        um_per_px: The images' scale. Default: from each file or its red cells.
        predictor: Runs the model over the images.

    Returns:
        The labels, the `questions` for a person, and any `cautions`.

    Example:
        result = bloodfilm.annotate("crops/", "dataset", only="cell_type")
    """
    if second and not labels:
        raise BloodfilmError("a second reading needs the first: give labels too")
    if bar is not None and not MIN_GIVEN_BAR <= bar <= 1:
        raise BloodfilmError(f"bar must be from {MIN_GIVEN_BAR} to 1, not {bar}")
    if not 0 <= queue <= MAX_QUEUE_LENGTH:
        raise BloodfilmError(f"queue must be from 0 to {MAX_QUEUE_LENGTH}, not {queue}")
    expert, second_reading = (
        reader.read_examples(Path(source), Path(root) if root else None) if source else []
        for source in (labels, second)
    )
    bars = qualification.compute_agreement_bars(expert, second_reading)
    if second and not bars:
        raise BloodfilmError(f"the two readings must share at least {qualification.MIN_CELL_COUNT} images")
    request = RoundRequest(
        sources=discover_sources([paths] if isinstance(paths, str | os.PathLike) else list(paths)).sources,
        directory=Path(out),
        model=model if isinstance(model, Model) else Model.load(model),
        expert=expert,
        bars=bars,
        bar=bar,
        queue_length=queue,
        only=tuple(normalize_columns([only] if isinstance(only, str) else list(only))),
        um_per_px=um_per_px,
    )
    result = run_round(request, predictor)
    result.cautions.extend(reader.find_leakage(expert))
    return result
