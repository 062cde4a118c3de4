"""The white-cell classifier: type, subtype, attributes, masks and an embedding from one forward pass."""

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bloodfilm.domain.vocabulary import ATTRIBUTES, OTHER, TYPE_HEAD, TYPES, get_subtype_head
from bloodfilm.training import fading

BACKBONE = "convnext_atto.d2_in1k"
# The subtypes that some training set labels, by type. "" is a lymphocyte that is not reactive.
TRAINED_SUBTYPES = {
    "neutrophil": ("band", "segmented"),
    "immature_granulocyte": ("promyelocyte", "myelocyte", "metamyelocyte"),
    "lymphocyte": ("", "reactive"),
    "blast": ("myeloblast", "lymphoblast", "abnormal_promyelocyte"),
    "erythroblast": ("proerythroblast", "basophilic", "polychromatic", "orthochromatic"),
}
HEADS = {
    TYPE_HEAD: (*TYPES, OTHER),
    **{get_subtype_head(name): values for name, values in TRAINED_SUBTYPES.items()},
    **ATTRIBUTES,
}
HEAD_WIDTHS = [len(values) for values in HEADS.values()]
SUBTYPE_HEAD_COUNT = len(TRAINED_SUBTYPES)
# The last three heads. They read the cytoplasm's features alone, so that they cannot answer from the nucleus.
GRANULE_HEADS = ("granule_type", "granule_colour", "granularity")
GRANULE_WIDTH = sum(len(HEADS[name]) for name in GRANULE_HEADS)
FADED_STAGE = 2
GLASS_LEVEL = 4.0
INPUT_MEAN = 2.4
# How far green may fall below red and blue, as a share of the glass: about as far as in a laboratory camera's nuclei.
MAX_MAGENTA = 0.42


def _average_blocks(x: Tensor, side: int) -> Tensor:
    """Average pooling. ONNX Runtime is quicker when rows are averaged first."""
    return F.avg_pool2d(x.unflatten(2, (-1, side)).mean(3), (1, side))


def balance_colours(pixels: Tensor) -> Tensor:
    """Convert (n, H, W, 3) uint8 to (n, 3, H, W), with black at 0, background at GLASS_LEVEL and saturation limited."""
    x = pixels.permute(0, 3, 1, 2).float()
    with torch.autocast(x.device.type, enabled=False):
        blocks = _average_blocks(x, 4).flatten(2)
        gain = GLASS_LEVEL / blocks.amax(2).clamp(min=16)[:, None]
        magenta = ((gain * x.new_tensor([0.5, -1, 0.5])) @ blocks).amax(2, keepdim=True) / GLASS_LEVEL
        saturation = MAX_MAGENTA / magenta.clamp(min=MAX_MAGENTA)
        mixture = saturation * (torch.eye(3, device=x.device) - 1 / 3) + 1 / 3
        return ((mixture * gain) @ x.flatten(2)).view_as(x)


def _pool_cytoplasm(features: Tensor, cover: Tensor) -> Tensor:
    """Average (n, channels, h, w) `features` over the cytoplasm. `cover` is (n, 2, h, w): cell and nucleus shares."""
    weight = ((cover[:, :1] - cover[:, 1:]).relu() * (1 - cover[:, 1:])).square() + 1e-5
    return (features * weight).sum((2, 3)) / weight.sum((2, 3))


class WhiteCellClassifier(nn.Module):
    """(n, 128, 128, 3) uint8 to head logits, (n, 2, 64, 64) cell and nucleus logits, and an embedding."""

    def __init__(self, pretrained: bool = False) -> None:
        super().__init__()
        # Linear layers in place of 1x1 convolutions: the same weights, and faster in int8.
        body = timm.create_model(BACKBONE, num_classes=0, conv_mlp=False)
        if pretrained:
            weights = timm.create_model(BACKBONE, num_classes=0, pretrained=True).state_dict()
            body.load_state_dict({key: weights[key].reshape(value.shape) for key, value in body.state_dict().items()})
        self.stem = body.stem
        self.stages = body.stages
        widths = [info["num_chs"] for info in body.feature_info]
        self.lateral = nn.ModuleList(nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 16)) for width in widths)
        self.outline = nn.Sequential(nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 8, 1))
        self.norm = nn.LayerNorm(widths[-1])
        self.head = nn.Linear(widths[-1] + 2, sum(HEAD_WIDTHS) - GRANULE_WIDTH)
        width = widths[FADED_STAGE]
        self.granule_head = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 96), nn.GELU(), nn.Linear(96, GRANULE_WIDTH)
        )

    def forward(self, pixels: Tensor, fade: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        x = self.stem(balance_colours(pixels) - INPUT_MEAN)
        levels = []
        for index, stage in enumerate(self.stages):
            x = stage(x)
            levels.append(x)
            if index == FADED_STAGE:
                x = faded = fading.apply_fade(x, fade)
        merged = None
        for level, lateral in zip(levels[::-1], self.lateral[::-1], strict=True):
            side = lateral(level.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
            merged = side if merged is None else side + F.interpolate(merged, scale_factor=2.0)
        masks = F.pixel_shuffle(self.outline(merged), 2).float()
        # Masked pooling keeps neighbouring cells, which identify the lab, out of the embedding.
        fine_cover = _average_blocks(masks.detach().sigmoid(), 8)
        cover = F.avg_pool2d(fine_cover, 2)
        weight = cover[:, :1] + 0.05
        embedding = self.norm((x * weight).sum((2, 3)) / weight.sum((2, 3)))
        extent = (cover.mean((2, 3)).sqrt() - 0.45) * 20
        logits = self.head(torch.cat([embedding, extent], 1))
        granule_logits = self.granule_head(_pool_cytoplasm(faded, fine_cover))
        return torch.cat([logits, granule_logits], 1).float(), masks, embedding
