"""A specimen's report, signatures and amendments."""

from dataclasses import dataclass, replace

from bloodfilm.domain.assessment import ChecklistEntry, FlagDecision, FlagReview, Purpose
from bloodfilm.domain.counts import Differential, Flag
from bloodfilm.domain.details import Details
from bloodfilm.domain.priority import Priority, find_leading_flag, get_flag_priority
from bloodfilm.domain.red_cell_report import RedReport


@dataclass(frozen=True)
class Report:
    """Everything that a signature covers. Signed reports are stored as JSON, so a new field needs a default."""

    details: Details
    differential: Differential
    flags: list[Flag]  # of all three cell lines and of the specimen, most severe first
    red: RedReport | None = None  # None where red cells and platelets were not assessed
    comment: str = ""
    chosen: tuple[str, ...] = ()  # the ids of the cells that a person selected for the report
    images: int = 0
    duplicates: int = 0  # the number of repeated detections, which are not counted
    cells_digest: str = ""  # of every cell's type, subtype and attributes
    calibration_version: int = 0  # of the lab's calibration that drafted it; 0 for none
    checklist: tuple[ChecklistEntry, ...] = ()  # of all three cell lines, graded or not
    flag_reviews: tuple[FlagReview, ...] = ()  # a rejected flag is only here, not in `flags`
    purpose: Purpose = Purpose.PATIENT

    @property
    def rejected_flags(self) -> list[Flag]:
        return [review.flag for review in self.flag_reviews if review.decision is FlagDecision.REJECTED]

    @property
    def other_findings(self) -> list[ChecklistEntry]:
        """The checklist's graded entries that are not rows of `red`, which has the measured ones."""
        measured = {row.finding for row in self.red.findings} if self.red else set()
        return [
            entry
            for entry in self.checklist
            if entry.finding not in measured and (entry.reviewed or (entry.suggested and entry.assessed))
        ]

    @property
    def grades(self) -> dict[str, str]:
        """The grade of each assessed finding. A report of release 0.4 has only its graded red-cell rows."""
        red_grades = {row.finding.value: row.grade.value for row in self.red.graded} if self.red else {}
        return red_grades | {entry.finding: entry.grade for entry in self.checklist if entry.grade}

    @property
    def not_assessed(self) -> tuple[str, ...]:
        """The labels of the findings that neither the model nor a person assessed."""
        if not self.checklist:
            return self.red.not_assessed if self.red else ()
        labels = [entry.inline_label for entry in self.checklist if not entry.is_assessed]
        if self.red and self.red.parasites.confirmed and not self.red.parasites.species:
            labels.append("parasite species")
        return tuple(labels)

    @property
    def leading_flag(self) -> Flag | None:
        """The flag that sets the priority; None for a routine film."""
        return find_leading_flag(self.flags, self.differential, bool(self.red and self.red.assessed))

    @property
    def priority(self) -> Priority:
        return get_flag_priority(flag) if (flag := self.leading_flag) else Priority.ROUTINE

    @property
    def priority_reason(self) -> str:
        """One line that says why the film is not routine, or else empty."""
        return flag.text if (flag := self.leading_flag) else ""

    def with_name(self, name: str) -> Report:
        """Return the report with `name` as its specimen's name."""
        return replace(self, differential=replace(self.differential, specimen=name))


@dataclass(frozen=True)
class Signature:
    version: int  # starts at 1
    name: str
    time: str
    report: Report | None  # None for a sign-off that was out of date in format 1, which stored no numbers
    reason: str = ""  # of the amendment that this version closed
    last_edit: int = 0  # the id of the store's newest edit at signing
    utc_offsets: tuple[int, int] | None = None  # the signer's, in seconds: at `time` and at the collection time
    first_signer: str = ""  # if two people signed; `name` is then "FIRST and SECOND"

    @property
    def signers(self) -> tuple[str, ...]:
        """Each person's name, starting with the one whose signature sealed the report."""
        if not self.first_signer:
            return (self.name,)
        return self.name.removeprefix(f"{self.first_signer} and "), self.first_signer


@dataclass(frozen=True)
class Amendment:
    reason: str
    author: str
    time: str
