"""Shared helpers for the tests of exports, imports, reports and validation."""

import functools
import json
import shutil
import time
from contextlib import contextmanager
from dataclasses import replace

import pytest
from conftest import run_cli, save_image
from reviewer import clear_film_obstacles

from bloodfilm import synthetic
from bloodfilm.domain.edits import EditContext
from bloodfilm.services.conclusion.specimen import conclude
from bloodfilm.services.delivery.exporting import export
from bloodfilm.services.review import editing, signing

DETAILS = """specimen,patient_id,patient_name,accession,collected,birth_date,sex,wbc,rbc
p1,MRN-0048213,"Quimby, Zoë",AC77120,2024-03-25T10:30+01:00,1980-04-23,female,7.5,4.2
"""
TYPES = ["neutrophil", "lymphocyte", "neutrophil", "monocyte"]


@functools.cache
def draw_film(seed):
    return synthetic.generate_film((90, 70), types=TYPES, seed=seed)


@functools.cache
def _analyze_films(base):
    directory = base / "exchange"
    for seed, name in enumerate(("p1", "p2"), 1):
        save_image(draw_film(seed).pixels, directory / name / "IMG_1.jpg", quality=95)
    (directory / "details.csv").write_text(DETAILS, encoding="utf-8")
    run_cli(
        "analyze", directory / "p1", directory / "p2", "-o", directory / "out", "--details", directory / "details.csv"
    )
    return directory / "out"


def copy_two_film_analysis(tmp_path_factory):
    """A fresh copy of an analysis of p1, who has details, and p2. Each has an IMG_1.jpg with four white cells."""
    return shutil.copytree(_analyze_films(tmp_path_factory.getbasetemp()), tmp_path_factory.mktemp("films") / "out")


def get_conclusion(store, name="p1"):
    return conclude(store, store.specimens.find_by_name(name).id)


def list_cells(store, name="p1"):
    return list(get_conclusion(store, name).cells.records())


def correct_cell(store, cell, idempotency_key=None, **columns):
    editing.correct_cells(
        store, store.specimens.find_by_name(cell.specimen).id, {cell.cell_id: columns}, EditContext(idempotency_key)
    )


def sign_specimen(store, name="p1", signer="A. Reviewer"):
    conclusion = get_conclusion(store, name)
    specimen_id = conclusion.specimen.id
    editing.mark_viewed(store, specimen_id, conclusion.cells["cell_id"])
    if undecided := signing.list_undecided_blasts(conclusion):
        editing.correct_cells(store, specimen_id, {cell_id: {"cell_type": "lymphocyte"} for cell_id in undecided})
    clear_film_obstacles(store, specimen_id)
    signing.sign_specimen(store, specimen_id, signer, get_conclusion(store, name).token)


def open_amendment(store, reason="Second look", name="p1"):
    signing.open_amendment(store, store.specimens.find_by_name(name).id, reason)


def amend_details(store, reason="Wrong details", **fields):
    open_amendment(store, reason)
    conclusion = get_conclusion(store)
    editing.set_details(store, conclusion.specimen.id, replace(conclusion.report.details, **fields))
    sign_specimen(store)


def read_files(directory):
    paths = (path for path in directory.rglob("[!.]*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


@contextmanager
def use_time_zone(zone):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", zone)
        time.tzset()
        try:
            yield
        finally:
            patch.undo()
            time.tzset()


def export_format(store, name, directory=None, keep_names=None):
    directory = store.directory.parent / (directory or name)
    export(store, name, directory, keep_names=keep_names)
    return directory


def load_json(path):
    return json.loads(path.read_bytes())
