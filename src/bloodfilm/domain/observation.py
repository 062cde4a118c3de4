"""What was observed in one image, with its quality hints. It depends on that image alone."""

from dataclasses import dataclass, field
from enum import StrEnum

from bloodfilm.domain.arrays import FloatArray
from bloodfilm.domain.cells import Reason
from bloodfilm.domain.objects import ObservedObjects


class QualityHint(StrEnum):
    TOO_THICK = "too_thick"
    TOO_THIN = "too_thin"
    OUT_OF_FOCUS = "out_of_focus"
    LOW_POWER = "low_power"
    NO_BLOOD = "no_blood"

    @property
    def label(self) -> str:
        """The fault in a few words, such as "too thick"."""
        return _LABELS_AND_ADVICE[self][0]

    @property
    def advice(self) -> str:
        """What to do, as a whole sentence."""
        return _LABELS_AND_ADVICE[self][1]


_LABELS_AND_ADVICE = {
    QualityHint.TOO_THICK: ("too thick", "Move towards the tail of the film, to where the red cells only just touch."),
    QualityHint.TOO_THIN: (
        "too thin",
        "Move away from the tail of the film, to where the red cells lie close together.",
    ),
    QualityHint.OUT_OF_FOCUS: (
        "out of focus",
        "Focus until the edges of the red cells are sharp, and hold the camera still.",
    ),
    QualityHint.LOW_POWER: (
        "too low a power",
        "Use the 100× or 50× oil objective, and save the photo at its full size.",
    ),
    QualityHint.NO_BLOOD: (
        "no blood film",
        "Check that this is a stained blood film, lit, in focus and at 40× or more.",
    ),
}


class ImageKind(StrEnum):
    UNREAD = ""
    CROP = "crop"
    FIELD = "field"
    SLIDE = "slide"


@dataclass(frozen=True, slots=True)
class ImageRecord:
    """One row of images.csv: a photo, a scene of a file, a frame of a video, or a file that could not be read."""

    specimen: str = ""
    image: str = ""
    error: str = ""
    note: str = ""
    um_per_px: float | None = None
    scale_source: str = ""  # user, metadata, red cells, white cell or specimen
    red_cells: int | None = None
    platelets: int | None = None
    width: int | None = None
    height: int | None = None
    kind: ImageKind = ImageKind.UNREAD
    bounds_x: int | None = None  # where a slide's scanned area starts; QuPath counts from there
    bounds_y: int | None = None
    model: str = ""  # its name and identity
    hints: tuple[QualityHint, ...] = ()  # retake advice
    # The rest is not in images.csv.
    id: int = 0  # in the store; 0 for a file that gave no image
    file: int = 0  # the id of its file
    key: str = ""  # stable identifier, independent of the file's path
    orientation: int = 1  # the file's EXIF orientation, which the image has undone
    stretch: tuple[float, float] = (1.0, 1.0)  # by which the file's oblong pixels were made square
    # The x, y, width and height of each masked caption or scale bar. None if the image was never searched for them.
    captions: tuple[tuple[int, int, int, int], ...] | None = None

    @property
    def size(self) -> tuple[int, int]:
        """The upright image's width and height; zeros for an unread file."""
        return self.width or 0, self.height or 0

    @property
    def remark(self) -> str:
        """The note and the retake advice, joined."""
        return "; ".join(filter(None, [self.note, *(f"{hint.label}. {hint.advice}" for hint in self.hints)]))


@dataclass(frozen=True)
class CellCrop:
    """The JPEG crop and outline of one cell, stored apart from the cell table."""

    jpeg: bytes
    window: tuple[int, int, int]  # left, top and side of the crop, in image pixels
    outline: bytes | None = None  # see geometry.unpack_outline


@dataclass(frozen=True)
class Detection:
    """One cell in one image."""

    box: tuple[int, int, int, int]  # x, y, width and height, in image pixels
    fault: Reason  # image defect that prevents classification
    sharpness: float
    measurements: dict[str, float]
    logits: FloatArray  # of all the model's heads, before calibration
    embedding: FloatArray
    crop: CellCrop

    @property
    def corners(self) -> tuple[int, int, int, int]:
        """Left, top, right and bottom."""
        x, y, width, height = self.box
        return x, y, x + width, y + height


@dataclass(frozen=True)
class Observation:
    record: ImageRecord
    part: str = ""  # which scene or frame of its file
    detections: list[Detection] = field(default_factory=list)
    overview: bytes | None = None  # a JPEG of the whole image
    shows_blood: bool = False  # only such an image is evidence of whose film a folder holds
    landmarks: bytes = b""  # by which overlapping images are matched
    objects: ObservedObjects | None = None  # red cells and platelets; None where they were not assessed
