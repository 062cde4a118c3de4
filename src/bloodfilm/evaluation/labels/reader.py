"""Reading LABELS: a sheet, a directory of class directories, or a reviewed analysis."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from bloodfilm.domain.arrays import IntArray
from bloodfilm.domain.cells import COLUMNS, Cell
from bloodfilm.domain.conclusion import Conclusion
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.observation import ImageKind
from bloodfilm.domain.vocabulary import (
    ATTRIBUTES,
    DROPPED,
    TYPE_HEAD,
    UNIDENTIFIED,
    normalize_name,
    parse_attribute_value,
    parse_class,
)
from bloodfilm.evaluation.labels.examples import (
    Example,
    normalize_columns,
    normalize_split,
    parse_cell_label,
    parse_subtype,
)
from bloodfilm.io.images.discovery import find_image_files
from bloodfilm.io.images.sources import compute_file_digest
from bloodfilm.io.manifest import STORE_NAME
from bloodfilm.io.tables.reader import Table, is_missing, read_table
from bloodfilm.services.conclusion.specimen import conclude_result
from bloodfilm.store.store import Store

MAX_ATTRIBUTE_VALUES = 12  # a further column with more distinct values than this is no attribute
_NO_ATTRIBUTES = frozenset(
    {*COLUMNS, "path", "split", "group", "mask", "dataset", "img_name", "label", "id", "in_queue"}
    | {"note", "notes", "comment", "comments"}
)
_PBC_ARCHIVE = "PBC_dataset_normal_DIB"


def read_label_sheet(path: Path, root: Path | None, split: str | None) -> list[Example]:
    """The rows of one split, or of all. Only their files need to exist."""
    table = read_table(path, "path", normalize_columns)
    root = root or path.resolve().parent
    attributes = [*ATTRIBUTES, *_find_custom_attributes(table)]
    examples = []
    for row in table.rows:
        if split in (None, normalize_split(row.fields.get("split", ""))):
            with table.annotate_errors(row):
                examples.append(_parse_example(row.fields, attributes, root))
    return examples


def _parse_example(fields: dict[str, str], attributes: list[str], root: Path) -> Example:
    return Example(
        name=fields["path"].replace("\\", "/"),
        path=_resolve_path(fields["path"], root),
        labels=_parse_labels(fields, attributes),
        split=normalize_split(fields.get("split", "")),
        group=fields.get("group", ""),
        mask=_resolve_path(fields["mask"], root) if fields.get("mask") else None,
    )


def _find_custom_attributes(table: Table) -> list[str]:
    """Further columns whose few values repeat."""

    def is_attribute(name: str) -> bool:
        values = [normalize_name(row.fields[name]) for row in table.rows if not is_missing(row.fields[name])]
        return 2 <= len(set(values)) <= min(MAX_ATTRIBUTE_VALUES, len(values) // 2)

    extra_columns = (name for name in table.headings if name not in _NO_ATTRIBUTES and not name.endswith("_source"))
    return list(filter(is_attribute, extra_columns))


def _resolve_path(text: str, root: Path) -> Path:
    relative = text.replace("\\", "/")
    if (path := root / relative).is_file():
        return path
    # WBCAtt's paths start at PBC's archive folder, which `bloodfilm data get` calls pbc.
    inside = relative.partition(_PBC_ARCHIVE + "/")[2]
    candidates = (base / directory / inside for base in (root, root.parent) for directory in (_PBC_ARCHIVE, "pbc"))
    if inside and (match := next((candidate for candidate in candidates if candidate.is_file()), None)):
        return match
    raise FileNotFoundError(
        f"no file {path}; paths start at the sheet's folder, or at --root" if text else "it has no path"
    )


def _parse_labels(fields: dict[str, str], attributes: list[str]) -> dict[str, str]:
    given = {name: value for name, value in fields.items() if not is_missing(value)}

    def is_model_labelled(name: str) -> bool:
        return normalize_name(given.get(f"{name}_source", "")) == "model"

    labels = {
        name: parse_attribute_value(name, given[name])
        for name in attributes
        if name in given and not is_model_labelled(name)
    }
    type_text = given.get("cell_type") or given.get("subtype")
    if type_text and not is_model_labelled("label") and not is_model_labelled("cell_type"):
        if "cell_type" not in given and not parse_class(type_text):
            raise ValueError(f"the subtype {type_text[:40]!r} is not built in, so it needs a cell_type")
        labels["cell_type"], subtype = parse_cell_label(type_text)
        labels["subtype"] = parse_subtype(given.get("subtype", ""), labels["cell_type"]) or subtype
    return {name: value for name, value in labels.items() if value}


def read_reviewed_examples(store: Store, specimen_ids: Iterable[str] | None = None) -> Iterator[Example]:
    """Each cell once, with what a person set or confirmed. A signature confirms the type of every cell of its film.

    Args:
        store: The analysis.
        specimen_ids: The specimens to read; by default all.

    Example:
        with Store(Path("out")) as store:
            examples = list(read_reviewed_examples(store))
    """
    for specimen_id in (
        [specimen.id for specimen in store.specimens.list_all()] if specimen_ids is None else specimen_ids
    ):
        if store.signatures.list_by_specimen(specimen_id) or store.edits.list_corrections(specimen_id):
            yield from _read_specimen_examples(store, conclude_result(store, specimen_id))


def _read_specimen_examples(store: Store, conclusion: Conclusion) -> Iterator[Example]:
    window_um = store.models.get_card(conclusion.specimen.model).window_um
    files = {image.image: image.file for image in conclusion.images if image.kind is ImageKind.CROP}
    for cell in conclusion.cells.counted.records():
        if labels := _get_reviewed_labels(cell, conclusion.types_are_signed):
            path = store.files.get(files[cell.image]).path if cell.image in files else ""
            yield Example(
                f"{cell.image} {cell.cell_id}",
                labels,
                Path(path) if path else None,
                stored=store.thumbnails.load_crop(cell.cell_id),
                stored_um=window_um,
                group=cell.specimen,
            )


def _get_reviewed_labels(cell: Cell, is_signed: bool) -> dict[str, str]:
    """Subtypes and attributes count as labels only if a person set them, on a signed film too."""
    if cell.cell_type == DROPPED:
        return {}
    values = {TYPE_HEAD: cell.cell_type, "subtype": cell.subtype, **cell.attributes}
    reviewed_names = (TYPE_HEAD, *cell.set_by_reviewer) if is_signed else cell.set_by_reviewer
    return {name: values[name] for name in reviewed_names if values[name] not in ("", UNIDENTIFIED)}


__all__ = [
    "assign_folds",
    "compute_content_keys",
    "drop_test_split",
    "find_leakage",
    "read_examples",
    "read_reviewed_examples",
]

_SPLITS = ("train", "val", "test")
_WRAPPERS = ("PBC_dataset_normal_DIB", "Signed slides")


def _read_class_directories(directory: Path) -> Iterator[Example]:
    """A file's class is the first directory below any split or patient directory, and its subtype the next."""
    entries = []
    for path in map(Path, find_image_files(str(directory))):
        *directories, _ = parts = path.relative_to(directory).parts
        split = next((name for name in map(normalize_split, directories) if name in _SPLITS), "")
        group = next((name for name in directories if re.fullmatch(r"patient[ _-]?\w+", name, re.IGNORECASE)), "")
        classes = [
            name for name in directories if name != group and normalize_split(name) != split and name not in _WRAPPERS
        ]
        if classes and normalize_name(classes[0]):
            labels = dict(zip(("cell_type", "subtype"), parse_cell_label(classes[0], path.name), strict=True))
            example = Example("/".join(parts), labels, path, split=split, group=group)
            entries.append((example, parse_subtype(classes[1], example.cell_type) if classes[1:] else ""))
    type_counts = Counter(name for _, name in {(example.cell_type, name) for example, name in entries})
    for example, name in entries:
        # A name with a digit, or one that several types have, is that of a slide or a batch.
        is_subtype = type_counts[name] == 1 and not re.search(r"\d", name)
        subtype = example.labels["subtype"] or (name if is_subtype else "")
        yield replace(example, labels={TYPE_HEAD: example.cell_type} | ({"subtype": subtype} if subtype else {}))


