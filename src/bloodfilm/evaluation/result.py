"""The result of an evaluation, and its output files."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from bloodfilm.domain.cells import BOX, COLUMNS
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.evaluation.metrics import format_score
from bloodfilm.evaluation.predictions import Prediction
from bloodfilm.evaluation.records import Scores
from bloodfilm.io.output import OutputJob, check_writable, open_transaction
from bloodfilm.reporting.tables import write_csv

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

PLOT_FORMATS = ("png", "svg", "pdf")
_JOB = OutputJob("evaluation")
_SCORES = "scores.json"
_PREDICTIONS = "predictions.csv"
_CELL_COLUMNS = COLUMNS[COLUMNS.index(BOX[0]) : COLUMNS.index("reviewed")]


def check_output_directory(directory: Path, plot_format: str) -> None:
    """Raise if an evaluation could not be saved in `directory` with `plot_format`."""
    if plot_format not in PLOT_FORMATS:
        raise BloodfilmError(f"plots are saved as {', '.join(PLOT_FORMATS)}, not {plot_format!r}")
    check_writable(directory, _JOB, [_SCORES, _PREDICTIONS, f"confusion.{plot_format}", f"roc.{plot_format}"])


@dataclass(frozen=True, repr=False)
class Evaluation:
    """The result of `evaluate`.

    Attributes:
        scores: The figures, such as `scores.type.accuracy.value`. `scores.to_dict()` has the keys of scores.json.
        predictions: One per cell that was scored; none for a YOLO folder.
        warnings: What makes the scores misleading, such as images that the model learnt from.
        unreadable: A message for each image that could not be read.
    """

    model_name: str
    model_id: str
    split: str
    scores: Scores
    predictions: list[Prediction] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    learnt_from: list[bool] | None = None  # per prediction; None if the model does not list its training images

    def __repr__(self) -> str:
        scores = self.scores
        headlines = {
            "type accuracy": scores.type.accuracy if scores.type else None,
            "attribute accuracy": scores.attributes.mean_accuracy if scores.attributes else None,
            "mAP50": scores.map50,
        }
        figures = [f"{name} {format_score(score)}%" for name, score in headlines.items() if score]
        return "\n".join([f"Evaluation({self.model_name}, split {self.split}: {', '.join(figures)})", *self.warnings])

    def _build_columns(self) -> dict[str, list]:
        rows = [asdict(cell.reported) for cell in self.predictions]
        rows = [row | row["attributes"] | row["measurements"] | {"reason": str(row["reason"])} for row in rows]
        attributes = (name for cell in self.predictions for name in cell.reported.attributes)
        return {
            "path": [cell.example.name for cell in self.predictions],
            "label": [cell.example.cell_type for cell in self.predictions],
            **{name: [row.get(name, "") for row in rows] for name in dict.fromkeys([*_CELL_COLUMNS, *attributes])},
            "learnt_from": self.learnt_from or [None] * len(rows),
        }

    def to_pandas(self) -> pandas.DataFrame:
        """The table of predictions.csv: each cell's `path` and `label`, and what the model reported."""
        import pandas

        return pandas.DataFrame(self._build_columns())

    def figures(self) -> dict[str, Figure]:
        """The Matplotlib figures `confusion` and `roc`, if types were scored."""
        types = self.scores.type
        if not (types and types.confusion and types.classes):
            return {}
        from bloodfilm.evaluation import plots

        return {
            "confusion": plots.plot_confusion(types.confusion),
            "roc": plots.plot_roc(self.predictions, types.classes),
        }

    def save(self, folder: str | os.PathLike, plot_format: str = "png") -> None:
        """Write what `bloodfilm evaluate -o DIR` writes.

        Args:
            folder: It may hold an earlier evaluation, which is replaced.
            plot_format: `png`, `svg` or `pdf`.
        """
        from bloodfilm.evaluation import plots

        check_output_directory(Path(folder), plot_format)
        metadata = {"model": self.model_name, "model_id": self.model_id, "split": self.split}
        with open_transaction(Path(folder), _JOB) as output:
            with output.open_text(_SCORES) as file:
                json.dump(metadata | self.scores.to_dict(), file, indent=1)
            if self.predictions:
                columns = self._build_columns()
                write_csv(output.stage_path(_PREDICTIONS), list(columns), zip(*columns.values(), strict=True))
            for name, figure in self.figures().items():
                plots.save_figure(figure, output.stage_path(f"{name}.{plot_format}"))
