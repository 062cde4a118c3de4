"""The per-user data directory, and the secret in it. Both are outside every workspace, and so outside its backups."""

import logging
import os
import secrets
from contextlib import suppress
from pathlib import Path

from platformdirs import user_data_path

_SECRET_BYTES = 32
_log = logging.getLogger(__name__)


def get_data_directory() -> Path:
    return user_data_path("bloodfilm", appauthor=False)


def load_user_secret() -> bytes:
    """Load or create the secret. If it cannot be stored, each call returns another one."""
    path = get_data_directory() / "app-secret"
    secret = secrets.token_bytes(_SECRET_BYTES)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError), open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(secret)
        stored_secret = path.read_bytes()
    except OSError as error:
        _log.warning("cannot store %s, so an open page will not reconnect after a restart: %s", path, error)
        return secret
    return stored_secret if len(stored_secret) >= _SECRET_BYTES else secret
