"""The two small networks, and what their training shares."""

import torch
from torch import Tensor, nn

from bloodfilm.domain.assessment import PARASITE_STAGES
from bloodfilm.domain.objects import ContentClass
from bloodfilm.domain.red_cell_report import RED_CELL_FINDINGS
from bloodfilm.training.red_cells.bank import CROP
from bloodfilm.training.stem import GroupedStem

USUAL_RED_CELL_UM = 7.2
USUAL_PLATELET_UM = 3.0


def build_layer(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]


class RedCellNet(nn.Module):
    """Seven convolutions on normalised crops. Its outputs are logits, and then the logarithm of a size."""

    names: tuple[str, ...]
    usual_um: float

    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *build_layer(channels, 16, kernel=4, stride=2),
            *build_layer(16, 32, stride=2),
            *build_layer(32, 32),
            *build_layer(32, 64, stride=2),
            *build_layer(64, 64),
            *build_layer(64, 96, stride=2),
            nn.Conv2d(96, 128, 4, bias=False),
            nn.BatchNorm2d(128),
            nn.ReLU(inplace=True),
        )
        self.head = nn.Conv2d(128, classes + 1, 1)
        self.to(memory_format=torch.channels_last)

    def preprocess(self, pixels: Tensor) -> Tensor:
        """(n, SIZE, SIZE × channels) inputs. ONNX Runtime is many times slower along a last axis of three."""
        raise NotImplementedError

    def to_channels(self, pixels: Tensor) -> Tensor:
        """Return the (n, channels, SIZE, SIZE) input of `body` for (n, SIZE, SIZE, 3) uint8 crops."""
        return self.preprocess(pixels).unflatten(2, (CROP.size_px, -1)).permute(0, 3, 1, 2)

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        """Logits and sizes of (n, SIZE, SIZE, 3) uint8 crops."""
        return self.read(self.body(self.to_channels(pixels)))

    def read(self, features: Tensor) -> tuple[Tensor, ...]:
        outputs = self.head(features).flatten(1).float()
        return outputs[:, :-1], outputs[:, -1] / 4


class ShapeNet(RedCellNet):
    """It sees no colour, since in the training fields a cell's class follows its slide's colour."""

    names = ("shapes", "red_cell_um")
    usual_um = USUAL_RED_CELL_UM

    def __init__(self) -> None:
        super().__init__(1, len(RED_CELL_FINDINGS))

    def preprocess(self, pixels: Tensor) -> Tensor:
        green = (pixels.flatten(2)[:, :, ::3].float() - float(CROP.glass_levels[0])) / CROP.red_cell_step
        middle = green[:, 18:46, 18:46].relu() + 0.02
        mean_density = (middle * middle).mean(dim=(1, 2), keepdim=True) / middle.mean(dim=(1, 2), keepdim=True)
        return green / (mean_density + 0.1) - 0.4


class StainNet(RedCellNet):
    names = ("contents", "platelet_um", "stages")
    usual_um = USUAL_PLATELET_UM

    def __init__(self) -> None:
        super().__init__(3, len(ContentClass))
        self.stage_head = nn.Conv2d(128, len(PARASITE_STAGES), 1)

    def read(self, features: Tensor) -> tuple[Tensor, ...]:
        """The third output is the logits of a parasite's stage."""
        return *super().read(features), self.stage_head(features).flatten(1).float()

    def preprocess(self, pixels: Tensor) -> Tensor:
        return (pixels.flatten(2).float() - torch.tensor([40.0, 128, 128] * CROP.size_px, device=pixels.device)) / 32


class ExportedRedCellNet(nn.Module):
    """A network as it is exported: from crops stacked into one tall image, to probabilities and a size in µm."""

    def __init__(self, net: RedCellNet) -> None:
        super().__init__()
        self.net = net
        self.body = nn.Sequential(GroupedStem(net.body[:3]), *list(net.body)[3:])

    def forward(self, strip: Tensor) -> tuple[Tensor, ...]:
        logits, size, *stages = self.net.read(
            self.body(self.net.preprocess(strip.reshape(-1, CROP.size_px, CROP.size_px, 3)))
        )
        size_um = (size.exp() * self.net.usual_um)[None, :, None]
        return logits.softmax(dim=1)[None], size_um, *(values.softmax(dim=1)[None] for values in stages)


def compute_red_cell_losses(net: RedCellNet, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each crop has a set of `allowed` classes, a `label_noise` that caps its loss, and optionally a size."""
    logits, size, *stages = net(batch["pixels"])
    allowed = (logits.softmax(dim=1) * batch["allowed"]).sum(dim=1)
    known = batch["diameter_um"].isfinite()
    errors = size[known] - (batch["diameter_um"][known] / net.usual_um).log()
    losses = {
        "class": -(allowed + batch["label_noise"] + 1e-6).log().mean() - 0.01 * logits.log_softmax(dim=1).mean(),
        "size": 3 * errors.abs().sum() / len(size),
    }
    if stages:
        allowed_stages = (stages[0].softmax(dim=1) * batch["stages"]).sum(dim=1)[batch["stages"].any(dim=1)]
        losses["stage"] = -0.4 * (allowed_stages + 0.01).log().sum() / len(size)
    return losses
