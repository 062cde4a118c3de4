"""A second input of the classifier's graph, through which `explain` ablates features.

`fade` is a grid over the crop. Where it is 1, the features of a middle layer become their mean over the crop.
It defaults to 0, which leaves the output unchanged.
"""

import numpy as np
from torch import Tensor
from torch.nn import functional as F

GRID = 8
DEFAULTS = {"fade": np.zeros((1, 1, GRID, GRID), np.float32)}


def apply_fade(maps: Tensor, fade: Tensor | None) -> Tensor:
    """(n, channels, h, w) feature maps, each position interpolated towards the mean by its value of `fade`."""
    if fade is None:
        return maps
    map_size = [int(side) for side in maps.shape[2:]]
    if map_size != [GRID, GRID]:
        fade = F.interpolate(fade, map_size, mode="bilinear")
    return maps + fade * (maps.mean((2, 3), keepdim=True) - maps)
