"""`bloodfilm rebuild` from random weights, for a few steps, on sample images in the public datasets' layout."""

import itertools
import shutil

import numpy as np
import pandas as pd
import pytest
from conftest import run_cli
from PIL import Image

import bloodfilm
from bloodfilm.evaluation import training_images
from bloodfilm.evaluation.labels import fields
from bloodfilm.inference.model import Model
from bloodfilm.training.bundled import corpus, outlines, package, sam, simulated_labs, tuning
from bloodfilm.training.captions import recipe as caption_recipe
from bloodfilm.training.datasets import splits
from bloodfilm.training.red_cells import recipe


def copy_files(paths, directory):
    directory.mkdir(parents=True, exist_ok=True)
    for path in paths:
        shutil.copyfile(path, directory / path.name)


def create_cell_datasets(sample, data):
    for directory in [*(sample / "pbc").glob("*/"), sample / "munich" / "MYO", sample / "munich" / "NGS"]:
        copy_files(sorted(directory.iterdir())[:8], data / directory.relative_to(sample))
    for kind in ("images", "masks"):
        copy_files(sample.glob(f"bcisc/sub-images/{kind}/*_2-1_0.*"), data / "bcisc" / "sub-images" / kind)
    for sheet in (sample / "wbcatt").rglob("*.csv"):
        table = pd.read_csv(sheet)
        is_present = [(data / path.replace("PBC_dataset_normal_DIB", "pbc")).exists() for path in table.path]
        (data / sheet.relative_to(sample)).parent.mkdir(parents=True, exist_ok=True)
        table[is_present].to_csv(data / sheet.relative_to(sample), index=False)


def create_field_datasets(sample, data):
    """The sample has only TXL-PBC's test images, so some of them stand in for each split."""
    images = sorted((sample / "txl_pbc" / "images" / "test").iterdir())[:10]
    for image, split in zip(images, ["val", "test", *["train"] * 8], strict=True):
        copy_files([image], data / "txl_pbc" / "images" / split)
        copy_files([sample / "txl_pbc" / "labels" / "test" / f"{image.stem}.txt"], data / "txl_pbc" / "labels" / split)
    origins = [(image.name, "BCDD", image.name) for image in images]
    pd.DataFrame(origins).to_csv(data / "txl_pbc" / "origin.csv", index=False)
    shutil.copytree(sample / "bccd" / "ImageSets", data / "bccd" / "ImageSets")
    bccd = fields.read_bccd(sample, "train")[:12]
    copy_files([field.path for field in bccd[:6]], data / "bccd" / "JPEGImages")
    copy_files(
        [sample / "bccd" / "Annotations" / f"{field.path.stem}.xml" for field in bccd], data / "bccd" / "Annotations"
    )
    return bccd[6:]


def create_red_cell_datasets(others, data):
    """It has nothing of Chula or NIH either. BCCD's red cells stand in for them, under labels that mean nothing."""
    for directory in ("chula/Dataset", "chula/Label", "nih_malaria/Parasitized", "nih_malaria/Uninfected"):
        (data / directory).mkdir(parents=True)
    classes = itertools.cycle(range(13))
    for number, field in enumerate(others):
        image = Image.open(field.path)
        boxes = field.truth.boxes[field.truth.kinds == 1]
        image.reduce(2).save(data / "chula" / "Dataset" / f"{number}.jpg")
        points = [f"{(box[0] + box[2]) // 4:.0f} {(box[1] + box[3]) // 4:.0f} {next(classes)}" for box in boxes]
        (data / "chula" / "Label" / f"{number}.txt").write_text("\n".join(points))
        for box, directory in zip(boxes, ("Parasitized", "Uninfected"), strict=False):
            image.crop(box.tolist()).save(data / "nih_malaria" / directory / f"C{number}P.png")


