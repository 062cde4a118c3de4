"""Which specimen a row of a details sheet refers to. Where several fit equally, none is chosen."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from bloodfilm.domain.details import Details
from bloodfilm.io.tables.sheet import Sheet, SheetRow
from bloodfilm.services.specimens.patients import DISTINCTIVE_FIELDS, PROTECTED_FIELDS, DetailsIndex, is_other_sample
from bloodfilm.store.store import Store


@dataclass(frozen=True)
class Batch:
    """The specimens that a sheet is for, by id."""

    specimen_ids: Collection[str]
    earlier_ids: Collection[str] = ()  # never written to; a row that describes one of them goes to no other specimen
    new_ids: Collection[str] = ()  # created by this run, and preferred to older specimens of the same name
    aliases: Mapping[str, list[str]] = field(default_factory=dict)  # the labels of the run's groups


@dataclass(frozen=True)
class RowTargets:
    chosen_ids: list[str]  # one if the row is matched, several if it is ambiguous
    newer_ids: list[str] = field(default_factory=list)  # of the same name, and passed over for an earlier specimen


def list_spellings(name: str) -> tuple[str, ...]:
    """Return `name` verbatim, case-folded, without its directories, and also without its file extension."""
    folded = name.replace("\\", "/").strip("/ ").casefold()
    base_name = folded.rpartition("/")[2]
    stem, _, extension = base_name.rpartition(".")
    return name, folded, base_name, stem if stem and extension.isalpha() else base_name


def normalize_key(key: str) -> str:
    return list_spellings(key)[1]


def _describes_specimen(row: Details, stored: Details) -> bool:
    """Return whether `row` is about the sample that `stored` records, possibly with a mistyped identifier."""
    if stored.list_conflicts(row, ("collected", "accession")):
        return False
    matches = stored.list_matches(row, DISTINCTIVE_FIELDS)
    if "accession" in matches or (matches and stored.list_conflicts(row, PROTECTED_FIELDS)):
        return True
    fields = tuple(row.get_known_values())
    return bool(fields) and len(stored.list_matches(row, fields)) == len(fields)


class RowMatcher:
    def __init__(self, store: Store, sheet: Sheet, batch: Batch, index: DetailsIndex) -> None:
        self._store = store
        self._index = index
        self._batch_ids = set(batch.specimen_ids)
        self._new_ids = set(batch.new_ids)
        known_ids = self._batch_ids | set(batch.earlier_ids)
        self._positions = {
            specimen_id: position for position, specimen_id in enumerate(index.details) if specimen_id in known_ids
        }
        self._keys = {normalize_key(row.key) for row in sheet.rows}
        self._names: dict[str, list[str]] = {}
        self._ids_by_spelling: dict[str, list[str]] = defaultdict(list)
        for specimen in map(store.specimens.get, self._positions):
            names = self._names[specimen.id] = [specimen.name, specimen.label, *batch.aliases.get(specimen.id, ())]
            for spelling in {spelling for name in names for spelling in list_spellings(name)[1:]}:
                self._ids_by_spelling[spelling].append(specimen.id)

    def find_targets(self, row: SheetRow) -> RowTargets:
        """Match by name, then by a stored accession, then by a name that equals the row's accession."""
        accession = row.details.accession or row.key
        named_ids = self._find_by_name(row.key)
        accession_ids = [
            specimen_id
            for specimen_id in self._index.find_specimens("accession", accession)
            if specimen_id in self._positions
        ]
        candidate_ids = named_ids
        if not self._batch_ids.intersection(named_ids):
            candidate_ids = accession_ids + self._find_by_name(accession) + named_ids
        candidate_ids = sorted(set(candidate_ids), key=self._positions.__getitem__)
        batch_ids = [specimen_id for specimen_id in candidate_ids if specimen_id in self._batch_ids]
        described_ids = [
            specimen_id
            for specimen_id in candidate_ids
            if _describes_specimen(row.details, self._index.details[specimen_id])
        ]
        if described_ids:
            position = self._positions[described_ids[-1]]
            return RowTargets(
                described_ids[-1:],
                [specimen_id for specimen_id in batch_ids if self._positions[specimen_id] > position],
            )
        return RowTargets(self._narrow_candidates(row, batch_ids))

    def _find_by_name(self, key: str) -> list[str]:
        """If another row names `7 (2)`, the row `7` does not match that specimen."""
        key = normalize_key(key)
        names = {
            specimen_id: normalize_key(self._names[specimen_id][0])
            for specimen_id in self._ids_by_spelling.get(key, ())
        }
        return [
            specimen_id
            for specimen_id, name in names.items()
            if not (name in self._keys and name.startswith(f"{key} ("))
        ]

    def _narrow_candidates(self, row: SheetRow, candidate_ids: list[str]) -> list[str]:
        """`candidate_ids` are oldest first. A specimen that is signed or has other details yields to a newer one."""
        candidate_ids = [specimen_id for specimen_id in candidate_ids if specimen_id in self._new_ids] or candidate_ids
        candidate_ids = [
            *(
                specimen_id
                for specimen_id in candidate_ids[:-1]
                if not self._store.signatures.list_by_specimen(specimen_id)
                and not is_other_sample(self._index.details[specimen_id], row.details)
            ),
            *candidate_ids[-1:],
        ]
        ranks = {specimen_id: self._rank_name(specimen_id, row.key) for specimen_id in candidate_ids}
        return [specimen_id for specimen_id, rank in ranks.items() if rank == min(ranks.values())]

    def _rank_name(self, specimen_id: str, key: str) -> int:
        """Lower is closer. `7 (2)` ranks with `7`, because its number only makes the name unique."""
        name = self._names[specimen_id][0]
        spellings = list_spellings(name if name == key else re.sub(r" \(\d+\)$", "", name))
        typed = (key, *[normalize_key(key)] * 3)
        return next(
            (rank for rank, pair in enumerate(zip(spellings, typed, strict=True)) if pair[0] == pair[1]), len(typed)
        )
