"""TIFF pages: their metadata, and decoding only the tiles or strips that a region needs."""

import math
import re
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from threading import Lock
from xml.etree import ElementTree

import numpy as np
import tifffile

from bloodfilm.domain.arrays import UInt8Array
from bloodfilm.domain.errors import UnreadableImageError
from bloodfilm.io.images.layout import RgbColor, get_primary_index, is_auxiliary_image_name

_MICRONS = {"pm": 1e-6, "nm": 1e-3, "um": 1.0, "micron": 1.0, "mm": 1e3, "cm": 1e4, "m": 1e6, "inch": 25400.0}
_MICRONS |= {"nanometer": 1e-3, "micrometer": 1.0, "millimeter": 1e3, "centimeter": 1e4, "meter": 1e6}
_TAG_MICRONS = {1: 25400.0, 2: 25400.0, 3: 1e4, 4: 1e3, 5: 1.0}  # without a unit, only the pixels' shape is of use
_APERIO_SCALE = re.compile(r"\|\s*MPP\s*=\s*(\d*\.?\d+)")
_ROLE = re.compile(r"<ImageType>(\w+)<|\"[Nn]ame\": \"([^\"]*)\"|^(label|macro) \d+x\d+|^(Label|Macro)\b *-", re.M)


@dataclass(frozen=True)
class TiffMetadata:
    pixel_um: tuple[float, float] | None = None
    bits: int | None = None
    primaries: tuple[int | None, ...] = ()  # of the channels, where the file lists them


def _parse_unit_um(unit: object) -> float:
    """Return the length of the free-text `unit` in µm, or 0 if it is unknown."""
    name = re.sub(r"µ|μ|\\u00b5|\\u03bc", "u", str(unit).strip().lower()).replace("metre", "meter")
    return _MICRONS.get(name) or _MICRONS.get(name.removesuffix("s"), 0.0)


def _parse_ome_color(value: str | None) -> RgbColor | None:
    if value is None:
        return None
    red, green, blue, _ = (int(value) % 2**32).to_bytes(4, "big")
    return red, green, blue


def _from_ome(node: ElementTree.Element) -> TiffMetadata:
    width_um, height_um = (
        float(node.get(f"PhysicalSize{axis}", 0)) * _parse_unit_um(node.get(f"PhysicalSize{axis}Unit", "um"))
        for axis in "XY"
    )
    channels = node.findall("{*}Channel")
    return TiffMetadata(
        (width_um, height_um or width_um) if width_um else None,
        int(node.get("SignificantBits", 0)) or None,
        tuple(get_primary_index(channel.get("Name"), _parse_ome_color(channel.get("Color"))) for channel in channels),
    )


def _read_pixel_size_um(page: tifffile.TiffPage, imagej: dict) -> tuple[float, float] | None:
    if page.description.startswith("Aperio") and (match := _APERIO_SCALE.search(page.description)):
        return float(match[1]), float(match[1])
    width_unit = _parse_unit_um(imagej.get("unit")) or _TAG_MICRONS.get(page.resolutionunit, 0)
    height_unit = _parse_unit_um(imagej.get("yunit")) or width_unit
    x_resolution, y_resolution = page.resolution
    return (width_unit / x_resolution, height_unit / y_resolution) if x_resolution and y_resolution else None


def _from_tags(page: tifffile.TiffPage, imagej: dict) -> TiffMetadata:
    tables = imagej.get("LUTs", ())
    primaries = tuple(get_primary_index(None, tuple(table[:, -1].tolist())) for table in tables if table.ndim == 2)
    return TiffMetadata(
        _read_pixel_size_um(page, imagej),
        page.bitspersample if isinstance(page.bitspersample, int) else None,
        primaries,
    )


def count_declared_planes(file: tifffile.TiffFile) -> int:
    """How many planes the file's OME-XML claims. Tifffile would make a list of that length."""
    nodes = ElementTree.fromstring(file.ome_metadata).iterfind(".//{*}Pixels") if file.is_ome else ()
    return sum(math.prod(int(node.get(f"Size{axis}", 1)) for axis in "CZT") for node in nodes)


def _find_ome_nodes(file: tifffile.TiffFile) -> list[ElementTree.Element | None]:
    """The Pixels element of each series. Tifffile leaves out an image whose files are missing, so names lead."""
    images = iter(ElementTree.fromstring(file.ome_metadata).findall("{*}Image"))
    return [
        next((image.find("{*}Pixels") for image in images if image.get("Name", "") == (series.name or "")), None)
        for series in file.series
    ]


def read_series_metadata(file: tifffile.TiffFile) -> list[TiffMetadata]:
    """The metadata of each of `file.series`."""
    imagej = file.imagej_metadata or {}
    tag_metadata = [_from_tags(series.keyframe, imagej) for series in file.series]
    if not file.series or file.series[0].kind != "ome":
        return tag_metadata
    ome_metadata = [TiffMetadata() if node is None else _from_ome(node) for node in _find_ome_nodes(file)]
    return [
        TiffMetadata(ome.pixel_um or tags.pixel_um, ome.bits or tags.bits, ome.primaries)
        for ome, tags in zip(ome_metadata, tag_metadata, strict=True)
    ]


def is_auxiliary_page(page: tifffile.TiffPage) -> bool:
    """Whether the page's tags mark it as a label, macro image, thumbnail or mask."""
    if page.subfiletype & (tifffile.FILETYPE.MASK | tifffile.FILETYPE.MACRO):
        return True
    description = "" if page.is_ome else page.description
    roles = [name for groups in _ROLE.findall(description) for name in groups]
    return any(map(is_auxiliary_image_name, [page.tags.valueof("PageName"), description, *roles]))


