"""The recipe of the three small networks, which the bundled model's recipe calls."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from bloodfilm.domain.assessment import PARASITE_STAGES
from bloodfilm.inference.card import RED_SCREENING, RED_SHAPES, RED_STAIN
from bloodfilm.inference.model import DetectorGraph
from bloodfilm.inference.parameters import DetectorConfig, RedCellConfig, RedShapeConfig, RedStainConfig
from bloodfilm.training import graphs
from bloodfilm.training.datasets import public
from bloodfilm.training.files import load_cached_array, load_weights, save_weights
from bloodfilm.training.loop import TrainingPlan, fit
from bloodfilm.training.red_cells import bank, screening
from bloodfilm.training.red_cells.bank import CROP
from bloodfilm.training.red_cells.contents import StainTask
from bloodfilm.training.red_cells.examples import RedCellTask
from bloodfilm.training.red_cells.networks import ExportedRedCellNet, ShapeNet, StainNet
from bloodfilm.training.red_cells.patient_fields import extract_patient_cells
from bloodfilm.training.red_cells.shapes import ShapeTask

TRAINED_ON = (
    "chula",
    "uganda_sickle",
    "nih_malaria",
    "mp_idb",
    "erlangen",
    "pbc",
    "jhu",
    "raabin",
    "munich",
    "bcisc",
    "bccd",
)
# Each network's stages, as steps and learning rate. A later stage adds the false alarms of the one before.
STAGES = {
    RED_SHAPES: [(2_200, 4e-3), (4_200, 3e-3), (2_000, 1.2e-3), (300, 8e-4), (200, 6e-4)],
    RED_STAIN: [(1_800, 4e-3), (4_000, 3e-3), (1_800, 2e-3), (2_000, 1.2e-3)],
}
SCREENING_STEPS = 8_000
SCREENING_RATE = 0.02
SCREENING_BATCH_COUNT = 1_600  # of samples that the two networks label
FINE_TUNING_STAGE = 3  # from this stage on, the first three layers are frozen
FROZEN_MODULES = 9
CALIBRATION_BATCHES = 4
CALIBRATION_QUANTILE = 0.9  # of the examples by their largest first activation; the rest would coarsen the int8 scales
# The card's parameters for the trained networks. They were chosen on the val splits, LLD and Chula's diagnoses.
_TRAINING_SHARES = dict(zip(RedShapeConfig.labels, RedShapeConfig.training_shares, strict=True)) | {
    "spherocyte": 0.028,
    "teardrop": 0.095,
    "stomatocyte": 0.098,
}
CONFIG = RedCellConfig(
    RedShapeConfig(
        training_shares=tuple(_TRAINING_SHARES.values()),
        max_fragment_share=0.15,
        screening_probability=0.85,
        tta_threshold=0.85,
        ring_discount=0.5,
        max_spherocyte_width=0.95,
        min_spherocyte_compactness=1.18,
        max_spherocyte_cell_width=1.0,
        min_spherocyte_cell_compactness=1.05,
        patchy_echinocyte_share=0.1,
        min_patch_share=0.2,
        min_sickle_clean_probability=0.8,
        false_sickle_count=6,
        false_sickle_percent=0.7,
    ),
    RedStainConfig(
        origin_weights=RedStainConfig().origin_weights | {"white_cell": (0.2, 0.2, 1.0, 1.0, 1.0, 1.0)},
        min_clump_probability=0.97,
        screening_probability=0.8,
        tta_threshold=0.35,
        min_platelet_probability=0.85,
        non_white_probability=0.9,
        lymphoid_infected_probability=0.9,
        min_nucleus_density=2.3,
        max_red_cell_density=1.5,
        background_weight=1.2,
        usual_background_log_odds=-1.8,
        background_shift_range=(-1.0, 3.0),
        film_prior_weight=0.75,
        stage_labels=tuple(PARASITE_STAGES),
        suspect_margin_weight=0.5,
        false_suspect_count=3,
        false_suspects_per_1000=3.0,
        min_alert_weight=5.0,
        min_stain_chroma=0.035,
    ),
    bank.CROP,
)


def describe_training() -> dict[str, object]:
    """What a model's card says about the networks."""
    sets = public.load_catalogue()
    return {
        "data": {name: {"credit": sets[name].credit, "terms": sets[name].terms} for name in TRAINED_ON},
        "labels": "Chula's shapes, Uganda's sickle cells, NIH's and MP-IDB's parasites, PBC's platelets and Erlangen's "
        "cells, giant platelets and clumps; "
        "the rest is model-labelled or painted",
        "steps": {name: sum(steps for steps, _ in stages) for name, stages in STAGES.items()}
        | {RED_SCREENING: SCREENING_STEPS},
    }


