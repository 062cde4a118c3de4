"""Damaged files of every format give pixels or a message, quickly and in little memory."""

import io
import os
import random
import re
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from bloodfilm.domain.errors import UnreadableImageError
from bloodfilm.io.images.kinds import classify_file, select_slide_files
from bloodfilm.io.images.scenes import iter_scenes

ROUNDS = int(os.environ.get("BLOODFILM_FUZZ_ROUNDS", "15"))  # for each format
MEMORY_BYTES = 1 << 30  # beyond what the imports take
CPU_SECONDS = 3  # for each file
RGB = np.random.default_rng(0).integers(0, 255, (64, 96, 3), np.uint8)
STACK = np.stack([RGB, RGB[::-1]])
WILD_NUMBERS = (0, 1, 7, 255, 20_000, 65_535, 10**6, 2**31 - 1, 2**32 - 1)


def encode_with_pillow(kind, **options):
    Image.fromarray(RGB).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def encode_with_tifffile(pixels, **options):
    tifffile.imwrite(file := io.BytesIO(), pixels, **options)
    return file.getvalue()


def encode_pyramid(**options):
    tiled = {"photometric": "rgb", "tile": (32, 32), "compression": "jpeg"}
    with tifffile.TiffWriter(file := io.BytesIO(), ome="description" not in options) as writer:
        writer.write(RGB, subifds=None if options else 1, **tiled, **options)
        writer.write(RGB[::2, ::2], subfiletype=1, metadata=None, **tiled)
    return file.getvalue()


def encode_dicom():
    pydicom = pytest.importorskip("pydicom")
    pytest.importorskip("openslide")
    dataset = pydicom.Dataset()
    dataset.set_pixel_data(STACK, "RGB", 8, generate_instance_uid=False)
    dataset.SOPClassUID = pydicom.uid.VLMicroscopicImageStorage
    dataset.SOPInstanceUID = dataset.SeriesInstanceUID = "1.2.3"
    dataset.NumberOfFrames = "000000002"
    dataset.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()


def create_rotation_exif():
    exif = Image.Exif()
    exif[0x0112] = 6
    return exif


ORIGINALS = {
    "a.jpg": lambda: encode_with_pillow("JPEG", exif=create_rotation_exif(), dpi=(300, 300)),
    "a.png": lambda: encode_with_pillow("PNG"),
    "a.gif": lambda: encode_with_pillow("GIF", save_all=True, append_images=[Image.fromarray(STACK[1])]),
    "a.bmp": lambda: encode_with_pillow("BMP"),
    "a.jp2": lambda: encode_with_pillow("JPEG2000"),
    "a.webp": lambda: encode_with_pillow("WEBP"),
    "lzw.tif": lambda: encode_with_tifffile(RGB, compression="lzw", rowsperstrip=16, metadata=None),
    "shaped.tif": lambda: encode_with_tifffile(STACK.astype(np.float32), photometric="rgb"),
    "imagej.tif": lambda: encode_with_tifffile(STACK, imagej=True, metadata={"axes": "ZYXS", "unit": "um"}),
    "stack.ome.tif": lambda: encode_with_tifffile(STACK, ome=True, metadata={"axes": "TYXS", "PhysicalSizeX": 0.2}),
    "scan.ome.tif": encode_pyramid,
    "a.svs": lambda: encode_pyramid(description="Aperio Image Library\n|MPP = 0.25", metadata=None),
    "a.dcm": encode_dicom,
}


def corrupt_tag(data, rng):
    """One of a TIFF's first tags gets a wild value or count."""
    (first,) = struct.unpack_from("<I", data, 4)
    at = first + 2 + 12 * rng.randrange(data[first]) + rng.choice([4, 8, 8, 8])
    return data[:at] + struct.pack("<I", rng.choice(WILD_NUMBERS)) + data[at + 4 :]


def corrupt_number(data, rng):
    """A number in the file's text becomes a wild one. What follows it is overwritten, so that nothing moves."""
    numbers = list(re.finditer(rb'(?<==)\d+|(?<==")\d+"|(?<=\[)\d+|0{8}2', data))
    if not numbers:
        return data
    results = rng.choice(numbers)
    wild = b"%d" % rng.choice(WILD_NUMBERS) + b'"' * results[0].endswith(b'"')
    spare = re.compile(rb'Creator="[^"]{12}| {12}').search(data)
    data = data[: results.start()] + wild + data[results.end() :]
    grown = len(wild) - len(results[0])
    if spare and spare.end() < results.start() and grown > 0:
        return data[: spare.end() - grown] + data[spare.end() :]
    return data[: results.start() + len(wild)] + data[results.start() + len(wild) + max(0, grown) :]


def corrupt_bytes(data, rng):
    way = rng.randrange(5)
    if way == 0:
        return data[: rng.randrange(len(data))]
    if way == 1 and data.startswith(b"II*"):
        return corrupt_tag(data, rng)
    if way == 2:
        return corrupt_number(data, rng)
    at = rng.randrange(min(len(data), rng.choice([40, 700, len(data)])))
    junk = rng.choice([rng.randbytes(rng.randint(1, 4)), b"\xff\xff", b"\x7f", b"\0\0"])
    return data[:at] + junk + data[at + len(junk) :]


def read_all(path):
    classify_file(path)
    select_slide_files([path])
    for scene in iter_scenes(path):
        slide = scene.slide
        assert slide.read_region(0, 0, min(slide.width, 300), min(slide.height, 300), (32, 32)).shape == (32, 32, 3)
        assert slide.width * slide.height < 1e8, "a few kilobytes hold no such scan, and searching it would take hours"


def run_fuzzer(directory):
    """Runs in a process of its own, which the limits end."""
    import resource
    import signal

    import cv2
    import psutil

    cv2.setNumThreads(1)
    originals = sorted(directory.glob("*/*"))
    for path in originals:
        read_all(path)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + MEMORY_BYTES,) * 2)
    for path in originals:
        data = path.read_bytes()
        for seed in range(ROUNDS):
            print(path.name, seed, flush=True)
            path.write_bytes(corrupt_bytes(data, random.Random(seed)))
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
            try:
                read_all(path)
            except UnreadableImageError as error:
                assert 10 < len(str(error)) < 400 and "memory" not in str(error), error


@pytest.mark.skipif(sys.platform != "linux", reason="the limits are Linux's")
def test_corrupt_files_decode_or_raise_unreadable_image(tmp_path):
    for name, make in ORIGINALS.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / name).write_bytes(make())
    result = subprocess.run([sys.executable, __file__, tmp_path], capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, (result.stdout.splitlines()[-1:], result.stderr[-2000:])
    assert len(result.stdout.splitlines()) == ROUNDS * len(ORIGINALS)


if __name__ == "__main__":
    run_fuzzer(Path(sys.argv[1]))
