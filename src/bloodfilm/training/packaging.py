"""A trained method as a calibrated model."""

import numpy as np
import torch
from torch import Tensor, nn

from bloodfilm.adaptation import calibration
from bloodfilm.evaluation import predictions, scoring
from bloodfilm.evaluation.labels.examples import Example
from bloodfilm.evaluation.preparation import PredictionOptions
from bloodfilm.inference.card import ModelCard
from bloodfilm.inference.model import Model
from bloodfilm.services.analysis import workers
from bloodfilm.training import crops, fading, graphs, subtypes
from bloodfilm.training.backbones import Backbone
from bloodfilm.training.base_method import Method

MAX_CALIBRATION_CELLS = 1000


class _Exported(nn.Module):
    def __init__(self, method: Method) -> None:
        super().__init__()
        self.method = method
        self.fadable = [module for module in method.modules() if isinstance(module, Backbone) and module.blocks]

    def forward(self, pixels: Tensor, fade: Tensor | None = None) -> tuple[Tensor, ...]:
        hooks = [] if fade is None else [backbone.register_fade_hook(fade) for backbone in self.fadable]
        outputs = self.method.predict(pixels)
        for hook in hooks:
            hook.remove()
        outputs["logits"] = subtypes.gather_logits(outputs["logits"], self.method.heads)
        return tuple(outputs.values())


def export_model(method: Method, name: str, training: dict) -> Model:
    """`training` goes on the card, and names the `method`."""
    size = method.recipe.size
    channels = 4 if method.TAKES_HULL else 3
    with torch.no_grad():
        outputs = list(method.eval().predict(torch.zeros(1, size, size, channels, dtype=torch.uint8)))
    exported = _Exported(method)
    defaults = fading.DEFAULTS if exported.fadable else None
    graph = graphs.to_onnx(exported, size, outputs, channels=channels, defaults=defaults)
    heads = {head: list(values) for head, values in subtypes.map_logit_sources(method.heads).items()}
    card = ModelCard(
        name, training["method"], size, crops.WINDOW_UM / size, heads, method.TAKES_HULL, training=training
    )
    return Model(card, {"describer.onnx": graph})


def calibrate_model(model: Model, train: list[Example], val: list[Example], options: PredictionOptions) -> Model:
    """With temperatures and scores from the val cells, and prototypes for `adapt`."""
    examples = val or train
    cells: list[predictions.Prediction]
    with workers.create_thread_pool(model) as pool:
        cells, _ = predictions.predict_examples(examples[:: len(examples) // MAX_CALIBRATION_CELLS + 1], pool, options)
    features = np.stack([cell.features[0] for cell in cells])
    model = calibration.add_prototypes(model, features, np.array([cell.example.cell_type for cell in cells]))
    if not val:
        return model
    return calibration.calibrate_temperatures(model, cells).copy_with(
        {}, results={"val": scoring.score_predictions(cells).to_dict()}
    )
