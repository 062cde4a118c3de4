"""Fetching the public data sets from their pinned commits."""

import re
import shutil
import subprocess
import tomllib
from dataclasses import dataclass
from pathlib import Path

from bloodfilm.domain.errors import BloodfilmError

GITHUB = "https://github.com"
_DATA_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".csv", ".txt", ".xml", ".json", ".yaml"})


@dataclass(frozen=True)
class PublicSet:
    content: str
    credit: str
    terms: str
    third_party: bool  # the repository is a copy, not the publishers' own
    repository: str
    commit: str
    places: list[list[str]]  # a path in the repository, and its place in the data folder
    keep: str = "(.*)"  # only files that match; the groups, joined, are the new path


def load_catalogue() -> dict[str, PublicSet]:
    entries = tomllib.loads(Path(__file__).with_name("public.toml").read_text(encoding="utf-8"))
    return {name: PublicSet(**fields) for name, fields in entries.items()}


def _run_git(directory: Path, *arguments: str) -> None:
    # Git shows its own progress. Line endings and links stay as plain as on any other system.
    settings = ["-c", "core.autocrlf=false", "-c", "core.symlinks=false", "-c", "core.longpaths=true"]
    if subprocess.run(["git", "-C", str(directory), *settings, *arguments], check=False).returncode:
        raise BloodfilmError(f"git {arguments[0]} failed; its message is above")


def fetch_dataset(entry: PublicSet, data_directory: Path, host: str = GITHUB) -> int:
    """Lay one set out under `data_directory`. Git checks every file against the commit. Returns the number of files."""
    if shutil.which("git") is None:
        raise BloodfilmError("fetching data needs git")
    clone = data_directory / ".fetching"
    count = 0
    _remove_clone(clone)
    clone.mkdir(parents=True)
    _run_git(clone, "init", "--quiet")
    _run_git(clone, "fetch", "--progress", "--depth=1", "--", f"{host}/{entry.repository}", entry.commit)
    _run_git(clone, "checkout", "--progress", entry.commit, "--", *(source for source, _ in entry.places))
    for source, destination in entry.places:
        for path in sorted([clone / source, *(clone / source).rglob("*")]):
            match = re.fullmatch(entry.keep, path.relative_to(clone / source).as_posix())
            if match and path.suffix.lower() in _DATA_SUFFIXES and path.is_file():
                target = data_directory / destination / "".join(match.groups(""))
                target.parent.mkdir(parents=True, exist_ok=True)
                path.replace(target)
                count += 1
    _remove_clone(clone)
    return count


def _remove_clone(clone: Path) -> None:
    for path in clone.glob(".git/objects/*/*"):  # read-only, which stops their removal on Windows
        path.chmod(0o644)
    if clone.exists():
        shutil.rmtree(clone)
