"""Red cells, platelets and parasites: python benchmarks/red.py DATA WORK [PART ...] [--split val]

The parts are yale, chula, diseases, normal, uganda, lld, mp_idb, iml, nih, counts, giants, clumps, erlangen and time.
Fields are copied under names that carry no diagnosis, and analysed by the command with its defaults. WORK keeps each
analysis, so empty it when the model changes.
"""

import argparse
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from unittest import mock

import numpy as np
from common import print_row
from patients import measure_lld
from red_films import (
    MODEL,
    list_alert_codes,
    load_films,
    print_films,
)
from red_parasites import benchmark_iml, benchmark_mp_idb, benchmark_nih
from red_platelets import (
    benchmark_clumps,
    benchmark_counts,
    benchmark_erlangen,
    benchmark_giants,
)
from red_shapes import (
    benchmark_chula,
    benchmark_diseases,
    benchmark_normal,
    benchmark_uganda,
    benchmark_yale,
)

import bloodfilm
from bloodfilm.domain.conclusion import Conclusion
from bloodfilm.domain.objects import ObservedObjects
from bloodfilm.red_cells import observation

TIMED_FIELDS = 32
LLD_FIELDS = 32  # of each patient


def print_lld(films: Mapping[str, Conclusion]) -> None:
    print_films(films)
    reports = [film.report.red for film in films.values()]
    alert_counts = Counter(code for red in reports for code in list_alert_codes(red))
    suspect_share = sum(red.parasites.suspects for red in reports) / sum(red.red_cells for red in reports)
    print_row(f"LLD, {len(reports)} patients", f"suspects per 1,000 {1000 * suspect_share:.2f}", dict(alert_counts))
    clump_counts = [red.platelets.clumps for red in reports]
    print_row("LLD clumps", f"{sum(clump_counts)} in {np.count_nonzero(clump_counts)} patients")


def benchmark_lld(data_directory: Path, directory: Path, split: str) -> None:
    """The set has no splits."""
    measure_lld(data_directory, directory, LLD_FIELDS)
    print_lld(load_films(directory))


def benchmark_time(data_directory: Path, directory: Path, split: str) -> None:
    """The least of three runs, with and without red cells."""
    paths = sorted(data_directory.glob("phone/images/*.jpg"))[::8][:TIMED_FIELDS]

    def time_analysis() -> float:
        start = time.process_time()
        bloodfilm.analyze(paths, model=MODEL)
        return time.process_time() - start

    whole = []
    white = []
    for _ in range(3):
        whole.append(time_analysis())
        with mock.patch.object(
            observation, observation.observe_tiles.__name__, lambda model, tiles: [ObservedObjects()] * len(tiles)
        ):
            white.append(time_analysis())
    print_row(
        "Phone field",
        f"{1000 * min(whole) / len(paths):.0f} ms",
        f"{min(whole) / min(white):.2f} times white cells alone",
    )


PARTS = {
    part.__name__.removeprefix("benchmark_"): part
    for part in (
        benchmark_yale,
        benchmark_chula,
        benchmark_diseases,
        benchmark_normal,
        benchmark_uganda,
        benchmark_lld,
        benchmark_mp_idb,
        benchmark_iml,
        benchmark_nih,
        benchmark_counts,
        benchmark_giants,
        benchmark_clumps,
        benchmark_erlangen,
        benchmark_time,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--split", choices=("val", "test"), default="test")
    arguments = parser.parse_args()
    for part in arguments.parts:
        name = part if arguments.split == "test" else f"{part}-val"
        PARTS[part](arguments.data, arguments.work / name, arguments.split)
