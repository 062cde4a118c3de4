"""The names of specimens and images in research exports: pseudonyms, or the real ones without known details."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import date

import numpy as np

from bloodfilm.domain.cells import Cells
from bloodfilm.domain.conclusion import SpecimenAnnotations
from bloodfilm.domain.details import Details
from bloodfilm.domain.observation import ImageRecord
from bloodfilm.interchange.annotations.labelled_images import get_copied_suffix

KEY_COLUMNS = ("specimen_pseudonym", "image_pseudonym", "specimen", "image")
_SEPARATORS = r"[\W_]*?"
_MIN_IDENTIFIER_LENGTH = 3  # a shorter identifier, such as 12, matches only a whole directory or file name
_MIN_SUBSTRING_LENGTH = 5  # a name of this length also matches inside a word, as in "jsmith"
_DATE_FORMATS = (
    "{Y}-0?{m}-0?{d}",
    "0?{d}-0?{m}-{Y}",
    "0?{m}-0?{d}-{Y}",
    "{d:02}-{m:02}-{y:02}",
    "{m:02}-{d:02}-{y:02}",
)


def get_image_pseudonym(specimen_id: str, record: ImageRecord) -> str:
    """Return a name that is stable and independent of the file's: both ids derive from content, or are random."""
    return f"{specimen_id}/{record.key}{get_copied_suffix(record).lower()}"


def pseudonymize(specimen: SpecimenAnnotations) -> SpecimenAnnotations:
    """Replace the specimen's and its images' names with pseudonyms."""
    image_names = {record.image: get_image_pseudonym(specimen.specimen_id, record) for record in specimen.images}
    return _apply_names(specimen, specimen.specimen_id, image_names)


def redact_known_details(specimen: SpecimenAnnotations, versions: Iterable[Details]) -> SpecimenAnnotations:
    """Keep the names, except that the specimen's id replaces the details of any of `versions` in them."""
    if not (patterns := {pattern for version in versions for pattern in _build_patterns(version)}):
        return specimen
    alternatives = "(?:{})".format("|".join(sorted(patterns, key=len, reverse=True)))
    regex = re.compile(rf"{alternatives}(?:[ _,.^-]*{alternatives})*")
    name = specimen.specimen_id if regex.search(_fold_text(specimen.name)) else specimen.name
    image_names = {image.image: _replace_matches(regex, image.image, specimen.specimen_id) for image in specimen.images}
    return _apply_names(specimen, name, _deduplicate_names(image_names))


def iter_key_rows(specimen: SpecimenAnnotations) -> Iterator[tuple[str, str, str, str]]:
    """Yield KEY_COLUMNS for each readable image, or once for a specimen without any."""
    records = [record for record in specimen.images if record.kind]
    for record in records:
        yield specimen.specimen_id, get_image_pseudonym(specimen.specimen_id, record), specimen.name, record.image
    if not records:
        yield specimen.specimen_id, "", specimen.name, ""


def _fold_text(text: str) -> str:
    """Convert to lower case without accents, preserving the offsets of the NFC text."""
    if text.isascii():
        return text.lower()
    return "".join(
        unicodedata.normalize("NFKD", character)[0].lower()[0] for character in unicodedata.normalize("NFC", text)
    )


def _build_patterns(details: Details) -> Iterator[str]:
    for identifier in (details.patient_id, details.accession):
        yield from _build_identifier_patterns(re.findall(r"\d+|[^\W\d_]+", _fold_text(identifier)))
    words = re.findall(r"[^\W_]+", _fold_text(details.patient_name))
    if len(words) > 1:
        yield from (
            _build_word_pattern(_SEPARATORS.join(order)) for order in (words, words[::-1], words[1:] + words[:1])
        )
    yield from (_build_word_pattern(word) for word in words if len(word) > 1 or not word.isascii())
    for text in filter(None, (details.birth_date, details.collected)):
        day = date.fromisoformat(text[:10])
        for date_format in _DATE_FORMATS:
            pattern = date_format.format(Y=day.year, y=day.year % 100, m=day.month, d=day.day).replace("-", _SEPARATORS)
            yield rf"(?<!\d){pattern}(?!\d)"


def _build_identifier_patterns(parts: list[str]) -> Iterator[str]:
    if len("".join(parts)) >= _MIN_IDENTIFIER_LENGTH:
        yield r"(?<!\d)" * parts[0].isdigit() + _SEPARATORS.join(parts) + r"(?!\d)" * parts[-1].isdigit()
    elif parts:
        yield rf"(?<![^/]){_SEPARATORS.join(parts)}(?![^/.])"
    for part in parts:  # a long number identifies the patient even without its prefix or leading zeros
        if part.isdigit() and len(number := part.lstrip("0")) >= _MIN_SUBSTRING_LENGTH:
            yield rf"(?<!\d)0*{number}(?!\d)"


def _build_word_pattern(word: str) -> str:
    return word if len(word) >= _MIN_SUBSTRING_LENGTH or not word.isascii() else f"(?<![a-z]){word}(?![a-z])"


def _replace_matches(regex: re.Pattern[str], name: str, pseudonym: str) -> str:
    for match in reversed(list(regex.finditer(_fold_text(name)))):
        name = unicodedata.normalize("NFC", name)
        name = name[: match.start()] + pseudonym + name[match.end() :]
    *directories, file_name = name.split("/")
    return "/".join([*(pseudonym if pseudonym in directory else directory for directory in directories), file_name])


def _deduplicate_names(image_names: dict[str, str]) -> dict[str, str]:
    """Prefix numbered directories if any two new names collide."""
    if len(set(image_names.values())) == len(image_names):
        return image_names
    return {old: f"{number}/{new}" for number, (old, new) in enumerate(image_names.items(), 1)}


def _apply_names(specimen: SpecimenAnnotations, name: str, image_names: dict[str, str]) -> SpecimenAnnotations:
    cells = specimen.cells
    names = {
        "specimen": np.full(len(cells), name, object),
        "image": np.array([image_names[image] for image in cells["image"]], object),
    }
    return replace(
        specimen,
        name=name,
        images=[replace(image, specimen=name, image=image_names[image.image]) for image in specimen.images],
        cells=Cells({**cells.columns, **names}),
    )
