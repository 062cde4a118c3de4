"""Attribute labels from written rules and measurements, refined by however many labelled cells there are."""

import numpy as np
from scipy.special import expit, softmax

from bloodfilm.domain.vocabulary import MEASUREMENTS
from bloodfilm.training import attribute_features
from bloodfilm.training.crops import TrainingCrop
from bloodfilm.training.knowledge_files import AttributeRule, Rules
from bloodfilm.training.subtypes import Heads
from bloodfilm.white_cells.head_training import fit_correction

RULE_ERROR_RATE = 0.06  # how often a rule is expected to fail
SOFTNESS = 0.25  # of a limit, in standard deviations of its measurement
PENALTY = 1.5
MIN_RULE_WEIGHT = 0.6  # the weight of the rules once there are many labels
UNRELATED_FEATURE_WEIGHT = 0.25  # the weight of cues that should not bear on an attribute
Columns = dict[str, np.ndarray]  # each with a row per cell


def apply_rules(
    rules: list[AttributeRule], values: list[str], measured: Columns, spreads: dict[str, float]
) -> np.ndarray:
    """(n, values) probabilities. A measurement near a limit, or missing, splits between two rules."""
    count = len(next(iter(measured.values())))
    probabilities = np.zeros((count, len(values)))
    undecided = np.ones(count)
    for rule in rules:
        holds = undecided.copy()
        for limit in rule.limits:
            excess = (measured[limit.measurement] - limit.threshold) / (SOFTNESS * spreads[limit.measurement])
            holds *= expit(np.nan_to_num(excess if limit.over else -excess))
        probabilities[:, values.index(rule.value)] += holds
        undecided -= holds
    return probabilities


def _compute_rule_logits(crops: list[TrainingCrop], types: np.ndarray, rules: Rules, attributes: Heads) -> Columns:
    measured = {name: np.array([crop.measurements[name] for crop in crops], float) for name in MEASUREMENTS}
    spreads = {
        name: float(np.ma.filled(np.ma.masked_invalid(column).std(), 1)) + 1e-6 for name, column in measured.items()
    }
    logits = {}
    for attribute, values in attributes.items():
        prior = np.full((len(crops), len(values)), 1 / len(values))
        for cell_type in np.unique(types):
            if written := rules[cell_type].get(attribute):
                prior[types == cell_type] = apply_rules(written, values, measured, spreads)[types == cell_type]
        logits[attribute] = np.log((1 - RULE_ERROR_RATE) * prior + RULE_ERROR_RATE / len(values))
    return logits


def _standardize(table: np.ndarray) -> np.ndarray:
    known = np.ma.masked_invalid(table)
    return np.clip(((known - known.mean(axis=0)) / (known.std(axis=0) + 1e-6)).filled(0), -3, 3)


def _compute_standardized_groups(crops: list[TrainingCrop]) -> Columns:
    per_cell = [attribute_features.compute_feature_groups(crop) for crop in crops]
    return {group: _standardize(np.array([cell[group] for cell in per_cell])) for group in per_cell[0]}


def _build_features(attribute: str, groups: Columns, types: np.ndarray) -> np.ndarray:
    """The type, the features, and their interactions. Features on a larger scale are penalised less."""
    relevant = attribute_features.FEATURE_GROUPS_BY_ATTRIBUTE.get(attribute, groups)
    weighted = np.hstack(
        [scores * (1 if group in relevant else UNRELATED_FEATURE_WEIGHT) for group, scores in groups.items()]
    )
    is_type = types[:, None] == np.unique(types)
    within_type = weighted - is_type @ (is_type.T @ weighted / is_type.sum(axis=0)[:, None])
    per_type = (is_type[..., None] * within_type[:, None]).reshape(len(types), -1)
    return np.hstack([1.5 * is_type, np.ones((len(types), 1)), 0.6 * weighted, 0.5 * per_type])


def _correct_probabilities(logits: np.ndarray, features: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Probabilities: a labelled cell's label, and for the rest the rules as the labelled cells correct them."""
    labelled = actual >= 0
    one_hot = np.eye(logits.shape[1])[actual[labelled]]
    if labelled.any():
        logits = logits * max(MIN_RULE_WEIGHT, 1 - labelled.sum() / 200)
        correction = fit_correction(logits[labelled], features[labelled], one_hot, np.ones(len(one_hot)), PENALTY)
        logits = logits + features @ correction
    probabilities = softmax(logits, axis=1)
    probabilities[labelled] = one_hot
    return probabilities


def compute_soft_labels(crops: list[TrainingCrop], rules: Rules, attributes: Heads, targets: np.ndarray) -> np.ndarray:
    """(n, all values) probabilities for the attributes. `targets` has -1 where a cell has no label."""
    types = np.array([crop.example.cell_type for crop in crops])
    groups = _compute_standardized_groups(crops)
    logits = _compute_rule_logits(crops, types, rules, attributes)
    probabilities = [
        _correct_probabilities(logits[attribute], _build_features(attribute, groups, types), actual)
        for attribute, actual in zip(attributes, targets.T, strict=True)
    ]
    return np.hstack(probabilities).astype(np.float32)
