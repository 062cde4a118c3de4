"""Helpers for the commands that read LABELS."""

from collections.abc import Callable
from pathlib import Path

from bloodfilm.cli.common import print_text, track_progress
from bloodfilm.evaluation import predictions
from bloodfilm.evaluation.labels import reader
from bloodfilm.evaluation.labels.examples import Example
from bloodfilm.inference.model import Model
from bloodfilm.services.analysis import workers


def print_warnings(messages: list[str]) -> None:
    for message in messages[:10]:
        print_text(message, "yellow", error=True)
    if messages[10:]:
        print_text(f"and {len(messages) - 10} more", "yellow", error=True)


def read_labels(source: Path, root: Path | None, split: str | None = None) -> list[Example]:
    examples = reader.read_examples(source, root, split)
    print_warnings(reader.find_leakage(examples))
    return examples


def predict_with_progress(
    examples: list[Example],
    model: Model,
    options: predictions.PredictionOptions,
    work: Callable = predictions.predict_example,
) -> tuple[list, list[str]]:
    """Results for the examples that can be read, and messages, already shown, for the rest."""
    with workers.open_worker_pool(model, len(examples)) as pool, track_progress("Reading", len(examples)) as advance:
        results, failures = predictions.predict_examples(examples, pool, options, advance, work)
    print_warnings(failures)
    return results, failures
