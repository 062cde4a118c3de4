import io
import pickle
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from conftest import save_image
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps

from bloodfilm.domain.errors import UnreadableImageError
from bloodfilm.io.images import jpeg, photo, pixels
from bloodfilm.io.images.scenes import open_scene
from bloodfilm.io.images.slide import Photo, extract_crop, to_stored_coordinates


@pytest.fixture(scope="module")
def rgb(field):
    return np.ascontiguousarray(field.pixels[200:400, 300:600])


def to_high_bit_depth(rgb, bits):
    return (rgb / 255 * (2**bits - 1)).round().astype(np.uint16)


def add_alpha(rgb):
    return np.dstack([rgb, np.full(rgb.shape[:2], 255, np.uint8)])


def write_heic(rgb, path):
    pytest.importorskip("pillow_heif").from_pillow(Image.fromarray(rgb)).save(path, quality=95)


WRITERS = {
    "a.png": (save_image, 0),
    "a.bmp": (save_image, 0),
    "ünï 血液.JPG": (lambda rgb, path: save_image(rgb, path, quality=95), 2),
    "a.webp": (lambda rgb, path: save_image(rgb, path, lossless=True), 0),
    "jpeg inside.png": (lambda rgb, path: save_image(rgb, path, format="JPEG", quality=95), 2),
    "rgba.png": (lambda rgb, path: save_image(add_alpha(rgb), path), 0),
    "palette.png": (lambda rgb, path: Image.fromarray(rgb).quantize().save(path), 3),
    "palette.tif": (lambda rgb, path: Image.fromarray(rgb).quantize().save(path), 3),
    "cmyk.jpg": (lambda rgb, path: Image.fromarray(rgb).convert("CMYK").save(path, quality=95), 2),
    "cmyk.tif": (lambda rgb, path: Image.fromarray(rgb).convert("CMYK").save(path), 0),
    "ycbcr.tif": (lambda rgb, path: Image.fromarray(rgb).convert("YCbCr").save(path, compression="tiff_lzw"), 2),
    "lab.tif": (lambda rgb, path: Image.fromarray(rgb).convert("LAB").save(path), 2),
    "12.png": (lambda rgb, path: path.write_bytes(imagecodecs.png_encode(to_high_bit_depth(rgb, 12))), 0),
    "lzw.tif": (lambda rgb, path: save_image(rgb, path, compression="tiff_lzw"), 0),
    "jpeg.tif": (lambda rgb, path: tifffile.imwrite(path, rgb, compression="jpeg"), 2),
    "12.tif": (lambda rgb, path: tifffile.imwrite(path, to_high_bit_depth(rgb, 12)), 0),
    "16.tif": (lambda rgb, path: tifffile.imwrite(path, to_high_bit_depth(rgb, 16), byteorder=">"), 0),
    "float.tif": (lambda rgb, path: tifffile.imwrite(path, np.float32(rgb / 255), photometric="rgb"), 0),
    "rgba.tif": (lambda rgb, path: tifffile.imwrite(path, add_alpha(rgb)), 0),
    "planar.tif": (
        lambda rgb, path: tifffile.imwrite(path, rgb.transpose(2, 0, 1), photometric="rgb", planarconfig=2),
        0,
    ),
    "c.ome.tif": (
        lambda rgb, path: tifffile.imwrite(
            path, rgb.transpose(2, 0, 1), photometric="minisblack", metadata={"axes": "CYX"}
        ),
        0,
    ),
    "a.heic": (write_heic, 3),
    "a.HIF": (write_heic, 3),
    "a.avif": (lambda rgb, path: save_image(rgb, path, quality=95), 2),
    "a.jp2": (save_image, 0),
    "12.jp2": (lambda rgb, path: path.write_bytes(imagecodecs.jpeg2k_encode(to_high_bit_depth(rgb, 12), level=0)), 0),
    "a.gif": (save_image, 3),
    "a.ppm": (save_image, 0),
    "a.qptiff": (lambda rgb, path: tifffile.imwrite(path, rgb, tile=(64, 64)), 0),
    "strips.tif": (
        lambda rgb, path: tifffile.imwrite(path, rgb, rowsperstrip=7, compression="zlib", predictor=True),
        0,
    ),
    "signed.tif": (
        lambda rgb, path: tifffile.imwrite(path, to_high_bit_depth(rgb, 12).astype("i2"), photometric="rgb"),
        0,
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_all_formats_decode_to_same_pixels(name, rgb, tmp_path):
    write, tolerance = WRITERS[name]
    write(rgb, tmp_path / name)
    assert np.abs(photo.read_photo(tmp_path / name).pixels.astype(int) - rgb).mean() <= tolerance


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_agrees_with_pillow(orientation, suffix, rgb, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    tagged = Image.open(save_image(rgb, tmp_path / "lossless.png", exif=exif))
    read = photo.read_photo(save_image(rgb, tmp_path / f"a{suffix}", exif=exif))
    assert np.abs(read.pixels.astype(int) - np.asarray(ImageOps.exif_transpose(tagged))).mean() < 3
    assert read.orientation == orientation


@given(st.integers(1, 8), st.integers(0, 19), st.integers(0, 19))
def test_upright_coordinates_round_trip(orientation, x, y):
    stored = np.arange(20 * 30, dtype=np.uint16).reshape(20, 30)
    upright = pixels.undo_orientation(stored, orientation)
    point = np.array([[x + 0.5, y + 0.5]])
    column, row = to_stored_coordinates(point, upright.shape[::-1], orientation)[0].astype(int)
    assert stored[row, column] == upright[y, x]
    assert to_stored_coordinates(point, upright.shape[::-1], orientation, (1, 2))[0, 1] * 2 == pytest.approx(row + 0.5)


def corrupt_values(values, bad):
    values = values.copy()
    values[5, 5] = bad
    values[::50, ::50] = bad
    return values


@pytest.mark.parametrize(
    "make",
    [
        lambda rgb: corrupt_values(to_high_bit_depth(rgb, 12), 65535),
        lambda rgb: corrupt_values(to_high_bit_depth(rgb, 10), 40000),
        lambda rgb: corrupt_values(rgb / 255, 37.0),
        lambda rgb: corrupt_values(rgb / 255, np.nan),
        lambda rgb: corrupt_values(rgb / 255, np.inf),
        lambda rgb: corrupt_values(rgb / 255, -0.02),
        lambda rgb: corrupt_values(rgb.astype("f4"), 300),
    ],
)
def test_outliers_do_not_change_other_pixels(make, rgb):
    assert np.percentile(np.abs(pixels.from_array(make(rgb)).astype(int) - rgb), 99.5) <= 1


@pytest.mark.parametrize("glass", [1.0, 1.2, 4.0, 270.0, 4200.0])
def test_flat_fielded_floats_are_bright(glass, rgb):
    read = pixels.from_array(rgb / np.percentile(rgb, 97) * glass)
    assert np.percentile(read, 97) > 235
    assert np.corrcoef(read.ravel(), rgb.ravel())[0, 1] > 0.999


@pytest.mark.parametrize("make", [lambda rgb: rgb * np.nan, lambda rgb: (rgb - rgb.mean()) / rgb.std()])
def test_invalid_pixel_values_raise_error(make, rgb):
    with pytest.raises(UnreadableImageError, match="finite numbers"):
        pixels.from_array(make(rgb))


@pytest.mark.filterwarnings("error")
def test_jpeg_over_pillow_limit_decodes_without_warning(rgb, tmp_path, monkeypatch):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = save_image(rgb, tmp_path / "a.jpg", exif=exif)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10_000)
    assert photo.read_photo(path).pixels.shape == (300, 200, 3)
    assert Image.MAX_IMAGE_PIXELS == 10_000


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.ome.tif", {"metadata": {"PhysicalSizeX": 0.12, "PhysicalSizeY": 0.24}}),
        ("a.tif", {"imagej": True, "resolution": (1 / 0.12, 1 / 0.24), "metadata": {"unit": "microns"}}),
        ("a.tif", {"resolution": (1e4 / 0.12, 1e4 / 0.24), "resolutionunit": "CENTIMETER"}),
    ],
)
def test_non_square_pixels_are_resampled(name, options, rgb, tmp_path):
    tifffile.imwrite(tmp_path / name, np.uint8(rgb.reshape(100, 2, 300, 3).mean(axis=1)), **options)
    read = photo.read_photo(tmp_path / name)
    assert (read.um_per_px, *read.stretch) == pytest.approx((0.12, 1, 2))
    assert np.abs(read.pixels.astype(int) - rgb).mean() < 3


