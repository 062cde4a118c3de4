"""The demo's two synthetic films."""

from pathlib import Path

from bloodfilm.io.images.discovery import discover_sources
from bloodfilm.io.images.photo import to_jpeg
from bloodfilm.io.output import OutputJob, open_transaction
from bloodfilm.services.analysis.runner import AnalysisRequest
from bloodfilm.synthetic.patients import PATIENTS, generate_photos

DEMO_DIRECTORY_NAME = "drawn films"


def draw_films(output_directory: Path) -> AnalysisRequest:
    """Write the demo's photos under `output_directory`, and return the request that analyses them."""
    directory = output_directory / DEMO_DIRECTORY_NAME
    with open_transaction(directory, OutputJob("demo")) as output:
        for patient in PATIENTS:
            for number, pixels in enumerate(generate_photos(patient), 1):
                output.stage_path(f"{patient.specimen}/drawn-{number}.jpg").write_bytes(to_jpeg(pixels))
    details = {patient.specimen: patient.details for patient in PATIENTS}
    return AnalysisRequest(discover_sources([directory / name for name in details]), details=details, drawn=True)
