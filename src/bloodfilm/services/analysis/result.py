"""The analysis result of the Python interface, and saving it into an output directory."""

import html
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from bloodfilm.domain import geometry
from bloodfilm.domain.arrays import FloatArray, UInt8Array
from bloodfilm.domain.cells import Cells, ClassifierOutputs
from bloodfilm.domain.conclusion import Analysis
from bloodfilm.domain.counts import Differentials
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.objects import Objects
from bloodfilm.domain.observation import ImageRecord
from bloodfilm.domain.report import Report
from bloodfilm.domain.specimen import Specimen
from bloodfilm.io.images import photo
from bloodfilm.io.images.discovery import Discovery, SourceGroup
from bloodfilm.io.images.sources import Source
from bloodfilm.services.analysis import runner
from bloodfilm.services.conclusion.specimen import conclude, conclude_all, conclude_result, overlay_cells
from bloodfilm.services.delivery.publishing import open_output, publish
from bloodfilm.store import transfer
from bloodfilm.store.files import FileState, StoredFile
from bloodfilm.store.overlaps import match_images
from bloodfilm.store.shared_images import touch_with_partners
from bloodfilm.store.snapshots import save_snapshot
from bloodfilm.store.store import Store
from bloodfilm.white_cells.reasoning import TypeReasoning


def _to_source(file: StoredFile) -> Source:
    return Source(file.name, file.path, stamp=file.stamp, digest=file.digest)


def _copy_signatures(origin: Store, specimen: Specimen, target: Store, new_id: str) -> None:
    """Copy every signed version, the cells of the latest, and any open amendment."""
    result = conclude_result(origin, specimen.id)
    if not result.signatures:
        return
    draft = conclude(target, new_id)
    for signature in result.signatures:
        target.signatures.add(new_id, replace(signature, last_edit=target.edits.get_latest_id()), draft.token)
        if page := origin.signatures.load_page(specimen.id, signature.version):
            target.signatures.set_page(new_id, signature.version, page)
    if result.signature:
        cells = overlay_cells(draft.cells, result.cells)
        save_snapshot(target.database, replace(draft, cells=cells), result.signature.version, None)
    if result.amendment:
        target.signatures.open_amendment(new_id, result.amendment.reason, result.amendment.author)


def _import_specimen(origin: Store, specimen: Specimen, target: Store) -> list[str]:
    """Add a specimen to `target` as a run would, but with its stored observations."""
    files = [
        file
        for file in origin.files.list_for_specimen(specimen.id)
        if file.state not in (FileState.ELSEWHERE, FileState.REASSIGNED)
    ]
    by_source = {_to_source(file): file for file in files}
    if not files:
        return []
    existing_ids = {existing.id for existing in target.specimens.list_all()}
    discovery = Discovery([SourceGroup(specimen.name, specimen.folder, list(by_source))])
    details = {specimen.name: origin.edits.get_details(specimen.id)}
    request = runner.AnalysisRequest(
        discovery, specimen.settings, origin.models.load(specimen.model), details=details, drawn=specimen.drawn
    )
    (placement,), notices = runner.prepare_run(target, request)
    for file_id, source in placement.files.items():
        file = target.files.get(file_id)
        if file.state in (FileState.PENDING, FileState.FAILED) and not target.signatures.is_sealed(file.specimen):
            transfer.copy_file(origin, by_source[source], target, file)
    for specimen_id in placement.specimen_ids:
        match_images(target.database, target.images.list_ids(specimen_id))
        touch_with_partners(target, specimen_id)
    if placement.specimen_id and placement.specimen_id not in existing_ids:
        transfer.copy_review(origin, specimen.id, target, placement.specimen_id)
        _copy_signatures(origin, specimen, target, placement.specimen_id)
    return placement.notices + notices


def save_analysis(origin: Store, output_directory: Path) -> list[str]:
    """Write `origin`, with its reports and tables, to `output_directory`. Returns the notices of the import."""
    notices = []
    with open_output(output_directory) as target, runner.lock_output_directory(target):
        if origin.directory and origin.directory.exists() and origin.directory.samefile(output_directory):
            pass
        elif not target.specimens.list_all() and not target.specimens.list_all(removed=True):
            transfer.copy_store(origin, target)
        else:
            with target.database.transaction(write=True):
                transfer.copy_lab(origin, target)
                for specimen in origin.specimens.list_all():
                    notices += _import_specimen(origin, specimen, target)
        publish(target)
    return notices


if TYPE_CHECKING:
    import pandas

Location = str | os.PathLike
MAX_DISPLAYED_SPECIMENS = 20


