"""Packed red-cell records are read by the field names and labels that are stored beside them."""

import json

import numpy as np
import pytest

from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.objects import ContentClass, DetectionOrigin
from bloodfilm.domain.red_cell_report import RED_CELL_FINDINGS
from bloodfilm.store import objects
from bloodfilm.store.database import Database

FIELDS = [("shapes", "<f4", (2,)), ("retired", "u1", ()), ("origin", "u1", ()), ("contents", "<f2", (2,))]
LABELS = {"shapes": ["normal", "teardrop"], "origin": ["platelet", "red_cell"], "contents": ["dirt", "red_cell"]}
PACKED = np.array([((0.25, 0.75), 9, 0, (0.125, 0.875))], FIELDS).tobytes()


def load_records(packed, labels):
    database = Database(None)
    database.query("PRAGMA foreign_keys = OFF")
    database.execute("INSERT INTO objects VALUES (1, ?, ?)", packed, json.dumps({"fields": FIELDS, "labels": labels}))
    return objects.load(database, {"image": 1}).records


def test_records_of_another_layout_keep_their_meaning():
    (record,) = load_records(PACKED, LABELS)
    shapes = dict(zip(RED_CELL_FINDINGS, record["shapes"].tolist(), strict=True))
    assert {name: value for name, value in shapes.items() if value} == {"normal": 0.25, "teardrop": 0.75}
    assert record["origin"] == DetectionOrigin.PLATELET
    assert record["contents"][[ContentClass.RED_CELL, ContentClass.DIRT]].tolist() == [0.875, 0.125]


def test_unknown_label_raises_error():
    with pytest.raises(BloodfilmError, match="unknown shapes label 'star'"):
        load_records(PACKED, LABELS | {"shapes": ["normal", "star"]})


def test_truncated_records_raise_error():
    with pytest.raises(BloodfilmError, match="is damaged"):
        load_records(PACKED[:-1], LABELS)
