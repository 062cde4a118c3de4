"""Burnt-in captions: python benchmarks/captions.py DATA FONT_DIRECTORY [SEED]

Draws one random caption, in a font under FONT_DIRECTORY, onto ten images of a patient from a lab that the caption
network never learnt from. The commands analyse and export the first image alone, with and without its caption. More
photos only add to what is erased, so they are exported only for a caption that stays legible. PP-OCR, which is given
each caption's position and angle, judges legibility; it needs `pip install rapidocr`. Seed 0 chose the thresholds.
"""

import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from common import print_row, run_bloodfilm

from bloodfilm.interchange.annotations.caption_erasure import MAX_AVERAGED_PHOTOS
from bloodfilm.io.images.photo import from_jpeg, read_photo, to_jpeg
from bloodfilm.io.images.slide import resize
from bloodfilm.training.captions.overlays import Overlay, draw_overlay

FONT_SIZES_PX = (9, 90)
CAPTIONS_PER_PATIENT = 2
LLD_SIZE = (960, 640)  # its files are squashed
MIN_READ_LENGTH = 3  # consecutive characters that count as a leak

Images = Mapping[str, np.ndarray]  # by relative path


@dataclass(frozen=True)
class CaptionCase:
    clean: np.ndarray  # the first image, without the caption
    captioned: list[np.ndarray]
    overlay: Overlay


def list_patients(data_directory: Path) -> list[tuple[str, list[Path]]]:
    fields = pd.Series(sorted(data_directory.glob("lld/images/*.png")))
    patients = [("lld", list(paths)) for _, paths in fields.groupby([path.name.split("_")[0] for path in fields])]
    return patients + [("lyon", sorted(path.glob("*.jpg"))) for path in sorted(data_directory.glob("lyon/*/"))]


def draw_captions(images: list[np.ndarray], fonts: list[Path], seed: int) -> tuple[list[np.ndarray], Overlay]:
    """Return `images` with the same caption, after JPEG compression, and that caption."""
    captioned = []
    for image in images:
        rng = np.random.default_rng(seed)
        size = round(np.exp(rng.uniform(*np.log([FONT_SIZES_PX[0], min(FONT_SIZES_PX[1], len(image) / 7)]))))
        image = image.copy()
        overlay = draw_overlay(image, rng, fonts, size, is_whole=True, background=images[0].mean(axis=(0, 1)))
        captioned.append(from_jpeg(to_jpeg(image, int(rng.integers(75, 96)))))
    return captioned, overlay


def iter_cases(data_directory: Path, font_directory: Path, seed: int) -> Iterator[CaptionCase]:
    rng = np.random.default_rng(seed)
    fonts = sorted(path for path in font_directory.rglob("*.[ot]tf") if not path.name.startswith("DejaVu"))
    for name, paths in list_patients(data_directory):
        images = [read_photo(path).pixels for path in rng.permutation(paths)[:MAX_AVERAGED_PHOTOS]]
        images = [resize(image, *LLD_SIZE) for image in images] if name == "lld" else images
        for shift in range(CAPTIONS_PER_PATIENT):
            images = images[shift:] + images[:shift]
            yield CaptionCase(images[0], *draw_captions(images, fonts, int(rng.integers(2**32))))


def pad_to_distinct_sizes(images: Images) -> Images:
    """Pad the right and bottom edges, so that no photo's caption is erased as one that recurs in the same camera."""
    return {
        name: cv2.copyMakeBorder(pixels, 0, index // 16, 0, index % 16, cv2.BORDER_REPLICATE)
        for index, (name, pixels) in enumerate(images.items())
    }


def export_images(images: Images, *options: str) -> Images:
    """Analyse `images`, and return their copies in a COCO export. An image without blood has none."""
    with tempfile.TemporaryDirectory() as work:
        inputs, analysis, export = (Path(work, name) for name in ("inputs", "analysis", "export"))
        for name, pixels in images.items():
            (inputs / name).parent.mkdir(parents=True, exist_ok=True)
            cv2.imwrite(inputs / name, cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))
        run_bloodfilm("analyze", inputs, "-o", analysis)
        run_bloodfilm("export", analysis, "--format", "coco", "--keep-names", "-o", export, *options)
        directory = export / "images" / "default"
        return {path.relative_to(directory).as_posix(): read_photo(path).pixels for path in directory.rglob("*.png")}


class LegibilityJudge:
    def __init__(self) -> None:
        from rapidocr import RapidOCR  # after bloodfilm, which disables ONNX Runtime's telemetry

        self._engine = RapidOCR(
            params={"Global.log_level": "error", "EngineConfig.onnxruntime.intra_op_num_threads": 1}
        )

    def is_legible(self, image: np.ndarray, overlay: Overlay) -> bool:
        line = cv2.warpAffine(image, overlay.transform, overlay.size, flags=cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP)
        result = self._engine(cv2.cvtColor(line, cv2.COLOR_RGB2BGR), use_det=False, use_cls=False)
        texts = ("".join(text.casefold().split()) for text in (overlay.text, "".join(result.txts or ())))
        return SequenceMatcher(None, *texts).find_longest_match().size >= MIN_READ_LENGTH


def main(cases: list[CaptionCase]) -> None:
    judge = LegibilityJudge()
    cases_by_name = {f"{index}/0.png": case for index, case in enumerate(cases)}
    captioned = pad_to_distinct_sizes({name: case.captioned[0] for name, case in cases_by_name.items()})

    def list_legible(images: Images) -> list[str]:
        return [name for name, pixels in images.items() if judge.is_legible(pixels, cases_by_name[name].overlay)]

    print_row("after", "captions", "legible")
    print_row("no erasure", len(cases), len(list_legible(captioned)))
    print_row("analysis", len(cases), len(list_legible(export_images(captioned, "--no-caption-search"))))
    leaks = list_legible(export_images(captioned))
    print_row("export of 1 photo", len(cases), len(leaks))
    for label, pattern in (("10 photos", "0/{}.png"), ("10 specimens", "{}/0.png")):
        copies = {
            name: export_images({pattern.format(i): pixels for i, pixels in enumerate(cases_by_name[name].captioned)})
            for name in leaks
        }
        first_copies = {name: images["0/0.png"] for name, images in copies.items()}
        print_row(f"export of {label}", len(cases), len(list_legible(first_copies)))
    clean = pad_to_distinct_sizes({name: case.clean for name, case in cases_by_name.items()})
    shares = [(pixels != clean[name]).any(axis=2).mean() for name, pixels in export_images(clean).items()]
    print_row("clean images altered", len(shares), np.count_nonzero(shares), f"{np.mean(shares):.3%} of all pixels")


if __name__ == "__main__":
    main(list(iter_cases(Path(sys.argv[1]), Path(sys.argv[2]), int((sys.argv[3:] or [1])[0]))))
