"""The detector: centres and boxes of white cells, red cells and platelets, and the scale, as dense maps."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bloodfilm.detection import maps
from bloodfilm.domain import geometry
from bloodfilm.training.bundled import boxed, clutter, mosaics, stain
from bloodfilm.training.loop import Batch, TrainingTask
from bloodfilm.training.stem import GroupedStem

BATCH_SIZE = 16
GRID = mosaics.SIZE // maps.STRIDE


def _make_conv_block(inputs: int, outputs: int, stride: int = 1, kernel: int = 3) -> nn.Sequential:
    kernel += stride - 1 if kernel > 1 else 0  # even kernels keep strided maps centred
    padding = (kernel - stride) // 2
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, padding, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
    )


def _normalize_illumination(pixels: Tensor) -> Tensor:
    """(n, H, W × 3) pixels over the nearby glass, which removes the lamp's colour and its unevenness.

    Every step runs along a long last axis, since ONNX Runtime is many times slower along a short one.
    """
    rows = pixels.flatten(2).float()
    count, height, _ = rows.shape
    columns = rows.unflatten(1, (-1, 2)).sum(2).transpose(1, 2)
    sums = columns.reshape(count, -1, 2, 3 * height // 2).sum(2)
    brightest = sums.unflatten(1, (-1, 8)).amax(2).unflatten(2, (3, -1, 8)).amax(4).permute(0, 2, 3, 1)
    glass = F.avg_pool2d(F.max_pool2d(brightest / 4, 5, 1, 2), 3, 1, 1, count_include_pad=False)
    gain = (4.0 / glass.clamp(min=40)).permute(0, 2, 3, 1).repeat(1, 1, 1, 16).flatten(2)
    return (rows.unflatten(1, (-1, 16)) * gain[:, :, None]).flatten(1, 2) - 3.0


class DetectorNet(nn.Module):
    """Maps (n, H, W, 3) uint8 to (n, H/4, W/4, 10). The receptive field is about 60 µm."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(_make_conv_block(3, 16, 2), _make_conv_block(16, 32, 2), _make_conv_block(32, 32))
        self.middle = nn.Sequential(_make_conv_block(32, 64, 2), _make_conv_block(64, 64))
        self.coarse = nn.Sequential(
            _make_conv_block(64, 96, 2),
            _make_conv_block(96, 96),
            _make_conv_block(96, 96),
            _make_conv_block(96, 64, kernel=1),
        )
        self.rise = nn.Sequential(_make_conv_block(64, 64), _make_conv_block(64, 32, kernel=1))
        self.head = nn.Sequential(_make_conv_block(32, 48), nn.Conv2d(48, maps.CHANNELS, 1))
        self.head.state_dict()["1.bias"][:3] = -3.0

    def forward(self, pixels: Tensor) -> Tensor:
        return self.decode_features(
            self.fine(_normalize_illumination(pixels).unflatten(2, (-1, 3)).permute(0, 3, 1, 2))
        )

    def decode_features(self, fine: Tensor) -> Tensor:
        middle = self.middle(fine)
        middle = self.rise(middle + F.interpolate(self.coarse(middle), scale_factor=2.0))
        return self.head(fine + F.interpolate(middle, scale_factor=2.0)).permute(0, 2, 3, 1).float()

    @torch.no_grad()
    def predict_maps(self, pixels: np.ndarray) -> np.ndarray:
        """The maps of one (H, W, 3) image."""
        return self.eval()(torch.from_numpy(pixels)[None])[0].numpy()


class ExportedDetector(nn.Module):
    """The detector with a stem that is faster in ONNX Runtime."""

    def __init__(self, net: DetectorNet) -> None:
        super().__init__()
        first, *rest = net.fine
        self.net = net
        self.fine = nn.Sequential(GroupedStem(first), *rest)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.net.decode_features(self.fine(_normalize_illumination(pixels)))


