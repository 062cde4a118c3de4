"""White-cell results by patient, through the command: python benchmarks/patients.py DATA WORK [DATASET ...]

DATASET is lld, lyon, jhu or phone; by default all four. WORK keeps each analysis, so empty it when the model changes.
Images are copied under names that carry no diagnosis, and analysed with the defaults and no scale.
"""

import argparse
import random
import shutil
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from common import print_row, run_bloodfilm
from labs import PHONE_TYPES

from bloodfilm.domain.cells import Cells
from bloodfilm.domain.vocabulary import MATURE
from bloodfilm.white_cells.counts import has_uniform_mononuclear_cells

LLD_FIELD_SIZE = (960, 640)  # the published fields were resized to a square
LLD_TYPES = (
    *("", "blast", "blast", "neutrophil", "lymphocyte", "blast", "blast", "lymphocyte", "immature_granulocyte"),
    *("blast", "monocyte", "immature_granulocyte", "eosinophil", "basophil"),
)
LLD_LINEAGES = {1: "myeloblast", 2: "lymphoblast"}
CHRONIC_DIAGNOSES = ("CLL", "CML")
MAX_CENTRE_OFFSET = 0.4  # between a detection and its label, in box widths
LYON_COLLECTION_DATE = "2020-01-01"  # assumed: the dataset gives only dates of birth


def find_uniform_films(cells: pd.DataFrame) -> pd.Series:
    """Return, by specimen of cells.csv, whether its mononuclear cells are alike in size."""
    films = cells[cells.duplicate_of.isna()].groupby("specimen")[["cell_type", "best_guess", "nucleus_area_um2"]]
    return films.apply(
        lambda film: has_uniform_mononuclear_cells(Cells({name: film[name].to_numpy() for name in film}))
    )


