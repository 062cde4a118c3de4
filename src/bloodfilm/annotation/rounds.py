"""One round of `annotate`: collect people's labels, adapt the model, label the rest, and queue uncertain cells."""

from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from bloodfilm.annotation import data_card, review_queue, sheet
from bloodfilm.annotation.annotator import (
    Annotator,
    CellAnnotation,
    LabelledCells,
    annotate_cell,
    prepare_annotator,
    select_queries,
)
from bloodfilm.annotation.label_store import FILE_NAME, LEFT_BLANK, Channel, Labels, LabelStore, WrittenRow
from bloodfilm.annotation.sheet import LabelRow, to_relative_path
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.vocabulary import DROPPED, TYPE_HEAD
from bloodfilm.evaluation.labels.examples import Example
from bloodfilm.evaluation.predictions import Prediction, Predictor
from bloodfilm.evaluation.preparation import PredictionOptions
from bloodfilm.inference.card import FILES
from bloodfilm.inference.model import Model
from bloodfilm.io.images.sources import Source, compute_file_digest
from bloodfilm.io.manifest import STORE_NAME
from bloodfilm.io.output import OutputJob, check_writable, is_unchanged, open_transaction
from bloodfilm.services.delivery.publishing import open_output
from bloodfilm.store.store import Store

if TYPE_CHECKING:
    import pandas

EDITED_SHEETS = "edited"
_OUTPUT = OutputJob("annotation")
_MODEL = "model/"


@dataclass(frozen=True)
class RoundRequest:
    sources: list[Source]
    directory: Path
    model: Model
    expert: list[Example] = field(default_factory=list)
    bars: dict[str, float] = field(default_factory=dict)  # by head; the others have `bar`
    bar: float | None = None
    queue_length: int = 100
    only: tuple[str, ...] = ()  # the heads to label; empty for all
    um_per_px: float | None = None


@dataclass(frozen=True, repr=False)
class RoundResult:
    """One round of `annotate`.

    Attributes:
        directory: The output directory. Images' paths are relative to it.
        rows: Those of labels.csv.
        table: Per column, who gave its labels and how the model qualified. The first row is the header.
        basis: The cells that the model was qualified on, in words.
        cautions: Why labels are left blank, and any leakage in the expert labels.
        questions: By path, the columns that the queue asks a person for.
        unreadable: A message for each image that could not be read.
    """

    directory: Path
    rows: list[LabelRow]
    table: list[list[str]]
    basis: str
    cautions: list[str]
    questions: review_queue.Questions
    unreadable: list[str]

    def to_pandas(self) -> pandas.DataFrame:
        """The table of labels.csv, joined with probabilities.csv."""
        import pandas

        labels, probabilities = (
            pandas.read_csv(self.directory / name, keep_default_na=False)
            for name in (sheet.FILE_NAME, sheet.PROBABILITIES_FILE_NAME)
        )
        return labels.merge(probabilities, how="left", on="path")

    def __repr__(self) -> str:
        label_count = sum(len(row.written.by_model) for row in self.rows)
        summary = f"{len(self.rows)} cells, {label_count} labels by the model, {len(self.questions)} cells queued"
        return "\n".join([f"RoundResult({summary}; qualified against {self.basis})", *self.cautions])


def _get_digest(example: Example) -> str:
    return compute_file_digest(str(example.path)) if example.path else ""