def read_examples(source: Path, root: Path | None = None, split: str | None = None) -> list[Example]:
    """Read labelled cells.

    Args:
        source: A CSV or xlsx sheet, a folder of class folders, or the folder of a reviewed analysis.
        root: Where a sheet's paths start; by default, at the sheet.
        split: Only the examples of this split; by default all.

    Example:
        read(Path("crops/labels.csv"), split="test")
    """
    split = None if split is None else normalize_split(split)
    if source.is_file():
        examples = read_label_sheet(source, root, split)
        hint = "no row has a type or an attribute"
    elif (source / STORE_NAME).is_file():
        with Store(source) as store:
            examples = list(read_reviewed_examples(store))
        hint = "sign a film, or confirm or correct some cells, with `bloodfilm review` first"
    elif source.is_dir():
        examples = list(_read_class_directories(source))
        hint = "put the images in a folder per class, or give a CSV"
    else:
        raise BloodfilmError(f"no such file or folder: {source}")
    examples = [example for example in examples if example.labels and split in (None, example.split)]
    if not examples:
        raise BloodfilmError(
            f"no labelled cells in {source}: " + (hint if split is None else f"it has no split {split!r}")
        )
    return examples


def drop_test_split(examples: list[Example]) -> list[Example]:
    """The examples outside the test split; raises if there are none."""
    if not (remaining := [example for example in examples if example.split != "test"]):
        raise BloodfilmError("every labelled cell is in the test split, which is never learnt from")
    return remaining


