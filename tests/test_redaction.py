"""Burnt-in captions in exported and reported images."""

import base64
import re
from unittest.mock import Mock

import numpy as np
import pytest
from conftest import run_cli, save_image
from exchange import draw_film, export_format, get_conclusion, read_files, sign_specimen
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

from bloodfilm.detection.faint_captions import PhotoMean, erase_captions, find_faint_captions, find_recurring_boxes
from bloodfilm.interchange.annotations import caption_erasure
from bloodfilm.io.images.photo import from_jpeg
from bloodfilm.reporting.report import render_report
from bloodfilm.services.delivery.exporting import export
from bloodfilm.services.review import originals
from bloodfilm.store.store import Store


def count_ink_pixels(pixels):
    """The caption is green, which no stain is."""
    red, green, blue = np.asarray(pixels, int).transpose(2, 0, 1)
    return int((green - np.maximum(red, blue) > 60).sum())


def count_exported_ink(store, format_name):
    paths = [path for path in export_format(store, format_name).rglob("*") if path.suffix in (".jpg", ".png")]
    assert paths
    return sum(count_ink_pixels(Image.open(path)) for path in paths)


def count_reported_ink(store):
    images = re.findall(r'base64,(.*?)"', render_report(get_conclusion(store), store.thumbnails))
    assert len(images) > 4
    return sum(count_ink_pixels(from_jpeg(base64.b64decode(image))) for image in images)


@pytest.mark.parametrize(("suffix", "is_legacy"), [(".jpg", False), (".jpg", True), (".png", True)])
def test_caption_is_masked_in_exports_and_report(suffix, is_legacy, tmp_path, monkeypatch):
    image = Image.fromarray(draw_film(1).pixels)
    top = min(
        cell.y + cell.diameter_um / 2 / draw_film(1).um_per_px for cell in draw_film(1).white_cells
    )  # inside a crop
    font = ImageFont.load_default(26)
    ImageDraw.Draw(image).text((10, top), "TEST Patient 4471902 2026-03-25 10:41:07", fill="#00c000", font=font)
    photo = save_image(np.asarray(image), tmp_path / "p1" / f"a{suffix}", quality=95)
    if is_legacy:
        monkeypatch.setattr("bloodfilm.services.observation.images.find_captions", lambda _: None)
    run_cli("analyze", photo.parent, "-o", tmp_path / "out")
    with Store(tmp_path / "out") as store:
        crops = [
            from_jpeg(store.thumbnails.load_crop(cell_id).jpeg) for cell_id in get_conclusion(store).cells["cell_id"]
        ]
        assert any(map(count_ink_pixels, crops)) == is_legacy
        assert [count_exported_ink(store, name) for name in ("coco", "yolo", "crops")] == [0, 0, 0]
        assert count_reported_ink(store) == 0
        photo.unlink()
        assert count_exported_ink(store, "crops") == 0


def measure_stroke_contrast(pixels, ink):
    """Return how much darker the `ink` pixels are than those beside them, in grey levels."""
    grey = np.asarray(pixels, float).mean(axis=2)
    return grey[ndimage.binary_dilation(ink, iterations=2) & ~ink].mean() - grey[ink].mean()


