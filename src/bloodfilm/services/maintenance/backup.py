"""Backups: one ZIP with a snapshot of the store, the workspace's other files, and a manifest of their digests."""

import hashlib
import os
import shutil
import sqlite3
import tempfile
import zipfile
import zlib
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime, time, timedelta
from pathlib import Path
from typing import IO

import msgspec
from filelock import FileLock

from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.io.addresses import check_external_directory
from bloodfilm.io.durability import flush_directory, flush_file
from bloodfilm.io.manifest import PENDING_LIST_NAME, STORE_NAME, UPLOADS_DIRECTORY, is_contained_path, read_manifest
from bloodfilm.services.delivery.credentials import encrypt_stored_authorization
from bloodfilm.services.delivery.publishing import publish
from bloodfilm.store.connections import BackupSchedule
from bloodfilm.store.database import Database, get_current_time
from bloodfilm.store.store import Store

BACKUP_FORMAT = 1
_MANIFEST_NAME = ".bloodfilm-backup.json"
_SNAPSHOT_NAME = ".backup-snapshot"
_RESTORE_PREFIX = ".restoring-"
_LAST_BACKUP_KEY = "last_backup"
_BLOCK_BYTES = 1 << 20
_MAX_REPACKED_MANIFEST_BYTES = 64 << 20
_MAX_RETAINED_COUNT = 1000


@dataclass(frozen=True)
class BackupManifest:
    format: int
    identity: str  # of the store
    time: str
    specimen_count: int
    external_file_count: int  # the analysed files outside the workspace, which a backup does not hold
    digests: dict[str, str]  # SHA-256 by POSIX path


@dataclass(frozen=True)
class ScheduledBackup:
    path: str
    time: str


@contextmanager
def lock_maintenance(output_directory: Path) -> Generator[None]:
    """Allow one backup or erasure at a time, and delete the snapshot that a backup leaves, even a killed one."""
    with FileLock(output_directory / ".maintenance.lock"):
        (output_directory / _SNAPSHOT_NAME).unlink(missing_ok=True)
        try:
            yield
        finally:
            (output_directory / _SNAPSHOT_NAME).unlink(missing_ok=True)


def _take_snapshot(output_directory: Path) -> dict[str, bytes]:
    """Copy the store, and return the lists of pending uploads by name, which are read while it cannot change."""
    with closing(Database(output_directory)) as database, database.transaction() as db:
        db.execute("SELECT count(*) FROM meta").fetchall()  # takes the shared lock
        pending_lists = {}
        for path in output_directory.glob(f"{UPLOADS_DIRECTORY}/*/{PENDING_LIST_NAME}"):
            with suppress(FileNotFoundError):  # its files were committed before the lock was taken
                pending_lists[path.relative_to(output_directory).as_posix()] = path.read_bytes()
        with closing(sqlite3.connect(output_directory / _SNAPSHOT_NAME)) as snapshot:
            snapshot.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")
            db.backup(snapshot)
    return pending_lists


def _raise_error(error: OSError) -> None:
    raise error


def _list_generated_files(output_directory: Path) -> set[str]:
    return {name for name, entry in read_manifest(output_directory).items() if entry.job.kind == "analysis"}


def _list_workspace_files(output_directory: Path) -> list[str]:
    """Return the relative POSIX paths of all files, except hidden ones and those that the store regenerates."""
    generated_names = _list_generated_files(output_directory)
    names = list(_iter_visible_files(output_directory))
    generated_names |= _list_generated_files(output_directory)  # with the reports that were published meanwhile
    return [name for name in names if name not in generated_names]


def _iter_visible_files(output_directory: Path) -> Iterator[str]:
    for directory, subdirectories, names in os.walk(output_directory, onerror=_raise_error, followlinks=True):
        real_path = Path(directory).resolve()
        subdirectories[:] = [
            name
            for name in subdirectories
            if not name.startswith(".") and not real_path.is_relative_to(Path(directory, name).resolve())
        ]
        for path in (Path(directory, name) for name in names if not name.startswith(".")):
            name = path.relative_to(output_directory).as_posix()
            if not name.startswith(STORE_NAME) and path.is_file():
                yield name


def _copy_stream(source: IO[bytes], target: IO[bytes] | None) -> str:
    """Copy `source` to `target`, if there is one, and return its SHA-256."""
    checksum = hashlib.sha256()
    while block := source.read(_BLOCK_BYTES):
        checksum.update(block)
        if target:
            target.write(block)
    return checksum.hexdigest()


