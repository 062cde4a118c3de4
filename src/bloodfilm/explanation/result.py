"""The explanation of one cell's predictions, and its figure."""

import os
import textwrap
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from bloodfilm.domain.arrays import FloatArray, UInt8Array
from bloodfilm.domain.cells import Cell
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.vocabulary import TYPE_HEAD, format_label
from bloodfilm.explanation.attribution import AttributionTechnique
from bloodfilm.io.output import OutputJob, check_writable, open_transaction
from bloodfilm.white_cells.reasoning import TypeReasoning

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".svg", ".pdf")
_JOB = OutputJob("explanation")
_PANELS_PER_ROW = 5
_CHARACTERS_PER_PANEL = 31  # of the text below the panels


def check_figure_path(path: Path) -> None:
    """Raise if an explanation could not be saved at `path`."""
    if path.suffix.lower() not in SUFFIXES:
        raise BloodfilmError(f"the picture's name must end in one of {', '.join(SUFFIXES)}")
    check_writable(path.parent, _JOB, [path.name])


@dataclass(frozen=True)
class Evidence:
    """One prediction and its attribution map."""

    value: str
    probability: float
    support: FloatArray  # of the crop's size: the drop in log-odds when each region is removed


@dataclass(frozen=True, repr=False)
class Explanation:
    """The result of `explain`.

    Attributes:
        cell: What `analyze` reports for the cell.
        pixels: The (size, size, 3) RGB crop that the model saw.
        evidence: By head: `cell_type` and each attribute.
        score_map: Where a `drfa-net` model finds the cell; None for other models.
    """

    technique: AttributionTechnique
    cell: Cell
    pixels: UInt8Array
    evidence: dict[str, Evidence]
    score_map: np.ndarray | None = None

    @property
    def reasoning(self) -> TypeReasoning:
        """The runner-up type, and the attributes that speak for each of the two."""
        return TypeReasoning.from_row(asdict(self.cell) | self.cell.attributes)

    def __str__(self) -> str:
        if (prediction := self.evidence.get(TYPE_HEAD)) is None:
            return repr(self)
        subtype = f" ({format_label(self.cell.subtype).lower()})" if self.cell.subtype else ""
        reason = f" Reported as unidentified: {self.cell.reason}." if self.cell.reason else ""
        headline = f"{format_label(prediction.value)}{subtype}, {min(0.99, prediction.probability):.0%}.{reason}"
        return "\n".join([headline, *self.reasoning.sentences])

    def __repr__(self) -> str:
        return f"Explanation({self.technique} of {self.cell.best_guess or 'a cell'}: {', '.join(self.evidence)})"

    def _build_panels(self) -> dict[str, np.ndarray | None]:
        from bloodfilm.evaluation import plots

        panels: dict[str, np.ndarray | None] = {}
        panels[f"The cell\n({self.cell.reason})" if self.cell.reason else "The cell"] = None
        if self.score_map is not None:
            panels["Score map"] = self.score_map
        for head, evidence in self.evidence.items():
            prediction = f"{plots.escape_label(evidence.value)}, {min(0.99, evidence.probability):.0%}"
            panels[f"{plots.escape_label(head)}\n{prediction}"] = evidence.support
        return panels

    def figure(self) -> Figure:
        """A Matplotlib figure with a panel per prediction, and the reasoning below them."""
        from matplotlib.figure import Figure

        panels = self._build_panels()
        columns = min(_PANELS_PER_ROW, len(panels))
        rows = -(-len(panels) // columns)
        sentences = str(self).splitlines() if TYPE_HEAD in self.evidence else []
        lines = [line for sentence in sentences for line in textwrap.wrap(sentence, _CHARACTERS_PER_PANEL * columns)]
        figure = Figure((2.4 * columns + 0.6, 2.7 * rows + 0.4 + 0.19 * len(lines)), layout="constrained")
        figure.supxlabel("\n".join(lines), x=0.02, ha="left", fontsize=10, parse_math=False)
        figure.suptitle(f"{self.technique}: bright areas support the answer", fontsize=11)
        for number, (caption, heat) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(rows, columns, number)
            axes.set_title(caption, fontsize=9.5)
            axes.set_axis_off()
            extent = axes.imshow(self.pixels).get_extent()
            if heat is not None:
                axes.imshow(heat, cmap="inferno", alpha=0.55, vmin=0, extent=extent, interpolation="bilinear")
        return figure

    def save(self, path: str | os.PathLike) -> None:
        """Write the figure as PNG, JPEG, WebP, SVG or PDF. It replaces only an earlier explanation."""
        from bloodfilm.evaluation import plots

        path = Path(path)
        check_figure_path(path)
        with open_transaction(path.parent, _JOB, is_complete=False) as output:
            plots.save_figure(self.figure(), output.stage_path(path.name))
