"""The demo's two synthetic patients, and their films with simulated camera effects."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import cv2
import numpy as np

from bloodfilm.domain.arrays import UInt8Array
from bloodfilm.domain.details import Details, Sex
from bloodfilm.synthetic import CellDistribution, generate_film
from bloodfilm.synthetic.red_cells import RedCellForm

FIELD_UM = (176, 132)
UM_PER_PX = 0.11
_VIGNETTING = 0.07  # of the light, lost in the corners
_NOISE = 1.6  # grey levels


@dataclass(frozen=True)
class DemoPatient:
    specimen: str
    details: Details
    white_cells: Mapping[str, int]
    spread: CellDistribution
    field_count: int
    seed: int


NORMAL = DemoPatient(
    "demo-normal",
    Details("DEMO-1", "Demo, normal film", "D-0001", "2026-03-02T08:40", "1984-05-14", Sex.FEMALE, 6.8, False, 4.7),
    {"neutrophil": 63, "lymphocyte": 31, "monocyte": 6, "eosinophil": 3, "basophil": 1},
    CellDistribution(red_cover=0.56, platelet_cover=0.0062, max_overlap_um=0.5),
    field_count=13,
    seed=100,
)
LEUKAEMIA = DemoPatient(
    "demo-leukaemia",
    Details("DEMO-2", "Demo, acute leukaemia", "D-0002", "2026-03-02T09:15", "1957-11-03", Sex.MALE, 31.5, False, 2.9),
    {"blast": 24, "neutrophil": 41, "lymphocyte": 22, "monocyte": 7, "immature_granulocyte": 9, "erythroblast": 5},
    CellDistribution(
        0.42,
        0.0016,
        {RedCellForm.TEARDROP: 0.09, RedCellForm.ELLIPTOCYTE: 0.02, RedCellForm.SCHISTOCYTE: 0.005},
        max_overlap_um=0.3,
    ),
    field_count=9,
    seed=200,
)
PATIENTS = (NORMAL, LEUKAEMIA)


def _simulate_camera(pixels: UInt8Array, rng: np.random.Generator) -> UInt8Array:
    height, width = pixels.shape[:2]
    x = np.linspace(-1, 1, width, dtype=np.float32)
    y = np.linspace(-1, 1, height, dtype=np.float32)[:, None]
    illumination = 1 - _VIGNETTING * (x**2 + y**2) / 2
    noise = rng.standard_normal((height, width), np.float32) * _NOISE
    return cv2.convertScaleAbs(pixels * illumination[..., None] + noise[..., None])


def generate_photos(patient: DemoPatient) -> Iterator[np.ndarray]:
    """The fields of a patient's film, in RGB. They are the same every time."""
    rng = np.random.default_rng(patient.seed)
    types = rng.permutation([name for name, number in patient.white_cells.items() for _ in range(number)])
    for number, field_types in enumerate(np.array_split(types, patient.field_count)):
        field = generate_film(
            FIELD_UM, UM_PER_PX, field_types.tolist(), seed=patient.seed + number, spread=patient.spread
        )
        yield _simulate_camera(field.pixels, rng)
