"""Classification of files as photos, slides or videos, with minimal I/O."""

import configparser
import importlib.util
import os
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from bloodfilm.io.images.formats import (
    DICOM_SUFFIXES,
    detect_pillow_format,
    get_suffix,
    is_dicom,
    is_dicom_header,
    is_tiff,
    sniff_header,
)


class FileKind(Enum):
    PHOTO = "photo"  # one field or several, each of which fits in memory
    SLIDE = "slide"  # read a tile at a time
    VIDEO = "video"
    UNSUPPORTED = "unsupported"  # looks like an image or a video; opening it says what to do
    OTHER = "other"  # no image at all


@dataclass(frozen=True)
class VendorFormat:
    """A microscope vendor's format, which requires the `microscopes` extra."""

    module: str
    library: str
    export_advice: str  # how to convert the file without the extra


def _to_suffixes(names: str) -> frozenset[str]:
    return frozenset(f".{name}" for name in names.split())


PHOTO_SUFFIXES = _to_suffixes("jpg jpeg jpe jfif jif mpo png bmp webp heic heif hif avif jp2 j2k jpf jpx gif ppm pnm")
TIFF_SUFFIXES = _to_suffixes("tif tiff btf tf2 tf8 qptiff lsm")
SCANNER_SUFFIXES = _to_suffixes("svs ndpi mrxs scn bif vms vmu svslide")
STITCHED_SUFFIXES = _to_suffixes("ndpi scn bif")  # TIFFs whose pages only OpenSlide puts together rightly
RAW_SUFFIXES = _to_suffixes("dng cr2 cr3 crw nef nrw arw srf sr2 orf rw2 raf pef srw x3f 3fr iiq raw")
VIDEO_SUFFIXES = _to_suffixes("mp4 m4v mov 3gp avi webm mkv")

_LEICA = VendorFormat("leica", "liffile", "in LAS X, export the image as TIFF")
VENDOR_FORMATS = {
    ".czi": VendorFormat("zeiss", "czifile", "in ZEN, export the image as OME-TIFF"),
    ".nd2": VendorFormat("nikon", "nd2", "in NIS-Elements, export the image as OME-TIFF"),
    ".lif": _LEICA,
    ".lof": _LEICA,
}
_ADVICE = {
    "a camera's raw file is not read: save it as JPEG or TIFF in a photo program": RAW_SUFFIXES,
    "ZVI files are not read: in ZEN or AxioVision, export the image as TIFF": _to_suffixes("zvi"),
    "Olympus files are not read: open the image in QuPath, and choose File > Export images > OME TIFF": _to_suffixes(
        "vsi ets oib oif oir"
    ),
    "this scanner's format is not read: export the slide as SVS or tiled TIFF in the scanner's viewer": _to_suffixes(
        "isyntax i2syntax kfb sdpc tmap mds mdsx zyp tron ibl dmetrix ndpis"
    ),
    "this image format is not read: save the image as JPEG, PNG or TIFF": _to_suffixes(
        "jxl jxr wdp psd xcf tga pcx exr dib pgm pbm ims dv ipl stk"
    ),
    "this video format is not read: convert it to MP4": _to_suffixes(
        "mpg mpeg mts m2ts wmv flv ogv mjpeg mjpg ser cine rm rmvb vob mxf asf h264 h265 hevc"
    ),
}
_KINDS = {
    **{suffix: FileKind.UNSUPPORTED for suffixes in _ADVICE.values() for suffix in suffixes},
    **dict.fromkeys(PHOTO_SUFFIXES, FileKind.PHOTO),
    **dict.fromkeys(SCANNER_SUFFIXES | DICOM_SUFFIXES, FileKind.SLIDE),
    **dict.fromkeys(VIDEO_SUFFIXES, FileKind.VIDEO),
}