def write_planes(rgb, order):
    return np.moveaxis(rgb, 2, 0)[list(order)]


@pytest.mark.parametrize("order", [(2, 1, 0), (1, 2, 0)])
@pytest.mark.parametrize("channel_source", ["tables", "Name", "Color"])
def test_channel_order_follows_the_file(order, channel_source, rgb, tmp_path):
    stated = {
        "tables": np.eye(3, dtype="u1")[:, :, None] * np.arange(256, dtype="u1"),
        "Name": ["Red", "Green", "Blue"],
        "Color": [-16776961, 16711935, 65535],
    }
    values = [stated[channel_source][channel] for channel in order]
    if channel_source == "tables":
        options = {"imagej": True, "metadata": {"axes": "CYX", "mode": "composite", "LUTs": values}}
    else:
        options = {
            "ome": True,
            "photometric": "minisblack",
            "metadata": {"axes": "CYX", "Channel": {channel_source: values}},
        }
    tifffile.imwrite(tmp_path / "a.tif", write_planes(rgb, order), **options)
    assert (photo.read_photo(tmp_path / "a.tif").pixels == rgb).all()


def test_fluorescence_channels_raise_error(rgb, tmp_path):
    metadata = {"axes": "CYX", "Channel": {"Color": [65535, 16711935, -16711681]}}
    tifffile.imwrite(tmp_path / "a.ome.tif", write_planes(rgb, range(3)), photometric="minisblack", metadata=metadata)
    with pytest.raises(UnreadableImageError, match="not red, green and blue"):
        photo.read_photo(tmp_path / "a.ome.tif")


