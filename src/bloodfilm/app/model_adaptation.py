"""Background adaptation of a model to the lab's signed films, and its activation."""

import logging
import threading
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.inference.model import Model
from bloodfilm.services.review.lab_settings import list_white_classes
from bloodfilm.store.store import Store

if TYPE_CHECKING:
    from bloodfilm.adaptation.result import AdaptationResult

log = logging.getLogger(__name__)

MIN_NEW_FILMS = 5  # signed since the last adaptation, before the worklist offers another
_LAST_FILM_COUNT_KEY = "app_films_at_last_trial"
_MODEL_HISTORY_KEY = "app_earlier_models"


class ModelAdapter:
    def __init__(self, store: Store, directory: Path) -> None:
        self.progress: tuple[int, int] | None = None  # processed and total cells, while adaptation runs
        self.candidate: AdaptationResult | None = None
        self.error = ""
        self._store = store
        self._models_directory = directory / "models"
        self._lock = threading.Lock()

    def should_offer_model(self) -> bool:
        last_film_count = self._store.database.get_meta(_LAST_FILM_COUNT_KEY, int) or 0
        return len(self._store.specimens.list_signed_real_ids()) >= last_film_count + MIN_NEW_FILMS

    def start(self) -> None:
        with self._lock:
            if self.progress is None:
                self.progress = (0, 0)
                self.candidate = None
                self.error = ""
                threading.Thread(target=self._adapt, daemon=True).start()

    def _generate_name(self) -> str:
        existing_names = {path.name for path in self._models_directory.glob("*")}
        return next(
            name
            for number in range(1, len(existing_names) + 2)
            if (name := f"lab-model-{number}") not in existing_names
        )

    def _adapt(self) -> None:
        """Adapt the bundled model. An earlier lab model was trained on these cells, so they could not evaluate it."""
        from bloodfilm.adaptation.api import adapt_to_lab
        from bloodfilm.evaluation.labels.reader import read_reviewed_examples

        def report_progress(done: int, total: int) -> None:
            self.progress = (done, total)

        try:
            specimen_ids = self._store.specimens.list_signed_real_ids()
            examples = list(read_reviewed_examples(self._store, specimen_ids))
            if not examples:
                raise BloodfilmError("there is no signed film with white cells to learn from yet")
            white = {example.cell_type for example in examples}.intersection(list_white_classes(self._store))
            self.candidate = adapt_to_lab(examples, name=self._generate_name(), white=white, progress=report_progress)
            self._store.database.set_meta(_LAST_FILM_COUNT_KEY, len(specimen_ids))
        except Exception as error:  # every error is reported to the page
            if not isinstance(error, BloodfilmError | OSError):
                log.exception("Learning failed")
            self.error = str(error) or "out of memory"
        self.progress = None

    def load_model_history(self) -> list[str]:
        """Return the identities of previously active models, oldest first."""
        return self._store.database.get_meta(_MODEL_HISTORY_KEY, list[str]) or []

    def _set_active_model(self, identity: str, history: list[str]) -> None:
        self._store.lab.set_profile(replace(self._store.lab.get_profile(), model=identity))
        self._store.database.set_meta(_MODEL_HISTORY_KEY, history)

    def activate_candidate(self) -> None:
        """Use the candidate for new specimens, and save it as a model directory in the workspace."""
        if not (self.candidate and self.candidate.helped):
            raise BloodfilmError("there is no new model to use")
        directory = self._models_directory / self.candidate.model.card.name
        self.candidate.save(directory)
        model = Model.load(directory)
        with self._store.database.transaction(write=True):
            if (active_identity := self._store.lab.get_profile().model) != model.identity:
                self._store.models.put(model)
                self._set_active_model(model.identity, [*self.load_model_history(), active_identity])

    def revert_model(self) -> None:
        with self._store.database.transaction(write=True):
            *history, previous_identity = self.load_model_history() or [""]
            self._set_active_model(previous_identity, history)
