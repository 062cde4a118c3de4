"""A state machine of a lab's actions: patients never mix, no edit is lost, and no signed result changes."""

import io
import itertools
import shutil
import tempfile
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from PIL import Image
from reviewer import draw_small_field, read_exports, view_and_sign

from bloodfilm.domain.details import Details
from bloodfilm.domain.edits import EditContext
from bloodfilm.domain.errors import BloodfilmError, SealedSpecimenError, StaleEditError
from bloodfilm.inference.model import Model
from bloodfilm.io.images.discovery import discover_sources
from bloodfilm.io.images.sources import compute_digest
from bloodfilm.io.tables.sheet import Sheet
from bloodfilm.services.analysis.runner import AnalysisRequest, run_analysis
from bloodfilm.services.analysis.workers import create_thread_pool
from bloodfilm.services.conclusion.specimen import conclude, conclude_result
from bloodfilm.services.review import editing, signing
from bloodfilm.services.specimens import arranging
from bloodfilm.services.specimens.sheets import apply_sheet
from bloodfilm.store.store import Store

MAX_PHOTOS = 5  # of one film
BLANK_SEED = -1
DIRECTORIES = st.sampled_from(["card", "day1/p1", "day2/p1", "day2/p2"])
INDICES = st.integers(0, 20)
CELL_TYPES = st.sampled_from(["blast", "basophil", "dropped"])
OLD_STORE = Path(__file__).with_name("fixtures") / "releases" / "0.4.0" / "analysis.sqlite"
load_model = cache(Model.load)


@cache
def encode_photo(seed):
    image = Image.new("RGB", (200, 200), "white") if seed == BLANK_SEED else Image.fromarray(draw_small_field(seed))
    image.save(content := io.BytesIO(), "JPEG", quality=92)
    return content.getvalue()


def pick(items, index):
    return items[index % len(items)]


def create_details(film):
    return Details(patient_id=f"ID{film}", accession=f"ACC{film}", wbc=film + 0.5)


@dataclass(frozen=True)
class ClientEdit:
    sequence: int  # the order in which people made the edits
    specimen_id: str
    cell_id: str
    cell_type: str
    context: EditContext


