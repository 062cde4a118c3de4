"""The `evaluate` entry point, shared by the Python API and the command."""

import logging
import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from bloodfilm.domain.arrays import BoolArray
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.vocabulary import OTHER, TYPE_HEAD
from bloodfilm.evaluation import detection, scoring, training_images
from bloodfilm.evaluation.labels import fields, reader
from bloodfilm.evaluation.labels.examples import Example
from bloodfilm.evaluation.metrics import format_score
from bloodfilm.evaluation.predictions import Prediction, PredictionOptions, Predictor, predict_examples
from bloodfilm.evaluation.preparation import Degradation
from bloodfilm.evaluation.records import Scores, TrainingOverlap
from bloodfilm.evaluation.result import Evaluation
from bloodfilm.inference.model import Model
from bloodfilm.services.analysis import workers

logger = logging.getLogger(__name__)
ALL_SPLITS = "all"


def evaluate(
    labels: str | os.PathLike,
    *,
    model: str | os.PathLike | Model | None = None,
    split: str | None = None,
    root: str | os.PathLike | None = None,
    um_per_px: float | None = None,
    resolution: float = 1,
    noise: float = 0,
    blur: float = 0,
    jpeg: int | None = None,
) -> Evaluation:
    """Score a model against labelled cells.

    Args:
        labels: A directory of class directories, a sheet with a `path` column, or a reviewed analysis.
            A YOLO directory evaluates the detector.
        model: A model or its directory. Default: the bundled model.
        split: The split to score, or `all`. Default: `test` if there is one, else all.
        root: The directory that a sheet's paths are relative to. Default: the sheet's directory.
        um_per_px: The images' scale. Default: from each file or its red cells.
        resolution: Shrink each image to this share of its width first.
        noise: Add Gaussian noise with this standard deviation, in levels of 255.
        blur: Blur with a Gaussian of this sigma, in pixels.
        jpeg: Compress each image with this JPEG quality.

    Returns:
        The scores with their 95% limits, the prediction for each cell, and any warnings, which are also logged.

    Example:
        evaluation = bloodfilm.evaluate("crops/labels.csv")
        evaluation.save("scores", plot_format="svg")
    """
    options = PredictionOptions(um_per_px, degradation=Degradation(blur, resolution, noise, jpeg))
    loaded = model if isinstance(model, Model) else Model.load(None if model is None else Path(model))
    evaluation = evaluate_with_predictor(
        predict_on_threads, Path(labels), loaded, options, split, Path(root) if root else None
    )
    for message in (*evaluation.unreadable, *evaluation.warnings):
        logger.warning("%s", message)
    return evaluation


def predict_on_threads(
    examples: list[Example], model: Model, options: PredictionOptions
) -> tuple[list[Prediction], list[str]]:
    with workers.create_thread_pool(model) as pool:
        return predict_examples(examples, pool, options)


def evaluate_with_predictor(
    predictor: Predictor, source: Path, model: Model, options: PredictionOptions, split: str | None, root: Path | None
) -> Evaluation:
    """As `evaluate`, running the model through `predictor`."""
    if fields.is_yolo_directory(source):
        if options != PredictionOptions():
            raise BloodfilmError("a YOLO folder is scored as it is, with no scale and no degradation")
        return _evaluate_detector(source, model, split or "test")
    examples = reader.read_examples(source, root, None if split == ALL_SPLITS else split)
    warnings = reader.find_leakage(examples)
    if split is None and (test := [example for example in examples if example.split == "test"]):
        examples = test
        split = "test"
    cells, unreadable = predictor(examples, model, options)
    scores = scoring.score_predictions(cells, model.card.training.get("candidates"))
    if scores == Scores(len(cells)):
        raise BloodfilmError(f"these labels hold nothing that the model answers: {', '.join(model.card.heads)}")
    is_trained_on = _find_training_cells(model, cells)
    if is_trained_on is not None:
        scores = replace(scores, training_overlap=scoring.score_training_overlap(cells, is_trained_on))
    warnings += _warn_of_unknown_types(examples, model) + _warn_of_overlap(scores.training_overlap)
    learnt_from = None if is_trained_on is None else is_trained_on.tolist()
    return Evaluation(
        model.card.name, model.identity, split or ALL_SPLITS, scores, cells, warnings, unreadable, learnt_from
    )


def _evaluate_detector(source: Path, model: Model, split: str) -> Evaluation:
    labelled = fields.read_yolo(source, split)
    with workers.create_thread_pool(model) as pool:
        scores = detection.evaluate_detections(labelled, list(pool.map(detection.detect_candidates, labelled)))
    detector_model = model if "finder.onnx" in model.files else Model.load()
    is_trained_on = training_images.match_training_images(
        detector_model, training_images.hash_files(field.path for field in labelled)
    )
    overlap = None if is_trained_on is None else TrainingOverlap(int(is_trained_on.sum()), len(labelled))
    scores = replace(scores, training_overlap=overlap)
    return Evaluation(model.card.name, model.identity, split, scores, warnings=_warn_of_overlap(overlap))


def _find_training_cells(model: Model, cells: list[Prediction]) -> BoolArray | None:
    is_trained_on = training_images.match_training_images(model, [digest for cell in cells for digest in cell.digests])
    cell_indices = np.repeat(np.arange(len(cells)), [len(cell.digests) for cell in cells])
    return None if is_trained_on is None else np.bincount(cell_indices, is_trained_on) > 0


def _warn_of_unknown_types(examples: list[Example], model: Model) -> list[str]:
    unknown = {example.cell_type for example in examples} - {"", OTHER, *model.card.heads.get(TYPE_HEAD, ())}
    return [f"The model has no type {name!r}; it can get none of those cells right." for name in sorted(unknown)]


def _warn_of_overlap(overlap: TrainingOverlap | None) -> list[str]:
    if overlap is None:
        return [
            "This model does not list the images that it learnt from. If these are among them, the scores flatter it."
        ]
    if not overlap.learnt_from:
        return []
    message = f"The model learnt from {overlap.learnt_from} of these {overlap.images} images, so the scores flatter it."
    if held_out_accuracy := overlap.type_accuracy_on_the_rest:
        message += f" On the other {held_out_accuracy.n}, its type accuracy is {format_score(held_out_accuracy)}%."
    return [message]
