"""The formats that an analysis can be exported in."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ExportFormat:
    name: str  # the value of `--format`
    label: str
    description: str
    has_patient: bool = False  # False for research formats, which are de-identified
    # A data set with pictures stands alone, so it needs no names. Other formats are matched to the lab's files by name.
    has_images: bool = False


FORMATS = {
    entry.name: entry
    for entry in (
        ExportFormat("fhir", "FHIR R4", "A bundle per specimen, for a lab's information system", has_patient=True),
        ExportFormat("hl7", "HL7 v2.5.1", "An ORU^R01 message per specimen, for the same", has_patient=True),
        ExportFormat("geojson", "QuPath GeoJSON", "Outlines, types and measurements, in a file per image"),
        ExportFormat("coco", "COCO", "Photos, outlines and attributes, for CVAT and Datumaro", has_images=True),
        ExportFormat("yolo", "YOLO", "Photos and boxes, for training a detector", has_images=True),
        ExportFormat("crops", "Crops", "A picture of each cell, in a folder per type", has_images=True),
        ExportFormat("masks", "Masks", "Cytoplasm and nucleus, in a PNG per image"),
        ExportFormat("objects", "Red cells and platelets", "A table with a row for each"),
        ExportFormat("features", "Features", "The model's embedding and probabilities for each cell"),
        ExportFormat("key", "Key", "The name behind each pseudonym in a research export; keep it in the lab", True),
    )
}
