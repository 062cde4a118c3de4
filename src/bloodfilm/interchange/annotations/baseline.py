"""A cell's values at export time. They are embedded in the export, so that an import can detect edits."""

import re
import zlib
from dataclasses import dataclass
from functools import lru_cache

from bloodfilm.domain.cells import Cell
from bloodfilm.domain.vocabulary import TYPE_HEAD

_UUID = re.compile(r"b100df11-(\w{4})-4(\w{3})-8(\w{3})-(\w{12})".replace(r"\w", "[0-9a-f]"))
_EDIT = re.compile(r"edit-(\d{1,9})")
_MAX_EDIT_ID = 0xFFFFFF  # six hexadecimal digits of the UUID


@lru_cache(4096)
def compute_checksum(column: str, value: str) -> str:
    """Hash a value; as plain text, users would edit it."""
    checksum = zlib.crc32(f"{column}={value}".encode(errors="replace"))
    return f"{checksum % 0xFFFF + 1:04x}" if column == TYPE_HEAD else f"{checksum:x}"


@dataclass(frozen=True)
class ExportBaseline:
    last_edit: int = 0  # id of the latest edit that the export reflects; 0 if unknown
    checksums: frozenset[str] = frozenset()

    def contains_value(self, column: str, value: str) -> bool:
        return compute_checksum(column, value) in self.checksums

    def __or__(self, other: ExportBaseline) -> ExportBaseline:
        return ExportBaseline(max(self.last_edit, other.last_edit), self.checksums | other.checksums)


def to_text(cell: Cell, last_edit: int) -> str:
    """Encode the baseline as an attribute value."""
    checksums = [compute_checksum(name, value) for name, value in cell.attributes.items()]
    return "|".join([f"edit-{last_edit}", compute_checksum(TYPE_HEAD, cell.cell_type), *checksums])


def from_text(text: str) -> ExportBaseline:
    match = _EDIT.match(text)
    return ExportBaseline(int(match[1]) if match else 0, frozenset(text.split("|")) - {""})


def to_uuid(cell: Cell, last_edit: int) -> str:
    """Encode the cell's id, its type and `last_edit` as a UUID, the only field that every QuPath version preserves."""
    digits = f"{min(last_edit, _MAX_EDIT_ID):06x}"
    return f"b100df11-{compute_checksum(TYPE_HEAD, cell.cell_type)}-4{digits[:3]}-8{digits[3:]}-{cell.cell_id[1:]}"


def from_uuid(text: str) -> tuple[str, ExportBaseline]:
    """Decode (cell id, baseline). The id is empty if `to_uuid` did not produce `text`."""
    if not (match := _UUID.fullmatch(text.lower())):
        return "", ExportBaseline()
    return "c" + match[4], ExportBaseline(int(match[2] + match[3], 16), frozenset({match[1]}))
