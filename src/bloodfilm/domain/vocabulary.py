"""The names of cell types, subtypes, attributes and measurements, and of a model's heads."""

import re
import unicodedata
from enum import Enum, auto

from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.findings import FINDINGS, CountRole, FindingKind, list_names

MATURE = list_names(count=CountRole.MATURE)
WHITE = (*MATURE, *list_names(count=CountRole.IMMATURE))
PER_100_WHITE = list_names(count=CountRole.PER_100_WHITE)
NOT_COUNTED = list_names(kind=FindingKind.TYPE, count=CountRole.NONE)
TYPES = (*WHITE, *PER_100_WHITE, *NOT_COUNTED)

UNIDENTIFIED = "unidentified"
DROPPED = "dropped"
OTHER = "other"

PARENTS = {name: FINDINGS[name].parent for name in list_names(kind=FindingKind.SUBTYPE)}
# "" stands first for a type whose cells may have no subtype.
SUBTYPES = {
    parent: (("",) if list_names(parent=parent, optional=True) else ()) + list_names(parent=parent)
    for parent in PARENTS.values()
}

# WBCAtt's columns and values.
ATTRIBUTES = {
    "cell_size": ("big", "small"),
    "cell_shape": ("irregular", "round"),
    "nucleus_shape": (
        "irregular",
        "segmented-bilobed",
        "segmented-multilobed",
        "unsegmented-band",
        "unsegmented-indented",
        "unsegmented-round",
    ),
    "nuclear_cytoplasmic_ratio": ("high", "low"),
    "chromatin_density": ("densely", "loosely"),
    "cytoplasm_vacuole": ("no", "yes"),
    "cytoplasm_texture": ("clear", "frosted"),
    "cytoplasm_colour": ("blue", "light blue", "purple blue"),
    "granule_type": ("coarse", "nil", "round", "small"),
    "granule_colour": ("nil", "pink", "purple", "red"),
    "granularity": ("no", "yes"),
}

MEASUREMENTS = (
    "cell_area_um2",
    "nucleus_area_um2",
    "diameter_um",
    "nc_ratio",
    "lobes",
    "circularity",
    "nucleus_circularity",
    "nucleus_solidity",
)


def format_label(name: str) -> str:
    """Return the display label of a finding or column `name`."""
    if name in FINDINGS:
        return FINDINGS[name].label
    tokens = name.replace("subtype:", "subtype of ").replace("macro_f1", "macro-F1")
    return tokens[:1].upper() + tokens[1:].replace("_", " ")


_SPELLINGS = {name: FINDINGS[name].spellings for name in (*TYPES, *PARENTS)} | {OTHER: ()}
_NAMES_BY_TOKENS = {
    tuple(sorted(spelling.split())): name
    for name, spellings in _SPELLINGS.items()
    for spelling in (name.replace("_", " "), *spellings)
}
_TOKENS = frozenset(token for tokens in _NAMES_BY_TOKENS for token in tokens)
_VALUES = {"true": "yes", "false": "no", "large": "big", "dense": "densely", "loose": "loosely", "none": "nil"}
_STOP_TOKENS = frozenset({"cell", "cells", "form", "forms"})


def normalize_name(text: str) -> str:
    """Casefold `text`, and replace each run of spaces, hyphens and underscores with one underscore."""
    normalized = unicodedata.normalize("NFKC", text).casefold().replace("\0", "").strip(" .")
    return "_".join(normalized.replace("-", " ").replace("_", " ").split())


def normalize_type_name(text: str) -> str:
    """Return the canonical name of the type or subtype in `text`; an unknown name is only normalised.

    Example:
        >>> [normalize_type_name(text) for text in ("Neutrophils", "Blast cell", "neutrophil: band", "Hairy cell")]
        ['neutrophil', 'blast', 'band', 'hairy_cell']
    """
    name = normalize_name(text)
    tokens = [_to_singular(token) for token in re.split(r"[_,.:;/()]+", name) if token and token not in _STOP_TOKENS]
    return _lookup_name(tokens) or _parse_qualified_subtype(tokens) or name


