"""Adapting a model to a lab."""

import shutil

import numpy as np
import pytest
from conftest import draw_crop, run_cli, save_image
from hypothesis import given
from hypothesis import strategies as st
from reviewer import clear_film_obstacles
from scipy.special import softmax

import bloodfilm
from bloodfilm.adaptation.api import adapt_to_lab
from bloodfilm.adaptation.blast_safeguards import TypeHeadMetrics
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.inference.model import Model
from bloodfilm.services.conclusion.specimen import conclude
from bloodfilm.services.review import editing, signing
from bloodfilm.store.store import Store
from bloodfilm.white_cells.head_training import fit_correction


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture(scope="module")
def custom_class(classes, tmp_path_factory):
    """Class folders in which the lab calls its monocytes something else."""
    directory = tmp_path_factory.mktemp("own")
    for old, new in (("monocyte", "Hairy"), ("lymphocyte", "lymphocyte")):
        shutil.copytree(classes / old, directory / new)
    return directory


@pytest.fixture(scope="module")
def adapted(custom_class, model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("models") / "my-lab"
    return adapt_to_lab(custom_class, directory, model=model), directory


@given(st.integers(0, 1000))
def test_fitted_correction_has_zero_gradient(seed):
    rng = np.random.default_rng(seed)
    base = 3 * rng.normal(size=(40, 4))
    inputs = rng.normal(size=(40, 6))
    targets = np.eye(4)[rng.integers(4, size=40)]
    correction = fit_correction(base, inputs, targets, np.ones(40), 2.0)
    gradient = inputs.T @ (softmax(base + inputs @ correction, axis=1) - targets) + 2 * correction
    assert np.abs(gradient).max() < 0.2 < np.abs(inputs.T @ (softmax(base, axis=1) - targets)).max() / 10


def test_custom_class_is_learnt_and_unlabelled_types_are_unchanged(adapted, classes):
    result, directory = adapted
    assert result.helped
    assert "New under cell type: hairy." in result.summary
    assert (result.changes[0].before, result.changes[0].after) == ("10 (50%)", "0 (0%)")
    cells = bloodfilm.analyze(classes, single_cell=True, model=directory).cells
    assert cells["best_guess"].tolist() == ["lymphocyte"] * 10 + ["hairy"] * 10 + ["neutrophil"] * 10


def test_custom_class_is_white_only_when_declared(adapted, custom_class, model):
    def count_white_cells(variant):
        (differential,) = bloodfilm.analyze(
            custom_class / "Hairy", single_cell=True, model=variant
        ).differential.values()
        return differential.white_cells, differential["hairy"].count

    assert "--white hairy" in str(adapted[0])
    assert count_white_cells(adapted[0].model) == (0, 10)
    assert count_white_cells(adapt_to_lab(custom_class, model=model, white=["Hairy"]).model) == (10, 10)
    with pytest.raises(BloodfilmError, match="own classes: hairy"):
        adapt_to_lab(custom_class, model=model, white=["hary"])


def test_custom_subtypes_are_learnt_and_editable(classes, model, tmp_path):
    subtypes = {"monocyte": "Activated", "neutrophil": "Band"}
    paths = sorted(classes.glob("[mn]*/*[0-5].jpg"))
    rows = [f"{path},monocyte,{subtypes[path.parent.name]}" for path in paths]
    rows.append(f"{classes / 'lymphocyte' / 'lymphocyte0.jpg'},eosinophil,rare")
    (tmp_path / "labels.csv").write_text("\n".join(["path,cell_type,subtype", *rows]))
    result = adapt_to_lab(tmp_path / "labels.csv", model=model)
    assert result.model.card.heads["subtype:monocyte"] == ["activated", "band_monocyte"]
    assert "Not learnt: rare." in str(result)
    bloodfilm.analyze(paths[:1], single_cell=True, model=result.model).save(tmp_path / "out")
    with Store(tmp_path / "out") as store:
        (specimen,) = store.specimens.list_all()
        (cell,) = conclude(store, specimen.id).cells
        assert cell["subtype"] == "activated"
        editing.correct_cells(store, specimen.id, {cell["cell_id"]: {"subtype": "band_monocyte"}})
        assert conclude(store, specimen.id).cells["subtype"].tolist() == ["band_monocyte"]


def test_blasts_stay_marked_even_when_they_were_labelled_as_lymphocytes(model, tmp_path):
    for seed in range(8):
        save_image(draw_crop("blast", seed).pixels, tmp_path / "labels" / "lymphocyte" / f"{seed}.png")
    result = adapt_to_lab(tmp_path / "labels", model=model)
    assert result.helped
    before, after = (
        bloodfilm.analyze(tmp_path / "labels", single_cell=True, model=variant).cells
        for variant in (model, result.model)
    )
    is_clear = before["blast_probability"] >= 0.3
    assert is_clear.any()
    assert after["possible_blast"][is_clear].all()
    assert "lymphocyte" not in after["cell_type"][before["possible_blast"]]


@pytest.mark.parametrize("change", [{"blasts_marked": 9}, {"blasts_named": 7}, {"false_marks": 6}])
def test_fewer_errors_do_not_offset_missed_blast_or_false_positive(change):
    before = {"errors": 30, "false_marks": 5, "blasts_marked": 10, "blasts_named": 8}
    assert TypeHeadMetrics(**before | {"errors": 2}).is_no_worse_than(TypeHeadMetrics(**before))
    assert not TypeHeadMetrics(**before | {"errors": 2} | change).is_no_worse_than(TypeHeadMetrics(**before))


def test_adaptation_without_gain_keeps_existing_model(adapted, classes, model, tmp_path):
    shutil.copytree(classes / "neutrophil", tmp_path / "few" / "neutrophil")
    stored = shutil.copytree(adapted[1], tmp_path / "my-lab")
    output = run_cli("adapt", tmp_path / "few", "-o", stored)
    assert "did not help" in output
    assert "stays as it was" in output
    assert read_directory(stored) == read_directory(adapted[1])
    run_cli("adapt", tmp_path / "few", "-o", tmp_path / "new")
    assert Model.load(tmp_path / "new").identity == model.identity


def test_readapting_keeps_custom_classes(adapted, classes, tmp_path):
    stored = shutil.copytree(adapted[1], tmp_path / "my-lab")
    shutil.copytree(classes / "neutrophil", tmp_path / "more" / "toxic")
    assert "Wrong cell type" in run_cli("adapt", tmp_path / "more", "-o", stored, "--model", stored)
    assert Model.load(stored).card.heads["cell_type"][-2:] == ["hairy", "toxic"]


def test_foreign_card_is_not_overwritten(adapted, tmp_path):
    (tmp_path / "card.json").write_text("mine")
    with pytest.raises(BloodfilmError, match="would be replaced"):
        adapted[0].save(tmp_path)
    assert (tmp_path / "card.json").read_text() == "mine"


def test_lymphocytes_without_subtype_are_non_reactive_examples(classes, model, tmp_path):
    # No monocytes: in a film of nothing but lymphocytes, the film-level model marks the larger ones as possible blasts.
    shutil.copytree(classes / "lymphocyte", tmp_path / "lymphocyte")
    for seed in range(10):
        save_image(draw_crop("eosinophil", seed).pixels, tmp_path / "reactive" / f"{seed}.jpg", quality=95)
    cells = bloodfilm.analyze(tmp_path, single_cell=True, model=adapt_to_lab(tmp_path, model=model).model).cells
    assert cells["subtype"].tolist() == [""] * 10 + ["reactive"] * 10


def test_signing_makes_every_cell_a_training_label(out, model):
    assert "review" in run_cli("adapt", out, "-o", out / "m", code=2)
    with Store(out) as store:
        (specimen,) = store.specimens.list_all()
        cells = conclude(store, specimen.id).cells.counted
        editing.mark_viewed(store, specimen.id, cells["cell_id"].tolist())
        clear_film_obstacles(store, specimen.id)
        signing.sign_specimen(store, specimen.id, "Reviewer", conclude(store, specimen.id).token)
    assert adapt_to_lab(out, model=model).labelled.total() == len(cells)
