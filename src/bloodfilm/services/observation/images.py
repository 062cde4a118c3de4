"""Observing photos, slides and batches of files."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress, islice

import numpy as np

from bloodfilm.detection import maps, tiles
from bloodfilm.detection.captions import CaptionBox, find_captions, mask_slide
from bloodfilm.detection.quality import assess_quality
from bloodfilm.detection.scale import DetectorView, ScaleEstimate, estimate_scale
from bloodfilm.domain.errors import UnreadableImageError
from bloodfilm.domain.observation import Detection, ImageKind, ImageRecord, Observation, QualityHint
from bloodfilm.domain.specimen import Settings
from bloodfilm.inference.model import Model
from bloodfilm.io.images.scenes import Scene, iter_scenes
from bloodfilm.io.images.slide import Photo
from bloodfilm.io.images.sources import Source, check_unchanged
from bloodfilm.red_cells.observation import merge_tiles
from bloodfilm.registration.landmarks import pack_landmarks
from bloodfilm.services.observation import single_cell
from bloodfilm.services.observation.tiles import (
    Overview,
    TileObservation,
    TileSearch,
    observe_slide_tile,
    observe_tiles,
    search_tile,
)
from bloodfilm.white_cells.observation import analyze_cells

NO_BLOOD_NOTE = "no blood film: no red or white cells were recognised"
MIN_RED_CELL_COUNT = 6  # to call an image with no white cell a film
DetectionSink = Callable[[list[Detection]], None]
TileMapper = Callable[[Callable, list[tiles.Tile]], Iterator[TileObservation]]


@dataclass(frozen=True)
class _ImageContext:
    scene: Scene
    scale: ScaleEstimate
    kind: ImageKind
    model: Model
    captions: tuple[CaptionBox, ...] = ()

    @property
    def needs_detection(self) -> bool:
        """Whether to run detection. A slide may contain blood outside every probe."""
        return self.scale.shows_blood or (self.kind is ImageKind.SLIDE and bool(self.scale.source))

    def list_tiles(self, shift: int) -> list[tiles.Tile]:
        return (
            list(tiles.iter_tiles(self.scene.slide, self.model.detector, self.scale, shift))
            if self.needs_detection
            else []
        )

    def build_record(self, note: str, red_cells: int, platelets: int) -> ImageRecord:
        slide = self.scene.slide
        bounds_x, bounds_y = slide.origin if self.kind is ImageKind.SLIDE else (None, None)
        return ImageRecord(
            note=note,
            um_per_px=round(self.scale.um_per_px, 5) if self.scale.is_measured else None,
            scale_source=self.scale.source,
            red_cells=red_cells,
            platelets=platelets,
            width=slide.width,
            height=slide.height,
            kind=self.kind,
            bounds_x=bounds_x,
            bounds_y=bounds_y,
            model=f"{self.model.card.name} ({self.model.identity})",
            orientation=self.scene.orientation,
            stretch=self.scene.stretch,
            captions=self.captions,
        )


def _merge_tiles(
    image: _ImageContext,
    tile_observations: Iterable[TileObservation],
    detection_sink: DetectionSink,
    stop_at: int | None = None,
) -> Observation:
    """Merge tile observations, given in row-major order, and pass their detections to `detection_sink`."""
    overview = Overview(image.scene.slide, image.scale, image.kind is ImageKind.SLIDE)
    seams = tiles.SeamDeduplicator()
    notes = [image.scale.note]
    objects = []
    detection_count = white_count = red_cells = platelets = 0
    for part in tile_observations:
        is_new = seams.mark_new(np.array([cell.corners for cell in part.detections], float).reshape(-1, 4), part.tile)
        detection_sink(list(compress(part.detections, is_new)))
        overview.add(part.tile, part.thumbnail)
        objects.append(part.objects)
        detection_count += int(is_new.sum())
        white_count += sum(compress(part.is_typed_white, is_new))
        red_cells += part.red_cells
        platelets += part.platelets
        if stop_at and white_count >= stop_at:
            notes.append(f"stopped at {white_count} white cells; the rest was not searched")
            break
    if not detection_count and red_cells < MIN_RED_CELL_COUNT:
        # No overview is stored: the image may be a slide label or request form with the patient's name.
        return Observation(image.build_record(NO_BLOOD_NOTE, red_cells, platelets), image.scene.part)
    record = image.build_record("; ".join(filter(None, notes)), red_cells, platelets)
    return Observation(
        record,
        image.scene.part,
        [],
        overview.to_jpeg(),
        shows_blood=True,
        objects=merge_tiles(objects, image.model.card.red_cells),
    )


def _pack_landmarks(views: Sequence[DetectorView], box_sets: Sequence[maps.DetectedBoxes], um_per_px: float) -> bytes:
    boxes = np.concatenate([tile_boxes.boxes for tile_boxes in box_sets])
    return pack_landmarks(
        views, boxes, np.concatenate([tile_boxes.kinds for tile_boxes in box_sets]) == maps.WHITE, um_per_px
    )


def _observe_crop(image: _ImageContext, centre: single_cell.CentralCell, detection: Detection) -> Observation:
    _, red_cells, platelets = np.bincount(centre.surrounding_boxes.kinds, minlength=3).tolist()
    if not centre.is_cell and red_cells < MIN_RED_CELL_COUNT and single_cell.is_no_cell(image.model, detection):
        return Observation(
            image.build_record(NO_BLOOD_NOTE, 0, 0), image.scene.part, [single_cell.blank_crop(detection)]
        )
    record = image.build_record(image.scale.note if centre.view else NO_BLOOD_NOTE, red_cells, platelets)
    landmarks = (
        _pack_landmarks([centre.view], [centre.surrounding_boxes], image.scale.um_per_px) if centre.view else b""
    )
    return Observation(record, image.scene.part, [detection], shows_blood=bool(centre.view), landmarks=landmarks)


def _observe_crops(images: list[_ImageContext], model: Model) -> list[Observation]:
    centres = [single_cell.locate_central_cell(image.scene.slide, model, image.scale) for image in images]
    regions = [centre.to_region(image.scene.slide) for image, centre in zip(images, centres, strict=True)]
    return list(
        map(_observe_crop, images, centres, [cell.detection for cell in analyze_cells(model, regions)], strict=True)
    )


def _assess_quality(image: _ImageContext, searches: list[TileSearch], shows_blood: bool) -> tuple[QualityHint, ...]:
    densest = max(searches, key=lambda result: len(result.detected.kinds), default=None)
    if densest is None or densest.view is None:
        return (QualityHint.NO_BLOOD,)
    scale = replace(image.scale, shows_blood=shows_blood)
    return assess_quality(image.scene.slide, scale, densest.view, densest.detected)


def _observe_field(
    image: _ImageContext, searches: list[TileSearch], tile_observations: Iterable[TileObservation]
) -> Observation:
    detections: list[Detection] = []
    observation = _merge_tiles(image, tile_observations, detections.extend)
    record = replace(observation.record, hints=_assess_quality(image, searches, observation.shows_blood))
    if not observation.shows_blood:
        return replace(observation, record=record)
    views = [result.view for result in searches if result.view]
    landmarks = _pack_landmarks(views, [result.detected for result in searches], image.scale.um_per_px)
    return replace(observation, record=record, detections=detections, landmarks=landmarks)


def _observe_fields(images: list[_ImageContext], model: Model, shift: int) -> list[Observation]:
    searches = [
        [search_tile(model, tile, entry.scene.slide, entry.scale) for tile in entry.list_tiles(shift)]
        for entry in images
    ]
    tile_observations = iter(observe_tiles(model, [result for entry in searches for result in entry]))
    return [
        _observe_field(image, entry, islice(tile_observations, len(entry)))
        for image, entry in zip(images, searches, strict=True)
    ]


def observe_photos(
    model: Model, scenes: Sequence[Scene], settings: Settings, expected_um_per_px: float | None = None
) -> list[Observation]:
    """Observe photos, crops or frames.

    Each step is taken for all of them before the next, so that its code and weights stay in the processor's cache.
    """
    kind = ImageKind.CROP if settings.single_cell else ImageKind.FIELD
    captions = [find_captions(scene.slide) if isinstance(scene.slide, Photo) else () for scene in scenes]
    scenes = [Scene(scene.part, mask_slide(scene.slide, boxes)) for scene, boxes in zip(scenes, captions, strict=True)]
    scales = [estimate_scale(scene.slide, model.detector, settings.um_per_px, expected_um_per_px) for scene in scenes]
    images = [
        _ImageContext(scene, scale, kind, model, boxes)
        for scene, scale, boxes in zip(scenes, scales, captions, strict=True)
    ]
    return (
        _observe_crops(images, model) if settings.single_cell else _observe_fields(images, model, settings.tile_shift)
    )


def observe_slide(
    model: Model, scene: Scene, settings: Settings, detection_sink: DetectionSink, map_tiles: TileMapper
) -> Observation:
    """Observe a slide, streaming detections to `detection_sink` so that memory use is bounded."""
    image = _ImageContext(
        scene, estimate_scale(scene.slide, model.detector, settings.um_per_px), ImageKind.SLIDE, model
    )
    observe_tile = partial(observe_slide_tile, slide=scene.slide, scale=replace(image.scale, view=None))
    return _merge_tiles(
        image, map_tiles(observe_tile, image.list_tiles(settings.tile_shift)), detection_sink, settings.stop_at
    )


MAX_BATCH_PIXELS = 2_000_000  # decoded at a time, excluding the last image read


@dataclass
class FileObservation:
    images: list[Observation] = field(default_factory=list)
    error: str = ""  # why the file, or the rest of it, could not be read


def _iter_source_scenes(source: Source) -> Iterator[Scene]:
    if source.photo:
        yield Scene("", source.photo)
        return
    for scene in iter_scenes(source.path):
        check_unchanged(source)
        yield scene


def _observe_batch(
    model: Model, batch: list[tuple[FileObservation, Scene]], settings: Settings, expected_um_per_px: float | None
) -> None:
    try:
        observations = observe_photos(model, [scene for _, scene in batch], settings, expected_um_per_px)
    except UnreadableImageError as error:  # a large photo is decoded only as its pixels are needed
        if len(batch) == 1:
            batch[0][0].error = str(error)
            return
        for entry in batch:
            _observe_batch(model, [entry], settings, expected_um_per_px)
        return
    for (result, _), observation in zip(batch, observations, strict=True):
        result.images.append(observation)


def observe_files(
    model: Model, sources: Sequence[Source], settings: Settings, expected_um_per_px: float | None = None
) -> list[FileObservation]:
    """Return one result per source, in order. `expected_um_per_px` is the scale of the specimen's other photos."""
    results = [FileObservation() for _ in sources]
    batch: list[tuple[FileObservation, Scene]] = []
    for source, result in zip(sources, results, strict=True):
        try:
            for scene in _iter_source_scenes(source):
                batch.append((result, scene))
                if (
                    sum(batch_scene.slide.width * batch_scene.slide.height for _, batch_scene in batch)
                    > MAX_BATCH_PIXELS
                ):
                    _observe_batch(model, batch, settings, expected_um_per_px)
                    batch = []
        except UnreadableImageError as error:
            result.error = str(error)
    _observe_batch(model, batch, settings, expected_um_per_px)
    return results
