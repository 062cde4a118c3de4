"""The settings of a training run. A method with settings of its own adds them in a subclass."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from bloodfilm.domain.errors import BloodfilmError

UNLIMITED = 10**9
_RANGES = {"size": (32, 1024), "batch": (2, UNLIMITED), "epochs": (1, UNLIMITED), "steps": (1, UNLIMITED)}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    backbone: str
    size: int  # of the crop, in pixels
    batch: int
    rate: float
    epochs: int
    steps: int = UNLIMITED  # training ends at whichever comes first
    pretrained: bool = True
    seed: int = 0
    degraded: bool = False  # also learn from a half-resolution and a noisy copy of each image

    @property
    def files(self) -> list[Path]:
        """The files that the settings name."""
        return []

    def with_settings(self, settings: dict[str, str]) -> Self:
        """With settings given as text, each read as the type of its default."""
        known = vars(self)
        for name in settings.keys() - known.keys():
            raise BloodfilmError(f"this method has no setting {name!r}; it has {', '.join(known)}")
        values: dict = {name: _parse_setting(name, text, type(known[name])) for name, text in settings.items()}
        return replace(self, **values)


def _parse_setting(name: str, text: str, kind: type) -> str | bool | float:
    if kind is str:
        return text
    if kind is bool:
        if text.lower() not in ("true", "false"):
            raise BloodfilmError(f"{name} must be true or false, not {text!r}")
        return text.lower() == "true"
    try:
        number = kind(text)
    except ValueError:
        raise BloodfilmError(f"{name} must be a number, not {text!r}") from None
    minimum, maximum = _RANGES.get(name, (0, UNLIMITED))
    if not minimum <= number <= maximum:
        raise BloodfilmError(f"{name} is out of range: {text} is not from {minimum} to {maximum}")
    return number
