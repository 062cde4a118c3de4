"""Running a model over labelled cells, along the same path as `analyze --single-cell`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from bloodfilm.domain.arrays import FloatArray
from bloodfilm.domain.cells import Cell
from bloodfilm.domain.errors import BloodfilmError, UnreadableImageError
from bloodfilm.domain.vocabulary import TYPE_HEAD
from bloodfilm.evaluation import masks
from bloodfilm.evaluation.appearance import compute_appearance
from bloodfilm.evaluation.labels.examples import Example
from bloodfilm.evaluation.preparation import PredictionOptions, classify_located_cell, locate_example
from bloodfilm.inference.model import Model, build_adapter_input
from bloodfilm.services.analysis.workers import WorkerPool
from bloodfilm.white_cells.observation import get_top_label

__all__ = ["Prediction", "PredictionOptions", "predict_example", "predict_examples"]

BATCH_SIZE = 16


@dataclass(frozen=True)
class Prediction:
    example: Example
    reported: Cell
    probabilities: dict[str, dict[str, float]]  # by head and value
    features: FloatArray  # (views, features): the adapter's input
    digests: tuple[int, ...]  # of its image, and of the file that a stored crop was cut from; see training_images
    appearance: FloatArray
    cell_dice: float | None = None
    nucleus_dice: float | None = None

    def get_top_value(self, head: str) -> str:
        """The most probable value of `head`. For the type it is `analyze`'s best guess, which uses measurements."""
        return self.reported.best_guess if head == TYPE_HEAD else get_top_label(self.probabilities[head])


# Gives the predictions for the examples that can be read, and a message for each of the rest.
Predictor = Callable[[list[Example], Model, PredictionOptions], tuple[list[Prediction], list[str]]]


def predict_example(example: Example, model: Model, options: PredictionOptions) -> Prediction:
    located = locate_example(example, model, options)
    described = classify_located_cell(located, model, options.thorough)
    dice: list[float | None] = []
    if example.mask and "masks" in described.output.outputs:
        labelled = masks.read_mask(example.mask)
        predicted_mask = described.to_image_mask(located.image)
        dice = [
            masks.compute_dice(labelled, predicted_mask, min_level) for min_level in (masks.CYTOPLASM, masks.NUCLEUS)
        ]
    return Prediction(
        example,
        described.cell,
        described.output.probabilities,
        np.stack([build_adapter_input(view) for view in described.output.views]),
        located.digests,
        compute_appearance(described.pixels),
        *dice,
    )


def _process_batch(
    model: Model, examples: list[Example], process_example: Callable, options: PredictionOptions
) -> list:
    results = []
    for example in examples:
        try:
            results.append(process_example(example, model, options))
        except UnreadableImageError as error:
            results.append(UnreadableImageError(f"{example.name}: {error}"))
    return results


def predict_examples[Result](
    examples: list[Example],
    workers: WorkerPool,
    options: PredictionOptions,
    progress: Callable[[float], None] = lambda examples_done: None,
    process_example: Callable[[Example, Model, PredictionOptions], Result] = predict_example,  # ty: ignore[invalid-parameter-default]
) -> tuple[list[Result], list[str]]:
    """The result of `process_example` for each example that can be read, and a message for each that cannot."""
    results: list = []
    batches = (examples[start : start + BATCH_SIZE] for start in range(0, len(examples), BATCH_SIZE))
    for batch in workers.map(partial(_process_batch, process_example=process_example, options=options), batches):
        results += batch
        progress(len(batch))
    failures = [str(result) for result in results if isinstance(result, UnreadableImageError)]
    if failures and len(failures) == len(results):
        raise BloodfilmError(f"no image could be read; {failures[0]}")
    return [result for result in results if not isinstance(result, UnreadableImageError)], failures