def analyze(directory: Path, *options: object) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return summary.csv, with a set of `codes` per specimen, and cells.csv, for the images in `directory`."""
    output_directory = directory / "out"
    run_bloodfilm("analyze", directory / "images", "-o", output_directory, *options)
    summary = pd.read_csv(output_directory / "summary.csv", index_col="specimen")
    summary["codes"] = [set(codes.replace(" ", "").split(";")) for codes in summary.flag_codes.fillna("")]
    cells = pd.read_csv(output_directory / "cells.csv")
    summary["is_uniform"] = find_uniform_films(cells).reindex(summary.index, fill_value=False)
    return summary, cells


def format_count(is_flagged: pd.Series) -> str:
    return f"{is_flagged.sum()} of {len(is_flagged)}"


def has_flag(summary: pd.DataFrame, code: str) -> pd.Series:
    return summary.codes.map(lambda codes: code in codes)


def select_field(table: pd.DataFrame, specimen: str, number: str) -> pd.DataFrame:
    """Return the rows of cells.csv or images.csv for the `lld` field `number` of `specimen`."""
    table = table[table.specimen == specimen]
    return table[table.image.str.contains(rf"(?:^|/){number}\.png$")]


def match_labels(cells: pd.DataFrame, label_path: Path, image_size: tuple[int, int]) -> list[dict]:
    """Return a row per YOLO box: its `code`, and the columns of the detection at its centre, if there is one."""
    centres = (cells[["x", "y"]].to_numpy() + cells[["width", "height"]].to_numpy() / 2) / image_size
    rows = []
    for code, *box in (map(float, text.split()[:5]) for text in label_path.read_text().splitlines() if text.strip()):
        offsets = (np.abs(centres - box[:2]) / box[2:]).max(axis=1)
        detection = cells.iloc[offsets.argmin()].to_dict() if offsets.min(initial=1) < MAX_CENTRE_OFFSET else {}
        rows.append(detection | {"code": int(code)})
    return rows


def measure_lld(data_directory: Path, directory: Path, max_count: int) -> None:
    """Use each patient's first `max_count` fields."""
    fields = pd.DataFrame({"path": sorted((data_directory / "lld" / "images").iterdir())})
    fields[["patient", "number", "_", "diagnosis"]] = [path.stem.split("_") for path in fields.path]
    fields = fields.assign(patient="P" + fields.patient).sort_values("number", key=lambda numbers: numbers.astype(int))
    fields = fields.groupby("patient").head(max_count)
    for field in fields.itertuples():
        if not (target := directory / "images" / field.patient / f"{field.number}.png").exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            cv2.imwrite(target, cv2.resize(cv2.imread(field.path), LLD_FIELD_SIZE, interpolation=cv2.INTER_CUBIC))
    summary, cells = analyze(directory)
    labels = pd.DataFrame(
        row | {"specimen": field.patient}
        for field in fields.itertuples()
        for row in match_labels(
            select_field(cells, field.patient, field.number),
            data_directory / "lld" / "labels" / f"{field.path.stem}.txt",
            LLD_FIELD_SIZE,
        )
    ).query("code > 0")
    labels["label"] = np.array(LLD_TYPES)[labels.code]
    is_blast = labels.label == "blast"
    summary["blast_percent"] = summary.blast_percent.fillna(0)
    summary["diagnosis"] = fields.groupby("patient").diagnosis.first()
    summary["labelled_percent"] = 100 * is_blast.groupby(labels.specimen).mean()
    for patient in summary.itertuples():
        shares = f"{patient.labelled_percent:.0f}", f"{patient.blast_percent:.0f}"
        print_row(patient.Index, patient.diagnosis, *shares, patient.priority, patient.flag_codes)
    is_acute = ~summary.diagnosis.isin(CHRONIC_DIAGNOSES)
    is_apl = summary.diagnosis == "APML"
    lineages = labels[labels.code.isin(LLD_LINEAGES) & (labels.cell_type == "blast")]
    print_row("lld: fields; labelled cells", len(fields), len(labels))
    print_row("lld: above routine", format_count(summary.priority != "routine"))
    print_row("lld: mononuclear cells alike", format_count(summary.is_uniform))
    print_row("lld: acute leukaemias with the blast alert", format_count(summary.blast_alert[is_acute]))
    print_row(
        "lld: possible_apl in APL; in others",
        *(format_count(has_flag(summary[rows], "possible_apl")) for rows in (is_apl, ~is_apl)),
    )
    print_row("lld: blasts filed as a mature type", f"{labels.cell_type[is_blast].isin(MATURE).mean():.1%}")
    print_row("lld: cells found", f"{labels.best_guess.notna().mean():.1%}")
    print_row("lld: types right", f"{(labels.best_guess == labels.label).mean():.1%}")
    print_row("lld: blast subtypes right", f"{(lineages.subtype == lineages.code.map(LLD_LINEAGES)).mean():.1%}")
    error = (summary.blast_percent - summary.labelled_percent).abs().mean()
    print_row("lld: mean error of the blast share, in points", f"{error:.1f}")


def copy_crops(patient_directories: list[Path], directory: Path, max_count: int) -> None:
    """Copy a seeded sample of each patient's crops, without the class directories that hold their labels."""
    for source in patient_directories:
        paths = sorted(path for path in source.rglob("*.jpg") if path.read_bytes().rstrip(b"\0").endswith(b"\xff\xd9"))
        random.Random(source.name).shuffle(paths)
        if not (target := directory / "images" / source.name).exists():
            target.mkdir(parents=True)
            for index, path in enumerate(paths[:max_count]):
                shutil.copyfile(path, target / f"{index:04}.jpg")


