"""This release beside another, in alternating runs: python benchmarks/releases.py DATA OTHER_COMMAND [PART ...]

OTHER_COMMAND is the other release's `bloodfilm`. The parts are lld, phone, iml_malaria, cold and video.
"""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2
import video
from cached_inputs import FIELDS, BenchmarkContext
from common import COMMAND, gather, print_row, run_bloodfilm
from patients import LLD_FIELD_SIZE

FIELD_COUNT = 100  # about what a differential count needs
REPEAT_COUNT = 2


def make_lld_fields(context: BenchmarkContext) -> Path:
    (directory := context.inputs / "lld").mkdir()
    paths = sorted(context.data.glob("lld/images/*.png"))
    for index, path in enumerate(paths[:: len(paths) // FIELD_COUNT][:FIELD_COUNT]):
        pixels = cv2.resize(cv2.imread(path), LLD_FIELD_SIZE, interpolation=cv2.INTER_CUBIC)
        cv2.imwrite(directory / f"{index}.png", pixels)
    return directory


def copy_fields(name: str, count: int, context: BenchmarkContext) -> Path:
    return gather(sorted(context.data.glob(FIELDS[name]))[-count:], context.inputs / name)


PARTS: dict[str, Callable[[BenchmarkContext], Path]] = {
    "lld": make_lld_fields,
    "phone": partial(copy_fields, "phone", FIELD_COUNT),
    "iml_malaria": partial(copy_fields, "iml_malaria", FIELD_COUNT),
    "cold": partial(copy_fields, "bcisc", 1),
    "video": partial(video.make_video, "steady", video.STEADY_PAN, False),
}


def time_analysis(command: Path, directory: Path) -> float:
    with tempfile.TemporaryDirectory() as output_directory:
        return run_bloodfilm("analyze", directory, "-o", output_directory, command=command).seconds


def main(context: BenchmarkContext, other_command: Path, parts: list[str]) -> None:
    print_row("Input", "Other", "This", "Share of the other's time")
    for part in parts or PARTS:
        directory = PARTS[part](context)
        runs = [
            [time_analysis(command, directory) for command in (other_command, COMMAND)] for _ in range(REPEAT_COUNT)
        ]
        other_seconds, seconds = map(min, zip(*runs, strict=True))
        print_row(part, f"{other_seconds:.1f} s", f"{seconds:.1f} s", f"{seconds / other_seconds:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        main(BenchmarkContext(Path(sys.argv[1]), Path(work), Path(work)), Path(sys.argv[2]), sys.argv[3:])
