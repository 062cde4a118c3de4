"""A plain sentence of morphology for one cell.

The type, the attributes and the measurements are separate outputs, and can disagree. The sentence omits each
attribute that the others contradict, unless a person set it.
"""

import math
from collections.abc import Mapping
from typing import Any

from bloodfilm.domain.cells import SET_BY_REVIEWER, Reason
from bloodfilm.domain.vocabulary import ATTRIBUTES, DROPPED, NOT_COUNTED

_NUCLEI = {
    "irregular": "an irregular",
    "segmented-bilobed": "a bilobed",
    "segmented-multilobed": "a multilobed",
    "unsegmented-band": "a band-shaped",
    "unsegmented-indented": "an indented",
    "unsegmented-round": "a round",
}
_ADJECTIVES = {"big": "large", "densely": "dense", "loosely": "loose", "nil": ""}
_PHRASES = {
    "cell_size": "{} size",
    "cell_shape": "{} outline",
    "nuclear_cytoplasmic_ratio": "a {} N:C ratio",
    "chromatin_density": "{} chromatin",
    "cytoplasm_texture": "{} cytoplasm",
    "cytoplasm_colour": "{} cytoplasm",
    "granule_type": "{} granules",
    "granule_colour": "{} granules",
}
_VALUE_PHRASES = {
    ("cytoplasm_vacuole", "yes"): "vacuoles",
    ("cytoplasm_vacuole", "no"): "no vacuoles",
    ("granularity", "yes"): "granules",
    ("granularity", "no"): "no granules",
    ("granule_type", "nil"): "no specific granules",
    ("granule_colour", "nil"): "no specific granule colour",
    **{("nucleus_shape", value): f"{phrase} nucleus" for value, phrase in _NUCLEI.items()},
}
_UNDESCRIBED = (*NOT_COUNTED, "smudge_cell", DROPPED)  # none of these has a whole nucleus in whole cytoplasm

_LOBED = {("nucleus_shape", "segmented-bilobed"), ("nucleus_shape", "segmented-multilobed")}
_BAND = {("nucleus_shape", "unsegmented-band")}
_INDENTED = {("nucleus_shape", "unsegmented-indented")}
_ROUND = {("nucleus_shape", "unsegmented-round")}
_HIGH_RATIO = {("nuclear_cytoplasmic_ratio", "high")}
_NO_GRANULES = {("granularity", "no")}
_EOSINOPHILIC = {("granule_type", "round"), ("granule_colour", "red")}
_COARSE = {("granule_type", "coarse")}
# The attribute values that a cell of each type or subtype cannot have.
_RULED_OUT = {
    "neutrophil": _EOSINOPHILIC | _HIGH_RATIO | _ROUND,
    "segmented": _BAND | _INDENTED,
    "band": _LOBED,
    "eosinophil": _NO_GRANULES | _COARSE | {("granule_type", "small"), ("granule_colour", "purple")},
    "basophil": _NO_GRANULES | _EOSINOPHILIC | {("granule_colour", "pink")},
    "lymphocyte": _LOBED | _BAND | _EOSINOPHILIC | _COARSE,
    "monocyte": _LOBED | _EOSINOPHILIC | _COARSE,
    "immature_granulocyte": _LOBED | _BAND | _NO_GRANULES,
    "promyelocyte": {("chromatin_density", "densely"), ("cell_size", "small")},
    "myelocyte": _INDENTED,
    "metamyelocyte": _ROUND | _HIGH_RATIO,
    "blast": _LOBED | _BAND | _EOSINOPHILIC | _COARSE | {("chromatin_density", "densely")},
    "erythroblast": _LOBED | _BAND | {("granularity", "yes")},
}
# The measurement that each attribute value corresponds to, and the range in which the two agree.
_AGREES_WITHIN = {
    ("cell_size", "big"): ("diameter_um", 12, math.inf),
    ("cell_size", "small"): ("diameter_um", 0, 14),
    ("cell_shape", "round"): ("circularity", 0.8, 1),
    ("cell_shape", "irregular"): ("circularity", 0, 0.96),
    ("nuclear_cytoplasmic_ratio", "high"): ("nc_ratio", 0.55, 1),
    ("nucleus_shape", "segmented-bilobed"): ("lobes", 2, 2),
    ("nucleus_shape", "segmented-multilobed"): ("lobes", 3, math.inf),
    ("nucleus_shape", "unsegmented-band"): ("lobes", 1, 1),
    ("nucleus_shape", "unsegmented-indented"): ("lobes", 1, 1),
    ("nucleus_shape", "unsegmented-round"): ("lobes", 1, 1),
}


