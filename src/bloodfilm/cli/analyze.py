"""bloodfilm analyze"""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from bloodfilm.cli.common import FILE, create_output_option, model_option, scale_option
from bloodfilm.domain.details import Details

if TYPE_CHECKING:
    from bloodfilm.inference.model import Model
    from bloodfilm.services.analysis.runner import AnalysisOutcome
    from bloodfilm.store.store import Store


def _parse_white_count(wbc: str | None, is_corrected: bool | None, specimen_count: int) -> Details | None:
    from bloodfilm.io.tables.blood_counts import UnitRequiredError, parse_count

    if wbc is None:
        return None
    if specimen_count > 1:
        raise click.UsageError("--wbc is the count of one specimen, and this run has several; use --details")
    try:
        count = parse_count("wbc", wbc)
    except UnitRequiredError as error:
        raise click.UsageError(f'--wbc {wbc} needs its unit: write "{wbc} /uL" or "{wbc} 10^9/L"') from error
    except ValueError as error:
        raise click.UsageError(f"--wbc: {error}") from error
    if is_corrected is None:
        raise click.UsageError("--wbc needs --wbc-corrected or --wbc-uncorrected")
    return Details(wbc=count, wbc_corrected=is_corrected)


def _set_counting(store: Store, flags: Path | None, split_bands: bool | None, model: Model | None) -> None:
    from bloodfilm.domain.vocabulary import TYPE_HEAD
    from bloodfilm.white_cells.rules import apply_rules_file

    counting = store.lab.get_counting()
    if flags:
        cards = [*store.models.list_cards(), *([model.card] if model else [])]
        counting = apply_rules_file(counting, flags, [name for card in cards for name in card.heads.get(TYPE_HEAD, ())])
    if split_bands is not None:
        counting = replace(counting, split_bands=split_bands)
    if counting != store.lab.get_counting():
        store.lab.set_counting(counting)


def _print_outcome(store: Store, outcome: AnalysisOutcome, output_directory: Path) -> int:
    """Print the run's specimens and problems. Returns the exit status."""
    from bloodfilm.cli import summary
    from bloodfilm.services.delivery.publishing import list_summaries
    from bloodfilm.store.shared_images import find_mix_ups

    summary.print_summaries(list_summaries(store, outcome.specimens))
    errors = [f"{path}: {cause}" for path, cause in store.files.get_unreachable_paths().items()]
    notes = []
    notices = list(outcome.notices)
    has_read = not outcome.specimens  # all of them were removed, and stayed out
    for specimen in map(store.specimens.get, outcome.specimens):
        files = {file.id: file for file in store.files.list_for_specimen(specimen.id) if file.id in outcome.files}
        images = [image for image in store.images.list_by_specimen(specimen.id) if image.file in files]
        errors += [f"{file.name}: {file.error}" for file in files.values() if file.error]
        notes += [f"{files[image.file].name}: {image.record.remark}" for image in images if image.record.remark]
        has_read = has_read or any(not files[image.file].error or image.part for image in images)
        for other_id in sorted(find_mix_ups(store, specimen.id).specimens):
            if other_id > specimen.id or other_id not in outcome.specimens:
                notices.append(
                    f"{specimen.name} and {store.specimens.get(other_id).name} share images: a likely mix-up; "
                    "say whose they are in the app, or with `bloodfilm specimens place`"
                )
    summary.print_warnings(dict.fromkeys(errors + notes), overflow_file="images.csv")
    summary.print_warnings(notices)
    summary.print_next_steps(output_directory)
    return 0 if not errors else 1 if has_read else 2


@click.command("analyze")
@click.argument("paths", nargs=-1, required=True, metavar="PATH...", type=click.Path(path_type=Path, readable=False))
@create_output_option("OUT", "The folder for the report, the tables and the store. A run goes on from what it holds.")
@click.option(
    "--specimens",
    type=click.Choice(["folder", "top"], case_sensitive=False),
    default="folder",
    help="A specimen is the files directly in one folder, or with top, each folder under PATH with all below it.",
)
@click.option("--details", type=FILE, metavar="SHEET", help="A CSV or xlsx of patients and blood counts, by specimen.")
@click.option("--single-cell", is_flag=True, help="Each image is a crop: give one row, for the cell at its centre.")
@scale_option
@model_option
@click.option("--stop-at", type=click.IntRange(1), metavar="N", help="Stop each slide once N white cells are counted.")
@click.option("--redo", is_flag=True, help="Analyse known images again, with only the options given.")
@click.option("--amend", metavar="REASON", help="Open an amendment on each signed specimen that this run would change.")
@click.option("--flags", type=FILE, help="Your own flag rules; `bloodfilm flags` prints the defaults.")
@click.option("--split-bands/--no-split-bands", default=None, help="Show band and segmented neutrophils apart.")
@click.option("--wbc", metavar="X", help='The analyser\'s white count of one specimen: 7.4 (in 10^9/L), or "7400 /uL".')
@click.option("--wbc-corrected/--wbc-uncorrected", default=None, help="Whether --wbc is already free of erythroblasts.")
@click.option("--workers", type=click.IntRange(1, 256), metavar="N", help="Images at a time. Default: one per core.")
@click.option("--scheduler", metavar="ADDRESS", help="Run on the Dask cluster at this address.")
@click.option("--provider", default="cpu", metavar="NAME", help="ONNX Runtime's provider, such as cuda. Default: cpu.")
def command(
    paths: tuple[Path, ...],
    out: Path,
    specimens: str,
    details: Path | None,
    single_cell: bool,
    um_per_px: float | None,
    model: Path | None,
    stop_at: int | None,
    redo: bool,
    amend: str | None,
    flags: Path | None,
    split_bands: bool | None,
    wbc: str | None,
    wbc_corrected: bool | None,
    workers: int | None,
    scheduler: str | None,
    provider: str,
) -> None:
    """Find, type and count the cells of photos, videos, crops and slides.

    Folders are searched recursively. A specimen is one slide file, or the images directly in one folder.
    Exit status: 0 all read, 1 some inputs failed, 2 nothing could be done.
    """
    from bloodfilm.domain.specimen import Settings
    from bloodfilm.inference.model import Model
    from bloodfilm.inference.runtime import resolve_providers
    from bloodfilm.io.images.discovery import Grouping, discover_sources
    from bloodfilm.io.progress import show_progress_bar
    from bloodfilm.io.tables.sheet import read_sheet
    from bloodfilm.services.analysis.runner import AnalysisRequest, run_analysis
    from bloodfilm.services.analysis.workers import open_worker_pool
    from bloodfilm.services.delivery.publishing import open_output, publish

    if amend is not None and not amend.strip():
        raise click.UsageError("--amend needs a reason")
    resolve_providers(provider)
    discovery = discover_sources(paths, Grouping(specimens))
    request = AnalysisRequest(
        discovery,
        Settings(single_cell, um_per_px, stop_at),
        Model.load(model, provider) if model else None,
        provider,
        redo,
        sheet=read_sheet(details) if details else None,
        only_details=_parse_white_count(wbc, wbc_corrected, len(discovery.groups)),
        amend=amend or "",
    )
    with open_output(out) as store:
        _set_counting(store, flags, split_bands, request.model)
        with show_progress_bar("Reading") as update_progress:
            outcome = run_analysis(
                store,
                request,
                update_progress,
                create_workers=lambda loaded_model, files: open_worker_pool(loaded_model, files, workers, scheduler),
            )
        publish(store)
        raise SystemExit(_print_outcome(store, outcome, out))
