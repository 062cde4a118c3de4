"""The published methods' special losses and layers, against values worked out separately."""

import math

import numpy as np
import pytest
import timm
import torch
from conftest import draw_crop
from skimage.feature import graycomatrix, graycoprops
from torchvision.ops import deform_conv2d

from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.vocabulary import HeadKind, get_head_kind
from bloodfilm.evaluation.labels.examples import Example
from bloodfilm.evaluation.scoring import drop_ambiguous_examples
from bloodfilm.training import backbones, baselines, contrast, fading, knowledge_files, soft_labels, subtypes
from bloodfilm.training.knowledge_files import AttributeRule, MeasurementLimit
from bloodfilm.training.methods import drfa_net, shape_aware, two_dcnn
from bloodfilm.training.weight_transfer import check_transfer, transfer_weights
from bloodfilm.white_cells.morphology import add_hull_channel, segment_nuclei


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_the_contrastive_loss():
    pool = torch.tensor([[1.0, 0], [0.8, 0.6], [0, 1], [1, 0]])
    loss = contrast.compute_contrastive_loss(pool[:1], pool, torch.tensor([0, 0, 1, -1]), torch.tensor([0.6]))
    assert loss.item() == pytest.approx(0.6 * math.log(1 + math.exp(-0.8 / 0.07)), abs=1e-6)
    loss = contrast.compute_contrastive_loss(pool[:1], pool, torch.tensor([1, 0, 1, -1]), torch.tensor([0.6]))
    assert loss.item() == pytest.approx(0.6 * math.log(1 + math.exp(0.8 / 0.07)))


def test_prototypes_and_candidate_sets():
    moved = contrast.update_prototypes(torch.eye(2), torch.tensor([[0.0, 1]]), torch.tensor([0]))
    assert moved.flatten().tolist() == pytest.approx(
        [0.99 / math.hypot(0.99, 0.01), 0.01 / math.hypot(0.99, 0.01), 0, 1]
    )
    assert contrast.select_candidate(torch.tensor([[9.0, 1, 2]]), torch.tensor([[False, True, True]])).item() == 2


def test_duplicate_pairs_are_dropped(model):
    row = {name: values[0] for name, values in model.card.heads.items() if get_head_kind(name) is not HeadKind.SUBTYPE}
    examples = [
        Example("a", row),
        Example("b", row | {"cell_type": "monocyte"}),
        Example("c", row | {"cell_size": "small"}),
    ]
    assert [example.name for example in drop_ambiguous_examples(examples)] == ["c"]


def test_deformable_convolution_agrees_with_torchvision():
    images, offsets, weight = torch.randn(2, 3, 5, 7), 2 * torch.randn(2, 18, 5, 7), torch.randn(4, 3, 3, 3)
    torch.testing.assert_close(
        two_dcnn.apply_deformable_conv(images, offsets, weight),
        deform_conv2d(images, offsets, weight, padding=1),
        atol=1e-4,
        rtol=0,
    )


def test_resnet_transfer_matches_layers_by_name():
    deep, shallow = (timm.create_model("test_resnet", layers=(blocks,) * 4) for blocks in (2, 1))
    transfer_weights(deep, shallow)
    assert torch.equal(shallow.layer3[0].conv2.weight, deep.layer3[0].conv2.weight)
    for donor, recipient in ((shallow, deep), (timm.create_model("test_convnext"), shallow)):
        with pytest.raises(BloodfilmError, match="at least as deep"):
            check_transfer(donor, recipient)


def test_a_refinement_chain():
    class Sum(torch.nn.Module):
        def forward(self, both):
            return both.sum(1, keepdim=True)

    chain = drfa_net.RefinementChain(8, 3)
    chain.start, chain.steps = torch.nn.Identity(), torch.nn.ModuleList([Sum(), Sum()])
    assert chain([torch.full((1, 1, 1, 1), value) for value in (1.0, 10.0, 100.0)]).item() == 12 + (12 + 100)


def test_shape_attention():
    layer = shape_aware.ShapeAttention(1, 1, hidden=1)
    for parameter, value in zip(layer.parameters(), (2, 0, 0.5, 0), strict=True):
        parameter.data.fill_(value)
    assert layer(torch.tensor([[4.0]]), torch.tensor([[math.log(3)]]))[0].tolist() == pytest.approx([4, math.log(3), 3])


def test_the_hull_spans_the_lobes():
    pixels = np.ascontiguousarray(draw_crop("neutrophil", red_cell_um=None).pixels[70:270, 70:270])
    assert (
        segment_nuclei(pixels)[100, 100],
        add_hull_channel(pixels)[100, 100, 3],
        add_hull_channel(pixels)[5, 5, 3],
    ) == (0, 255, 0)


@pytest.mark.parametrize("name", ["test_convnext", "test_vit"])
def test_zero_fade_leaves_output_unchanged(name):
    backbone = backbones.Backbone(name, 64, pretrained=False).eval()
    images = torch.randn(1, 3, 64, 64)
    fade = torch.zeros(1, 1, fading.GRID, fading.GRID)
    expected = backbone(images)
    with backbone.register_fade_hook(fade):
        torch.testing.assert_close(backbone(images), expected)
        fade[..., :4, :4] = 1
        assert not torch.allclose(backbone(images), expected, atol=1e-3)
    assert torch.equal(backbone(images), expected)


def test_texture_features_agree_with_scikit_image():
    matrix = graycomatrix(np.random.default_rng(0).integers(8, size=(9, 9)), [1], [0], 8, symmetric=True, normed=True)
    actual = baselines.compute_haralick_features(matrix[..., 0, 0])
    expected = [
        graycoprops(matrix, name).item() for name in ("variance", "homogeneity", "contrast", "ASM", "correlation")
    ]
    assert [actual[index] for index in (0, 1, 2, 4, 5)] == pytest.approx(expected)
    assert baselines.extract_features(draw_crop("monocyte").pixels[110:230, 110:230]).shape == (65,)


def test_rules_split_a_cell_that_lies_on_a_limit():
    written = [AttributeRule("big", (MeasurementLimit("diameter_um", 13, over=True),)), AttributeRule("small")]
    probabilities = soft_labels.apply_rules(
        written, ["big", "small"], {"diameter_um": np.array([20, 13, np.nan, 6])}, {"diameter_um": 1}
    )
    assert probabilities[:, 0].round(3).tolist() == [1, 0.5, 0.5, 0]


@pytest.mark.parametrize(
    "written",
    ["3", "[]", '[{ value = "big", girth_over = 2 }, { value = "small" }]', '[{ value = "big", lobes_over = 2 }]'],
)
def test_invalid_rule_raises_error(written, tmp_path):
    (tmp_path / "rules.toml").write_text(f"[Neutrophils]\ncell_size = {written}")
    with pytest.raises(BloodfilmError, match="neutrophil's cell_size"):
        knowledge_files.read_attribute_rules(tmp_path / "rules.toml")


def test_a_types_probability_is_the_sum_of_its_fine_classes():
    neutrophils = [subtypes.FineClass("neutrophil", subtype).label for subtype in ("", "band", "segmented")]
    heads = {"cell_type": ["blast", *neutrophils], "toxic": ["no", "yes"]}
    odds = subtypes.gather_logits(torch.tensor([[1.0, 2, 3, 4, 5, 6]]).log(), heads).exp()
    assert odds[0].tolist() == pytest.approx([1, 9, 5, 6, 3, 4])
    assert list(subtypes.map_logit_sources(heads)["subtype:neutrophil"]) == ["band", "segmented"]
