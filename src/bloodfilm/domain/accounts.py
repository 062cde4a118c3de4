"""Accounts, their roles and permissions, and the events that they author."""

from contextvars import ContextVar
from dataclasses import dataclass
from enum import StrEnum, auto


class Permission(StrEnum):
    """What a route requires."""

    PUBLIC = auto()  # no session
    CAPTURE = auto()  # a phone link, which has no other permission
    REVIEW = auto()
    CONSULT = auto()  # answering a referral
    CONFIGURE = auto()  # the lab's rules, classes, phrases and model
    ADMINISTER = auto()


class Role(StrEnum):
    SCIENTIST = auto()
    HAEMATOLOGIST = auto()
    ADMINISTRATOR = auto()


ROLE_PERMISSIONS = {
    Role.SCIENTIST: (Permission.REVIEW,),
    Role.HAEMATOLOGIST: (Permission.REVIEW, Permission.CONSULT, Permission.CONFIGURE),
    Role.ADMINISTRATOR: (Permission.REVIEW, Permission.CONFIGURE, Permission.ADMINISTER),
}


@dataclass(frozen=True)
class Account:
    username: str
    name: str  # unique and immutable, so it identifies the author of an edit or a signature
    role: Role
    is_disabled: bool = False


@dataclass(frozen=True)
class Session:
    """A signed-in browser, or a phone link that `account` created for `specimen_id`."""

    digest: str  # of its secret token
    account: Account
    specimen_id: str | None
    expires_at: float  # Unix time

    @property
    def permissions(self) -> tuple[Permission, ...]:
        return (Permission.CAPTURE,) if self.specimen_id else ROLE_PERMISSIONS[self.account.role]


CURRENT_SESSION: ContextVar[Session | None] = ContextVar("session", default=None)  # set for each request to `serve`


def get_author() -> str:
    """Return the name of the current session's account, or an empty string outside `bloodfilm serve`."""
    return session.account.name if (session := CURRENT_SESSION.get()) else ""


class Action(StrEnum):
    """The kind of an event in a film's history. The values are stored."""

    ADDED = auto()
    CHANGED = auto()
    VIEWED = auto()
    FIRST_SIGNED = auto()
    SIGNED = auto()
    AMENDED = auto()
    AMENDMENT_DISCARDED = auto()
    SENT = auto()
    EXPORTED = auto()
    REFERRED = auto()
    ANSWERED = auto()
    REFERRAL_WITHDRAWN = auto()
    TELEPHONED = auto()
    PHONE_LINKED = auto()


@dataclass(frozen=True)
class Event:
    id: int
    specimen_id: str
    time: str
    author: str
    action: Action
    detail: str
    edit_id: int | None
    reference: str  # FIRST_SIGNED: the conclusion's token. TELEPHONED: the time of the call
