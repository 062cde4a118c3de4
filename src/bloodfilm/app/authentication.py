"""The session of a request to `bloodfilm serve`, and the check of its permission."""

from urllib.parse import unquote

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from bloodfilm.domain.accounts import CURRENT_SESSION, Permission, Session
from bloodfilm.services.staff.sessions import SessionManager

LINK_HEADER = "bloodfilm-link"
USERNAME_HEADER = "bloodfilm-username"


def _get_cookie_name(request: Request) -> str:
    return f"__Host-bloodfilm-{request.url.port or 443}"  # a host's ports share their cookies


def set_session_cookie(request: Request, response: Response, token: str) -> None:
    response.set_cookie(_get_cookie_name(request), token, secure=True, httponly=True, samesite="strict")


def authorize_request(sessions: SessionManager, request: Request, permission: Permission) -> Session | None:
    """Return the request's session, or None for a public route. Raises HTTPException with status 401 or 403."""
    if permission is Permission.PUBLIC:
        return None
    link_token = request.headers.get(LINK_HEADER)
    session = sessions.find(link_token or request.cookies.get(_get_cookie_name(request), ""))
    if session is None:
        raise HTTPException(401, "this link has ended" if link_token else "you are signed out")
    # Tabs share the cookie, so a page that one person opened must not act as whoever signed in next.
    if unquote(request.headers.get(USERNAME_HEADER, "")) not in ("", session.account.username):
        raise HTTPException(401, "someone else has signed in with this browser")
    if permission not in session.permissions:
        holder = "a phone link" if session.specimen_id else f"the role {session.account.role}"
        raise HTTPException(403, f"that is not allowed for {holder}")
    return session


def get_current_session() -> Session:
    """Return the session of the request that is being handled, in a route that requires one."""
    session = CURRENT_SESSION.get()
    assert session is not None
    return session
