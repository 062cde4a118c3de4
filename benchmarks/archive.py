"""Slides, large batches and Dask: python benchmarks/archive.py DATA [slides] [batches] [dask]"""

import sys
import tempfile
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import pandas as pd
import tifffile
from common import gather, load_cell_table, print_row, run_bloodfilm
from distributed import LocalCluster
from scipy.spatial import KDTree

from bloodfilm import load
from bloodfilm.domain.geometry import compute_centers
from bloodfilm.domain.specimen import Settings
from bloodfilm.domain.vocabulary import WHITE
from bloodfilm.inference.model import Model
from bloodfilm.io.images.scenes import iter_scenes
from bloodfilm.services.analysis import workers
from bloodfilm.services.observation.images import observe_slide

CROP = 352
BLOCK = 16  # crops a side; a slide repeats a few blocks, so that it is quick to write
WHITE_SHARE = 0.42
DASK_TURNS = 3


def build_blocks(data_directory: Path) -> list[tuple[np.ndarray, np.ndarray]]:
    """Mosaics of PBC test crops with one white cell or none, and the centres of those cells."""
    table = load_cell_table(data_directory).query("dataset == 'pbc' and split == 'test'")
    rng = np.random.default_rng(0)

    def load_single_cell_crops(paths: pd.Series, nuclei: int) -> list[np.ndarray]:
        """Crops without a second nucleus, which the labels would not know of."""
        images = [cv2.imread(path, cv2.IMREAD_COLOR_RGB)[4 : 4 + CROP, 4 : 4 + CROP] for path in paths]
        around = np.hypot(*(np.indices((CROP, CROP)) - CROP / 2)) > (115 if nuclei else 45)
        return [image for image in images if (image[around, 1] < 90).sum() < 150]

    white = load_single_cell_crops(table.path[table.cell_type.isin(WHITE)].sample(700, random_state=0), 1)
    platelets = load_single_cell_crops(table.path[table.cell_type == "platelet"], 0)
    blocks = []

    def pick_random(images: list[np.ndarray]) -> np.ndarray:
        return images[rng.integers(len(images))]

    for _ in range(4):
        has_cell = rng.random((BLOCK, BLOCK)) < WHITE_SHARE
        rows = [[pick_random(white if is_white else platelets) for is_white in row] for row in has_cell]
        blocks.append((np.vstack([np.hstack(row) for row in rows]), (np.argwhere(has_cell)[:, ::-1] + 0.5) * CROP))
    return blocks


def write_slide(path: Path, blocks: list, side: int) -> np.ndarray:
    """A pyramid of `side` by `side` blocks with no scale in it. Returns the white cells' centres."""
    layout = np.random.default_rng(1).integers(len(blocks), size=(side, side))
    with tifffile.TiffWriter(path, bigtiff=True) as file:
        for shrink in (1, 4, 16):
            small = [
                cv2.resize(pixels, None, fx=1 / shrink, fy=1 / shrink, interpolation=cv2.INTER_AREA)
                for pixels, _ in blocks
            ]
            count = len(small[0]) // CROP
            tiles = [
                [
                    [imagecodecs.jpeg8_encode(tile.copy(), 85, subsampling="420") for tile in np.hsplit(row, count)]
                    for row in np.vsplit(pixels, count)
                ]
                for pixels in small
            ]
            stream = (tile for row in layout for y in range(count) for block in row for tile in tiles[block][y])
            shape = (side * count * CROP,) * 2 + (3,)
            file.write(
                stream,
                shape=shape,
                dtype="u1",
                tile=(CROP, CROP),
                compression="jpeg",
                subfiletype=int(shrink > 1),
                metadata=None,
            )
    return np.vstack([blocks[layout[y, x]][1] + np.array([x, y]) * BLOCK * CROP for y, x in np.ndindex(side, side)])


def format_detection_counts(boxes: np.ndarray, expected: np.ndarray) -> str:
    times = KDTree(compute_centers(boxes)).query_ball_point(expected, 70, return_length=True)
    return (
        f"{(times == 1).mean():.2%} of {len(expected)} once, {(times > 1).sum()} twice, {len(boxes) - times.sum()} more"
    )


def benchmark_slides(data_directory: Path, work_directory: Path) -> None:
    blocks = build_blocks(data_directory)
    for side in (5, 16):
        expected = write_slide(path := work_directory / f"{side}.tif", blocks, side)
        run = run_bloodfilm("analyze", path, "-o", work_directory / f"slide{side}")
        print_row(
            f"Slide of {(side * BLOCK * CROP) ** 2 / 1e9:.1f} gigapixels",
            run.cost,
            format_detection_counts(load(work_directory / f"slide{side}").cells.boxes, expected),
        )
        if side == 5:
            model = Model.load()
            kept = []
            with workers.create_thread_pool(model) as pool:
                observe_slide(model, next(iter_scenes(path)), Settings(tile_shift=1234), kept.extend, pool.map)
            print_row(
                "The same, with the tile grid shifted",
                format_detection_counts(np.array([cell.corners for cell in kept]), expected),
            )
        path.unlink()


def gather_crops(data_directory: Path, count: int, work_directory: Path) -> Path:
    """PBC's cells, and then those of other sets, in one folder."""
    table = (
        load_cell_table(data_directory)
        .sample(frac=1, random_state=0)
        .sort_values("dataset", key=lambda of: of != "pbc", kind="stable")
    )
    return gather(list(table.path[:count]), work_directory / f"crops{count}")


def benchmark_batches(data_directory: Path, work_directory: Path) -> None:
    for count in (5_000, 50_000):
        run = run_bloodfilm(
            "analyze",
            gather_crops(data_directory, count, work_directory),
            "-o",
            work_directory / f"out{count}",
            "--single-cell",
        )
        print_row(f"{count} crops", run.cost)


def benchmark_dask(data_directory: Path, work_directory: Path) -> None:
    """Local and Dask runs take turns, since a machine's speed drifts by more than they differ."""
    analyze = ("analyze", gather_crops(data_directory, 5_000, work_directory), "--single-cell", "-o")
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    for turn in range(DASK_TURNS):
        local_out, dask_out = work_directory / f"local{turn}", work_directory / f"dask{turn}"
        local = run_bloodfilm(*analyze, local_out)
        with LocalCluster(n_workers=workers.count_cpus(), threads_per_worker=1, **options) as cluster:
            run = run_bloodfilm(*analyze, dask_out, "--scheduler", cluster.scheduler_address)
        same = (dask_out / "cells.csv").read_bytes() == (local_out / "cells.csv").read_bytes()
        times = f"{run.seconds:.1f} s against {local.seconds:.1f} s: {local.seconds / run.seconds:.0%} of the speed"
        print_row("5000 crops on Dask", times, f"same table: {same}")


PARTS = {"slides": benchmark_slides, "batches": benchmark_batches, "dask": benchmark_dask}

if __name__ == "__main__":
    for part in sys.argv[2:] or PARTS:
        with tempfile.TemporaryDirectory() as directory:
            PARTS[part](Path(sys.argv[1]), Path(directory))
