"""The Python interface."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from bloodfilm.domain.details import Details
from bloodfilm.domain.errors import BloodfilmError, UnreadableImageError
from bloodfilm.domain.specimen import Settings
from bloodfilm.inference.model import Model
from bloodfilm.io.images import pixels
from bloodfilm.io.images.discovery import Discovery, Grouping, SourceGroup, discover_sources
from bloodfilm.io.images.slide import Photo
from bloodfilm.io.images.sources import Source
from bloodfilm.io.tables.detail_fields import DetailsError, validate_details
from bloodfilm.io.tables.sheet import Sheet, read_sheet
from bloodfilm.services.analysis.result import Location, Result
from bloodfilm.services.analysis.runner import AnalysisRequest, ProgressCallback, run_analysis
from bloodfilm.services.analysis.workers import open_local_pool
from bloodfilm.store.store import Store

type ImageInput = np.ndarray | Image.Image
ARRAY_SPECIMEN_NAME = "image"  # the name of the specimen that arrays make


def _create_source(name: str, image: ImageInput) -> Source:
    try:
        rgb = pixels.from_array(image) if isinstance(image, np.ndarray) else pixels.from_pillow(image)
    except UnreadableImageError as error:
        raise UnreadableImageError(f"{name}: {error}") from error
    return Source.from_photo(name, Photo(rgb))


def _discover_inputs(source: Location | ImageInput | Sequence[Location | ImageInput], grouping: Grouping) -> Discovery:
    is_stack = isinstance(source, np.ndarray) and source.ndim == 4
    if isinstance(source, np.ndarray | Image.Image) and not is_stack:
        return Discovery([SourceGroup(ARRAY_SPECIMEN_NAME, "", [_create_source(ARRAY_SPECIMEN_NAME, source)])])
    items = [source] if isinstance(source, str | os.PathLike) else list(source)
    paths = [item for item in items if isinstance(item, str | os.PathLike)]
    images = [item for item in items if isinstance(item, np.ndarray | Image.Image)]
    if not items or len(items) not in (len(paths), len(images)):
        raise BloodfilmError("give one or more paths, or else one or more arrays or Pillow images")
    if paths:
        return discover_sources(paths, grouping)
    return Discovery(
        [
            SourceGroup(
                ARRAY_SPECIMEN_NAME,
                "",
                [_create_source(f"{ARRAY_SPECIMEN_NAME}-{index}", image) for index, image in enumerate(images)],
            )
        ]
    )


def _load_sheet(details: Location | Mapping[str, Details]) -> Sheet:
    if not isinstance(details, Mapping):
        return read_sheet(Path(details))
    for name, specimen_details in details.items():
        try:
            validate_details(specimen_details)
        except DetailsError as error:
            raise BloodfilmError(f"details[{name!r}].{error.field}: {error.reason}") from error
    return Sheet.from_mapping(details)


def analyze(
    source: Location | ImageInput | Sequence[Location | ImageInput],
    *,
    single_cell: bool = False,
    um_per_px: float | None = None,
    model: Location | Model | None = None,
    stop_at: int | None = None,
    specimens: str = "folder",
    details: Location | Mapping[str, Details] | None = None,
    progress: bool | ProgressCallback = False,
) -> Result:
    """Find, outline, type and count the cells of blood films.

    Args:
        source: A file or folder, an RGB array or a Pillow image; or a list of paths, or of arrays and images. Arrays
            make one specimen called "image", whose images are "image-0", "image-1" and so on.
        single_cell: Each image is a crop, and gives one row, for the cell at its centre.
        um_per_px: The scale. By default it comes from the file or from the red cells.
        model: A model's folder, or a loaded `Model` to use across calls. By default the bundled one.
        stop_at: Stop each slide once this many white cells are counted.
        specimens: With "top", each folder directly under a given one is a specimen, with everything below it.
        details: A details sheet, or `Details` by the specimen's name.
        progress: True for a bar, or a function that is told how many files are done, and of how many.

    Returns:
        The analysis, which is held in a temporary store until it is saved.

    Raises:
        BloodfilmError: If nothing can be read. Single unreadable files are listed in `result.images`.

    Example:
        >>> from bloodfilm.synthetic import generate_film
        >>> analyze(generate_film((40, 40), types=["neutrophil"]).pixels).to_pandas().cell_type.tolist()
        ['neutrophil']
    """
    if specimens not in tuple(Grouping):
        raise BloodfilmError(f'specimens must be "folder" or "top", not {specimens!r}')
    loaded_model = model if isinstance(model, Model) else Model.load(model)
    discovery = _discover_inputs(source, Grouping(specimens))
    request = AnalysisRequest(
        discovery,
        Settings(single_cell, um_per_px, stop_at),
        loaded_model,
        loaded_model.provider,
        sheet=_load_sheet(details) if details else None,
    )
    store = Store(None)
    run = partial(run_analysis, store, request, create_workers=open_local_pool)
    if progress is True:
        from bloodfilm.io.progress import show_progress_bar

        with show_progress_bar("Reading", always=True) as update_progress:
            outcome = run(update_progress)
    else:
        outcome = run(progress) if progress else run()
    result = Result(store, outcome.notices)
    if all(image.error for image in result.images):
        raise BloodfilmError(f"{result.images[0].image}: {result.images[0].error}")
    return result


def load(out: Location) -> Result:
    """The analysis in an output folder, with its corrections.

    Args:
        out: A folder that `bloodfilm analyze`, the app or `Result.save` wrote. One from an earlier release is upgraded.
    """
    return Result(Store(Path(out)))
