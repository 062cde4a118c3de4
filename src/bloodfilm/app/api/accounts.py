"""Routes that sign in and out, and that administer accounts."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from bloodfilm.app.authentication import get_current_session, set_session_cookie
from bloodfilm.app.routing import Routes, require
from bloodfilm.app.workspace import Workspace
from bloodfilm.domain.accounts import Account, Permission, Role
from bloodfilm.services.staff import accounts
from bloodfilm.services.staff.sessions import SessionManager

routes = Routes()


def get_session_manager(workspace: Workspace) -> SessionManager:
    assert workspace.sessions is not None  # only `serve` has the routes that call this
    return workspace.sessions


def _get_address(request: Request) -> str:
    return request.client.host if request.client else ""


@routes.post
@require(Permission.PUBLIC)
def sign_in(workspace: Workspace, request: Request, username: str, password: str) -> Response:
    token = get_session_manager(workspace).sign_in(username, password, _get_address(request))
    response = JSONResponse({"username": accounts.normalize_username(username)})
    set_session_cookie(request, response, token)
    return response


@routes.post
def sign_out(workspace: Workspace) -> None:
    get_session_manager(workspace).sign_out(get_current_session())


@routes.post
def renew_session(workspace: Workspace) -> None:
    """Restart the idle timeout. The page calls this on a person's input, so that polling keeps no session alive."""
    get_session_manager(workspace).renew(get_current_session())


@routes.post
def change_password(workspace: Workspace, request: Request, old_password: str, new_password: str) -> None:
    username = get_current_session().account.username
    get_session_manager(workspace).check_password(username, old_password, _get_address(request))
    accounts.set_password(workspace.store, username, new_password)


@routes.get
@require(Permission.ADMINISTER)
def list_accounts(workspace: Workspace) -> list[Account]:
    return workspace.store.accounts.list_all()


@routes.post
@require(Permission.ADMINISTER)
def add_account(workspace: Workspace, username: str, name: str, role: Role, password: str) -> Account:
    return accounts.add_account(workspace.store, username, name, role, password)


@routes.post
@require(Permission.ADMINISTER)
def update_account(
    workspace: Workspace, username: str, role: Role | None = None, is_disabled: bool | None = None
) -> Account:
    return accounts.update_account(workspace.store, username, role, is_disabled)


@routes.post
@require(Permission.ADMINISTER)
def reset_password(workspace: Workspace, username: str, password: str) -> None:
    accounts.set_password(workspace.store, username, password)
