"""A specimen: one patient's film, whose id is independent of its path and name."""

import re
from dataclasses import dataclass
from enum import StrEnum


class Status(StrEnum):
    WAITING = "waiting"  # the review has not begun
    STARTED = "started"
    SIGNED = "signed"
    CHANGED = "changed"  # signed, with an amendment open


@dataclass(frozen=True)
class Settings:
    """How a specimen's images are observed."""

    single_cell: bool = False
    um_per_px: float | None = None
    stop_at: int | None = None  # white cells per slide
    tile_shift: int = 0


@dataclass(frozen=True)
class Specimen:
    id: str
    name: str  # unique among the active specimens
    label: str  # the name derived from its directory, before it was made unique
    pinned: bool  # a person set the name, so it does not follow the directory
    folder: str  # the last known directory of its files; empty for uploads and arrays
    settings: Settings
    model: str  # the identity of the model that observes its new images
    created: str
    drawn: bool  # a synthetic film from the demo
    removed: bool
    revision: int  # increases with each change to an input of its report
    version: int  # increases with each change to anything that is displayed
    sealed: bool = False  # signed, with no amendment open


def to_natural_sort_key(name: str) -> tuple[str, str]:
    """Return a sort key that ignores case and compares numbers by value: s2 before S10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.casefold()), name