class Result:
    """An analysis. It can be pickled, and shows itself in a notebook.

    Attributes:
        cells: The table of cells.csv, with a row for each sighting. `cells.counted` has each cell once.
        images: The rows of images.csv. A file that could not be read has an `error`.
        notices: What the run had to say, such as rows of a details sheet that match no specimen.
    """

    def __init__(self, store: Store, notices: Sequence[str] = ()) -> None:
        self._store = store
        self.analysis: Analysis = conclude_all(store)
        self.cells: Cells = self.analysis.cells
        unreached = [
            ImageRecord(image=path, error=cause) for path, cause in store.files.get_unreachable_paths().items()
        ]
        self.images: list[ImageRecord] = self.analysis.images + unreached
        self.notices = list(notices)

    def __reduce__(self) -> tuple:
        return _unpickle_result, (self._store.database.to_bytes(), self.notices)

    @cached_property
    def differential(self) -> Differentials:
        """A dictionary of white-cell counts by specimen."""
        return self.analysis.differentials

    @property
    def reports(self) -> dict[str, Report]:
        """By specimen: its details, differential, flags, and in `.red` its red cells, platelets and parasites."""
        return {name: conclusion.report for name, conclusion in self.analysis.conclusions.items()}

    @property
    def objects(self) -> dict[str, Objects]:
        """The single red cells and platelets of each specimen in which they were assessed."""
        return {
            name: conclusion.objects
            for name, conclusion in self.analysis.conclusions.items()
            if conclusion.objects is not None
        }

    @cached_property
    def _outputs(self) -> ClassifierOutputs:
        return ClassifierOutputs.concatenate([conclusion.outputs for conclusion in self.analysis.conclusions.values()])

    @property
    def embeddings(self) -> FloatArray:
        """(cells, width): the model's description of each row of `cells`. Only those of one model are comparable."""
        return self._outputs.embeddings

    @property
    def probabilities(self) -> FloatArray:
        """(cells, types): the model's calibrated probabilities. NaN for cells that release 0.3 or earlier analysed."""
        return self._outputs.probabilities

    @property
    def types(self) -> tuple[str, ...]:
        """The names of the columns of `probabilities`."""
        return self._outputs.types

    @property
    def attribute_probabilities(self) -> dict[str, FloatArray]:
        """By attribute, the model's calibrated (cells, values) probabilities. Corrections do not change them."""
        return self._outputs.attribute_probabilities

    @property
    def attribute_values(self) -> dict[str, tuple[str, ...]]:
        """By attribute, the names of the columns of `attribute_probabilities`."""
        return self._outputs.attribute_values

    def explain(self, cell_id: str) -> TypeReasoning:
        """A cell's runner-up type and the attributes that speak for each, after any corrections."""
        for row in self.cells.take(self.cells["cell_id"] == cell_id):
            return TypeReasoning.from_row(row)
        raise BloodfilmError(f"this analysis has no cell with cell_id {cell_id!r}")

    def to_pandas(self) -> pandas.DataFrame:
        """The table of cells.csv."""
        import pandas

        return pandas.DataFrame(dict(self.cells.columns))

    def crop(self, cell_id: str) -> UInt8Array:
        """The RGB pixels that the model saw of a cell."""
        return photo.from_jpeg(self._store.images.load_crop(cell_id).jpeg)

    def outline(self, cell_id: str) -> geometry.Outline | None:
        """The outlines of a cell and its nucleus, in its image's pixels."""
        packed = self._store.images.load_crop(cell_id).outline
        return geometry.unpack_outline(packed) if packed else None

    def save(self, out: Location) -> list[str]:
        """Write what `bloodfilm analyze -o OUT` writes.

        Args:
            out: A folder. If it holds an analysis, that stays with its corrections, and this one is added to it.

        Returns:
            Notices, as the command would print them.
        """

        return save_analysis(self._store, Path(out))

    def __repr__(self) -> str:
        return f"Result({len(self.images)} images, {len(self.cells)} cells)\n{self.differential}"

    def _repr_html_(self) -> str:
        reports = list(self.reports.values())[:MAX_DISPLAYED_SPECIMENS]
        names = dict.fromkeys(line.cell_type for report in reports for line in report.differential.lines if line.unit)
        rows = [["specimen", "white cells", *names, "flags"]]
        for report in reports:
            count = report.differential
            shares = {line.cell_type: line.value_text for line in count.lines}
            flags = "; ".join(flag.text for flag in report.flags)
            rows.append([count.specimen, str(count.white_cells), *(shares.get(name, "") for name in names), flags])
        body = "".join("<tr>" + "".join(f"<td>{html.escape(text)}</td>" for text in row) + "</tr>" for row in rows)
        caption = f"Specimens: {len(self.reports)}; images: {len(self.images)}; cells: {len(self.cells)}"
        return f"<table><caption>{caption}</caption>{body}</table>"


def _unpickle_result(content: bytes, notices: list[str]) -> Result:
    store = Store(None)
    store.database.load_bytes(content)
    return Result(store, notices)
