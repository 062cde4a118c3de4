"""The reasoning from attributes to a type, and the attributes' probabilities."""

import math

import numpy as np
import pytest
from conftest import read_csv, run_cli
from hypothesis import given
from hypothesis import strategies as st
from reviewer import clear_film_obstacles

import bloodfilm
from bloodfilm.domain.cells import ClassifierOutputs
from bloodfilm.domain.descriptions import describe_attribute
from bloodfilm.domain.vocabulary import ATTRIBUTES, MATURE
from bloodfilm.services.conclusion.specimen import conclude
from bloodfilm.services.review import editing, signing
from bloodfilm.store.store import Store
from bloodfilm.white_cells.reasoning import TypeReasoning, fit_frequencies

attribute_rows = st.fixed_dictionaries({name: st.sampled_from(values) for name, values in ATTRIBUTES.items()})
type_pairs = st.permutations([*MATURE, "blast"]).map(lambda names: names[:2])
EOSINOPHIL_GRANULES = {"granularity": "yes", "granule_type": "round", "granule_colour": "red"}


@given(attribute_rows, type_pairs)
def test_evidence_sums_to_log_likelihood_ratio(attributes, types):
    reasoning = TypeReasoning(*types, attributes)
    scores = reasoning.log_likelihoods
    assert sum(math.log(term.ratio) for term in reasoning.evidence) == pytest.approx(
        scores[types[0]] - scores[types[1]]
    )
    assert scores[reasoning.suggestion] == max(scores.values())


@given(attribute_rows, type_pairs)
def test_sentences_do_not_depend_on_which_type_was_predicted(attributes, types):
    forward = TypeReasoning(*types, attributes)
    backward = TypeReasoning(*types[::-1], attributes)
    assert forward.sentences[2:4] == backward.sentences[2:4][::-1]
    if (strongest := forward.evidence[0]).ratio >= 1.5:
        assert f": {describe_attribute(strongest.attribute, strongest.value)} (" in forward.sentences[2]


def test_corrected_attributes_change_suggestion():
    reasoning = TypeReasoning("neutrophil", "monocyte", {"granule_type": "small", "granule_colour": "pink"})
    assert reasoning.sentences[0] == "The attributes fit neutrophil best."
    corrected = reasoning.with_attributes(granule_type="Round", granule_colour="red")
    assert corrected.sentences[0] == "The attributes disagree: they fit eosinophil better than neutrophil."
    assert "red granules" in corrected.sentences[-1]
    with pytest.raises(bloodfilm.BloodfilmError, match="must be one of"):
        reasoning.with_attributes(granule_type="square")


def test_disagreement_with_blast_is_stated_as_weak_evidence():
    assert "weak evidence" in TypeReasoning("blast", "lymphocyte", EOSINOPHIL_GRANULES).sentences[0]


def test_types_outside_table_are_not_explained():
    assert TypeReasoning("hairy", "lymphocyte", EOSINOPHIL_GRANULES).sentences == ["Runner-up: lymphocyte."]
    assert TypeReasoning("neutrophil", "artefact", EOSINOPHIL_GRANULES).alternative == "eosinophil"


def test_frequencies_are_smoothed_shares():
    table = fit_frequencies([("blast", {"cell_size": "big"})] * 9)
    assert table["blast"]["cell_size"] == {"big": 0.95, "small": 0.05}


def test_concatenation_aligns_attribute_values():
    def build_outputs(values, probabilities):
        return ClassifierOutputs((), np.zeros((1, 0)), np.zeros((1, 2)), values, probabilities)

    parts = [build_outputs({"toxic": names}, {"toxic": np.array([[0.2, 0.8]])}) for names in (("a", "b"), ("b", "c"))]
    outputs = ClassifierOutputs.concatenate([*parts, build_outputs({}, {})])
    assert outputs.attribute_values == {"toxic": ("a", "b", "c")}
    np.testing.assert_equal(outputs.attribute_probabilities["toxic"], [[0.2, 0.8, 0], [0, 0.2, 0.8], [np.nan] * 3])


def test_probabilities_and_reasoning_survive_correction_and_signing(out, tmp_path):
    before = bloodfilm.load(out)
    assert before.attribute_values == ATTRIBUTES
    for name, values in before.attribute_values.items():
        assert np.array(values)[before.attribute_probabilities[name].argmax(axis=1)].tolist() == list(
            before.cells[name]
        )
    cell_id = before.cells["cell_id"][before.cells["cell_type"] == "neutrophil"][0]
    assert before.explain(cell_id).suggestion != "eosinophil"
    with Store(out) as store:
        (specimen,) = store.specimens.list_all()
        editing.correct_cells(store, specimen.id, {cell_id: EOSINOPHIL_GRANULES})
        editing.mark_viewed(store, specimen.id, before.cells["cell_id"].tolist())
        clear_film_obstacles(store, specimen.id)
        signing.sign_specimen(store, specimen.id, "Reviewer", conclude(store, specimen.id).token)
    after = bloodfilm.load(out)
    assert after.explain(cell_id).suggestion == "eosinophil"
    np.testing.assert_equal(after.attribute_probabilities, before.attribute_probabilities)
    run_cli("export", out, "--format", "features", "-o", tmp_path / "features")
    exported = read_csv(tmp_path / "features" / "cell_features.csv")
    column = [float(row["cytoplasm_colour_probability_light_blue"]) for row in exported]
    assert column == pytest.approx(after.attribute_probabilities["cytoplasm_colour"][:, 1], abs=1e-5)
