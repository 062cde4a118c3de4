"""Copying one network's weights into a shallower one of its family, block by block."""

from collections import Counter

from timm.models import VGG
from torch import Tensor, nn

from bloodfilm.domain.errors import BloodfilmError


def _index_weights(network: nn.Module) -> dict[str, Tensor]:
    """The weights, keyed by their block and their position in it."""
    if not isinstance(network, VGG):
        return network.state_dict()  # `layer3.1.conv2.weight` says both
    # VGG numbers its layers straight through, so that one more layer in a block renames all the later ones.
    weights: dict[str, Tensor] = {}
    block = 0
    earlier: Counter[tuple[int, str]] = Counter()
    for layer in network.features:
        kind = type(layer).__name__
        weights |= layer.state_dict(prefix=f"{block}.{kind}.{earlier[block, kind]}.")
        earlier[block, kind] += 1
        block += isinstance(layer, nn.MaxPool2d)
    return weights


def check_transfer(donor: nn.Module, recipient: nn.Module) -> None:
    """Refuse a pair in which some layer would have no donor."""
    donated = _index_weights(donor)
    for key, weights in _index_weights(recipient).items():
        if key not in donated or donated[key].shape != weights.shape:
            raise BloodfilmError("first_backbone must be of the backbone's family and width, and at least as deep")


def transfer_weights(donor: nn.Module, recipient: nn.Module) -> None:
    """Copy to each layer the donor's weights at the same position. A donor block's extra layers are skipped."""
    donated = _index_weights(donor)
    for key, weights in _index_weights(recipient).items():
        weights.copy_(donated[key])