def compute_content_keys(examples: list[Example]) -> list[str]:
    """One key per example, equal for identical images."""
    return [
        compute_file_digest(str(example.path)) if example.path and not example.stored else example.name
        for example in examples
    ]


def find_leakage(examples: list[Example]) -> list[str]:
    """Warnings of identical images and of groups that cross splits, both of which inflate a test score."""
    by_content: dict[str, list[Example]] = {}
    splits: dict[str, set[str]] = {}
    for content, example in zip(compute_content_keys(examples), examples, strict=True):
        by_content.setdefault(content, []).append(example)
        splits.setdefault(example.group, set()).add(example.split)
    duplicate_sets = [members for members in by_content.values() if len(members) > 1]
    kinds = {
        "sets of identical images": duplicate_sets,
        "of those cross splits": [
            members for members in duplicate_sets if len({example.split for example in members}) > 1
        ],
        "of those have different types": [
            members for members in duplicate_sets if len({example.cell_type for example in members}) > 1
        ],
    }
    warnings = [
        f"Duplicates: {len(sets)} {what}, such as {sets[0][0].name} and {sets[0][1].name}"
        for what, sets in kinds.items()
        if sets
    ]
    if crossing := [group for group, names in splits.items() if group and len(names) > 1]:
        warnings.append(
            f"Groups that cross splits: {', '.join(crossing[:5])}"
            + (f" and {len(crossing) - 5} more" if crossing[5:] else "")
        )
    return warnings


def assign_folds(examples: list[Example], fold_count: int, keys: list | None = None) -> IntArray:
    """A fold per example, spread over the types: by group where there are enough groups.

    Examples with the same key share a fold; by default those are identical images.
    """
    groups = [example.group for example in examples]
    units = groups if len(set(groups)) >= fold_count and "" not in groups else keys or compute_content_keys(examples)
    order = np.random.default_rng(0).permutation(len(examples)).tolist()
    fold: dict[object, int] = {}
    for row in sorted(order, key=lambda row: examples[row].cell_type):
        fold.setdefault(units[row], len(fold) % fold_count)
    return np.array([fold[unit] for unit in units])
