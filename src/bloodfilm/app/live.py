"""The live count: stores a camera's new, sharp frames as photos, and returns outlines for the current frame."""

import io
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from datetime import datetime

import numpy as np
from PIL import Image

from bloodfilm.app.analysis_queue import AnalysisQueue
from bloodfilm.app.uploads import Uploads
from bloodfilm.domain import geometry
from bloodfilm.domain.cells import Cell
from bloodfilm.domain.conclusion import Conclusion
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.observation import QualityHint
from bloodfilm.io.images.video import Frame
from bloodfilm.registration.frame_selection import SHARPNESS_SIDE_PX, FrameSelector, TrackingThumbnail
from bloodfilm.store.store import Store

MAX_FRAME_BYTES = 16 << 20
FRAME_SIDES_PX = range(64, 4097)
PICKER_TIMEOUT_S = 0.4
BLUR_WARNING_DELAY_S = 0.7  # longer than the blur from a moving stage
MAX_TRACKED_FIELDS = 4
MAX_OPEN_CAMERAS = 4


class CameraFrame(Frame):
    """A frame that is kept as JPEG. Only a small greyscale copy is decoded, since few frames are stored."""

    def __init__(self, number: int, seconds: float, jpeg: bytes) -> None:
        self.number = number
        self.seconds = seconds
        self.jpeg = jpeg
        try:
            image = Image.open(io.BytesIO(jpeg), formats=["JPEG"])
            self.size = image.size
            if not all(side in FRAME_SIDES_PX for side in image.size):
                raise BloodfilmError(f"a frame's sides must have {FRAME_SIDES_PX[0]} to {FRAME_SIDES_PX[-1]} pixels")
            zoom = SHARPNESS_SIDE_PX / 2 / max(image.size)
            image.draft("L", (max(1, int(image.width * zoom)), max(1, int(image.height * zoom))))
            self._grey = np.asarray(image.convert("L"))
        except (OSError, Image.DecompressionBombError) as error:
            raise BloodfilmError("the camera's frame is not a whole JPEG") from error

    @property
    def grey(self) -> np.ndarray:
        return self._grey


@dataclass(frozen=True)
class Contour:
    id: str  # of the cell
    path: str  # SVG, in the pixels of its field


@dataclass(frozen=True)
class Overlay:
    """An analysed field's cells, and the offset of its top left corner in the current frame."""

    x: float
    y: float
    cells: list[Contour]


@dataclass
class _TrackedField:
    name: str
    miniature: TrackingThumbnail
    contours: list[Contour] | None = None  # until it has been analysed


@dataclass
class _CameraSession:
    picker: FrameSelector = field(default_factory=lambda: FrameSelector(PICKER_TIMEOUT_S))
    fields: deque[_TrackedField] = field(default_factory=lambda: deque(maxlen=MAX_TRACKED_FIELDS))
    frames: int = 0
    sharp_at_s: float = field(default_factory=time.monotonic)
    hints: tuple[QualityHint, ...] = ()  # of the field that was analysed last


class LiveCounts:
    """The open camera sessions, by specimen id and the page's session id."""

    def __init__(self, store: Store, uploads: Uploads, analyser: AnalysisQueue) -> None:
        self._store = store
        self._uploads = uploads
        self._analyser = analyser
        self._lock = threading.Lock()
        self._cameras: dict[tuple[str, str], _CameraSession] = {}

    def _store_frames(self, specimen_id: str, camera: _CameraSession, frames: list[Frame]) -> None:
        for frame in frames:
            assert isinstance(frame, CameraFrame)
            with self._uploads.create_temporary_path(len(frame.jpeg)) as incoming:
                incoming.write_bytes(frame.jpeg)
                name = f"live-{datetime.now():%Y%m%d-%H%M%S}-{frame.number}.jpg"
                name = self._uploads.store_file(specimen_id, name, incoming).name
                camera.fields.append(_TrackedField(name, TrackingThumbnail(frame.grey)))
            self._store.events.add_file(specimen_id, name)
        if frames:
            self._analyser.start(specimen_id)

    def _build_contour(self, cell: Cell) -> Contour:
        left, top, right, bottom = cell.corners
        packed = self._store.thumbnails.load_crop(cell.cell_id).outline
        ring = (
            geometry.unpack_outline(packed).cell
            if packed
            else np.array([left, top, right, top, right, bottom, left, bottom])
        )
        return Contour(cell.cell_id, "M" + " ".join(map(str, ring.round().astype(int).ravel().tolist())) + "Z")

    def _update_from_conclusion(self, camera: _CameraSession, conclusion: Conclusion) -> None:
        analysed = {image.image: image for image in conclusion.images if image.id}
        for tracked in camera.fields:
            if tracked.contours is None and tracked.name in analysed:
                cells = conclusion.cells.take(conclusion.cells["image"] == tracked.name)
                tracked.contours = [self._build_contour(cell) for cell in cells.records()]
        live_images = [image for name, image in analysed.items() if name.startswith("live-")]
        camera.hints = max(live_images, key=lambda image: image.id).hints if live_images and camera.fields else ()

    @staticmethod
    def _locate_overlays(camera: _CameraSession, frame: CameraFrame) -> list[Overlay]:
        outlined_fields = [tracked for tracked in reversed(camera.fields) if tracked.contours]
        if not outlined_fields:
            return []
        miniature = TrackingThumbnail(frame.grey)
        scale_x, scale_y = np.divide(frame.size, miniature.edges.shape[::-1]).tolist()
        return [
            Overlay(-shift.real * scale_x, -shift.imag * scale_y, tracked.contours or [])
            for tracked in outlined_fields
            if (shift := miniature.locate_in(tracked.miniature)) is not None
        ]

    def add_frame(
        self, conclusion: Conclusion, session: str, jpeg: bytes
    ) -> tuple[list[Overlay], tuple[QualityHint, ...]]:
        """Process a camera's next frame. Return the overlays to draw on it, and hints on image quality."""
        specimen_id = conclusion.specimen.id
        with self._lock:
            camera = self._cameras.setdefault((specimen_id, session), _CameraSession())
            if len(self._cameras) > MAX_OPEN_CAMERAS:  # a closed page never calls `stop`
                del self._cameras[next(iter(self._cameras))]
            frame = CameraFrame(camera.frames, time.monotonic(), jpeg)
            camera.frames += 1
            self._store_frames(specimen_id, camera, camera.picker.add(frame))
            self._update_from_conclusion(camera, conclusion)
            if not camera.picker.is_blurred:
                camera.sharp_at_s = frame.seconds
            is_blurred = frame.seconds - camera.sharp_at_s > BLUR_WARNING_DELAY_S
            return self._locate_overlays(camera, frame), (QualityHint.OUT_OF_FOCUS,) if is_blurred else camera.hints

    def stop(self, specimen_id: str, session: str) -> None:
        with self._lock:
            camera = self._cameras.pop((specimen_id, session), None)
            if camera and not self._store.specimens.get_active(specimen_id).sealed:
                self._store_frames(specimen_id, camera, camera.picker.finish())
