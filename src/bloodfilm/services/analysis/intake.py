"""Adding a group of files to the store: as known files, as more photos of a known film, or as a new specimen."""

import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from bloodfilm.domain.details import Details
from bloodfilm.domain.specimen import Specimen
from bloodfilm.io.images.capture_times import count_sessions, read_capture_times
from bloodfilm.io.images.discovery import SourceGroup
from bloodfilm.io.images.sources import Source
from bloodfilm.services.analysis.placement import Placement, add_file, delete_outdated_failures, record_known_files
from bloodfilm.services.analysis.specimen_matching import SpecimenMatch, SpecimenMatches, match_specimens
from bloodfilm.services.review import signing
from bloodfilm.services.specimens import arranging
from bloodfilm.services.specimens.patients import is_other_sample
from bloodfilm.store.files import FileState
from bloodfilm.store.store import Store
from bloodfilm.white_cells.flags import format_count


@dataclass(frozen=True)
class Intake:
    """Places the groups of one run. It observes nothing, and removes no specimen's files."""

    store: Store
    create_specimen: Callable[[SourceGroup, str], Specimen]  # takes the new specimen's name
    list_given_details: Callable[[SourceGroup, Specimen], list[Details]]  # the run's, for the group's new files
    amend: str = ""  # the reason for adding photos to a sealed specimen
    _claimed_ids: set[str] = field(default_factory=set)

    def assign_group(self, group: SourceGroup) -> Placement:
        """Place the files of `group`, whose sources have their digests."""
        placement = Placement(group)
        matches = match_specimens(self.store, group, self._claimed_ids)
        if _merge_subdirectories(self.store, group, matches):
            placement.notices.append(f"the {len(matches.owners)} specimens in {group.label} are now one")
            matches = match_specimens(self.store, group, self._claimed_ids)
        holders = [
            *filter(None, [matches.complete]),
            *(match for match in matches.owners if match is not matches.complete),
        ]
        holders.sort(key=lambda holder: holder.specimen.removed or not holder.same_directory)
        resident = holders[0] if holders and holders[0].same_directory and not holders[0].specimen.removed else None
        film = matches.complete
        if film and resident and _is_foreign(film, group):
            film = None
        sources_by_holder, new_sources = _partition_sources(group, holders)
        reason = self._find_separation_reason(group, film, new_sources) if new_sources else ""
        misfiled_sources = []
        for holder, sources in zip(holders, sources_by_holder, strict=True):
            if _is_foreign(holder, group) and (resident or (reason and _is_mostly_elsewhere(holder))):
                misfiled_sources += [source for source in sources if source.digest in holder.shared_digests]
                sources = [source for source in sources if source.digest not in holder.shared_digests]
                if reason:
                    new_sources += sources
                    continue
            if sources:
                record_known_files(self.store, placement, holder, sources)
        if reason:
            self._add_specimen(placement, matches, new_sources, reason)
        elif film:
            self._extend_specimen(placement, film, new_sources)
        elif len(placement.specimen_ids) == 1:
            (placement.specimen_id,) = placement.specimen_ids
            placement.is_copy = not matches.in_directory
        for source in misfiled_sources:
            add_file(
                self.store, placement, placement.specimen_id or holders[0].specimen.id, source, FileState.ELSEWHERE
            )
        delete_outdated_failures(self.store, placement)
        if placement.is_copy:
            name = self.store.specimens.get(placement.specimen_id).name
            placement.notices.append(f"{group.label} holds copies of the photos of {name}")
        self._claimed_ids.add(placement.specimen_id)
        return placement

    def _find_separation_reason(self, group: SourceGroup, film: SpecimenMatch | None, new_sources: list[Source]) -> str:
        """Return why `new_sources` cannot be added to `film`, or an empty string if they can."""
        if not film or not film.can_extend(group, len(new_sources)):
            return "the files do not show whether they are one film"
        specimen = film.specimen
        stored = self.store.edits.get_details(specimen.id)
        if any(is_other_sample(stored, details) for details in self.list_given_details(group, specimen)):
            return "those come with other details"
        if self.store.signatures.is_sealed(specimen.id) and not self.amend:
            return f"{specimen.name} is signed"
        if new_times := read_capture_times(source.path for source in new_sources):
            paths = {source.digest: source.path for source in group.sources}
            known_times = read_capture_times(paths.get(file.digest, file.path) for file in film.evidence)
            if known_times and count_sessions(known_times + new_times) > count_sessions(known_times):
                return "their capture times show another sitting"
        return ""

    def _extend_specimen(self, placement: Placement, film: SpecimenMatch, new_sources: list[Source]) -> None:
        placement.specimen_id = film.specimen.id
        placement.specimen_ids.add(placement.specimen_id)
        if new_sources and self.store.signatures.is_sealed(placement.specimen_id):
            signing.open_amendment(self.store, placement.specimen_id, self.amend)
        for source in new_sources:
            add_file(self.store, placement, placement.specimen_id, source)
        _follow_directory(self.store, placement, film)

    def _add_specimen(
        self, placement: Placement, matches: SpecimenMatches, new_sources: list[Source], reason: str
    ) -> None:
        group = placement.group
        specimen = self.create_specimen(
            group, self.store.specimens.choose_unique_name(_list_names(group, bool(matches.in_directory)))
        )
        placement.specimen_id = specimen.id
        placement.is_new = True
        for source in new_sources:
            add_file(self.store, placement, specimen.id, source)
        if owners := [owner for owner in matches.owners if not owner.specimen.removed]:
            placement.separated_from = owners[0].specimen.id if owners[0].same_directory else ""
            placement.notices.append(
                f"{group.label} holds photos of {owners[0].specimen.name} and "
                f"{format_count(len(new_sources), 'other file')}, and {reason}. "
                f"The others are kept apart as {specimen.name}; "
                "if they are one film, join them with `bloodfilm specimens merge`"
            )
        elif matches.in_directory:
            earlier_name = matches.in_directory[-1].specimen.name
            placement.notices.append(
                f"{group.label} holds a new film: it is the new specimen {specimen.name}, "
                f"and {earlier_name} stays as it was"
            )
        elif specimen.name != group.label:
            placement.notices.append(f"another specimen is called {group.label}, so this new one is {specimen.name}")
        if not specimen.settings.single_cell and len(new_sources) > 1:
            session_count = count_sessions(read_capture_times(source.path for source in new_sources))
            if session_count > 1:
                placement.notices.append(
                    f"the photos of {specimen.name} were taken in {session_count} sittings; "
                    "if they are of several films, separate them with `bloodfilm specimens split`"
                )