def describe_attribute(name: str, value: str) -> str:
    """Return the phrase for one of WBCAtt's attribute values.

    >>> describe_attribute("chromatin_density", "loosely"), describe_attribute("cytoplasm_vacuole", "no")
    ('loose chromatin', 'no vacuoles')
    """
    return _VALUE_PHRASES.get((name, value)) or _PHRASES[name].format(_ADJECTIVES.get(value, value))


def describe_morphology(row: Mapping[str, Any]) -> str:
    """Describe a cell's morphology, consistently with its type, subtype and measurements.

    Args:
        row: The cell's columns, as in cells.csv. Any may be missing.

    Returns:
        One sentence, or the empty string if no attribute remains.

    Example:
        >>> describe_morphology({"cell_size": "big", "nucleus_shape": "segmented-bilobed", "diameter_um": 13.2})
        'Large cell (13 µm) with a bilobed nucleus.'
    """
    if row.get("cell_type") in _UNDESCRIBED:
        return ""
    attributes = {name: row[name] for name in ATTRIBUTES if row.get(name) and _is_consistent(row, name)}
    if not (
        features := [
            phrase for phrase in (_describe_nucleus(row, attributes), *_describe_features(row, attributes)) if phrase
        ]
    ):
        return ""
    diameter_um = _get_measurement(row, "diameter_um")
    size = f" ({diameter_um:.0f} µm)" if diameter_um else ""
    feature_list = features[0] if len(features) == 1 else f"{', '.join(features[:-1])} and {features[-1]}"
    text = (
        f"{', '.join(_list_adjectives(attributes, 'cell_size', 'cell_shape'))} cell{size} with {feature_list}.".strip()
    )
    return text[0].upper() + text[1:]


def _get_measurement(row: Mapping[str, Any], name: str) -> float | None:
    value = row.get(name)
    return None if value is None or math.isnan(value) else value


def _is_ruled_out(row: Mapping[str, Any], name: str, value: str) -> bool:
    return any((name, value) in _RULED_OUT.get(row.get(column, ""), ()) for column in ("cell_type", "subtype"))


def _is_consistent(row: Mapping[str, Any], name: str) -> bool:
    if name in row.get(SET_BY_REVIEWER, "").split():
        return True
    if row.get("reason") == Reason.CUT and name in ("cell_size", "cell_shape", "nucleus_shape"):
        return False
    column, minimum, maximum = _AGREES_WITHIN.get((name, row[name]), ("", 0, 0))
    measured = _get_measurement(row, column)
    return not _is_ruled_out(row, name, row[name]) and (measured is None or minimum <= measured <= maximum)


def _list_adjectives(attributes: Mapping[str, str], *names: str) -> list[str]:
    adjectives = [_ADJECTIVES.get(attributes[name], attributes[name]) for name in names if name in attributes]
    return [adjective for adjective in adjectives if adjective]


def _describe_nucleus(row: Mapping[str, Any], attributes: Mapping[str, str]) -> str:
    """Describe `nucleus_shape` or, if it was omitted, what the subtype and the lobe count agree on."""
    if shape := attributes.get("nucleus_shape"):
        return f"{_NUCLEI.get(shape, shape)} nucleus"
    lobes = _get_measurement(row, "lobes") or 0
    if row.get("subtype") == "band" and lobes == 1:
        return "a band-shaped nucleus"
    is_granulocyte = row.get("cell_type") in ("neutrophil", "eosinophil") and row.get("subtype") != "band"
    return f"a nucleus of {lobes:.0f} lobes" if is_granulocyte and lobes > 1 else ""


def _describe_features(row: Mapping[str, Any], attributes: Mapping[str, str]) -> list[str]:
    cytoplasm = ", ".join(_list_adjectives(attributes, "cytoplasm_texture", "cytoplasm_colour"))
    return [
        *(f"{adjective} chromatin" for adjective in _list_adjectives(attributes, "chromatin_density")),
        "a high N:C ratio" if attributes.get("nuclear_cytoplasmic_ratio") == "high" else "",
        f"{cytoplasm} cytoplasm" if cytoplasm else "",
        "vacuoles" if attributes.get("cytoplasm_vacuole") == "yes" else "",
        _describe_granules(row, attributes),
    ]


def _describe_granules(row: Mapping[str, Any], attributes: Mapping[str, str]) -> str:
    granularity = attributes.get("granularity")
    if granularity == "no":
        return "no granules"
    if granularity is None and _is_ruled_out(row, "granularity", "yes"):
        return ""
    adjectives = _list_adjectives(attributes, "granule_type", "granule_colour")
    return " ".join([*(adjectives or ["some"]), "granules"]) if adjectives or granularity else ""
