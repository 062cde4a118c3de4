"""Keeping the lab's calibration in step with its signed films, and describing and undoing its versions."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from bloodfilm.domain.errors import BloodfilmError, StaleEditError
from bloodfilm.domain.vocabulary import MEASUREMENTS, TYPE_HEAD
from bloodfilm.inference.model import compute_identity, read_bundled_card
from bloodfilm.services.conclusion.specimen import conclude_result
from bloodfilm.services.conclusion.white_cells import decode_matrix
from bloodfilm.store.calibrations import CalibrationVersion
from bloodfilm.store.store import Store
from bloodfilm.white_cells.flags import format_count
from bloodfilm.white_cells.lab_calibration import CalibrationFit

if TYPE_CHECKING:
    from bloodfilm.white_cells.lab_fitting import LabelledCells

MAX_FILMS_PER_GROUP = 12  # the latest films with blasts, and as many without
MAX_CELLS_PER_FILM = 300
# Each version redrafts every waiting film, so a refit waits until this share of the films, or this count, is new.
REFIT_SHARE = 0.25
REFIT_FILM_COUNT = 10


def _select_films(store: Store, specimen_ids: Sequence[str]) -> list[str]:
    """Return the latest of `specimen_ids`. Films with blasts are rare, so they have their own quota."""
    selected_ids = []
    counts: Counter[bool] = Counter()
    for specimen_id in reversed(specimen_ids):
        report = store.signatures.list_by_specimen(specimen_id)[-1].report
        if report and report.differential.white_cells:
            has_blasts = any(line.count for line in report.differential.lines if line.cell_type == "blast")
            counts[has_blasts] += 1
            if counts[has_blasts] <= MAX_FILMS_PER_GROUP:
                selected_ids.append(specimen_id)
    return selected_ids


def _load_film(
    store: Store, model: str, specimen_id: str, labels: Mapping[str, str], film_id: int
) -> LabelledCells | None:
    """Return the stored outputs of `model` for a sample of the cells in `labels`, or None if there are none."""
    from bloodfilm.white_cells.lab_fitting import LabelledCells

    types = store.models.get_card(model).heads.get(TYPE_HEAD, ())
    stored = store.images.load_cells(specimen_id)
    rows = [
        row
        for row, cell_id in enumerate(stored.cell_ids)
        if labels.get(cell_id) in types
        and stored.models[row] == model
        and stored.logits[row]
        and stored.embeddings[row]
    ]
    if not rows:
        return None
    stored = stored.take(np.sort(np.random.default_rng(0).permutation(rows)[:MAX_CELLS_PER_FILM]))
    measurements = dict(zip(MEASUREMENTS, stored.measurements.T, strict=True))
    return LabelledCells(
        film_ids=np.full(len(stored.cell_ids), film_id),
        labels=np.array([labels[cell_id] for cell_id in stored.cell_ids], object),
        logits=decode_matrix(stored.logits, "<f4"),
        embeddings=decode_matrix(stored.embeddings, "<f2"),
        faults=stored.faults,
        nucleus_areas_um2=measurements["nucleus_area_um2"],
        nc_ratios=measurements["nc_ratio"],
    )


def _load_signed_labels(store: Store, specimen_id: str) -> dict[str, str]:
    cells = conclude_result(store, specimen_id).cells.counted
    return dict(zip(cells["cell_id"].tolist(), cells["cell_type"].tolist(), strict=True))


def fit_films(store: Store, model: str, labels: Mapping[str, Mapping[str, str]]) -> CalibrationFit:
    """Fit a calibration of `model` to `labels`, which has cell types by specimen id and cell id."""
    from bloodfilm.white_cells.lab_fitting import LabelledCells, fit_calibration  # SciPy's optimiser is slow to import

    films = [film for index, item in enumerate(labels.items()) if (film := _load_film(store, model, *item, index))]
    return (
        fit_calibration(store.models.get_card(model), LabelledCells.concatenate(films)) if films else CalibrationFit()
    )


def update_calibrations(store: Store) -> None:
    """Add a version for each model that has lost a signed film, or gained enough. It is quick if there is none."""
    for model, films in store.calibrations.list_training_films().items():
        current = store.calibrations.find_current(model)
        known_keys = set(current.films if current else ())
        min_new_count = min(max(1, int(REFIT_SHARE * len(known_keys))), REFIT_FILM_COUNT)
        if known_keys - films.keys() or len(films.keys() - known_keys) >= min_new_count:
            selected_ids = _select_films(store, list(films.values()))
            labels = {specimen_id: _load_signed_labels(store, specimen_id) for specimen_id in selected_ids}
            store.calibrations.add(model, list(films), fit_films(store, model, labels))


def undo_calibration(store: Store, version: int) -> None:
    """Revert to the version before `version`. The films that `version` added are not learnt from again."""
    with store.database.transaction(write=True):
        row = next((row for row in store.calibrations.list_all() if row.version == version), None)
        if row is None:
            raise BloodfilmError(f"there is no calibration {version}")
        if row.is_undone:
            return
        if row != store.calibrations.find_current(row.model):
            raise StaleEditError(f"calibration {version} is not the latest; undo the later ones first")
        store.calibrations.undo(row)


def use_active_calibration(store: Store, specimen_id: str) -> None:
    """Redraft a film under review with the active calibration. A person's corrections stay."""
    with store.database.transaction(write=True):
        store.specimens.get_active(specimen_id)
        store.specimens.revise(specimen_id)
        store.calibrations.unpin(specimen_id)


