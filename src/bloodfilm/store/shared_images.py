"""Queries across specimens: images that two of them share, and every specimen's details."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from bloodfilm.domain.details import Details
from bloodfilm.store.database import to_json
from bloodfilm.store.files import FileState
from bloodfilm.store.overlaps import list_shared_fields
from bloodfilm.store.store import Store


@dataclass(frozen=True)
class MixUps:
    files: frozenset[int]  # ids in this specimen
    images: frozenset[int]
    specimens: frozenset[str]  # the ids of the other specimens


def find_mix_ups(store: Store, specimen_id: str) -> MixUps:
    files = store.files.list_shared(specimen_id)
    fields = list_shared_fields(store.database, store.images.list_ids(specimen_id))
    owners = store.images.get_specimen_ids(other_id for _, other_id in fields)
    return MixUps(
        files=frozenset(local_id for local_id, _ in files),
        images=frozenset(local_id for local_id, other_id in fields if other_id in owners),
        specimens=frozenset({other_id for _, other_id in files} | set(owners.values())),
    )


def list_shared_files(store: Store, specimen_id: str) -> list[tuple[int, int]]:
    """Return pairs of file ids: one of this specimen, and one of another with the same content or field of view."""
    shared = store.files.list_shared(specimen_id)
    file_ids_by_content = defaultdict(list)
    for other_id in {other_id for _, other_id in shared}:
        for other in store.files.list_for_specimen(other_id):
            if other.state is not FileState.REASSIGNED:
                file_ids_by_content[other_id, other.digest].append(other.id)
    pairs = {
        (file_id, other_file_id)
        for file_id, other_id in shared
        for other_file_id in file_ids_by_content[other_id, store.files.get(file_id).digest]
    }
    fields = list_shared_fields(store.database, store.images.list_ids(specimen_id))
    owners = store.images.get_specimen_ids(other for _, other in fields)
    pairs |= {
        (store.images.get(image).file, store.images.get(other).file) for image, other in fields if other in owners
    }
    return sorted(pairs)


def touch_with_partners(store: Store, specimen_id: str) -> None:
    """Touch a specimen whose images changed, and those that share images with it, whose mix-up flag may change."""
    with store.database.transaction(write=True):
        for affected_id in {specimen_id, *find_mix_ups(store, specimen_id).specimens}:
            store.specimens.touch(affected_id)


def load_details(store: Store, specimen_ids: Collection[str] | None = None) -> dict[str, Details]:
    """Return the details of each active specimen, or of those in `specimen_ids`, by id, in order of creation."""
    condition, values = "", []
    if specimen_ids is not None:
        condition, values = "AND id IN (SELECT value FROM json_each(?))", [to_json(list(specimen_ids))]
    with store.database.transaction():
        rows = store.database.query(f"SELECT id FROM specimens WHERE NOT removed {condition} ORDER BY rowid", *values)
        return {specimen_id: store.edits.get_details(specimen_id) for (specimen_id,) in rows}
