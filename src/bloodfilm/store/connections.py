"""The settings for everything that a workspace does unattended: delivery, the analyser's counts and backups."""

import os
from dataclasses import dataclass, field
from enum import StrEnum

from bloodfilm.store.database import Database

_KEY = "connections"
_DIRECTORY_KEY = "connections_directory"


class DestinationKind(StrEnum):
    HL7_DIRECTORY = "hl7-directory"
    FHIR_DIRECTORY = "fhir-directory"
    MLLP = "mllp"
    FHIR = "fhir"


@dataclass(frozen=True)
class Destination:
    kind: DestinationKind
    address: str  # an absolute directory, HOST:PORT, or a FHIR base URL
    patient_id_system: str = ""  # FHIR identifier systems; empty for the defaults
    accession_system: str = ""
    authorization: str = field(default="", repr=False)  # the HTTP header for a FHIR server; stored encrypted


@dataclass(frozen=True)
class AnalyserSettings:
    listen_address: str = ""  # HOST:PORT; empty while the listener is off
    senders: tuple[str, ...] = ()  # the IP addresses that the listener accepts
    directory: str = ""  # the watched directory, or empty
    units: dict[str, str] = field(default_factory=dict)  # by field, for counts that arrive without a unit


@dataclass(frozen=True)
class BackupSchedule:
    directory: str
    time: str = "02:00"  # local, each day
    retained_count: int = 7


@dataclass(frozen=True)
class ConnectionSettings:
    destination: Destination | None = None
    analyser: AnalyserSettings = field(default_factory=AnalyserSettings)
    backup: BackupSchedule | None = None


class Connections:
    """The settings act only in the directory where they were made, so a copy of a workspace sends nothing."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def get_settings(self) -> ConnectionSettings:
        return self._database.get_meta(_KEY, ConnectionSettings) or ConnectionSettings()

    def get_active_settings(self) -> ConnectionSettings:
        """Return the settings, or empty ones while they are paused."""
        return ConnectionSettings() if self.is_paused() else self.get_settings()

    def set_settings(self, settings: ConnectionSettings) -> None:
        """Paused settings stay paused."""
        with self._database.transaction(write=True):
            if not self.is_paused():
                self.resume()
            self._database.set_meta(_KEY, settings)

    def is_paused(self) -> bool:
        is_elsewhere = self._database.get_meta(_DIRECTORY_KEY, str) != self._get_real_directory()
        return is_elsewhere and self.get_settings() != ConnectionSettings()

    def pause(self) -> None:
        self._database.set_meta(_DIRECTORY_KEY, "")

    def resume(self) -> None:
        self._database.set_meta(_DIRECTORY_KEY, self._get_real_directory())

    def _get_real_directory(self) -> str:
        return ascii(self._database.directory and os.path.realpath(self._database.directory))
