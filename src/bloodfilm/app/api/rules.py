"""Routes for the lab's flag rules, red-cell grades and film limits."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from bloodfilm.app.routing import Routes, require
from bloodfilm.app.workspace import Workspace
from bloodfilm.domain.accounts import Permission
from bloodfilm.domain.errors import BloodfilmError, StaleEditError
from bloodfilm.domain.findings import FINDINGS, get_definition
from bloodfilm.domain.vocabulary import PARENTS, PER_100_WHITE, TYPE_HEAD, UNIDENTIFIED, WHITE
from bloodfilm.red_cells.counts import merge_grade_rules
from bloodfilm.services.review.lab_settings import get_lab_classes
from bloodfilm.white_cells.rules import CountingConfig, RuleError, apply_rule_tables

# The form's label for each setting, by table of a rules file.
SETTING_LABELS = {
    "flag": {"below": "Below", "above": "Above", "from_age": "From age", "under_age": "Under age"},
    "grade": {"few": "Few from", "moderate": "Moderate from", "many": "Many above"},
    "film": {
        "urgent_schistocytes_percent": "Schistocytes are urgent above, %",
        "low_platelets": "Platelets are low below, 10⁹/L",
        "high_platelets": "Platelets are high above, 10⁹/L",
        "low_platelets_per_1000": "Without a red count: low below, per 1,000",
        "high_platelets_per_1000": "Without a red count: high above, per 1,000",
        "red_cells_to_grade": "Red cells needed for every grade",
        "fewest_red_cells": "Red cells needed for any grade",
        "suspect_from": "A parasite suspect from probability (blank: the model's own)",
    },
}
routes = Routes()


class FormError(BloodfilmError):
    """An invalid value in a form. `field` is the name of the page's control."""

    def __init__(self, message: str, field: str) -> None:
        super().__init__(message)
        self.field = field


@dataclass(frozen=True)
class RulesResponse:
    rules: dict[str, Any]  # the tables of a rules file, and `split_bands`
    defaults: dict[str, Any]
    revision: int
    cell_types: list[str]  # that a flag rule can count
    labels: dict[str, dict[str, str]]
    finding_labels: dict[str, str]


def _to_form_values(counting: CountingConfig) -> dict[str, Any]:
    """Return every rule with every setting, including those that have their default values."""
    return {
        "flag": [asdict(rule) for rule in counting.active_rules],
        "grade": [asdict(rule) for rule in merge_grade_rules(counting.grades).values()],
        "film": asdict(counting.film),
        "split_bands": counting.split_bands,
    }


def _to_form_error(error: RuleError, tables: dict[str, Any]) -> FormError:
    """Restate `error` with the row and field names that the form shows."""
    label = SETTING_LABELS[error.table].get(error.setting, "The rule")
    if error.index is None:
        return FormError(f"“{label}” {error.reason}.", f"{error.table}.{error.setting}")
    row = tables[error.table][error.index]
    row_label = row.get("text") or get_definition(str(row.get("finding"))).label
    return FormError(f"{row_label}: “{label}” {error.reason}.", f"{error.table}.{error.index}.{error.setting}")


@routes.get
def get_rules(workspace: Workspace) -> RulesResponse:
    store = workspace.store
    with store.database.transaction():
        cell_types = [*WHITE, *PARENTS, *PER_100_WHITE, *get_lab_classes(store), UNIDENTIFIED]
        rules, defaults = _to_form_values(store.lab.get_counting()), _to_form_values(CountingConfig())
        revision = store.lab.get_rules_revision()
    finding_labels = {name: get_definition(name).label for name in (*cell_types, *FINDINGS)}
    return RulesResponse(rules, defaults, revision, cell_types, SETTING_LABELS, finding_labels)


@routes.post
@require(Permission.CONFIGURE)
def set_rules(workspace: Workspace, rules: dict[str, Any], base_revision: int) -> RulesResponse:
    """Replace the rules, unless they have changed since `base_revision`."""
    store = workspace.store
    split_bands = bool(rules.pop("split_bands", False))
    model_types = [name for card in store.models.list_cards() for name in card.heads.get(TYPE_HEAD, ())]
    with store.database.transaction(write=True):
        try:
            counting = apply_rule_tables(store.lab.get_counting(), rules, model_types)
            # Grades that equal the defaults are not stored, so that they follow later releases' defaults.
            default_grades = merge_grade_rules(()).values()
            grades = tuple(rule for rule in counting.grades if rule not in default_grades)
            store.lab.set_counting(replace(counting, grades=grades, split_bands=split_bands), base_revision)
        except RuleError as error:
            raise _to_form_error(error, rules) from error
        except StaleEditError as error:
            message = "Not saved: the rules were changed elsewhere since you opened them."
            raise FormError(message, "base_revision") from error
        return get_rules(workspace)
