"""A lab's counting configuration: flag rules, red-cell grades and custom classes."""

import math
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from bloodfilm.domain.assessment import ChecklistConfig
from bloodfilm.domain.counts import FlagLevel, GradeRule
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.red_cell_report import GRADABLE_FINDINGS, FilmRules
from bloodfilm.domain.vocabulary import MATURE, PARENTS, TYPES, UNIDENTIFIED, normalize_name, normalize_type_name

DEFAULT_RULES = Path(__file__).with_name("flags.toml")
DEFAULT_MIN_WHITE_COUNT = 100  # white cells
ADULT_YEARS = 18
_MAX_BYTES = 1 << 20
_V1_SETTINGS = {"text", "count", "above", "below", "least_white", "level"}  # all that release 0.3 had
_NUMBER = "must be a number from 0 up"
_TYPE_ERRORS = {
    str: "must be text",
    bool: "must be true or false",
    FlagLevel: 'must be "alert" or "note"',
    tuple[str, ...]: "must be a list of cell types",
    int: "must be a whole number from 0 up",
    int | None: "must be a whole number from 0 up",
}


class RuleError(BloodfilmError):
    """An invalid `setting` in the `table` at `index` (None for `[film]`). `reason` follows the setting's name."""

    def __init__(self, table: str, index: int | None, setting: str, reason: str, title: str = "") -> None:
        location = table if index is None else f"{table} {index + 1}" + (f" ({title[:60]})" if title else "")
        super().__init__(f"{location}: {setting} {reason}")
        self.table = table
        self.index = index
        self.setting = setting
        self.reason = reason


@dataclass(frozen=True)
class FlagRule:
    """When to raise one flag. flags.toml explains each field."""

    text: str
    count: tuple[str, ...]
    above: float | None = None
    below: float | None = None
    least_white: int | None = None
    level: FlagLevel = FlagLevel.NOTE
    code: str = ""
    absolute: bool = False
    from_age: float | None = None
    under_age: float | None = None
    enabled: bool = True

    @property
    def is_interval(self) -> bool:
        """Whether it is about the usual number of a mature type, which depends on age."""
        return set(self.count) <= set(MATURE)

    @property
    def is_presence(self) -> bool:
        """Whether a single cell raises it."""
        return self.above == 0

    def applies_at_age(self, age_years: float | None) -> bool:
        """Whether the rule applies at `age_years`. An unknown age is treated as adult."""
        if self.from_age is None and self.under_age is None:
            return not self.is_interval or age_years is None or age_years >= ADULT_YEARS
        age = ADULT_YEARS if age_years is None else max(age_years, 0)
        return (self.from_age or 0) <= age and (self.under_age is None or age < self.under_age)

    def get_flag_code(self, is_high: bool) -> str:
        """The flag's code. It names the side, unless the rule has a code of its own and only one side."""
        if self.code and (self.above is None or self.below is None):
            return self.code
        return f"{self.code or '_'.join(self.count)}_{'high' if is_high else 'low'}"


@dataclass(frozen=True)
class CountingConfig:
    """A lab's counting configuration. It is stored, so that every view of a specimen uses the same one."""

    rules: tuple[FlagRule, ...] | None = None  # None follows the defaults of the version in use
    split_bands: bool = False
    classes: dict[str, bool] = field(default_factory=dict)  # the lab's own, and whether each is a white cell
    grades: tuple[GradeRule, ...] = ()  # a finding that is not named keeps its default grades
    film: FilmRules = field(default_factory=FilmRules)
    checklist: ChecklistConfig = field(default_factory=ChecklistConfig)

    @property
    def active_rules(self) -> tuple[FlagRule, ...]:
        return load_default_rules() if self.rules is None else self.rules


@cache
def load_default_rules() -> tuple[FlagRule, ...]:
    return msgspec.convert(tomllib.loads(_read_text(DEFAULT_RULES))["flag"], tuple[FlagRule, ...])


