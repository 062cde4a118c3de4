"""Is each cell counted once in overlapping photos, and what does that cost?

python benchmarks/overlap.py DATA [shots] [distinct] [pairs] [cost] [growth] [--inputs FOLDER]
"""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest.mock import patch

import cv2
import numpy as np
import pandas as pd
import shots
from cached_inputs import FIELDS, SAME_CELL, AnalysisRun, BenchmarkContext, main, save_jpeg
from click.testing import CliRunner
from common import gather, load_cell_table, print_row

from bloodfilm.cli import group
from bloodfilm.io.images import photo
from bloodfilm.services.analysis import runner
from bloodfilm.services.conclusion import images as conclusion
from bloodfilm.services.conclusion.specimen import conclude
from bloodfilm.services.observation import images as observation
from bloodfilm.store import overlaps
from bloodfilm.store.store import Store

REAL_PAIRS = [(3407, 3409), (3483, 3485), (3831, 3832), (3882, 3893), (3902, 3905)]
FIELDS_PER_SET = 40
SHOTS_PER_FIELD = 4


def _save_fields(paths: list[Path], directory: Path) -> None:
    for number, path in enumerate(paths):
        save_jpeg(
            cv2.resize(photo.read_photo(path).pixels, (1280, 960), interpolation=cv2.INTER_AREA),
            directory / f"{number}.jpg",
        )


def _save_shots(fields: Path, scales: pd.Series, directory: Path) -> None:
    """With a table of the transform from each shot to its field."""
    rng = np.random.default_rng(0)
    rows = []
    for name, um_per_px in scales.items():
        field = photo.read_photo(fields / name).pixels
        for number in range(SHOTS_PER_FIELD):
            shot = shots.simulate_shot(field, um_per_px, rng)
            rows.append((f"{Path(name).stem}-{number}", shot.to_field.turn, shot.to_field.shift))
            save_jpeg(shot.pixels, directory / "photos" / f"{rows[-1][0]}.jpg")
    pd.DataFrame(rows, columns=["stem", "turn", "shift"]).set_index("stem").to_pickle(directory / "places.pickle")


def _count_matches(expected: pd.DataFrame, detected: pd.DataFrame) -> pd.DataFrame:
    """For each true cell that a shot shows: its sightings, and how many of them count."""
    pairs = detected.assign(field=detected.stem.str.split("-").str[0]).merge(
        expected, left_on="field", right_on="stem", suffixes=("", "_true")
    )
    distances = np.abs(pairs.turn * pairs.centre + pairs["shift"] - pairs.centre_true)
    pairs = pairs.assign(distance=distances / pairs[["width_true", "height_true"]].max(axis=1))
    nearest = pairs[pairs.distance < SAME_CELL].sort_values("distance").drop_duplicates("cell_id")
    return nearest.groupby("cell_id_true").counts.agg(["size", "sum"])


def benchmark_overlapping_shots(context: BenchmarkContext) -> None:
    print_row("Shots of", "Cells", "Sightings", "Counted once", "Twice or more", "Not at all")
    for name in FIELDS:
        fields = context.get_input_directory(
            name, lambda directory, name=name: _save_fields(context.list_fields(name, FIELDS_PER_SET), directory)
        )
        whole = context.run_analysis(fields)
        scales = whole.read_table("images").set_index("image").um_per_px.dropna()
        made = context.get_input_directory(
            f"{name}-shots", lambda directory, inputs=(fields, scales): _save_shots(*inputs, directory)
        )
        detected = (
            context.run_analysis(made / "photos").read_cells().join(pd.read_pickle(made / "places.pickle"), on="stem")
        )
        counted = _count_matches(whole.read_cells(), detected)
        times = counted["sum"]
        print_row(name, len(counted), counted["size"].sum(), (times == 1).sum(), (times > 1).sum(), (times == 0).sum())


def _list_merged_pairs(analysed: AnalysisRun) -> list[tuple[str, str]]:
    """The two images of each sighting that is not counted."""
    table = analysed.read_cells().set_index("cell_id")
    duplicates = table[~table.counts]
    return sorted(
        {(min(pair), max(pair)) for pair in zip(duplicates.stem, table.stem[duplicates.duplicate_of], strict=True)}
    )


def _find_merges(context: BenchmarkContext, name: str, paths: list[Path], *options: str) -> list[tuple[str, str]]:
    """What is merged when the files are one specimen, by their own names."""
    analysed = context.run_analysis(context.get_input_directory(name, partial(gather, paths)), *options)
    return [(paths[int(first)].stem, paths[int(second)].stem) for first, second in _list_merged_pairs(analysed)]


