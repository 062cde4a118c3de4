"""A labelled cell, and the mapping of users' and public data sets' label names to the vocabulary."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from shlex import quote

from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.observation import CellCrop
from bloodfilm.domain.vocabulary import (
    OTHER,
    PARENTS,
    TYPES,
    WHITE,
    format_label,
    get_parent_type,
    normalize_name,
    normalize_type_name,
)
from bloodfilm.io.tables.reader import apply_synonyms


@dataclass(frozen=True)
class Example:
    name: str  # for messages and tables
    labels: dict[str, str] = field(default_factory=dict)  # cell_type, subtype and attributes, where known
    path: Path | None = None
    stored: CellCrop | None = None  # for a cell of an analysis; read in place of the path
    stored_um: float = 0  # the width of the stored crop
    split: str = ""
    group: str = ""
    mask: Path | None = None

    @property
    def cell_type(self) -> str:
        return self.labels.get("cell_type", "")

    def get_label(self, head: str) -> str | None:
        """The label for one of a model's heads, or None."""
        if parent := get_parent_type(head):
            return self.labels.get("subtype") if self.cell_type == parent else None
        return self.labels.get(head)


def collect_head_values(examples: list[Example]) -> dict[str, list[str]]:
    """The values that occur, for the type and for each attribute."""
    values: dict[str, set[str]] = {}
    for example in examples:
        for name, value in example.labels.items():
            values.setdefault(name, set()).add(value)
    return {
        name: sorted(values[name]) for name in sorted(values, key=lambda name: name != "cell_type") if name != "subtype"
    }


# Folder names and codes of the Munich, Johns Hopkins and marrow sets.
_PUBLISHED = {
    ("neutrophil", "band"): ("ngb",),
    ("neutrophil", "segmented"): ("ngs",),
    ("lymphocyte", ""): ("lyt",),
    ("lymphocyte", "reactive"): ("lya",),
    ("immature_granulocyte", "promyelocyte"): ("pmo", "pmb"),
    ("immature_granulocyte", "myelocyte"): ("myb",),
    ("immature_granulocyte", "metamyelocyte"): ("mmz",),
    ("blast", ""): ("myo", "mob", "bla", "blast,_no_lineage_spec"),
    ("erythroblast", ""): ("ebo",),
    ("erythroblast", "proerythroblast"): ("peb",),
    ("smudge_cell", ""): ("ksc",),
    ("platelet", ""): ("giant_thrombocyte", "thrombocyte_aggregation"),
    ("artefact", ""): ("art", "arifact"),
    (OTHER, "not_identifiable"): ("nif",),
    (OTHER, "abnormal_eosinophil"): ("abe",),
    (OTHER, "faggot_cell"): ("fgc",),
    (OTHER, "hairy_cell"): ("hac",),
    (OTHER, "immature_lymphocyte"): ("lyi",),
    (OTHER, "plasma_cell"): ("plm",),
    (OTHER, OTHER): ("oth",),
}
_CODES = {code: names for names, codes in _PUBLISHED.items() for code in codes}
_PBC_PREFIXES = {
    "neutrophil": {"BNE": "band", "SNE": "segmented"},
    "immature_granulocyte": {"PMY": "promyelocyte", "MY": "myelocyte", "MMY": "metamyelocyte"},
}
_SPLITS = {
    "training": "train",
    "valid": "val",
    "validation": "val",
    "testing": "test",
    "testa": "test",
    "test_a": "test",
}
_COLUMNS = {
    "cell_type": ("label", "class", "type", "celltype"),
    "path": ("file", "filename", "file_name", "filepath", "file_path", "image_path", "image", "img_name"),
    "group": ("patient", "patient_id"),
    "nuclear_cytoplasmic_ratio": ("n:c_ratio",),
}


def parse_cell_label(text: str, file_name: str = "") -> tuple[str, str]:
    """The type that a label or class folder means. PBC's folders give the subtype in the files' names."""
    name = normalize_type_name(text)
    if name in PARENTS:
        return PARENTS[name], name
    return _CODES.get(name) or (name, _PBC_PREFIXES.get(name, {}).get(file_name.partition("_")[0], ""))


def parse_subtype(text: str, cell_type: str) -> str:
    """Return the subtype of `cell_type` that `text` names: a built-in one in any spelling, or else the user's own.

    A name that belongs to another type gets `cell_type` appended, so that it is not counted with that type.

    >>> parse_subtype("Bands", "neutrophil"), parse_subtype("Band", "eosinophil"), parse_subtype("Toxic", "neutrophil")
    ('band', 'band_eosinophil', 'toxic')
    """
    if (name := normalize_type_name(text)) not in PARENTS:
        return normalize_name(text)
    return name if PARENTS[name] == cell_type else f"{name}_{cell_type}"


def list_uncounted_types(examples: Iterable[Example], white: Iterable[str]) -> list[str]:
    """Return the types in `examples` that are outside the vocabulary, and that `white` does not name as white cells."""
    custom_types = {example.cell_type for example in examples} - {"", OTHER, *TYPES}
    white_types = set(map(normalize_type_name, [white] if isinstance(white, str) else white))
    if unknown := white_types - custom_types - set(WHITE):
        raise BloodfilmError(
            f"{min(unknown)!r} is given as a white cell, but is not one of the labels' own classes: "
            f"{', '.join(sorted(custom_types)) or 'they have none'}"
        )
    return sorted(custom_types - white_types)


def describe_uncounted_types(names: Iterable[str]) -> list[str]:
    return [
        f"{format_label(name)} is not counted as a white cell. If it is one, run this again with --white {quote(name)}."
        for name in names
    ]


def normalize_split(text: str) -> str:
    return _SPLITS.get(normalize_name(text), normalize_name(text))


def normalize_columns(header: list[str]) -> list[str]:
    """Standard names for a header. A synonym counts only where the standard name is absent."""
    return apply_synonyms([normalize_name(name).replace("color", "colour") for name in header], _COLUMNS)
