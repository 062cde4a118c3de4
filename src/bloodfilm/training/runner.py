"""One training run: from labelled examples, through a method's stages, to a calibrated model directory."""

import copy
import math
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import torch
from accelerate import PartialState

from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.evaluation import plots, predictions, training_images
from bloodfilm.evaluation.labels import reader
from bloodfilm.evaluation.labels.examples import Example, list_uncounted_types
from bloodfilm.evaluation.preparation import PredictionOptions
from bloodfilm.inference.card import FILES
from bloodfilm.inference.model import Model
from bloodfilm.io.output import OutputJob, check_writable, open_transaction
from bloodfilm.services.analysis import workers
from bloodfilm.training import methods, packaging, subtypes
from bloodfilm.training.base_method import Method
from bloodfilm.training.crops import TrainingCrop, extract_training_crop
from bloodfilm.training.job import TrainingJob
from bloodfilm.training.loop import History, TrainingPlan, fit

MIN_STEPS = 100
TRIAL_STEPS = 9
LogCallback = Callable[[str], None]


@dataclass(frozen=True)
class StageResult:
    steps: int
    seconds: float  # of processor time
    history: History


def count_steps(method: Method, max_steps: int | None = None) -> int:
    """The steps of all stages together, by the recipe."""
    recipe = method.recipe
    for_epochs = math.ceil(recipe.epochs * len(method.main_crops) / recipe.batch)
    return min(recipe.steps, max(MIN_STEPS, for_epochs), max_steps or recipe.steps)


def estimate_step_count(seconds: float, method: Method, checkpoints: Path) -> int:
    """How many steps take that much processor time, from a trial on a copy. A resumed run gets the same number."""
    shared = {id(crops): crops for crops in (method.main_crops, method.first_crops)}
    trial = copy.deepcopy(method, shared)
    trial.start_stage(list(trial.get_stages())[-1])
    fit(trial, TrainingPlan(TRIAL_STEPS, trial.recipe.rate), checkpoints / "trial.pt")
    return max(1, round(seconds / trial.seconds_per_step))


