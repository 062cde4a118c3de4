"""Printing an analysis to the terminal."""

from collections.abc import Iterable
from pathlib import Path

from bloodfilm.cli.common import print_text, quote_path, show_table
from bloodfilm.domain.conclusion import Summary
from bloodfilm.domain.counts import FlagLevel
from bloodfilm.domain.priority import rank_film
from bloodfilm.domain.report import Report
from bloodfilm.domain.specimen import Status
from bloodfilm.domain.vocabulary import format_label

MAX_DETAILED_SPECIMENS = 3
MAX_LISTED_SPECIMENS = 30
MAX_LISTED_PROBLEMS = 10
_STYLES = {FlagLevel.BLAST: "bold red", FlagLevel.ALERT: "yellow", FlagLevel.NOTE: "dim"}


def _print_report(summary: Summary) -> None:
    report = summary.report
    count = report.differential
    status = f" ({summary.status})" if summary.status in (Status.SIGNED, Status.CHANGED) else ""
    print_text(f"\n{summary.name}: {count.white_cells} white cells{status}", "bold")
    print_text(f"Priority: {report.priority}")
    for flag in report.flags:
        print_text(f" ! {flag.text}", _STYLES[flag.level])
    rows = [
        ("  " * bool(line.part_of) + format_label(line.cell_type), line.count, line.value_text, line.limits_text)
        for line in count.lines
    ]
    show_table(("Type", "Cells", "Share", "95% limits"), rows)
    if report.red:
        print_text(str(report.red))


def _describe_flags(report: Report) -> str:
    """Return the leading flag's text, with the number of other flags."""
    texts = list(dict.fromkeys(filter(None, [report.priority_reason, *(flag.text for flag in report.flags)])))
    return "".join(texts[:1]) + (f" (+{len(texts) - 1} more)" if len(texts) > 1 else "")


def _print_overview(summaries: list[Summary]) -> None:
    rows = []
    for summary in sorted(summaries, key=lambda summary: rank_film(summary.report.leading_flag))[:MAX_LISTED_SPECIMENS]:
        report = summary.report
        counts = (report.differential.white_cells, report.differential.unidentified)
        rows.append((summary.name, summary.status.value, *counts, report.priority.value, _describe_flags(report)))
    show_table(("Specimen", "Status", "White cells", "Unidentified", "Priority", "First flag"), rows)
    if len(summaries) > MAX_LISTED_SPECIMENS:
        print_text(f"and {len(summaries) - MAX_LISTED_SPECIMENS} more in summary.csv")


def print_warnings(lines: Iterable[str], overflow_file: str = "") -> None:
    """Print `lines` as warnings. With `overflow_file`, print only the first few and refer to that file."""
    lines = list(lines)
    printed_lines = lines[:MAX_LISTED_PROBLEMS] if overflow_file else lines
    for line in printed_lines:
        print_text(line, "yellow", error=True)
    if len(printed_lines) < len(lines):
        print_text(f"and {len(lines) - len(printed_lines)} more in {overflow_file}", "yellow", error=True)


def print_summaries(summaries: list[Summary]) -> None:
    """Print a few specimens in full, or else one line for each, the most severe first."""
    if len(summaries) > MAX_DETAILED_SPECIMENS:
        _print_overview(summaries)
    else:
        for summary in summaries:
            _print_report(summary)
    drafts = [summary for summary in summaries if summary.status is not Status.SIGNED and not summary.drawn]
    if drafts and not any(summary.report.calibration_version for summary in drafts):
        print_text("\nNot calibrated to this lab, so types are less reliable. Each signed film teaches it.", "dim")


def print_next_steps(out: Path) -> None:
    print_text(f"\nReport: {out / 'report.html'}\nNext: bloodfilm review {quote_path(out)}")
