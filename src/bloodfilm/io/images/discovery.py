"""Finding the image files under the input paths, and grouping them by film."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.io import manifest
from bloodfilm.io.images.kinds import (
    RAW_SUFFIXES,
    FileKind,
    classify_file,
    get_suffix,
    is_companion_directory,
    list_companion_files,
    select_slide_files,
)
from bloodfilm.io.images.sources import Source, read_stamp

MAX_DEPTH = 100  # of nested directories
_SYSTEM_DIRECTORIES = frozenset({"__macosx", "$recycle.bin", "system volume information", "@eadir", "lost+found"})
_EXPORT_MARKER = ".bloodfilm-output"  # release 0.3 wrote this into its image directories


def _is_hidden(entry: os.DirEntry) -> bool:
    if entry.name.startswith(".") or entry.name.lower() in _SYSTEM_DIRECTORIES:
        return True
    return os.name == "nt" and bool(getattr(entry.stat(follow_symlinks=False), "st_file_attributes", 0) & 0x6)


def select_redundant_raw_files(paths: Iterable[str], photo_paths: Iterable[str]) -> set[str]:
    """Return the camera raw files among `paths` that differ from one of `photo_paths` only in their extension."""
    stems = {os.path.splitext(path)[0].casefold() for path in photo_paths}
    return {
        path for path in paths if get_suffix(path) in RAW_SUFFIXES and os.path.splitext(path)[0].casefold() in stems
    }


def drop_companion_files(kinds: dict[str, FileKind]) -> dict[str, FileKind]:
    """Keep one file for each multi-file slide, and drop each raw file that has a photo of the same name."""
    slides = select_slide_files([path for path, kind in kinds.items() if kind is FileKind.SLIDE])
    companions = {os.path.join(os.path.dirname(path), name) for path in slides for name in list_companion_files(path)}
    companions |= select_redundant_raw_files(kinds, [path for path, kind in kinds.items() if kind is FileKind.PHOTO])
    slide_paths = set(slides)
    return {
        path: kind
        for path, kind in kinds.items()
        if path in slide_paths or not (kind is FileKind.SLIDE or path in companions)
    }


class DirectoryWalker:
    """The files below `root` that look like images or videos, folder by folder in order of name, each with its kind.

    Links are followed, each folder once. Files that bloodfilm wrote into a folder below `root` are passed over, and
    with `skip_generated` also those that it wrote for `root` itself.
    """

    def __init__(self, root: str, skip_generated: bool = False) -> None:
        self.root = root
        self.unreadable: dict[str, str] = {}  # the cause, by folder
        self._skip_generated = skip_generated
        self._visited: set[str] = set()
        self._generated_paths: set[str] = set()

    def __iter__(self) -> Iterator[tuple[str, FileKind]]:
        stack = [(self.root, 0)]
        while stack:
            directory, depth = stack.pop()
            if depth > MAX_DEPTH:
                raise BloodfilmError(
                    f"{self.root} has folders nested over {MAX_DEPTH} deep; give a folder further down"
                )
            entries = self._list_entries(directory)
            stack += [(entry.path, depth + 1) for entry in reversed(entries) if entry.is_dir()]
            files = [entry.path for entry in entries if not entry.is_dir() and (entry.is_file() or entry.is_symlink())]
            kinds: dict[str, FileKind] = {
                path: kind for path in files if (kind := classify_file(path)) is not FileKind.OTHER
            }
            yield from drop_companion_files(kinds).items()

    def _list_entries(self, directory: str) -> list[os.DirEntry]:
        if (real_path := os.path.realpath(directory)) in self._visited:
            return []
        self._visited.add(real_path)
        try:
            entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
        except OSError as error:
            self.unreadable[directory] = f"cannot be read: {error.strerror}"
            return []
        names = {entry.name for entry in entries}
        is_subdirectory = directory != self.root
        if is_subdirectory and (_EXPORT_MARKER in names or is_companion_directory(directory, names)):
            return []
        if manifest.MANIFEST_NAME in names and (is_subdirectory or self._skip_generated):
            self._generated_paths.update(
                os.path.join(directory, *name.split("/")) for name in manifest.read_manifest(Path(directory))
            )
        if manifest.STORE_NAME in names and (is_subdirectory or self._skip_generated):
            self._generated_paths.add(os.path.join(directory, manifest.UPLOADS_DIRECTORY))
        return [entry for entry in entries if not _is_hidden(entry) and entry.path not in self._generated_paths]


def find_image_files(directory: str) -> Iterator[str]:
    """The paths of the still images below a folder. Unreadable folders come last: reading one names the cause."""
    walker = DirectoryWalker(directory)
    yield from (path for path, kind in walker if kind is not FileKind.VIDEO)
    yield from walker.unreadable


class Grouping(StrEnum):
    FOLDER = "folder"  # one slide file, or the files directly in one folder
    TOP = "top"  # each folder directly under a given one, with everything below it


@dataclass(frozen=True)
class SourceGroup:
    label: str  # unique within a run
    directory: str  # or the path of a slide; empty for arrays
    sources: list[Source]
    includes_subdirectories: bool = False

    @property
    def is_slide(self) -> bool:
        return self.sources[0].path == self.directory


@dataclass(frozen=True)
class Discovery:
    groups: list[SourceGroup]
    unreachable: dict[str, str] = field(default_factory=dict)  # the cause, by each missing or unreadable path

    @property
    def sources(self) -> list[Source]:
        return [source for group in self.groups for source in group.sources]


def _to_storable_path(name: str) -> str:
    """Return a path as valid Unicode with forward slashes, escaping undecodable bytes."""
    return os.fsencode(name).decode("utf-8", "backslashreplace").replace(os.sep, "/")


def _build_unique_labels(depths: dict[str, int]) -> dict[str, str]:
    """Label each path with its last `depth` components, adding components until the labels are unique."""
    parts = {group_path: Path(group_path).parts for group_path in depths}
    while True:
        names = {
            group_path: _to_storable_path("/".join(parts[group_path][-depth:])) for group_path, depth in depths.items()
        }
        counts = Counter(names.values())
        duplicates = [
            group_path
            for group_path in names
            if counts[names[group_path]] > 1 and depths[group_path] < len(parts[group_path])
        ]
        if not duplicates:
            return names
        depths |= {group_path: depths[group_path] + 1 for group_path in duplicates}


def _find_files(paths: Sequence[str | os.PathLike]) -> tuple[dict[str, tuple[str, FileKind]], dict[str, str]]:
    """Return each file's relative name and kind by path, and the cause for each unreachable path."""
    files: dict[str, tuple[str, FileKind]] = {}
    unreachable: dict[str, str] = {}
    file_kinds = {}
    for path in paths:
        root = os.path.abspath(path)  # a link keeps the name that the user knows it by
        if os.path.isdir(root):
            walk = DirectoryWalker(root, skip_generated=True)
            for file_path, kind in list(walk) or list(DirectoryWalker(root)):  # an export itself can be analysed too
                files.setdefault(file_path, (file_path[len(root) :].lstrip(os.sep), kind))
            unreachable |= walk.unreadable
        elif os.path.exists(root):
            file_kinds[root] = classify_file(root)
        else:
            unreachable[os.fspath(path)] = "no such file or folder"
    for root, kind in drop_companion_files(file_kinds).items():
        files.setdefault(root, (os.path.basename(root), kind))
    return files, {_to_storable_path(path): cause for path, cause in unreachable.items()}