def apply_rules_file(counting: CountingConfig, path: Path, custom_types: Collection[str] = ()) -> CountingConfig:
    """Return `counting` with its flag rules and grades replaced by those of a TOML file.

    Args:
        counting: The source of the remaining settings.
        path: A file such as `bloodfilm flags` writes. Without [[flag]] tables, the default flags hold.
            With them, each default alert holds unless a table overrides it.
        custom_types: Further names that a rule may count, such as those of an adapted model.

    Example:
        counting = apply_rules_file(CountingConfig(), Path("my-flags.toml"))
    """
    text = _read_text(path)
    try:
        return apply_rules_text(counting, text, custom_types)
    except BloodfilmError as error:
        raise BloodfilmError(f"{path}, {error}") from error


def apply_rules_text(counting: CountingConfig, text: str, custom_types: Collection[str] = ()) -> CountingConfig:
    """As `apply_rules_file`, from the text of a rules file. An error names the line or the table."""
    if len(text) > _MAX_BYTES:
        raise BloodfilmError("the rules are over 1 MB")
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise BloodfilmError(f"the rules are not valid TOML: {error}") from error
    counting = apply_rule_tables(counting, document, custom_types)
    if (rules := counting.rules) is None:
        return counting
    if document.keys() == {"flag"} and all(flag.keys() <= _V1_SETTINGS for flag in document["flag"]):
        # Release 0.3 had no minimum by default.
        min_counts = {alert.count: alert.least_white for alert in list_omitted_alerts(())}
        rules = [
            replace(rule, least_white=min_counts.get(rule.count)) if rule.least_white is None else rule
            for rule in rules
        ]
    return replace(counting, rules=(*rules, *list_omitted_alerts(rules)))


def list_omitted_alerts(rules: Collection[FlagRule]) -> list[FlagRule]:
    """Return the default alerts that none of `rules` overrides."""
    alerts = [rule for rule in load_default_rules() if rule.level is FlagLevel.ALERT]
    return [alert for alert in alerts if not any(_overrides_alert(rule, alert) for rule in rules)]


def _overrides_alert(rule: FlagRule, alert: FlagRule) -> bool:
    """Whether `rule` is the lab's version of the default `alert`. A rule for a narrower age group is an addition."""
    if not rule.applies_at_age(ADULT_YEARS) or rule.absolute != alert.absolute:
        return False
    # The two absolute alerts count the same type, so `count` identifies only the others.
    has_same_types = not alert.absolute and set(rule.count) == set(alert.count)
    return has_same_types or rule.code == alert.code or rule.text.casefold() == alert.text.casefold()


def apply_rule_tables(
    counting: CountingConfig, document: Mapping[str, Any], custom_types: Collection[str] = ()
) -> CountingConfig:
    """As `apply_rules_file`, from the content of a rules file. Rules equal to the defaults are stored as None."""
    if not document or document.keys() - {"flag", "grade", "film"}:
        raise BloodfilmError("the rules must be [[flag]], [[grade]] or [film] tables, and nothing else")
    known_types = dict.fromkeys([*TYPES, *PARENTS, UNIDENTIFIED, *custom_types, *counting.classes])
    rules = tuple(_parse_rule(table, known_types) for table in _list_tables(document, "flag"))
    grades = tuple(map(_parse_grade_rule, _list_tables(document, "grade")))
    film = _parse_film_rules(_RuleTable("film", None, document.get("film", {})))
    is_custom = "flag" in document and rules != load_default_rules()
    return replace(counting, rules=rules if is_custom else None, grades=grades, film=film)


