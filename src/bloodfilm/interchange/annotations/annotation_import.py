"""Parsing annotations saved by QuPath (GeoJSON) and CVAT (COCO): plain, gzipped or in a ZIP."""

import gzip
import json
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from compression.zstd import ZstdError
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path, PurePosixPath
from typing import IO, Any

import msgspec

from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.vocabulary import TYPE_HEAD
from bloodfilm.interchange.annotations import baseline
from bloodfilm.interchange.annotations.baseline import ExportBaseline

MAX_MEGABYTES = 500  # of uncompressed JSON per file
MAX_DOCUMENTS = 100_000
_DECOMPRESSION_ERRORS = (zlib.error, lzma.LZMAError, ZstdError)
_SUFFIXES = (".json", ".geojson")


def iter_documents(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield (name for error messages, document without geometry) for each JSON document in `path`."""
    try:
        if zipfile.is_zipfile(path):
            yield from _iter_zip_documents(path)
        else:
            with path.open("rb") as file:
                _check_size(path.stat().st_size, str(path))
                magic = file.peek(2)[:2]
                if magic == b"PK":
                    raise zipfile.BadZipFile("the ZIP archive is cut short; save or download it again")
                yield str(path), _parse_json(gzip.GzipFile(fileobj=file) if magic == b"\x1f\x8b" else file, str(path))
    except (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, *_DECOMPRESSION_ERRORS) as error:
        raise BloodfilmError(f"{path} cannot be read: {str(error)[:200]}") from error


def _iter_zip_documents(path: Path) -> Iterator[tuple[str, Any]]:
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if _is_document(PurePosixPath(member.filename))]
        if not members:
            raise BloodfilmError(f"{path} holds no JSON file; save it from CVAT as COCO, or from QuPath as GeoJSON")
        if len(members) > MAX_DOCUMENTS:
            raise BloodfilmError(f"{path} is over the limit of {MAX_DOCUMENTS:,} JSON files")
        _check_size(sum(member.file_size for member in members), str(path))
        for member in members:
            if member.flag_bits & 1:
                raise BloodfilmError(f"{path} needs a password; unpack it, and import its JSON files")
            name = f"{member.filename[:200]} in {path}"
            with archive.open(member) as file:
                yield name, _parse_json(file, name)


def _is_document(member: PurePosixPath) -> bool:
    return member.suffix.casefold() in _SUFFIXES and not member.name.startswith(".")


def _check_size(size_bytes: int, name: str) -> None:
    if size_bytes > MAX_MEGABYTES << 20:
        raise BloodfilmError(f"{name} is over the limit of {MAX_MEGABYTES} MB of JSON")


def _remove_geometry(element: dict[str, Any]) -> dict[str, Any]:
    """Geometry is not imported, and would take many times the file's size in memory."""
    element.pop("coordinates", None)
    element.pop("segmentation", None)
    return element


def _parse_json(file: IO[bytes] | gzip.GzipFile, name: str) -> Any:
    content = bytearray()
    while block := file.read(1 << 20):
        content += block
        _check_size(len(content), name)
    try:
        return json.loads(content, object_hook=_remove_geometry)
    except (ValueError, RecursionError) as error:
        location = f" (line {error.lineno}: {error.msg})" if isinstance(error, json.JSONDecodeError) else ""
        raise BloodfilmError(f"{name} is neither QuPath's GeoJSON nor COCO JSON{location}") from error


_MAX_ID_LENGTH = 40


class AnnotationTool(StrEnum):
    QUPATH = "qupath"
    CVAT = "cvat"


@dataclass(frozen=True)
class ImportedAnnotation:
    cell_id: str  # empty for an object that was drawn in the other tool
    class_name: str  # as typed there; empty if it has none
    attributes: dict[str, str]  # the cell's attributes, and any other metadata
    baseline: ExportBaseline
    tool: AnnotationTool


@dataclass(frozen=True)
class _Classification:
    name: str = ""
    names: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Properties:
    classification: _Classification | str | None = None
    metadata: dict[str, Any] | None = None


@dataclass(frozen=True)
class _Feature:
    id: str | int | None = None
    properties: _Properties | None = None


@dataclass(frozen=True)
class _Category:
    id: int
    name: str


@dataclass(frozen=True)
class _Annotation:
    category_id: int
    attributes: dict[str, Any] | None = None


def read_annotations(path: Path) -> list[list[ImportedAnnotation]]:
    """Return the annotations of each GeoJSON or COCO document in `path`. Other JSON in an archive is ignored."""
    documents = []
    for name, document in iter_documents(path):
        try:
            if isinstance(document, dict) and "annotations" in document:
                documents.append(list(_parse_coco(document)))
            elif (features := _extract_features(document)) is not None:
                documents.append([_parse_feature(feature) for feature in msgspec.convert(features, list[_Feature])])
        except (msgspec.ValidationError, ValueError) as error:
            raise BloodfilmError(f"{name} is neither QuPath's GeoJSON nor COCO JSON: {str(error)[:200]}") from error
    if not documents:
        raise BloodfilmError(f"{path} is neither QuPath's GeoJSON nor COCO JSON")
    return documents


def _extract_features(document: Any) -> Any:
    """QuPath saves a collection, a list, or a single feature."""
    if isinstance(document, dict) and "features" in document:
        return document["features"]
    features = document if isinstance(document, list) else [document]
    return features if all(isinstance(entry, dict) and "properties" in entry for entry in features) else None


def _build_annotation(
    cell_id: str,
    class_name: str,
    metadata: dict[str, Any] | None,
    export_baseline: ExportBaseline,
    tool: AnnotationTool,
) -> ImportedAnnotation:
    attributes = {name: str(value) for name, value in (metadata or {}).items() if isinstance(value, str | int | float)}
    export_baseline |= baseline.from_text(attributes.get("exported", ""))
    if TYPE_HEAD in attributes:  # the class at export time; `class_name` is the current one
        export_baseline |= ExportBaseline(
            checksums=frozenset({baseline.compute_checksum(TYPE_HEAD, attributes[TYPE_HEAD])})
        )
    return ImportedAnnotation(
        cell_id or attributes.get("cell_id", "").strip()[:_MAX_ID_LENGTH], class_name, attributes, export_baseline, tool
    )


def _parse_feature(feature: _Feature) -> ImportedAnnotation:
    properties = feature.properties or _Properties()
    classification = properties.classification or ""
    class_name = (
        classification if isinstance(classification, str) else classification.name or ": ".join(classification.names)
    )
    cell_id, export_baseline = baseline.from_uuid(str(feature.id))
    return _build_annotation(cell_id, class_name, properties.metadata, export_baseline, AnnotationTool.QUPATH)


def _parse_coco(document: dict[str, Any]) -> Iterator[ImportedAnnotation]:
    names = {entry.id: entry.name for entry in msgspec.convert(document.get("categories"), list[_Category])}
    for annotation in msgspec.convert(document["annotations"], list[_Annotation]):
        if annotation.category_id not in names:
            raise ValueError(f"it has no category {annotation.category_id}")
        yield _build_annotation(
            "", names[annotation.category_id], annotation.attributes, ExportBaseline(), AnnotationTool.CVAT
        )
