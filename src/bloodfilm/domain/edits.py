"""The edit record, which is the same for white cells, red cells and the film."""

from dataclasses import dataclass
from enum import StrEnum

SEPARATE = "separate"  # the MATCH value for a detection that counts as a cell of its own
MAX_CHOSEN_CELLS = 8  # one row on the report's first page


class Topic(StrEnum):
    """The kind of target that a change has. An empty value restores the model's output."""

    CELL = "cell"  # the target is a white cell's id, and the field a column of cells.csv
    DETAILS = "details"  # the field is one of `Details`, and the value is JSON
    COMMENT = "comment"
    CHOSEN = "chosen"  # the value is the space-separated ids of the cells that the report shows
    GRADE = "grade"  # the target is a finding of the checklist
    OBJECT = "object"  # the finding of one red cell or platelet
    PARASITE = "parasite"  # one suspect, confirmed or rejected
    MATCH = "match"  # the target is one detection of a white cell
    FLAG = "flag"  # the target is the code of an urgent flag, which is accepted or rejected
    FILM = "film"  # the target is a `FilmField`
    EVIDENCE = "evidence"  # the target is a white cell or an object, and the field the finding that it is pinned to


@dataclass(frozen=True)
class EditContext:
    """The origin of an edit."""

    idempotency_key: str | None = None  # an edit is applied once per key
    base_revision: int | None = None  # the specimen's revision that the client displayed; None skips the stale check
    client_id: str = ""  # identifies a browser tab; empty for imports and scripts
    author: str = ""


NO_CONTEXT = EditContext()


@dataclass(frozen=True)
class FieldChange:
    """One value that an edit sets."""

    topic: Topic
    target: str
    value: str
    file: int | None = None  # the id of the file that contains `target`; None if the change applies to the specimen
    field: str = ""  # for CELL, an empty field adds the cell


@dataclass(frozen=True)
class Correction:
    """The changes of one edit to one white cell."""

    file: int
    cell_id: str
    changes: dict[str, str]  # by column
