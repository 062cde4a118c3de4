"""Signing in with a limited number of attempts, sessions, and phone links."""

import hashlib
import secrets
from time import time

from limits import RateLimitItemPerMinute
from limits.storage import MemoryStorage
from limits.strategies import MovingWindowRateLimiter

from bloodfilm.domain.accounts import Account, Action, Session
from bloodfilm.domain.errors import BloodfilmError, SealedSpecimenError
from bloodfilm.services.staff.accounts import get_account, normalize_username, verify_password
from bloodfilm.store.store import Store

IDLE_TIMEOUT_S = 30 * 60
MAX_SESSION_LIFETIME_S = 12 * 3600
PHONE_LINK_LIFETIME_S = 30 * 60
ATTEMPT_WINDOW_MINUTES = 15
# The lowest limit is per address, so that mistyping at one computer does not lock a person out of the others.
_ACCOUNT_AT_ADDRESS_LIMIT = RateLimitItemPerMinute(5, ATTEMPT_WINDOW_MINUTES)
_ACCOUNT_LIMIT = RateLimitItemPerMinute(20, ATTEMPT_WINDOW_MINUTES)
_ADDRESS_LIMIT = RateLimitItemPerMinute(60, ATTEMPT_WINDOW_MINUTES)


def _compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


class SessionManager:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._limiter = MovingWindowRateLimiter(MemoryStorage())

    def check_password(self, username: str, password: str, address: str) -> str:
        """Return the account's password hash, or raise BloodfilmError. `address` is the client's IP address."""
        username = normalize_username(username)
        password_hash = self._store.accounts.get_password_hash(username)
        account_key = _compute_digest(username + password_hash)  # a new password resets the counters
        account_limits = ((_ACCOUNT_AT_ADDRESS_LIMIT, account_key + address), (_ACCOUNT_LIMIT, account_key))
        if not all(self._limiter.hit(limit, key) for limit, key in (*account_limits, (_ADDRESS_LIMIT, address))):
            raise BloodfilmError(f"too many attempts; try again in {ATTEMPT_WINDOW_MINUTES} minutes")
        if not verify_password(password_hash, password):
            raise BloodfilmError("the username or the password is wrong")
        for limit, key in account_limits:
            self._limiter.clear(limit, key)
        return password_hash

    def _create_token(self, account: Account, specimen_id: str | None, lifetime_s: float) -> str:
        token = secrets.token_urlsafe(32)
        self._store.accounts.add_session(
            Session(_compute_digest(token), account, specimen_id, time() + lifetime_s), time()
        )
        return token

    def sign_in(self, username: str, password: str, address: str) -> str:
        """Return a new session's token."""
        password_hash = self.check_password(username, password, address)
        with self._store.database.transaction(write=True):
            account = get_account(self._store, username)
            if self._store.accounts.get_password_hash(account.username) != password_hash:
                raise BloodfilmError("the account has just been changed; sign in again")
            return self._create_token(account, None, IDLE_TIMEOUT_S)

    def find(self, token: str) -> Session | None:
        return self._store.accounts.find_session(_compute_digest(token), time())

    def renew(self, session: Session) -> None:
        self._store.accounts.extend_session(session.digest, time() + IDLE_TIMEOUT_S, MAX_SESSION_LIFETIME_S)

    def sign_out(self, session: Session) -> None:
        with self._store.database.transaction(write=True):
            self._store.accounts.delete_session(session.digest)
            self._store.accounts.delete_phone_links(session.account.username)

    def create_phone_link(self, account: Account, specimen_id: str) -> str:
        """Return a link's token. The account's earlier link ends, so a phone cannot add to the previous patient."""
        with self._store.database.transaction(write=True):
            if (specimen := self._store.specimens.get_active(specimen_id)).sealed:
                raise SealedSpecimenError(specimen.name)
            self._store.accounts.delete_phone_links(account.username)
            self._store.events.add(specimen_id, Action.PHONE_LINKED)
            return self._create_token(account, specimen_id, PHONE_LINK_LIFETIME_S)
