"""Comparing methods with a control that gets the same cells, degraded copies and processor time."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.vocabulary import TYPE_HEAD
from bloodfilm.evaluation import metrics, predictions, scoring
from bloodfilm.evaluation.labels import reader
from bloodfilm.evaluation.labels.examples import Example, collect_head_values
from bloodfilm.evaluation.preparation import Degradation, PredictionOptions
from bloodfilm.evaluation.records import Scores
from bloodfilm.inference.model import Model
from bloodfilm.services.analysis import workers
from bloodfilm.training import baselines, methods, subtypes
from bloodfilm.training.base_method import TypeMethod
from bloodfilm.training.comparison_result import ComparisonEntry, MethodComparison, MethodResult, build_method_result
from bloodfilm.training.job import TrainingJob
from bloodfilm.training.recipe import Recipe
from bloodfilm.training.runner import LogCallback, extract_crops, get_job_identity, train_model
from bloodfilm.training.subtypes import FineClass

CONTROL = "plain"
BASELINE_PX = 128


@dataclass(frozen=True)
class Fold:
    train: list[Example]
    test: list[Example]


def make_folds(examples: list[Example], count: int | None) -> list[Fold]:
    """The test split, or `count` folds of cross-validation by group over everything."""
    if not count:
        if not (test := [example for example in examples if example.split == "test"]):
            raise BloodfilmError("LABELS has no test split; cross-validate with --folds K")
        return [Fold(reader.drop_test_split(examples), test)]
    numbers = reader.assign_folds(examples, count)
    if len(set(numbers)) < count:
        raise BloodfilmError(f"{count} folds need at least as many distinct images")
    unsplit = np.array([replace(example, split="") for example in examples])
    return [Fold(list(unsplit[numbers != number]), list(unsplit[numbers == number])) for number in range(count)]


@dataclass(frozen=True)
class _DataConditions:
    """A method's training data beyond the shared images. Methods with equal conditions share a control."""

    first_stage: bool
    degraded: bool
    without_attributes: bool


@dataclass(frozen=True)
class ComparisonRunner:
    """Trains and scores methods on `folds`, with their models under `out`."""

    folds: list[Fold]
    out: Path
    log_callback: LogCallback
    options: PredictionOptions = field(default_factory=PredictionOptions)  # its degradation is for the test cells

    def list_model_directories(self, name: str) -> list[Path]:
        directory = self.out / "-".join(name.replace(",", "").split())
        return (
            [directory / f"fold-{number + 1}" for number in range(len(self.folds))] if self.folds[1:] else [directory]
        )

    def _load_or_train(self, job: TrainingJob, directory: Path) -> Model:
        """The model of this job, trained now unless the folder holds it already."""
        options = replace(self.options, degradation=Degradation())
        exists = (directory / "card.json").is_file()
        if not (exists and Model.load(directory).card.training.get("job") == get_job_identity(job, options)):
            train_model(job, directory, options, self.log_callback)
        return Model.load(directory)

    def score(self, name: str, job: TrainingJob, without_attributes: bool = False) -> MethodResult:
        """Train `job` on each fold, and score its pooled held-out predictions."""
        cells: list[predictions.Prediction] = []
        seconds = []
        for fold, directory in zip(self.folds, self.list_model_directories(name), strict=True):
            examples = _keep_type_labels(fold.train) if without_attributes else fold.train
            model = self._load_or_train(replace(job, examples=examples), directory)
            seconds.append(model.card.training["seconds"])
            with workers.create_thread_pool(model) as pool:
                cells += predictions.predict_examples(fold.test, pool, self.options)[0]
        return build_method_result(cells, model.card.training.get("candidates"), float(np.mean(seconds)))

    def score_baseline(self, name: str) -> MethodResult:
        """A classical baseline learns from images degraded like the test's, as in TWO-DCNN's paper."""
        examples: list[Example] = []
        predicted_classes: list[FineClass] = []
        for fold in self.folds:
            train = extract_crops(_keep_type_labels(fold.train), self.options, BASELINE_PX, self.log_callback)
            test = extract_crops(_keep_type_labels(fold.test), self.options, BASELINE_PX, self.log_callback)
            labels = [example.cell_type for example in subtypes.with_fine_classes([crop.example for crop in train])]
            predicted_classes += map(FineClass.from_label, baselines.fit_and_predict(name, train, labels, test))
            examples += [crop.example for crop in test]
        return _score_baseline(examples, predicted_classes)

    def get_data_conditions(self, job: TrainingJob) -> _DataConditions:
        has_attributes = any(collect_head_values(fold.train).keys() - {TYPE_HEAD} for fold in self.folds)
        learns_types_alone = issubclass(methods.get_method_class(job.method), TypeMethod)
        return _DataConditions(bool(job.first_examples), job.recipe.degraded, has_attributes and learns_types_alone)


