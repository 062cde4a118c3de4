"""Parsers for typed numbers and dates. Each raises ValueError with the cause."""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, datetime, time
from enum import Enum

MAX_AGE_YEARS = 115
_MAX_NUMBER_LENGTH = 30
_NUMBER = re.compile(r"\+?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d{1,2})?", re.IGNORECASE)
_TIME = re.compile(
    r"(?:t|,?\s+(?:at\s+)?)(?P<clock>\d{1,2}:\d\d(?::\d\d)?)(?:[.,]\d+)?\s*(?:(?P<half>[ap])\.?m\.?)?"
    r"\s*(?P<zone>z|utc|gmt|[+-]\d\d:?\d\d)?$"
)
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\W+")
_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905


class DateOrder(Enum):
    """The indices of the year, the month and the day."""

    DAY_FIRST = (2, 1, 0)
    MONTH_FIRST = (2, 0, 1)
    YEAR_FIRST = (0, 1, 2)


ANY_ORDER = frozenset(DateOrder)


def parse_number(text: str) -> float:
    """Parse a non-negative number with a decimal point or a decimal comma: "7,5" is 7.5."""
    normalized = unicodedata.normalize("NFKC", text).strip()
    if len(normalized) > _MAX_NUMBER_LENGTH or not _NUMBER.fullmatch(normalized):
        raise ValueError(f"{text[:40]!r} is not a number of zero or more")
    return float(normalized.replace(",", "."))


def infer_date_orders(texts: Iterable[str]) -> frozenset[DateOrder]:
    """Return the orders that are valid for all `texts`: 25/03/2024 determines what 04/03/2024 means."""
    orders = set(DateOrder)
    for text in texts:
        day = _TIME.sub("", _normalize_date_text(text))
        valid_orders = set(_list_candidate_dates(day))
        if valid_orders and valid_orders != {DateOrder.YEAR_FIRST} and not re.search("[a-z.]", day):
            orders &= valid_orders
    return frozenset(orders) or ANY_ORDER


def parse_iso_date(text: str, orders: frozenset[DateOrder] = ANY_ORDER, *, birth: bool = False) -> str:
    """A date, with its time if it has one, in ISO form.

    Args:
        text: Such as `2024-03-25`, `25.03.2024 14:30`, `3/25/2024 2:30 PM` or `25 Mar 2024`.
        orders: The result of `infer_date_orders` for the sheet's dates.
        birth: Whether it is a date of birth, which loses its time and may lie in the last century.

    Example:
        >>> parse_iso_date("25.03.2024 14:30")
        '2024-03-25T14:30:00'
    """
    normalized = _normalize_date_text(text)
    candidates = _list_candidate_dates(_TIME.sub("", normalized))
    days = {day for order, day in candidates.items() if order in orders} or set(candidates.values())
    if birth and not re.search(r"\d{4}", _TIME.sub("", normalized)):
        previous_century_days = {day.replace(year=day.year - 100) for day in days if (day.month, day.day) != (2, 29)}
        days |= {day for day in previous_century_days if day.year >= date.today().year - MAX_AGE_YEARS}
    if not days:
        raise ValueError(f"{text[:40]!r} is not a date; write it as year-month-day, such as 2024-03-25")
    if len(days) > 1:
        choices = " or ".join(f"{day.day} {_MONTHS[day.month - 1].title()} {day.year}" for day in sorted(days))
        raise ValueError(f"{text!r} is ambiguous: it could be {choices}; write it as year-month-day")
    time_match = None if birth else _TIME.search(normalized)
    return datetime.combine(days.pop(), _parse_time(time_match)).isoformat() if time_match else days.pop().isoformat()


def _normalize_date_text(text: str) -> str:
    return _WEEKDAY.sub("", unicodedata.normalize("NFKC", text[:80]).strip().casefold())


def _parse_time(match: re.Match[str]) -> time:
    hour, rest = match["clock"].split(":", 1)
    hours = int(hour) % 12 + 12 * (match["half"] == "p") if match["half"] else int(hour)
    zone = re.sub("z|utc|gmt", "+00:00", match["zone"] or "")
    return time.fromisoformat(f"{hours:02}:{rest}{zone}")


def _list_candidate_dates(text: str) -> dict[DateOrder, date]:
    """Return the date that `text` denotes in each valid order."""
    text = re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", re.sub(r"(?<=\d)(st|nd|rd|th)\b|\bof\b", "", text))
    parts = re.findall(r"\d+|[a-z]+", text)
    if len(parts) != 3:
        return {}
    has_month_name = any(part.isalpha() for part in parts)
    candidates = {}
    for order in DateOrder:
        year, month, day = (parts[index] for index in order.value)
        if order is DateOrder.MONTH_FIRST and "." in text and not has_month_name:
            continue  # no country writes that with full stops
        if order is DateOrder.YEAR_FIRST and len(year) == 2 and (has_month_name or "." in text):
            continue
        with suppress(ValueError, OverflowError):
            candidates[order] = date(_parse_year(year), _parse_month(month), int(day))
    return candidates


def _parse_year(text: str) -> int:
    if len(text) == 2:
        return int(text) + (2000 if 2000 + int(text) <= date.today().year else 1900)
    if not 1850 <= int(text) < 2200:
        raise ValueError(text)
    return int(text)


def _parse_month(text: str) -> int:
    names = [name for name in _MONTHS if len(text) > 2 and name.startswith(text)]
    return _MONTHS.index(names[0]) + 1 if names else int(text)
