"""The screening network: a twentieth of the two red-cell networks' arithmetic, distilled from their outputs."""

from collections.abc import Mapping

import cv2
import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional as F

from bloodfilm.detection import maps
from bloodfilm.domain.arrays import RecordArray
from bloodfilm.domain.objects import ContentClass
from bloodfilm.domain.red_cell_report import RED_CELL_FINDINGS
from bloodfilm.inference.card import RED_SHAPES, RED_STAIN
from bloodfilm.inference.runtime import OnnxGraph
from bloodfilm.red_cells.inference import run_graph
from bloodfilm.training import graphs
from bloodfilm.training.loop import Batch, TrainingTask
from bloodfilm.training.muon import Muon
from bloodfilm.training.red_cells import colours, reshape
from bloodfilm.training.red_cells.bank import CROP
from bloodfilm.training.red_cells.contents import StainTask
from bloodfilm.training.red_cells.examples import BATCH, RedCellExample
from bloodfilm.training.red_cells.networks import USUAL_RED_CELL_UM, build_layer

OUTPUT_NAMES = ("contents", "shapes", "red_cell_um")
INPUT_PX = 48  # the centre of a crop: a red cell and the edges of its neighbours
PATCH_PX = 4
SAMPLE_DTYPE = np.dtype(
    [
        ("pixels", "u1", (CROP.size_px, CROP.size_px, 3)),
        ("contents", "f4", len(ContentClass)),
        ("shapes", "f4", len(RED_CELL_FINDINGS)),
        ("red_cell_um", "f4", 1),
    ]
)
CALIBRATION_CROP_COUNT = 512
TEMPERATURES = (1, 3)  # the higher one teaches how plainly normal each cell is


class ScreeningNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        # The fast int8 kernels need a multiple of four input channels, so a patch's row is read as one pixel.
        self.body = nn.Sequential(
            nn.Conv2d(3 * PATCH_PX, 24, (PATCH_PX, 1), (PATCH_PX, 1), bias=False),
            nn.BatchNorm2d(24),
            nn.ReLU(inplace=True),
            *build_layer(24, 32, stride=2),
            *build_layer(32, 32),
            *build_layer(32, 64, stride=2),
            nn.Conv2d(64, 128, 3, bias=False),
            nn.BatchNorm2d(128),
            nn.ReLU(inplace=True),
        )
        self.head = nn.Conv2d(128, len(ContentClass) + len(RED_CELL_FINDINGS) + 1, 1)
        self.to(memory_format=torch.channels_last)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Map (n, size_px, size_px, 3) normalised crops to content logits, shape logits and a diameter in µm."""
        margin = (CROP.size_px - INPUT_PX) // 2
        rows = pixels.flatten(2)[:, margin:-margin, 3 * margin : -3 * margin].float()
        rows = (rows - torch.tensor([40.0, 128, 128] * INPUT_PX, device=pixels.device)) / 32
        outputs = self.head(self.body(rows.unflatten(2, (-1, 3 * PATCH_PX)).permute(0, 3, 1, 2))).flatten(1).float()
        contents, shapes, size = outputs.split([len(ContentClass), len(RED_CELL_FINDINGS), 1], 1)
        return contents, shapes, (size / 4).exp() * USUAL_RED_CELL_UM


class _ExportedScreeningNet(nn.Module):
    def __init__(self, net: ScreeningNet) -> None:
        super().__init__()
        self.net = net

    def forward(self, strip: Tensor) -> tuple[Tensor, ...]:
        contents, shapes, diameters_um = self.net(strip.reshape(-1, CROP.size_px, CROP.size_px, 3))
        return contents.softmax(1)[None], shapes.softmax(1)[None], diameters_um[None]


def label_samples(task: StainTask, teacher_graphs: Mapping[str, bytes], batch_count: int) -> RecordArray:
    """Return SAMPLE_DTYPE records: a third from the stain network's own samplers, and the rest real red cells."""
    teachers = [OnnxGraph(teacher_graphs[name]) for name in (RED_STAIN, RED_SHAPES)]
    red_rows = np.flatnonzero(task.cells["kind"] == maps.RED)
    samples = np.zeros((batch_count, BATCH), SAMPLE_DTYPE)
    for index, batch in enumerate(samples):
        rng = np.random.default_rng(index)
        if index % 3 == 0:
            pixels = task.sample_batch(rng, 1)["pixels"]
        else:
            cells = task.cells[rng.choice(red_rows, BATCH)]
            examples = [RedCellExample(reshape.compute_density(cell), (), film=cell["film"]) for cell in cells]
            examples[::2] = [colours.apply_random_stain(example, rng) for example in examples[::2]]
            pixels, _ = task.simulate_camera(examples, rng)
        outputs = run_graph(teachers[0], pixels) | run_graph(teachers[1], pixels)
        batch["pixels"] = pixels
        for name in OUTPUT_NAMES:
            batch[name] = outputs[name]
    return samples.ravel()


def _compute_distillation_losses(logits: Tensor, teacher_probabilities: Tensor) -> Tensor:
    """Return each row's cross-entropy, averaged over TEMPERATURES."""
    teacher_logits = teacher_probabilities.clamp(min=1e-6).log()
    losses = [
        temperature * F.cross_entropy(logits / temperature, (teacher_logits / temperature).softmax(1), reduction="none")
        for temperature in TEMPERATURES
    ]
    return torch.stack(losses).mean(0)


class ScreeningTask(TrainingTask):
    def __init__(self, net: ScreeningNet, samples: RecordArray) -> None:
        super().__init__()
        self.net = net
        self.samples = samples

    def sample_batch(self, rng: Generator, progress: float) -> dict[str, np.ndarray]:
        samples = self.samples[rng.integers(len(self.samples), size=2 * BATCH)]
        pixels = np.ascontiguousarray(samples["pixels"])
        for crop in pixels:
            if rng.random() < 0.5:
                crop[:] = cv2.transpose(crop)
            if (flip_code := int(rng.integers(-1, 3))) < 2:
                cv2.flip(crop, flip_code, crop)
        return {"pixels": pixels} | {name: samples[name].copy() for name in OUTPUT_NAMES}

    def forward(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        contents, shapes, diameters_um = self.net(batch["pixels"])
        is_red = batch["contents"][:, ContentClass.RED_CELL]
        size_errors = (diameters_um / batch["red_cell_um"]).log().abs()[:, 0]
        return {
            "contents": _compute_distillation_losses(contents, batch["contents"]).mean(),
            "shapes": (is_red * _compute_distillation_losses(shapes, batch["shapes"])).mean(),
            "size": 6 * (is_red * size_errors).mean(),
        }

    def create_optimiser(self, rate: float) -> torch.optim.Optimizer:
        return Muon(self.parameters(), {"lr": rate})

    def export_graph(self) -> bytes:
        """Return the network in int8, calibrated on red cells, since no other object's result is used."""
        rows = np.flatnonzero(self.samples["contents"][:, ContentClass.RED_CELL] > 0.5)[:CALIBRATION_CROP_COUNT]
        graph = graphs.to_onnx(_ExportedScreeningNet(self.net), CROP.size_px, OUTPUT_NAMES, any_size=True)
        return graphs.quantize_convolutions(graph, [self.samples["pixels"][rows].reshape(-1, CROP.size_px, 3)])
