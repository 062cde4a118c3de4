"""A model directory, the interface between training and inference. Loading it runs no code from it."""

import hashlib
import io
import json
from dataclasses import asdict, replace
from functools import cache, cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from bloodfilm.domain.arrays import FloatArray, UInt8Array
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.inference.card import (
    CLUMP_HEAD,
    DETECTOR,
    FORMAT,
    RED_SCREENING,
    RED_SHAPES,
    RED_STAIN,
    TRAINING_IMAGES,
    ModelCard,
    read_card,
)
from bloodfilm.inference.parameters import DetectorConfig
from bloodfilm.inference.runtime import OnnxGraph, resolve_providers
from bloodfilm.io.output import OutputJob, OutputTransaction, open_transaction

BUNDLED_DIRECTORY = Path(__file__).parent / "bundled"
SAVE_JOB = OutputJob("model")


def _read_files(directory: Path, card: ModelCard, names: list[str]) -> dict[str, bytes]:
    files = {}
    for name in names:
        if not (directory / name).is_file():
            raise BloodfilmError(f"the model in {directory} lacks {name}")
        files[name] = (directory / name).read_bytes()
        if hashlib.sha256(files[name]).hexdigest() != card.sha256[name]:
            raise BloodfilmError(f"{directory / name} is damaged or was replaced: its hash differs from the card's")
    return files


@cache
def read_bundled_card() -> ModelCard:
    return read_card(BUNDLED_DIRECTORY)


def _merge_bundled_parameters(card: ModelCard) -> ModelCard:
    """Return `card` with the bundled card's parameters for each network that the bundled model supplies."""
    detector_card, shapes_card, stain_card = (
        card if name in card.sha256 else read_bundled_card() for name in (DETECTOR, RED_SHAPES, RED_STAIN)
    )
    if shapes_card.red_cells.crops != stain_card.red_cells.crops:
        raise BloodfilmError(f"a model with its own red_cells.crops needs {RED_SHAPES} and {RED_STAIN}")
    red_cells = replace(stain_card.red_cells, shapes=shapes_card.red_cells.shapes)
    return replace(card, detector=detector_card.detector, red_cells=red_cells)


_LATER_MIXTURE_FIELDS = {"score_by_median_nucleus_um2", "log_odds_by_monocyte_share"}


def _list_overrides(config: Any) -> dict[str, Any]:
    """Return the fields of the dataclass `config` that differ from its defaults."""
    defaults = asdict(type(config)())
    return {name: value for name, value in asdict(config).items() if value != defaults[name]}


def compute_identity(card: ModelCard) -> str:
    """Hash everything in `card` that can change an output.

    The hashed text is a card of format 1, plus only those later parameters that differ from their defaults. Stores
    refer to models by identity, so a model of an earlier release keeps the one that it had.
    """
    hashes = {name: digest for name, digest in card.sha256.items() if name != TRAINING_IMAGES}
    fields = asdict(replace(card, sha256=hashes, results={}, training={}, format=1))
    del fields["detector"], fields["red_cells"], fields["calibration"]["blasts"], fields["calibration"]["white_cells"]
    if not card.uncounted_types:
        del fields["uncounted_types"]
    if card.calibration.mixture is None:
        del fields["calibration"]["mixture"]
    else:
        for name in _LATER_MIXTURE_FIELDS - _list_overrides(card.calibration.mixture).keys():
            del fields["calibration"]["mixture"][name]
    networks = {DETECTOR: card.detector, RED_SHAPES: card.red_cells.shapes, RED_STAIN: card.red_cells.stain}
    configs: list[Any] = [card.calibration.blasts, card.calibration.white_cells]
    if RED_STAIN in hashes:
        configs.append(card.red_cells.crops)
    for config in (*configs, *(config for name, config in networks.items() if name in hashes)):
        if overrides := _list_overrides(config):
            fields.setdefault("overrides", []).append(overrides)
    return hashlib.sha256(f"{json.dumps(fields, indent=1, ensure_ascii=False)}\n".encode()).hexdigest()[:16]


class DetectorGraph(OnnxGraph):
    """The detector's graph, with its parameters."""

    def __init__(self, graph: bytes, provider: str, config: DetectorConfig) -> None:
        super().__init__(graph, provider)
        self.config = config


def build_adapter_input(outputs: dict[str, np.ndarray]) -> FloatArray:
    """Concatenate an adapter's input: the graph's logits, its embedding and a constant 1."""
    return np.concatenate([outputs["logits"], outputs["embedding"], np.ones(1, np.float32)])


