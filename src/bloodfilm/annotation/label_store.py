"""People's labels for a data set's images, kept across rounds and keyed by image digest."""

from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

import msgspec

from bloodfilm.domain.errors import BloodfilmError

FILE_NAME = "answers.json"
LEFT_BLANK = ""  # a person's explicit blank, which the model must not fill
Labels = dict[str, str]  # a value per head


class Labeller(StrEnum):
    PERSON = "person"
    MODEL = "model"


class Channel(StrEnum):
    """A source of labels other than labels.csv. Each supplies all of its labels in every round."""

    EXPERT = "expert"
    REVIEW = "review"


@dataclass
class ImageLabels:
    path: str  # its last known path, relative to the data set's directory
    labels: Labels = field(default_factory=dict)
    heard: dict[Channel, Labels] = field(default_factory=dict)  # each channel's latest labels
    notes: dict[str, str] = field(default_factory=dict)  # by the heading of a column that a person added
    is_test: bool = False  # excluded from training
    sampled_heads: list[str] = field(default_factory=list)  # answered while the model was not qualified for them

    def merge_channel(self, channel: Channel, labels: Labels) -> None:
        """Apply only the labels that changed in `channel`, so that old ones never overwrite a later label."""
        before = self.heard.get(channel, {})
        self.labels |= {head: value for head, value in labels.items() if before.get(head) != value}
        self.heard[channel] = before | labels

    def retract_channel(self, channel: Channel, retained: Labels) -> None:
        """Remove the channel's labels except `retained`, as after an undo. Another channel's then applies again."""
        channel_labels = self.heard.get(channel, {})
        for head in channel_labels.keys() - retained.keys():
            if self.labels.get(head) == channel_labels.pop(head):
                del self.labels[head]
                for other in self.heard.values():
                    if head in other:
                        self.labels[head] = other[head]


@dataclass(frozen=True)
class WrittenRow:
    """A row of labels.csv as it was written: the baseline for detecting a person's edits."""

    digest: str
    by_person: Labels
    by_model: Labels
    unqualified_heads: list[str] = field(default_factory=list)


@dataclass
class LabelStore:
    images: dict[str, ImageLabels] = field(default_factory=dict)  # by digest
    rows: dict[str, WrittenRow] = field(default_factory=dict)  # by path

    def get_or_create(self, digest: str, path: str) -> ImageLabels:
        return self.images.setdefault(digest, ImageLabels(path))

    def get_labels(self, digest: str) -> Labels:
        return self.images[digest].labels if digest in self.images else {}

    def mark_sampled_heads(self) -> None:
        """Record the answers to heads that were written as unqualified, since these count towards qualification."""
        for row in self.rows.values():
            if image := self.images.get(row.digest):
                answered = image.labels.keys() & row.unqualified_heads
                image.sampled_heads = sorted({*image.sampled_heads, *answered})

    def clear_sampled_heads(self) -> None:
        for image in self.images.values():
            image.sampled_heads = []

    @classmethod
    def read(cls, directory: Path) -> LabelStore:
        path = directory / FILE_NAME
        try:
            return msgspec.json.decode(path.read_bytes(), type=cls) if path.exists() else cls()
        except msgspec.DecodeError as error:
            raise BloodfilmError(f"{path} is damaged: {error}") from error

    def to_json(self) -> bytes:
        return msgspec.json.encode(self)
