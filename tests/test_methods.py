"""One contract for all methods, and for each a test that fails if its own idea is switched off."""

import copy
from functools import cache

import numpy as np
import pytest
import torch
from tiny_training import TINY, build_from_recipe, build_method
from torch.nn import functional as F

from bloodfilm.evaluation.labels import reader
from bloodfilm.training import fading, loop, methods, packaging, runner
from bloodfilm.white_cells.morphology import add_hull_channel

STEPS = 60
MAX_LOSS_RATIOS = {"p4bc": 0.92, "attrigen": 0.85}  # these spend under a third of their steps on the type
SETTINGS = {
    "p4bc": TINY | {"queue": "16", "attribute": "cytoplasm_texture"},
    "attrigen": TINY | {"backbone": "test_vit", "type_backbone": "test_convnext"},
    "shape-aware": TINY | {"shape_backbone": "test_convnext"},
}


class Killed(Exception):
    pass


def build_tiny_method(name, classes, **settings):
    return build_method(name, classes, **SETTINGS.get(name, TINY) | settings)


def stack_pixels(method):
    images = [add_hull_channel(crop.pixels) if method.TAKES_HULL else crop.pixels for crop in method.main_crops]
    return torch.from_numpy(np.stack(images))


def predict_logits(method, pixels=None):
    with torch.no_grad():
        logits = method.eval().predict(stack_pixels(method) if pixels is None else pixels)["logits"]
    return dict(zip(method.heads, logits.split(method.widths, 1), strict=True))


def compute_type_loss(method):
    targets = [method.heads["cell_type"].index(crop.example.cell_type) for crop in method.main_crops]
    return F.cross_entropy(predict_logits(method)["cell_type"], torch.tensor(targets)).item()


def compute_step_losses(method):
    batch = method.sample_batch(np.random.default_rng(0), 0.5)
    return method({name: torch.from_numpy(values) for name, values in batch.items()}, 0.5)


@pytest.fixture(scope="module")
def trained(classes, tmp_path_factory):
    @cache
    def train(name):
        method = build_tiny_method(name, classes)
        runner.run_stages(method, 4 * STEPS if name == "p4bc" else STEPS, tmp_path_factory.mktemp(name), print)
        return method

    return train


@pytest.mark.parametrize("name", methods.NAMES)
def test_the_loss_falls_and_onnx_agrees_with_pytorch(name, classes, trained):
    method = trained(name)
    assert compute_type_loss(method) < MAX_LOSS_RATIOS.get(name, 0.55) * compute_type_loss(
        build_tiny_method(name, classes)
    )
    pixels = stack_pixels(method)[:1]
    graph = packaging.export_model(method, name, {"method": name}).classifier
    outputs = graph(pixels[0].numpy())
    for output, expected in method.predict(pixels).items():
        np.testing.assert_allclose(outputs[output], expected[0].detach(), atol=1e-4)
    if name != "drfa-net":  # it is explained by its score map
        faded = graph(pixels[0].numpy(), fade=fading.DEFAULTS["fade"] + 1)
        assert np.abs(faded["embedding"] - outputs["embedding"]).max() > 1e-3


@pytest.mark.parametrize("name", methods.NAMES)
def test_a_killed_run_resumes_to_the_same_weights(name, classes, tmp_path, monkeypatch):
    whole, killed, resumed = (build_tiny_method(name, classes) for _ in range(3))
    last_checkpoint = tmp_path / "parts" / f"{len(whole.get_stages()) - 1}.pt"

    def interrupt_after_checkpoint(text):
        if last_checkpoint.exists():
            raise Killed

    runner.run_stages(whole, 8, tmp_path / "whole", print)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(loop, "SAVE_EVERY_S", 0)
        runner.run_stages(killed, 8, tmp_path / "parts", interrupt_after_checkpoint)
    runner.run_stages(resumed, 8, tmp_path / "parts", print)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", methods.NAMES)
def test_the_paper_preset_takes_a_real_step_in_every_stage(name, classes, shallow_backbones):
    method = build_method(name, classes, "paper", pretrained="false", batch="2", size="64")
    for stage in method.get_stages():
        method.start_stage(stage)
        sum(compute_step_losses(method).values()).backward()
        weights = next(
            parameter
            for parameter in reversed(list(method.parameters()))
            if parameter.grad is not None and parameter.grad.any()
        )
        before = weights.detach().clone()
        method.create_optimiser(method.recipe.rate).step()
        method.zero_grad()
        assert torch.isfinite(weights).all() and not torch.equal(before, weights)


def test_vgg19_weights_transfer_to_matching_vgg16_layers(classes, shallow_backbones):
    method = build_method("two-dcnn", classes, "paper", pretrained="false", size="64")
    method.start_stage("second module")
    donors, recipients = (
        [layer for layer in body.network.features if isinstance(layer, torch.nn.Conv2d)]
        for body in (method.first_body, method.body)
    )
    # VGG19's last three blocks have a fourth convolution: its 7th, 11th and 15th, counted from 0.
    for recipient, donor in zip(recipients, (0, 1, 2, 3, 4, 5, 6, 8, 9, 10, 12, 13, 14), strict=True):
        assert torch.equal(recipient.weight, donors[donor].weight)
    assert [layer.kernel.in_channels for layer in method.deformable] == [64, 128, 256, 512, 512]
    first_module = [*method.first_body.network.parameters(), *method.first_head.parameters()]
    for_three_more_classes = 3 * 257
    assert sum(weights.numel() for weights in first_module) + for_three_more_classes == 20_419_910  # the paper's


