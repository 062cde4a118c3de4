"""The findings, shortcuts and limits that the review screen displays. The page has no list of its own."""

from dataclasses import dataclass
from itertools import chain, repeat

from bloodfilm.domain.assessment import PARASITE_SPECIES, PARASITE_STAGES
from bloodfilm.domain.edits import MAX_CHOSEN_CELLS
from bloodfilm.domain.findings import FINDINGS, Lineage, get_definition, list_choices
from bloodfilm.domain.red_cell_report import Grade
from bloodfilm.domain.vocabulary import DROPPED, NOT_COUNTED, TYPE_HEAD, UNIDENTIFIED, WHITE
from bloodfilm.red_cells.decisions import NO_GRADE
from bloodfilm.services.review.editing import MAX_COMMENT_LENGTH

MEASUREMENT_LABELS = {
    "diameter_um": "Diameter, µm",
    "cell_area_um2": "Cell area, µm²",
    "nucleus_area_um2": "Nucleus area, µm²",
    "nc_ratio": "Nucleus over cell area",
    "lobes": "Lobes",
    "circularity": "Circularity",
}
_SHORT_LABELS = {
    "immature_granulocyte": "Immature gran.",
    "smudge_cell": "Smudge",
    "nuclear_cytoplasmic_ratio": "N:C ratio",
}
_STATE_SHORTCUTS = {UNIDENTIFIED: "U", DROPPED: "X"}
_LAB_CLASS_SHORTCUTS = "1234567890"
LOW_CONFIDENCE_BELOW = 0.8  # such cells come first in the gallery, and a decision on their group includes them


@dataclass(frozen=True)
class FindingChoice:
    name: str
    label: str
    shortcut: str  # may be empty
    subtypes: tuple[str, ...]


@dataclass(frozen=True)
class LineageCatalog:
    choices: list[FindingChoice]  # in button order
    groups: list[str]  # the findings that the lineage's gallery shows, in order


@dataclass(frozen=True)
class Catalog:
    white: LineageCatalog
    red: LineageCatalog
    platelets: LineageCatalog
    labels: dict[str, str]
    short_labels: dict[str, str]
    parasite_species: dict[str, str]
    parasite_stages: dict[str, str]
    grades: tuple[str, ...] = tuple(grade or NO_GRADE for grade in Grade)
    white_types: tuple[str, ...] = WHITE
    uncounted_types: tuple[str, ...] = (*NOT_COUNTED, DROPPED)
    low_confidence_below: float = LOW_CONFIDENCE_BELOW
    max_report_cells: int = MAX_CHOSEN_CELLS
    max_comment_length: int = MAX_COMMENT_LENGTH


def _build_lineage_catalog(
    lineage: Lineage, extra_shortcuts: dict[str, str], subtypes: dict[str, tuple[str, ...]]
) -> LineageCatalog:
    rows = list_choices(lineage)
    shortcuts = {row.name: row.shortcuts[lineage] for row in rows} | extra_shortcuts
    return LineageCatalog(
        choices=[
            FindingChoice(name, get_definition(name).label, shortcut, subtypes.get(name, ()))
            for name, shortcut in shortcuts.items()
        ],
        groups=[row.name for row in rows if row.lineage is lineage or row.name == "artefact"],
    )


def build_catalog(choices: dict[str, list[str]], subtypes: dict[str, tuple[str, ...]]) -> Catalog:
    """Build the catalog for a specimen whose cells' columns can take the values in `choices` and `subtypes`."""
    listed_types = {*_STATE_SHORTCUTS, *(row.name for row in list_choices(Lineage.WHITE_CELL))}
    lab_classes = [name for name in choices[TYPE_HEAD] if name not in listed_types]
    lab_shortcuts = dict(zip(lab_classes, chain(_LAB_CLASS_SHORTCUTS, repeat("")), strict=False))
    return Catalog(
        white=_build_lineage_catalog(Lineage.WHITE_CELL, _STATE_SHORTCUTS | lab_shortcuts, subtypes),
        red=_build_lineage_catalog(Lineage.RED_CELL, {}, {}),
        platelets=_build_lineage_catalog(Lineage.PLATELET, {}, {}),
        labels={name: row.label for name, row in FINDINGS.items()},
        short_labels=_SHORT_LABELS,
        parasite_species=PARASITE_SPECIES,
        parasite_stages=PARASITE_STAGES,
    )