def parse_class(text: str) -> tuple[str, str] | None:
    """Return the type and subtype that `text` names, or None if it is outside the vocabulary.

    Example:
        >>> parse_class("Bands"), parse_class("Lymphs"), parse_class("Hairy cell")
        (('neutrophil', 'band'), ('lymphocyte', ''), None)
    """
    name = normalize_type_name(text)
    if name in PARENTS:
        return PARENTS[name], name
    return (name, "") if name in TYPES else None


def parse_attribute_value(attribute: str, text: str) -> str:
    """Return WBCAtt's spelling of `text`. Raises ValueError if `attribute` has no such value."""
    if attribute not in ATTRIBUTES:
        return " ".join(text.casefold().split())
    values = {normalize_name(value): value for value in ATTRIBUTES[attribute]}
    if (name := _VALUES.get(normalize_name(text), normalize_name(text))) not in values:
        raise ValueError(f"{attribute} is {text[:40]!r}, and must be one of: {', '.join(values.values())}")
    return values[name]


def _to_singular(token: str) -> str:
    return token[:-1] if token not in _TOKENS and token.removesuffix("s") in _TOKENS else token


def _lookup_name(tokens: list[str]) -> str | None:
    expanded = [_NAMES_BY_TOKENS.get((token,), token) for token in tokens]
    return _NAMES_BY_TOKENS.get(tuple(sorted(tokens))) or _NAMES_BY_TOKENS.get(tuple(sorted(expanded)))


def _parse_qualified_subtype(tokens: list[str]) -> str | None:
    for end in range(1, min(len(tokens), 4)):
        names = {_lookup_name(tokens[:end]), _lookup_name(tokens[end:])}
        for subtype, parent in PARENTS.items():
            if names == {subtype, parent}:
                return subtype
    return None


def validate_name(text: str, max_length: int = 100) -> str:
    """Trim the user-entered name `text`. Raises BloodfilmError if it cannot be displayed on one line.

    Every script's spaces and joiners are kept. Tabs and line breaks become a space.
    """
    name = re.sub(r" *[\t\n\r\u2028\u2029]+ *", " ", unicodedata.normalize("NFC", text)).strip()
    if len(name) > max_length or all(unicodedata.category(character) in ("Cf", "Zs") for character in name):
        raise BloodfilmError(f"a name must have 1 to {max_length} characters")
    if any(unicodedata.category(character) in ("Cc", "Cs") or character in "\u202d\u202e" for character in name):
        raise BloodfilmError("a name cannot hold control characters")
    return name


TYPE_HEAD = "cell_type"
# An adapted model keeps its parent's types under this head, so that adapting can never hide a possible blast.
GUARD_HEAD = "guard:cell_type"
_SUBTYPE_PREFIX = "subtype:"


class HeadKind(Enum):
    TYPE = auto()
    GUARD = auto()
    SUBTYPE = auto()
    ATTRIBUTE = auto()


def get_head_kind(head: str) -> HeadKind:
    if head == TYPE_HEAD:
        return HeadKind.TYPE
    if head == GUARD_HEAD:
        return HeadKind.GUARD
    return HeadKind.SUBTYPE if head.startswith(_SUBTYPE_PREFIX) else HeadKind.ATTRIBUTE


def get_probability_column(head: str, value: str) -> str:
    """Return the name of the table column for the probability of a `value` of the type or an attribute.

    >>> get_probability_column("cell_type", "blast"), get_probability_column("cytoplasm_colour", "light blue")
    ('probability_blast', 'cytoplasm_colour_probability_light_blue')
    """
    return f"probability_{value}" if head == TYPE_HEAD else f"{head}_probability_{normalize_name(value)}"


def get_subtype_head(cell_type: str) -> str:
    """Return the name of the head for the subtypes of `cell_type`."""
    return _SUBTYPE_PREFIX + cell_type


def get_parent_type(head: str) -> str | None:
    """Return the parent type of a subtype `head`, or None for any other head."""
    return head.removeprefix(_SUBTYPE_PREFIX) if get_head_kind(head) is HeadKind.SUBTYPE else None
