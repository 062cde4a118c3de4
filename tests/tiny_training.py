"""The training methods at a size small enough for tests."""

from dataclasses import replace
from functools import cache

import torch

from bloodfilm.evaluation.labels import reader
from bloodfilm.evaluation.preparation import PredictionOptions
from bloodfilm.training import methods, runner

TINY = {"backbone": "test_convnext", "size": "64", "batch": "8", "pretrained": "false", "rate": "0.002"}
TINY_OPTIONS = [word for setting in TINY.items() for word in ("--set", "=".join(setting))]
_OPTIONS = PredictionOptions(centres={})


@cache
def load_crops(classes, size, degraded):
    examples = reader.read_examples(classes / "labels.csv", split="train")
    return runner.extract_crops(examples, _OPTIONS, size, print, outlined=True, degraded=degraded)


def build_from_recipe(name, recipe, classes):
    method_class = methods.get_method_class(name)
    crops = load_crops(classes, recipe.size, recipe.degraded)
    visible = method_class.filter_labels([crop.example for crop in crops], recipe)
    torch.manual_seed(0)
    return method_class(recipe, [replace(crop, example=example) for crop, example in zip(crops, visible, strict=True)])


def build_method(name, classes, preset="cpu", **settings):
    return build_from_recipe(name, methods.get_method_class(name).PRESETS[preset].with_settings(settings), classes)
