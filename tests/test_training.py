"""`train` and `compare`, as users run them."""

import itertools
import json
import shutil
import subprocess
import sys
import time
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import read_csv, run_cli
from tiny_training import TINY_OPTIONS

import bloodfilm
from bloodfilm.inference.model import Model
from bloodfilm.training import loop
from bloodfilm.training.job import TrainingJob, build_recipe


def test_a_model_trained_on_two_processes_loads_in_analyze_evaluate_and_explain(classes, photos, tmp_path):
    model = tmp_path / "model"
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    arguments = ["train", classes / "labels.csv", "-o", model, "--method", "p4bc", "--max-steps", "4", *TINY_OPTIONS]
    launched = subprocess.run([*launch, "-m", "bloodfilm", *arguments], capture_output=True, text=True)
    assert launched.stdout.count("cells to learn from") == 1, launched.stderr
    assert Model.load(model).card.training["processes"] == 2
    assert sorted(path.name for path in model.glob("[!.]*")) == [
        "card.json",
        "curves.png",
        "describer.onnx",
        "prototypes.npy",
        "training_images.npy",
    ]
    assert b"site-packages" not in (model / "describer.onnx").read_bytes()
    cells = bloodfilm.analyze(photos, model=model).cells
    assert len(cells) and np.isnan(cells["lobes"]).all()
    assert "learnt from 24 of these 30 images" in run_cli("evaluate", classes, "--model", model)
    assert "learnt from" not in run_cli("evaluate", classes / "labels.csv", "--model", model)
    run_cli("explain", photos / "a.jpg", "-o", tmp_path / "why.png", "--model", model)


def test_subtype_directories_are_trained_and_compared(classes, tmp_path):
    for name, directory in (("neutrophil", "Band"), ("lymphocyte", "Segmented"), ("monocyte", "Monocytes")):
        shutil.copytree(classes / name, tmp_path / "own" / directory)
    out = tmp_path / "comparison"
    run_cli(
        "compare", tmp_path / "own", "-o", out, "--method", "forest", "--folds", 2, "--max-steps", 80, *TINY_OPTIONS
    )
    control, forest = read_csv(out / "comparison.csv")
    assert (control["Method"], forest["Against the control"]) == ("plain", "not shown to differ")
    assert all(float(row["With subtypes"].split()[0]) > 90 for row in (control, forest))
    cells = bloodfilm.analyze(tmp_path / "own" / "Band", single_cell=True, model=out / "plain" / "fold-1").cells
    assert Counter(zip(cells["best_guess"], cells["subtype"], strict=True))["neutrophil", "band"] == 10


def test_the_control_gets_the_methods_data_and_time(classes, tmp_path, monkeypatch):
    a_second_a_step = SimpleNamespace(monotonic=time.monotonic, process_time=itertools.count().__next__)
    monkeypatch.setattr(loop, "time", a_second_a_step)
    labels = classes / "labels.csv"
    arguments = ["compare", labels, "-o", tmp_path, "--method", "two-dcnn", "--first-stage", labels, "--noise", 20]
    arguments += ["--set", "degraded=true", "--set", "deformable_layers=1", "--max-steps", 6, *TINY_OPTIONS]
    run_cli(*arguments)
    control, method = (Model.load(tmp_path / name).card for name in ("plain", "two-dcnn"))
    assert control.heads == method.heads  # the labels' attributes are hidden from both
    assert control.training["recipe"]["degraded"]
    assert list(control.training["steps"]) == ["first stage", "training"]
    assert control.training["seconds"] == method.training["seconds"] == 6
    against = json.loads((tmp_path / "scores.json").read_text())["two-dcnn"]["against"]
    assert (against["reference"], against["difference"]["n"]) == ("plain", 6)
    assert "cells to learn from" not in run_cli(*arguments)


@pytest.mark.parametrize(
    ("arguments", "user_file"),
    [
        (["train"], "card.json"),
        (["train"], "curves.png"),
        (["compare", "--method", "plain"], "scores.json"),
        (["compare", "--method", "plain"], "comparison.csv"),
        (["compare", "--method", "plain"], "plain/card.json"),
    ],
)
def test_user_file_in_output_fails_before_training(arguments, user_file, classes, tmp_path):
    (tmp_path / "plain").mkdir()
    (tmp_path / user_file).write_text("mine")
    output = run_cli(*arguments, classes / "labels.csv", "-o", tmp_path, *TINY_OPTIONS, code=2)
    assert user_file in output and "cells to learn from" not in output
    assert (tmp_path / user_file).read_text() == "mine"


def test_training_does_not_replace_an_adapted_model(classes, model, tmp_path):
    model.save(tmp_path)
    assert "written for something else" in run_cli("train", classes, "-o", tmp_path, *TINY_OPTIONS, code=2)


def test_editing_the_knowledge_file_makes_another_job(tmp_path):
    recipe = build_recipe("knowledge", "cpu", {"knowledge": str(tmp_path / "rules.toml")})
    identities = set()
    for text in ("first", "second"):
        (tmp_path / "rules.toml").write_text(text)
        identities.add(TrainingJob("knowledge", recipe, []).identity)
    assert len(identities) == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("train", "--backbone", "nonesuch"), "no backbone"),
        (("train", "--set", "rat=1"), "no setting"),
        (("train", "--set", "size=big"), "number"),
        (("train", "--method", "p4bc", "--set", "candidates=missing.toml"), "missing.toml"),
        (("compare", "--method", "drfa-net", "--set", "queue=8"), "no setting"),
        (("compare", "--method", "drfa-net"), "no test split"),
    ],
)
def test_invalid_setting_raises_error(arguments, cause, classes, tmp_path):
    assert cause in run_cli(*arguments, classes, "-o", tmp_path, code=2)