def _check_snapshot(path: Path) -> tuple[int, int]:
    """Check the store's integrity, and return its counts of active specimens and of external files."""
    with closing(sqlite3.connect(path)) as db:
        faults = [fault for (fault,) in db.execute("PRAGMA integrity_check(1)") if fault != "ok"]
        if faults or db.execute("PRAGMA foreign_key_check").fetchone():
            raise BloodfilmError(f"the store is damaged, so it was not backed up: {faults or 'a reference is broken'}")
        return db.execute(
            """SELECT (SELECT count(*) FROM specimens WHERE NOT removed),
            (SELECT count(*) FROM files WHERE hex(substr(path, 1, 2)) NOT IN ('', hex('./')))"""
        ).fetchone()


def _write_archive(store: Store, output_directory: Path, file: IO[bytes]) -> None:
    pending_lists = _take_snapshot(output_directory)
    snapshot_time = get_current_time()
    counts = _check_snapshot(output_directory / _SNAPSHOT_NAME)
    digests = {}
    # Uploads are never modified, so those that the snapshot refers to are all on disk by now.
    paths = {STORE_NAME: _SNAPSHOT_NAME} | {name: name for name in _list_workspace_files(output_directory)}
    with zipfile.ZipFile(file, "w") as archive:
        for name, path in paths.items():
            info = zipfile.ZipInfo.from_file(output_directory / path, name, strict_timestamps=False)
            with (output_directory / path).open("rb") as source, archive.open(info, "w", force_zip64=True) as target:
                digests[name] = _copy_stream(source, target)
        for name, content in pending_lists.items():
            archive.writestr(name, content)
            digests[name] = hashlib.sha256(content).hexdigest()
        manifest = BackupManifest(BACKUP_FORMAT, store.identity, snapshot_time, *counts, digests)
        archive.writestr(_MANIFEST_NAME, msgspec.json.encode(manifest))


@contextmanager
def _open_archive(path: Path) -> Generator[tuple[zipfile.ZipFile, BackupManifest]]:
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():  # reading these would raise OSError or a decompressor's own error
                if member.header_offset < 0 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise zipfile.BadZipFile("its directory is invalid")
            # A backup stores its files uncompressed, so only one that was repacked exceeds the archive's size.
            if archive.getinfo(_MANIFEST_NAME).file_size > max(path.stat().st_size, _MAX_REPACKED_MANIFEST_BYTES):
                raise zipfile.BadZipFile("its manifest is too large")
            manifest = msgspec.json.decode(archive.read(_MANIFEST_NAME), type=BackupManifest)
            if manifest.format > BACKUP_FORMAT:
                raise BloodfilmError(f"{path} has backup format {manifest.format}; upgrade bloodfilm to restore it")
            yield archive, manifest
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        KeyError,
        RuntimeError,
        UnicodeError,
        msgspec.DecodeError,
    ) as error:
        raise BloodfilmError(f"{path} is damaged, or is not a bloodfilm backup: {error}") from error


def verify_backup(path: Path, target_directory: Path | None = None) -> BackupManifest:
    """Check every file of a backup against its digest, and extract it into `target_directory` if that is given."""
    with _open_archive(path) as (archive, manifest):
        if STORE_NAME not in manifest.digests or not all(map(is_contained_path, manifest.digests)):
            raise zipfile.BadZipFile("its manifest is invalid")
        if target_directory:
            size_bytes = sum(archive.getinfo(name).file_size for name in manifest.digests)
            if size_bytes > shutil.disk_usage(target_directory).free:
                raise BloodfilmError(f"the backup needs {size_bytes >> 20:,} MB, and the disk has too little space")
        for name, expected_digest in manifest.digests.items():
            with archive.open(name) as source:
                if target_directory is None:
                    digest = _copy_stream(source, None)
                else:
                    (target_directory / name).parent.mkdir(parents=True, exist_ok=True)
                    with (target_directory / name).open("xb") as target:
                        digest = _copy_stream(source, target)
            if digest != expected_digest:
                raise zipfile.BadZipFile(f"{name} differs from its digest")
        return manifest


def _check_replaceable(store: Store, path: Path) -> None:
    with suppress(BloodfilmError), _open_archive(path) as (_, manifest):
        if manifest.identity == store.identity:
            return
    raise BloodfilmError(f"{path} exists, and is not a backup of this workspace; choose another name")


