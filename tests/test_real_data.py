"""Guards against gross faults on real images. The figures that count come from benchmarks/."""

import json

import pytest
from conftest import read_csv, run_cli

import bloodfilm
from bloodfilm.evaluation.labels import reader
from bloodfilm.training.datasets import splits


def link_training_images(sample, name, directory):
    """Mirror the dataset `name` without its test split, so that no parameter is ever chosen to pass on that split."""
    if not (sample.parent / "cells.csv").exists():
        pytest.skip("no table of the fixed splits beside the sample")
    for row in read_csv(sample.parent / "cells.csv"):
        if row["path"].startswith(f"{name}/") and row["split"] in ("train", "val") and (sample / row["path"]).exists():
            (directory / row["path"]).parent.mkdir(parents=True, exist_ok=True)
            (directory / row["path"]).symlink_to(sample / row["path"])
    return directory / name


@pytest.mark.parametrize(("name", "min_accuracy"), [("pbc", 0.96), ("bccd_cells", 0.85), ("munich", 0.65)])
def test_class_directories_reach_minimum_accuracy(name, min_accuracy, sample, tmp_path):
    directory = link_training_images(sample, name, tmp_path / "data")
    run_cli("evaluate", directory, "-o", tmp_path / "scores")
    assert json.loads((tmp_path / "scores" / "scores.json").read_text())["type"]["accuracy"]["value"] > min_accuracy


def test_blasts_are_not_filed_as_mature_even_after_adapting_without_any(sample, tmp_path):
    run_cli("adapt", sample / "bccd_cells", "-o", tmp_path / "model")
    blasts = link_training_images(sample, "munich", tmp_path / "data") / "MYO"
    for model in (None, tmp_path / "model"):
        assert bloodfilm.analyze(blasts, single_cell=True, model=model).cells["possible_blast"].mean() > 0.9


def test_detector_reaches_minimum_map(sample, tmp_path):
    run_cli("evaluate", sample / "txl_pbc", "-o", tmp_path)
    assert json.loads((tmp_path / "scores.json").read_text())["map50"]["value"] > 0.85


def test_wbcatt_is_read_beside_pbc(sample, tmp_path):
    header, *lines = (sample / "wbcatt" / "pbc_attr_v1_test.csv").read_text().splitlines()
    present = [line for line in lines if (sample / "pbc" / line.rpartition("DIB/")[2]).exists()]
    (tmp_path / "test.csv").write_text("\n".join([header, *present]))
    (tmp_path / "PBC_dataset_normal_DIB").symlink_to(sample / "pbc")
    assert {len(one.labels) for one in reader.read_examples(tmp_path / "test.csv")} == {12}


def test_the_rebuilt_splits_are_the_fixed_ones(sample, tmp_path):
    if not (sample.parent / "cells.csv").exists():
        pytest.skip("no table of the fixed splits beside the sample")
    for directory in sample.iterdir():
        (tmp_path / directory.name).symlink_to(directory)
    assert splits.write_cell_table(tmp_path) > 1000
    fixed = {row["path"]: row for row in read_csv(sample.parent / "cells.csv")}
    assert [row for row in read_csv(tmp_path / "cells.csv") if row != fixed.get(row["path"])] == []
