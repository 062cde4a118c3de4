"""The film images in a file, excluding label, macro and thumbnail images."""

import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from itertools import chain, islice
from pathlib import Path

from bloodfilm.domain.errors import UnreadableImageError
from bloodfilm.io.images import formats, kinds, photo
from bloodfilm.io.images.decoding import decode_photos
from bloodfilm.io.images.formats import translate_decoder_errors
from bloodfilm.io.images.layout import PlaneStack
from bloodfilm.io.images.pyramid import Pyramid, StackReader
from bloodfilm.io.images.slide import Slide

_SLIDE_LIBRARIES = {"dicom": ("openslide", "pydicom"), "whole_slide": ("openslide",)}
_SCANNER_TIFF_VENDORS = ("aperio", "hamamatsu", "leica", "philips", "trestle", "ventana")


@dataclass(frozen=True)
class Scene:
    part: str  # empty for a file's only image; else "1", "2" and so on, or "2.1" for a field in the second stack
    slide: Slide

    @property
    def orientation(self) -> int:
        """The EXIF orientation that was undone; see `to_stored_coordinates`."""
        return getattr(self.slide, "orientation", 1)

    @property
    def stretch(self) -> tuple[float, float]:
        """By how much the stored width and height grew to make the pixels square."""
        return getattr(self.slide, "stretch", (1.0, 1.0))


def _is_installed(library: str) -> bool:
    return importlib.util.find_spec(library) is not None


def _read_scanner_tiff(path: Path) -> list[PlaneStack]:
    """OpenSlide knows how each scanner lays out its tiles, but reads only one focus and few codecs."""
    from bloodfilm.io.images import tiff, whole_slide

    if whole_slide.detect_vendor(path) in _SCANNER_TIFF_VENDORS and not tiff.has_focus_stack(path):
        try:
            return whole_slide.read_stacks(path)
        except UnreadableImageError:
            if formats.get_suffix(path) in kinds.STITCHED_SUFFIXES:
                raise
    return tiff.read_stacks(path)


def _get_reader_name(path: Path, header: bytes) -> str | None:
    """Return the name of the format's reader module, or None for a format that Pillow opens."""
    suffix = formats.get_suffix(path)
    if suffix in kinds.VENDOR_FORMATS:
        return kinds.VENDOR_FORMATS[suffix].module
    if formats.is_dicom_header(header) or suffix in formats.DICOM_SUFFIXES:
        return "dicom"
    if formats.is_tiff(header) and suffix not in kinds.STITCHED_SUFFIXES:
        return "tiff"
    return "whole_slide" if suffix in kinds.SCANNER_SUFFIXES else None


def _load_reader(path: Path, header: bytes) -> StackReader | None:
    """Return the format's reader, importing its library lazily."""
    name = _get_reader_name(path, header)
    if name in ("tiff", "whole_slide") and formats.is_tiff(header) and _is_installed("openslide"):
        return _read_scanner_tiff
    if not all(map(_is_installed, _SLIDE_LIBRARIES.get(name or "", ()))):
        raise UnreadableImageError("this kind of slide needs the slides extra: install bloodfilm[slides]")
    return import_module(f"bloodfilm.io.images.{name}").read_stacks if name else None


def _number_scenes(slides: Iterator[Slide], stack_label: str) -> Iterator[Scene]:
    """Yield the scenes of one stack. Reads one ahead, since a single scene gets no field number."""
    first = list(islice(slides, 2))
    if len(first) == 1:
        yield Scene(stack_label, first.pop())
        return
    for number, slide in enumerate(chain((first.pop(0) for _ in range(len(first))), slides), 1):
        yield Scene(f"{stack_label}.{number}" if stack_label else str(number), slide)


def _decode_scenes(path: Path, requested_part: str | None = None) -> Iterator[Scene]:
    """Yield the scenes of `path`. With `requested_part`, stacks that cannot contain that part are not decoded."""
    if advice := kinds.get_conversion_advice(path):
        raise UnreadableImageError(advice)
    header = photo.read_header(path)
    reader = _load_reader(path, header)
    if reader is None:
        yield from _number_scenes(photo.decode_frames(photo.read_contents(path, header)), "")
        return
    stacks = reader(path)
    errors = []
    for index, stack in enumerate(stacks):
        stack_label = str(index + 1) if len(stacks) > 1 else ""
        if requested_part is not None and stack_label not in ("", requested_part.partition(".")[0]):
            continue
        try:
            with translate_decoder_errors():
                slides = [Pyramid(reader, path, index, stack)] if stack.is_slide else decode_photos(stack)
                yield from _number_scenes(iter(slides), stack_label)
        except UnreadableImageError as error:
            errors.append(f"image {stack_label} of {len(stacks)}: {error}" if stack_label else str(error))
    if errors:
        raise UnreadableImageError(errors[0] + (f"; {len(errors) - 1} more are unread" if len(errors) > 1 else ""))


def iter_scenes(path: str | Path) -> Iterator[Scene]:
    """Each scene of the file at `path` in turn.

    A photo is decoded when its turn comes. A slide is read on demand, and can be pickled. A focus stack gives its
    sharp plane. If any scene cannot be read, UnreadableImageError names the cause after the others have been given.
    """
    with translate_decoder_errors():
        yield from _decode_scenes(Path(path))


def open_scene(path: str | Path, part: str = "") -> Slide:
    """The scene of the file at `path` that `iter_scenes` called `part`, or UnreadableImageError with the cause.

    The empty part is the first scene, however many there are.
    """
    with translate_decoder_errors():
        for scene in _decode_scenes(Path(path), part or None):
            if part in ("", scene.part):
                return scene.slide
    raise UnreadableImageError(f"the file has no image {part}".rstrip())
