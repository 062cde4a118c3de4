"""The errors that are shown to users."""


class BloodfilmError(Exception):
    """Bad input or settings. The message names the cause and is shown without a traceback."""


class UnreadableImageError(BloodfilmError):
    """An image cannot be read. A run lists it in images.csv and continues."""


class SealedSpecimenError(BloodfilmError):
    """A write would alter a specimen that is signed and has no open amendment."""

    def __init__(self, specimen_name: str) -> None:
        super().__init__(specimen_name)
        self.specimen_name = specimen_name

    def __str__(self) -> str:
        return f"{self.specimen_name} is signed; open an amendment to change it"


class StaleEditError(BloodfilmError):
    """Another client changed the same value after the edit's base revision."""
