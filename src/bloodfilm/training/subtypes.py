"""Subtypes are learnt as classes of their own, the fine classes, so that no method needs to know of them."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from bloodfilm.domain.vocabulary import SUBTYPES, TYPE_HEAD, get_subtype_head
from bloodfilm.evaluation.labels.examples import Example

_SEPARATOR = "\n"  # in no label
Heads = dict[str, list[str]]


class FineClass(NamedTuple):
    cell_type: str
    subtype: str

    @classmethod
    def from_label(cls, label: str) -> FineClass:
        cell_type, _, subtype = label.partition(_SEPARATOR)
        return cls(cell_type, subtype)

    @property
    def label(self) -> str:
        return _SEPARATOR.join(self)


def _find_divided_types(classes: set[FineClass]) -> Heads:
    """The types with two or more subtypes. An empty subtype is unknown, unless the vocabulary lists it."""
    subtypes: Heads = {}
    for cell_type, subtype in sorted(classes):
        if subtype or subtype in SUBTYPES.get(cell_type, ()):
            subtypes.setdefault(cell_type, []).append(subtype)
    return {cell_type: names for cell_type, names in subtypes.items() if len(names) > 1}


def with_fine_classes(examples: list[Example]) -> list[Example]:
    """The examples, with the fine class in place of each type that is divided."""
    classes = [FineClass(example.cell_type, example.labels.get("subtype", "")) for example in examples]
    divided = _find_divided_types(set(classes))
    return [
        replace(example, labels=example.labels | {TYPE_HEAD: fine.label}) if fine.cell_type in divided else example
        for example, fine in zip(examples, classes, strict=True)
    ]


def map_logit_sources(heads: Heads) -> dict[str, dict[str, list[int]]]:
    """The heads that users see, and for each of their values the method's logits that make it up."""
    divided = _find_divided_types(set(map(FineClass.from_label, heads.get(TYPE_HEAD, ()))))
    logits = [(head, FineClass.from_label(value)) for head, values in heads.items() for value in values]
    sources: dict[str, dict[str, list[int]]] = {head: {} for head in heads}
    for index, (head, (value, subtype)) in enumerate(logits):
        sources[head].setdefault(value, []).append(index)
        if head == TYPE_HEAD and subtype in divided.get(value, ()):
            sources.setdefault(get_subtype_head(value), {})[subtype] = [index]
    return sources


def gather_logits(logits: Tensor, heads: Heads) -> Tensor:
    """A method's logits in the order of `map_logit_sources`. A type's probability is the sum of its fine classes'."""
    if not any(_SEPARATOR in label for label in heads.get(TYPE_HEAD, ())):
        return logits
    groups = [group for values in map_logit_sources(heads).values() for group in values.values()]
    return torch.stack([logits[:, group].logsumexp(1) for group in groups], 1)
