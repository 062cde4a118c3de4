"""The report of one specimen, and the index of all of them, as self-contained pages."""

from contextlib import suppress
from datetime import date, datetime
from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemBytecodeCache, PackageLoader
from jinja2.bccache import Bucket
from platformdirs import user_cache_path

from bloodfilm.domain.conclusion import Conclusion, Summary, ThumbnailSource
from bloodfilm.domain.details import Details
from bloodfilm.domain.edits import MAX_CHOSEN_CELLS
from bloodfilm.domain.priority import rank_film
from bloodfilm.domain.red_cell_report import Estimate, FindingRow, RedReport
from bloodfilm.domain.version import __version__
from bloodfilm.domain.vocabulary import WHITE, format_label
from bloodfilm.reporting import galleries
from bloodfilm.reporting.galleries import get_colour
from bloodfilm.reporting.redaction import RedactedImages
from bloodfilm.reporting.results import get_reportable_differential

MAX_LISTED_PROBLEMS = 20
_BLOOD_COUNTS = {
    "wbc": "WBC\u00a0{:g}\u00a0×\u00a010⁹/L",
    "wbc_without_unit": "WBC\u00a0{:g} (unit not known)",
    "rbc": "RBC\u00a0{:g}\u00a0×\u00a010¹²/L",
    "hb": "Hb\u00a0{:g}\u00a0g/L",
    "mcv": "MCV\u00a0{:g}\u00a0fL",
    "plt": "Platelets\u00a0{:g}\u00a0×\u00a010⁹/L",
}
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")


def format_time(iso_time: str) -> str:
    """Format an ISO date or time unambiguously: "4 Mar 2026" or "4 Mar 2026, 09:30"."""
    if not iso_time:
        return ""
    time = datetime.fromisoformat(iso_time)
    if time.tzinfo:
        time = time.astimezone()
    day = f"{time.day} {_MONTHS[time.month - 1]} {time.year}"
    return day if len(iso_time) <= len(date.min.isoformat()) else f"{day}, {time:%H:%M}"


