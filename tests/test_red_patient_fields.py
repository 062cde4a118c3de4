"""Reading Uganda's boxes and MP-IDB's masks, on a drawn field in each set's layout."""

import cv2
import numpy as np
import pytest
from PIL import Image

from bloodfilm import synthetic
from bloodfilm.training.datasets.splits import get_red_cell_split
from bloodfilm.training.red_cells import bank, patient_fields


def save_image(pixels, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, quality=95)


@pytest.fixture
def pixels():
    return synthetic.generate_film((130, 50), 0.2, []).pixels


def test_boxed_cells_of_training_fields_become_sickle_cells(pixels, model, tmp_path):
    names = {get_red_cell_split(f"{number}.jpg"): f"{number}.jpg" for number in range(40)}
    labelled = cv2.rectangle(pixels.copy(), (100, 100), (160, 140), (0, 0, 0), 3)
    for name in names.values():
        save_image(pixels, path := tmp_path / patient_fields.UGANDA_POSITIVE / name)
        save_image(labelled, path.parent.with_name("Labelled") / name)
    assert patient_fields.read_sickle_points(path, 2 * pixels.shape[1]).tolist() == [pytest.approx((261, 241), abs=2)]
    cells = patient_fields.extract_patient_cells(tmp_path, model.detector)
    assert cells["label"].tolist() == [bank.NO_LABEL] * 25 + [bank.SICKLE_CELL]


def test_parasite_points_are_the_centroids_of_the_mask(pixels, tmp_path):
    mask = cv2.circle(np.zeros_like(pixels), (300, 120), 8, (255, 255, 255), -1)
    save_image(mask, tmp_path / "gt" / "1709041080-0001-R.jpg")
    points = patient_fields.read_parasite_points(tmp_path / "img" / "1709041080-0001-R.jpg")
    assert points.tolist() == [pytest.approx((300, 120), abs=0.5)]


def test_infected_cell_is_labelled_with_the_stages_of_its_field(pixels, model, tmp_path):
    mask = cv2.circle(np.zeros_like(pixels), (300, 120), 8, (255, 255, 255), -1)
    for name in ("1709041080-0001-G_R.jpg", f"{patient_fields.MP_IDB_TEST_SLIDES[0]}-0001-T.jpg"):
        save_image(pixels, tmp_path / "mp_idb" / "Vivax" / "img" / name)
        save_image(mask, tmp_path / "mp_idb" / "Vivax" / "gt" / name)
    labels = patient_fields.extract_patient_cells(tmp_path, model.detector)["label"]
    assert labels[labels != bank.NEGATIVE].tolist() == [0b1001 + bank.OTHER_SPECIES_BIT]