def create_backup(store: Store, path: Path) -> BackupManifest:
    """Write a consistent backup, read it back, and only then give it its name. Other processes may use the store.

    Args:
        store: A store with an output directory.
        path: The file to write, outside that directory. It replaces only an earlier backup of the same store.
    """
    if (output_directory := store.directory) is None:
        raise BloodfilmError("this analysis has no folder; save it first")
    check_external_directory(str(path.absolute().parent), output_directory)
    if path.exists():
        _check_replaceable(store, path)
    encrypt_stored_authorization(store)
    temporary_path = path.with_name(f".bloodfilm-{store.identity}.part")
    with lock_maintenance(output_directory):
        try:
            with open(temporary_path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                _write_archive(store, output_directory, file)
            flush_file(temporary_path)
            manifest = verify_backup(temporary_path)
            temporary_path.replace(path)
            flush_directory(path.parent)  # before a schedule deletes older backups
        finally:
            temporary_path.unlink(missing_ok=True)
    return manifest


def restore_backup(path: Path, output_directory: Path) -> BackupManifest:
    """Restore into a new or empty directory, with delivery, the analyser and scheduled backups paused."""
    entries = list(output_directory.iterdir()) if output_directory.exists() else []
    if not all(entry.name.startswith(_RESTORE_PREFIX) for entry in entries):
        raise BloodfilmError(f"{output_directory} is not empty; restore into a new folder")
    for entry in entries:  # left by a restore that was killed
        shutil.rmtree(entry)
    output_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_RESTORE_PREFIX, dir=output_directory) as staging_name:
        manifest = verify_backup(path, Path(staging_name))
        with Store(Path(staging_name)) as store:
            store.connections.pause()
            store.database.execute("DELETE FROM sessions")  # some have ended since the backup
            store.published.set_tables_state("", ())
        # The store moves last, so that an interrupted restore is not taken for a workspace.
        for entry in sorted(Path(staging_name).iterdir(), key=lambda entry: entry.name == STORE_NAME):
            entry.rename(output_directory / entry.name)
    with Store(output_directory) as store:
        encrypt_stored_authorization(store)
        publish(store)
    return manifest


def set_backup_schedule(store: Store, schedule: BackupSchedule | None) -> None:
    if schedule:
        check_external_directory(schedule.directory, store.directory)
        if not 1 <= schedule.retained_count <= _MAX_RETAINED_COUNT:
            raise BloodfilmError(f"the number of backups to keep must be from 1 to {_MAX_RETAINED_COUNT:,}")
        try:
            schedule = replace(schedule, time=f"{datetime.strptime(schedule.time, '%H:%M'):%H:%M}")
        except ValueError as error:
            raise BloodfilmError(f"{schedule.time!r} must be a time of day, such as 02:00") from error
    with store.database.transaction(write=True):
        store.connections.set_settings(replace(store.connections.get_settings(), backup=schedule))


def get_last_backup(store: Store) -> ScheduledBackup | None:
    return store.database.get_meta(_LAST_BACKUP_KEY, ScheduledBackup)


def is_backup_due(store: Store, schedule: BackupSchedule, now: datetime) -> bool:
    """Return whether the schedule's directory has had no backup since the last scheduled time before `now`."""
    last_backup = get_last_backup(store)
    if last_backup is None or Path(last_backup.path).parent != Path(schedule.directory):
        return True
    local_now = now.astimezone().replace(tzinfo=None)
    scheduled_time = datetime.combine(local_now.date(), time.fromisoformat(schedule.time))
    scheduled_time -= timedelta(days=scheduled_time > local_now)
    return not scheduled_time.astimezone() <= datetime.fromisoformat(last_backup.time) <= now


def run_scheduled_backup(store: Store, schedule: BackupSchedule) -> None:
    """Write a backup named by its time, then delete this store's oldest ones beyond `schedule.retained_count`."""
    prefix = f"bloodfilm-{store.identity[:8]}-"
    path = Path(schedule.directory, f"{prefix}{datetime.now():%Y%m%d-%H%M%S}.zip")
    manifest = create_backup(store, path)
    store.database.set_meta(_LAST_BACKUP_KEY, ScheduledBackup(str(path), manifest.time))
    other_paths = set(path.parent.glob(f"{prefix}{'[0-9]' * 8}-{'[0-9]' * 6}.zip")) - {path}
    for old_path in sorted(other_paths, reverse=True)[schedule.retained_count - 1 :]:
        old_path.unlink()