def _locate_group(path: str, name: str, kind: FileKind, grouping: Grouping) -> tuple[str, int, bool]:
    """Return the path of a file's group, the number of components in its label, and whether it is recursive."""
    depth = name.count(os.sep)
    if grouping is Grouping.TOP and depth:
        return path[: -len(name)] + name.partition(os.sep)[0], 1, True
    return (path, depth + 1, False) if kind is FileKind.SLIDE else (os.path.dirname(path), max(1, depth), False)


def discover_sources(paths: Sequence[str | os.PathLike], grouping: Grouping = Grouping.FOLDER) -> Discovery:
    """Every image and video in `paths`, once, in groups. Their digests are not yet taken."""
    files, unreachable = _find_files(paths)
    if not files:
        for path, cause in unreachable.items():
            raise BloodfilmError(f"{cause}: {path}")
        raise BloodfilmError(f"no images in {', '.join(map(str, paths))}")
    members = defaultdict(list)
    depths = {}
    recursive_paths = set()
    for path, (name, kind) in files.items():
        group_path, depth, includes_subdirectories = _locate_group(path, name, kind, grouping)
        depths[group_path] = depth
        members[group_path].append(Source(_to_storable_path(name), path, kind, read_stamp(path)))
        if includes_subdirectories:
            recursive_paths.add(group_path)
    labels = _build_unique_labels(depths)
    return Discovery(
        [
            SourceGroup(labels[group_path], group_path, sources, group_path in recursive_paths)
            for group_path, sources in members.items()
        ],
        unreachable,
    )
