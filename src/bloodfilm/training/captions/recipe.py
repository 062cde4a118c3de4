"""The recipe of the caption network, which the bundled model's recipe calls."""

from collections.abc import Iterator
from math import ceil
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import torch
from numpy.random import Generator

from bloodfilm import synthetic
from bloodfilm.domain.arrays import UInt8Array
from bloodfilm.inference.caption_model import FEATURE_COUNT
from bloodfilm.io.images.slide import resize
from bloodfilm.training import graphs
from bloodfilm.training.bundled import boxed, corpus
from bloodfilm.training.captions.network import CaptionNet, CaptionTask
from bloodfilm.training.files import load_cached_array, load_weights, read_rgb, save_weights
from bloodfilm.training.loop import TrainingPlan, fit
from bloodfilm.training.red_cells import patient_fields

STEP_COUNT = 8_700
STEPS_PER_STAGE = 300  # each stage draws new examples
EXAMPLES_PER_STEP = 14
LEARNING_RATE = 0.03  # of the first stage; it decays linearly
BACKGROUND_PX = 160
CROPS_PER_DATASET = 900
GRANULOCYTE_COUNT = 1_500
DRAWN_FILM_COUNT = 40  # so that the demo's exports are not masked


def _iter_images(data_directory: Path, rng: Generator) -> Iterator[tuple[UInt8Array, int]]:
    """Yield training images, each with the number of patches to take from it."""
    cells = pd.read_csv(data_directory / "cells.csv").query("split == 'train'")
    cells = cells[cells.dataset.isin(corpus.SCALES)].sample(frac=1, random_state=0)
    for path in cells.groupby("dataset").head(CROPS_PER_DATASET).path:
        yield read_rgb(data_directory / path), 1
    for path in boxed.list_training_paths(data_directory):
        yield read_rgb(path), 2
    for path in patient_fields.list_mp_idb_fields(data_directory, "train"):
        yield read_rgb(path), 10
    for directory in (patient_fields.UGANDA_POSITIVE, patient_fields.UGANDA_NEGATIVE):
        for path in patient_fields.list_uganda_fields(data_directory, directory, "train"):
            yield read_rgb(path), 5
    for seed in range(DRAWN_FILM_COUNT):
        types = rng.choice(("neutrophil", "eosinophil", "basophil", "lymphocyte", "monocyte", "blast"), 3).tolist()
        yield synthetic.generate_film((70, 70), rng.uniform(0.08, 0.3), types, seed=seed).pixels, 12


def _crop_random_patch(image: UInt8Array, rng: Generator) -> UInt8Array:
    """Return a patch at the image's own scale, or at one that a lower power or a pyramid level would give."""
    side = round(BACKGROUND_PX * (1 if rng.random() < 0.4 else np.exp(rng.uniform(-0.5, 2.1))))
    side = min(side, *image.shape[:2])
    top, left = (rng.integers(length - side + 1) for length in image.shape[:2])
    patch = image[top : top + side, left : left + side]
    if side == min(image.shape[:2]) and rng.random() < 0.5:  # too small to fill a patch at a low power
        patch = cv2.copyMakeBorder(patch, *[side // 2] * 4, cv2.BORDER_WRAP)
    return resize(patch, BACKGROUND_PX, BACKGROUND_PX)


def _crop_granulocyte_patches(data_directory: Path) -> list[UInt8Array]:
    """Return the centres of sharp granulocytes at their own scale, where granules most resemble small text."""
    cells = pd.read_csv(data_directory / "cells.csv").query("split == 'train' and dataset in ('pbc', 'jhu')")
    cells = cells[cells.cell_type.isin(["neutrophil", "eosinophil", "basophil", "immature_granulocyte"])]
    images = (read_rgb(data_directory / path) for path in cells.sample(frac=1, random_state=0).path[:GRANULOCYTE_COUNT])
    return [
        cv2.getRectSubPix(image, (BACKGROUND_PX,) * 2, (image.shape[1] // 2 - 0.5, len(image) // 2 - 0.5))
        for image in images
    ]


def _extract_backgrounds(data_directory: Path) -> UInt8Array:
    rng = np.random.default_rng(0)
    patches = [
        _crop_random_patch(image, rng) for image, count in _iter_images(data_directory, rng) for _ in range(count)
    ]
    return np.stack(patches + _crop_granulocyte_patches(data_directory))


def export_graph(net: CaptionNet) -> bytes:
    return graphs.to_onnx(net, BACKGROUND_PX, ["logits"], any_size=True, channels=FEATURE_COUNT)


def train_caption_network(data_directory: Path, work_directory: Path, weights: Path | None, effort: float) -> None:
    """Write WORK/captions.onnx and WORK/weights/captions.safetensors.

    Args:
        weights: Resume from the weights in this directory, with only the last stage.
        effort: Times the usual number of steps.
    """
    torch.manual_seed(0)
    backgrounds = load_cached_array(work_directory / "backgrounds.npy", lambda: _extract_backgrounds(data_directory))
    task = CaptionTask(CaptionNet(), backgrounds)
    stage_count = ceil(STEP_COUNT * effort / STEPS_PER_STAGE)
    step_count = ceil(STEP_COUNT * effort / stage_count)
    if weights:
        load_weights(task.net, weights / "captions.safetensors")
    for stage in range(stage_count - 1 if weights else 0, stage_count):
        task.draw_examples(step_count * EXAMPLES_PER_STEP, np.random.default_rng(stage))
        plan = TrainingPlan(step_count, LEARNING_RATE * (1 - stage / stage_count), stage, average=0.3)
        fit(task, plan, work_directory / f"captions-{stage}.pt")
    save_weights(task.net, saved := work_directory / "weights" / "captions.safetensors")
    load_weights(task.net, saved)  # so that the graph is exactly that of the saved weights
    (work_directory / "captions.onnx").write_bytes(export_graph(task.net))