def _keep_type_labels(examples: list[Example]) -> list[Example]:
    def get_type_labels(example: Example) -> dict[str, str]:
        return {name: value for name, value in example.labels.items() if name in (TYPE_HEAD, "subtype")}

    return [replace(example, labels=get_type_labels(example)) for example in examples if example.cell_type]


def _score_baseline(examples: list[Example], predicted_classes: list[FineClass]) -> MethodResult:
    labelled = [example.cell_type for example in examples]
    types = scoring.score_agreement(
        labelled, [predicted.cell_type for predicted in predicted_classes], [cell.group for cell in examples]
    )
    is_correct = [
        predicted.cell_type == example.cell_type
        and predicted.subtype in ("", example.labels.get("subtype", predicted.subtype))
        for example, predicted in zip(examples, predicted_classes, strict=True)
    ]
    if any(predicted.subtype for predicted in predicted_classes):
        types = replace(types, accuracy_with_subtypes=metrics.estimate_proportion(is_correct))
    return MethodResult(Scores(len(examples), types), examples, is_correct)


def _compare_with_control(
    runner: ComparisonRunner, control: str, recipe: Recipe, jobs: list[TrainingJob], ablations: bool
) -> list[ComparisonEntry]:
    """The jobs learn from the same data. Their control gets the time of the slowest."""
    entries = []
    for job in jobs:
        entries.append(ComparisonEntry(job.method, runner.score(job.method, job), control))
        variants = methods.get_method_class(job.method).list_ablations(job.recipe) if ablations else {}
        for change, ablated in variants.items():
            name = f"{job.method} {change}"
            entries.append(
                ComparisonEntry(name, runner.score(name, replace(job, recipe=ablated)), job.method, is_ablation=True)
            )
    data = runner.get_data_conditions(jobs[0])
    seconds = max(entry.outcome.seconds or 0 for entry in entries if not entry.is_ablation)
    control_job = TrainingJob(
        CONTROL, replace(recipe, degraded=data.degraded), [], jobs[0].first_examples, None, seconds
    )
    return [ComparisonEntry(control, runner.score(control, control_job, data.without_attributes)), *entries]


def compare_methods(
    runner: ComparisonRunner,
    control: TrainingJob,
    jobs: list[TrainingJob],
    baseline_names: list[str],
    ablations: bool = False,
) -> MethodComparison:
    """Train and score methods, each beside a control.

    Args:
        control: The `plain` job. It runs as it is only if there is no other job to match.
        jobs: One per method; their examples come from the runner's folds.
        baseline_names: Classical baselines, which are compared with the first control.
        ablations: Also run each method with each of its ideas taken out.
    """
    by_data: dict[_DataConditions, list[TrainingJob]] = {}
    for job in jobs:
        by_data.setdefault(runner.get_data_conditions(job), []).append(job)
    entries = [] if jobs else [ComparisonEntry(CONTROL, runner.score(CONTROL, control))]
    for job_group in by_data.values():
        name = f"{CONTROL} for {job_group[0].method}" if entries else CONTROL
        entries += _compare_with_control(runner, name, control.recipe, job_group, ablations)
    entries += [ComparisonEntry(name, runner.score_baseline(name), CONTROL) for name in baseline_names]
    return MethodComparison({entry.name: entry for entry in entries})
