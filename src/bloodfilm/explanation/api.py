"""The `explain` entry point, shared by the Python API and the command."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from bloodfilm.detection.scale import estimate_scale
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.vocabulary import TYPE_HEAD
from bloodfilm.evaluation.preparation import LocatedCell, classify_located_cell
from bloodfilm.explanation import attribution
from bloodfilm.explanation.result import Evidence, Explanation
from bloodfilm.inference.model import Model
from bloodfilm.io.images import photo, pixels
from bloodfilm.io.images.slide import Photo, check_scale
from bloodfilm.services.observation import single_cell
from bloodfilm.white_cells.observation import get_top_label

type ImageInput = str | os.PathLike | np.ndarray | Image.Image


def explain(
    image: ImageInput, *, model: str | os.PathLike | Model | None = None, um_per_px: float | None = None
) -> Explanation:
    """Explain the white cell nearest an image's centre: why it has its type, and where each prediction comes from.

    Args:
        image: A file, an RGB array or a Pillow image.
        model: A model or its directory. Default: the bundled model.
        um_per_px: The image's scale. Default: from the file or its red cells.

    Returns:
        The `reasoning` in words, the model's input crop, and for each prediction a map of the same size.

    Example:
        bloodfilm.explain("cell.jpg").save("why.svg")
    """
    check_scale(um_per_px)
    loaded = model if isinstance(model, Model) else Model.load(None if model is None else Path(model))
    slide = _load_image(image)
    centre = single_cell.locate_central_cell(
        slide, loaded, estimate_scale(slide, loaded.detector, um_per_px), anywhere=True
    )
    if not centre.is_cell:
        raise BloodfilmError("no white cell was found in the image")
    described = classify_located_cell(LocatedCell(slide, centre), loaded)
    cell = described.cell
    probabilities = described.output.probabilities
    predictions = attribution.get_top_values(probabilities, cell.best_guess)
    support = attribution.compute_attributions(loaded, described.pixels, predictions)
    score_map = described.output.outputs.get("score_map")
    other_types = {name: value for name, value in probabilities.get(TYPE_HEAD, {}).items() if name != cell.best_guess}
    return Explanation(
        attribution.select_technique(loaded),
        replace(cell, runner_up=get_top_label(other_types) if other_types else ""),
        described.pixels,
        {head: Evidence(value, probabilities[head][value], support[head]) for head, value in predictions.items()},
        None if score_map is None else score_map[0],
    )


def _load_image(image: ImageInput) -> Photo:
    if isinstance(image, np.ndarray):
        return Photo(pixels.from_array(image))
    if isinstance(image, Image.Image):
        return Photo(pixels.from_pillow(image))
    return photo.read_photo(Path(image))
