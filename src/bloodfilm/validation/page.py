"""A validation's printable report with its plots: one HTML file with no script."""

import base64
import io
from collections.abc import Callable, Iterator

import jinja2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bloodfilm.domain.counts import PERCENT
from bloodfilm.domain.version import __version__
from bloodfilm.domain.vocabulary import format_label
from bloodfilm.validation import comparison
from bloodfilm.validation.comparison import ReviewStage, Shortfall, TypeComparison
from bloodfilm.validation.result import Discordance, Validation
from bloodfilm.validation.statistics import IntervalEstimate

_COLOURS = {ReviewStage.BEFORE: "#c2610a", ReviewStage.AFTER: "#1f5fa8"}
_FILLS = {ReviewStage.BEFORE: "none", ReviewStage.AFTER: "#1f5fa8"}  # so that they differ in black and white too


def render_comparison_png(stages: list[TypeComparison]) -> bytes:
    """Both plots side by side, with the stages of one type drawn over each other."""
    figure = Figure(figsize=(8.4, 3.1), dpi=130)
    regression, differences = figure.subplots(1, 2, width_ratios=(1, 1.4))
    figure.subplots_adjust(left=0.08, right=0.99, bottom=0.16, top=0.9, wspace=0.25)
    top = 1.05 * max(1.0, *(max(pair.manual, pair.measured) for compared in stages for pair in compared.pairs))
    unit = "%" if stages[0].unit == PERCENT else "per 100 white cells"
    regression.plot([0, top], [0, top], color="0.7", linewidth=0.8)
    regression.set(xlim=(-0.03 * top, top), ylim=(-0.03 * top, top))
    regression.set(title="Passing-Bablok", xlabel=f"Manual, {unit}", ylabel="bloodfilm")
    differences.axhline(0, color="0.7", linewidth=0.8)
    differences.set(title="Bland-Altman", xlabel=f"Mean of the two, {unit}", ylabel="bloodfilm − manual")
    for compared in stages:
        _plot_stage(compared, regression, differences, top)
    regression.legend(frameon=False, fontsize=8, handletextpad=0.1)
    for axes in (regression, differences):
        axes.spines[["top", "right"]].set_visible(False)
        axes.title.set_fontsize(10)
    figure.savefig(buffer := io.BytesIO(), format="png", metadata={"Software": None})
    return buffer.getvalue()


def _plot_stage(compared: TypeComparison, regression: Axes, differences: Axes, top: float) -> None:
    manual = np.array([pair.manual for pair in compared.pairs])
    measured = np.array([pair.measured for pair in compared.pairs])
    colour = _COLOURS[compared.stage]
    size = 30 if compared.stage is ReviewStage.BEFORE else 10
    for axes, x, y in ((regression, manual, measured), (differences, (manual + measured) / 2, measured - manual)):
        axes.scatter(x, y, size, facecolors=_FILLS[compared.stage], edgecolors=colour, label=compared.stage.value)
    if line := compared.regression:
        ends = np.array([0, top])
        regression.plot(ends, line.intercept.value + line.slope.value * ends, color=colour, linewidth=1)
    if spread := compared.differences:
        differences.axhline(spread.bias.value, color=colour, linewidth=1)
        for limit in (spread.lower_agreement, spread.upper_agreement):
            differences.axhline(limit, color=colour, linewidth=0.8, linestyle="--")


NAME = "validation.html"
SUMMARY_HEADER = ("Type", "Stage", "Slope", "Intercept", "r", "Films that agree")
_STATEMENTS = {
    Shortfall.FEW_FILMS: f"Too few films for these statistics, which need {comparison.MIN_FILM_COUNT}.",
    Shortfall.BARELY_VARIES: "This type barely varies among these films, so a line would mean nothing.",
    Shortfall.NO_LINE: "The films settle on no line.",
}


def render_validation_page(validation: Validation, heading: dict[str, str], link: Callable[[str], str]) -> str:
    """The page. `heading` has its opening facts by their labels, and `link` gives a film's address by specimen id."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bloodfilm.validation", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "name": format_label,
        "figure": _format_number,
        "limits": _format_limits,
        "plot": _to_plot_url,
    }
    by_type: dict[str, list[TypeComparison]] = {}
    for compared in validation.types:
        by_type.setdefault(compared.cell_type, []).append(compared)
    by_film: dict[str, list[Discordance]] = {}
    for discordance in validation.discordances:
        by_film.setdefault(discordance.film.specimen_id, []).append(discordance)
    return environment.get_template("page.html").render(
        validation=validation,
        heading=heading,
        by_type=by_type,
        by_film=by_film,
        link=link,
        statements=_STATEMENTS,
        version=__version__,
    )


def _format_number(value: float, decimals: int = 1) -> str:
    return f"{value:z.{decimals}f}".replace("-", "−")


def _format_limits(estimate: IntervalEstimate, decimals: int = 1) -> str:
    return f"{_format_number(estimate.low, decimals)} to {_format_number(estimate.high, decimals)}"


def _to_plot_url(stages: list[TypeComparison]) -> str:
    return "data:image/png;base64," + base64.b64encode(render_comparison_png(stages)).decode()


def iter_summary_rows(validation: Validation) -> Iterator[tuple[str, ...]]:
    """The main figures for a terminal, under SUMMARY_HEADER."""
    for compared in validation.types:
        line = compared.regression
        yield (
            format_label(compared.cell_type),
            compared.stage,
            _format_number(line.slope.value, 2) if line else compared.shortfall,
            _format_number(line.intercept.value) if line else "",
            _format_number(compared.correlation.value, 2) if compared.correlation else "",
            f"{compared.agreement.count} of {compared.agreement.total}",
        )


def iter_alert_lines(validation: Validation) -> Iterator[str]:
    """How the blast alert did, for a terminal."""
    for flag in validation.flags:
        if flag.code == comparison.BLAST_ALERT and (flag.sensitivity.total or flag.specificity.total):
            yield (
                f"Blast alert {flag.stage}: on {flag.sensitivity.count} of {flag.sensitivity.total} films with blasts, "
                f"and on {len(flag.false_alarms)} of {flag.specificity.total} without."
            )
