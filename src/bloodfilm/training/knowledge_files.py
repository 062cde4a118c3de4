"""TOML files of each type's allowed attribute values: candidate sets, or rules on measurements."""

import tomllib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.vocabulary import MEASUREMENTS, TYPE_HEAD, normalize_type_name
from bloodfilm.evaluation.labels.examples import Example
from bloodfilm.evaluation.scoring import Candidates

_ANY_TYPE = "any"


@dataclass(frozen=True)
class MeasurementLimit:
    measurement: str
    threshold: float
    over: bool  # it holds above the threshold, and otherwise below


@dataclass(frozen=True)
class AttributeRule:
    """An attribute has this value where all the limits hold, unless an earlier rule holds."""

    value: str
    limits: tuple[MeasurementLimit, ...] = ()


Rules = dict[str, dict[str, list[AttributeRule]]]  # by type and attribute


def _read_tables(path: Path) -> dict[str, dict[str, Any]]:
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise BloodfilmError(f"{path}: {error}") from error
    if not tables or not all(isinstance(table, dict) for table in tables.values()):
        raise BloodfilmError(f"{path} must hold a table per cell type, such as [neutrophil]")
    return {normalize_type_name(name): table for name, table in tables.items()}


def read_candidates(path: Path) -> Candidates:
    tables = _read_tables(path)
    for values in (values for table in tables.values() for values in table.values()):
        if not (isinstance(values, list) and values and all(isinstance(value, str) for value in values)):
            raise BloodfilmError(f"{path}: each attribute needs a list of one or more values")
    return tables


def _parse_limit(name: str, threshold: object) -> MeasurementLimit:
    measurement, _, side = name.rpartition("_")
    if measurement not in MEASUREMENTS or side not in ("over", "under") or not isinstance(threshold, int | float):
        raise ValueError
    return MeasurementLimit(measurement, threshold, side == "over")


def _parse_rule(fields: object) -> AttributeRule:
    if not (isinstance(fields, dict) and isinstance(fields.get("value"), str)):
        raise ValueError
    return AttributeRule(fields["value"], tuple(_parse_limit(name, fields[name]) for name in fields if name != "value"))


def _parse_rules(written: object) -> list[AttributeRule]:
    if isinstance(written, str):
        return [AttributeRule(written)]
    rules = list(map(_parse_rule, written)) if isinstance(written, list) else []
    if not rules or rules[-1].limits:
        raise ValueError
    return rules


def read_attribute_rules(path: Path) -> Rules:
    tables = _read_tables(path)
    shared = tables.pop(_ANY_TYPE, {})
    rules: Rules = {cell_type: {} for cell_type in tables}
    for cell_type, table in tables.items():
        for attribute, written in (shared | table).items():
            try:
                rules[cell_type][attribute] = _parse_rules(written)
            except ValueError:
                form = f"a value, or rules with limits on {', '.join(MEASUREMENTS)}, and none in the last"
                raise BloodfilmError(f"{path}: {cell_type}'s {attribute} must be {form}") from None
    return rules


def keep_type_label(example: Example) -> Example:
    return replace(example, labels={TYPE_HEAD: example.cell_type})