@pytest.mark.parametrize("name", ["p4bc", "drfa-net", "attrigen", "two-dcnn", "shape-aware"])
def test_each_ablation_changes_what_is_learnt(name, classes, tmp_path):
    full = build_tiny_method(
        name, classes, **{"attribute": ""} if name == "p4bc" else {}
    )  # A and C need several attributes
    ablated = [build_from_recipe(name, recipe, classes) for recipe in full.list_ablations(full.recipe).values()]
    results = [runner.run_stages(method, 4, tmp_path / str(id(method)), print) for method in (full, *ablated)]
    last_losses = {str([stage.history[-1] for stage in result.values()]) for result in results}
    assert len(last_losses) == len(results) > 1


def test_candidate_sets_teach_an_attribute_that_has_no_labels(classes, tmp_path):
    (tmp_path / "sets.toml").write_text(
        '[neutrophil]\nlobed = ["yes"]\n[lymphocyte]\nlobed = ["no"]\n[monocyte]\nlobed = ["no", "yes"]'
    )
    method = build_tiny_method("p4bc", classes, attribute="", candidates=str(tmp_path / "sets.toml"))
    runner.run_stages(method, 2 * STEPS, tmp_path, print)
    types = np.array([crop.example.cell_type for crop in method.main_crops])
    lobed = predict_logits(method)["lobed"].softmax(1)[:, 1]
    assert lobed[types == "neutrophil"].min() > 0.5 > lobed[types == "lymphocyte"].max()


def test_p4bc_starts_from_the_first_value_that_every_type_allows(classes):
    method = build_method("p4bc", classes, **TINY)
    start = dict(zip(method.attributes, method.pseudo_labels[0].split(method.widths[1:]), strict=True))
    assert start["nuclear_cytoplasmic_ratio"].tolist() == [0.25, 0.75]
    assert start["cytoplasm_texture"].tolist() == [1, 0]  # a neutrophil's can only be clear
    assert build_method("p4bc", classes, **TINY, lean="false").pseudo_labels[0, :2].tolist() == [0.5, 0.5]


def test_the_score_map_finds_the_cell_and_nothing_else_reaches_the_classifier(trained):
    method = copy.deepcopy(trained("drfa-net"))
    predicted_mask = method.predict(stack_pixels(method))["score_map"][:, 0] > 0.5
    cells = torch.from_numpy(np.stack([crop.mask[4::8, 4::8] > 0 for crop in method.main_crops]))
    assert 2 * (predicted_mask & cells).sum() / (predicted_mask.sum() + cells.sum()) > 0.8
    assert predict_logits(method)["cell_type"].std(0).min() > 0.01
    method.score.bias.data.fill_(-1e4)
    assert predict_logits(method)["cell_type"].std(0).max() < 1e-5


def test_deformable_offsets_affect_logits(trained):
    method = copy.deepcopy(trained("two-dcnn"))
    with_offsets = predict_logits(method)["cell_type"]
    for layer in method.deformable:
        for weights in layer.offsets.parameters():
            weights.data.zero_()
    assert (predict_logits(method)["cell_type"] - with_offsets).abs().max() > 1e-4


def test_only_the_second_module_sees_degraded_copies(trained):
    method = copy.deepcopy(trained("two-dcnn"))
    roughness = {}
    for stage in method.get_stages():
        method.start_stage(stage)
        views = np.concatenate([method.sample_batch(np.random.default_rng(seed), 0)["pixels"] for seed in range(3)])
        roughness[stage] = np.median(np.abs(np.diff(views.astype(float), axis=1)), axis=(1, 2, 3)).max()
    assert roughness["second module"] > 2 * roughness["first module"]


def test_hull_is_training_input_and_affects_logits(trained):
    method = trained("shape-aware")
    pixels = stack_pixels(method)
    augmented = method.augment(method.main_crops[0], np.random.default_rng(0))
    assert augmented[..., 3].mean() == pytest.approx(pixels[0, ..., 3].numpy().mean(), rel=0.15)
    with_hulls = predict_logits(method, pixels)["cell_type"]
    pixels[..., 3] = 0
    assert (predict_logits(method, pixels)["cell_type"] - with_hulls).abs().max() > 0.01


def test_attrigens_second_network_alone_learns_the_attributes(classes, trained):
    method = copy.deepcopy(trained("attrigen"))
    granular = torch.tensor([crop.example.labels["granularity"] == "yes" for crop in method.main_crops])
    before = predict_logits(method)
    method.bodies[1].load_state_dict(build_tiny_method("attrigen", classes).bodies[1].state_dict())
    after = predict_logits(method)
    assert torch.equal(after["cell_type"], before["cell_type"])
    with_it, without = (F.cross_entropy(logits["granularity"], granular.long()) for logits in (before, after))
    assert with_it < 0.9 * without


def test_the_rules_teach_attributes_without_a_label(classes):
    method = build_tiny_method("knowledge", classes, labelled="0")
    soft = dict(zip(method.attributes, torch.from_numpy(method.soft_labels).split(method.widths[1:], 1), strict=True))
    is_neutrophil = [crop.example.cell_type == "neutrophil" for crop in method.main_crops]
    assert (soft["granularity"][:, 1] > 0.5).tolist() == is_neutrophil


def test_the_knowledge_method_sees_no_more_labels_than_allowed(classes):
    examples = reader.read_examples(classes / "labels.csv")
    knowledge = methods.get_method_class("knowledge")
    for allowed in (0, 5):
        visible = knowledge.filter_labels(examples, knowledge.PRESETS["cpu"].with_settings({"labelled": str(allowed)}))
        assert (len(visible), sum("cell_size" in example.labels for example in visible)) == (30, allowed)