class LabDay(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.store = Store(None)
        self.counter = itertools.count()
        self.film_by_digest = {}
        self.film_by_directory = {}
        self.photo_counts = []  # by film
        self.last_sheet = {}, []  # the rows and the specimen ids of the last run
        self.outbox = []  # the edits of the client that is offline
        self.edits = defaultdict(list)  # the active edits by cell id, in the order of their arrival
        self.signed_edits = {}  # by specimen id: its part of `edits` at signing
        self.signed_results = {}  # by specimen id and version
        self.cell_ids = set()
        self.checked_state = None  # the store's change count and `edits` at the last check

    def teardown(self):
        self.store.database.close()
        shutil.rmtree(self.root)

    def list_photos(self, directory):
        return sorted((self.root / directory).glob("*.jpg"))

    def add_photo(self, directory):
        film = self.film_by_directory[directory]
        if self.photo_counts[film] < MAX_PHOTOS:
            content = encode_photo(100 + film * MAX_PHOTOS + self.photo_counts[film])
            self.photo_counts[film] += 1
            self.film_by_digest[compute_digest(content)] = film
            paths = (self.root / directory / f"IMG_{number}.jpg" for number in range(99))
            next(path for path in paths if not path.exists()).write_bytes(content)

    def clear_directory(self, directory):
        shutil.rmtree(self.root / directory, ignore_errors=True)
        (self.root / directory).mkdir(parents=True)
        self.film_by_directory.pop(directory, None)

    def pick_specimen(self, index):
        """Most picks are of the specimens that were created last."""
        return pick(sorted(self.store.specimens.list_all(), key=lambda specimen: specimen.revision)[-4:], index)

    def get_file_ids(self):
        specimens = self.store.specimens.list_all()
        return {
            specimen.id: [file.id for file in self.store.files.list_for_specimen(specimen.id)] for specimen in specimens
        }

    @initialize(is_upgrade=st.booleans(), has_sheet=st.booleans())
    def start_day(self, is_upgrade, has_sheet):
        if is_upgrade:
            self.store.database.load_bytes(OLD_STORE.read_bytes())
        self.start_film("card", 2, False)
        self.run_analysis("card", has_sheet)

    @rule(directory=DIRECTORIES, photo_count=st.integers(1, 3), has_blank=st.booleans())
    def start_film(self, directory, photo_count, has_blank):
        self.clear_directory(directory)
        self.film_by_directory[directory] = len(self.photo_counts)
        self.photo_counts.append(0)
        for _ in range(photo_count):
            self.add_photo(directory)
        if has_blank:
            (self.root / directory / "blank.jpg").write_bytes(encode_photo(BLANK_SEED))

    @rule(directory=DIRECTORIES, has_sheet=st.booleans())
    def analyse_next_patient(self, directory, has_sheet):
        self.start_film(directory, 2, False)
        self.run_analysis(directory, has_sheet)

    @rule(index=INDICES)
    def take_another_photo(self, index):
        self.add_photo(pick(sorted(self.film_by_directory), index))

    @rule(index=INDICES, destination=DIRECTORIES, max_count=st.integers(1, MAX_PHOTOS), is_move=st.booleans())
    def copy_or_move_photos(self, index, destination, max_count, is_move):
        directory = pick(sorted(self.film_by_directory), index)
        if directory != destination:
            self.clear_directory(destination)
            self.film_by_directory[destination] = self.film_by_directory[directory]
            for path in self.list_photos(directory)[: None if is_move else max_count]:
                (shutil.move if is_move else shutil.copy)(path, self.root / destination)

    @rule(index=INDICES)
    def rename_photos(self, index):
        for path in reversed(self.list_photos(pick(sorted(self.film_by_directory), index))):
            if not path.with_name("x" + path.name).exists():
                path.rename(path.with_name("x" + path.name))

    @rule(index=INDICES)
    def delete_photo(self, index):
        if photos := sorted(self.root.rglob("*.jpg")):
            pick(photos, index).unlink()

    @rule(directory=DIRECTORIES | st.sampled_from(["", "", "day2"]), has_sheet=st.booleans())
    def run_analysis(self, directory, has_sheet):
        """The sheet's rows are named after the directories, so their names are reused for other patients."""
        if not (paths := list((self.root / directory).rglob("*.jpg"))):
            return
        discovery = discover_sources([self.root / directory])
        films = {group.label: Path(group.directory).relative_to(self.root).as_posix() for group in discovery.groups}
        rows = {label: create_details(self.film_by_directory[name]) for label, name in films.items()}
        request = AnalysisRequest(discovery, model=load_model(), details=rows if has_sheet else {})
        outcome = run_analysis(self.store, request, create_workers=lambda model, files: create_thread_pool(model, 1))
        self.last_sheet = rows, outcome.specimens
        file_ids = self.get_file_ids()
        run_analysis(self.store, request, create_workers=lambda model, files: create_thread_pool(model, 1))
        assert self.get_file_ids() == file_ids
        stored_digests = {self.store.files.get(file_id).digest for ids in file_ids.values() for file_id in ids}
        assert {compute_digest(path.read_bytes()) for path in paths} <= stored_digests

    @rule()
    def load_sheet(self):
        rows, specimen_ids = self.last_sheet
        apply_sheet(self.store, Sheet.from_mapping(rows), specimen_ids)

    @rule(rule_count=st.integers(0, 10), split_bands=st.booleans())
    def change_rules(self, rule_count, split_bands):
        counting = replace(self.store.lab.get_counting(), rules=None, split_bands=split_bands)
        self.store.lab.set_counting(replace(counting, rules=counting.active_rules[:rule_count]))

    def create_edit(self, client_id, index, cell_index, cell_type):
        draft = conclude(self.store, self.pick_specimen(index).id)
        if not (cell_ids := draft.cells.counted["cell_id"].tolist()):
            return None
        sequence = next(self.counter)
        context = EditContext(f"edit {sequence}", draft.specimen.revision, client_id)
        return ClientEdit(sequence, draft.specimen.id, pick(cell_ids, cell_index), cell_type, context)

    def send_edit(self, edit):
        if not self.store.images.get_cell_file_ids(edit.specimen_id, [edit.cell_id]):
            return  # its photo has been split off
        try:
            for _ in range(2):
                editing.correct_cells(
                    self.store, edit.specimen_id, {edit.cell_id: {"cell_type": edit.cell_type}}, edit.context
                )
        except SealedSpecimenError:
            assert self.store.signatures.is_sealed(edit.specimen_id)
        except StaleEditError:
            assert edit.context.base_revision < self.store.specimens.get(edit.specimen_id).revision
        else:
            for previous in self.edits[edit.cell_id][-1:]:
                assert previous.sequence < edit.sequence or previous.cell_type == edit.cell_type
            self.edits[edit.cell_id].append(edit)

    @rule(index=INDICES, cell_index=INDICES, cell_type=CELL_TYPES)
    def edit_online(self, index, cell_index, cell_type):
        if edit := self.create_edit("online", index, cell_index, cell_type):
            self.send_edit(edit)

    @rule(index=INDICES, cell_index=INDICES, cell_type=CELL_TYPES, later_type=st.none() | CELL_TYPES)
    def edit_offline(self, index, cell_index, cell_type, later_type):
        if edit := self.create_edit("offline", index, cell_index, cell_type):
            self.outbox.append(edit)
        if later_type:
            self.edit_online(index, cell_index, later_type)

    @precondition(lambda self: self.outbox)
    @rule()
    def end_outage(self):
        while self.outbox:
            self.send_edit(self.outbox.pop(0))

    @rule(index=INDICES)
    def undo_edit(self, index):
        specimen = self.pick_specimen(index)
        if editing.get_undoable_edit(self.store, specimen.id):
            undone = editing.undo_latest(self.store, specimen.id, EditContext(client_id="online"))
            for cell_id in undone.targets:
                edits = self.edits[cell_id]
                edits[:] = [edit for edit in edits if edit.context.idempotency_key != undone.idempotency_key]

    @rule(index=INDICES)
    def split_specimen(self, index):
        specimen = self.pick_specimen(index)
        if len(files := self.store.files.list_for_specimen(specimen.id)) > 1:
            with suppress(SealedSpecimenError):
                arranging.split_specimen(self.store, specimen.id, [files[-1].id], f"part {next(self.counter)}")

    @rule()
    def undo_arrangement(self):
        file_ids = self.get_file_ids()
        try:
            arranging.undo_arrangement(self.store)
        except BloodfilmError:
            assert self.get_file_ids() == file_ids

    @rule(index=INDICES)
    def sign_specimen(self, index):
        draft = conclude(self.store, self.pick_specimen(index).id)
        if {obstacle.code for obstacle in signing.list_obstacles(self.store, draft)} <= {
            "unseen_cells",
            "undecided_parasites",
            "undecided_flags",
            "no_patient",
        }:
            view_and_sign(self.store, draft.specimen.id)
            self.signed_edits[draft.specimen.id] = {id_: list(self.edits[id_]) for id_ in draft.cells["cell_id"]}

    @rule(index=INDICES)
    def open_or_discard_amendment(self, index):
        specimen = self.pick_specimen(index)
        if specimen.sealed:
            signing.open_amendment(self.store, specimen.id, "Second review")
            return
        with suppress(BloodfilmError):
            signing.discard_amendment(self.store, specimen.id)
        if self.store.signatures.is_sealed(specimen.id):
            signed_edits = self.signed_edits.get(specimen.id, {})
            for cell_id in conclude(self.store, specimen.id).cells["cell_id"]:
                self.edits[cell_id] = list(signed_edits.get(cell_id, ()))

    def check_signed_result(self, specimen_id):
        result = conclude_result(self.store, specimen_id)
        version = result.signature.version
        with tempfile.TemporaryDirectory() as directory:
            content = (
                result.report.with_name(""),
                [result.cells[name].tolist() for name in ("cell_id", "image", "cell_type", "duplicate_of")],
                signing.load_signed_page(self.store, result, result.signature),
                sorted(read_exports(self.store, specimen_id, Path(directory), ("hl7", "fhir")).values()),
            )
        assert self.signed_results.setdefault((specimen_id, version), content) == content

    @invariant()
    def check_store(self):
        """Skip the steps that wrote nothing to the store and expect no other edits, such as those that move files."""
        ((change_count,),) = self.store.database.query("SELECT total_changes()")
        state = change_count, repr(self.edits)
        if state == self.checked_state:
            return
        self.checked_state = state
        cell_types = {}
        for specimen in self.store.specimens.list_all():
            draft = conclude(self.store, specimen.id)
            cell_types |= zip(draft.cells["cell_id"], draft.cells["cell_type"], strict=True)
            digests = {file.digest for file in self.store.files.list_for_specimen(specimen.id)}
            films = {self.film_by_digest[known] for known in digests & self.film_by_digest.keys()}
            assert len(films) <= 1
            assert all(draft.report.details in (Details(), create_details(film)) for film in films)
            if draft.signatures:
                self.check_signed_result(specimen.id)
        assert {specimen_id for specimen_id, _ in self.signed_results} <= self.get_file_ids().keys()
        assert {
            cell_id: edits[-1].cell_type for cell_id, edits in self.edits.items() if edits
        }.items() <= cell_types.items()
        assert self.cell_ids <= cell_types.keys()
        self.cell_ids = set(cell_types)


# Shrinking a failure takes minutes.
LabDay.TestCase.settings = settings(max_examples=15, stateful_step_count=30, phases=[Phase.generate])
TestLabDay = LabDay.TestCase
