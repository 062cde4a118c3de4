"""The lab's calibration. Drawn films supply the cells, and their stored outputs are replaced by a simulated lab's."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from app_fixtures import click
from conftest import run_cli, save_image
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import expect
from reviewer import view_and_sign

from bloodfilm import synthetic
from bloodfilm.domain.errors import BloodfilmError, StaleEditError
from bloodfilm.inference.model import read_bundled_card
from bloodfilm.inference.parameters import Calibration, MixtureConfig
from bloodfilm.services.conclusion.specimen import conclude, conclude_result
from bloodfilm.services.delivery.publishing import publish, render_page
from bloodfilm.services.review import calibration, editing, signing
from bloodfilm.services.specimens import arranging
from bloodfilm.store.store import Store
from bloodfilm.white_cells.lab_calibration import LabCalibration, OutputCorrection, get_type_columns
from bloodfilm.white_cells.lab_fitting import LabelledCells, draft_film, fit_calibration
from bloodfilm.white_cells.probabilities import compute_head

pytest_plugins = ["app_fixtures"]

CARD = replace(read_bundled_card(), calibration=Calibration(mixture=MixtureConfig()))
TYPES = ("neutrophil", "lymphocyte", "monocyte", "blast")
NORMAL = ["neutrophil", "lymphocyte", "neutrophil", "monocyte"] * 15
LEUKAEMIC = ["neutrophil", "lymphocyte", "blast", "neutrophil", "blast", "monocyte"] * 10
# By label, the simulated lab's logits of `TYPES`. Its monocytes and blasts pass for lymphocytes.
LAB_LOGITS = dict(zip(TYPES, [(6, -2, -2, -4), (-4, 4, -2, -4), (-4, 1, 0.5, -4), (-4, 1, -2, -2.5)], strict=True))
NAMES = "abcde"


def simulate_film(labels, film_id, lab_logits=LAB_LOGITS):
    random = np.random.default_rng(film_id)
    count = len(labels)
    logits = np.full((count, sum(map(len, CARD.heads.values()))), -9, "<f4")
    noise = random.normal(0, 0.2, (count, len(TYPES)))
    logits[:, get_type_columns(CARD, TYPES)] = np.array([lab_logits[label] for label in labels]) + noise
    embeddings = np.eye(8)[[TYPES.index(label) for label in labels]] + random.normal(0, 0.05, (count, 8))
    unmeasured = np.full(count, np.nan)
    faults = np.full(count, "", object)
    return LabelledCells(
        logits, embeddings, unmeasured, unmeasured, np.full(count, film_id), np.array(labels, object), faults
    )


def fit_films(*films, **options):
    parts = [simulate_film(labels, index, **options) for index, labels in enumerate(films)]
    return fit_calibration(CARD, LabelledCells.concatenate(parts))


def draft_calibrated_film(fit, film):
    return draft_film(CARD, film, fit.calibration or LabCalibration())


def test_head_corrects_unseen_film_without_alerting_on_normal_film():
    film = simulate_film(LEUKAEMIC, 99)
    assert np.mean(draft_film(CARD, film, LabCalibration())[0]["best_guess"] == film.labels) < 0.85
    fit = fit_films(*[LEUKAEMIC] * 4)
    cells, has_alert = draft_calibrated_film(fit, film)
    assert (cells["best_guess"].tolist(), has_alert) == (LEUKAEMIC, True)
    assert not draft_calibrated_film(fit, simulate_film(NORMAL, 99))[1]


def test_normal_films_correct_types_and_keep_blast_sensitivity():
    lab_logits = LAB_LOGITS | {"blast": (-4, 0, -2, 0.5)}
    fit = fit_films(*[NORMAL] * 5, lab_logits=lab_logits)
    assert fit.after.wrong_types == 0 < fit.before.wrong_types
    film = simulate_film(LEUKAEMIC, 99, lab_logits)
    cells, has_alert = draft_calibrated_film(fit, film)
    assert has_alert
    assert cells["possible_blast"][film.labels == "blast"].all()


def test_first_film_fits_few_parameters_only():
    fit = fit_films(LEUKAEMIC, lab_logits=LAB_LOGITS | {"blast": (-4, 0.5, -2, -0.5)})
    assert fit.calibration.general.types == fit.calibration.for_leukaemia.types == ()
    assert fit.after.wrong_types <= fit.before.wrong_types


def test_films_that_contradict_each_other_give_no_head():
    swapped = [{"lymphocyte": "blast", "blast": "lymphocyte"}.get(label, label) for label in LEUKAEMIC]
    lab_logits = LAB_LOGITS | {"lymphocyte": (-4, 2, -2, -1), "blast": (-4, -1, -2, 2), "monocyte": (-4, -2, 4, -4)}
    films = [simulate_film(LEUKAEMIC, index, lab_logits) for index in range(3)]
    films[0] = replace(films[0], labels=np.array(swapped, object))
    fit = fit_calibration(CARD, LabelledCells.concatenate(films))
    assert fit.after.missed_blasts <= fit.before.missed_blasts
    assert draft_calibrated_film(fit, simulate_film(LEUKAEMIC, 99, lab_logits))[0]["best_guess"].tolist() == LEUKAEMIC


def test_general_correction_cannot_hide_leukaemia():
    film = simulate_film(LEUKAEMIC, 0, LAB_LOGITS | {"blast": (-4, -1, -2, 2)})
    cells, has_alert = draft_film(CARD, film, LabCalibration(general=OutputCorrection(blast_offset=-20)))
    assert has_alert
    assert (cells["best_guess"][film.labels == "blast"] == "blast").all()


def test_correction_for_leukaemia_reaches_a_film_drafted_as_a_lymphocytosis():
    film = simulate_film(["blast"] * 54 + ["neutrophil"] * 6, 99, LAB_LOGITS | {"blast": (-4, 3, -2, -2)})
    assert not draft_film(CARD, film, LabCalibration())[1]
    lab_calibration = LabCalibration(for_leukaemia=OutputCorrection(blast_offset=6), includes_mononuclear=True)
    assert draft_film(CARD, film, lab_calibration)[1]
    assert not draft_film(CARD, simulate_film(NORMAL, 99), lab_calibration)[1]


def test_signed_lymphocytosis_keeps_the_correction_for_leukaemia_from_others():
    lab_logits = LAB_LOGITS | {"blast": (-4, 1, -2, -1), "lymphocyte": (-4, 2, -2, -1)}
    leukaemia = ["blast"] * 40 + ["lymphocyte"] * 4 + ["neutrophil"] * 16
    lymphocytosis = ["lymphocyte"] * 54 + ["neutrophil"] * 6
    fit = fit_films(leukaemia, leukaemia, lab_logits=lab_logits)
    assert fit.after.missed_alerts == 0 < fit.before.missed_alerts
    fit = fit_films(leukaemia, leukaemia, lymphocytosis, lab_logits=lab_logits)
    assert not draft_calibrated_film(fit, simulate_film(lymphocytosis, 99, lab_logits))[1]


def test_leukaemias_that_were_drafted_as_such_teach_nothing_about_a_lymphocytosis():
    lab_logits = LAB_LOGITS | {"blast": (-4, 0, -2, 1), "monocyte": (-4, 0, -2, -1.5), "lymphocyte": (-4, 1.5, -2, 0)}
    films = [
        simulate_film(["blast"] * 20 + ["monocyte"] * 8 + ["neutrophil"] * 60, index, lab_logits) for index in (0, 1)
    ]
    cells = LabelledCells.concatenate(films)
    fit = fit_calibration(CARD, replace(cells, labels=np.where(cells.labels == "monocyte", "blast", cells.labels)))
    assert fit.calibration.for_leukaemia.blast_offset > 0
    assert not draft_calibrated_film(fit, simulate_film(["lymphocyte"] * 50 + ["neutrophil"] * 10, 99, lab_logits))[1]


def test_lower_sensitivity_needs_false_alerts_as_evidence():
    marked = fit_films(NORMAL, NORMAL, lab_logits=LAB_LOGITS | {"lymphocyte": (-4, 1, -2, -1.1)})
    assert marked.before.false_marks > marked.before.false_alerts == 0
    assert marked.calibration is None or marked.calibration.general.blast_offset >= 0


def test_too_few_cells_give_no_calibration():
    assert fit_films(LEUKAEMIC[:6], LEUKAEMIC[:6], LEUKAEMIC[:6]).calibration is None


@given(st.integers(0, 1000))
def test_head_keeps_probability_of_types_without_labels(seed):
    film = simulate_film(LEUKAEMIC[:6], seed)
    weights = np.random.default_rng(seed).normal(0, 3, (9, 3)).astype("<f4")
    corrected = OutputCorrection(types=TYPES[:3], weights=weights.tobytes()).correct_logits(
        CARD, film.logits, film.embeddings
    )
    before, after = (compute_head(CARD, "cell_type", logits) for logits in (film.logits, corrected))
    assert after.get_probabilities("blast") == pytest.approx(before.get_probabilities("blast"), rel=1e-3)
    assert not np.allclose(after.probabilities, before.probabilities)


@pytest.fixture(scope="module")
def simulated_lab(tmp_path_factory):
    """An output directory with the films `NAMES`, and each cell's label by its id."""
    directory = tmp_path_factory.mktemp("lab")
    for seed, name in enumerate(NAMES):
        film = synthetic.generate_film((170, 130), 0.25, ["neutrophil"] * 18, seed=seed)
        save_image(film.pixels, directory / "photos" / name / "1.jpg", quality=92)
    run_cli("analyze", directory / "photos", "-o", directory / "out", "--um-per-px", 0.25)
    labels = {}
    with Store(directory / "out") as store, store.database.transaction(write=True) as db:
        for index, specimen in enumerate(store.specimens.list_all()):
            cell_ids = store.images.load_cells(specimen.id).cell_ids
            film = simulate_film(LEUKAEMIC[: len(cell_ids)], index)
            labels |= zip(cell_ids, film.labels, strict=True)
            rows = zip(map(bytes, film.logits), map(bytes, film.embeddings.astype("<f2")), cell_ids, strict=True)
            sql = """UPDATE cells SET logits = ?, embedding = ?, fault = '', nucleus_area_um2 = NULL, nc_ratio = NULL
                WHERE cell_id = ?"""
            db.executemany(sql, rows)
            store.specimens.touch(specimen.id)
    return directory / "out", labels


