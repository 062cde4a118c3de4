"""The finding table (findings.toml), and the groups of findings that are derived from it."""

import tomllib
from dataclasses import dataclass, field
from enum import StrEnum, auto
from pathlib import Path

import msgspec

TABLE_PATH = Path(__file__).with_name("findings.toml")
DEFAULT_COLOUR = "#66707c"


class Lineage(StrEnum):
    WHITE_CELL = auto()
    RED_CELL = auto()
    PLATELET = auto()


class FindingKind(StrEnum):
    TYPE = auto()
    SUBTYPE = auto()
    SHAPE = auto()
    INCLUSION = auto()
    FEATURE = auto()


class CountRole(StrEnum):
    """How a type enters the differential."""

    NONE = ""
    MATURE = auto()
    IMMATURE = auto()
    PER_100_WHITE = auto()


@dataclass(frozen=True)
class LoincCodes:
    share: str = ""  # per 100 white cells
    absolute: str = ""  # per volume of blood
    grade: str = ""  # presence by light microscopy


@dataclass(frozen=True)
class FindingDefinition:
    """One row of the table. findings.toml documents each field."""

    name: str
    label: str
    lineage: Lineage
    kind: FindingKind
    parent: str = ""
    count: CountRole = CountRole.NONE
    optional: bool = False
    grades: dict[str, float] | None = None
    alert: bool = False
    loinc: LoincCodes = field(default_factory=LoincCodes)
    shortcuts: dict[Lineage, str] = field(default_factory=dict)
    position: int = 50
    colour: str = DEFAULT_COLOUR
    spellings: tuple[str, ...] = ()

    @property
    def is_gradable(self) -> bool:
        return self.grades is not None


def parse_table(text: str) -> dict[str, FindingDefinition]:
    """Parse the TOML `text` of a finding table, keeping its row order."""
    return {
        name: msgspec.convert({"name": name, **row}, FindingDefinition) for name, row in tomllib.loads(text).items()
    }


FINDINGS = parse_table(TABLE_PATH.read_text(encoding="utf-8"))


def get_definition(name: str) -> FindingDefinition:
    """Return the row for `name`. A name outside the table, such as a lab's own class, gets an uncoded type row.

    >>> get_definition("blast").loinc.share, get_definition("hairy_cell").label
    ('26446-5', 'Hairy cell')
    """
    label = name[:1].upper() + name[1:].replace("_", " ")
    return FINDINGS.get(name) or FindingDefinition(name, label, Lineage.WHITE_CELL, FindingKind.TYPE)


def list_names(**field_values: object) -> tuple[str, ...]:
    """Return the names of the rows that have all these `field_values`, in table order.

    >>> list_names(parent="neutrophil")
    ('band', 'segmented')
    """
    return tuple(
        name
        for name, row in FINDINGS.items()
        if all(getattr(row, field_name) == value for field_name, value in field_values.items())
    )


def list_choices(lineage: Lineage) -> list[FindingDefinition]:
    """Return the rows that the gallery of `lineage` offers as buttons, in button order."""
    return sorted((row for row in FINDINGS.values() if lineage in row.shortcuts), key=lambda row: row.position)
