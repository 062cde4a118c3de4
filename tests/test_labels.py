import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from conftest import read_csv, run_cli, save_image

from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.evaluation.labels import reader
from bloodfilm.training.datasets import public

CLEAN = """path,cell_type,cytoplasm_colour,split
neutrophil/neutrophil0.jpg,neutrophil,light blue,train
monocyte/monocyte0.jpg,monocyte,blue,val
"""
VARIANTS = {
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "bom and crlf": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "letter case": lambda text: (
        text.replace("cell_type", "Cell Type").replace("light blue", "Light-Blue").replace("val", "Validation")
    ),
    "plurals": lambda text: text.replace(",neutrophil,", ", Neutrophils ,"),
    "color": lambda text: text.replace("colour", "color"),
    "windows paths": lambda text: text.replace("/", "\\"),
    "blank rows": lambda text: text.replace("\n", "\n,,,\n\n"),
    "title row": lambda text: "Labels, May\n\n" + text,
    "quotes": lambda text: "\n".join('"' + line.replace(",", '","') + '"' for line in text.splitlines()),
}


def read_sheet(text, classes, tmp_path, encoding="utf-8"):
    (tmp_path / "l.csv").write_bytes(text.encode(encoding))
    return reader.read_examples(tmp_path / "l.csv", classes)


@pytest.mark.parametrize("name", VARIANTS)
def test_sheet_variant_equals_clean_sheet(name, classes, tmp_path):
    clean = read_sheet(CLEAN, classes, tmp_path)
    assert clean[0].labels == {"cell_type": "neutrophil", "cytoplasm_colour": "light blue"}
    assert read_sheet(VARIANTS[name](CLEAN), classes, tmp_path) == clean


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (",blue", ",green", "row 3: cytoplasm_colour is 'green'"),
        ("monocyte0", "absent", "row 3: no file"),
        ("train", "train,extra", "row 2: it has 5 fields"),
        ("path", "where", "no header"),
        ("split", "cell type", "two columns"),
    ],
)
def test_invalid_sheet_error_names_row_and_cause(old, new, cause, classes, tmp_path):
    with pytest.raises(BloodfilmError, match=cause):
        read_sheet(CLEAN.replace(old, new), classes, tmp_path)


def test_non_utf8_sheet_raises_error(classes, tmp_path):
    with pytest.raises(BloodfilmError, match="UTF-8"):
        read_sheet(CLEAN, classes, tmp_path, "utf-16")


def test_duplicates_and_groups_across_splits_are_reported(classes, tmp_path):
    text = "path,label,split,patient\n" + "".join(
        f"monocyte/monocyte0.jpg,monocyte,{split},p1\n" for split in ("train", "test")
    )
    warnings = " ".join(reader.find_leakage(read_sheet(text, classes, tmp_path)))
    assert "1 of those cross splits" in warnings
    assert "Groups that cross splits: p1" in warnings


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("PBC_dataset_normal_DIB/ig/MY_1.jpg", ("immature_granulocyte", "myelocyte", "", "")),
        ("TestA/Basophil/1.jpg", ("basophil", None, "test", "")),
        ("Patient_02/Signed slides/Blast, no lineage spec/1.jpg", ("blast", None, "", "Patient_02")),
        ("NGB/1.jpg", ("neutrophil", "band", "", "")),
        ("train/Basophilic erythroblast/1.png", ("erythroblast", "basophilic", "train", "")),
    ],
)
def test_public_layouts(name, expected, field, tmp_path):
    save_image(field.pixels[:20, :20], tmp_path / name)
    (one,) = reader.read_examples(tmp_path)
    assert (one.cell_type, one.labels.get("subtype"), one.split, one.group) == expected


def test_data_get_lays_out_the_pinned_commit(classes, tmp_path, monkeypatch):
    entry = public.load_catalogue()["munich"]
    repository = tmp_path / "host" / entry.repository
    for (source, _), name in zip(entry.places, ("monocyte", "neutrophil"), strict=True):
        shutil.copytree(classes / name, repository / source)

    def run_git(*arguments):
        return subprocess.check_output(
            ["git", "-C", repository, "-c", "user.name=t", "-c", "user.email=t@t.invalid", *arguments], text=True
        )

    run_git("init", "-q"), run_git("add", "."), run_git("commit", "-qm", "pinned")
    pinned = run_git("rev-parse", "HEAD").strip()
    run_git("rm", "-rq", entry.places[0][0]), run_git("commit", "-qm", "later")
    monkeypatch.setattr(public, "load_catalogue", lambda: {"munich": replace(entry, commit=pinned)})
    output = run_cli("data", "get", "munich", "-o", tmp_path / "data", "--from", tmp_path / "host")
    assert all(arguments in output for arguments in ("Matek", "CC BY 3.0", "third party", "20 files"))
    assert [row["cell_type"] for row in read_csv(tmp_path / "data" / "cells.csv")] == ["blast"] * 10 + [
        "neutrophil"
    ] * 10
    assert "git fetch failed" in run_cli("data", "get", "munich", "-o", tmp_path / "data", "--from", tmp_path, code=2)


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        (["Orthochromatic"], [("erythroblast", "orthochromatic")]),
        (["NRBC/Early", "NRBC/Polychromatic"], [("erythroblast", "early"), ("erythroblast", "polychromatic")]),
        (["blast/images", "blast/slide2", "monocyte/images"], [("blast", None), ("blast", None), ("monocyte", None)]),
    ],
)
def test_subtype_is_read_from_directories(directories, expected, tmp_path):
    for directory in directories:
        save_image(np.zeros((20, 20, 3), np.uint8), tmp_path / directory / "cell.png")
    examples = reader.read_examples(tmp_path)
    assert [(example.cell_type, example.labels.get("subtype")) for example in examples] == expected