def format_age(details: Details) -> str:
    """Format the age at collection: in days under two months, in months under two years, else in years."""
    if not details.birth_date or not details.collected:
        return ""
    birth_date = date.fromisoformat(details.birth_date)
    day = date.fromisoformat(details.collected[:10])
    months = (day.year - birth_date.year) * 12 + day.month - birth_date.month - (day.day < birth_date.day)
    if months < 0:
        return ""
    if months < 2:
        return _format_count((day - birth_date).days, "day")
    return _format_count(months, "month") if months < 24 else _format_count(months // 12, "year")


def _format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def _format_percent(percent: Estimate | None) -> str:
    return "" if percent is None else "<0.1%" if 0 < percent.value < 0.05 else f"{percent.value:.1f}%"


def _format_limits(percent: Estimate | None) -> str:
    return f"{percent.low:.1f}–{percent.high:.1f}" if percent else ""


def format_blood_counts(details: Details) -> str:
    values = ((template, getattr(details, name)) for name, template in _BLOOD_COUNTS.items())
    return " · ".join(template.format(value) for template, value in values if value is not None)


def _list_reported_rows(red: RedReport, lineage: str) -> list[FindingRow]:
    """List the rows that have a grade, or whose suggested grade a person removed."""
    return [row for row in red.findings if row.finding.lineage == lineage and (row.grade or row.suggested)]


def _describe_review(conclusion: Conclusion) -> str:
    """State what a person decided, in all three cell lines."""
    counts = [(int(conclusion.cells.counted["reviewed"].sum()), "cell", "typed or confirmed")]
    if (objects := conclusion.objects) is not None:
        counts.append((int((objects.retyped & objects.counted).sum()), "red-cell or platelet type", "set"))
    if red := conclusion.report.red:
        counts += [
            (red.parasites.confirmed, "parasite", "confirmed"),
            (red.parasites.rejected, "suspected parasite", "rejected"),
        ]
    grade_count = sum(bool(entry.reviewed) for entry in conclusion.report.other_findings)
    counts.append((grade_count + sum(row.overruled for row in (red.findings if red else ())), "grade", "set"))
    parts = [f"{_format_count(count, noun)} {action}" for count, noun, action in counts if count]
    return f"By a person: {'; '.join(parts)}." if parts else "No cell typed or confirmed by a person."


class _TemplateCache(FileSystemBytecodeCache):
    """Compiled templates, which hold no patient's data. Compiling them takes a fifth of a small analysis."""

    def dump_bytecode(self, bucket: Bucket) -> None:
        with suppress(OSError):  # a report does not need a writable home directory
            Path(self.directory).mkdir(parents=True, exist_ok=True)
            super().dump_bytecode(bucket)


@cache
def _load_templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("bloodfilm.reporting"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
        bytecode_cache=_TemplateCache(str(user_cache_path("bloodfilm", appauthor=False, version=__version__))),
    )
    templates.globals |= {"colour_of": get_colour, "name_of": format_label, "WHITE": WHITE, "version": __version__}  # ty: ignore[unsupported-operator]
    templates.filters |= {
        "time": format_time,
        "age": format_age,
        "counted": _format_count,
        "percent": _format_percent,
        "limits": _format_limits,
        "blood_counts": format_blood_counts,
        "reported_rows": _list_reported_rows,
    }
    return templates


def render_report(
    conclusion: Conclusion, pictures: ThumbnailSource, lab_name: str = "", versions_at: str | None = None
) -> str:
    """Render one specimen as self-contained HTML without scripts: a page to sign, then an appendix.

    Args:
        conclusion: The draft, or a signed version.
        pictures: Source of crops and overviews.
        lab_name: Shown in the header.
        versions_at: Relative directory of the signed versions (`{id}-v{n}.html`); None lists them without links.
    """
    problems = [image for image in conclusion.images if image.error or image.note or image.hints]
    problems.sort(key=lambda image: not image.error)
    records = {image.image: image for image in conclusion.images}
    cell_records = zip(conclusion.cells["cell_id"], map(records.__getitem__, conclusion.cells["image"]), strict=True)
    pictures = RedactedImages(pictures, conclusion.images, cell_records)
    red = galleries.build_finding_galleries(conclusion, pictures)
    chosen = galleries.build_first_page_tiles(conclusion, pictures)
    evidence = galleries.build_evidence_galleries(conclusion, pictures)
    evidence_tiles = [gallery.tiles[0] for gallery in evidence[:MAX_CHOSEN_CELLS]]
    if not conclusion.report.chosen:
        tile_count = MAX_CHOSEN_CELLS - len(evidence_tiles)
        chosen = galleries.insert_red_tiles(chosen, red[:tile_count], tile_count)
    return (
        _load_templates()
        .get_template("report.html")
        .render(
            conclusion=conclusion,
            lab_name=lab_name,
            versions_at=f"{versions_at.rstrip('/')}/" if versions_at else versions_at,
            count=get_reportable_differential(conclusion.report),
            review_summary=_describe_review(conclusion),
            models=sorted({image.model for image in conclusion.images} - {""}),
            chosen=chosen + evidence_tiles,
            evidence_galleries=evidence,
            red_galleries=red,
            galleries=galleries.build_type_galleries(conclusion, pictures),
            fields=galleries.build_field_figures(conclusion, pictures),
            problems=problems[:MAX_LISTED_PROBLEMS],
            problem_count=len(problems),
        )
    )


def render_index(summaries: list[Summary], lab_name: str = "") -> str:
    """Render a table of `summaries`, most urgent first, each linked to `specimens/{id}.html`."""
    summaries = sorted(summaries, key=lambda summary: rank_film(summary.report.leading_flag))
    return _load_templates().get_template("index.html").render(summaries=summaries, lab_name=lab_name)
