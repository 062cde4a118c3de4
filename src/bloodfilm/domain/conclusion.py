"""The conclusions of one specimen, and of all the specimens of a store."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from bloodfilm.domain.cells import Cells, ClassifierOutputs
from bloodfilm.domain.counts import Differentials
from bloodfilm.domain.details import Details
from bloodfilm.domain.objects import Objects
from bloodfilm.domain.observation import CellCrop, ImageRecord
from bloodfilm.domain.report import Amendment, Report, Signature
from bloodfilm.domain.specimen import Specimen, Status


class ThumbnailSource(Protocol):
    """The source of the images that reports and exports embed."""

    def load_crop(self, cell_id: str) -> CellCrop: ...

    def load_overview(self, image_id: int) -> bytes | None: ...

    def load_object_thumbnail(self, object_id: str) -> bytes | None: ...


@dataclass(frozen=True)
class Conclusion:
    """One specimen's state, with its edits applied."""

    specimen: Specimen
    status: Status
    report: Report  # the signed report if the status is `signed`
    signatures: list[Signature]  # oldest first
    images: list[ImageRecord]
    cells: Cells  # every detection; `cells.counted` has each cell once
    outputs: ClassifierOutputs  # one row per row of `cells`
    objects: Objects | None  # red cells and platelets; None where they were not assessed
    mixed_with: tuple[str, ...]  # the names of the specimens that share an image with this one
    token: str  # a digest of the report's inputs, which `sign` requires
    amendment: Amendment | None = None  # the open one

    @property
    def signature(self) -> Signature | None:
        """The signature of `report`, if it is signed."""
        return self.signatures[-1] if self.status is Status.SIGNED else None

    @property
    def types_are_signed(self) -> bool:
        """Whether the current cell types are those of the latest signed report."""
        signed = self.signatures[-1].report if self.signatures else None
        return signed is not None and signed.cells_digest == self.report.cells_digest

    @property
    def image_names(self) -> dict[str, str]:
        """The name of each image, by image key."""
        return {image.key: image.image for image in self.images if image.key}

    @property
    def summary(self) -> Summary:
        signature = self.signature
        return Summary(
            id=self.specimen.id,
            name=self.specimen.name,
            created=self.specimen.created,
            drawn=self.specimen.drawn,
            status=self.status,
            report=self.report,
            signed_by=signature.name if signature else "",
            signed_at=signature.time if signature else "",
            versions=len(self.signatures),
            mixed_with=self.mixed_with,
            is_amending=self.amendment is not None,
        )


@dataclass(frozen=True)
class SpecimenAnnotations:
    """The part of a result that research exports use. It has no report, and so no details, comment or signer."""

    specimen_id: str
    name: str
    model: str
    images: list[ImageRecord]
    cells: Cells
    outputs: ClassifierOutputs
    objects: Objects | None  # None where they were not assessed or not requested
    signed_edit: int | None  # the id of the last edit before the signature; None for a draft


@dataclass(frozen=True)
class Summary:
    """One specimen's entry in a list."""

    id: str
    name: str
    created: str
    drawn: bool
    status: Status
    report: Report
    signed_by: str  # empty unless the status is `signed`
    signed_at: str
    versions: int  # the number of signatures
    mixed_with: tuple[str, ...] = ()  # current even if `report` is signed
    is_amending: bool = False

    @property
    def details(self) -> Details:
        return self.report.details


@dataclass(frozen=True)
class Analysis:
    """Several specimens by name, in natural order."""

    conclusions: dict[str, Conclusion]

    @cached_property
    def cells(self) -> Cells:
        return Cells.concatenate(list(self.specimens.values()))

    @cached_property
    def images(self) -> list[ImageRecord]:
        return [image for conclusion in self.conclusions.values() for image in conclusion.images]

    @property
    def specimens(self) -> dict[str, Cells]:
        return {name: conclusion.cells for name, conclusion in self.conclusions.items()}

    @property
    def differentials(self) -> Differentials:
        return Differentials({name: conclusion.report.differential for name, conclusion in self.conclusions.items()})

    def signed(self, specimen: str) -> Signature | None:
        """Return the signature of the specimen with this name, if it is signed."""
        return self.conclusions[specimen].signature
