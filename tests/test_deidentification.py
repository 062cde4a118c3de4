"""Names and other text in research exports, and the key to their pseudonyms."""

import io
import re
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from conftest import read_csv, run_cli, save_image
from exchange import copy_two_film_analysis, draw_film, export_format, get_conclusion, load_json, read_files
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

from bloodfilm import BloodfilmError
from bloodfilm.domain.details import Details
from bloodfilm.interchange.annotations import photos
from bloodfilm.interchange.formats import FORMATS
from bloodfilm.services.delivery.exporting import export
from bloodfilm.services.review import editing
from bloodfilm.services.specimens import arranging
from bloodfilm.store.store import Store

RESEARCH_FORMATS = [name for name, entry in FORMATS.items() if not entry.has_patient]
FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def store(tmp_path_factory):
    with Store(copy_two_film_analysis(tmp_path_factory)) as store:
        yield store


def create_profile(is_srgb):
    """Return an ICC profile that contains a name."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return (profile if is_srgb else profile.replace("sRGB".encode("utf-16-be"), "Mine".encode("utf-16-be"))) + b"Quimby"


@pytest.fixture(scope="module")
def identifiable_store(tmp_path_factory):
    """Quimby's details are entered. Smith and Doe occur only in a directory's and a file's name."""
    directory = tmp_path_factory.mktemp("named") / "in"
    tags = Image.Exif()
    tags[ExifTags.Base.ImageDescription] = "Quimby"
    png_info = PngImagePlugin.PngInfo()
    png_info.add_text("Title", "Quimby")
    patient = directory / unicodedata.normalize("NFD", "Zoë QUIMBY")
    options = {"exif": tags, "comment": "Quimby", "icc_profile": create_profile(is_srgb=True)}
    photo = save_image(draw_film(1).pixels, patient / "ac77120_1.jpg", quality=95, **options)
    photo.write_bytes(photo.read_bytes() + b"Quimby")
    save_image(draw_film(2).pixels, patient / "zquimby 48213 23.04.1980.png", pnginfo=png_info)
    other_path = directory / "Smith_John" / "janedoe-1.jpg"
    save_image(draw_film(3).pixels, other_path, quality=95, icc_profile=create_profile(is_srgb=False))
    run_cli("analyze", directory, "-o", directory.parent / "out")
    with Store(directory.parent / "out") as store:
        specimen_id = store.specimens.list_all()[1].id
        editing.set_details(store, specimen_id, Details("MRN-0048213", "Quimby, Zoë", "AC77120", "", "1980-04-23"))
        editing.set_comment(store, specimen_id, "Phoned Quimby's ward")
        yield store


def find_exported_words(directory, words):
    """Search paths and contents, those of hidden files too."""
    paths = [path for path in directory.rglob("*") if path.is_file()]
    assert read_files(directory)
    content = b"".join(bytes(path.relative_to(directory)) + path.read_bytes() for path in paths).lower()
    return [word for word in words if word.encode() in content]


@pytest.mark.parametrize("name", RESEARCH_FORMATS)
def test_only_keep_names_exports_names_and_never_known_details(name, identifiable_store):
    words = ["smith_john", "janedoe", "quimby", "ac77120", " 48213", "04.1980", "1980-04"]
    assert find_exported_words(export_format(identifiable_store, name, keep_names=True), words) == words[:2]
    assert find_exported_words(export_format(identifiable_store, name, keep_names=False), words) == []  # replaces it


@pytest.mark.parametrize("name", RESEARCH_FORMATS)
def test_data_sets_with_pictures_have_pseudonyms_by_default(name, identifiable_store):
    expected = [] if name in ("coco", "yolo", "crops") else ["smith_john"]
    assert find_exported_words(export_format(identifiable_store, name), ["smith_john", "quimby"]) == expected


def test_pseudonyms_and_their_order_do_not_depend_on_names(store):
    def export_all():
        return [read_files(export_format(store, name, keep_names=False)) for name in ("coco", "objects", "features")]

    expected = export_all()
    arranging.rename_specimen(store, get_conclusion(store).specimen.id, "z")
    assert export_all() == expected


def test_key_resolves_each_pseudonym(store):
    rows = read_csv(export_format(store, "key") / "key.csv")
    assert [(row["specimen"], row["image"]) for row in rows] == [("p1", "IMG_1.jpg"), ("p2", "IMG_1.jpg")]
    assert all(re.fullmatch(r"s[0-9a-f]{12}/i[0-9a-f]{16}\.jpg", row["image_pseudonym"]) for row in rows)
    names = {(row["specimen_pseudonym"], row["image_pseudonym"]): (row["specimen"], row["image"]) for row in rows}
    exported_rows = read_csv(export_format(store, "features", keep_names=False) / "cell_features.csv")
    assert {row["cell_id"]: names[row["specimen"], row["image"]] for row in exported_rows} == {
        row["cell_id"]: (row["specimen"], row["image"]) for row in read_csv(store.directory / "cells.csv")
    }
    images = load_json(export_format(store, "coco") / "coco.json")["images"]
    assert {(image["specimen"], image["file_name"]) for image in images} == names.keys()


@pytest.mark.parametrize(("first", "second", "subdirectory"), [("key", "masks", ""), ("masks", "key", "lab")])
def test_key_inside_research_export_raises_error(first, second, subdirectory, store):
    directory = export_format(store, first)
    expected = read_files(directory)
    with pytest.raises(BloodfilmError, match="both a research export and its key"):
        export(store, second, directory / subdirectory)
    assert read_files(directory) == expected


@pytest.mark.parametrize(("mode", "options"), [("RGBA", {}), ("RGB", {"transparency": (0, 0, 0)})])
def test_png_that_can_hide_pixels_is_not_copied_verbatim(mode, options):
    Image.fromarray(np.zeros((20, 20, 3), np.uint8)).convert(mode).save(content := io.BytesIO(), "PNG", **options)
    assert photos.strip_png_metadata(content.getvalue()) is None


def test_correction_in_export_of_release_0_4_is_imported(tmp_path):
    (directory := tmp_path / "out").mkdir()
    shutil.copy(FIXTURES / "releases" / "0.4.0" / "analysis.sqlite", directory)
    text = (FIXTURES / "coco-0.4.0.json").read_text()
    annotation = load_json(FIXTURES / "coco-0.4.0.json")["annotations"][0]
    (tmp_path / "coco.json").write_text(
        text.replace(f'"name":"{annotation["attributes"]["cell_type"]}"', '"name":"basophil"')
    )
    run_cli("import", directory, tmp_path / "coco.json", "--amend", "Second look")
    with Store(directory) as store:
        cells = [get_conclusion(store, specimen.name).cells for specimen in store.specimens.list_all()]
    types = {row["cell_id"]: row["cell_type"] for table in cells for row in table}
    assert types[annotation["attributes"]["cell_id"]] == "basophil" != annotation["attributes"]["cell_type"]
