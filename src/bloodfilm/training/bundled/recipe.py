"""The training stages of the bundled model. Each stage checkpoints to the work directory, so a run can resume."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from bloodfilm.domain.version import __version__
from bloodfilm.evaluation import plots, training_images
from bloodfilm.inference.model import Model
from bloodfilm.training.bundled import boxed, corpus, cutouts, distillation, outlines, package, sam, tuning
from bloodfilm.training.bundled.augment import NegativeCrops
from bloodfilm.training.bundled.describer import BACKBONE, WhiteCellClassifier
from bloodfilm.training.bundled.finder import DetectorNet, DetectorTask
from bloodfilm.training.bundled.labelled import BatchComposition, SupervisedTask
from bloodfilm.training.bundled.mosaics import MosaicSampler
from bloodfilm.training.captions.recipe import train_caption_network
from bloodfilm.training.datasets import public
from bloodfilm.training.files import load_cached_array, load_weights, save_weights
from bloodfilm.training.loop import TrainingPlan, TrainingTask, fit
from bloodfilm.training.red_cells import clump_examples, clumps, recipe

_log = logging.getLogger(__name__)

TRAINED_ON = (
    "pbc",
    "wbcatt",
    "raabin",
    "jhu",
    "munich",
    "mll_marrow",
    "bcisc",
    "bccd",
    "txl_pbc",
    "chula",
    *cutouts.DATASETS,
    "mp_idb",
)
STAGES = {
    "finder-published": TrainingPlan(3_000, 3e-3, seed=0),
    "finder-labelled": TrainingPlan(10_000, 2.5e-3, seed=1),
    "finder-relabelled": TrainingPlan(20_000, 2e-3, seed=2, average=0.02),
    "finder-last": TrainingPlan(4_000, 8e-4, seed=3, average=0.05),
    "describer-outlines": TrainingPlan(6_300, 6e-4, seed=0),
    "describer-types": TrainingPlan(27_500, 5e-4, seed=1, average=0.04),
    "describer-polished": TrainingPlan(23_000, 4e-4, seed=5, average=0.05),
    "teacher": TrainingPlan(4_600, 9e-5, seed=7, average=0.08),
    "describer-distilled": TrainingPlan(7_200, 2e-4, seed=9, average=0.15),
    "describer-negatives": TrainingPlan(7_000, 2e-4, seed=12, average=0.25),
    "describer-last": TrainingPlan(2_400, 1.2e-4, seed=13, average=0.3),
    "describer-top": TrainingPlan(2_000, 4e-4, seed=14, average=0.3),
}
# The share of the weights from before a stage that is mixed back in after it, chosen on val.
INTERPOLATION_WEIGHTS = {"describer-polished": 0.25, "describer-distilled": 0.5, "describer-last": 0.5}
LAST_COMPOSITION = BatchComposition(any_lab=14, with_attributes=3, pbc=1, negative=2)
RESTORE_BATCH_COUNT = 85
TOP_COMPOSITION = BatchComposition(any_lab=40, with_attributes=2, pbc=1, negative=5)


def describe_training() -> dict[str, object]:
    """Return the card's `training` field."""
    sets = public.load_catalogue()
    return {
        "data": {name: {"credit": sets[name].credit, "terms": sets[name].terms} for name in TRAINED_ON},
        "backbone": BACKBONE,
        "teacher": distillation.BACKBONE,
        "outlines": f"BCISC's, and model-labelled ones from {sam.SAM} and from the describer itself",
        "red": recipe.describe_training(),
    }


