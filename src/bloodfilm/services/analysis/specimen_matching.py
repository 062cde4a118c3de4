"""Which stored specimens a group of files belongs to. Only content decides; if it cannot, they stay separate."""

import os
from dataclasses import dataclass
from pathlib import Path

from bloodfilm.domain.specimen import Specimen
from bloodfilm.io.images.discovery import SourceGroup
from bloodfilm.store.files import FileState, StoredFile
from bloodfilm.store.store import Store


@dataclass(frozen=True)
class SpecimenMatch:
    """A stored specimen that has files or a directory in common with a group."""

    specimen: Specimen
    files: list[StoredFile]
    same_directory: bool
    evidence: list[StoredFile]  # the files that identify its film
    shared_digests: frozenset[str]  # of the evidence that the group also has
    is_complete: bool  # all of its evidence is in the group, or still in the group's directory

    @property
    def digests(self) -> set[str]:
        return {file.digest for file in self.files} - {""}

    @property
    def has_originals(self) -> bool:
        """Whether any evidence is still at its stored path."""
        return any(file.is_at_stored_path for file in self.evidence)

    def can_extend(self, group: SourceGroup, new_file_count: int) -> bool:
        """Return whether the files permit adding this many of the group's to the specimen."""
        if self.same_directory or not self.is_complete:
            return self.is_complete
        # One photo that was misfiled in another patient's directory must not pull in that whole directory.
        is_moved = not self.has_originals and (len(self.shared_digests) > 1 or self.specimen.label == group.label)
        return len(self.shared_digests) > new_file_count or is_moved


@dataclass(frozen=True)
class SpecimenMatches:
    owners: list[SpecimenMatch]  # together they hold all the group's known files; the closest first
    complete: SpecimenMatch | None  # the only specimen that the group holds completely
    in_directory: list[SpecimenMatch]  # all that were analysed from the group's directory


def _select_evidence(files: list[StoredFile], same_directory: bool) -> list[StoredFile]:
    """Return the images of blood. In the same directory, also pending files; failing those, any file."""
    files = [file for file in files if file.digest and file.state not in (FileState.ELSEWHERE, FileState.REASSIGNED)]
    blood_files = [file for file in files if file.shows_blood or (same_directory and file.state is FileState.PENDING)]
    return blood_files if blood_files or not same_directory else files


def is_beside_group(file: StoredFile, specimen: Specimen, group: SourceGroup) -> bool:
    """Return whether `file` is still in the specimen's directory, and the group is in it too."""
    is_inside = all(Path(path).is_relative_to(specimen.folder) for path in (file.path, group.directory))
    return bool(specimen.folder) and is_inside and file.is_at_stored_path


def _match_specimen(store: Store, specimen: Specimen, group: SourceGroup, digests: set[str]) -> SpecimenMatch:
    files = store.files.list_for_specimen(specimen.id)
    directories = {specimen.folder, *(os.path.dirname(file.path) for file in files if not group.is_slide)}
    same_directory = bool(group.directory) and group.directory in directories
    evidence = _select_evidence(files, same_directory)
    shared_digests = frozenset(file.digest for file in evidence) & digests
    missing = [file for file in evidence if file.digest not in shared_digests]
    if same_directory:
        is_complete = all(is_beside_group(file, specimen, group) for file in missing) or _is_empty(
            store, specimen, files
        )
    else:
        is_complete = bool(shared_digests) and not missing
    return SpecimenMatch(
        specimen, files, same_directory, evidence, shared_digests, is_complete and not specimen.removed
    )


def _is_empty(store: Store, specimen: Specimen, files: list[StoredFile]) -> bool:
    """Return whether no file could be read, and the specimen has no decisions or signatures."""
    return all(file.state is FileState.FAILED and not file.shows_blood for file in files) and not (
        store.edits.list_decisions(specimen.id) or store.signatures.list_by_specimen(specimen.id)
    )


def match_specimens(store: Store, group: SourceGroup, claimed_ids: set[str]) -> SpecimenMatches:
    """Return the specimens related to `group`. `claimed_ids` are those that earlier groups of the run matched."""
    digests = {source.digest for source in group.sources} - {""}
    specimens = {specimen.id: specimen for specimen in store.specimens.list_in_directory(group.directory)}
    specimens |= {holder_id: store.specimens.get(holder_id) for holder_id in store.files.find_specimens_with(digests)}
    matches = [_match_specimen(store, specimen, group, digests) for specimen in specimens.values()]

    def rank_match(match: SpecimenMatch) -> tuple:
        specimen = match.specimen
        is_unclaimed = specimen.id not in claimed_ids
        has_label = specimen.label == group.label
        # `is_complete` ranks a film above a specimen that has its files only because a camera's card was not emptied.
        preferences = not specimen.removed, match.is_complete, is_unclaimed, has_label
        return len(match.shared_digests), match.same_directory, *preferences

    owners = []
    unowned_digests = set(digests)
    for match in sorted(matches, key=rank_match, reverse=True):
        if match.shared_digests & unowned_digests:
            owners.append(match)
            unowned_digests -= match.shared_digests
    unshared = [match for match in matches if match.same_directory and not match.shared_digests]
    complete = [match for match in (*owners, *unshared) if match.is_complete]
    in_directory = [match for match in matches if match.same_directory and not match.specimen.removed]
    newest = in_directory[-1] if in_directory else None
    is_only_open = all(match.same_directory and match.specimen.sealed for match in complete if match is not newest)
    if newest and newest in complete and not newest.specimen.sealed and is_only_open:
        complete = [newest]  # signed films that were left on a camera's card do not compete with the current one
    return SpecimenMatches(owners, complete[0] if len(complete) == 1 else None, in_directory)
