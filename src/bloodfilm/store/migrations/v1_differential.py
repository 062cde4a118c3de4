"""The counting of format 1, frozen. A sign-off stored no numbers, so the migration recomputes them."""

import hashlib
import math
from collections import Counter
from dataclasses import dataclass, field

from bloodfilm.domain.confidence_intervals import compute_confidence_limits
from bloodfilm.store.migrations.v2_records import Json

_WHITE_TYPES = ("neutrophil", "eosinophil", "basophil", "lymphocyte", "monocyte", "immature_granulocyte", "blast")
_PER_100_TYPES = ("erythroblast", "smudge_cell")
_UNCOUNTED_TYPES = ("platelet", "artefact", "dropped")
_UNIDENTIFIED = "unidentified"
_LEVELS = ("blast", "alert", "note")
_USUAL_COUNT = 100


@dataclass(frozen=True, order=True)
class V1CellLabel:
    """The fields of a cell that a count depended on."""

    cell_id: str
    cell_type: str
    subtype: str
    possible_blast: bool

    @classmethod
    def from_fields(cls, cell_id: str, fields: Json) -> V1CellLabel:
        return cls(cell_id, fields["cell_type"], fields.get("subtype", ""), bool(fields.get("possible_blast")))

    def apply_changes(self, changes: dict[str, str]) -> V1CellLabel:
        cell_type = changes.get("cell_type", self.cell_type)
        keeps_subtype = cell_type == self.cell_type and changes.get("cell_type") != _UNIDENTIFIED
        is_decided = changes.get("cell_type", _UNIDENTIFIED) != _UNIDENTIFIED
        subtype = changes.get("subtype", self.subtype if keeps_subtype else "")
        return V1CellLabel(
            self.cell_id, cell_type, subtype, cell_type == "blast" if is_decided else self.possible_blast
        )


@dataclass(frozen=True)
class V1Rule:
    text: str
    count: tuple[str, ...]
    above: float = math.inf
    below: float = 0
    least_white: int = 0
    level: str = "note"


V1_DEFAULT_RULES = (
    V1Rule("Myelocytes or promyelocytes", ("myelocyte", "promyelocyte"), 0, level="alert"),
    V1Rule("Immature granulocytes", ("immature_granulocyte",), 2, level="alert"),
    V1Rule("Erythroblasts (NRBC)", ("erythroblast",), 0, level="alert"),
    V1Rule("Reactive lymphocytes", ("reactive",), 5, level="alert"),
    V1Rule("Many smudge cells make the count unreliable", ("smudge_cell",), 10, level="alert"),
    V1Rule("Many unidentified cells make the count unreliable", (_UNIDENTIFIED,), 20, level="alert"),
    V1Rule("Neutrophils", ("neutrophil",), 79, 45, _USUAL_COUNT),
    V1Rule("Lymphocytes", ("lymphocyte",), 47, 16, _USUAL_COUNT),
    V1Rule("Monocytes", ("monocyte",), 9, 0, _USUAL_COUNT),
    V1Rule("Eosinophils", ("eosinophil",), 6, 0, _USUAL_COUNT),
    V1Rule("Basophils", ("basophil",), 2, 0, _USUAL_COUNT),
)


@dataclass(frozen=True)
class V1Counting:
    rules: tuple[V1Rule, ...] = V1_DEFAULT_RULES
    split_bands: bool = False
    knows_blasts: bool = True
    white_counts: dict[str, tuple[float, bool]] = field(default_factory=dict)  # the count, and whether it is corrected
    classes: dict[str, bool] = field(default_factory=dict)


def compute_state_digest(cells: list[V1CellLabel]) -> str:
    """Return the value of `sign_offs.state` for these cells."""
    rows = [(cell.cell_id, cell.cell_type, cell.subtype, cell.possible_blast) for cell in sorted(cells)]
    return hashlib.sha256(repr(rows).encode()).hexdigest()


def _pluralize(count: int, noun: str) -> str:
    return f"{count} {noun}" + ("" if count == 1 else "s")


