"""Validating an analysis against a sheet of manual counts."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date
from pathlib import Path
from urllib.parse import quote

from bloodfilm.domain.conclusion import Conclusion
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.observation import ImageKind
from bloodfilm.domain.specimen import Specimen, Status
from bloodfilm.evaluation import training_images
from bloodfilm.io import output
from bloodfilm.io.images.photo import from_jpeg
from bloodfilm.services.conclusion.specimen import conclude, conclude_result
from bloodfilm.services.delivery.publishing import get_page_name
from bloodfilm.services.review.lab_settings import list_white_classes
from bloodfilm.services.review.originals import find_unchanged_path
from bloodfilm.services.specimens.row_matching import list_spellings
from bloodfilm.store.store import Store
from bloodfilm.validation import comparison, page, result
from bloodfilm.validation.comparison import ReviewStage, ValidationFilm
from bloodfilm.validation.manual_counts import ASSUMED_CELLS, ManualCount, ManualSheet, read_manual_counts
from bloodfilm.validation.result import Validation
from bloodfilm.white_cells.conclusion import compute_manual_differential
from bloodfilm.white_cells.flags import format_count

_SAMPLE_SIZE = 8  # cells of each film


def is_in_training_data(store: Store, conclusion: Conclusion) -> bool:
    """Checked on a sample of its cells. False if the model is unavailable, or does not list its training images."""
    cell_ids = conclusion.cells["cell_id"][:_SAMPLE_SIZE]
    digests = [
        training_images.compute_image_hash(from_jpeg(store.thumbnails.load_crop(cell_id).jpeg)) for cell_id in cell_ids
    ]
    files = [image.file for image in conclusion.images if image.kind is ImageKind.CROP][:_SAMPLE_SIZE]
    paths = [Path(path) for file in files if (path := find_unchanged_path(store.files.get(file)))]
    with suppress(BloodfilmError):
        digests += training_images.hash_files(paths)
    with suppress(BloodfilmError):
        is_trained_on = training_images.match_training_images(store.models.load(conclusion.specimen.model), digests)
        return is_trained_on is not None and bool(is_trained_on.any())
    return False


RECOMMENDED_FILM_COUNT = 40


def validate(store: Store, sheet: Path, directory: Path, link: Callable[[str], str] | None = None) -> Validation:
    """Compare an analysis with manual counts, and write validation.html and its tables.

    Args:
        store: The analysis.
        sheet: A CSV or xlsx file with `specimen`, a percentage or count per type, and optionally `cells_counted`.
        directory: The output directory. The files replace only an earlier validation of this analysis.
        link: Gives a discordant film's address from its specimen's id. By default, that of its report in OUT.

    Example:
        with Store(Path("out")) as store:
            validate(store, Path("manual.xlsx"), Path("validation")).types[0].regression.slope.value
    """
    job = output.OutputJob("validation", store.identity)
    output.check_writable(directory, job, (page.NAME, *result.NAMES))
    manual = read_manual_counts(sheet, list_white_classes(store))
    pairs = _match_rows(store, manual, sheet)
    validation = _compare_films(store, manual, pairs)
    html = page.render_validation_page(
        validation, _build_heading(store, sheet, validation), link or _make_link_builder(directory, store)
    )
    with output.open_transaction(directory, job) as files:
        files.write(page.NAME, html.encode())
        result.write_validation_tables(validation, files)
    return validation


def _match_names(keys: Iterable[str], names: Iterable[str]) -> dict[str, str]:
    """For each specimen name, the row key that matches it and no other, trying ever looser spellings.

    >>> _match_names(["P1", "p2"], ["day1/p1", "day1/p2", "day2/p2"])
    {'day1/p1': 'P1'}
    """
    spellings = {name: list_spellings(name) for name in names}
    unused_keys = set(keys)
    matches: dict[str, str] = {}
    for level in range(4):
        name_counts = Counter(forms[level] for forms in spellings.values())
        free_names = {forms[level]: name for name, forms in spellings.items() if name not in matches}
        key_forms = {key: list_spellings(key)[min(level, 1)] for key in unused_keys}
        key_counts = Counter(key_forms.values())
        for key, form in key_forms.items():
            if form in free_names and name_counts[form] == key_counts[form] == 1:
                matches[free_names[form]] = key
                unused_keys.remove(key)
    return matches


def _match_rows(store: Store, manual: ManualSheet, sheet: Path) -> list[tuple[Specimen, ManualCount]]:
    """A row names its specimen, or else gives an accession that only that specimen has."""
    specimens = store.specimens.list_all()
    rows = {count.specimen: count for count in manual.counts}
    row_names = _match_names(rows, [specimen.name for specimen in specimens])
    accessions = {specimen.name: store.edits.get_details(specimen.id).accession for specimen in specimens}
    for text in rows.keys() - row_names.values():
        matching_names = [name for name, accession in accessions.items() if accession.casefold() == text.casefold()]
        if len(matching_names) == 1:
            row_names.setdefault(matching_names[0], text)
    if not row_names:
        named = f"it names {_join_names(list(rows)[:5])}" if rows else "it holds no counts"
        present = _join_names([specimen.name for specimen in specimens[:5]])
        raise BloodfilmError(f"no row of {sheet} matches a specimen: {named}, and the analysis has {present or 'none'}")
    return [(specimen, rows[row_names[specimen.name]]) for specimen in specimens if specimen.name in row_names]


def _build_film(store: Store, specimen: Specimen, manual: ManualCount) -> ValidationFilm:
    after = conclude_result(store, specimen.id)
    before = after if after.status is Status.WAITING else conclude(store, specimen.id, edits=False)
    manual_differential = compute_manual_differential(
        specimen.name, manual.cells, after.report.details, store.lab.get_counting()
    )
    counts = {ReviewStage.BEFORE: before.report.differential, ReviewStage.AFTER: after.report.differential}
    return ValidationFilm(
        specimen.id, specimen.name, after.status, manual, manual_differential, counts, is_in_training_data(store, after)
    )


def _compare_films(store: Store, manual: ManualSheet, pairs: list[tuple[Specimen, ManualCount]]) -> Validation:
    films = [_build_film(store, specimen, count) for specimen, count in pairs]
    stages = list(ReviewStage) if any(film.status is not Status.WAITING for film in films) else [ReviewStage.BEFORE]
    rules = store.lab.get_counting().active_rules
    types = [compared for stage in stages for compared in comparison.compare_types(films, stage)]
    order = list(dict.fromkeys(compared.cell_type for compared in types))
    types.sort(key=lambda compared: order.index(compared.cell_type))
    flags = [compared for stage in stages for compared in comparison.compare_flags(films, stage, rules)]
    used = {film.manual.row for film in films}
    validation = Validation(
        films, stages, types, flags, [count for count in manual.counts if count.row not in used], []
    )
    notes = [*_iter_sheet_notes(store, manual, validation), *_iter_film_notes(films)]
    if any(specimen.drawn for specimen, _ in pairs):
        notes.insert(0, "Some of these films are drawn, and are no real blood.")
    return replace(validation, notes=notes)


def _join_names(names: Sequence[str]) -> str:
    return ", ".join(names)


def _iter_sheet_notes(store: Store, manual: ManualSheet, validation: Validation) -> Iterator[str]:
    if unmatched := [f"{count.specimen} (row {count.row})" for count in validation.unmatched]:
        yield f"These rows match no specimen, or more than one, and were left out: {_join_names(unmatched)}."
    if manual.uncounted:
        yield f"These rows hold no count: {_join_names(manual.uncounted)}."
    if manual.unread_columns:
        yield f"These columns were not read: {_join_names(manual.unread_columns)}."
    if assumed := sum(film.manual.assumed for film in validation.films):
        yield f"For {format_count(assumed, 'film')} without cells_counted, {ASSUMED_CELLS} cells were assumed."
    if without := len(store.specimens.list_all()) - len(validation.films):
        yield f"Left out for want of a manual count: {format_count(without, 'specimen')} of the analysis."


def _iter_film_notes(films: list[ValidationFilm]) -> Iterator[str]:
    if training_films := [film.name for film in films if film.is_in_training_data]:
        yield f"The model has learnt from these films, so the figures flatter it: {_join_names(training_films)}."
    if len(films) < comparison.MIN_FILM_COUNT:
        yield f"Too few films for a regression: there are {len(films)}, and it needs {comparison.MIN_FILM_COUNT}."
    elif len(films) < RECOMMENDED_FILM_COUNT:
        yield f"With {len(films)} films the limits are wide. Use {RECOMMENDED_FILM_COUNT} or more, normal and abnormal."
    if empty := [film.name for film in films if not all(count.white_cells for count in film.counts.values())]:
        yield f"No white cells were counted in these films, so only their flags are compared: {_join_names(empty)}."
    unsigned = sum(film.status is not Status.SIGNED for film in films)
    if all(film.status is Status.WAITING for film in films):
        yield "No film has been reviewed yet, so there are no figures for after review."
    elif unsigned:
        yield f"After review, {unsigned} of the {len(films)} films are not signed, and count as they stand."


def _build_heading(store: Store, sheet: Path, validation: Validation) -> dict[str, str]:
    identities = {store.specimens.get(film.specimen_id).model for film in validation.films}
    facts = {
        "Lab": store.lab.get_profile().name,
        "Date": date.today().isoformat(),
        "Films": str(len(validation.films)),
        "Manual counts": sheet.name.encode(errors="replace").decode(),
        "Model": _join_names(sorted(f"{store.models.get_card(identity).name} {identity}" for identity in identities)),
    }
    return {label: text for label, text in facts.items() if text}


def _make_link_builder(directory: Path, store: Store) -> Callable[[str], str]:
    """Relative where it can be, so that the two folders can move together."""
    out = (store.directory or directory).resolve()
    if out.drive == directory.resolve().drive:
        start = quote(os.fsencode(Path(os.path.relpath(out, directory.resolve())).as_posix()))
    else:
        start = out.as_uri()
    return lambda specimen_id: f"{start}/{get_page_name(specimen_id)}"
