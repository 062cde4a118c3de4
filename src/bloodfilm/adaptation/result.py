"""The result of adaptation, with its summary and advice."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from bloodfilm.domain.vocabulary import MATURE, format_label
from bloodfilm.evaluation.labels.examples import describe_uncounted_types
from bloodfilm.inference.model import Model
from bloodfilm.io.output import OutputJob

MIN_CELLS_PER_TYPE = 10  # of one type
MIN_BLAST_COUNT = 50  # to show that none are lost: fewer come from a patient or two, and blasts differ by patient
_JOB = OutputJob("adapted model")


@dataclass(frozen=True)
class MetricChange:
    """One row of the table of results: in how many of `cells` something happens with each model."""

    what: str
    cells: int
    count_before: int
    count_after: int

    @property
    def before(self) -> str:
        return self._format_count(self.count_before)

    @property
    def after(self) -> str:
        return self._format_count(self.count_after)

    def _format_count(self, count: int) -> str:
        return f"{count} ({100 * count / self.cells:.0f}%)"


@dataclass(frozen=True)
class AdaptationResult:
    """Every figure is cross-validated: each cell was predicted by a correction fitted on the other folds."""

    model: Model  # the one that was given, unless adapting helped
    labelled: Counter[str]  # the cells by type; those without one are under the empty name
    changes: list[MetricChange]  # only what `model` really does differently
    improved: list[str]  # heads
    unchanged: list[str]  # heads that had labels, and did not gain from them
    new_values: dict[str, list[str]]  # by head: the lab's own classes and values, whether learnt or not
    held_out: dict[str, tuple[np.ndarray, np.ndarray]]  # by head: each cell's confidence, and whether it is right
    unread: list[str] = field(default_factory=list)  # a message for each image that could not be read

    @property
    def helped(self) -> bool:
        return bool(self.improved)

    @property
    def summary(self) -> str:
        cells = f"{self.labelled.total()} labelled cells"
        if not self.helped:
            return f"Adapting did not help on these {cells}, so the model is unchanged."
        text = f"Adapting to {cells} improves: {_format_names(self.improved)}."
        if self.unchanged:
            text += f" Left as before, for nothing was gained: {_format_names(self.unchanged)}."
        for head, values in self.new_values.items():
            if head in self.improved:
                text += f" New under {_format_names([head])}: {_format_names(values)}."
        return text

    @property
    def advice(self) -> list[str]:
        """What to label next."""
        advice = [
            f"Not learnt: {_format_names(values)}. Label more such cells, and some that are not."
            for head, values in self.new_values.items()
            if head not in self.improved
        ]
        advice += describe_uncounted_types(self.model.card.uncounted_types)
        if self.labelled.keys() <= {""}:
            return advice
        if rare_types := [name for name in MATURE if self.labelled[name] < MIN_CELLS_PER_TYPE]:
            advice.append(
                f"Types with fewer than {MIN_CELLS_PER_TYPE} labelled cells, where more would help: "
                f"{_format_names(rare_types)}."
            )
        if self.labelled["blast"] < MIN_BLAST_COUNT:
            advice.append(
                f"With fewer than {MIN_BLAST_COUNT} labelled blasts, the earlier model's clear suspects stay marked."
                " Review films with blasts to lower the false marks further."
            )
        return advice

    def save(self, folder: str | Path) -> None:
        """Write the model. It replaces only an earlier adapted model that nobody has changed."""
        self.model.save(Path(folder), _JOB)

    def __str__(self) -> str:
        rows = [f"  {row.what}, of {row.cells}: {row.before} before, {row.after} after" for row in self.changes]
        return "\n".join([self.summary, *rows, *self.advice])


def _format_names(names: list[str]) -> str:
    return ", ".join(format_label(name).lower() for name in names)
