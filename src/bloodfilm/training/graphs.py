"""From PyTorch modules to ONNX graphs, in fp32 or int8."""

import ast
import logging
import tempfile
import warnings
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn

from bloodfilm.inference.runtime import import_quantization

_IMAGE = "pixels"


def to_onnx(
    module: nn.Module,
    size: int,
    outputs: Sequence[str],
    any_size: bool = False,
    channels: int = 3,
    defaults: Mapping[str, np.ndarray] | None = None,
) -> bytes:
    """The graph of a module that takes one (1, size, size, channels) uint8 image.

    Args:
        outputs: A name for each of the module's results.
        any_size: The graph takes images of other heights and widths too.
        defaults: The module's further arguments, in order, with the value that each has unless it is given.
    """
    defaults = defaults or {}
    # The exporter would take a count of 1, such as that of the squares in a strip, to be fixed.
    height = 2 * size if any_size else size
    image = torch.zeros(1, height, size, channels, dtype=torch.uint8)
    sides = {1: torch.export.Dim.AUTO, 2: torch.export.Dim.AUTO}
    with _suppress_warnings():
        program = torch.onnx.export(
            module.eval(),
            (image, *map(torch.from_numpy, defaults.values())),
            input_names=[_IMAGE, *defaults],
            output_names=list(outputs),
            dynamic_shapes=(sides, *[None] * len(defaults)) if any_size else None,
            opset_version=20,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    _rename_nodes(model.graph)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in defaults.items())
    return model.SerializeToString()


def _rename_nodes(graph: onnx.GraphProto) -> None:
    """Put each node's layer in its name, and drop the exporter's notes, which hold paths of the training machine."""
    for number, node in enumerate(graph.node):
        metadata = {entry.key: entry.value for entry in node.metadata_props}
        layers = ast.literal_eval(metadata.get("pkg.torch.onnx.name_scopes", "[]"))[:-1] or [""]
        node.name = f"{layers[-1]}/{node.op_type}_{number}"
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        part.ClearField("metadata_props")
    graph.ClearField("value_info")


@contextmanager
def _suppress_warnings() -> Generator[None]:
    """Silence the exporter's and the quantiser's warnings, which do not apply."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


@contextmanager
def _create_temporary_files(graph: bytes) -> Generator[tuple[Path, Path]]:
    """A source and a target for the quantiser, which works on files."""
    with _suppress_warnings(), tempfile.TemporaryDirectory() as directory:
        Path(directory, "in.onnx").write_bytes(graph)
        yield Path(directory, "in.onnx"), Path(directory, "out.onnx")


def _list_nodes(graph: bytes, kind: str) -> list[str]:
    return [node.name for node in onnx.load_from_string(graph).graph.node if node.op_type == kind]


# Without VNNI, x86 adds products of 8-bit numbers in 16 bits and saturates; 7-bit weights cannot.
_WEIGHTS = {"per_channel": True, "reduce_range": True}


def quantize_linear_layers(graph: bytes, within: str) -> bytes:
    """Quantise the linear layers whose names hold `within`. Activations are scaled anew for each image."""
    with _create_temporary_files(graph) as (source, target):
        nodes = [name for name in _list_nodes(graph, "MatMul") if within in name]
        import_quantization().quantize_dynamic(source, target, ["MatMul"], nodes_to_quantize=nodes, **_WEIGHTS)
        return target.read_bytes()


def quantize_convolutions(graph: bytes, images: Iterable[np.ndarray], keep_last: bool = True) -> bytes:
    """Quantise convolutions and sums, with activations scaled on `images`."""
    tools = import_quantization()
    feed = ({_IMAGE: image[None]} for image in images)

    class Reader(tools.CalibrationDataReader):
        def get_next(self) -> dict | None:
            return next(feed, None)

    with _create_temporary_files(graph) as (source, target):
        tools.quant_pre_process(source, source, skip_symbolic_shape=True)
        nodes = onnx.load(source).graph.node
        convolutions = [index for index, node in enumerate(nodes) if node.op_type == "Conv"]
        chosen = [node.name for node in nodes[convolutions[0] : convolutions[-1] if keep_last else None]]
        tools.quantize_static(
            source, target, Reader(), activation_type=tools.QuantType.QUInt8, nodes_to_quantize=chosen, **_WEIGHTS
        )
        return target.read_bytes()
