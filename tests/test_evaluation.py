"""`evaluate`, and the statistics behind it."""

import json
import logging
import pickle
import shutil

import numpy as np
import pytest
from conftest import draw_crop, read_csv, run_cli, save_image
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import binomtest
from sklearn.metrics import f1_score, roc_auc_score

from bloodfilm.evaluation import detection, metrics, training_images
from bloodfilm.evaluation.api import evaluate
from bloodfilm.evaluation.records import Scores


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 4)), min_size=1))
def test_macro_f1_agrees_with_scikit_learn(pairs):
    actual, predicted = np.array(pairs).T
    assert metrics.compute_macro_f1(metrics.compute_confusion(actual, predicted, 5)) == pytest.approx(
        f1_score(actual, predicted, labels=np.unique(actual), average="macro")
    )


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 5))))
def test_auc_agrees_with_scikit_learn(pairs):
    positive, scores = np.array([(True, 2), (False, 2), *pairs]).T
    assert metrics.compute_auc(positive > 0, scores) == pytest.approx(roc_auc_score(positive, scores))


def test_scores_worked_out_by_hand():
    assert metrics.compute_calibration_error(np.array([0.9, 0.9, 0.5, 0.5]), np.array([1, 0, 1, 0])) == pytest.approx(
        0.2
    )
    precision = detection.compute_average_precision(np.array([True, False, True]), np.array([3, 2, 1]), 4)
    assert precision == pytest.approx((1 + 2 / 3) / 4)


@pytest.mark.parametrize(("wins", "losses"), [(12, 3), (5, 5), (2, 9)])
def test_the_paired_test_agrees_with_mcnemars(wins, losses):
    first = [1] * wins + [0] * losses + [1] * 80
    second = [0] * wins + [1] * losses + [1] * 80
    test = metrics.run_paired_test(first, second, [""] * len(first))
    assert test.p_value == pytest.approx(binomtest(wins, wins + losses).pvalue, abs=0.006)
    assert test.difference.value == pytest.approx((wins - losses) / len(first), abs=1e-5)


def test_paired_test_groups_cells_by_patient():
    second = [0] * 20 + [1] * 180
    assert metrics.run_paired_test([1] * 200, second, [""] * 200).p_value < 0.001
    assert metrics.run_paired_test([1] * 200, second, [str(cell // 20) for cell in range(200)]).p_value == 1


def test_evaluate_scores_the_test_split_and_degrades_on_request(classes, tmp_path):
    assert "6 cells" in run_cli("evaluate", classes / "labels.csv", "-o", tmp_path / "a")
    report, rows = (
        json.loads((tmp_path / "a" / "scores.json").read_text()),
        read_csv(tmp_path / "a" / "predictions.csv"),
    )
    assert report["type"]["accuracy"]["value"] == pytest.approx(
        np.mean([row["label"] == row["best_guess"] for row in rows]), abs=1e-4
    )
    assert report["attributes"]["floors"] == {"commonest": pytest.approx(2 / 3, abs=1e-4), "commonest_per_type": 1}
    assert {"confusion.png", "roc.png"} <= {path.name for path in (tmp_path / "a").iterdir()}
    run_cli(
        "evaluate",
        classes / "labels.csv",
        "-o",
        tmp_path / "b",
        "--resolution",
        0.5,
        "--noise",
        9,
        "--blur",
        1,
        "--jpeg",
        50,
    )
    assert int(read_csv(tmp_path / "b" / "predictions.csv")[0]["width"]) == pytest.approx(
        int(rows[0]["width"]) / 2, rel=0.15
    )
    assert "no split 'val'" in run_cli("evaluate", classes / "labels.csv", "--split", "val", code=2)


def test_evaluate_in_python(classes, tmp_path):
    evaluation = pickle.loads(pickle.dumps(evaluate(classes / "labels.csv")))
    assert "type accuracy" in repr(evaluation)
    assert evaluation.to_pandas()["label"].tolist() == ["neutrophil"] * 2 + ["lymphocyte"] * 2 + ["monocyte"] * 2
    evaluation.save(tmp_path, "svg")
    assert ">Neutrophil<" in (tmp_path / "confusion.svg").read_text()
    evaluation.save(tmp_path, "pdf")
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == [
        "confusion.pdf",
        "predictions.csv",
        "roc.pdf",
        "scores.json",
    ]
    assert Scores.from_dict(json.loads((tmp_path / "scores.json").read_text())) == evaluation.scores


def test_evaluate_reports_training_images(classes, model, tmp_path, caplog):
    training_paths = sorted(classes.glob("monocyte/*.jpg"))[:3]
    model = training_images.add_training_images(model, training_images.hash_files(training_paths))
    save_image(draw_crop("monocyte", 77).pixels, tmp_path / "monocyte" / "new.png")
    shutil.copy(training_paths[0], tmp_path / "monocyte" / "renamed.jpg")
    Image.open(training_paths[1]).resize((250, 250), Image.Resampling.LANCZOS).save(
        tmp_path / "monocyte" / "shrunk.png"
    )
    with caplog.at_level(logging.WARNING):
        evaluation = evaluate(tmp_path, model=model, noise=5)
    assert evaluation.learnt_from == [False, True, True]
    assert "learnt from 2 of these 3 images" in caplog.text
    assert evaluation.scores.training_overlap.type_accuracy_on_the_rest.n == 1
    assert evaluate(classes / "labels.csv", model=model).warnings == []


@pytest.mark.parametrize("name", ["scores.json", "predictions.csv", "roc.png"])
def test_evaluate_does_not_overwrite_user_file(name, classes, tmp_path):
    (tmp_path / name).write_text("mine")
    assert name in run_cli("evaluate", classes, "-o", tmp_path, code=2)
    assert (tmp_path / name).read_text() == "mine"


def test_evaluate_does_not_overwrite_edited_output(classes, tmp_path):
    run_cli("evaluate", classes / "labels.csv", "-o", tmp_path)
    with (tmp_path / "predictions.csv").open("a") as file:
        file.write("my note")
    assert "has been changed" in run_cli("evaluate", classes / "labels.csv", "-o", tmp_path, code=2)
