"""card.json: a model's metadata and parameters."""

import json
from dataclasses import asdict, dataclass, field, is_dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from bloodfilm.domain.assessment import PARASITE_STAGES
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.objects import CONTENT_LABELS, ORIGIN_LABELS
from bloodfilm.domain.red_cell_report import RED_CELL_FINDINGS
from bloodfilm.domain.vocabulary import OTHER, SUBTYPES, TYPE_HEAD, TYPES, get_parent_type
from bloodfilm.inference.parameters import Calibration, DetectorConfig, RedCellConfig

FORMAT = 3  # format 1 had only the first four files, and format 2 lacked the sections of `parameters`
DETECTOR = "finder.onnx"
RED_SHAPES = "red_shapes.onnx"
RED_STAIN = "red_stain.onnx"
RED_SCREENING = "red_screening.onnx"
CLUMP_HEAD = "clump_head.npy"
TRAINING_IMAGES = "training_images.npy"
FILES = (
    "describer.onnx",
    DETECTOR,
    "adapter.npy",
    "prototypes.npy",
    RED_SHAPES,
    RED_STAIN,
    RED_SCREENING,
    CLUMP_HEAD,
    TRAINING_IMAGES,
)


@dataclass(frozen=True)
class ModelCard:
    name: str
    method: str
    crop_px: Annotated[int, msgspec.Meta(ge=16, le=1024)]
    um_per_px: Annotated[float, msgspec.Meta(ge=0.01, le=2)]
    heads: dict[str, list[str]]  # in the order of the graph's logits; with an adapter, of the adapter's
    takes_hull: bool = False  # the graph's input has a fourth channel; see add_hull_channel
    calibration: Calibration = field(default_factory=Calibration)
    sha256: dict[str, str] = field(default_factory=dict)  # by file name
    training: dict[str, Any] = field(default_factory=dict)  # data, terms and settings
    results: dict[str, Any] = field(default_factory=dict)
    format: int = FORMAT
    detector: DetectorConfig = field(default_factory=DetectorConfig)
    red_cells: RedCellConfig = field(default_factory=RedCellConfig)
    uncounted_types: list[str] = field(default_factory=list)  # the model's own types that are not white cells

    @property
    def custom_classes(self) -> dict[str, bool]:
        """The types outside the vocabulary, and whether each is a white cell."""
        names = (name for name in self.heads.get(TYPE_HEAD, ()) if name not in (*TYPES, OTHER))
        return {name: name not in self.uncounted_types for name in names}

    @property
    def subtypes(self) -> dict[str, tuple[str, ...]]:
        """By type, the vocabulary's subtypes and then the model's own."""
        return SUBTYPES | {
            parent: tuple(dict.fromkeys([*SUBTYPES.get(parent, ()), *values]))
            for head, values in self.heads.items()
            if (parent := get_parent_type(head))
        }

    @property
    def window_um(self) -> float:
        return self.crop_px * self.um_per_px

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1, ensure_ascii=False) + "\n"


def _validate_card(card: ModelCard) -> None:
    if "describer.onnx" not in card.sha256 or not set(card.sha256) <= set(FILES):
        raise ValueError(f"sha256 must list describer.onnx, and nothing but {', '.join(FILES)}")
    if not card.heads or not all(card.heads.values()):
        raise ValueError("heads must list the names of each head's values")
    shapes = card.red_cells.shapes
    stain = card.red_cells.stain
    for key, labels, known_labels in (
        ("shapes.labels", shapes.labels, RED_CELL_FINDINGS),
        ("stain.labels", stain.labels, CONTENT_LABELS),
        ("stain.stage_labels", stain.stage_labels, tuple(PARASITE_STAGES)),
    ):
        if len(set(labels) & set(known_labels)) < len(labels):
            raise ValueError(f"red_cells.{key} must be distinct names among {', '.join(known_labels)}")
    if len(shapes.training_shares) != len(shapes.labels):
        raise ValueError("red_cells.shapes.training_shares must have one value per label")
    if any(len(stain.origin_weights.get(origin, ())) != len(stain.labels) for origin in ORIGIN_LABELS):
        raise ValueError(f"red_cells.stain.origin_weights needs one value per label for {', '.join(ORIGIN_LABELS)}")


def _check_keys(fields: dict[str, Any], record: object) -> None:
    """Reject what msgspec accepts: a misspelt key, which would get its default, and a malformed curve."""
    for key, value in fields.items():
        if not hasattr(record, key):
            raise ValueError(f"unknown key {key!r}")
        if is_dataclass(section := getattr(record, key)):
            _check_keys(value, section)
        elif "_by_" in key and not (len(value[0]) == len(value[1]) > 0 and value[0] == sorted(value[0])):
            raise ValueError(f"{key} must be ascending x values and as many y values")


def read_card(directory: Path) -> ModelCard:
    path = directory / "card.json"
    if not path.is_file():
        raise BloodfilmError(f"{directory} is not a model directory: it has no card.json")
    try:
        fields = json.loads(path.read_bytes(), parse_constant=str)  # NaN becomes text, which fails validation
        if fields["format"] > FORMAT:
            raise BloodfilmError(f"{directory} has model format {fields['format']}; upgrade bloodfilm to load it")
        card = msgspec.convert(fields, ModelCard)
        _check_keys(fields, card)
        _validate_card(card)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, msgspec.ValidationError) as error:
        raise BloodfilmError(f"{path} is damaged: {error}") from error
    return card
