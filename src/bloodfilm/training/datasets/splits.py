"""The fixed splits of the public single-cell sets, rebuilt from their files."""

import csv
import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path

from bloodfilm.domain.errors import UnreadableImageError
from bloodfilm.domain.vocabulary import OTHER, TYPES
from bloodfilm.evaluation.labels import examples, fields
from bloodfilm.io.images import photo
from bloodfilm.io.images.discovery import find_image_files
from bloodfilm.reporting.tables import write_csv

Split = Callable[[Path], str]
_ZHENG_TYPES = ("neutrophil", "lymphocyte", "monocyte", "eosinophil", "basophil")
_JHU_OTHERS = ("plasma_cell", "promonocyte")
_ONLY_IN_TEST = ("ABE", "FGC", "HAC", "LYI", "OTH", "PLM")  # the marrow set's rare classes


def compute_bucket(key: str) -> int:
    return int(hashlib.sha256(key.encode()).hexdigest(), 16) % 100


def _split_by_bucket(key: str, train: int) -> str:
    return "train" if compute_bucket(key) < train else "val" if compute_bucket(key) < train + 10 else "test"


def get_red_cell_split(key: str) -> str:
    """The split of a Chula field, by its file's hex MD5, or of an NIH malaria patient such as `C100`."""
    return _split_by_bucket(key, 70)


def _compute_md5(path: Path) -> str:
    return hashlib.md5(path.read_bytes(), usedforsecurity=False).hexdigest()


def _read_rows(path: Path) -> list[list[str]]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.reader(file))[1:]


def _load_pbc_split(data_directory: Path) -> Split:
    given = {
        row[0]: name
        for name in ("train", "val", "test")
        for row in _read_rows(data_directory / "wbcatt" / f"pbc_attr_v1_{name}.csv")
    }
    return lambda path: given.get(path.name) or _split_by_bucket(_compute_md5(path), 60)


def _load_bccd_split(data_directory: Path) -> Split:
    lists = data_directory / "bccd" / "ImageSets" / "Main"
    given = {field: name for name in ("train", "val", "test") for field in (lists / f"{name}.txt").read_text().split()}
    return lambda path: given.get(path.stem.rpartition("_")[0], "train")


def _get_raabin_split(path: Path) -> str:
    return (
        "test" if path.parts[-3] == "TestA" else "val" if compute_bucket(path.name.rpartition("_")[0]) < 10 else "train"
    )


def _split_by_name(path: Path) -> str:
    return "test" if path.parent.name in _ONLY_IN_TEST else _split_by_bucket(path.name, 70)


def _iter_jhu_rows(data_directory: Path) -> Iterator[tuple]:
    """Without truncated files, and without images that stand under two labels."""
    rows: dict[str, list[tuple]] = {}
    for path in map(Path, find_image_files(str(data_directory / "jhu"))):
        patient = path.parts[-3]
        name, subtype = examples.parse_cell_label(path.parent.name)
        name, subtype = (OTHER, name) if name in _JHU_OTHERS else (name, subtype)
        split = "test" if patient[-1] in "258" else "val" if patient[-1] == "0" else "train"
        try:
            photo.read_photo(path)
        except UnreadableImageError:
            continue
        if name in (*TYPES, OTHER):
            rows.setdefault(_compute_md5(path), []).append(("jhu", path, split, name, subtype, patient))
    return (row for duplicates in rows.values() if len({row[3:5] for row in duplicates}) == 1 for row in duplicates)


def _iter_rows(data_directory: Path) -> Iterator[tuple]:
    def iter_class_rows(name: str, directory: str, split: Split) -> Iterator[tuple]:
        for path in map(Path, find_image_files(str(data_directory / directory))):
            rare = name == "munich" and path.parent.name not in ("MYO", "NGS")
            labels = examples.parse_cell_label(path.parent.name, path.name)
            yield "munich_rare" if rare else name, path, "test" if rare else split(path), *labels, ""

    if (data_directory / "pbc").is_dir() and (data_directory / "wbcatt").is_dir():
        yield from iter_class_rows("pbc", "pbc", _load_pbc_split(data_directory))
    if (data_directory / "bccd_cells").is_dir() and (data_directory / "bccd").is_dir():
        yield from iter_class_rows("bccd", "bccd_cells", _load_bccd_split(data_directory))
    for name, split in (("raabin", _get_raabin_split), ("munich", _split_by_name), ("mll_marrow", _split_by_name)):
        yield from iter_class_rows(name, name, split) if (data_directory / name).is_dir() else ()
    yield from _iter_jhu_rows(data_directory) if (data_directory / "jhu").is_dir() else ()
    for path in sorted(data_directory.glob("bcisc/sub-images/images/*.jpg")):
        name, field, _ = path.stem.split("_")
        yield "bcisc", path, fields.get_bcisc_split(int(field.split("-")[0])), *examples.parse_cell_label(name), ""
    for table in sorted(data_directory.glob("zheng/*.csv")):
        for number, code, *_ in _read_rows(table):
            yield (
                f"zheng_{table.stem}",
                table.with_suffix("") / f"{int(number):03}.bmp",
                "test",
                _ZHENG_TYPES[int(code) - 1],
                "",
                "",
            )


def write_cell_table(data_directory: Path) -> int:
    """Write DATA/cells.csv for the sets that are there. Returns the number of cells."""
    rows = [
        (name, path.relative_to(data_directory).as_posix(), *rest) for name, path, *rest in _iter_rows(data_directory)
    ]
    write_csv(data_directory / "cells.csv", ("dataset", "path", "split", "cell_type", "subtype", "group"), rows)
    return len(rows)