def measure_lyon(data_directory: Path, directory: Path, max_count: int) -> None:
    """The crops are all lymphoid, so the lymphocyte count stands in for the white count."""
    sources = sorted((data_directory / "lyon").glob("*/"))
    copy_crops(sources, directory, max_count)
    patients = pd.read_csv(data_directory / "lyon" / "clinical_annotation.csv", index_col="ID")
    patients = patients.loc[[source.name for source in sources]]
    birth_dates = pd.to_datetime(patients.DOB, format="mixed").dt.strftime("%Y-%m-%d")
    details = {"birth_date": birth_dates, "collected": LYON_COLLECTION_DATE, "wbc (10^9/L)": patients.LYMPH_COUNT}
    pd.DataFrame(details).to_csv(directory / "details.csv", index_label="specimen")
    for title, options in (("images alone", ()), ("with age and count", ("--details", directory / "details.csv"))):
        summary, _ = analyze(directory, "--single-cell", *options)
        groups = summary[patients.LABEL[summary.index] == 1], summary[patients.LABEL[summary.index] == 0]
        print_row(
            f"lyon, {title}: blast alert in neoplastic; in reactive",
            *(format_count(group.blast_alert) for group in groups),
        )
        counts = (format_count(has_flag(group, "possible_lymphoid_neoplasm")) for group in groups)
        print_row(f"lyon, {title}: possible_lymphoid_neoplasm in neoplastic; in reactive", *counts)
    print_row("lyon: cells alike in neoplastic; in reactive", *(format_count(group.is_uniform) for group in groups))


def measure_jhu(data_directory: Path, directory: Path, max_count: int) -> None:
    """Only the test patients."""
    copy_crops(sorted((data_directory / "jhu").glob("Patient_*[258]")), directory, max_count)
    summary, _ = analyze(directory, "--single-cell")
    diagnoses = pd.read_csv(data_directory / "jhu_diagnoses" / "master.csv", index_col="Patient_ID").Diagnosis
    print_row("JHU: mononuclear cells alike", format_count(summary.is_uniform))
    for diagnosis, group in summary.groupby(diagnoses):
        counts = has_flag(group, "possible_apl"), group.blast_alert, group.priority != "routine"
        print_row(f"JHU, {diagnosis}: possible_apl; blast alert; above routine", *map(format_count, counts))


def measure_phone(data_directory: Path, directory: Path, max_count: int) -> None:
    """The dataset names no patients, so all its fields are one specimen."""
    paths = sorted((data_directory / "phone" / "images").iterdir())[:max_count]
    (directory / "images").mkdir(parents=True, exist_ok=True)
    for path in paths:
        if not (directory / "images" / path.name).exists():
            shutil.copyfile(path, directory / "images" / path.name)
    _, cells = analyze(directory)
    labels = pd.DataFrame(
        row
        for image in pd.read_csv(directory / "out" / "images.csv").itertuples()
        for row in match_labels(
            cells[cells.image == image.image],
            data_directory / "phone" / "labels" / f"{Path(image.image).stem}.txt",
            (image.width, image.height),
        )
    )
    expected, predicted = np.array(PHONE_TYPES)[labels.code], labels.best_guess.to_numpy()
    scores = [
        2 * np.sum((expected == name) & (predicted == name)) / (np.sum(expected == name) + np.sum(predicted == name))
        for name in np.unique(expected)
    ]
    print_row("phone: cells; found", len(labels), f"{labels.best_guess.notna().mean():.1%}")
    print_row("phone: types right; macro-F1", f"{np.mean(expected == predicted):.1%}", f"{np.mean(scores):.1%}")


# Each dataset's function, and its default number of images per specimen.
DATASETS = {
    "lld": (measure_lld, 32),
    "lyon": (measure_lyon, 30),
    "jhu": (measure_jhu, 80),
    "phone": (measure_phone, 300),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("datasets", nargs="*", choices=DATASETS)
    parser.add_argument("--images", type=int, help="the maximum number of images per specimen")
    arguments = parser.parse_args()
    for name in arguments.datasets or DATASETS:
        measure, default_count = DATASETS[name]
        measure(arguments.data, arguments.work / name, arguments.images or default_count)
