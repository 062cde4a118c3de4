"""DICOM series grouping and single-field decoding. Whole-slide series are delegated to OpenSlide."""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pydicom.uid
from pydicom.encaps import get_frame
from pydicom.pixels import apply_color_lut, convert_color_space, pixel_array

from bloodfilm.domain.arrays import UInt8Array
from bloodfilm.domain.errors import UnreadableImageError
from bloodfilm.io.images.formats import is_dicom
from bloodfilm.io.images.layout import PlaneStack, UntiledPlane, check_plane_count, is_auxiliary_image_name
from bloodfilm.io.images.pixels import GREYSCALE_MESSAGE

_DIRECTORY = pydicom.uid.MediaStorageDirectoryStorage
_LOSSLESS_JPEG = (pydicom.uid.JPEGLossless, pydicom.uid.JPEGLosslessSV1, *pydicom.uid.JPEGLSTransferSyntaxes)
_TAGS = ["SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID", "InstanceNumber", "ImageType", "Rows", "Columns"]
_TAGS += ["TotalPixelMatrixColumns", "NumberOfFrames", "PhotometricInterpretation", "PixelSpacing", "BitsStored"]


@dataclass(frozen=True)
class DicomInstance:
    """The header fields that assign a file to a series. Contains no patient data."""

    path: Path
    series: tuple[str, str]  # directory and SeriesInstanceUID
    has_pixels: bool
    is_film: bool
    is_scan: bool
    rank: tuple[int, int, str]  # sort key; the minimum (largest level, or first field) represents the series


def _read_header(path: Path) -> pydicom.Dataset:
    return pydicom.dcmread(path, stop_before_pixels=True, specific_tags=[*_TAGS, "ICCProfile"])


def read_instance(path: Path) -> DicomInstance | None:
    """Return the header summary of `path`, or None if it is unreadable."""
    try:
        header = _read_header(path)
        roles = np.atleast_1d(header.get("ImageType") or ()).tolist()
        rank = (
            -int(header.get("TotalPixelMatrixColumns") or 0),
            int(header.get("InstanceNumber") or 0),
            str(header.get("SOPInstanceUID")),
        )
        if "SeriesInstanceUID" not in header and header.file_meta.MediaStorageSOPClassUID != _DIRECTORY:
            return None
        return DicomInstance(
            path,
            (os.path.dirname(os.path.abspath(path)), str(header.get("SeriesInstanceUID"))),
            has_pixels="Rows" in header,
            is_film="Rows" in header
            and not any(is_auxiliary_image_name(role) or role == "LOCALIZER" for role in roles),
            is_scan=header.get("SOPClassUID") == pydicom.uid.VLWholeSlideMicroscopyImageStorage,
            rank=rank,
        )
    except Exception:  # the error is reported when the file is opened
        return None


def _decode_lossless_frame(path: Path, index: int) -> UInt8Array:
    """Decode JPEG Lossless or JPEG-LS, for which pydicom has no decoder of its own."""
    dataset = pydicom.dcmread(path)
    data = get_frame(dataset.PixelData, index, number_of_frames=int(dataset.get("NumberOfFrames") or 1))
    if dataset.file_meta.TransferSyntaxUID in pydicom.uid.JPEGLSTransferSyntaxes:
        frame = imagecodecs.jpegls_decode(data)
    else:
        colorspace = "RGB" if dataset.SamplesPerPixel == 3 else None  # the samples as stored, with no conversion
        frame = imagecodecs.jpeg_decode(data, colorspace=colorspace, outcolorspace=colorspace)
    is_ybr = dataset.PhotometricInterpretation == "YBR_FULL"
    return convert_color_space(frame, "YBR_FULL", "RGB") if is_ybr else frame


def _decode_frame(path: Path, index: int, has_palette: bool, is_lossless_jpeg: bool) -> UInt8Array:
    frame = _decode_lossless_frame(path, index) if is_lossless_jpeg else pixel_array(path, index=index)
    return apply_color_lut(frame, pydicom.dcmread(path, stop_before_pixels=True)) if has_palette else frame


def _read_stack(path: Path) -> PlaneStack:
    header = _read_header(path)
    photometric = header.PhotometricInterpretation
    frames = range(int(header.get("NumberOfFrames") or 1))
    check_plane_count(len(frames))
    is_lossless_jpeg = header.file_meta.get("TransferSyntaxUID") in _LOSSLESS_JPEG
    height_mm, width_mm = header.get("PixelSpacing") or (0, 0)
    return PlaneStack(
        [
            UntiledPlane(partial(_decode_frame, path, index, photometric == "PALETTE COLOR", is_lossless_jpeg))
            for index in frames
        ],
        header.Columns,
        header.Rows,
        pixel_um=(1e3 * float(width_mm), 1e3 * float(height_mm)),
        bits=header.get("BitsStored"),
        profile=header.get("ICCProfile"),
        error=GREYSCALE_MESSAGE if photometric.startswith("MONOCHROME") else "",
    )


def read_stacks(path: Path) -> list[PlaneStack]:
    """Return the stacks of the series that contains `path`, from the files in its directory."""
    instance = read_instance(path)
    if instance is None:
        raise UnreadableImageError("truncated or damaged file: it has no DICOM header that can be read")
    if instance.is_scan and instance.is_film:
        members = [instance]
    else:
        siblings = (read_instance(other) for other in path.parent.iterdir() if is_dicom(other))
        members = [other for other in siblings if other and other.series == instance.series and other.is_film]
    if not members:
        raise UnreadableImageError(
            "this DICOM file is a label, an overview or an index: give the folder of the whole series"
        )
    members.sort(key=lambda member: member.rank)
    if members[0].is_scan:
        from bloodfilm.io.images import whole_slide

        return whole_slide.read_stacks(members[0].path)
    return [_read_stack(member.path) for member in members]