def _collect_labels(request: RoundRequest, sources: list[Source]) -> LabelStore:
    """The label store with this round's new labels. On a conflict within a round, labels.csv takes precedence."""
    directory = request.directory
    label_store = LabelStore.read(directory)
    paths = {source.digest: to_relative_path(Path(source.path), directory) for source in sources if source.digest}
    for example in request.expert:
        if (digest := _get_digest(example)) in paths or digest in label_store.images:
            image = label_store.get_or_create(digest, paths.get(digest, ""))
            image.merge_channel(Channel.EXPERT, example.labels)
            image.is_test = example.split == "test"
    if (directory / review_queue.DIRECTORY_NAME / STORE_NAME).exists():
        with Store(directory / review_queue.DIRECTORY_NAME) as store:
            review_queue.collect_queue_labels(store, label_store, directory)
    if not is_unchanged(directory, _OUTPUT, sheet.FILE_NAME):
        sheet.collect_sheet_edits(directory, label_store)
    label_store.mark_sampled_heads()
    for digest in label_store.images.keys() & paths.keys():
        label_store.images[digest].path = paths[digest]
    return label_store


def _filter_trainable(labels: Labels) -> Labels:
    if labels.get(TYPE_HEAD) == DROPPED:
        return {}
    return {head: value for head, value in labels.items() if value != LEFT_BLANK}


def _list_training_examples(request: RoundRequest, label_store: LabelStore) -> tuple[list[Example], list[Example]]:
    """The expert's cells with any later corrections, and the other cells that people have answered."""
    digests = list(map(_get_digest, request.expert))
    expert = [
        replace(example, labels=_filter_trainable(example.labels | label_store.get_labels(digest)))
        for example, digest in zip(request.expert, digests, strict=True)
        if example.split != "test"
    ]
    others = (label_store.images[digest] for digest in sorted(label_store.images.keys() - set(digests)))
    reviewed = [
        Example(image.path, _filter_trainable(image.labels), request.directory / image.path)
        for image in others
        if not image.is_test and (request.directory / image.path).is_file()
    ]
    return [example for example in expert if example.labels], [example for example in reviewed if example.labels]


def _build_rows(
    annotations: list[CellAnnotation],
    digests: dict[str, str],
    label_store: LabelStore,
    questions: review_queue.Questions,
) -> list[LabelRow]:
    """A row per image that was read, and one for each other image that a person has answered."""
    rows = []
    for annotation in annotations:
        path = annotation.cell.example.name
        by_person = dict(label_store.get_labels(digests[path]))
        written = WrittenRow(digests[path], by_person, annotation.by_model, annotation.unqualified_heads)
        rows.append(LabelRow(path, written, annotation.extrapolated, path in questions))
    listed = {row.written.digest for row in rows}
    absent = {digest: image for digest, image in label_store.images.items() if digest not in listed}
    return rows + [
        LabelRow(image.path, WrittenRow(digest, dict(image.labels), {}))
        for digest, image in absent.items()
        if (image.labels or image.notes) and image.path not in digests  # another image may have taken its name
    ]


def _archive_edited_sheet(directory: Path, label_store: LabelStore) -> None:
    """Save its labels, then keep the file itself, which may hold other content."""
    with open_transaction(directory, _OUTPUT, is_complete=False) as output:
        output.write(FILE_NAME, label_store.to_json())
    (directory / EDITED_SHEETS).mkdir(exist_ok=True)
    names = (directory / EDITED_SHEETS / f"labels-{number}.csv" for number in count(1))
    (directory / sheet.FILE_NAME).rename(next(name for name in names if not name.exists()))


def _write_outputs(
    request: RoundRequest,
    annotator: Annotator,
    label_store: LabelStore,
    heads: list[str],
    cells: list[Prediction],
    result: RoundResult,
) -> None:
    directory = request.directory
    if not is_unchanged(directory, _OUTPUT, sheet.FILE_NAME):
        sheet.collect_sheet_edits(directory, label_store)  # it may have been saved again while the images were read
        label_store.mark_sampled_heads()
        _archive_edited_sheet(directory, label_store)
    label_store.rows = {row.path: row.written for row in result.rows}
    with open_transaction(directory, _OUTPUT, is_complete=False) as output:
        sheet.write_label_sheet(output.stage_path(sheet.FILE_NAME), heads[1:], result.rows, label_store)
        sheet.write_probabilities(output.stage_path(sheet.PROBABILITIES_FILE_NAME), annotator.heads, cells)
        output.write(FILE_NAME, label_store.to_json())
        output.write(
            data_card.FILE_NAME,
            data_card.render_data_card(annotator, result.rows, result.table, result.cautions).encode(),
        )
        if annotator.model is not request.model:
            annotator.model.write(output, _MODEL)


