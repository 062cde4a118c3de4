"""Does a video panned over real fields give the same cells as those fields do as stills, and how fast?

python benchmarks/video.py DATA [steady] [restless] [eyepiece] [--inputs FOLDER]
"""

from functools import partial
from pathlib import Path

import cv2
import numpy as np
import shots
from cached_inputs import SAME_CELL, AnalysisRun, BenchmarkContext, main, save_jpeg
from common import print_row

from bloodfilm.io.images import photo

FIELDS = 16
WIDTH, HEIGHT = 1920, 1080
FRAMES_PER_S = 30
STEADY_PAN = shots.make_steady_pan(FIELDS)


def _save_stills(paths: list[Path], directory: Path) -> None:
    """At 1080p and under one lamp, as the fields of one film would be."""
    for number, path in enumerate(paths):
        field = cv2.resize(photo.read_photo(path).pixels, (WIDTH, 1440), interpolation=cv2.INTER_AREA)[
            180 : 180 + HEIGHT
        ]
        gains = shots.GLASS / np.percentile(field[::8, ::8], 90, axis=(0, 1))
        save_jpeg(cv2.transform(field, np.diag(gains)), directory / f"{number:02}.jpg")


def _save_video(stills: Path, poses: list[shots.Pose], has_rim: bool, directory: Path) -> None:
    directory.mkdir()
    fields = [photo.read_photo(path).pixels for path in sorted(stills.iterdir())]
    shots.write_video(directory / "pan.mp4", shots.render_pan(fields, poses, has_rim), (WIDTH, HEIGHT))


def _match_cells(stills: AnalysisRun, video: AnalysisRun, lefts_px: np.ndarray) -> tuple[int, int, int, int]:
    """The white cells of the stills, and of those how many the video counts once, and more often; and its others."""
    expected = stills.read_cells().query("counts")
    detected = video.read_cells().query("counts")
    frame_numbers = (detected.image.str.split("#").str[1].astype(int) * FRAMES_PER_S / 1000).round().astype(int)
    true_positions = (expected.centre + expected.stem.astype(int) * WIDTH).to_numpy()
    distances = np.abs((detected.centre.to_numpy() + lefts_px[frame_numbers])[:, None] - true_positions)
    is_known = (distances / expected[["width", "height"]].max(axis=1).to_numpy()).min(axis=1) < SAME_CELL
    times = np.bincount(distances.argmin(axis=1)[is_known], minlength=len(expected))
    return len(expected), int((times == 1).sum()), int((times > 1).sum()), int((~is_known).sum())


def _make_stills(context: BenchmarkContext) -> Path:
    return context.get_input_directory("stills", partial(_save_stills, context.list_fields("bcisc", FIELDS)))


def make_video(name: str, poses: list[shots.Pose], has_rim: bool, context: BenchmarkContext) -> Path:
    return context.get_input_directory(name, partial(_save_video, _make_stills(context), poses, has_rim))


def measure(name: str, poses: list[shots.Pose], has_rim: bool, context: BenchmarkContext) -> None:
    as_stills = context.run_analysis(_make_stills(context))
    as_video = context.run_analysis(make_video(name, poses, has_rim, context))
    print_row(
        "Pan", "White cells in stills", "Once", "Twice", "Others", "Red cells in stills", "In video", "Frames picked"
    )
    white = _match_cells(as_stills, as_video, shots.compute_left_edges(poses, FIELDS, WIDTH, has_rim))
    red = [analysis.read_table("summary").red_cells[0] for analysis in (as_stills, as_video)]
    print_row(name, *white, *red, f"{len(as_video.read_table('images'))} of {len(poses)}")
    speed = len(poses) / FRAMES_PER_S / as_video.run.seconds
    print_row(f"{speed:.1f} times real time", f"{as_video.run.peak_mb:.0f} MB")


if __name__ == "__main__":
    main(
        {
            "steady": partial(measure, "steady", STEADY_PAN, False),
            "restless": partial(measure, "restless", shots.make_restless_pan(FIELDS), False),
            "eyepiece": partial(measure, "eyepiece", STEADY_PAN, True),
        }
    )
