"""Encrypting a destination's Authorization header, with a key that no copy or backup of the workspace has."""

import base64
import hmac
from dataclasses import replace
from typing import TYPE_CHECKING

from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.io.user_data import get_data_directory, load_user_secret
from bloodfilm.store.store import Store

if TYPE_CHECKING:
    from cryptography.fernet import Fernet

_PREFIX = "fernet:"


def _create_cipher() -> Fernet:
    from cryptography.fernet import Fernet

    return Fernet(base64.urlsafe_b64encode(hmac.digest(load_user_secret(), b"delivery authorization", "sha256")))


def decrypt_authorization(stored_value: str) -> str:
    """Return the header's value. One that is not encrypted is returned unchanged."""
    if not stored_value.startswith(_PREFIX):
        return stored_value
    from cryptography.fernet import InvalidToken

    try:
        return _create_cipher().decrypt(stored_value.removeprefix(_PREFIX)).decode()
    except InvalidToken as error:
        raise BloodfilmError(
            f"the stored authorization does not match the key in {get_data_directory()}; "
            "an administrator must enter it again on this computer"
        ) from error


def encrypt_authorization(value: str) -> str:
    """Return the form to store. An empty or encrypted value is returned unchanged."""
    if not value or value.startswith(_PREFIX):
        return value
    stored_value = _PREFIX + _create_cipher().encrypt(value.encode()).decode()
    decrypt_authorization(stored_value)  # raises if the key could not be stored
    return stored_value


def encrypt_stored_authorization(store: Store) -> None:
    """Replace an authorization that is stored as plain text, and overwrite its bytes. No-op if there is none."""
    with store.database.transaction() as db:
        settings = store.connections.get_settings()
        destination = settings.destination
        if destination and (value := encrypt_authorization(destination.authorization)) != destination.authorization:
            db.execute("PRAGMA secure_delete = ON")
            store.connections.set_settings(replace(settings, destination=replace(destination, authorization=value)))
