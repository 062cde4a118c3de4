"""The caption network, and its training task."""

from collections.abc import Iterable
from itertools import batched

import cv2
import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional as F

from bloodfilm.domain.arrays import UInt8Array
from bloodfilm.inference.caption_model import FEATURE_COUNT, compute_features
from bloodfilm.io.images.photo import from_jpeg, to_jpeg
from bloodfilm.training.captions.overlays import MIN_CONTRAST, draw_overlay, list_training_fonts
from bloodfilm.training.loop import Batch, TrainingTask
from bloodfilm.training.muon import Muon

PATCH_PX = 96
STRIDE_PX = 8
FONT_SIZES_PX = (8, 40)
BATCH_SIZE = 32
PEAK_MARGIN = 2  # the logit that a caption's best blocks should exceed
MAX_PRIORITY_FACTOR = 6  # times the mean loss; the largest losses are those of invisible text


def _build_layer(inputs: int, outputs: int, stride: int = 1, dilation: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, dilation, dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class CaptionNet(nn.Module):
    """From `compute_features` of images whose sides are multiples of 16 to a logit per 8 x 8 block."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(_build_layer(FEATURE_COUNT, 24, 2), _build_layer(24, 32, 2))
        self.coarse = nn.Sequential(_build_layer(32, 48, 2), _build_layer(48, 32), _build_layer(32, 32, dilation=2))
        self.head = nn.Sequential(_build_layer(32, 16), nn.Conv2d(16, 1, 3, padding=1))
        self.to(memory_format=torch.channels_last)

    def forward(self, pixels: Tensor) -> Tensor:
        fine = self.fine((pixels.permute(0, 3, 1, 2).float() - 128) / 32)
        return self.head(fine + F.interpolate(self.coarse(fine), scale_factor=2.0))[:, 0]


def _add_specks(patch: UInt8Array, rng: Generator) -> None:
    """Scatter stain deposit or water artefact over `patch`, in place. Neither may pass for small text."""
    mask = np.zeros(patch.shape[:2], np.uint8)
    count = rng.integers(8, 60)
    centres = rng.uniform(0, PATCH_PX, 2) + rng.normal(0, rng.uniform(6, 50, 2), (count, 2))
    axes = rng.exponential(rng.uniform(0.5, 1.6), (count, 2)).clip(0, 6)
    for centre, radii in zip(centres.astype(int).tolist(), axes.round().astype(int).tolist(), strict=True):
        cv2.ellipse(mask, centre, radii, rng.uniform(0, 180), 0, 360, int(rng.integers(110, 256)), -1)
    weights = cv2.GaussianBlur(mask, (0, 0), rng.uniform(0.5, 1.1))[..., None] / np.float32(255)
    color = np.array(((70, 30, 90), (35, 30, 30), (130, 70, 150), (250, 248, 250))[rng.integers(4)], np.float32)
    patch[:] = patch + weights * (color - patch)


def _vary_background(patch: UInt8Array, rng: Generator) -> UInt8Array:
    """Change the orientation, colour and sharpness, and add the straight or round edges that are no overlay."""
    patch = np.ascontiguousarray(np.rot90(patch, rng.integers(4))[:, :: rng.choice((-1, 1))])
    if rng.random() < 0.2:
        _add_specks(patch, rng)
    if rng.random() < 0.7:
        matrix = np.eye(3, 4) * np.exp(rng.uniform(-0.35, 0.7)) + rng.normal(0, 0.09, (3, 4))
        matrix[:, 3] = (1 - matrix[:, :3].sum(axis=1)) * 190 + rng.normal(0, 14) + rng.normal(0, 8, 3)
        patch = cv2.transform(patch, matrix)
    if rng.random() < 0.3:
        gain = rng.uniform(0.5, 2.5)
        patch = cv2.addWeighted(patch, 1 + gain, cv2.GaussianBlur(patch, (0, 0), rng.uniform(0.7, 2)), -gain, 0)
    if rng.random() < 0.15:
        color = ((0, 0, 0), (255, 255, 255), cv2.mean(patch)[:3])[rng.integers(3)]
        if rng.random() < 0.3:
            radius = int(rng.integers(90, 600))
            centre = (int(rng.integers(30, 90)) - radius, PATCH_PX // 2)
            cv2.circle(patch, centre, radius + 200, color, 400, cv2.LINE_AA)
        for _ in range(rng.integers(3)):
            np.rot90(patch, rng.integers(4))[: (rng.integers(1, 4), rng.integers(4, 45))[rng.integers(2)]] = color
    return patch


def _compute_patch_losses(logits: Tensor, coverage: Tensor) -> Tensor:
    losses = F.binary_cross_entropy_with_logits(logits, (2 * coverage).clamp(max=1), reduction="none")
    is_clear = F.max_pool2d(coverage, 3, 1, 1) == 0
    # A few blocks decide whether a cell is erased or a short word is missed, so those have losses of their own.
    false_losses = (losses * is_clear).flatten(1).topk(4).values.mean(dim=1)
    peaks = logits.masked_fill(coverage < 0.5, -torch.inf).flatten(1).topk(3).values
    miss_losses = F.softplus(PEAK_MARGIN - peaks.nan_to_num(neginf=100)).mean(dim=1)
    return losses.mean(dim=(1, 2)) + 0.15 * false_losses + 0.1 * miss_losses


class CaptionTask(TrainingTask):
    """Drawn overlays on `backgrounds`, which is (n, side, side, 3) uint8 with a side of at least PATCH_PX."""

    def __init__(self, net: CaptionNet, backgrounds: UInt8Array) -> None:
        super().__init__()
        self.net = net
        self.backgrounds = backgrounds
        self.fonts = list_training_fonts()

    def _sample_background(self, rng: Generator) -> UInt8Array:
        top, left = rng.integers(self.backgrounds.shape[1] - PATCH_PX + 1, size=2)
        return self.backgrounds[rng.integers(len(self.backgrounds)), top : top + PATCH_PX, left : left + PATCH_PX]

    def _draw_example(self, rng: Generator) -> tuple[UInt8Array, UInt8Array]:
        count = 1 if rng.random() < 0.92 else rng.integers(2, 8)  # exports search the mean of several photos too
        patch = np.mean([self._sample_background(rng) for _ in range(count)], axis=0, dtype=np.float32)
        patch = _vary_background(patch.round().astype(np.uint8), rng)
        region = np.zeros(patch.shape[:2], np.uint8)
        if rng.random() < 0.6:
            size = round(FONT_SIZES_PX[0] * (FONT_SIZES_PX[1] / FONT_SIZES_PX[0]) ** rng.random())
            film = patch.copy()
            region = draw_overlay(patch, rng, self.fonts, size, is_bar=rng.random() < 0.04).region
            if rng.random() < 0.3 and cv2.norm(patch, film, cv2.NORM_INF) > 4 * MIN_CONTRAST:
                opacity = rng.uniform(0.3, 0.6)
                patch = cv2.addWeighted(patch, opacity, film, 1 - opacity, 0)
        if rng.random() < 0.8:
            patch = from_jpeg(to_jpeg(patch, int(rng.integers(60, 99))))
        return patch, cv2.resize(region, None, fx=1 / STRIDE_PX, fy=1 / STRIDE_PX, interpolation=cv2.INTER_AREA)

    def _build_batch(self, rows: Iterable[int], rng: Generator) -> dict[str, np.ndarray]:
        """Rotate and mirror each example. Text is mirrored in a crop that was padded by reflection."""
        features, coverages = [], []
        for row in rows:
            patch, coverage = self.examples[row]
            if rng.random() < 0.5:
                patch, coverage = cv2.transpose(patch), cv2.transpose(coverage)
            if (flip_code := int(rng.integers(-1, 3))) < 2:
                patch, coverage = cv2.flip(patch, flip_code), cv2.flip(coverage, flip_code)
            features.append(compute_features(patch))
            coverages.append(coverage)
        return {"pixels": np.stack(features), "coverage": np.stack(coverages) / np.float32(255)}

    @torch.no_grad()
    def draw_examples(self, count: int, rng: Generator) -> None:
        """Replace the examples. Batches sample them in proportion to their present loss, as most are easy."""
        self.examples = [self._draw_example(rng) for _ in range(count)]
        losses = []
        for rows in batched(range(count), BATCH_SIZE, strict=False):
            pixels, coverage = map(torch.tensor, self._build_batch(rows, rng).values())
            losses += _compute_patch_losses(self.net.eval()(pixels), coverage).tolist()
        priorities = np.clip(np.divide(losses, np.mean(losses)), 0.2, MAX_PRIORITY_FACTOR)
        self.probabilities = priorities / priorities.sum()

    def sample_batch(self, rng: Generator, progress: float) -> dict[str, np.ndarray]:
        return self._build_batch(rng.choice(len(self.examples), BATCH_SIZE, p=self.probabilities), rng)

    def forward(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        return {"blocks": _compute_patch_losses(self.net(batch["pixels"]).float(), batch["coverage"]).mean()}

    def create_optimiser(self, rate: float) -> torch.optim.Optimizer:
        return Muon(self.parameters(), {"lr": rate})

    def get_rate_factor(self, progress: float) -> float:
        """Constant, as the rate decays from stage to stage."""
        return 1.0