def export_graph(task: RedCellTask) -> bytes:
    """The task's network in int8, scaled on its own examples."""
    rng = np.random.default_rng(0)
    pixels = np.concatenate([task.sample_batch(rng, 1)["pixels"] for _ in range(CALIBRATION_BATCHES)])
    with torch.no_grad():
        peaks = task.net.eval().body[:3](task.net.to_channels(torch.from_numpy(pixels))).amax(dim=(1, 2, 3)).numpy()
    pixels = pixels[peaks <= np.quantile(peaks, CALIBRATION_QUANTILE)]
    strips = [part.reshape(-1, CROP.size_px, 3) for part in np.array_split(pixels, CALIBRATION_BATCHES)]
    return graphs.quantize_convolutions(
        graphs.to_onnx(ExportedRedCellNet(task.net), CROP.size_px, task.net.names, any_size=True), strips
    )


def _train(name: str, task: RedCellTask, work_directory: Path, weights: Path | None, effort: float) -> bytes:
    stem = Path(name).stem
    stages = list(enumerate(STAGES[name]))
    if weights:
        load_weights(task.net, weights / f"{stem}.safetensors")
    for number, (steps, rate) in stages[-1:] if weights else stages:
        if number:
            task.mine_hard_negatives()
        task.net.body[:FROZEN_MODULES].requires_grad_(number < FINE_TUNING_STAGE)
        fit(
            task, TrainingPlan(max(1, round(steps * effort)), rate, seed=number), work_directory / f"{stem}-{number}.pt"
        )
    save_weights(task.net, saved := work_directory / "weights" / f"{stem}.safetensors")
    load_weights(task.net, saved)  # so that the graph is exactly that of the saved weights
    return export_graph(task)


def _train_screening(
    stain_task: StainTask, teacher_graphs: dict[str, bytes], work_directory: Path, effort: float
) -> bytes:
    """Distil the screening network from scratch, since it must follow the current `teacher_graphs`."""
    samples = load_cached_array(
        work_directory / "screening-samples.npy",
        lambda: screening.label_samples(stain_task, teacher_graphs, math.ceil(SCREENING_BATCH_COUNT * effort)),
    )
    torch.manual_seed(0)
    task = screening.ScreeningTask(screening.ScreeningNet(), samples)
    fit(task, TrainingPlan(math.ceil(SCREENING_STEPS * effort), SCREENING_RATE), work_directory / "red_screening.pt")
    save_weights(task.net, saved := work_directory / "weights" / "red_screening.safetensors")
    load_weights(task.net, saved)
    return task.export_graph()


def train_red_cell_networks(
    data_directory: Path,
    work_directory: Path,
    detector_graph: bytes,
    weights: Path | None = None,
    effort: float = 1.0,
    log_callback: Callable[[str], None] = lambda _: None,
) -> dict[str, bytes]:
    """Train the three networks, going on from what a killed run left in `work_directory`, and write WORK/weights.

    Args:
        data_directory: The directory of public sets, with those of TRAINED_ON and `txl_pbc`.
        detector_graph: The detector's graph, which finds the training cells.
        weights: Resume from the weights in this directory, with only each network's last stage.
        effort: Times the usual number of steps.

    Returns:
        The graphs by file name, to add to a model's files.
    """
    (work_directory / "weights").mkdir(parents=True, exist_ok=True)
    log_callback("Cutting out red cells and platelets")
    detector = DetectorGraph(detector_graph, "cpu", DetectorConfig())
    cells = load_cached_array(
        work_directory / "red-cells.npy", lambda: bank.extract_field_cells(data_directory, detector)
    )
    patient_cells = load_cached_array(
        work_directory / "patient-cells.npy", lambda: extract_patient_cells(data_directory, detector)
    )
    nih = load_cached_array(work_directory / "nih-train.npy", lambda: bank.load_nih_cells(data_directory, "train"))
    cells = np.concatenate([cells, patient_cells])
    torch.manual_seed(0)
    shape_task = ShapeTask(ShapeNet(), cells)
    stain_task = StainTask(StainNet(), cells, nih, bank.load_erlangen_cutouts(data_directory, "train"))
    files = {}
    for name, task in ((RED_SHAPES, shape_task), (RED_STAIN, stain_task)):
        log_callback(f"Training {name}")
        files[name] = _train(name, task, work_directory, weights, effort)
    log_callback(f"Training {RED_SCREENING}")
    return files | {RED_SCREENING: _train_screening(stain_task, files, work_directory, effort)}