def test_export_masks_faint_slanted_caption_that_analysis_missed(tmp_path, monkeypatch):
    monkeypatch.setattr("bloodfilm.services.observation.images.find_captions", lambda _: ())
    films = [draw_film(seed).pixels for seed in range(1, 5)]
    text = Image.new("L", films[0].shape[1::-1])
    ImageDraw.Draw(text).text((60, text.height // 2), "TEST Patient 4471902", 255, ImageFont.load_default(20))
    coverage = np.asarray(text.rotate(20, Image.Resampling.BICUBIC)) / 255
    for index, pixels in enumerate(films):
        captioned = (pixels - 25 * coverage[..., None]).clip(0).astype(np.uint8)
        assert measure_stroke_contrast(captioned, coverage > 0.5) > 15
        save_image(captioned, tmp_path / "p1" / f"{index}.jpg", quality=95)
    run_cli("analyze", tmp_path / "p1", "-o", tmp_path / "out")
    with Store(tmp_path / "out") as store:
        paths = list(export_format(store, "coco").rglob("*.jpg"))
    assert len(paths) == len(films)
    assert max(measure_stroke_contrast(Image.open(path), coverage > 0.5) for path in paths) < 2


@pytest.mark.parametrize(
    ("color", "size", "angle"), [("grey", 20, 0), ("black", 9, 0), ("red", 24, 35), ("white", 30, -60)]
)
def test_grey_small_and_slanted_text_is_found(color, size, angle):
    film = Image.fromarray(draw_film(1).pixels)
    ink = Image.new("L", film.size)
    ImageDraw.Draw(ink).text((300, 290), "Stone, Bob 4471", 255, ImageFont.load_default(size))
    ink = ink.rotate(angle, Image.Resampling.BICUBIC)
    pixels = np.asarray(Image.composite(Image.new("RGB", ink.size, color), film, ink))
    covered = np.zeros(pixels.shape[:2], bool)
    for x, y, width, height in find_faint_captions(pixels):
        covered[y : y + height, x : x + width] = True
    assert covered[np.asarray(ink) > 64].all()
    assert covered.mean() < 0.05


@pytest.mark.parametrize(("size", "angle", "contrast"), [(9, 0, 10), (9, 45, 25), (11, 45, 18)])
def test_doubtful_text_is_found_in_other_views(size, angle, contrast):
    ink = Image.new("L", (224, 224))
    ImageDraw.Draw(ink).text((85, 105), "Stone", 255, ImageFont.load_default(size))
    coverage = np.asarray(ink.rotate(angle, Image.Resampling.BICUBIC))[..., None] / 255
    pixels = (draw_film(1).pixels[:224, :224] - contrast * coverage).clip(0).astype(np.uint8)
    assert not erase_captions(np.dstack([coverage > 0.25] * 3), find_faint_captions(pixels)).any()


def test_erased_pixels_do_not_depend_on_the_caption():
    results = []
    for name in ("Stone, Bob", "Wu, Ann"):
        image = Image.fromarray(draw_film(1).pixels)
        ImageDraw.Draw(image).text((100, 97), name, "black", ImageFont.load_default(12))
        results.append(erase_captions(np.asarray(image), [(96, 96, 80, 20)]))
    assert np.array_equal(*results)
    assert np.array_equal(results[0][120:], draw_film(1).pixels[120:])


def test_mean_of_photos_reveals_a_caption_at_a_fixed_position():
    mean = PhotoMean()
    ink = Image.new("L", (320, 320))
    ImageDraw.Draw(ink).text((60, 150), "Stone, Bob 4471", 255, ImageFont.load_default(14))
    for seed in range(1, 5):
        mean.add((draw_film(seed).pixels[:320, :320] - np.asarray(ink)[..., None] / 20).clip(0).astype(np.uint8))
    assert not erase_captions(np.dstack([ink] * 3), mean.find_captions()).any()


def test_undetected_caption_is_erased_where_other_patients_have_theirs(tmp_path, monkeypatch):
    monkeypatch.setattr("bloodfilm.services.observation.images.find_captions", lambda _: ())
    ink = Image.new("L", (400, 400))
    ImageDraw.Draw(ink).text((20, 20), "Stone, Bob 4471", 255, ImageFont.load_default(18))
    for seed in range(1, 5):
        pixels = draw_film(seed).pixels[:400, :400] * (1 - np.asarray(ink)[..., None] / 512)
        save_image(pixels.astype(np.uint8), tmp_path / "films" / f"p{seed}" / "a.png")
    run_cli("analyze", tmp_path / "films", "-o", tmp_path / "out")
    detections = iter([(), ((16, 18, 90, 28),), ((16, 18, 160, 28),), ()])
    monkeypatch.setattr(caption_erasure, "find_faint_captions", lambda _: next(detections))
    with Store(tmp_path / "out") as store:
        paths = list(export_format(store, "coco").rglob("*.png"))
    assert len(paths) == 4
    assert all(np.ptp(np.asarray(Image.open(path))[np.asarray(ink) > 0], axis=0).max() == 0 for path in paths)


@pytest.mark.parametrize("is_signed", [False, True])
def test_later_captions_alter_no_signed_export(is_signed, tmp_path, monkeypatch):
    save_image(draw_film(1).pixels[:400, :400], tmp_path / "films" / "p1" / "a.png")
    run_cli("analyze", tmp_path / "films", "-o", tmp_path / "out")
    with Store(tmp_path / "out") as store:
        if is_signed:
            sign_specimen(store)
        export(store, "coco", tmp_path / "first")
    for seed in (2, 3):
        save_image(draw_film(seed).pixels[:400, :400], tmp_path / "films" / f"p{seed}" / "a.png")
    run_cli("analyze", tmp_path / "films", "-o", tmp_path / "out")
    monkeypatch.setattr(caption_erasure, "find_faint_captions", lambda _: ((16, 18, 160, 28),))
    with Store(tmp_path / "out") as store:
        export(store, "coco", tmp_path / "second")
    (path,) = (tmp_path / "first").rglob("*.png")
    later_path = tmp_path / "second" / path.relative_to(tmp_path / "first")
    assert (path.read_bytes() == later_path.read_bytes()) == is_signed


@pytest.mark.parametrize(
    "boxes_by_photo", [[[(0, 0, 40, 20)], []], [[(0, 0, 40, 20)], [(0, 50, 40, 20)]], [[(0, 0, 40, 20)]] * 2 + [[]] * 8]
)
def test_rare_or_scattered_boxes_do_not_recur(boxes_by_photo):
    assert find_recurring_boxes(boxes_by_photo, (100, 100)) == []


def test_photo_is_searched_once_and_only_erasures_are_reported(tmp_path, monkeypatch):
    save_image(draw_film(1).pixels, tmp_path / "p1" / "a.jpg", quality=95)
    image = Image.fromarray(draw_film(2).pixels[:400, :400])
    ImageDraw.Draw(image).text((20, 20), "Stone, Bob 4471", "black", ImageFont.load_default(18))
    save_image(np.asarray(image), tmp_path / "p1" / "b.jpg", quality=95)
    run_cli("analyze", tmp_path / "p1", "-o", tmp_path / "out")
    monkeypatch.setattr(originals, "open_unmasked", open_unmasked := Mock(wraps=originals.open_unmasked))
    with Store(tmp_path / "out") as store:
        assert export(store, "coco", tmp_path / "coco", keep_names=True).notes == [
            "Possible captions were erased in 1 image."
        ]
        assert open_unmasked.call_count == 3  # the captioned photo is decoded again for its copy
        export(store, "coco", tmp_path / "cached", keep_names=True)
        assert open_unmasked.call_count == 4
        assert read_files(tmp_path / "cached") == read_files(tmp_path / "coco")
        monkeypatch.setattr(caption_erasure, "compute_model_digest", lambda: "another model")
        export(store, "coco", tmp_path / "cached")
        assert open_unmasked.call_count == 7


def test_interrupted_search_resumes(tmp_path, monkeypatch):
    for seed in (1, 2):
        save_image(draw_film(seed).pixels[:400, :400], tmp_path / "films" / f"p{seed}" / "a.png")
    run_cli("analyze", tmp_path / "films", "-o", tmp_path / "out")
    monkeypatch.setattr(caption_erasure, "map_in_threads", lambda function, tasks: list(map(function, tasks)))
    monkeypatch.setattr(caption_erasure, "find_faint_captions", search := Mock(return_value=()))
    with Store(tmp_path / "out") as store:
        with pytest.raises(KeyboardInterrupt):
            export(store, "coco", tmp_path / "coco", progress=Mock(side_effect=KeyboardInterrupt))
        assert search.call_count == 1
        export(store, "coco", tmp_path / "coco", progress=(progress := Mock()))
    assert search.call_count == 2
    assert [call.args for call in progress.call_args_list] == [(1, 2), (2, 2)]


def test_caption_in_one_single_cell_crop_is_erased_from_every_format(tmp_path, monkeypatch):
    monkeypatch.setattr("bloodfilm.services.observation.images.find_captions", lambda _: ())
    film = draw_film(1)
    for index, cell in enumerate(film.white_cells):
        image = Image.fromarray(film.pixels).crop((cell.x - 96, cell.y - 96, cell.x + 96, cell.y + 96))
        if index == 0:
            ImageDraw.Draw(image).text((50, 120), "Stone, Bob", "#00c000", ImageFont.load_default(18))
        save_image(np.asarray(image), tmp_path / "p1" / f"{index}.png")
    run_cli("analyze", tmp_path / "p1", "-o", tmp_path / "out", "--single-cell")
    with Store(tmp_path / "out") as store:
        cell_ids = get_conclusion(store).cells["cell_id"]
        assert any(count_ink_pixels(from_jpeg(store.thumbnails.load_crop(cell_id).jpeg)) for cell_id in cell_ids)
        assert [count_exported_ink(store, name) for name in ("coco", "yolo", "crops")] == [0, 0, 0]
        export(store, "coco", tmp_path / "unsearched", search_captions=False, keep_names=True)
        copy_path = next((tmp_path / "unsearched").rglob("0.png"))
        assert np.array_equal(Image.open(copy_path), Image.open(tmp_path / "p1" / "0.png"))
        (tmp_path / "p1" / "0.png").unlink()
        assert count_exported_ink(store, "crops") == 0