def _make_reporter(stage: str, steps: int, log_callback: LogCallback) -> Callable[[dict[str, float]], None]:
    """A callback that logs the loss once in each tenth of the stage."""
    last_tenth = 0

    def report(row: dict[str, float]) -> None:
        nonlocal last_tenth
        loss = sum(value for name, value in row.items() if name != "step")
        if not math.isfinite(loss):
            raise BloodfilmError("the loss is no longer a number; try a lower rate with --set rate=X")
        if (tenth := int(row["step"]) * 10 // steps) > last_tenth:
            last_tenth = tenth
            log_callback(f"{stage}: step {row['step']} of {steps}, loss {loss:.3f}")

    return report


def run_stages(
    method: Method, total_steps: int, checkpoints: Path, log_callback: LogCallback
) -> dict[str, StageResult]:
    """Train `method` in place, going on from any checkpoints in that folder."""
    results = {}
    for number, (stage, share) in enumerate(method.get_stages().items()):
        steps = max(1, round(share * total_steps))
        plan = TrainingPlan(steps, method.recipe.rate, method.recipe.seed + number)
        method.start_stage(stage)
        history = fit(method, plan, checkpoints / f"{number}.pt", _make_reporter(stage, steps, log_callback))
        results[stage] = StageResult(steps, steps * method.seconds_per_step, history)
    return results


MIN_CELLS_FOR_VAL_SPLIT = 300
_OUTPUT = OutputJob("trained model")
_CURVES = "curves.png"
_CHECKPOINTS = ".bloodfilm-checkpoints"


def check_model_directory(out: Path) -> None:
    """Raise if a trained model could not be written in `out`."""
    check_writable(out, _OUTPUT, ["card.json", _CURVES, *FILES])


def split_off_val(examples: list[Example]) -> tuple[list[Example], list[Example]]:
    """What to learn from, and the given val split or else a tenth of a large set, by group."""
    held_out = [example.split == "val" for example in examples]
    if all(held_out):
        return examples, []
    if not any(held_out) and len(examples) >= MIN_CELLS_FOR_VAL_SPLIT:
        held_out = [fold == 0 for fold in reader.assign_folds(examples, 10).tolist()]
    train_model = [example for example, is_val in zip(examples, held_out, strict=True) if not is_val]
    val = [example for example, is_val in zip(examples, held_out, strict=True) if is_val]
    return train_model, val


def extract_crops(
    examples: list[Example],
    options: PredictionOptions,
    size: int,
    log_callback: LogCallback,
    outlined: bool = False,
    degraded: bool = False,
) -> list[TrainingCrop]:
    """The crops of the examples that can be read."""
    work = partial(extract_training_crop, size=size, outlined=outlined, degraded=degraded)
    with workers.create_thread_pool(Model.load()) as pool:
        done, failures = predictions.predict_examples(examples, pool, options, process_example=work)
    for message in failures:
        log_callback(f"Left out: {message}")
    return done


def _filter_examples(job: TrainingJob, log_callback: LogCallback) -> list[Example]:
    visible = methods.get_method_class(job.method).filter_labels(job.examples, job.recipe)
    if not visible:
        raise BloodfilmError(f"no labelled cell has a type that {job.method}'s knowledge file describes")
    if unknown := {example.cell_type for example in job.examples} - {"", *(kept.cell_type for kept in visible)}:
        log_callback(f"Left out, since {job.method}'s file does not describe them: {', '.join(sorted(unknown))}")
    return visible


def build_method(
    job: TrainingJob, train_model: list[Example], options: PredictionOptions, log_callback: LogCallback
) -> Method:
    method_class = methods.get_method_class(job.method)
    if job.first_examples and not method_class.FIRST_STAGE:
        raise BloodfilmError(f"{job.method} has no first stage")
    cut_all = partial(
        extract_crops,
        options=options,
        size=job.recipe.size,
        log_callback=log_callback,
        outlined=method_class.NEEDS_OUTLINES,
    )
    main_crops = cut_all(subtypes.with_fine_classes(train_model), degraded=job.recipe.degraded)
    first_crops = cut_all(job.first_examples) if job.first_examples else None
    torch.manual_seed(job.recipe.seed)
    method = method_class(job.recipe, main_crops, first_crops)
    for note in method.notes:
        log_callback(note)
    return method


def get_job_identity(job: TrainingJob, options: PredictionOptions) -> str:
    """What a card's `training["job"]` holds."""
    return f"{job.identity}-{options.um_per_px}" if options.um_per_px else job.identity


def _build_training_record(job: TrainingJob, method: Method, stages: dict[str, StageResult]) -> dict:
    return {
        "method": job.method,
        "recipe": asdict(job.recipe),
        "steps": {stage: result.steps for stage, result in stages.items()},
        "seconds": round(sum(result.seconds for result in stages.values()), 2),
        "cells": len(method.main_crops),
        "processes": PartialState().num_processes,
        "terms": "those of the labelled images and of the backbone's weights",
        "derived": method.notes,
        **method.about,
    }


def _save(model: Model, stages: dict[str, StageResult], out: Path) -> None:
    with open_transaction(out, _OUTPUT) as output:
        model.write(output)
        plots.plot_losses({stage: result.history for stage, result in stages.items()}, output.stage_path(_CURVES))


def train_model(job: TrainingJob, out: Path, options: PredictionOptions, log_callback: LogCallback) -> Model | None:
    """Train a model and write it into `out`, going on from any checkpoint of the same job there.

    Args:
        options: The images' scale.
        log_callback: Gets a line of progress now and then.

    Returns:
        The model; None in all but the main one of several processes.
    """
    check_model_directory(out)
    is_main = PartialState(cpu=not torch.cuda.is_available()).is_main_process
    log_callback = log_callback if is_main else lambda text: None
    train_examples, val = split_off_val(_filter_examples(job, log_callback))
    log_callback(f"{job.method}: {len(train_examples)} cells to learn from, {len(val)} to calibrate on")
    method = build_method(job, train_examples, options, log_callback)
    checkpoints = out / _CHECKPOINTS / get_job_identity(job, options)
    if checkpoints.exists():
        log_callback("Going on from the last checkpoint.")
    steps = count_steps(method, job.max_steps)
    if job.seconds:
        steps = estimate_step_count(job.seconds, method, checkpoints)
    stages = run_stages(method, steps, checkpoints, log_callback)
    if not is_main:
        return None
    training = _build_training_record(job, method, stages) | {"job": checkpoints.name}
    model = packaging.calibrate_model(
        packaging.export_model(method, out.resolve().name, training), train_examples, val, options
    )
    model = model.copy_with({}, uncounted_types=list_uncounted_types(job.examples, job.white))
    training_crops = [*method.main_crops, *(method.first_crops or ())]
    model = training_images.add_training_images(model, (digest for crop in training_crops for digest in crop.digests))
    _save(model, stages, out)
    shutil.rmtree(checkpoints)
    with suppress(OSError):  # another job's checkpoints stay
        checkpoints.parent.rmdir()
    return model
