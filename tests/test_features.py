"""`export --format features`, read as its users would."""

import shutil
from pathlib import Path
from runpy import run_path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from conftest import draw_crop, run_cli, save_image

from bloodfilm.evaluation import training_images
from bloodfilm.inference.model import Model
from bloodfilm.services.conclusion.specimen import conclude
from bloodfilm.services.review import editing
from bloodfilm.store.store import Store


def test_tables_and_embeddings_are_row_aligned(tmp_path):
    for patient, types in {"a": ["neutrophil", "neutrophil", "lymphocyte"], "b": ["monocyte", "monocyte"]}.items():
        for seed, cell_type in enumerate(types):
            save_image(draw_crop(cell_type, seed).pixels, tmp_path / "in" / patient / f"{seed}.jpg", quality=95)
    save_image(np.full((300, 300, 3), (240, 230, 235), np.uint8), tmp_path / "in" / "c" / "blank.jpg")
    run_cli("analyze", tmp_path / "in", "-o", tmp_path / "out", "--single-cell")
    with Store(tmp_path / "out") as store:
        specimen = store.specimens.find_by_name("b")
        first, second = conclude(store, specimen.id).cells["cell_id"]
        editing.correct_cells(store, specimen.id, {first: {"cell_type": "dropped"}, second: {"cell_type": "blast"}})
    run_cli("export", tmp_path / "out", "--format", "features", "-o", tmp_path / "features")
    cells = pd.read_csv(tmp_path / "features" / "cell_features.csv")
    specimens = pd.read_csv(tmp_path / "features" / "specimen_features.csv", index_col="specimen")
    embeddings = np.load(tmp_path / "features" / "cell_embeddings.npy")
    means = np.load(tmp_path / "features" / "specimen_embeddings.npy")
    assert (len(embeddings), len(means)) == (len(cells), len(specimens))
    assert specimens.cells.to_dict() == {"a": 3, "b": 1, "c": (cells.specimen == "c").sum()}
    assert specimens.white_cells.tolist() == [3, 1, 0]
    assert specimens.share_neutrophil["a"] == pytest.approx(2 / 3, abs=1e-5)
    assert specimens.share_blast["b"] == 1
    assert specimens.filter(like="share_neutrophil_").loc["a"].sum() == pytest.approx(2 / 3, abs=1e-4)
    assert specimens.share_erythroblast_orthochromatic["a"] == 0
    specimen_cells = cells[cells.specimen == "a"]
    np.testing.assert_allclose(means[0], embeddings[specimen_cells.index].mean(axis=0), atol=1e-5)
    np.testing.assert_allclose(specimen_cells.filter(regex="^probability_").sum(axis=1), 1, atol=1e-4)
    assert specimens.mean_nc_ratio["a"] == pytest.approx(specimen_cells.nc_ratio.mean(), abs=1e-4)
    assert specimens.drop(columns="model").select_dtypes(exclude="number").empty


def test_example_study_runs(classes, tmp_path, monkeypatch, capsys):
    """Here the patients with "APL" are those whose cells are monocytes."""
    lines = ["Patient_ID,Diagnosis,Cohort"]
    for diagnosis, cell_type in (("APL", "monocyte"), ("AML", "lymphocyte")):
        for number, path in enumerate(sorted(classes.glob(f"{cell_type}/*.jpg"))[:5]):
            (tmp_path / "images" / path.stem / "label").mkdir(parents=True)
            shutil.copy(path, tmp_path / "images" / path.stem / "label")
            lines.append(f"{path.stem},{diagnosis},{'Discovery' if number < 3 else 'Validation'}")
    (tmp_path / "master.csv").write_text("\n".join(lines))
    trained_model = training_images.add_training_images(
        Model.load(), training_images.hash_files([classes / "monocyte" / "monocyte4.jpg"])
    )
    study = run_path(str(Path(__file__).parents[1] / "examples" / "apl_study.py"))["main"]
    monkeypatch.setitem(study.__globals__, "bloodfilm", run_cli)
    monkeypatch.setitem(study.__globals__, "Model", SimpleNamespace(load=lambda: trained_model))
    study(tmp_path / "images", tmp_path / "master.csv", tmp_path / "study", None)
    *_, validation, overlap_line, remainder_line = capsys.readouterr().out.splitlines()
    assert validation.startswith("Validation, 4 patients") and validation.endswith("AUC 1.00 (1.00–1.00)")
    assert overlap_line.endswith("1 of them: monocyte4")
    assert remainder_line.startswith("The other 3")
