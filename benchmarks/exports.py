"""Each export beside an earlier release's: python benchmarks/exports.py DATA RELEASE_SOURCE WORK [CELL_COUNT]

RELEASE_SOURCE is the `src` directory of that release. Each release exports its own analysis of the same single-cell
crops, 200 to a specimen, and WORK keeps both analyses for the next run. The first caption search is timed last.
"""

import os
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

from common import gather, load_cell_table, print_row

CELLS_PER_SPECIMEN = 200
FORMATS = ("objects", "hl7", "fhir", "features", "geojson", "masks", "coco", "yolo", "crops")
FORMATS_WITH_PIXELS = FORMATS[-3:]


def run_command(source: Path, *arguments: object) -> tuple[float, float]:
    """Run the bloodfilm in the directory `source`, and return its elapsed and its processor time in seconds."""
    start, used = time.perf_counter(), sum(os.times()[2:4])
    command = [sys.executable, "-m", "bloodfilm", *map(str, arguments)]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(source)}, capture_output=True, check=True)
    return time.perf_counter() - start, sum(os.times()[2:4]) - used


def time_export(source: Path, analysis: Path, format_name: str, *options: str) -> tuple[float, float]:
    directory = analysis.with_name("export")
    try:
        return run_command(source, "export", analysis, "--format", format_name, "-o", directory, *options)
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def print_comparison(label: str, earlier: tuple[float, float], current: tuple[float, float]) -> None:
    times = (f"{elapsed:.1f} s ({processor:.1f} s)" for elapsed, processor in (earlier, current))
    print_row(label, *times, f"{current[0] / earlier[0]:.2f} ({current[1] / earlier[1]:.2f})")


def main(data_directory: Path, release_source: Path, work_directory: Path, cell_count: int) -> None:
    if not (films := work_directory / "films").exists():
        table = load_cell_table(data_directory).query("dataset in ('pbc', 'jhu')")
        paths = list(table.path.sample(cell_count, random_state=0))
        for start in range(0, cell_count, CELLS_PER_SPECIMEN):
            gather(paths[start : start + CELLS_PER_SPECIMEN], films / f"p{start}")
    earlier = release_source.resolve(), work_directory / "earlier"
    current = Path(__file__).resolve().parents[1] / "src", work_directory / "current"
    for source, analysis in (earlier, current):
        if not (analysis / "summary.csv").exists():
            run_command(source, "analyze", films, "-o", analysis, "--single-cell")
    print_row("format", "earlier release: elapsed (processor)", "this release", "ratio")
    earlier_times = {}
    for name in FORMATS:
        earlier_times[name] = time_export(*earlier, name)
        label = f"{name}, without the caption search" if name in FORMATS_WITH_PIXELS else name
        print_comparison(label, earlier_times[name], time_export(*current, name, "--no-caption-search"))
    with closing(sqlite3.connect(current[1] / "analysis.sqlite")) as database, database:
        database.execute("DELETE FROM meta WHERE key LIKE 'caption_search:%'")
    print_comparison("coco, with the first search", earlier_times["coco"], time_export(*current, "coco"))
    for name in FORMATS_WITH_PIXELS:
        print_comparison(f"{name}, after the first search", earlier_times[name], time_export(*current, name))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3]), int((sys.argv[4:] or [20_000])[0]))