def benchmark_distinct_cells(context: BenchmarkContext) -> None:
    """Public sets do hold some cells twice, so each pair is named, to be looked at."""
    crops = [Path(path) for path in load_cell_table(context.data).query("dataset == 'pbc' and split == 'test'").path]
    merged = _find_merges(context, "pbc-test", crops, "--single-cell")
    paths = {crop.stem: crop for crop in crops}
    others = [pair for pair in merged if paths[pair[0]].read_bytes() != paths[pair[1]].read_bytes()]
    print_row(f"{len(crops)} test crops of PBC", f"{len(merged) - len(others)} exact copies", f"other merges: {others}")
    fields = [*context.list_fields("bcisc", 80), *context.list_fields("iml_malaria", 40)]
    print_row(f"{len(fields)} fields", f"merges: {_find_merges(context, 'unrelated', fields)}")


def benchmark_real_pairs(context: BenchmarkContext) -> None:
    """Among 20 other photos. One pair shares no white cell, so the overlaps are read from the store."""
    pairs = {frozenset(f"IMG_{number}" for number in pair) for pair in REAL_PAIRS}
    listed = {context.data / "phone" / "images" / f"{name}.jpg" for pair in pairs for name in pair}
    paths = sorted(listed.union(context.list_fields("phone", 20)))
    with Store(
        context.run_analysis(context.get_input_directory("real-pairs", partial(gather, paths))).directory
    ) as store:
        images = conclude(store, store.specimens.list_all()[0].id).images
        names = {record.id: paths[int(Path(record.image).stem)].stem for record in images}
        matches = overlaps.load_overlaps(store.database, names)
    matched = {frozenset((names[pair.first], names[pair.second])) for pair in matches.overlaps}
    print_row("Real pairs", f"{len(pairs & matched)} of {len(pairs)}", f"{len(matched - pairs)} others")


def _wrap_with_timer(function: Callable, seconds: list[float]) -> Callable:
    def call_timed(*arguments: object) -> object:
        start = time.thread_time()
        result = function(*arguments)
        seconds.append(time.thread_time() - start)
        return result

    return call_timed


def _save_photos(context: BenchmarkContext, count: int, directory: Path) -> None:
    """Photos of 640 by 480 pixels, which overlap in fours. Mirroring a field makes it another."""
    paths = [path for name in ("iml_malaria", "bcisc") for path in sorted(context.data.glob(FIELDS[name]))]
    for number in range(count // 4):
        field = cv2.resize(
            photo.read_photo(paths[number % len(paths)]).pixels, (960, 720), interpolation=cv2.INTER_AREA
        )
        if is_mirrored := number // len(paths) % 2:
            field = cv2.flip(field, is_mirrored)
        offset = 8 * (number // len(paths) // 2)
        for corner, (left, top) in enumerate([(offset, 0), (320, offset), (offset, 240), (320 - offset, 240)]):
            save_jpeg(field[top : top + 480, left : left + 640], directory / f"{number:04}-{corner}.jpg")


def benchmark_cost(context: BenchmarkContext) -> None:
    """Processor time in the steps that serve matching, against that in all the others."""
    directory = context.get_input_directory("300-photos", partial(_save_photos, context, 300))
    steps = [(observation, "pack_landmarks"), (runner, "match_images"), (overlaps, "load_overlaps")]
    steps += [(conclusion, "select_representative_rows"), (conclusion, "mark_counted_objects")]
    seconds: list[float] = []
    with ExitStack() as patches:
        for module, name in steps:
            patches.enter_context(patch.object(module, name, _wrap_with_timer(getattr(module, name), seconds)))
        start = time.process_time()
        result = CliRunner().invoke(group, ["analyze", str(directory), "-o", str(context.work / "cost")])
        if result.exit_code:
            raise SystemExit(result.output)
        rest = time.process_time() - start - sum(seconds)
    print_row(
        "300 photos", f"{sum(seconds):.2f} s of matching", f"{rest:.2f} s for the rest", f"{sum(seconds) / rest:.0%}"
    )


def benchmark_growth(context: BenchmarkContext) -> None:
    few, many = (
        context.run_analysis(context.get_input_directory(f"{count}-photos", partial(_save_photos, context, count))).run
        for count in (500, 5000)
    )
    print_row(
        "500 and 5,000 photos",
        f"{few.seconds:.1f} s",
        f"{many.seconds:.1f} s",
        f"{many.seconds / few.seconds:.1f} times",
    )


if __name__ == "__main__":
    main(
        {
            "shots": benchmark_overlapping_shots,
            "distinct": benchmark_distinct_cells,
            "pairs": benchmark_real_pairs,
            "cost": benchmark_cost,
            "growth": benchmark_growth,
        }
    )
