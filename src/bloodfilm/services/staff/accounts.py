"""Creating, changing and disabling accounts."""

import re
import threading
import unicodedata
from dataclasses import replace

from argon2 import PasswordHasher
from argon2.exceptions import VerificationError

from bloodfilm.domain.accounts import Account, Role
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.vocabulary import validate_name
from bloodfilm.store.store import Store

MIN_PASSWORD_LENGTH = 12
MAX_PASSWORD_LENGTH = 200
MAX_NAME_LENGTH = 47  # two names and " and " fit a signature's 100 characters
PASSWORD_HASHER = PasswordHasher()  # Argon2id with RFC 9106's 64 MiB profile
_HASHING_SLOTS = threading.Semaphore(2)  # bounds the memory that concurrent sign-ins use


def normalize_username(username: str) -> str:
    return unicodedata.normalize("NFKC", username).strip().casefold()


def _hash_password(password: str) -> str:
    with _HASHING_SLOTS:
        return PASSWORD_HASHER.hash(unicodedata.normalize("NFKC", password))


def verify_password(password_hash: str, password: str) -> bool:
    """An empty `password_hash` matches nothing, but takes as long, so that timing reveals no username."""
    if not password_hash:
        _hash_password(password)
        return False
    try:
        with _HASHING_SLOTS:
            return PASSWORD_HASHER.verify(password_hash, unicodedata.normalize("NFKC", password))
    except VerificationError:
        return False


def _check_password(account: Account, password: str) -> None:
    if not MIN_PASSWORD_LENGTH <= len(password) <= MAX_PASSWORD_LENGTH:
        raise BloodfilmError(f"a password must have {MIN_PASSWORD_LENGTH} to {MAX_PASSWORD_LENGTH} characters")
    if password.casefold() in (account.username, account.name.casefold()) or len(set(password)) < 5:
        raise BloodfilmError("that password is too easy to guess; several unrelated words make a good one")


def get_account(store: Store, username: str) -> Account:
    if (account := store.accounts.find(normalize_username(username))) is None:
        raise BloodfilmError(f"there is no account with the username {username[:60]!r}")
    return account


def list_administrators(store: Store) -> list[Account]:
    """Return the administrators that are not disabled."""
    accounts = store.accounts.list_all()
    return [account for account in accounts if account.role is Role.ADMINISTRATOR and not account.is_disabled]


def add_account(store: Store, username: str, name: str, role: Role, password: str) -> Account:
    account = Account(normalize_username(username), " ".join(validate_name(name, MAX_NAME_LENGTH).split()), role)
    if not re.fullmatch(r"[\w.@-]{1,60}", account.username):
        raise BloodfilmError("a username has 1 to 60 letters, digits, dots, hyphens or @ signs, and no spaces")
    _check_password(account, password)
    password_hash = _hash_password(password)
    with store.database.transaction(write=True):
        if store.accounts.find(account.username):
            raise BloodfilmError(f"the username {account.username!r} is taken")
        if any(other.name.casefold() == account.name.casefold() for other in store.accounts.list_all()):
            raise BloodfilmError(f"another account is named {account.name}; add an initial, so that signatures differ")
        store.accounts.add(account, password_hash)
    return account


def update_account(store: Store, username: str, role: Role | None = None, is_disabled: bool | None = None) -> Account:
    """Set the fields that are not None. Disabling ends the account's sessions and phone links."""
    with store.database.transaction(write=True):
        stored = get_account(store, username)
        account = replace(
            stored, role=role or stored.role, is_disabled=stored.is_disabled if is_disabled is None else is_disabled
        )
        if account != stored and list_administrators(store) == [stored]:
            raise BloodfilmError(f"{stored.name} is the only administrator; add another one first")
        store.accounts.save(account)
        if account.is_disabled:
            store.accounts.delete_sessions(account.username)
    return account


def set_password(store: Store, username: str, password: str) -> None:
    """Replace the password, and end the account's sessions and phone links."""
    account = get_account(store, username)
    _check_password(account, password)
    password_hash = _hash_password(password)
    with store.database.transaction(write=True):
        store.accounts.set_password_hash(account.username, password_hash)
        store.accounts.delete_sessions(account.username)