class Model:
    """A card and its files. Graphs are loaded lazily, and are thread-safe."""

    def __init__(self, card: ModelCard, files: dict[str, bytes], provider: str = "cpu", directory: str = "") -> None:
        resolve_providers(provider)
        hashes = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
        self.card = _merge_bundled_parameters(replace(card, sha256=hashes, format=FORMAT))
        self.files = files
        self.provider = provider
        self.directory = directory
        ends = np.cumsum([len(values) for values in card.heads.values()]).tolist()
        self.spans = {head: slice(end - len(card.heads[head]), end) for head, end in zip(card.heads, ends, strict=True)}

    def __reduce__(self) -> tuple:
        return Model, (self.card, self.files, self.provider)

    @classmethod
    def load(cls, folder: str | PathLike | None = None, provider: str = "cpu") -> Model:
        """Load the model in `directory`; by default the bundled one."""
        directory = BUNDLED_DIRECTORY if folder is None else Path(folder).absolute()
        card = read_card(directory)
        return cls(
            card, _read_files(directory, card, list(card.sha256)), provider, "" if folder is None else str(directory)
        )

    def write(self, output: OutputTransaction, prefix: str = "") -> None:
        """Add the model's files to those of a larger job, each under `prefix` and its name."""
        for name, data in self.files.items():
            output.stage_path(prefix + name).write_bytes(data)
        with output.open_text(prefix + "card.json") as file:
            file.write(self.card.to_json())

    def save(self, directory: Path, job: OutputJob = SAVE_JOB) -> None:
        """Write the model into `directory`. Only an unmodified model of the same `job` is replaced."""
        with open_transaction(directory, job) as output:
            self.write(output)

    @cached_property
    def identity(self) -> str:
        return compute_identity(self.card)

    def _get_graph_bytes(self, name: str) -> bytes:
        """Return the model's file `name`, or the bundled model's if it has none."""
        return (self.files if name in self.files else _read_files(BUNDLED_DIRECTORY, read_bundled_card(), [name]))[name]

    def _load_red_graph(self, name: str, output: str, labels: tuple[str, ...]) -> OnnxGraph:
        graph = OnnxGraph(self._get_graph_bytes(name), self.provider)
        widths = {graph_output.name: graph_output.shape[-1] for graph_output in graph.session.get_outputs()}
        if isinstance(width := widths.get(output, 0), int) and width != len(labels):
            raise BloodfilmError(f"{name} does not fit the model's card: {width} {output}, but {len(labels)} labels")
        return graph

    @cached_property
    def detector(self) -> DetectorGraph:
        return DetectorGraph(self._get_graph_bytes(DETECTOR), self.provider, self.card.detector)

    @cached_property
    def red_shapes(self) -> OnnxGraph:
        """The network that classifies a red cell's shape."""
        return self._load_red_graph(RED_SHAPES, "shapes", self.card.red_cells.shapes.labels)

    @cached_property
    def red_stain(self) -> OnnxGraph:
        """The network that separates red cells, infected cells, platelets and dirt."""
        return self._load_red_graph(RED_STAIN, "contents", self.card.red_cells.stain.labels)

    @cached_property
    def red_screening(self) -> OnnxGraph | None:
        """The small network that settles plainly normal cells. The bundled one serves only the bundled networks."""
        if RED_SCREENING not in self.files and self.files.keys() & {RED_SHAPES, RED_STAIN}:
            return None
        return self._load_red_graph(RED_SCREENING, "shapes", self.card.red_cells.shapes.labels)

    def load_array(self, name: str) -> np.ndarray | None:
        try:
            return np.load(io.BytesIO(self.files[name]), allow_pickle=False) if name in self.files else None
        except (ValueError, EOFError) as error:
            raise BloodfilmError(f"the model's {name} is not a plain NumPy array") from error

    def copy_with(self, arrays: dict[str, np.ndarray], **card: Any) -> Model:
        """Return a copy with the files `arrays` added and the fields `card` replaced."""
        files = dict(self.files)
        for name, array in arrays.items():
            np.save(buffer := io.BytesIO(), array, allow_pickle=False)
            files[name] = buffer.getvalue()
        return Model(replace(self.card, **card), files, self.provider)

    @cached_property
    def adapter(self) -> FloatArray | None:
        """Maps `build_adapter_input` the graph's outputs to the logits of the card's heads."""
        return self.load_array("adapter.npy")

    @cached_property
    def clump_head(self) -> FloatArray | None:
        """Weights on the classifier's embedding, then a bias. Their sum is positive for a platelet clump."""
        return self.load_array(CLUMP_HEAD)

    @property
    def blank_crop(self) -> UInt8Array:
        return np.zeros((self.card.crop_px, self.card.crop_px, 4 if self.card.takes_hull else 3), np.uint8)

    @cached_property
    def classifier(self) -> OnnxGraph:
        graph = OnnxGraph(self.files["describer.onnx"], self.provider)
        try:
            width = len(self.compute_logits(graph(self.blank_crop)))
        except Exception as error:
            raise BloodfilmError(f"the model's graph does not fit its card: {error}") from error
        if width != sum(map(len, self.card.heads.values())):
            raise BloodfilmError("the model's graph does not fit its card: they differ in the number of labels")
        return graph

    def compute_logits(self, outputs: dict[str, np.ndarray]) -> FloatArray:
        """Return the logits of all the card's heads, from the classifier's `outputs`."""
        return outputs["logits"] if self.adapter is None else build_adapter_input(outputs) @ self.adapter
