"""The specimens that the files of one group were assigned to, and the store's records of those files."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from bloodfilm.io.images.discovery import SourceGroup, select_redundant_raw_files
from bloodfilm.io.images.kinds import FileKind
from bloodfilm.io.images.sources import Source, compute_file_digest
from bloodfilm.services.analysis.specimen_matching import SpecimenMatch, is_beside_group
from bloodfilm.store.files import FileState, StoredFile
from bloodfilm.store.shared_images import touch_with_partners
from bloodfilm.store.store import Store
from bloodfilm.white_cells.flags import format_count


@dataclass
class Placement:
    group: SourceGroup
    specimen_id: str = ""  # the id of the group's specimen, if there is exactly one
    is_new: bool = False  # this run created that specimen
    is_copy: bool = False  # of a specimen whose photos are in another directory
    separated_from: str = ""  # the id of the specimen in the same directory that the new files were not added to
    files: dict[int, Source] = field(default_factory=dict)  # by the id of each stored file
    specimen_ids: set[str] = field(default_factory=set)
    notices: list[str] = field(default_factory=list)


def add_digest(store: Store, source: Source) -> Source:
    """Return `source` with its digest, which is computed only if the file was modified since it was stored."""
    if source.digest:
        return source
    digest = store.files.get_known_digest(source.path, source.stamp) or compute_file_digest(source.path)
    if ":" in digest:
        store.files.upgrade_digest(digest.rpartition(":")[0], digest)
    return replace(source, digest=digest)


def add_file(
    store: Store, placement: Placement, specimen_id: str, source: Source, state: FileState = FileState.PENDING
) -> None:
    placement.files[store.files.add(specimen_id, source, state)] = source
    placement.specimen_ids.add(specimen_id)
    if state is FileState.ELSEWHERE:
        touch_with_partners(store, specimen_id)
    else:
        store.specimens.revise(specimen_id)


def _pair_files(
    match: SpecimenMatch, group: SourceGroup, sources: list[Source]
) -> Iterator[tuple[StoredFile | None, Source]]:
    """Yield each source with its stored file, or with None if it is a further copy of that content."""
    given = {(source.digest, source.path) for source in sources}
    files_at_path = {(file.digest, file.path): file for file in match.files}
    movable_files = defaultdict(list)
    for file in reversed(match.files):
        is_given = (file.digest, file.path) in given
        if file.digest and not is_given and not is_beside_group(file, match.specimen, group):
            movable_files[file.digest].append(file)
    for source in sources:
        stored_file = files_at_path.pop((source.digest, source.path), None)
        yield stored_file or (movable_files[source.digest].pop() if movable_files[source.digest] else None), source


def record_known_files(store: Store, placement: Placement, match: SpecimenMatch, sources: list[Source]) -> None:
    """Record the current paths of a specimen's files. A copy never replaces an original that is still at its path."""
    specimen = match.specimen
    if specimen.removed:
        placement.notices.append(
            f"{specimen.name} was removed, so {format_count(len(sources), 'file')} of it stayed out; "
            "`bloodfilm specimens restore` brings it back"
        )
        return
    placement.specimen_ids.add(specimen.id)
    foreign_digests = {file.digest for file in match.files if file.state in (FileState.ELSEWHERE, FileState.REASSIGNED)}
    for file, source in _pair_files(match, placement.group, sources):
        if file is None:
            if source.digest not in foreign_digests and not store.signatures.is_sealed(specimen.id):
                add_file(store, placement, specimen.id, source)
            continue
        placement.files[file.id] = source
        has_moved = file.path == source.path or match.same_directory or not file.is_at_stored_path
        if has_moved and (file.name, file.path, file.stamp) != (source.name, source.path, source.stamp):
            store.files.relocate(file.id, source)
            store.specimens.touch(specimen.id)


def delete_outdated_failures(store: Store, placement: Placement) -> None:
    """Delete the record of each unreadable file that was since replaced, deleted, or converted from raw."""
    given_paths = {source.path for source in placement.group.sources}
    photo_paths = [source.path for source in placement.group.sources if source.kind is FileKind.PHOTO]
    for specimen_id in placement.specimen_ids:
        if store.signatures.is_sealed(specimen_id):
            continue
        failed_files = store.files.list_unreadable(specimen_id)
        replaced_paths = given_paths | select_redundant_raw_files((file.path for file in failed_files), photo_paths)
        for file in failed_files:
            is_deleted = os.path.dirname(file.path) == placement.group.directory and not os.path.lexists(file.path)
            is_outdated = file.path in replaced_paths or (
                is_deleted and not store.signatures.list_by_specimen(specimen_id)
            )
            if is_outdated and file.id not in placement.files:
                store.files.delete(file.id)
                store.specimens.revise(specimen_id)


def merge_bloodless_specimen(store: Store, placement: Placement) -> None:
    """Move separated files that showed no blood to the specimen in their directory, unless that is sealed."""
    if not placement.separated_from or store.signatures.is_sealed(placement.separated_from):
        return
    files = store.files.list_for_specimen(placement.specimen_id)
    may_show_blood = any(file.shows_blood or file.state is FileState.PENDING for file in files)
    if may_show_blood or store.edits.list_decisions(placement.specimen_id):
        return
    for file in files:
        store.files.move(file.id, placement.separated_from)
    store.specimens.revise(placement.separated_from)
    store.specimens.save(replace(store.specimens.get(placement.specimen_id), removed=True))
    placement.specimen_ids.remove(placement.specimen_id)
    placement.notices.clear()


def assign_to_specimen(store: Store, group: SourceGroup, specimen_id: str) -> Placement:
    """Place files that a person assigned to one specimen. Those that it already has are not added again."""
    placement = Placement(group, specimen_id, specimen_ids={specimen_id})
    store.specimens.get_active(specimen_id)
    files_by_digest = {file.digest: file for file in store.files.list_for_specimen(specimen_id) if file.digest}
    for source in group.sources:
        if (file := files_by_digest.get(source.digest)) is None:
            add_file(store, placement, specimen_id, source)
            continue
        placement.files[file.id] = source
        if not file.is_at_stored_path:
            store.files.relocate(file.id, source)
            store.specimens.touch(specimen_id)
    delete_outdated_failures(store, placement)
    return placement