class Lab:
    def __init__(self, store, labels):
        self.store = store
        self.labels = labels
        self.ids = {specimen.name: specimen.id for specimen in store.specimens.list_all()}

    def conclude(self, name):
        return conclude(self.store, self.ids[name])

    def sign(self, names):
        for name in names:
            changes = {cell_id: {"cell_type": self.labels[cell_id]} for cell_id in self.conclude(name).cells["cell_id"]}
            editing.correct_cells(self.store, self.ids[name], changes)
            view_and_sign(self.store, self.ids[name])
        calibration.update_calibrations(self.store)

    def count_errors(self, name):
        return sum(cell.best_guess != self.labels[cell.cell_id] for cell in self.conclude(name).cells.records())

    def get_version(self, name):
        return self.conclude(name).report.calibration_version

    def list_statuses(self):
        return [summary.status for summary in calibration.list_calibrations(self.store)]


@pytest.fixture
def lab(simulated_lab, tmp_path):
    out, labels = simulated_lab
    with Store(shutil.copytree(out, tmp_path / "out")) as store:
        yield Lab(store, labels)


def test_signed_films_improve_waiting_draft_and_leave_signed_reports(lab):
    draft, error_count = lab.conclude("e"), lab.count_errors("e")
    assert "Not calibrated to this lab" in render_page(lab.store, draft)
    lab.sign("abc")
    signed = lab.conclude("a")
    assert lab.count_errors("e") < error_count
    assert lab.conclude("e").token != draft.token
    assert "lab calibration 1" in render_page(lab.store, lab.conclude("e"))
    lab.sign("d")
    assert [lab.get_version(name) for name in "ade"] == [0, 1, 2]
    assert (lab.conclude("a").report, lab.conclude("a").token) == (signed.report, signed.token)
    publish(lab.store)
    assert lab.list_statuses() == ["in use", "replaced"]


