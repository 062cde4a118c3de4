"""The commands and the Python interface on 20,000 cells: python benchmarks/commands.py DATA

The cells are single-cell crops in 100 specimens, so that each is a file of its own: the slowest case.
"""

import sys
import tempfile
import time
from pathlib import Path

from common import gather, load_cell_table, print_row, run_bloodfilm

import bloodfilm as api
from bloodfilm.interchange.formats import FORMATS

SPECIMENS = 100
CELLS_EACH = 200


def time_commands(paths: list[str], work_directory: Path) -> None:
    for number in range(SPECIMENS):
        gather(paths[number::SPECIMENS], work_directory / "films" / f"p{number}")
    out = work_directory / "out"
    analyze = ("analyze", work_directory / "films", "-o", out, "--single-cell")
    arguments = {"analyze": analyze, "analyze again, with nothing changed": analyze}
    arguments |= {f"export {name}": ("export", out, "--format", name, "-o", work_directory / name) for name in FORMATS}
    arguments["import coco"] = ("import", out, work_directory / "coco" / "coco.json")
    arguments["explain, one cell"] = ("explain", paths[0], "-o", work_directory / "why.png")
    for name, command in arguments.items():
        run = run_bloodfilm(*command)
        print_row(name, f"{run.seconds:.1f} s", f"{run.peak_mb:.0f} MB")


def time_python_calls(paths: list[str], out: Path) -> None:
    for name, call in (
        ("load", lambda: api.load(out).to_pandas()),
        ("analyze, 2,000 crops", lambda: api.analyze(paths[:2000], single_cell=True)),
    ):
        start = time.perf_counter()
        call()
        print_row(f"Python: {name}", f"{time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    table = load_cell_table(Path(sys.argv[1])).query("dataset in ('pbc', 'jhu')")
    crops = list(table.path.sample(SPECIMENS * CELLS_EACH, random_state=0))
    with tempfile.TemporaryDirectory() as directory:
        time_commands(crops, Path(directory))
        time_python_calls(crops, Path(directory) / "out")
