"""Cached inputs and their analyses, for the benchmarks of overlaps and video."""

import argparse
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from common import CommandRun, run_bloodfilm

from bloodfilm.io.images import photo
from bloodfilm.registration.geometry import to_complex

FIELDS = {
    "bcisc": "bcisc/original-images/*/*.jpg",
    "iml_malaria": "iml_malaria/IML_Malaria/*.JPG",
    "phone": "phone/images/*.jpg",
}
SAME_CELL = 0.55  # of its width


@dataclass(frozen=True)
class AnalysisRun:
    run: CommandRun
    directory: Path

    def read_table(self, name: str) -> pd.DataFrame:
        return pd.read_csv(self.directory / f"{name}.csv", dtype={"duplicate_of": str}).fillna({"duplicate_of": ""})

    def read_cells(self) -> pd.DataFrame:
        table = self.read_table("cells")
        centres = to_complex(table[["x", "y"]].to_numpy() + table[["width", "height"]].to_numpy() / 2)
        names = [Path(image).stem for image in table.image]
        return table.assign(centre=centres, stem=names, counts=table.duplicate_of == "")


@dataclass(frozen=True)
class BenchmarkContext:
    data: Path
    inputs: Path
    work: Path

    def get_input_directory(self, name: str, make: Callable[[Path], object]) -> Path:
        """An input directory, which `make` fills unless an earlier run has."""
        directory = self.inputs / name
        if not directory.exists():
            with tempfile.TemporaryDirectory(dir=self.inputs) as unfinished:
                make(Path(unfinished, name))
                Path(unfinished, name).rename(directory)
        return directory

    def run_analysis(self, directory: Path, *options: str) -> AnalysisRun:
        out = Path(tempfile.mkdtemp(dir=self.work)) / "out"
        return AnalysisRun(run_bloodfilm("analyze", directory, "-o", out, *options), out)

    def list_fields(self, name: str, count: int) -> list[Path]:
        paths = sorted(self.data.glob(FIELDS[name]))
        return paths[1 :: len(paths) // count][:count]


def save_jpeg(pixels: np.ndarray, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(photo.to_jpeg(pixels))


def main(parts: Mapping[str, Callable[[BenchmarkContext], None]]) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(parts)}; by default all")
    parser.add_argument("--inputs", type=Path, help="keep what is made in this folder, for the next run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work_directory:
        context = BenchmarkContext(options.data, options.inputs or Path(work_directory), Path(work_directory))
        context.inputs.mkdir(parents=True, exist_ok=True)
        for part in options.parts or parts:
            parts[part](context)