MAX_CACHE_BYTES = 32 << 20
MAX_SAMPLES_PER_PIXEL = 64
MAX_TILE_VALUES = 4 * 8192**2
TRUNCATED_MESSAGE = "truncated file: it ends before its pixels do"


class TileCache:
    """FIFO cache of decoded tiles; cell crops reread the tiles that detection has just decoded."""

    def __init__(self) -> None:
        self._tiles: OrderedDict[tuple[str, int], np.ndarray] = OrderedDict()
        self._bytes = 0
        self._lock = Lock()

    def get(self, key: tuple[str, int]) -> UInt8Array | None:
        return self._tiles.get(key)

    def put(self, key: tuple[str, int], tile: UInt8Array) -> None:
        with self._lock:
            if key not in self._tiles:
                self._tiles[key] = tile
                self._bytes += tile.nbytes
            while self._bytes > MAX_CACHE_BYTES:
                self._bytes -= self._tiles.popitem(last=False)[1].nbytes


def _check_layout(page: tifffile.TiffPage | tifffile.TiffFrame) -> None:
    """Raise `UnreadableImageError` early for a layout that contradicts the file's size or exceeds the limits."""
    layout = page.keyframe
    chunks = math.prod(layout.chunked)
    if min(len(page.dataoffsets), len(page.databytecounts)) < chunks or layout.samplesperpixel > MAX_SAMPLES_PER_PIXEL:
        raise UnreadableImageError("truncated or damaged file: its stated size does not fit its pixels")
    if layout.is_tiled and math.prod(layout.chunks) > MAX_TILE_VALUES:
        raise UnreadableImageError("oversized tiles: save the image with tiles of 4096 pixels a side or less")
    segments = zip(page.dataoffsets, page.databytecounts, strict=False)
    if max(offset + length for offset, length in segments) > page.parent.filehandle.size:
        raise UnreadableImageError(TRUNCATED_MESSAGE)
    is_plain = layout.compression == tifffile.COMPRESSION.NONE and not layout.is_tiled
    if is_plain and layout.size * np.min(layout.bitspersample) > 8 * page.parent.filehandle.size:
        raise UnreadableImageError(TRUNCATED_MESSAGE)


class TiffPageReader:
    """One page, which stays readable from any thread after its TiffFile is closed."""

    def __init__(self, page: tifffile.TiffPage | tifffile.TiffFrame, cache: TileCache | None) -> None:
        _check_layout(page)
        layout = page.keyframe
        self._path = page.parent.filehandle.path
        self._offsets = page.dataoffsets
        self._lengths = page.databytecounts
        self._decode = layout.decode
        self._jpeg = {"jpegtables": page.jpegtables, "jpegheader": layout.jpegheader}
        self._cache = cache
        self._dtype = layout.dtype
        self._separate, _, self._height, self._width, self._samples = layout.shaped
        self._tile_width = layout.tilewidth or self._width
        self._tile_height = layout.tilelength or layout.rowsperstrip or self._height

    def _read_tile(self, index: int) -> np.ndarray | None:
        """(height, width, samples), or None where nothing was scanned."""
        offset = self._offsets[index]
        if not offset or not self._lengths[index]:
            return None
        if self._cache and (tile := self._cache.get((self._path, offset))) is not None:
            return tile
        with open(self._path, "rb") as file:
            file.seek(offset)
            data = file.read(self._lengths[index])
        if len(data) < self._lengths[index]:
            raise UnreadableImageError(TRUNCATED_MESSAGE)
        tile = self._decode(data, index, **self._jpeg)[0][0]
        if self._cache:
            self._cache.put((self._path, offset), tile)
        return tile

    def read_block(self, left: int, top: int, width: int, height: int) -> np.ndarray:
        """(height, width, samples). What was not scanned is white, or NaN in a page of floats."""
        fill_value = np.nan if self._dtype.kind == "f" else np.iinfo(self._dtype).max
        output = np.full((height, width, self._separate * self._samples), fill_value, self._dtype)
        right = min(left + width, self._width)
        bottom = min(top + height, self._height)
        column_count = -(-self._width // self._tile_width)
        row_count = -(-self._height // self._tile_height)
        rows = range(top // self._tile_height, -(-bottom // self._tile_height))
        columns = range(left // self._tile_width, -(-right // self._tile_width))
        for sample, row, column in product(range(self._separate), rows, columns):
            tile = self._read_tile((sample * row_count + row) * column_count + column)
            if tile is None:
                continue
            x = column * self._tile_width
            y = row * self._tile_height
            part = tile[max(0, top - y) : bottom - y, max(0, left - x) : right - x, : self._samples]
            target = output[max(0, y - top) :, max(0, x - left) :, sample * self._samples :]
            target[: part.shape[0], : part.shape[1], : part.shape[2]] = part
        return output


@dataclass(frozen=True)
class TiffPlane:
    levels: Sequence[Sequence[TiffPageReader]]  # at each level, one page of colour or a page for each channel
    downsamples: Sequence[float]
    order: Sequence[int] | None = None  # of red, green and blue among the samples, if they are out of order

    def read_block(self, level: int, left: int, top: int, width: int, height: int) -> np.ndarray:
        blocks = [page.read_block(left, top, width, height) for page in self.levels[level]]
        joined = blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis=2)
        return joined if self.order is None else joined[..., self.order]