def create_bgr_profile():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"xXYZ").replace(b"bXYZ", b"rXYZ").replace(b"xXYZ", b"bXYZ")
    return swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_icc_profile_is_applied(suffix, rgb, tmp_path):
    read = photo.read_photo(
        save_image(rgb[..., ::-1], tmp_path / f"a{suffix}", icc_profile=create_bgr_profile())
    ).pixels
    assert np.abs(read.astype(int) - rgb).max() <= 2


@pytest.mark.parametrize("orientation", range(1, 9))
def test_large_jpeg_is_decoded_in_full_only_on_demand(orientation, rgb, tmp_path, monkeypatch):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = save_image(
        rgb[..., ::-1], tmp_path / "a.jpg", exif=exif, icc_profile=create_bgr_profile(), quality=98, subsampling=0
    )
    plain = photo.read_photo(path)
    reductions = []
    decode = jpeg.decode
    monkeypatch.setattr(jpeg, "LARGE_PIXELS", 1000)
    monkeypatch.setattr(jpeg, "decode", lambda data, by=1: reductions.append(by) or decode(data, by))
    large = pickle.loads(pickle.dumps(photo.read_photo(path)))
    assert (large.width, large.height, large.orientation) == (plain.width, plain.height, orientation)
    for size, decoded in (((40, 30), [2]), ((160, 120), [2, 1])):
        assert (
            np.abs(
                large.read_region(20, 50, 160, 120, size) - plain.read_region(20, 50, 160, 120, size).astype(int)
            ).mean()
            < 1
        )
        assert reductions == decoded
    assert large.read_region(large.width - 1, large.height - 1, 1, 1, (1, 1)).shape == (1, 1, 3)
    assert np.array_equal(large.pixels, plain.pixels)


def test_slide_icc_profile_is_applied(rgb, tmp_path):
    pytest.importorskip("openslide")
    options = {"tile": (128, 128), "description": "Aperio Image Library", "metadata": None}
    tifffile.imwrite(tmp_path / "a.svs", rgb[..., ::-1], iccprofile=create_bgr_profile(), **options)
    read = open_scene(tmp_path / "a.svs").read_region(0, 0, 300, 200, (300, 200))
    assert np.abs(read.astype(int) - rgb).max() <= 2


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("a.tif", {"resolution": (1e5, 1e5), "resolutionunit": "CENTIMETER"}, 0.1),
        ("a.tif", {"resolution": (72, 72)}, None),
        ("a.tif", {"imagej": True, "resolution": (8, 8), "metadata": {"unit": "um"}}, 0.125),
        *(
            ("a.tif", {"imagej": True, "resolution": (8, 8), "metadata": {"unit": unit}}, 0.125)
            for unit in ("micron", "Microns", "micrometres", "\\u00B5m")
        ),
        ("a.ome.tif", {"metadata": {"PhysicalSizeX": 250, "PhysicalSizeXUnit": "nm"}}, 0.25),
    ],
)
def test_stored_scales(name, options, expected, rgb, tmp_path):
    tifffile.imwrite(tmp_path / name, rgb, **options)
    assert photo.read_photo(tmp_path / name).um_per_px == pytest.approx(expected)


def encode_image(rgb, kind):
    Image.fromarray(rgb).save(file := io.BytesIO(), kind)
    return file.getvalue()


def create_huge_png(rgb):
    header = b"IHDR" + struct.pack(">IIBBBBB", 40_000, 40_000, 8, 2, 0, 0, 0)
    data = encode_image(rgb, "PNG")
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda rgb: b"", "empty"),
        (lambda rgb: b"some text", "not an image"),
        *(
            (lambda rgb, kind=kind: encode_image(rgb, kind)[:1500], "truncated")
            for kind in ("JPEG", "PNG", "TIFF", "BMP", "WEBP")
        ),
        (lambda rgb: encode_image(rgb[..., 1], "PNG"), "greyscale"),
        (lambda rgb: encode_image(rgb[..., 1], "TIFF"), "greyscale"),
        (lambda rgb: encode_image(rgb[..., [1, 1, 1]], "JPEG"), "greyscale"),
        (lambda rgb: encode_image(rgb[:4, :4], "PNG"), "too small"),
        (create_huge_png, "oversized.*500 megapixels"),
    ],
)
def test_invalid_file_error_states_cause(make, cause, rgb, tmp_path):
    (tmp_path / "a.jpg").write_bytes(make(rgb))
    with pytest.raises(UnreadableImageError, match=cause):
        photo.read_photo(tmp_path / "a.jpg")


@given(st.integers(-400, 400), st.integers(-400, 400), st.integers(2, 500))
def test_crop_has_requested_size(rgb, left, top, side):
    assert extract_crop(Photo(rgb), left, top, side, 64).shape == (64, 64, 3)
