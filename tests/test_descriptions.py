"""A cell's sentence agrees with its type, subtype and measurements."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bloodfilm.domain.descriptions import describe_morphology
from bloodfilm.domain.vocabulary import ATTRIBUTES, PARENTS, TYPES

SEGMENTED = {"cell_type": "neutrophil", "subtype": "segmented"}
BAND = {"cell_type": "neutrophil", "subtype": "band"}
GRANULES = {"granularity": "yes", "granule_type": "round", "granule_colour": "red"}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (SEGMENTED | {"nucleus_shape": "unsegmented-band", "lobes": 3.0}, "Cell with a nucleus of 3 lobes."),
        (SEGMENTED | {"nucleus_shape": "unsegmented-band", "lobes": 1.0}, ""),
        (SEGMENTED | {"nucleus_shape": "segmented-bilobed", "lobes": 4.0}, "Cell with a nucleus of 4 lobes."),
        (BAND | {"nucleus_shape": "segmented-bilobed", "lobes": 1.0}, "Cell with a band-shaped nucleus."),
        (GRANULES | {"cell_type": "eosinophil"}, "Cell with round red granules."),
        (GRANULES | {"cell_type": "neutrophil"}, "Cell with some granules."),
        (GRANULES | {"cell_type": "erythroblast"}, ""),
        (GRANULES | {"cell_type": "platelet"}, ""),
        ({"cell_type": "neutrophil", "granularity": "no"}, "Cell with no granules."),
        ({"cell_size": "small", "diameter_um": 17.0, "cytoplasm_vacuole": "yes"}, "Cell (17 µm) with vacuoles."),
        ({"cell_size": "small", "reason": "cut by the edge", "cytoplasm_vacuole": "yes"}, "Cell with vacuoles."),
        ({"cell_type": "blast", "chromatin_density": "densely"}, ""),
        (
            {"cell_type": "blast", "chromatin_density": "densely", "set_by_reviewer": "chromatin_density"},
            "Cell with dense chromatin.",
        ),
    ],
)
def test_contradicted_attribute_is_omitted(row, expected):
    assert describe_morphology(row) == expected


@given(
    st.fixed_dictionaries({name: st.sampled_from(values) for name, values in ATTRIBUTES.items()}),
    st.sampled_from([*TYPES, *PARENTS]),
    st.integers(1, 5),
)
def test_no_sentence_names_a_nucleus_that_the_cell_cannot_have(attributes, name, lobes):
    text = describe_morphology(attributes | {"cell_type": PARENTS.get(name, name), "subtype": name, "lobes": lobes})
    if "lobe" in text:
        assert lobes > 1
        assert name in ("neutrophil", "segmented", "eosinophil", "basophil")
    if "band-shaped" in text:
        assert lobes == 1
        assert name != "segmented"
