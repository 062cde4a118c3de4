"""Corrections that come back from QuPath and CVAT."""

import contextlib
import copy
import gzip
import io
import json
import zipfile

import pytest
from conftest import read_csv, run_cli
from exchange import (
    copy_two_film_analysis,
    correct_cell,
    export_format,
    get_conclusion,
    list_cells,
    load_json,
    open_amendment,
    sign_specimen,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from bloodfilm import BloodfilmError
from bloodfilm.domain.vocabulary import PARENTS, TYPES
from bloodfilm.interchange.annotations import annotation_import, baseline
from bloodfilm.services.delivery.annotation_changes import ClassNameResolver, describe_invalid_class
from bloodfilm.services.delivery.importing import import_corrections
from bloodfilm.services.delivery.publishing import publish
from bloodfilm.services.review import editing, lab_settings, signing
from bloodfilm.store.store import Store


@pytest.fixture
def store(tmp_path_factory):
    with Store(copy_two_film_analysis(tmp_path_factory)) as store:
        yield store


class Qupath:
    """An export of p1, as QuPath holds and saves it."""

    def __init__(self, store):
        self.objects = load_json(export_format(store, "geojson") / "p1" / "IMG_1.geojson")["features"]
        self.document = {"type": "FeatureCollection", "features": self.objects}
        self.store = store

    def classify(self, index, name):
        names = [part.strip() for part in name.split(":")]
        self.objects[index]["properties"]["classification"] = {"names": names} if names[1:] else {"name": name}

    def get_attributes(self, index):
        return self.objects[index]["properties"]["metadata"]

    def save(self):
        (path := self.store.directory.parent / "saved.json").write_text(json.dumps(self.document))
        return path

    def run_import(self, **options):
        return import_corrections(self.store, [self.save()], **options)


class OlderQupath(Qupath):
    """Version 0.5 keeps no metadata on a cell."""

    def __init__(self, store):
        super().__init__(store)
        for feature in self.objects:
            del feature["properties"]["metadata"]


class Cvat(Qupath):
    def __init__(self, store):
        self.document = load_json(export_format(store, "coco") / "coco.json")
        self.objects = self.document["annotations"]
        cell_ids = {cell.cell_id for cell in list_cells(store)}
        self.objects.sort(key=lambda annotation: annotation["attributes"]["cell_id"] not in cell_ids)
        self.store = store

    def classify(self, index, name):
        self.objects[index]["category_id"] = number = len(self.document["categories"]) + 1
        self.document["categories"].append({"id": number, "name": name})

    def get_attributes(self, index):
        return self.objects[index]["attributes"]


class CvatWithIdsAlone(Cvat):
    def __init__(self, store):
        super().__init__(store)
        for annotation in self.objects:
            annotation["attributes"] = {"cell_id": annotation["attributes"]["cell_id"], "occluded": False}


TOOLS = [Qupath, OlderQupath, Cvat, CvatWithIdsAlone]


def list_types(store):
    return [cell.cell_type for cell in list_cells(store)]


def create_zip(**members):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return content.getvalue()


CHANGES = st.sampled_from(
    [{"cell_type": name} for name in ("blast", "band", "neutrophil", "platelet", "dropped", "unidentified", "cd:4*")]
    + [{"cytoplasm_vacuole": "yes"}, {"cytoplasm_vacuole": "no"}, None]
)
EDITS = st.lists(st.tuples(st.integers(0, 3), CHANGES), max_size=4)


@settings(max_examples=8)
@pytest.mark.parametrize("tool", TOOLS)
@given(before=EDITS, after=EDITS)
def test_export_then_import_changes_nothing(tool, tmp_path_factory, before, after):
    idempotency_keys = []

    def edit(steps):
        for index, changes in steps:
            if changes:
                idempotency_keys.append(f"request {len(idempotency_keys)}")
                correct_cell(store, original_cells[index], idempotency_keys[-1], **changes)
            elif idempotency_keys:
                editing.undo_edit(
                    store, store.specimens.find_by_name("p1").id, idempotency_keys[index % len(idempotency_keys)]
                )

    with Store(copy_two_film_analysis(tmp_path_factory)) as store:
        original_cells = list_cells(store)
        lab_settings.add_class(store, "cd:4*", True)
        edit(before)
        tool_session = tool(store)
        edit(after)
        state = store.edits.get_latest_id(), store.lab.get_counting()
        summary = tool_session.run_import()
        assert (store.edits.get_latest_id(), store.lab.get_counting(), summary.problems) == (*state, [])


@pytest.mark.parametrize("tool", TOOLS)
def test_stale_correction_is_rejected_and_named(tool, store):
    original = list_types(store)
    tool_session = tool(store)
    tool_session.classify(0, "Blast cell")
    tool_session.classify(1, "Basophils")
    correct_cell(store, list_cells(store)[1], cell_type="eosinophil")
    summary = tool_session.run_import()
    assert list_types(store) == ["blast", "eosinophil", *original[2:]]
    assert f"{original[0]} to blast (1 cell)" in "".join(summary.format_lines())
    assert [change.value for change in summary.stale] == ["basophil"]
    assert f"p1, {list_cells(store)[1].cell_id}: cell_type stays eosinophil, not basophil" in "".join(
        summary.format_lines()
    )
    correct_cell(store, list_cells(store)[0], cell_type=original[0])
    assert not tool_session.run_import().applied


@pytest.mark.parametrize("tool", TOOLS[:3])
def test_newer_file_is_applied_and_older_copy_is_not(tool, store):
    correct_cell(store, list_cells(store)[0], cell_type="eosinophil")
    tool_session = tool(store)
    for name, expected in (("blast", "blast"), ("basophil", "basophil"), ("blast", "basophil")):
        tool_session.classify(0, name)
        tool_session.run_import()
        assert list_types(store)[0] == expected


@pytest.mark.parametrize("tool", [Qupath, Cvat])
def test_attributes_are_imported_independently(tool, store):
    first = list_cells(store)[0]
    correct_cell(store, first, cytoplasm_vacuole="no", cell_size="big")
    tool_session = tool(store)
    correct_cell(store, first, cell_type="blast", cell_size="small")
    tool_session.get_attributes(0)["cytoplasm_vacuole"] = True
    tool_session.get_attributes(1)["cytoplasm_colour"] = "green"
    assert "cytoplasm_colour is 'green'" in tool_session.run_import().problems[0]
    first = list_cells(store)[0]
    assert (first.cell_type, first.attributes["cytoplasm_vacuole"], first.attributes["cell_size"]) == (
        "blast",
        "yes",
        "small",
    )


@pytest.mark.parametrize("tool", [OlderQupath, Cvat])
def test_class_name_variants_are_resolved(tool, store):
    sign_specimen(store)
    tool_session = tool(store)
    for index, name in enumerate(("Ignore*", "Other", "neutrophil: band", "Blast cell")):
        tool_session.classify(index, name)
    printed = run_cli("import", store.directory, tool_session.save(), "--amend", "Second opinion")
    sign_specimen(store)
    publish(store)
    assert all(words in printed for words in ("4 cells", "other is not counted as a white cell", "signed again: p1"))
    rows = read_csv(store.directory / "cells.csv")[:4]
    assert [row["cell_type"] for row in rows] == ["dropped", "other", "neutrophil", "blast"]
    count = get_conclusion(store).report.differential
    assert (rows[2]["subtype"], count.white_cells, count.blast_alert) == ("band", 2, True)


@pytest.mark.parametrize("tool", [Qupath, Cvat])
def test_sealed_specimen_changes_only_with_amend_reason(tool, store):
    sign_specimen(store)
    expected = list_types(store)
    tool_session = tool(store)
    assert not tool_session.run_import(amend="Nothing to change").amended_names
    tool_session.classify(0, "blast")
    tool_session.classify(1, "Hairy cell")
    assert "Signed, and not changed: p1" in run_cli("import", store.directory, tool_session.save(), code=1)
    assert (get_conclusion(store).specimen.sealed, list_types(store), store.lab.get_counting().classes) == (
        True,
        expected,
        {},
    )
    run_cli("import", store.directory, tool_session.save(), "--amend", "Second opinion")
    assert (get_conclusion(store).amendment.reason, list_types(store)[:2]) == (
        "Second opinion",
        ["blast", "hairy_cell"],
    )
    assert [row["cell_type"] for row in read_csv(store.directory / "cells.csv")[:4]] == expected


def test_edit_in_open_amendment_makes_import_stale_until_discarded(store):
    sign_specimen(store)
    open_amendment(store)
    correct_cell(store, list_cells(store)[0], cell_type="blast")
    tool_session = Qupath(store)
    tool_session.classify(0, "basophil")
    assert (len(tool_session.run_import().stale), list_types(store)[0]) == (1, "blast")
    signing.discard_amendment(store, get_conclusion(store).specimen.id)
    tool_session.run_import(amend="Second opinion")
    assert list_types(store)[0] == "basophil"


def test_unknown_class_is_white_only_with_option(store):
    tool_session = Cvat(store)
    tool_session.classify(0, "Hairy cell")
    tool_session.classify(1, "Blast?")
    assert "is like blast" in run_cli("import", store.directory, tool_session.save(), code=1)
    assert store.lab.get_counting().classes == {"hairy_cell": False}
    run_cli("import", store.directory, tool_session.save(), "--white", "Hairy cell", "--white", "Blast?")
    assert store.lab.get_counting().classes == {"hairy_cell": True, "blast?": True}
    assert list_types(store)[:2] == ["hairy_cell", "blast?"]


@pytest.mark.parametrize("text", ["Blast*", "blastt", "?blast", "AML blasts", "neutrofil", "toxic neutrophil", "a\0\1"])
def test_name_similar_to_type_is_rejected(text):
    assert describe_invalid_class(ClassNameResolver([]).resolve_name(text))
    assert ClassNameResolver([]).resolve_name(text) != "dropped"


def test_type_checksums_are_unique():
    names = [*TYPES, *PARENTS, "unidentified", "dropped", "other"]
    assert len({baseline.compute_checksum("cell_type", name) for name in names}) == len(names)


def test_new_and_duplicated_annotations_are_rejected(store):
    tool_session = Cvat(store)
    tool_session.objects += [copy.deepcopy(tool_session.objects[0]), {"category_id": 1}]
    tool_session.classify(-2, "blast")
    summary = tool_session.run_import()
    assert (summary.applied, sorted(summary.rejections.values())) == ([], [1, 2])
    tool_session.objects[:-1] = []
    with pytest.raises(BloodfilmError, match="nothing to import"):
        tool_session.run_import()


@pytest.mark.parametrize(
    ("tool", "pack"),
    [
        (
            Cvat,
            lambda data: create_zip(**{"annotations/instances_default.json": data, "images/default/a.jpg": b"\xff"}),
        ),
        (Qupath, lambda data: create_zip(**{"a.geojson": data, "__MACOSX/._a.geojson": b"\0", "about.json": b"{}"})),
        (Qupath, gzip.compress),
        (Qupath, lambda data: b"\xef\xbb\xbf" + json.dumps(json.loads(data)["features"]).encode()),
    ],
)
def test_compressed_and_archived_files_are_imported(tool, pack, store):
    tool_session = tool(store)
    tool_session.classify(0, "blast")
    path = tool_session.save()
    path.write_bytes(pack(path.read_bytes()))
    assert len(import_corrections(store, [path]).applied) == 1


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"[1", "neither"),
        (b"\xff" * 5000, "neither"),
        (b"[" * 5000, "neither"),
        (create_zip(a="")[:-8], "cut short"),
        (create_zip(**{"annotations.xml": ""}), "as COCO"),
        (create_zip(**{"a.json": b" " * (2 << 20)}), "limit of 1 MB"),
        (gzip.compress(b" " * (2 << 20)), "limit of 1 MB"),
    ],
    ids=range(7),
)
def test_invalid_file_raises_short_error(content, expected_message, tmp_path, monkeypatch):
    monkeypatch.setattr(annotation_import, "MAX_MEGABYTES", 1)
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(BloodfilmError, match=expected_message) as raised:
        annotation_import.read_annotations(tmp_path / "a")
    assert len(str(raised.value)) < 300


KEYS = ["features", "properties", "classification", "metadata", "name", "names", "id", "annotations", "categories"]
JSON = st.recursive(
    st.sampled_from([None, 1, 1.5, "a", "\ud800", True]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=150)
@given(
    JSON,
    st.sampled_from([bytes, gzip.compress, lambda data: create_zip(**{"a.json": data})]),
    st.binary(max_size=2),
    st.integers(0, 300),
)
def test_arbitrary_file_parses_or_raises_user_error(tmp_path_factory, document, pack, damage, index):
    content = bytearray(pack(json.dumps(document).encode()))
    index %= len(content)
    content[index : index + len(damage)] = damage
    (path := tmp_path_factory.getbasetemp() / "damaged").write_bytes(content)
    with contextlib.suppress(BloodfilmError):
        assert all(
            isinstance(entry.class_name, str)
            for objects in annotation_import.read_annotations(path)
            for entry in objects
        )