def _format_rule_flag(rule: V1Rule, count: int, white_count: int) -> str:
    """Return the text of the rule's flag, or empty if it is not raised."""
    if white_count < rule.least_white:
        return ""
    if not white_count:
        return f"{rule.text}: {count}" if count and rule.above < math.inf else ""
    percent = 100 * count / white_count
    if rule.below <= percent <= rule.above:
        return ""
    limit = f", below {rule.below:g}" if percent < rule.below else f", above {rule.above:g}" if rule.above else ""
    return f"{rule.text}: {count} ({percent:.1f} per 100 white cells{limit})"


def _compute_flags(
    counts: Counter[str], white_count: int, possible_blasts: int, unread_count: int, counting: V1Counting
) -> list[Json]:
    flags = []
    if not counting.knows_blasts:
        flags.append(("blast", "This model has no blast type: it files any blast as something else", "no_blast_type"))
    blasts = {"blast": counts["blast"], "possible blast": possible_blasts}
    flags.append(("blast", " and ".join(_pluralize(count, noun) for noun, count in blasts.items() if count), "blasts"))
    if unread_count:
        flags.append(("alert", f"{_pluralize(unread_count, 'image')} could not be read", "unread_images"))
    for rule in counting.rules:
        flags.append((rule.level, _format_rule_flag(rule, sum(counts[name] for name in rule.count), white_count), ""))
    if white_count < _USUAL_COUNT:
        text = f"Only {_pluralize(white_count, 'white cell')} counted" if white_count else "No white cells counted"
        flags.append(("note", text, "few_cells"))
    flags.sort(key=lambda flag: _LEVELS.index(flag[0]))
    return [{"level": level, "text": text, "code": code} for level, text, code in flags if text]


def _compute_percent_line(name: str, count: int, white_count: int, wbc: float | None, part_of: str = "") -> Json:
    line: Json = {"cell_type": name, "count": count, "unit": "percent", "part_of": part_of}
    if white_count:
        low, high = compute_confidence_limits(count, white_count)
        line |= {"value": 100 * count / white_count, "low": 100 * low, "high": 100 * high}
        line["absolute"] = wbc and wbc * count / white_count
    return line


def _compute_per_100_line(name: str, count: int, white_count: int) -> Json:
    line: Json = {"cell_type": name, "count": count, "unit": "per 100 white cells"}
    if white_count:
        low, high = (
            100 * fraction / (1 - fraction) for fraction in compute_confidence_limits(count, count + white_count)
        )
        line |= {"value": 100 * count / white_count, "low": low, "high": high}
    return line


def compute_differential(specimen: str, cells: list[V1CellLabel], counting: V1Counting, unread_count: int) -> Json:
    """Return the differential in the JSON layout of a signed report of format 2."""
    types = Counter(cell.cell_type for cell in cells)
    subtypes = Counter(cell.subtype for cell in cells if cell.subtype != cell.cell_type)
    possible_blasts = sum(cell.possible_blast and cell.cell_type != "blast" for cell in cells)
    lab_classes = sorted(types.keys() - {*_WHITE_TYPES, *_PER_100_TYPES, *_UNCOUNTED_TYPES, _UNIDENTIFIED})
    white_types = [*_WHITE_TYPES, *(name for name in lab_classes if counting.classes.get(name, True))]
    white_count = sum(types[name] for name in white_types)
    wbc, is_corrected = counting.white_counts.get(specimen, (None, True))
    if wbc and white_count and not is_corrected:
        wbc *= white_count / (white_count + types["erythroblast"])
    lines = [_compute_percent_line(name, types[name], white_count, wbc) for name in white_types]
    if counting.split_bands:
        names = ("band", "segmented")
        lines[1:1] = [_compute_percent_line(name, subtypes[name], white_count, wbc, "neutrophil") for name in names]
    lines += [_compute_per_100_line(name, types[name], white_count) for name in _PER_100_TYPES]
    uncounted = [name for name in (*lab_classes, *_UNCOUNTED_TYPES) if types[name] and name not in white_types]
    lines += [{"cell_type": name, "count": types[name]} for name in (_UNIDENTIFIED, *uncounted)]
    return {
        "specimen": specimen,
        "white_cells": white_count,
        "lines": lines,
        "flags": _compute_flags(types + subtypes, white_count, possible_blasts, unread_count, counting),
        "possible_blasts": possible_blasts,
        "wbc": wbc,
        "blast_alert": bool(types["blast"] or possible_blasts),
    }
