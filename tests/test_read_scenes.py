import pickle
import struct
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from conftest import save_image
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from synthetic_images import TILED, write_pyramid

from bloodfilm import synthetic
from bloodfilm.domain.errors import UnreadableImageError
from bloodfilm.io.images import pyramid
from bloodfilm.io.images.kinds import FileKind, classify_file
from bloodfilm.io.images.scenes import iter_scenes, open_scene

LABEL = np.full((120, 150, 3), (0, 255, 0), np.uint8)


@pytest.fixture(scope="module")
def fields():
    return [synthetic.generate_film((64, 48), 0.2, ["neutrophil"], seed=seed).pixels for seed in range(3)]


def read_all_pixels(slide):
    return slide.read_region(0, 0, slide.width, slide.height, (slide.width, slide.height))


def assert_scenes(path, expected, tolerance=0):
    """The file gives these fields in this order, and each can be opened again by its part."""
    results = list(iter_scenes(path))
    assert len({scene.part for scene in results}) == len(results) == len(expected)
    assert (results[0].part == "") == (len(results) == 1)
    for scene, pixels in zip(results, expected, strict=True):
        for slide in (scene.slide, open_scene(path, scene.part), pickle.loads(pickle.dumps(scene.slide))):
            assert np.abs(read_all_pixels(slide).astype(int) - pixels).mean() <= tolerance


def blur_image(pixels, sigma):
    return cv2.GaussianBlur(pixels, (0, 0), sigma)


@pytest.mark.parametrize("options", [{"ome": True}, {}, {"imagej": True}])
def test_every_page_is_a_scene(options, fields, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.stack(fields), **options)
    assert_scenes(tmp_path / "a.tif", fields)


@pytest.mark.parametrize("suffix", [".tif", ".png", ".webp"])
def test_every_frame_is_a_scene(suffix, fields, tmp_path):
    others = [Image.fromarray(field) for field in fields[1:]]
    assert_scenes(
        save_image(fields[0], tmp_path / f"a{suffix}", save_all=True, append_images=others, lossless=True), fields
    )


def test_truncated_imagej_stack_is_read(fields, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.stack(fields), imagej=True, truncate=True)
    assert_scenes(tmp_path / "a.tif", fields)


def test_ome_set_yields_each_scene_once(fields, tmp_path):
    images = "".join(
        f'<Image ID="Image:{n}" Name="f{n}"><Pixels ID="Pixels:{n}" DimensionOrder="XYCZT" Type="uint8" SizeX="320" '
        f'SizeY="240" SizeC="3" SizeZ="1" SizeT="1"><Channel SamplesPerPixel="3"/><TiffData IFD="0" PlaneCount="1">'
        f'<UUID FileName="{n}.ome.tif">urn:uuid:{n}</UUID></TiffData></Pixels></Image>'
        for n in range(2)
    )
    for n in range(2):
        xml = f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:{n}">{images}</OME>'
        tifffile.imwrite(tmp_path / f"{n}.ome.tif", fields[n], description=xml, metadata=None)
    for n in range(2):
        assert_scenes(tmp_path / f"{n}.ome.tif", [fields[n]])