def test_calibration_of_a_replaced_bundled_model_is_not_listed_as_in_use(lab, monkeypatch):
    lab.sign("abc")
    monkeypatch.setattr(calibration, "compute_identity", lambda card: "the next release's model")
    assert lab.list_statuses() == ["only for films of an earlier model"]
    assert "Not calibrated to this lab" in run_cli("calibration", lab.store.directory)


def test_film_under_review_changes_only_on_request(lab):
    cell_id = lab.conclude("e").cells["cell_id"][0]
    editing.correct_cells(lab.store, lab.ids["e"], {cell_id: {"cell_type": "basophil"}})
    draft = lab.conclude("e")
    lab.sign("abc")
    assert (lab.conclude("e").report, lab.conclude("e").token) == (draft.report, draft.token)
    calibration.use_active_calibration(lab.store, lab.ids["e"])
    assert (lab.get_version("e"), lab.conclude("e").cells["cell_type"][0]) == (1, "basophil")


def test_amended_and_removed_films_are_unlearnt(lab):
    lab.sign("abc")
    signed_types = lab.conclude("a").cells["best_guess"].tolist()
    for name in "abc":
        signing.open_amendment(lab.store, lab.ids[name], "Wrong types")
    arranging.remove_specimen(lab.store, lab.ids["c"])
    publish(lab.store)
    assert lab.get_version("e") == 0
    for name in "ab":
        signing.discard_amendment(lab.store, lab.ids[name])
    publish(lab.store)
    assert lab.store.calibrations.list_all()[0].fit.film_count == 2
    assert conclude_result(lab.store, lab.ids["a"]).cells["best_guess"].tolist() == signed_types


