"""A lab's default rules file and its custom cell classes."""

from dataclasses import replace

from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.findings import FINDINGS
from bloodfilm.domain.vocabulary import (
    DROPPED,
    PARENTS,
    TYPE_HEAD,
    TYPES,
    UNIDENTIFIED,
    normalize_type_name,
    validate_name,
)
from bloodfilm.red_cells.counts import DEFAULT_GRADES
from bloodfilm.services.conclusion.specimen import conclude
from bloodfilm.services.review.editing import correct_cells
from bloodfilm.store.store import Store
from bloodfilm.white_cells.flags import format_count
from bloodfilm.white_cells.rules import DEFAULT_RULES

_GRADES_PLACEHOLDER = "# (The default [[grade]] tables are generated from the finding table.)\n"


def build_default_rules_text() -> str:
    """The default flag rules and red-cell grades as TOML, with comments that explain each setting."""
    grade_tables = [
        f'[[grade]]\nfinding = "{name}"\n'
        + "".join(f"{grade} = {percent:g}\n" for grade, percent in row.grades.items())
        for name, row in FINDINGS.items()
        if row.grades
    ]
    text = "\n".join(path.read_text(encoding="utf-8") for path in (DEFAULT_RULES, DEFAULT_GRADES))
    return text.replace(_GRADES_PLACEHOLDER, "\n".join(grade_tables))


def get_lab_classes(store: Store) -> dict[str, bool]:
    """Return the classes that are not retired, and whether each is a white cell."""
    retired = store.lab.get_profile().retired_classes
    return {name: is_white for name, is_white in store.lab.get_counting().classes.items() if name not in retired}


def list_white_classes(store: Store) -> list[str]:
    """Return the custom classes that this analysis counts as white cells, by the lab's setting or else a model's."""
    classes = {name: is_white for card in store.models.list_cards() for name, is_white in card.custom_classes.items()}
    return [name for name, is_white in (classes | store.lab.get_counting().classes).items() if is_white]


def _set_retired(store: Store, name: str, is_retired: bool) -> None:
    profile = store.lab.get_profile()
    retired = {*profile.retired_classes, name} if is_retired else set(profile.retired_classes) - {name}
    store.lab.set_profile(replace(profile, retired_classes=tuple(sorted(retired))))


def add_class(store: Store, text: str, is_white: bool) -> str:
    """Add a class, or set whether it is a white cell. Returns its normalized name."""
    name = validate_name(normalize_type_name(validate_name(text)))
    if name in (*TYPES, UNIDENTIFIED, DROPPED, *PARENTS):
        raise BloodfilmError(f"{text!r} is a built-in type or subtype")
    with store.database.transaction(write=True):
        counting = store.lab.get_counting()
        store.lab.set_counting(replace(counting, classes=counting.classes | {name: is_white}))
        _set_retired(store, name, False)
        if is_white != counting.classes.get(name):
            for specimen in store.specimens.list_all():  # an adapted model can output the class too
                if name in store.models.get_card(specimen.model).heads.get(TYPE_HEAD, ()):
                    store.specimens.touch(specimen.id)
            for specimen_id in store.edits.list_specimens_with_type(name):
                store.specimens.touch(specimen_id)
    return name


def _find_cells_of_class(store: Store, name: str) -> dict[str, list[str]]:
    """Return the ids of the cells of this class, by specimen. Sealed specimens keep the classes that were signed."""
    if name not in get_lab_classes(store):
        raise BloodfilmError(f"the lab has no class {name!r}")
    specimens = map(store.specimens.get, store.edits.list_specimens_with_type(name))
    specimen_ids = [specimen.id for specimen in specimens if not (specimen.removed or specimen.sealed)]
    tables = {specimen_id: conclude(store, specimen_id).cells.counted for specimen_id in specimen_ids}
    cell_ids_by_specimen = {
        specimen_id: cells["cell_id"][cells["cell_type"] == name].tolist() for specimen_id, cells in tables.items()
    }
    return {specimen_id: cell_ids for specimen_id, cell_ids in cell_ids_by_specimen.items() if cell_ids}


def remove_class(store: Store, name: str) -> None:
    """Retire a class. Raises BloodfilmError if a cell of an unsealed specimen has it."""
    with store.database.transaction(write=True):
        if cell_ids_by_specimen := _find_cells_of_class(store, name):
            cells = format_count(sum(map(len, cell_ids_by_specimen.values())), "cell")
            first_name = store.specimens.get(next(iter(cell_ids_by_specimen))).name
            raise BloodfilmError(f"give another type to its {cells} first, starting in {first_name}")
        _set_retired(store, name, True)


def rename_class(store: Store, name: str, text: str) -> str:
    """Rename a class, in unsealed specimens and in the flag rules too. Returns the new name."""
    with store.database.transaction(write=True):
        cell_ids_by_specimen = _find_cells_of_class(store, name)
        if normalize_type_name(text) == name:
            return name
        if normalize_type_name(text) in get_lab_classes(store):
            raise BloodfilmError(f"the lab has a class {text!r} already")
        new_name = add_class(store, text, get_lab_classes(store)[name])
        for specimen_id, cell_ids in cell_ids_by_specimen.items():
            correct_cells(store, specimen_id, {cell_id: {TYPE_HEAD: new_name} for cell_id in cell_ids})
        _set_retired(store, name, True)
        counting = store.lab.get_counting()
        if counting.rules is not None:
            rules = [
                replace(
                    rule, count=tuple(new_name if counted_name == name else counted_name for counted_name in rule.count)
                )
                for rule in counting.rules
            ]
            store.lab.set_counting(replace(counting, rules=tuple(rules)))
    return new_name
