"""The store's entry point, with one repository per kind of record."""

from pathlib import Path
from typing import Self

from bloodfilm.domain.conclusion import ThumbnailSource
from bloodfilm.store.accounts import AccountRepository
from bloodfilm.store.analyser_results import AnalyserResults
from bloodfilm.store.arrangements import Arrangements
from bloodfilm.store.calibrations import Calibrations
from bloodfilm.store.connections import Connections
from bloodfilm.store.database import Database
from bloodfilm.store.deliveries import Deliveries
from bloodfilm.store.edits import Edits
from bloodfilm.store.events import EventLog
from bloodfilm.store.files import FileRepository
from bloodfilm.store.images import Images
from bloodfilm.store.lab import LabSettings
from bloodfilm.store.models import Models
from bloodfilm.store.observations import Observations
from bloodfilm.store.published import PublishedCache
from bloodfilm.store.signatures import Signatures
from bloodfilm.store.specimens import Specimens


class Store:
    """The store in `output_directory`, or a temporary one if that is None. Opening migrates an older format."""

    def __init__(self, output_directory: Path | None, create: bool = False) -> None:
        self.database = database = Database(output_directory, create)
        self.specimens = Specimens(database)
        self.files = FileRepository(database)
        self.observations = Observations(database)
        self.images = Images(database)
        self.thumbnails: ThumbnailSource = self.images
        self.edits = Edits(database)
        self.events = EventLog(database)
        self.accounts = AccountRepository(database)
        self.signatures = Signatures(database)
        self.connections = Connections(database)
        self.deliveries = Deliveries(database)
        self.analyser_results = AnalyserResults(database)
        self.arrangements = Arrangements(database)
        self.models = Models(database)
        self.calibrations = Calibrations(database)
        self.lab = LabSettings(database)
        self.published = PublishedCache(database)

    @property
    def identity(self) -> str:
        """The store's unique id, which does not depend on its path."""
        return self.database.get_meta("identity", str) or ""

    @property
    def directory(self) -> Path | None:
        """The output directory, or None for a temporary store."""
        return Path(self.database.directory) if self.database.directory else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.database.close()
