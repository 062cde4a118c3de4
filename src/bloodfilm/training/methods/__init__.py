"""The training methods, by name. Each is one module behind the shared loop."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bloodfilm.training.base_method import Method

_CLASSES = {
    "plain": "Plain",
    "p4bc": "P4BC",
    "drfa-net": "DRFANet",
    "attrigen": "AttriGen",
    "two-dcnn": "TwoDCNN",
    "shape-aware": "ShapeAware",
    "knowledge": "Knowledge",
}
NAMES = tuple(_CLASSES)
BASELINES = ("svm", "mlp", "tree", "forest")


def get_method_class(name: str) -> type[Method]:
    return getattr(importlib.import_module(f"{__name__}.{name.replace('-', '_')}"), _CLASSES[name])
