"""A reviewer's statements about a whole film: checklist entries, flag reviews and film-level values."""

from dataclasses import dataclass
from enum import StrEnum, auto

from bloodfilm.domain.counts import Flag
from bloodfilm.domain.findings import Lineage

MAX_EVIDENCE_CELLS = 8  # per finding
PARASITE_SPECIES = {
    "falciparum": "P. falciparum",
    "vivax": "P. vivax",
    "ovale": "P. ovale",
    "malariae": "P. malariae",
    "knowlesi": "P. knowlesi",
    "plasmodium": "Plasmodium, species not determined",
    "babesia": "Babesia",
}
PARASITE_STAGES = {
    "ring": "rings",
    "trophozoite": "mature trophozoites",
    "schizont": "schizonts",
    "gametocyte": "gametocytes",
}


class FilmField(StrEnum):
    """The targets of the topic FILM. An empty value withdraws the reviewer's statement."""

    PURPOSE = auto()  # a `Purpose`
    PARASITE_SEARCH = auto()  # SEARCH_COMPLETE
    PARASITE_SPECIES = auto()  # space-separated keys of PARASITE_SPECIES
    PARASITE_STAGES = auto()  # space-separated keys of PARASITE_STAGES
    PARASITAEMIA = auto()  # in percent
    PLATELET_LEVEL = auto()  # a `PlateletLevel`
    PLATELET_ESTIMATE = auto()  # in 10^9/L


SEARCH_COMPLETE = "complete"


class Purpose(StrEnum):
    PATIENT = ""
    RESEARCH = auto()
    TEACHING = auto()


class FlagDecision(StrEnum):
    UNDECIDED = ""
    ACCEPTED = auto()
    REJECTED = auto()


@dataclass(frozen=True)
class FlagReview:
    """An urgent flag that a person must accept or reject before signing."""

    flag: Flag
    decision: FlagDecision
    basis: str  # a digest of the flag's text and the film's images; a rejection lapses when it changes


@dataclass(frozen=True)
class ChecklistEntry:
    """One finding of the checklist. A grade is `none`, `few`, `moderate` or `many`, or empty if there is none."""

    finding: str
    label: str
    lineage: Lineage
    suggested: str = ""  # the model's grade
    reviewed: str = ""  # the reviewer's grade
    count: int | None = None  # the cells in which the model found it; None if it is not measured
    assessed: int = 0  # the cells that the model examined for it
    evidence: tuple[str, ...] = ()  # the ids of the pinned white cells, red cells and platelets

    @property
    def grade(self) -> str:
        return self.reviewed or self.suggested

    @property
    def is_assessed(self) -> bool:
        return bool(self.reviewed) or self.count is not None

    @property
    def is_present(self) -> bool:
        return self.grade not in ("", "none")

    @property
    def inline_label(self) -> str:
        """The label for use within a sentence. An eponym keeps its capitals."""
        is_eponym = self.label.startswith(("Auer", "Döhle", "Howell", "Pappenheimer", "Pelger"))
        return self.label if is_eponym or self.label[1:] != self.label[1:].lower() else self.label.lower()


@dataclass(frozen=True)
class CustomFinding:
    name: str
    label: str
    lineage: Lineage


@dataclass(frozen=True)
class ChecklistConfig:
    """A lab's changes to the checklist. A custom finding is never deleted, since films may have a grade for it."""

    custom: tuple[CustomFinding, ...] = ()
    hidden: tuple[str, ...] = ()  # a hidden finding is listed only on films where it has a grade or evidence
