"""Plots of an evaluation and of a training run."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib import color_sequences, rc_context
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from bloodfilm.domain.vocabulary import TYPE_HEAD, format_label
from bloodfilm.evaluation.metrics import compute_roc_curve
from bloodfilm.evaluation.predictions import Prediction
from bloodfilm.evaluation.records import ClassScores, ConfusionMatrix
from bloodfilm.evaluation.scoring import has_known_type

_LINES = cycler(linestyle=["-", "--", "-."]) * cycler(color=color_sequences["tab10"])


def escape_label(name: str) -> str:
    """Escape `name` so that Matplotlib does not parse it as mathtext."""
    return format_label(name).replace("$", r"\$")


def save_figure(figure: Figure, path: Path) -> None:
    """In the format of the path's suffix. The text of an SVG or PDF stays editable, as journals ask."""
    with rc_context({"svg.fonttype": "none", "pdf.fonttype": 42}):
        figure.savefig(path, dpi=130)


def plot_confusion(table: ConfusionMatrix) -> Figure:
    counts = np.array(table.counts)
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    names = list(map(escape_label, table.names))
    figure = Figure((3 + 0.55 * len(names), 2.5 + 0.5 * len(names)), layout="constrained")
    axes = figure.add_subplot(xlabel="Best guess", ylabel="Label")
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set_xticks(range(len(names)), names, rotation=45, ha="right")
    axes.set_yticks(range(len(names)), names)
    for row, column in np.argwhere(counts).tolist():
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour)
    return figure


def plot_roc(cells: list[Prediction], classes: dict[str, ClassScores]) -> Figure:
    cells = list(filter(has_known_type, cells))
    figure = Figure((6, 5.5), layout="constrained")
    axes = figure.add_subplot(xlabel="False positive rate", ylabel="True positive rate")
    axes.set_title("Each type against the rest")
    axes.set_prop_cycle(_LINES)
    axes.plot((0, 1), (0, 1), ":", color="grey", label="Chance")
    for name, scores in classes.items():
        if scores.auc is not None:
            labelled = [cell.example.cell_type == name for cell in cells]
            probabilities = [cell.probabilities[TYPE_HEAD].get(name, 0) for cell in cells]
            axes.plot(
                *compute_roc_curve(np.array(labelled), np.array(probabilities)),
                label=f"{escape_label(name)} ({scores.auc:.3f})",
            )
    axes.legend(loc="lower right")
    return figure


def plot_losses(stages: Mapping[str, Sequence[Mapping[str, float]]], path: Path) -> None:
    """Save a panel of losses per stage of training."""
    figure = Figure((5.5 * len(stages), 4), layout="constrained")
    for panel, (stage, history) in enumerate(stages.items(), 1):
        axes = figure.add_subplot(1, len(stages), panel, xlabel="Step", ylabel="Loss", title=escape_label(stage))
        axes.set_prop_cycle(_LINES)
        for loss in dict.fromkeys(name for row in history for name in row if name != "step"):
            rows = [row for row in history if loss in row]
            axes.plot([row["step"] for row in rows], [row[loss] for row in rows], label=escape_label(loss))
        axes.legend(fontsize="x-small")
    save_figure(figure, path)
