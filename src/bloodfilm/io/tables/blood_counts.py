"""An analyser's blood counts as text, converted to the standard unit of each field."""

import re
import unicodedata
from dataclasses import dataclass

from bloodfilm.io.tables import values


@dataclass(frozen=True)
class CountSpec:
    units: tuple[str, ...]  # the choices offered to a person; the first is the standard unit
    minimum: float
    maximum: float
    litre_exponent: int | None = None  # the standard unit of a cell concentration is 10^exponent/L


COUNT_SPECS = {
    "wbc": CountSpec(("10^9/L", "/µL"), 0.01, 1000, 9),
    "rbc": CountSpec(("10^12/L", "/µL", "10^4/µL"), 0.3, 10, 12),
    "hb": CountSpec(("g/L", "g/dL", "mmol/L"), 10, 270),
    "mcv": CountSpec(("fL",), 30, 180),
    "plt": CountSpec(("10^9/L", "/µL"), 0, 5000, 9),
}
UNIT_CHOICES = {field: spec.units for field, spec in COUNT_SPECS.items()}

# The patterns and keys below match units without their punctuation: 10^3/uL is "103ul".
_CONCENTRATION = re.compile(
    r"x?(?:(?:10e?|1e)(?P<exponent>[1-9]\d?)|(?P<prefix>k|thou|1000|m(?=ul|mm3|mcl)|mill?|[gt](?=l$)))?"
    r"(?P<volume>l|ml|ul|mm3|cu?mm|mcl|nl|pl)"
)
_PREFIX_EXPONENTS = {None: 0, "k": 3, "thou": 3, "1000": 3, "m": 6, "mil": 6, "mill": 6, "g": 9, "t": 12}
_VOLUME_EXPONENTS = {"l": 0, "ml": 3, "nl": 9, "pl": 12}  # every other volume is a microlitre
_FACTORS: dict[str, dict[str, float]] = {
    "hb": {"gl": 1, "gdl": 10, "gmdl": 10, "mmoll": 16.11},
    "mcv": {"fl": 1, "um3": 1},
}
_GROUPED_THOUSANDS = re.compile(r"[1-9]\d{0,2}([,.' ])\d{3}(\1\d{3})*")
_NUMBER_AND_UNIT = re.compile(r"(?P<number>[\d.,' ]*\d(?:e[+-]?\d+)?)\s*(?P<unit>.*)", re.IGNORECASE | re.DOTALL)
_ANALYSER_MARK = re.compile(r"\s*\*$|\s+[HL]$")  # outside the reference interval, or of low reliability
_MASKED = re.compile(r"[-*+.\s]+")  # how analysers print a value that they could not measure


class UnitRequiredError(ValueError):
    """A count has no unit, and its value does not determine one."""


def normalize_token(text: str) -> str:
    """Return the letters and digits in lower case, so that `Patient ID`, `patientId` and `patient_id` are equal."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", text).casefold())


def get_unit_factor(field: str, unit: str) -> float | None:
    """Return the factor from `unit` to the standard unit of `field`, or None if `unit` is not a unit of that field."""
    token = re.sub("cells|per", "", normalize_token(unit)).replace("μ", "u")
    litre_exponent = COUNT_SPECS[field].litre_exponent
    if litre_exponent is None:
        return _FACTORS[field].get(token)
    if not (match := _CONCENTRATION.fullmatch(token)):
        return None
    exponent = int(match["exponent"] or _PREFIX_EXPONENTS[match["prefix"]])
    return 10.0 ** (exponent + _VOLUME_EXPONENTS.get(match["volume"], 6) - litre_exponent)


def fits_several_units(field: str, value: float) -> bool:
    """Return whether `value`, given without a unit, is plausible in a unit other than the standard one.

    Counts per microlitre are integers, so a white count of 250.3 is in 10^9/L, whereas 250 can be either.
    """
    match field:
        case "wbc":
            return value > 1000 or (value >= 100 and float(value).is_integer())
        case "plt":
            return value >= 1000
        case "rbc":
            return value >= 30
        case "hb":
            return value < 30
    return False


def is_masked(text: str) -> bool:
    return bool(_MASKED.fullmatch(text))


def parse_count(field: str, text: str, default_unit: str = "") -> float:
    """Return a count in the standard unit of `field`.

    Args:
        field: A key of COUNT_SPECS.
        text: A number, optionally followed by its unit.
        default_unit: The unit of a bare number, such as that of the column's heading.

    Raises:
        UnitRequiredError: If there is no unit and the number fits several.
        ValueError: If `text` is not a number, or is outside the range of `field`.

    Example:
        >>> parse_count("wbc", "800 /µL")
        0.8
    """
    spec = COUNT_SPECS[field]
    plain = _ANALYSER_MARK.sub("", unicodedata.normalize("NFKC", text[:80]).strip())
    number, unit = _split_unit(field, plain)
    unit = unit or default_unit
    factor = get_unit_factor(field, unit) if unit else 1
    if factor is None:
        raise ValueError(f"{unit[:40]!r} is not one of the units {', '.join(spec.units)}")
    value = _parse_number(field, number, factor)
    if not unit and fits_several_units(field, value):
        raise UnitRequiredError(f"{text[:40]!r} needs its unit ({' or '.join(spec.units)})")
    count = float(f"{value * factor:.6g}")
    check_count_range(field, count)
    if field == "plt" and factor < 1 and 0 < count < 0.1:  # the range starts at 0, so it cannot reveal a wrong unit
        raise ValueError(f"{value:g} {unit[:40]} is under 0.1 {spec.units[0]}; check the unit")
    return count


def check_count_range(field: str, count: float) -> None:
    """Raise ValueError unless `count`, in the standard unit, is physiologically possible."""
    spec = COUNT_SPECS[field]
    if not spec.minimum <= count <= spec.maximum:
        unit = spec.units[0]
        raise ValueError(f"{count:g} {unit} is outside the range {spec.minimum:g} to {spec.maximum:g} {unit}")


def _split_unit(field: str, text: str) -> tuple[str, str]:
    number, _, unit = text.partition(" ")
    if get_unit_factor(field, unit) and not re.match(r"\d{3}\b(?<!10\d)", unit):  # "7.5 10^9/L", but not "7 500/uL"
        return number, unit
    match = _NUMBER_AND_UNIT.fullmatch(text)
    return (match["number"], match["unit"]) if match else (text, "")


def _parse_number(field: str, text: str, factor: float) -> float:
    """Per microlitre, 7,500 and 7.500 have a thousands separator. Otherwise both are 7.5, which is the same count."""
    if _GROUPED_THOUSANDS.fullmatch(text):
        integer = int(re.sub(r"\D", "", text))
        if factor <= 1e-3 or not re.fullmatch(r"\d+[.,]\d+", text):
            return integer
        if field == "plt" and integer <= COUNT_SPECS[field].maximum:
            raise ValueError(f"{text!r} could be {integer} or {integer / 1000:g}; write it without the separator")
    return values.parse_number(text)
