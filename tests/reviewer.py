"""Review actions for tests."""

from functools import cache

from conftest import read_csv, save_image

from bloodfilm import synthetic
from bloodfilm.domain.assessment import FilmField, FlagDecision
from bloodfilm.domain.edits import EditContext, Topic
from bloodfilm.services.conclusion.specimen import conclude
from bloodfilm.services.delivery.exporting import export
from bloodfilm.services.delivery.publishing import publish
from bloodfilm.services.review import assessment, editing, signing
from bloodfilm.store.store import Store


@cache
def draw_small_field(seed, cell_type="neutrophil"):
    """One white cell among red ones. No two seeds give the same film."""
    return synthetic.generate_film((40, 40), 0.16, [cell_type], seed=seed).pixels


def save_photos(directory, seeds, first_number=1):
    """Save a photo for each seed, numbered as a camera would."""
    for number, seed in enumerate(seeds, first_number):
        save_image(draw_small_field(seed), directory / f"IMG_{number:04}.jpg", quality=92)
    return directory


def read_summary(out):
    return {row["specimen"]: row for row in read_csv(out / "summary.csv")}


def load_conclusion(out, name):
    with Store(out) as store:
        return conclude(store, store.specimens.find_by_name(name).id)


def set_cell_type(out, name, cell_type, rows=slice(1), idempotency_key=None):
    with Store(out) as store:
        conclusion = conclude(store, store.specimens.find_by_name(name).id)
        changes = {cell_id: {"cell_type": cell_type} for cell_id in conclusion.cells["cell_id"][rows]}
        editing.correct_cells(store, conclusion.specimen.id, changes, EditContext(idempotency_key))
        publish(store)


def amend(out, name, reason="Second review"):
    with Store(out) as store:
        signing.open_amendment(store, store.specimens.find_by_name(name).id, reason)


def clear_film_obstacles(store, specimen_id):
    """Reject the parasite suspects, accept the urgent flags, and mark a film with no patient as for research."""
    conclusion = conclude(store, specimen_id)
    codes = {obstacle.code for obstacle in signing.list_obstacles(store, conclusion)}
    if "undecided_parasites" in codes:
        objects = conclusion.objects
        suspects = objects.records(objects.has_parasite_state("suspected").nonzero()[0])
        editing.record_decisions(store, specimen_id, Topic.PARASITE, {cell.object_id: "rejected" for cell in suspects})
    if "undecided_flags" in codes:
        for review in conclusion.report.flag_reviews:
            if not review.decision:
                assessment.review_flag(store, specimen_id, review.flag.code, FlagDecision.ACCEPTED)
    if "no_patient" in codes:
        assessment.set_film_value(store, specimen_id, FilmField.PURPOSE, "research")


def view_and_sign(store, specimen_id, signer="Reviewer"):
    clear_film_obstacles(store, specimen_id)
    conclusion = conclude(store, specimen_id)
    editing.mark_viewed(store, specimen_id, conclusion.cells["cell_id"])
    return signing.sign_specimen(store, specimen_id, signer, conclusion.token)


def sign(out, name, signer="Reviewer"):
    with Store(out) as store:
        signature = view_and_sign(store, store.specimens.find_by_name(name).id, signer)
        publish(store)
        return signature


def read_exports(store, specimen_id, directory, formats=("hl7", "fhir", "coco", "geojson")):
    """Export one specimen to a new `directory`, and return the content of each file by its relative path."""
    for name in formats:
        export(store, name, directory / name, [specimen_id])
    paths = [path for path in directory.rglob("*") if path.is_file() and not path.name.startswith(".")]
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}
