"""The lab's settings, which apply to all unsealed specimens of a store."""

from dataclasses import dataclass, replace

from bloodfilm.domain.errors import StaleEditError
from bloodfilm.store.database import Database
from bloodfilm.white_cells.rules import CountingConfig


@dataclass(frozen=True)
class LabProfile:
    name: str = ""  # the heading of each report
    phrases: tuple[str, ...] = ()  # standard comments
    model: str = ""  # the identity of the model for new specimens; empty for the bundled one
    retired_classes: tuple[str, ...] = ()  # not offered any more, though an undo can restore a cell of one


class LabSettings:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get_profile(self) -> LabProfile:
        return self._database.get_meta("profile", LabProfile) or LabProfile()

    def set_profile(self, profile: LabProfile) -> None:
        self._database.set_meta("profile", profile)

    def get_issuer_id(self) -> str:
        """Return the seed of the default FHIR identifier systems, which is empty until their first use."""
        return self._database.get_meta("issuer_id", str) or ""

    def set_issuer_id(self, issuer_id: str) -> None:
        self._database.set_meta("issuer_id", issuer_id)

    def get_counting(self) -> CountingConfig:
        return self._database.get_meta("counting", CountingConfig) or CountingConfig()

    def get_rules_revision(self) -> int:
        """Return a number that increases with each change to `CountingConfig`, except to its classes."""
        return self._database.get_meta("rules_revision", int) or 0

    def set_counting(self, counting: CountingConfig, base_revision: int | None = None) -> None:
        """Raises StaleEditError if this changes the rules and `base_revision` is not the current rules revision."""
        with self._database.transaction(write=True):
            if replace(self.get_counting(), classes=counting.classes) != counting:
                if base_revision not in (None, self.get_rules_revision()):
                    raise StaleEditError("the rules were changed in another tab or run; reload them and try again")
                self._database.set_meta("rules_revision", self.get_rules_revision() + 1)
            self._database.set_meta("counting", counting)
