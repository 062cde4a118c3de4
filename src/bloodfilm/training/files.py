"""Images, cached arrays and weights for the bundled networks' recipes."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

from bloodfilm.domain.arrays import UInt8Array


def read_rgb(path: Path) -> UInt8Array:
    with Image.open(path) as image:
        return np.array(image.convert("RGB"))


def load_cached_array(path: Path, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """The array at `path`, computed and saved first if the file does not exist."""
    if not path.exists():
        np.save(part := path.with_suffix(".part.npy"), compute())
        part.replace(path)
    return np.asarray(np.load(path, mmap_mode="r"))


def save_weights(net: nn.Module, path: Path) -> None:
    """In half precision."""
    path.parent.mkdir(parents=True, exist_ok=True)
    state = {name: value.half() if value.is_floating_point() else value for name, value in net.state_dict().items()}
    save_file({name: value.contiguous() for name, value in state.items()}, path)


def load_weights(net: nn.Module, path: Path) -> None:
    net.load_state_dict(load_file(path))