@dataclass(frozen=True)
class CalibrationSummary:
    """One version, in the lab's terms."""

    version: int
    time: str
    model_name: str
    status: str
    can_undo: bool
    description: str
    checks: list[tuple[str, int, int]]  # what was counted, without the calibration, and with it


def _describe_fit(fit: CalibrationFit) -> str:
    source = f"{format_count(fit.cell_count, 'cell')} of {format_count(fit.film_count, 'signed film')}"
    if fit.calibration is None:
        return f"Nothing was learnt from {source}: no correction could be shown to do as well as the model alone."
    has_head = fit.calibration.general.types or fit.calibration.for_leukaemia.types
    subject = "cell types and limits for blasts" if has_head else "limits for blasts"
    check = "Each film was checked with what the others taught" if fit.film_count > 1 else "It was checked on that film"
    caveat = "" if fit.blast_count else "; no film had blasts, so missed blasts could not be counted"
    return f"This lab's {subject}, learnt from {source}. {check}{caveat}."


def _summarize_version(
    store: Store, row: CalibrationVersion, is_current: bool, active_model: str
) -> CalibrationSummary:
    fit = row.fit
    labels = {
        "missed_blasts": f"Blasts missed, of {fit.blast_count:,}",
        "missed_alerts": "Films with blasts and no blast alert",
        "false_alerts": "False blast alerts",
        "wrong_types": f"Wrong types, of {fit.cell_count:,}",
        "false_marks": "Mature cells marked as possible blasts",
    }
    checks = [(label, getattr(fit.before, name), getattr(fit.after, name)) for name, label in labels.items()]
    if row.is_undone or not fit.calibration:
        status = "undone" if row.is_undone else "not kept"
    elif not is_current:
        status = "replaced"
    else:
        status = "in use" if row.model == active_model else "only for films of an earlier model"
    return CalibrationSummary(
        version=row.version,
        time=row.time,
        model_name=store.models.get_card(row.model).name,
        status="deleted" if row.is_erased else status,
        can_undo=is_current and bool(row.films),
        description="Deleted, because a patient whom it may have learnt from was erased."
        if row.is_erased
        else _describe_fit(fit),
        checks=checks if fit.calibration else [],
    )


def _get_active_model(store: Store) -> str:
    """Return the identity of the model for new films. An upgrade replaces the bundled model."""
    if identity := store.lab.get_profile().model:
        return identity
    identity = store.specimens.get_latest_model()
    is_custom = identity and store.models.get_directory(identity)  # given with --model
    return identity if is_custom else compute_identity(read_bundled_card())


def list_calibrations(store: Store) -> list[CalibrationSummary]:
    """Return every version, newest first."""
    rows = store.calibrations.list_all()
    current_versions = {row.model: row.version for row in reversed(rows) if not row.is_undone}
    active_model = _get_active_model(store)
    return [
        _summarize_version(store, row, row.version == current_versions.get(row.model), active_model) for row in rows
    ]
