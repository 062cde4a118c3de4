"""Tell acute promyelocytic leukaemia (APL) from other AML, by patient. docs/study.md explains each step.

python examples/apl_study.py data/jhu master.csv study
"""

import argparse
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, RepeatedStratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from bloodfilm import Model
from bloodfilm.evaluation import training_images


def run_bloodfilm(*arguments: object) -> None:
    """Run a command. It exits with 1 if it skipped an unreadable image, and JHU's set has a few."""
    if subprocess.run(
        [sys.executable, "-m", "bloodfilm", *map(str, arguments)], stdout=subprocess.DEVNULL
    ).returncode not in (0, 1):
        raise SystemExit(f"bloodfilm {arguments[0]} failed")


def sample_cells(images: Path, patients: pd.Index, max_cells: int | None, directory: Path) -> None:
    """Copy each patient's cells, or a random few, into one folder, away from the class folders that hold labels."""
    for patient in patients:
        paths = sorted((images / patient).rglob("*.jpg"))
        random.Random(patient).shuffle(paths)
        (directory / patient).mkdir(parents=True, exist_ok=True)
        for number, path in enumerate(paths[:max_cells]):
            shutil.copyfile(path, directory / patient / f"{number:04}.jpg")


def build_feature_sets(work_directory: Path) -> dict[str, pd.DataFrame]:
    """Two descriptions of each patient, from the same analysis."""
    run_bloodfilm("analyze", work_directory / "cells", "-o", work_directory / "analysis", "--single-cell")
    run_bloodfilm("export", work_directory / "analysis", "--format", "features", "-o", work_directory / "features")
    table = pd.read_csv(work_directory / "features" / "specimen_features.csv", index_col="specimen")
    embeddings = pd.DataFrame(np.load(work_directory / "features" / "specimen_embeddings.npy"), index=table.index)
    # How many cells were photographed says nothing about them.
    return {"morphology": table.drop(columns=["model", "cells", "white_cells"]), "embedding": embeddings}


def fit_classifier(features: pd.DataFrame, has_apl: pd.Series) -> GridSearchCV:
    """A logistic regression, with its penalty chosen by cross-validation."""
    steps = make_pipeline(SimpleImputer(keep_empty_features=True), StandardScaler(), LogisticRegression(max_iter=1000))
    folds = RepeatedStratifiedKFold(n_splits=min(5, has_apl.sum()), n_repeats=3, random_state=0)
    search = GridSearchCV(steps, {"logisticregression__alpha": [1000, 100, 10, 1]}, scoring="roc_auc", cv=folds)
    return search.fit(features, has_apl)


def format_auc(has_apl: pd.Series, probability: pd.Series) -> str:
    """The 95% limits come from drawing the patients of each diagnosis again, 2,000 times."""
    if has_apl.nunique() < 2:
        return "none, as they have one diagnosis"
    wins = (np.sign(np.subtract.outer(probability[has_apl].values, probability[~has_apl].values)) + 1) / 2
    rng = np.random.default_rng(0)
    draws = [rng.choice(rng.choice(wins, len(wins)), wins.shape[1], axis=1).mean() for _ in range(2000)]
    low, high = np.quantile(draws, (0.025, 0.975))
    return f"{roc_auc_score(has_apl, probability):.2f} ({low:.2f}–{high:.2f})"


def find_training_patients(patients: pd.Index, work_directory: Path) -> pd.Series:
    """Whether the bundled model learnt cell types from any of these images of each patient."""
    model = Model.load()
    cells = pd.read_csv(work_directory / "features" / "cell_features.csv").query("specimen in @patients")
    digests = training_images.hash_files(work_directory / "cells" / image for image in cells.image)
    is_trained_on = training_images.match_training_images(model, digests)
    if is_trained_on is None:
        raise SystemExit("this model does not list the images that it learnt from")
    return cells.assign(learnt=is_trained_on).groupby("specimen").learnt.any().reindex(patients)


def main(images: Path, master: Path, work_directory: Path, max_cells: int | None) -> None:
    patients = pd.read_csv(master, index_col="Patient_ID")
    has_apl = patients.Diagnosis == "APL"
    discovery = patients.index[patients.Cohort == "Discovery"]
    validation = patients.index[patients.Cohort == "Validation"]
    sample_cells(images, patients.index, max_cells, work_directory / "cells")
    features = build_feature_sets(work_directory)
    searches = {name: fit_classifier(table.loc[discovery], has_apl[discovery]) for name, table in features.items()}
    for name, search in searches.items():
        print(f"Discovery, {len(discovery)} patients, {name}: cross-validated AUC {search.best_score_:.2f}")

    # The choice is made before the validation cohort is looked at.
    chosen = max(searches, key=lambda name: searches[name].best_score_)
    probability = pd.Series(searches[chosen].predict_proba(features[chosen].loc[validation])[:, 1], validation)
    print(f"Validation, {len(validation)} patients, {chosen}: AUC {format_auc(has_apl[validation], probability)}")
    is_trained_on = find_training_patients(validation, work_directory)
    print(f"The model had learnt cell types from {is_trained_on.sum()} of them: {', '.join(validation[is_trained_on])}")
    unseen = validation[~is_trained_on]
    print(f"The other {len(unseen)}: AUC {format_auc(has_apl[unseen], probability[unseen])}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="A folder per patient.")
    parser.add_argument("master", type=Path, help="A CSV with Patient_ID, Diagnosis and Cohort.")
    parser.add_argument("work", type=Path, help="A new folder for the analysis and its features.")
    parser.add_argument("--cells", type=int, metavar="N", help="Use at most N cells of each patient.")
    arguments = parser.parse_args()
    main(arguments.images, arguments.master, arguments.work, arguments.cells)