def test_every_scan_is_a_scene(fields, tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as writer:
        for field in fields:
            write_pyramid(writer, field)
    assert classify_file(tmp_path / "a.ome.tif") is FileKind.SLIDE
    assert_scenes(tmp_path / "a.ome.tif", fields)


@pytest.mark.parametrize("is_scan", [False, True])
@pytest.mark.parametrize("label_first", [False, True])
@pytest.mark.parametrize(
    ("name", "tags"),
    [
        ("a.ome.tif", {"metadata": {"Name": "label"}}),
        ("a.ome.tif", {"metadata": {"Name": "film.vsi - Macro image"}}),
        ("a.ome.tif", {"metadata": {"Name": "Overview"}, "tile": (64, 64)}),
        ("a.tif", {"metadata": {"Name": "label"}}),
        ("a.tif", {"description": "Label_Image", "metadata": None}),
        ("a.tif", {"description": "<x><ImageType>Label</ImageType></x>", "metadata": None}),
        ("a.tif", {"extratags": [(285, "s", 0, "Slide label")], "metadata": None}),
        ("a.tif", {"subfiletype": 1, "metadata": None}),
    ],
)
def test_label_is_excluded(name, tags, label_first, is_scan, fields, tmp_path):
    metadata = None if tags["metadata"] is None else {}
    with tifffile.TiffWriter(tmp_path / name) as writer:
        if label_first:
            writer.write(LABEL, **tags)
        writer.write(fields[0], metadata=metadata, subifds=int(is_scan), **TILED)
        if is_scan:
            writer.write(fields[0][::4, ::4], subfiletype=1, metadata=metadata, **TILED)
        if not label_first:
            writer.write(LABEL, **tags)
    assert_scenes(tmp_path / name, fields[:1])


def test_field_sized_label_is_excluded(fields, tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(np.full_like(fields[0], 99), description="label", metadata=None)
        for field in fields:
            writer.write(field, metadata=None)
    assert_scenes(tmp_path / "a.tif", fields)


def test_unnamed_image_beside_scan_is_excluded(fields, tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as writer:
        writer.write(LABEL)
        write_pyramid(writer, fields[0], PhysicalSizeX=0.2)
        writer.write(fields[1], metadata={"PhysicalSizeX": 0.2, "Name": "macro-ovalocytes"})
    assert_scenes(tmp_path / "a.ome.tif", fields[:2])


def test_label_only_file_raises_error(tmp_path):
    tifffile.imwrite(tmp_path / "a.ome.tif", LABEL, metadata={"Name": "label"})
    with pytest.raises(UnreadableImageError, match="label"):
        list(iter_scenes(tmp_path / "a.ome.tif"))


@pytest.mark.parametrize("flag", [0, 1])
def test_thumbnail_is_skipped(flag, fields, tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(fields[0][::6, ::6], subfiletype=flag, metadata=None)
        writer.write(fields[0], metadata=None)
    assert_scenes(tmp_path / "a.tif", fields[:1])


@pytest.mark.parametrize("sigmas", [(5, 0), (0, 1), (4, 2, 0, 1.5, 3)])
@pytest.mark.parametrize("layout", ["ome", "imagej", "pages", "scan"])
def test_focus_stack_yields_sharpest_plane(layout, sigmas, fields, tmp_path):
    stack = np.stack([blur_image(fields[0], sigma) if sigma else fields[0] for sigma in sigmas])
    with tifffile.TiffWriter(tmp_path / "a.tif", ome=layout in ("ome", "scan"), imagej=layout == "imagej") as writer:
        if layout == "scan":
            write_pyramid(writer, stack, axes="ZYXS")
        else:
            writer.write(stack, photometric="rgb", metadata=None if layout == "pages" else {"axes": "ZYXS"})
    assert_scenes(tmp_path / "a.tif", fields[:1])


def test_tilted_scan_selects_plane_per_zone(fields, tmp_path, monkeypatch):
    monkeypatch.setattr(pyramid, "ZONE_PX", 320)
    soft = blur_image(fields[0], 2)
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as writer:
        write_pyramid(writer, np.stack([np.hstack([fields[0], soft]), np.hstack([soft, fields[0]])]), axes="ZYXS")
    slide = open_scene(tmp_path / "a.ome.tif")
    assert all((slide.read_region(left, 0, 320, 240, (320, 240)) == fields[0]).all() for left in (0, 320))


@pytest.mark.parametrize("options", [{"imagej": True, "metadata": {"axes": "ZYX"}}, {"metadata": None}])
def test_greyscale_stack_raises_error(options, fields, tmp_path):
    stack = np.stack([blur_image(fields[0][..., 1], sigma) for sigma in (4, 0.3, 3)])
    tifffile.imwrite(tmp_path / "a.tif", stack, photometric="minisblack", **options)
    with pytest.raises(UnreadableImageError, match="greyscale"):
        list(iter_scenes(tmp_path / "a.tif"))


def test_unreadable_scene_does_not_affect_others(fields, tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as writer:
        writer.write(fields[0][..., 1])
        writer.write(fields[1])
    results = iter_scenes(tmp_path / "a.ome.tif")
    assert (next(results).slide.pixels == fields[1]).all()
    with pytest.raises(UnreadableImageError, match="image 1 of 2: greyscale"):
        next(results)


@pytest.mark.parametrize("codec", [33003, 33005, "jpeg2000", "webp", "jpeg", "zstd", "lzw", "jpegxl", "png"])
def test_pyramid_level_selection_in_any_codec(codec, fields, tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as writer:
        writer.write(fields[0], subifds=1, compression=codec, **TILED)
        writer.write(np.full((60, 80, 3), 77, np.uint8), subfiletype=1, compression=codec, **TILED)
    assert_scenes(tmp_path / "a.ome.tif", fields[:1], tolerance=3)
    assert np.abs(open_scene(tmp_path / "a.ome.tif").read_thumbnail(0, 0, 320, 240, 4).astype(int) - 77).max() <= 2


@pytest.fixture(scope="module")
def deep_scan(fields, tmp_path_factory):
    """Twelve bits, a plane for each colour, and a dark part that must not be brightened."""
    expected = np.hstack([fields[0], fields[1] // 5])
    stored = np.moveaxis((expected / 255 * 4095).round().astype("u2"), 2, 0)
    path = tmp_path_factory.mktemp("scan") / "a.tif"
    with tifffile.TiffWriter(path) as writer:
        writer.write(stored, planarconfig="separate", metadata=None, **TILED)
        writer.write(stored[:, ::5, ::5], planarconfig="separate", subfiletype=1, metadata=None, **TILED)
    return open_scene(path), expected


@given(st.integers(0, 600), st.integers(0, 200), st.integers(1, 300), st.integers(1, 200))
def test_scan_region_matches_source(deep_scan, left, top, width, height):
    slide, expected = deep_scan
    part = expected[top : top + height, left : left + width]
    size = part.shape[1::-1]
    assert isinstance(slide, pyramid.Pyramid)
    assert (slide.read_region(left, top, *size, size) == part).all()


def test_non_square_scan_pixels_are_resampled(fields, tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as writer:
        write_pyramid(writer, cv2.resize(fields[0], (160, 240)), PhysicalSizeX=0.4, PhysicalSizeY=0.2)
    assert_scenes(tmp_path / "a.ome.tif", fields[:1], tolerance=4)


def test_missing_trailing_pages_raise_error(fields, tmp_path):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, fields[0], metadata=None)
    first_page = path.stat().st_size
    tifffile.imwrite(path, fields[1], metadata=None, append=True)
    path.write_bytes(path.read_bytes()[:first_page])
    results = iter_scenes(path)
    assert np.array_equal(read_all_pixels(next(results).slide), fields[0])
    with pytest.raises(UnreadableImageError, match="truncated"):
        next(results)


def test_half_size_field_is_not_a_thumbnail(fields, tmp_path):
    pages = [cv2.resize(fields[0], (1280, 960)), cv2.resize(fields[1], (640, 480))]
    for page in pages:
        tifffile.imwrite(tmp_path / "a.tif", page, metadata=None, append=True)
    assert_scenes(tmp_path / "a.tif", pages)


def test_truncated_scan_raises_error(fields, tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        write_pyramid(writer, fields[0], "zlib")
    data = (tmp_path / "a.tif").read_bytes()
    (tmp_path / "a.tif").write_bytes(data[: len(data) // 2])
    with pytest.raises(UnreadableImageError, match="truncated"):
        read_all_pixels(open_scene(tmp_path / "a.tif"))


@pytest.mark.parametrize("is_scan", [False, True])
def test_czi_scenes_and_focus(is_scan, monkeypatch):
    """Zeiss's own library wrote the file: two drawn fields, each behind a blurred plane, at 0.2 µm a pixel."""
    pytest.importorskip("czifile")
    monkeypatch.setattr("bloodfilm.io.images.zeiss.SLIDE_PIXELS", 1 if is_scan else 1e9)
    directory = Path(__file__).parent / "fixtures" / "zeiss"
    path = directory / "two-scenes.czi"
    assert classify_file(path) is (FileKind.SLIDE if is_scan else FileKind.PHOTO)
    assert_scenes(path, [np.asarray(Image.open(directory / f"scene-{scene}.png")) for scene in range(2)])
    assert open_scene(path, "2").um_per_px == pytest.approx(0.2)


def build_lif_element(name, block, pixels):
    height, width, _ = pixels.shape
    channels = "".join(
        f'<ChannelDescription DataType="0" ChannelTag="{3 - at}" Resolution="8" NameOfMeasuredQuantity="" Min="0" '
        f'Max="255" Unit="" LUTName="{color}" IsLUTInverted="0" BytesInc="{at}" BitInc="0"/>'
        for at, color in enumerate(["Blue", "Green", "Red"])
    )
    dimensions = "".join(
        f'<DimensionDescription DimID="{axis}" NumberOfElements="{count}" Origin="0" Length="{(count - 1) * 2e-7}" '
        f'Unit="m" BytesInc="{step}" BitInc="0"/>'
        for axis, count, step in [(1, width, 3), (2, height, 3 * width)]
    )
    return (
        f'<Element Name="{name}" UniqueID="{block}"><Data><Image><ImageDescription><Channels>{channels}</Channels>'
        f"<Dimensions>{dimensions}</Dimensions></ImageDescription></Image></Data>"
        f'<Memory Size="{pixels.size}" MemoryBlockID="{block}"/><Children/></Element>'
    )


def test_lif_images(fields, tmp_path):
    pytest.importorskip("liffile")
    images = {"Image001": fields[0], "Overview": LABEL, "Image002": fields[1]}
    elements = "".join(build_lif_element(name, f"MemBlock_{name}", pixels) for name, pixels in images.items())
    project = f'<Element Name="a"><Children>{elements}</Children></Element>'
    xml = f'<LMSDataContainerHeader Version="2">{project}</LMSDataContainerHeader>'
    data = struct.pack("<IIBI", 0x70, 2 * len(xml) + 5, 0x2A, len(xml)) + xml.encode("utf-16-le")
    for name, pixels in images.items():
        block = f"MemBlock_{name}"
        data += struct.pack("<IIBQBI", 0x70, 2 * len(block) + 14, 0x2A, pixels.size, 0x2A, len(block))
        data += block.encode("utf-16-le") + pixels[..., ::-1].tobytes()
    (tmp_path / "a.lif").write_bytes(data)
    assert_scenes(tmp_path / "a.lif", fields[:2])
    assert open_scene(tmp_path / "a.lif").um_per_px == pytest.approx(0.2)
