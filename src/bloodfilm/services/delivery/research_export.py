"""The research formats' export, and the key to its pseudonyms."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property

from bloodfilm.domain.conclusion import SpecimenAnnotations
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.observation import ImageRecord
from bloodfilm.interchange.annotations import coco, crops, features, geojson, masks, photos, yolo
from bloodfilm.interchange.annotations.caption_erasure import CaptionEraser, SearchResults
from bloodfilm.interchange.annotations.deidentification import (
    KEY_COLUMNS,
    iter_key_rows,
    pseudonymize,
    redact_known_details,
)
from bloodfilm.interchange.annotations.labelled_images import LabelledImage, list_labelled_images
from bloodfilm.interchange.formats import FORMATS
from bloodfilm.io.images.slide import Slide
from bloodfilm.io.output import OutputTransaction
from bloodfilm.reporting import tables
from bloodfilm.reporting.tables import write_csv
from bloodfilm.services.conclusion.specimen import conclude_annotations
from bloodfilm.services.review import originals
from bloodfilm.store.files import StoredFile
from bloodfilm.store.images import load_outlines
from bloodfilm.store.observations import compute_image_key
from bloodfilm.store.store import Store
from bloodfilm.white_cells.flags import format_count

_SEARCH_CACHE_PREFIX = "caption_search:"  # followed by the specimen's id, so that erasing a patient deletes it


def write_key(store: Store, specimen_ids: list[str], output: OutputTransaction) -> None:
    rows = (row for specimen_id in specimen_ids for row in iter_key_rows(conclude_annotations(store, specimen_id)))
    write_csv(output.stage_path("key.csv"), KEY_COLUMNS, rows)


class _StoredOriginals:
    def __init__(self, store: Store, specimen_ids: list[str]) -> None:
        self._store = store
        self._specimen_ids = specimen_ids

    @cached_property
    def _files(self) -> dict[int, StoredFile]:
        return {file.id: file for id_ in self._specimen_ids for file in self._store.files.list_for_specimen(id_)}

    def find_path(self, record: ImageRecord) -> str | None:
        file = self._files.get(record.file) or self._store.files.get(record.file)  # an amendment may have moved it
        return originals.find_unchanged_path(file) if record.key == compute_image_key(file, "") else None

    def open(self, record: ImageRecord) -> Slide | None:
        return originals.open_unmasked(self._store, record.id)


class ResearchExporter:
    """Passes specimens to the format writers only after `pseudonymize` or `redact_known_details`."""

    def __init__(
        self,
        store: Store,
        specimen_ids: list[str],
        output: OutputTransaction,
        search_captions: bool,
        keep_names: bool,
        progress: Callable[[int, int], None],
    ) -> None:
        self.renamings: list[str] = []  # with `keep_names`, a phrase for each specimen whose names held its details
        self._store = store
        self._progress = progress
        self._search_captions = search_captions
        self._keep_names = keep_names
        self._specimen_ids = specimen_ids if keep_names else sorted(specimen_ids)  # their order is that of the names
        self._output = output
        self._latest_edit = store.edits.get_latest_id()  # read first, so that an edit during the export counts as later
        self._ids_by_name: dict[str, str] = {}
        self._signed_names: set[str] = set()

    def _redact_names(self, specimen: SpecimenAnnotations) -> SpecimenAnnotations:
        signatures = self._store.signatures.list_by_specimen(specimen.specimen_id)
        versions = [signature.report.details for signature in signatures if signature.report]
        redacted = redact_known_details(specimen, [*versions, self._store.edits.get_details(specimen.specimen_id)])
        if redacted.images != specimen.images:
            self.renamings.append(f"{specimen.name} is {specimen.specimen_id}")
        return redacted

    def _iter_specimens(self, with_objects: bool = False, with_groups: bool = False) -> Iterator[SpecimenAnnotations]:
        rename = self._redact_names if self._keep_names else pseudonymize
        for specimen_id in self._specimen_ids:
            specimen = rename(conclude_annotations(self._store, specimen_id, with_objects, with_groups))
            self._ids_by_name[specimen.name] = specimen_id
            if specimen.signed_edit is not None:
                self._signed_names.add(specimen.name)
            yield specimen

    @cached_property
    def _images(self) -> list[LabelledImage]:
        return list_labelled_images(self._iter_specimens(), self._latest_edit)

    @cached_property
    def _film_images(self) -> list[LabelledImage]:
        return [image for image in self._images if image.shows_film]

    @cached_property
    def _eraser(self) -> CaptionEraser:
        records = [image.record for image in self._film_images]
        eraser = CaptionEraser(records, _StoredOriginals(self._store, self._specimen_ids), self._store.thumbnails)
        if self._search_captions:
            self._search_with_cache(eraser)
        return eraser

    def _search_with_cache(self, eraser: CaptionEraser) -> None:
        database = self._store.database
        keys = {name: _SEARCH_CACHE_PREFIX + specimen_id for name, specimen_id in self._ids_by_name.items()}
        stored = {name: database.get_meta(key, SearchResults) or {} for name, key in keys.items()}
        cache = {name: dict(results) for name, results in stored.items()}
        try:
            eraser.search(cache, self._signed_names, self._progress)
        finally:  # an interrupted search resumes
            if changed := {name: dict(results) for name, results in cache.items() if results != stored[name]}:
                with suppress(BloodfilmError), database.transaction(write=True):  # a read-only store keeps nothing
                    for name, results in changed.items():
                        database.set_meta(keys[name], results)

    @cached_property
    def _outlines(self) -> dict[str, bytes]:
        return load_outlines(self._store.database, self._specimen_ids)

    def write(self, format_name: str) -> list[str]:
        """Write the export, and return warnings for the user."""
        self._write_labels(format_name)
        notes = []
        directory = {"coco": coco.IMAGE_DIRECTORY, "yolo": yolo.IMAGE_DIRECTORY}.get(format_name)
        if directory and (missing := photos.write_copies(self._film_images, self._eraser, self._output, directory)):
            notes.append(
                f"Labels without a picture: {format_count(missing, 'image')} (slides, or files that have moved)."
            )
        if FORMATS[format_name].has_images and (withheld := len(self._images) - len(self._film_images)):
            notes.append(f"Left out, for showing no blood film: {format_count(withheld, 'image')}.")
        if FORMATS[format_name].has_images and (erased_count := len(self._eraser.erased_image_ids)):
            notes.append(f"Possible captions were erased in {format_count(erased_count, 'image')}.")
        if not self._keep_names:
            notes.append("Specimens and images have pseudonyms. The export format “key” lists their names.")
        return notes

    def _write_labels(self, format_name: str) -> None:
        output = self._output
        match format_name:
            case "geojson":
                geojson.write_features(self._images, self._outlines, output)
            case "coco":
                coco.write_annotations(self._film_images, self._outlines, output)
            case "yolo":
                yolo.write_labels(self._film_images, output)
            case "crops":
                crops.write_crops(self._film_images, self._eraser, self._signed_names, output)
            case "masks":
                masks.write_masks(self._images, self._outlines, output)
            case "objects":
                write_csv(output.stage_path("objects.csv"), tables.OBJECT_COLUMNS, self._iter_object_rows())
            case "features":
                features.write_tables(list(self._iter_specimens(with_groups=True)), output)

    def _iter_object_rows(self) -> Iterator[tuple]:
        for specimen in self._iter_specimens(with_objects=True):
            if specimen.objects is not None:
                image_names = {image.key: image.image for image in specimen.images}
                yield from tables.iter_object_rows(specimen.name, specimen.objects, image_names)
