"""What the benchmarks share. Each takes DATA, the folder that `bloodfilm data get all` fills."""

import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import psutil

COMMAND = Path(sys.executable).with_name("bloodfilm")


@dataclass(frozen=True)
class CommandRun:
    seconds: float
    peak_mb: float  # resident memory of the command and its workers together
    processor_seconds: float

    @property
    def cost(self) -> str:
        return f"{self.seconds:.1f} s, {self.processor_seconds:.0f} s of processor time, {self.peak_mb:.0f} MB"


def _get_children_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def run_bloodfilm(*arguments: object, command: Path = COMMAND) -> CommandRun:
    """Run `command`, by default the installed one."""
    start = time.perf_counter()
    used = _get_children_seconds()
    peak = 0
    process = psutil.Popen([command, *map(str, arguments)], stdout=subprocess.DEVNULL)
    while True:
        try:
            peak = max(peak, sum(member.memory_info().rss for member in (process, *process.children(recursive=True))))
            if process.wait(0.1):
                raise SystemExit(f"bloodfilm {arguments[0]} failed")
            return CommandRun(time.perf_counter() - start, peak / 1e6, _get_children_seconds() - used)
        except psutil.TimeoutExpired, psutil.NoSuchProcess:
            continue


def load_cell_table(data_directory: Path) -> pd.DataFrame:
    """cells.csv with WBCAtt's attributes and the published masks. Paths are absolute."""
    table = pd.read_csv(data_directory / "cells.csv", dtype=str)
    attributes = pd.concat(map(pd.read_csv, sorted((data_directory / "wbcatt").glob("*.csv")))).drop(
        columns=["img_name", "label"]
    )
    attributes["path"] = attributes.path.str.replace("PBC_dataset_normal_DIB", "pbc")
    table = table.merge(attributes, on="path", how="left").fillna("")
    table["path"] = f"{data_directory.resolve()}/" + table.path
    masks = table.path.str[:-4].str.replace("sub-images/images", "sub-images/masks") + ".png"
    return table.assign(mask=masks.where(table.dataset.str.match("zheng|bcisc"), ""))


def gather(paths: list, directory: Path) -> Path:
    """Copy files into one folder, under names that say nothing about them."""
    directory.mkdir(parents=True)
    for number, path in enumerate(paths):
        shutil.copyfile(path, directory / f"{number:05}{Path(path).suffix}")
    return directory


def evaluate_rows(rows: pd.DataFrame, work_directory: Path, *options: object) -> dict:
    """The scores.json of `bloodfilm evaluate` on `rows` of the cell table."""
    rows.to_csv(work_directory / "labels.csv", index=False)
    run_bloodfilm(
        "evaluate", work_directory / "labels.csv", "--split", "all", "-o", work_directory / "scores", *options
    )
    return json.loads((work_directory / "scores" / "scores.json").read_text())


def print_row(*fields: object) -> None:
    print("| " + " | ".join(map(str, fields)) + " |", flush=True)