def _is_foreign(match: SpecimenMatch, group: SourceGroup) -> bool:
    """Return whether the specimen belongs to another directory than the group's and those that it includes."""
    is_included = group.includes_subdirectories and Path(match.specimen.folder).is_relative_to(group.directory)
    return not (match.same_directory or is_included or match.specimen.removed)


def _is_mostly_elsewhere(match: SpecimenMatch) -> bool:
    return match.has_originals or 2 * len(match.shared_digests) <= len(match.evidence)


def _list_names(group: SourceGroup, is_same_directory: bool) -> list[str]:
    """Return candidate names for the group's specimen. Another film from the same directory gets a number instead."""
    parts = Path(group.directory).parts[1:]
    depth = group.label.count("/") + 1
    if is_same_directory or len(parts) <= depth:
        return [group.label]
    return [group.label, os.fsencode(parts[-depth - 1]).decode(errors="backslashreplace") + "/" + group.label]


def _follow_directory(store: Store, placement: Placement, match: SpecimenMatch) -> None:
    """Update a specimen whose files are all in the group now. It takes the group's name unless a person named it."""
    group = placement.group
    specimen = match.specimen
    paths = {source.path for source in group.sources}
    evidence_ids = {file.id for file in match.evidence}
    if any(file.path not in paths for file in store.files.list_for_specimen(specimen.id) if file.id in evidence_ids):
        placement.is_copy = not match.same_directory
    elif (specimen.folder, specimen.label) != (group.directory, group.label) and group.directory:
        keeps_name = specimen.pinned or specimen.label == group.label
        name = (
            specimen.name if keeps_name else store.specimens.choose_unique_name(_list_names(group, False), specimen.id)
        )
        store.specimens.save(replace(specimen, name=name, label=group.label, folder=group.directory))
        if name != specimen.name:
            placement.notices.append(f"{specimen.name} is now called {name}, after its folder")


def _partition_sources(group: SourceGroup, holders: list[SpecimenMatch]) -> tuple[list[list[Source]], list[Source]]:
    """Return the group's sources that each of `holders` has, and those that none has."""
    remaining = list(group.sources)
    sources_by_holder = []
    for holder in holders:
        digests = holder.digests
        unreadable_paths = {file.path for file in holder.files if not file.digest}
        is_held = [
            source.digest in digests or (not source.digest and source.path in unreadable_paths) for source in remaining
        ]
        sources_by_holder.append(list(itertools.compress(remaining, is_held)))
        remaining = [source for source, held in zip(remaining, is_held, strict=True) if not held]
    return sources_by_holder, remaining


def _merge_subdirectories(store: Store, group: SourceGroup, matches: SpecimenMatches) -> bool:
    """Merge the specimens in the subdirectories of a patient's directory, if allowed. Returns whether it did."""
    specimens = [owner.specimen for owner in matches.owners]
    directories = {specimen.folder for specimen in specimens}
    if not group.includes_subdirectories or len(specimens) < 2 or len(directories) < len(specimens):
        return False
    is_inside = all(Path(directory).is_relative_to(group.directory) for directory in directories)
    is_complete = all(owner.is_complete for owner in matches.owners)
    if not (is_inside and is_complete and arranging.can_merge_automatically(store, specimens)):
        return False
    arranging.merge_specimens(store, specimens[0].id, [specimen.id for specimen in specimens[1:]])
    return True