def _build_annotator(
    request: RoundRequest, label_store: LabelStore, predictor: Predictor
) -> tuple[Annotator, list[str]]:
    options = PredictionOptions(request.um_per_px, thorough=True)
    (expert, unreadable), (reviewed, _) = (
        predictor(examples, request.model, options) if examples else ([], [])
        for examples in _list_training_examples(request, label_store)
    )
    sampled_heads = {image.path: image.sampled_heads for image in label_store.images.values()}
    labelled = LabelledCells(expert, reviewed, sampled_heads)
    annotator = prepare_annotator(request.model, labelled, request.bars, request.bar)
    if unknown := set(request.only) - set(annotator.heads):
        raise BloodfilmError(f"the model has no column {min(unknown)!r}; it has: {', '.join(annotator.heads)}")
    return replace(annotator, only=request.only), unreadable


def run_round(request: RoundRequest, predictor: Predictor) -> RoundResult:
    """Write labels.csv, its data card and the queue into the request's folder. No person's answer is ever dropped.

    Args:
        request: The images, the folder and the choices.
        predictor: Runs a model over examples.

    Example:
        run_round(RoundRequest(discover_sources(["crops"]).sources, Path("dataset"), Model.load()), predict_on_threads)
    """
    directory = request.directory
    check_writable(
        directory,
        _OUTPUT,
        [
            FILE_NAME,
            data_card.FILE_NAME,
            sheet.PROBABILITIES_FILE_NAME,
            *(_MODEL + name for name in ("card.json", *FILES)),
        ],
    )
    sources = [replace(source, digest=compute_file_digest(source.path)) for source in request.sources]
    label_store = _collect_labels(request, sources)
    annotator, unreadable_expert = _build_annotator(request, label_store, predictor)
    examples = [Example(to_relative_path(Path(source.path), directory), path=Path(source.path)) for source in sources]
    digests = {example.name: source.digest for example, source in zip(examples, sources, strict=True)}
    cells, unreadable = predictor(examples, annotator.model, PredictionOptions(request.um_per_px, thorough=True))
    annotator = annotator.restrict_to(cells)
    if any(trial is annotator.sample_trial for trial, _ in annotator.rejected):
        label_store.clear_sampled_heads()  # a few more answers would not make it represent the new images
    annotations = [annotate_cell(annotator, cell, label_store.get_labels(digests[cell.example.name])) for cell in cells]
    # Digest order is random with respect to the cells, and the same in every round.
    unique = {digests[annotation.cell.example.name]: annotation for annotation in annotations}
    queries = select_queries([unique[digest] for digest in sorted(unique)], request.queue_length)
    questions = {annotation.cell.example.name: annotation.open_heads for annotation in queries}
    labelled_heads = (head for image in label_store.images.values() for head in image.labels if head != "subtype")
    heads = list(dict.fromkeys([TYPE_HEAD, *annotator.heads, *labelled_heads]))
    rows = _build_rows(annotations, digests, label_store, questions)
    table = data_card.build_summary_table(annotator, heads, rows)
    cautions = data_card.list_warnings(annotator, annotations)
    result = RoundResult(
        directory, rows, table, data_card.format_basis(annotator), cautions, questions, unreadable_expert + unreadable
    )
    _write_outputs(request, annotator, label_store, heads, cells, result)
    open_heads = {digests[path]: names for path, names in questions.items()}
    with open_output(directory / review_queue.DIRECTORY_NAME) as store:
        review_queue.enqueue_questions(store, sources, open_heads, annotator.model, request.um_per_px)
    return result