def test_amendment_keeps_calibration_of_signed_version(lab):
    lab.sign("abc")
    lab.sign("d")
    signed = lab.conclude("d").report
    signing.open_amendment(lab.store, lab.ids["d"], "Add a comment")
    calibration.update_calibrations(lab.store)
    assert lab.conclude("d").report == signed


def test_drawn_films_teach_nothing(lab):
    for specimen in lab.store.specimens.list_all():
        lab.store.specimens.save(replace(specimen, drawn=True))
    lab.sign("abc")
    assert lab.list_statuses() == []


def test_undo_restores_previous_version_and_is_not_relearnt(lab):
    lab.sign("abc")
    first_draft = lab.conclude("e").report
    lab.sign("d")
    with pytest.raises(StaleEditError, match="not the latest"):
        calibration.undo_calibration(lab.store, 1)
    with pytest.raises(BloodfilmError, match="no calibration 7"):
        calibration.undo_calibration(lab.store, 7)
    for _ in range(2):
        output = run_cli("calibration", lab.store.directory, "--undo", 2)
    assert "Calibration 1: in use" in output
    assert "Blasts missed" in output
    assert lab.list_statuses() == ["undone", "in use"]
    assert lab.conclude("e").report == first_draft
    lab.sign("e")
    assert lab.store.calibrations.list_all()[0].fit.film_count == 4


def test_app_shows_offers_and_undoes_calibration(lab, serve_app, tab):
    app = serve_app(lab.store.directory)
    app.show(tab, "e")
    note = tab.locator(".calibration-note")
    expect(note).to_have_text("Not calibrated to this lab")
    editing.mark_viewed(lab.store, lab.ids["e"], lab.conclude("e").cells["cell_id"])
    with FileLock(lab.store.directory / ".publish.lock"):  # or the app may fit a version between two signatures
        lab.sign("abc")
    click(tab, "Use calibration 1…")
    click(tab, "Draft it again")
    expect(note).to_have_text("Lab calibration 1")
    note.get_by_role("link").click()
    expect(tab.locator("#calibration")).to_contain_text("of 3 signed films")
    click(tab, "Undo calibration 1…")
    click(tab, "Undo it")
    expect(tab.locator("#calibration h2")).to_have_text("Not calibrated to this lab")