def get_conversion_advice(path: str | Path) -> str | None:
    """Return the conversion advice for an unsupported format, or None for a supported one."""
    suffix = get_suffix(path)
    if (vendor := VENDOR_FORMATS.get(suffix)) and importlib.util.find_spec(vendor.library) is None:
        advice = f"install bloodfilm[microscopes], or {vendor.export_advice}"
        return f"{suffix[1:].upper()} needs the microscopes extra: {advice}"
    return next((advice for advice, suffixes in _ADVICE.items() if suffix in suffixes), None)


def _classify_tiff(path: str | Path) -> FileKind:
    from bloodfilm.io.images import tiff

    return FileKind.SLIDE if os.path.isfile(path) and tiff.is_slide(Path(path)) else FileKind.PHOTO


def _classify_vendor_file(path: str | Path) -> FileKind:
    if get_conversion_advice(path):
        return FileKind.UNSUPPORTED
    if get_suffix(path) != ".czi" or not os.path.isfile(path):
        return FileKind.PHOTO
    from bloodfilm.io.images import zeiss

    return FileKind.SLIDE if zeiss.is_slide(Path(path)) else FileKind.PHOTO


def _classify_by_content(path: str | Path) -> FileKind:
    header = sniff_header(path)
    if is_dicom_header(header):
        return FileKind.SLIDE
    if is_tiff(header):
        return _classify_tiff(path)
    if detect_pillow_format(header) not in (None, "Bmp", "Ppm"):  # text may start with their two letters
        return FileKind.PHOTO
    is_video = header[4:8] == b"ftyp" or header[8:12] == b"AVI " or header.startswith(b"\x1a\x45\xdf\xa3")
    return FileKind.VIDEO if is_video else FileKind.OTHER


def classify_file(path: str | Path) -> FileKind:
    """The kind of the file at `path`. Never raises: a damaged file has its suffix's kind, and opening it says more.

    Only TIFFs, CZIs and files without a telling suffix are opened.

    >>> classify_file("IMG_0001.JPG")
    <FileKind.PHOTO: 'photo'>
    """
    suffix = get_suffix(path)
    if suffix in _KINDS:
        return _KINDS[suffix]
    if suffix in TIFF_SUFFIXES:
        return _classify_tiff(path)
    return _classify_vendor_file(path) if suffix in VENDOR_FORMATS else _classify_by_content(path)


def select_slide_files[PathT: (str, Path)](paths: Iterable[PathT]) -> list[PathT]:
    """One file for each slide among `paths`, which are of kind SLIDE, in their order.

    A DICOM series is many files, and its largest level stands for it. Labels, overviews and indexes are left out,
    unless there is nothing else: then one is kept, and opening it finds its series or says what is wrong.
    """
    paths = list(paths)
    candidates = [path for path in paths if is_dicom(path)]
    if not candidates or importlib.util.find_spec("pydicom") is None:
        return paths
    from bloodfilm.io.images import dicom

    instances = {path: instance for path in candidates if (instance := dicom.read_instance(Path(path)))}
    film_paths = [path for path in instances if instances[path].is_film]
    film_paths = film_paths or [path for path in instances if instances[path].has_pixels][:1]
    film_paths.sort(key=lambda path: instances[path].rank, reverse=True)
    representatives = set({instances[path].series: path for path in film_paths}.values())
    return [path for path in paths if path in representatives or path not in instances]


def list_companion_files(path: str | Path) -> set[str]:
    """Return the names of the image files that are components of the slide at `path`."""
    if get_suffix(path) not in (".vms", ".vmu"):
        return set()
    index = configparser.ConfigParser(strict=False, interpolation=None)
    try:
        index.read(path, encoding="latin-1")
    except configparser.Error:
        return set()
    return {value for section in index.values() for value in section.values() if get_suffix(value) in _KINDS}


def is_companion_directory(directory: str | Path, names: Iterable[str]) -> bool:
    """Whether `directory`, whose entries are `names`, is the data directory of a multi-file slide."""
    parent, name = os.path.split(directory)
    if name.startswith("_") and name.endswith("_"):
        return os.path.exists(os.path.join(parent, name[1:-1] + ".vsi"))
    return "Slidedat.ini" in names