class _RuleTable:
    """One unparsed table of a rules file."""

    def __init__(self, name: str, index: int | None, values: object) -> None:
        if not isinstance(values, dict):
            raise BloodfilmError(f"each {name} must be a table")
        self.name = name
        self.index = index
        self.values = {setting: value for setting, value in values.items() if value is not None}

    def require(self, condition: object, setting: str, reason: str) -> None:
        if not condition:
            title = self.values.get("text") or self.values.get("finding")
            raise RuleError(self.name, self.index, setting, reason, title if isinstance(title, str) else "")

    def to_record[Record](self, record_type: type[Record]) -> Record:
        record_fields = {setting.name: setting for setting in fields(record_type)}  # ty: ignore[invalid-argument-type]
        for name in self.values:
            self.require(name in record_fields, name, f"is unknown; the settings are {', '.join(record_fields)}")
        values = {}
        for name, setting in record_fields.items():
            self.require(name in self.values or setting.default is not MISSING, name, "is missing")
            reason = _TYPE_ERRORS.get(setting.type, _NUMBER)
            try:
                values[name] = value = msgspec.convert(self.values.get(name, setting.default), setting.type)
            except msgspec.ValidationError:
                self.require(False, name, reason)
            self.require(not isinstance(value, int | float) or 0 <= value < math.inf, name, reason)
        return record_type(**values)


def _list_tables(document: Mapping[str, Any], name: str) -> list[_RuleTable]:
    if not isinstance(document.get(name, []), list):
        raise BloodfilmError(f"each {name} must be a [[{name}]] table, with two brackets")
    return [_RuleTable(name, index, values) for index, values in enumerate(document.get(name, []))]


def _read_text(path: Path) -> str:
    if path.stat().st_size > _MAX_BYTES:
        raise BloodfilmError(f"{path} is over 1 MB")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        advice = "save it as UTF-8, or write it with `bloodfilm flags -o`"
        raise BloodfilmError(f"{path} is not UTF-8 text; {advice}") from error


def _parse_rule(table: _RuleTable, known_types: Collection[str]) -> FlagRule:
    if isinstance(table.values.get("count"), str):
        table.values["count"] = [table.values["count"]]
    rule = table.to_record(FlagRule)
    rule = replace(
        rule, count=tuple(dict.fromkeys(map(normalize_type_name, rule.count))), code=normalize_name(rule.code)
    )
    table.require(rule.text.strip(), "text", "must not be empty")
    table.require(rule.level is not FlagLevel.BLAST, "level", _TYPE_ERRORS[FlagLevel])
    is_known = rule.count and set(rule.count) <= set(known_types)
    table.require(is_known, "count", f"must name some of: {', '.join(known_types)}")
    table.require(rule.above is not None or rule.below is not None, "above", "is needed if there is no lower limit")
    table.require(rule.above is None or (rule.below or 0) <= rule.above, "below", "must not exceed the upper limit")
    is_age_range = rule.under_age is None or (rule.from_age or 0) < rule.under_age
    table.require(is_age_range, "under_age", "must exceed the age from which the rule applies")
    return rule


def _parse_grade_rule(table: _RuleTable) -> GradeRule:
    rule = table.to_record(GradeRule)
    table.require(
        normalize_name(rule.finding) in GRADABLE_FINDINGS, "finding", f"must be one of: {', '.join(GRADABLE_FINDINGS)}"
    )
    previous_percent = 0.0
    for grade in ("few", "moderate", "many"):
        if (percent := getattr(rule, grade)) is not None:
            table.require(percent <= 100, grade, "must be a percentage from 0 to 100")
            table.require(percent >= previous_percent, grade, "must not be under the limit of a lower grade")
            previous_percent = percent
    return replace(rule, finding=normalize_name(rule.finding))


def _parse_film_rules(table: _RuleTable) -> FilmRules:
    rules = table.to_record(FilmRules)
    table.require(rules.suspect_from is None or 0.1 <= rules.suspect_from <= 1, "suspect_from", "must be from 0.1 to 1")
    reason = "must not exceed the upper limit"
    table.require(rules.low_platelets <= rules.high_platelets, "low_platelets", reason)
    table.require(rules.low_platelets_per_1000 <= rules.high_platelets_per_1000, "low_platelets_per_1000", reason)
    return rules
