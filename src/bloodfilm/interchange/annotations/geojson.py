"""GeoJSON as QuPath reads it. Polygons are validated after rounding, since one invalid polygon fails the import."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import msgspec
import numpy as np

from bloodfilm.domain.cells import Cell
from bloodfilm.domain.geometry import unpack_outline
from bloodfilm.interchange.annotations import baseline
from bloodfilm.interchange.annotations.labelled_images import LabelledImage, get_box_ring
from bloodfilm.io.images.slide import to_stored_coordinates
from bloodfilm.io.output import OutputTransaction
from bloodfilm.reporting.galleries import get_colour

Shape = list[list[np.ndarray]]  # per part: its outer ring, then its holes, each of (n, 2) points
Geometry = dict[str, Any]
_DECIMALS = 2


def build_geometries(shapes: Sequence[Shape]) -> list[Geometry | None]:
    """Round each shape, and repair it if invalid. A shape without area gives None."""
    import shapely

    shapes = [[[ring for ring in part if len(ring) > 2] for part in shape if len(part[0]) > 2] for shape in shapes]
    parts = [part for shape in shapes for part in shape]
    rings = [ring for part in parts for ring in part]
    if not rings:
        return [None] * len(shapes)
    points = np.concatenate([piece for ring in rings for piece in (ring, ring[:1])]).round(_DECIMALS)
    ring_ends = list(accumulate((len(ring) + 1 for ring in rings), initial=0))
    part_ends = list(accumulate(map(len, parts), initial=0))
    shape_ends = list(accumulate(map(len, shapes), initial=0))
    offsets = tuple(map(np.array, (ring_ends, part_ends, shape_ends)))
    polygons = shapely.from_ragged_array(shapely.GeometryType.MULTIPOLYGON, points, offsets)
    coordinates = _split_at(_split_at(_split_at(points.tolist(), ring_ends), part_ends), shape_ends)
    checked = zip(coordinates, shapely.is_valid(polygons).tolist(), polygons, strict=True)
    return [
        _to_geometry(shape_coordinates) if is_valid else _repair_polygons(polygon)
        for shape_coordinates, is_valid, polygon in checked
    ]


def _split_at(entries: list, ends: list[int]) -> list[list]:
    return [entries[start:end] for start, end in pairwise(ends)]


def _to_geometry(parts: list) -> Geometry | None:
    if len(parts) == 1:
        return {"type": "Polygon", "coordinates": parts[0]}
    return {"type": "MultiPolygon", "coordinates": parts} if parts else None


def _repair_polygons(polygons: Any) -> Geometry | None:
    import shapely

    repaired = shapely.set_precision(shapely.union_all([part.buffer(0) for part in polygons.geoms]), 10**-_DECIMALS)
    return None if repaired.is_empty else repaired.__geo_interface__


_IMAGES_PER_BATCH = 500


def write_features(images: list[LabelledImage], outlines: Mapping[str, bytes], output: OutputTransaction) -> None:
    """Write a file per image. `outlines` maps cell ids to packed outlines."""
    for start in range(0, len(images), _IMAGES_PER_BATCH):
        batch = images[start : start + _IMAGES_PER_BATCH]
        shapes = [shape for image in batch for cell in image.cells for shape in _get_shapes(cell, outlines, image)]
        geometries = iter(build_geometries(shapes))
        for image in batch:
            features = [_build_feature(cell, next(geometries), next(geometries), image) for cell in image.cells]
            collection = {"type": "FeatureCollection", "features": features}
            output.write(f"{image.stem}.geojson", msgspec.json.encode(collection))


def _get_shapes(cell: Cell, outlines: Mapping[str, bytes], image: LabelledImage) -> tuple[Shape, Shape]:
    """Return the shapes of (cell, nucleus)."""
    if cell.cell_id not in outlines:
        return [], []
    outline = unpack_outline(outlines[cell.cell_id])
    return _to_qupath_coordinates([[outline.cell]], image), _to_qupath_coordinates(outline.nucleus, image)


def _to_qupath_coordinates(shape: Shape, image: LabelledImage) -> Shape:
    """QuPath ignores EXIF orientation, and its origin is the corner of a slide's scanned area."""
    record = image.record
    origin = (record.bounds_x or 0, record.bounds_y or 0)
    if record.orientation == 1 and record.stretch == (1, 1) and origin == (0, 0):
        return shape
    return [
        [to_stored_coordinates(ring, record.size, record.orientation, record.stretch) - origin for ring in part]
        for part in shape
    ]


def _build_feature(
    cell: Cell, outline: Geometry | None, nucleus: Geometry | None, image: LabelledImage
) -> dict[str, Any]:
    return {
        "type": "Feature",
        "id": baseline.to_uuid(cell, image.last_edit),
        "geometry": outline or build_geometries([_to_qupath_coordinates([[get_box_ring(cell)]], image)])[0],
        **({"nucleusGeometry": nucleus} if outline and nucleus else {}),
        "properties": _build_properties(cell, image.last_edit),
    }


def _build_properties(cell: Cell, last_edit: int) -> dict[str, Any]:
    measurements = {"confidence": cell.confidence, **cell.measurements}
    metadata = {
        "cell_id": cell.cell_id,
        "cell_type": cell.cell_type,
        "best_guess": cell.best_guess,
        "reason": cell.reason.value,
        "subtype": cell.subtype,
        "duplicate_of": cell.duplicate_of,
        **cell.attributes,
        "possible_blast": str(cell.possible_blast).lower(),
        "extrapolated": str(cell.extrapolated).lower(),
        "reviewed": str(cell.reviewed).lower(),
        "exported": baseline.to_text(cell, last_edit),
    }
    return {
        "objectType": "cell",
        "classification": {"name": cell.cell_type, "color": list(bytes.fromhex(get_colour(cell.cell_type)[1:]))},
        "measurements": {name: value for name, value in measurements.items() if math.isfinite(value)},
        "metadata": {name: text for name, text in metadata.items() if text},
    }
