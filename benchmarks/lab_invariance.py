"""The offset between labs with each training lab left out: python benchmarks/lab_invariance.py DATA

The bundled classifier learnt from every lab, and takes too long to retrain for each. So a linear head learns blast
against lymphocyte on the frozen ImageNet backbone, with and without the recipe's restaining and logit adjustment.
"""

import sys
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import print_row
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from bloodfilm.training.bundled import augment, corpus, describer, labelled, outlines
from bloodfilm.training.files import load_weights
from bloodfilm.white_cells.head_training import fit_correction

LABS = ("pbc", "raabin", "munich", "jhu", "mll_marrow", "erlangen", "cnmc")
HOST_LABS = ("bcisc", "bccd")  # their stains and red cells are borrowed, so that no left-out lab's are
TYPES = ("lymphocyte", "blast")
CELLS_PER_TYPE = 100  # of each lab
VIEW_COUNT = 2
PENALTY = 100.0
BIAS_INPUT = 10.0  # a large constant input, so that the penalty spares the bias
WEIGHTS_PATH = Path(__file__).parents[1] / "weights" / "describer.safetensors"


def build_augmenter(data_directory: Path) -> augment.CellAugmenter:
    """Sample the cells. The shipped classifier only outlines them, for the augmentation."""
    table = corpus.read_table(data_directory).query("split == 'train' and cell_type in @TYPES")
    table = table[table.dataset.isin([*LABS, *HOST_LABS])].sample(frac=1, random_state=0)
    table = table.groupby(["dataset", "cell_type"]).head(CELLS_PER_TYPE).reset_index(drop=True)
    pixels = np.stack([corpus.load_pixels(data_directory, cell) for _, cell in table.iterrows()])
    cells = corpus.Corpus(table, pixels, np.array(list(map(corpus.estimate_stain, pixels))))
    load_weights(net := describer.WhiteCellClassifier().eval(), WEIGHTS_PATH)
    masks = outlines.segment_with_classifier(net, cells, np.zeros(pixels.shape[:3], np.uint8))
    masks = outlines.segment_cutouts(masks, cells, data_directory)
    host_rows = [np.flatnonzero(table.dataset == name) for name in HOST_LABS]
    return augment.CellAugmenter(cells, masks, host_rows, labelled.BatchComposition().negatives)


@torch.inference_mode()
def compute_features(net: describer.WhiteCellClassifier, samples: list[augment.AugmentedSample]) -> np.ndarray:
    """Return the features of the last two stages, averaged over the centre of each crop."""
    parts = []
    for pixels in torch.from_numpy(np.stack([sample.pixels for sample in samples])).split(16):
        middle = net.stages[:3](net.stem(describer.balance_colours(pixels) - describer.INPUT_MEAN))
        last = net.stages[3](middle)
        parts.append(torch.cat([middle[..., 2:6, 2:6].mean((2, 3)), last[..., 1:3, 1:3].mean((2, 3))], 1))
    return torch.cat(parts).numpy()


def predict_log_odds(
    table: pd.DataFrame, views: np.ndarray, test_features: np.ndarray, is_adjusted: bool
) -> np.ndarray:
    """Fit a head to the (views, cells, features) `views` of `table`, and return its log odds for `test_features`."""
    mean, deviation = views.mean(axis=(0, 1)), views.std(axis=(0, 1))

    def build_inputs(features: np.ndarray) -> np.ndarray:
        return np.pad((features - mean) / deviation, ((0, 0), (0, 1)), constant_values=BIAS_INPUT)

    shares = pd.crosstab(table.dataset, table.cell_type, normalize="index").loc[table.dataset, list(TYPES)]
    base = np.tile(labelled.compute_type_adjustment(shares.to_numpy()) * is_adjusted, (len(views), 1))
    targets = np.tile(table.cell_type.to_numpy()[:, None] == np.array(TYPES), (len(views), 1))
    weights = np.full(len(base), 1 / len(views))
    head = fit_correction(base, build_inputs(np.concatenate(views)), targets, weights, PENALTY)
    return build_inputs(test_features) @ (head[:, 1] - head[:, 0])


def print_offsets(title: str, table: pd.DataFrame) -> None:
    """The spread is relative to the gap between the types, since a weaker head shrinks both."""
    medians = table.pivot_table("log_odds", "dataset", "cell_type", "median").loc[list(LABS), list(TYPES)]
    aucs = {
        name: roc_auc_score(lab.cell_type == "blast", lab.log_odds)
        for name, lab in table.groupby("dataset")
        if lab.cell_type.nunique() > 1
    }
    for name, row in medians.assign(auc=pd.Series(aucs)).iterrows():
        print_row(title, name, *(f"{value:.2f}" for value in row))
    spread, gap = np.sqrt(medians.var().mean()), (medians.blast - medians.lymphocyte).mean()
    accuracy = balanced_accuracy_score(table.cell_type == "blast", table.log_odds > 0)
    print_row(
        title,
        f"SD between labs {spread:.2f}, or {spread / gap:.2f} of the gap",
        f"balanced accuracy {accuracy:.1%}",
        f"mean AUC {np.mean(list(aucs.values())):.2f}",
    )


def main(data_directory: Path) -> None:
    augmenter = build_augmenter(data_directory)
    table = augmenter.cells.table.query("dataset in @LABS")
    net = describer.WhiteCellClassifier(pretrained=True).eval()
    rng = np.random.default_rng(0)
    original, restained = (
        np.stack([compute_features(net, [sample(row, rng) for row in table.index]) for _ in range(VIEW_COUNT)])
        for sample in (augmenter.sample_original, augmenter.sample_restained)
    )
    print_row("Measures", "Lab left out", "Median lymphocyte", "Median blast", "AUC")
    for (title, views), is_adjusted in product(
        {"as published": original, "restained": restained}.items(), (False, True)
    ):
        log_odds = np.zeros(len(table))
        for is_left_out in (np.array(table.dataset == name) for name in LABS):
            log_odds[is_left_out] = predict_log_odds(
                table[~is_left_out], views[:, ~is_left_out], original[0, is_left_out], is_adjusted
            )
        print_offsets(title + ", logits adjusted" * is_adjusted, table.assign(log_odds=log_odds))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