def create_marrow_datasets(sample, data):
    """The sample has none of Erlangen, PCMMD and C-NMC, so the centres of its other marrow crops stand in."""
    paths = [
        "erlangen/lymphocytic_blast/A_00001.png",
        "erlangen/basophilic_erythroblast/A_00002.png",
        "erlangen/thrombocyte_aggregate/A_00003.png",
        "pcmmd/segmentation/plasma cells/images/photo_p_0.jpg",
        "cnmc/train/fold_0/all/UID_1_1_1_all.bmp",
    ]
    for path, source in zip(paths, sorted((sample / "mll_marrow").glob("*/*.jpg")), strict=False):
        (data / path).parent.mkdir(parents=True)
        Image.open(source).crop((65, 65, 185, 185)).save(data / path)
    rows = [
        (f"A_0000{number}_{label}", "A", "train", label, 100, 110, "valid")
        for number, label in enumerate(("lymphocytic_blast", "basophilic_erythroblast", "thrombocyte_aggregate"), 1)
    ]
    columns = ["cell_id", "patient_id", "split", "original_cell_label", "width", "height", "extraction_status"]
    pd.DataFrame(rows, columns=columns).to_csv(data / "erlangen" / "cell_metadata.csv")
    (data / "jhu_diagnoses").mkdir()
    (data / "jhu_diagnoses" / "master.csv").write_text("Patient_ID,Diagnosis\nPatient_00,APL\n")


@pytest.fixture
def data(sample, tmp_path):
    directory = tmp_path / "data"
    create_cell_datasets(sample, directory)
    create_red_cell_datasets(create_field_datasets(sample, directory), directory)
    create_marrow_datasets(sample, directory)
    splits.write_cell_table(directory)
    return directory


class DiscSegmenter:
    def segment_cells(self, densities, types):
        return [np.hypot(*(np.indices(density.shape[:2]) - corpus.SIZE / 2)) < 45 for density in densities]


@pytest.fixture
def offline(shallow_backbones, monkeypatch):
    """Tests download nothing, so the backbones start from random weights, and discs stand in for SAM's outlines."""
    monkeypatch.setattr(sam, "SamSegmenter", DiscSegmenter)


def test_rebuild_from_scratch_writes_complete_model(data, offline, tmp_path, monkeypatch):
    monkeypatch.setattr(outlines, "SAM_CELLS_PER_TYPE", {"pbc": 2})
    monkeypatch.setattr(package, "CALIBRATION_MOSAICS", 4)
    monkeypatch.setattr(tuning, "SAMPLES_PER_TYPE", 5)
    monkeypatch.setattr(recipe, "CALIBRATION_BATCHES", 1)
    monkeypatch.setattr(simulated_labs, "LAB_COUNTS", {"pbc": 1})
    monkeypatch.setattr(simulated_labs, "MIN_PATIENT_CELL_COUNT", 1)
    monkeypatch.setattr(tuning, "add_film_model", lambda model, films: model)  # needs several labs' patients
    monkeypatch.setattr(caption_recipe, "DRAWN_FILM_COUNT", 1)
    work = tmp_path / "work"
    run_cli("rebuild", data, "-o", work, "--effort", 1e-4)

    rebuilt = Model.load(work / "model")
    assert {path.name for path in (work / "weights").iterdir()} == {
        f"{name}.safetensors"
        for name in ("finder", "describer", "red_shapes", "red_stain", "red_screening", "captions")
    }
    assert rebuilt.files.keys() == Model.load().files.keys()
    assert all(rebuilt.files[name] != content for name, content in Model.load().files.items())
    cells = pd.read_csv(data / "cells.csv")
    is_training_image = training_images.match_training_images(rebuilt, training_images.hash_files(data / cells.path))
    assert is_training_image.tolist() == (cells.split == "train").tolist()
    result = bloodfilm.analyze(data / cells.path[0], single_cell=True, model=work / "model")
    assert result.probabilities.sum(axis=1).tolist() == pytest.approx([1])