@dataclass
class Rebuild:
    """One rebuilding of the bundled model.

    Example:
        `Rebuild(Path("data"), Path("work"), weights=Path("weights")).run()` writes work/model and work/weights.
    """

    data: Path  # the public sets
    work: Path
    weights: Path | None = None  # initial weights; only each network's last stage then runs
    effort: float = 1.0  # times the usual number of steps
    log_callback: Callable[[str], None] = _log.info

    @cached_property
    def cells(self) -> corpus.Corpus:
        return corpus.load_corpus(self.data, self.work)

    def _load_or_create(self, name: str, make: Callable[[], np.ndarray]) -> np.ndarray:
        if not (path := self.work / f"{name}.npy").exists():
            self.log_callback(f"Making {name}")
        return load_cached_array(path, make)

    @cached_property
    def sam_masks(self) -> np.ndarray:
        return self._load_or_create("sam-outlines", lambda: outlines.segment_with_sam(self.cells, self.data))

    def _fit(self, task: TrainingTask, stage: str) -> None:
        def report(row: dict[str, float]) -> None:
            self.log_callback(f"{stage}: " + ", ".join(f"{name} {value:.5g}" for name, value in row.items()))

        plan = replace(STAGES[stage], steps=max(1, round(STAGES[stage].steps * self.effort)))
        before = {name: value.clone() for name, value in task.state_dict().items() if stage in INTERPOLATION_WEIGHTS}
        history = fit(task, plan, self.work / f"{stage}.pt", report)
        after = task.state_dict()
        for name, value in before.items():
            after[name].lerp_(value, INTERPOLATION_WEIGHTS[stage])
        plots.plot_losses({stage: history}, self.work / f"{stage}.png")

    def _train_detector(self) -> tuple[DetectorNet, bytes]:
        """Train on published boxes, then on more images that the previous round's detector labels."""
        net = DetectorNet()
        stages = [name for name in STAGES if name.startswith("finder")]
        if self.weights:
            load_weights(net, self.weights / "finder.safetensors")
        published = boxed.load_published_boxes(self.data)
        held_out = boxed.list_held_out_names(self.data)
        for stage in stages[-1:] if self.weights else stages:
            labs = dict(published)
            if stage != stages[0]:
                labs |= boxed.load_model_labelled(self.data, self.cells, self.sam_masks, net.predict_maps)
            mosaics = MosaicSampler(labs, self.cells, self.sam_masks, held_out, 8 if stage == stages[-1] else 2)
            self._fit(DetectorTask(net, mosaics), stage)
        save_weights(net, self.work / "weights" / "finder.safetensors")
        return net, package.export_detector(net, mosaics)

    def _distil(self, net: WhiteCellClassifier, masks: np.ndarray, composition: BatchComposition) -> None:
        teaching = distillation.TeacherTask(distillation.Teacher(pretrained=True), self.cells, masks, composition)
        self._fit(teaching, "teacher")
        self._fit(
            distillation.DistillationTask(net, teaching.net, self.cells, masks, composition), "describer-distilled"
        )

    def _train_classifier(self, finder: DetectorNet) -> SupervisedTask:
        net = WhiteCellClassifier(pretrained=not self.weights)
        negatives = NegativeCrops(
            self._load_or_create("false-alarms", lambda: boxed.crop_false_positives(self.data, finder.predict_maps)),
            self._load_or_create("red-negatives", lambda: boxed.crop_red_cells(self.data, finder.predict_maps)),
            self._load_or_create("parasites", lambda: boxed.crop_parasites(self.data)),
        )
        composition = BatchComposition(negatives=negatives)
        last_composition = replace(LAST_COMPOSITION, negatives=negatives)
        if self.weights:
            load_weights(net, self.weights / "describer.safetensors")
        else:
            self._fit(SupervisedTask(net, self.cells, self.sam_masks, composition), "describer-outlines")

        def segment_corpus() -> np.ndarray:
            masks = outlines.segment_with_classifier(net.eval(), self.cells, self.sam_masks)
            return outlines.segment_cutouts(masks, self.cells, self.data)

        masks = self._load_or_create("outlines", segment_corpus)
        if not self.weights:
            self._fit(SupervisedTask(net, self.cells, masks, composition), "describer-types")
            self._fit(SupervisedTask(net, self.cells, masks, composition), "describer-polished")
            self._distil(net, masks, composition)
            self._fit(SupervisedTask(net, self.cells, masks, last_composition), "describer-negatives")
            self._fit(SupervisedTask(net, self.cells, masks, last_composition), "describer-last")
        task = distillation.LastStageTask(net, self.cells, masks, replace(TOP_COMPOSITION, negatives=negatives))
        self._fit(task, "describer-top")
        task.restore_type_logits(max(1, round(RESTORE_BATCH_COUNT * self.effort)))
        save_weights(net, self.work / "weights" / "describer.safetensors")
        return task

    def compute_training_digests(self) -> np.ndarray:
        """Return the digest of every training image of the detector and the classifier."""
        table = self.cells.table
        paths = [self.data / path for path in table.path[table.split == "train"]] + boxed.list_training_paths(self.data)
        return self._load_or_create("digests", lambda: np.array(training_images.hash_files(paths), np.uint64))

    def package_model(self, task: SupervisedTask, graphs: dict[str, bytes]) -> Model:
        """Return a calibrated model from the task's classifier and the other networks' `graphs`, by file name."""
        model = package.build_model(f"bloodfilm-{__version__}", task.net, graphs, describe_training())
        model = model.copy_with({}, red_cells=recipe.CONFIG)
        model = tuning.calibrate_model(model, task, self.cells, self.data)
        examples = self._load_or_create(
            "clump-examples", lambda: clump_examples.build_clump_examples(self.data, model, self.effort)
        )
        model = clumps.add_clump_head(model, examples)
        return training_images.add_training_images(model, self.compute_training_digests().tolist())

    def run(self) -> None:
        """Write WORK/model, WORK/weights and WORK/captions.onnx."""
        torch.manual_seed(0)
        finder, finder_graph = self._train_detector()
        graphs = recipe.train_red_cell_networks(
            self.data, self.work, finder_graph, self.weights, self.effort, self.log_callback
        )
        self.package_model(self._train_classifier(finder), graphs | {"finder.onnx": finder_graph}).save(
            self.work / "model"
        )
        train_caption_network(self.data, self.work, self.weights, self.effort)
