"""Accounts and their sessions. Only hashes of passwords and of session tokens are stored."""

from bloodfilm.domain.accounts import Account, Role, Session
from bloodfilm.store.database import Database

_COLUMNS = "username, name, role, disabled"


def _decode_account(username: str, name: str, role: str, disabled: int) -> Account:
    return Account(username, name, Role(role), bool(disabled))


class AccountRepository:
    def __init__(self, database: Database) -> None:
        self._database = database

    def list_all(self) -> list[Account]:
        return [_decode_account(*row) for row in self._database.query(f"SELECT {_COLUMNS} FROM accounts ORDER BY 1")]

    def find(self, username: str) -> Account | None:
        return next((account for account in self.list_all() if account.username == username), None)

    def add(self, account: Account, password_hash: str) -> None:
        sql = "INSERT INTO accounts (username, name, role, password_hash) VALUES (?, ?, ?, ?)"
        self._database.execute(sql, account.username, account.name, account.role, password_hash)

    def save(self, account: Account) -> None:
        sql = "UPDATE accounts SET role = ?, disabled = ? WHERE username = ?"
        self._database.execute(sql, account.role, account.is_disabled, account.username)

    def get_password_hash(self, username: str) -> str:
        """Return an empty string for an unknown or disabled account."""
        rows = self._database.query("SELECT password_hash FROM accounts WHERE username = ? AND NOT disabled", username)
        return rows[0][0] if rows else ""

    def set_password_hash(self, username: str, password_hash: str) -> None:
        self._database.execute("UPDATE accounts SET password_hash = ? WHERE username = ?", password_hash, username)

    def add_session(self, session: Session, created_at: float) -> None:
        """Store `session`, and delete the expired ones."""
        values = (session.digest, session.account.username, session.specimen_id, created_at, session.expires_at)
        with self._database.transaction(write=True):
            self._database.execute("DELETE FROM sessions WHERE expires_at <= ?", created_at)
            self._database.execute("INSERT INTO sessions VALUES (?, ?, ?, ?, ?)", *values)

    def find_session(self, digest: str, current_time: float) -> Session | None:
        sql = f"""SELECT specimen, expires_at, {_COLUMNS} FROM sessions JOIN accounts USING (username)
            WHERE digest = ? AND expires_at > ? AND NOT disabled"""
        for specimen_id, expires_at, *account in self._database.query(sql, digest, current_time):
            return Session(digest, _decode_account(*account), specimen_id, expires_at)
        return None

    def extend_session(self, digest: str, expires_at: float, max_lifetime_s: float) -> None:
        sql = "UPDATE sessions SET expires_at = min(?, created_at + ?) WHERE digest = ?"
        self._database.execute(sql, expires_at, max_lifetime_s, digest)

    def delete_session(self, digest: str) -> None:
        self._database.execute("DELETE FROM sessions WHERE digest = ?", digest)

    def delete_sessions(self, username: str) -> None:
        self._database.execute("DELETE FROM sessions WHERE username = ?", username)

    def delete_phone_links(self, username: str) -> None:
        self._database.execute("DELETE FROM sessions WHERE username = ? AND specimen IS NOT NULL", username)
