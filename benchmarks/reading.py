"""How often real fields get a hint, and how long files take to open: python benchmarks/reading.py DATA"""

import sys
import time
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
from common import print_row

from bloodfilm.detection import quality, tiles
from bloodfilm.detection.scale import estimate_scale
from bloodfilm.inference.model import Model
from bloodfilm.io.images.scenes import open_scene
from bloodfilm.io.images.slide import Photo, Slide

FIELDS = {
    "bccd": "JPEGImages/*",
    "bcisc": "original-images/*/*.jpg",
    "chula": "Dataset/*",
    "chula_diseases": "*/*",
    "iml_malaria": "IML_Malaria/*.JPG",
    "phone": "images/*",
}
DEGRADED_PER_SET = 8


def list_hints(field: Slide, model: Model) -> list[str]:
    scale = estimate_scale(field, model.detector)
    tile = next(tiles.iter_tiles(field, model.detector, scale))
    view = tiles.compute_view(field, model.detector, scale, tile)
    field_hints = quality.assess_quality(field, scale, view, tiles.detect_cells(field, view, scale, tile))
    return [hint.label for hint in field_hints] + ["tissue"] * quality.is_tissue(view, field)


def degrade_field(field: Slide, model: Model) -> dict[str, np.ndarray]:
    zoom = estimate_scale(field, model.detector).um_per_px / 0.2
    rgb = field.read_region(0, 0, field.width, field.height, (round(field.width * zoom), round(field.height * zoom)))
    glass = np.percentile(rgb, 98, axis=(0, 1))
    layers = [layer / glass for layer in (rgb, rgb[::-1], rgb[:, ::-1], rgb[::-1, ::-1])]
    return {
        "blurred by 0.8 µm": cv2.GaussianBlur(rgb, (0, 0), 4),
        "shrunk to 0.6 µm per pixel": cv2.resize(rgb, None, fx=1 / 3, fy=1 / 3, interpolation=cv2.INTER_AREA),
        "four layers deep": (np.prod(layers, axis=0) * glass).clip(0, 255).astype(np.uint8),
    }


def time_opening_ms(paths: list[Path]) -> float:
    for path in paths:
        path.read_bytes()
    start = time.process_time()
    for path in paths:
        open_scene(path)
    return 1000 * (time.process_time() - start) / len(paths)


def main(data_directory: Path) -> None:
    cv2.setNumThreads(1)
    model = Model.load()
    faults: dict[str, Counter] = {}
    for name, pattern in FIELDS.items():
        paths = sorted((data_directory / name).glob(pattern))
        print_row(
            name, len(paths), dict(Counter(hint for path in paths for hint in list_hints(open_scene(path), model)))
        )
        for path in paths[:: len(paths) // DEGRADED_PER_SET][:DEGRADED_PER_SET]:
            for fault, rgb in degrade_field(open_scene(path), model).items():
                faults.setdefault(fault, Counter()).update(list_hints(Photo(rgb), model))
    for fault, counts in faults.items():
        print_row(fault, DEGRADED_PER_SET * len(FIELDS), dict(counts))
    for name, pattern in (("A crop", "pbc/ig/*.jpg"), ("A 12-megapixel photo", "phone/images/*")):
        print_row(name, f"{time_opening_ms(sorted(data_directory.glob(pattern))[:100]):.2f} ms to open")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
