"""A training example of the red-cell networks, and a task that samples batches of them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import cycle, islice

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from bloodfilm.domain.arrays import FloatArray, IntArray, RecordArray
from bloodfilm.domain.assessment import PARASITE_STAGES
from bloodfilm.red_cells import crops
from bloodfilm.training.loop import Batch, TrainingTask
from bloodfilm.training.red_cells import bank, networks
from bloodfilm.training.red_cells.bank import CROP

BATCH = 96


@dataclass(frozen=True)
class RedCellExample:
    density: FloatArray  # bank.SIZE wide
    allowed: Sequence[int]  # any of these classes is right
    label_noise: float = 0.0  # how likely its label is to be wrong
    diameter_um: float = np.nan
    film: np.ndarray = field(default_factory=lambda: np.zeros(0))  # densities of its film's red cells, if in colour
    stages: Sequence[int] = ()  # any of these parasite stages is right; empty if unknown


ExampleSampler = Callable[[Generator], RedCellExample]


class NoSuchCellError(LookupError):
    """The detector found no cell of the kind that a sampler needs, as after a very short training."""


def sample_row(rows: IntArray, rng: Generator) -> int:
    if not len(rows):
        raise NoSuchCellError
    return int(rows[rng.integers(len(rows))])


class RedCellTask(TrainingTask):
    """Samples examples from weighted samplers."""

    def __init__(self, net: networks.RedCellNet, samplers: list[tuple[float, ExampleSampler]]) -> None:
        super().__init__()
        self.net = net
        self.samplers = samplers
        self.mined: list[tuple[float, ExampleSampler]] = []

    def simulate_camera(self, examples: list[RedCellExample], rng: Generator) -> tuple[np.ndarray, np.ndarray]:
        """Normalised crops, and how much each was zoomed."""
        raise NotImplementedError

    def mine_hard_negatives(self) -> None:
        """Set `mined` to samplers of the real cells on which the current network raises a false alarm."""
        raise NotImplementedError

    @torch.no_grad()
    def find_false_alarms(self, cells: RecordArray, rows: IntArray, alarms: Sequence[int], share: float) -> IntArray:
        """The fraction `share` of `rows` with the highest probability of one of the classes `alarms`."""
        if not len(rows):
            return rows
        probabilities = []
        for part in np.array_split(rows, 1 + len(rows) // BATCH):
            batch_cells = cells[part]
            pixels = np.ascontiguousarray(
                batch_cells["pixels"][:, bank.MARGIN : -bank.MARGIN, bank.MARGIN : -bank.MARGIN]
            )
            logits, *_ = self.net.eval()(
                torch.from_numpy(crops.normalize_crops(pixels, batch_cells["glass"], batch_cells["film"], CROP))
            )
            probabilities.append(logits.softmax(dim=1)[:, list(alarms)].sum(dim=1).numpy())
        return rows[np.argsort(-np.concatenate(probabilities))[: 1 + int(share * len(rows))]]

    def _sample_examples(self, rng: Generator) -> list[RedCellExample]:
        samplers = self.samplers + self.mined
        weights = np.array([weight for weight, _ in samplers])
        examples = []
        for index in rng.choice(len(weights), BATCH, p=weights / weights.sum()):
            with suppress(NoSuchCellError):
                examples.append(samplers[index][1](rng))
        return list(islice(cycle(examples), BATCH))

    def sample_batch(self, rng: Generator, progress: float) -> dict[str, np.ndarray]:
        examples = self._sample_examples(rng)
        allowed = np.zeros((BATCH, self.net.head.out_channels - 1), np.float32)
        stages = np.zeros((BATCH, len(PARASITE_STAGES)), np.float32)
        for index, example in enumerate(examples):
            allowed[index, list(example.allowed)] = 1
            stages[index, list(example.stages)] = 1
        pixels, zooms = self.simulate_camera(examples, rng)
        return {
            "pixels": pixels,
            "allowed": allowed,
            "stages": stages,
            "label_noise": np.array([example.label_noise for example in examples], np.float32),
            "diameter_um": (zooms * [example.diameter_um for example in examples]).astype(np.float32),
        }

    def forward(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        return networks.compute_red_cell_losses(self.net, batch)