def encode_targets(cells: np.ndarray) -> dict[str, np.ndarray]:
    """Return the heat maps, loss masks, box targets and film mask on the output grid."""
    heat = np.zeros((GRID, GRID, 3), np.float32)
    counts = np.ones((GRID, GRID, 3), np.float32)
    shape = np.zeros((GRID, GRID, 4), np.float32)
    weight, film = np.zeros((2, GRID, GRID), np.float32)
    if len(cells):
        centres = geometry.compute_centers(cells[:, :4]) / maps.STRIDE - 0.5
        sizes = np.maximum(cells[:, 2:4] - cells[:, :2], 1)
        peaks = np.clip(centres.round(), 0, GRID - 1)
        steps = (np.arange(GRID)[None, :, None] - peaks[:, None]) / np.maximum(sizes / maps.STRIDE, 3)[:, None]
        distance = (steps[:, None, :, 0] ** 2 + steps[:, :, None, 1] ** 2).astype(np.float32)  # in box widths, squared
        is_labelled = cells[:, 5] >= boxed.MIN_LABEL_SCORE
        bumps = np.exp(-distance / (2 * 0.15**2)) * is_labelled[:, None, None]
        for kind in range(3):
            is_kind = cells[:, 4] == kind
            heat[..., kind] = bumps[is_kind].max(axis=0, initial=0)
            counts[..., kind] = (distance[is_kind & ~is_labelled].min(axis=0, initial=1) > 0.2) | (heat[..., kind] == 1)
        owner = bumps.argmax(axis=0)
        shape[..., :2] = centres[owner] - np.stack(np.meshgrid(np.arange(GRID), np.arange(GRID)), -1)
        shape[..., 2:] = np.log(sizes / maps.BASE_SIZE_PX)[owner]
        weight = bumps.max(axis=0) ** 2 * np.where(cells[owner, 4] == maps.RED, 1, 3)
        film = distance.min(axis=0) < 0.25
    return {"heat": heat, "counts": counts, "shape": shape, "weight": weight, "film": film}


class DetectorTask(TrainingTask):
    def __init__(self, net: DetectorNet, source: mosaics.MosaicSampler) -> None:
        super().__init__()
        self.net = net.to(memory_format=torch.channels_last)
        self.source = source

    def _sample(self, rng: np.random.Generator) -> dict:
        """Mostly near the working scale; else anywhere that a probe may land, or no blood at all."""
        kind = rng.choice(["near", "far", "unusable", "not blood"], p=[0.6, 0.27, 0.05, 0.08])
        spread = {"near": rng.normal(0, 0.17), "far": rng.uniform(-1.05, 1.0)}
        log_scale = spread.get(kind, rng.uniform(-2.8, -1.5) if rng.random() < 0.6 else rng.uniform(1.4, 1.8))
        if kind == "not blood":
            mosaic = mosaics.Mosaic(
                stain.simulate_camera(clutter.generate_non_blood_image(mosaics.SIZE, rng), rng), np.zeros((0, 6))
            )
        else:
            mosaic = self.source.sample_mosaic(maps.UM_PER_PX * np.exp(log_scale), rng)
        targets = encode_targets(mosaic.cells if kind in spread else np.zeros((0, 6)))
        if kind == "far" and abs(log_scale) > 0.55:
            targets["counts"] *= 0
            targets["weight"] *= 0
        return {"pixels": mosaic.pixels, "log_scale": np.float32(log_scale)} | {
            name: np.float32(target) for name, target in targets.items()
        }

    def sample_batch(self, rng: np.random.Generator, progress: float) -> dict[str, np.ndarray]:
        samples = [self._sample(rng) for _ in range(BATCH_SIZE)]
        return {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}

    def forward(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        out = self.net(batch["pixels"])
        logits = out[..., :3]
        heat = batch["heat"]
        film = batch["film"]
        probability = logits.sigmoid()
        peak = heat == 1
        focal = -torch.where(
            peak,
            (1 - probability) ** 2 * F.logsigmoid(logits),
            (1 - heat) ** 4 * probability**2 * F.logsigmoid(-logits),
        )
        focal = (focal * batch["counts"]).sum((0, 1, 2)) * focal.new_tensor([3.0, 1.0, 2.0])
        shape = (out[..., 3:7] - batch["shape"]).abs() * out.new_tensor([0.4, 0.4, 2, 2])
        error = out[..., maps.SCALE] - batch["log_scale"][:, None, None]
        spread = out[..., maps.SPREAD]
        scale_weights = film * torch.exp(-2 * spread.detach())
        pooled = (scale_weights * error).sum((1, 2)) / (scale_weights.sum((1, 2)) + 1e-3)
        laplace = error.abs() * torch.exp(-spread) / 0.1 + spread
        return {
            "heat": focal.sum() / (8 * BATCH_SIZE),
            "box": (shape.sum(-1) * batch["weight"]).sum() / (batch["weight"].sum() + 1),
            "film": 2 * F.binary_cross_entropy_with_logits(out[..., maps.FILM], film),
            "scale": 0.3 * (laplace * film).sum() / (film.sum() + 1) + 4 * pooled.abs().mean(),
        }
