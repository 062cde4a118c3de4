"""The parts of the bundled networks' recipe."""

import math

import numpy as np
import pytest
import torch

from bloodfilm.detection import maps
from bloodfilm.training.bundled import describer, distillation, finder, labelled, morphology, stain
from bloodfilm.training.stem import GroupedStem


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_detector_targets_decode_to_boxes():
    cells = np.array([[10.5, 20, 45, 58, maps.WHITE, 1], [70, 70, 88, 90.5, maps.RED, 1]])
    targets = finder.encode_targets(cells)
    detections = maps.decode_boxes(np.dstack([(targets["heat"] - 0.9) * 50, targets["shape"]]), 0.5)
    np.testing.assert_allclose(detections.boxes[np.argsort(detections.kinds)], cells[:, :4], atol=1e-3)


def test_stain_transfer_takes_one_labs_colours_to_anothers():
    source, target = np.array([[1.2, 1.8, 0.6], [0.1, 0.5, 0.4]]), np.array([[0.5, 1.5, 0.6], [0.3, 0.4, 0.3]])
    moved = source @ stain.compute_transfer_matrix(source, target).T
    assert np.abs(moved - target).max() < 0.25 * np.abs(source - target).max()


def test_noisy_label_loss_is_capped():
    logits, targets = torch.tensor([[0.0, 0.0], [0.0, 30.0], [0.0, 30.0]]), torch.zeros(3, dtype=torch.long)
    losses = labelled.compute_noisy_cross_entropy(logits, targets, torch.tensor([0.1, 0.1, 0.0]))
    assert losses.tolist() == pytest.approx([math.log(2), -math.log(0.05), 30])


def test_soft_targets_are_learnt_head_by_head():
    soft_targets = torch.randn(2, sum(describer.HEAD_WIDTHS), generator=torch.Generator().manual_seed(0))
    logits = soft_targets.clone()
    logits[0, : describer.HEAD_WIDTHS[0]] += 5  # a whole head: its probabilities stay
    logits[1, -1] += 5
    assert (distillation.compute_divergence(logits, soft_targets) > 1e-4).nonzero().tolist() == [
        [1, len(describer.HEAD_WIDTHS) - 1]
    ]


def test_colour_balance_clips_only_saturated_colours():
    pixels = np.full((2, 128, 128, 3), (200, 180, 160), np.uint8)
    pixels[0, :64] = (100, 54, 80)
    pixels[1, :64] = (150, 0, 120)
    mild, vivid = describer.balance_colours(torch.from_numpy(pixels))[:, :, 0, 0] / describer.GLASS_LEVEL
    assert mild.tolist() == pytest.approx([0.5, 0.3, 0.5])
    assert (vivid[0] - vivid[1]).item() == pytest.approx(describer.MAX_MAGENTA)
    assert vivid.mean().item() == pytest.approx(0.5)


@pytest.mark.parametrize("factor", [0.5, 1.5])
def test_scaling_the_cytoplasm_leaves_the_nucleus(factor):
    radius = np.hypot(*(np.indices((128, 128)) - 63.5))
    masks = np.dstack([radius < 40, radius < 24]).astype(np.uint8) * 255
    _, scaled = morphology.scale_cytoplasm(np.zeros((128, 128, 3), np.uint8), masks, factor)
    assert np.sqrt((scaled > 127).sum((0, 1)) / np.pi) == pytest.approx([24 + 16 * factor, 24], abs=1)


@pytest.mark.parametrize("channels", [1, 3])
def test_grouped_stem_matches_plain_stem(channels):
    layers = torch.nn.Sequential(torch.nn.Conv2d(channels, 16, 4, 2, 1), torch.nn.BatchNorm2d(16), torch.nn.ReLU())
    images = torch.randn(2, 10, 12, channels) + 1
    layers(images.permute(0, 3, 1, 2))  # gives the norm its statistics
    expected = layers.eval()(images.permute(0, 3, 1, 2))
    torch.testing.assert_close(GroupedStem(layers)(images.flatten(2)), expected)
